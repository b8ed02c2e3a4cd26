import pytest

from oloproof.evaluators import Contains, ConversationCompleted


class ShopAssistant:
    """A stand-in that needs no model. Replace it with a client for your own assistant."""

    def __init__(self):
        self.order = None

    def ask(self, text):
        numbers = [word.strip("#.,?!") for word in text.split() if word.startswith("#")]
        self.order = numbers[0] if numbers else self.order
        if self.order is None:
            return "Which order is this about?"
        return f"Order {self.order} has shipped and arrives on Friday."


@pytest.fixture
def adapter():
    return ShopAssistant()  # A fresh session for each conversation.


@pytest.mark.oloproof(
    "conversations.jsonl",
    evaluators=[
        ConversationCompleted(),
        Contains(criterion="remembers_order", expected_field="order"),
    ],
)
def test_orders(conversation):
    assert all(len(turn.answer) < 200 for turn in conversation.turns)
