import pytest
from checks import conversation_checks
from plans import Baseline, Candidate, HandoffRequested


@pytest.fixture(params=[Baseline, Candidate], ids=["baseline", "candidate"])
def adapter(request):
    return request.param()


@pytest.mark.oloproof(
    "data/conversations.jsonl", evaluators=conversation_checks(), stops_on=HandoffRequested
)
def test_comparison(conversation):
    assert all(turn.answer for turn in conversation.turns)
