"""Find the personal data that `redact:` names, and make copies in which it and keys are masked.

The finders of e-mail addresses, phones, cards and patterns come first. `Masker` applies them to
text, to JSON data and to our records.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import enum
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import attrs

from oloproof.model.calls import MASKED, Tape
from oloproof.model.case import Case, Recording, Trial
from oloproof.model.codec import compact_json, digest
from oloproof.model.conversation import ToolCall, Turn
from oloproof.model.diagnosis import Divergence
from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.result import Result
from oloproof.model.run import Run, RunInfo, Suite
from oloproof.model.words import suggest
from oloproof.privacy.keys import Span, find_keys, holds_key, mask_keys, replaced

_Span = tuple[int, int]
_Finder = Callable[[str], Iterable[_Span]]
_Record = TypeVar("_Record")
_Result = TypeVar("_Result", bound=Result)

PLACEHOLDER = re.compile(r"\[(?:email|phone|card|redacted)\](?:-[0-9a-f]{10})?")
"""What stands for masked text. In an id it ends in a digest, which keeps two ids apart."""

# Sparing placeholders makes a second masking change nothing. A run's id is needed in commands.
_SPARED = re.compile(rf"{PLACEHOLDER.pattern}|\brun_[0-9a-f]{{12}}\b")

# The lookbehind lets a match start only where a word does, which keeps the search linear. The
# domain may lack its ending, since a check's reason or a failed assert cuts long text short.
_EMAIL = re.compile(
    r"(?<![\w.+%-])[\w.+%-]+(?:'[\w.+-]+)?(?:@|%40)"
    r"(?:(?:[\w-]+\.)+[^\W\d_]+|[^\W\d_][\w-]*)"
)

_GAP = "[ \u00a0\u2009\u202f\u2010-\u2013.-]"
_DIGITS = re.compile(r"\d+")
_SOME_DIGITS = re.compile(r"\d\W{0,3}\d\W{0,3}\d\W{0,3}\d\W{0,3}\d")
"""Most text has no five digits together, and is spared the slower patterns."""
_LONG_NUMBER = re.compile(rf"\d(?:(?:{_GAP}| - |\s{{1,2}})?\d){{12,}}")
_ISSUER = re.compile(r"[3-6]|2[2-7]")
_CARD_LAYOUTS = ([4, 4, 4, 4], [4, 6, 5])
_CUT_CARD = re.compile(
    r"""
    (?<![\d.-])[3-6]\d{3}
    (?:
      (?:[ -]\d{4}){2}(?:[ -]\d{1,4})?(?!\d)       # 4111 1111 1111 11
      | (?:[ -]?\d){1,14}[ -]?(?=\.\.\.)           # 4111 11...
    )
    | (?<=\.\.\.)\d(?:[ -]?\d){4,15}(?!\d)         # ...11 1111 1111
    """,
    re.VERBOSE,
)

_PHONE = re.compile(
    rf"""
    \+[1-9](?:{_GAP}?\(?\d\)?){{7,14}}(?!\d)                  # +44 (0)20 7946 0958
    | (?:(?<![\w-])(?<!\d[.,])|(?<=\\[nrt]))                  # Not inside an id or a number.
      (?:
        (?:1{_GAP}?)?(?:\(\d{{3}}\)|[2-9]\d\d){_GAP}?\d{{3}}{_GAP}?\d{{4}}    # (415) 555-0132
        | (?!\d\d[./-]\d\d[./-]\d{{4}}(?![./-]?\d))           # Not a date.
          \(?0\d(?:\)?(?:{_GAP}|/)?\d){{7,12}}                # 020 7946 0958
        | [2-9]\d\d-\d{{4}}                                   # 555-0132
      )
      (?!\d|-\d|[a-f]+\d)
    """,
    re.VERBOSE,
)

_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|[$^]", re.DOTALL)
"""An escape, a set of characters or an anchor, in a user's regular expression."""
_EDGES = {"^": r"(?<!\w)", r"\A": r"(?<!\w)", "$": r"(?!\w)", r"\Z": r"(?!\w)"}

_CUT = re.compile(r"\.\.\.|\N{HORIZONTAL ELLIPSIS}")
_SHORTEST_PIECE = 4
_LONGEST_PIECE = 80

_ESCAPE = re.compile(r"\\(?:[nrt]|x[0-9a-f]{2}|u[0-9a-f]{4})")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}

