"""Read a YAML settings file so that every complaint can name its line."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from oloproof.files.text import read_text
from oloproof.model.errors import SetupError
from oloproof.model.words import suggest

MAX_BYTES = 1_000_000
MAX_DEPTH = 50
MAX_VALUES = 100_000
"""With every alias written out."""
_BARE_STAR = re.compile(r"[:\[,-]\s*\*\s*([,}\]#]|$)")


@attrs.frozen
class Located:
    """A value, and the `file:line` where it stands."""

    value: Any
    file: str
    line: int | None = None

    @property
    def where(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self.where}: {problem}")

    def _child(self, key: Any) -> Located:
        positions = getattr(getattr(self.value, "lc", None), "data", None) or {}
        line = positions[key][0] + 1 if key in positions else self.line
        return Located(self.value[key], self.file, line)

    def items(self, what: str) -> Iterator[Located]:
        if not isinstance(self.value, list | tuple):
            raise self.error(f"{what} must be a list; found {self.value!r:.80}")
        return map(self._child, range(len(self.value)))

    def keys(self, what: str, known: Collection[str] | None = None) -> dict[str, Located]:
        """The entries of a mapping, by key in lower case with underscores."""
        if not isinstance(self.value, Mapping):
            raise self.error(
                f"{what} must be a mapping of keys to values; found {self.value!r:.80}"
            )
        entries: dict[str, Located] = {}
        for key in self.value:
            name = normal_word(key)
            entry = self._child(key)
            if known is not None and name not in known:
                raise entry.error(f'{what} has unknown key "{key}"; {suggest(name, known)}')
            if name in entries:
                raise entry.error(f'{what} has duplicate key "{key}"; keep one')
            entries[name] = entry
        return entries


def normal_word(word: object) -> str:
    return re.sub(r"[\s-]+", "_", str(word).strip().casefold())


def read_yaml(path: Path, name: str) -> Located:
    """`name` is what messages call the file."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    text = read_text(path, SetupError, MAX_BYTES)
    try:
        _check_size(YAML().parse(text), name)
        return Located(YAML().load(text), name, 1)
    except YAMLError as error:
        line, problem = explain(error)
        if line is not None and _BARE_STAR.search("".join(text.splitlines()[line - 1 : line])):
            problem += '; write "*" in quotes'
        raise Located(None, name, line).error(problem) from None
    except (ValueError, TypeError) as error:  # Such as the date 2026-13-01.
        raise SetupError(f"{name}: not valid YAML: {error}") from None


def explain(error: Exception) -> tuple[int | None, str]:
    """The line of a YAML parser's error, where it has one, and what is wrong there."""
    mark = getattr(error, "problem_mark", None)
    line = None if mark is None else mark.line + 1
    problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
    if duplicate := re.match(r'found (duplicate key ".*?") with', problem):
        return line, f"{duplicate[1]}; keep one"
    if "\\t" in problem:
        return line, "YAML allows no tab here; indent with spaces"
    return line, f"not valid YAML: {problem}"


def _check_size(events: Iterator[Any], name: str) -> None:
    """Refuse deep nesting and alias bombs before anything is built."""
    from ruamel.yaml import events as kinds

    total = 0
    sizes: dict[str, int] = {}
    opened: list[tuple[str, int]] = []
    for event in events:
        if isinstance(event, kinds.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # An alias to it from inside would never end.
        elif isinstance(event, kinds.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        total += sizes.get(event.anchor, 1) if isinstance(event, kinds.AliasEvent) else 1
        here = Located(None, name, event.start_mark.line + 1)
        if len(opened) > MAX_DEPTH:
            raise here.error(f"nested deeper than the limit of {MAX_DEPTH} levels")
        if total > MAX_VALUES:
            raise here.error(f"over the limit of {MAX_VALUES:,} values, with aliases written out")
