"""The next step for each decision that is not a PASS. Advice never changes a decision."""

from __future__ import annotations

import bisect
import collections
import functools
import math
import re
import shlex
from collections.abc import Sequence
from statistics import NormalDist

import attrs

from oloproof import stats
from oloproof.calibration.adjustment import (
    Calibration,
    by_older_labels,
    people_rates,
    values_within,
)
from oloproof.calibration.audits import FEWEST_LABELS, LATER_LOOK, RunAudit, n_labelled, n_verdicts
from oloproof.calibration.trust import MIN_PER_CLASS, labels_to_validate
from oloproof.gate.decide import WITHHELD, Ruling
from oloproof.gate.judged import (
    AUDIT_NEEDED,
    JUDGE_MATTERS,
    NOT_VALIDATED,
    Scrutiny,
    n_unlabelled_passes,
)
from oloproof.gate.policy import MISSING_MATTERS, Policy, Rule
from oloproof.gate.regressions import BROAD_DROP
from oloproof.metrics.measure import Bounds, Measurement
from oloproof.metrics.values import (
    IN_BASELINE,
    NEEDS_LIVE_CALL,
    NOT_RUN,
    ORDER_MATTERED,
    REMOVED,
    Unknown,
)
from oloproof.model.result import Decision, State
from oloproof.model.run import RunInfo
from oloproof.model.validation import Validation
from oloproof.model.words import count


@attrs.frozen
class Adviser:
    """Called with each of a run's rulings, it returns the decision with its advice."""

    info: RunInfo
    policy: Policy
    validations: Sequence[Validation] = ()

    def __call__(self, ruling: Ruling) -> Decision:
        decision = ruling.decision
        if decision.state is State.PASS:
            return decision
        if decision.state is State.FAIL:
            step = Step(self._after_fail(ruling))
        elif decision.state is State.MANUAL_REVIEW:
            step = Step(f"read the conversations with: {self._inspect()}")
        else:
            step = self._to_settle(ruling)
        return attrs.evolve(decision, advice=step.words, more_cases=step.more_cases)

    def _inspect(self, case_id: str | None = None) -> str:
        which = "--failures" if case_id is None else f"--case {shlex.quote(case_id)}"
        return f"oloproof inspect {self.info.id} {which}"

    def _after_fail(self, ruling: Ruling) -> str:
        decision = ruling.decision
        if regressions := decision.regressions:
            if BROAD_DROP in decision.reasons or not regressions.broke:
                return f"find what made cases fail more often than before: {self._inspect()}"
            return f"fix what broke; start with: {self._inspect(regressions.broke[0])}"
        if ruling.rule.counts:
            failures = count(ruling.measured.failures, "failure")
            return f"fix the {failures}, which this shows: {self._inspect()}"
        if ruling.rule.kind == "equivalence":
            return "undo the change, or use kind: non_inferiority if a gain is welcome"
        if ruling.rule.compares:
            return f"fix or undo the change; see what fails with: {self._inspect()}"
        return f"improve the system; see what fails with: {self._inspect()}"

    def _to_settle(self, ruling: Ruling) -> Step:
        """Missing values come first, since no other step can make up for them."""
        step = self._more_evidence(ruling)
        if not ruling.measured.causes:
            return step
        first = fix_missing(ruling.measured, self.info.id)
        return Step("; then ".join(filter(None, [first, step.words])), step.more_cases)

    def _more_evidence(self, ruling: Ruling) -> Step:
        measured = ruling.measured
        reason = ruling.decision.reasons[0]
        overlaps = reason.startswith("interval_overlaps")
        was_stopped = measured.level is None and not ruling.rule.counts
        if was_stopped and (overlaps or reason == "no_observations"):
            if self.info.capped is not None:
                return Step("resume the run: its budget ran out before this rule was settled")
            return Step("run again under this policy: the run stopped before this rule was settled")
        if measured.series.spec.is_judge and (step := self._about_the_judge(ruling, overlaps)):
            return step
        if reason == WITHHELD:
            return Step("add cases to this slice, or fix its failures")
        if overlaps:
            return add_cases(ruling.rule, measured, self.info.id)
        if measured.causes:
            return Step("")
        if ruling.rule.kind == "max_regressions" and reason == "no_observations":
            return Step("make the baseline again, from a version that passes some cases")
        if ruling.rule.kind == "max_regressions" and reason == MISSING_MATTERS:
            return Step(
                "make the baseline again if it has crashes; otherwise see what left trials with "
                f"no pass or fail: oloproof inspect {self.info.id}"
            )
        if reason == "no_observations":
            return Step("every value was NOT_APPLICABLE; add cases that the evaluator applies to")
        return Step(f"see what fails with: {self._inspect()}")

    def _about_the_judge(self, ruling: Ruling, overlaps: bool) -> Step | None:
        rule = ruling.rule
        reasons = ruling.decision.reasons
        if not (overlaps or {AUDIT_NEEDED, NOT_VALIDATED, JUDGE_MATTERS} & set(reasons)):
            return None
        if JUDGE_MATTERS in reasons and not rule.counts and ruling.decision.adjusted is None:
            return Step(improve("people have failed what the judge passed", self.info.id))
        judge = Scrutiny(rule, ruling.measured, self.policy, self.validations, self.info.id)
        if judge.calibration is None:
            return None
        advice = JudgedAdvice(
            rule, ruling.measured, judge.calibration, judge.audit, self.policy, self.info.id
        )
        if judge.calibration.refused:
            return advice.validate()
        if AUDIT_NEEDED in reasons:
            return advice.audit()
        if rule.kind == "max_failures":
            return advice.label_all()
        return advice.validate() if NOT_VALIDATED in reasons else advice.settle()


