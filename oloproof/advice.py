"""What to do next. Advice never changes a decision.

Before anything is paid for, `hopeless_rules` names the rules that no result could make pass. After
the run, `Adviser` picks the next step for each decision that is not a PASS. Where that is more
evidence on a judge, `Planner` works out how much is likely to be enough, and `JudgedAdvice` words
the cheapest plan.
"""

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
from oloproof.calibration.audits import FEWEST_LABELS, LATER_LOOK, n_labelled, n_verdicts
from oloproof.calibration.labels import labels_by_item
from oloproof.calibration.trust import MIN_PER_CLASS, labels_to_validate
from oloproof.gate.decide import WITHHELD, Ruling, measure_slices
from oloproof.gate.judged import (
    AUDIT_NEEDED,
    JUDGE_MATTERS,
    NOT_VALIDATED,
    UNDECIDED,
    Scrutiny,
    calibrate,
)
from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import MISSING_MATTERS, Policy, Rule
from oloproof.gate.regressions import BROAD_DROP
from oloproof.gate.targets import Target, find_targets
from oloproof.metrics import values
from oloproof.metrics.measure import Bounds, Measurement, Sampling
from oloproof.metrics.values import Absent, Row, Table, by_case, paired, range_of
from oloproof.model.result import Decision, State
from oloproof.model.run import RunInfo
from oloproof.model.validation import Validation
from oloproof.model.words import count, some

_MOST_CASES = 1_000_000
_MOST_LABELS = 2_000
_USUAL_AUDIT = 100
_LIKELY = 0.64
"""A plan aims at this chance of settling its rule, which leaves room for the forecast's error."""
_SHIFTS = [NormalDist().inv_cdf((n + 0.5) / 40) for n in range(40)]
"""Equally likely moves of an interval on new evidence, in standard deviations."""
_USUAL_ERRORS = 0.3
"""Before any label: the share of a judge's rarer verdict that people are taken to overturn."""
_ALIKE = 0.2
"""The correlation that is assumed between labels of one conversation."""

_NOT_ERRORS = {
    values.NOT_RUN: "run the whole suite: {} did not run",
    values.REMOVED: "put back what was removed, or allow it with max_changed_fraction",
    values.IN_BASELINE: "make the baseline again: it is the cause of {}",
    values.NEEDS_LIVE_CALL: "run with --oloproof-reuse and a key, to make the live calls for {}",
    values.MASKED: "use a baseline from the store, and not a bundle: for {}, " + values.MASKED,
    values.EDITED: "make the baseline again, or allow edits with max_changed_fraction: for {}, "
    + values.EDITED,
    values.ORDER_MATTERED: "sharpen the judge's rubric, or use a stronger model: for {}, "
    + values.ORDER_MATTERED,
}
"""The step for each cause of missing values that is no error of this run's."""
_KIND = re.compile(r"(baseline: )?([\w.]{1,60}|[a-z][a-z' ]{0,70}( [\d.]+ ?s\w*)?)(?=[:;,]|$)")
"""An exception's type, or the plain words with which a cause begins."""


def hopeless_rules(
    policy: Policy, pairing: Pairing, validations: Sequence[Validation]
) -> list[str]:
    """A warning for each rule that could not pass on the planned run, with what would let it."""
    warnings: dict[str, str] = {}
    for target in find_targets(policy, pairing):
        rule = target.rule
        if rule.requires_manual_review or rule.id in warnings:
            continue
        known = _baseline_is_known(target, pairing)
        calibration = calibrate(rule, target.series, policy, validations)
        problem = None if rule.counts else _too_small(target, policy, known, calibration)
        problem = problem or _unvalidated(rule, calibration, validations)
        if problem is not None:
            warnings[rule.id] = f'rule "{rule.id}" {problem}'
    return list(warnings.values())


def _baseline_is_known(target: Target, pairing: Pairing) -> bool:
    """Whether it has been played and, if need be, evaluated again. A resume retries what failed."""
    update = pairing.update_for(target.arm)
    if update is None or not update.baseline.trials or update.stale:
        return False
    return not any(j.error for one in target.arm.reevaluations for j in one.judgments)


