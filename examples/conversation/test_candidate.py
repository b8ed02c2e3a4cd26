import pytest
from checks import conversation_checks
from plans import Candidate, HandoffRequested


@pytest.fixture
def adapter():
    return Candidate()


@pytest.mark.oloproof(
    "data/conversations.jsonl", evaluators=conversation_checks(), stops_on=HandoffRequested
)
def test_candidate(conversation):
    assert all(turn.answer for turn in conversation.turns)
