"""Say whether two evaluators are the same, across processes, machines and releases."""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import os
import re
import textwrap
from collections.abc import Mapping
from typing import Any

from oloproof.evaluators.base import reads_only_transcript
from oloproof.model.codec import digest
from oloproof.model.errors import SetupError
from oloproof.model.spec import EvaluatorSpec

_DEPTH = 12


def fingerprint(thing: object) -> str:
    return digest(_essence(thing, _DEPTH))


def fingerprint_of_body(function: object) -> str:
    """Without its decorators, which for a test name the dataset and the systems."""
    return digest(re.split(r"(?m)^(?:async )?def \w+", _source(function), maxsplit=1)[-1])


def _parts(thing: Any) -> dict[str, Any]:
    """What identifies an evaluator or user: its arguments and, unless it is ours, its code."""
    kind = type(thing)
    named = thing._identity() if hasattr(thing, "_identity") else getattr(thing, "__dict__", {})
    foreign = [
        _source(base)
        for base in kind.__mro__
        if base.__module__.partition(".")[0] not in ("oloproof", "builtins", "abc", "typing")
    ]
    parts = {**named, "type": getattr(kind, "type_name", kind.__name__)}
    return {**parts, "source": foreign} if foreign else parts


def _essence(value: Any, depth: int) -> Any:
    """JSON data that changes when `value` means something else, and holds no memory address."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if depth == 0:
        return type(value).__name__
    inner = functools.partial(_essence, depth=depth - 1)
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(digest(inner(item)) for item in value)
    if isinstance(value, re.Pattern):
        return [str(value.pattern), value.flags]
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.path.basename(value)  # The folder differs from one checkout to the next.
    if hasattr(value, "_identity") and not isinstance(value, type):
        return inner(_parts(value))
    if inspect.isroutine(value) or isinstance(value, type):
        return [_source(value), inner(_constants(value))]
    if callable(value):
        return _source(getattr(value, "__wrapped__", type(value)))
    return re.sub(r" at 0x\w+", "", repr(value))


def _source(code: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(code))
    except (OSError, TypeError):  # Typed at a prompt, or built in.
        if compiled := getattr(code, "__code__", None):
            constants = [c for c in compiled.co_consts if not inspect.iscode(c)]
            return repr([compiled.co_code, compiled.co_names, constants])
        return str(getattr(code, "__qualname__", type(code).__name__))


def _constants(function: Any) -> dict[str, Any]:
    """The plain values and functions that a function closes over: `limit` in `at_most(limit)`."""
    if not inspect.isfunction(function):
        return {}
    code = function.__code__
    state = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    found = {str(n): value for n, value in enumerate(function.__defaults__ or ())}
    found |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    return {
        name: value
        for name, value in found.items()
        if name not in state
        and value is not function
        and (isinstance(value, int | float | str | tuple | re.Pattern) or inspect.isfunction(value))
    }


def specify(evaluator: Any) -> EvaluatorSpec:
    """Check an evaluator's settings and describe it as data."""
    name = type(evaluator).__name__
    criterion = getattr(evaluator, "criterion", None)
    if isinstance(evaluator, type):
        raise SetupError(f"{evaluator.__name__} is a class; write {evaluator.__name__}(...)")
    if not callable(getattr(evaluator, "evaluate", None)):
        raise SetupError(
            f"{evaluator!r:.100} is not an evaluator, since it has no evaluate(subject); "
            'for a function, add @evaluator(criterion="...")'
        )
    if not isinstance(criterion, str) or not criterion.strip() or "^" in criterion:
        raise SetupError(f'{name}: criterion must be a name without "^"; found {criterion!r}')
    scope = getattr(evaluator, "scope", "case")
    if scope not in ("case", "turn"):
        raise SetupError(f'evaluator "{criterion}": scope is "case" or "turn"; found {scope!r}')
    match span := getattr(evaluator, "score_range", None):
        case None:
            pass
        case [int() | float() as low, int() | float() as high] if 0 < high - low < float("inf"):
            span = (float(low), float(high))
        case _:
            raise SetupError(
                f'evaluator "{criterion}": score_range is (lowest, highest); found {span!r}'
            )
    labels = tuple(getattr(evaluator, "labels", ()))
    passing = tuple(getattr(evaluator, "passing", ())) if labels else ()
    if not set(passing) <= set(labels):
        raise SetupError(f'evaluator "{criterion}": passing {passing} must be among {labels}')
    named = {**_parts(evaluator), "scope": scope, "values": [span, labels, passing]}
    parts = {part: fingerprint(value)[:12] for part, value in named.items()}
    return EvaluatorSpec(
        criterion=criterion,
        type_name=named["type"],
        scope=scope,
        score_range=span,
        labels=labels,
        passing=passing,
        is_judge=bool(getattr(evaluator, "is_judge", False)),
        rubric=getattr(evaluator, "rubric", ""),
        fingerprint=digest(parts),
        parts=parts,
        transcript_only=reads_only_transcript(evaluator),
    )
