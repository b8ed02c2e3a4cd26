"""A real model as judge, assistant and simulated user. Proves the protocol, not the model.

Opt in with OLOPROOF_LIVE_BASE_URL, OLOPROOF_LIVE_MODEL and, if needed, OLOPROOF_LIVE_API_KEY.
"""

import os

import pytest

import oloproof
from oloproof.evaluators import (
    ConversationCompleted,
    ConversationJudge,
    GoalReached,
    UserFrustration,
    make_judge,
)
from oloproof.model.errors import ProviderRefusedError
from oloproof.systems import OpenAIChat, SimulatedUser

LIVE = {
    "base_url": os.environ.get("OLOPROOF_LIVE_BASE_URL"),
    "model": os.environ.get("OLOPROOF_LIVE_MODEL"),
    "api_key_env": "OLOPROOF_LIVE_API_KEY",
    "timeout": 600,
}
SHOP = "You work for a shop. Basic costs $10 a month and Pro $20. Answer in one sentence."
SCRIPT = [{"id": "pro", "input": {"turns": ["Tell me about Pro.", "How much is it?"]}}]

pytestmark = pytest.mark.skipif(not LIVE["base_url"], reason="set OLOPROOF_LIVE_BASE_URL to run")


def assistant():
    return OpenAIChat(system_prompt=SHOP, **LIVE)


def canned():
    return lambda text: "Pro costs $20 a month."


def on_plan(**settings):
    rubric = "Pass if every answer is about the Pro plan."
    return ConversationJudge(criterion="on_plan", rubric_text=rubric, **LIVE | settings)


@pytest.fixture
def run(tmp_path):
    def run(system, evaluators, dataset=SCRIPT, **options):
        result = oloproof.evaluate(
            system=system, dataset=dataset, evaluators=evaluators, store=tmp_path, **options
        )
        (case,) = result.cases()
        print(f"\n{case.conversation}\n{case.judgments}\n{result.run.usage}")
        return result, case

    return run


def test_as_judge_and_then_from_the_cache(run):
    stars = make_judge(
        name="stars",
        instructions="Rate how helpful the assistant is in {{ conversation }}.",
        feedback_value_type=int,
        score_range=(1, 5),
        **LIVE,
    )
    judges = [on_plan(), UserFrustration(**LIVE), stars]
    (first, _), (second, _) = run(canned, judges), run(canned, judges)
    assert {(metric.n_observed, metric.n_missing) for metric in first.metrics} == {(1, 0)}
    assert first.run.usage.calls == 3 and first.run.usage.output_tokens > 0
    assert (second.run.usage.calls, second.run.usage.cache_hits) == (0, 3)
    assert [m.estimate for m in second.metrics] == [m.estimate for m in first.metrics]


def test_a_cut_off_verdict_is_missing(run):
    result, case = run(canned, [on_plan(max_tokens=3)])
    assert result.metrics[0].n_missing == 1
    assert "cut off" in case.judgments["on_plan"].outcome.error


@pytest.mark.skipif(not os.environ.get("OLOPROOF_LIVE_API_KEY"), reason="the server takes no key")
def test_a_wrong_key_stops_the_run(run, monkeypatch):
    monkeypatch.setenv("OLOPROOF_LIVE_API_KEY", "not-the-key")
    with pytest.raises(ProviderRefusedError, match="OLOPROOF_LIVE_API_KEY"):
        run(canned, [on_plan()])


def test_as_assistant(run):
    _, case = run(assistant, [ConversationCompleted()])
    first, second = case.conversation.turns
    assert case.judgments["conversation_completed"].outcome.passed
    assert second.usage["input_tokens"] > first.usage["input_tokens"]


def test_as_assistant_streamed_and_not(run):
    history = [{"role": "assistant", "content": "Welcome to the shop."}]
    rows = [{"input": {**SCRIPT[0]["input"], "history": history}}]

    def turns(stream):
        settings = {"temperature": 0, "max_tokens": 40, "stream": stream, **LIVE}
        _, case = run(
            lambda: OpenAIChat(system_prompt=SHOP, **settings), [ConversationCompleted()], rows
        )
        return case.conversation.turns

    whole = turns(stream=False)
    streamed = turns(stream=True)
    assert streamed[0].usage["input_tokens"] == whole[0].usage["input_tokens"]
    assert streamed[1].usage["input_tokens"] > streamed[0].usage["input_tokens"]
    for turn in streamed:
        assert turn.answer.strip() and turn.usage["model"] == LIVE["model"]
        assert 0 < turn.first_token < turn.latency


def test_as_simulated_user(run):
    rows = [{"input": {"goal": "Find out what the Pro plan costs.", "persona": "In a hurry."}}]
    user = SimulatedUser(max_turns=3, **LIVE)
    _, case = run(assistant, [GoalReached(**LIVE)], rows, user=user)
    assert {turn.asked_by for turn in case.conversation.turns} == {"simulator"}
    assert case.conversation.ended in ("user_ended", "max_turns")
    assert case.judgments["goal_reached"].outcome.passed is not None


def test_its_replies_are_reused_until_a_request_differs(tmp_path):
    def play(last_question, **options):
        rows = [
            {
                "id": plan,
                "turns": [f"Tell me about {plan}.", last_question if plan == "Pro" else "Why?"],
            }
            for plan in ("Basic", "Pro")
        ]
        result = oloproof.evaluate(
            system=lambda: OpenAIChat(system_prompt=SHOP, temperature=1, stream=True, **LIVE),
            dataset=rows,
            evaluators=[ConversationCompleted()],
            store=tmp_path,
            **options,
        )
        print(f"\n{result}")
        return result, [[turn.answer for turn in x.conversation.turns] for x in result.cases()]

    recorded, said = play("How much is it?", record=True)
    for option in "reuse", "offline":
        result, again = play("How much is it?", baseline=recorded.run.id, **{option: True})
        assert (again, result.reuse.reused_calls, result.reuse.live_calls) == (said, 4, 0)
    result, changed = play("Is it monthly?", baseline=recorded.run.id, reuse=True)
    assert (changed[0], changed[1][0]) == (said[0], said[1][0])
    assert (result.reuse.reused_calls, result.reuse.live_calls) == (3, 1)
