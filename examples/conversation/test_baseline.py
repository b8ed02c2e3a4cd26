import pytest
from checks import conversation_checks
from plans import Baseline, HandoffRequested


@pytest.fixture
def adapter():
    return Baseline()


@pytest.mark.oloproof(
    "data/conversations.jsonl", evaluators=conversation_checks(), stops_on=HandoffRequested
)
def test_baseline(conversation):
    assert all(turn.answer for turn in conversation.turns)
