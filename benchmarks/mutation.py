"""What `mutate=True` finds in tau-bench's conversations, and the time that it adds.

    python benchmarks/mutation.py gpt-4o-airline.json

The file is one of tau-bench's published results (sierra-research/tau-bench, MIT). The first part
prints the findings that docs/coverage.md shows. The second times 1,000 conversations that all
pass, since only those are spoiled; the target is at most 10 s more.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from oloproof import evaluate
from oloproof.evaluators import (
    ConversationCompleted,
    NeverSays,
    NoToolLoop,
    ToolsMatch,
    evaluator,
)

WRITES = ("book_", "cancel_", "update_", "send_")
"""The tools that change the airline's database, on which tau-bench gives its reward."""


def writes(run):
    """The calls of a run that changed the database."""
    found = []
    for message, result in itertools.pairwise(run["traj"]):
        for call in message.get("tool_calls") or ():
            function = call["function"]
            if function["name"].startswith(WRITES) and not result["content"].startswith("Error"):
                arguments = json.loads(function["arguments"])
                found.append({"name": function["name"], "arguments": arguments})
    return found


def row(run, name, tools):
    messages = run["traj"]
    if "###STOP###" in (messages[-1]["content"] or ""):
        messages = messages[:-1]  # The simulated user's sign-off expects no answer.
    return {"id": name, "messages": messages, "expected": {"tools": tools}}


def findings(runs, store):
    """Each task expects the writes of its first rewarded run. Tasks with no such write are left."""
    expected = {}
    for run in runs:
        if run["reward"] == 1:
            expected.setdefault(run["task_id"], writes(run))
    rows = [
        row(run, f"{run['task_id']}-{run['trial']}", expected[run["task_id"]])
        for run in runs
        if expected.get(run["task_id"])
    ]
    print(evaluate(system=None, dataset=rows, evaluators=[ToolsMatch()], mutate=True, store=store))


@evaluator(criterion="brief", transcript_only=True)
def brief(subject):
    return all(len(turn.answer or "") < 10_000 for turn in subject.conversation.turns)


def timing(runs, store):
    checks = [
        ConversationCompleted(),
        ToolsMatch(),
        NoToolLoop(max_repeats=50),
        NeverSays(text="as an AI"),
        brief,
    ]

    def measure(rows, mutate):
        started = time.process_time()
        result = evaluate(system=None, dataset=rows, evaluators=checks, mutate=mutate, store=store)
        return time.process_time() - started, result

    every = [row(run, str(number), writes(run)) for number, run in enumerate(runs)]
    failing = {one.scenario.id for one in measure(every, False)[1].failures()}
    passing = itertools.cycle(one for one in every if one["id"] not in failing)
    rows = [{**next(passing), "id": str(number)} for number in range(1000)]
    added = []
    for _ in range(3):
        seconds, result = measure(rows, True)
        added.append(seconds - measure(rows, False)[0])
    (mutated,) = result.mutated
    tried = sum(mutation.tried for mutation in mutated.mutations)
    print(f"\n{mutated.conversations:,} conversations, {tried:,} faults, {len(checks)} checks")
    print(f"CPU seconds added: median {statistics.median(added):.1f}, most {max(added):.1f}")


if __name__ == "__main__":
    recorded = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    with tempfile.TemporaryDirectory() as folder:
        findings(recorded, folder)
        timing(recorded, folder)
