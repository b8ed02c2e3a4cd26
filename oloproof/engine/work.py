"""What the process that plays is told and given for the work outside the plan."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import attrs

from oloproof.engine.job import Job, Sink, Unstored
from oloproof.engine.plan import Plan
from oloproof.engine.results import pair_up
from oloproof.engine.schedule import Halted, Schedule
from oloproof.engine.terms import Terms
from oloproof.gate.pairing import Pairing
from oloproof.model.case import Case, TrialKey
from oloproof.model.run import Run
from oloproof.providers import Models
from oloproof.store.project import Project, StoredRun

T = TypeVar("T")
R = TypeVar("R")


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
class Work:
    """What the work before and after the plan has to hand."""

    project: Project
    terms: Terms
    plans: Mapping[str, Plan]
    """By suite."""
    models: Models
    schedule: Schedule
    keeper: Keeper
    play: Callable[[list[Job]], Iterable[Job]]
    """Takes jobs outside the plan through their lifecycle, with fresh fixtures."""

    def pairing(self, briefing: Briefing, run: Run | None = None) -> Pairing:
        run = run or briefing.run
        baseline = briefing.baseline or briefing.live_baseline
        return pair_up(run.arms(), baseline, self.terms.policy, run.info)

    def job(self, key: TrialKey, case: Case | None = None, **fields: Any) -> Job:
        plan = self.plans[key[0]]
        case = case or next(case for case in plan.suite.cases if case.key == key[2:])
        return Job(plan, key[1], copy.deepcopy(case), Unstored(), **fields)

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply a function that may call models, concurrently and within the cost cap."""
        if self.terms.settings.max_cost is None:
            return self.schedule.map(function, items)
        results: list[R] = []
        while batch := items[len(results) :][: self.schedule.window(0, stops_early=False)]:
            if not self.keeper.admit(None, False):
                raise Halted
            results += self.schedule.map(function, batch)
        return results
