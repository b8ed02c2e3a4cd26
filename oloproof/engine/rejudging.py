"""Evaluate conversations that are stored already: kept labels', a baseline's, and pairs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from oloproof.engine.coordinator import Briefing
from oloproof.engine.plan import Bound
from oloproof.engine.player import Player
from oloproof.engine.resume import settled_reevaluations
from oloproof.evaluators.apply import apply
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.followups import Preference, Reevaluation
from oloproof.model.spec import PAIR
from oloproof.model.words import count
from oloproof.systems.waiter import Waiter


def measure_judges(player: Player, briefing: Briefing) -> None:
    """Measure each judge that has no validation record on the labels that were kept."""
    # A measurement in which calls failed is made again on a resume.
    measured = {one.fingerprint for one in briefing.run.validations if not one.left_out}
    for suite in briefing.run.suites:
        plan = player.plans[suite.name]
        for bound in (*plan.checks, *plan.judges, *plan.pairwise):
            if bound[1].is_judge and bound[1].fingerprint not in measured:
                measured.add(bound[1].fingerprint)
                _measure_judge(player, bound)


def _measure_judge(player: Player, bound: Bound) -> None:
    from oloproof.labelling.kept import measure_kept

    spec = bound[1]
    before = player.models.usage
    asked: list[object] = []

    def judge_all(items: Sequence[tuple[Any, Any, Any]]) -> list[Judgment]:
        asked.extend(items)
        judge = _judge_pair if spec.scope == PAIR else _judge_kept
        return player.each(lambda item: judge(bound, *item), items)

    if (record := measure_kept(player.project.root, spec, judge_all)) is None:
        return
    player.coordinator.add(record)
    if record.left_out:
        player.note(record.left_out)
    after = player.models.usage
    spent = [
        count(after.calls - before.calls, "call"),
        count(after.cache_hits - before.cache_hits, "cache hit"),
    ]
    if after.cost > before.cost:
        spent.append(f"cost {after.cost - before.cost:.4g}")
    note = f'judge "{spec.criterion}" was measured on {count(len(asked), "kept transcript")}'
    player.note(f"{note}: {', '.join(spent)}")


def reevaluate_baseline(player: Player, briefing: Briefing) -> None:
    """Apply today's code checks, and any edited judge, to a stored baseline's conversations."""
    if briefing.baseline is None:
        return
    from oloproof.gate.pairing import reevaluations_needed

    wanted = {key[:3] for key in briefing.selected}
    wanted |= {trial.key[:3] for trial in briefing.run.trials}
    run = attrs.evolve(briefing.run, reevaluations=settled_reevaluations(briefing.run))
    stale = [s for s in reevaluations_needed(player.pairing(briefing, run)) if s.key[:3] in wanted]

    def evaluate(one: Any) -> None:
        plan = player.plans[one.key[0]]
        with Waiter() as wait:
            judgments = tuple(
                judgment
                for evaluator, spec in (*plan.checks, *plan.judges)
                if spec.criterion in one.criteria and one.recording.error is None
                for judgment in apply(evaluator, spec, one.case, one.recording, wait, ())
            )
        player.coordinator.add(
            Reevaluation(
                key=one.key,
                baseline_run=one.baseline_run,
                baseline_system=one.baseline_system,
                judgments=judgments,
            )
        )

    player.each(evaluate, stale)


def compare_pairs(player: Player, briefing: Briefing) -> None:
    """Ask each pairwise judge about every pair on which it has no verdict yet."""
    pairs = []
    for arm, baseline in player.pairing(briefing).candidates:
        if baseline is None:
            continue
        old_inputs = {case.key: case.input for case in baseline.suite.cases}
        done = {
            (one.key, one.judgment.criterion): one.against
            for one in arm.preferences
            if one.judgment.error is None
        }
        for case, trial in arm:
            old = baseline.trials.get(case.key)
            if not trial or not old or trial.recording.error or old.recording.error:
                continue
            if case.input != old_inputs[case.key]:
                continue  # The two conversations answer different questions.
            for bound in player.plans[arm.suite.name].pairwise:
                if done.get((trial.key, bound[1].criterion)) != old.recording:
                    pairs.append((bound, case, trial, old.recording))

    def compare(pair: tuple[Bound, Case, Trial, Recording]) -> None:
        bound, case, trial, against = pair
        judgment = _judge_pair(bound, case, trial.recording, against)
        player.coordinator.add(Preference(key=trial.key, against=against, judgment=judgment))
        player.coordinator.flush()

    player.each(compare, pairs)


def _judge_kept(bound: Bound, case: Case, recording: Recording, turn: int | None) -> Judgment:
    declared = recording.conversation.declared_turns if recording.conversation else 0
    others = {*range(1, declared + 1)} - {turn}
    with Waiter() as wait:
        found = next(apply(*bound, case, recording, wait, others), None)
    return found or Judgment(criterion=bound[1].criterion, error="the judge's scope has changed")


def _judge_pair(bound: Bound, case: Case, candidate: Recording, baseline: Recording) -> Judgment:
    from oloproof.evaluators.judges.pairwise import compare

    with Waiter() as wait:
        return compare(*bound, case, candidate, baseline, wait)
