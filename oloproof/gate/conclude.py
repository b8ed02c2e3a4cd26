"""A run and a policy to the result: measure, decide each rule, and settle the account."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import attrs

from oloproof.calibration.labels import failed_by_people
from oloproof.calibration.trust import trust_in
from oloproof.gate.account import Cover, not_gated, take_account
from oloproof.gate.decide import Measurer, Ruling
from oloproof.gate.pairing import Pairing, unpairable
from oloproof.gate.policy import Policy
from oloproof.gate.stopping import played_together, required_trials
from oloproof.gate.targets import Target, find_targets
from oloproof.metrics import summaries, values
from oloproof.metrics.values import Series
from oloproof.model.case import TrialKey
from oloproof.model.result import (
    Action,
    Comparison,
    Decision,
    Fact,
    Gate,
    Metric,
    Result,
    State,
    Treatment,
    worst_exit,
)
from oloproof.model.run import Arm, RunInfo, Status
from oloproof.model.validation import Validation
from oloproof.model.words import count, some

_EXIT_CODES = {State.FAIL: 1, State.MANUAL_REVIEW: 10, State.INSUFFICIENT_EVIDENCE: 3}


def conclude(
    info: RunInfo,
    pairing: Pairing,
    policy: Policy | None,
    validations: Sequence[Validation] = (),
    *,
    stopped: str | None = None,
    advise: Callable[[Ruling], Decision] | None = None,
) -> Result:
    """Measure a run and, if there is a policy, gate it.

    `stopped` says why the run has just been cut short, if it has. `advise` adds the next step to
    each decision, once all of them have been made.
    """
    settings = policy or Policy()
    if not pairing.arms:
        return _without_suites(info, settings, gated=policy is not None)
    targets = find_targets(settings, pairing)
    if info.status is not Status.INCOMPLETE and stopped is None:
        _refuse_outdated(pairing, targets)
    measurer = Measurer(info, pairing, settings, validations)
    series = {id(arm): _series(arm, pairing, targets) for arm in pairing.arms}
    metrics = [measurer.whole(one, arm).metric for arm in pairing.arms for one in series[id(arm)]]
    warnings = list(info.notes)
    differences: list[Metric] = []
    comparisons: list[Comparison] = []
    judged: dict[tuple[str, str], Series] = {}
    for arm, baseline in pairing.candidates:
        warnings += arm.suite.warnings
        compared, problems = _comparable(series[id(arm)], arm, baseline, pairing)
        warnings += problems
        for one in (*series[id(arm)], *compared):
            if one.spec.is_judge and one.power is None:
                judged[one.name, one.spec.fingerprint] = one
        if baseline is not None:
            differences += [measurer.whole(one, arm, baseline).metric for one in compared]
            update = pairing.update_for(arm)
            left_out = sorted(update.left_out) if update else ()
            comparisons.append(summaries.compare(arm, baseline, compared, measurer.table, left_out))

    costs = []
    for arm in pairing.arms:
        cost, problem = summaries.cost(arm, info.prices)
        costs.append(cost)
        if problem and info.prices and cost.total_tokens is not None:
            warnings.append(f"the application's cost is unknown: {problem}")
    if info.capped is not None:
        warnings.append(_capped(info))

    candidates = [arm for arm, _ in pairing.candidates]
    labels = [label for arm in candidates for label in failed_by_people(arm, validations)]
    gate = None
    not_reached = measurer.not_reached
    if policy is not None:
        rulings = [ruling for target in targets for ruling in measurer.decide(target)]
        if not_reached:
            not_reached -= required_trials(policy, pairing, targets)
        facts = take_account(
            info, pairing, policy, targets, labels, not_reached=not_reached, stopped=stopped
        )
        decisions = [advise(ruling) if advise else ruling.decision for ruling in rulings]
        gate = _gate(info, decisions, facts, not_gated(policy, pairing, targets), stopped)
    notes = [
        *summaries.reuse_notes(info, candidates),
        *_notes(info, pairing, settings, targets, not_reached),
    ]
    baselines = {id(arm): baseline for arm, baseline in pairing.candidates}
    return Result(
        run=info,
        arms=tuple(_evidence(arm, baselines.get(id(arm))) for arm in pairing.arms),
        confidence_level=settings.confidence_level,
        metrics=tuple(metrics),
        differences=tuple(differences),
        gate=gate,
        comparisons=tuple(comparisons),
        stability=tuple(
            summaries.stability(arm, one.spec, measurer.table)
            for arm in pairing.arms
            for one in series[id(arm)]
            if one.power == 2
        ),
        costs=tuple(costs),
        judges=tuple(trust_in(x.spec, x.name, validations, settings) for x in judged.values()),
        warnings=tuple(dict.fromkeys(warnings)),
        notes=tuple(dict.fromkeys(notes)),
        reuse=summaries.savings(info, candidates),
        not_reached=not_reached,
        failed_by_people=frozenset(key for key, _ in labels),
    )


def _evidence(arm: Arm, baseline: Arm | None) -> Arm:
    """The arm, less any preference that was given against another baseline."""
    return attrs.evolve(arm, preferences=values.current_preferences(arm, baseline))


def _without_suites(info: RunInfo, policy: Policy, gated: bool) -> Result:
    """The result of a session that ended before it had a plan. It can only block."""
    cause = f"the run has no suites: {info.fault}" if info.fault else "the run has no suites"
    gate = Gate(release_action=Action.BLOCK, exit_code=2, decisions=(), blockers=(cause,))
    return Result(
        run=info,
        arms=(),
        confidence_level=policy.confidence_level,
        metrics=(),
        gate=gate if gated else None,
        warnings=info.notes if gated else (*info.notes, cause),
    )


def _refuse_outdated(pairing: Pairing, targets: Sequence[Target]) -> None:
    """Refuse to compare with outdated verdicts. Only a run can evaluate a baseline again."""
    for target in targets:
        update = pairing.update_for(target.arm)
        problem = update.outdated.get(target.series.spec.criterion) if update else None
        if problem and target.baseline is not None:
            raise target.rule.error(
                "metric",
                f"cannot compare: {problem}; run the candidate with --oloproof-baseline="
                f"{pairing.baseline_run}, which evaluates the baseline again",
            )


def _series(arm: Arm, pairing: Pairing, targets: Sequence[Target]) -> list[Series]:
    """A system's metrics. One that a rule wants low is reported just as that rule measures it."""
    sides = [one for one, baseline in pairing.candidates if arm is one or arm is baseline]
    low = {
        target.series.name
        for target in targets
        if target.series.low_is_good and any(target.arm is one for one in sides)
    }
    return [
        attrs.evolve(one, low_is_good=name in low)
        for name, one in values.series_of(arm.suite).items()
    ]


