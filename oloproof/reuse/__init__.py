"""Record a run's model calls, and give a later run's requests the same replies.

`transports` hears the calls, `recorder` matches and keeps those of each conversation, and `run`
gives each its part of the baseline. Nothing here is loaded unless a run records or reuses.
"""
