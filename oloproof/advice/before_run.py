"""Before anything is paid for: the rules that no result could make pass."""

from __future__ import annotations

import math
from collections.abc import Sequence

from oloproof import stats
from oloproof.calibration.adjustment import Calibration
from oloproof.calibration.labels import labels_by_item
from oloproof.gate.decide import measure_slices
from oloproof.gate.judged import calibrate
from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import Policy, Rule
from oloproof.gate.targets import Target, find_targets
from oloproof.metrics.measure import Measurement, Sampling
from oloproof.metrics.values import Absent, Row, Table, by_case, paired, range_of
from oloproof.model.result import State
from oloproof.model.validation import Validation
from oloproof.model.words import count, some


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