# Advice about cases: how many more would settle a rule, and what to do about missing values.

MOST_CASES = 1_000_000
_KIND = re.compile(r"(baseline: )?([\w.]{1,60}|[a-z][a-z' ]{0,70}( [\d.]+ ?s\w*)?)(?=[:;,]|$)")


@attrs.frozen
class Step:
    """What to do next."""

    words: str
    more_cases: int | None = None


def fix_missing(measured: Measurement, run_id: str) -> str:
    """What to do about a rule's missing values. Not every cause is an error of this run's."""
    missing = measured.metric.n_missing
    if set(measured.causes) == {NOT_RUN}:
        return f"run the whole suite: {count(missing, 'missing value')} did not run"
    if set(measured.causes) == {REMOVED}:
        return "put back what was removed, or allow it with max_changed_fraction"
    if all(cause.startswith(IN_BASELINE) for cause in measured.causes):
        return f"make the baseline again: it lacks {count(missing, 'verdict')} that this rule needs"
    if all(cause.startswith(NEEDS_LIVE_CALL) for cause in measured.causes):
        return "run with --oloproof-reuse and a key, since the missing values need live calls"
    if set(measured.causes) == {ORDER_MATTERED}:
        pairs = count(missing, "pair")
        return f"sharpen the judge's rubric, or use a stronger model: in {pairs}, {ORDER_MATTERED}"
    # A crash leaves every turn of its conversation missing, and is still one thing to fix.
    kinds: collections.Counter[str] = collections.Counter()
    for _, cells in measured.rows:
        if gap := next((cell for cell in cells if isinstance(cell, Unknown)), None):
            kinds[_kind_of(gap.cause)] += 1
    ranked = sorted(kinds.items(), key=lambda item: (-item[1], item[0]))
    causes = [f"{n:,} x {kind}" for kind, n in ranked[:2]] + (["..."] if len(ranked) > 2 else [])
    return (
        f"fix the errors in {count(kinds.total(), 'conversation')} ({'; '.join(causes)}), which "
        f"this shows: oloproof inspect {run_id} --failures"
    )


def _kind_of(cause: str) -> str:
    """An exception's type, or the plain words with which a cause begins.

    Advice is posted on pull requests, and the rest of an error may quote a conversation.
    """
    found = _KIND.match(cause)
    return found[0] if found else "another cause"


def improve(why: str, run_id: str) -> str:
    """For a rule that more evidence would not pass."""
    return f"improve the system: {why}. See what fails with: oloproof inspect {run_id} --failures"


