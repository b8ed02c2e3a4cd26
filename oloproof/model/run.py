"""A run describes itself: what was planned, by which evaluators, and what came of it."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping

import attrs

from oloproof.model.case import Case, Judgment, Trial


@attrs.frozen(kw_only=True)
class EvaluatorSpec:
    """An evaluator as data, so that a stored run can be gated with no plugin loaded."""

    criterion: str
    type_name: str
    scope: str = "case"
    score_range: tuple[float, float] | None = None
    labels: tuple[str, ...] = ()
    passing: tuple[str, ...] = ()
    """The labels that count as a pass."""
    is_judge: bool = False
    rubric: str = ""
    """What a person who labels the same transcripts must be told."""
    fingerprint: str
    parts: dict[str, str] = attrs.Factory(dict)
    """A digest of each part of the fingerprint (`rubric`, `model`), to name what changed."""

    @property
    def is_pass_rate(self) -> bool:
        return self.score_range is None and (not self.labels or bool(self.passing))

    @property
    def metrics(self) -> dict[str, str | None]:
        """Each metric's name, with the label that it counts (None for a pass rate or score)."""
        own = {self.criterion: None} if self.is_pass_rate or self.score_range else {}
        return {**own, **{f"{self.criterion}.{label}": label for label in self.labels}}

    @property
    def deciding(self) -> tuple[str, ...]:
        """The metrics that a judge is valid by: its own, or where it has only labels, each."""
        return (self.criterion,) if self.criterion in self.metrics else tuple(self.metrics)

    def value(self, judgment: Judgment, label: str | None = None) -> float | None:
        """What an observed judgment adds to one of the metrics; None if it was not observed."""
        if label is not None:
            return None if judgment.label is None else float(judgment.label == label)
        return judgment.score if judgment.passed is None else float(judgment.passed)


def changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The names of the fingerprint parts that differ."""
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))


BODY = "test_body"
"""The `type_name` of the evaluator that stands for a marked test's own asserts."""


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

    @property
    def judges(self) -> set[str]:
        """The criteria of the evaluators that ask a model."""
        return {spec.criterion for spec in self.evaluators if spec.is_judge}

    def planned_turns(self, case: Case) -> int | None:
        """How many turns a lost conversation would have had, where that is known."""
        if self.max_turns is not None:
            return max(self.max_turns, len(case.script or ()))
        return None if case.script is None else len(case.script)


@attrs.frozen(kw_only=True)
class Usage:
    """Requests to judges and simulated users."""

    calls: int = 0
    cache_hits: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            calls=self.calls + other.calls,
            cache_hits=self.cache_hits + other.cache_hits,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
        )


class Status(enum.StrEnum):
    COMPLETE = "complete"
    INCOMPLETE = "incomplete"
    """Still running, stopped or killed."""
    PARTIAL = "partial"
    """Finished, but only some cases were selected."""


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
    """The first of those that came with a result, and so outlasts a resume."""
    usage: Usage = Usage()
    notes: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Arm:
    """One system's trials on one suite."""

    suite: Suite
    system: str
    trials: Mapping[tuple[str, int], Trial]
    """By `Case.key`. A planned trial that is absent did not run."""
    is_baseline: bool = False

    def __iter__(self) -> Iterator[tuple[Case, Trial | None]]:
        return ((case, self.trials.get(case.key)) for case in self.suite.cases)


@attrs.frozen(kw_only=True)
class Run:
    info: RunInfo
    suites: tuple[Suite, ...]
    trials: tuple[Trial, ...] = ()

    @property
    def id(self) -> str:
        return self.info.id

    def arms(self) -> list[Arm]:
        found: dict[tuple[str, str], dict[tuple[str, int], Trial]] = {
            (suite.name, system): {} for suite in self.suites for system in suite.systems
        }
        for trial in self.trials:
            found[trial.suite, trial.system][trial.case_id, trial.repeat] = trial
        return [
            Arm(suite=suite, system=system, trials=found[suite.name, system])
            for suite in self.suites
            for system in suite.systems
        ]
