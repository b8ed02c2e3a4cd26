"""Say whether two evaluators are the same, across processes, machines and releases.

A fingerprint is a digest of named parts: an evaluator's arguments, its source, the plain data that
its callables hold, and the project's functions and values that its code names. Settings count, such
as a model's name. Notes that a callable keeps as it works do not, or a second run in one process
would take it for another evaluator.

Fingerprints are stored with runs and validations, so the way in which an existing part is computed
must never change. A release may only add parts: see `EvaluatorSpec.fingerprints`.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import dataclasses
import datetime
import enum
import functools
import importlib.util
import inspect
import linecache
import numbers
import operator
import os
import re
import sys
import textwrap
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from oloproof.evaluators.base import (
    Evaluator,
    is_ours,
    reads_only_transcript,
    skips_null_turns,
    tools_named_by,
)
from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.errors import SetupError
from oloproof.model.spec import BODY, GLOBAL, PAIR, EvaluatorSpec
from oloproof.privacy import Masker

DEPTH = 12
"""How far a fingerprint looks into nested data."""
# Making this promise changes no verdict, so it must not cost a validation or a baseline.
_PROMISE = re.compile(r"(?m)^ *transcript_only ?= ?True,?\n|, transcript_only=True")
_VALUES = (
    *(str, bytes, numbers.Number, enum.Enum, re.Pattern, os.PathLike, range),
    *(datetime.date, datetime.time, datetime.timedelta),
)
# What a function closes over is described in two pieces, since the first release had only these.
_CONSTANTS = (int, float, str, tuple, re.Pattern, types.FunctionType)
# A key is no part of what an evaluator means, and differs between a laptop and CI.
_SECRET = re.compile(
    r"(^|[_-])(api[_-]?key|secret|password|credentials?|headers|authorization)$"
    r"|(^|(access|auth|api|bearer|refresh)_)token$",
    re.IGNORECASE,
)
_LOCAL_PORT = re.compile(r"(//(?:localhost|127\.0\.0\.1|\[::1\])):\d+")
_ADDING = ("add", "append", "extend")
_CHANGING = (*_ADDING, "clear", "insert", "pop", "remove", "setdefault", "update")
_ARITHMETIC: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}

_readings: dict[int, dict[str, tuple[Any, Any]]] = {}
"""What each living holder, by its id, was last found to hold.

Each name has the container that was read, by which it is known again, and the data in it.
"""
_kept_alive: list[object] = []


def specify(evaluator: Any, cases: Iterable[Case] = ()) -> EvaluatorSpec:
    """Check an evaluator's settings and describe it as data. `cases` are its suite's rows."""
    criterion = getattr(evaluator, "criterion", None)
    if isinstance(evaluator, type):
        raise SetupError(f"{evaluator.__name__} is a class; write {evaluator.__name__}(...)")
    if not callable(getattr(evaluator, "evaluate", None)):
        raise SetupError(
            f"{evaluator!r:.100} is not an evaluator, since it has no evaluate(subject); "
            'for a function, add @evaluator(criterion="...")'
        )
    if not isinstance(criterion, str) or not criterion.strip() or "^" in criterion:
        name = type(evaluator).__name__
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
    describer = _Describer()
    describer.code += type(evaluator).__mro__
    parts = {part: digest(describer.describe(value))[:12] for part, value in named.items()}
    parts |= describer.global_parts()
    without_keys = Masker().data  # A system prompt may hold a key, and the spec is stored.
    return EvaluatorSpec(
        criterion=criterion,
        type_name=named["type"],
        scope=scope,
        score_range=span,
        labels=labels,
        passing=passing,
        is_judge=bool(getattr(evaluator, "is_judge", False)),
        rubric=without_keys(getattr(evaluator, "rubric", "")),
        skips_null_turns=skips_null_turns(evaluator),
        context=without_keys(getattr(evaluator, "_context_text", "")),
        fingerprint=digest(parts),
        parts=parts,
        transcript_only=reads_only_transcript(evaluator),
        tools=tuple(sorted(tools_named_by(evaluator, cases))),
    )


def specify_body(function: Any, *, criterion: str) -> EvaluatorSpec:
    """Describe a marked test's own asserts as an evaluator."""
    describer = _Describer()
    describer.code.append(function)
    # The decorators are left out, since those of a test name its dataset and its systems.
    text = re.split(r"(?m)^(?:async )?def \w+", source_of(function), maxsplit=1)[-1]
    own = digest(text)[:12]
    parts = {"test body": own, **describer.global_parts()}
    whole = digest(parts) if len(parts) > 1 else own
    return EvaluatorSpec(criterion=criterion, type_name=BODY, fingerprint=whole, parts=parts)


