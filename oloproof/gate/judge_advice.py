"""The cheapest way to settle a judged rule: labels, cases, or a better judge."""

from __future__ import annotations

import math
import shlex

import attrs

from oloproof.gate.adjust import Adjustment, RunAudit
from oloproof.gate.advice import MOST_CASES, Step, grow_to
from oloproof.gate.calibration import Calibration
from oloproof.gate.forecast import Forecast, Forecaster, Plan, ladder
from oloproof.gate.limits import verdict
from oloproof.gate.measure import Measurement
from oloproof.gate.policy import Policy, Rule
from oloproof.model.result import State
from oloproof.model.words import count
from oloproof.validation.audit import FEWEST_LABELS, n_verdicts
from oloproof.validation.trust import MIN_PER_CLASS, labels_to_validate

_MOST_LABELS = 2_000
_USUAL_AUDIT = 100


def first_labels(
    rule: Rule,
    measured: Measurement,
    calibration: Calibration,
    audit: RunAudit,
    policy: Policy,
    run_id: str,
) -> Step:
    """For a rule that has neither an audit nor a valid judge to go by."""
    if calibration.refused:
        return Step(f"count the record's labels again with: {_validate_command(measured)}")
    forecaster = _forecaster(rule, measured, calibration, audit, policy)
    found = forecaster.smallest(_audits(forecaster))
    usual = max(min(_n_verdicts(measured), _USUAL_AUDIT), _n_asked(audit))
    size = usual if calibration.auditable else 0
    if found:
        size = _sample_size(found.plan, measured, audit)
        if not calibration.patterns:
            # Until people have labelled some, nobody knows what the judge's own figure is worth.
            size = min(size, usual)
    if calibration.needs_audit:
        if _n_verdicts(measured) < FEWEST_LABELS:
            return Step(f"add cases: an audit needs {FEWEST_LABELS} verdicts to draw from")
        return Step(f"audit this run:{_commands(measured, size, run_id, audit)}")
    if not calibration.patterns:
        sample, caveat = _sample_to_validate(measured)
        commands = _commands(measured, max(sample, size), run_id, audit)
        return Step(f"validate the judge against people{caveat}:{commands}")
    if found:
        commands = _commands(measured, size, run_id, audit)
        return Step(f"audit this run, which needs no valid judge:{commands}")
    more = labels_to_validate(calibration.patterns, policy)
    if more is None:
        return Step(
            "more labels like these will not validate the judge; see its disagreements with: "
            + _validate_command(measured)
        )
    commands = _commands(measured, calibration.trust.n_labels + more, run_id, audit)
    return Step(f"add about {count(more, 'more label')} and validate the judge again:{commands}")


def finish_audit(measured: Measurement, audit: RunAudit, run_id: str) -> Step:
    """For an audit that was begun, or that a resumed run has outgrown."""
    if _n_verdicts(measured) < FEWEST_LABELS:
        return Step(f"add cases: an audit needs {FEWEST_LABELS} verdicts to draw from")
    commands = _commands(measured, max(_n_asked(audit), audit.n_needed), run_id, audit)
    return Step(f"finish the audit; the review asks only for what has no label:{commands}")


