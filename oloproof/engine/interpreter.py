"""What a run changes in the interpreter, each of which it puts back when it ends."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from typing import NoReturn

_ALLOCATIONS = 50_000
_SECONDS_FOR_EACH_THREAD = 0.0001


@contextlib.contextmanager
def never_exiting_with_zero() -> Iterator[None]:
    """An application's `os._exit(0)` would end the run with success, before it reached its gate."""
    leave = os._exit
    process = os.getpid()  # A forked child ends in this way too, and is left alone.

    def leave_as_stopped(status: int) -> NoReturn:
        leave(status or (2 if os.getpid() == process else 0))

    os._exit = leave_as_stopped
    try:
        yield
    finally:
        process = -1  # A run that overlaps this one may put our function back.
        os._exit = leave


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Modules, items and results last as long as the run, so searching them is wasted time.

    The collector stays on, and its thresholds are put back afterwards.
    """
    thresholds = gc.get_threshold()
    if not 0 < thresholds[0] < _ALLOCATIONS:  # The user, or a run around this one, has set it.
        yield
        return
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
