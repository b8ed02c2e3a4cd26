"""A stored run to its result. Nothing here calls the application or a model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from oloproof.diagnosis.coverage import coverage_of
from oloproof.diagnosis.groups import failure_groups
from oloproof.diagnosis.mutation import combined
from oloproof.gate.pairing import Pairing, against_stored, within_run
from oloproof.gate.policy import Policy
from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.conversation import as_text
from oloproof.model.errors import SetupError
from oloproof.model.result import Result
from oloproof.model.run import Arm, Run, RunInfo, Status
from oloproof.model.validation import Validation
from oloproof.privacy import PLACEHOLDER, Masker, with_patterns
from oloproof.store.labels import read_validations
from oloproof.store.project import Project, StoredRun, read_config


def with_project_patterns(project: Project, run: Run) -> Run:
    """The run, to be masked also by what oloproof.yaml says today."""
    return attrs.evolve(run, info=with_patterns(run.info, read_config(project.root).redact))


def result_of(
    project: Project,
    found: StoredRun,
    policy: Policy | None,
    baseline: StoredRun | str | None = None,
    *,
    stopped: str | None = None,
) -> Result:
    """Measure and gate a run, and group its failures. `stopped` says what has just cut it short.

    The result holds the original text. `redacted` gives the copy that may be shown.
    """
    # These load numpy, which only this step needs.
    from oloproof.advice import Adviser
    from oloproof.gate.conclude import conclude

    info = with_project_patterns(project, found.run).info
    notes = [*info.notes, *found.notes]
    if isinstance(baseline, StoredRun):
        info = with_patterns(info, baseline.run.info.redact)
        notes += baseline.notes
        same_systems = {arm.system for arm in baseline.arms} == {arm.system for arm in found.arms}
        if baseline.run.id == info.id and same_systems:
            raise SetupError(
                f"{info.id} would be compared with itself, which shows nothing; name another run "
                "as the baseline, from: oloproof runs"
            )
    if not found.run.suites:
        baseline = None  # There is nothing to pair, and the gate says why the run is empty.
    elif baseline is None and not found.system:
        baseline = info.baseline
    arms = found.arms
    check_gateable(info, arms, policy or Policy())
    pairing = pair_up(arms, baseline, policy, info)
    info = attrs.evolve(info, notes=tuple(notes))
    validations = known_labels(project, found.run)
    advise = Adviser(info, policy or Policy(), validations)
    result = conclude(info, pairing, policy, validations, stopped=stopped, advise=advise)
    return attrs.evolve(
        result,
        failure_groups=failure_groups(result),
        coverage=coverage_of(result.arms),
        mutated=combined(found.run.mutated, result.arms),
    )


def known_labels(project: Project, run: Run) -> list[Validation]:
    """All that people have said of a run's judges: committed, kept, or only in the label store."""
    judges = [spec for suite in run.suites for spec in suite.specs if spec.is_judge]
    if not judges:
        return read_validations(project.root)
    # These load numpy, which a run with no judge does not need until it is measured.
    from oloproof.calibration.audits import labels_under_masks
    from oloproof.labelling.given import GivenLabels

    records = [*GivenLabels(project).for_the_gate(judges), *run.validations]
    return [*records, *labels_under_masks(with_project_patterns(project, run), records)]


def pair_up(
    arms: Sequence[Arm], baseline: StoredRun | str | None, policy: Policy | None, info: RunInfo
) -> Pairing:
    """`baseline` is a stored run, or the name of a system among `arms`."""
    if not isinstance(baseline, StoredRun):
        return within_run(arms, baseline)
    old = baseline.run.info
    if not baseline.run.suites:
        raise SetupError(
            f"{old.id} ended before it had any case, so it cannot be a baseline; "
            "choose another from: oloproof runs"
        )
    played_together = info.baseline_run == old.id
    if old.status is Status.STOPPED_EARLY and not played_together:
        raise SetupError(
            f"{old.id} stopped early, so it cannot be a baseline; make one with a policy that "
            "has no stop_early, or with no policy"
        )
    if old.reuses is not None:
        raise SetupError(
            f"{old.id} reused the replies of {old.reuses}, so it is no new sample of the model "
            "and cannot be a baseline; name that one, or make another with --oloproof-record"
        )
    if info.reuses not in (None, old.id):
        raise SetupError(
            f"{info.id} reused the replies of {info.reuses}, so it pairs only with that run, and "
            f"not with {old.id}; name that one as the baseline"
        )
    stored = baseline.arms
    patterns = old.redact + info.redact
    if patterns and _has_masked([*stored, *arms]):
        masker = Masker(patterns)
        stored = [_with_rows_of(arms, one, masker) for one in stored]
    return against_stored(arms, stored, old.id, policy or Policy())


# The rest is what must still work, and what must be refused, for a run from a masked bundle.


def _has_masked(arms: Iterable[Arm]) -> bool:
    return any(trial.recording.masked for arm in arms for trial in arm.trials.values())


def _with_rows_of(arms: Sequence[Arm], old: Arm, masker: Masker) -> Arm:
    """A baseline's arm, with the candidate's row wherever the two are the same once masked.

    Either of them may be the masked one. The baseline's conversations stay as they are.
    """
    new = next((arm for arm in arms if arm.suite.name == old.suite.name), arms[0])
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
