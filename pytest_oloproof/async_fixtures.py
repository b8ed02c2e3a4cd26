"""Async fixtures of pytest-asyncio and anyio. A conversation runs on the loop that they are on."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import AsyncIterator, Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any

import pytest

from oloproof.model.errors import SetupError
from pytest_oloproof import _compat

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_BACKEND = "anyio_backend"


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def needed_by(collector: pytest.Collector, function: Any) -> list[str]:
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


class FixtureLoops:
    """Learns each async fixture's loop by looking from inside it, which works for any plugin."""

    def __init__(self) -> None:
        self._loops: dict[Any, AbstractEventLoop | None] = {}

    def watch(self, config: pytest.Config) -> None:
        """Only a session with an async fixture behind an adapter pays for the hook below."""
        if not config.pluginmanager.is_registered(self):
            config.pluginmanager.register(self, "oloproof-loops")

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
            self._loops[definition] = asyncio.get_running_loop()
        except RuntimeError:
            self._loops[definition] = None

    def loop_of(self, item: pytest.Function, names: Iterable[str]) -> AbstractEventLoop | None:
        """The loop of the first of these fixtures that is on one. Give the widest first."""
        definitions = _compat.fixture_definitions(item)
        for name in names if self._loops else ():
            if definitions[name][-1] not in self._loops:
                continue
            if (loop := self._loops[definitions[name][-1]]) is None:
                raise SetupError(
                    f'the async fixture "{name}" is not on asyncio, where conversations run; '
                    'make the anyio_backend fixture return "asyncio"'
                )
            if not loop.is_closed():
                return loop
        return None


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
