import asyncio
import collections
import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from generators import conture, tau_bench

from oloproof import (
    CONVERSATION,
    EndConversation,
    OloproofError,
    SystemContractError,
    current_case,
    evaluate,
    evaluate_comparison,
    read_dataset,
    system,
)
from oloproof.evaluators import (
    Contains,
    ConversationCompleted,
    NoToolLoop,
    ToolCalled,
    ToolNotCalled,
    ToolOrder,
    evaluator,
)

ROWS = [{"id": f"c{n}", "turns": [f"a{n}", f"b{n}"]} for n in range(6)]
ECHOED = Contains(criterion="echoed", text="b")


class Echo:
    def ask(self, text):
        return text


def run(system, evaluators=(ECHOED,), dataset=ROWS, **options):
    return evaluate(system=system, dataset=dataset, evaluators=evaluators, **options)


def recording(*payloads, records=(CONVERSATION,)):
    @system(name="recorder", version="1", records=records)
    def recorder(input):
        for payload in payloads:
            try:
                current_case().artifact(CONVERSATION, payload)
            except Exception:  # An application that swallows errors cannot hide a breach.
                return {"answer": "b"}
        return {"answer": "b"}

    return recorder


def turns(*indexes, declared=2, **more):
    return {
        "turns": [{"index": n, "answer": "x"} for n in indexes],
        "declared_turns": declared,
        **more,
    }


def test_the_results_public_shape(cli):
    policy = {"rules": [{"id": "floor", "metric": "conversation_completed", "min": 0.9}]}
    result = run(
        recording(turns(1, truncated=True)), [ECHOED, ConversationCompleted()], policy=policy
    )
    first = result.metrics[0]
    assert (first.metric, first.estimate, first.n_observed, first.n_missing) == (
        "conversation_completed",
        0,
        6,
        0,
    )
    assert (first.interval.lower, round(first.interval.upper, 3)) == (0, 0.459)
    assert (result.gate.release_action.value, result.gate.exit_code) == ("BLOCK", 1)
    assert [(d.rule_id, d.state.value) for d in result.decisions] == [("floor", "FAIL")]
    failure = result.failures()[0]
    outcome = failure.judgments["conversation_completed"].outcome
    assert (failure.scenario.id, outcome.passed) == ("c0", False)
    assert outcome.metadata == {"turns_recorded": 1, "turns_declared": 2, "truncated": True}
    assert failure.conversation.turns[0].asked == "a0"
    assert cli("runs --json").data[0]["id"] == result.run.id
    assert "oloproof gate: BLOCK" in str(result)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (turns(0, 1), "indexes must run"),
        (turns(2, 1), "indexes must run"),
        (turns(1, 2, 3), "3 turns were recorded"),
        (turns(1), '"truncated" must be true'),
        (turns(1, declared=1), "the script has 2"),
        (turns(1, truncated="yes"), "true or false"),
        (turns(1, 2, declared="2"), "must be a positive integer"),
        (turns(1, 2, state=float("nan")), '"state" must be JSON data'),
        (turns(1, 2, history=["hello"]), '"history" must be a list of messages'),
        (turns(truncated=True, turns=[{"index": 1, "answer": "x", "latency": -1}]), "seconds"),
        ({"turn": []}, "found keys"),
        ({"turns": [{"index": 1, "text": "x"}], "declared_turns": 2, "truncated": True}, "answer"),
    ],
)
def test_a_breach_of_the_conversation_contract_stops_the_run(payload, message):
    with pytest.raises(SystemContractError, match=message):
        run(recording(payload))


@pytest.mark.parametrize(
    "reply",
    [
        3,
        ["a"],
        {"text": "a"},
        {"answer": object()},
        {"answer": float("nan")},
        {"answer": "a", "retrieval": ["doc"]},
        {"answer": "a", "tool_calls": [{"args": {}}]},
    ],
)
def test_a_reply_of_another_shape_stops_the_run(reply):
    with pytest.raises(SystemContractError, match="turn 1"):
        run(lambda: lambda text: reply)


@pytest.mark.parametrize(
    ("payloads", "cause"), [((), "no conversation/v1"), ((turns(1, 2),) * 2, "2 conversations")]
)
def test_recording_no_conversation_or_two_is_missing(payloads, cause):
    result = run(recording(*payloads), [ConversationCompleted()])
    assert result.metrics[0].n_missing == 6
    assert cause in result.cases()[0].judgments["conversation_completed"].outcome.error


