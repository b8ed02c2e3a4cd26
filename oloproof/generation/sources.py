"""The material that cases are written from: documents, tools, and the rules quoted from them."""

from __future__ import annotations

import collections
import functools
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs

from oloproof.diagnosis.coverage import coverage_of
from oloproof.files import MAX_FILE_BYTES, read_bytes
from oloproof.messages.parts import read_tools
from oloproof.model.codec import digest
from oloproof.model.errors import DatasetError, SetupError
from oloproof.model.run import Arm
from oloproof.privacy import Masker

_MAX_CHARACTERS = 300_000
"""The limit on all the sources together. It is about a hundred pages."""
_KEYS_OF_A_BARE_TOOL = {"type", "function", "name", "description", "parameters"}
_SUFFIXES = (".md", ".markdown", ".txt", ".rst", ".json")
_SHORTEST_QUOTE = 3
_LONGEST_QUOTE = 250
"""In words."""
_REACH = 300
"""How many characters from a quote the ends of its sentence are looked for."""
# A tool that a run never called, or that no check names, gets so many cases ahead of the rest.
_OWED_UNCALLED = 8
_OWED_UNCHECKED = 4

# Chinese and Japanese have no spaces, so each of their characters counts as a word. A prompt in
# JSON or in code spells its line breaks with a backslash and a letter, which begins no word.
_WORD = re.compile(r"[\u3040-\u9fff]|(?!(?<=\\)[nrt])[^\W_\u3040-\u9fff]+")
_BINARY = re.compile(r"\A%PDF-|[\x00-\x08\x0e-\x19\ufffd]")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=[\u3002\uff01\uff1f])|\n|\\n")
_BULLET = re.compile(r"\s*(?:(?:[-*+>•]|\d+[.)])\s+)*")
_BREAKS = ("\n#", "\n\n", "\n", ". ", " ")
"""Where a long text is best cut, from before a heading down to between any two words."""


def words(text: str) -> list[str]:
    """A text's words, without the case, spacing and punctuation that a model may get wrong."""
    return [word.casefold() for word in _WORD.findall(text)]


@attrs.frozen(kw_only=True)
class Rule:
    """What some cases put to the test: a sentence of a document, or a tool."""

    quote: str
    """The source's own characters."""
    source: str
    """`file:line`, for the line on which the quote begins."""
    context: str
    """What the model must read to write a case for it."""
    tool: str | None = None

    @functools.cached_property
    def group_id(self) -> str:
        """It does not depend on where the rule stands, so an edit above it changes nothing."""
        return f"tool-{self.tool}" if self.tool else f"rule-{digest(words(self.quote))[:8]}"


