"""A judge's metric as people would have given it, from an audit or from labels of other runs.

A `Calibration` is what is known of the judge's errors, and `Copies` finds the errors that repeat.
An `Adjustment` puts those, or an audit, together with one measurement.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from oloproof import stats
from oloproof.calibration.audits import LATER_LOOK, AuditedValue, RunAudit, case_digest, n_labelled
from oloproof.calibration.labels import Judged, judged_in, labels_by_item
from oloproof.calibration.trust import Patterns, class_samples
from oloproof.metrics.measure import Bounds, Measurement
from oloproof.metrics.values import Absent, Row, Series
from oloproof.model.case import Case
from oloproof.model.run import Arm
from oloproof.model.spec import share
from oloproof.model.validation import Adjusted, Label, Trust, Validation
from oloproof.model.words import count

if TYPE_CHECKING:
    from oloproof.stats import melding

_NEGLIGIBLE = 0.1
"""Copies that add no more than this share to the labels' own variance are ignored."""
_NO_GAPS = (0.0, 0.0), (0.0, 0.0)


@attrs.frozen(kw_only=True)
class Lumps:
    """One system's verdicts that share their errors, each figure as a share of all its values."""

    size: float
    """The largest lump. All are taken to be as large, since an average would hide that one."""
    passed: float
    failed: float
    in_baseline: bool


@attrs.frozen(kw_only=True)
class Calibration:
    """One rule's view of the judge behind its metric."""

    series: Series
    compares: bool
    asked: str | None
    """The `judge_errors` that the rule or its policy names, if either does."""
    auditable: bool
    """Whether an audit could decide this kind of rule."""
    trust: Trust
    record: Validation | None
    refused: bool
    """Whether the judge has a record that cannot be believed."""
    patterns: Patterns
    kind_patterns: Patterns
    """With conflicts settled for the judge, so that they earn no credit as false alarms."""
    scale: float = 1.0
    """For planning: as if there were this many times as many labels."""
    lumps: tuple[Lumps, ...] = ()
    """The measured verdicts whose errors repeat, where there are enough of them to matter."""

    @property
    def needs_audit(self) -> bool:
        """By default a PASS does, since no older label can show a new kind of failure."""
        return self.asked in (None, "audited") and self.auditable

    @property
    def carries(self) -> bool:
        """Whether labels from other runs may pass the rule."""
        return self.trust.valid and not self.needs_audit

    @property
    def melds(self) -> bool:
        """Whether the values are single passes and fails, or preferences, and so can be melded."""
        return self.series.is_pairwise or self.series.is_binary

    @property
    def basis(self) -> str:
        """What an interval rests on where there is no audit.

        A correction gives credit for the false alarms that it expects. Where errors come in lumps
        there may be none at all, so no credit is due.
        """
        corrects = self.asked == "corrected" and self.melds and not self.lumps
        return "corrected" if corrects else "bounded"

    def carry(self, bounds: Bounds, tail: float, decided: float = 1.0) -> Bounds:
        """Fixed bounds on the judge's scale, as bounds on people's that each miss with `tail`.

        `decided` is the share of a pairwise judge's values that are no tie.
        """
        from oloproof.stats import melding

        if not self.melds:
            return self._allow_for_lumps(self._widen(bounds, tail), tail)
        low, high = self._value_range
        ends = melding.fixed_ends(*((bound - low) / (high - low) for bound in bounds))
        melded = self.outward(self._meld(ends, tail, decided, rough=False), bounds)
        return self._allow_for_lumps(melded, tail)

    def carry_sample(
        self, sample: stats.Sample, tail: float, decided: float = 1.0, *, rough: bool = False
    ) -> Bounds:
        """The interval for what people would have said of values that the judge gave."""
        from oloproof.stats import melding

        if not self.melds:
            return self.carry(stats.dirichlet(sample, 1 - 2 * tail), tail)
        ends = melding.ends(sample, rough=rough)
        bounds = self._meld(ends, tail, decided, rough=rough)
        if not self.lumps:
            return bounds
        return self._allow_for_lumps(bounds, tail, self._meld(ends, 0.5, decided, rough=True))

    def _allow_for_lumps(
        self, bounds: Bounds, tail: float, middles: Bounds | None = None
    ) -> Bounds:
        """Widen an interval by what a few errors on much-repeated transcripts could hide.

        That doubt is independent of the interval's own. So where the middle of each end's
        distribution is known, the two add as standard errors do.
        """
        from oloproof.stats import melding

        if not self.lumps:
            return bounds
        samples = class_samples(self.patterns, self.scale)
        passes, fails = (melding.low(sample, rough=True) for sample in samples)
        down = []
        up = []
        for lumps in self.lumps:
            passed = lumps.passed / lumps.size
            failed = lumps.failed / lumps.size
            missed = lumps.size * melding.unseen_errors(failed, fails, passed, tail)
            false_alarms = lumps.size * melding.unseen_errors(passed, passes, failed, tail)
            down.append(false_alarms if lumps.in_baseline else missed)
            up.append(missed if lumps.in_baseline else false_alarms)
        low, high = self.series.value_range
        width = high - low
        if self.compares and not self.series.is_pairwise:
            low, high = -width, width
        lower, upper = middles or bounds
        lower -= math.hypot(lower - bounds[0], *(width * share for share in down))
        upper += math.hypot(bounds[1] - upper, *(width * share for share in up))
        return max(lower, low), min(upper, high)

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
        if self.series.is_pairwise:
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

        lows = [melding.low(x, rough=rough) for x in class_samples(self.patterns, self.scale)]
        highs = [melding.constant(1.0)] * 2
        if self.basis == "corrected":
            samples = class_samples(self.kind_patterns, self.scale)
            highs = [melding.high(sample, rough=rough) for sample in samples]
        rates = melding.ClassRates(*lows, *highs)
        if self.compares and not self.series.is_pairwise:
            lower, upper = melding.corrected_difference(judged, rates, tail, rough=rough)
        else:
            # A pairwise judge may lean to the candidate's style. That does not cancel between two
            # sides, as a lenient judge's passes do, so its wins are corrected like a pass rate.
            lower, upper = melding.corrected_rate(judged, rates, tail, decided=decided, rough=rough)
        low, high = self._value_range
        return low + lower * (high - low), low + upper * (high - low)

    def _widen(self, bounds: Bounds, tail: float) -> Bounds:
        """For scores and pass^j: the judge is taken to be as wrong as its labels allow."""
        samples = class_samples(self.patterns, self.scale)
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


