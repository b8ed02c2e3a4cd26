"""Audits: seeded random samples of a run's verdicts, which people label blind.

The order of a sample depends only on the seed and the transcripts. So an audit holds for any run
that draws the same sample, and a run with new transcripts draws some that nobody has labelled.

To look at an audit after every few labels, and stop at a PASS, would make a wrong one likelier. So
it is decided only at its first size and then, with less error allowed, as that doubles.
"""

from __future__ import annotations

import bisect
import collections
import math
import operator
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import attrs

from oloproof.calibration.labels import Judged, judged_in, labels_by_item, on_same_scale, uncounted
from oloproof.model.codec import digest
from oloproof.model.run import Arm, Run
from oloproof.model.spec import EvaluatorSpec, can_give, share
from oloproof.model.validation import Audit, Draw, Label, Look, Validation

FEWEST_LABELS = 20
LATER_LOOK = 5
"""The error that is allowed at the first look is divided by this at each later one."""
_GROWTH = (1, 2, 4, 8)
_SHARE_OF_LABELS = 0.25

_Order = list[tuple[str, Judged]]
"""Verdicts with their ranks, the lowest first."""
_rank = operator.itemgetter(0)


def arm_digest(run_id: str, arm: Arm) -> str:
    """Names one system's part of a run in a committed record, which holds no user's text."""
    return digest([run_id, arm.suite.name, arm.system])[:16]


def case_digest(case_id: str) -> str:
    return digest(case_id)[:8]


def can_audit(judge: EvaluatorSpec) -> bool:
    """An audit sorts verdicts into passes and fails, which scores and preferences are not."""
    return judge.score_range is None


def n_verdicts(judge: EvaluatorSpec, arm: Arm) -> int:
    """How many verdicts a sample of this system is drawn from."""
    return sum(
        judgment.criterion == judge.criterion and judgment.error is None and not judgment.excluded
        for trial in arm.trials.values()
        for judgment in trial.judgments
    )


def labels_to_decide(record: Validation | None, verdicts: int, *, required: bool) -> int:
    """How many labels an audit needs before a rule is decided on it.

    Where labels from other runs could decide, a small audit in their place would waste them.
    """
    if required or record is None:
        return max(min(FEWEST_LABELS, verdicts), 1)
    known = len({label.item for label in record.labels})
    return max(FEWEST_LABELS, math.ceil(_SHARE_OF_LABELS * known))


class _Pool:
    """One system's verdicts in one run, from which samples are drawn."""

    def __init__(self, run_id: str, arm: Arm, judge: EvaluatorSpec) -> None:
        self.arm = arm
        self.digest = arm_digest(run_id, arm)
        self.verdicts = list(judged_in(arm, judge))
        self._orders: dict[int, _Order] = {}

    def order(self, seed: int) -> _Order:
        """What the judge said cannot change the order, nor can a rerun.

        Each copy of a transcript has its own place, so a common one is drawn sooner and oftener.
        """
        if seed not in self._orders:
            copies: collections.Counter[str] = collections.Counter()
            ranked = []
            for verdict in self.verdicts:
                item = verdict.item
                rank = digest([seed, item, copies[item]] if copies[item] else [seed, item])
                copies[item] += 1
                ranked.append((rank, verdict))
            self._orders[seed] = sorted(ranked, key=_rank)
        return self._orders[seed]

    def draws(self, seed: int, number: int) -> tuple[Draw, ...]:
        return tuple(_draw(verdict) for _, verdict in self.order(seed)[:number])

    def repeats(self, audit: Audit) -> bool:
        """Whether its seed draws the same transcripts here, as it does in a rerun."""
        drawn = [verdict.item for _, verdict in self.order(audit.seed)[: len(audit.draws)]]
        return bool(drawn) and drawn == [draw.item for draw in audit.draws]


def _draw(verdict: Judged) -> Draw:
    case = case_digest(verdict.transcript.case.id)
    return Draw(case=case, item=verdict.item, judge=verdict.answer)


