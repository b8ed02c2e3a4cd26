"""Which conversations to read, where a rule did not pass or a case got worse."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable

import attrs

from oloproof.model.case import Trial, TrialKey
from oloproof.model.result import Comparison, Decision, Result
from oloproof.model.run import Arm
from oloproof.model.spec import BODY, EvaluatorSpec


@attrs.frozen
class Reading:
    """How one metric's values are read from a trial."""

    spec: EvaluatorSpec
    label: str | None

    def values(self, trial: Trial) -> list[float]:
        own = (j for j in trial.judgments if j.criterion == self.spec.criterion)
        found = (self.spec.value(judgment, self.label) for judgment in own)
        return [value for value in found if value is not None]

    def is_missing(self, trial: Trial | None) -> bool:
        if trial is None or trial.recording.error is not None:
            return True
        own = [j for j in trial.judgments if j.criterion == self.spec.criterion]
        return not own or any(judgment.error is not None for judgment in own)


def reading_of(arm: Arm, name: str, power: int | None = None) -> Reading | None:
    """None for a pairwise judge's metric, which is in no trial."""
    for spec in arm.suite.evaluators:
        if name in spec.metrics:
            return Reading(spec, spec.metrics[name])
        if name == f"{spec.criterion}.pass^{power}":
            return Reading(spec, None)
    return None


def lower_is_better(decision: Decision) -> bool:
    least, most = decision.limits
    return least is None and most is not None


def beyond_limit(decision: Decision, arm: Arm) -> dict[TrialKey, str]:
    """The trials with a value on the wrong side of a `min` or a `max`, each with that in words.

    A failed verdict speaks for itself. This finds the score of 1 out of 5, which fails nothing.
    """
    metric = decision.measured
    least, most = decision.limits
    reading = reading_of(arm, metric.metric, metric.power)
    if reading is None or metric.baseline or (least is None and most is None):
        return {}
    if reading.spec.is_pass_rate and reading.label is None and most is None:
        return {}
    found = {}
    for key, trial in _planned(decision, arm).items():
        values = reading.values(trial) if trial else []
        wrong = [value for value in values if _is_outside(value, least, most)]
        if wrong:
            worst = min(wrong) if most is None else max(wrong)
            found[key] = f"{metric.metric} is {worst:g}, wanted {decision.requirement}"
    return found


def _is_outside(value: float, least: float | None, most: float | None) -> bool:
    return (least is not None and value < least) or (most is not None and value > most)


def _planned(decision: Decision, arm: Arm) -> dict[TrialKey, Trial | None]:
    """The trials of the rule's slice."""
    case_ids = decision.measured.case_ids
    chosen = None if case_ids is None else set(case_ids)
    return {
        (arm.suite.name, arm.system, case.id, case.repeat): trial
        for case, trial in arm
        if chosen is None or case.id in chosen
    }


def counting_against(decision: Decision, arm: Arm, pair: Comparison | None) -> set[TrialKey]:
    """The planned trials that hold a rule back: by their values, or by having none."""
    metric = decision.measured
    planned = _planned(decision, arm)
    if decision.regressions is not None:
        case_ids = {*decision.regressions.broke, *decision.regressions.unknown}
        return {key for key in planned if key[2] in case_ids}
    reading = reading_of(arm, metric.metric, metric.power)
    if reading is None:
        return _lost_pairs(arm, metric.metric) & planned.keys()
    missing = {key for key, trial in planned.items() if reading.is_missing(trial)}
    if metric.baseline:
        case_ids = _moved(decision, reading, pair)
        return missing | {key for key in planned if key[2] in case_ids}
    if reading.spec.is_pass_rate and reading.label is None and not lower_is_better(decision):
        failed = (key for key, trial in planned.items() if trial and 0 in reading.values(trial))
        return missing.union(failed)
    return missing.union(beyond_limit(decision, arm))


def _moved(decision: Decision, reading: Reading, pair: Comparison | None) -> set[str]:
    """The cases that got worse; for a rule with a limit on each side, those that changed."""
    if pair is None:
        return set()
    names = {decision.metric, reading.spec.criterion}
    changes = [pair.worse] if None in decision.limits else [pair.worse, pair.better]
    return {case_id for side in changes for case_id, own in side.items() if names & set(own)}


def _lost_pairs(arm: Arm, criterion: str) -> set[TrialKey]:
    return {
        preference.key
        for preference in arm.preferences
        if preference.judgment.criterion == criterion
        and (preference.judgment.score is None or preference.judgment.score < 0)
    }


def failed_tests(result: Result) -> list[str]:
    """The tests that failed outside any rule, those whose own asserts failed included."""
    run = result.run
    names = list(run.failed_tests or filter(None, [run.fault]))
    for arm in result.arms:
        if result.gate is None or arm.is_baseline:
            continue
        own = [d.measured for d in result.decisions if d.measured.suite == arm.suite.name]
        readings = [reading_of(arm, metric.metric, metric.power) for metric in own]
        measured = [reading.spec for reading in readings if reading]
        for spec in arm.suite.evaluators:
            if spec.type_name == BODY and spec not in measured:
                names += _failed_asserts(arm, spec.criterion)
    return list(dict.fromkeys(names))


def _failed_asserts(arm: Arm, criterion: str) -> list[str]:
    return [
        trial.node_id or trial.case_id
        for trial in arm.trials.values()
        for judgment in trial.judgments
        if judgment.criterion == criterion and judgment.metadata.get("outcome") == "failed"
    ]


class Merit:
    """Ranks the trials of a case, so that the page opens on the one that shows the trouble."""

    def __init__(self, result: Result, arm: Arm) -> None:
        self._falling = {d.metric for d in result.decisions if lower_is_better(d)}
        self._readings = {
            spec.criterion: Reading(spec, None)
            for spec in arm.suite.evaluators
            if spec.criterion in spec.metrics
        }
        self.scores = [name for name, one in self._readings.items() if one.spec.score_range]

    def on_metrics(self, trial: Trial | None, metrics: Iterable[str]) -> float:
        """The sum of each metric's mean, scaled to be 0 at its worst and 1 at its best."""
        if trial is None or trial.recording.error is not None:
            return -math.inf
        total = 0.0
        for name in metrics:
            reading = self._readings.get(name)
            values = reading.values(trial) if reading else None
            if reading is None or not values:
                continue
            low, high = reading.spec.score_range or (0.0, 1.0)
            share = (statistics.fmean(values) - low) / (high - low)
            total += 1 - share if name in self._falling else share
        return total

    def on_scores(self, trial: Trial | None) -> float:
        return self.on_metrics(trial, self.scores)
