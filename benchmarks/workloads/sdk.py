"""Runs on this package and on the published Oloproof alike."""

import sys

from assistant import CONCURRENCY, ask

from oloproof import CONVERSATION, current_case, evaluate, system
from oloproof.evaluators import ConversationCompleted, Regex


@system(name="assistant", version="1", records=(CONVERSATION,))
def assistant(case):
    turns = [{"index": n, "answer": ask(text)} for n, text in enumerate(case["turns"], 1)]
    current_case().artifact(CONVERSATION, {"turns": turns, "declared_turns": 2, "truncated": False})
    return {"answer": turns[-1]["answer"]}


result = evaluate(
    system=assistant,
    dataset="cases.jsonl",
    evaluators=[ConversationCompleted(), Regex(criterion="noted", pattern="Noted", field="answer")],
    policy="release.yaml",
    concurrency={"system": CONCURRENCY} if "--published" in sys.argv else CONCURRENCY,
)
assert result.gate.exit_code == 0
assert all(metric.estimate == 1 for metric in result.metrics)