def fingerprint_of_user(user: object, max_turns: int) -> str:
    """The fingerprint of a simulated user, with the most turns that it may take."""
    return digest(_Describer(user).describe([user, max_turns]))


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
    spelt_out = (_literals_in(source, arguments).get(name) for source in sources)
    covered = [*arguments.values(), next(filter(None, spelt_out), None)]
    return any(isinstance(one, str) and one.split() == text.split() for one in covered)


class _Describer:
    """Turns values into JSON data that changes with their meaning and holds no address."""

    def __init__(self, user: object = None) -> None:
        self._user = user
        self._open: list[int] = []
        self.code: list[Any] = []
        """The functions and classes that were described, whose globals are then to be covered."""

    def describe(self, value: Any, depth: int = DEPTH) -> Any:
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
            self.code += type(value).__mro__
            return inner(_parts(value))
        if not callable(value) and not inspect.isroutine(value):
            return _steady(repr(value), value)
        self.code.append(value)
        if inspect.isroutine(value) or isinstance(value, type):
            described = [_source(value), inner(_constants_of(value))]
            return [*described, held] if (held := self._held_by(value)) else described
        self.code += type(value).__mro__
        source = _source(getattr(value, "__wrapped__", type(value)))
        return [source, held] if (held := self._held_by(value)) else source

    def global_parts(self) -> dict[str, str]:
        """A part for each function and value of the project's that the described code names.

        Describing a function adds it to `self.code`, so helpers of helpers are covered too.
        """
        found = collections.defaultdict(set)
        done = set()
        while self.code:
            for function in _functions_of(self.code.pop()):
                if function not in done:
                    done.add(function)
                    for name, data in self._globals_of(function).items():
                        found[GLOBAL + name].add(digest(data))
        return {name: digest(sorted(digests))[:12] for name, digests in sorted(found.items())}

    def _globals_of(self, function: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        values = {}
        for name, value in _globals_named_by(function).items():
            code = _unwrapped(value)
            if inspect.isroutine(code) or inspect.isclass(code):
                if _is_in_project(code):
                    found[name] = [self.describe(value), self._class_of(value)]
            elif _SECRET.search(name.rpartition(".")[2]) or inspect.ismodule(value):
                continue
            elif _is_in_project(type(value)) and not hasattr(type(value), "_identity"):
                found[name] = [self._class_of(value), self._held_by(value)]
            elif _is_plain(value):
                values[name] = _portable(value)
        writes = _Writes(_body_of(function))
        writes.attributes.clear()  # An attribute may share its name with a global.
        # An empty value gets a part too, or filling it would pass for a part that is new.
        return found | dict.fromkeys(values) | self._read(function.__code__, values, None, writes)

    def _class_of(self, value: Any) -> list[Any]:
        """The source and settings of a class, or of the class behind an object or a method."""
        owner = getattr(value, "__self__", value) if inspect.ismethod(value) else value
        kind = owner if inspect.isclass(owner) else type(owner)
        bases = [base for base in kind.__mro__ if _is_in_project(base)]
        self.code += bases
        return [*map(_source, bases), self._plain(_class_settings(kind), DEPTH)] if bases else []

    def _held_by(self, thing: Any) -> dict[str, Any]:
        """The plain data of a callable, without a function's constants."""
        if inspect.isfunction(thing):
            return self._held_by_function(thing, with_constants=False)
        if inspect.ismethod(thing):
            return self._held_by_object(thing.__self__, thing.__name__)
        held = self._held_by_object(thing)
        if inspect.isfunction(wrapped := getattr(thing, "__wrapped__", None)):  # functools.cache
            held |= self._held_by_function(wrapped, with_constants=True)
        return held

    def _held_by_function(self, function: Any, *, with_constants: bool) -> dict[str, Any]:
        """The plain data in a function's defaults and closure."""
        values = {
            name: value
            for name, value in _settings(_closed_over(function)).items()
            if with_constants or not isinstance(value, _CONSTANTS)
        }
        return self._read(function, values, function, _Writes(_body_of(function)))

    def _held_by_object(self, thing: Any, method: str = "__call__") -> dict[str, Any]:
        """The plain data in the attributes of an object of which `method` will be called."""
        kind = type(thing)
        if inspect.isclass(thing) or kind.__module__.partition(".")[0] in sys.stdlib_module_names:
            return {}
        self.code += kind.__mro__
        values = _settings(_class_settings(kind) | _attributes_of(thing))
        if thing is self._user:
            values.pop("max_turns", None)  # It is covered beside the user.
        # A method's fingerprint has only that method's source, and so none of the class's literals.
        covered = kind if method == "__call__" else None
        return self._read(thing, values, covered, _Writes(_reached_from(kind, method)))

    def _read(
        self, holder: Any, values: Mapping[str, Any], covered: Any, writes: _Writes
    ) -> dict[str, Any]:
        """The settings among a holder's values, without the notes that it keeps as it works.

        `covered` is the function or class whose source is in the fingerprint already.
        """
        if not values or id(holder) in self._open:
            return {}
        literals = _literals_in(source_of(covered)) if covered else {}
        seen_before = id(holder) in _readings
        earlier = _readings_of(holder)
        found = {}
        self._open.append(id(holder))
        for name, value in values.items():
            container, last = earlier.get(name, (None, None))
            is_counter = name in writes.attributes and isinstance(value, int | float)
            if name in writes.attributes and seen_before:
                data = last  # Calls may have replaced it since.
            elif is_counter or name.rpartition(".")[2] in writes.logs:
                data = None
            elif value is not None and value is container and (writes.anything or not last):
                data = last  # Calls may have filled it since.
            else:
                data = self._plain(value, DEPTH)
                if writes.anything and _is_tally(data):
                    data = None
                elif name in literals:
                    # The value that the source spells out is covered, and so every other must show.
                    spelt_out = digest(data) == digest(self._plain(literals[name], DEPTH))
                    data = None if spelt_out else [data]
            changeable = isinstance(value, list | dict | set) or _is_record(value)
            earlier[name] = (value if changeable else None, data)
            if data is not None:
                found[name] = data
        self._open.pop()
        return found

    def _plain(self, value: Any, depth: int) -> Any:
        """JSON data for the plain data in `value`, or None if there is none."""
        if value is None or depth == 0 or id(value) in self._open or inspect.isclass(value):
            return None
        if isinstance(value, _VALUES) or inspect.isfunction(value):
            return self.describe(value)
        if inspect.ismethod(value):
            return self._held_by_object(value.__self__, value.__name__) or None
        is_described = hasattr(type(value), "_identity") or isinstance(value, functools.partial)
        if callable(value) and not is_described:
            return self._held_by_object(value) or None
        self._open.append(id(value))  # It may hold itself.
        data = self.describe(value) if is_described else self._contents(value, depth - 1)
        self._open.pop()
        return data

    def _contents(self, value: Any, depth: int) -> Any:
        if _is_record(value):
            value = _settings(_attributes_of(value))
        if isinstance(value, Mapping):
            named = {_key(key): item for key, item in value.items()}
            read = {k: self._plain(v, depth) for k, v in named.items() if not _SECRET.search(k)}
            return {key: item for key, item in read.items() if item is not None} or None
        if isinstance(value, list | tuple | set | frozenset):
            items = [self._plain(item, depth) for item in value]
            if all(item is None for item in items):
                return None
            return items if isinstance(value, list | tuple) else sorted(map(digest, items))
        return None


def _key(key: object) -> str:
    return str(key) if isinstance(key, str) else _steady(str(key), key)


def _defaulted(function: Any) -> tuple[str, ...]:
    """The names of the positional parameters that have defaults."""
    code = function.__code__
    first = code.co_argcount - len(function.__defaults__ or ())
    return tuple(code.co_varnames[first : code.co_argcount])


def _closed_over(function: Any) -> dict[str, Any]:
    """A function's defaults and closure, such as `limit` in `at_most(limit)`."""
    found = dict(zip(_defaulted(function), function.__defaults__ or (), strict=False))
    found |= function.__kwdefaults__ or {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It may not have been assigned yet.
            found[name] = cell.cell_contents
    # A variable that the function assigns is its state, and no setting.
    state = _Writes(_body_of(function)).variables
    return {name: one for name, one in found.items() if name not in state and one is not function}


def _constants_of(routine: Any) -> dict[str, Any]:
    """The constants that a function closes over. A positional default goes by its number."""
    if not inspect.isfunction(routine):
        return {}
    numbers = {name: str(number) for number, name in enumerate(_defaulted(routine))}
    values = _closed_over(routine).items()
    return {numbers.get(name, name): one for name, one in values if isinstance(one, _CONSTANTS)}


def _is_plain(value: object) -> bool:
    """Whether a module-level value is data or an evaluator, and not a client or a connection."""
    if hasattr(type(value), "_identity") or isinstance(value, types.SimpleNamespace):
        return True
    if isinstance(value, enum.Enum):
        return False  # It is a library's constant, such as NOT_APPLICABLE.
    kinds = (*_VALUES, dict, list, tuple, set, frozenset, types.MappingProxyType, functools.partial)
    return value is None or isinstance(value, kinds)


def _portable(value: Any) -> Any:
    """A module-level value without what differs by machine: a folder, or a local server's port."""
    if isinstance(value, os.PathLike) and os.path.isdir(value):
        return "a path"
    if not isinstance(value, str):
        return value
    folder = os.path.dirname(value)
    if os.path.isabs(value) and folder != os.sep and os.path.isdir(folder):
        return "a path" if os.path.isdir(value) else os.path.basename(value)
    return _LOCAL_PORT.sub(r"\1", value)


def _settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes or a closure's variables, without those that are private or named like a key."""
    return {k: v for k, v in values.items() if not k.startswith("_") and not _SECRET.search(k)}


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


def _readings_of(holder: object) -> dict[str, tuple[Any, Any]]:
    if id(holder) not in _readings:
        try:
            weakref.finalize(holder, _readings.pop, id(holder), None)
        except TypeError:  # It has slots. Keeping it stops another object from taking its id.
            _kept_alive.append(holder)
    return _readings.setdefault(id(holder), {})


# The rest reads the user's source: a function's text, the values that the text spells out, the
# variables that it assigns, and the project's functions and values that it names. Nothing here may
# vary with the hash seed.


def source_of(code: Any) -> str:
    """The text of a function or a class, or the best stand-in for it."""
    try:
        return textwrap.dedent(inspect.getsource(code))
    except (OSError, TypeError):  # It was typed at a prompt, or is built in.
        if compiled := getattr(code, "__code__", None):
            constants = [c for c in compiled.co_consts if not inspect.iscode(c)]
            parts = [compiled.co_code, compiled.co_names, constants]
            return _with_sorted_sets(repr(parts), parts)
        return str(getattr(code, "__qualname__", type(code).__name__))


def _attributes_of(thing: object) -> dict[str, Any]:
    """An object's own attributes, those in slots included. No property is run."""
    found = dict(getattr(thing, "__dict__", None) or {})
    for kind in type(thing).__mro__:
        for name, member in vars(kind).items():
            if "__slots__" in vars(kind) and inspect.ismemberdescriptor(member):
                with contextlib.suppress(AttributeError):  # A slot may be unset.
                    found[name] = member.__get__(thing)
    return found


def _steady(text: str, value: object) -> str:
    """`text`, which shows `value`, without what differs from one process to the next."""
    text = re.sub(r" at 0x\w+", "", _with_sorted_sets(text, value))
    return re.sub(rf"0x0*{id(value):x}|\b{id(value)}\b", "", text, flags=re.IGNORECASE)


def _with_sorted_sets(text: str, value: object) -> str:
    if "{" not in text:
        return text
    for members in _sets_in(value, DEPTH, set()):
        # Numbers come in the same order in every process, and stored fingerprints have that order.
        if not all(isinstance(member, int | float) for member in members):
            shown = ", ".join(map(repr, members))
            in_order = ", ".join(sorted(_steady(repr(member), member) for member in members))
            text = text.replace(f"{{{shown}}}", f"{{{in_order}}}")
    return text


def _sets_in(value: Any, depth: int, seen: set[int]) -> Iterator[set[Any] | frozenset[Any]]:
    if depth == 0 or id(value) in seen or inspect.ismodule(value) or inspect.isclass(value):
        return
    seen.add(id(value))
    if isinstance(value, set | frozenset):
        yield value
        return
    if isinstance(value, Mapping):
        inside = [*value, *value.values()]
    elif isinstance(value, list | tuple):
        inside = list(value)
    else:
        inside = list(_attributes_of(value).values())
    for item in inside:
        yield from _sets_in(item, depth - 1, seen)


def _literals_in(source: str, arguments: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """For each name, the first literal that the source gives it: `self.model = "big"`.

    A fingerprint that has the source, and the `arguments` of any f-string, has those values too.
    """
    # The lines around a lambda need not be a whole statement.
    tree = _parsed(source) or _lambda_parameters(source)
    if tree is None:
        return {}
    found: dict[str, Any] = {}
    for name, expression in _bindings(tree):
        with contextlib.suppress(ArithmeticError, ValueError, TypeError, KeyError, re.error):
            found.setdefault(name, _literal(expression, arguments or {}))
    return found


def _parsed(source: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # The import has given them already.
            return ast.parse(source)
    except SyntaxError:
        return None


def _lambda_parameters(source: str) -> ast.AST | None:
    """The first lambda without its body, which begins at the first colon where that parses."""
    parameters = source.partition("lambda ")[2]
    for colon in re.finditer(":", parameters):
        if tree := _parsed(f"(lambda {parameters[: colon.start()]}: None)"):
            return tree
    return None


def _bindings(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(tree):
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name) | ast.Attribute(attr=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name) | ast.Attribute(attr=name), value=value)
            ) if value is not None:
                yield name, value
            case ast.arguments():
                positional = reversed([*node.posonlyargs, *node.args])
                pairs = [
                    *zip(positional, reversed(node.defaults), strict=False),
                    *zip(node.kwonlyargs, node.kw_defaults, strict=True),
                ]
                yield from ((one.arg, default) for one, default in pairs if default is not None)


def _literal(expression: ast.expr, arguments: Mapping[str, Any]) -> Any:
    """Raises where the value depends on anything but the source and the arguments."""
    match expression:
        case ast.JoinedStr(values=pieces):
            return "".join(str(_literal(piece, arguments)) for piece in pieces)
        case ast.FormattedValue(value=ast.Name(id=name)):
            return arguments[name]
        case ast.BinOp(left=left, op=sign, right=right):
            return _ARITHMETIC[type(sign)](_literal(left, arguments), _literal(right, arguments))
        case ast.Call(func=ast.Attribute(attr="strip", value=text), args=[]):
            return str.strip(_literal(text, arguments))
        case ast.Call(func=ast.Attribute(attr="dedent") | ast.Name(id="dedent"), args=[text]):
            return textwrap.dedent(_literal(text, arguments))
        case ast.Call(func=ast.Name(id="set" | "frozenset"), args=[members]):
            return frozenset(_literal(members, arguments))
        case ast.Call(func=ast.Attribute(value=ast.Name(id="re"), attr="compile"), args=[text]):
            return re.compile(_literal(text, arguments))
    return ast.literal_eval(expression)


class _Writes:
    """What some source assigns to. Such a variable is its notes, and not its settings."""

    def __init__(self, nodes: list[ast.AST]) -> None:
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        self.attributes = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        declarations = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
        self.variables = {name for node in declarations for name in node.names}
        added_to = {node.value for node in attributes if node.attr in _ADDING}
        read = {_last_name(node) for node in nodes if node not in added_to}
        self.logs = set(map(_last_name, added_to)) - read
        """The containers that it adds to and never reads."""
        sets_item = any(type(n) is ast.Subscript and type(n.ctx) is ast.Store for n in nodes)
        calls_a_change = any(node.attr in _CHANGING for node in attributes)
        self.anything = bool(self.attributes) or sets_item or calls_a_change
        """Whether it changes any attribute or container."""


def _reached_from(kind: type, method: str) -> list[ast.AST]:
    """Every node of a method, and of the other methods of the class that it comes to name."""
    nodes: list[ast.AST] = []
    names = [method]
    for name in names:  # The list grows as it is read.
        member = inspect.getattr_static(kind, name, None)
        if name != "__init__" and inspect.isfunction(member):
            body = _body_of(inspect.unwrap(member))
            nodes += body
            names += {node.attr for node in body if isinstance(node, ast.Attribute)} - set(names)
    return nodes


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _body_of(function: Any) -> list[ast.AST]:
    """Every node of a function's body, or none if it has no source."""
    if (code := getattr(function, "__code__", None)) is None:
        return []
    # `inspect.findsource` would give the same lines, but first looks at every loaded module.
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, getattr(function, "__globals__", None))
    bodies = _bodies_by_line("".join(lines)).get(code.co_firstlineno, [])
    return [node for statement in bodies for node in ast.walk(statement)]


@functools.lru_cache(maxsize=32)
def _bodies_by_line(text: str) -> dict[int, list[ast.AST]]:
    """The bodies of a file's functions, by the line on which each function begins."""
    bodies: dict[int, list[ast.AST]] = collections.defaultdict(list)
    for node in ast.walk(_parsed(text) or ast.Pass()):
        if isinstance(node, ast.Lambda):
            bodies[node.lineno].append(node.body)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            bodies[min(one.lineno for one in (node, *node.decorator_list))] += node.body
    return dict(bodies)


def _is_in_project(thing: Any) -> bool:
    """Whether a module, class or function is the user's own, and not from an installed package."""
    name = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None) or ""
    code = thing.__code__ if inspect.isfunction(thing) else None
    file = code.co_filename if code else getattr(sys.modules.get(name), "__file__", None)
    return _is_project_file(name, file)


