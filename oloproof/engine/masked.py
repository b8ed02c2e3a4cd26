"""What must still work, and what must be refused, when a run comes from a masked bundle."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from oloproof.gate.policy import Policy
from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.conversation import as_text
from oloproof.model.errors import SetupError
from oloproof.model.run import Arm, RunInfo
from oloproof.privacy import PLACEHOLDER, Masker


def _has_masked(arms: Iterable[Arm]) -> bool:
    return any(trial.recording.masked for arm in arms for trial in arm.trials.values())


def match_masked_rows(
    stored: Sequence[Arm], arms: Sequence[Arm], patterns: Sequence[str]
) -> Sequence[Arm]:
    """The baseline, with the candidate's row wherever the two are the same once masked.

    Either of them may be the masked one. The baseline's conversations stay as they are.
    """
    if not patterns or not _has_masked([*stored, *arms]):
        return stored
    masker = Masker(patterns)
    matched = []
    for old in stored:
        namesakes = [arm for arm in arms if arm.suite.name == old.suite.name]
        matched.append(_with_rows(old, (namesakes or arms)[0], masker))
    return matched


def _with_rows(old: Arm, new: Arm, masker: Masker) -> Arm:
    by_key = {(masker.id(case.id), case.repeat): case for case in new.suite.cases}
    by_id = {case_id: case for (case_id, _), case in by_key.items()}
    cases = []
    trials = {}
    for case, trial in old:
        name = masker.id(case.id)
        row = by_key.get((name, case.repeat)) or by_id.get(name, case)
        matched = _as_in(row, case, masker)
        cases.append(matched)
        if trial is not None:
            trials[matched.key] = attrs.evolve(trial, case_id=matched.id)
    return attrs.evolve(old, suite=attrs.evolve(old.suite, cases=tuple(cases)), trials=trials)


def _as_in(row: Case, case: Case, masker: Masker) -> Case:
    """The case, with each of the row's fields that differs from its own only by a mask."""
    changes: dict[str, Any] = {"id": row.id}
    for field in "input", "expected", "metadata", "group_id":
        ours = getattr(case, field)
        theirs = getattr(row, field)
        # Two originals that differ in a card number are an edit like any other.
        if ours == theirs or _placeholders(ours) == _placeholders(theirs):
            continue
        mask = masker.id if field == "group_id" and ours and theirs else masker.data
        if digest(mask(ours)) == digest(mask(theirs)):
            changes[field] = theirs
    return attrs.evolve(case, **changes)


def _placeholders(value: object) -> int:
    return len(PLACEHOLDER.findall(as_text(value)))


def check_gateable(info: RunInfo, arms: Sequence[Arm], policy: Policy) -> None:
    """Refuse where masking took away something that the decision rests on."""
    if not _has_masked(arms):
        return
    cases = [case for arm in arms for case in arm.suite.cases]
    advice = "gate the run in the store that holds the original"
    # The order of play comes from the ids, and says which cases count.
    stopped = info.stopping is not None and info.stopping.reached
    if stopped and any(_placeholders(case.group_id or case.id) for case in cases):
        raise SetupError(
            f"{info.id} stopped early and its ids are masked, which loses its order; {advice}"
        )
    # Masking makes many values one, and a slice that fails could hide among the others.
    for rule in policy.rules:
        for key in filter(None, [*rule.where, rule.by]):
            if any(_placeholders(case.metadata.get(key)) for case in cases):
                raise SetupError(
                    f'rule "{rule.id}" slices by "{key}", whose values are masked in this run; '
                    f"{advice}, or slice by another key"
                )
