"""What to do next: before a run, and about each decision that is not a PASS."""
