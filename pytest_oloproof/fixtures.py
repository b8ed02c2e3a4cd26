"""A suite's fixtures: whether its conversations may be played ahead, and opening them there.

Playing ahead is allowed by a list. A function-scoped fixture that is not on it makes the suite
run serially, because pytest would set it up for one item while other conversations are playing.
A conversation that uses async fixtures, of pytest-asyncio or anyio, runs on their event loop.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import re
import sys
import tempfile
import types
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import attrs
import pytest

from oloproof.engine.job import NotTheAdapter, Session
from oloproof.model.errors import SetupError
from oloproof.model.words import suggest
from oloproof.systems.current import System
from pytest_oloproof import _compat

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

ValueOf = Callable[[str], Any]
"""Gives the value of the fixture of that name."""

_BACKEND = "anyio_backend"
_RESULTS = ("conversation", "output")

# These change nothing that a conversation could see. Each is a package and a fixture's name.
_HARMLESS = {
    ("_pytest", "record_property"),
    ("_pytest", "subtests"),
    ("pytest_subtests", "subtests"),
    ("pytest_asyncio", "_function_scoped_runner"),
}

# These change the whole process, so no conversation can have one of its own.
_NEVER_PARALLEL = ("_pytest", "pytest_mock", "pytest_django")


@attrs.define
class Ahead:
    """What a conversation's thread set up and printed, for pytest to hand to its item."""

    values: dict[str, Any] = attrs.Factory(dict)
    errors: dict[str, BaseException] = attrs.Factory(dict)
    printed: list[tuple[str, str]] = attrs.Factory(list)


class _Fixture:
    """A definition as it was collected. Async plugins alter the real one during its set-up."""

    def __init__(self, name: str, definition: Any, item: pytest.Function) -> None:
        self.definition = definition
        self.function = definition.func
        self.arguments: tuple[str, ...] = tuple(definition.argnames)
        self.package = package = str(self.function.__module__).partition(".")[0]
        self.is_wide = not per_item(definition, item)
        self.is_async = is_async(self.function)
        self.is_tmp_path = (package, name) == ("_pytest", "tmp_path")
        self.is_inert = (
            package == "pytest_oloproof"
            or (package == "_pytest" and name in item.callspec.params)
            or (package == "pytest_django" and name.startswith("_") and not _uses_django())
            or (package, name) in _HARMLESS
        )
        """Whether it is ours, a plain parameter, or known to be harmless."""

    def uses(self, name: str) -> bool:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return code is not None and name in code.co_names

    def may_tear_down(self) -> bool:
        function = self.function
        yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        return yields or self.uses("addfinalizer")


