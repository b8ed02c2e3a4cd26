"""Whether a function could look at the application, judged from the names that it uses.

A resumed run has a stored answer, but not the session or the memory of the process that gave it.
An evaluator or a test body that names nothing but its arguments, constants and the standard
library gives the same verdict there. Anything else might, so its conversation is played again.
"""

from __future__ import annotations

import dis
import inspect
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

_CONSTANTS = (type(None), bool, int, float, str, bytes, re.Pattern)
_LIBRARIES = sys.stdlib_module_names | {"pytest", "_pytest", "oloproof"}
_NOTHING = {"RESUME", "NOP", "RETURN_GENERATOR", "POP_TOP", "RETURN_VALUE"}


def does_nothing(function: Any) -> bool:
    """Whether a function's body is only `pass`, `...` or a docstring."""
    if hasattr(function, "__wrapped__") or not inspect.isfunction(function):
        return False
    for step in dis.get_instructions(function):
        if step.opname in ("RETURN_VALUE", "RETURN_CONST"):
            return True
        if step.opname not in _NOTHING and (step.opname, step.argval) != ("LOAD_CONST", None):
            return False
    return False


def is_self_contained(thing: Any, depth: int = 8) -> bool:
    if isinstance(thing, _CONSTANTS):
        return True
    if depth == 0:
        return False
    if isinstance(thing, tuple | frozenset):
        return all(is_self_contained(item, depth - 1) for item in thing)
    if isinstance(thing, types.ModuleType):
        return _is_library(thing.__name__)
    if type(thing).__name__ == "FunctionEvaluator":
        return is_self_contained(thing.function, depth)
    if (inspect.isroutine(thing) or inspect.isclass(thing)) and _is_library(thing.__module__):
        return not inspect.ismethod(thing)
    if not inspect.isfunction(thing):
        return False
    return all(is_self_contained(value, depth - 1) for value in _named_by(thing))


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    """Every value that a function takes from outside its arguments."""
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    yield from inspect.getclosurevars(function).nonlocals.values()
    pending = [function.__code__]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if inspect.iscode(constant)]
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME" and not _is_library(step.argval):
                yield object()
            elif step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                value = function.__globals__[step.argval]
                # A global that is a plain value may still be one that the application sets.
                is_constant = step.argval.isupper() or not isinstance(value, _CONSTANTS)
                yield value if is_constant else object()