@attrs.define
class _Lump:
    """Verdicts on which a judge errs together or not at all."""

    size: float = 0.0
    passed: float = 0.0
    by_unit: dict[object, float] = attrs.Factory(lambda: collections.defaultdict(float))


class Copies:
    """Finds the verdicts whose errors repeat from one independent unit to another.

    Labels measure a judge's errors over distinct transcripts, but an error on a transcript repeats
    with every copy of it. Where each trial is a unit, it is also taken to repeat with every trial
    of its case. Copies within one unit need nothing more, since the unit is one cluster.
    """

    def __init__(
        self, calibration: Calibration, *, by_trial: bool, baseline: Arm | None = None
    ) -> None:
        self._calibration = calibration
        self._judge = calibration.series.spec
        self._by_trial = by_trial
        # A verdict that people share is no error, however common. But `corrected` gives credit for
        # the errors that it expects, so their absence misleads it too.
        self._confirmed: dict[str, set[str]] = collections.defaultdict(set)
        if calibration.record is not None and calibration.basis == "bounded":
            for label in (*calibration.record.labels, *calibration.record.reading):
                self._confirmed[label.item].add(label.people)
        self._values = 0
        self._pairs = 0.0
        self._lumps: dict[tuple[bool, object], _Lump] = collections.defaultdict(_Lump)
        self._first_case: dict[str, object] = {}
        self._baseline: dict[object, list[Judged]] = collections.defaultdict(list)
        if baseline is not None and not calibration.series.is_pairwise:
            for verdict in judged_in(baseline, self._judge):
                self._baseline[self._paired_by(verdict.transcript.case)].append(verdict)

    def _paired_by(self, case: Case) -> object:
        return case.key if self._by_trial else case.id

    def add(self, arm: Arm, rows: Iterable[Row]) -> None:
        cases = []
        for case, cells in rows:
            if counted := sum(not isinstance(cell, Absent) for cell in cells):
                self._values += counted
                cases.append(case)
        verdicts = collections.defaultdict(list)
        for verdict in judged_in(arm, self._judge, cases):
            verdicts[verdict.transcript.case.key].append(verdict)
        for case in cases:
            for verdict, weight in self._weights(case, verdicts[case.key]):
                if self._confirmed.get(verdict.item) != {verdict.answer}:
                    self._add(case, verdict, weight)

    def _weights(self, case: Case, verdicts: list[Judged]) -> Iterator[tuple[Judged, float]]:
        """What each verdict adds to a trial's value. One that both systems got cancels out."""
        olds = self._baseline.get(self._paired_by(case), [])
        trials = len({old.key for old in olds})
        weights: dict[tuple[str, str], float] = collections.defaultdict(float)
        examples = {}
        for verdict, weight in [*((x, 1.0) for x in verdicts), *((x, -1 / trials) for x in olds)]:
            weights[verdict.item, verdict.answer] += weight
            examples[verdict.item, verdict.answer] = verdict
        return ((examples[key], weight) for key, weight in weights.items() if abs(weight) > 1e-9)

    def _add(self, case: Case, verdict: Judged, weight: float) -> None:
        if self._judge.scope == "pair" and verdict.answer == "tie":
            return
        name: object = verdict.item
        if self._by_trial:
            name = self._first_case.setdefault(verdict.item, (case.id, verdict.transcript.turn))
        lump = self._lumps[weight < 0, name]
        unit = case.key if self._by_trial else case.cluster
        weight = abs(weight)
        self._pairs += weight * (lump.size - lump.by_unit[unit])
        lump.size += weight
        lump.by_unit[unit] += weight
        lump.passed += weight * share(self._judge, verdict.answer, self._calibration.series.label)

    @property
    def chance(self) -> float:
        """The chance that two values share an error, less the part of it that is negligible."""
        if not self._pairs:
            return 0.0
        negligible = _NEGLIGIBLE / max(self._calibration.trust.n_labels, 1)
        return max(2 * self._pairs / self._values**2 - negligible, 0.0)

    def lumps(self) -> tuple[Lumps, ...]:
        """The repeated verdicts of the candidate and of the baseline, where they matter."""
        sides = collections.defaultdict(list)
        for (in_baseline, _), lump in self._lumps.items():
            if len(lump.by_unit) > 1:
                sides[in_baseline].append(lump)
        return tuple(
            Lumps(
                size=max(lump.size for lump in repeated) / self._values,
                passed=sum(lump.passed for lump in repeated) / self._values,
                failed=sum(lump.size - lump.passed for lump in repeated) / self._values,
                in_baseline=in_baseline,
            )
            for in_baseline, repeated in sides.items()
            if self.chance
        )


