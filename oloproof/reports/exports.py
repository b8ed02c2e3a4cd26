"""A result's verdicts for other tools: as a pandas data frame, or on MLflow's traces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from oloproof.model.case import Case, Judgment, Trial
from oloproof.model.errors import SetupError, StoreError
from oloproof.model.result import Result
from oloproof.model.run import Arm
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.words import count, some
from oloproof.privacy import Masker, redacted
from oloproof.reports.json import Data, some_fields
from oloproof.reports.wording import counted

_COLUMNS = {
    "suite": "string",
    "system": "string",
    "case_id": "string",
    "repeat": "Int64",
    "group_id": "string",
    "criterion": "string",
    "turn": "Int64",
    "status": "string",
    "passed": "boolean",
    "score": "Float64",
    "label": "string",
    "rationale": "string",
    "error": "string",
}
"""The data frame's. With these types a missing value is NA, and never False or 0."""

_SOURCE = "oloproof"
_SESSION = "mlflow.trace.session"
_RUN = "oloproof.run_id"


def result_frame(result: Result) -> Any:
    """A data frame with a row for each verdict."""
    try:
        import pandas
    except ImportError:
        raise SetupError("to_pandas needs pandas; run: pip install pandas") from None

    result = redacted(result, with_rows=True)
    rows = [
        _row(arm, case, judgment)
        for arm in result.arms
        for case, trial in counted(result, arm)
        for judgment in _judgments(arm, case, trial)
    ]
    for arm in result.arms:
        cases = {case.key: case for case in arm.suite.cases}
        rows += [_row(arm, cases[found.key[2:]], found.judgment) for found in arm.preferences]
    keys = dict.fromkeys(key for row in rows for key in row)
    return pandas.DataFrame(rows, columns=list({**_COLUMNS, **keys})).astype(_COLUMNS)


def _judgments(arm: Arm, case: Case, trial: Trial | None) -> Iterator[Judgment]:
    """A planned verdict that was never reached has a row too, as it counts in the metric."""
    cause = "did not run" if trial is None else trial.recording.error or "was not evaluated"
    for spec in arm.suite.evaluators:
        own = [j for j in trial.judgments if j.criterion == spec.criterion] if trial else []
        planned = arm.suite.planned_turns(case) if spec.scope == "turn" else None
        turns = range(1, planned + 1) if planned else [None]
        yield from own or (Judgment(criterion=spec.criterion, turn=t, error=cause) for t in turns)


def _row(arm: Arm, case: Case, judgment: Judgment) -> dict[str, Any]:
    status = "excluded" if judgment.excluded else "observed"
    row = {
        "suite": arm.suite.name,
        "system": arm.system,
        "case_id": case.id,
        **some_fields(case, "repeat", "group_id"),
        **some_fields(judgment, "criterion", "turn", "passed", "score", "label", "error"),
        "status": status if judgment.error is None else "missing",
        "rationale": judgment.rationale or None,
        **{f"metadata.{key}": value for key, value in case.metadata.items()},
    }
    return {_storable(key): _storable(value) for key, value in row.items()}