def add_cases(rule: Rule, measured: Measurement, run_id: str) -> Step:
    """For an undecided rule whose values are taken as they are.

    It assumes that new cases, and the missing ones once fixed, behave like the observed.
    """

    def state(sample: stats.Sample) -> State:
        return rule.state(measured.planning_method(sample))

    def settled(sample: stats.Sample) -> bool:
        return state(sample) is not State.INSUFFICIENT_EVIDENCE

    seen = measured.observed
    total = stats.units_needed(seen, settled, MOST_CASES)
    already_planned = total is not None and total <= measured.metric.n_clusters
    if measured.causes and (already_planned or settled(seen)):
        return Step("", 0)
    more = "repeats" if measured.population == "dataset" else "cases"
    if total is None:
        return Step(improve(f"it is too near the limit for more {more} to settle this", run_id))
    step = grow_to(measured, total)
    if state(resized(seen, total)) is State.FAIL:
        words = improve(
            f"it falls short so far, and more {more} like these would confirm it", run_id
        )
        return Step(words, step.more_cases)
    return Step(f"{step.words}; at this rate it would PASS", step.more_cases)


def grow_to(measured: Measurement, units: int) -> Step:
    """How to come by this many units in all: more cases or, on these cases only, more repeats."""
    if measured.population == "dataset":
        repeats = math.ceil(units / measured.n_cases)
        sides = ", for the baseline too" if measured.baseline else ""
        return Step(f"play each case about {repeats:,} times (--oloproof-repeats={repeats}{sides})")
    clusters = measured.metric.n_clusters
    more = math.ceil((units - clusters) * measured.n_cases / clusters)
    grouped = f" in {count(units - clusters, 'new group')}" if measured.n_cases > clusters else ""
    return Step(f"add about {count(more, 'more case')}{grouped}", more)


def resized(sample: stats.Sample, units: float) -> stats.Sample:
    """A sample of that many units, which look like these."""
    scale = units / sum(sample.units.values())
    return attrs.evolve(sample, units={unit: n * scale for unit, n in sample.units.items()})


# The cheapest way to settle a judged rule: labels, cases, or a better judge.
# A `Forecaster` gives the chance that a plan settles the rule. It works out the plan on the counts
# that it expects. Real counts vary, and today's figure may be off, so that interval is then shifted
# by the error that the new evidence could reveal. `JudgedAdvice` chooses a plan and words it.

_MOST_LABELS = 2_000
_USUAL_AUDIT = 100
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
        state = self.rule.state((lower, upper))
        if state is State.INSUFFICIENT_EVIDENCE:
            return Forecast(plan=plan, state=state, chance=0.0)
        spread = self._spread(plan, (lower, upper))
        shifted = ((lower + z * spread, upper + z * spread) for z in _SHIFTS)
        settled = sum(self.rule.state(x) is not State.INSUFFICIENT_EVIDENCE for x in shifted)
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
        is_whole = plan.audit * metric.n_clusters >= metric.n_observed * plan.units
        if is_whole or self.audit.is_tuned_on:  # The gate then goes by the labels alone.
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


def _ladder(start: float, end: float) -> list[int]:
    """Round numbers from `start` to `end`, each about a fifth above the last."""
    steps = (10, 12, 15, 20, 25, 30, 40, 50, 60, 70, 80)
    numbers = (step * 10**power for power in range(6) for step in steps)
    last = [math.floor(end)] if start <= end else []
    return [*(number for number in numbers if start <= number < math.floor(end)), *last]


