"""Traces to conversations.

`mlflow`, `otel`, `langfuse` and `langsmith` turn each export into `spans`. `requests` finds the
spans that were sent the user's message, `sessions` groups those into turns, and `turns` makes each
turn's spans into one reply for the fold.
"""