@attrs.frozen
class Adjustment:
    """One measurement of a judge, with the labels that say what people would have found."""

    measured: Measurement
    calibration: Calibration
    audit: RunAudit | None = None
    """None where labels from any run decide."""
    values: tuple[AuditedValue, ...] = ()
    """The audit's draws from this slice."""

    def bounds(self, *, divisor: int = 1, missing_at: int | None = None) -> Bounds:
        """The interval, with each end's error divided by `divisor`.

        `missing_at` puts every missing value and skipped label at its lowest (0) or highest (1).
        """
        measured = self.measured
        sample = measured.sample if missing_at is None else measured.with_missing_at(missing_at)
        divisor *= LATER_LOOK if self.audit and self.audit.has_grown else 1
        found = []
        if measured.level is not None:
            found.append(self._at_the_end(sample, (1 - measured.level) / 2 / divisor, missing_at))
        # An audit stops no run, so it needs the bets only where something else stopped it.
        if measured.early_tail and (self.audit is None or measured.level is None):
            found.append(self._at_any_time(sample, measured.early_tail / 2 / divisor, missing_at))
        lower = max(bounds[0] for bounds in found)
        upper = min(bounds[1] for bounds in found)
        if self.audit or divisor > 1 or missing_at is not None:
            return lower, upper
        return self.calibration.outward((lower, upper), measured.bounds)

    def _at_the_end(self, sample: stats.Sample, tail: float, missing_at: int | None) -> Bounds:
        """The interval for a run that was played to its planned size."""
        if self.audit and len(self.values) == self._n_planned:
            # Every value was drawn, so the judge's verdicts have nothing to add.
            labels = attrs.evolve(_people(self.values, missing_at), largest=sample.largest)
            return stats.dirichlet(labels, 1 - 2 * tail)
        if self.audit:
            return self._audited(sample, tail, missing_at, None)
        if self.measured.metric.method == "betting":
            return self.calibration.carry(stats.betting(sample, 1 - 2 * tail), tail, self.decided)
        return self.calibration.carry_sample(sample, tail, self.decided)

    def _at_any_time(self, sample: stats.Sample, tail: float, missing_at: int | None) -> Bounds:
        """Under `stop_early`, `tail` goes to the bets and as much again to the judge's errors."""
        own = stats.anytime(sample, tail)
        if self.audit is None:
            return self.calibration.carry(own, tail, self.decided)
        both = [self._audited(sample, tail, missing_at, end) for end in own]
        return min(bounds[0] for bounds in both), max(bounds[1] for bounds in both)

    def _audited(
        self, sample: stats.Sample, tail: float, missing_at: int | None, pass_share: float | None
    ) -> Bounds:
        from oloproof.stats import melding

        if self.audit and self.audit.is_tuned_on:
            # The judge is right more often on items that its rubric was fitted to than on the rest
            # of the run. So its verdicts are not used, and the labels count as a plain sample.
            labels = _people(self.values, missing_at)
            return melding.audited_rate(sample, labels, labels, tail, pass_share=1.0)
        passed = _people((value for value in self.values if value.judge), missing_at)
        failed = _people((value for value in self.values if not value.judge), missing_at)
        return melding.audited_rate(sample, passed, failed, tail, pass_share=pass_share)

    @property
    def _n_planned(self) -> int:
        return self.measured.metric.n_observed + self.measured.metric.n_missing

    @property
    def decided(self) -> float:
        """The share of a pairwise judge's values that are, or could be, no tie."""
        metric = self.measured.metric
        if metric.preferences is None:
            return 1.0
        return 1 - metric.preferences.ties / self._n_planned

    @property
    def has_gaps(self) -> bool:
        """Whether any value is missing, or any drawn item has no clear label."""
        unclear = any(len(value.people) != 1 for value in self.values)
        return unclear or self.measured.metric.n_missing > 0

    def estimate(self) -> float | None:
        judged = self.measured.metric.estimate
        if judged is None:
            return None
        if self.audit is None:
            return self.calibration.estimate(judged, self.decided)
        if not n_labelled(self.values):
            return None
        if self.audit.is_tuned_on:
            return people_rates(attrs.evolve(value, judge=1.0) for value in self.values)[0]
        on_passes, on_fails = people_rates(self.values)
        return judged * on_passes + (1 - judged) * on_fails

    def adjusted(self) -> Adjusted:
        lower, upper = self.bounds()
        estimate = self.estimate()
        basis = "audited" if self.audit else self.calibration.basis
        n_labels = n_labelled(self.values) if self.audit else self.calibration.trust.n_labels
        if estimate is not None:
            estimate = min(max(estimate, lower), upper)
        return Adjusted(basis=basis, estimate=estimate, lower=lower, upper=upper, n_labels=n_labels)


