"""A run's evidence and a policy to the result, with its gate."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable, Iterator, Sequence

from oloproof.gate import findings
from oloproof.gate.decide import Judge, decide
from oloproof.gate.measure import Measurement, measure
from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import Policy
from oloproof.gate.targets import Target, find_targets, slices, strict_bodies, unpairable
from oloproof.gate.trust import evidence_for
from oloproof.gate.values import Row, Series, paired, rows_of, series_of
from oloproof.model.result import Action, Decision, Gate, Result, State, worst_exit
from oloproof.model.run import Arm, RunInfo, Status
from oloproof.model.spec import BODY
from oloproof.model.validation import Validation
from oloproof.model.words import count

_EXIT_CODES = {State.FAIL: 1, State.MANUAL_REVIEW: 10, State.INSUFFICIENT_EVIDENCE: 3}


class _Measurer:
    """Measures each thing once, however many rules name it."""

    def __init__(self, policy: Policy, validations: Sequence[Validation]) -> None:
        self.policy, self.validations = policy, validations
        self.judges: dict[tuple[str, str], Judge] = {}
        self._rows: dict[tuple[int, int, str], list[Row]] = {}
        self._measured: dict[tuple[int, int, str], Measurement] = {}

    def rows(self, series: Series, arm: Arm, baseline: Arm | None = None) -> list[Row]:
        if (key := (id(arm), id(baseline), series.name)) not in self._rows:
            self._rows[key] = (
                rows_of(arm, series)
                if baseline is None
                else paired(self.rows(series, arm), self.rows(series, baseline), series)
            )
        return self._rows[key]

    def whole(self, series: Series, arm: Arm, baseline: Arm | None = None) -> Measurement:
        if (key := (id(arm), id(baseline), series.name)) not in self._measured:
            rows = self.rows(series, arm, baseline)
            self._measured[key] = measure(rows, series, arm, baseline, self.policy)
        return self._measured[key]

    def judge(self, series: Series) -> Judge:
        metric = series.spec.criterion if series.power else series.name
        if (key := (metric, series.spec.fingerprint)) not in self.judges:
            evidence = evidence_for(series.spec, metric, self.validations)
            self.judges[key] = Judge(evidence, evidence.trust(self.policy))
        return self.judges[key]

    def decide(self, target: Target, run_id: str) -> list[Decision]:
        rule, series, arm, baseline = target.rule, target.series, target.arm, target.baseline
        if rule.where or rule.by:
            parts = slices(rule, self.rows(series, arm, baseline)).items()
            measured = [measure(rows, series, arm, baseline, self.policy, n) for n, rows in parts]
        else:
            measured = [self.whole(series, arm, baseline)]
        checked = series.spec.is_judge and self.policy.require_validated_evaluators
        return decide(rule, measured, self.policy, self.judge(series) if checked else None, run_id)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Measuring makes no cycles, and searching a large run for them would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def conclude(
    info: RunInfo,
    pairing: Pairing,
    policy: Policy | None,
    validations: Sequence[Validation] = (),
    *,
    stopped: str | None = None,
) -> Result:
    """`stopped` says why, where the run being concluded has just been cut short."""
    settings = policy or Policy()
    targets = find_targets(settings, pairing)
    measurer = _Measurer(settings, validations)
    series = {id(arm): series_of(arm.suite) for arm in pairing.arms}
    metrics = [
        measurer.whole(s, arm).metric for arm in pairing.arms for s in series[id(arm)].values()
    ]
    warnings = [
        *info.notes,
        *(text for arm, _ in pairing.candidates for text in arm.suite.warnings),
    ]
    falling = {rule.metric for rule in settings.rules if rule.lower_is_better}
    differences, comparisons = [], []
    for arm, baseline in pairing.candidates:
        gains = {}
        for one in series[id(arm)].values():
            if one.spec.is_judge:
                measurer.judge(one)
            if baseline is None:
                continue
            if problem := unpairable(one, series[id(baseline)]):
                warnings += [f"not compared: {problem}"] if one.power is None else []
                continue
            differences.append(measurer.whole(one, arm, baseline).metric)
            if one.label is None and one.power is None:
                gains[one.name] = (
                    measurer.rows(one, arm, baseline),
                    -1 if one.name in falling else 1,
                )
        if baseline is not None:
            comparisons.append(findings.compare(arm, baseline, gains))
    gate = None
    if policy is not None:
        decisions = [d for target in targets for d in measurer.decide(target, info.id)]
        failures = info.ordinary_failures + _failed_bodies(pairing, targets)
        gate = _gate(decisions, failures, info.status, stopped)
    return Result(
        run=info,
        arms=pairing.arms,
        confidence_level=settings.confidence_level,
        metrics=tuple(metrics),
        differences=tuple(differences),
        gate=gate,
        comparisons=tuple(comparisons),
        stability=tuple(
            findings.stability(arm, one.name, measurer.rows(one, arm))
            for arm in pairing.arms
            for one in series[id(arm)].values()
            if f"{one.name}.pass^2" in series[id(arm)]
        ),
        costs=tuple(map(findings.cost, pairing.arms)),
        judges=tuple(judge.trust for judge in measurer.judges.values()),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _failed_bodies(pairing: Pairing, targets: Iterable[Target]) -> int:
    strict = strict_bodies(pairing, targets)
    return sum(
        judgment.metadata.get("outcome") == "failed"
        for arm, _ in pairing.candidates
        for spec in arm.suite.evaluators
        if spec.type_name == BODY and (arm.suite.name, arm.system) in strict
        for trial in arm.trials.values()
        for judgment in trial.judgments
        if judgment.criterion == spec.criterion
    )


def _gate(decisions: list[Decision], failures: int, status: Status, stopped: str | None) -> Gate:
    codes = [_EXIT_CODES[decision.state] for decision in decisions if decision.blocks]
    blockers = []
    if failures:
        codes.append(1)
        blockers.append(count(failures, "ordinary test failure"))
    if stopped is not None:
        codes.append(2)
        blockers.append(f"the run stopped: {stopped}")
    elif status is Status.INCOMPLETE:
        codes = codes or [2]
        blockers.append("the run did not finish")
    clean = all(decision.state is State.PASS for decision in decisions)
    return Gate(
        release_action=Action.BLOCK if codes else Action.ALLOW if clean else Action.WARN,
        exit_code=worst_exit(codes),
        decisions=tuple(decisions),
        blockers=tuple(blockers),
    )
