"""Traces to conversations.

`mlflow`, `otel` and `langfuse` turn each export into `spans`. `requests` finds the spans that were
sent the user's message, `sessions` groups those into turns, and `activity` collects each turn's
tool calls, passages and tokens.
"""
