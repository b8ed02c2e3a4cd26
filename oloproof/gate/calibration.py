"""What is known of a judge's errors, and how labels from any run move its interval."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from oloproof import stats
from oloproof.gate.limits import Bounds
from oloproof.gate.policy import Policy, Rule
from oloproof.gate.values import Series
from oloproof.model.validation import Trust, Validation
from oloproof.validation.audit import can_audit
from oloproof.validation.counts import NoRecord, Patterns, count_patterns, find_record
from oloproof.validation.trust import class_samples, trust_from

if TYPE_CHECKING:
    from oloproof.stats import melding


@attrs.frozen(kw_only=True)
class Calibration:
    """One rule's view of the judge behind its metric."""

    series: Series
    compares: bool
    asked: str
    """The `judge_errors` that the rule or its policy names."""
    auditable: bool
    trust: Trust
    record: Validation | None
    refused: bool
    """Whether the judge has a record that cannot be believed."""
    patterns: Patterns
    kind_patterns: Patterns
    """With conflicts settled for the judge, so that they earn no credit as false alarms."""
    scale: float = 1.0
    """For planning: as if there were this many times as many labels."""
    copies: float = 0.0
    """The chance that two of the measured values are verdicts on one transcript."""

    @property
    def worth(self) -> float:
        """What each label counts for, given that the judge's errors repeat with the copies."""
        return 1 / (1 / self.scale + self.trust.n_labels * self.copies)

    @property
    def needs_audit(self) -> bool:
        return self.asked == "audited" and self.auditable

    @property
    def carries(self) -> bool:
        """Whether labels from other runs may decide the rule."""
        return self.trust.valid and not self.needs_audit

    @property
    def melds(self) -> bool:
        """Whether the values are single passes and fails, or preferences, and so can be melded."""
        spec = self.series.spec
        return spec.scope == "pair" or (spec.score_range is None and self.series.power is None)

    @property
    def basis(self) -> str:
        """What an interval rests on where there is no audit."""
        return "corrected" if self.asked == "corrected" and self.melds else "bounded"

    def carry(self, bounds: Bounds, tail: float, decided: float = 1.0) -> Bounds:
        """Fixed bounds on the judge's scale, as bounds on people's that each miss with `tail`.

        `decided` is the share of a pairwise judge's values that are no tie.
        """
        from oloproof.stats import melding

        if not self.melds:
            return self._widen(bounds, tail)
        low, high = self._value_range
        ends = melding.fixed_ends(*((bound - low) / (high - low) for bound in bounds))
        return self.outward(self._meld(ends, tail, decided, rough=False), bounds)

    def carry_sample(
        self, sample: stats.Sample, tail: float, decided: float = 1.0, *, rough: bool = False
    ) -> Bounds:
        """The interval for what people would have said of values that the judge gave."""
        from oloproof.stats import melding

        if not self.melds:
            return self._widen(stats.dirichlet(sample, 1 - 2 * tail), tail)
        return self._meld(melding.ends(sample, rough=rough), tail, decided, rough=rough)

    def outward(self, adjusted: Bounds, own: Bounds) -> Bounds:
        """`bounded` only ever widens the judge's own interval, whatever the rounding."""
        if self.basis != "bounded":
            return adjusted
        return min(adjusted[0], own[0]), max(adjusted[1], own[1])

    def estimate(self, judged: float, decided: float = 1.0) -> float | None:
        """The judge's figure, corrected by its class rates as they were measured."""
        if not self.melds or self.trust.pass_rate is None or self.trust.fail_rate is None:
            return None
        passes = self.trust.pass_rate.estimate
        fails = self.trust.fail_rate.estimate
        if passes is None or fails is None or passes + fails <= 1:
            return None
        if self.series.spec.scope == "pair":
            judged -= decided * (passes - fails)
        elif not self.compares:
            judged -= 1 - fails
        low, high = self._value_range
        return min(max(judged / (passes + fails - 1), low), high)

    @property
    def _value_range(self) -> Bounds:
        return (-1.0, 1.0) if self.compares else (0.0, 1.0)

    def _meld(self, judged: melding.Ends, tail: float, decided: float, *, rough: bool) -> Bounds:
        from oloproof.stats import melding

        lows = [melding.low(x, rough=rough) for x in class_samples(self.patterns, self.worth)]
        highs = [melding.constant(1.0)] * 2
        if self.basis == "corrected":
            samples = class_samples(self.kind_patterns, self.worth)
            highs = [melding.high(sample, rough=rough) for sample in samples]
        rates = melding.ClassRates(*lows, *highs)
        if self.compares and self.series.spec.scope != "pair":
            lower, upper = melding.corrected_difference(judged, rates, tail, rough=rough)
        else:
            # A pairwise judge may lean to the candidate's style. That does not cancel between two
            # sides, as a lenient judge's passes do, so its wins are corrected like a pass rate.
            lower, upper = melding.corrected_rate(judged, rates, tail, decided=decided, rough=rough)
        low, high = self._value_range
        return low + lower * (high - low), low + upper * (high - low)

    def _widen(self, bounds: Bounds, tail: float) -> Bounds:
        """For scores and pass^j: the judge is taken to be as wrong as its labels allow."""
        samples = class_samples(self.patterns, self.worth)
        passes, fails = (stats.dirichlet(sample, 1 - 2 * tail)[0] for sample in samples)
        # All j passes must be seen, while one seen fail is enough.
        passes **= self.series.power or 1
        lower, upper = bounds
        low, high = self.series.value_range
        if self.compares:
            separation = max(passes + fails - 1, 1e-9)
            lower = min(lower, max(lower / separation, low - high))
            return lower, max(upper, min(upper / separation, high - low))
        lower = max(high - (high - lower) / max(fails, 1e-9), low)
        return lower, min(low + (upper - low) / max(passes, 1e-9), high)


def calibrate(
    rule: Rule, series: Series, policy: Policy, validations: Sequence[Validation]
) -> Calibration | None:
    """None where the rule takes its values as they are."""
    spec = series.spec
    asked = rule.judge_errors or policy.judge_errors
    auditable = can_audit(spec) and not (series.power or rule.compares or rule.counts)
    checked = policy.require_validated_evaluators or (asked == "audited" and auditable)
    if not spec.is_judge or not checked:
        return None
    metric = spec.criterion if series.power else series.name
    found = find_record(spec, validations)
    record = None if isinstance(found, NoRecord) else found
    patterns = record.metrics.get(metric, ()) if record else ()
    kind_patterns = patterns
    if record and record.labels and asked == "corrected":
        kind_patterns = count_patterns(spec, metric, record.labels, kindly=True)
    return Calibration(
        series=series,
        compares=rule.compares,
        asked=asked,
        auditable=auditable,
        trust=trust_from(spec, metric, found, policy),
        record=record,
        refused=isinstance(found, NoRecord) and found.refused,
        patterns=patterns,
        kind_patterns=kind_patterns,
    )