def _is_project_file(module: str, file: str | None) -> bool:
    if module.partition(".")[0] in ("oloproof", "pytest_oloproof", *sys.stdlib_module_names):
        return False
    return not {"site-packages", "dist-packages"} & set(Path(file or "").parts)


def _functions_of(code: Any) -> list[Any]:
    """The project's functions that make up a function, a method or a class."""
    members = [code]
    if inspect.isclass(code):
        members = list(vars(code).values()) if _is_in_project(code) else []
    found = []
    for member in members:
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, staticmethod | classmethod | types.MethodType):
            member = member.__func__
        found += [member, _unwrapped(member)]
    return [one for one in found if inspect.isfunction(one) and _is_in_project(one)]


def _unwrapped(value: Any) -> Any:
    """The function inside any decorators. A lazy proxy's `__getattr__` is not run."""
    is_wrapper = inspect.getattr_static(value, "__wrapped__", None) is not None
    return inspect.unwrap(value) if is_wrapper and callable(value) else value


def _globals_named_by(function: Any) -> dict[str, Any]:
    """The module-level things that a function reads, by names such as `rules.LIMIT`."""
    nodes = _body_of(function)
    code = function.__code__
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *_Writes(nodes).variables}
    # A comprehension or an inner function has variables of its own too.
    own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    visible = {name: value for name, value in function.__globals__.items() if name not in own}
    for node in nodes:
        # An import that fails here fails in the evaluator too, where it is reported.
        if isinstance(node, ast.Import | ast.ImportFrom):
            with contextlib.suppress(Exception):
                if _imports_from_project(node):
                    exec(ast.unparse(node), dict(function.__globals__), visible)
    if not nodes:  # It was typed at a prompt, so only its compiled names are known.
        return {name: visible[name] for name in code.co_names if name in visible}
    following = {node.value: node for node in nodes if isinstance(node, ast.Attribute)}
    found = {}
    for node in nodes:
        if isinstance(node, ast.Name) and node.id in visible and not node.id.startswith("__"):
            name = node.id
            value = visible[name]
            step = following.get(node)
            while step and _has_own(value, step.attr):
                name = f"{name}.{step.attr}"
                value = _attributes_of(value)[step.attr]
                step = following.get(step)
            found[name] = value
    return found


def _has_own(holder: Any, name: str) -> bool:
    """Whether it is a module or an object of the project's that has this attribute."""
    kind = holder if inspect.ismodule(holder) else type(holder)
    return not inspect.isclass(holder) and _is_in_project(kind) and name in _attributes_of(holder)


def _imports_from_project(node: ast.Import | ast.ImportFrom) -> bool:
    """Whether an import is of the user's own code. Finding that out loads no package."""
    if isinstance(node, ast.ImportFrom) and node.level:
        return True
    modules = [node.module] if isinstance(node, ast.ImportFrom) else [x.name for x in node.names]
    specs = (importlib.util.find_spec(str(module).partition(".")[0]) for module in modules)
    return any(spec and _is_project_file(spec.name, spec.origin) for spec in specs)