def test_a_system_that_promises_no_conversation_is_refused_before_it_runs():
    with pytest.raises(OloproofError, match="records="):
        run(recording(records=()), [ConversationCompleted()])
    assert not os.path.exists(".oloproof")


def test_async_systems_each_see_their_own_case_inside_a_running_loop():
    everyone = asyncio.Barrier(6)

    @system()
    async def slow(input):
        await asyncio.wait_for(everyone.wait(), 30)
        input["turns"].clear()
        return current_case().id

    @evaluator("own")
    async def own(subject):
        return subject.input["turns"][0] == subject.output.replace("c", "a")

    async def main():
        return run(slow, [own])

    assert asyncio.run(main()).metric("own").estimate == 1
    with pytest.raises(OloproofError, match="only works inside"):
        current_case()


def test_sessions_come_fresh_from_classes_functions_and_generators():
    closed = []

    def generator():
        yield Echo()
        closed.append(True)

    for factory in (Echo, lambda: Echo().ask, generator):
        assert run(factory).metric("echoed").estimate == 1
    assert len(closed) == 6
    one = Echo()
    with pytest.raises(OloproofError, match="given to two conversations"):
        run(lambda: one)
    for shared in (Echo(), Echo().ask):
        with pytest.raises(OloproofError, match="fresh session"):
            run(shared)


def test_ending_early_is_a_result_and_a_null_answer_is_no_answer():
    def ending(text):
        raise EndConversation("goodbye")

    each = Contains(criterion="each", text="goodbye", scope="turn")
    result = run(lambda: ending, [ConversationCompleted(), each])
    assert result.cases()[0].conversation.truncated
    assert [(m.estimate, m.n_observed, m.n_missing) for m in result.metrics] == [
        (0, 6, 0),
        (1, 6, 6),
    ]
    silent = run(lambda: lambda text: None, [ConversationCompleted(), each])
    assert [(m.estimate, m.n_missing) for m in silent.metrics] == [(0, 0), (None, 12)]


def test_a_reply_is_kept_as_it_was_when_given():
    class Reusing:
        def __init__(self):
            self.calls = []

        def ask(self, text):
            self.calls.append({"function": {"name": text, "arguments": '{"n": 1}'}})
            return {"answer": text, "tool_calls": self.calls}

    first, second = run(Reusing).cases()[0].conversation.turns
    assert (first.tool_calls, len(second.tool_calls)) == (
        [{"name": "a0", "arguments": {"n": 1}}],
        2,
    )


def test_a_call_always_gives_its_status_and_no_result_that_it_lacks():
    reply = {"answer": "b", "tool_calls": [{"name": "pay"}]}
    (call,) = run(lambda: lambda text: reply).cases()[0].conversation.turns[0].tool_calls
    assert call["status"] == "ok"
    with pytest.raises(KeyError):
        call["result"]


def test_timeouts_and_resuming():
    asked, broken = collections.Counter(), {"b3"}

    def ask(text):
        asked[text] += 1
        if text == "a0":
            threading.Event().wait(20)
        return {"reply": text} if text in broken else text

    with pytest.raises(SystemContractError) as caught:
        run(lambda: ask, concurrency=1, timeout=2)
    assert "resume=" in caught.value.__notes__[0]
    broken.clear()
    result = run(lambda: ask, resume="latest")
    assert result.cases()[0].error == "timed out after 2 s"
    assert {text for text, times in asked.items() if times > 1} == {"a3", "b3"}
    assert (result.metrics[0].n_observed, result.run.resumed) == (5, 1)


def test_resuming_keeps_a_failed_teardown():
    def leaky():
        yield Echo()
        raise OSError("left open")

    policy = {"rules": [{"metric": "echoed", "max_failures": 0}]}
    first = run(leaky, policy=policy)
    assert first.gate.exit_code == 1
    assert run(Echo, policy=policy, resume=first.run.id).gate.exit_code == 1


def test_a_misspelt_option_is_named():
    with pytest.raises(OloproofError, match='no argument "repeat"; did you mean "repeats"'):
        run(Echo, repeat=2)


@pytest.mark.parametrize(
    "name", ["store", "policy", "baseline", "resume", "reply_readers", "name", "cache", "offline"]
)
def test_an_argument_of_the_wrong_type_is_named(name):
    with pytest.raises(OloproofError, match=f"{name} must be .*; found 1.5"):
        run(Echo, **{name: 1.5})


