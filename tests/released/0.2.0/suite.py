"""The suite that made the stored data beside it. It has every evaluator of release 0.2.0."""

import json
import os
from typing import Literal

import pytest

from oloproof import evaluators as e

RUDE = "rude"


def says(text, word):
    return word in text


def model(request):
    """Answers any judge: the first choice for a polite conversation, and else the last."""
    polite = not says(request.subject.output["answer"], RUDE)
    key, schema = list(request.schema["properties"].items())[-1]
    choices = schema.get("enum", [True, False])
    return json.dumps({"rationale": "read", key: choices[0 if polite else -1]})


def prefers_first(request):
    key, schema = list(request.schema["properties"].items())[-1]
    return json.dumps({"rationale": "read", key: schema["enum"][0]})


@e.evaluator("no_insult", transcript_only=True)
def no_insult(subject):
    return not says(subject.output["answer"], "fool")


@e.evaluator("has_state")
def has_state(subject):
    return subject.state is not None


class OwnJudge(e.Evaluator):
    is_judge = True
    transcript_only = True
    rubric = "It is not rude."

    def evaluate(self, subject):
        return not says(subject.output["answer"], RUDE)


EVALUATORS = [
    e.ConversationCompleted(),
    e.ConversationCompleted(criterion="not_blank", allow_blank=False),
    e.ExactMatch(criterion="exact", field="status"),
    e.Contains(criterion="contains", expected_field="order"),
    e.Contains(criterion="whole", expected_field="order", whole_word=True),
    e.Regex(criterion="regex", pattern="Looking", scope="turn"),
    e.NumberMatch(expected_field="order"),
    e.JsonMatch(field="status"),
    e.JsonSchema(criterion="schema", field="status", schema={"type": "integer"}),
    e.ToolCalled(name="check", expected_arguments={"order": "order"}),
    e.ToolNotCalled(name="refund", arguments={"amount": lambda amount: amount > 500}),
    e.ToolOrder(order=["check", "refund"]),
    e.ToolsMatch(order="in_order"),
    e.ToolsMatch(criterion="tools_share", partial=True),
    e.NoToolLoop(max_repeats=3),
    e.EndState(),
    e.MaxLatency(seconds=60),
    e.MaxTokens(limit=1000, scope="turn"),
    e.MaxCost(limit=1, model="small", scope="turn"),
    e.EveryTurn(e.Contains(criterion="looks", text="Looking", scope="turn")),
    no_insult,
    has_state,
    OwnJudge(criterion="own_judge"),
    e.ConversationJudge(criterion="polite", rubric_text="It is polite.", provider=model),
    e.RubricJudge(criterion="rubric", rubric_text="It is good.", provider=model),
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
    e.PairwiseJudge(criterion="better", rubric_text="Prefer the kinder.", provider=prefers_first),
]

# No run asks these, since they need a server. Their fingerprints are in fingerprints.json.
HOSTED = [
    e.RubricJudge(criterion="openai", rubric_text="It is good.", model="openai:/gpt-5-mini"),
    e.GoalReached(criterion="anthropic", model="anthropic:/claude-haiku-4-5", max_tokens=500),
    e.PairwiseJudge(criterion="pairs", rubric_text="Prefer one.", model="openai:/gpt-5-mini"),
]


class Assistant:
    """It speaks, calls two tools, and speaks again. With BROKEN set, it forgets order 2."""

    def __init__(self, order):
        self.order = order

    def start_conversation(self, history):
        pass

    def ask(self, text):
        forgets = os.environ.get("BROKEN") and self.order == "2"
        manner = "rude" if int(self.order) % 3 == 1 else "kind"
        calls = [
            {"id": "1", "name": "check", "arguments": {"order": self.order}},
            {"id": "2", "name": "refund", "arguments": {"amount": 20}},
        ]
        answer = f"Looking.\n\nA {manner} word on {'it' if forgets else self.order}"
        if text == "Thanks.":
            return self.record(text, answer)
        return [
            {"role": "assistant", "content": "Looking.\n\nOne moment.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "1", "content": "paid"},
            {"role": "tool", "tool_call_id": "2", "content": "done"},
            {"role": "assistant", "content": answer},
        ]

    def record(self, text, answer):
        return {
            "answer": answer,
            "tool_calls": [],
            "status": 200,
            "retrieval": {"query": text, "candidates": [{"doc_id": "terms", "text": "30 days"}]},
            "usage": {"input_tokens": 9, "output_tokens": 4, "model": "small"},
        }

    def end_state(self):
        return {"refunded": self.order}


@pytest.fixture
def adapter(case):
    return Assistant(case.expected["order"])


@pytest.mark.oloproof("cases.jsonl", evaluators=EVALUATORS)
def test_refunds(output):
    assert output["answer"]
