"""Checks on a conversation as a whole, and what every check needs to know of its gaps."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from oloproof.evaluators.apply import (
    CUT_OFF,
    UNANSWERED,
    Asserted,
    answered_turns,
    settle,
    value_of,
)
from oloproof.evaluators.base import Evaluator, bind, flag
from oloproof.evaluators.checks.matching import differences, expected_value
from oloproof.evaluators.fingerprint import specify
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Subject, Verdict
from oloproof.model.conversation import NOTHING_TO_APPROVE, Conversation, Turn
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.words import some

if TYPE_CHECKING:
    from oloproof.providers import Models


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


class ConversationCheck(Evaluator):
    """A check that reads the recorded turns."""

    needs_conversation = True
    transcript_only = True


def conversation_of(subject: Subject) -> Conversation:
    if subject.conversation is None:
        raise Unavailable("there is no conversation to evaluate")
    return subject.conversation


def turns_of(subject: Subject) -> tuple[Turn, ...]:
    """The turns in the evaluator's scope: one, or all."""
    return (subject.turn,) if subject.turn else conversation_of(subject).turns


def opening_of(subject: Subject) -> tuple[dict[str, Any], ...]:
    """The messages with which the assistant itself opened, as against the row's given history."""
    history = subject.conversation.history if subject.conversation else ()
    if not history:
        return ()
    from oloproof.messages import history_in  # Loading the readers takes time, and few need it.

    opening = history[len(history_in(subject.input)) :]
    if any(message["role"] == "user" for message in opening):
        return ()  # A log has this from an earlier conversation.
    return tuple(message for message in opening if message["role"] == "assistant")


class ConversationCompleted(ConversationCheck):
    """Passes when every declared turn got a whole reply: some text, a call or a refusal.

    With `allow_blank`, an empty text counts as a reply too.
    """

    type_name = "conversation_completed"

    def __init__(
        self, *, criterion: str = "conversation_completed", allow_blank: bool = False
    ) -> None:
        super().__init__(criterion=criterion)
        self.allow_blank = flag(self, "allow_blank", allow_blank)

    def _identity(self) -> dict[str, Any]:
        # The argument counts where it is given, so that stored fingerprints hold with any default.
        return {"allow_blank": self.allow_blank} if "allow_blank" in self._arguments else {}

    def evaluate(self, subject: Subject) -> Verdict:
        conversation = conversation_of(subject)
        problem = self._problem_in(conversation)
        metadata = {
            "turns_recorded": len(conversation.turns),
            "turns_declared": conversation.declared_turns,
            "truncated": conversation.truncated,
        }
        return Verdict(problem is None, rationale=problem or "", metadata=metadata)

    def _problem_in(self, conversation: Conversation) -> str | None:
        if conversation.ended == NOTHING_TO_APPROVE:
            return "the script answers a request for approval, but the assistant made none"
        answered = sum(turn.answered for turn in conversation.turns)
        if answered != conversation.declared_turns or conversation.truncated:
            return f"{answered} of {conversation.declared_turns} turns answered"
        for turn in conversation.turns:
            if turn.cut_short:
                return f"turn {turn.index}: the reply was cut short, as by the token limit"
            if is_blank(turn) and not self.allow_blank:
                return f"turn {turn.index}: the answer is blank (allow_blank=True accepts that)"
        return None


def is_blank(turn: Turn) -> bool:
    has_no_text = isinstance(turn.answer, str) and not turn.answer.strip()
    return has_no_text and not turn.calls and turn.refusal is None


class EndState(Evaluator):
    """Passes when everything under `expected_field` of `expected` is in the end state.

    Mappings match by subset. Lists and other values must be equal.
    """

    type_name = "end_state"
    transcript_only = True

    def __init__(self, *, criterion: str = "end_state", expected_field: str = "state") -> None:
        super().__init__(criterion=criterion)
        if not isinstance(expected_field, str) or not expected_field:
            raise SetupError(
                f'EndState "{criterion}": expected_field is a key of "expected"; '
                f"found {expected_field!r:.80}"
            )
        self.expected_field = expected_field

    def evaluate(self, subject: Subject) -> Verdict:
        wanted = expected_value(subject, self.expected_field)
        state = subject.state
        if state is None:
            raise Unavailable(
                "no end state was recorded; give the session an end_state() that returns it, "
                "or in an @system call current_case().state(value)"
            )
        found = differences(state, wanted, "state", subset=True)
        return Verdict(not found, rationale=some(found))


class EveryTurn(ConversationCheck):
    """Lifts a turn evaluator to the conversation: passes when it passes on every declared turn."""

    type_name = "every_turn"

    def __init__(self, evaluator: Any, *, criterion: str | None = None) -> None:
        self._spec = specify(evaluator)
        if not self._spec.is_pass_rate:
            raise SetupError(
                f'EveryTurn needs a pass or a fail, which "{self._spec.criterion}" lacks'
            )
        super().__init__(criterion=criterion or f"{self._spec.criterion}_every_turn")
        self.evaluator = evaluator
        self.is_judge = self._spec.is_judge
        if not self._spec.transcript_only:
            self.transcript_only = False
        if self._spec.rubric:
            self.rubric = f"Pass only if every turn passes this:\n\n{self._spec.rubric}"

    def tools_named(self, expected: Any) -> Iterable[str]:
        return self.evaluator.tools_named(expected) if isinstance(self.evaluator, Evaluator) else ()

    def _identity(self) -> dict[str, Any]:
        return dict(self._spec.parts)

    def _bind(self, models: Models) -> Evaluator:
        if not hasattr(self.evaluator, "_bind"):
            return self
        return EveryTurn(bind(self.evaluator, models), criterion=self.criterion)

    def evaluate(self, subject: Subject) -> Verdict | NotApplicable:
        return self.evaluate_waiting(subject, lambda value: value)

    def evaluate_waiting(
        self, subject: Subject, wait: Callable[[Any], Any]
    ) -> Verdict | NotApplicable:
        gap = None
        asserted = None
        applicable = False
        for index, turn in answered_turns(conversation_of(subject)):
            if turn is None:
                gap = gap or f"turn {index}: {UNANSWERED}"
                continue
            one = attrs.evolve(subject, turn=turn, output=turn.reply)
            judgment = settle(self._spec, index, partial(value_of, self.evaluator, one, wait))
            if judgment.passed is False:
                rationale = f"turn {index}: {judgment.rationale or 'failed'}"
                if not judgment.asserted:
                    return Verdict(False, rationale=rationale)
                # A plain failure in a later turn would count under every rule, so look on.
                asserted = asserted or Asserted(
                    False, rationale=rationale, metadata=judgment.metadata
                )
            if judgment.error is not None:
                gap = gap or f"turn {index}: {judgment.error}"
            applicable = applicable or not judgment.excluded
        if asserted:
            return asserted
        if gap:
            raise Unavailable(gap)
        return Verdict(True) if applicable else NOT_APPLICABLE
