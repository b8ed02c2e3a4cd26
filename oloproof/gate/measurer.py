"""Measures one run's metrics, and puts its rules to them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs

from oloproof.gate import regressions
from oloproof.gate.advice import fix_missing
from oloproof.gate.decide import decide
from oloproof.gate.measure import Measurement, Sampling, measure
from oloproof.gate.order import not_reached, played_together
from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import Policy, Rule
from oloproof.gate.slices import slices
from oloproof.gate.table import Table
from oloproof.gate.targets import Target
from oloproof.gate.values import Row, Series
from oloproof.model.result import Decision, State
from oloproof.model.run import Arm, RunInfo
from oloproof.model.validation import Trust, Validation
from oloproof.validation.trust import trust_in


class Measurer:
    """Each whole metric is measured once, however many rules name it."""

    def __init__(
        self, info: RunInfo, pairing: Pairing, policy: Policy, validations: Sequence[Validation]
    ) -> None:
        self._info = info
        self._policy = policy
        self._validations = validations
        self.not_reached = not_reached(info, pairing)
        self.table = Table(self.not_reached)
        # A rule that counts is about every case that it names, wherever the run stopped.
        self._whole_plan = Table() if self.not_reached else self.table
        self._suites = {id(arm): lead.suite.name for arm, lead in played_together(info, pairing)}
        self._measured: dict[object, Measurement] = {}

    def whole(
        self, series: Series, arm: Arm, baseline: Arm | None = None, population: str | None = None
    ) -> Measurement:
        sampling = self._sampling(arm, population or self._policy.population)
        key = id(arm), id(baseline), series.name, series.low_is_good, sampling.population
        if key not in self._measured:
            rows = self.table.rows(series, arm, baseline, sampling.by_trial)
            self._measured[key] = measure(rows, series, arm, baseline, self._policy, None, sampling)
        return self._measured[key]

    def trials(self, series: Series, arm: Arm) -> list[Row]:
        """The rows of the pass rate from which a `pass^j` is worked out."""
        return self.table.rows(Series(series.spec.criterion, series.spec), arm)

    def trust_in(self, judged: Iterable[Series]) -> tuple[Trust, ...]:
        judges = {(one.name, one.spec.fingerprint): one for one in judged if one.power is None}
        return tuple(
            trust_in(one.spec, one.name, self._validations, self._policy) for one in judges.values()
        )

    def decide(self, target: Target) -> list[Decision]:
        """A decision for each of the rule's slices."""
        rule = target.rule
        measured = self._slices(target)
        if rule.kind == "max_regressions":
            return self._count_regressions(target, measured)
        decisions = self._decide(rule, measured)
        if rule.counts:
            return decisions
        if self._policy.population_of(rule) == "dataset":
            decisions = [_on_these_cases(decision) for decision in decisions]
        if measured[0].level is None:
            decisions = list(map(self._cut_short, decisions, measured))
        return decisions

    def _sampling(self, arm: Arm, population: str) -> Sampling:
        stopping = self._info.stopping
        suite = self._suites.get(id(arm))
        if stopping is None or suite is None:
            return Sampling(population=population)
        return Sampling(
            population=population,
            could_stop=True,
            stopped=suite in stopping.reached,
            by_round=suite in stopping.by_round,
        )

    def _slices(self, target: Target) -> list[Measurement]:
        rule = target.rule
        population = self._policy.population_of(rule)
        sides = target.series, target.arm, target.baseline
        table = self._whole_plan if rule.counts else self.table
        if table is self.table and not rule.where and rule.by is None:
            return [self.whole(*sides, population)]
        sampling = self._sampling(target.arm, population)
        parts = slices(rule, table.rows(*sides, sampling.by_trial))
        return [measure(rows, *sides, self._policy, name, sampling) for name, rows in parts.items()]

    def _count_regressions(self, target: Target, differences: list[Measurement]) -> list[Decision]:
        assert target.baseline is not None
        found = regressions.standings(target.series, target.arm, target.baseline)
        standings = {standing.case.id: standing for standing in found}
        parts = slices(target.rule, regressions.as_rows(standings.values()))
        counted = [
            measure(rows, target.series, target.arm, None, self._policy, name)
            for name, rows in parts.items()
        ]
        decisions = self._decide(attrs.evolve(target.rule, kind="max_failures"), counted)
        shown = {difference.metric.slice: difference.metric for difference in differences}
        return [
            regressions.reword(
                decision,
                target,
                [standings[case.id] for case, _ in rows],
                shown.get(name, decision.measured),
                capped=self._info.capped is not None,
            )
            for decision, (name, rows) in zip(decisions, parts.items(), strict=True)
        ]

    def _decide(self, rule: Rule, measured: list[Measurement]) -> list[Decision]:
        return decide(rule, measured, self._policy, self._validations, self._info.id)

    def _cut_short(self, decision: Decision, measured: Measurement) -> Decision:
        """An undecided rule of a stopped run: the cases that were not reached could fail it."""
        if decision.state is not State.INSUFFICIENT_EVIDENCE:
            return decision
        if not decision.blocks and State.FAIL in self._policy.block_on:
            note = "It blocks as a FAIL does, since the cases that were not reached could fail it."
            decision = attrs.evolve(decision, blocks=True, notes=(*decision.notes, note))
        if decision.reasons[0].startswith(("interval_overlaps", "no_observations")):
            advice = "run again under this policy: the run stopped before this rule was settled"
            if self._info.capped is not None:
                advice = "resume the run: its budget ran out before this rule was settled"
            if measured.causes:
                advice = f"{fix_missing(measured)}; then {advice}"
            decision = attrs.evolve(decision, advice=advice, more_cases=None)
        return decision


def _on_these_cases(decision: Decision) -> Decision:
    requirement = f"{decision.requirement} on these cases"
    return attrs.evolve(decision, population="dataset", requirement=requirement)
