"""Hand out a blind random sample of what a judge judged, and take people's labels on it.

A sampled transcript leaves its run, so this also says how one is masked, shown and written down.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from oloproof.calibration.audits import choose
from oloproof.calibration.labels import Judged, Transcript
from oloproof.model.answers import choices, read_answer
from oloproof.model.case import Case, Recording
from oloproof.model.codec import digest, from_data, to_data
from oloproof.model.conversation import CONVERSATION, read_conversation, write_conversation
from oloproof.model.errors import DatasetError, SetupError
from oloproof.model.run import Suite
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.words import count, some, suggest
from oloproof.privacy import Masker
from oloproof.reports.transcript import evidence
from oloproof.reports.wording import judge_id, printable, trial_name
from oloproof.store.config import read_config
from oloproof.store.labels import Answer, LabelStore, Question
from oloproof.store.project import Project, StoredRun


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


@attrs.frozen(kw_only=True)
class LabelImport:
    """What storing some labels did."""

    new: int
    changed: int
    """How many differ from a label that the same person gave earlier."""
    judges: tuple[EvaluatorSpec, ...]


def sample_to_label(
    run: str | os.PathLike[str],
    *,
    criterion: str,
    sample: int = 20,
    seed: int = 0,
    store: str | os.PathLike[str] | None = None,
) -> list[ToLabel]:
    """A random sample of what a judge judged in a run. A larger sample extends a smaller one."""
    project = Project.find(store)
    found = project.resolve(os.fspath(run))
    return list(draw(project, found, judge_in(found, criterion), sample, seed).values())


def add_labels(
    labels: Mapping[str, bool | float | str],
    *,
    by: str,
    replace: bool = False,
    store: str | os.PathLike[str] | None = None,
) -> int:
    """Store labels by `label_id`, all or none, and return how many are new.

    A label unlike one that `by` gave earlier is a conflict, unless `replace` withdraws that one.
    """
    rows = (("labels", label_id, given) for label_id, given in labels.items())
    return store_labels(Project.find(store), rows, by, replace=replace).new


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
    """Draw `size` distinct transcripts, keyed by their digests, and store the draw as an audit."""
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
        question.item: _to_label(question, masked(verdict.transcript, masker), judge, masker)
        for question, verdict in zip(questions, asked.values(), strict=True)
    }


def _question(run_id: str, judge: EvaluatorSpec, verdict: Judged) -> Question:
    transcript = verdict.transcript
    _, system, _, _ = verdict.key
    place = f"{run_id}:{system} {trial_name(transcript.case)}"
    if transcript.turn is not None:
        place += f" turn {transcript.turn}"
    # A masked bundle has the run's id and other transcripts, so its questions need other ids.
    apart = [verdict.item] if transcript.is_masked else []
    name = digest([verdict.key, transcript.turn, judge.fingerprint, *apart])[:16]
    return Question(
        id=f"{run_id}-{name}",
        fingerprint=judge.fingerprint,
        item=verdict.item,
        conversation=transcript.conversation,
        verdict=verdict.answer,
        place=printable(place),
        case_id=printable(transcript.case.id),
    )


def _to_label(
    question: Question, transcript: Transcript, judge: EvaluatorSpec, masker: Masker
) -> ToLabel:
    return ToLabel(
        label_id=question.id,
        case=transcript.case,
        turn=transcript.turn,
        transcript=as_text(transcript, question.item),
        rubric=masker.text(judge.rubric),
        choices=choices(judge),
    )


def person(name: str) -> str:
    """A labeller's name, as it is stored."""
    plain = " ".join(printable(name).split())
    if not plain:
        raise SetupError("the name is empty; say who did this, as in --by NAME")
    return plain