# A field is masked unless it is named here, so a new one cannot leak by being forgotten.
_NAMES = frozenset(
    {
        *("suite", "system", "systems", "baseline", "baseline_suite", "baseline_system"),
        *("criterion", "metric", "label", "labels", "passing", "type_name", "scope", "rule_id"),
        *("digest", "fingerprint", "parts", "user", "method", "reasons", "basis", "population"),
        *("started", "asked_by", "stopping", "prices", "commit", "validations", "requirement"),
        *("kind", "not_gated", "status", "files", "shorter_script"),
    }
)
"""Fields that hold names from the code or the policy, by which records find each other."""
_NOT_NAMES = {(Turn, "parts"), (Divergence, "baseline")}
"""Fields that are called like one of those, and hold what was said."""
# Fields that hold the ids of cases.
_IDS = frozenset(
    {
        *("id", "case_id", "group_id", "new_cases", "absent_cases", "changed_cases"),
        *("flaky", "always_failing", "broke", "unknown", "worse", "better", "case_ids"),
        "copy_of",
    }
)
_DATA = frozenset(
    {
        *("input", "expected", "metadata", "output", "artifacts", "state", "end_state"),
        *("answer", "retrieval", "tool_calls", "extra", "history"),
        *("structured", "arguments", "result", "tools"),
    }
)
"""Fields that hold the user's own JSON, where a card or a phone may also be a number."""
# A loose pattern must not rename the keys by which we read a row or a reply.
_OUR_KEYS = frozenset(
    {
        *("turns", "history", "role", "content", "tool_calls", "name", "arguments", "result"),
        *("answer", "query", "candidates", "doc_id", "text", "usage", "outcome", "order_mattered"),
        *("orders", "status", "error", "approve", "mocks", "waited_for_approval"),
    }
)
# In a model's reply, the provider makes these up, and they may look like a number of any kind.
_BOOKKEEPING = frozenset(
    {
        *("id", "call_id", "item_id", "model", "system_fingerprint", "obfuscation", "embedding"),
        *("signature", "thoughtSignature", "encrypted_content", "responseId"),
    }
)
_USERS_OWN = frozenset({"input", "args", "arguments", "metadata"})
"""Under these keys of a reply, every key and number is the user's own data."""


def _matches(pattern: re.Pattern[str], text: str) -> Iterator[_Span]:
    return (match.span() for match in pattern.finditer(text) if match[0])


def _emails(text: str) -> Iterable[_Span]:
    return _matches(_EMAIL, text) if "@" in text or "%40" in text else ()


def _phones(text: str) -> Iterable[_Span]:
    return _matches(_PHONE, text) if _SOME_DIGITS.search(text) else ()