class Fixtures:
    """What one marked test asks for. All of its items ask for the same."""

    def __init__(self, item: pytest.Function, named: Any, *, recorded: bool) -> None:
        self._all = {
            name: _Fixture(name, definitions[-1], item)
            for name, definitions in _compat.fixture_definitions(item).items()
            if definitions and name in item.fixturenames
        }
        if not recorded and "adapter" not in self._all:
            raise SetupError(
                'no "adapter" fixture is defined; write one that yields a session with your '
                "assistant, or use recorded=True to score the dataset's own answers"
            )
        self._named = self._read_names(named)
        self._wide = {name for name, fixture in self._all.items() if fixture.is_wide}
        self.wide_parameters = [name for name in item.callspec.params if name in self._wide]

        # What only a harmless fixture uses is harmless too.
        active = {name for name, fixture in self._all.items() if not fixture.is_inert}
        reached = set(self._with_used(active.intersection(_compat.asked_for(item))))
        own = [name for name in item.fixturenames if name in (reached & active) - self._wide]
        followers = [name for name in own if set(_RESULTS) & set(self._used_by(name))]
        self.has_followers = bool(followers)
        self.before_playing = [name for name in self._named if name not in followers]
        """The named fixtures, which every mode sets up before the conversation."""
        roots = [] if recorded else [n for n in own if n == "adapter" or n in self.before_playing]
        self.on_thread = [name for name in self._with_used(roots) if name in own]
        """What is set up on a conversation's thread, in order, where it is played ahead."""

        behind = [] if recorded else self._with_used(["adapter"])
        behind.sort(key=lambda name: name not in self._wide)
        self._on_loops = [name for name in behind if self._all[name].is_async]
        """The async ones among the adapter and all that it uses, the wider first."""
        self._loops = _watch_loops(item.config) if self._on_loops else {}
        self.adapter_is_async = "adapter" in self._on_loops

        body = _compat.test_arguments(item)
        self.body_needs_thread = bool(set(body) & set(self.on_thread) - {"tmp_path"})
        """Whether the body is given something that may only work on the thread that made it."""
        for_others = {used for name in self._all for used in self._used_by(name)}
        self.case_is_used = "case" in (*body, *for_others)
        self.adapter_is_used = "adapter" in (*body, *for_others)
        ours = [name for name, fixture in self._all.items() if is_our_fixture(fixture.definition)]
        # Only those at the end can wait until all others are set up, with no change of order.
        can_wait = {"case", *itertools.takewhile(ours.__contains__, reversed(item.fixturenames))}
        self.handed_over = [name for name in ours if name in can_wait - for_others]
        """Our fixtures that the runner puts among the arguments, which is quicker than pytest."""
        self.has_teardown = self.body_needs_thread or any(self._all[n].may_tear_down() for n in own)
        self.obstacle = None if recorded else self._find_obstacle(item, own)
        """Why a conversation cannot be played ahead, on another thread, and what to do."""

    def _read_names(self, named: Any) -> list[str]:
        names = [named] if isinstance(named, str) else named
        if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
            raise SetupError(
                f"parallel_fixtures is a list of fixtures' names; found {named!r:.100}"
            )
        for name in names:
            if name not in self._all:
                raise SetupError(
                    f'parallel_fixtures names "{name}", which neither the test nor its fixtures '
                    f"use; {suggest(name, self._all)}"
                )
        return list(names)

    def _used_by(self, name: str, seen: tuple[str, ...] = ()) -> Iterator[str]:
        """The fixtures that one uses, directly or not, each after those that it uses."""
        for argument in self._all[name].arguments:
            if argument in self._all and argument not in (*seen, name):
                yield from self._used_by(argument, (*seen, name))
                yield argument

    def _with_used(self, names: Iterable[str]) -> list[str]:
        """These fixtures and all that they use, in an order in which they can be set up."""
        return list(dict.fromkeys(used for name in names for used in (*self._used_by(name), name)))

    def _find_obstacle(self, item: pytest.Function, own: list[str]) -> str | None:
        plugins = {
            getattr(plugin, "__name__", "").partition(".")[0]
            for plugin, _ in item.config.pluginmanager.list_plugin_distinfo()
        }
        for_named = self._with_used(self._named)
        at_hand = {"request", *own, *self._wide, *item.callspec.params}
        unnamed = []
        for name in own:
            fixture = self._all[name]
            if fixture.is_tmp_path:
                continue
            if fixture.package in _NEVER_PARALLEL:
                return (
                    f'the function-scoped fixture "{name}" changes the whole process; '
                    "do its work in a fixture with a wider scope"
                )
            if name in self.on_thread and fixture.uses("getfixturevalue"):
                return f'the fixture "{name}" calls request.getfixturevalue; ask for it by name'
            if name in self.on_thread and name in fixture.arguments:
                return f'the fixture "{name}" extends another of that name; rename one'
            if name in self.on_thread and (lacking := set(fixture.arguments) - at_hand):
                return f'the fixture "{name}" asks for "{min(lacking)}"; let the test ask for it'
            is_plain = name in for_named and fixture.package not in plugins
            if name not in ("adapter", *self._named) and not is_plain:
                unnamed.append(name)
        if self.adapter_is_used and "adapter" in own and "adapter" not in self._named:
            names = [*self._named, *unnamed, "adapter"]
            return f'the test, or one of its fixtures, asks for "adapter"; {_advice(names)}'
        if unnamed:
            names = [*self._named, *unnamed]
            return f'it uses the function-scoped fixture "{unnamed[0]}"; {_advice(names)}'
        if self.body_needs_thread and is_async(item.function):
            return "its async test asks for a fixture that would be made on another thread"
        return None

    def check_scope(self, adapter: object) -> None:
        if "adapter" in self._wide and not isinstance(adapter, System):
            raise SetupError(
                f'the "adapter" fixture has {self._all["adapter"].definition.scope} scope, so one '
                "session would carry history from each conversation into the next; give it "
                "function scope (and put what is shared in a wider fixture), or make it give an "
                "@system function"
            )

    def loop(self) -> AbstractEventLoop | None:
        """The event loop of the widest async fixture behind the adapter that is on one."""
        for name in self._on_loops:
            if (definition := self._all[name].definition) not in self._loops:
                continue
            if (loop := self._loops[definition]) is None:
                raise SetupError(
                    f'the async fixture "{name}" is not on asyncio, where conversations run; '
                    'make the anyio_backend fixture return "asyncio"'
                )
            if not loop.is_closed():
                return loop
        return None

    def shared_values(self, value_of: ValueOf) -> dict[str, Any]:
        """The wider fixtures that conversations use. Only the main thread may call this."""
        wanted = {"adapter", *(name for own in self.on_thread for name in self._all[own].arguments)}
        values = {name: value_of(name) for name in wanted & self._wide}
        self.check_scope(values.get("adapter"))
        if "tmp_path_factory" in values:
            values["tmp_path_factory"] = _TempPaths(values["tmp_path_factory"])
        return values

    def open(
        self, item: pytest.Function, shared: Mapping[str, Any], ahead: Ahead, session: Session
    ) -> Any:
        """Set up an item's own fixtures on this thread, and give the adapter."""
        known = {**item.callspec.params, **shared}
        for name in self.on_thread:
            known["request"] = _Request(item, name, session)
            try:
                known[name] = ahead.values[name] = self.call(name, item, known.__getitem__, session)
            except BaseException as error:
                if name == "adapter" or isinstance(error, KeyboardInterrupt):
                    raise
                ahead.errors[name] = error
                raise NotTheAdapter from None
        return known["adapter"]

    def call(self, name: str, item: pytest.Function, value_of: ValueOf, session: Session) -> Any:
        """Call one fixture's function as pytest would, leaving its teardown with the session."""
        fixture = self._all[name]
        if fixture.is_tmp_path:
            return value_of("tmp_path_factory").mktemp(re.sub(r"\W", "_", item.name)[:30])
        function = fixture.function
        # pytest makes an instance of the class for each item, and a method must have that one.
        if inspect.ismethod(function) and isinstance(item.instance, type(function.__self__)):
            function = function.__func__.__get__(item.instance)
        given = {argument: value_of(argument) for argument in fixture.arguments}
        if inspect.isasyncgenfunction(function):
            return session.enter(contextlib.asynccontextmanager(function)(**given))
        if inspect.isgeneratorfunction(function):
            return session.enter(contextlib.contextmanager(function)(**given))
        value = function(**given)
        return session.wait(value) if inspect.iscoroutinefunction(function) else value


