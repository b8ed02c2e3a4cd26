"""Rows from YAML, with what people typed kept as they typed it.

YAML's own rules would make a message such as `no`, `007` or `12:30` into something else. So the
values are built here from the parser's events: a message is always text, and anything else is a
number, a truth value or null only where JSON would write it so.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import attrs
from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from oloproof.datasets.protocol import listed_rows
from oloproof.files import explain
from oloproof.messages.fields import MAX_DEPTH, TOO_DEEP, spelling
from oloproof.model.errors import DatasetError

MAX_YAML_CHARACTERS = 20_000_000

_SETTINGS = frozenset(("rules", "evaluators", "prices", "redact", "report_only", "reuse", "judge"))
_TEXT_KEYS = frozenset(
    ("turns", "content", "text", "user", "assistant", "system", "goal", "persona", "id", "group_id")
)
_DATA_KEYS = frozenset(
    ("expected", "metadata", "arguments", "args", "parameters", "result", "output", "state")
)
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,99})(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_PLAIN_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "map", "seq")))
_VALUE_COST = 8
"""The characters that a value counts for beyond its text, so that empty ones are not free."""


@attrs.frozen
class _Node:
    value: Any
    size: int
    """In characters, with every alias written out."""
    height: int = 0
    typed: str | None = None
    """The text of a value that had no quotes."""


def yaml_rows(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Each row after its place: the items of a list, or else the whole document."""
    if len(text) > MAX_YAML_CHARACTERS:
        raise DatasetError(f"{name}: {_too_large()}")
    text = re.sub(r"^```\w*[ \t]*(?=\r?$)", "", text, flags=re.MULTILINE)  # As copied from a page.
    builder = _Builder(text, name)
    try:
        documents = builder.documents()
    except YAMLError as error:
        line, problem = explain(error)
        if "not valid" in problem:
            problem += '. Put quotes around text that holds ": " or begins with a sign'
        raise DatasetError(f"{name}:{line or 1}: {problem}") from None
    for line, document in documents:
        rows = listed_rows(document) if isinstance(document, dict) else document
        for row in rows if isinstance(rows, list) else [document]:
            if row is not None:
                yield f"{name}:{builder.lines.get(id(row), line)}", row


def is_settings(document: dict[str, Any]) -> bool:
    """Whether a whole document is a policy or other settings, which hold no list of cases."""
    if not _SETTINGS.isdisjoint(map(spelling, document)):
        return True
    return not any(isinstance(value, list) for value in document.values())


def _too_large() -> str:
    return (
        f"with its aliases written out, the file is over the limit of "
        f"{MAX_YAML_CHARACTERS:,} characters for YAML; use JSON Lines for so much"
    )


class _Builder:
    def __init__(self, text: str, name: str) -> None:
        self._text = text
        self._name = name
        self._events = YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, _Node] = {}
        self._aliased = 0
        self.lines: dict[int, int] = {}
        """Where each mapping begins, by its `id`."""

    def documents(self) -> list[tuple[int, Any]]:
        return [
            (event.start_mark.line + 1, self._node(event, "", 0).value)
            for event in self._events
            if isinstance(event, events.NodeEvent)
        ]

    def _error(self, event: Any, problem: str) -> DatasetError:
        return DatasetError(f"{self._name}:{event.start_mark.line + 1}: {problem}")

    def _node(self, event: Any, place: str, depth: int) -> _Node:
        """`place` is `text` where a message stands, and `data` within a reference or the like."""
        if isinstance(event, events.AliasEvent):
            return self._alias(event, place, depth)
        if event.tag not in _PLAIN_TAGS:
            raise self._error(event, f"the tag {event.tag} is not read; put quotes around text")
        if depth > MAX_DEPTH:
            raise self._error(event, TOO_DEEP)
        if isinstance(event, events.ScalarEvent):
            node = self._scalar(event, place)
        elif isinstance(event, events.SequenceStartEvent):
            node = self._sequence(place, depth)
        else:
            node = self._mapping(event, place, depth)
        if event.anchor is not None:
            self._anchors[event.anchor] = node
        return node

    def _alias(self, event: Any, place: str, depth: int) -> _Node:
        node = self._anchors.get(event.anchor)
        if node is None:
            raise self._error(
                event, f"*{event.anchor} names no finished anchor; put quotes around text"
            )
        self._aliased += node.size
        if len(self._text) + self._aliased > MAX_YAML_CHARACTERS:
            raise self._error(event, _too_large())
        if depth + node.height > MAX_DEPTH:
            raise self._error(event, TOO_DEEP)
        if node.typed is not None:
            return attrs.evolve(node, value=_plain(node.typed, place))
        return node

    def _scalar(self, event: Any, place: str) -> _Node:
        text: str = event.value
        size = len(text) + _VALUE_COST
        if event.style or event.tag is not None:
            # A block ends in a line break, which whoever typed it did not mean as text.
            return _Node(text.rstrip("\n") if event.style in ("|", ">") else text, size)
        end = event.end_mark.index
        if place == "text" and text and re.match(r" #[^\s#]", self._text[end : end + 3]):
            raise self._error(
                event, f'"#" begins a comment, which cuts "{text:.40}" short; put quotes around it'
            )
        return _Node(_plain(text, place), size, typed=text)

    def _sequence(self, place: str, depth: int) -> _Node:
        items = []
        while not isinstance(event := next(self._events), events.SequenceEndEvent):
            items.append(self._node(event, place, depth + 1))
        return _holding([item.value for item in items], items)

    def _mapping(self, start: Any, place: str, depth: int) -> _Node:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        nodes = []
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            key = self._node(event, "data", depth + 1)
            name = key.value if key.typed is None else key.typed
            if not isinstance(name, str):
                raise self._error(event, "a key must be text; put quotes around text with braces")
            node = self._node(next(self._events), _place_of(name, place), depth + 1)
            nodes += [key, node]
            if key.typed == "<<":
                for other in node.value if isinstance(node.value, list) else [node.value]:
                    if not isinstance(other, dict):
                        raise self._error(event, '"<<" takes a mapping, or a list of them')
                    merged = other | merged
            elif name in own:
                raise self._error(event, f'duplicate key "{name}"; keep one')
            else:
                own[name] = node.value
        value = merged | own
        self.lines[id(value)] = start.start_mark.line + 1
        return _holding(value, nodes)


def _holding(value: Any, nodes: list[_Node]) -> _Node:
    size = _VALUE_COST + sum(node.size for node in nodes)
    return _Node(value, size, 1 + max((node.height for node in nodes), default=0))


def _place_of(key: str, outer: str) -> str:
    if outer == "data" or spelling(key) in _DATA_KEYS:
        return "data"
    return "text" if spelling(key) in _TEXT_KEYS else ""


def _plain(text: str, place: str) -> Any:
    """The value of something that was typed without quotes."""
    if place == "text":
        return None if text in ("", "~", "null") else text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    number = _NUMBER.fullmatch(text)
    if number is None or not math.isfinite(float(text)):
        return text
    return float(text) if number[2] or number[3] else int(text)
