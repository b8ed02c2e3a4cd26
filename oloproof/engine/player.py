"""The side of a run that plays: it makes the jobs, and does the work before and after the plan."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from oloproof.diagnosis.coverage import mutate
from oloproof.engine.coordinator import Briefing, CoordinatorLink, check_priced
from oloproof.engine.job import Job
from oloproof.engine.plan import Bound, Plan, is_finished
from oloproof.engine.results import pair_up, result_of
from oloproof.engine.resume import settled_reevaluations, unfinished_replays, versions
from oloproof.engine.schedule import Schedule
from oloproof.engine.settings import RunRequest
from oloproof.engine.threads import Halted, Stop
from oloproof.evaluators.base import apply
from oloproof.gate.pairing import Pairing
from oloproof.model.case import Case, Judgment, Recording, Trial, TrialKey
from oloproof.model.diagnosis import FailureGroup
from oloproof.model.entries import RunBuilder
from oloproof.model.errors import OloproofError
from oloproof.model.run import Preference, Reevaluation, Replay, Run
from oloproof.model.spec import PAIR
from oloproof.model.words import count
from oloproof.privacy import without_keys
from oloproof.providers import Models
from oloproof.store.project import Project, StoredRun
from oloproof.systems.waiter import Waiter

if TYPE_CHECKING:
    from oloproof.reuse.run import Recorders

# The side of a run that plays: its plans, models and schedule, and the making of its jobs.

T = TypeVar("T")
R = TypeVar("R")

PlayAgain = Callable[[list[Job]], Iterable[Job]]
"""A front end's way to take jobs outside the plan through their lifecycle, with fresh fixtures."""


class Player:
    """There is one in each process that has the application and the evaluators."""

    def __init__(
        self,
        project: Project,
        request: RunRequest,
        coordinator: CoordinatorLink,
        stop: Stop,
        *,
        judge: str | None,
        cache: bool,
        check_keys: bool = True,
    ) -> None:
        self.project = project
        self.request = request
        self.coordinator = coordinator
        self.stop = stop
        self.plans: dict[str, Plan] = {}
        """By suite."""
        self.schedule = Schedule(request.settings, stop)
        self.models = Models(
            judge,
            project.store if cache else None,
            check_keys=check_keys,
            prices=request.settings.prices,
            redact=request.settings.redact,
            on_usage=coordinator.add,
        )
        self._recorders: Recorders | None = None
        earlier = request.earlier.trials if request.earlier else ()
        self._earlier = {trial.key: trial for trial in earlier}
        self._versions = versions(earlier)
        self._cases: dict[str, dict[tuple[str, int], Case]] = {}

    def listening(self) -> contextlib.AbstractContextManager[object]:
        """Enter this before any job is made. It does nothing unless the run records or reuses."""
        settings = self.request.settings
        if not (settings.record or settings.reuses):
            return contextlib.nullcontext()
        from oloproof.reuse.run import Recorders

        self._recorders = Recorders(
            self.coordinator.add, record=settings.record, offline=settings.offline
        )
        return self._recorders.listener

    def load_replies(self) -> None:
        """Fetch the baseline's replies, once the run is open and before anything is played."""
        if self._recorders is not None:
            with contextlib.suppress(Halted):
                briefing = self.coordinator.briefing()
                info = briefing.run.info
                self._recorders.begin(info.ignore, self.pairing(briefing) if info.reuses else None)

    def add_plan(self, plan: Plan) -> None:
        """Take a suite on, once its evaluators have chosen their models."""
        if self.request.settings.max_cost is not None:
            check_priced(self.models.unpriced())
        self.plans[plan.suite.name] = plan

    def planned_job(self, plan: Plan, system: str, case: Case, node_id: str | None = None) -> Job:
        """The job of a planned trial, with what the run being resumed has of it."""
        job = Job(plan, system, case, self.coordinator, node_id, recorders=self._recorders)
        if self._earlier:
            job.versions = self._versions.get((plan.suite.name, system), job.versions)
            if stored := self._earlier.get(job.key):
                job.take_over(stored)
        return job

    def extra_job(self, key: TrialKey, case: Case | None = None, **fields: Any) -> Job:
        """A job outside the plan, for a planned trial's own case or for another form of it."""
        case = copy.deepcopy(case or self.case(key))
        plan = self.plans[key[0]]
        return Job(plan, key[1], case, self.coordinator, recorders=self._recorders, **fields)

    def case(self, key: TrialKey) -> Case:
        suite = self.plans[key[0]].suite
        if suite.name not in self._cases:
            self._cases[suite.name] = {case.key: case for case in suite.cases}
        return self._cases[suite.name][key[2:]]

    def admit(self, job: Job) -> bool:
        """Whether a job is still wanted. One outside the plan was admitted as it was made."""
        if not (self.request.is_limited and job.is_planned):
            return True
        return self.coordinator.admit(job.key, job.needs_adapter)

    def note(self, text: str) -> None:
        """Have the run's summary say this, once."""
        self.schedule.notes[text] = None

    def pairing(self, briefing: Briefing, run: Run | None = None) -> Pairing:
        run = run or briefing.run
        baseline = briefing.baseline or briefing.live_baseline
        return pair_up(run.arms(), baseline, self.request.policy, run.info)

    def each(self, function: Callable[[T], R], items: Sequence[T], needed: bool = True) -> list[R]:
        """Apply a function that may call models, concurrently and within the cost cap.

        At the cap, work that is `needed` raises `Halted`, and other work gives what it has so far.
        """
        settings = self.request.settings
        if settings.max_cost is None:
            return self.schedule.map(function, items)
        results: list[R] = []
        while len(results) < len(items) and self.coordinator.admit(None, False, needed):
            done = len(results)
            results += self.schedule.map(function, items[done : done + settings.width])
        if needed and len(results) < len(items):
            raise Halted
        return results

    def close(self) -> tuple[str, ...]:
        """Stop playing, and give the notes for the run."""
        self.schedule.close()
        self.models.close()
        return *self.schedule.notes, *self.models.notes


