"""The work before and after the planned trials, which needs the evaluators or the application.

One playing process does it, on the main thread, from a briefing by the process that decides.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import attrs

from oloproof.engine.budget import application_cost
from oloproof.engine.job import Job, Sink, Unstored
from oloproof.engine.plan import Bound, Plan
from oloproof.engine.results import pair_up, result_of
from oloproof.engine.resume import versions
from oloproof.engine.schedule import Halted, Schedule
from oloproof.engine.terms import Terms
from oloproof.evaluators.apply import apply
from oloproof.gate.pairing import Pairing
from oloproof.model.case import Case, Judgment, Recording, Trial, TrialKey
from oloproof.model.entries import RunBuilder
from oloproof.model.errors import OloproofError
from oloproof.model.failures import FailureGroup
from oloproof.model.followups import Preference, Reevaluation, Replay
from oloproof.model.run import Run
from oloproof.model.spec import PAIR
from oloproof.model.usage import Usage
from oloproof.model.words import count
from oloproof.providers import Models
from oloproof.store.project import Project, StoredRun
from oloproof.systems.waiter import Waiter

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_CONFIRM = 4


@attrs.frozen(kw_only=True)
class Briefing:
    """The run so far. It is plain data, for xdist's workers."""

    run: Run
    baseline: StoredRun | None
    live_baseline: str | None
    selected: tuple[TrialKey, ...]


class Keeper(Sink, Protocol):
    """The `Execution`, or a worker's channel to it."""

    def admit(self, key: TrialKey | None, plays: bool, needed: bool = True) -> bool: ...

    def briefing(self) -> Briefing: ...


