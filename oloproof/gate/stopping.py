"""`stop_early`: the random order in which a run plays, and when it has played enough.

Only the longest finished prefix of that order is looked at, one unit at a time. So the stop
depends on the seed and the results, and never on which conversations happened to finish first.
"""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Callable, Sequence

import attrs

from oloproof import stats
from oloproof.calibration.adjustment import Calibration, Copies
from oloproof.gate.account import Cover
from oloproof.gate.judged import calibrate
from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import Policy
from oloproof.gate.targets import Target, find_targets, slices
from oloproof.metrics.measure import Table, early_tail
from oloproof.metrics.values import (
    Cell,
    Row,
    Unknown,
    by_case,
    lacking_trials,
    range_of,
    trial_key,
    unit_of,
    units_of,
)
from oloproof.model.case import Case, Trial, TrialKey
from oloproof.model.result import State
from oloproof.model.run import Arm, RunInfo, Stopping, Suite
from oloproof.model.validation import Validation

_Window = tuple[float | None, float | None]

_BISECTIONS = 11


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
    ) -> None:
        targets = find_targets(policy, pairing)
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
        self._stored: dict[int, dict[str, list[tuple[Case, Trial | None]]]] = {}
        """A stored baseline's trials, by its arm's identity and the case's id."""
        for _, baseline in pairs:
            if baseline is None:
                continue
            if pairing.baseline_run is None or not baseline.trials:
                live.append(baseline)
            else:
                self._stored[id(baseline)] = by_case(baseline)
        self.waiting = [{trial_key(arm, c) for arm in live for c in unit} for unit in self._units]

        watches = [_watch(target, policy, validations, self._by_round) for target in targets]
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
        # If all that is left must be played anyway, the whole plan decides. A count that has
        # failed is then the only decision that later units cannot change.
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
            found = [(case, self._trials.get(trial_key(arm, case))) for case in cases]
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


@attrs.frozen(kw_only=True)
class _Limits:
    """A rule's limits, on the scale of the values that the run observes."""

    passing: _Window
    """The rule passes when the interval is inside these."""
    failing: _Window
    """It fails when the interval is wholly outside these."""
    pass_tail: float
    fail_tail: float


class _Claim:
    """A bet that the mean lies past a limit, seen from one end of the values' range."""

    def __init__(self, limit: float, start: float, end: float, largest: int, tail: float) -> None:
        self._start = start
        self._width = end - start
        self.bet = stats.Bet((limit - start) / self._width, largest, tail)

    def add(self, least: float, most: float, size: int, *, hopeful: bool = False) -> None:
        """Missing values count against the claim, unless it is `hopeful`."""
        distances = [(total - self._start * size) / self._width for total in (least, most)]
        self.bet.add(max(max(distances) if hopeful else min(distances), 0), size)


class _Slice:
    """The bets on one slice. It passes once all of `to_pass` are won, or fails on any `to_fail`."""

    def __init__(self, limits: _Limits, value_range: tuple[float, float], largest: int) -> None:
        self.observed = 0
        self.missing = 0
        self.to_pass: list[_Claim] = []
        self.to_fail: list[_Claim] = []
        low, high = value_range
        least, most = limits.passing
        if least is not None and least > low:
            self.to_pass.append(_Claim(least, low, high, largest, limits.pass_tail))
        if most is not None and most < high:
            self.to_pass.append(_Claim(most, high, low, largest, limits.pass_tail))
        least, most = limits.failing
        if least is not None and least > low:
            self.to_fail.append(_Claim(least, high, low, largest, limits.fail_tail))
        if most is not None and most < high:
            self.to_fail.append(_Claim(most, low, high, largest, limits.fail_tail))

    def add(self, cells: Sequence[Cell], missing_fails: bool) -> None:
        least, most, size = unit_of(cells)
        missing = sum(isinstance(cell, Unknown) for cell in cells)
        self.missing += missing
        self.observed += size - missing
        for claim in self.to_pass:
            claim.add(least, most, size)
        for claim in self.to_fail:
            claim.add(least, most, size, hopeful=missing_fails)