def _unvalidated(
    rule: Rule, calibration: Calibration | None, validations: Sequence[Validation]
) -> str | None:
    """Why a rule cannot pass, if that is for want of a valid judge."""
    if calibration is None or calibration.trust.valid:
        return None
    if calibration.needs_audit and calibration.asked:
        return None  # Whoever asks for an audit knows that its labels come after the run.
    needs_no_valid_judge = calibration.auditable or rule.kind == "max_failures"
    if needs_no_valid_judge and labels_by_item(calibration.series.spec, validations):
        return None  # The run may produce the very transcripts that people have labelled.
    criterion = calibration.series.spec.criterion
    return (
        f"cannot pass until people label its judge's verdicts, since "
        f"{'; '.join(calibration.trust.problems)}; after this run, start with: "
        f"oloproof review latest --criterion {criterion} --by NAME"
    )


def _too_small(
    target: Target, policy: Policy, known: bool, calibration: Calibration | None
) -> str | None:
    """Why a rule cannot pass, if even the best values would leave its interval too wide."""
    rule = target.rule
    sampling = Sampling(policy, rule.population, could_stop=policy.stop_early)
    best = measure_slices(target, _best_rows(target, known, sampling.by_trial), sampling)
    short = [one for one in best if rule.state(one.bounds) is not State.PASS]
    if not short:
        return _judge_too_unsure(rule, best, policy, calibration)
    worst = min(short, key=lambda one: one.metric.n_clusters)
    names = [one.metric.slice for one in short if one.metric.slice]
    on = f"on {some(names, 3)}" if names else f"on {count(worst.n_cases, 'case')}"
    if rule.kind == "non_inferiority" and not known:
        supposing = "unless the candidate is better: if no pair differed,"
    else:
        supposing = "even if every value is the best:"
    lower, upper = worst.bounds
    whose = f"the interval of {worst.metric.slice}" if len(short) > 1 else "its interval"
    return (
        f"cannot pass {on} {supposing} {whose} would be [{lower:z.3f}, {upper:z.3f}], "
        f"and it must be {rule.requirement}; {_remedy(rule, worst)}"
    )


def _best_rows(target: Target, known: bool, by_trial: bool) -> list[Row]:
    """The planned values, each as good for the rule as it could be."""
    rule = target.rule
    series = target.series
    baseline = target.baseline
    table = Table()
    end = 0 if rule.lower_is_better else 1
    if baseline is None:
        return _filled(table.rows(series, target.arm), series.value_range[end])
    if series.is_pairwise or not known:
        # Two systems that are both at their best tie. Only superiority asks for more than that.
        best = range_of(series, baseline)[end] if rule.kind == "superiority" else 0.0
        return _filled(table.rows(series, target.arm, baseline, by_trial), best)
    olds = table.rows(series, baseline)
    shapes = {key: rows[0][1] for key, rows in by_case(olds).items()}
    news = [(case, shapes.get(case.id, cells)) for case, cells in table.rows(series, target.arm)]
    rows = paired(_filled(news, series.value_range[end]), olds, series, by_trial)
    if rule.kind != "equivalence":
        return rows
    return [
        (case, tuple(0.0 if isinstance(cell, float) else cell for cell in cells))
        for case, cells in rows
    ]


def _filled(rows: list[Row], value: float) -> list[Row]:
    return [
        (case, tuple(cell if isinstance(cell, Absent) else float(value) for cell in cells))
        for case, cells in rows
    ]


def _remedy(rule: Rule, best: Measurement) -> str:
    if best.metric.n_missing:
        missing = count(best.metric.n_missing, "pair")
        return f"{missing} will be missing whatever the candidate does, so make the baseline again"
    counting = "max_regressions" if rule.compares else "max_failures"
    countable = best.series.is_pass_rate and not rule.lower_is_better
    other = f", or count with {counting}" if countable and rule.kind != "superiority" else ""
    needed = stats.units_needed(
        best.sample, lambda sample: rule.state(best.planning_method(sample)) is State.PASS
    )
    if needed is None:
        return f"no number of cases can show that, so change the rule{other}"
    times = needed / best.metric.n_clusters
    if best.population == "dataset" and best.series.power is None:
        repeats = math.ceil(times * len(best.rows) / best.n_cases)
        return f"play each case at least {repeats} times{other}"
    cases = count(math.ceil(round(times * best.n_cases, 6)), "case")
    if best.metric.slice is not None:
        cases += " in a slice"
    if best.series.power is None:
        other += ", or claim only these cases with population: dataset and repeats"
    return f"use at least {cases}{other}"


