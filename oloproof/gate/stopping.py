"""When a run under `stop_early` has played enough.

Only the longest finished prefix of the random order is looked at, one unit at a time. So the stop
depends on the seed and the results, and never on which conversations happened to finish first.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import attrs

from oloproof.gate.account import Cover
from oloproof.gate.order import plan_stopping, play_order
from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import Policy
from oloproof.gate.targets import Target, find_targets
from oloproof.metrics.measure import Table
from oloproof.metrics.values import trial_key
from oloproof.model.case import Case, Trial, TrialKey
from oloproof.model.result import State
from oloproof.model.run import Arm, Stopping
from oloproof.model.validation import Validation

__all__ = ["EarlyStop", "plan_stopping", "play_order", "required_trials"]


def required_trials(policy: Policy, pairing: Pairing, targets: Sequence[Target]) -> set[TrialKey]:
    """The trials that are played wherever the run stops, since any one of them could block.

    A sample can settle a rule on an interval. It cannot settle a count, nor a check that must pass
    on every case because no rule names it.
    """
    baselines = {id(arm): baseline for arm, baseline in pairing.candidates}
    needed = [(t.arm, case) for t in targets if t.rule.counts for case in t.cases()]
    on_intervals = {target.arm.suite.name for target in targets if not target.rule.counts}
    for arm, _ in pairing.candidates:
        if arm.suite.name not in on_intervals or Cover(policy, arm, targets).held:
            needed += [(arm, case) for case in arm.suite.cases]
    keys = set()
    for arm, case in needed:
        keys.add(trial_key(arm, case))
        if (baseline := baselines[id(arm)]) is not None:
            keys.add(trial_key(baseline, case))
    return keys


class EarlyStop:
    """Follows a run's finished trials. It is not thread-safe."""

    def __init__(
        self,
        policy: Policy,
        pairing: Pairing,
        validations: Sequence[Validation],
        stopping: Stopping,
        idle: Collection[str] = (),
    ) -> None:
        targets = find_targets(policy, pairing, idle)
        self._required = required_trials(policy, pairing, targets)
        self._failed = False
        self._suites: list[_SuiteProgress] = []
        self._places: dict[TrialKey, tuple[_SuiteProgress, int]] = {}
        for name in dict.fromkeys(arm.suite.name for arm, _ in pairing.candidates):
            own = [target for target in targets if target.arm.suite.name == name]
            suite = _SuiteProgress(name, policy, pairing, own, validations, stopping)
            self._suites.append(suite)
            for index, keys in enumerate(suite.waiting):
                self._places.update(dict.fromkeys(keys, (suite, index)))
                if not keys <= self._required:
                    suite.last_optional = index

    def add(self, key: TrialKey, trial: Trial | None) -> None:
        """Take a trial that is fully evaluated, or None for one that will never come."""
        if key in self._places:
            suite, index = self._places[key]
            suite.add(key, index, trial)
            self._failed = self._failed or suite.failed

    def wants(self, key: TrialKey) -> bool:
        """Whether a trial must still be played."""
        if key in self._required or key not in self._places:
            return True
        suite, index = self._places[key]
        return index < suite.finished or not (self._failed or suite.settled)

    @property
    def stopped(self) -> bool:
        """Whether a rule has a FAIL that blocks, or every rule on an interval has passed."""
        ruled = [suite for suite in self._suites if suite.last_optional >= 0]
        return self._failed or (bool(ruled) and all(suite.settled for suite in ruled))

    def reached(self) -> dict[str, int]:
        """How many units count, for each suite that has not been played to its end."""
        return {
            suite.name: suite.finished
            for suite in self._suites
            if suite.finished <= suite.last_optional
        }


class _SuiteProgress:
    """How far along its order one suite is, and what its rules make of that."""

    def __init__(
        self,
        name: str,
        policy: Policy,
        pairing: Pairing,
        targets: Sequence[Target],
        validations: Sequence[Validation],
        stopping: Stopping,
    ) -> None:
        from oloproof.gate.watch import watch  # It loads numpy, which xdist's workers can spare.

        self.name = name
        self.finished = 0
        """The units in the longest finished prefix, up to the stop."""
        self.last_optional = -1
        """The last unit that a stop would spare. Past it, the suite is played to its end."""
        self.settled = False
        self.failed = False
        pairs = [pair for pair in pairing.candidates if pair[0].suite.name == name]
        self._by_round = name in stopping.by_round
        self._units = play_order(pairs[0][0].suite, stopping)
        self._fail_blocks = State.FAIL in policy.block_on
        self._trials: dict[TrialKey, Trial] = {}

        live = [arm for arm, _ in pairs]
        self._stored: dict[int, dict[str, list[Case]]] = {}
        """A stored baseline's trials, by its arm's identity and the case's id."""
        for _, baseline in pairs:
            if baseline is None:
                continue
            if pairing.baseline_run is None or not baseline.trials:
                live.append(baseline)
            else:
                self._stored[id(baseline)] = _trials_by_case(baseline)
        self.waiting = [{trial_key(arm, c) for arm in live for c in unit} for unit in self._units]

        watches = [watch(target, policy, validations, self._by_round) for target in targets]
        self._watches = [one for one in watches if one is not None]
        self._can_pass = all(
            one is not None or target.rule.counts
            for one, target in zip(watches, targets, strict=True)
        )

    def add(self, key: TrialKey, index: int, trial: Trial | None) -> None:
        if key not in self.waiting[index]:
            return
        self.waiting[index].remove(key)
        if trial is not None:
            self._trials[key] = trial
        while not self.settled and self.finished < len(self._units):
            if self.waiting[self.finished]:
                break
            self._look()

    def _look(self) -> None:
        """Add the next unit to every rule's bets."""
        table = Table()
        parts: dict[int, Arm] = {}
        for one in self._watches:
            target = one.target
            for arm in target.arm, target.baseline:
                if arm is not None and id(arm) not in parts:
                    parts[id(arm)] = self._part_of(arm)
            baseline = parts.get(id(target.baseline))
            part = parts[id(target.arm)]
            one.add(part, table.rows(target.series, part, baseline, self._by_round))
        self.finished += 1
        # A stop that would spare nothing is no stop, and the whole plan then decides. Only the
        # FAIL of a count is sure to outlast that.
        can_stop = self.finished <= self.last_optional
        self.failed = self._fail_blocks and any(
            one.failed and (can_stop or one.target.rule.counts) for one in self._watches
        )
        passed = self._can_pass and all(one.passed for one in self._watches)
        self.settled = can_stop and (self.failed or passed)

    def _part_of(self, arm: Arm) -> Arm:
        """An arm with the next unit's trials alone."""
        cases = self._units[self.finished]
        stored = self._stored.get(id(arm))
        if stored is None:
            found = {case.key: self._trials.get(trial_key(arm, case)) for case in cases}
        else:
            rounds = slice(self.finished, self.finished + 1) if self._by_round else slice(None)
            ids = dict.fromkeys(case.id for case in cases)
            cases = [case for case_id in ids for case in stored.get(case_id, [])[rounds]]
            found = {case.key: arm.trials.get(case.key) for case in cases}
        return Arm(
            suite=attrs.evolve(arm.suite, cases=tuple(cases)),
            system=arm.system,
            trials={key: trial for key, trial in found.items() if trial is not None},
        )


def _trials_by_case(arm: Arm) -> dict[str, list[Case]]:
    found: dict[str, list[Case]] = {}
    for case in sorted(arm.suite.cases, key=lambda case: case.repeat):
        found.setdefault(case.id, []).append(case)
    return found
