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

from ruamel.yaml import events

from oloproof.datasets.protocol import listed_rows
from oloproof.files import yaml_events
from oloproof.messages.fields import as_list, spelling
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


def yaml_rows(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Each row after its place: the items of a list, or else the whole document."""
    text = re.sub(r"^```\w*[ \t]*(?=\r?$)", "", text, flags=re.MULTILINE)  # As copied from a page.
    builder = _Builder(text, name)
    for start in builder.events:
        document = builder.value(start, "") if isinstance(start, events.NodeEvent) else None
        rows = listed_rows(document) if isinstance(document, dict) else document
        for row in rows if isinstance(rows, list) else [document]:
            if row is not None:
                yield builder.places.get(id(row)) or builder.where(start), row


def is_settings(document: dict[str, Any]) -> bool:
    """Whether a whole document is a policy or other settings, which hold no list of cases."""
    if not _SETTINGS.isdisjoint(map(spelling, document)):
        return True
    return not any(isinstance(value, list) for value in document.values())


class _Builder:
    def __init__(self, text: str, name: str) -> None:
        self._text = text
        self._name = name
        self._anchors: dict[str, Any] = {}
        self.events = yaml_events(text, name, DatasetError, MAX_YAML_CHARACTERS)
        self.places: dict[int, str] = {}
        """Where each mapping begins, by its `id`."""

    def where(self, event: Any) -> str:
        return f"{self._name}:{event.start_mark.line + 1}"

    def _error(self, event: Any, problem: str) -> DatasetError:
        return DatasetError(f"{self.where(event)}: {problem}")

    def value(self, event: Any, place: str) -> Any:
        """`place` is `text` where a message stands, and `data` within a reference or the like."""
        found: Any
        if isinstance(event, events.AliasEvent):
            found = self._anchors[event.anchor]
        elif event.tag not in _PLAIN_TAGS:
            raise self._error(event, f"the tag {event.tag} is not read; put quotes around text")
        elif isinstance(event, events.ScalarEvent):
            found = event  # What its text means depends on where it, or an alias of it, stands.
        elif isinstance(event, events.SequenceStartEvent):
            found = [self.value(item, place) for item in self._members()]
        else:
            found = self._mapping(place)
            self.places[id(found)] = self.where(event)
        self._anchors[event.anchor] = found
        return self._scalar(found, place) if isinstance(found, events.ScalarEvent) else found

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), events.CollectionEndEvent):
            yield event

    def _scalar(self, event: Any, place: str) -> Any:
        text: str = event.value
        if event.style or event.tag is not None:
            # A block ends in a line break, which whoever typed it did not mean as text.
            return text.rstrip("\n") if event.style in ("|", ">") else text
        end = event.end_mark.index
        if place == "text" and text and re.match(r" #[^\s#]", self._text[end : end + 3]):
            raise self._error(
                event, f'"#" begins a comment, which cuts "{text:.40}" short; put quotes around it'
            )
        return _plain(text, place)

    def _mapping(self, place: str) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._members():
            key = self.value(event, "key")
            if not isinstance(key, str):
                raise self._error(event, "a key must be text; put quotes around text with braces")
            if key in own:
                raise self._error(event, f'duplicate key "{key}"; keep one')
            value = self.value(next(self.events), _place_of(key, place))
            if key != "<<" or getattr(event, "style", None):
                own[key] = value
                continue
            for other in as_list(value):
                if not isinstance(other, dict):
                    raise self._error(event, '"<<" takes a mapping, or a list of them')
                merged = other | merged
        return merged | own


def _place_of(key: str, outer: str) -> str:
    if outer == "data" or spelling(key) in _DATA_KEYS:
        return "data"
    return "text" if spelling(key) in _TEXT_KEYS else ""


def _plain(text: str, place: str) -> Any:
    """The value of something that was typed without quotes."""
    if place == "key":
        return text
    if place == "text":
        return None if text in ("", "~", "null") else text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    number = _NUMBER.fullmatch(text)
    if number is None or not math.isfinite(float(text)):
        return text
    return float(text) if number[2] or number[3] else int(text)