def _judge_too_unsure(
    rule: Rule, best: list[Measurement], policy: Policy, calibration: Calibration | None
) -> str | None:
    if calibration is None or not calibration.carries:
        return None
    smallest = min(best, key=lambda one: one.metric.n_clusters)
    tail = smallest.early_tail or (1 - policy.confidence_level) / 2
    decided = 0.0 if smallest.metric.estimate == 0 else 1.0
    if rule.state(calibration.carry_sample(smallest.sample, tail, decided)) is State.PASS:
        return None
    audit = ", or audit this run" if calibration.auditable else ""
    return (
        "cannot pass even if the judge gives every value its best, since its measured error "
        f"leaves too much doubt; add cases or labels{audit}"
    )


# The rest is about the decisions of a run that has been played.


@attrs.frozen
class Step:
    """What to do next."""

    words: str
    more_cases: int | None = None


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
            return attrs.evolve(decision, advice=self._after_fail(ruling))
        if decision.state is State.MANUAL_REVIEW:
            return attrs.evolve(decision, advice=f"read the conversations with: {self._inspect}")
        step = self._more_evidence(ruling)
        # Missing values come first, since no other step can make up for them.
        steps = filter(None, [self._fix_missing(ruling.measured), step.words])
        return attrs.evolve(decision, advice="; then ".join(steps), more_cases=step.more_cases)

    @property
    def _inspect(self) -> str:
        return f"oloproof inspect {self.info.id} --failures"

    def improve(self, why: str) -> str:
        """For a rule that more evidence would not pass."""
        return f"improve the system: {why}. See what fails with: {self._inspect}"

    def _after_fail(self, ruling: Ruling) -> str:
        decision = ruling.decision
        if regressions := decision.regressions:
            if BROAD_DROP in decision.reasons or not regressions.broke:
                return f"find what made cases fail more often than before: {self._inspect}"
            first = shlex.quote(regressions.broke[0])
            return f"fix what broke; start with: oloproof inspect {self.info.id} --case {first}"
        if ruling.rule.counts:
            failures = count(ruling.measured.failures, "failure")
            return f"fix the {failures}, which this shows: {self._inspect}"
        if ruling.rule.kind == "equivalence":
            return "undo the change, or use kind: non_inferiority if a gain is welcome"
        if ruling.rule.compares:
            return f"fix or undo the change; see what fails with: {self._inspect}"
        return f"improve the system; see what fails with: {self._inspect}"

    def _fix_missing(self, measured: Measurement) -> str:
        if not measured.causes:
            return ""
        for start, step in _NOT_ERRORS.items():
            if all(cause.startswith(start) for cause in measured.causes):
                return step.format(count(measured.metric.n_missing, "missing value"))
        # A crash leaves every turn of its conversation missing, and is still one thing to fix.
        found = []
        for _, cells in measured.rows:
            if gap := next((cell for cell in cells if isinstance(cell, values.Unknown)), None):
                # Advice is posted on pull requests, and an error may go on to quote a user.
                kind = _KIND.match(gap.cause)
                found.append(kind[0] if kind else "another cause")
        kinds = collections.Counter(sorted(found))
        causes = [f"{n:,} x {kind}" for kind, n in kinds.most_common(2)]
        causes += ["..."] if len(kinds) > 2 else []
        return (
            f"fix the errors in {count(kinds.total(), 'conversation')} ({'; '.join(causes)}), "
            f"which this shows: {self._inspect}"
        )

    def _more_evidence(self, ruling: Ruling) -> Step:
        rule = ruling.rule
        measured = ruling.measured
        reasons = ruling.decision.reasons
        overlaps = reasons[0].startswith("interval_overlaps")
        is_empty = reasons[0] == "no_observations"
        if measured.level is None and not rule.counts and (overlaps or is_empty):
            if self.info.capped is not None:
                return Step("resume the run: its budget ran out before this rule was settled")
            return Step("run again under this policy: the run stopped before this rule was settled")
        if JUDGE_MATTERS in reasons and not rule.counts and ruling.decision.adjusted is None:
            return Step(self.improve("people have failed what the judge passed"))
        lacks_labels = {AUDIT_NEEDED, NOT_VALIDATED, JUDGE_MATTERS} & set(reasons)
        if measured.series.spec.is_judge and (overlaps or lacks_labels):
            judge = Scrutiny(rule, measured, self.policy, self.validations, self.info.id)
            if judge.calibration is not None:
                return JudgedAdvice(self, Planner(ruling, judge, self.policy)).step(reasons)
        if reasons[0] == WITHHELD:
            return Step("add cases to this slice, or fix its failures")
        if overlaps:
            return self._add_cases(rule, measured)
        if measured.causes:
            return Step("")
        if rule.kind == "max_regressions" and is_empty:
            return Step("make the baseline again, from a version that passes some cases")
        if rule.kind == "max_regressions" and reasons[0] == MISSING_MATTERS:
            return Step(
                "make the baseline again if it has crashes; otherwise see what left trials with "
                f"no pass or fail: oloproof inspect {self.info.id}"
            )
        if is_empty:
            return Step("every value was NOT_APPLICABLE; add cases that the evaluator applies to")
        return Step(f"see what fails with: {self._inspect}")

    def _add_cases(self, rule: Rule, measured: Measurement) -> Step:
        """It assumes that new cases, and the missing ones once fixed, behave like the observed."""

        def state(sample: stats.Sample) -> State:
            return rule.state(measured.planning_method(sample))

        seen = measured.observed
        total = stats.units_needed(seen, lambda x: state(x) is not UNDECIDED, _MOST_CASES)
        already_planned = total is not None and total <= measured.metric.n_clusters
        if measured.causes and (already_planned or state(seen) is not UNDECIDED):
            return Step("", 0)
        more = "repeats" if measured.population == "dataset" else "cases"
        if total is None:
            return Step(self.improve(f"it is too near the limit for more {more} to settle this"))
        step = _grow_to(measured, total)
        if state(seen.resized(total)) is State.FAIL:
            why = f"it falls short so far, and more {more} like these would confirm it"
            return Step(self.improve(why), step.more_cases)
        return Step(f"{step.words}; at this rate it would PASS", step.more_cases)


