"""The work before and after the planned trials, which needs the evaluators or the application.

Before them, a resumed system's version is read, and judges and a stored baseline are brought up to
date. After them, pairs are judged, regressions are confirmed, failures are shrunk, and the checks
are tried on spoiled conversations. One playing process does all this, on its main thread.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from oloproof.diagnosis.mutation import mutate
from oloproof.engine.job import Job
from oloproof.engine.plan import Bound, is_finished
from oloproof.engine.player import Player
from oloproof.engine.results import result_of
from oloproof.engine.resume import settled_reevaluations, unfinished_replays, versions
from oloproof.engine.threads import Halted
from oloproof.evaluators.base import apply
from oloproof.model.case import Case, Judgment, Recording, Trial, TrialKey
from oloproof.model.entries import RunBuilder
from oloproof.model.errors import OloproofError
from oloproof.model.run import Preference, Reevaluation, Replay
from oloproof.model.spec import PAIR, EvaluatorSpec
from oloproof.model.words import count
from oloproof.privacy import without_keys
from oloproof.store.project import StoredRun
from oloproof.systems.waiter import Waiter

if TYPE_CHECKING:
    from oloproof.gate.pairing import Stale

T = TypeVar("T")
R = TypeVar("R")

PlayAgain = Callable[[list[Job]], Iterable[Job]]
"""A front end's way to take jobs outside the plan through their lifecycle, with fresh fixtures."""

_SKIPPED = Recording(error="it was skipped, or a fixture failed", skipped=True)


def before_the_plan(player: Player, play: PlayAgain) -> None:
    with contextlib.suppress(Halted):
        work = _ExtraWork(player, play)
        work.check_versions()
        work.measure_judges()
        work.reevaluate_baseline()
    player.coordinator.prepared()


def after_the_plan(player: Player, play: PlayAgain) -> None:
    """Each step is briefed anew, since it builds on the one before."""
    settings = player.request.settings
    with contextlib.suppress(Halted):
        if any(plan.pairwise for plan in player.plans.values()):
            _ExtraWork(player, play).compare_pairs()
        if player.request.most_replays:
            _ExtraWork(player, play).confirm()
        if settings.shrink and settings.offline:
            player.note("nothing was shrunk: a shorter script needs live calls")
        elif settings.shrink and not player.stop.halted:
            _ExtraWork(player, play).shrink_failures()
    # A cap ends the steps above, but the code checks here cost nothing.
    if settings.mutate and not player.stop.halted:
        with contextlib.suppress(Halted):
            _ExtraWork(player, play).mutate()


