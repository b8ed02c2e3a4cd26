"""`stop_early`: the random order in which a run plays, and when it has played enough.

Only the longest finished prefix of that order is looked at, one unit at a time. So the stop
depends on the seed and the results, and never on which conversations happened to finish first.
"""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Mapping, Sequence

import attrs

from oloproof import stats
from oloproof.calibration.adjustment import Calibration, Copies
from oloproof.gate.account import Cover
from oloproof.gate.judged import calibrate
from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import Policy, Rule
from oloproof.gate.targets import Target, find_targets, slices
from oloproof.metrics import values
from oloproof.metrics.measure import Sampling
from oloproof.metrics.values import Row, Table, Unknown
from oloproof.model.case import Case, Trial, TrialKey
from oloproof.model.result import State
from oloproof.model.run import Arm, RunInfo, Stopping, Suite
from oloproof.model.validation import Validation

_BISECTIONS = 11

_Claim = tuple[float, float, float]
"""That the mean lies past a limit: the limit, the end of the range before it, and the other end."""


def plan_stopping(policy: Policy, suites: Sequence[Suite], seed: int) -> Stopping:
    """A suite is played round by round if a rule about its dataset is to be settled by repeats."""
    rules = [rule for rule in policy.rules if rule.population == "dataset" and not rule.counts]
    by_round = tuple(
        suite.name
        for suite in suites
        if any(series.power is None for rule in rules for series in policy.named(rule, suite))
    )
    return Stopping(seed=seed, by_round=by_round)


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
    cases = [case for unit in units for case in unit]
    trials: dict[str, list[Case]] = collections.defaultdict(list)
    for case in cases:
        trials[case.id].append(case)
    if len(set(map(len, trials.values()))) > 1:
        return [cases]  # With unequal trials, only the whole plan weights each case as planned.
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
            keys.update(arm.key_of(case) for unit in later for case in unit)
    return frozenset(keys)


def required_trials(policy: Policy, pairing: Pairing, targets: Sequence[Target]) -> set[TrialKey]:
    """The trials that are played wherever the run stops, since any one of them could block.

    A sample can settle a rule on an interval. It cannot settle a count, nor a check that must pass
    on every case because no rule names it.
    """
    on_intervals = {target.arm.suite.name for target in targets if not target.rule.counts}
    keys: set[TrialKey] = set()
    for arm, baseline in pairing.candidates:
        cases = [case for t in targets if t.rule.counts and t.arm is arm for case in t.cases()]
        if arm.suite.name not in on_intervals or Cover(policy, arm, targets).held:
            cases = list(arm.suite.cases)
        keys.update(side.key_of(case) for side in (arm, baseline) if side for case in cases)
    return keys


