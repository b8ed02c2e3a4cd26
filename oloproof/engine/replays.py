"""Open the application outside the plan: to check its version, to confirm, and to shrink."""

from __future__ import annotations

import collections
from collections.abc import Callable

from oloproof.engine.budget import application_cost
from oloproof.engine.job import Job
from oloproof.engine.results import result_of
from oloproof.engine.resume import is_wasted, versions
from oloproof.engine.schedule import Halted
from oloproof.engine.work import Briefing, Work
from oloproof.model.case import Case, Recording, Trial
from oloproof.model.entries import RunBuilder
from oloproof.model.errors import OloproofError
from oloproof.model.failures import FailureGroup
from oloproof.model.followups import Fault, Replay
from oloproof.model.usage import Usage
from oloproof.store.project import StoredRun


def check_versions(work: Work, briefing: Briefing) -> None:
    """A system with nothing left to play would otherwise never show that it has changed."""
    trials = {trial.key: trial for trial in briefing.run.trials}
    playing = {key[:2] for key in briefing.selected if key not in trials}
    examples = {key[:2]: key for key, trial in trials.items() if trial.recording.version}
    jobs = [
        work.job(examples[arm], versions=known, only_version=True)
        for arm, known in versions(trials.values()).items()
        if arm in examples and arm not in playing and work.plans[arm[0]].recordings is None
    ]
    for job in work.play(jobs):
        if job.trial is not None:
            work.schedule.stop.fail(
                OloproofError(
                    f'cannot resume: the version of system "{job.system}" cannot be read, '
                    f"since its adapter failed with {job.trial.recording.error}"
                )
            )


def confirm(work: Work, briefing: Briefing) -> None:
    """Play each case that seems to have regressed again, until it passes or runs out."""
    from oloproof.gate.regressions import suspects

    # Where the policy counts no regressions, or a shard has none, every pass rate counts.
    policy = work.terms.policy if work.terms.counts_regressions else None
    builder = RunBuilder(briefing.run)
    known = versions(briefing.run.trials)
    played = collections.Counter(
        replay.key[:3] for replay in briefing.run.replays if not is_wasted(briefing.run, replay)
    )
    while not work.schedule.stop.halted:
        run = builder.build()
        keys = [
            key
            for key in suspects(policy, work.pairing(briefing, run))
            if played[key[:3]] < work.terms.most_replays and work.plans[key[0]].recordings is None
        ]
        if work.terms.settings.max_cost is not None:
            keys = keys[: work.terms.settings.concurrency]
        jobs = [
            work.job(key, versions=known.get(key[:2], frozenset()))
            for key in keys
            if work.keeper.admit(None, True)
        ]
        if not jobs:
            return
        for job in work.play(jobs):
            if job.trial is None and work.schedule.stop.halted:
                return
            replay = Replay(trial=_trial_of(job))
            builder.add(replay)
            played[job.key[:3]] += 1
            work.keeper.add(replay)
            if job.teardown_error is not None:
                work.keeper.add(Fault(f'a replay of case "{job.case.id}" failed in its teardown'))
            work.keeper.flush()


def shrink_failures(work: Work, briefing: Briefing) -> None:
    from oloproof.diagnosis.shrink import shrink_targets

    baseline = briefing.baseline or briefing.live_baseline
    policy = None if work.terms.settings.shard else work.terms.policy
    result = result_of(work.project, StoredRun(briefing.run), policy, baseline)
    trials = {trial.key: trial for trial in briefing.run.trials}
    done = {(one.key, one.criterion) for one in briefing.run.shrunk}
    live = {arm.suite.name: arm.system for arm in result.arms if arm.is_baseline}
    targets = shrink_targets(result, work.terms.settings.shrink)
    if result.failure_groups and not targets:
        need = "a failing script of two or more turns, and no simulated user"
        work.schedule.notes[f"nothing was shrunk: that takes {need}"] = None
    for group in targets:
        key = group.example
        if (key, group.criterion) not in done and work.plans[key[0]].recordings is None:
            _shrink_one(work, group, trials[key], None if briefing.baseline else live.get(key[0]))


def _shrink_one(work: Work, group: FailureGroup, trial: Trial, baseline: str | None) -> None:
    from oloproof.diagnosis.shrink import shrink

    stop = work.schedule.stop

    def player(system: str) -> Callable[[Case], Trial]:
        def play(case: Case) -> Trial:
            if not work.keeper.admit(None, True, False):
                work.schedule.notes["shrinking stopped at the cap"] = None
                raise Halted
            job = work.job((trial.suite, system, *case.key), case)
            list(work.play([job]))
            if stop.halted:
                raise Halted
            if work.terms.settings.max_cost is not None:
                work.keeper.add(Usage(cost=application_cost(_trial_of(job), work.terms.settings)))
            return _trial_of(job)

        return play

    case = work.job(trial.key).case
    try:
        play_baseline = None if baseline is None else player(baseline)
        shrunk = shrink(case, trial, group, player(trial.system), play_baseline)
    except (Halted, OloproofError) as error:
        # Shrinking only explains a result, so its own troubles must not change one.
        if isinstance(problem := stop.error or error, OloproofError):
            work.schedule.notes[f"shrinking stopped: {problem}"] = None
            stop.error = None
        raise Halted from None
    if shrunk is None:
        why = "no shorter script kept failing in the same way"
        work.schedule.notes[f"{case.id} was not shrunk: {why}"] = None
    else:
        work.keeper.add(shrunk)


def _trial_of(job: Job) -> Trial:
    if job.trial is None:
        job.answered(Recording(error="it was skipped, or a fixture failed"))
    assert job.trial is not None
    return job.trial