def _pools(run_id: str, arms: Iterable[Arm], judge: EvaluatorSpec) -> list[_Pool]:
    return [
        _Pool(run_id, arm, judge)
        for arm in arms
        if any(judge.matches(x.fingerprint) for x in arm.suite.specs)
    ]


def _firsts(pools: Iterable[_Pool], seed: int) -> _Order:
    """The first draw of each distinct transcript, in the order in which people are asked."""
    found: dict[str, tuple[str, Judged]] = {}
    for entry in sorted((entry for pool in pools for entry in pool.order(seed)), key=_rank):
        found.setdefault(entry[1].item, entry)
    return list(found.values())


def _n_drawn(order: _Order, firsts: _Order, size: int) -> int:
    """How many of one system's verdicts a sample of `size` distinct transcripts draws."""
    if size >= len(firsts):
        return len(order)
    return bisect.bisect_left(order, _rank(firsts[size]), key=_rank)


def _size_reaching(order: _Order, firsts: _Order, draws: int) -> int:
    """The smallest sample that draws so many of one system's verdicts."""
    return bisect.bisect_right(firsts, _rank(order[min(draws, len(order)) - 1]), key=_rank)


def choose(
    run_id: str,
    arms: Iterable[Arm],
    judge: EvaluatorSpec,
    size: int,
    seed: int,
    earlier: Sequence[Audit] = (),
    labelled: Container[str] = (),
) -> tuple[dict[str, Judged], list[Audit]]:
    """Draw until one more draw would need more than `size` distinct transcripts.

    Returns a verdict on each transcript to ask people about, and all that was drawn from each
    system, copies included. `earlier` are the samples drawn so far, and `labelled` the items that
    have a label: a sample that grows keeps the sizes at which it is decided.
    """
    pools = _pools(run_id, arms, judge)
    firsts = _firsts(pools, seed)
    audits = []
    for pool in pools:
        order = pool.order(seed)
        total = len(order)
        if not order or not can_audit(judge):
            continue
        own = pool.digest
        before = [x for x in earlier if (x.arm, x.n_verdicts) == (own, total) or pool.repeats(x)]
        planned = [_n_drawn(order, firsts, size * times) for times in _GROWTH]
        of_system = _firsts((other for other in pools if other.arm.system == pool.arm.system), seed)
        looks = tuple(
            Look(draws=draws, sample=_size_reaching(order, of_system, draws))
            for draws in _looks(planned, before, labelled, total)
        )
        # The stored sample is replaced by this one, and so this one may not be shorter.
        stored = (len(x.draws) for x in before if (x.arm, x.seed) == (own, seed))
        draws = pool.draws(seed, max([planned[0], *stored]))
        audits.append(Audit(arm=own, seed=seed, n_verdicts=total, draws=draws, looks=looks))
    return {verdict.item: verdict for _, verdict in firsts[:size]}, audits


def _looks(
    planned: list[int], before: Iterable[Audit], labelled: Container[str], total: int
) -> list[int]:
    """The numbers of draws at which an audit is decided. A sample too small to decide sets none.

    Once a sample of these transcripts has a label, its first size stands, under any other seed too.
    Until then, the smallest size that was asked for is the first.
    """
    begun: list[list[int]] = []
    unseen = [planned]
    for audit in before:
        draws = [look.draws for look in audit.looks] or [len(audit.draws) * x for x in _GROWTH]
        is_begun = any(draw.item in labelled for draw in audit.draws)
        (begun if is_begun else unseen).append(draws)
    for plans in (begun, unseen):
        if fitting := [plan for plan in plans if plan[0] >= min(FEWEST_LABELS, total)]:
            return [*sorted({draws for draws in min(fitting) if draws < total}), total]
    return []


def sample_reaching(
    arms: Iterable[Arm], judge: EvaluatorSpec, seed: int, draws: Mapping[tuple[str, str], int]
) -> int:
    """The smallest sample of these systems that has so many draws, by suite and system."""
    pools = _pools("", arms, judge)
    firsts = _firsts(pools, seed)
    wanted = ((x.order(seed), draws.get((x.arm.suite.name, x.arm.system))) for x in pools)
    return max((_size_reaching(order, firsts, n) for order, n in wanted if order and n), default=0)