class EarlyStop:
    """Follows a run's finished trials. It is not thread-safe."""

    def __init__(
        self,
        policy: Policy,
        pairing: Pairing,
        validations: Sequence[Validation],
        stopping: Stopping,
    ) -> None:
        targets = find_targets(policy, pairing)
        self._required = required_trials(policy, pairing, targets)
        self._failed = False
        self._suites: list[_SuiteProgress] = []
        self._places: dict[TrialKey, tuple[_SuiteProgress, int]] = {}
        for name in dict.fromkeys(arm.suite.name for arm, _ in pairing.candidates):
            own = [target for target in targets if target.arm.suite.name == name]
            by_round = name in stopping.by_round
            watches = [(one, _watches(one, policy, validations, by_round)) for one in own]
            suite = _SuiteProgress(name, pairing, stopping, watches, policy)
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
        pairing: Pairing,
        stopping: Stopping,
        watches: Sequence[tuple[Target, Mapping[str | None, _Bets | _Count]]],
        policy: Policy,
    ) -> None:
        self.name = name
        self.finished = 0
        """The units in the longest finished prefix, up to the stop."""
        self.last_optional = -1
        """The last unit that a stop would spare. Past it, the suite is played to its end."""
        self.settled = False
        self.failed = False
        self._watches = [(target, by_slice) for target, by_slice in watches if by_slice]
        self._can_pass = all(by_slice or target.rule.counts for target, by_slice in watches)
        self._fail_blocks = State.FAIL in policy.block_on
        self._by_round = name in stopping.by_round
        self._trials: dict[TrialKey, Trial | None] = {}

        pairs = [pair for pair in pairing.candidates if pair[0].suite.name == name]
        self._units = play_order(pairs[0][0].suite, stopping)
        self._arms = {id(arm): arm for pair in pairs for arm in pair if arm}
        self._stored = {
            id(old): values.by_case(old)
            for _, old in pairs
            if old and old.trials and pairing.baseline_run
        }
        """A stored baseline's trials, by its arm's identity and the case's id."""
        live = [arm for arm in self._arms.values() if id(arm) not in self._stored]
        self.waiting = [{arm.key_of(c) for arm in live for c in unit} for unit in self._units]

    def add(self, key: TrialKey, index: int, trial: Trial | None) -> None:
        self.waiting[index].discard(key)
        self._trials.setdefault(key, trial)
        while not self.settled and self.finished < len(self._units):
            if self.waiting[self.finished]:
                break
            self._look()

    def _look(self) -> None:
        """Add the next unit to every rule's watches."""
        table = Table()
        parts = {key: self._part_of(arm) for key, arm in self._arms.items()}
        for target, by_slice in self._watches:
            part = parts[id(target.arm)]
            rows = table.rows(target.series, part, parts.get(id(target.baseline)), self._by_round)
            for name, chosen in slices(target.rule, rows).items():
                if chosen:
                    by_slice[name].add(part, chosen)
        self.finished += 1
        # If all that is left must be played anyway, the whole plan decides. A count that has
        # failed is then the only decision that later units cannot change.
        can_stop = self.finished <= self.last_optional
        watches = [one for _, by_slice in self._watches for one in by_slice.values()]
        self.failed = self._fail_blocks and any(
            one.failed and (can_stop or one.rule.counts) for one in watches
        )
        passed = self._can_pass and all(one.passed for one in watches)
        self.settled = can_stop and (self.failed or passed)

    def _part_of(self, arm: Arm) -> Arm:
        """An arm with the next unit's trials alone."""
        cases = self._units[self.finished]
        stored = self._stored.get(id(arm))
        if stored is None:
            found = [(case, self._trials[arm.key_of(case)]) for case in cases]
        else:
            rounds = slice(self.finished, self.finished + 1) if self._by_round else slice(None)
            ids = dict.fromkeys(case.id for case in cases)
            found = [pair for case_id in ids for pair in stored.get(case_id, [])[rounds]]
        return Arm(
            suite=attrs.evolve(arm.suite, cases=tuple(case for case, _ in found)),
            system=arm.system,
            trials={case.key: trial for case, trial in found if trial is not None},
            reuses=arm.reuses,
        )


@attrs.define
class _Count:
    """Follows a slice of `max_failures`. Its cases are all played, but a FAIL stops the others."""

    rule: Rule
    failures: int = 0
    passed: bool = True
    failed: bool = False

    def add(self, arm: Arm, rows: list[Row]) -> None:
        self.failures += sum(cells.count(0.0) for _, cells in rows)
        self.failed = self.failures > self.rule.limit


@attrs.define(kw_only=True)
class _Bets:
    """Follows a slice of a rule on an interval. It needs all of `to_pass`, or any of `to_fail`.

    These are the bets from which the gate computes its interval, so the run stops exactly when that
    interval would decide the rule.
    """

    rule: Rule
    to_pass: list[stats.Bet]
    to_fail: list[stats.Bet]
    by_trial: bool
    missing_fails: bool
    """Where an undecided rule only warns, losing a value must not get a run past its FAIL."""
    copies: Copies | None
    observed: int = 0
    missing: int = 0
    passed: bool = False
    failed: bool = False

    def add(self, arm: Arm, rows: list[Row]) -> None:
        """Take the rows of the next unit of the order, and look again."""
        for cells in values.units_of(rows, self.by_trial):
            self.observed += sum(isinstance(cell, float) for cell in cells)
            self.missing += sum(isinstance(cell, Unknown) for cell in cells)
            unit = values.unit_of(cells)
            for bet in self.to_pass:
                bet.add(unit)
            for bet in self.to_fail:
                bet.add(unit, hopeful=self.missing_fails)
        if self.copies is not None:
            self.copies.add(arm, rows)
            # The gate's interval is now wider than the one that the limits were moved for.
            if self.copies.chance:
                self.passed = False
                return
        decidable = self.observed > 0 and self.rule.allows_missing(self.missing, self.observed)
        self.passed = decidable and all(bet.won for bet in self.to_pass)
        if not self.passed and (decidable or self.missing_fails):
            self.failed = self.failed or any(bet.won for bet in self.to_fail)


