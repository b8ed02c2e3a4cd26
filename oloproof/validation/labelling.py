"""Draw a blind random sample of what a judge judged, and take people's labels on it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from oloproof.model.answers import answer_of, choices, read_answer
from oloproof.model.case import Case, Recording, Subject
from oloproof.model.codec import digest
from oloproof.model.conversation import Turn
from oloproof.model.errors import DatasetError, SetupError
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.words import count, some, suggest
from oloproof.reports.transcript import evidence
from oloproof.reports.wording import judge_id, printable, trial_name
from oloproof.store.labels import LabelStore, Question
from oloproof.store.project import Project, StoredRun


@attrs.frozen(kw_only=True)
class ToLabel:
    """One conversation, or one turn of it, to label. It shows neither verdict nor system."""

    label_id: str
    case: Case = attrs.field(repr=False)
    turn: int | None
    transcript: str = attrs.field(repr=False)
    """The whole conversation and the reference, as text."""
    rubric: str = attrs.field(repr=False)
    choices: str
    """The answers allowed, in words."""


@attrs.frozen
class Sample:
    judge: EvaluatorSpec
    items: dict[str, ToLabel]
    """By the digest of what was judged."""


@attrs.frozen
class Given:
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
    return list(draw(project, found, criterion, sample, seed).items.values())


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
    return give(Project.find(store), rows, by, replace=replace).new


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


def draw(project: Project, found: StoredRun, criterion: str, size: int, seed: int) -> Sample:
    if size < 1:
        raise SetupError(f"the sample must be 1 or more; found {size}")
    specs = (spec for arm in found.arms for spec in arm.suite.evaluators)
    judge, *others = choose_judge(specs, criterion, found.run.id)
    if others:
        ids = some(map(judge_id, [judge, *others]))
        raise SetupError(f'several judges are named "{criterion}"; name one by its id: {ids}')
    # Ordered by what was judged alone: a verdict cannot change the order, and nor can a rerun.
    distinct = {entry[0].item: entry for entry in _judged(found, judge)}
    if not distinct:
        raise SetupError(f'"{judge.criterion}" gave no verdict in {found.run.id}; use another run')
    drawn = [distinct[item] for item in sorted(distinct, key=lambda x: digest([seed, x]))[:size]]
    with LabelStore(project.store) as store:
        store.ask(judge, (question for question, *_ in drawn))
    items = {
        question.item: ToLabel(
            label_id=question.id,
            case=attrs.evolve(case, recording=None),
            turn=turn,
            transcript=evidence(case, recording),
            rubric=judge.rubric,
            choices=choices(judge),
        )
        for question, case, recording, turn in drawn
    }
    return Sample(judge, items)


def _judged(
    found: StoredRun, judge: EvaluatorSpec
) -> Iterator[tuple[Question, Case, Recording, int | None]]:
    for arm in (arm for arm in found.arms if judge in arm.suite.evaluators):
        for case, trial in ((case, trial) for case, trial in arm if trial):
            for judgment in trial.judgments:
                if judgment.criterion != judge.criterion or not (verdict := answer_of(judgment)):
                    continue
                turn, recording = judgment.turn, trial.recording
                place = f"{found.run.id}:{arm.system} {trial_name(case)}"
                question = Question(
                    f"{found.run.id}-{digest([trial.key, turn, judge.fingerprint])[:16]}",
                    judge.fingerprint,
                    _identity(case, recording, turn),
                    _identity(case, recording, None),
                    verdict,
                    printable(place + f" turn {turn}" * (turn is not None)),
                )
                yield question, case, recording, turn


def _identity(case: Case, recording: Recording, index: int | None) -> str:
    """What was said and expected, up to a turn, without ids, timings or token counts.

    Stored labels are matched by this, so it cannot change between releases.
    """

    def said(turn: Turn) -> list[Any]:
        calls = [[c["name"], c["arguments"], c.get("result")] for c in turn.tool_calls]
        found = turn.retrieval["candidates"] if turn.retrieval else ()
        return [turn.asked, turn.answer, calls, [candidate.get("text") for candidate in found]]

    if recording.conversation is None or not (turns := recording.conversation.turns):
        output = recording.output
        if isinstance(output, dict):
            output = {key: value for key, value in output.items() if key != "usage"}
        return digest([case.input, case.expected, output])[:16]
    last = None if index is None else turns[index - 1]
    reference = Subject(input=case.input, expected=case.expected, turn=last).reference
    return digest([[said(turn) for turn in turns[:index]], reference])[:16]


def person(name: str) -> str:
    if not (plain := " ".join(printable(name).split())):
        raise SetupError("the name is empty; say who did this, as in --by NAME")
    return plain


def give(
    project: Project, rows: Iterable[tuple[str, str, object]], by: str, *, replace: bool = False
) -> Given:
    """Each row is where it came from, a label id and an answer."""
    by, problems = person(by), []
    answers: dict[str, tuple[str, str]] = {}
    with LabelStore(project.store) as store:
        asked = store.asked()
        for where, label_id, given in rows:
            if (judge := asked.get(key := str(label_id).casefold())) is None:
                problems.append(
                    f'{where}: label_id "{label_id!s:.60}" was not sampled in {project.store}; '
                    "restore the cell, or repeat the export here first"
                )
            elif (answer := read_answer(judge, given)) is None:
                problems.append(f'{where}: the label is "{given!s:.60}"; give {choices(judge)}')
            elif (first := answers.setdefault(key, (answer, where)))[0] != answer:
                problems.append(
                    f"{where}: {key} is labelled {answer}, and {first[0]} at {first[1]}; keep one"
                )
        if problems:
            ending = f"{count(len(problems), 'problem')}, so no label was stored"
            raise DatasetError("\n".join([*problems[:10], ending]))
        plain = {key: answer for key, (answer, _) in answers.items()}
        judges = {asked[key].fingerprint: asked[key] for key in answers}
        return Given(*store.add(plain, by, replace=replace), tuple(judges.values()))
