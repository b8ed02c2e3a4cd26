"""What the built-in checks share: declared arguments, and knowing the gaps in a recording."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterable
from typing import Any, ClassVar, NoReturn, TypeVar, dataclass_transform

from oloproof.evaluators.base import CUT_OFF, Evaluator
from oloproof.model.case import Subject
from oloproof.model.conversation import NOTHING_TO_APPROVE, Conversation, ToolCall, Turn
from oloproof.model.errors import SetupError, Unavailable

BY_TYPE: Any = None
"""The default criterion of a class that stands for several types. It becomes the type's name."""

_Class = TypeVar("_Class", bound="type[Check]")


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def declared(check: _Class) -> _Class:
    """Make a check's annotated attributes its keyword arguments.

    A fingerprint leaves out an argument that is given at its default, so a default cannot change.
    The check is not itself a dataclass, or a user's dataclass that extends it would get its fields.
    """
    fields = [
        (name, kind, vars(check).get(name, dataclasses.MISSING))
        for name, kind in inspect.get_annotations(check).items()
        if not name.startswith("_")
    ]
    record = dataclasses.make_dataclass(check.__name__, fields, bases=check._records, kw_only=True)

    @functools.wraps(record.__init__)  # type: ignore[misc]
    def initialise(self: Check, *args: Any, **kwargs: Any) -> None:
        self._accept(record(*args, **kwargs))

    check._records = (record,)
    check.__init__ = initialise  # type: ignore[method-assign,assignment]
    return check


class Check(Evaluator):
    """A built-in code check."""

    transcript_only = True
    _records: ClassVar[tuple[type, ...]] = ()
    """The dataclass of its arguments, which a subclass's extends."""

    def _accept(self, record: Any) -> None:
        given = dict(vars(record))
        criterion = given.pop("criterion")
        if getattr(type(record), "criterion", "") is BY_TYPE:
            criterion = criterion or self.type_name
        super().__init__(criterion=criterion, scope=given.pop("scope", None))
        flags = {field.name for field in dataclasses.fields(record) if field.type == "bool"}
        for name, value in given.items():
            setattr(self, name, value)
            if name in flags:
                # From YAML it may come as the text "false", which Python takes for true.
                self._require(name, "true or false", value in (True, False, None))
                setattr(self, name, bool(value))
        self._set_up()

    def _set_up(self) -> None:
        """Refuse the arguments that the check cannot work with, and prepare the others."""

    def _require(self, argument: str, wanted: str, is_so: object) -> None:
        if not is_so:
            self._refuse(f"{argument} is {wanted}; found {getattr(self, argument)!r:.80}")

    def _refuse(self, problem: str) -> NoReturn:
        raise SetupError(f'{type(self).__name__} "{self.criterion}": {problem}') from None


class ConversationCheck(Check):
    """A check that reads the recorded turns."""

    needs_conversation = True


def is_cut_off(subject: Subject) -> bool:
    """Whether a turn in the evaluator's scope may have done things that were not recorded."""
    conversation = subject.conversation
    if conversation is None or subject.turn is not None:
        return False
    if conversation.cut_off is not None:
        return conversation.cut_off
    # A log, an @system or an older run says only that it stopped short, and not how.
    between_turns = ("user_ended", "max_turns", NOTHING_TO_APPROVE)
    return conversation.truncated and conversation.ended not in between_turns


def require_whole(subject: Subject) -> None:
    """Refuse to say that something never happened, where a part of what happened is unseen."""
    if is_cut_off(subject):
        raise Unavailable(CUT_OFF)


def require_calls_seen(turns: Iterable[Turn]) -> None:
    """Refuse turns whose calls could not be read, which would look like turns without calls."""
    for turn in turns:
        if turn.unseen_calls:
            raise Unavailable(f"tool calls are unseen in turn {turn.index}: {turn.unseen_calls}")


def conversation_of(subject: Subject) -> Conversation:
    if subject.conversation is None:
        raise Unavailable("there is no conversation to evaluate")
    return subject.conversation


def turns_of(subject: Subject) -> tuple[Turn, ...]:
    """The turns in the evaluator's scope: one, or all."""
    return (subject.turn,) if subject.turn else conversation_of(subject).turns


def opening_of(subject: Subject) -> tuple[dict[str, Any], ...]:
    """The messages with which the assistant itself opened, without the history in the row."""
    history = subject.conversation.history if subject.conversation else ()
    if not history:
        return ()
    from oloproof.messages.fold import history_in  # Loading it takes time, and few need it.

    opening = history[len(history_in(subject.input)) :]
    if any(message["role"] == "user" for message in opening):
        return ()  # A log has this from an earlier conversation.
    return tuple(message for message in opening if message["role"] == "assistant")


def opening_calls(subject: Subject) -> list[ToolCall]:
    """The calls that the assistant made before the user's first message."""
    calls = (call for message in opening_of(subject) for call in message.get("tool_calls", ()))
    return [ToolCall.from_data(call) for call in calls]
