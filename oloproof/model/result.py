"""What a run measured and what the gate decided. Reports render these and compute nothing."""

from __future__ import annotations

import enum
from collections.abc import Iterable

import attrs

from oloproof.model.calls import Savings
from oloproof.model.case import TrialKey
from oloproof.model.diagnosis import Coverage, FailureGroup, Mutated
from oloproof.model.run import Arm, RunInfo
from oloproof.model.validation import Adjusted, Interval, Trust

_PRECEDENCE = (4, 2, 1, 10, 3)


class State(enum.StrEnum):
    PASS = "PASS"
    FAIL = "FAIL"
    INSUFFICIENT_EVIDENCE = "INSUFFICIENT_EVIDENCE"
    MANUAL_REVIEW = "MANUAL_REVIEW"


class Action(enum.StrEnum):
    ALLOW = "ALLOW"
    WARN = "WARN"
    BLOCK = "BLOCK"


def worst_exit(codes: Iterable[int]) -> int:
    """The code to exit with where several hold."""
    held = set(codes)
    return next((code for code in _PRECEDENCE if code in held), max(held, default=0))


@attrs.frozen(kw_only=True)
class TurnCount:
    """A turn-scope metric at one turn number."""

    turn: int
    estimate: float | None
    n_observed: int
    n_missing: int


@attrs.frozen(kw_only=True)
class Preferences:
    """How a pairwise judge found the candidate against the baseline."""

    wins: int
    ties: int
    losses: int
    order_mattered: int
    """The pairs that are missing, since the judge's choice changed with the order of the two."""


@attrs.frozen(kw_only=True)
class Metric:
    """A mean with its interval. Where `baseline` is set, of candidate minus baseline."""

    suite: str
    system: str
    metric: str
    estimate: float | None
    """The mean of the observed values; None if there are none."""
    interval: Interval
    method: str
    n_observed: int
    n_missing: int
    n_excluded: int
    n_clusters: int
    value_range: tuple[float, float]
    baseline: str | None = None
    slice: str | None = None
    """Such as `language=de`."""
    by_turn: tuple[TurnCount, ...] = ()
    power: int | None = None
    """The j of `pass^j`."""
    preferences: Preferences | None = None
    """Set for a pairwise judge."""
    population: str = "traffic"
    """`dataset` where the interval claims only "on these cases"."""
    case_ids: tuple[str, ...] | None = attrs.field(default=None, repr=False, eq=False)
    """The cases of a slice."""


@attrs.frozen(kw_only=True)
class Regressions:
    """The ids of the cases that always passed on the baseline, and did not on the candidate."""

    broke: tuple[str, ...] = ()
    flaky: tuple[str, ...] = ()
    """These passed when they were played again, and do not count."""
    unknown: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Decision:
    """One rule applied to one system, on one slice where the rule has `by`."""

    rule_id: str
    state: State
    reasons: tuple[str, ...]
    blocks: bool
    measured: Metric
    requirement: str
    """The rule in words: `at least 0.75`."""
    limits: tuple[float | None, float | None]
    """The interval passes between these; None is no limit, as on both sides of `max_failures`."""
    explanation: str
    advice: str = ""
    """What would settle an undecided rule."""
    more_cases: int | None = None
    """About how many more cases would settle it, where more cases can."""
    adjusted: Adjusted | None = None
    """For a judge's metric: what people would have said, on which the rule was decided."""
    population: str = "traffic"
    """`dataset` where the decision claims only "on these cases"."""
    regressions: Regressions | None = None
    notes: tuple[str, ...] = ()
    """Whole sentences that every report prints under the decision."""

    @property
    def metric(self) -> str:
        return self.measured.metric

    @property
    def system(self) -> str:
        return self.measured.system


class Treatment(enum.StrEnum):
    """What the gate did about an adverse fact."""

    MEASURED = "measured"
    """A rule's decision allows for it."""
    WAIVED = "waived"
    """The policy allows it, as with `report_only`, or the test is marked `xfail`."""
    NOT_GATED = "not_gated"
    """It is of a judge or a score that no rule names."""
    BLOCKS = "blocks"


