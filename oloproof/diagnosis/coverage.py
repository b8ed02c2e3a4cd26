"""Which of the assistant's tools a run reached, and which rules its generated rows came from."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Iterator, Sequence

from oloproof.evaluators.apply import subject_of
from oloproof.evaluators.checks.conversation import opening_calls
from oloproof.model.case import Case, Recording
from oloproof.model.conversation import ToolCall, as_text
from oloproof.model.diagnosis import Coverage, SourceUse, ToolUse
from oloproof.model.run import Arm


def coverage_of(arms: Sequence[Arm]) -> Coverage:
    """What these systems' planned trials reached. A baseline among them is left out."""
    arms = [arm for arm in arms if not arm.is_baseline]
    had: set[str] = set()
    undescribed: dict[str, None] = {}
    callers: dict[str, dict[str, None]] = collections.defaultdict(dict)
    errors: collections.Counter[str] = collections.Counter()
    for arm in arms:
        listed: set[str] | None = None
        called_without_a_list: set[str] = set()
        for case, trial in arm:
            if trial is None or (conversation := trial.recording.conversation) is None:
                continue
            if conversation.tools is not None:
                listed = {*(listed or ()), *conversation.tools}
            for call in _calls(case, trial.recording):
                callers[call.name][case.id] = None
                errors[call.name] += call.went_wrong
                if conversation.tools is None:
                    called_without_a_list.add(call.name)
        had |= listed or set()
        # A log may list the tools in only some rows. The others can show that there are more.
        if listed is None or not called_without_a_list <= listed:
            undescribed[arm.suite.name] = None
    named = {name for arm in arms for spec in arm.suite.evaluators for name in spec.tools}
    shown = had | callers.keys() if undescribed else had
    return Coverage(
        by_tool=tuple(
            ToolUse(
                name=name,
                case_ids=tuple(callers.get(name, ())),
                errors=errors[name],
                checked=name in named,
            )
            for name in sorted(shown)
        ),
        share=len(had & callers.keys()) / len(had) if had and not undescribed else None,
        undescribed=tuple(undescribed),
        strangers=tuple(sorted(callers.keys() - shown)),
        by_source=_sources(arms),
    )


def _calls(case: Case, recording: Recording) -> Iterator[ToolCall]:
    """The assistant's own calls. Those in a history that the row gave it are not among them."""
    assert recording.conversation is not None
    if recording.conversation.history:
        # An `@system` may mean something else by "history", and then the opening is not known.
        with contextlib.suppress(ValueError):
            yield from opening_calls(subject_of(case, recording))
    for turn in recording.conversation.turns:
        yield from turn.calls


def _sources(arms: Sequence[Arm]) -> tuple[SourceUse, ...]:
    quotes: dict[str, str] = {}
    rows: dict[str, dict[str, None]] = collections.defaultdict(dict)
    played: dict[str, set[str]] = collections.defaultdict(set)
    failed: dict[str, set[str]] = collections.defaultdict(set)
    for arm in arms:
        for case, trial in arm:
            if not (case.metadata.get("generated_by") and case.metadata.get("source")):
                continue
            source = as_text(case.metadata["source"])
            quotes.setdefault(source, as_text(case.metadata.get("quote") or ""))
            rows[source][case.id] = None
            if trial is not None and trial.recording.error is None:
                played[source].add(case.id)
                if trial.failed:
                    failed[source].add(case.id)
    return tuple(
        SourceUse(
            source=source,
            quote=quotes[source],
            case_ids=tuple(rows[source]),
            played=len(played[source]),
            failed=len(failed[source]),
        )
        for source in sorted(rows, key=_in_reading_order)
    )


def _in_reading_order(source: str) -> str:
    """A key by which line 9 comes before line 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), source)
