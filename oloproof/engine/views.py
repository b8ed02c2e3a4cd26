"""What the SDK returns: the result, with a convenient way to its cases."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from oloproof.metrics.values import NOT_RUN, trial_key
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import Conversation
from oloproof.model.result import Metric, Result
from oloproof.model.words import suggest


@attrs.frozen
class Assessment:
    """One evaluator on one case."""

    outcome: Judgment
    """In turn scope: the first failing turn's, else the first missing one's, else the last's."""
    turns: tuple[Judgment, ...] = ()


@attrs.frozen(kw_only=True)
class CaseResult:
    """One trial of one case."""

    scenario: Case
    output: Any
    conversation: Conversation | None
    artifacts: Mapping[str, Any]
    error: str | None
    judgments: Mapping[str, Assessment]
    is_replay: bool = False
    """Whether the case was played again to confirm a regression. Only `failures` lists those."""


@attrs.frozen(kw_only=True, repr=False)
class Evaluation(Result):
    """One system's result. `print` shows the summary."""

    def metric(self, name: str) -> Metric:
        found = {metric.metric: metric for metric in self.metrics}
        if name not in found:
            raise KeyError(f'no metric "{name}"; {suggest(name, found)}')
        return found[name]

    def cases(self) -> list[CaseResult]:
        """Every trial that was played."""
        return [self._view(case, trial) for case, trial in self._counted() if trial]

    def failures(self) -> list[CaseResult]:
        """Every trial in which something went wrong, as the gate's account finds them.

        That is a failed or missing verdict, a crash, a trial that was not played, a failed
        teardown, a person's failing label, or any of those in a replay.
        """
        from oloproof.gate.account import troubles

        arm = self.arms[-1]
        faults = {fault.key: fault.text for fault in arm.faults}
        found = []
        for case, trial in self._counted():
            key = trial_key(arm, case)
            if key in faults or key in self.failed_by_people or any(troubles(arm.suite, trial)):
                view = self._view(case, trial)
                found.append(attrs.evolve(view, error=view.error or faults.get(key)))
        cases = {case.id: case for case in arm.suite.cases}
        for trial in (replay.trial for replay in arm.replays):
            if trial.failed or trial.missing:
                found.append(attrs.evolve(self._view(cases[trial.case_id], trial), is_replay=True))
        return found

    def to_pandas(self) -> Any:
        """A data frame with a row for each verdict, masked as any report is."""
        from oloproof.reports.frame import result_frame

        return result_frame(self)

    def _counted(self) -> list[tuple[Case, Trial | None]]:
        """A trial that was still in flight when the run stopped early counts for nothing."""
        arm = self.arms[-1]
        return [(case, t) for case, t in arm if trial_key(arm, case) not in self.not_reached]

    def _view(self, case: Case, trial: Trial | None) -> CaseResult:
        judgments = {}
        recording = trial.recording if trial else Recording(error=NOT_RUN)
        for spec in self.arms[-1].suite.evaluators:
            own = [j for j in (trial.judgments if trial else ()) if j.criterion == spec.criterion]
            own = own or [Judgment(criterion=spec.criterion, error=recording.error or "not judged")]
            telling = [j for j in own if j.passed is False] or [j for j in own if j.error]
            observed = [j for j in own if not j.excluded] or own
            turns = tuple(j for j in own if j.turn is not None)
            judgments[spec.criterion] = Assessment(telling[0] if telling else observed[-1], turns)
        return CaseResult(
            scenario=case,
            output=recording.final_output,
            conversation=recording.conversation,
            artifacts=recording.artifacts,
            error=recording.error,
            judgments=judgments,
        )

    def __str__(self) -> str:
        from oloproof.reports.terminal import summary_text

        return summary_text(self)

    def _repr_html_(self) -> str:
        from oloproof.reports.html import notebook_html

        return notebook_html(self)

    def __repr__(self) -> str:
        return f"<Evaluation {self.run.id}>"


def evaluation(result: Result) -> Evaluation:
    return Evaluation(**attrs.asdict(result, recurse=False))


@attrs.frozen(kw_only=True)
class ComparedEvaluation:
    """Each system's own result, and their comparison, which alone has the gate."""

    candidate: Evaluation
    baseline: Evaluation
    comparison: Evaluation

    def to_pandas(self) -> Any:
        """A data frame with a row for each verdict of either system."""
        return self.comparison.to_pandas()

    def __str__(self) -> str:
        return str(self.comparison)

    def _repr_html_(self) -> str:
        return self.comparison._repr_html_()
