"""Copies of text, data and records in which keys and personal data are masked."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import attrs

from oloproof.model.calls import MASKED, Tape
from oloproof.model.case import Case, Recording, Trial, TrialKey
from oloproof.model.codec import compact_json, digest
from oloproof.model.conversation import ToolCall, Turn
from oloproof.model.errors import OloproofError
from oloproof.model.failures import Divergence, FailureGroup
from oloproof.model.result import Result
from oloproof.model.run import Arm, Run, RunInfo, Suite
from oloproof.privacy.keys import find_keys, holds_key, replaced
from oloproof.privacy.redaction import KINDS, PLACEHOLDER, PersonalData

_Record = TypeVar("_Record")
_Result = TypeVar("_Result", bound=Result)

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
_TRIAL_KEYS = frozenset({"not_reached", "failed_by_people"})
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


class Masker:
    """Masks keys, and whatever the patterns of `redact:` match. A bad pattern raises SetupError."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(dict.fromkeys(patterns))
        self._personal = PersonalData(self.patterns)
        # A system prompt, and the keys of mappings, come again in every conversation.
        self._find_personal = functools.lru_cache(maxsize=4096)(self._personal.find)
        self._suites: dict[int, tuple[Suite, Suite]] = {}

    def text(self, text: str) -> str:
        """Any text. Mask a trial's record first, so that pieces of its values are known here."""
        if not self.patterns:
            return replaced(text, find_keys(text))
        found = [*find_keys(text), *self._find_personal(text)]
        masked = replaced(text, found)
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
        if isinstance(value, str):
            return value if isinstance(value, enum.Enum) else self.text(value)
        if isinstance(value, list | tuple):
            return type(value)(map(self._value, value))
        if isinstance(value, dict):
            return {self._value(key): self._value(item) for key, item in value.items()}
        if isinstance(value, Suite):
            return self._suite(value)
        if isinstance(value, Tape):
            return self._tape(value)
        if attrs.has(type(value)):
            return self._marked(value, self._fields(value))
        return value

    def _tape(self, tape: Tape) -> Tape:
        """A masked reply is not what the model said, so a tape is kept whole or emptied."""
        texts = {text for call in tape.calls for text in _texts_in(call.reply)}
        return tape.emptied(MASKED) if any(self.data(text) != text for text in texts) else tape

    def _suite(self, suite: Suite) -> Suite:
        """A suite is masked once, since its arms must go on sharing the very same object."""
        if id(suite) not in self._suites:
            self._suites[id(suite)] = suite, attrs.evolve(self._fields(suite), name=suite.name)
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
        if name in _IDS and not self.patterns:
            return value
        if name in _IDS:
            return self._ids(value)
        if name == "key" and isinstance(value, tuple):
            return self._key(value)
        if name in _TRIAL_KEYS or (name == "trials" and isinstance(record, FailureGroup)):
            return type(value)(map(self._key, value))
        if name == "trials" and isinstance(record, Arm):
            return {(self.id(key[0]), key[1]): self._value(value[key]) for key in value}
        return self._value(value)

    def _ids(self, ids: str | tuple[str, ...] | Mapping[str, Any]) -> Any:
        if isinstance(ids, str):
            return self.id(ids)
        if isinstance(ids, tuple):
            return tuple(map(self.id, ids))
        return {self.id(case_id): value for case_id, value in ids.items()}

    def _key(self, key: TrialKey) -> TrialKey:
        suite, system, case_id, repeat = key
        return suite, system, self.id(case_id), repeat

    def _marked(self, original: Any, masked: Any) -> Any:
        """Mark each recording that changed, or whose row did, so that it is not evaluated again."""
        if masked is original:
            return masked
        if isinstance(masked, Recording):
            return attrs.evolve(masked, masked=True)
        if isinstance(masked, Case) and masked.recording is not None:
            return _with_mark(masked)
        if isinstance(masked, Arm):
            edited = _edited([(original.suite, masked.suite)])
            trials = {key: _mark_if(trial, edited) for key, trial in masked.trials.items()}
            return attrs.evolve(masked, trials=trials)
        if isinstance(masked, Run):
            edited = _edited(zip(original.suites, masked.suites, strict=True))
            return attrs.evolve(masked, trials=tuple(_mark_if(t, edited) for t in masked.trials))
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


def _edited(suites: Iterable[tuple[Suite, Suite]]) -> set[tuple[str, str, int]]:
    return {
        (after.name, *new.key)
        for before, after in suites
        for old, new in zip(before.cases, after.cases, strict=True)
        if new is not old
    }


def _mark_if(trial: Trial, edited: set[tuple[str, str, int]]) -> Trial:
    return _with_mark(trial) if (trial.suite, trial.case_id, trial.repeat) in edited else trial


def _with_mark(holder: Any) -> Any:
    return attrs.evolve(holder, recording=attrs.evolve(holder.recording, masked=True))


def with_patterns(info: RunInfo, patterns: Iterable[str]) -> RunInfo:
    """A run is masked by its own patterns, and by those that the project has gained since."""
    return attrs.evolve(info, redact=tuple(dict.fromkeys([*info.redact, *patterns])))


def redacted(result: _Result, *, with_rows: bool = False) -> _Result:
    """The result as it may be shown. It has no patterns left, so a second call costs little.

    Trials had their keys masked as they were stored. So where there are no patterns, the bulk of
    a result is passed over, unless the dataset's rows are to be shown too: that is `with_rows`.
    """
    if not (result.run.redact or (with_rows and _rows_hold_key(result))):
        masked = Masker().record(attrs.evolve(result, arms=(), not_reached=frozenset()))
        return attrs.evolve(masked, arms=result.arms, not_reached=result.not_reached)
    masked = Masker(result.run.redact).record(result)
    return attrs.evolve(masked, run=attrs.evolve(masked.run, redact=()))


def _rows_hold_key(result: Result) -> bool:
    suites = {id(arm.suite): arm.suite for arm in result.arms}.values()
    return any(without_keys(suite) is not suite for suite in suites)


def without_keys(suite: Suite) -> Suite:
    """The suite as a run keeps it. It is the very same object unless a row holds a key."""
    rows = [(case.input, case.expected, case.metadata) for case in suite.cases]
    return Masker().record(suite) if holds_key(compact_json(rows)) else suite


def redacted_run(run: Run) -> Run:
    """The run as it may be exported. Its regular expressions stay behind: they may hold names."""
    # Releases before 0.3 stored the rows with their keys.
    if not run.info.redact and all(without_keys(suite) is suite for suite in run.suites):
        return run
    masked = Masker(run.info.redact).record(run)
    kinds = tuple(pattern for pattern in run.info.redact if pattern in KINDS)
    return attrs.evolve(masked, info=attrs.evolve(masked.info, redact=kinds))
