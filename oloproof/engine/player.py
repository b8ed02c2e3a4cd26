"""The side of a run that plays: its plans, models and schedule, and the making of its jobs."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from oloproof.engine.coordinator import Briefing, CoordinatorLink, check_priced
from oloproof.engine.job import Job
from oloproof.engine.plan import Plan
from oloproof.engine.results import pair_up
from oloproof.engine.resume import versions
from oloproof.engine.schedule import Schedule
from oloproof.engine.settings import RunRequest
from oloproof.engine.threads import Halted, Stop
from oloproof.gate.pairing import Pairing
from oloproof.model.case import Case, TrialKey
from oloproof.model.run import Run
from oloproof.providers import Models
from oloproof.store.project import Project

if TYPE_CHECKING:
    from oloproof.reuse.run import Recorders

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
