"""What a user's callable does to its own data, as far as its bytecode shows."""

from __future__ import annotations

import dis
import inspect
import itertools
from types import CodeType
from typing import Any

import attrs

_ADDING = ("add", "append", "extend")
_CHANGING = (*_ADDING, "clear", "insert", "pop", "remove", "setdefault", "update")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")  # Python 3.12 merged the second into the first.


@attrs.frozen(kw_only=True)
class Effects:
    assigned: set[str]
    """The attributes that it sets."""
    only_added_to: set[str]
    """The containers that it adds to and never reads, which are therefore logs."""
    writes: bool
    """Whether it changes any attribute or container."""


def effects_of(function: Any) -> Effects:
    return _effects(object, function.__code__)


def effects_of_method(kind: type, name: str) -> Effects:
    """Those of the method, and of each other method of the class that it comes to name."""
    return _effects(kind, _code_of(kind, name))


def _effects(kind: type, start: CodeType | None) -> Effects:
    steps = [step for code in _reached(kind, start) for step in dis.get_instructions(code)]
    added_to = set()
    read = set()
    for step, following in itertools.pairwise(steps):
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE", *_ATTRIBUTE)):
            # Since Python 3.13, one step may load two variables.
            *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
            read.update(others)
            if following.opname in _ATTRIBUTE and following.argval in _ADDING:
                added_to.add(name)
            else:
                read.add(name)
    return Effects(
        assigned={step.argval for step in steps if step.opname == "STORE_ATTR"},
        only_added_to=added_to - read,
        writes=any(
            step.opname in ("STORE_ATTR", "STORE_SUBSCR")
            or (step.opname in _ATTRIBUTE and step.argval in _CHANGING)
            for step in steps
        ),
    )


def _reached(kind: type, start: CodeType | None) -> list[CodeType]:
    reached: list[CodeType] = []
    waiting = [start]
    while waiting:
        code = waiting.pop()
        if code is not None and code not in reached:
            reached.append(code)
            waiting += [_code_of(kind, name) for name in code.co_names if name != "__init__"]
            waiting += [constant for constant in code.co_consts if inspect.iscode(constant)]
    return reached


def _code_of(kind: type, name: str) -> CodeType | None:
    member = inspect.getattr_static(kind, name, None)
    return getattr(inspect.unwrap(member), "__code__", None) if inspect.isfunction(member) else None
