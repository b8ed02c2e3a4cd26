"""Which of the assistant's tools a run reached, and which rules its generated rows came from."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator, Sequence

from oloproof.diagnosis.mutation import calls_made
from oloproof.evaluators.base import subject_of
from oloproof.evaluators.checks.base import opening_calls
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
            opening = _opening_calls(case, trial.recording) if conversation.history else ()
            for call in (*opening, *calls_made(trial.recording)):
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
        by_source=tuple(_sources(arms)),
    )


def _opening_calls(case: Case, recording: Recording) -> list[ToolCall]:
    try:
        return opening_calls(subject_of(case, recording))
    except ValueError:
        return []  # An `@system` may mean something else by "history".


def _sources(arms: Sequence[Arm]) -> Iterator[SourceUse]:
    generated = collections.defaultdict(list)
    for case, trial in itertools.chain(*arms):
        if case.metadata.get("generated_by") and case.metadata.get("source"):
            generated[as_text(case.metadata["source"])].append((case, trial))
    for source in sorted(generated, key=_in_reading_order):
        rows = generated[source]
        played = [trial for _, trial in rows if trial and trial.recording.error is None]
        yield SourceUse(
            source=source,
            quote=as_text(rows[0][0].metadata.get("quote") or ""),
            case_ids=tuple(dict.fromkeys(case.id for case, _ in rows)),
            played=len({trial.case_id for trial in played}),
            failed=len({trial.case_id for trial in played if trial.failed}),
        )


def _in_reading_order(source: str) -> str:
    """A key by which line 9 comes before line 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), source)
