"""What is kept of measuring a judge against people. It holds no transcript."""

from __future__ import annotations

import attrs


@attrs.frozen(kw_only=True)
class LabelPattern:
    """How many conversations were judged and labelled just like this."""

    pairs: tuple[tuple[float, float], ...]
    """(judge, people) for each labelled value of one conversation, scaled to [0, 1]."""
    count: int


@attrs.frozen(kw_only=True)
class Validation:
    """Counts, not conclusions: each gate draws those at its own policy's levels."""

    criterion: str
    fingerprint: str
    parts: dict[str, str]
    validated_by: str
    validated_at: str
    labellers: tuple[str, ...]
    metrics: dict[str, tuple[LabelPattern, ...]]
    kappa: dict[str, float | None] = attrs.Factory(dict)
    """By metric. It decides nothing, and keeping it spares every gate the statsmodels import."""
