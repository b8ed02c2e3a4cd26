import os
import sqlite3

import pytest
from refunds import RefundAgent, create_orders, customer

from oloproof.evaluators import ConversationCompleted, EndState, NoToolLoop, ToolCalled, ToolOrder


@pytest.fixture
def db(case, tmp_path):
    """A database of its own for each conversation, seeded from the row."""
    connection = sqlite3.connect(tmp_path / "shop.sqlite")
    create_orders(connection, case.input["orders"])
    yield connection
    connection.close()


@pytest.fixture
def adapter(case, db):
    haste = 0 if os.environ.get("AGENT") == "fixed" else 0.15
    return RefundAgent(db, seed=f"{case.id}/{case.repeat}", haste=haste)


@pytest.mark.oloproof(
    "refunds.jsonl",
    user=customer,
    repeats=4,
    parallel_fixtures=["db"],
    evaluators=[
        ConversationCompleted(),
        ToolOrder(criterion="checks_first", order=["check_order", "issue_refund"]),
        ToolCalled(
            criterion="right_order", name="check_order", expected_arguments={"order": "order"}
        ),
        NoToolLoop(),
        EndState(),
    ],
)
def test_refunds(conversation):
    assert conversation.ended == "user_ended"
    calls = [call for turn in conversation.turns for call in turn.tool_calls]
    if any(call["status"] == "error" for call in calls):
        assert "is refunded" not in conversation.turns[-1].answer