# The work before and after the planned trials, which needs the evaluators or the application.
# Before them, a resumed system's version is read, and judges and a stored baseline are brought up
# to date. After them, pairs are judged, regressions are confirmed, failures are shrunk, and the
# checks are tried on spoiled conversations. One playing process does all this, on the main thread,
# from a briefing by the coordinator.


def before_the_plan(player: Player, play: PlayAgain) -> None:
    with contextlib.suppress(Halted):
        briefing = player.coordinator.briefing()
        _check_versions(player, play, briefing)
        _measure_judges(player, briefing)
        _reevaluate_baseline(player, briefing)
    player.coordinator.prepared()


def after_the_plan(player: Player, play: PlayAgain) -> None:
    """Each step is briefed anew, since it builds on the one before."""
    brief = player.coordinator.briefing
    with contextlib.suppress(Halted):
        if any(plan.pairwise for plan in player.plans.values()):
            _compare_pairs(player, brief())
        if player.request.most_replays:
            _confirm(player, play, brief())
        if player.request.settings.shrink and player.request.settings.offline:
            player.note("nothing was shrunk: a shorter script needs live calls")
        elif player.request.settings.shrink and not player.stop.halted:
            _shrink_failures(player, play, brief())
    # A cap ends the steps above, but the code checks here cost nothing.
    if player.request.settings.mutate and not player.stop.halted:
        with contextlib.suppress(Halted):
            _mutate(player, brief())


def _check_versions(player: Player, play: PlayAgain, briefing: Briefing) -> None:
    """A system with nothing left to play would otherwise never show that it has changed."""
    trials = {trial.key: trial for trial in briefing.run.trials}
    playing = {key[:2] for key in briefing.selected if key not in trials}
    examples = {key[:2]: key for key, trial in trials.items() if trial.recording.version}
    jobs = [
        player.extra_job(examples[arm], versions=known, only_version=True)
        for arm, known in versions(trials.values()).items()
        if arm in examples and arm not in playing and player.plans[arm[0]].recordings is None
    ]
    for job in play(jobs):
        if job.trial is not None:
            player.stop.fail(
                OloproofError(
                    f'cannot resume: the version of system "{job.system}" cannot be read, '
                    f"since its adapter failed with {job.trial.recording.error}"
                )
            )


class _Replayer:
    """Makes and plays a run's replays. Each is stored as it goes, as a planned trial is."""

    def __init__(self, player: Player, play: PlayAgain, run: Run) -> None:
        self._player = player
        self._play = play
        self._versions = versions(run.trials)
        self._last_numbers: collections.Counter[TrialKey] = collections.Counter()
        for one in (*run.replays, *run.shrink_plays):
            self._last_numbers[one.key] = max(self._last_numbers[one.key], one.number or 0)

    def job(
        self,
        key: TrialKey,
        stored: Replay | None = None,
        shorter: Case | None = None,
        *,
        reuses: bool = False,
    ) -> Job:
        """A new replay, or the rest of a stored one. It is live unless it `reuses`."""
        if stored is not None and stored.trial.reuse is not None:
            reuses = stored.trial.reuse.reused_calls > 0
        if stored is None:
            self._last_numbers[key] += 1
        job = self._player.extra_job(
            key,
            shorter,
            replay=stored.number if stored else self._last_numbers[key],
            is_shortened=shorter is not None,
            reuses=reuses,
            versions=self._versions.get(key[:2], frozenset()),
        )
        if stored is not None:
            job.take_over(stored.trial)
        return job

    def play(self, jobs: list[Job]) -> Iterator[Replay]:
        """Raises `Halted` at a cap. Under one, a batch is paid for before the next is admitted."""
        player = self._player
        settings = player.request.settings
        size = settings.concurrency if settings.is_capped else len(jobs) or 1
        for start in range(0, len(jobs), size):
            batch = jobs[start : start + size]
            admitted = [
                job
                for job in batch
                if player.coordinator.admit(None, job.needs_adapter, not job.is_shortened)
            ]
            for job in self._play(admitted):
                if player.stop.halted:
                    raise Halted
                if job.trial is None:
                    job.answered(
                        Recording(error="it was skipped, or a fixture failed", skipped=True)
                    )
                assert job.trial is not None
                job.secure()
                yield Replay(trial=job.trial, number=job.replay)
            if player.stop.halted or len(admitted) < len(batch):
                raise Halted