class _Watch:
    """Follows a rule on an interval, unit by unit.

    It places the same bets from which the gate computes its interval, so the run stops exactly when
    that interval would decide the rule.
    """

    def __init__(
        self,
        target: Target,
        policy: Policy,
        planned: list[Row],
        by_trial: bool,
        limits: _Limits,
        calibration: Calibration | None,
    ) -> None:
        self.target = target
        self.failed = False
        self._by_trial = by_trial
        # Where an undecided rule only warns, losing a value must not get a run past its FAIL.
        self._missing_fails = State.INSUFFICIENT_EVIDENCE not in policy.block_on
        value_range = range_of(target.series, target.baseline)
        self._slices = {
            name: _Slice(limits, value_range, max(map(len, units_of(rows, by_trial)), default=1))
            for name, rows in slices(target.rule, planned).items()
        }
        self._open = set(self._slices)
        self._copies: dict[str | None, Copies] = {}
        if calibration is not None:
            self._copies = {
                name: Copies(calibration, by_trial=by_trial, baseline=target.baseline)
                for name in self._slices
            }

    @property
    def passed(self) -> bool:
        return not self._open

    def add(self, arm: Arm, rows: list[Row]) -> None:
        """Take the rows of the next unit of the order, and look again."""
        rule = self.target.rule
        for name, chosen in slices(rule, rows).items():
            if not chosen:
                continue
            part = self._slices[name]
            for cells in units_of(chosen, self._by_trial):
                part.add(cells, self._missing_fails)
            if copies := self._copies.get(name):
                copies.add(arm, chosen)
                # The gate's interval is now wider than the one that the limits were moved for.
                if copies.chance:
                    self._open.add(name)
                    continue
            decidable = part.observed > 0 and rule.allows_missing(part.missing, part.observed)
            if decidable and all(claim.bet.won for claim in part.to_pass):
                self._open.discard(name)
                continue
            self._open.add(name)
            if (decidable or self._missing_fails) and any(c.bet.won for c in part.to_fail):
                self.failed = True


class _CountWatch:
    """Follows a `max_failures` rule. Its own cases are all played, but a FAIL stops the others."""

    passed = True

    def __init__(self, target: Target) -> None:
        self.target = target
        self.failed = False
        self._failures: collections.Counter[str | None] = collections.Counter()

    def add(self, arm: Arm, rows: list[Row]) -> None:
        for name, chosen in slices(self.target.rule, rows).items():
            self._failures[name] += sum(cells.count(0.0) for _, cells in chosen)
            self.failed = self.failed or self._failures[name] > self.target.rule.limit


def _watch(
    target: Target, policy: Policy, validations: Sequence[Validation], by_round: bool
) -> _Watch | _CountWatch | None:
    """What follows a rule during the run, or None if only the whole run can decide it."""
    rule = target.rule
    if rule.requires_manual_review or rule.kind == "max_regressions":
        return None
    calibration = calibrate(rule, target.series, policy, validations)
    if calibration is not None and not calibration.carries:
        return None
    if rule.counts:
        # Missing values could yet leave such a rule undecided, and its FAIL would not stand.
        return _CountWatch(target) if rule.max_missing_fraction is None else None
    if not _can_bet(target, by_round):
        return None
    planned = Table().rows(target.series, target.arm, target.baseline, by_round)
    # Every slice must pass, but any one may fail, so only a FAIL shares out its error.
    pass_tail = early_tail(policy)
    fail_tail = pass_tail / len(slices(rule, planned))
    if calibration is None:
        limits = _Limits(
            passing=rule.window, failing=rule.window, pass_tail=pass_tail, fail_tail=fail_tail
        )
    else:
        limits = _on_the_judges_scale(target, calibration, pass_tail / 2, fail_tail / 2)
    return _Watch(target, policy, planned, by_round, limits, calibration)


def _on_the_judges_scale(
    target: Target, calibration: Calibration, pass_tail: float, fail_tail: float
) -> _Limits:
    """The rule's limits, moved to the judge's scale so as to allow for its measured errors.

    The move may be wrong with the chance given as each tail, and the bets with as much again.
    """
    low, high = range_of(target.series, target.baseline)
    least, most = target.rule.window

    def above(limit: float | None, tail: float) -> float | None:
        if limit is None:
            return None
        return _edge(lambda x: calibration.carry((x, x), tail)[0] > limit, low, high)

    def below(limit: float | None, tail: float) -> float | None:
        if limit is None:
            return None
        return _edge(lambda x: calibration.carry((x, x), tail)[1] < limit, high, low)

    return _Limits(
        passing=(above(least, pass_tail), below(most, pass_tail)),
        failing=(below(least, fail_tail), above(most, fail_tail)),
        pass_tail=pass_tail,
        fail_tail=fail_tail,
    )


def _edge(holds: Callable[[float], bool], start: float, end: float) -> float:
    """A point just past where `holds` becomes true, going from `start` to `end`; else `end`."""
    for _ in range(_BISECTIONS):
        middle = (start + end) / 2
        if holds(middle):
            end = middle
        else:
            start = middle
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
    return not lacking_trials(suite.cases, target.baseline.suite.cases)