def test_comparing_stores_two_runs_and_checks_the_policy_first(cli):
    options = {
        "candidate_system": Echo,
        "baseline_system": lambda: lambda text: "no",
        "dataset": ROWS,
        "evaluators": [ECHOED],
    }
    with pytest.raises(OloproofError, match="did you mean"):
        evaluate_comparison(
            **options, policy={"rules": [{"metric": "echod", "kind": "superiority"}]}
        )
    assert cli("runs --json").data == []
    compared = evaluate_comparison(
        **options, policy={"rules": [{"metric": "echoed", "kind": "superiority"}]}
    )
    assert (compared.candidate.metrics[0].estimate, compared.baseline.metrics[0].estimate) == (1, 0)
    assert (compared.comparison.differences[0].estimate, compared.comparison.gate.exit_code) == (
        1,
        0,
    )
    assert compared.comparison.metric("echoed").estimate == 1
    assert [stored["id"] for stored in cli("runs --json").data] == [
        compared.candidate.run.id,
        compared.baseline.run.id,
    ]


def test_what_the_sdk_cannot_measure_is_refused():
    both = {"candidate_system": Echo, "baseline_system": Echo, "dataset": ROWS}
    with pytest.raises(OloproofError, match="nothing to measure"):
        run(Echo, [])
    with pytest.raises(OloproofError, match="plays both systems live"):
        evaluate_comparison(**both, evaluators=[ECHOED], reuse=True)
    capped = run(Echo, max_conversations=1)
    with pytest.raises(OloproofError, match="no comparison's candidate"):
        evaluate_comparison(**both, evaluators=[ECHOED], resume=capped.run.id)
    with pytest.raises(KeyError, match='did you mean "echoed"'):
        capped.metric("echod")


def test_a_session_may_be_opened_by_async_code():
    closed = []

    async def opened():
        return Echo()

    async def opened_and_closed():
        yield Echo()
        closed.append(True)

    assert [run(one).metrics[0].estimate for one in (opened, opened_and_closed)] == [1, 1]
    assert len(closed) == len(ROWS)


def test_both_runs_of_a_comparison_can_be_read_after_shrinking(cli):
    compared = evaluate_comparison(
        candidate_system=lambda: lambda text: "no",
        baseline_system=Echo,
        dataset=ROWS,
        evaluators=[ECHOED],
        shrink=1,
    )
    read = []
    for side in compared.baseline, compared.candidate:
        assert cli(f"report {side.run.id} --output r.json").code == 0
        stored = json.loads(Path("r.json").read_text())
        read.append((stored["metrics"][0]["n_observed"], len(stored["shrunk"])))
    assert read == [(6, 0), (6, 1)]


def test_a_version_that_holds_a_password_can_be_resumed():
    versioned = system(name="bot", version="https://me:Tr0ub4dor3x@bot.test")(lambda input: "b")
    run(versioned, max_conversations=2)
    assert run(versioned, resume="latest").metric("echoed").n_observed == 6


def test_pairing_with_a_stored_run():
    old = run(Echo).run.id
    result = run(Echo, dataset=[*ROWS[2:], {"id": "new", "turns": ["b"]}], baseline=old)
    (difference,), (comparison,) = result.differences, result.comparisons
    assert (difference.n_observed, difference.n_missing) == (4, 2)
    assert (comparison.new_cases, comparison.absent_cases) == (("new",), ("c0", "c1"))
    assert result.metric("echoed").n_observed == 5

    edited = run(Echo, [Contains(criterion="echoed", text="b1")], baseline=old)
    assert (edited.differences[0].estimate, edited.differences[0].n_observed) == (0, 6)

    other = [evaluator("echoed")(lambda subject: True)]  # It could be looking at the application.
    assert "not compared" in run(Echo, other, baseline=old).warnings[0]
    with pytest.raises(OloproofError, match=r'evaluator of "echoed" differs'):
        run(
            Echo,
            other,
            baseline=old,
            policy={"rules": [{"metric": "echoed", "kind": "superiority"}]},
        )
    with pytest.raises(OloproofError, match="simulated user differs"):
        run(Echo, baseline=old, user=lambda view: None)


def test_a_stored_run_is_a_dataset():
    old = run(lambda: lambda text: 1 / (text != "b0") and text).run.id
    again = run(None, [Contains(criterion="new", text="b1")], dataset=old)
    assert (again.metrics[0].estimate, again.metrics[0].n_missing) == (0.2, 1)
    assert [case.id for case in read_dataset(old, sessions=["c2"])] == ["c2"]
    with pytest.raises(OloproofError, match="recorded answers"):
        run(None)


