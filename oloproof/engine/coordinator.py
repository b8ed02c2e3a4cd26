"""The one coordinator of a run: it checks the plan, keeps the entries, and says what may start.

It lives in the process that decides, under pytest and in the SDK alike. Jobs are played there or,
under xdist, in workers that reach it through a `CoordinatorLink`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from oloproof.engine.interpreter import never_exiting_with_zero
from oloproof.engine.job import Sink
from oloproof.engine.journal import Batch, Journal, Outbox, new_info
from oloproof.engine.results import known_labels, pair_up
from oloproof.engine.resume import SHRINKING_CAPPED, resumed
from oloproof.engine.settings import RunRequest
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
from oloproof.model.run import Fault, Replay, Run, RunInfo, Status, Suite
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


@attrs.frozen(kw_only=True)
class Briefing:
    """The run so far, for the work before and after the plan. It is plain data, for xdist."""

    run: Run
    baseline: StoredRun | None
    live_baseline: str | None
    selected: tuple[TrialKey, ...]

    def pairing(self, policy: Policy | None) -> Pairing:
        return pair_up(self.run.arms(), self.baseline or self.live_baseline, policy, self.run.info)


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
        # The caps count one session, so that a resume can go on.
        self._conversations = 0
        self._spent = 0.0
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
        pairing = self._pairing(Run(info=self._new_info(), suites=tuple(suites)))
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

    def _new_info(self, **fields: Any) -> RunInfo:
        settings = self.request.settings
        source = self._source_of_replies()
        ignore = settings.ignore if settings.record else ()
        # A change must not be able to widen the match by which it is itself gated.
        is_overruled = source is not None and source.info.ignore != settings.ignore
        return new_info(
            has_tapes=settings.record,
            reuses=source.id if source else None,
            ignore=source.info.ignore if source else ignore,
            notes=(_IGNORE_IS_FIXED,) if is_overruled else (),
            baseline=self.baseline if isinstance(self.baseline, str) else None,
            shard=settings.shard,
            prices=settings.prices,
            redact=settings.redact,
            **fields,
        )

    def open(
        self,
        suites: Sequence[Suite],
        selected: Collection[TrialKey],
        passed_over: tuple[str, ...] = (),
    ) -> None:
        """Store the run. `selected` has the trials that this session is to play or evaluate."""
        earlier = self.request.earlier
        suites = tuple(map(without_keys, suites))
        self._stopping = self.request.stopping(suites)
        revision = read_revision(self.project.root)
        info = self._new_info(stopping=self._stopping, revision=revision, passed_over=passed_over)
        run = Run(info=info, suites=suites)
        if earlier is not None:
            run = resumed(earlier, run, self.project.root)
        rules = self.request.policy.rules if self.request.policy else ()
        self._selected = set(selected)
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
        pending: set[str] = set()
        for judge in (spec for suite in run.suites for spec in suite.specs if spec.is_judge):
            from oloproof.labelling.kept import will_measure  # A run with no judge never loads it.

            # A judge that is about to be measured on kept labels may yet turn out valid.
            if will_measure(self.project.root, judge):
                pending.update(judge.metrics)

        def is_known(rule: Rule) -> bool:
            named = (series.name for suite in run.suites for series in policy.named(rule, suite))
            return pending.isdisjoint(named)

        known = attrs.evolve(policy, rules=tuple(filter(is_known, policy.rules)))
        redact = Masker(run.info.redact).text  # A slice's name is a value from the dataset.
        return list(map(redact, hopeless_rules(known, self._pairing(run), validations)))

    def prepared(self) -> None:
        """The judges and the baseline are as the gate will find them, so early stopping begins."""
        policy = self.request.policy
        if policy is None or self._stopping is None or not self.request.stops_early:
            return
        from oloproof.gate.stopping import EarlyStop

        with self._outbox.lock:
            run = self.run_so_far()
            validations = known_labels(self.project, run)
            planned = self._pairing(attrs.evolve(run, trials=()))
            self._early = EarlyStop(policy, planned, validations, self._stopping)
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
            if cap := self._cap_reached(plays):
                if needed:
                    self._capped = cap
                elif plays:
                    self._shrinking_capped = True
                return False
            if plays:
                self._conversations += 1
            if key is not None:
                self._admitted.add(key)
            return True

    def _cap_reached(self, plays: bool) -> str | None:
        """The cap that forbids more work, in words."""
        settings = self.request.settings
        most = settings.max_conversations
        if plays and most is not None and self._conversations >= most:
            return f"the cap of {count(most, 'conversation')}"
        if settings.max_cost is not None and self._spent >= settings.max_cost:
            return f"the cost cap of {settings.max_cost:g}"
        return None

    def _keep(self, batch: Batch) -> None:
        self._journal.append([pair for pair in batch if not isinstance(pair[0], Finished)])
        self._builder.extend(entry for entry, _ in batch)
        try:
            for entry, _ in batch:
                if isinstance(entry, Finished) and self._early is not None:
                    self._early.add(entry.key, self._builder.trials.get(entry.key))
                elif isinstance(entry, Finished):
                    self._finished.append(entry.key)
                elif self.request.settings.max_cost is not None:
                    self._spent += self._cost_of(entry)
        except SetupError as error:
            self.stop.fail(error)

    def _cost_of(self, entry: Entry) -> float:
        if isinstance(entry, Usage):
            check_priced(entry.unpriced)
            return entry.cost
        trial = entry.trial if isinstance(entry, SecondPlay | Replay) else entry
        if not isinstance(trial, Trial):
            return 0
        if trial.key not in self._admitted and not isinstance(entry, Replay):
            return 0
        prices = self.request.settings.prices
        try:
            replies = replies_in(_paid_for(trial))
            return sum(cost_of(reply, prices, trial.system, listed=True) for reply in replies)
        except Unavailable as gap:
            where = f'in case "{trial.case_id}"'
            raise SetupError(f"the cost cap cannot be kept: {where}, {gap}") from None

    def close(self, notes: Iterable[str], *, cut_short: bool = False, partial: bool = False) -> Run:
        """Store how the run ended. If even that fails, the failure is in the `Stop`."""
        self._exit_guard.close()
        self._outbox.close()
        run = self._builder.build()
        if run.info.has_tapes and not (cut_short or self._capped):
            from oloproof.reuse.run import check_heard

            with self.stop.on_error():
                check_heard(run)
        stopping = self._stopping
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
            notes.append(SHRINKING_CAPPED)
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