def _watches(
    target: Target, policy: Policy, validations: Sequence[Validation], by_round: bool
) -> Mapping[str | None, _Bets | _Count]:
    """What follows each slice of a rule. It is empty if only the whole run can decide the rule."""
    rule = target.rule
    if rule.requires_manual_review or rule.kind == "max_regressions":
        return {}
    judge = calibrate(rule, target.series, policy, validations)
    # Missing values could yet leave a count undecided, and its FAIL would not stand.
    can_follow = rule.max_missing_fraction is None if rule.counts else _can_bet(target, by_round)
    if not can_follow or (judge and not judge.carries):
        return {}
    planned = slices(rule, Table().rows(target.series, target.arm, target.baseline, by_round))
    if rule.counts:
        return {name: _Count(rule) for name in planned}
    # Moving a judge's limits may be wrong with as much chance as the bets, so they share the error.
    pass_tail = Sampling(policy, could_stop=True).early_tail / (2 if judge else 1)
    # Every slice must pass, but any one may fail, so only a FAIL shares out its error.
    fail_tail = pass_tail / len(planned)
    least, most = rule.window
    to_pass = _claims(target, judge, pass_tail, over=least, under=most)
    to_fail = _claims(target, judge, fail_tail, over=most, under=least)
    watches = {}
    for name, rows in planned.items():
        largest = max(map(len, values.units_of(rows, by_round)), default=1)
        watches[name] = _Bets(
            rule=rule,
            # A limit at the very end of the range, as in `min: 0`, is met with no bet.
            to_pass=[stats.Bet(*one, largest, pass_tail) for one in to_pass if one[0] != one[1]],
            to_fail=[stats.Bet(*one, largest, fail_tail) for one in to_fail],
            by_trial=by_round,
            missing_fails=State.INSUFFICIENT_EVIDENCE not in policy.block_on,
            copies=Copies(judge, by_trial=by_round, baseline=target.baseline) if judge else None,
        )
    return watches


def _claims(
    target: Target, judge: Calibration | None, tail: float, over: float | None, under: float | None
) -> list[_Claim]:
    """That the mean is `over` one limit and `under` the other, on the scale that the run sees."""
    low, high = values.range_of(target.series, target.baseline)
    return [
        (_for_judge(judge, tail, limit, start, end) if judge else limit, start, end)
        for limit, start, end in ((over, low, high), (under, high, low))
        if limit is not None
    ]


def _for_judge(judge: Calibration, tail: float, limit: float, start: float, end: float) -> float:
    """The judge's figure nearest to `start` that puts people's past `limit`, or else `end`."""
    for _ in range(_BISECTIONS):
        middle = (start + end) / 2
        lower, upper = judge.carry((middle, middle), tail)
        is_past = lower > limit if start < end else upper < limit
        start, end = (start, middle) if is_past else (middle, end)
    return end


def _can_bet(target: Target, by_round: bool) -> bool:
    """Whether each unit of the order is a fair draw, of a size that is known beforehand."""
    series = target.series
    suite = target.arm.suite
    if series.is_pairwise:
        return False
    if by_round and (series.power or target.rule.population != "dataset"):
        return False
    if series.spec.scope == "turn" and any(not suite.planned_turns(c) for c in suite.cases):
        return False
    if target.baseline is None:
        return True
    trials = collections.Counter(case.id for case in target.baseline.suite.cases)
    if by_round and len(set(trials.values())) > 1:
        return False
    # A trial that the candidate lacks has no place in the order, and must not be passed over.
    return not values.lacking_trials(suite.cases, target.baseline.suite.cases)
