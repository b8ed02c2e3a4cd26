"""The chance that more labels or more cases settle a judged rule.

A plan is worked out on the counts that it expects. Real counts vary, and today's figure may be
off, so its interval is then shifted by the error that the new evidence could reveal.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence
from statistics import NormalDist

import attrs

from oloproof import stats
from oloproof.advice.cases import resized
from oloproof.calibration.adjustment import people_rates, values_within
from oloproof.calibration.audits import LATER_LOOK, RunAudit, n_labelled
from oloproof.calibration.judge_errors import Calibration
from oloproof.gate.limits import verdict
from oloproof.gate.policy import Rule
from oloproof.metrics.measure import Bounds, Measurement
from oloproof.model.result import State

_LIKELY = 0.64
"""A plan aims at this chance, which leaves room for the forecast's own error."""
_SHIFTS = [NormalDist().inv_cdf((n + 0.5) / 40) for n in range(40)]
_USUAL_ERRORS = 0.3
"""Before any label: the share of a judge's rarer verdict that people are taken to overturn."""
_ALIKE = 0.2
"""The correlation that is assumed between labels of one conversation."""


@attrs.frozen(kw_only=True)
class Plan:
    """How much evidence there would be in all."""

    units: int
    audit: int | None = None
    """Labels drawn from the values that the rule measures."""
    labels: int | None = None
    """Labels from any run."""
    sample: int | None = None
    """The `--sample` of an audit that was begun, and can be decided only at its looks."""
    grows: bool = False
    """Whether that look is a later one than the first."""


@attrs.frozen(kw_only=True)
class Forecast:
    plan: Plan
    state: State
    """The outcome if the counts are as expected."""
    chance: float


@attrs.frozen(kw_only=True, slots=False)
class Forecaster:
    """Tries plans on one slice of a rule. Missing values are taken to get fixed."""

    rule: Rule
    measured: Measurement
    calibration: Calibration
    audit: RunAudit
    tail: float
    decided: float

    def smallest(self, plans: Sequence[Plan]) -> Forecast | None:
        """Of plans in rising order, the first that is likely to settle the rule."""
        forecast = functools.cache(self.forecast)
        if not plans or forecast(plans[-1]).chance <= 0.5:
            return None
        wanted = _LIKELY if forecast(plans[-1]).chance >= _LIKELY else 0.51
        index = bisect.bisect_left(plans, True, key=lambda plan: forecast(plan).chance >= wanted)
        return forecast(plans[index])

    def forecast(self, plan: Plan) -> Forecast:
        lower, upper = self._bounds(plan)
        state = verdict(self.rule, (lower, upper))[0]
        if state is State.INSUFFICIENT_EVIDENCE:
            return Forecast(plan=plan, state=state, chance=0.0)
        spread = self._spread(plan, (lower, upper))
        shifted = ((lower + z * spread, upper + z * spread) for z in _SHIFTS)
        settled = sum(verdict(self.rule, x)[0] is not State.INSUFFICIENT_EVIDENCE for x in shifted)
        return Forecast(plan=plan, state=state, chance=settled / len(_SHIFTS))

    def _bounds(self, plan: Plan) -> Bounds:
        from oloproof.stats import melding

        sample = resized(self.measured.observed, plan.units)
        if plan.audit is None:
            return self._scaled(plan).carry_sample(sample, self.tail, self.decided, rough=True)
        judged = self.measured.metric.estimate or 0.0
        on_passes, on_fails = self._people_rates
        metric = self.measured.metric
        tail = self._tail(plan)
        if plan.audit * metric.n_clusters >= metric.n_observed * plan.units:
            # Once everything is labelled, the gate goes by the labels alone.
            rate = judged * on_passes + (1 - judged) * on_fails
            return stats.dirichlet(self._stratum(plan.audit, rate, plan.units), 1 - 2 * tail)
        passed = self._stratum(plan.audit * judged, on_passes, plan.units)
        failed = self._stratum(plan.audit * (1 - judged), on_fails, plan.units)
        return melding.audited_rate(sample, passed, failed, tail, rough=True)

    def _tail(self, plan: Plan) -> float:
        return self.tail / LATER_LOOK if plan.grows else self.tail

    def _scaled(self, plan: Plan) -> Calibration:
        if plan.labels is None:
            return self.calibration
        return attrs.evolve(self.calibration, scale=plan.labels / self.calibration.trust.n_labels)

    def _stratum(self, labels: float, rate: float, units: int) -> stats.Sample:
        """Labels that fall in the same conversation are worth less than as many apart."""
        longest = self.measured.sample.largest
        crowding = labels / units * (1 - 1 / longest)
        worth = labels / (1 + _ALIKE * crowding)
        largest = min(longest, round(1 + crowding + 2.5 * math.sqrt(crowding)))
        counts = {(1.0, 1.0, 1): worth * rate, (0.0, 0.0, 1): worth * (1 - rate)}
        return stats.Sample(units=counts, value_range=(0.0, 1.0), largest=largest)

    @functools.cached_property
    def _audited(self) -> int:
        return n_labelled(values_within(self.audit.values, self.measured))

    @functools.cached_property
    def _people_rates(self) -> tuple[float, float]:
        """People's pass rates on the judge's passes and on its fails, as best known."""
        judged = self.measured.metric.estimate or 0.0
        if self.audit.decides:
            own = values_within(self.audit.values, self.measured)
            return people_rates(own if self._audited >= 10 else self.audit.values)
        truth = self.calibration.estimate(judged)
        pass_rate = self.calibration.trust.pass_rate
        if truth is None or pass_rate is None or pass_rate.estimate is None:
            both = judged - _USUAL_ERRORS * min(judged, 1 - judged)
            truth = judged
        else:
            both = min(truth * pass_rate.estimate, judged)
        on_passes = both / judged if judged else 1.0
        on_fails = (truth - both) / (1 - judged) if judged < 1 else 0.0
        return on_passes, min(on_fails, 1.0)

    def _spread(self, plan: Plan, planned: Bounds) -> float:
        """The standard deviation of the move that the new evidence makes in the interval."""
        error = functools.partial(self._standard_error, self._tail(plan))
        if plan.audit is None:
            now = self._bounds(Plan(units=self.measured.metric.n_clusters))
            return _gained(error(now), error(planned))
        if self.audit.decides and plan.units == self.measured.metric.n_clusters:
            now = self._bounds(attrs.evolve(plan, audit=max(self._audited, 1)))
            return _gained(error(now), error(planned))
        # A new audit has all of its own error, and today's guess at its result has more.
        return 1.5 * error(planned)

    def _standard_error(self, tail: float, bounds: Bounds) -> float:
        return (bounds[1] - bounds[0]) / (-2 * NormalDist().inv_cdf(tail))


def _gained(now: float, then: float) -> float:
    return math.sqrt(max(now**2 - then**2, 0.0))


def ladder(start: float, end: float) -> list[int]:
    """Round numbers from `start` to `end`, each about a fifth above the last."""
    steps = (10, 12, 15, 20, 25, 30, 40, 50, 60, 70, 80)
    numbers = (step * 10**power for power in range(6) for step in steps)
    last = [math.floor(end)] if start <= end else []
    return [*(number for number in numbers if start <= number < math.floor(end)), *last]