@attrs.frozen(kw_only=True)
class Fact:
    """One line of the gate's account: something that went wrong, and what the gate did about it."""

    kind: str
    """`failed`, `missing`, `labelled` (people failed it), `crashed`, `not_played`, `ordinary`
    (a test, a teardown or another plugin failed) or `stopped`."""
    treatment: Treatment
    explanation: str
    """Such as `"no_leak" failed in 3 conversations, and no rule names it`."""
    advice: str = ""
    """What to type or do, where it blocks."""
    exit_code: int = 0
    suite: str | None = None
    system: str | None = None
    metric: str | None = None
    """None where the fact is about whole conversations, or the whole run."""
    case_ids: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Gate:
    release_action: Action
    exit_code: int
    decisions: tuple[Decision, ...]
    blockers: tuple[str, ...] = ()
    """What blocks besides the rules, in words: the `explanation` of each fact that blocks."""
    account: tuple[Fact, ...] = ()
    """Every adverse fact of the run. Those that block come first."""
    not_gated: tuple[str, ...] = ()
    """The judges and scores that no rule names and `report_only` does not list."""


@attrs.frozen(kw_only=True)
class Comparison:
    """How a candidate's cases line up with the baseline's."""

    suite: str
    system: str
    baseline_suite: str
    baseline: str
    worse: dict[str, tuple[str, ...]]
    """Case ids, each with the metrics on which it got worse."""
    better: dict[str, tuple[str, ...]]
    new_cases: tuple[str, ...]
    absent_cases: tuple[str, ...]
    changed_cases: tuple[str, ...] = ()
    """Edited or removed since the baseline, and left out as `max_changed_fraction` allows."""


@attrs.frozen(kw_only=True)
class Stability:
    """Which repeated cases fail a criterion sometimes, and which every time."""

    suite: str
    system: str
    criterion: str
    flaky: tuple[str, ...]
    always_failing: tuple[str, ...]


@attrs.frozen(kw_only=True)
class Cost:
    """Seconds a turn (a case, for an `@system`), and the tokens that the application reported."""

    suite: str
    system: str
    latency_median: float | None
    latency_p95: float | None
    input_tokens: int | None
    output_tokens: int | None
    total_tokens: int | None
    cost: float | None = None
    """In the currency of the prices; None unless every reply's cost is known."""


@attrs.frozen(kw_only=True)
class Result:
    run: RunInfo
    arms: tuple[Arm, ...] = attrs.field(repr=False)
    """The evidence, a baseline from another run included."""
    confidence_level: float
    metrics: tuple[Metric, ...]
    differences: tuple[Metric, ...] = ()
    gate: Gate | None = None
    comparisons: tuple[Comparison, ...] = ()
    stability: tuple[Stability, ...] = ()
    costs: tuple[Cost, ...] = ()
    judges: tuple[Trust, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Whole sentences about the run that are no warning, such as what stopping early saved."""
    failure_groups: tuple[FailureGroup, ...] = ()
    reuse: Savings | None = None
    coverage: Coverage = attrs.Factory(Coverage)
    mutated: tuple[Mutated, ...] = ()
    """What the checks made of spoiled conversations, for each suite and system, if asked for."""
    not_reached: frozenset[TrialKey] = attrs.field(default=frozenset(), repr=False)
    """Planned trials that count for nothing, since the run stopped before their turn."""
    failed_by_people: frozenset[TrialKey] = attrs.field(default=frozenset(), repr=False)
    """The candidates' trials to which a person gave a failing label."""

    @property
    def decisions(self) -> tuple[Decision, ...]:
        return self.gate.decisions if self.gate else ()


# The rest follows metrics and flaky cases over a series of runs.


@attrs.frozen(kw_only=True)
class Point:
    """A metric in one run."""

    run: RunInfo
    measured: Metric
    changes: dict[str, str] = attrs.Factory(dict)
    """What makes it unlike the point before: `dataset`, `evaluator` or `simulated user`, each
    with how it changed."""


@attrs.frozen(kw_only=True)
class Trend:
    """One system's metric in every run that has it, oldest first."""

    suite: str
    system: str
    metric: str
    by_judge: bool
    """Whether these are a judge's own rates, with no allowance for its errors."""
    points: tuple[Point, ...]


@attrs.frozen(kw_only=True)
class FlakyCase:
    """A case that both passes and fails a criterion, while its row and evaluator stay the same."""

    suite: str
    system: str
    case_id: str
    criterion: str
    passes: int
    failures: int
    evidence: str
    """Why this is taken for chance and not for a change in the application."""
    outcomes: dict[str, str]
    """`pass`, `fail` or `both` by run id, oldest first."""


@attrs.frozen(kw_only=True)
class History:
    runs: tuple[RunInfo, ...]
    """Oldest first."""
    trends: tuple[Trend, ...]
    flaky_cases: tuple[FlakyCase, ...]
    """Those that fail most often come first."""