def _comparable(
    series: Sequence[Series], arm: Arm, baseline: Arm | None, pairing: Pairing
) -> tuple[list[Series], list[str]]:
    """The metrics on which a system can be compared, and warnings about what cannot be."""
    pairwise = values.pairwise_series(arm.suite)
    if baseline is None:
        return [], [f'"{name}" compares two systems, and there is no baseline' for name in pairwise]
    before = values.series_of(baseline.suite)
    update = pairing.update_for(arm)
    outdated = update.outdated if update else {}
    compared = []
    warnings = list(update.warnings) if update else []
    for one in series:
        problem = outdated.get(one.spec.criterion) or unpairable(one, before)
        if problem is None:
            compared.append(one)
        elif one.power is None:
            warnings.append(f"not compared: {problem}")
    return [*compared, *pairwise.values()], warnings


def _capped(info: RunInfo) -> str:
    return f"the budget left cases unplayed: {info.capped}"


def _gate(
    info: RunInfo,
    decisions: list[Decision],
    facts: list[Fact],
    ungated: tuple[str, ...],
    stopped: str | None,
) -> Gate:
    """Combine the rules' decisions and the account into one action and one exit code."""
    blocking = [fact for fact in facts if fact.treatment is Treatment.BLOCKS]
    codes = [_EXIT_CODES[decision.state] for decision in decisions if decision.blocks]
    codes += [fact.exit_code for fact in blocking]
    if stopped is None and len(codes) > 1 and 2 in codes:
        codes.remove(2)  # When an unfinished run is gated later, its other faults set the code.
    blockers = [fact.explanation for fact in blocking]
    if codes and info.capped is not None:
        blockers.append(_capped(info))
    all_pass = all(decision.state is State.PASS for decision in decisions)
    unblocked = Action.ALLOW if all_pass else Action.WARN
    return Gate(
        release_action=Action.BLOCK if codes else unblocked,
        exit_code=worst_exit(codes),
        decisions=tuple(decisions),
        blockers=tuple(blockers),
        account=tuple(facts),
        not_gated=ungated,
    )


def _notes(
    info: RunInfo,
    pairing: Pairing,
    policy: Policy,
    targets: Sequence[Target],
    not_reached: frozenset[TrialKey],
) -> Iterator[str]:
    """What stopping early saved, or why it could not."""
    if info.stopping is None:
        return
    for arm, _ in pairing.candidates:
        held = Cover(policy, arm, targets).held
        if held and policy.stop_early:
            names = some(spec.criterion for spec in held)
            yield (
                f"{arm.suite.name} cannot stop early, since no rule names {names}, which must "
                "therefore pass on every case. Give each a rule, or list it under report_only."
            )
    if not not_reached:
        return
    arms = {id(arm): arm for arm, _ in played_together(info, pairing)}.values()
    planned = sum(len(arm.suite.cases) for arm in arms)
    saved = sum(
        trial is None and arm.key_of(case) in not_reached for arm in arms for case, trial in arm
    )
    counted = (
        f"{planned - len(not_reached):,} of {count(planned, 'conversation')} count, in the order "
        f"of seed {info.stopping.seed}"
    )
    if info.status is Status.STOPPED_EARLY:
        yield f"Stopped early: {counted}. That saved {saved:,} ({100 * saved // planned}%)."
    else:
        yield f"Only {counted}."
