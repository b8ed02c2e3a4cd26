"""One run being made: open it, add entries, stop, and close it. pytest and the SDK both use this.

It lives in the one process that decides. Jobs may be played there or in other processes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

from oloproof.engine.budget import Budget
from oloproof.engine.journal import Journal, new_info
from oloproof.engine.outbox import Outbox
from oloproof.engine.results import pair_up
from oloproof.engine.resume import check_resumable
from oloproof.engine.stop import Stop
from oloproof.engine.terms import Terms
from oloproof.engine.work import Briefing
from oloproof.gate.pairing import Pairing
from oloproof.model.case import Trial, TrialKey
from oloproof.model.entries import Entry, Finished, RunBuilder, SecondPlay
from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.followups import Fault, Replay
from oloproof.model.redaction import redactor
from oloproof.model.run import Run, Status, Suite
from oloproof.model.secrets import mask_keys
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.usage import Usage
from oloproof.store.project import Project, StoredRun
from oloproof.store.revision import read_revision
from oloproof.store.validations import read_validations

if TYPE_CHECKING:
    from oloproof.gate.stopping import EarlyStop

_MOST_NAMED = 20


class Execution:
    """Any thread may call `add`, `flush` and `admit`."""

    def __init__(
        self,
        project: Project,
        terms: Terms,
        suites: Sequence[Suite],
        baseline: StoredRun | str | None,
        stop: Stop,
        *,
        selected: Collection[TrialKey],
        journal: Journal | None = None,
    ) -> None:
        """`selected` has the trials that this session is to play or evaluate."""
        self.baseline = baseline
        self._project = project
        self._terms = terms
        self._stop = stop
        self._selected = set(selected)
        self._budget = Budget(terms.settings)
        self._admitted: set[TrialKey] = set()
        self._capped: str | None = None
        self._early: EarlyStop | None = None
        self._finished: list[TrialKey] = []
        """The trials that finished before early stopping could begin."""

        run = self._planned(tuple(suites))
        self._info = run.info
        self._builder = RunBuilder(run)
        self._journal = journal or Journal(project)
        try:
            self._journal.open(run, resumed=terms.earlier is not None)
            if baseline is not None and terms.policy is not None:
                self._journal.block_until_gated(run.id)
        except BaseException:
            self._journal.close()
            raise
        self._outbox = Outbox(self._keep, stop)
        self.add = self._outbox.add
        self.flush = self._outbox.flush
        if terms.earlier is not None:
            self._carry_over(terms.earlier)

    def _planned(self, suites: tuple[Suite, ...]) -> Run:
        settings = self._terms.settings
        earlier = self._terms.earlier
        stopping = self._terms.stopping(suites)
        revision = read_revision(self._project.root)
        if earlier is None:
            info = new_info(
                baseline=self.baseline if isinstance(self.baseline, str) else None,
                shard=settings.shard,
                stopping=stopping,
                prices=settings.prices,
                redact=settings.redact,
                revision=revision,
            )
            return Run(info=info, suites=suites)
        check_resumable(earlier, suites, settings.shard)
        notes = earlier.info.notes
        gaps = {one.left_out for one in earlier.validations}  # These are measured again.
        began_on = earlier.info.revision
        if began_on and revision and began_on.commit != revision.commit:
            commits = f"{began_on.commit:.12} and went on with {revision.commit:.12}"
            notes += (f"the run began on commit {commits}",)
        info = attrs.evolve(
            earlier.info,
            status=Status.INCOMPLETE,
            resumed=earlier.info.resumed + 1,
            stopping=stopping,
            capped=None,
            notes=tuple(note for note in notes if note not in gaps),
            prices=earlier.info.prices | settings.prices,
            redact=tuple(dict.fromkeys([*earlier.info.redact, *settings.redact])),
        )
        return attrs.evolve(earlier, info=info)

    def _carry_over(self, earlier: Run) -> None:
        """Version 1 of the store kept a run's first fault outside its entries."""
        if earlier.info.fault is not None and not earlier.faults:
            self.add(Fault(earlier.info.fault))

    @property
    def id(self) -> str:
        return self._info.id

    @property
    def run(self) -> Run:
        """Everything so far."""
        with self._outbox.lock:
            self.flush()
            return self._builder.build()

    def briefing(self) -> Briefing:
        return Briefing(
            run=self.run,
            baseline=self.baseline if isinstance(self.baseline, StoredRun) else None,
            live_baseline=self.baseline if isinstance(self.baseline, str) else None,
            selected=tuple(self._selected),
        )

    def _pairing(self, run: Run) -> Pairing:
        return pair_up(run.arms(), self.baseline, self._terms.policy, run.info)

    def outlook(self) -> list[str]:
        """A warning for each rule that could not pass, whatever is played."""
        if self._terms.policy is None:
            return []
        from oloproof.gate.outlook import hopeless_rules

        run = self.run
        validations = [*read_validations(self._project.root), *run.validations]
        # A judge that is about to be measured on kept labels may yet turn out valid.
        specs = [spec for suite in run.suites for spec in (*suite.evaluators, *suite.pairwise)]
        pending = [s for s in specs if s.is_judge and self._will_measure(s)]
        metrics = {metric for spec in pending for metric in spec.metrics}
        rules = tuple(rule for rule in self._terms.policy.rules if rule.metric not in metrics)
        policy = attrs.evolve(self._terms.policy, rules=rules)
        redact = redactor(run.info.redact)  # A slice's name is a value from the dataset.
        return list(map(redact, hopeless_rules(policy, self._pairing(run), validations)))

    def _will_measure(self, judge: EvaluatorSpec) -> bool:
        from oloproof.validation.kept import will_measure  # A run with no judge never loads it.

        return will_measure(self._project.root, judge)

    def watch_for_early_stop(self) -> None:
        """Call this once the judges and the baseline are as the gate will find them."""
        policy = self._terms.policy
        if policy is None or self._info.stopping is None or not self._terms.stops_early:
            return
        from oloproof.gate.stopping import EarlyStop

        with self._outbox.lock:
            run = self.run
            validations = [*read_validations(self._project.root), *run.validations]
            planned = self._pairing(attrs.evolve(run, trials=()))
            self._early = EarlyStop(policy, planned, validations, self._info.stopping)
            unselected = [key for key in planned_keys(run.suites) if key not in self._selected]
            for key in (*unselected, *self._finished):
                self._early.add(key, self._builder.trials.get(key))

    def admit(self, key: TrialKey | None, plays: bool, needed: bool = True) -> bool:
        """Whether to start some work, or to go on with a planned trial that was admitted before.

        `key` is None outside the plan. Work that `plays` has a conversation. Work that is not
        `needed` leaves the run complete without it.
        """
        if not self._terms.is_limited:
            return True
        with self._outbox.lock:
            self.flush()
            if key is not None and self._early is not None and not self._early.wants(key):
                return False
            if key in self._admitted:
                return True
            if cap := self._budget.reached(plays=plays):
                self._capped = cap if needed else self._capped
                return False
            if plays:
                self._budget.start_one()
            if key is not None:
                self._admitted.add(key)
            return True

    def _keep(self, batch: list[tuple[Entry, str]]) -> None:
        self._journal.append([pair for pair in batch if not isinstance(pair[0], Finished)])
        self._builder.extend(entry for entry, _ in batch)
        try:
            for entry, _ in batch:
                self._account_for(entry)
        except SetupError as error:
            self._stop.fail(error)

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
        self._outbox.close()
        run = self._builder.build()
        stopping = self._info.stopping
        interrupted = cut_short or self._stop.reason is not None
        if stopping and self._early and not interrupted:
            stopping = attrs.evolve(stopping, reached=self._early.reached())
        status = Status.PARTIAL if partial else Status.COMPLETE
        if interrupted or self._capped:
            status = Status.INCOMPLETE
        elif stopping and stopping.reached:
            status = Status.STOPPED_EARLY
        lasting = [fault.text for fault in run.faults if fault.test is None]
        notes = [*run.info.notes, *notes, *self._fault_notes()]
        info = attrs.evolve(
            run.info,
            status=status,
            stopping=stopping,
            capped=None if interrupted else self._capped,
            notes=tuple(dict.fromkeys(map(mask_keys, notes))),
            ordinary_failures=len(run.faults),
            fault=lasting[0] if lasting else None,
            failed_tests=tuple(fault.test or fault.text for fault in run.faults[:_MOST_NAMED]),
        )
        try:
            self._journal.update(info)
        except OloproofError as error:
            self._stop.fail(error)
            info = attrs.evolve(info, status=Status.INCOMPLETE)
        finally:
            self._journal.close()
        return attrs.evolve(run, info=info)

    def _fault_notes(self) -> list[str]:
        earlier = self._terms.earlier
        if earlier is None:
            return []
        kept = [fault for fault in earlier.faults if fault.test is None]
        texts = [fault.text for fault in kept] or filter(None, [earlier.info.fault])
        return [f"{text}, and resuming does not undo that" for text in texts][:1]


def planned_keys(suites: Iterable[Suite]) -> list[TrialKey]:
    return [
        (suite.name, system, *case.key)
        for suite in suites
        for case in suite.cases
        for system in suite.systems
    ]