def per_item(definition: Any, item: pytest.Function) -> bool:
    """Whether a fixture is set up anew for each item."""
    return definition.scope == "function" or (definition.scope == "class" and item.cls is None)


def is_our_fixture(definition: Any) -> bool:
    """Whether this is our own `case`, `conversation` or `output`, and not a user's of that name."""
    return definition is not None and definition.func.__module__ == "pytest_oloproof.plugin"


def _advice(names: list[str]) -> str:
    listed = ", ".join(f'"{name}"' for name in names)
    return (
        f"if each conversation can have its own at the same time, add parallel_fixtures=[{listed}] "
        "to the marker"
    )


def _uses_django() -> bool:
    """While Django is not configured, pytest-django's autouse fixtures do nothing."""
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    return bool(os.environ.get("DJANGO_SETTINGS_MODULE") or getattr(settings, "configured", False))


class _Request:
    """What a fixture's `request` offers on a conversation's thread."""

    def __init__(self, item: pytest.Function, name: str, session: Session) -> None:
        self.config = item.config
        self.node = item
        self.fixturename = name
        self.addfinalizer = session.on_close
        if name in item.callspec.params:
            self.param = item.callspec.params[name]

    def __getattr__(self, name: str) -> Any:
        if name in ("cls", "function", "instance", "keywords", "module", "path", "session"):
            return getattr(self.node, name)
        raise AttributeError(f"request.{name} is not available with --oloproof-concurrency")


