"""Draw a blind random sample of what a judge judged."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import attrs

from oloproof.model.answers import choices
from oloproof.model.case import Case, TrialKey
from oloproof.model.codec import digest
from oloproof.model.errors import SetupError
from oloproof.model.masking import Masker
from oloproof.model.run import Arm, Suite
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Audit, Draw
from oloproof.model.words import some, suggest
from oloproof.reports.wording import judge_id, printable, trial_name
from oloproof.store.config import read_config
from oloproof.store.labels import LabelStore, Question
from oloproof.store.project import Project, StoredRun
from oloproof.validation.audit import arm_digest, can_audit, case_digest
from oloproof.validation.transcripts import Transcript, judged_in, write_transcript


@attrs.frozen(kw_only=True)
class ToLabel:
    """One conversation, one turn of it or a pair, to label. It shows neither verdict nor system."""

    label_id: str
    case: Case = attrs.field(repr=False)
    turn: int | None
    transcript: str = attrs.field(repr=False)
    """The whole conversation and the reference, as text."""
    rubric: str = attrs.field(repr=False)
    choices: str
    """The answers allowed, in words."""


@attrs.frozen
class RankedVerdict:
    """One of the run's verdicts, with its place in the random order."""

    rank: str
    item: str
    key: TrialKey
    transcript: Transcript
    answer: str


def evaluators_of(suites: Iterable[Suite]) -> list[EvaluatorSpec]:
    return [spec for suite in suites for spec in (*suite.evaluators, *suite.pairwise)]


def choose_judge(specs: Iterable[EvaluatorSpec], name: str, where: str) -> list[EvaluatorSpec]:
    """The versions of the judge that a criterion or the start of an id names, in their order."""
    known = {spec.fingerprint: spec for spec in specs}.values()
    named = [spec for spec in known if spec.criterion == name] or [
        spec for spec in known if len(name) >= 6 and spec.fingerprint.startswith(name)
    ]
    if judges := [spec for spec in named if spec.is_judge]:
        return judges
    if named:
        raise SetupError(f'"{name}" is a code evaluator, which needs no labels or validation')
    criteria = {spec.criterion for spec in known if spec.is_judge}
    raise SetupError(f'there is no judge "{name}" in {where}; {suggest(name, criteria)}')


def judge_in(found: StoredRun, name: str) -> EvaluatorSpec:
    specs = evaluators_of(arm.suite for arm in found.arms)
    judge, *others = choose_judge(specs, name, found.run.id)
    if others:
        ids = some(map(judge_id, [judge, *others]))
        raise SetupError(f'several judges are named "{name}"; name one by its id: {ids}')
    return judge


def draw(
    project: Project, found: StoredRun, judge: EvaluatorSpec, size: int, seed: int
) -> dict[str, ToLabel]:
    """`size` distinct transcripts by digest. The store keeps what was drawn, for an audit."""
    if size < 1:
        raise SetupError(f"the sample must be 1 or more; found {size}")
    run_id = found.run.id
    asked, audits = choose(run_id, found.arms, judge, size, seed)
    if not asked:
        raise SetupError(f'"{judge.criterion}" gave no verdict in {run_id}; use another run')
    questions = [_question(run_id, judge, verdict) for verdict in asked.values()]
    # The transcripts are stored too, so that `--keep` works after the run or its bundle has gone.
    transcripts = {
        item: {**write_transcript(verdict.transcript), "redact": found.run.info.redact}
        for item, verdict in asked.items()
    }
    masker = Masker([*found.run.info.redact, *read_config(project.root).redact])
    with LabelStore(project.store) as store:
        store.ask(judge, run_id, questions, audits, transcripts)
    return {
        question.item: _to_label(question, verdict.transcript.masked(masker), judge, masker)
        for question, verdict in zip(questions, asked.values(), strict=True)
    }


def choose(
    run_id: str, arms: Iterable[Arm], judge: EvaluatorSpec, size: int, seed: int
) -> tuple[dict[str, RankedVerdict], list[Audit]]:
    """The first verdict on each transcript to ask about, and all that was drawn from each system.

    Drawing goes on until it would need one more transcript than `size`.
    """
    orders = [(arm, _in_random_order(arm, judge, seed)) for arm in arms]
    merged = sorted((x for _, order in orders for x in order), key=lambda verdict: verdict.rank)
    asked: dict[str, RankedVerdict] = {}
    end = None
    for verdict in merged:
        if verdict.item not in asked and len(asked) == size:
            end = verdict.rank
            break
        asked.setdefault(verdict.item, verdict)
    audits = [_audit(run_id, arm, seed, order, end) for arm, order in orders if order]
    return asked, audits if can_audit(judge) else []


def _in_random_order(arm: Arm, judge: EvaluatorSpec, seed: int) -> list[RankedVerdict]:
    """Ordered by what was judged alone: a verdict cannot change the order, and nor can a rerun.

    Each copy of a transcript has a place of its own, so a common one is drawn sooner and oftener.
    """
    copies: collections.Counter[str] = collections.Counter()
    verdicts = []
    for key, transcript, answer in judged_in(arm, judge):
        item = transcript.item
        rank = digest([seed, item, copies[item]] if copies[item] else [seed, item])
        copies[item] += 1
        verdicts.append(RankedVerdict(rank, item, key, transcript, answer))
    return sorted(verdicts, key=lambda verdict: verdict.rank)


def _audit(run_id: str, arm: Arm, seed: int, order: list[RankedVerdict], end: str | None) -> Audit:
    draws = (
        Draw(case=case_digest(verdict.transcript.case.id), item=verdict.item, judge=verdict.answer)
        for verdict in order
        if end is None or verdict.rank < end
    )
    return Audit(arm=arm_digest(run_id, arm), seed=seed, n_verdicts=len(order), draws=tuple(draws))


def _question(run_id: str, judge: EvaluatorSpec, verdict: RankedVerdict) -> Question:
    transcript = verdict.transcript
    _, system, _, _ = verdict.key
    place = f"{run_id}:{system} {trial_name(transcript.case)}"
    if transcript.turn is not None:
        place += f" turn {transcript.turn}"
    # A masked bundle has the run's id and other transcripts, so its questions need other ids.
    masked = [verdict.item] if transcript.is_masked else []
    name = digest([verdict.key, transcript.turn, judge.fingerprint, *masked])[:16]
    return Question(
        id=f"{run_id}-{name}",
        fingerprint=judge.fingerprint,
        item=verdict.item,
        conversation=transcript.conversation,
        verdict=verdict.answer,
        place=printable(place),
    )


def _to_label(
    question: Question, transcript: Transcript, judge: EvaluatorSpec, masker: Masker
) -> ToLabel:
    return ToLabel(
        label_id=question.id,
        case=transcript.case,
        turn=transcript.turn,
        transcript=transcript.text(question.item),
        rubric=masker.text(judge.rubric),
        choices=choices(judge),
    )
