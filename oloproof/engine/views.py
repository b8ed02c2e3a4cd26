"""What the SDK returns: the result, with a convenient way to its cases."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from oloproof.model.case import Case, Judgment, Trial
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


@attrs.frozen(kw_only=True, repr=False)
class Evaluation(Result):
    """One system's result. `print` shows the summary."""

    def metric(self, name: str) -> Metric:
        found = {metric.metric: metric for metric in self.metrics}
        if name not in found:
            raise KeyError(f'no metric "{name}"; {suggest(name, found)}')
        return found[name]

    def cases(self) -> list[CaseResult]:
        return [self._view(case, trial) for case, trial in self._counted()]

    def failures(self) -> list[CaseResult]:
        """The cases that failed an evaluator or left a value missing."""
        return [self._view(case, t) for case, t in self._counted() if t.failed or t.missing]

    def to_pandas(self) -> Any:
        """A data frame with a row for each verdict, masked as any report is."""
        from oloproof.reports.frame import result_frame

        return result_frame(self)

    def _counted(self) -> list[tuple[Case, Trial]]:
        """A trial that was still in flight when the run stopped early counts for nothing."""
        return [(case, t) for case, t in self.arms[-1] if t and t.key not in self.not_reached]

    def _view(self, case: Case, trial: Trial) -> CaseResult:
        judgments = {}
        recording = trial.recording
        for spec in self.arms[-1].suite.evaluators:
            own = [j for j in trial.judgments if j.criterion == spec.criterion]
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
