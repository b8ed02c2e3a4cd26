"""The values of a run's metrics, each worked out once however many rules name it."""

from __future__ import annotations

from collections.abc import Collection

import attrs

from oloproof.gate.differences import paired, preferred
from oloproof.gate.values import Row, Series, Tally, rows_of, tallies_of
from oloproof.model.case import TrialKey
from oloproof.model.run import Arm


class Table:
    """Arms are told apart by identity, so they must outlive the table."""

    def __init__(self, not_reached: Collection[TrialKey] = ()) -> None:
        self._not_reached = not_reached
        self._rows: dict[object, list[Row]] = {}
        self._tallies: dict[object, list[Tally]] = {}

    def rows(
        self, series: Series, arm: Arm, baseline: Arm | None = None, by_trial: bool = False
    ) -> list[Row]:
        """A row for each planned trial, or for `pass^j` each case. With a baseline, differences."""
        by_trial = by_trial and baseline is not None
        key = id(arm), id(baseline), series.name, series.low_is_good, by_trial
        if key not in self._rows:
            self._rows[key] = self._work_out(series, arm, baseline, by_trial)
        return self._rows[key]

    def _work_out(
        self, series: Series, arm: Arm, baseline: Arm | None, by_trial: bool
    ) -> list[Row]:
        if baseline is not None and series.is_pairwise:
            return preferred(arm, baseline, series, self._not_reached)
        if baseline is not None:
            return paired(self.rows(series, arm), self.rows(series, baseline), series, by_trial)
        if series.power is None:
            return rows_of(arm, series, self._not_reached)
        key = id(arm), series.spec.criterion, series.low_is_good
        if key not in self._tallies:
            passes = attrs.evolve(series, name=series.spec.criterion, power=None)
            self._tallies[key] = tallies_of(self.rows(passes, arm))
        return [(tally.case, (tally.power(series.power),)) for tally in self._tallies[key]]
