"""What a run shows besides its decisions: latency, tokens and cost."""

import attrs
from staged import arm_of, gate, policy_of

from oloproof.model.calls import Price
from oloproof.model.case import Judgment, Recording
from oloproof.model.conversation import Conversation, Turn

FLOOR = {"min": 0.5}


def recorded(*recordings):
    arm = arm_of("P" * len(recordings))
    judgments = (Judgment(criterion="m", passed=True),)
    for (key, trial), recording in zip(arm.trials.items(), recordings, strict=True):
        arm.trials[key] = attrs.evolve(trial, recording=recording, judgments=judgments)
    return arm


def talk(*turns):
    turns = tuple(Turn(index=n, answer="", **turn) for n, turn in enumerate(turns, 1))
    return Conversation(turns=turns, declared_turns=2)


def test_a_timeout_counts_in_the_latency_and_a_crash_does_not():
    arm = recorded(
        Recording(conversation=talk({"latency": 1.0}), error="late", timed_out=True, seconds=31.0),
        Recording(error="late", timed_out=True, seconds=30.0),
        Recording(error="boom", seconds=0.001),
    )
    (cost,) = gate(arm, policy_of(FLOOR)).costs
    assert (cost.latency_median, cost.latency_p95) == (30, 30)


def test_the_cost_is_given_only_where_every_reply_has_one():
    tokens = {"model": "small", "input_tokens": 1_000_000, "output_tokens": 500_000}
    arm = recorded(Recording(conversation=talk({"usage": tokens}, {"usage": {"cost": 0.25}})))
    crashed = Conversation(turns=(Turn(index=1),), declared_turns=2)
    arm = recorded(arm.trials["c0", 0].recording, Recording(conversation=crashed, error="boom"))
    priced = gate(arm, policy_of(FLOOR), prices={"small": Price(input=1, output=4)})
    assert (priced.costs[0].cost, priced.costs[0].total_tokens) == (3.25, 1_500_000)
    other = gate(arm, policy_of(FLOOR), prices={"large": Price(input=1, output=4)})
    assert other.costs[0].cost is None
    assert 'model "small" has no price' in other.warnings[0]