@attrs.frozen
class AuditedValue:
    """One drawn verdict, as it counts for one metric."""

    case: str
    item: str
    judge: float
    people: frozenset[float]
    """Empty where the item was skipped. It holds both values where people disagree."""


def n_labelled(values: Iterable[AuditedValue]) -> int:
    """A transcript that was drawn twice is asked about once, and counts twice."""
    return sum(bool(value.people) for value in values)


@attrs.frozen(kw_only=True)
class RunAudit:
    """The audit that speaks for one system's run, as it counts for one metric."""

    n_needed: int
    """How many labels it needs in order to decide."""
    values: tuple[AuditedValue, ...] = ()
    """The draws up to the last look that was reached or, before the first, to the last label."""
    unreached: tuple[AuditedValue, ...] = ()
    """The rest of the first look's draws."""
    beyond: tuple[AuditedValue, ...] = ()
    """The draws that were labelled after the last look, and wait for the next."""
    ahead: tuple[Look, ...] = ()
    """The looks that are yet to be reached."""
    has_grown: bool = False
    """Whether the last look is a later one than the first, and so is allowed less error."""
    is_tuned_on: bool = False
    """Whether the rubric may have been fitted to some of these draws."""
    seed: int = 0
    outgrown: bool = False
    """Whether a resume has added verdicts that belong in the sample and have no label."""

    @property
    def n_labels(self) -> int:
        return n_labelled(self.values)

    @property
    def n_asked(self) -> int:
        """How many distinct transcripts it holds, which is what `--sample` counts."""
        return len({value.item for value in (*self.values, *self.beyond)})

    @property
    def decides(self) -> bool:
        return self.n_labels >= self.n_needed and not self.outgrown

    def with_draws(self, more: tuple[AuditedValue, ...]) -> RunAudit:
        return attrs.evolve(self, values=self.values + more, unreached=(), beyond=())


def find_audit(
    run_id: str,
    arm: Arm,
    judge: EvaluatorSpec,
    metric: str,
    validations: Sequence[Validation],
    n_needed: int,
) -> RunAudit:
    """The largest audit that holds for a system's run. What people said plays no part in that."""
    labels = labels_by_item(judge, validations)
    records = on_same_scale(judge, validations)
    audits = [audit for record in records for audit in record.audits]
    if not (labels or audits):
        return RunAudit(n_needed=n_needed)
    # Whoever edited the judge could read its earlier versions' labels, and those for reading.
    tuned_on = {label.item for record in records for label in record.reading}
    others = (record for record in records if not judge.matches(record.fingerprint))
    tuned_on.update(label.item for record in others for label in record.labels)
    pool = _Pool(run_id, arm, judge)
    counted = judge.metrics[metric]

    def value(draw: Draw) -> AuditedValue:
        people = (share(judge, label.people, counted) for label in labels.get(draw.item, ()))
        verdict = share(judge, draw.judge, counted)
        return AuditedValue(draw.case, draw.item, verdict, frozenset(people))

    def at_last_look(audit: Audit, resumed: bool) -> RunAudit:
        values = tuple(map(value, audit.draws))
        looks = audit.looks or _from_its_own_size(audit, pool)
        ahead = tuple(look for look in looks if look.draws > len(values))
        reached = [look.draws for look in looks if look not in ahead]
        end = reached[-1] if reached and len(values) < len(pool.verdicts) else len(values)
        rest = pool.draws(audit.seed, ahead[0].draws)[end:] if ahead and not reached else ()
        return RunAudit(
            n_needed=n_needed,
            values=values[:end],
            unreached=tuple(map(value, rest)),
            beyond=values[end:],
            ahead=ahead,
            has_grown=bool(reached) and end > reached[0],
            is_tuned_on=any(draw.item in tuned_on for draw in audit.draws),
            seed=audit.seed,
            outgrown=resumed and any(draw.item not in labels for draw in audit.draws),
        )

    def extent(audit: RunAudit) -> tuple[bool, int, int, int, int]:
        return not audit.outgrown, audit.n_labels, len(audit.values), len(audit.beyond), -audit.seed

    found = [at_last_look(*sample) for sample in _holding(audits, pool, judge, labels)]
    return max(found, key=extent, default=RunAudit(n_needed=n_needed))


