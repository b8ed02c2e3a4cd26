"""The pytest front end. Its public surface is the marker, the fixtures, the options and `hooks`."""
