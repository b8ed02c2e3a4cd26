"""Measure a judge against the labels given so far, and write the record that gates read."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from oloproof.calibration.trust import (
    make_record,
    measure_agreement,
    trust_in,
    what_changed,
    without_retried,
)
from oloproof.gate.policy import Policy, load_policy
from oloproof.labelling import kept as keeping
from oloproof.labelling.given import GivenLabels
from oloproof.labelling.kept import Kept, kept_path, read_kept
from oloproof.labelling.samples import choose_judge, evaluators_of, person
from oloproof.model.errors import OloproofError
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Agreement, Label, Trust, Validation
from oloproof.model.words import count
from oloproof.store.labels import write_validation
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
    known = known_evaluators(given)
    spec = choose_judge(known, judge, str(project.store))[0]
    versions = [other for other in known if other.is_judge and other.criterion == spec.criterion]
    kept = None
    if keep:
        whole, kept = keeping.gather(project, [(x, labels_to_keep(given, x)) for x in versions])
        if whole:
            keeping.write_kept(kept_path(project.root, spec.criterion), whole)
    entries = {x.item: x for x in read_kept(project.root, spec) if x.fits(spec)}
    labels, reading = _counted_and_reading(given, spec, entries)
    if not (labels or reading or (kept and kept.n_transcripts)):
        raise NoLabels(_no_labels(given, spec, versions))
    record = given.with_audits(spec, make_record(spec, labels, reading, by=by))
    withheld = {item for item, entry in entries.items() if not entry.for_reading}
    found = measure_agreement(spec, record, levels, withheld)
    masker = given.masker()
    return attrs.evolve(
        found,
        judge=attrs.evolve(spec, rubric=masker.text(spec.rubric)),
        disagreements=tuple(
            attrs.evolve(label, where=masker.text(_place(project, spec, label, entries)))
            for label in found.disagreements
        ),
        record=_write(given, spec, record) if labels or reading else "",
        kept=kept,
    )


def _counted_and_reading(
    given: GivenLabels, spec: EvaluatorSpec, entries: Mapping[str, Kept]
) -> tuple[list[Label], list[Label]]:
    """The labels that measure a judge, and the kept ones that its rubric may have been tuned on."""
    labels = given.of(spec)
    record = given.record(spec)
    tuned_on = {label.item for label in record.reading} if record else set()
    if measured := keeping.measured_in_a_run(given.project, spec):
        judged = {(label.item, label.by) for label in labels if label.judge}
        fresh = [
            label
            for label in (*measured.labels, *measured.reading)
            if (label.item, label.by) not in judged
            and label.item in entries
            and (label.by, label.people) in entries[label.item].answers
        ]
        labels = without_retried([*labels, *fresh])
        tuned_on |= {label.item for label in measured.reading}
    return [x for x in labels if x.item not in tuned_on], [x for x in labels if x.item in tuned_on]


def _write(given: GivenLabels, spec: EvaluatorSpec, record: Validation) -> str:
    def without_places(labels: Iterable[Label]) -> tuple[Label, ...]:
        return tuple(attrs.evolve(label, where="") for label in labels)

    record = attrs.evolve(
        record, labels=without_places(record.labels), reading=without_places(record.reading)
    )
    earlier = given.record(spec)
    if earlier and attrs.evolve(earlier, validated_at=record.validated_at) == record:
        record = earlier  # Nothing is new, so there is nothing to commit.
    return str(write_validation(given.project.root, record))


def _place(project: Project, spec: EvaluatorSpec, label: Label, entries: Mapping[str, Kept]) -> str:
    """Where a person can read a labelled transcript: in its run, or else in the kept file."""
    if label.where or label.item not in entries:
        return label.where
    kept = entries[label.item]
    path = kept_path(project.root, spec.criterion).relative_to(project.root)
    turn = "" if kept.transcript.turn is None else f" turn {kept.transcript.turn}"
    return f"{path.as_posix()}:{kept.line} {kept.transcript.case.id}{turn}"


def _no_labels(given: GivenLabels, spec: EvaluatorSpec, versions: list[EvaluatorSpec]) -> str:
    criterion = shlex.quote(spec.criterion)
    review = f"oloproof review latest --criterion {criterion} --by NAME"
    labelled = next((old for old in versions if given.of(old)), None)
    if labelled is None:
        return f'judge "{spec.criterion}" has no labels; give some with: {review}'
    return (
        f'judge "{spec.criterion}" has no labels since {what_changed(labelled.parts, spec)}; keep '
        f"the earlier ones with: oloproof evaluators validate {criterion} --by NAME --keep, and "
        f"run again; or give new ones with: {review}"
    )


def known_evaluators(given: GivenLabels) -> list[EvaluatorSpec]:
    """Every version in the stored runs, newest first, then those known only from labels."""
    specs = evaluators_of(suite for _, suites in given.project.runs() for suite in suites)
    specs += given.judges
    return list({(spec.criterion, spec.fingerprint): spec for spec in specs}.values())


def labels_to_keep(given: GivenLabels, spec: EvaluatorSpec) -> list[Label]:
    """The labels to keep. A record's copy of a label never overwrites the kept file's own."""
    kept = {(x.item, by) for x in read_kept(given.project.root, spec) for by, _ in x.answers}
    here = set(given.in_store(spec))
    return [x for x in given.of(spec) if x in here or (x.item, x.by) not in kept]


@attrs.frozen(kw_only=True)
class Standing:
    """One version of an evaluator, as `oloproof evaluators list` shows it."""

    n_labels: int
    status: str
    """Whether a gate would trust it now, in words."""
    trust: Trust | None = None


def standing(given: GivenLabels, spec: EvaluatorSpec, policy: Policy) -> Standing:
    if not spec.is_judge:
        return Standing(n_labels=0, status="code, needs no validation")
    record = given.record(spec)
    measured = None if record else keeping.measured_in_a_run(given.project, spec)
    records = [*given.records, *([measured] if measured else [])]
    found = [trust_in(spec, metric, records, policy) for metric in spec.deciding]
    problems = [problem for trust in found for problem in trust.problems]
    status = "valid on the kept labels" if measured else "valid"
    if problems:
        status = f"not valid: {problems[0]}"
    labels = given.of(spec)
    if waiting := {*labels} - ({*record.labels, *record.reading} if record else set()):
        status += f"; {count(len(waiting), 'label')} not yet counted, so validate it"
    items = {label.item for label in (*labels, *(measured.labels if measured else ()))}
    return Standing(n_labels=len(items), status=status, trust=found[0])
