"""Play coming items' conversations on a pool, while pytest takes the items one at a time."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import pytest

from oloproof.engine.job import Job, Opener
from oloproof.engine.pool import Pool
from pytest_oloproof import internals
from pytest_oloproof.options import Options
from pytest_oloproof.suites import JOB

_OURS = ("case", "conversation", "output", "request")


def per_item(definition: Any, item: pytest.Function) -> bool:
    """Whether a fixture is set up anew for each item."""
    return definition.scope == "function" or (definition.scope == "class" and item.cls is None)


def adapter_is_used(item: pytest.Function) -> bool:
    """Whether the test, or another of its fixtures, wants the adapter itself."""
    definitions = internals.fixture_definitions(item)
    return "adapter" in inspect.signature(item.function).parameters or any(
        "adapter" in found[-1].argnames for name, found in definitions.items() if name != "adapter"
    )


def _is_parameter(name: str, item: pytest.Function) -> bool:
    """A plain `parametrize` value, which needs no set-up."""
    function = internals.fixture_definitions(item)[name][-1].func
    return name in item.callspec.params and function.__module__.startswith("_pytest.")


def obstacle(item: pytest.Function) -> str | None:
    """Why playing this item's conversation early, on another thread, could change its result."""
    if item.config.option.usepdb or getattr(item.config.option, "trace", False):
        return "the debugger is on"
    if item.stash[JOB].plan.recordings is not None:
        return None
    definitions = internals.fixture_definitions(item)
    adapter = definitions["adapter"][-1]
    if per_item(adapter, item):
        if adapter_is_used(item):
            return 'the test, or one of its fixtures, asks for "adapter"'
        if "getfixturevalue" in inspect.unwrap(adapter.func).__code__.co_names:
            return "the adapter calls request.getfixturevalue"
        for name in set(adapter.argnames) - set(_OURS):
            if (
                name == "adapter"
                or name not in definitions
                or (per_item(definitions[name][-1], item) and not _is_parameter(name, item))
            ):
                return f'the adapter needs the function-scoped fixture "{name}"'
    for name in item.fixturenames:
        if name in ("conversation", "output"):
            break  # Later fixtures are set up after the conversation, even in a serial run.
        if name in (*_OURS, "adapter") or name not in definitions:
            continue
        definition = definitions[name][-1]
        installed = "-packages" in inspect.unwrap(definition.func).__code__.co_filename
        follows = {"conversation", "output"} & set(definition.argnames)
        if per_item(definition, item) and not (installed or follows):
            return f'the function-scoped fixture "{name}" (autouse or asked for) is set up first'
    return None


class _Request:
    """What an adapter's `request` offers on a worker thread."""

    def __init__(self, item: pytest.Function, stack: contextlib.ExitStack) -> None:
        self.config, self.node, self.addfinalizer = item.config, item, stack.callback
        if "adapter" in item.callspec.params:
            self.param = item.callspec.params["adapter"]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"request.{name} is not available here: with --oloproof-concurrency or "
            "--oloproof-timeout, the adapter's request has param, config, node and addfinalizer"
        )


def _openers(item: pytest.Function) -> Callable[[pytest.Function], Opener]:
    """How to open an adapter for any item that shares this one's wider fixtures."""
    value_of = internals.fixture_getter(item)
    if item.stash[JOB].plan.recordings is not None:
        return lambda _: lambda _: None
    definitions = internals.fixture_definitions(item)
    definition = definitions["adapter"][-1]
    if not per_item(definition, item):
        adapter = value_of("adapter")
        return lambda _: lambda _: adapter
    function = internals.fixture_function(definition, item)
    names = [name for name in definition.argnames if name != "request"]
    shared = {n: value_of(n) for n in names if not per_item(definitions[n][-1], item)}

    def open_for(coming: pytest.Function, stack: contextlib.ExitStack) -> Any:
        arguments = {n: shared[n] if n in shared else coming.callspec.params[n] for n in names}
        if "request" in definition.argnames:
            arguments["request"] = _Request(coming, stack)
        if not inspect.isgeneratorfunction(function):
            return function(**arguments)
        return stack.enter_context(contextlib.contextmanager(function)(**arguments))

    return lambda coming: lambda stack: open_for(coming, stack)


def _stretch(item: pytest.Item) -> Hashable:
    """Equal for neighbours between which no wider fixture is torn down."""
    if JOB not in item.stash or not isinstance(item, pytest.Function):
        return None
    definitions = internals.fixture_definitions(item)
    return item.parent, tuple(
        (name, index)
        for name, index in item.callspec.indices.items()
        if not per_item(definitions[name][-1], item)
    )


class Ahead:
    def __init__(
        self, options: Options, eligible: Callable[[Any], bool], waiting: Callable[[], None]
    ) -> None:
        """`waiting` is called now and then while the main thread waits."""
        self.pool = Pool(options.concurrency, options.judge_concurrency, options.timeout)
        self.queue: Sequence[pytest.Item] = ()
        """This process's items, in order. Under xdist it grows as chunks arrive."""
        self._concurrency, self._eligible, self._waiting = options.concurrency, eligible, waiting
        self._position = 0
        self._fronts: dict[str, int] = {}
        self._openers: dict[str, Callable[[pytest.Function], Opener]] = {}
        self._current: Hashable = None
        self._out: set[Job] = set()

    def run(self, item: pytest.Function) -> None:
        """Finish this item's job, and keep the pool supplied with those that follow it."""
        job = item.stash[JOB]
        suite = job.plan.suite.name
        if suite not in self._openers:
            self._openers[suite], self._current = _openers(item), _stretch(item)
        self._submit(item)
        try:
            self._position = self.queue.index(item, self._position)
        except ValueError:  # Another plugin chooses the order, so nothing is known to be next.
            return self._wait(job)
        # Under --maxfail, whatever is played ahead of the last failure is money wasted.
        window = max(1024, 16 * self._concurrency) if self._concurrency > 1 else 1
        window = min(window, 2 * self._concurrency) if item.config.option.maxfail else window
        front = max(self._fronts.get(suite, 0), self._position + 1)
        while front < min(len(self.queue), self._position + window):
            coming: Any = self.queue[front]
            if _stretch(coming) != self._current or not self._eligible(coming):
                break
            if coming.stash[JOB].plan is job.plan and not internals.will_not_run(coming):
                self._submit(coming)
            front += 1
        self._fronts[suite] = front
        return self._wait(job)

    def run_alone(self, job: Job, adapter: object) -> None:
        """With an adapter that pytest has set up, on a thread only so that it can time out."""
        self._out.add(job)
        self.pool.submit(job, lambda _: adapter)
        self._wait(job)

    def _submit(self, item: pytest.Function) -> None:
        job = item.stash[JOB]
        if job not in self._out and not job.done:
            self._out.add(job)
            self.pool.submit(job, self._openers[job.plan.suite.name](item))

    def _wait(self, job: Job) -> None:
        while job in self._out:
            if finished := self.pool.next_finished():
                self._out.discard(finished)
            if not job.done:
                self._waiting()

    def leave(self, item: pytest.Item, following: pytest.Item | None) -> None:
        """Before an item's teardown: let nothing run on while a fixture that it uses goes."""
        if following is None or _stretch(following) != self._current:
            for job in list(self._out):
                self._wait(job)
            self._openers.clear()