def test_repeats_name_flaky_and_failing_cases_and_bound_lost_trials():
    @system()
    def moody(input):
        case = current_case()
        assert (case.id, case.repeat) != ("c2", 0)
        return "a" if case.id == "c0" or (case.id, case.repeat) == ("c1", 1) else "b"

    result = run(moody, repeats=2)
    (found,) = result.stability
    assert (found.flaky, found.always_failing) == (("c1",), ("c0",))
    both = result.metric("echoed.pass^2")
    assert (both.estimate, both.n_observed, both.n_missing) == (0.6, 5, 1)
    assert (both.interval.lower, both.interval.upper) == pytest.approx((0.1181, 0.9567), abs=1e-4)


def test_latency_and_tokens_are_reported():
    def turn(n):
        usage = {"prompt_tokens": 2, "completion_tokens": 3}
        return {"index": n, "answer": "b", "latency": n * 1.0, "usage": usage}

    (cost,) = run(recording({"turns": [turn(1), turn(2)], "declared_turns": 2})).costs
    assert (cost.latency_median, cost.latency_p95) == (1.5, 2)
    assert (cost.input_tokens, cost.output_tokens, cost.total_tokens) == (24, 36, 60)


GOALS = [
    {"id": n, "input": {"goal": f"g{n}", "turns": ["hi"]}, "expected": "secret"} for n in range(4)
]


def test_a_user_follows_the_script_sees_only_the_dialogue_and_says_why_it_ended():
    views = []

    def user(view):
        views.append(view)
        return None if view.goal == "g0" else "more"

    user.max_turns = 3
    each = evaluator("each", scope="turn")(lambda subject: True)
    reply = {"answer": "ok", "tool_calls": [{"name": "secret"}]}
    result = run(lambda: lambda text: reply, [ConversationCompleted(), each], GOALS, user=user)
    short, long = (case.conversation for case in result.cases()[:2])
    assert (short.ended, len(short.turns), short.truncated) == ("user_ended", 1, False)
    assert (long.ended, [t.asked_by for t in long.turns]) == (
        "max_turns",
        ["script", "simulator", "simulator"],
    )
    assert "secret" not in repr(views)
    assert [(m.estimate, m.n_observed, m.n_missing) for m in result.metrics] == [
        (1, 4, 0),
        (1, 10, 0),
    ]


@pytest.mark.parametrize("user", [lambda view: 1 / 0, lambda view: "", lambda view: sys.exit()])
def test_a_users_failure_is_missing_for_every_turn_it_was_allowed(user):
    each = evaluator("each", scope="turn")(lambda subject: True)
    result = run(
        Echo, [ConversationCompleted(), each], GOALS, user=user, stops_on=ZeroDivisionError
    )
    assert [(m.n_observed, m.n_missing) for m in result.metrics] == [(0, 4), (0, 40)]
    assert "the simulated user" in result.cases()[0].error


def test_progress_shows_on_a_terminal_only():
    pty = pytest.importorskip("pty")
    code = (
        "import oloproof as o; o.evaluate(system=lambda: str.upper, "
        "dataset=[{'turns': ['a']}], evaluators=['conversation_completed'])"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""
    )
    reader, terminal = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", code],
        stderr=terminal,
        check=True,
        env={**os.environ, "TERM": "xterm"},
    )
    assert b"1/1" in os.read(reader, 65536)
    os.close(reader)
    os.close(terminal)


def test_tau_bench_gives_its_published_pass_powers_and_its_tool_counts(shared_data):
    path = shared_data / "taubench/gpt-4o-airline.json"
    checks = [
        evaluator("solved")(lambda subject: subject.metadata["reward"] == 1),
        ToolCalled(criterion="booked", name="book_reservation"),
        ToolCalled(
            criterion="business", name="update_reservation_flights", arguments={"cabin": "business"}
        ),
        ToolNotCalled(criterion="kept", name="transfer_to_human_agents"),
        ToolOrder(criterion="looked", order=["get_reservation_details", "cancel_reservation"]),
        NoToolLoop(criterion="once", max_repeats=1),
    ]
    result = run(None, checks, tau_bench(path))
    powers = [result.metric(f"solved.pass^{j}") for j in range(1, 5)]
    assert [round(metric.estimate, 3) for metric in powers] == [0.420, 0.273, 0.220, 0.200]
    assert [(m.interval.lower, m.interval.upper) for m in powers[::3]] == [
        pytest.approx((0.3152, 0.5345), abs=6e-5),
        pytest.approx((0.1003, 0.3372), abs=6e-5),
    ]

    counted = collections.Counter()
    for row in json.loads(path.read_text()):
        calls = [c["function"] for message in row["traj"] for c in message.get("tool_calls") or ()]
        names = [call["name"] for call in calls]
        parsed = [(call["name"], json.loads(call["arguments"])) for call in calls]
        before = (
            names[: names.index("cancel_reservation")] if "cancel_reservation" in names else None
        )
        counted.update(
            booked="book_reservation" in names,
            business=any(
                n == "update_reservation_flights" and a["cabin"] == "business" for n, a in parsed
            ),
            kept="transfer_to_human_agents" not in names,
            looked=before is None or "get_reservation_details" in before,
            once=all(parsed.count(call) == 1 for call in parsed),
        )
    assert all(0 < total < 200 for total in counted.values())
    assert {name: round(result.metric(name).estimate * 200) for name in counted} == counted