def _grow_to(measured: Measurement, units: int) -> Step:
    """How to come by this many units in all: more cases or, on these cases only, more repeats."""
    if measured.population == "dataset":
        repeats = math.ceil(units / measured.n_cases)
        sides = ", for the baseline too" if measured.baseline else ""
        return Step(f"play each case about {repeats:,} times (--oloproof-repeats={repeats}{sides})")
    clusters = measured.metric.n_clusters
    more = math.ceil((units - clusters) * measured.n_cases / clusters)
    grouped = f" in {count(units - clusters, 'new group')}" if measured.n_cases > clusters else ""
    return Step(f"add about {count(more, 'more case')}{grouped}", more)


def _ladder(start: float, end: int) -> list[int]:
    """Round numbers from `start` to `end`, each about a fifth above the last."""
    steps = (10, 12, 15, 20, 25, 30, 40, 50, 60, 70, 80)
    numbers = (step * 10**power for power in range(6) for step in steps)
    return [*(n for n in numbers if start <= n < end), end] if start <= end else []


@attrs.frozen(kw_only=True)
class Plan:
    """How much evidence there would be in all."""

    units: int
    audit: int = 0
    """Labels drawn from the values that the rule measures."""
    grows: bool = False
    """Whether that audit is decided at a later look than its first."""
    labels: int = 0
    """Labels from any run, if more than there are now."""
    sample: int = 0
    """The `--sample` that gives those labels."""
    outcome: State = UNDECIDED
    """Where the rule would stand, once `Planner.smallest` has tried the plan."""
    chance: float = 0.0
    """That the rule would then be settled, one way or the other."""


