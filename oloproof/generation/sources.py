"""The material that cases are written from: documents, tools, and the rules quoted from them."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs

from oloproof.diagnosis.coverage import coverage_of
from oloproof.files import decode_text, read_bytes
from oloproof.messages import read_tools
from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.errors import DatasetError, SetupError
from oloproof.model.run import Arm
from oloproof.privacy import Masker

MAX_BYTES = 300_000
"""The limit on each source, and on all of them together. It is about a hundred pages."""
_KEYS_OF_A_BARE_TOOL = {"type", "function", "name", "description", "parameters"}
_SUFFIXES = (".md", ".markdown", ".txt", ".rst", ".json")
_SHORTEST_QUOTE = 3
_LONGEST_QUOTE = 250
"""In words."""
# A tool that a run never called, or that no check names, gets so many cases ahead of the rest.
_OWED_UNCALLED = 8
_OWED_UNCHECKED = 4

# Chinese and Japanese have no spaces, so each of their characters counts as a word. A prompt in
# JSON or in code spells its line breaks with a backslash and a letter, which begins no word.
_WORD = re.compile(r"[\u3040-\u9fff]|(?!(?<=\\)[nrt])[^\W_\u3040-\u9fff]+")
_BINARY = re.compile(r"\A%PDF-|[\x00-\x08\x0e-\x19]")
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

    @property
    def group_id(self) -> str:
        """It does not depend on where the rule stands, so an edit above it changes nothing."""
        return f"tool-{self.tool}" if self.tool else f"rule-{digest(words(self.quote))[:8]}"


@attrs.frozen
class Document:
    """A system prompt or a policy."""

    name: str
    text: str

    @functools.cached_property
    def plain(self) -> str:
        """Its words alone, with a space between each two."""
        return " ".join(words(self.text))

    @functools.cached_property
    def _words(self) -> tuple[list[re.Match[str]], list[str]]:
        """Where each word stands, and the words as they are compared."""
        return list(_WORD.finditer(self.text)), words(self.text)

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

    def find(self, quotes: Iterable[str], passage: range) -> list[range]:
        """Where the quotes stand, each widened to whole sentences. Those not found are dropped.

        A text that stands twice is taken from `passage`, which is what the model was shown.
        """
        found, have = self._words
        first = bisect.bisect_left(found, passage.start, key=lambda word: word.start())
        spans = []
        for wanted in map(words, quotes):
            size = len(wanted)
            if not _SHORTEST_QUOTE <= size <= _LONGEST_QUOTE:
                continue
            for at in itertools.chain(range(first, len(found)), range(first)):
                if have[at] == wanted[0] and have[at : at + size] == wanted:
                    spans.append(self._sentences(found[at].start(), found[at + size - 1].end()))
                    break
        return [span for span in spans if not self._is_heading(span)]

    def _sentences(self, start: int, end: int) -> range:
        """A piece of a sentence may say the opposite of the whole, so the whole is quoted."""
        reach = 300
        before = list(_SENTENCE_END.finditer(self.text, max(start - reach, 0), start))
        if before or start <= reach:
            opening = before[-1].end() if before else 0
            bullet = _BULLET.match(self.text, opening, start)
            start = bullet.end() if bullet else opening
        if after := _SENTENCE_END.search(self.text, end, end + reach):
            end = after.start()
        elif len(self.text) <= end + reach:
            end = len(self.text)
        return range(start, start + len(self.text[start:end].rstrip()))

    def _is_heading(self, span: range) -> bool:
        return re.fullmatch(r"#+ .*", self.text[span.start : span.stop]) is not None

    def rules(self, spans: Iterable[range], context_size: int) -> list[Rule]:
        """A rule for each span. Of those that overlap the shortest is kept, or one counts twice."""
        kept = []
        taken: set[int] = set()
        for span in sorted(spans, key=lambda span: (len(span), span.start)):
            if taken.isdisjoint(span):
                kept.append(span)
                taken.update(span)
        contexts = self.passages(context_size)
        rules = []
        for span in sorted(kept, key=lambda span: span.start):
            around = next(passage for passage in contexts if span.start in passage)
            rules.append(
                Rule(
                    quote=self.text[span.start : span.stop],
                    source=self.place(span.start),
                    context=self.text[around.start : max(around.stop, span.stop)],
                )
            )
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
            self.names.append(f"{run_id}/tools")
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

    def has_lost(self, case: Case) -> bool:
        """Whether the quote of a row from this material is no longer anywhere in its documents."""
        quote = " ".join(words(str(case.metadata.get("quote"))))
        is_of_tool = (case.group_id or "").startswith("tool-")
        return not is_of_tool and not any(quote in doc.plain for doc in self.documents)

    def _add(self, name: str, text: str) -> None:
        self._size += len(text)
        if self._size > MAX_BYTES:
            raise DatasetError(
                f"{name}: with it the sources are over the limit of {MAX_BYTES:,} characters; "
                "generate from a part of them at a time"
            )
        document = Document(name, re.sub(r"\r\n?", "\n", text))
        self.names.append(name)
        tools, has_prose = _tools_in(name, text)
        self._add_tools(document, tools)
        if has_prose:
            self.documents.append(document)

    def _add_tools(self, document: Document, tools: dict[str, Any]) -> None:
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
    if path.is_file() and (size := path.stat().st_size) > MAX_BYTES:
        raise DatasetError(
            f"{path}: too long, at {size:,} bytes where the limit is {MAX_BYTES:,}; "
            "split it, and generate from a part at a time"
        )
    data = read_bytes(path, DatasetError)
    binary = DatasetError(f"{path}: binary, or not in UTF-8; save its text as Markdown or .txt")
    try:
        text = decode_text(data, path, DatasetError)
    except DatasetError:
        raise binary from None
    if _BINARY.search(text):
        raise binary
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
