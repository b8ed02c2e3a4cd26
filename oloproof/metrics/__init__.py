"""Verdicts to intervals. Nothing here knows of a policy's rules."""