class Planner:
    """Tries plans on one slice of a judged rule. Missing values are taken to get fixed.

    A plan's interval is worked out on the counts that it expects. Real counts vary, and today's
    figure may be off, so the rule must stay settled if the new evidence moves that interval.
    """

    def __init__(self, ruling: Ruling, judge: Scrutiny, policy: Policy) -> None:
        assert judge.calibration is not None
        self.rule = ruling.rule
        self.measured = measured = ruling.measured
        self.audit = judge.audit
        self.calibration = judge.calibration
        self.decided = 1.0
        if self.calibration.carries and not self.rule.counts:
            adjustment = by_older_labels(measured, self.calibration)
            self.calibration = adjustment.calibration
            self.decided = adjustment.decided
        self.units = measured.metric.n_clusters
        self.drawn = values_within(self.audit.values, measured)
        self.verdicts = measured.metric.n_observed
        """All that a sample of this system is drawn from, of which a slice is a part."""
        if measured.metric.slice is not None:
            self.verdicts = n_verdicts(measured.series.spec, measured.arm)
        # A run that stopped early has only the bets, which are about as wide as this smaller tail.
        self._level = measured.level or 1 - (1 - policy.confidence_level) / 50
        self._larger_runs = _ladder(1.1 * self.units, min(100 * self.units, _MOST_CASES))

    def cheapest(self) -> Plan | None:
        """Of the plans that are likely to be enough, that with the fewest new cases and labels."""
        calibration = self.calibration
        plans = [self.smallest_audit()]
        if calibration.auditable and plans == [None]:
            plans.append(self.smallest_larger_audit())
        if calibration.carries:
            plans.append(self.smallest([Plan(units=n) for n in self._larger_runs]))
        if calibration.carries and not calibration.auditable:
            known = calibration.trust.n_labels
            most = self.verdicts * (2 if self.measured.baseline else 1)
            if preferences := self.measured.metric.preferences:
                most = preferences.wins + preferences.losses
            alone = [(self.units, n) for n in _ladder(1.1 * known, min(most, _MOST_LABELS))]
            in_step = [(n, self._in_step(known, n)) for n in self._larger_runs]
            plans += (self.smallest([self._labelling(*x) for x in way]) for way in (alone, in_step))
        return min(filter(None, plans), key=self._work, default=None)

    def _labelling(self, units: int, labels: int) -> Plan:
        # Pairs that either side calls a tie count for nothing, so more must be drawn.
        return Plan(units=units, labels=labels, sample=math.ceil(labels / max(self.decided, 0.1)))

    def smallest_audit(self) -> Plan | None:
        """The smallest audit of this run that is likely to settle the rule."""
        audit = self.audit
        if not self.calibration.auditable:
            return None
        least: float = audit.n_needed
        if not audit.decides and not self.calibration.needs_audit:
            # The new labels count among all of the judge's, of which the audit must be a quarter.
            least = max(least, (self.calibration.trust.n_labels - audit.n_labels) / 3 + 1)
        # An audit that was begun is decided only at its looks.
        sizes = [(look.draws, look.sample) for look in audit.ahead]
        if not sizes:
            ladder = _ladder(max(least, 1.1 * len(audit.values)), min(self.verdicts, _MOST_LABELS))
            sizes = [(size, size) for size in ladder]
        was_looked_at = audit.values and not audit.unreached
        plans = [
            Plan(
                units=self.units,
                audit=max(round(draws * self.measured.metric.n_observed / self.verdicts), 1),
                grows=bool(audit.ahead and (was_looked_at or number)),
                sample=sample,
            )
            for number, (draws, sample) in enumerate(sizes)
            if least <= draws <= max(_MOST_LABELS, sizes[0][0])
        ]
        return self.smallest(plans)

    def smallest_larger_audit(self) -> Plan | None:
        """A larger run needs an audit of its own. Half of its values is about the best mix."""
        observed = self.measured.metric.n_observed
        # `--sample` counts distinct transcripts, and one label serves every copy that is drawn.
        distinct = self.audit.n_asked / len(self.audit.values) if self.audit.decides else 1.0
        plans = []
        for units in self._larger_runs:
            labels = self._in_step(max(observed // 2, self.audit.n_needed), units)
            sample = round(labels * distinct * self.verdicts / observed)
            plans.append(Plan(units=units, audit=labels, sample=sample))
        return self.smallest(plans)

    def _in_step(self, labels: int, units: int) -> int:
        """So many labels, grown in proportion to a run of that many units."""
        return max(labels, min(round(labels * units / self.units), _MOST_LABELS))

    def new_labels(self, plan: Plan) -> int:
        if plan.labels:
            return plan.labels - self.calibration.trust.n_labels
        return plan.sample - (self.audit.n_asked if plan.units == self.units else 0)

    def _work(self, plan: Plan) -> float:
        """A label and a case are taken to cost the same."""
        return (plan.units / self.units - 1) * self.measured.n_cases + self.new_labels(plan)

    def smallest(self, plans: Sequence[Plan]) -> Plan | None:
        """Of plans in rising order, the first that is likely to settle the rule.

        Where none is likely to, a better than even chance will do. A FAIL settles a rule too, and
        aiming at a likely PASS alone asks for far more evidence without settling more rules.
        """

        @functools.cache
        def tried(plan: Plan) -> Plan:
            (lower, upper), spread = self._forecast(plan)
            outcome = self.rule.state((lower, upper))
            moved = [self.rule.state((lower + z * spread, upper + z * spread)) for z in _SHIFTS]
            chance = 0.0 if outcome is UNDECIDED else 1 - moved.count(UNDECIDED) / len(moved)
            return attrs.evolve(plan, outcome=outcome, chance=chance)

        if not plans or tried(plans[-1]).chance <= 0.5:
            return None
        wanted = _LIKELY if tried(plans[-1]).chance >= _LIKELY else 0.51
        return tried(
            plans[bisect.bisect_left(plans, True, key=lambda x: tried(x).chance >= wanted)]
        )

    def _forecast(self, plan: Plan) -> tuple[Bounds, float]:
        """The interval to expect, and the standard deviation of its move on the new evidence."""
        tail = (1 - self._level) / 2 / (LATER_LOOK if plan.grows else 1)
        then = self._bounds(plan, tail)

        def error(bounds: Bounds) -> float:
            return (bounds[1] - bounds[0]) / (-2 * NormalDist().inv_cdf(tail))

        if plan.audit and not (self.audit.decides and plan.units == self.units):
            # A new audit has all of its own error, and today's guess at its result has more.
            return then, 1.5 * error(then)
        audited = max(n_labelled(self.drawn), 1) if plan.audit else 0
        now = self._bounds(Plan(units=self.units, audit=audited), tail)
        return then, math.sqrt(max(error(now) ** 2 - error(then) ** 2, 0.0))

    def _bounds(self, plan: Plan, tail: float) -> Bounds:
        from oloproof.stats import melding

        metric = self.measured.metric
        sample = self.measured.observed.resized(plan.units)
        if not plan.audit:
            scale = plan.labels / self.calibration.trust.n_labels if plan.labels else 1.0
            scaled = attrs.evolve(self.calibration, scale=scale)
            return scaled.carry_sample(sample, tail, self.decided, rough=True)
        judged = metric.estimate or 0.0
        on_passes, on_fails = self._people_rates(judged)
        is_whole = plan.audit * self.units >= metric.n_observed * plan.units
        if is_whole or self.audit.is_tuned_on:  # The gate then goes by the labels alone.
            rate = judged * on_passes + (1 - judged) * on_fails
            return stats.dirichlet(self._stratum(plan.audit, rate, plan.units), 1 - 2 * tail)
        passed = self._stratum(plan.audit * judged, on_passes, plan.units)
        failed = self._stratum(plan.audit * (1 - judged), on_fails, plan.units)
        return melding.audited_rate(sample, passed, failed, tail, rough=True)

    def _stratum(self, labels: float, rate: float, units: int) -> stats.Sample:
        """Labels that fall in the same conversation are worth less than as many apart."""
        longest = self.measured.sample.largest
        crowding = labels / units * (1 - 1 / longest)
        worth = labels / (1 + _ALIKE * crowding)
        largest = min(longest, round(1 + crowding + 2.5 * math.sqrt(crowding)))
        counts = {(1.0, 1.0, 1): worth * rate, (0.0, 0.0, 1): worth * (1 - rate)}
        return stats.Sample(units=counts, value_range=(0.0, 1.0), largest=largest)

    def _people_rates(self, judged: float) -> tuple[float, float]:
        """People's pass rates on the judge's passes and on its fails, as best known."""
        if self.audit.decides:
            return people_rates(self.drawn if n_labelled(self.drawn) >= 10 else self.audit.values)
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


class JudgedAdvice:
    """Words the way on for one slice of a judged rule: labels, cases, or a better judge."""

    def __init__(self, adviser: Adviser, planner: Planner) -> None:
        self._adviser = adviser
        self._planner = planner
        self._measured = planner.measured
        self._calibration = planner.calibration
        self._audit = planner.audit
        self._criterion = shlex.quote(planner.measured.series.spec.criterion)
        self._validate = f"oloproof evaluators validate {self._criterion} --by NAME"

    def step(self, reasons: Sequence[str]) -> Step:
        audit = self._audit
        if self._calibration.refused:
            return Step(f"count the record's labels again with: {self._validate}")
        if AUDIT_NEEDED in reasons and not (audit.n_labels or audit.outgrown):
            return self._begin_audit()
        if AUDIT_NEEDED in reasons or (audit.decides and audit.unreached):
            size = max(audit.n_asked + bool(audit.beyond or audit.unreached), audit.n_needed)
            words = "finish the audit; the review asks only for what has no label"
            return Step(self._with_commands(words, size))
        if self._planner.rule.kind == "max_failures":
            return Step(self._label_all())
        return Step(self._get_valid()) if NOT_VALIDATED in reasons else self._settle()

    def _begin_audit(self) -> Step:
        """For a rule that waits for labels on these transcripts, and has none."""
        planner = self._planner
        rule = planner.rule
        plan = planner.smallest_audit()
        size = self._first_size(plan)
        fails = rule.state(self._measured.bounds) is State.FAIL
        # Older labels may show that the judge is harsh, and that people would pass the rule.
        if fails and not (plan and plan.outcome is State.PASS):
            words = self._adviser.improve("it fails at the judge's word")
            doubt = self._with_commands("or, if you doubt the judge, audit this run", size)
            return Step(f"{words}\n{doubt}")
        step = Step(self._with_commands(f"label about {size:,} of these transcripts", size))
        # The run may be too small to pass even if people found every transcript good.
        best = 0 if rule.lower_is_better else planner.units
        bounds = stats.clopper_pearson(best, planner.units, self._adviser.policy.confidence_level)
        larger = rule.state(bounds) is not State.PASS and planner.smallest_larger_audit()
        if larger and larger.outcome is State.PASS:
            step = self._in_words(larger)
        first = "" if self._calibration.trust.valid else "once the judge is valid, "
        return Step(
            f"{step.words}\nor {first}set judge_errors: bounded, which rests on labels from other "
            "runs and assumes that this one has no new kind of failure that the judge misses",
            step.more_cases,
        )

    def _first_size(self, plan: Plan | None) -> int:
        audit = self._audit
        if audit.ahead:
            return plan.sample if plan and audit.values else audit.ahead[0].sample
        usual = max(min(self._planner.verdicts, _USUAL_AUDIT), audit.n_asked)
        if plan is None:
            return usual
        # Until people have labelled some, nobody knows what the judge's own figure is worth.
        return plan.sample if self._calibration.patterns else min(plan.sample, usual)

    def _label_all(self) -> str:
        """For `max_failures` under a judge that is not shown to catch enough failures."""
        everything = n_verdicts(self._measured.series.spec, self._measured.arm)
        words = "label the whole run, so that nothing passes on the judge's word alone"
        other = "validate the judge on a run with many failures, such as a weaker system's"
        rate = self._calibration.trust.fail_rate
        caught = rate.estimate if rate else None
        if caught is not None and caught < self._adviser.policy.minimum_evaluator_agreement:
            other = f"improve the judge, which missed {1 - caught:.0%} of what people failed"
        return f"{self._with_commands(words, everything)}\nor {other}"

    def _get_valid(self) -> str:
        """For a rule that could rest on a valid judge, and has none."""
        plan = self._planner.smallest_audit()
        size = self._first_size(plan) if self._calibration.auditable else 0
        if not self._calibration.patterns:
            least, caveat = self._sample_to_validate()
            words = f"validate the judge against people{caveat}"
            return self._with_commands(words, max(least, size))
        if plan:
            return self._with_commands("audit this run, which needs no valid judge", size)
        more = labels_to_validate(self._calibration.patterns, self._adviser.policy)
        if more is None:
            return (
                "more labels like these will not validate the judge; see its disagreements with: "
                + self._validate
            )
        words = f"add about {count(more, 'more label')} and validate the judge again"
        return self._with_commands(words, self._calibration.trust.n_labels + more)

    def _sample_to_validate(self) -> tuple[int, str]:
        """A sample that should hold enough of the rarer verdict, or a caveat where none could."""
        metric = self._measured.metric
        wanted = MIN_PER_CLASS * metric.n_observed
        if metric.preferences is not None:
            rarer = min(metric.preferences.wins, metric.preferences.losses)
            wanted *= 2  # People call some of the judge's decided pairs a tie.
            lack = f"each side must win {MIN_PER_CLASS} pairs, so label a closer comparison too"
        elif self._measured.series.is_pass_rate and not (metric.baseline or metric.slice):
            failed = self._measured.failures
            passed = metric.n_observed - failed
            rarer = min(failed, passed)
            lack = (
                f"it passed {passed:,} and failed {failed:,}; {MIN_PER_CLASS} of each are needed, "
                f"so label a {'weaker' if failed <= passed else 'better'} system's run too"
            )
        else:
            return FEWEST_LABELS, ""
        if rarer < MIN_PER_CLASS:
            return FEWEST_LABELS, f" ({lack})"
        return max(FEWEST_LABELS, math.ceil(wanted / rarer)), ""

    def _settle(self) -> Step:
        """For a rule whose adjusted interval holds its limit."""
        planner = self._planner
        audit = self._audit
        skipped = len(audit.values) - audit.n_labels if audit.decides else 0
        without_gaps = Plan(units=planner.units, audit=len(planner.drawn) if audit.decides else 0)
        if (self._measured.causes or skipped) and planner.smallest([without_gaps]):
            words = self._with_commands(f"label the {skipped:,} that were skipped", audit.n_asked)
            return Step(words if skipped else "", 0)
        plan = planner.cheapest()
        better_judge = self._better_judge()
        if plan is None:
            too_near = "it is too near the limit for more labels or cases to settle this"
            return Step(better_judge or self._adviser.improve(too_near))
        step = self._in_words(plan)
        if plan.outcome is State.FAIL:
            why = "it falls short so far, and more evidence like this would confirm it"
            return Step(self._adviser.improve(why), step.more_cases)
        return Step(f"{step.words}\nor {better_judge}", step.more_cases) if better_judge else step

    def _better_judge(self) -> str:
        """Advice for when false alarms, which `bounded` gives no credit for, are the cause."""
        calibration = self._calibration
        rule = self._planner.rule
        if self._audit.decides or calibration.compares or calibration.basis != "bounded":
            return ""
        judged = self._measured.metric.estimate or 0.0
        truth = calibration.estimate(judged)
        rate = calibration.trust.fail_rate if rule.lower_is_better else calibration.trust.pass_rate
        if truth is None or not (rate and rate.estimate) or rate.estimate > 0.98:
            return ""
        lower, upper = self._measured.bounds
        if rule.state((lower + truth - judged, upper + truth - judged)) is not State.PASS:
            return ""
        return (
            "use a judge with fewer false alarms: this one raises them on "
            f"{1 - rate.estimate:.0%} of what people found good"
        )

    def _in_words(self, plan: Plan) -> Step:
        outlook = "at this rate it would PASS"
        is_larger = plan.units > self._planner.units
        growth = _grow_to(self._measured, plan.units) if is_larger else Step("")
        if not plan.sample:
            return Step(f"{growth.words}; {outlook}", growth.more_cases)
        noun = "more label" if plan.labels or (self._audit.values and not is_larger) else "label"
        run = "any" if plan.labels else "that" if is_larger else "this"
        labels = f"give about {count(self._planner.new_labels(plan), noun)} on {run} run; {outlook}"
        words = f"{growth.words}, and {labels}" if is_larger else labels
        return Step(self._with_commands(words, plan.sample, is_larger), growth.more_cases)

    def _with_commands(self, words: str, sample: int, on_a_new_run: bool = False) -> str:
        audit = self._audit
        arm = self._measured.arm
        run = "latest" if on_a_new_run else self._adviser.info.id
        if not on_a_new_run and (sample > audit.n_asked or audit.beyond):
            # Labels between two looks decide nothing, so go on to the next.
            sample = next((x.sample for x in audit.ahead if x.sample >= sample), sample)
        # A comparison's judge must be right about both systems, so its sample is drawn from both.
        if len(arm.suite.systems) > 1 and not self._planner.rule.needs_baseline:
            run = shlex.quote(f"{run}:{arm.system}")
        seed = f" --seed {audit.seed}" if audit.seed else ""
        review = f"oloproof review {run} --criterion {self._criterion} --by NAME{seed}"
        return f"{words}:\n  {review} --sample {sample}\n  {self._validate}"
