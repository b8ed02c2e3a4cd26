"""The side of a run that plays: its plans, models and schedule, and the making of its jobs."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from oloproof.engine.coordinator import CoordinatorLink, check_priced
from oloproof.engine.job import Job
from oloproof.engine.plan import Plan
from oloproof.engine.resume import versions
from oloproof.engine.schedule import Schedule
from oloproof.engine.settings import RunRequest
from oloproof.engine.threads import Halted, Stop
from oloproof.model.case import Case
from oloproof.providers import Models
from oloproof.store.project import Project

if TYPE_CHECKING:
    from oloproof.reuse.run import Recorders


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
        self.recorders: Recorders | None = None
        earlier = request.earlier.trials if request.earlier else ()
        self._earlier = {trial.key: trial for trial in earlier}
        self._versions = versions(earlier)

    def listening(self) -> contextlib.AbstractContextManager[object]:
        """Enter this before any job is made. It does nothing unless the run records or reuses."""
        settings = self.request.settings
        if not (settings.record or settings.reuses):
            return contextlib.nullcontext()
        from oloproof.reuse.run import Recorders

        self.recorders = Recorders(
            self.coordinator.add, record=settings.record, offline=settings.offline
        )
        return self.recorders.listener

    def load_replies(self) -> None:
        """Fetch the baseline's replies, once the run is open and before anything is played."""
        if self.recorders is not None:
            with contextlib.suppress(Halted):
                briefing = self.coordinator.briefing()
                info = briefing.run.info
                pairing = briefing.pairing(self.request.policy) if info.reuses else None
                self.recorders.begin(info.ignore, pairing)

    def add_plan(self, plan: Plan) -> None:
        """Take a suite on, once its evaluators have chosen their models."""
        if self.request.settings.max_cost is not None:
            check_priced(self.models.unpriced())
        self.plans[plan.suite.name] = plan

    def planned_job(self, plan: Plan, system: str, case: Case, node_id: str | None = None) -> Job:
        """The job of a planned trial, with what the run being resumed has of it."""
        job = Job(plan, system, case, self.coordinator, node_id, recorders=self.recorders)
        if self._earlier:
            job.versions = self._versions.get((plan.suite.name, system), job.versions)
            if stored := self._earlier.get(job.key):
                job.take_over(stored)
        return job

    def admit(self, job: Job) -> bool:
        """Whether a job is still wanted. One outside the plan was admitted as it was made."""
        if not (self.request.is_limited and job.is_planned):
            return True
        return self.coordinator.admit(job.key, job.needs_adapter)

    def note(self, text: str) -> None:
        """Have the run's summary say this, once."""
        self.schedule.notes[text] = None

    def close(self) -> tuple[str, ...]:
        """Stop playing, and give the notes for the run."""
        self.schedule.close()
        self.models.close()
        return *self.schedule.notes, *self.models.notes
