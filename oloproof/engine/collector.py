"""The garbage collector in a large run."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

LARGE = 1_000
"""The number of trials from which a run is large."""

_ALLOCATIONS = 50_000


@contextlib.contextmanager
def collecting_rarely(trials: int) -> Iterator[None]:
    """Items and results last as long as the run, so searching them for cycles is wasted time.

    The collector stays on, and its thresholds are put back afterwards.
    """
    thresholds = gc.get_threshold()
    if trials >= LARGE and 0 < thresholds[0] < _ALLOCATIONS:
        gc.set_threshold(_ALLOCATIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
