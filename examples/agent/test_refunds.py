import os

import pytest
from refunds import RefundAgent, customer

from oloproof.evaluators import NoToolLoop, ToolCalled, ToolOrder


@pytest.fixture
def adapter(case):
    haste = 0 if os.environ.get("AGENT") == "fixed" else 0.15
    return RefundAgent(seed=f"{case.id}/{case.repeat}", haste=haste)


@pytest.mark.oloproof(
    "refunds.jsonl",
    user=customer,
    repeats=4,
    evaluators=[
        ToolOrder(criterion="checks_first", order=["check_order", "issue_refund"]),
        ToolCalled(
            criterion="right_order", name="check_order", expected_arguments={"order": "order"}
        ),
        NoToolLoop(),
    ],
)
def test_refunds(conversation):
    assert conversation.ended == "user_ended"
