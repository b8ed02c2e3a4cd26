"""Play coming items' conversations on the schedule, while pytest takes the items one at a time."""

from __future__ import annotations

import contextvars
import queue
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import pytest

from oloproof.engine.job import Job, Session
from oloproof.engine.schedule import Schedule
from pytest_oloproof import _compat
from pytest_oloproof.adapter import Opened
from pytest_oloproof.capture import PRINTED, Printed
from pytest_oloproof.collect import FIXTURES, JOB, stretch_of

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


@attrs.frozen
class Ahead:
    """What an item's conversation left for the main thread."""

    opened: Opened
    printed: Printed


AHEAD = pytest.StashKey[Ahead]()


@attrs.frozen
class Shared:
    """What a suite's conversations take from the wider fixtures, while those last."""

    values: dict[str, Any]
    loop: AbstractEventLoop | None
    context: contextvars.Context
    seen: Callable[[object], None]
    """Is shown each adapter."""


class Lookahead:
    """Only the main thread uses this.

    Jobs are submitted strictly in the items' order. Sessions that wait for their test bodies can
    then never fill the pool ahead of the item that pytest is waiting for.
    """

    def __init__(
        self,
        schedule: Schedule,
        items: Sequence[pytest.Item],
        admit: Callable[[Job], bool],
        *,
        stops_early: bool,
    ) -> None:
        """`items` are this process's, in order. Under xdist the list grows as chunks arrive."""
        self._schedule = schedule
        self._items = items
        self._admit = admit
        self._stops_early = stops_early
        self._position = 0
        self._front = 0
        """The first item that has not been considered."""
        self._shared: dict[str, Shared] = {}
        self._stretch: object = None

    def play(self, item: pytest.Function, share: Callable[[], Shared]) -> None:
        """Wait for this item's job, and keep the schedule supplied with those that follow it."""
        job = item.stash[JOB]
        if job.plan.suite.name not in self._shared:
            self._shared[job.plan.suite.name] = share()
            self._stretch = stretch_of(item)
        try:
            self._position = self._items.index(item, self._position)
            is_known = True
        except ValueError:  # Another plugin chooses the order, so nothing is known to be next.
            is_known = False
        if not job.submitted:
            self._submit(item, urgent=self._front > self._position + is_known)
        if is_known:
            self._supply(item)
        self._schedule.wait(job)

    def _supply(self, item: pytest.Function) -> None:
        # Under --maxfail, whatever is played ahead of the last failure is money wasted.
        window = self._schedule.window(
            self._position,
            stops_early=self._stops_early,
            stops_at_failure=bool(item.config.option.maxfail),
        )
        self._front = max(self._front, self._position + 1)
        while self._front < min(len(self._items), self._position + window):
            coming: Any = self._items[self._front]
            if stretch_of(coming) != self._stretch:
                return
            job = coming.stash[JOB]
            if job.plan.suite.name not in self._shared or self._schedule.stop.halted:
                return
            if not _compat.will_not_run(coming) and self._admit(job):
                self._submit(coming)
            self._front += 1

    def _submit(self, item: pytest.Function, *, urgent: bool = False) -> None:
        job = item.stash[JOB]
        fixtures = item.stash[FIXTURES]
        shared = self._shared[job.plan.suite.name]
        ahead = item.stash[AHEAD] = Ahead(Opened(), [])
        job.loop = shared.loop
        if job.plan.suite.has_asserts or fixtures.has_followers:
            job.errands = queue.SimpleQueue()

        def opener(session: Session) -> Any:
            # A wider fixture's context variables reach a serial conversation, so they do here.
            for variable, value in shared.context.items():
                variable.set(value)
            PRINTED.set(ahead.printed)
            adapter = fixtures.open(item, shared.values, ahead.opened, session)
            shared.seen(adapter)
            return adapter

        self._schedule.submit(job, opener, urgent=urgent)

    def leave(self, following: Any) -> None:
        """Before a teardown: let nothing run on while a wider fixture that it uses goes."""
        if self._shared and stretch_of(following) != self._stretch:
            self._schedule.drain()
            self._shared.clear()


def call_on_its_thread(item: pytest.Function) -> None:
    """Run a test's body on the thread that holds its session open, and wait for it."""
    errands = item.stash[JOB].errands
    assert errands is not None
    arguments = {name: item.funcargs[name] for name in _compat.test_arguments(item)}
    outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def body() -> None:
        try:
            item.obj(**arguments)
        except BaseException as error:
            outcome.put(error)
        else:
            outcome.put(None)

    errands.put(body)
    if (error := outcome.get()) is not None:
        raise error
