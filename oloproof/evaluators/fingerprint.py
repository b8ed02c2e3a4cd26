"""Say whether two evaluators are the same, across processes, machines and releases.

Fingerprints are stored with runs and validations. So whatever a later release adds to one is added
only where there is something new to cover, and every other fingerprint stays as it was.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import inspect
import os
import re
from collections.abc import Mapping
from typing import Any

from oloproof.evaluators.base import Evaluator, is_ours, reads_only_transcript
from oloproof.evaluators.held import Holdings
from oloproof.evaluators.source import literals_in, source_of, steady
from oloproof.model.codec import digest
from oloproof.model.errors import SetupError
from oloproof.model.spec import PAIR, EvaluatorSpec

_DEPTH = 12
# Making this promise changes no verdict, so it must not cost a validation or a baseline.
_PROMISE = re.compile(r"(?m)^ *transcript_only ?= ?True,?\n|, transcript_only=True")


def fingerprint(thing: object) -> str:
    return digest(_Describer().describe(thing, _DEPTH))


def fingerprint_of_user(user: object, max_turns: int) -> str:
    """A simulated user, with the most turns that it may take."""
    return digest(_Describer(user).describe([user, max_turns], _DEPTH))


def fingerprint_of_body(function: object) -> str:
    """Without its decorators, which for a test name the dataset and the systems."""
    return digest(re.split(r"(?m)^(?:async )?def \w+", source_of(function), maxsplit=1)[-1])


def _source(code: Any) -> str:
    return _PROMISE.sub("", source_of(code))


def _parts(thing: Any) -> dict[str, Any]:
    """What identifies an evaluator or user: its arguments and, unless it is ours, its code."""
    kind = type(thing)
    named = thing._identity() if hasattr(kind, "_identity") else getattr(thing, "__dict__", {})
    parts = {**named, "type": getattr(kind, "type_name", kind.__name__)}
    sources = [_source(base) for base in kind.__mro__ if not is_ours(base)]
    if sources:
        parts["source"] = sources
    # Our own judges put all this among their parts themselves.
    own_identity = getattr(kind, "_identity", Evaluator._identity) is not Evaluator._identity
    if getattr(thing, "is_judge", False) and not own_identity:
        for name in ("rubric", "prompt", "model"):
            text = getattr(thing, name, None)
            if isinstance(text, str) and text and not _is_covered(name, text, named, sources):
                parts[f"{name} text" if name in parts else name] = " ".join(text.split())
    return parts


def _is_covered(name: str, text: str, arguments: Mapping[str, Any], sources: list[str]) -> bool:
    """Whether an attribute's text stands in the arguments or the source, and not in a file, say."""
    spelt_out = (literals_in(source, arguments).get(name) for source in sources)
    covered = [*arguments.values(), next(filter(None, spelt_out), None)]
    return any(isinstance(one, str) and one.split() == text.split() for one in covered)


class _Describer:
    """Makes JSON data that changes when a value means something else, and holds no address."""

    def __init__(self, user: object = None) -> None:
        self._user = user
        self._holdings = Holdings(lambda value: self.describe(value, _DEPTH))

    def describe(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if depth == 0:
            return type(value).__name__
        inner = functools.partial(self.describe, depth=depth - 1)
        if isinstance(value, Mapping):
            return {_key(key): inner(item) for key, item in value.items()}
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
        if hasattr(type(value), "_identity"):
            return inner(_parts(value))
        if inspect.isroutine(value) or isinstance(value, type):
            return self._routine(value, depth - 1)
        if callable(value):
            source = _source(getattr(value, "__wrapped__", type(value)))
            held = self._held_by(value)
            return [source, held] if held else source
        return steady(repr(value), value)

    def _routine(self, routine: Any, depth: int) -> list[Any]:
        if inspect.isfunction(routine):
            constants, others = _split(routine, _closed_over(routine))
            held = self._holdings.of_function(routine, others)
        else:
            constants = {}
            held = self._held_by(routine)
        described = [_source(routine), self.describe(constants, depth)]
        return [*described, held] if held else described

    def _held_by(self, thing: Any) -> dict[str, Any]:
        """The plain data of a callable that is not a function."""
        if inspect.ismethod(thing):
            return self._holdings.of_object(thing.__self__, thing.__name__)
        held = self._holdings.of_object(thing, but=["max_turns"] if thing is self._user else [])
        if inspect.isfunction(wrapped := getattr(thing, "__wrapped__", None)):  # functools.cache
            held |= self._holdings.of_function(wrapped, _closed_over(wrapped))
        return held


def _key(key: object) -> str:
    return str(key) if isinstance(key, str) else steady(str(key), key)


def _defaulted(function: Any) -> tuple[str, ...]:
    """The names of the positional parameters that have defaults."""
    code = function.__code__
    first = code.co_argcount - len(function.__defaults__ or ())
    return tuple(code.co_varnames[first : code.co_argcount])


def _closed_over(function: Any) -> dict[str, Any]:
    """A function's defaults and closure, such as `limit` in `at_most(limit)`."""
    code = function.__code__
    found = dict(zip(_defaulted(function), function.__defaults__ or (), strict=False))
    found |= function.__kwdefaults__ or {}
    steps = dis.get_instructions(code)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It may not have been assigned yet.
            found[name] = cell.cell_contents
    # A variable that the function assigns is its state, and no setting.
    state = {step.argval for step in steps if step.opname == "STORE_DEREF"}
    state.difference_update(_defaulted(function))
    return {name: one for name, one in found.items() if name not in state and one is not function}


def _split(function: Any, values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The constants and functions, which fingerprints have always had, and then the rest."""
    numbers = {name: str(number) for number, name in enumerate(_defaulted(function))}
    constants = {}
    others = {}
    for name, value in values.items():
        if isinstance(value, int | float | str | tuple | re.Pattern) or inspect.isfunction(value):
            constants[numbers.get(name, name)] = value  # A positional default goes by its number.
        else:
            others[name] = value
    return constants, others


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
    if scope not in ("case", "turn") and not (scope == PAIR and hasattr(evaluator, "prefer")):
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
