"""Whatever stops a run in the middle of some work leaves no half of it as a result."""

import collections
import threading

import pytest
from judged import AGREEING, label
from judged import run as run_recorded
from model_server import chat, error, server, verdict  # noqa: F401
from workshop import shop  # noqa: F401

import oloproof
from oloproof.evaluators import Contains, ConversationJudge

ROWS = [{"id": f"c{n}", "turns": [f"c{n}"]} for n in range(2)]
GOOD = Contains(criterion="good", text="right")


def run(ask, **options):
    return oloproof.evaluate(system=lambda: ask, dataset=ROWS, evaluators=[GOOD], **options)


def test_an_interrupt_in_one_conversation_does_not_wait_for_another():
    began = threading.Event()
    released = threading.Event()
    answered = []

    def ask(text):
        if text == "c1":
            began.wait(10)
            raise KeyboardInterrupt
        began.set()
        released.wait(10)
        answered.append(text)

    with pytest.raises(KeyboardInterrupt):
        run(ask)
    assert answered == []
    released.set()


def test_a_replay_that_stopped_the_run_is_played_again_and_is_not_taken_for_a_skip():
    asked = collections.Counter()

    def ask(text):
        asked[text] += 1
        if text == "c0":
            return "right"
        return {1: "wrong", 2: {"no answer": 1}}.get(asked[text], "right")

    gated = {
        "baseline": run(lambda text: "right").run.id,
        "policy": {"rules": [{"metric": "good", "max_regressions": 0}]},
    }
    with pytest.raises(oloproof.SystemContractError):
        run(ask, **gated)
    resumed = run(ask, resume="latest", **gated)
    assert [(case.scenario.id, case.error) for case in resumed.failures()] == [("c1", None)]
    assert asked["c1"] == 3


def test_a_judge_is_not_measured_on_the_kept_labels_that_came_before_a_cap(server):  # noqa: F811
    run_recorded(AGREEING)
    label()
    oloproof.validate_judge("good", by="model", keep=True)
    server.script(lambda sent: chat(verdict()))
    judge = ConversationJudge(criterion="good", rubric_text="Good?", base_url=server.url, model="m")
    prices = {"m": {"input": 1, "output": 1}}
    result = run_recorded(AGREEING[:1], judge, prices=prices, max_cost=1e-6, concurrency=1)
    assert (result.run.capped, len(server.requests)) == ("the cost cap of 1e-06", 1)
    assert "was measured on" not in str(result)


def test_a_key_refused_while_the_baseline_is_judged_stops_the_run_cleanly(shop, server):  # noqa: F811
    def judged_by(rubric):
        judge = f"criterion='good', rubric_text={rubric!r}, base_url={server.url!r}, model='m'"
        shop.suite(f"[ConversationJudge({judge})]", prelude="from oloproof.evaluators import *")

    shop.cases("fine")
    server.script(lambda sent: chat(verdict()) if "Kind?" in str(sent.json) else error(401))
    judged_by("Kind?")
    assert shop.run(gate=False).ret == 0
    judged_by("Brief?")
    stopped = shop.run("--oloproof-baseline=latest", gate=False)
    assert (stopped.ret, "401" in stopped.text, "INTERNALERROR" in stopped.text) == (2, True, False)
    assert len(shop.calls()) == 2  # Those are the baseline's own.