def _passes_luhn(digits: str) -> bool:
    plain = sum(map(int, digits[-1::-2]))
    doubled = sum(sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (plain + doubled) % 10 == 0


def _is_card(groups: list[str]) -> bool:
    """A number that is laid out as a card counts without its check digit: it may be mistyped."""
    layout = [len(group) for group in groups]
    if layout in _CARD_LAYOUTS:
        return True
    digits = "".join(str(int(digit)) for group in groups for digit in group)
    return bool(_ISSUER.match(digits)) and (layout == [16] or _passes_luhn(digits))


def _cards(text: str) -> Iterator[_Span]:
    """A card may stand among other numbers, such as its expiry date, so each stretch is tried."""
    if not _SOME_DIGITS.search(text):
        return
    yield from _matches(_CUT_CARD, text)
    for number in _LONG_NUMBER.finditer(text):
        if re.fullmatch(r"\d{1,4}\.\d+", number[0]):  # A fraction, such as 0.4111111111111111.
            continue
        groups = list(_DIGITS.finditer(text, *number.span()))
        for position, first in enumerate(groups):
            if position and len(first[0]) < 4:  # This keeps a long list of small numbers quick.
                continue
            stretch: list[str] = []
            length = 0
            for last in groups[position : position + 19]:
                stretch.append(last[0])
                length += len(last[0])
                if length > 19:
                    break
                if length >= 13 and _is_card(stretch):
                    yield first.start(), last.end()


KINDS: dict[str, _Finder] = {"card": _cards, "email": _emails, "phone": _phones}


def _among_words(pattern: str) -> str:
    """The pattern, with `^` and `$` also matching at the edges of a word.

    A pattern written for a whole value must still find it where a reason quotes it.
    """
    return _PATTERN_TOKEN.sub(lambda token: _EDGES.get(token[0], token[0]), pattern)


def _finder(pattern: object) -> tuple[str, _Finder]:
    """The placeholder's word, and what finds the text to mask."""
    if not isinstance(pattern, str) or not pattern.strip():
        raise SetupError(
            "redact takes email, phone, card and regular expressions in quotes; "
            f"found {pattern!r:.80}"
        )
    if pattern in KINDS:
        return pattern, KINDS[pattern]
    # Read as a regular expression, `emails` or `ssn` would mask that word and nothing else.
    if re.fullmatch(r"[a-z_ ,-]+", pattern) or pattern.lower().removesuffix("s") in KINDS:
        raise SetupError(
            f'redact has no kind "{pattern}"; {suggest(pattern, KINDS)}. '
            f"To mask these very words, write ({pattern})"
        )
    try:
        re.compile(pattern)
        return "redacted", functools.partial(_matches, re.compile(_among_words(pattern)))
    except (re.error, OverflowError, RecursionError) as error:
        raise SetupError(f"redact: {pattern!r:.80} is not a regular expression: {error}") from None


def _readings(text: str) -> Iterator[tuple[str, Sequence[int]]]:
    """The text as it is and with its escapes undone, each with its characters' original places.

    A reason often quotes a repr or JSON, where an escape hides a gap or the start of a word.
    """
    yield text, range(len(text) + 1)
    pieces = []
    places: list[int] = []
    done = 0
    for escape in _ESCAPE.finditer(text):
        code = escape[0][1:]
        pieces += [text[done : escape.start()], _CONTROLS.get(code) or chr(int(code[1:], 16))]
        places += range(done, escape.start() + 1)
        done = escape.end()
    if pieces:
        yield "".join(pieces) + text[done:], [*places, *range(done, len(text) + 1)]


class _PersonalData:
    """Finds what some kinds and regular expressions match. Raises SetupError for a bad one."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.finders = {pattern: _finder(pattern) for pattern in patterns}
        # The values found so far, sorted, as they read forwards and backwards.
        self._forwards: list[str] = []
        self._backwards: list[str] = []

    def find(self, text: str) -> list[Span]:
        """Every pattern reads the original, so that one cannot hide half a match from another."""
        if not self.finders:
            return []
        found = [
            (places[start], places[end], f"[{word}]")
            for reading, places in _readings(text)
            for word, find in self.finders.values()
            for start, end in find(reading)
        ]
        if not found:
            return []
        spared = {place for span in _matches(_SPARED, text) for place in range(*span)}
        found = [span for span in found if not spared.issuperset(range(*span[:2]))]
        for start, end, _ in found:
            value = text[start:end]
            if not _begins_any(value, self._forwards):
                bisect.insort(self._forwards, value)
            if not _begins_any(value[::-1], self._backwards):
                bisect.insort(self._backwards, value[::-1])
        return found

    def find_cut(self, text: str) -> Iterator[Span]:
        """The pieces beside an ellipsis of values that were found whole before.

        A check's reason or a failed assert cuts an answer short, and no pattern matches the rest.
        """
        for cut in _CUT.finditer(text) if self._forwards else ():
            for length in range(_SHORTEST_PIECE, _LONGEST_PIECE):
                start = cut.start() - length
                end = cut.end() + length
                if start >= 0 and _begins_any(text[start : cut.start()], self._forwards):
                    yield start, cut.start(), "[redacted]"
                if end <= len(text) and _begins_any(text[cut.end() : end][::-1], self._backwards):
                    yield cut.end(), end, "[redacted]"


def _begins_any(piece: str, values: list[str]) -> bool:
    """Whether any of the sorted values begins with the piece."""
    place = bisect.bisect_left(values, piece)
    return place < len(values) and values[place].startswith(piece)


class Masker:
    """Masks keys, and whatever the patterns of `redact:` match. A bad pattern raises SetupError."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._personal = _PersonalData(patterns)
        self.patterns = tuple(self._personal.finders)
        # A system prompt, and the keys of mappings, come again in every conversation.
        self._find_personal = functools.lru_cache(maxsize=4096)(self._personal.find)
        self._suites: dict[int, tuple[Suite, Suite]] = {}
        self._masked_rows: set[tuple[str, str, int]] = set()
        """The suite, id and repeat of each row that changed. A suite comes before its trials."""

    def text(self, text: str) -> str:
        """Any text. Mask a trial's record first, so that pieces of its values are known here."""
        if not self.patterns:
            return mask_keys(text)
        masked = self.data(text)
        return replaced(masked, list(self._personal.find_cut(masked)))

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Mask the message of any error of ours that leaves the block."""
        try:
            yield
        except OloproofError as error:
            masked = self.text(str(error))
            if masked == str(error):
                raise
            error.args = (masked,)
            raise error from None  # What caused it would show the original.

    def id(self, name: str) -> str:
        """A case's id. If it is masked it gains a digest, so that it still pairs across runs."""
        masked = replaced(name, self._find_personal(name))
        if masked == name:
            return name
        return PLACEHOLDER.sub(lambda found: f"{found[0]}-{digest(name)[:10]}", masked, count=1)

    def data(self, value: Any) -> Any:
        """JSON data. A number that matches becomes its placeholder."""
        if isinstance(value, str):
            return replaced(value, [*find_keys(value), *self._find_personal(value)])
        if isinstance(value, dict):
            return self._mapping(value)
        if isinstance(value, list | tuple):
            return type(value)(map(self.data, value))
        if type(value) is int or (type(value) is float and value.is_integer()):
            digits = str(int(value))
            return value if self.data(digits) == digits else self.data(digits)
        return value

    def _mapping(self, mapping: dict[str, Any]) -> dict[str, Any]:
        masked: dict[str, Any] = {}
        for key, value in mapping.items():
            name = key if key in _OUR_KEYS else self.data(key)
            if name in masked:  # Two addresses as keys would otherwise become one entry.
                name = f"{name} {len(masked) + 1}"
            masked[name] = self._value(value) if key == "usage" else self.data(value)
        return masked

    def record(self, record: _Record) -> _Record:
        """Any record of `oloproof.model`. A recording in which text was replaced is marked."""
        masked: _Record = self._value(record)
        return masked

    def _value(self, value: Any) -> Any:
        match value:
            case str():
                return value if isinstance(value, enum.Enum) else self.text(value)
            case tuple([str(suite), str(system), str(case_id), int(repeat)]):  # A trial's key.
                return suite, system, self.id(case_id), repeat
            case tuple([str(case_id), int(repeat)]):  # The same, within one arm.
                return self.id(case_id), repeat
            case list() | tuple() | frozenset():
                return type(value)(map(self._value, value))
            case dict():
                return {self._value(key): self._value(item) for key, item in value.items()}
            case Suite():
                return self._suite(value)
            case Tape():
                return self._tape(value)
        return self._marked(value, self._fields(value)) if attrs.has(type(value)) else value

    def _tape(self, tape: Tape) -> Tape:
        """A masked reply is not what the model said, so a tape is kept whole or emptied."""
        texts = {text for call in tape.calls for text in _texts_in(call.reply)}
        return tape.emptied(MASKED) if any(self.data(text) != text for text in texts) else tape

    def _suite(self, suite: Suite) -> Suite:
        """A suite is masked once, since its arms must go on sharing the very same object."""
        if id(suite) not in self._suites:
            masked = attrs.evolve(self._fields(suite), name=suite.name)
            self._suites[id(suite)] = suite, masked
            for old, new in zip(suite.cases, masked.cases, strict=True):
                if new is not old:
                    self._masked_rows.add((suite.name, new.id, new.repeat))
        return self._suites[id(suite)][1]

    def _fields(self, record: Any) -> Any:
        changes = {}
        for field in type(record).__attrs_attrs__:
            value = getattr(record, field.name)
            if not value or (type(value) in (int, float, bool) and field.name not in _DATA):
                continue
            if not _same(masked := self._field(record, field.name, value), value):
                changes[field.alias] = masked
        return attrs.evolve(record, **changes) if changes else record

    def _field(self, record: Any, name: str, value: Any) -> Any:
        if isinstance(value, Suite):
            return self._suite(value)
        if name in _NAMES and (type(record), name) not in _NOT_NAMES:
            return value
        if name in _DATA or (type(record), name) == (ToolCall, "error"):
            return self.data(value)
        if name not in _IDS:
            return self._value(value)
        if not self.patterns:
            return value
        if isinstance(value, str):
            return self.id(value)
        if isinstance(value, tuple):
            return tuple(map(self.id, value))
        return {self.id(case_id): item for case_id, item in value.items()}

    def _marked(self, original: Any, masked: Any) -> Any:
        """Mark each recording that changed, or whose row did, so that it is not evaluated again."""
        if isinstance(masked, Recording) and masked is not original:
            return attrs.evolve(masked, masked=True)
        if isinstance(masked, Trial):
            has_masked_row = (masked.suite, masked.case_id, masked.repeat) in self._masked_rows
        else:
            has_masked_row = isinstance(masked, Case) and masked is not original
        if has_masked_row and masked.recording is not None:
            return attrs.evolve(masked, recording=attrs.evolve(masked.recording, masked=True))
        return masked


def _texts_in(reply: str) -> Iterator[str]:
    """All that a model's raw reply says, unescaped. A stream's pieces are also given joined."""
    joined: dict[tuple[object, ...], list[str]] = collections.defaultdict(list)

    def walk(value: Any, path: tuple[object, ...]) -> Iterator[str]:
        if isinstance(value, dict):
            is_vendors = _USERS_OWN.isdisjoint(path)
            place = value.get("index", value.get("output_index")) if is_vendors else None
            for key, item in value.items():
                if not is_vendors:
                    yield key
                if not (is_vendors and key in _BOOKKEEPING):
                    yield from walk(item, (*path, str(place), key))
        elif isinstance(value, list):
            for item in value:
                yield from walk(item, path)
        elif isinstance(value, str):
            joined[path].append(value)
        elif not _USERS_OWN.isdisjoint(path):
            yield str(value)

    is_stream = reply.lstrip().startswith(("data:", "event:", ":"))
    for part in reply.split("\n") if is_stream else [reply]:
        try:
            yield from walk(json.loads(part.removeprefix("data:")), ())
        except (ValueError, RecursionError):
            yield part
    for pieces in joined.values():
        yield "".join(pieces)
        yield "\n".join(pieces)


def _same(masked: Any, value: Any) -> bool:
    """Whether masking changed nothing. Records go by identity, as `==` skips some fields."""
    if masked is value or attrs.has(type(value)):
        return masked is value
    if isinstance(value, tuple):
        return all(map(_same, masked, value))
    return bool(masked == value)


def with_patterns(info: RunInfo, patterns: Iterable[str]) -> RunInfo:
    """A run is masked by its own patterns, and by those that the project has gained since."""
    return attrs.evolve(info, redact=tuple(dict.fromkeys([*info.redact, *patterns])))


def redacted(result: _Result, *, with_rows: bool = False) -> _Result:
    """The result as it may be shown. It has no patterns left, so a second call costs little.

    Trials had their keys masked as they were stored. So where there are no patterns, the bulk of
    a result is passed over, unless the dataset's rows are to be shown too: that is `with_rows`.
    """
    suites = {id(arm.suite): arm.suite for arm in result.arms}.values()
    if not (result.run.redact or (with_rows and any(map(_holds_key, suites)))):
        masked = Masker().record(attrs.evolve(result, arms=(), not_reached=frozenset()))
        return attrs.evolve(masked, arms=result.arms, not_reached=result.not_reached)
    masked = Masker(result.run.redact).record(result)
    return attrs.evolve(masked, run=attrs.evolve(masked.run, redact=()))


def _holds_key(suite: Suite) -> bool:
    rows = [(case.input, case.expected, case.metadata) for case in suite.cases]
    return holds_key(compact_json(rows))


def without_keys(suite: Suite) -> Suite:
    """The suite as a run keeps it. It is the very same object unless a row holds a key."""
    return Masker().record(suite) if _holds_key(suite) else suite


def redacted_run(run: Run) -> Run:
    """The run as it may be exported. Its regular expressions stay behind: they may hold names."""
    # Releases before 0.3 stored the rows with their keys.
    if not (run.info.redact or any(map(_holds_key, run.suites))):
        return run
    masked = Masker(run.info.redact).record(run)
    kinds = tuple(pattern for pattern in run.info.redact if pattern in KINDS)
    return attrs.evolve(masked, info=attrs.evolve(masked.info, redact=kinds))