def by_older_labels(measured: Measurement, calibration: Calibration) -> Adjustment:
    """Assumes that the judge errs on this run as it did where it was validated."""
    copies = Copies(calibration, by_trial=measured.by_trial, baseline=measured.baseline)
    copies.add(measured.arm, measured.rows)
    return Adjustment(measured, attrs.evolve(calibration, lumps=copies.lumps()))


def by_audit(measured: Measurement, calibration: Calibration, audit: RunAudit) -> Adjustment:
    """Assumes nothing about the judge: a poor one only widens the interval."""
    return Adjustment(measured, calibration, audit, values_within(audit.values, measured))


def values_within(
    values: Iterable[AuditedValue], measured: Measurement
) -> tuple[AuditedValue, ...]:
    """The draws from the cases that were measured, each named after the unit that it is in."""
    cases = {case_digest(case.id): case for case, _ in measured.rows}
    by_trial = measured.population == "dataset" and measured.level is not None

    def unit(number: int, case: Case) -> str:
        if by_trial and measured.series.spec.scope == "case":
            return f"trial {number}"
        return f"case {case.id}" if by_trial else f"cluster {case.cluster}"

    return tuple(
        attrs.evolve(value, case=unit(number, cases[value.case]))
        for number, value in enumerate(values)
        if value.case in cases
    )


def _people(values: Iterable[AuditedValue], missing_at: int | None) -> stats.Sample:
    """People's answers, clustered by unit. One that was skipped or is disputed is unknown."""
    unknown = (0.0, 1.0) if missing_at is None else (float(missing_at),)
    clusters: dict[str, list[Iterable[float]]] = collections.defaultdict(list)
    for value in values:
        clusters[value.case].append(value.people if len(value.people) == 1 else unknown)
    units = collections.Counter(
        (sum(map(min, answers)), sum(map(max, answers)), len(answers))
        for answers in clusters.values()
    )
    largest = max(map(len, clusters.values()), default=1)
    return stats.Sample(units=units, value_range=(0.0, 1.0), largest=largest)