def settle(
    rule: Rule, adjustment: Adjustment, audit: RunAudit, policy: Policy, run_id: str
) -> Step:
    """For a rule whose adjusted interval holds its limit. A label and a case cost the same."""
    measured = adjustment.measured
    calibration = adjustment.calibration
    forecaster = _forecaster(rule, measured, calibration, audit, policy, adjustment.decided)
    units = measured.metric.n_clusters
    skipped = len(audit.values) - audit.n_labels if audit.decides else 0
    if measured.causes or skipped:
        labels = len(adjustment.values) if adjustment.values is not None else None
        if forecaster.forecast(Plan(units=units, audit=labels)).chance > 0.5:
            commands = _commands(measured, _n_asked(audit), run_id, audit)
            return Step(f"label the {skipped:,} that were skipped:{commands}" if skipped else "", 0)

    known = calibration.trust.n_labels
    larger = ladder(1.1 * units, min(100 * units, MOST_CASES))
    ways = [_audits(forecaster)]
    if calibration.carries:
        ways.append([Plan(units=n) for n in larger])
    if calibration.carries and not calibration.auditable:
        most = min(_n_to_label(measured), _MOST_LABELS)
        ways.append([Plan(units=units, labels=n) for n in ladder(1.1 * known, most)])
        ways.append([Plan(units=n, labels=_in_step(known, n, units)) for n in larger])
    found = [forecast for plans in ways if (forecast := forecaster.smallest(plans))]
    if calibration.auditable and not any(forecast.plan.audit for forecast in found):
        # A larger run needs an audit of its own. Half of its values is about the best mix.
        half = max(measured.metric.n_observed // 2, audit.n_needed)
        plans = [Plan(units=n, audit=_in_step(half, n, units)) for n in larger]
        found += filter(None, [forecaster.smallest(plans)])
    better_judge = _better_judge(forecaster)
    if not found:
        too_near = "it is too near the limit for more labels or cases to settle this"
        return Step(better_judge or f"improve the system: {too_near}")
    cheapest = min(found, key=lambda forecast: _work(forecast.plan, forecaster))
    step = _in_words(cheapest, forecaster, run_id)
    return attrs.evolve(step, words=f"{step.words}\nor {better_judge}") if better_judge else step


def _forecaster(
    rule: Rule,
    measured: Measurement,
    calibration: Calibration,
    audit: RunAudit,
    policy: Policy,
    decided: float = 1.0,
) -> Forecaster:
    # A run that stopped early has only the bets, which are about as wide as this smaller tail.
    level = measured.level or 1 - (1 - policy.confidence_level) / 50
    return Forecaster(
        rule=rule,
        measured=measured,
        calibration=calibration,
        audit=audit,
        tail=(1 - level) / 2,
        decided=decided,
    )


def _in_step(labels: int, units: int, units_now: int) -> int:
    return max(labels, min(round(labels * units / units_now), _MOST_LABELS))


def _n_verdicts(measured: Measurement) -> int:
    """All that a sample of this system is drawn from, of which a slice is a part."""
    if measured.metric.slice is None:
        return measured.metric.n_observed
    return n_verdicts(measured.series.spec, measured.arm)


def _n_to_label(measured: Measurement) -> int:
    """The most labels that count which this run could yield."""
    if preferences := measured.metric.preferences:
        return preferences.wins + preferences.losses
    return _n_verdicts(measured) * (2 if measured.baseline else 1)


def _audits(forecaster: Forecaster) -> list[Plan]:
    """Ever larger audits of this run, from the least that would decide."""
    measured = forecaster.measured
    audit = forecaster.audit
    if not forecaster.calibration.auditable:
        return []
    verdicts = _n_verdicts(measured)
    least = max(audit.n_needed, 1.1 * len(audit.values))
    if not audit.decides and not forecaster.calibration.needs_audit:
        # The new labels count among all of the judge's, of which the audit must be a quarter.
        least = max(least, (forecaster.calibration.trust.n_labels - audit.n_labels) / 3 + 1)
    share = measured.metric.n_observed / verdicts
    return [
        Plan(units=measured.metric.n_clusters, audit=max(round(size * share), 1))
        for size in ladder(least, min(verdicts, _MOST_LABELS))
    ]


def _sample_size(plan: Plan, measured: Measurement, audit: RunAudit) -> int:
    """`--sample` counts distinct transcripts of the whole run. A plan counts a slice's draws."""
    draws = (plan.audit or 0) * _n_verdicts(measured) / measured.metric.n_observed
    if not audit.decides:
        return max(round(draws), audit.n_needed)
    return max(math.ceil(draws * _n_asked(audit) / len(audit.values) - 1e-9), _n_asked(audit) + 1)


def _n_asked(audit: RunAudit) -> int:
    return len({value.item for value in audit.values})


def _work(plan: Plan, forecaster: Forecaster) -> float:
    measured = forecaster.measured
    units = measured.metric.n_clusters
    work = (plan.units - units) * measured.n_cases / units
    if plan.labels is not None:
        work += plan.labels - forecaster.calibration.trust.n_labels
    if plan.audit is not None:
        given = _n_asked(forecaster.audit) if plan.units == units else 0
        work += _sample_size(plan, measured, forecaster.audit) - given
    return work


def _in_words(forecast: Forecast, forecaster: Forecaster, run_id: str) -> Step:
    plan = forecast.plan
    measured = forecaster.measured
    audit = forecaster.audit
    outlook = f"at this rate it would {forecast.state}"
    steps = []
    more_cases = None
    if plan.units > measured.metric.n_clusters:
        growth = grow_to(measured, plan.units)
        steps.append(growth.words)
        more_cases = growth.more_cases
        run_id = "latest"
    commands = ""
    if plan.audit is not None:
        size = _sample_size(plan, measured, audit)
        if steps:
            steps.append(f"give {count(size, 'label')} on that run")
        else:
            more = count(size - _n_asked(audit), "more label" if audit.values else "label")
            steps.append(f"give about {more} on this run")
        commands = f":{_commands(measured, size, run_id, audit)}"
    elif plan.labels is not None:
        known = forecaster.calibration.trust.n_labels
        steps.append(f"add about {count(plan.labels - known, 'more label')} on any run")
        # Pairs that either side calls a tie count for nothing, so more must be drawn.
        size = math.ceil(plan.labels / max(forecaster.decided, 0.1))
        commands = f":{_commands(measured, size, run_id, audit)}"
    return Step(f"{', and '.join(steps)}; {outlook}{commands}", more_cases)


def _better_judge(forecaster: Forecaster) -> str:
    """Named where the judge's false alarms, which `bounded` gives no credit for, are the cause."""
    calibration = forecaster.calibration
    judged = forecaster.measured.metric.estimate
    trust = calibration.trust
    if not calibration.carries or forecaster.audit.decides or judged is None:
        return ""
    truth = calibration.estimate(judged, forecaster.decided)
    if truth is None or calibration.compares or calibration.basis != "bounded":
        return ""
    own = forecaster.measured.metric.interval
    moved = own.lower + truth - judged, own.upper + truth - judged
    rate = trust.fail_rate if forecaster.rule.lower_is_better else trust.pass_rate
    if verdict(forecaster.rule, moved)[0] is not State.PASS or not rate or not rate.estimate:
        return ""
    if rate.estimate > 0.98:
        return ""
    return (
        "use a judge with fewer false alarms: this one raises them on "
        f"{1 - rate.estimate:.0%} of what people found good"
    )


def _sample_to_validate(measured: Measurement) -> tuple[int, str]:
    """A sample that should hold enough of the rarer verdict, or a caveat where none could."""
    metric = measured.metric
    if metric.preferences is not None:
        rarer = min(metric.preferences.wins, metric.preferences.losses)
        if rarer >= MIN_PER_CLASS:
            return math.ceil(2 * MIN_PER_CLASS * metric.n_observed / rarer), ""
        caveat = f" (each side must win {MIN_PER_CLASS} pairs, so label a closer comparison too)"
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


def _validate_command(measured: Measurement) -> str:
    return f"oloproof evaluators validate {shlex.quote(measured.series.spec.criterion)} --by NAME"


def _commands(measured: Measurement, sample: int, run_id: str, audit: RunAudit) -> str:
    arm = measured.arm
    # A comparison's judge must be right about both systems, so its sample is drawn from both.
    one_of_several = len(arm.suite.systems) > 1 and measured.baseline is None
    run = shlex.quote(f"{run_id}:{arm.system}") if one_of_several else run_id
    criterion = shlex.quote(measured.series.spec.criterion)
    seed = f" --seed {audit.audit.seed}" if audit.audit and audit.audit.seed else ""
    return (
        f"\n  oloproof review {run} --criterion {criterion} --by NAME{seed} --sample {sample}"
        f"\n  {_validate_command(measured)}"
    )
