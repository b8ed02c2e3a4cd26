"""Hand out a sample to label, and take people's labels on it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

import attrs

from oloproof.model.answers import choices, read_answer
from oloproof.model.errors import DatasetError, SetupError
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.words import count
from oloproof.reports.wording import printable
from oloproof.store.labels import LabelStore
from oloproof.store.project import Project
from oloproof.validation.sampling import ToLabel, draw, judge_in
from oloproof.validation.transcripts import sides_of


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


def person(name: str) -> str:
    plain = " ".join(printable(name).split())
    if not plain:
        raise SetupError("the name is empty; say who did this, as in --by NAME")
    return plain


def store_labels(
    project: Project, rows: Iterable[tuple[str, str, object]], by: str, *, replace: bool = False
) -> LabelImport:
    """Each row is where it came from, a label id and an answer."""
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
        answers = {key: _as_stored(answer, *asked[key]) for key, (answer, _) in typed.items()}
        new, changed = store.add(answers, by, replace=replace)
    judges = {judge.fingerprint: judge for judge, _ in (asked[key] for key in answers)}
    return LabelImport(new=new, changed=changed, judges=tuple(judges.values()))


def _as_stored(answer: str, judge: EvaluatorSpec, item: str) -> str:
    """A and B become the sides that were shown under those letters."""
    return sides_of(item).get(answer, answer) if judge.scope == "pair" else answer
