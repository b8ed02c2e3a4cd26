"""A run describes itself: what was planned, by which evaluators, and what came of it."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import attrs

from oloproof.model.calls import Price, Usage
from oloproof.model.case import Case, Judgment, Recording, Trial, TrialKey
from oloproof.model.diagnosis import Mutated
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Validation


@attrs.frozen(kw_only=True)
class Suite:
    """Everything planned for one marked test or SDK call, whether or not it then ran."""

    name: str
    digest: str
    cases: tuple[Case, ...]
    """One entry for each planned trial."""
    systems: tuple[str, ...]
    evaluators: tuple[EvaluatorSpec, ...]
    user: str | None = None
    """The simulated user's fingerprint."""
    max_turns: int | None = None
    warnings: tuple[str, ...] = ()
    pairwise: tuple[EvaluatorSpec, ...] = ()
    """The pairwise judges, whose verdicts are `Preference` records and not in any trial."""
    has_asserts: bool = True
    """False where the marked test has no body that could fail."""

    @property
    def specs(self) -> tuple[EvaluatorSpec, ...]:
        """Every evaluator, the pairwise judges included."""
        return *self.evaluators, *self.pairwise

    @property
    def judges(self) -> set[str]:
        """The criteria of the evaluators that ask a model."""
        return {spec.criterion for spec in self.evaluators if spec.is_judge}

    def unevaluated(self, trial: Trial) -> list[str]:
        """The criteria that never reached an answered trial, as when the run was cut short."""
        if trial.recording.error is not None:
            return []
        judged = {judgment.criterion for judgment in trial.judgments}
        return [spec.criterion for spec in self.evaluators if spec.criterion not in judged]

    def planned_turns(self, case: Case) -> int | None:
        """How many turns a lost conversation would have had, where that is known."""
        if self.max_turns is not None:
            return max(self.max_turns, len(case.script or ()))
        return None if case.script is None else len(case.script)


class Status(enum.StrEnum):
    COMPLETE = "complete"
    INCOMPLETE = "incomplete"
    """Still running, stopped or killed."""
    PARTIAL = "partial"
    """Finished, but only some cases were selected."""
    STOPPED_EARLY = "stopped_early"
    """Finished, since the cases that were played settled the gate."""


@attrs.frozen(kw_only=True)
class Stopping:
    """How a run under `stop_early` ordered its cases, and how far it got."""

    seed: int
    by_round: tuple[str, ...] = ()
    """The suites that were played a round of trials at a time, for `population: dataset`."""
    reached: dict[str, int] = attrs.Factory(dict)
    """For each suite that was not played to its end, how many units of its order count."""


@attrs.frozen(kw_only=True)
class Revision:
    """The state of the git checkout in which a run was made."""

    commit: str
    branch: str | None
    clean: bool


@attrs.frozen(kw_only=True)
class RunInfo:
    """A run without its cases."""

    id: str
    started: str
    """ISO 8601, in UTC."""
    status: Status = Status.INCOMPLETE
    baseline: str | None = None
    """The system of this run that was named as the baseline."""
    shard: tuple[int, int] | None = None
    resumed: int = 0
    ordinary_failures: int = 0
    """Failed tests, teardowns and crashes that no metric accounts for."""
    fault: str | None = None
    """The first of those that outlasts a resume, or what kept the run from starting."""
    failed_tests: tuple[str, ...] = ()
    """The first few of the ordinary failures: each a test's id, or a sentence."""
    passed_over: tuple[str, ...] = ()
    """A sentence for each test file whose suite never reached the plan, as when it is skipped."""
    usage: Usage = attrs.Factory(Usage)
    notes: tuple[str, ...] = ()
    stopping: Stopping | None = None
    capped: str | None = None
    """The budget that left cases unplayed, in words. The run is then incomplete."""
    prices: dict[str, Price] = attrs.Factory(dict)
    redact: tuple[str, ...] = ()
    """What is masked outside the store: `email`, `phone`, `card` or regular expressions."""
    revision: Revision | None = None
    baseline_run: str | None = None
    """The run that `evaluate_comparison` played beside this one."""
    shrinking_capped: bool = False
    """Whether a cap ended the shrinking. The result is whole, and a resume shrinks the rest."""
    has_tapes: bool = False
    """Whether the model calls of each trial were recorded."""
    reuses: str | None = None
    """The id of the baseline whose replies this run reused."""
    ignore: tuple[str, ...] = ()
    """The regular expressions that are left out where requests are matched."""


# A run keeps these besides its planned trials.


@attrs.frozen
class Fault:
    """An ordinary failure, which no metric accounts for. It stays with the run."""

    text: str
    test: str | None = None
    """The id of an ordinary test. Running that test again settles the fault anew."""
    key: TrialKey | None = None
    """The trial in whose teardown, or in a replay of which, it happened."""