class JudgedAdvice:
    """Advice on one slice of a judged rule. A label and a case are taken to cost the same."""

    def __init__(
        self,
        rule: Rule,
        measured: Measurement,
        calibration: Calibration,
        audit: RunAudit,
        policy: Policy,
        run_id: str,
    ) -> None:
        self._rule = rule
        self._measured = measured
        self._audit = audit
        self._policy = policy
        self._run_id = run_id
        self._units = measured.metric.n_clusters
        decided = 1.0
        if calibration.carries and not rule.counts:
            adjustment = by_older_labels(measured, calibration)
            calibration = adjustment.calibration
            decided = adjustment.decided
        self._calibration = calibration
        # A run that stopped early has only the bets, which are about as wide as this smaller tail.
        level = measured.level or 1 - (1 - policy.confidence_level) / 50
        self._forecaster = Forecaster(
            rule=rule,
            measured=measured,
            calibration=calibration,
            audit=audit,
            tail=(1 - level) / 2,
            decided=decided,
        )

    def audit(self) -> Step:
        """For a rule that waits for labels on these transcripts."""
        audit = self._audit
        if audit.n_labels or audit.outgrown:
            more = bool(audit.beyond or audit.unreached)
            commands = self._commands(max(audit.n_asked + more, audit.n_needed))
            return Step(f"finish the audit; the review asks only for what has no label:{commands}")
        interval = self._measured.metric.interval
        own = self._rule.state((interval.lower, interval.upper))
        found = self._forecaster.smallest(self._audits())
        commands = self._commands(self._first_size(found))
        # Older labels may show that the judge is harsh, and that people would pass the rule.
        if own is State.FAIL and not (found and found.state is State.PASS):
            words = improve("it fails at the judge's word", self._run_id)
            return Step(f"{words}\nor, if you doubt the judge, audit this run:{commands}")
        step = Step(f"label about {self._first_size(found):,} of these transcripts:{commands}")
        if self._is_too_small() and (larger := self._larger_audit()):
            step = self._in_words(larger) if larger.state is State.PASS else step
        first = "" if self._calibration.trust.valid else "once the judge is valid, "
        return Step(
            f"{step.words}\nor {first}set judge_errors: bounded, which rests on labels from other "
            "runs and assumes that this one has no new kind of failure that the judge misses",
            step.more_cases,
        )

    def _is_too_small(self) -> bool:
        """Whether the rule could not pass even if people found every transcript good."""
        best = 0 if self._rule.lower_is_better else self._units
        bounds = stats.clopper_pearson(best, self._units, self._policy.confidence_level)
        return self._rule.state(bounds) is not State.PASS

    def validate(self) -> Step:
        """For a rule that could rest on a valid judge, and has none."""
        calibration = self._calibration
        if calibration.refused:
            return Step(f"count the record's labels again with: {self._validate_command()}")
        found = self._forecaster.smallest(self._audits())
        if not calibration.patterns:
            sample, caveat = self._sample_to_validate()
            size = self._first_size(found) if calibration.auditable else 0
            commands = self._commands(max(sample, size))
            return Step(f"validate the judge against people{caveat}:{commands}")
        if found:
            commands = self._commands(self._first_size(found))
            return Step(f"audit this run, which needs no valid judge:{commands}")
        more = labels_to_validate(calibration.patterns, self._policy)
        if more is None:
            return Step(
                "more labels like these will not validate the judge; see its disagreements with: "
                + self._validate_command()
            )
        commands = self._commands(calibration.trust.n_labels + more)
        return Step(
            f"add about {count(more, 'more label')} and validate the judge again:{commands}"
        )

    def label_all(self) -> Step:
        """For `max_failures` under a judge that is not shown to catch enough failures."""
        passed = count(n_unlabelled_passes(self._measured), "verdict")
        everything = n_verdicts(self._measured.series.spec, self._measured.arm)
        trust = self._calibration.trust
        other = "validate the judge on a run with many failures, such as a weaker system's"
        caught = trust.fail_rate.estimate if trust.fail_rate else None
        if caught is not None and caught < self._policy.minimum_evaluator_agreement:
            other = f"improve the judge, which missed {1 - caught:.0%} of what people failed"
        return Step(
            f"label the whole run, where {passed} passed on the judge's word alone:"
            f"{self._commands(everything)}\nor {other}"
        )

    def settle(self) -> Step:
        """For a rule whose adjusted interval holds its limit."""
        audit = self._audit
        if audit.decides and audit.unreached:
            return self.audit()
        skipped = len(audit.values) - audit.n_labels if audit.decides else 0
        if self._measured.causes or skipped:
            drawn = len(values_within(audit.values, self._measured)) if audit.decides else None
            if self._forecaster.forecast(Plan(units=self._units, audit=drawn)).chance > 0.5:
                commands = self._commands(audit.n_asked)
                return Step(
                    f"label the {skipped:,} that were skipped:{commands}" if skipped else "", 0
                )
        found = self._ways_to_settle()
        better_judge = self._better_judge()
        if not found:
            too_near = "it is too near the limit for more labels or cases to settle this"
            return Step(better_judge or improve(too_near, self._run_id))
        cheapest = min(found, key=lambda forecast: self._work(forecast.plan))
        step = self._in_words(cheapest)
        if cheapest.state is State.FAIL:
            why = "it falls short so far, and more evidence like this would confirm it"
            return Step(improve(why, self._run_id), step.more_cases)
        return Step(f"{step.words}\nor {better_judge}", step.more_cases) if better_judge else step

    def _ways_to_settle(self) -> list[Forecast]:
        """The smallest plan of each kind that is likely to be enough."""
        calibration = self._calibration
        known = calibration.trust.n_labels
        ways = [self._audits()]
        if calibration.carries:
            ways.append([Plan(units=n) for n in self._larger_runs()])
        if calibration.carries and not calibration.auditable:
            sizes = _ladder(1.1 * known, min(self._n_to_label(), _MOST_LABELS))
            ways.append([Plan(units=self._units, labels=n) for n in sizes])
            ways.append(
                [Plan(units=n, labels=self._in_step(known, n)) for n in self._larger_runs()]
            )
        found = [forecast for plans in ways if (forecast := self._forecaster.smallest(plans))]
        if calibration.auditable and not any(forecast.plan.audit for forecast in found):
            found += filter(None, [self._larger_audit()])
        return found

    def _audits(self) -> list[Plan]:
        """Ever larger audits of this run, from the least that would decide."""
        audit = self._audit
        calibration = self._calibration
        if not calibration.auditable:
            return []
        least = max(audit.n_needed, 0 if audit.ahead else 1.1 * len(audit.values))
        if not audit.decides and not calibration.needs_audit:
            # The new labels count among all of the judge's, of which the audit must be a quarter.
            least = max(least, (calibration.trust.n_labels - audit.n_labels) / 3 + 1)
        verdicts = self._n_verdicts()
        share = self._measured.metric.n_observed / verdicts
        if audit.ahead:
            is_first_reached = bool(audit.values) and not audit.unreached
            return [
                Plan(
                    units=self._units,
                    audit=max(round(look.draws * share), 1),
                    sample=look.sample,
                    grows=is_first_reached or number > 0,
                )
                for number, look in enumerate(audit.ahead)
                if least <= look.draws <= max(_MOST_LABELS, audit.ahead[0].draws)
            ]
        return [
            Plan(units=self._units, audit=max(round(size * share), 1))
            for size in _ladder(least, min(verdicts, _MOST_LABELS))
        ]

    def _larger_runs(self) -> list[int]:
        return _ladder(1.1 * self._units, min(100 * self._units, MOST_CASES))

    def _larger_audit(self) -> Forecast | None:
        """A larger run needs an audit of its own. Half of its values is about the best mix."""
        half = max(self._measured.metric.n_observed // 2, self._audit.n_needed)
        plans = [Plan(units=n, audit=self._in_step(half, n)) for n in self._larger_runs()]
        return self._forecaster.smallest(plans)

    def _in_step(self, labels: int, units: int) -> int:
        """So many labels, grown in proportion to a run of that many units."""
        return max(labels, min(round(labels * units / self._units), _MOST_LABELS))

    def _n_verdicts(self) -> int:
        """All that a sample of this system is drawn from, of which a slice is a part."""
        measured = self._measured
        if measured.metric.slice is None:
            return measured.metric.n_observed
        return n_verdicts(measured.series.spec, measured.arm)

    def _n_to_label(self) -> int:
        """The most labels that count which this run could yield."""
        if preferences := self._measured.metric.preferences:
            return preferences.wins + preferences.losses
        return self._n_verdicts() * (2 if self._measured.baseline else 1)

    def _first_size(self, found: Forecast | None) -> int:
        usual = max(min(self._n_verdicts(), _USUAL_AUDIT), self._audit.n_asked)
        if self._audit.ahead and not (found and self._audit.values):
            return self._audit.ahead[0].sample
        if found is None:
            return usual
        size = self._sample_size(found.plan)
        # Until people have labelled some, nobody knows what the judge's own figure is worth.
        return size if self._calibration.patterns or found.plan.sample else min(size, usual)

    def _sample_size(self, plan: Plan) -> int:
        """`--sample` counts the whole run's distinct transcripts, and a plan a slice's draws."""
        if plan.sample is not None:
            return plan.sample
        audit = self._audit
        draws = (plan.audit or 0) * self._n_verdicts() / self._measured.metric.n_observed
        if not audit.decides:
            return max(round(draws), audit.n_needed)
        return max(math.ceil(draws * audit.n_asked / len(audit.values) - 1e-9), audit.n_asked + 1)

    def _work(self, plan: Plan) -> float:
        """The new cases and labels that a plan needs."""
        work = (plan.units - self._units) * self._measured.n_cases / self._units
        if plan.labels is not None:
            work += plan.labels - self._calibration.trust.n_labels
        if plan.audit is not None:
            given = self._audit.n_asked if plan.units == self._units else 0
            work += self._sample_size(plan) - given
        return work

    def _in_words(self, forecast: Forecast) -> Step:
        plan = forecast.plan
        steps = []
        more_cases = None
        run_id = self._run_id
        if plan.units > self._units:
            growth = grow_to(self._measured, plan.units)
            steps.append(growth.words)
            more_cases = growth.more_cases
            run_id = "latest"
        commands = ""
        if plan.audit is not None:
            size = self._sample_size(plan)
            if steps:
                steps.append(f"give {count(size, 'label')} on that run")
            else:
                noun = "more label" if self._audit.values else "label"
                steps.append(f"give about {count(size - self._audit.n_asked, noun)} on this run")
            commands = f":{self._commands(size, run_id)}"
        elif plan.labels is not None:
            more = count(plan.labels - self._calibration.trust.n_labels, "more label")
            steps.append(f"add about {more} on any run")
            # Pairs that either side calls a tie count for nothing, so more must be drawn.
            size = math.ceil(plan.labels / max(self._forecaster.decided, 0.1))
            commands = f":{self._commands(size, run_id)}"
        return Step(f"{', and '.join(steps)}; at this rate it would PASS{commands}", more_cases)

    def _better_judge(self) -> str:
        """Advice for when false alarms, which `bounded` gives no credit for, are the cause."""
        calibration = self._calibration
        judged = self._measured.metric.estimate
        if not calibration.carries or self._audit.decides or judged is None:
            return ""
        truth = calibration.estimate(judged, self._forecaster.decided)
        if truth is None or calibration.compares or calibration.basis != "bounded":
            return ""
        own = self._measured.metric.interval
        moved = own.lower + truth - judged, own.upper + truth - judged
        trust = calibration.trust
        rate = trust.fail_rate if self._rule.lower_is_better else trust.pass_rate
        if self._rule.state(moved) is not State.PASS or not rate or not rate.estimate:
            return ""
        if rate.estimate > 0.98:
            return ""
        return (
            "use a judge with fewer false alarms: this one raises them on "
            f"{1 - rate.estimate:.0%} of what people found good"
        )

    def _sample_to_validate(self) -> tuple[int, str]:
        """A sample that should hold enough of the rarer verdict, or a caveat where none could."""
        measured = self._measured
        metric = measured.metric
        if metric.preferences is not None:
            rarer = min(metric.preferences.wins, metric.preferences.losses)
            if rarer >= MIN_PER_CLASS:
                return math.ceil(2 * MIN_PER_CLASS * metric.n_observed / rarer), ""
            caveat = (
                f" (each side must win {MIN_PER_CLASS} pairs, so label a closer comparison too)"
            )
            return FEWEST_LABELS, caveat
        if not measured.series.is_pass_rate or metric.baseline or metric.slice:
            return FEWEST_LABELS, ""
        failed = measured.failures
        passed = metric.n_observed - failed
        rarer = min(failed, passed)
        if rarer >= MIN_PER_CLASS:
            return max(FEWEST_LABELS, math.ceil(MIN_PER_CLASS * metric.n_observed / rarer)), ""
        return FEWEST_LABELS, (
            f" (it passed {passed:,} and failed {failed:,}; {MIN_PER_CLASS} of each are needed, so "
            f"label a {'weaker' if failed <= passed else 'better'} system's run too)"
        )

    def _validate_command(self) -> str:
        criterion = shlex.quote(self._measured.series.spec.criterion)
        return f"oloproof evaluators validate {criterion} --by NAME"

    def _commands(self, sample: int, run_id: str | None = None) -> str:
        measured = self._measured
        run = run_id or self._run_id
        if run == self._run_id and (sample > self._audit.n_asked or self._audit.beyond):
            # Labels between two looks decide nothing, so go on to the next.
            sample = next((x.sample for x in self._audit.ahead if x.sample >= sample), sample)
        # A comparison's judge must be right about both systems, so its sample is drawn from both.
        if len(measured.arm.suite.systems) > 1 and not self._rule.needs_baseline:
            run = shlex.quote(f"{run}:{measured.arm.system}")
        criterion = shlex.quote(measured.series.spec.criterion)
        seed = f" --seed {self._audit.seed}" if self._audit.seed else ""
        return (
            f"\n  oloproof review {run} --criterion {criterion} --by NAME{seed} --sample {sample}"
            f"\n  {self._validate_command()}"
        )
