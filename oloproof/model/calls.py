"""Calls of models: what they cost, and those that a run recorded or reused."""

from __future__ import annotations

import attrs

from oloproof.model.codec import digest, to_data

MASKED = "a reply that was masked"
"""Why a tape is empty, where one of its replies held a key or something that `redact:` names."""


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


# The rest is the model calls that a run recorded, and what a later run made of them.


@attrs.frozen(kw_only=True)
class ModelCall:
    """A model's reply. Of the request, only a digest is kept."""

    request: str
    reply: str = ""
    status: int = 200
    """The HTTP status, or 0 where no response came."""
    media_type: str = ""
    failure: str | None = None
    """The name of the client's exception, where the call or its stream broke off."""


@attrs.frozen(kw_only=True)
class Tape:
    """The model calls of one conversation, or those behind one judgment, in order."""

    calls: tuple[ModelCall, ...] = ()
    pieces: tuple[str, ...] = ()
    """A short digest of each distinct message, tool and parameter that the application sent."""
    saw_application: bool = False
    """Whether the application made any call that we could see, be it kept here or not."""
    unusable: str | None = None
    """Why no reply of the conversation may be reused. There are then no calls."""
    checksum: str = ""

    def sealed(self) -> Tape:
        """This tape with its checksum, by which damage to a store or a bundle shows."""
        return attrs.evolve(self, checksum=digest(to_data(attrs.evolve(self, checksum=""))))

    @property
    def is_intact(self) -> bool:
        return self.checksum == self.sealed().checksum

    def emptied(self, why: str) -> Tape:
        """This tape without its calls. A damaged one stays so."""
        empty = Tape(saw_application=self.saw_application, unusable=why)
        return empty.sealed() if self.is_intact else empty


@attrs.frozen(kw_only=True)
class Reuse:
    """What one conversation took from the baseline's. Its simulated user's calls count too."""

    reused_calls: int = 0
    live_calls: int = 0
    untouched: bool = False
    """Whether the application called a model, and every reply is known to be the baseline's."""
    first_difference: str | None = None
    """Where its requests left the baseline's, such as "the result of `refund`"."""
    free_turns: tuple[int, ...] = ()
    """The turns in which every reply was reused, so that they cost nothing."""
    refused: bool = False
    """Whether it needed a live call in an offline run, and is missing for that."""

    @property
    def was_redrawn(self) -> bool:
        """Whether it is live for what the baseline's model said, and so is no fair pair."""
        return self.first_difference == MASKED


@attrs.frozen(kw_only=True)
class Savings:
    """What reuse came to in a whole run. The calls include those of replays."""

    reused_calls: int
    live_calls: int
    untouched: int
    """The planned conversations with no live call."""