@attrs.frozen(kw_only=True)
class Replay:
    """A case played again, to tell a regression from a flaky case. It enters no metric."""

    trial: Trial
    number: int | None = None
    """Tells it from the trial's other replays. Those that release 0.2.0 stored have none."""
    shorter_script: str | None = None
    """Set where shrinking played it: the digest of the case as it was cut. It decides nothing."""

    @property
    def key(self) -> TrialKey:
        return self.trial.key


@attrs.frozen(kw_only=True)
class Preference:
    """A pairwise judge's verdict on a candidate's trial and the baseline's."""

    key: TrialKey
    against: Recording
    """The baseline's conversation. The verdict says nothing about any other."""
    judgment: Judgment
    """Its score is +1 where the candidate won, -1 or 0. Its metadata has `order_mattered`."""


@attrs.frozen(kw_only=True)
class Reevaluation:
    """A stored baseline's trial, evaluated by this run's evaluators against this run's row."""

    key: TrialKey
    """This run's suite and system, and the baseline's case id and repeat."""
    baseline_run: str
    baseline_system: str
    judgments: tuple[Judgment, ...]


@attrs.frozen(kw_only=True)
class Shrunk:
    """The shortest script found that fails as a case did."""

    key: TrialKey
    criterion: str | None
    """None where the application itself failed."""
    case: Case
    """The case with the shorter script, and the references of the turns that are left."""
    turn_numbers: tuple[int, ...]
    """Where those turns stood in the original script, from 1."""
    plays: int
    note: str = ""
    seen_to_pass: bool = False
    """Whether any system passed this script. If none did, it may ask for the impossible."""


@attrs.frozen(kw_only=True)
class Arm:
    """One system's trials on one suite."""

    suite: Suite
    system: str
    trials: Mapping[tuple[str, int], Trial]
    """By `Case.key`. A planned trial that is absent did not run."""
    is_baseline: bool = False
    replays: tuple[Replay, ...] = ()
    preferences: tuple[Preference, ...] = ()
    reevaluations: tuple[Reevaluation, ...] = ()
    shrunk: tuple[Shrunk, ...] = ()
    faults: tuple[Fault, ...] = ()
    """Those of the run's faults that belong to one of this system's trials."""
    reuses: bool = False
    """Whether its run reused the baseline's replies."""

    def key_of(self, case: Case) -> TrialKey:
        """What identifies this system's trial of a case within a run."""
        return self.suite.name, self.system, case.id, case.repeat

    def __iter__(self) -> Iterator[tuple[Case, Trial | None]]:
        return ((case, self.trials.get(case.key)) for case in self.suite.cases)


@attrs.frozen(kw_only=True)
class Run:
    info: RunInfo
    suites: tuple[Suite, ...]
    trials: tuple[Trial, ...] = ()
    replays: tuple[Replay, ...] = ()
    preferences: tuple[Preference, ...] = ()
    reevaluations: tuple[Reevaluation, ...] = ()
    shrunk: tuple[Shrunk, ...] = ()
    validations: tuple[Validation, ...] = ()
    """This run's measurements of its judges on the kept labels."""
    faults: tuple[Fault, ...] = ()
    shrink_plays: tuple[Replay, ...] = ()
    """The shorter scripts that were tried, kept only so that a resume need not pay for them."""
    mutated: tuple[Mutated, ...] = ()
    files: dict[str, str | None] = attrs.Factory(dict)
    """The digest of each project file that the run loaded, or None for one that it wrote."""

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def first_lasting_fault(self) -> str | None:
        """The first fault that no resume can undo. Version 1 of the store kept it in the info."""
        return next((fault.text for fault in self.faults if fault.test is None), self.info.fault)

    def arms(self) -> list[Arm]:
        found: dict[tuple[str, str], dict[tuple[str, int], Trial]] = {
            (suite.name, system): {} for suite in self.suites for system in suite.systems
        }
        for trial in self.trials:
            found[trial.suite, trial.system][trial.case_id, trial.repeat] = trial
        return [
            Arm(
                suite=suite,
                system=system,
                trials=found[suite.name, system],
                replays=_own(self.replays, suite, system),
                preferences=_own(self.preferences, suite, system),
                reevaluations=_own(self.reevaluations, suite, system),
                shrunk=_own(self.shrunk, suite, system),
                faults=_own(self.faults, suite, system),
                reuses=self.info.reuses is not None,
            )
            for suite in self.suites
            for system in suite.systems
        ]


_FollowUp = TypeVar("_FollowUp", Replay, Preference, Reevaluation, Shrunk, Fault)


def _own(records: Iterable[_FollowUp], suite: Suite, system: str) -> tuple[_FollowUp, ...]:
    return tuple(one for one in records if one.key and one.key[:2] == (suite.name, system))
