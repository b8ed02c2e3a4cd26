"""Any vendor's messages to ours, and ours to turns, for logs, traces and live replies alike.

`read` makes a `records.Message` of any vendor's, with the `parts` in it. `vendors`, `streams` and
`own` do that for a whole reply, and `fold` makes turns of the replies. What is in no table, and
could hold text or a tool call, raises UnknownShape, which is a ValueError.
"""
