"""The caps on conversations and on cost. They count one session, so that a resume can go on."""

from __future__ import annotations

from oloproof.engine.settings import Settings
from oloproof.model.case import Trial
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.usage import Usage, cost_of, replies_in
from oloproof.model.words import count, some


class Budget:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started = 0
        self._cost = 0.0

    def reached(self, *, plays: bool) -> str | None:
        """The cap that forbids more work, in words. Work that `plays` is a conversation."""
        most = self._settings.max_conversations
        if plays and most is not None and self._started >= most:
            return f"the cap of {count(most, 'conversation')}"
        if self._settings.max_cost is not None and self._cost >= self._settings.max_cost:
            return f"the cost cap of {self._settings.max_cost:g}"
        return None

    def start_one(self) -> None:
        self._started += 1

    def pay_models(self, usage: Usage) -> None:
        if self._settings.max_cost is not None:
            check_priced(usage.unpriced)
            self._cost += usage.cost

    def pay_application(self, trial: Trial) -> None:
        if self._settings.max_cost is not None:
            self._cost += application_cost(trial, self._settings)


def application_cost(trial: Trial, settings: Settings) -> float:
    try:
        replies = replies_in(trial.recording)
        return sum(cost_of(reply, settings.prices, trial.system) for reply in replies)
    except Unavailable as gap:
        raise SetupError(f'the cost cap cannot be kept: in case "{trial.case_id}", {gap}') from None


def check_priced(unpriced: tuple[str, ...] | list[str]) -> None:
    if unpriced:
        raise SetupError(
            f"the cost cap cannot be kept, since the cost of {some(unpriced)} is unknown; give "
            "each model's price under prices: in oloproof.yaml, or cap the conversations instead"
        )
