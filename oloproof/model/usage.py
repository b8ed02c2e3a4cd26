"""Prices, and the count of what a run's judges and simulated users took."""

from __future__ import annotations

import attrs


@attrs.frozen(kw_only=True)
class Price:
    """What a million tokens cost."""

    input: float
    output: float
    tiers: tuple[tuple[int, float, float], ...] = ()
    """Long prompts may cost more. Each tier is a count of input tokens, and the prices above it."""

    def of(self, input_tokens: int, output_tokens: int) -> float:
        reached = [tier[1:] for tier in self.tiers if input_tokens > tier[0]]
        input_price, output_price = reached[-1] if reached else (self.input, self.output)
        return (input_tokens * input_price + output_tokens * output_price) / 1_000_000


@attrs.frozen(kw_only=True)
class Usage:
    """Requests to judges and simulated users."""

    calls: int = 0
    cache_hits: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    unpriced: tuple[str, ...] = ()
    """The models whose calls are not in `cost`, since their price or their tokens are unknown."""
    stray_calls: int = 0
    """In a run that records or reuses, the project's own model calls outside any conversation."""

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            calls=self.calls + other.calls,
            cache_hits=self.cache_hits + other.cache_hits,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost=self.cost + other.cost,
            unpriced=tuple(sorted({*self.unpriced, *other.unpriced})),
            stray_calls=self.stray_calls + other.stray_calls,
        )
