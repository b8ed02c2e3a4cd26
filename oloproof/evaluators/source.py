"""Read the source of a user's code for its fingerprint.

This finds a function's text, the values that the text spells out, the variables that it assigns,
and the project's functions and values that it names. Nothing here may vary with the hash seed.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import importlib
import importlib.util
import inspect
import operator
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MethodType
from typing import Any

import attrs

DEPTH = 12
"""How far a fingerprint looks into nested data."""
_ADDING = ("add", "append", "extend")
_CHANGING = (*_ADDING, "clear", "insert", "pop", "remove", "setdefault", "update")
_ARITHMETIC: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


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


def attributes_of(thing: object) -> dict[str, Any]:
    """An object's own attributes, those in slots included. No property is run."""
    found = dict(getattr(thing, "__dict__", None) or {})
    for kind in type(thing).__mro__:
        for name, member in vars(kind).items():
            if "__slots__" in vars(kind) and inspect.ismemberdescriptor(member):
                with contextlib.suppress(AttributeError):  # A slot may be unset.
                    found[name] = member.__get__(thing)
    return found


def steady(text: str, value: object) -> str:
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
            in_order = ", ".join(sorted(steady(repr(member), member) for member in members))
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
        inside = list(attributes_of(value).values())
    for item in inside:
        yield from _sets_in(item, depth - 1, seen)


def literals_in(source: str, arguments: Mapping[str, Any] | None = None) -> dict[str, Any]:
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


@attrs.frozen(kw_only=True)
class Writes:
    """What a function's source assigns to. Such a variable is its notes, and not its settings."""

    attributes: frozenset[str] = frozenset()
    variables: frozenset[str] = frozenset()
    """The names that it declares `global` or `nonlocal`."""
    logs: frozenset[str] = frozenset()
    """The containers that it adds to and never reads."""
    anything: bool = False
    """Whether it changes any attribute or container."""


def writes_of(function: Any) -> Writes:
    return _writes(_body_of(function))


def writes_of_method(kind: type, name: str) -> Writes:
    """What a method writes, together with the other methods of the class that it names."""
    nodes: list[ast.AST] = []
    seen = {"__init__"}
    waiting = [name]
    while waiting:
        name = waiting.pop()
        method = inspect.getattr_static(kind, name, None)
        if name not in seen and inspect.isfunction(method):
            seen.add(name)
            body = _body_of(inspect.unwrap(method))
            nodes += body
            waiting += [node.attr for node in body if isinstance(node, ast.Attribute)]
    return _writes(nodes)


def _writes(nodes: list[ast.AST]) -> Writes:
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    stored = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    added_to = {node.value for node in attributes if node.attr in _ADDING}
    read = {_last_name(node) for node in nodes if node not in added_to}
    declarations = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
    sets_item = any(isinstance(n, ast.Subscript) and isinstance(n.ctx, ast.Store) for n in nodes)
    return Writes(
        attributes=frozenset(stored),
        variables=frozenset(name for node in declarations for name in node.names),
        logs=frozenset(map(_last_name, added_to)) - read,
        anything=bool(stored) or sets_item or any(node.attr in _CHANGING for node in attributes),
    )


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _body_of(function: Any) -> list[ast.AST]:
    """Every node of a function's body, or none if it has no source."""
    try:
        lines, _ = inspect.findsource(function.__code__)
    except (OSError, AttributeError):
        return []
    bodies = _bodies_by_line("".join(lines)).get(function.__code__.co_firstlineno, [])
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


def is_in_project(thing: Any) -> bool:
    """Whether a module, class or function is the user's own, and not from an installed package."""
    name = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None) or ""
    code = thing.__code__ if inspect.isfunction(thing) else None
    file = code.co_filename if code else getattr(sys.modules.get(name), "__file__", None)
    return _is_project_file(name, file)


def _is_project_file(module: str, file: str | None) -> bool:
    if module.partition(".")[0] in ("oloproof", "pytest_oloproof", *sys.stdlib_module_names):
        return False
    return not {"site-packages", "dist-packages"} & set(Path(file or "").parts)


def functions_of(code: Any) -> list[Any]:
    """The project's functions that make up a function, a method or a class."""
    members = [code]
    if inspect.isclass(code):
        members = list(vars(code).values()) if is_in_project(code) else []
    found = []
    for member in members:
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, staticmethod | classmethod | MethodType):
            member = member.__func__
        found += [member, unwrapped(member)]
    return [one for one in found if inspect.isfunction(one) and is_in_project(one)]


def unwrapped(value: Any) -> Any:
    """The function inside any decorators. A lazy proxy's `__getattr__` is not run."""
    is_wrapper = inspect.getattr_static(value, "__wrapped__", None) is not None
    return inspect.unwrap(value) if is_wrapper and callable(value) else value


def globals_named_by(function: Any) -> dict[str, Any]:
    """The module-level things that a function reads, by names such as `rules.LIMIT`."""
    nodes = _body_of(function)
    code = function.__code__
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *_writes(nodes).variables}
    # A comprehension or an inner function has variables of its own too.
    own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    visible = {name: value for name, value in function.__globals__.items() if name not in own}
    visible |= _imported(nodes, function.__globals__.get("__package__"))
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
                value = attributes_of(value)[step.attr]
                step = following.get(step)
            found[name] = value
    return found


def _has_own(holder: Any, name: str) -> bool:
    """Whether it is a module or an object of the project's that has this attribute."""
    kind = holder if inspect.ismodule(holder) else type(holder)
    return not inspect.isclass(holder) and is_in_project(kind) and name in attributes_of(holder)


def _imported(nodes: list[ast.AST], package: str | None) -> dict[str, Any]:
    """What a function imports from the project within its own body."""
    found: dict[str, Any] = {}
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            # An import that fails here fails in the evaluator too, where it is reported.
            with contextlib.suppress(Exception):
                found |= _import(node, alias, package)
    return found


def _import(
    node: ast.Import | ast.ImportFrom, alias: ast.alias, package: str | None
) -> dict[str, Any]:
    module = alias.name
    if isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
    top = module.partition(".")[0]
    spec = importlib.util.find_spec(top)
    if spec is None or not _is_project_file(top, spec.origin):
        return {}
    if isinstance(node, ast.ImportFrom):
        holder = __import__(module, fromlist=[alias.name])
        return {alias.asname or alias.name: getattr(holder, alias.name)}
    loaded = importlib.import_module(module)
    return {alias.asname: loaded} if alias.asname else {top: sys.modules[top]}