def store_labels(
    project: Project, rows: Iterable[tuple[str, str, object]], by: str, *, replace: bool = False
) -> LabelImport:
    """Store labels, all or none. A row is its place for messages, a label id and an answer."""
    by = person(by)
    problems = []
    typed: dict[str, tuple[str, str]] = {}
    with LabelStore(project.store) as store:
        asked = store.asked()
        for where, label_id, given in rows:
            key = str(label_id).casefold()
            if key not in asked:
                problems.append(
                    f'{where}: label_id "{label_id!s:.60}" was not sampled in {project.store}; '
                    "restore the cell, or repeat the export here first"
                )
                continue
            judge, _ = asked[key]
            answer = read_answer(judge, given)
            if answer is None:
                problems.append(f'{where}: the label is "{given!s:.60}"; give {choices(judge)}')
                continue
            first, first_place = typed.setdefault(key, (answer, where))
            if first != answer:
                problems.append(
                    f"{where}: {key} is labelled {answer}, and {first} at {first_place}; keep one"
                )
        if problems:
            ending = f"{count(len(problems), 'problem')}, so no label was stored"
            raise DatasetError("\n".join([*problems[:10], ending]))
        answers = {
            key: Answer(_as_stored(answer, *asked[key])) for key, (answer, _) in typed.items()
        }
        new, changed = store.add(answers, by, replace=replace)
    judges = {judge.fingerprint: judge for judge, _ in (asked[key] for key in answers)}
    return LabelImport(new=new, changed=changed, judges=tuple(judges.values()))


def _as_stored(answer: str, judge: EvaluatorSpec, item: str) -> str:
    """A and B become the sides that were shown under those letters."""
    return sides_of(item).get(answer, answer) if judge.scope == "pair" else answer


def masked(transcript: Transcript, masker: Masker) -> Transcript:
    """A copy that may leave the store. It is marked if what people labelled has changed."""
    case = transcript.case
    copy = attrs.evolve(
        transcript,
        case=masker.record(attrs.evolve(case, recording=None)),
        recording=masker.record(transcript.recording),
        baseline=masker.record(transcript.baseline),
    )
    if (copy.case.input, copy.case.expected) == (case.input, case.expected):
        return copy
    return attrs.evolve(copy, recording=attrs.evolve(copy.recording, masked=True))


def as_text(transcript: Transcript, item: str) -> str:
    """A transcript as a person reads it, with no verdict and no system's name."""
    if transcript.baseline is None:
        return evidence(transcript.case, transcript.recording)
    recordings = {"candidate": transcript.recording, "baseline": transcript.baseline}
    return "\n\n".join(
        f"Conversation {letter}\n{evidence(transcript.case, recordings[side])}"
        for letter, side in sides_of(item).items()
    )


def sides_of(item: str) -> dict[str, str]:
    """Which of a pair is shown as A and which as B: a coin toss that is the same every time."""
    if int(digest(["side", item]), 16) % 2:
        return {"A": "candidate", "B": "baseline"}
    return {"A": "baseline", "B": "candidate"}


def write_transcript(transcript: Transcript) -> dict[str, Any]:
    data: dict[str, Any] = {} if transcript.turn is None else {"turn": transcript.turn}
    data["case"] = to_data(attrs.evolve(transcript.case, recording=None))
    data["recording"] = _write_recording(transcript.recording)
    if transcript.baseline is not None:
        data["baseline"] = _write_recording(transcript.baseline)
    return data


def read_transcript(data: dict[str, Any]) -> Transcript:
    """Raises ValueError, KeyError, TypeError or SystemContractError on other data."""
    recording = _read_recording(data["recording"])
    turn = data.get("turn")
    turns = len(recording.conversation.turns) if recording.conversation else 0
    if turn is not None and not (type(turn) is int and 1 <= turn <= turns):
        raise ValueError(f"its conversation has no turn {turn!r:.20}")
    return Transcript(
        case=from_data(data["case"], Case),
        recording=recording,
        turn=turn,
        baseline=_read_recording(data["baseline"]) if "baseline" in data else None,
    )


def _write_recording(recording: Recording) -> dict[str, Any]:
    # The system's version would tell a reader of a pair which side is which.
    plain = attrs.evolve(recording, conversation=None, version=None, seconds=None, traceback=None)
    data: dict[str, Any] = to_data(plain)
    if recording.conversation is not None:
        data[CONVERSATION] = write_conversation(recording.conversation)
    return data


def _read_recording(data: dict[str, Any]) -> Recording:
    payload = data.get(CONVERSATION)
    conversation = None if payload is None else read_conversation(payload, None)
    return attrs.evolve(from_data(data, Recording), conversation=conversation)
