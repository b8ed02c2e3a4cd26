"""Checks on a conversation as a whole: its completion, end state, time, tokens and cost."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs

from oloproof.evaluators.base import (
    UNANSWERED,
    Asserted,
    Evaluator,
    answered_turns,
    bind,
    settle,
    value_of,
)
from oloproof.evaluators.checks.base import (
    BY_TYPE,
    Check,
    ConversationCheck,
    conversation_of,
    declared,
    require_whole,
    turns_of,
)
from oloproof.evaluators.checks.matching import differences, expected_value
from oloproof.evaluators.fingerprint import specify
from oloproof.messages.usage import cost_of, replies_in, total_tokens
from oloproof.model.calls import Price
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Recording, Subject, Verdict
from oloproof.model.conversation import NOTHING_TO_APPROVE, Conversation, Turn
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.words import some

if TYPE_CHECKING:
    from oloproof.providers import Models


@declared
class ConversationCompleted(ConversationCheck):
    """Passes when every declared turn got a whole reply: some text, a call or a refusal.

    With `allow_blank`, an empty text counts as a reply too.
    """

    type_name = "conversation_completed"
    criterion: str = "conversation_completed"
    allow_blank: bool = False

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


@declared
class EndState(Check):
    """Passes when everything under `expected_field` of `expected` is in the end state.

    Mappings match by subset. Lists and other values must be equal.
    """

    type_name = "end_state"
    criterion: str = "end_state"
    expected_field: str = "state"

    def _set_up(self) -> None:
        is_key = isinstance(self.expected_field, str) and self.expected_field
        self._require("expected_field", 'a key of "expected"', is_key)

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
        self._context_text = self._spec.context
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


@declared
class MaxLatency(ConversationCheck):
    """Passes when no turn took longer than `seconds`. A reused turn is left out."""

    type_name = "max_latency"
    seconds: float
    criterion: str = "max_latency"
    scope: str = "case"

    def _set_up(self) -> None:
        is_positive = isinstance(self.seconds, int | float) and self.seconds > 0
        self._require("seconds", "a number above 0", is_positive)

    def evaluate(self, subject: Subject) -> Verdict:
        in_scope = turns_of(subject)
        turns = [turn for turn in in_scope if not turn.replies_reused]
        for turn in turns:
            if turn.latency is not None and turn.latency > self.seconds:
                took = f"turn {turn.index} took {turn.latency:.3g} s, over {self.seconds:g} s"
                return Verdict(False, rationale=took)
        if not in_scope or any(turn.latency is None for turn in turns):
            raise Unavailable('no "latency" was recorded for a turn')
        require_whole(subject)
        if not turns:
            return Verdict(NOT_APPLICABLE, rationale="the replies were reused, and took no time")
        return Verdict(True)


@declared
class _SpendingCheck(Check):
    """Adds up the replies of a conversation, or with `scope="turn"` takes each alone."""

    _unit: ClassVar[str]
    limit: float = dataclasses.field(kw_only=False)
    criterion: str = BY_TYPE
    scope: str = "case"

    def _set_up(self) -> None:
        is_positive = type(self.limit) in (int, float) and 0 < self.limit < math.inf
        self._require("limit", "a number above 0", is_positive)

    def _identity(self) -> dict[str, Any]:
        return {"limit": float(self.limit)}

    def evaluate(self, subject: Subject) -> Verdict:
        if subject.turn is not None:
            replies = [subject.turn.reply]
        else:
            recording = Recording(output=subject.output, conversation=subject.conversation)
            replies = list(replies_in(recording))
        amounts = []
        unknown = None
        for reply in replies or [{}]:
            try:
                amounts.append(self._spent_on(reply))
            except Unavailable as error:
                unknown = unknown or error
        spent = round(sum(amounts), 12)  # In floating point, 0.1 and 0.2 make more than 0.3.
        metadata = {self._unit: spent}
        if spent > self.limit:  # What is unknown could only add to it.
            rationale = f"{self._unit}: {spent:,.12g}, over the limit of {self.limit:,.12g}"
            return Verdict(False, rationale=rationale, metadata=metadata)
        require_whole(subject)
        if unknown is not None:
            raise unknown
        return Verdict(True, metadata=metadata)

    def _spent_on(self, reply: Any) -> float:
        raise NotImplementedError


class MaxTokens(_SpendingCheck):
    """Passes when the conversation took at most `limit` tokens, input and output together."""

    type_name = "max_tokens"
    _unit = "tokens"

    def _spent_on(self, reply: Any) -> float:
        return total_tokens(reply)


@declared
class MaxCost(_SpendingCheck):
    """Passes when the conversation cost at most `limit`, by its usage or the project's prices.

    `model` names the price for replies that name no model themselves.
    """

    type_name = "max_cost"
    _unit = "cost"
    model: str | None = None

    def _set_up(self) -> None:
        super()._set_up()
        self._prices: Mapping[str, Price] = {}

    def _bind(self, models: Models) -> Self:
        bound = copy.copy(self)
        bound._prices = models.prices
        return bound

    def _identity(self) -> dict[str, Any]:
        # Verdicts at other prices are not comparable, so a stored baseline is evaluated again.
        prices = {name: [float(p.input), float(p.output)] for name, p in self._prices.items()}
        return super()._identity() | {"model": self.model, "prices": prices}

    def _spent_on(self, reply: Any) -> float:
        return cost_of(reply, self._prices, self.model or "", listed=True)
