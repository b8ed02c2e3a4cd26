import pytest

from oloproof.evaluators.apply import apply
from oloproof.evaluators.base import bind
from oloproof.evaluators.fingerprint import specify
from oloproof.model.case import Case, Recording
from oloproof.model.conversation import Conversation, read_reply
from oloproof.providers import Models


def judgments(check, *replies, expected=None, prices=None, recording=None, **conversation):
    """What `check` makes of a conversation with these replies, or of `recording`."""
    turns = tuple(read_reply(reply, index=n) for n, reply in enumerate(replies, 1))
    conversation.setdefault("declared_turns", len(turns) + conversation.get("truncated", False))
    recording = recording or Recording(conversation=Conversation(turns=turns, **conversation))
    check = bind(check, Models(prices=prices))
    case = Case(id="c", input={}, expected=expected)
    return list(apply(check, specify(check), case, recording, lambda value: value, ()))


@pytest.fixture(scope="session")
def judge():
    """Gives the one judgment of an evaluator in case scope."""

    def judge(*arguments, **settings):
        (judgment,) = judgments(*arguments, **settings)
        return judgment

    return judge


@pytest.fixture
def words():
    return lambda *arguments, **settings: [j.word for j in judgments(*arguments, **settings)]