def _storable(value: Any) -> Any:
    """pandas may keep text as UTF-8, which has no lone surrogates."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def log_to_mlflow(result: Result) -> int:
    """Log a conversation's verdicts on its first trace, and a turn's on its own.

    Uses MLflow's current tracking store. A verdict replaces the one that an earlier call logged
    for the same suite, system and criterion. Returns how many assessments were written.
    """
    try:
        import mlflow
    except ImportError:
        raise SetupError(
            "log_to_mlflow needs MLflow: install pytest-oloproof with its mlflow extra, or run "
            'pip install "mlflow>=3.4"'
        ) from None

    verdicts = [
        verdict
        for arm in result.arms
        for trial in arm.trials.values()
        for verdict in _verdicts_on_traces(trial, arm.suite.evaluators)
    ]
    if not verdicts:
        raise SetupError(
            f"no conversation in {result.run.id} has a trace id; score MLflow traces as recorded "
            '(system=None), or have the adapter reply with a "trace_id"'
        )
    ids = dict.fromkeys(trace_id for trace_id, *_ in verdicts)
    # Only the verdicts are sent, and masking the rest could spoil a trace's id.
    masker = Masker(result.run.redact)
    try:
        mlflow.flush_trace_async_logging()  # MLflow writes traces in the background.
        infos = {key: getattr(mlflow.get_trace(key, silent=True), "info", None) for key in ids}
        if absent := [trace_id for trace_id, info in infos.items() if info is None]:
            raise StoreError(
                f"MLflow's store lacks {count(len(absent), 'trace')} ({some(absent, 3)}), so "
                "nothing was logged; call mlflow.set_tracking_uri with the store they came from"
            )
        return sum(
            _log(mlflow, infos[trace_id], evaluator, masker.record(judgment), place, result.run.id)
            for trace_id, evaluator, judgment, place in verdicts
        )
    except mlflow.MlflowException as error:
        raise StoreError(f"MLflow refused a verdict: {error}; it is safe to call again") from error


def _verdicts_on_traces(
    trial: Trial, evaluators: Sequence[EvaluatorSpec]
) -> Iterator[tuple[str, EvaluatorSpec, Judgment, Data]]:
    """Each verdict with its trace's id, and the place by which an earlier one is the same."""
    recording = trial.recording
    traces = dict(enumerate(recording.artifacts.get("trace_ids", ()), 1))
    for turn in recording.conversation.turns if recording.conversation else ():
        if isinstance(trace_id := turn.extra.get("trace_id"), str):
            traces[turn.index] = trace_id
    judgments = {(judgment.criterion, judgment.turn): judgment for judgment in trial.judgments}
    for evaluator in evaluators if traces else ():
        for index in traces if evaluator.scope == "turn" else (None,):
            judgment = judgments.get((evaluator.criterion, index)) or Judgment(
                criterion=evaluator.criterion, error=recording.error or "no verdict was reached"
            )
            place = {
                "oloproof.suite": trial.suite,
                "oloproof.system": trial.system,
                "oloproof.repeat": str(trial.repeat),
                "oloproof.turn": str(index or "all"),
            }
            yield traces[index or min(traces)], evaluator, judgment, place


def _log(
    mlflow: Any, info: Any, evaluator: EvaluatorSpec, judgment: Judgment, place: Data, run_id: str
) -> bool:
    entities = mlflow.entities
    earlier = [
        found
        for found in info.assessments
        if (found.name, found.source.source_id) == (judgment.criterion, _SOURCE)
        and place.items() <= (found.metadata or {}).items()
    ]
    is_new = not judgment.excluded and all(found.metadata[_RUN] != run_id for found in earlier)
    if is_new:
        metadata = {**place, _RUN: run_id}
        if judgment.label is not None:
            metadata["oloproof.label"] = judgment.label
        if evaluator.scope != "turn" and _SESSION in info.trace_metadata:
            metadata[_SESSION] = info.trace_metadata[_SESSION]  # How MLflow marks a session's.
        values = (judgment.passed, judgment.score, judgment.label)
        if judgment.error is None:
            outcome = {"value": next(value for value in values if value is not None)}
        else:
            outcome = {"error": entities.AssessmentError("MISSING", judgment.error)}
        mlflow.log_feedback(
            trace_id=info.trace_id,
            name=judgment.criterion,
            source=entities.AssessmentSource(
                "LLM_JUDGE" if evaluator.is_judge else "CODE", _SOURCE
            ),
            rationale=judgment.rationale or None,
            metadata=metadata,
            **outcome,
        )
    for found in earlier:
        # One that a person overrode is no longer valid, and stays as the record of that.
        if found.metadata[_RUN] != run_id and found.valid is not False:
            mlflow.delete_assessment(info.trace_id, found.assessment_id)
    return is_new