@attrs.frozen
class Document:
    """A system prompt or a policy."""

    name: str
    text: str

    @functools.cached_property
    def _words(self) -> tuple[str, list[re.Match[str]]]:
        """Its words alone, with a space on both sides of each, and where they stand."""
        return f" {' '.join(words(self.text))} ", list(_WORD.finditer(self.text))

    def passages(self, size: int) -> list[range]:
        """Stretches of at most `size` characters, which together are the whole text."""
        passages = []
        start = 0
        while len(self.text) - start > size:
            cuts = (self.text.rfind(mark, start + size // 3, start + size) for mark in _BREAKS)
            end = next((cut + 1 for cut in cuts if cut >= 0), start + size)
            passages.append(range(start, end))
            start = end
        return [*passages, range(start, len(self.text))]

    def place(self, offset: int) -> str:
        line = self.text.count("\n", 0, offset) + 1
        return f"{self.name}:{line}"

    def find(self, quote: str) -> range | None:
        """Where a quote first stands, unless it is not there or is only a heading.

        A piece of a sentence may say the opposite of the whole, so it is widened to the whole.
        """
        plain, places = self._words
        wanted = words(quote)
        found = plain.find(f" {' '.join(wanted)} ")
        if found < 0 or not _SHORTEST_QUOTE <= len(wanted) <= _LONGEST_QUOTE:
            return None
        first = plain.count(" ", 0, found)
        start = places[first].start()
        end = places[first + len(wanted) - 1].end()
        earliest = max(start - _REACH, 0)
        before = _SENTENCE_END.finditer(self.text, earliest, start)
        opening = max((one.end() for one in before), default=earliest)
        if bullet := _BULLET.match(self.text, opening, start):
            start = bullet.end()
        after = _SENTENCE_END.search(self.text, end, end + _REACH)
        end = after.start() if after else end + _REACH
        sentence = self.text[start:end].rstrip()
        return None if re.fullmatch(r"#+ .*", sentence) else range(start, start + len(sentence))

    def rules(self, spans: Iterable[range], context_size: int) -> list[Rule]:
        """A rule for each span. Of those that overlap the shortest is kept, or one counts twice."""
        contexts = self.passages(context_size)
        rules = []
        taken: set[int] = set()
        for span in sorted(spans, key=lambda span: (len(span), span.start)):
            if taken.isdisjoint(span):
                taken.update(span)
                around = next(passage for passage in contexts if span.start in passage)
                context = self.text[around.start : max(around.stop, span.stop)]
                quote = self.text[span.start : span.stop]
                rules.append(Rule(quote=quote, source=self.place(span.start), context=context))
        return rules


@attrs.define(kw_only=True)
class Material:
    """All that the sources hold."""

    names: list[str] = attrs.Factory(list)
    """What a row's `metadata.source` calls each source."""
    documents: list[Document] = attrs.Factory(list)
    tools: dict[str, Rule] = attrs.Factory(dict)
    covered: collections.Counter[str] = attrs.Factory(collections.Counter)
    """By `group_id`, the cases that a run had for a rule. Below zero, it is owed that many."""
    _size: int = 0

    def add_path(self, path: Path, root: Path) -> None:
        """Read a file, or the text files in and below a folder.

        Each is named from the project's `root`, so that its rows are known again from any folder.
        """
        for file in _files_in(path) if path.is_dir() else [path]:
            is_outside = file.is_absolute() and not file.is_relative_to(root)
            name = (file if is_outside else Path(os.path.relpath(file, root))).as_posix()
            if name not in self.names:
                self._add(name, _read(file))

    def add_run(self, run_id: str, arms: Sequence[Arm], masker: Masker) -> None:
        """Take the instructions and tools of a run's assistants, and note what it covered."""
        conversations = [
            trial.recording.conversation
            for arm in arms
            for trial in arm.trials.values()
            if trial.recording.conversation is not None
        ]
        # Instructions may name the user or the date, and their variants have the same rules.
        instructions = collections.Counter(said.instructions or "" for said in conversations)
        text = next((text for text, _ in instructions.most_common() if text.strip()), "")
        tools = {call.name: None for c in conversations for t in c.turns for call in t.calls}
        for said in conversations:
            tools |= said.tools or {}
        if not text and not tools:
            raise SetupError(
                f"{run_id} shows neither instructions nor tools; give --from your system prompt, "
                'or add describe_assistant() to the session, returning {"tools": ..., '
                '"instructions": ...}'
            )
        if text:
            self._add(f"{run_id}/instructions", masker.text(text))
        if tools:
            listed = json.dumps(masker.data(tools), indent=1, ensure_ascii=False)
            self._add_tools(Document(f"{run_id}/tools", listed), json.loads(listed))
        played = {
            case.id: case.group_id
            for arm in arms
            for case, trial in arm
            if trial is not None and trial.recording.error is None
        }
        self.covered.update(filter(None, played.values()))
        for use in coverage_of(arms).by_tool:
            if rule := self.tools.get(use.name):
                owed = _OWED_UNCHECKED if use.case_ids else _OWED_UNCALLED
                is_covered = use.case_ids and use.checked
                self.covered[rule.group_id] = len(use.case_ids) if is_covered else -owed

    def _add(self, name: str, text: str) -> None:
        self._size += len(text)
        if self._size > _MAX_CHARACTERS:
            raise DatasetError(
                f"{name}: too long, since with it the sources are over the limit of "
                f"{_MAX_CHARACTERS:,} characters; generate from a part of them at a time"
            )
        document = Document(name, re.sub(r"\r\n?", "\n", text))
        tools, has_prose = _tools_in(name, text)
        self._add_tools(document, tools)
        if has_prose:
            self.documents.append(document)

    def _add_tools(self, document: Document, tools: dict[str, Any]) -> None:
        self.names.append(document.name)
        for tool, schema in tools.items():
            spellings = (json.dumps(tool, ensure_ascii=escaped) for escaped in (False, True))
            name = "|".join(map(re.escape, spellings))
            patterns = (rf'"name"\s*:\s*({name})', rf"({name})\s*:", f"({name})")
            found = next(filter(None, (re.search(p, document.text) for p in patterns)), None)
            self.tools[tool] = Rule(
                quote=found[1][1:-1] if found else tool,
                source=document.place(found.start(1) if found else 0),
                context=json.dumps({"name": tool, "schema": schema}, ensure_ascii=False),
                tool=tool,
            )


def _files_in(folder: Path) -> list[Path]:
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise DatasetError(f"{folder}: this folder has no {', '.join(_SUFFIXES)} file")
    return files


def _read(path: Path) -> str:
    data = read_bytes(path, DatasetError, MAX_FILE_BYTES)
    text = data.decode(json.detect_encoding(data), errors="replace")
    if _BINARY.search(text):
        raise DatasetError(f"{path}: binary, or not in UTF-8; save its text as Markdown or .txt")
    if not words(text):
        raise DatasetError(f"{path}: the file is empty; name a system prompt, a policy or tools")
    return text


def _tools_in(name: str, text: str) -> tuple[dict[str, Any], bool]:
    """The tools that a JSON file lists as any vendor does, and whether it has other text too."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        if name.lower().endswith(".json"):  # As prose, it would give cases about its brackets.
            line = getattr(error, "lineno", 1)
            raise DatasetError(f"{name}:{line}: not JSON: {getattr(error, 'msg', error)}") from None
        return {}, True
    has_prose = False
    if isinstance(data, dict) and "tools" in data:
        has_prose = not data.keys().isdisjoint({"instructions", "system", "messages"})
        data = data["tools"]
    elif isinstance(data, dict):
        data = [data] if data.keys() & {"function", "parameters", "input_schema"} else None
    tools = read_tools(list(filter(_is_tool, data)) if isinstance(data, list) else data)
    # A list of sentences is a document, though a list of bare names would be tools.
    if not tools or not all(re.fullmatch(r"[\w./:-]+", tool) for tool in tools):
        return {}, True
    return tools, has_prose


def _is_tool(entry: Any) -> bool:
    """Whether a list's entry is a named tool, and not a hosted one or a product with a name."""
    schemas = (read_tools([entry]) or {}).values()
    is_bare = not isinstance(entry, dict) or entry.keys() <= _KEYS_OF_A_BARE_TOOL
    return any(is_bare or set(schema or ()) - {"description"} for schema in schemas)
