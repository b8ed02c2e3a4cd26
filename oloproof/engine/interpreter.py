"""Two settings of the interpreter that a large run changes, and puts back when it ends."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator

LARGE = 1_000
"""The number of trials from which a run is large."""

_ALLOCATIONS = 50_000
_SECONDS_FOR_EACH_THREAD = 0.0001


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


@contextlib.contextmanager
def switching_rarely(threads: int) -> Iterator[None]:
    """Each thread that waits for the interpreter wakes once in every switch interval.

    With a thousand waiting, those wake-ups take both the cores from the one thread that could
    run, and the queue never clears. So the interval grows with the number of threads.
    """
    interval = sys.getswitchinterval()
    sys.setswitchinterval(max(interval, threads * _SECONDS_FOR_EACH_THREAD))
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