def people_rates(values: Iterable[AuditedValue]) -> tuple[float, float]:
    """People's pass rates on the judge's passes and fails. With no label, it is taken as right."""
    answers = collections.defaultdict(list)
    for value in values:
        if value.people:
            answers[value.judge].append(sum(value.people) / len(value.people))
    on_passes, on_fails = (answers[verdict] or [verdict] for verdict in (1.0, 0.0))
    return sum(on_passes) / len(on_passes), sum(on_fails) / len(on_fails)


def with_known_errors(
    bounds: Bounds, measured: Measurement, validations: Sequence[Validation], level: float
) -> Bounds:
    """An interval, moved by what people have said of this run's own verdicts.

    Labels on these transcripts hold whatever the judge's error rates were elsewhere, and also for
    scores and comparisons, which have no audit.
    """
    series = measured.series
    labels = labels_by_item(series.spec, validations)
    if not labels:
        return bounds
    baseline = None if series.is_pairwise else measured.baseline
    seen, likely = _gaps(measured, measured.arm, labels, level)
    old_seen, old_likely = _gaps(measured, baseline, labels, level) if baseline else _NO_GAPS
    down = min(seen[0] - old_seen[1], likely[1] - old_likely[0])
    up = max(seen[1] - old_seen[0], likely[0] - old_likely[1])
    low, high = series.value_range
    # One overturned trial can move the pass^j of its case j times as far as the pass rate.
    scale = (high - low) * (series.power or 1)
    return bounds[0] + down * scale, bounds[1] + up * scale


def _gaps(
    measured: Measurement, arm: Arm, labels: Mapping[str, list[Label]], level: float
) -> tuple[Bounds, Bounds]:
    """People's mean less the judge's for one system, as a share of the values' range.

    The first bounds hold if the unlabelled verdicts are all right, and differ where people
    disagree. The second are the interval if the unlabelled verdicts are like the labelled.
    """
    series = measured.series
    counted = {case.id for case, cells in measured.rows if any(isinstance(x, float) for x in cells)}
    verdicts = list(judged_in(arm, series.spec, (x for x in arm.suite.cases if x.id in counted)))
    gaps = []
    for verdict in verdicts:
        if given := labels.get(verdict.item):
            people = [share(series.spec, label.people, series.label) for label in given]
            judged = share(series.spec, verdict.answer, series.label)
            gaps.append((min(people) - judged, max(people) - judged, 1))
    if not gaps:
        return _NO_GAPS
    least, most, _ = map(math.fsum, zip(*gaps, strict=True))
    sample = stats.Sample(units=collections.Counter(gaps), value_range=(-1.0, 1.0), largest=1)
    return (least / len(verdicts), most / len(verdicts)), stats.dirichlet(sample, level)


def describe(adjustment: Adjustment, adjusted: Adjusted) -> str:
    """The adjusted figure and what it rests on, for a reader who knows no statistics."""
    sign = "+z" if adjustment.calibration.compares else "z"
    figure = f"between {adjusted.lower:{sign}.3f} and {adjusted.upper:{sign}.3f}"
    if adjusted.estimate is not None:
        figure = f"about {adjusted.estimate:{sign}.3f}, {figure}"
    judged = adjustment.measured.metric.estimate
    opening = f"The judge says {judged:{sign}.3f}. People would say {figure}."
    labels = count(adjusted.n_labels, "label")
    if adjustment.audit:
        skipped = len(adjustment.values) - adjusted.n_labels
        gaps = f", and counts the {skipped:,} skipped as unknown" if skipped else ""
        return f"{opening} That rests on an audit, {labels} drawn at random from this run{gaps}."
    if adjustment.calibration.lumps:
        labels += ", allows for errors that repeat with a transcript or a case"
    if adjusted.basis == "corrected":
        return (
            f"{opening} That rests on {labels} and corrects for the judge's errors both ways, so "
            "it holds only if the judge errs here just as it did on those (corrected)."
        )
    return (
        f"{opening} That rests on {labels}, and holds if the judge errs here no more often than "
        "it did on those (bounded)."
    )
