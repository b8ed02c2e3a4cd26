"""From a red gate to its cause. Import from the modules."""
