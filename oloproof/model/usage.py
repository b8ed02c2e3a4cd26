"""Tokens, and what they cost."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from oloproof.model.case import Recording
from oloproof.model.errors import Unavailable

_TOKENS = {
    "prompt_tokens": "input",
    "input_tokens": "input",
    "completion_tokens": "output",
    "output_tokens": "output",
    "total_tokens": "total",
}
_CACHED = ("cache_creation_input_tokens", "cache_read_input_tokens")
_DATE = re.compile(r"[-@]20\d\d-?\d\d-?\d\d$")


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

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            calls=self.calls + other.calls,
            cache_hits=self.cache_hits + other.cache_hits,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost=self.cost + other.cost,
            unpriced=tuple(sorted({*self.unpriced, *other.unpriced})),
        )


def tokens_in(usage: Any) -> dict[str, int]:
    """Those of `input`, `output` and `total` that a reply's usage gives, under any usual name."""
    if not isinstance(usage, dict):
        return {}
    counts = {key: value for key, value in usage.items() if type(value) is int and value >= 0}
    found = {name: counts[key] for key, name in _TOKENS.items() if key in counts}
    if "input_tokens" in counts and not counts.keys() & {"prompt_tokens", "total_tokens"}:
        # Anthropic counts the cached part of a prompt apart from the rest.
        found["input"] += sum(counts.get(key, 0) for key in _CACHED)
    return {"total": sum(found.values()), **found} if found else {}


def total_tokens(reply: Any) -> int:
    """All that one reply took. Raises `Unavailable`, with what to add, where that is unknown."""
    usage = reply.get("usage") if isinstance(reply, dict) else None
    if not isinstance(usage, dict):
        raise Unavailable('a reply has no "usage"; give it "input_tokens" and "output_tokens"')
    tokens = tokens_in(usage)
    if tokens.keys() >= {"input", "output"}:
        return max(tokens["total"], tokens["input"] + tokens["output"])
    if not tokens or tokens["total"] != usage.get("total_tokens"):
        raise Unavailable('a reply\'s "usage" has neither a total nor input and output tokens')
    return tokens["total"]


def price_of(model: str, prices: Mapping[str, Price]) -> Price | None:
    """A model's price. Providers answer with a dated name, for which the plain one stands in."""
    for name in (model, _DATE.sub("", model)):
        if name in prices:
            return prices[name]
        for listed, price in prices.items():
            if listed.partition(":/")[2] == name:  # It was written as for a judge: openai:/NAME.
                return price
    return None


def replies_in(recording: Recording) -> Iterator[Any]:
    """The replies that report the usage: each turn's, or the output where no turn does."""
    turns = recording.conversation.turns if recording.conversation else ()
    if recording.output is None or any(turn.usage for turn in turns):
        yield from (turn.reply for turn in turns)
    else:
        yield recording.output


def cost_of(reply: Any, prices: Mapping[str, Price], system: str = "") -> float:
    """What one reply cost. Raises `Unavailable`, with what to add, where that is unknown.

    The model is named by `usage["model"]` or the reply's `model`, or else by the system's name.
    """
    usage = reply.get("usage") if isinstance(reply, dict) else None
    if not isinstance(usage, dict):
        raise Unavailable('a reply has no "usage"; give it tokens, or a "cost"')
    if type(usage.get("cost")) in (int, float) and usage["cost"] >= 0:
        return float(usage["cost"])
    if isinstance(usage.get("models"), list) and usage["models"]:  # The turn used several.
        return sum(cost_of({"usage": part}, prices, system) for part in usage["models"])
    tokens = tokens_in(usage)
    if "input" not in tokens or "output" not in tokens:
        raise Unavailable('a reply\'s "usage" has neither a "cost" nor input and output tokens')
    named = usage.get("model") or reply.get("model")
    price = price_of(str(named or system), prices) if named or system else None
    if price is None and named:
        raise Unavailable(f'model "{named}" has no price; add it to prices: in oloproof.yaml')
    if price is None:
        raise Unavailable('a reply names no model to price; add "model" or "cost" to its "usage"')
    # Gemini counts its thinking in the total only, and charges for it as output.
    return price.of(tokens["input"], total_tokens(reply) - tokens["input"])