class _ExtraWork:
    """The work outside the plan, on the run as it stands now. At a cap, it raises `Halted`."""

    def __init__(self, player: Player, play: PlayAgain) -> None:
        self._player = player
        self._play = play
        self._plans = player.plans
        self._coordinator = player.coordinator
        self._policy = player.request.policy
        self._settings = player.request.settings
        self._briefing = player.coordinator.briefing()
        self._run = run = self._briefing.run
        self._versions = versions(run.trials)
        self._last_numbers: collections.Counter[TrialKey] = collections.Counter()
        for one in (*run.replays, *run.shrink_plays):
            self._last_numbers[one.key] = max(self._last_numbers[one.key], one.number or 0)

    def check_versions(self) -> None:
        """A system with nothing left to play would otherwise never show that it has changed."""
        trials = {trial.key: trial for trial in self._run.trials}
        playing = {key[:2] for key in self._briefing.selected if key not in trials}
        examples = {key[:2]: key for key, trial in trials.items() if trial.recording.version}
        jobs = [
            self._job(key, only_version=True)
            for arm, key in examples.items()
            if arm not in playing and self._can_play(key)
        ]
        for job in self._play(jobs):
            if job.trial is not None:
                problem = f'cannot resume: the version of system "{job.system}" cannot be read'
                why = f"since its adapter failed with {job.trial.recording.error}"
                self._player.stop.fail(OloproofError(f"{problem}, {why}"))

    def confirm(self) -> None:
        """Play each case that seems to have regressed again, until it passes or runs out."""
        from oloproof.gate.regressions import suspects

        request = self._player.request
        # Where the policy counts no regressions, or a shard has none, every pass rate counts.
        policy = self._policy if request.counts_regressions else None
        builder = RunBuilder(self._run)
        played = collections.Counter(replay.key[:3] for replay in self._run.replays)
        jobs = [self._replay_job(one.key, one) for one in unfinished_replays(self._run)]
        while True:
            builder.extend(self._replay(jobs))
            # Pairing takes time in proportion to the run, so it is done once for a whole round.
            pairing = attrs.evolve(self._briefing, run=builder.build()).pairing(self._policy)
            jobs = [
                self._replay_job(key, reuses=reuses)
                for key, reuses in suspects(policy, pairing).items()
                if played[key[:3]] < request.most_replays
                and self._can_play(key)
                and (reuses or not self._settings.offline)
            ]
            if not jobs:
                return
            played.update(job.key[:3] for job in jobs)

    def shrink_failures(self) -> None:
        """Look for the shortest script that shows each of the largest causes.

        The search makes the same choices from the same results. So a resume retraces it with the
        stored plays, in their order, and pays only from where they end.
        """
        from oloproof.diagnosis.shrink import shrink, shrink_targets

        player = self._player
        stored_plays = collections.defaultdict(list)
        for one in self._run.shrink_plays:
            stored_plays[one.key, one.shorter_script].append(one)

        def play(suite: str, system: str, case: Case) -> Trial:
            key = (suite, system, *case.key)
            waiting = stored_plays[key, case.content_digest]
            stored = waiting.pop(0) if waiting else None
            if stored and is_finished(self._plans[suite].suite, stored.trial):
                return stored.trial
            (replay,) = self._replay([self._replay_job(key, stored, case)])
            return replay.trial

        baseline = self._briefing.baseline
        against = baseline or self._briefing.live_baseline
        result = result_of(player.project, StoredRun(self._run), self._policy, against)
        targets = shrink_targets(result, self._settings.shrink)
        if result.failure_groups and not targets:
            need = "a failing script of two or more turns, and no simulated user"
            player.note(f"nothing was shrunk: that takes {need}")
        trials = {trial.key: trial for trial in self._run.trials}
        done = {(one.key, one.criterion) for one in self._run.shrunk}
        live_baselines = {
            arm.suite.name: functools.partial(play, arm.suite.name, arm.system)
            for arm in result.arms
            if arm.is_baseline and baseline is None
        }
        for group in targets:
            key = group.example
            if (key, group.criterion) in done or not self._can_play(key):
                continue
            plays = functools.partial(play, *key[:2]), live_baselines.get(key[0])
            try:
                shrunk = shrink(self._case(key), trials[key], group, *plays)
            except (Halted, OloproofError) as error:
                # Shrinking only explains a result, so its own troubles must not change one.
                if isinstance(problem := player.stop.error or error, OloproofError):
                    player.note(f"shrinking stopped: {problem}")
                    player.stop.error = None
                raise Halted from None
            if shrunk is None:
                why = "no shorter script kept failing in the same way"
                player.note(f"{key[2]} was not shrunk: {why}")
            else:
                self._coordinator.add(shrunk)

    def _can_play(self, key: TrialKey) -> bool:
        return self._plans[key[0]].recordings is None

    @functools.cached_property
    def _cases(self) -> dict[tuple[str, str, int], Case]:
        return {(name, *c.key): c for name, plan in self._plans.items() for c in plan.suite.cases}

    def _case(self, key: TrialKey) -> Case:
        return self._cases[key[0], key[2], key[3]]

    def _job(self, key: TrialKey, case: Case | None = None, **fields: Any) -> Job:
        """A job for a planned trial's own case, or for another form of it."""
        case = copy.deepcopy(case or self._case(key))
        job = Job(self._plans[key[0]], key[1], case, self._coordinator, **fields)
        job.recorders = self._player.recorders
        job.versions = self._versions.get(key[:2], job.versions)
        return job

    def _replay_job(
        self,
        key: TrialKey,
        stored: Replay | None = None,
        shorter: Case | None = None,
        *,
        reuses: bool = False,
    ) -> Job:
        """A new replay, or the rest of a stored one. It is live unless it `reuses`."""
        job = self._job(key, shorter, is_shortened=shorter is not None, reuses=reuses)
        if stored is None:
            self._last_numbers[key] += 1
            job.replay = self._last_numbers[key]
        else:
            job.replay = stored.number
            job.reuses = stored.trial.reuse is not None and stored.trial.reuse.reused_calls > 0
            job.take_over(stored.trial)
        return job

    def _replay(self, jobs: list[Job]) -> Iterator[Replay]:
        """Play and store replays. Under a cap, a batch is paid for before the next is admitted."""
        stop = self._player.stop
        admit = self._coordinator.admit
        size = self._settings.concurrency if self._settings.is_capped else len(jobs) or 1
        for start in range(0, len(jobs), size):
            batch = jobs[start : start + size]
            wanted = [job for job in batch if admit(None, job.needs_adapter, not job.is_shortened)]
            for job in self._play(wanted):
                if stop.halted:
                    raise Halted
                if job.trial is None:
                    job.answered(_SKIPPED)
                assert job.trial is not None
                job.secure()
                yield Replay(trial=job.trial, number=job.replay)
            if stop.halted or len(wanted) < len(batch):
                raise Halted

    # The rest evaluates conversations that are stored already, and plays none.

    def mutate(self) -> None:
        """Spoil the conversations that passed, and see whether the checks notice."""
        pays = self._settings.max_cost is not None
        paying = functools.partial(self._each, needed=False) if pays else None
        for arm in self._run.arms():
            if arm.trials and arm.system != self._briefing.live_baseline:
                evaluators = self._plans[arm.suite.name].evaluators
                self._coordinator.add(mutate(arm, evaluators, paying, self._settings.shard))

    def measure_judges(self) -> None:
        """Measure each judge that has no validation record on the labels that were kept."""
        # A measurement in which calls failed is made again on a resume.
        measured = {one.fingerprint for one in self._run.validations if not one.left_out}
        for suite in self._run.suites:
            plan = self._plans[suite.name]
            for evaluator, spec in (*plan.evaluators, *plan.pairwise):
                if spec.is_judge and spec.fingerprint not in measured:
                    measured.add(spec.fingerprint)
                    self._measure_judge(evaluator, spec)

    def _measure_judge(self, evaluator: Any, spec: EvaluatorSpec) -> None:
        from oloproof.labelling.kept import measure_kept

        player = self._player
        before = player.models.usage
        asked: list[object] = []

        def judge_all(items: Sequence[tuple[Any, Any, Any]]) -> list[Judgment]:
            asked.extend(items)
            judge = _judge_pair if spec.scope == PAIR else _judge_kept
            return self._each(lambda item: judge((evaluator, spec), *item), items)

        if (record := measure_kept(player.project.root, spec, judge_all)) is None:
            return
        self._coordinator.add(record)
        if record.left_out:
            player.note(record.left_out)
        after = player.models.usage
        calls = count(after.calls - before.calls, "call")
        hits = count(after.cache_hits - before.cache_hits, "cache hit")
        cost = f", cost {after.cost - before.cost:.4g}" if after.cost > before.cost else ""
        kept = count(len(asked), "kept transcript")
        player.note(f'judge "{spec.criterion}" was measured on {kept}: {calls}, {hits}{cost}')

    def reevaluate_baseline(self) -> None:
        """Apply today's code checks, and any edited judge, to a stored baseline's conversations."""
        if self._briefing.baseline is None:
            return
        from oloproof.gate.pairing import reevaluations_needed

        wanted = {key[:3] for key in self._briefing.selected}
        wanted |= {trial.key[:3] for trial in self._run.trials}
        run = attrs.evolve(self._run, reevaluations=settled_reevaluations(self._run))
        pairing = attrs.evolve(self._briefing, run=run).pairing(self._policy)

        # The run's own rows have their keys masked, and an evaluator is to see them as they are.
        originals = {
            kept.content_digest: case
            for plan in self._plans.values()
            for case, kept in zip(plan.suite.cases, without_keys(plan.suite).cases, strict=True)
            if kept is not case
        }

        def evaluate(one: Stale) -> None:
            case = originals.get(one.case.content_digest, one.case) if originals else one.case
            with Waiter() as wait:
                judgments = tuple(
                    judgment
                    for evaluator, spec in self._plans[one.key[0]].evaluators
                    if spec.criterion in one.criteria and one.recording.error is None
                    for judgment in apply(evaluator, spec, case, one.recording, wait, ())
                )
            self._coordinator.add(
                Reevaluation(
                    key=one.key,
                    baseline_run=one.baseline_run,
                    baseline_system=one.baseline_system,
                    judgments=judgments,
                )
            )

        self._each(evaluate, [s for s in reevaluations_needed(pairing) if s.key[:3] in wanted])

    def compare_pairs(self) -> None:
        """Ask each pairwise judge about every pair on which it has no verdict yet."""
        pairs = []
        for arm, baseline in self._briefing.pairing(self._policy).candidates:
            if baseline is None:
                continue
            old_inputs = {case.key: case.input for case in baseline.suite.cases}
            done = {
                (one.key, one.judgment.criterion): one.against
                for one in arm.preferences
                if one.judgment.error is None
            }
            for case, trial in arm:
                old = baseline.trials.get(case.key)
                if not trial or not old or trial.recording.error or old.recording.error:
                    continue
                if case.input != old_inputs[case.key]:
                    continue  # The two conversations answer different questions.
                for bound in self._plans[arm.suite.name].pairwise:
                    if done.get((trial.key, bound[1].criterion)) != old.recording:
                        pairs.append((bound, case, trial, old.recording))

        def compare(pair: tuple[Bound, Case, Trial, Recording]) -> None:
            bound, case, trial, against = pair
            judgment = _judge_pair(bound, case, trial.recording, against)
            self._coordinator.add(Preference(key=trial.key, against=against, judgment=judgment))
            self._coordinator.flush()

        self._each(compare, pairs)

    def _each(self, function: Callable[[T], R], items: Sequence[T], needed: bool = True) -> list[R]:
        """Apply a function that may call models, concurrently and within the cost cap.

        At the cap, work that is not `needed` gives what it has so far.
        """
        size = len(items) if self._settings.max_cost is None else self._settings.width
        results: list[R] = []
        while len(results) < len(items) and self._coordinator.admit(None, False, needed):
            done = len(results)
            results += self._player.schedule.map(function, items[done : done + size])
        if needed and len(results) < len(items):
            raise Halted
        return results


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