class _TempPaths:
    """pytest's `tmp_path_factory`, made safe for threads."""

    def __init__(self, factory: pytest.TempPathFactory) -> None:
        self._factory = factory
        self._base = factory.getbasetemp()  # Its first use is a race, so the main thread makes it.

    def getbasetemp(self) -> Path:
        return self._base

    def mktemp(self, basename: str, numbered: bool = True) -> Path:
        if not numbered:
            return self._factory.mktemp(basename, numbered=False)
        return Path(tempfile.mkdtemp(prefix=basename, dir=self._base))


# The rest is about async fixtures.


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def needed_for_async(collector: pytest.Collector, function: Any) -> list[str]:
    """anyio runs async fixtures only for a test that uses its backend, as a sync one would not."""
    if not collector.config.pluginmanager.has_plugin("anyio"):
        return []
    marks = [*getattr(function, "pytestmark", ()), *collector.iter_markers()]
    is_marked = any(mark.name == "anyio" for mark in marks)
    with contextlib.suppress(ValueError):  # Older releases of anyio have no such setting.
        is_marked = is_marked or collector.config.getini("anyio_mode") == "auto"
    return [_BACKEND] if is_marked else []


def _backend_name(item: pytest.Function) -> Any:
    backend = item.callspec.params.get(_BACKEND)
    return backend[0] if isinstance(backend, tuple) else backend


def on_one_backend(items: list[pytest.Function]) -> list[pytest.Function]:
    """anyio repeats a test for each of its back ends, which would play every case twice."""
    first = next((item for item in items if _backend_name(item) == "asyncio"), None)
    if first is None:
        return items
    backend = first.callspec.params[_BACKEND]
    return [item for item in items if item.callspec.params[_BACKEND] == backend]


def backend_id(item: pytest.Function, ids: list[str]) -> str | None:
    """The one of an item's parameter ids that names anyio's back end, and so no system."""
    if _BACKEND not in item.callspec.params:
        return None
    name = str(_backend_name(item))
    return next((one for one in ids if one.startswith((name, _BACKEND))), None)


def _watch_loops(config: pytest.Config) -> Mapping[Any, AbstractEventLoop | None]:
    """Only a session with an async fixture behind an adapter pays for the watcher's hook."""
    if (watcher := config.pluginmanager.get_plugin("oloproof-loops")) is None:
        config.pluginmanager.register(watcher := _LoopWatcher(), "oloproof-loops")
    return cast(_LoopWatcher, watcher).loops


class _LoopWatcher:
    """Learns each async fixture's loop by looking from inside it, which works for any plugin."""

    def __init__(self) -> None:
        self.loops: dict[Any, AbstractEventLoop | None] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        if not is_async(fixturedef.func):
            return (yield)
        with pytest.MonkeyPatch.context() as patch:
            watched = _calling_first(lambda: self._note(fixturedef), fixturedef.func)
            patch.setattr(fixturedef, "func", watched)
            return (yield)

    def _note(self, definition: Any) -> None:
        import asyncio

        try:
            self.loops[definition] = asyncio.get_running_loop()
        except RuntimeError:
            self.loops[definition] = None


def _calling_first(first: Callable[[], None], function: Any) -> Any:
    """An async function, generator or method like this one, which calls `first` as it starts."""
    if inspect.ismethod(function):
        return types.MethodType(_calling_first(first, function.__func__), function.__self__)

    async def coroutine(*arguments: Any, **named: Any) -> Any:
        first()
        return await function(*arguments, **named)

    async def generator(*arguments: Any, **named: Any) -> AsyncIterator[Any]:
        first()
        async with contextlib.aclosing(function(*arguments, **named)) as values:
            async for value in values:
                yield value

    like = generator if inspect.isasyncgenfunction(function) else coroutine
    return functools.update_wrapper(like, function)
