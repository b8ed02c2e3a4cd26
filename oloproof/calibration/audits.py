"""Audits: seeded random samples of a run's verdicts, which people label blind.

The order of a sample depends only on the seed and the transcripts. So an audit holds for any run
that draws the same sample, and a run with new transcripts draws some that nobody has labelled.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import attrs

from oloproof.calibration.labels import Judged, judged_in, labels_by_item, on_same_scale, uncounted
from oloproof.model.answers import can_give, share
from oloproof.model.codec import digest
from oloproof.model.run import Arm, Run
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Audit, Draw, Label, Validation

FEWEST_LABELS = 20
_SHARE_OF_LABELS = 0.25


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


def _in_random_order(verdicts: Iterable[Judged], seed: int) -> list[tuple[str, Judged]]:
    """Each verdict with its rank. What the judge said cannot change the order, nor can a rerun.

    Each copy of a transcript has a place of its own, so a common one is drawn sooner and oftener.
    """
    copies: collections.Counter[str] = collections.Counter()
    ranked = []
    for verdict in verdicts:
        item = verdict.item
        rank = digest([seed, item, copies[item]] if copies[item] else [seed, item])
        copies[item] += 1
        ranked.append((rank, verdict))
    return sorted(ranked, key=lambda entry: entry[0])


def _draw(verdict: Judged) -> Draw:
    case = case_digest(verdict.transcript.case.id)
    return Draw(case=case, item=verdict.item, judge=verdict.answer)


def choose(
    run_id: str, arms: Iterable[Arm], judge: EvaluatorSpec, size: int, seed: int
) -> tuple[dict[str, Judged], list[Audit]]:
    """Draw until one more draw would need more than `size` distinct transcripts.

    Returns a verdict on each transcript to ask people about, and all that was drawn from each
    system, copies included.
    """
    orders = [
        (arm, _in_random_order(judged_in(arm, judge), seed))
        for arm in arms
        if any(judge.matches(x.fingerprint) for x in (*arm.suite.evaluators, *arm.suite.pairwise))
    ]
    asked: dict[str, Judged] = {}
    end = None
    for rank, verdict in sorted((x for _, order in orders for x in order), key=lambda x: x[0]):
        if verdict.item not in asked and len(asked) == size:
            end = rank
            break
        asked.setdefault(verdict.item, verdict)
    audits = [
        Audit(
            arm=arm_digest(run_id, arm),
            seed=seed,
            n_verdicts=len(order),
            draws=tuple(_draw(verdict) for rank, verdict in order if end is None or rank < end),
        )
        for arm, order in orders
        if order and can_audit(judge)
    ]
    return asked, audits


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
    seed: int = 0
    outgrown: bool = False
    """Whether a resume has added verdicts that belong in the sample and have no label."""

    @property
    def n_labels(self) -> int:
        return n_labelled(self.values)

    @property
    def n_asked(self) -> int:
        """How many distinct transcripts it holds, which is what `--sample` counts."""
        return len({value.item for value in self.values})

    @property
    def decides(self) -> bool:
        return self.n_labels >= self.n_needed and not self.outgrown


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
    if not labels:
        return RunAudit(n_needed=n_needed)
    counted = judge.metrics[metric]
    verdicts = list(judged_in(arm, judge))
    samples = list(_samples(arm_digest(run_id, arm), verdicts, judge, validations))
    if all(verdict.item in labels for verdict in verdicts):
        # The whole run is a sample of every seed, however its labels came about.
        samples.append(([_draw(verdict) for verdict in verdicts], 0, False))

    def value(draw: Draw) -> AuditedValue:
        people = (share(judge, label.people, counted) for label in labels.get(draw.item, ()))
        verdict = share(judge, draw.judge, counted)
        return AuditedValue(draw.case, draw.item, verdict, frozenset(people))

    found = [
        RunAudit(
            n_needed=n_needed,
            values=tuple(map(value, draws)),
            seed=seed,
            outgrown=resumed and any(draw.item not in labels for draw in draws),
        )
        for draws, seed, resumed in samples
    ]
    return max(
        found,
        key=lambda audit: (not audit.outgrown, audit.n_labels, len(audit.values), -audit.seed),
        default=RunAudit(n_needed=n_needed),
    )


def _samples(
    own: str, verdicts: list[Judged], judge: EvaluatorSpec, validations: Sequence[Validation]
) -> Iterator[tuple[Sequence[Draw], int, bool]]:
    """The draws and seed of each audit that holds, and whether the run has changed since.

    `own` is the digest under which this very run's audits are filed.
    """
    audits = [audit for record in on_same_scale(judge, validations) for audit in record.audits]
    order = functools.cache(lambda seed: _in_random_order(verdicts, seed))
    drawable = {_draw(verdict) for verdict in verdicts}
    # Masking changes a transcript's digest, so in a masked bundle a draw is known by its case.
    masked = {_draw(verdict).case for verdict in verdicts if verdict.transcript.is_masked}
    for audit in audits:
        if (
            audit.arm == own
            and audit.n_verdicts >= len(verdicts)
            and all(
                draw in drawable or (draw.case in masked and can_give(judge, draw.judge))
                for draw in audit.draws
            )
        ):
            yield audit.draws, audit.seed, False
            continue
        draws = [_draw(verdict) for _, verdict in order(audit.seed)[: len(audit.draws)]]
        if [draw.item for draw in draws] == [draw.item for draw in audit.draws]:
            yield draws, audit.seed, False
        elif audit.arm == own:
            yield draws, audit.seed, True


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