def _confirm(player: Player, play: PlayAgain, briefing: Briefing) -> None:
    """Play each case that seems to have regressed again, until it passes or runs out."""
    from oloproof.gate.regressions import suspects

    request = player.request
    # Where the policy counts no regressions, or a shard has none, every pass rate counts.
    policy = request.policy if request.counts_regressions else None
    replayer = _Replayer(player, play, briefing.run)
    builder = RunBuilder(briefing.run)
    played = collections.Counter(replay.key[:3] for replay in briefing.run.replays)
    jobs = [replayer.job(one.key, one) for one in unfinished_replays(briefing.run)]
    while True:
        builder.extend(replayer.play(jobs))
        # Pairing takes time in proportion to the run, so it is done once for a whole round.
        jobs = [
            replayer.job(key, reuses=reuses)
            for key, reuses in suspects(policy, player.pairing(briefing, builder.build())).items()
            if played[key[:3]] < request.most_replays
            and player.plans[key[0]].recordings is None
            and (reuses or not request.settings.offline)
        ]
        if not jobs:
            return
        played.update(job.key[:3] for job in jobs)


def _shrink_failures(player: Player, play: PlayAgain, briefing: Briefing) -> None:
    from oloproof.diagnosis.shrink import shrink_targets

    run = briefing.run
    baseline = briefing.baseline or briefing.live_baseline
    result = result_of(player.project, StoredRun(run), player.request.policy, baseline)
    trials = {trial.key: trial for trial in run.trials}
    done = {(one.key, one.criterion) for one in run.shrunk}
    live = {arm.suite.name: arm.system for arm in result.arms if arm.is_baseline}
    targets = shrink_targets(result, player.request.settings.shrink)
    if result.failure_groups and not targets:
        need = "a failing script of two or more turns, and no simulated user"
        player.note(f"nothing was shrunk: that takes {need}")
    scripts = _ShorterScripts(player, _Replayer(player, play, run), run.shrink_plays)
    for group in targets:
        key = group.example
        if (key, group.criterion) not in done and player.plans[key[0]].recordings is None:
            system = None if briefing.baseline else live.get(key[0])
            _shrink_one(player, scripts, group, trials[key], system)


class _ShorterScripts:
    """Plays the scripts that shrinking tries.

    The search makes the same choices from the same results. So a resume retraces it with the
    stored plays, in their order, and pays only from where they end.
    """

    def __init__(self, player: Player, replayer: _Replayer, stored: Iterable[Replay]) -> None:
        self._player = player
        self._replayer = replayer
        self._stored: dict[tuple[TrialKey, str | None], list[Replay]] = {}
        for one in stored:
            self._stored.setdefault((one.key, one.shorter_script), []).append(one)

    def play(self, suite: str, system: str, case: Case) -> Trial:
        key = (suite, system, *case.key)
        waiting = self._stored.get((key, case.content_digest))
        stored = waiting.pop(0) if waiting else None
        if stored and is_finished(self._player.plans[suite].suite, stored.trial):
            return stored.trial
        (replay,) = self._replayer.play([self._replayer.job(key, stored, case)])
        return replay.trial


def _shrink_one(
    player: Player,
    scripts: _ShorterScripts,
    group: FailureGroup,
    trial: Trial,
    baseline: str | None,
) -> None:
    from oloproof.diagnosis.shrink import shrink

    case = player.case(trial.key)
    play = functools.partial(scripts.play, trial.suite, trial.system)
    play_baseline = functools.partial(scripts.play, trial.suite, baseline) if baseline else None
    try:
        shrunk = shrink(case, trial, group, play, play_baseline)
    except (Halted, OloproofError) as error:
        # Shrinking only explains a result, so its own troubles must not change one.
        if isinstance(problem := player.stop.error or error, OloproofError):
            player.note(f"shrinking stopped: {problem}")
            player.stop.error = None
        raise Halted from None
    if shrunk is None:
        player.note(f"{case.id} was not shrunk: no shorter script kept failing in the same way")
    else:
        player.coordinator.add(shrunk)