def _from_its_own_size(audit: Audit, pool: _Pool) -> tuple[Look, ...]:
    """The looks of an audit that was stored without any, or that is of a whole run."""
    order = pool.order(audit.seed)
    return tuple(
        Look(draws=draws, sample=len({verdict.item for _, verdict in order[:draws]}))
        for draws in _looks([len(audit.draws) * times for times in _GROWTH], (), (), len(order))
    )


def _holding(
    audits: Iterable[Audit], pool: _Pool, judge: EvaluatorSpec, labelled: Container[str]
) -> list[tuple[Audit, bool]]:
    """Each audit as it holds for this run, and whether the run has changed since it was drawn."""
    whole = tuple(map(_draw, pool.verdicts))
    drawable = set(whole)
    # Masking changes a transcript's digest, so in a masked bundle a draw is known by its case.
    masked = {_draw(verdict).case for verdict in pool.verdicts if verdict.transcript.is_masked}

    def is_here(draw: Draw) -> bool:
        return draw in drawable or (draw.case in masked and can_give(judge, draw.judge))

    found = []
    for audit in audits:
        is_own = audit.arm == pool.digest
        if is_own and audit.n_verdicts >= len(whole) and all(map(is_here, audit.draws)):
            found.append((audit, False))
        elif (is_own or pool.repeats(audit)) and audit.draws and whole:
            redrawn = attrs.evolve(audit, draws=pool.draws(audit.seed, len(audit.draws)))
            found.append((redrawn, not pool.repeats(audit)))
    if all(draw.item in labelled for draw in whole):
        # The whole run is a sample of every seed, however its labels came about.
        begun = [audit.looks for audit, _ in found if audit.looks and audit.draws]
        looks = min(begun, key=lambda looks: looks[0].draws, default=())
        everything = Audit(arm=pool.digest, seed=0, n_verdicts=len(whole), draws=whole, looks=looks)
        found.insert(0, (everything, False))
    return found


def labels_under_masks(run: Run, validations: Sequence[Validation]) -> Iterator[Validation]:
    """The labels that were given on a run's original, filed again under its masked transcripts.

    Masking changes a transcript's digest, but the run's samples say which case each label was
    for. Where that leaves a doubt, only a failing label is carried over, to every verdict that it
    could be about.
    """
    for arm in run.arms() if run.info.redact else ():
        for judge in (spec for spec in arm.suite.evaluators if spec.is_judge):
            yield uncounted(judge, _under_masks(run.id, arm, judge, validations))


def _under_masks(
    run_id: str, arm: Arm, judge: EvaluatorSpec, validations: Sequence[Validation]
) -> Iterator[Label]:
    own = arm_digest(run_id, arm)
    audits = (audit for record in on_same_scale(judge, validations) for audit in record.audits)
    draws = dict.fromkeys(draw for audit in audits if audit.arm == own for draw in audit.draws)
    verdicts = list(judged_in(arm, judge)) if draws else []
    present = {verdict.item for verdict in verdicts}
    labels = labels_by_item(judge, validations)
    by_case = collections.defaultdict(list)
    for verdict in verdicts:
        by_case[case_digest(verdict.transcript.case.id)].append(verdict)
    for draw in (draw for draw in draws if draw.item not in present):
        # The case's id may have been masked too.
        candidates = by_case.get(draw.case) or [x for x in verdicts if x.item not in labels]
        is_sure = len(by_case.get(draw.case, ())) == 1 and candidates[0].transcript.is_masked
        for label in labels.get(draw.item, ()):
            if is_sure or not share(judge, label.people):
                yield from (attrs.evolve(label, item=verdict.item) for verdict in candidates)
