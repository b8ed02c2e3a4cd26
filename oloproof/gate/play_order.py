"""The random order in which a run under `stop_early` plays, and how much of it counts."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Sequence

from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import Policy
from oloproof.metrics.values import trial_key
from oloproof.model.case import Case, TrialKey
from oloproof.model.run import Arm, RunInfo, Stopping, Suite


def plan_stopping(policy: Policy, suites: Sequence[Suite], seed: int) -> Stopping:
    """A suite is played round by round if a rule about its dataset is to be settled by repeats."""
    by_round = []
    for suite in suites:
        if any(
            policy.population_of(rule) == "dataset" and not rule.counts and series.power is None
            for rule in policy.rules
            for series in policy.named(rule, suite)
        ):
            by_round.append(suite.name)
    return Stopping(seed=seed, by_round=tuple(by_round))


def play_order(suite: Suite, stopping: Stopping) -> list[list[Case]]:
    """The planned trials, a unit at a time: a cluster, or a round of one trial of every case.

    A cluster's place depends on the seed and its name alone, and never on the file's order.
    """
    clusters: dict[tuple[bool, str], list[Case]] = collections.defaultdict(list)
    for case in sorted(suite.cases, key=lambda case: case.key):
        clusters[case.cluster].append(case)

    def place(cluster: tuple[bool, str]) -> bytes:
        name = f"{stopping.seed} {cluster[0]:d} {cluster[1]}"
        return hashlib.sha256(name.encode(errors="surrogatepass")).digest()

    units = [clusters[cluster] for cluster in sorted(clusters, key=place)]
    if suite.name not in stopping.by_round:
        return units
    trials: dict[str, list[Case]] = collections.defaultdict(list)
    for unit in units:
        for case in unit:
            trials[case.id].append(case)
    if len({len(cases) for cases in trials.values()}) > 1:
        # With unequal trials, only the whole plan weights each case as planned.
        return [[case for unit in units for case in unit]]
    return [list(one_round) for one_round in zip(*trials.values(), strict=True)]


def played_together(info: RunInfo, pairing: Pairing) -> list[tuple[Arm, Arm]]:
    """The arms that this run played, each with the candidate whose order it followed."""
    live = pairing.baseline_run in (None, info.baseline_run)
    arms = [(arm, arm) for arm, _ in pairing.candidates]
    arms += [(baseline, arm) for arm, baseline in pairing.candidates if baseline and live]
    return arms


def not_reached(info: RunInfo, pairing: Pairing) -> frozenset[TrialKey]:
    """The planned trials that lie past the point at which their suite stopped."""
    if info.stopping is None:
        return frozenset()
    keys: set[TrialKey] = set()
    for arm, leader in played_together(info, pairing):
        reached = info.stopping.reached.get(leader.suite.name)
        if reached is not None:
            later = play_order(leader.suite, info.stopping)[reached:]
            keys.update(trial_key(arm, case) for unit in later for case in unit)
    return frozenset(keys)
