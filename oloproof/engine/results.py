"""A stored run to its result. Nothing here calls the application or a model."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from oloproof.gate.pairing import Pairing, against_stored, within_run
from oloproof.gate.policy import Policy
from oloproof.model.errors import SetupError
from oloproof.model.result import Result
from oloproof.model.run import Arm, RunInfo, Status
from oloproof.store.project import Project, StoredRun
from oloproof.store.validations import read_validations


def result_of(
    project: Project,
    found: StoredRun,
    policy: Policy | None,
    baseline: StoredRun | str | None = None,
    *,
    stopped: str | None = None,
) -> Result:
    """Measure and gate a run. `stopped` says what has just cut it short."""
    from oloproof.gate.conclude import conclude  # It loads numpy, which only this step needs.

    info = found.run.info
    notes = [*info.notes, *found.notes]
    if isinstance(baseline, StoredRun):
        notes += baseline.notes
        if (baseline.run.id, baseline.system) == (info.id, found.system):
            notes.append(f"{info.id} is compared with itself, which shows nothing")
    baseline = baseline or (None if found.system else info.baseline)
    pairing = pair_up(found.arms, baseline, policy, info)
    info = attrs.evolve(info, notes=tuple(notes))
    validations = [*read_validations(project.root), *found.run.validations]
    return conclude(info, pairing, policy, validations, stopped=stopped)


def pair_up(
    arms: Sequence[Arm],
    baseline: StoredRun | str | None,
    policy: Policy | None = None,
    info: RunInfo | None = None,
) -> Pairing:
    """`baseline` is a stored run, or the name of a system among `arms`."""
    if not isinstance(baseline, StoredRun):
        return within_run(arms, baseline)
    old = baseline.run.info
    played_together = info is not None and info.baseline_run == old.id
    if old.status is Status.STOPPED_EARLY and not played_together:
        raise SetupError(
            f"{old.id} stopped early, so it cannot be a baseline; make one with a policy that "
            "has no stop_early, or with no policy"
        )
    return against_stored(arms, baseline.arms, old.id, policy or Policy())
