"""How a run is played, whether pytest's options or the SDK's arguments said so."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from oloproof.model.errors import SetupError
from oloproof.model.usage import Price

MOST_THREADS = 10_000

# Each whole number's least and greatest value.
_COUNTS = {
    "concurrency": (1, MOST_THREADS),
    "judge_concurrency": (1, MOST_THREADS),
    "repeats": (1, 10_000),
    "confirm": (0, 100),
    "shrink": (0, 100),
    "seed": (0, 2**63),
    "max_conversations": (1, 10**9),
}
_AMOUNTS = {"timeout": "a number of seconds", "max_cost": "an amount"}
NUMBERS = (*_COUNTS, *_AMOUNTS)


@attrs.frozen(kw_only=True)
class Settings:
    concurrency: int = 1
    judge_concurrency: int | None = None
    timeout: float | None = None
    repeats: int | None = None
    confirm: int | None = None
    """None is four replays where the policy counts regressions, and else none."""
    shrink: int = 0
    seed: int | None = None
    max_conversations: int | None = None
    max_cost: float | None = None
    shard: tuple[int, int] | None = None
    prices: dict[str, Price] = attrs.Factory(dict)
    redact: tuple[str, ...] = ()

    @property
    def is_capped(self) -> bool:
        return self.max_conversations is not None or self.max_cost is not None


def read_numbers(given: Mapping[str, Any], shown: Callable[[str], str]) -> dict[str, Any]:
    """The numbers among `given`, as values or as text, checked. `shown` names one in an error."""
    numbers: dict[str, Any] = {}
    for name, value in given.items():
        if value is None or name not in NUMBERS:
            continue
        if name in _COUNTS:
            least, most = _COUNTS[name]
            if not (str(value).isdecimal() and least <= int(value) <= most):
                raise SetupError(
                    f"{shown(name)} must be a whole number, {least} or more and at most {most:,}; "
                    f"found {value!r}"
                )
            numbers[name] = int(value)
            continue
        try:
            numbers[name] = float(str(value))
        except ValueError:
            numbers[name] = math.nan
        if not 0 < numbers[name] < math.inf:
            raise SetupError(f"{shown(name)} must be {_AMOUNTS[name]} above 0; found {value!r}")
    return numbers
