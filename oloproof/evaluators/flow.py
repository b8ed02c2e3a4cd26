"""Checks on how a conversation went as a whole."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from oloproof.evaluators.apply import UNANSWERED, Asserted, answered_turns, settle, value_of
from oloproof.evaluators.base import Evaluator, bind, flag
from oloproof.evaluators.fingerprint import specify
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Subject, Verdict
from oloproof.model.conversation import Conversation, Turn
from oloproof.model.errors import SetupError, Unavailable

if TYPE_CHECKING:
    from oloproof.providers import Models


CUT_OFF = (
    "a turn was cut off with no reply, so what it did was not seen; "
    "to hand off, raise EndConversation(reply) with that turn's tool calls and usage"
)


def is_cut_off(subject: Subject) -> bool:
    """Whether a turn in the evaluator's scope may have done things that were not recorded."""
    conversation = subject.conversation
    if conversation is None or subject.turn is not None:
        return False
    if conversation.cut_off is not None:
        return conversation.cut_off
    # A log, an @system or an older run says only that it stopped short, and not how.
    return conversation.truncated and conversation.ended not in ("user_ended", "max_turns")


def require_whole(subject: Subject) -> None:
    """Refuse to say that something never happened, where a part of what happened is unseen."""
    if is_cut_off(subject):
        raise Unavailable(CUT_OFF)


def not_found(subject: Subject, value: bool | float, rationale: str) -> Verdict:
    """The verdict where something was looked for in vain.

    After a cut-off it may have happened unseen. The verdict then counts against a floor, but like a
    failed assert it cannot help a ceiling.
    """
    if is_cut_off(subject):
        return Asserted(value, rationale=f"{rationale}; {CUT_OFF}", metadata={"cut_off": True})
    return Verdict(value, rationale=rationale)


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


class ConversationCompleted(ConversationCheck):
    """Passes when every declared turn got an answer, which may be blank if `allow_blank`."""

    type_name = "conversation_completed"

    def __init__(
        self, *, criterion: str = "conversation_completed", allow_blank: bool = True
    ) -> None:
        super().__init__(criterion=criterion)
        self.allow_blank = flag(self, "allow_blank", allow_blank)

    def _identity(self) -> dict[str, Any]:
        return {} if self.allow_blank else {"allow_blank": False}

    def evaluate(self, subject: Subject) -> Verdict:
        conversation = conversation_of(subject)
        turns = conversation.turns
        answered = sum(turn.answer is not None for turn in turns)
        blank = [t.index for t in turns if isinstance(t.answer, str) and not t.answer.strip()]
        metadata: dict[str, Any] = {
            "turns_recorded": len(turns),
            "turns_declared": conversation.declared_turns,
            "truncated": conversation.truncated,
        }
        if answered != conversation.declared_turns or conversation.truncated:
            rationale = f"{answered} of {conversation.declared_turns} turns answered"
            return Verdict(False, rationale=rationale, metadata=metadata)
        if blank and not self.allow_blank:
            rationale = f"turn {blank[0]}: the answer is blank"
            return Verdict(False, rationale=rationale, metadata=metadata)
        if blank:
            metadata["blank_turns"] = blank  # The gate warns of these.
        return Verdict(True, metadata=metadata)


class MaxLatency(ConversationCheck):
    """Passes when no turn took longer than `seconds`."""

    type_name = "max_latency"

    def __init__(
        self, *, seconds: float, criterion: str = "max_latency", scope: str = "case"
    ) -> None:
        super().__init__(criterion=criterion, scope=scope)
        if not isinstance(seconds, int | float) or not seconds > 0:
            raise SetupError(
                f'MaxLatency "{criterion}": seconds must be above 0; found {seconds!r}'
            )
        self.seconds = seconds

    def evaluate(self, subject: Subject) -> Verdict:
        turns = turns_of(subject)
        for turn in turns:
            if turn.latency is not None and turn.latency > self.seconds:
                took = f"turn {turn.index} took {turn.latency:.3g} s, over {self.seconds:g} s"
                return Verdict(False, rationale=took)
        if not turns or any(turn.latency is None for turn in turns):
            raise Unavailable('no "latency" was recorded for a turn')
        require_whole(subject)
        return Verdict(True)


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
                asserted = asserted or Asserted(False, rationale=rationale)
            if judgment.error is not None:
                gap = gap or f"turn {index}: {judgment.error}"
            applicable = applicable or not judgment.excluded
        if asserted:
            return asserted
        if gap:
            raise Unavailable(gap)
        return Verdict(True) if applicable else NOT_APPLICABLE
