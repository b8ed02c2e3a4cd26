"""The one coordinator of a run: it checks the plan, keeps the entries, and says what may start.

It lives in the process that decides, under pytest and in the SDK alike. Jobs are played there or,
under xdist, in workers that reach it through a `CoordinatorLink`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

import attrs

from oloproof.engine.interpreter import never_exiting_with_zero
from oloproof.engine.job import Sink
from oloproof.engine.journal import Batch, Journal, Outbox, new_info
from oloproof.engine.results import known_labels, pair_up
from oloproof.engine.resume import check_resumable
from oloproof.engine.settings import RunRequest, Settings
from oloproof.engine.threads import Stop
from oloproof.gate.account import strict_bodies
from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import Policy, Rule
from oloproof.gate.targets import find_targets
from oloproof.messages.usage import cost_of, replies_in, with_listed_prices
from oloproof.model.calls import Usage
from oloproof.model.case import Recording, Trial, TrialKey
from oloproof.model.entries import Entry, Finished, RunBuilder, SecondPlay
from oloproof.model.errors import OloproofError, SetupError, Unavailable
from oloproof.model.run import Fault, Replay, Run, Status, Suite
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.words import count, some
from oloproof.privacy import Masker, mask_keys, without_keys
from oloproof.store.labels import read_validations
from oloproof.store.project import Project, StoredRun, read_revision

if TYPE_CHECKING:
    from oloproof.gate.stopping import EarlyStop

_MOST_NAMED = 20
_IGNORE_IS_FIXED = (
    "reuse: in oloproof.yaml differs from the baseline's, which is the one that applies; "
    "record the baseline again to change it"
)
_SHRINKING_CAPPED = "shrinking stopped at the cap; resume the run to go on with it"


@attrs.frozen(kw_only=True)
class Briefing:
    """The run so far, for the work before and after the plan. It is plain data, for xdist."""

    run: Run
    baseline: StoredRun | None
    live_baseline: str | None
    selected: tuple[TrialKey, ...]


class CoordinatorLink(Sink, Protocol):
    """The coordinator as a process that plays sees it: itself, or a worker's channel to it."""

    def admit(self, key: TrialKey | None, plays: bool, needed: bool = True) -> bool: ...

    def briefing(self) -> Briefing: ...

    def prepared(self) -> None: ...


