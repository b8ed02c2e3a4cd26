"""The suite that made the stored data beside it. It has every evaluator of release 0.1.0."""

import json
from typing import Literal

import pytest

from oloproof import SimulatedUser
from oloproof import evaluators as e


def model(request):
    """Answers any judge: the first choice for a good conversation, and else the last."""
    good = "good" in request.subject.output["answer"]
    key, schema = list(request.schema["properties"].items())[-1]
    choices = schema.get("enum", [True, False])
    return json.dumps({"rationale": "read", key: choices[0 if good else -1]})


def customer(request):
    return json.dumps({"done": True, "message": ""})


def at_most(limit):
    return e.evaluator("short")(lambda subject: len(subject.output["answer"]) <= limit)


class Length(e.Evaluator):
    score_range = (0, 1)

    def __init__(self, *, scale):
        super().__init__(criterion="length")
        self.scale = scale

    def evaluate(self, subject):
        return len(subject.output["answer"]) / self.scale


EVALUATORS = [
    e.ConversationCompleted(),
    e.ExactMatch(criterion="exact", casefold=True),
    e.Contains(criterion="contains", expected_field="order"),
    e.Regex(criterion="regex", pattern="^good", scope="turn"),
    e.JsonSchema(criterion="schema", schema={"type": "string"}),
    e.ToolCalled(name="check", expected_arguments={"order": "order"}),
    e.ToolNotCalled(name="refund", arguments={"amount": lambda amount: amount > 500}),
    e.ToolOrder(order=["check", "refund"]),
    e.NoToolLoop(),
    e.MaxLatency(seconds=60),
    e.EveryTurn(e.Contains(criterion="says_good", text="good", scope="turn")),
    at_most(10),
    Length(scale=10),
    e.RubricJudge(criterion="rubric", rubric_text="It is good.", provider=model),
    e.ConversationJudge(criterion="polite", rubric_text="It is polite.", provider=model),
    e.EveryTurn(e.RelevanceToQuery(criterion="relevant", provider=model)),
    e.ConversationCompleteness(provider=model),
    e.KnowledgeRetention(provider=model),
    e.UserFrustration(provider=model),
    e.GoalReached(provider=model),
    e.RelevanceToQuery(provider=model),
    e.Groundedness(provider=model),
    e.make_judge(
        name="tone",
        instructions="Rate {{ conversation }}.",
        feedback_value_type=Literal["warm", "cold"],
        passing=["warm"],
        provider=model,
    ),
]

# No run asks these, since they need a server. Their fingerprints are in fingerprints.json.
HOSTED = [
    e.RubricJudge(criterion="openai", rubric_text="It is good.", model="openai:/gpt-5-mini"),
    e.GoalReached(criterion="anthropic", model="anthropic:/claude-haiku-4-5", max_tokens=500),
]


@pytest.fixture
def adapter(case):
    order = case.expected["order"]
    calls = [
        {"name": "check", "arguments": {"order": order}, "result": "paid"},
        {"name": "refund", "arguments": {"amount": 20}, "result": "done"},
    ]
    reply = {
        "answer": f"{'good' if int(order) % 2 else 'bad'} {order}",
        "tool_calls": calls,
        "retrieval": {"query": order, "candidates": [{"doc_id": "terms", "text": "30 days"}]},
        "usage": {"input_tokens": 9, "output_tokens": 4},
    }
    return lambda text: reply


USER = SimulatedUser(provider=customer, max_turns=3)


@pytest.mark.oloproof("cases.jsonl", evaluators=EVALUATORS, user=USER)
def test_refunds(output):
    assert output["answer"]
