"""A judge's metric as people would have given it, from an audit or from labels of other runs."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

import attrs

from oloproof import stats
from oloproof.calibration.audits import LATER_LOOK, AuditedValue, RunAudit, case_digest, n_labelled
from oloproof.calibration.judge_errors import Calibration, Copies
from oloproof.calibration.labels import judged_in, labels_by_item
from oloproof.metrics.measure import Bounds, Measurement
from oloproof.model.answers import share
from oloproof.model.case import Case
from oloproof.model.run import Arm
from oloproof.model.validation import Adjusted, Label, Validation
from oloproof.model.words import count


@attrs.frozen(kw_only=True)
class Adjustment:
    """One measurement of a judge, with the labels that say what people would have found."""

    measured: Measurement
    calibration: Calibration
    values: tuple[AuditedValue, ...] | None
    """The audit's draws from this slice; None where labels from any run decide."""
    has_grown: bool = False
    """Whether the audit is past its first size, which leaves less error for each look."""
    is_tuned_on: bool = False
    """Whether the rubric may have been fitted to audited items.

    The judge would then be right more often on those than on the rest of the run. So its verdicts
    are not used, and the labels count as a plain random sample.
    """

    def bounds(self, *, divisor: int = 1, missing_at: int | None = None) -> Bounds:
        """The interval, with each end's error divided by `divisor`.

        `missing_at` puts every missing value and skipped label at its lowest (0) or highest (1).
        """
        measured = self.measured
        sample = measured.sample if missing_at is None else measured.with_missing_at(missing_at)
        divisor *= LATER_LOOK if self.has_grown else 1
        found = []
        if measured.level is not None:
            found.append(self._at_the_end(sample, (1 - measured.level) / 2 / divisor, missing_at))
        # An audit stops no run, so it needs the bets only where something else stopped it.
        if measured.early_tail and (self.values is None or measured.level is None):
            found.append(self._at_any_time(sample, measured.early_tail / 2 / divisor, missing_at))
        lower = max(bounds[0] for bounds in found)
        upper = min(bounds[1] for bounds in found)
        if self.values is not None or divisor > 1 or missing_at is not None:
            return lower, upper
        own = measured.metric.interval
        return self.calibration.outward((lower, upper), (own.lower, own.upper))

    def _at_the_end(self, sample: stats.Sample, tail: float, missing_at: int | None) -> Bounds:

        if self.values is not None and len(self.values) == self._n_planned:
            # Every value was drawn, so the judge's verdicts have nothing to add.
            labels = attrs.evolve(_people(self.values, missing_at), largest=sample.largest)
            return stats.dirichlet(labels, 1 - 2 * tail)
        if self.values is not None:
            return self._audited(sample, tail, missing_at, None)
        if self.measured.metric.method == "betting":
            return self.calibration.carry(stats.betting(sample, 1 - 2 * tail), tail, self.decided)
        return self.calibration.carry_sample(sample, tail, self.decided)

    def _at_any_time(self, sample: stats.Sample, tail: float, missing_at: int | None) -> Bounds:
        """Under `stop_early`, `tail` goes to the bets and as much again to the judge's errors."""
        own = stats.anytime(sample, tail)
        if self.values is None:
            return self.calibration.carry(own, tail, self.decided)
        both = [self._audited(sample, tail, missing_at, end) for end in own]
        return min(bounds[0] for bounds in both), max(bounds[1] for bounds in both)

    def _audited(
        self, sample: stats.Sample, tail: float, missing_at: int | None, pass_share: float | None
    ) -> Bounds:
        from oloproof.stats import melding

        if self.is_tuned_on:
            labels = _people(self.values or (), missing_at)
            return melding.audited_rate(sample, labels, labels, tail, pass_share=1.0)
        strata = _strata(self.values or (), missing_at)
        return melding.audited_rate(sample, *strata, tail, pass_share=pass_share)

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
        unclear = any(len(value.people) != 1 for value in self.values or ())
        return unclear or self.measured.metric.n_missing > 0

    def estimate(self) -> float | None:
        judged = self.measured.metric.estimate
        if judged is None:
            return None
        if self.values is None:
            return self.calibration.estimate(judged, self.decided)
        if not n_labelled(self.values):
            return None
        if self.is_tuned_on:
            return people_rates(attrs.evolve(value, judge=1.0) for value in self.values)[0]
        on_passes, on_fails = people_rates(self.values)
        return judged * on_passes + (1 - judged) * on_fails

    def adjusted(self) -> Adjusted:
        lower, upper = self.bounds()
        estimate = self.estimate()
        basis = self.calibration.basis
        n_labels = self.calibration.trust.n_labels
        if self.values is not None:
            basis = "audited"
            n_labels = n_labelled(self.values)
        if estimate is not None:
            estimate = min(max(estimate, lower), upper)
        return Adjusted(basis=basis, estimate=estimate, lower=lower, upper=upper, n_labels=n_labels)