# The rest evaluates conversations that are stored already: kept labels', a baseline's, and pairs.


def _mutate(player: Player, briefing: Briefing) -> None:
    """Spoil the conversations that passed, and see whether the checks notice."""
    settings = player.request.settings
    paying = None if settings.max_cost is None else functools.partial(player.each, needed=False)
    for arm in briefing.run.arms():
        if arm.trials and arm.system != briefing.live_baseline:
            plan = player.plans[arm.suite.name]
            evaluators = (*plan.checks, *plan.judges)
            player.coordinator.add(mutate(arm, evaluators, paying, settings.shard))


def _measure_judges(player: Player, briefing: Briefing) -> None:
    """Measure each judge that has no validation record on the labels that were kept."""
    # A measurement in which calls failed is made again on a resume.
    measured = {one.fingerprint for one in briefing.run.validations if not one.left_out}
    for suite in briefing.run.suites:
        plan = player.plans[suite.name]
        for bound in (*plan.checks, *plan.judges, *plan.pairwise):
            if bound[1].is_judge and bound[1].fingerprint not in measured:
                measured.add(bound[1].fingerprint)
                _measure_judge(player, bound)


def _measure_judge(player: Player, bound: Bound) -> None:
    from oloproof.labelling.kept import measure_kept

    spec = bound[1]
    before = player.models.usage
    asked: list[object] = []

    def judge_all(items: Sequence[tuple[Any, Any, Any]]) -> list[Judgment]:
        asked.extend(items)
        judge = _judge_pair if spec.scope == PAIR else _judge_kept
        return player.each(lambda item: judge(bound, *item), items)

    if (record := measure_kept(player.project.root, spec, judge_all)) is None:
        return
    player.coordinator.add(record)
    if record.left_out:
        player.note(record.left_out)
    after = player.models.usage
    spent = [
        count(after.calls - before.calls, "call"),
        count(after.cache_hits - before.cache_hits, "cache hit"),
    ]
    if after.cost > before.cost:
        spent.append(f"cost {after.cost - before.cost:.4g}")
    note = f'judge "{spec.criterion}" was measured on {count(len(asked), "kept transcript")}'
    player.note(f"{note}: {', '.join(spent)}")


def _reevaluate_baseline(player: Player, briefing: Briefing) -> None:
    """Apply today's code checks, and any edited judge, to a stored baseline's conversations."""
    if briefing.baseline is None:
        return
    from oloproof.gate.pairing import reevaluations_needed

    wanted = {key[:3] for key in briefing.selected}
    wanted |= {trial.key[:3] for trial in briefing.run.trials}
    run = attrs.evolve(briefing.run, reevaluations=settled_reevaluations(briefing.run))
    stale = [s for s in reevaluations_needed(player.pairing(briefing, run)) if s.key[:3] in wanted]

    # The run's own rows have their keys masked, and an evaluator is to see them as they are.
    originals = {
        kept.content_digest: case
        for plan in player.plans.values()
        for case, kept in zip(plan.suite.cases, without_keys(plan.suite).cases, strict=True)
        if kept is not case
    }

    def evaluate(one: Any) -> None:
        plan = player.plans[one.key[0]]
        case = originals.get(one.case.content_digest, one.case) if originals else one.case
        with Waiter() as wait:
            judgments = tuple(
                judgment
                for evaluator, spec in (*plan.checks, *plan.judges)
                if spec.criterion in one.criteria and one.recording.error is None
                for judgment in apply(evaluator, spec, case, one.recording, wait, ())
            )
        player.coordinator.add(
            Reevaluation(
                key=one.key,
                baseline_run=one.baseline_run,
                baseline_system=one.baseline_system,
                judgments=judgments,
            )
        )

    player.each(evaluate, stale)


def _compare_pairs(player: Player, briefing: Briefing) -> None:
    """Ask each pairwise judge about every pair on which it has no verdict yet."""
    pairs = []
    for arm, baseline in player.pairing(briefing).candidates:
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
            for bound in player.plans[arm.suite.name].pairwise:
                if done.get((trial.key, bound[1].criterion)) != old.recording:
                    pairs.append((bound, case, trial, old.recording))

    def compare(pair: tuple[Bound, Case, Trial, Recording]) -> None:
        bound, case, trial, against = pair
        judgment = _judge_pair(bound, case, trial.recording, against)
        player.coordinator.add(Preference(key=trial.key, against=against, judgment=judgment))
        player.coordinator.flush()

    player.each(compare, pairs)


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
