"""The plain data that a closure or a callable object holds, as a part of its fingerprint.

Settings must count, such as a model's name. What the callable notes down while it works must not,
or a second run in one process would take it for another evaluator.
"""

from __future__ import annotations

import dataclasses
import datetime
import enum
import functools
import inspect
import numbers
import os
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from oloproof.evaluators.effects import Effects, effects_of, effects_of_method
from oloproof.evaluators.source import attributes_of, literals_in, source_of, steady
from oloproof.model.codec import digest

_DEPTH = 12
_VALUES = (
    *(str, bytes, numbers.Number, enum.Enum, re.Pattern, os.PathLike, range),
    *(datetime.date, datetime.time, datetime.timedelta),
)
# A key is no part of what an evaluator means, and differs between a laptop and CI.
_SECRET = re.compile(
    r"(^|[_-])(api[_-]?key|secret|password|credentials?|headers|authorization)$"
    r"|(^|(access|auth|api|bearer|refresh)_)token$",
    re.IGNORECASE,
)


class _Reading(NamedTuple):
    container: Any
    """The list, mapping or record that was read, by which it is known again."""
    data: Any


_readings: dict[int, dict[str, _Reading]] = {}
"""What each living holder, by its id, was found to hold."""
_kept_alive: list[object] = []


class Holdings:
    """Reads holders for one fingerprint. `describe` gives the JSON data for a value or function."""

    def __init__(self, describe: Callable[[Any], Any]) -> None:
        self._describe = describe
        self._open: list[int] = []

    def of_function(self, function: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        """The plain data among `values`, which are the function's defaults and closure."""
        return self._read(function, values, function, effects_of(function))

    def of_object(
        self, thing: Any, method: str = "__call__", *, but: Iterable[str] = ()
    ) -> dict[str, Any]:
        """The plain data in the attributes of an object of which `method` will be called."""
        kind = type(thing)
        if inspect.isclass(thing) or kind.__module__.partition(".")[0] in sys.stdlib_module_names:
            return {}
        values = _class_settings(kind) | attributes_of(thing)
        values = {name: value for name, value in values.items() if name not in but}
        # A method's fingerprint has only that method's source, and so none of the class's literals.
        covered = kind if method == "__call__" else None
        return self._read(thing, values, covered, effects_of_method(kind, method))

    def _read(
        self, holder: Any, values: Mapping[str, Any], covered: Any, effects: Effects
    ) -> dict[str, Any]:
        """`covered` is the function or class whose source is in the fingerprint already."""
        values = {name: value for name, value in values.items() if _counts(name)}
        if not values or id(holder) in self._open:
            return {}
        literals = literals_in(source_of(covered)) if covered else {}
        seen_before = id(holder) in _readings
        earlier = _readings_of(holder)
        found = {}
        self._open.append(id(holder))
        for name, value in values.items():
            last = earlier.get(name, _Reading(None, None))
            is_counter = name in effects.assigned and isinstance(value, int | float)
            is_same_container = value is not None and last.container is value
            if name in effects.assigned and seen_before:
                data = last.data  # Calls may have replaced it since.
            elif is_counter or name in effects.only_added_to:
                data = None
            elif is_same_container and (effects.writes or not last.data):
                data = last.data  # Calls may have filled it since.
            else:
                data = self._plain(value, _DEPTH)
                if effects.writes and _is_tally(data):
                    data = None
                elif name in literals:
                    # The value that the source spells out is covered, and so every other must show.
                    spelt_out = digest(data) == digest(self._plain(literals[name], _DEPTH))
                    data = None if spelt_out else [data]
            changeable = isinstance(value, list | dict | set) or _is_record(value)
            earlier[name] = _Reading(value if changeable else None, data)
            if data is not None:
                found[name] = data
        self._open.pop()
        return found

    def _plain(self, value: Any, depth: int) -> Any:
        """JSON data for the plain data in `value`, or None if there is none."""
        if value is None or depth == 0 or id(value) in self._open:
            return None
        if isinstance(value, _VALUES) or inspect.isfunction(value):
            return self._describe(value)
        if inspect.ismethod(value):
            return self.of_object(value.__self__, value.__name__) or None
        if inspect.isclass(value):
            return None
        if hasattr(type(value), "_identity") or isinstance(value, functools.partial):
            return self._within(value, lambda: self._describe(value))
        if callable(value):
            return self.of_object(value) or None
        return self._within(value, lambda: self._contents(value, depth - 1))

    def _within(self, value: Any, read: Callable[[], Any]) -> Any:
        self._open.append(id(value))
        reading = read()
        self._open.pop()
        return reading

    def _contents(self, value: Any, depth: int) -> Any:
        if _is_record(value):
            value = {name: item for name, item in attributes_of(value).items() if _counts(name)}
        if isinstance(value, Mapping):
            named = {steady(str(key), key): item for key, item in value.items()}
            read = {k: self._plain(v, depth) for k, v in named.items() if not _SECRET.search(k)}
            return {key: item for key, item in read.items() if item is not None} or None
        if isinstance(value, list | tuple | set | frozenset):
            items = [self._plain(item, depth) for item in value]
            if all(item is None for item in items):
                return None
            return items if isinstance(value, list | tuple) else sorted(map(digest, items))
        return None


def _counts(name: str) -> bool:
    return not name.startswith("_") and not _SECRET.search(name)


def _is_tally(data: Any) -> bool:
    """Whether it holds only zeros, as `{"calls": 0}` does, and so is as good as empty."""
    counts = list(data.values()) if isinstance(data, dict) else data
    return isinstance(counts, list) and all(type(count) is int and not count for count in counts)


def _is_record(value: object) -> bool:
    """Whether it is a dataclass, or the same from attrs or pydantic, or a bare namespace."""
    return (
        dataclasses.is_dataclass(value)
        or isinstance(value, types.SimpleNamespace)
        or any(hasattr(type(value), mark) for mark in ("__attrs_attrs__", "__pydantic_fields__"))
    )


def _class_settings(kind: type) -> dict[str, Any]:
    """Values such as `model = os.environ["MODEL"]` in a class, or in its bases in that package."""
    package = kind.__module__.partition(".")[0]
    return {
        name: value
        for base in reversed(kind.__mro__)
        if base.__module__.partition(".")[0] == package
        for name, value in vars(base).items()
        if isinstance(value, _VALUES)
    }


def _readings_of(holder: object) -> dict[str, _Reading]:
    if id(holder) not in _readings:
        try:
            weakref.finalize(holder, _readings.pop, id(holder), None)
        except TypeError:  # It has slots. Keeping it stops another object from taking its id.
            _kept_alive.append(holder)
    return _readings.setdefault(id(holder), {})
