"""Sessions in the SDK: `sessions.py sync|async POLICY [REPEATS]`."""

import sys

from assistant import CONCURRENCY, ask, ask_async

from oloproof import evaluate
from oloproof.evaluators import Contains, ConversationCompleted

kind, policy, *repeats = sys.argv[1:]
result = evaluate(
    system=lambda: ask_async if kind == "async" else ask,
    dataset="cases.jsonl",
    evaluators=[ConversationCompleted(), Contains(criterion="noted", text="Noted")],
    policy=policy,
    concurrency=CONCURRENCY,
    repeats=int(repeats[0]) if repeats else 1,
)
assert result.gate.exit_code == 0
