"""Checks on how a conversation went as a whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from oloproof.evaluators.apply import UNANSWERED, Asserted, answered_turns, settle
from oloproof.evaluators.base import Evaluator, bind
from oloproof.evaluators.fingerprint import specify
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Subject, Verdict
from oloproof.model.conversation import Conversation, Turn
from oloproof.model.errors import SetupError, Unavailable

if TYPE_CHECKING:
    from oloproof.providers import Models


class ConversationCheck(Evaluator):
    needs_conversation = True
    transcript_only = True

    @staticmethod
    def _conversation(subject: Subject) -> Conversation:
        if subject.conversation is None:
            raise Unavailable("there is no conversation to evaluate")
        return subject.conversation

    def _turns(self, subject: Subject) -> tuple[Turn, ...]:
        return (subject.turn,) if subject.turn else self._conversation(subject).turns


class ConversationCompleted(ConversationCheck):
    """Passes when every declared turn got an answer."""

    type_name = "conversation_completed"

    def __init__(self, *, criterion: str = "conversation_completed") -> None:
        super().__init__(criterion=criterion)

    def _identity(self) -> dict[str, Any]:
        return {}

    def evaluate(self, subject: Subject) -> Verdict:
        conversation = self._conversation(subject)
        answered = sum(turn.answer is not None for turn in conversation.turns)
        passed = answered == conversation.declared_turns and not conversation.truncated
        return Verdict(
            passed,
            rationale=""
            if passed
            else f"{answered} of {conversation.declared_turns} turns answered",
            metadata={
                "turns_recorded": len(conversation.turns),
                "turns_declared": conversation.declared_turns,
                "truncated": conversation.truncated,
            },
        )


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
        turns = self._turns(subject)
        for turn in turns:
            if turn.latency is not None and turn.latency > self.seconds:
                took = f"turn {turn.index} took {turn.latency:.3g} s, over {self.seconds:g} s"
                return Verdict(False, rationale=took)
        if not turns or any(turn.latency is None for turn in turns):
            raise Unavailable('no "latency" was recorded for a turn')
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
        return self._evaluate_waiting(subject, lambda value: value)

    def _evaluate_waiting(
        self, subject: Subject, wait: Callable[[Any], Any]
    ) -> Verdict | NotApplicable:
        gap = None
        asserted = None
        applicable = False
        for index, turn in answered_turns(self._conversation(subject)):
            if turn is None:
                gap = gap or f"turn {index}: {UNANSWERED}"
                continue
            one = attrs.evolve(subject, turn=turn, output=turn.reply)
            judgment = settle(self._spec, index, lambda: wait(self.evaluator.evaluate(one)))  # noqa: B023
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
