"""Checks on the time, the tokens and the money that the application used."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from oloproof.evaluators.base import Evaluator
from oloproof.evaluators.checks.conversation import ConversationCheck, require_whole, turns_of
from oloproof.messages.usage import cost_of, replies_in, total_tokens
from oloproof.model.case import NOT_APPLICABLE, Recording, Subject, Verdict
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.usage import Price

if TYPE_CHECKING:
    from oloproof.providers import Models


class MaxLatency(ConversationCheck):
    """Passes when no turn took longer than `seconds`. A reused turn is left out."""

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
            raise SetupError(
                f'{type(self).__name__} "{self.criterion}": limit must be a number above 0; '
                f"found {limit!r:.80}"
            )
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
