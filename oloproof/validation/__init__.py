"""People's labels, and what they show about a judge. Import from the modules."""
