"""Checks on a conversation as a whole: its completion, end state, time, tokens and cost.

The first part is what every check needs to know of the gaps in a recording.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import attrs

from oloproof.evaluators.apply import (
    CUT_OFF,
    UNANSWERED,
    Asserted,
    answered_turns,
    settle,
    value_of,
)
from oloproof.evaluators.base import Evaluator, bad_argument, bind, flag
from oloproof.evaluators.checks.matching import differences, expected_value
from oloproof.evaluators.fingerprint import specify
from oloproof.messages.usage import cost_of, replies_in, total_tokens
from oloproof.model.calls import Price
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Recording, Subject, Verdict
from oloproof.model.conversation import NOTHING_TO_APPROVE, Conversation, ToolCall, Turn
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


def require_calls_seen(turns: Iterable[Turn]) -> None:
    """Refuse turns whose calls could not be read, which would look like turns without calls."""
    for turn in turns:
        if turn.unseen_calls:
            raise Unavailable(f"tool calls are unseen in turn {turn.index}: {turn.unseen_calls}")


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
    """The messages with which the assistant itself opened, without the history in the row."""
    history = subject.conversation.history if subject.conversation else ()
    if not history:
        return ()
    from oloproof.messages import history_in  # Loading the readers takes time, and few need it.

    opening = history[len(history_in(subject.input)) :]
    if any(message["role"] == "user" for message in opening):
        return ()  # A log has this from an earlier conversation.
    return tuple(message for message in opening if message["role"] == "assistant")


def opening_calls(subject: Subject) -> list[ToolCall]:
    """The calls that the assistant made before the user's first message."""
    calls = (call for message in opening_of(subject) for call in message.get("tool_calls", ()))
    return [ToolCall.from_data(call) for call in calls]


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
            problem = f'expected_field is a key of "expected"; found {expected_field!r:.80}'
            raise bad_argument(self, problem)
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


class MaxLatency(ConversationCheck):
    """Passes when no turn took longer than `seconds`. A reused turn is left out."""

    type_name = "max_latency"

    def __init__(
        self, *, seconds: float, criterion: str = "max_latency", scope: str = "case"
    ) -> None:
        super().__init__(criterion=criterion, scope=scope)
        if not isinstance(seconds, int | float) or not seconds > 0:
            raise bad_argument(self, f"seconds must be above 0; found {seconds!r:.80}")
        self.seconds = seconds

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


class _SpendingCheck(Evaluator):
    """Adds up the replies of a conversation, or with `scope="turn"` takes each alone."""

    transcript_only = True
    _unit: str

    def __init__(self, limit: float, *, criterion: str | None = None, scope: str = "case") -> None:
        super().__init__(criterion=criterion or self.type_name, scope=scope)
        if type(limit) not in (int, float) or not 0 < limit < math.inf:
            raise bad_argument(self, f"limit must be a number above 0; found {limit!r:.80}")
        self.limit = limit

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


class MaxCost(_SpendingCheck):
    """Passes when the conversation cost at most `limit`, by its usage or the project's prices.

    `model` names the price for replies that name no model themselves.
    """

    type_name = "max_cost"
    _unit = "cost"

    def __init__(
        self,
        limit: float,
        *,
        model: str | None = None,
        criterion: str | None = None,
        scope: str = "case",
    ) -> None:
        super().__init__(limit, criterion=criterion, scope=scope)
        self.model = model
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
