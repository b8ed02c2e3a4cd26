import pytest
from assistant import ask

from oloproof.evaluators import Contains, ConversationCompleted


@pytest.fixture
def adapter():
    yield ask


@pytest.mark.oloproof(
    "cases.jsonl", evaluators=[ConversationCompleted(), Contains(criterion="noted", text="Noted")]
)
def test_chat(conversation):
    assert conversation.turns
