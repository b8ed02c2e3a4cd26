"""The pytest front end. Its public surface is the marker, fixtures, options and hooks."""