class Coordinator:
    """Call `check`, `open` and `close` in that order. Any thread may add, flush and admit."""

    def __init__(
        self, project: Project, request: RunRequest, stop: Stop, journal: Journal | None = None
    ) -> None:
        self.project = project
        self.request = request
        self.stop = stop
        self.baseline: StoredRun | str | None = None
        """A stored run, or the name of one of this run's systems."""
        self.is_open = False
        self._journal = journal or Journal(project)
        self._outbox = Outbox(self._keep, project.root, stop)
        self._exit_guard = contextlib.ExitStack()
        self._budget = _Budget(request.settings)
        self._selected: set[TrialKey] = set()
        self._admitted: set[TrialKey] = set()
        self._capped: str | None = None
        self._shrinking_capped = False
        self._early: EarlyStop | None = None
        self._finished: list[TrialKey] = []
        """The trials that finished before early stopping could begin."""

    def check(
        self, suites: Sequence[Suite], baseline: StoredRun | str | None
    ) -> set[tuple[str, str]]:
        """Refuse, before anything is paid for, a plan that the gate could not decide on.

        Gives the suites and systems whose failed asserts are ordinary failures under the policy.
        """
        policy = self.request.policy
        earlier = self.request.earlier
        if earlier and isinstance(baseline, StoredRun) and baseline.run.id == earlier.id:
            raise SetupError(
                f"the baseline is the run being resumed, {earlier.id}; give the baseline's id"
            )
        self.baseline = baseline
        source = self._source_of_replies()
        info = new_info(redact=self.request.settings.redact, reuses=source.id if source else None)
        pairing = self._pairing(Run(info=info, suites=tuple(suites)))
        if source is not None:
            from oloproof.reuse.run import check_recording

            check_recording(source)
        targets = find_targets(policy or Policy(), pairing)
        read_validations(self.project.root)
        return strict_bodies(policy, pairing, targets) if policy else set()

    def _source_of_replies(self) -> Run | None:
        """The run whose replies this one reuses."""
        if not self.request.settings.reuses:
            return None
        if not isinstance(self.baseline, StoredRun):
            raise SetupError(
                "reuse and offline take their replies from a stored baseline; make one with "
                "--oloproof-record, and name it with --oloproof-baseline=RUN or BUNDLE (baseline=)"
            )
        return self.baseline.run

    def open(
        self,
        suites: Sequence[Suite],
        selected: Collection[TrialKey],
        passed_over: tuple[str, ...] = (),
    ) -> None:
        """Store the run. `selected` has the trials that this session is to play or evaluate."""
        earlier = self.request.earlier
        run = self._planned(tuple(map(without_keys, suites)), passed_over)
        rules = self.request.policy.rules if self.request.policy else ()
        self._selected = set(selected)
        self._info = run.info
        self._builder = RunBuilder(run)
        try:
            compares = any(rule.needs_baseline for rule in rules)
            self._journal.open(run, resumed=earlier is not None, blocked=compares)
        except BaseException:
            self._journal.close()
            raise
        self.is_open = True
        self._exit_guard.enter_context(never_exiting_with_zero())
        self._outbox.open()
        # Version 1 of the store kept a run's first fault outside its entries.
        if earlier is not None and earlier.info.fault is not None and not earlier.faults:
            self.add(Fault(earlier.info.fault))

    def _planned(self, suites: tuple[Suite, ...], passed_over: tuple[str, ...]) -> Run:
        settings = self.request.settings
        earlier = self.request.earlier
        stopping = self.request.stopping(suites)
        revision = read_revision(self.project.root)
        source = self._source_of_replies()
        reuses = source.id if source else None
        if earlier is None:
            ignore = settings.ignore if settings.record else ()
            # A change must not be able to widen the match by which it is itself gated.
            is_overruled = source is not None and source.info.ignore != settings.ignore
            info = new_info(
                has_tapes=settings.record,
                reuses=reuses,
                ignore=source.info.ignore if source else ignore,
                notes=(_IGNORE_IS_FIXED,) if is_overruled else (),
                baseline=self.baseline if isinstance(self.baseline, str) else None,
                shard=settings.shard,
                stopping=stopping,
                prices=settings.prices,
                redact=settings.redact,
                revision=revision,
                passed_over=passed_over,
            )
            return Run(info=info, suites=suites)
        check_resumable(earlier, suites, settings.shard, self.project.root)
        if (earlier.info.has_tapes, earlier.info.reuses) != (settings.record, reuses):
            had = ["--oloproof-record"] if earlier.info.has_tapes else []
            if earlier.info.reuses:
                had.append(f"--oloproof-reuse --oloproof-baseline={earlier.info.reuses}")
            options = " ".join(had) or "neither --oloproof-record nor --oloproof-reuse"
            raise SetupError(f"cannot resume {earlier.id} in another way: it had {options}")
        notes = earlier.info.notes
        # This session goes on with what these notes say was left undone.
        gaps = {_SHRINKING_CAPPED, *(one.left_out for one in earlier.validations)}
        began_on = earlier.info.revision
        if began_on and revision and began_on.commit != revision.commit:
            commits = f"{began_on.commit:.12} and went on with {revision.commit:.12}"
            notes += (f"the run began on commit {commits}",)
        info = attrs.evolve(
            earlier.info,
            status=Status.INCOMPLETE,
            resumed=earlier.info.resumed + 1,
            stopping=stopping,
            passed_over=tuple(dict.fromkeys([*earlier.info.passed_over, *passed_over])),
            capped=None,
            shrinking_capped=False,
            notes=tuple(note for note in notes if note not in gaps),
            prices=earlier.info.prices | settings.prices,
            redact=tuple(dict.fromkeys([*earlier.info.redact, *settings.redact])),
        )
        return attrs.evolve(earlier, info=info)

    def add(self, entry: Entry) -> None:
        self._outbox.add(entry)

    def flush(self) -> None:
        self._outbox.flush()

    def run_so_far(self) -> Run:
        with self._outbox.lock:
            self.flush()
            return self._builder.build()

    def briefing(self) -> Briefing:
        return Briefing(
            run=self.run_so_far(),
            baseline=self.baseline if isinstance(self.baseline, StoredRun) else None,
            live_baseline=self.baseline if isinstance(self.baseline, str) else None,
            selected=tuple(self._selected),
        )

    def _pairing(self, run: Run) -> Pairing:
        return pair_up(run.arms(), self.baseline, self.request.policy, run.info)

    def hopeless_rules(self) -> list[str]:
        """A warning for each rule that could not pass, whatever is played."""
        if (policy := self.request.policy) is None:
            return []
        from oloproof.advice import hopeless_rules

        run = self.run_so_far()
        validations = known_labels(self.project, run)
        # A judge that is about to be measured on kept labels may yet turn out valid.
        specs = [spec for suite in run.suites for spec in (*suite.evaluators, *suite.pairwise)]
        pending = {metric for spec in specs if self._will_measure(spec) for metric in spec.metrics}

        def is_known(rule: Rule) -> bool:
            named = (series.name for suite in run.suites for series in policy.named(rule, suite))
            return pending.isdisjoint(named)

        known = attrs.evolve(policy, rules=tuple(filter(is_known, policy.rules)))
        redact = Masker(run.info.redact).text  # A slice's name is a value from the dataset.
        return list(map(redact, hopeless_rules(known, self._pairing(run), validations)))

    def _will_measure(self, spec: EvaluatorSpec) -> bool:
        if not spec.is_judge:
            return False
        from oloproof.labelling.kept import will_measure  # A run with no judge never loads it.

        return will_measure(self.project.root, spec)

    def prepared(self) -> None:
        """The judges and the baseline are as the gate will find them, so early stopping begins."""
        policy = self.request.policy
        if policy is None or self._info.stopping is None or not self.request.stops_early:
            return
        from oloproof.gate.stopping import EarlyStop

        with self._outbox.lock:
            run = self.run_so_far()
            validations = known_labels(self.project, run)
            planned = self._pairing(attrs.evolve(run, trials=()))
            self._early = EarlyStop(policy, planned, validations, self._info.stopping)
            unselected = [key for key in planned_keys(run.suites) if key not in self._selected]
            for key in (*unselected, *self._finished):
                self._early.add(key, self._builder.trials.get(key))

    def admit(self, key: TrialKey | None, plays: bool, needed: bool = True) -> bool:
        """Whether to start some work, or to go on with a planned trial that was admitted before.

        `key` is None outside the plan. Work that `plays` has a conversation. Shrinking and
        mutation are not `needed`: the run is complete without them.
        """
        if not (self.is_open and self.request.is_limited):
            return True
        with self._outbox.lock:
            self.flush()
            if key is not None and self._early is not None and not self._early.wants(key):
                return False
            if key in self._admitted:
                return True
            if cap := self._budget.reached(plays=plays):
                if needed:
                    self._capped = cap
                elif plays:
                    self._shrinking_capped = True
                return False
            if plays:
                self._budget.start_one()
            if key is not None:
                self._admitted.add(key)
            return True

    def _keep(self, batch: Batch) -> None:
        self._journal.append([pair for pair in batch if not isinstance(pair[0], Finished)])
        self._builder.extend(entry for entry, _ in batch)
        try:
            for entry, _ in batch:
                self._account_for(entry)
        except SetupError as error:
            self.stop.fail(error)

    def _account_for(self, entry: Entry) -> None:
        if isinstance(entry, Usage):
            self._budget.pay_models(entry)
        elif isinstance(entry, Trial | SecondPlay | Replay):
            trial = entry if isinstance(entry, Trial) else entry.trial
            if trial.key in self._admitted or isinstance(entry, Replay):
                self._budget.pay_application(trial)
        elif isinstance(entry, Finished) and self._early is not None:
            self._early.add(entry.key, self._builder.trials.get(entry.key))
        elif isinstance(entry, Finished):
            self._finished.append(entry.key)

    def close(self, notes: Iterable[str], *, cut_short: bool = False, partial: bool = False) -> Run:
        """Store how the run ended. If even that fails, the failure is in the `Stop`."""
        self._exit_guard.close()
        self._outbox.close()
        run = self._builder.build()
        if run.info.has_tapes and not (cut_short or self._capped):
            from oloproof.reuse.run import check_heard

            with self.stop.on_error():
                check_heard(run)
        stopping = self._info.stopping
        interrupted = cut_short or self.stop.reason is not None
        if stopping and self._early and not interrupted:
            stopping = attrs.evolve(stopping, reached=self._early.reached())
        status = Status.PARTIAL if partial else Status.COMPLETE
        if interrupted or self._capped:
            status = Status.INCOMPLETE
        elif stopping and stopping.reached:
            status = Status.STOPPED_EARLY
        notes = [*run.info.notes, *notes]
        if self.request.earlier and (kept := self.request.earlier.first_lasting_fault):
            notes.append(f"{kept}, and resuming does not undo that")
        if self._shrinking_capped:
            notes.append(_SHRINKING_CAPPED)
        played = [*run.trials, *(replay.trial for replay in run.replays)]
        info = attrs.evolve(
            run.info,
            prices=with_listed_prices(run.info.prices, (trial.recording for trial in played)),
            status=status,
            shrinking_capped=self._shrinking_capped,
            stopping=stopping,
            capped=None if interrupted else self._capped,
            notes=tuple(dict.fromkeys(map(mask_keys, notes))),
            ordinary_failures=len(run.faults),
            fault=run.first_lasting_fault,
            failed_tests=tuple(fault.test or fault.text for fault in run.faults[:_MOST_NAMED]),
        )
        try:
            self._journal.update(info)
        except OloproofError as error:
            self.stop.fail(error)
            info = attrs.evolve(info, status=Status.INCOMPLETE)
        finally:
            self._journal.close()
        return attrs.evolve(run, info=info)