@attrs.frozen(kw_only=True)
class FollowUps:
    project: Project
    terms: Terms
    plans: Mapping[str, Plan]
    """By suite."""
    models: Models
    schedule: Schedule
    keeper: Keeper
    play: Callable[[list[Job]], Iterable[Job]]
    """Takes jobs outside the plan through their lifecycle, with fresh fixtures."""

    def before(self) -> None:
        with contextlib.suppress(Halted):
            briefing = self.keeper.briefing()
            self._check_versions(briefing)
            self._measure_judges(briefing)
            self._reevaluate_baseline(briefing)

    def after(self) -> None:
        with contextlib.suppress(Halted):
            if any(plan.pairwise for plan in self.plans.values()):
                self._compare_pairs(self.keeper.briefing())
            if self._most_replays:
                self._confirm(self.keeper.briefing())
            if self.terms.settings.shrink and not self.schedule.stop.halted:
                self._shrink(self.keeper.briefing())

    def _pairing(self, briefing: Briefing, run: Run | None = None) -> Pairing:
        run = run or briefing.run
        baseline = briefing.baseline or briefing.live_baseline
        return pair_up(run.arms(), baseline, self.terms.policy, run.info)

    def _job(self, key: TrialKey, case: Case | None = None, **fields: Any) -> Job:
        plan = self.plans[key[0]]
        case = case or next(case for case in plan.suite.cases if case.key == key[2:])
        return Job(plan, key[1], case, Unstored(), **fields)

    def _each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply a function that may call models, concurrently and within the cost cap."""
        if self.terms.settings.max_cost is None:
            return self.schedule.map(function, items)
        results: list[R] = []
        while batch := items[len(results) :][: self.schedule.window(0, stops_early=False)]:
            if not self.keeper.admit(None, False):
                raise Halted
            results += self.schedule.map(function, batch)
        return results

    def _check_versions(self, briefing: Briefing) -> None:
        """A system with nothing left to play would otherwise never show that it has changed."""
        trials = {trial.key: trial for trial in briefing.run.trials}
        playing = {key[:2] for key in briefing.selected if key not in trials}
        examples = {key[:2]: key for key, trial in trials.items() if trial.recording.version}
        jobs = [
            self._job(examples[arm], versions=known, only_version=True)
            for arm, known in versions(trials.values()).items()
            if arm in examples and arm not in playing and self.plans[arm[0]].recordings is None
        ]
        for job in self.play(jobs):
            if job.trial is not None:
                self.schedule.stop.fail(
                    OloproofError(
                        f'cannot resume: the version of system "{job.system}" cannot be read, '
                        f"since its adapter failed with {job.trial.recording.error}"
                    )
                )

    def _measure_judges(self, briefing: Briefing) -> None:
        """Measure each judge that has no validation record on the labels that were kept."""
        # A measurement in which calls failed is made again on a resume.
        measured = {one.fingerprint for one in briefing.run.validations if not one.left_out}
        for suite in briefing.run.suites:
            plan = self.plans[suite.name]
            for bound in (*plan.checks, *plan.judges, *plan.pairwise):
                if bound[1].is_judge and bound[1].fingerprint not in measured:
                    measured.add(bound[1].fingerprint)
                    self._measure_judge(bound)

    def _measure_judge(self, bound: Bound) -> None:
        from oloproof.validation.kept import measure_kept

        spec = bound[1]
        before = self.models.usage
        asked: list[object] = []

        def judge_all(items: Sequence[tuple[Any, Any, Any]]) -> list[Judgment]:
            asked.extend(items)
            judge = _judge_pair if spec.scope == PAIR else _judge_kept
            return self._each(lambda item: judge(bound, *item), items)

        if (record := measure_kept(self.project.root, spec, judge_all)) is None:
            return
        self.keeper.add(record)
        if record.left_out:
            self.schedule.notes[record.left_out] = None
        after = self.models.usage
        spent = [
            count(after.calls - before.calls, "call"),
            count(after.cache_hits - before.cache_hits, "cache hit"),
        ]
        if after.cost > before.cost:
            spent.append(f"cost {after.cost - before.cost:.4g}")
        note = f'judge "{spec.criterion}" was measured on {count(len(asked), "kept transcript")}'
        self.schedule.notes[f"{note}: {', '.join(spent)}"] = None

    def _reevaluate_baseline(self, briefing: Briefing) -> None:
        if briefing.baseline is None:
            return
        from oloproof.gate.pairing import reevaluations_needed

        wanted = {key[:3] for key in briefing.selected}
        wanted |= {trial.key[:3] for trial in briefing.run.trials}
        stale = [s for s in reevaluations_needed(self._pairing(briefing)) if s.key[:3] in wanted]

        def evaluate(one: Any) -> None:
            plan = self.plans[one.key[0]]
            with Waiter() as wait:
                judgments = tuple(
                    judgment
                    for evaluator, spec in (*plan.checks, *plan.judges)
                    if spec.criterion in one.criteria and one.recording.error is None
                    for judgment in apply(evaluator, spec, one.case, one.recording, wait, ())
                )
            self.keeper.add(
                Reevaluation(
                    key=one.key,
                    baseline_run=one.baseline_run,
                    baseline_system=one.baseline_system,
                    judgments=judgments,
                )
            )

        self._each(evaluate, stale)

    def _compare_pairs(self, briefing: Briefing) -> None:
        pairs = []
        for arm, baseline in self._pairing(briefing).candidates:
            if baseline is None:
                continue
            done = {
                (one.key, one.judgment.criterion): one.against
                for one in arm.preferences
                if one.judgment.error is None
            }
            for case, trial in arm:
                old = baseline.trials.get(case.key)
                if not trial or not old or trial.recording.error or old.recording.error:
                    continue
                for bound in self.plans[arm.suite.name].pairwise:
                    if done.get((trial.key, bound[1].criterion)) != old.recording:
                        pairs.append((bound, case, trial, old.recording))

        def compare(pair: tuple[Bound, Case, Trial, Recording]) -> None:
            bound, case, trial, against = pair
            judgment = _judge_pair(bound, case, trial.recording, against)
            self.keeper.add(Preference(key=trial.key, against=against, judgment=judgment))
            self.keeper.flush()

        self._each(compare, pairs)

    @property
    def _most_replays(self) -> int:
        if self.terms.settings.confirm is not None:
            return self.terms.settings.confirm
        return DEFAULT_CONFIRM if self._counts_regressions else 0

    @property
    def _counts_regressions(self) -> bool:
        rules = self.terms.policy.rules if self.terms.policy else ()
        return any(rule.kind == "max_regressions" for rule in rules)

    def _confirm(self, briefing: Briefing) -> None:
        """Play each case that seems to have regressed again, until it passes or runs out."""
        from oloproof.gate.regressions import suspects

        # Where the policy counts no regressions, or a shard has none, every pass rate counts.
        policy = self.terms.policy if self._counts_regressions else None
        builder = RunBuilder(briefing.run)
        known = versions(briefing.run.trials)
        while not self.schedule.stop.halted:
            run = builder.build()
            played = collections.Counter(replay.key[:3] for replay in run.replays)
            keys = [
                key
                for key in suspects(policy, self._pairing(briefing, run))
                if played[key[:3]] < self._most_replays and self.plans[key[0]].recordings is None
            ]
            if self.terms.settings.max_cost is not None:
                keys = keys[: self.terms.settings.concurrency]
            jobs = [
                self._job(key, versions=known.get(key[:2], frozenset()))
                for key in keys
                if self.keeper.admit(None, True)
            ]
            if not jobs:
                return
            for job in self.play(jobs):
                if job.trial is None and self.schedule.stop.halted:
                    return
                replay = Replay(trial=_trial_of(job))
                builder.add(replay)
                self.keeper.add(replay)
                self.keeper.flush()

    def _shrink(self, briefing: Briefing) -> None:
        from oloproof.diagnosis.shrink import shrink_targets

        baseline = briefing.baseline or briefing.live_baseline
        policy = None if self.terms.settings.shard else self.terms.policy
        result = result_of(self.project, StoredRun(briefing.run), policy, baseline)
        trials = {trial.key: trial for trial in briefing.run.trials}
        done = {(one.key, one.criterion) for one in briefing.run.shrunk}
        live = {arm.suite.name: arm.system for arm in result.arms if arm.is_baseline}
        targets = shrink_targets(result, self.terms.settings.shrink)
        if result.failure_groups and not targets:
            need = "a failing script of two or more turns, and no simulated user"
            self.schedule.notes[f"nothing was shrunk: that takes {need}"] = None
        for group in targets:
            key = group.example
            if (key, group.criterion) not in done and self.plans[key[0]].recordings is None:
                self._shrink_one(
                    group, trials[key], None if briefing.baseline else live.get(key[0])
                )

    def _shrink_one(self, group: FailureGroup, trial: Trial, baseline: str | None) -> None:
        from oloproof.diagnosis.shrink import shrink

        stop = self.schedule.stop

        def player(system: str) -> Callable[[Case], Trial]:
            def play(case: Case) -> Trial:
                if not self.keeper.admit(None, True, False):
                    self.schedule.notes["shrinking stopped at the cap"] = None
                    raise Halted
                job = self._job((trial.suite, system, *case.key), case)
                list(self.play([job]))
                if stop.halted:
                    raise Halted
                if self.terms.settings.max_cost is not None:
                    self.keeper.add(
                        Usage(cost=application_cost(_trial_of(job), self.terms.settings))
                    )
                return _trial_of(job)

            return play

        case = self._job(trial.key).case
        try:
            shrunk = shrink(case, trial, group, player(trial.system), baseline and player(baseline))  # type: ignore[arg-type]
        except (Halted, OloproofError) as error:
            # Shrinking only explains a result, so its own troubles must not change one.
            if isinstance(problem := stop.error or error, OloproofError):
                self.schedule.notes[f"shrinking stopped: {problem}"] = None
                stop.error = None
            raise Halted from None
        if shrunk is None:
            why = "no shorter script kept failing in the same way"
            self.schedule.notes[f"{case.id} was not shrunk: {why}"] = None
        else:
            self.keeper.add(shrunk)


def _trial_of(job: Job) -> Trial:
    if job.trial is None:
        job.answered(Recording(error="it was skipped, or a fixture failed"))
    assert job.trial is not None
    return job.trial


def _judge_kept(bound: Bound, case: Case, recording: Recording, turn: int | None) -> Judgment:
    declared = recording.conversation.declared_turns if recording.conversation else 0
    others = {*range(1, declared + 1)} - {turn}
    with Waiter() as wait:
        found = next(apply(*bound, case, recording, wait, others), None)
    return found or Judgment(criterion=bound[1].criterion, error="the judge's scope has changed")


def _judge_pair(bound: Bound, case: Case, candidate: Recording, baseline: Recording) -> Judgment:
    from oloproof.evaluators.judges.pairwise import compare

    with Waiter() as wait:
        return compare(*bound, case, candidate, baseline, wait)
