"""Measure a judge against the labels given so far, and write the record that gates read."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from typing import Any

import attrs

from oloproof.calibration.audits import labels_to_decide
from oloproof.calibration.trust import make_record, measure_agreement, trust_in, what_changed
from oloproof.gate.policy import Policy, load_policy
from oloproof.labelling import kept as keeping
from oloproof.labelling.given import GivenLabels
from oloproof.labelling.samples import choose_judge, person
from oloproof.model.errors import OloproofError
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Agreement, Label, Trust
from oloproof.model.words import count
from oloproof.store.project import Project


class NoLabels(OloproofError):
    exit_code = 3


def validate_judge(
    judge: str,
    *,
    by: str,
    keep: bool = False,
    policy: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    store: str | os.PathLike[str] | None = None,
) -> Agreement:
    """Validate a judge, named by its id or (for its newest version) its criterion.

    The record is written whatever it shows, so that bad news replaces good. With `keep`, the
    labelled transcripts are written too, so that later versions can be measured on them.
    """
    project = Project.find(store)
    by = person(by)
    levels = Policy() if policy is None else load_policy(policy)
    given = GivenLabels(project)
    spec = choose_judge(given.evaluators, judge, str(project.store))[0]
    path = keeping.kept_path(project.root, spec.criterion)
    kept = None
    if keep:
        whole, kept = keeping.gather(given, given.versions(spec.criterion))
        if whole:
            keeping.write_kept(path, whole)
    entries = {x.item: x for x in keeping.read_kept(project.root, spec) if x.fits(spec)}
    labels, tuned_on = _labels_of(given, spec, entries)
    if not (labels or (kept and kept.n_transcripts)):
        raise NoLabels(_no_labels(given, spec))
    record = make_record(spec, labels, tuned_on, by=by)
    withheld = {item for item, entry in entries.items() if not entry.for_reading}
    found = measure_agreement(spec, record, levels, withheld)
    masker = given.masker()

    def place(label: Label) -> str:
        """Where a person can read a labelled transcript: in its run, or else in the kept file."""
        if label.where or label.item not in entries:
            return label.where
        entry = entries[label.item]
        turn = "" if entry.transcript.turn is None else f" turn {entry.transcript.turn}"
        return f"{keeping.FOLDER}/{path.name}:{entry.line} {entry.transcript.case.id}{turn}"

    return attrs.evolve(
        found,
        judge=attrs.evolve(spec, rubric=masker.text(spec.rubric)),
        disagreements=tuple(
            attrs.evolve(label, where=masker.text(place(label))) for label in found.disagreements
        ),
        record=str(given.commit(spec, record)) if labels else "",
        kept=kept,
    )


def _labels_of(
    given: GivenLabels, spec: EvaluatorSpec, entries: Mapping[str, keeping.Kept]
) -> tuple[list[Label], set[str]]:
    """A judge's labels, with the kept ones that a run put to it, and the items it was tuned on."""
    labels = given.of(spec)
    measured = keeping.measured_in_a_run(given.project, spec)
    if measured:
        judged = {(label.item, label.by) for label in labels if label.judge}
        still_kept = {(x.item, *answer) for x in entries.values() for answer in x.answers}
        labels += [
            label
            for label in (*measured.labels, *measured.reading)
            if (label.item, label.by) not in judged
            and (label.item, label.by, label.people) in still_kept
        ]
    records = filter(None, [given.record(spec), measured])
    return labels, {label.item for record in records for label in record.reading}


def _no_labels(given: GivenLabels, spec: EvaluatorSpec) -> str:
    criterion = shlex.quote(spec.criterion)
    review = f"oloproof review latest --criterion {criterion} --by NAME"
    labelled = next((old for old in given.versions(spec.criterion) if given.of(old)), None)
    if labelled is None:
        return f'judge "{spec.criterion}" has no labels; give some with: {review}'
    return (
        f'judge "{spec.criterion}" has no labels since {what_changed(labelled.parts, spec)}; keep '
        f"the earlier ones with: oloproof evaluators validate {criterion} --by NAME --keep, and "
        f"run again; or give new ones with: {review}"
    )


def n_audited(project: Project, spec: EvaluatorSpec) -> int:
    """The labels in a judge's newest audit, where those are enough to decide a rule on."""
    record = GivenLabels(project).record(spec)
    if record is None or not record.audits:
        return 0
    audit = record.audits[-1]
    labelled = {label.item for label in (*record.labels, *record.reading)}
    size = len(labelled.intersection(draw.item for draw in audit.draws))
    return size if size >= labels_to_decide(record, audit.n_verdicts, required=True) else 0


def standing(
    given: GivenLabels, spec: EvaluatorSpec, policy: Policy
) -> tuple[int, Trust | None, str]:
    """One version's labelled transcripts, its rates, and whether a gate would trust it now."""
    if not spec.is_judge:
        return 0, None, "code, needs no validation"
    record = given.record(spec)
    measured = None if record else keeping.measured_in_a_run(given.project, spec)
    records = [*given.records, *([measured] if measured else [])]
    found = [trust_in(spec, metric, records, policy) for metric in spec.deciding]
    status = "valid on the kept labels" if measured else "valid"
    if problems := [problem for trust in found for problem in trust.problems]:
        status = f"not valid: {problems[0]}"
    labels = given.of(spec)
    if waiting := {*labels} - ({*record.labels, *record.reading} if record else set()):
        status += f"; {count(len(waiting), 'label')} not yet counted, so validate it"
    items = {label.item for label in (*labels, *(measured.labels if measured else ()))}
    return len(items), found[0], status
