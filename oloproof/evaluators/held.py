"""The plain data that a closure or a callable object holds, as a part of its fingerprint.

Settings must count, such as a model's name. What the callable notes down while it works must not,
or a second run in one process would take it for another evaluator.
"""

from __future__ import annotations

import dataclasses
import datetime
import dis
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
from typing import Any

from oloproof.evaluators.source import attributes_of, literals_in, source_of, steady
from oloproof.model.codec import digest

_DEPTH = 12
_VALUES = (
    *(str, bytes, numbers.Number, enum.Enum, re.Pattern, os.PathLike, range),
    *(datetime.date, datetime.time, datetime.timedelta),
)
_CHANGES = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
# A key is no part of what an evaluator means, and differs between a laptop and CI.
_SECRET = re.compile(
    r"(^|[_-])(api[_-]?key|secret|password|credentials?|headers|authorization)$"
    r"|(^|(access|auth|api|bearer|refresh)_)token$",
    re.IGNORECASE,
)

_first_readings: dict[int, dict[str, tuple[Any, Any]]] = {}
"""By the holder's id: for each name, the value that was first found there and how it read."""
_kept_alive: list[object] = []


class Holdings:
    """Reads holders for one fingerprint. `describe` gives the JSON data for a value or function."""

    def __init__(self, describe: Callable[[Any], Any]) -> None:
        self._describe = describe
        self._open: list[int] = []

    def of_function(self, function: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        """The plain data among `values`, which are the function's defaults and closure."""
        return self._read(function, values, function, _code_reached(object, function.__code__))

    def of_object(
        self, thing: Any, method: str = "__call__", *, but: Iterable[str] = ()
    ) -> dict[str, Any]:
        """The plain data in the attributes of an object of which `method` will be called."""
        kind = type(thing)
        if inspect.isclass(thing) or kind.__module__.partition(".")[0] in sys.stdlib_module_names:
            return {}
        values = {name: value for name, value in attributes_of(thing).items() if name not in but}
        # A method's fingerprint has only that method's source, and so none of the class's literals.
        covered = kind if method == "__call__" else None
        return self._read(thing, values, covered, _code_reached(kind, _code_of(kind, method)))

    def _read(
        self, holder: Any, values: Mapping[str, Any], covered: Any, code: list[types.CodeType]
    ) -> dict[str, Any]:
        values = {name: value for name, value in values.items() if _counts(name)}
        if not values or id(holder) in self._open:
            return {}
        steps = [step for one in code for step in dis.get_instructions(one)]
        assigned = {step.argval for step in steps if step.opname == "STORE_ATTR"}
        writes = any(
            step.opname in ("STORE_ATTR", "STORE_SUBSCR")
            or (step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _CHANGES)
            for step in steps
        )
        literals = literals_in(source_of(covered)) if covered else {}
        first_time = id(holder) not in _first_readings
        first = _remembered(holder)
        found = {}
        self._open.append(id(holder))
        for name, value in values.items():
            if name in assigned and (name in first or not first_time):
                reading = first.get(name, (None, None))[1]
            elif name in assigned and isinstance(value, int | float):
                reading = None  # It is a counter.
            elif _is_in_use(value, first.get(name), writes):
                reading = first[name][1]
            else:
                reading = self._plain(value, _DEPTH)
                if name in literals:
                    # The value that the source spells out is covered, and so every other must show.
                    spelt_out = digest(reading) == digest(self._plain(literals[name], _DEPTH))
                    reading = None if spelt_out else [reading]
            changeable = isinstance(value, list | dict | set) or _is_record(value)
            first[name] = (value if changeable else None, reading)
            if reading is not None:
                found[name] = reading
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


def _is_record(value: object) -> bool:
    """Whether it is a dataclass, or the same from attrs or pydantic, or a bare namespace."""
    return (
        dataclasses.is_dataclass(value)
        or isinstance(value, types.SimpleNamespace)
        or any(hasattr(type(value), mark) for mark in ("__attrs_attrs__", "__pydantic_fields__"))
    )


def _is_in_use(value: Any, first: tuple[Any, Any] | None, writes: bool) -> bool:
    """Whether this is a container that we have read before, and that calls may have filled."""
    if first is None or first[0] is None or first[0] is not value:
        return False
    return writes or first[1] is None


def _remembered(holder: object) -> dict[str, tuple[Any, Any]]:
    if id(holder) not in _first_readings:
        try:
            weakref.finalize(holder, _first_readings.pop, id(holder), None)
        except TypeError:  # It has slots. Keeping it stops another object from taking its id.
            _kept_alive.append(holder)
    return _first_readings.setdefault(id(holder), {})


def _code_reached(kind: type, start: types.CodeType | None) -> list[types.CodeType]:
    """Some code, the code nested in it, and that of each method of `kind` that it comes to name."""
    reached: list[types.CodeType] = []
    waiting = [start]
    while waiting:
        code = waiting.pop()
        if code is not None and code not in reached:
            reached.append(code)
            waiting += [_code_of(kind, name) for name in code.co_names if name != "__init__"]
            waiting += [constant for constant in code.co_consts if inspect.iscode(constant)]
    return reached


def _code_of(kind: type, name: str) -> types.CodeType | None:
    member = inspect.getattr_static(kind, name, None)
    return getattr(inspect.unwrap(member), "__code__", None) if inspect.isfunction(member) else None
