"""Identical transcripts in one run. A judge that errs on one of them errs on them all.

Labels measure a judge's errors over distinct transcripts. Where a few make up much of a run, its
error rate there varies more, by the chance that two values are copies (Kish's design effect).
"""

from __future__ import annotations

import collections
from collections.abc import Iterable

from oloproof.gate.calibration import Calibration
from oloproof.gate.values import Absent, Row, cluster_of
from oloproof.model.answers import answer_of
from oloproof.model.case import Case, Trial
from oloproof.model.run import Arm
from oloproof.validation.identity import identity

_NEGLIGIBLE = 0.1
"""Copies that add no more than this share to the labels' own variance are ignored."""


class Copies:
    """Counts the pairs of copies that lie in different units. Clusters allow for the others."""

    def __init__(self, calibration: Calibration, *, by_trial: bool) -> None:
        self._calibration = calibration
        self._by_trial = by_trial
        self._confirmed = _confirmed(calibration)
        self._values = 0
        self._pairs = 0
        self._seen: collections.Counter[str] = collections.Counter()
        self._seen_in_unit: collections.Counter[tuple[str, object]] = collections.Counter()

    def add(self, arm: Arm, rows: Iterable[Row]) -> None:
        if self._calibration.compares:
            return  # The labels only scale a difference, so their worth cannot allow for this.
        for case, cells in rows:
            counted = sum(not isinstance(cell, Absent) for cell in cells)
            self._values += counted
            if counted and (trial := arm.trials.get(case.key)):
                self._add_trial(case, trial)

    def _add_trial(self, case: Case, trial: Trial) -> None:
        spec = self._calibration.series.spec
        unit = case.key if self._by_trial else cluster_of(case)
        for judgment in trial.judgments:
            answer = answer_of(spec, judgment) if judgment.criterion == spec.criterion else None
            if answer is None:
                continue
            item = identity(case, trial.recording, judgment.turn)
            if self._confirmed.get(item) == {answer}:
                continue
            self._pairs += self._seen[item] - self._seen_in_unit[item, unit]
            self._seen[item] += 1
            self._seen_in_unit[item, unit] += 1

    @property
    def chance(self) -> float:
        """The chance that two values are copies, less the part of it that is negligible."""
        if not self._pairs:
            return 0.0
        negligible = _NEGLIGIBLE / max(self._calibration.trust.n_labels, 1)
        return max(2 * self._pairs / self._values**2 - negligible, 0.0)


def _confirmed(calibration: Calibration) -> dict[str, set[str]]:
    """People's answers by transcript. A verdict that they share is no error, however common.

    `corrected` gives credit for the errors that it expects, so their absence misleads it too.
    """
    answers: dict[str, set[str]] = {}
    if calibration.record is not None and calibration.basis == "bounded":
        for label in (*calibration.record.labels, *calibration.record.reading):
            answers.setdefault(label.item, set()).add(label.people)
    return answers