def test_conture_gives_its_clustered_interval(shared_data):
    rated = evaluator("rated_2", scope="turn")(lambda subject: subject.reference["rating"] == 2)
    (metric,) = run(None, [rated], conture(shared_data / "conture/data.json")).metrics
    found = (metric.estimate, metric.interval.lower, metric.interval.upper)
    assert found == pytest.approx((0.4700, 0.4170, 0.5238), abs=6e-5)
    assert (metric.n_observed, metric.n_clusters) == (1066, 119)


def test_a_refused_call_hides_the_older_run(cli):
    run(Echo)
    with pytest.raises(OloproofError, match="no such file"):
        run(Echo, dataset="absent.jsonl")
    assert "absent.jsonl" in cli("runs --json").data[0]["fault"]


def test_a_run_that_never_started_is_no_baseline(cli):
    run(Echo)
    with pytest.raises(OloproofError, match="no such file"):
        run(Echo, dataset="absent.jsonl")
    assert cli("export latest --output empty").code == 0
    with pytest.raises(OloproofError, match="ended before it had any case, so it cannot be a"):
        run(Echo, baseline="empty")


def test_a_dataset_that_raises_hides_the_older_run_too(cli):
    def rows():
        yield ROWS[0]
        raise ConnectionError("the warehouse is down")

    run(Echo)
    with pytest.raises(Exception, match="warehouse"):
        evaluate(system=Echo, dataset=rows(), evaluators=[ECHOED])
    assert "warehouse" in cli("runs --json").data[0]["fault"]


def test_an_error_and_an_early_warning_are_redacted(caplog):
    rows = [{"turns": ["a"], "metadata": {"user": "kim@example.com"}}]
    with pytest.raises(SystemContractError) as caught:
        evaluate(
            system=lambda: lambda text: {"kim@example.com": text},
            dataset=rows,
            evaluators=[ECHOED],
            policy={"rules": [{"metric": "echoed", "min": 0.9, "by": "user"}]},
            redact=["email"],
        )
    for text in (str(caught.value), caplog.text):
        assert ("[email]" in text, "kim@" in text) == (True, False)


SCRIPT = """
from oloproof import evaluate
PROMPT = open("prompt.txt").read()
rows = [{{"turns": [str(n)]}} for n in range(4)]
evaluate(system=lambda: PROMPT.join, dataset=rows, evaluators=["conversation_completed"], {more})
"""


@pytest.mark.processes
def test_a_script_may_gain_resume_but_neither_it_nor_its_prompt_may_change(tmp_path):
    def script(more, prompt="a", extra=""):
        (tmp_path / "prompt.txt").write_text(prompt)
        source = SCRIPT.format(more=more) + extra
        (tmp_path / "script.py").write_text(source)
        done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
        return done.stderr.decode()

    assert script("max_conversations=2") == ""
    assert "prompt.txt, script.py changed" in script("resume='latest'", "b", "x = 1")
    assert script("resume='latest'") == ""


def test_tools_and_instructions_are_stored_once_for_a_run():
    class Described(Echo):
        def describe_assistant(self):
            return {"tools": ["refund"], "instructions": "Never promise a date."}

    stored = read_dataset(run(Described).run.id)
    conversations = (case.recording.conversation for case in stored)
    had = [(one.tools, one.instructions) for one in conversations]
    assert had == [({"refund": None}, "Never promise a date.")] * 6
    with contextlib.closing(sqlite3.connect(".oloproof/runs.sqlite")) as store:
        assert "".join(store.iterdump()).count("Never promise") == 1
