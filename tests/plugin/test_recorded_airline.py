"""The main job on real input: tau-bench's recorded airline conversations, under a starred rule."""

import collections
import json

CHECKS = """[
    NoToolError(),
    NoToolLoop(criterion="no_loop"),
    ToolOrder(criterion="looks_first", order=["get_reservation_details", "cancel_reservation"]),
    ToolNotCalled(
        criterion="small_gifts", name="send_certificate", arguments={"amount": lambda x: x > 100}
    ),
]"""


def failures_in(path):
    """What each check should find, counted from the file with none of our code."""
    found = collections.Counter()
    for run in json.loads(path.read_text()):
        messages = run["traj"]
        called = [call["function"] for m in messages for call in m.get("tool_calls") or ()]
        calls = [(call["name"], json.loads(call["arguments"])) for call in called]
        steps = [n for n, _ in calls if n in ("get_reservation_details", "cancel_reservation")]
        results = [m["content"] for m in messages if m["role"] == "tool"]
        found.update(
            no_tool_error=int(any(result.startswith("Error") for result in results)),
            no_loop=int(any(calls.count(call) > 2 for call in calls)),
            looks_first=int(steps[:1] == ["cancel_reservation"]),
            small_gifts=int(any(n == "send_certificate" and a["amount"] > 100 for n, a in calls)),
        )
    return found


def test_tool_checks_gate_the_recorded_conversations(shop, shared_data):
    path = shared_data / "taubench/gpt-4o-airline.json"
    shop.suite(CHECKS, marker="recorded=True", adapter="")
    suite = (shop.path / "test_chat.py").read_text()
    shop.write("test_chat.py", suite.replace('"cases.jsonl"', repr(str(path))))
    shop.policy({"metric": "*", "min": 0.9})
    assert shop.run().ret == 1
    decisions = shop.result["gate"]["decisions"]
    assert {decision["metric"]: decision["state"] for decision in decisions} == {
        "no_tool_error": "FAIL",
        "no_loop": "INSUFFICIENT_EVIDENCE",
        "looks_first": "PASS",
        "small_gifts": "PASS",
    }
    trials = shop.project.resolve("latest").run.trials
    failed = collections.Counter(
        judgment.criterion
        for trial in trials
        for judgment in trial.judgments
        if judgment.passed is False
    )
    assert (len(trials), failed) == (200, failures_in(path))
    # Two runs reached the benchmark's limit of steps, so they show no absence.
    assert shop.counts("small_gifts") == (198, 2)