def by_older_labels(measured: Measurement, calibration: Calibration) -> Adjustment:
    """Assumes that the judge errs on this run as it did where it was validated."""
    copies = Copies(calibration, by_trial=measured.by_trial, baseline=measured.baseline)
    copies.add(measured.arm, measured.rows)
    calibration = attrs.evolve(calibration, lumps=copies.lumps())
    return Adjustment(measured=measured, calibration=calibration, values=None)


def by_audit(measured: Measurement, calibration: Calibration, audit: RunAudit) -> Adjustment:
    """Assumes nothing about the judge: a poor one only widens the interval."""
    values = values_within(audit.values, measured)
    return Adjustment(
        measured=measured,
        calibration=calibration,
        values=values,
        has_grown=audit.has_grown,
        is_tuned_on=audit.is_tuned_on,
    )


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


def _strata(
    values: Sequence[AuditedValue], missing_at: int | None
) -> tuple[stats.Sample, stats.Sample]:
    """People's passes among the judge's passes, and among its fails."""
    passed = _people((value for value in values if value.judge), missing_at)
    return passed, _people((value for value in values if not value.judge), missing_at)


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
    own = _gaps(measured, measured.arm, labels, level)
    other = _Gaps()
    if measured.baseline is not None and not series.is_pairwise:
        other = _gaps(measured, measured.baseline, labels, level)
    down = min(own.seen[0] - other.seen[1], own.likely[1] - other.likely[0])
    up = max(own.seen[1] - other.seen[0], own.likely[0] - other.likely[1])
    low, high = series.value_range
    # One overturned trial can move the pass^j of its case j times as far as the pass rate.
    scale = (high - low) * (series.power or 1)
    return bounds[0] + down * scale, bounds[1] + up * scale


@attrs.frozen
class _Gaps:
    """People's mean less the judge's for one system, as a share of the values' range."""

    seen: Bounds = (0.0, 0.0)
    """If the unlabelled verdicts are all right. The two differ where people disagree."""
    likely: Bounds = (0.0, 0.0)
    """The interval if the unlabelled verdicts are like the labelled."""


def _gaps(
    measured: Measurement, arm: Arm, labels: Mapping[str, list[Label]], level: float
) -> _Gaps:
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
        return _Gaps()
    least, most, _ = map(math.fsum, zip(*gaps, strict=True))
    sample = stats.Sample(units=collections.Counter(gaps), value_range=(-1.0, 1.0), largest=1)
    return _Gaps((least / len(verdicts), most / len(verdicts)), stats.dirichlet(sample, level))


def describe(adjustment: Adjustment, adjusted: Adjusted) -> str:
    """The adjusted figure and what it rests on, for a reader who knows no statistics."""
    sign = "+z" if adjustment.calibration.compares else "z"
    figure = f"between {adjusted.lower:{sign}.3f} and {adjusted.upper:{sign}.3f}"
    if adjusted.estimate is not None:
        figure = f"about {adjusted.estimate:{sign}.3f}, {figure}"
    judged = adjustment.measured.metric.estimate
    opening = f"The judge says {judged:{sign}.3f}. People would say {figure}."
    labels = count(adjusted.n_labels, "label")
    if adjustment.values is not None:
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
