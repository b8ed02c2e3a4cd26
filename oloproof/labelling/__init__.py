"""Gathering people's labels, keeping them, and validating a judge with them."""
