"""What a user's code says, for fingerprints. Nothing here may vary with the hash seed."""

from __future__ import annotations

import ast
import contextlib
import inspect
import operator
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_DEPTH = 12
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
    for members in _sets_in(value, _DEPTH, set()):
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