def planned_keys(suites: Iterable[Suite]) -> list[TrialKey]:
    return [
        (suite.name, system, *case.key)
        for suite in suites
        for case in suite.cases
        for system in suite.systems
    ]


class _Budget:
    """The caps on conversations and cost. They count one session, so that a resume can go on."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started = 0
        self._cost = 0.0

    def reached(self, *, plays: bool) -> str | None:
        """The cap that forbids more work, in words. Work that `plays` is a conversation."""
        most = self._settings.max_conversations
        if plays and most is not None and self._started >= most:
            return f"the cap of {count(most, 'conversation')}"
        if self._settings.max_cost is not None and self._cost >= self._settings.max_cost:
            return f"the cost cap of {self._settings.max_cost:g}"
        return None

    def start_one(self) -> None:
        self._started += 1

    def pay_models(self, usage: Usage) -> None:
        if self._settings.max_cost is not None:
            check_priced(usage.unpriced)
            self._cost += usage.cost

    def pay_application(self, trial: Trial) -> None:
        if self._settings.max_cost is None:
            return
        try:
            for reply in replies_in(_paid_for(trial)):
                self._cost += cost_of(reply, self._settings.prices, trial.system, listed=True)
        except Unavailable as gap:
            where = f'in case "{trial.case_id}"'
            raise SetupError(f"the cost cap cannot be kept: {where}, {gap}") from None


def _paid_for(trial: Trial) -> Recording:
    """A trial's recording without the turns that were reused. One with any live call is paid."""
    recording = trial.recording
    if trial.reuse is None or not (trial.reuse.reused_calls or trial.reuse.refused):
        return recording
    if not trial.reuse.live_calls:
        return Recording()
    if recording.conversation is None:
        return recording
    free = trial.reuse.free_turns
    turns = tuple(turn for turn in recording.conversation.turns if turn.index not in free)
    return attrs.evolve(recording, conversation=attrs.evolve(recording.conversation, turns=turns))


def check_priced(unpriced: Sequence[str]) -> None:
    """Refuse a cost cap over models whose price is unknown."""
    if unpriced:
        raise SetupError(
            f"the cost cap cannot be kept, since the cost of {some(unpriced)} is unknown; give "
            "each model's price under prices: in oloproof.yaml, or cap the conversations instead"
        )
