"""Measure a judge against the labels given so far, and write the record that gates read."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from oloproof.calibration import audits
from oloproof.calibration.labels import labels_by_item, uncounted
from oloproof.calibration.records import (
    has_foreign_answer,
    make_record,
    what_changed,
    without_retried,
)
from oloproof.calibration.trust import measure_agreement, trust_in
from oloproof.gate.policy import Policy, load_policy
from oloproof.labelling import kept as keeping
from oloproof.labelling.kept import Kept, kept_path, read_kept
from oloproof.labelling.samples import choose_judge, evaluators_of, person
from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Agreement, Audit, Label, Trust, Validation
from oloproof.model.words import count
from oloproof.privacy import Masker
from oloproof.store.config import read_config
from oloproof.store.labels import FILE_NAME, LabelStore
from oloproof.store.project import Project
from oloproof.store.validations import FOLDER, read_validations, write_validation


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
    known = known_evaluators(project)
    spec = choose_judge(known, judge, str(project.store))[0]
    versions = [other for other in known if other.is_judge and other.criterion == spec.criterion]
    kept = keeping.keep(project, [(x, _given_for(project, x)) for x in versions]) if keep else None
    entries = {x.item: x for x in read_kept(project.root, spec) if x.fits(spec)}
    labels, reading = _counted_and_reading(project, spec, entries)
    if not (labels or reading or (kept and kept.n_transcripts)):
        raise NoLabels(_no_labels(project, spec, versions))
    record = make_record(spec, labels, reading, by=by)
    record = attrs.evolve(record, audits=_audits(project, spec, record))
    withheld = {item for item, entry in entries.items() if not entry.for_reading}
    found = measure_agreement(spec, record, levels, withheld)
    masker = _masker(project)
    return attrs.evolve(
        found,
        judge=attrs.evolve(spec, rubric=masker.text(spec.rubric)),
        disagreements=tuple(
            attrs.evolve(label, where=masker.text(_place(project, spec, label, entries)))
            for label in found.disagreements
        ),
        record=_write(project, spec, record) if labels or reading else "",
        audited=_newest_audit(spec, record, levels),
        kept=kept,
    )


def _counted_and_reading(
    project: Project, spec: EvaluatorSpec, entries: Mapping[str, Kept]
) -> tuple[list[Label], list[Label]]:
    """The labels that measure a judge, and the kept ones that its rubric may have been tuned on."""
    labels = labels_of(project, spec)
    record = _record(project, spec)
    tuned_on = {label.item for label in record.reading} if record else set()
    if measured := keeping.measured_in_a_run(project, spec):
        given = {(label.item, label.by) for label in labels if label.judge}
        fresh = [
            label
            for label in (*measured.labels, *measured.reading)
            if (label.item, label.by) not in given
            and label.item in entries
            and (label.by, label.people) in entries[label.item].answers
        ]
        labels = without_retried([*labels, *fresh])
        tuned_on |= {label.item for label in measured.reading}
    return [x for x in labels if x.item not in tuned_on], [x for x in labels if x.item in tuned_on]


def uncounted_labels(project: Project) -> list[Validation]:
    """All that the label store holds, as a record without counts for each version of a judge.

    The gate reads these too, so that a label speaks for its transcript as soon as it is given.
    """
    records = []
    for spec in _stored_judges(project):
        record = uncounted(spec, _stored_labels(project, spec))
        records.append(attrs.evolve(record, audits=_audits(project, spec, record)))
    return records


def _audits(project: Project, spec: EvaluatorSpec, record: Validation) -> tuple[Audit, ...]:
    """The committed record's audits, and the samples drawn here as far as they were labelled."""
    earlier = _record(project, spec)
    found = {(audit.arm, audit.seed): audit for audit in (earlier.audits if earlier else ())}
    labelled = set(labels_by_item(spec, [*read_validations(project.root), record]))
    samples = []
    if (project.store / FILE_NAME).exists():
        with LabelStore(project.store) as store:
            samples = [x for fingerprint in spec.fingerprints for x in store.samples(fingerprint)]
    for sample, labelled_here in samples:
        audit = _up_to_last_label(sample, labelled_here, labelled)
        old = found.get((audit.arm, audit.seed))
        is_larger = old is None or _extent(audit) > _extent(old)
        if audit.draws and is_larger:
            found.pop((audit.arm, audit.seed), None)
            found[audit.arm, audit.seed] = audit
    return tuple(found.values())


def _extent(audit: Audit) -> tuple[int, int]:
    return audit.n_verdicts, len(audit.draws)


def _up_to_last_label(sample: Audit, labelled_here: set[str], labelled: set[str]) -> Audit:
    """Labels from other runs carry a sample on, but never past an item that nobody has reached."""
    firsts: dict[str, int] = {}
    for position, draw in enumerate(sample.draws, 1):
        firsts.setdefault(draw.item, position)
    end = max((position for item, position in firsts.items() if item in labelled_here), default=0)
    while end < len(sample.draws) and sample.draws[end].item in labelled:
        end += 1
    return attrs.evolve(sample, draws=sample.draws[:end])


def _newest_audit(spec: EvaluatorSpec, record: Validation, policy: Policy) -> int:
    """The labels in the newest audit, or 0 if those are too few to decide a rule."""
    if not record.audits:
        return 0
    audit = record.audits[-1]
    labelled = labels_by_item(spec, [record])
    size = sum(draw.item in labelled for draw in audit.draws)
    required = policy.judge_errors in (None, "audited")
    return (
        size if size >= audits.labels_to_decide(record, audit.n_verdicts, required=required) else 0
    )


def _write(project: Project, spec: EvaluatorSpec, record: Validation) -> str:
    def without_places(labels: Iterable[Label]) -> tuple[Label, ...]:
        return tuple(attrs.evolve(label, where="") for label in labels)

    record = attrs.evolve(
        record, labels=without_places(record.labels), reading=without_places(record.reading)
    )
    earlier = _record(project, spec)
    if earlier and attrs.evolve(earlier, validated_at=record.validated_at) == record:
        record = earlier  # Nothing is new, so there is nothing to commit.
    return str(write_validation(project.root, record))


def _place(project: Project, spec: EvaluatorSpec, label: Label, entries: Mapping[str, Kept]) -> str:
    if label.where or label.item not in entries:
        return label.where
    kept = entries[label.item]
    path = kept_path(project.root, spec.criterion).relative_to(project.root)
    turn = "" if kept.transcript.turn is None else f" turn {kept.transcript.turn}"
    return f"{path.as_posix()}:{kept.line} {kept.transcript.case.id}{turn}"


def _masker(project: Project) -> Masker:
    """A disagreement may come from any run, so it is masked as any of them asks."""
    patterns = [pattern for info, _ in project.runs() for pattern in info.redact]
    return Masker([*read_config(project.root).redact, *patterns])


def _no_labels(project: Project, spec: EvaluatorSpec, versions: list[EvaluatorSpec]) -> str:
    criterion = shlex.quote(spec.criterion)
    review = f"oloproof review latest --criterion {criterion} --by NAME"
    labelled = next((old for old in versions if labels_of(project, old)), None)
    if labelled is None:
        return f'judge "{spec.criterion}" has no labels; give some with: {review}'
    return (
        f'judge "{spec.criterion}" has no labels since {what_changed(labelled.parts, spec)}; keep '
        f"the earlier ones with: oloproof evaluators validate {criterion} --by NAME --keep, and "
        f"run again; or give new ones with: {review}"
    )


def known_evaluators(project: Project) -> list[EvaluatorSpec]:
    """Every version in the stored runs, newest first, then those known only from labels."""
    specs = evaluators_of(suite for _, suites in project.runs() for suite in suites)
    specs += _stored_judges(project)
    return list({spec.fingerprint: spec for spec in specs}.values())


def _record(project: Project, spec: EvaluatorSpec) -> Validation | None:
    """The committed record of this version of a judge."""
    records = {record.fingerprint: record for record in read_validations(project.root)}
    return next((records[known] for known in spec.fingerprints if known in records), None)


def _stored_judges(project: Project) -> list[EvaluatorSpec]:
    if not (project.store / FILE_NAME).exists():
        return []
    with LabelStore(project.store) as store:
        return store.judges()


def _stored_labels(project: Project, spec: EvaluatorSpec) -> list[Label]:
    if not (project.store / FILE_NAME).exists():
        return []
    with LabelStore(project.store) as store:
        return [label for known in spec.fingerprints for label in store.labels(known)]


def labels_of(project: Project, spec: EvaluatorSpec) -> list[Label]:
    """A judge's labels in the store, with those in its record that nobody has given again here."""
    here = _stored_labels(project, spec)
    record = _record(project, spec)
    if record is None:
        return list(dict.fromkeys(here))
    if has_foreign_answer(spec, record):
        raise SetupError(
            f'the record of "{spec.criterion}" in {project.root / FOLDER} has a label that the '
            "judge cannot give; restore the file, or delete it"
        )
    relabelled = {(label.item, label.by) for label in here}
    committed = [x for x in (*record.labels, *record.reading) if (x.item, x.by) not in relabelled]
    return list(dict.fromkeys([*committed, *here]))


def _given_for(project: Project, spec: EvaluatorSpec) -> list[Label]:
    """The labels to keep. A record's copy of a label never overwrites the kept file's own."""
    kept = {(x.item, by) for x in read_kept(project.root, spec) for by, _ in x.answers}
    here = set(_stored_labels(project, spec))
    return [x for x in labels_of(project, spec) if x in here or (x.item, x.by) not in kept]


@attrs.frozen(kw_only=True)
class Standing:
    """One version of an evaluator, as `oloproof evaluators list` shows it."""

    n_labels: int
    status: str
    """Whether a gate would trust it now, in words."""
    trust: Trust | None = None


def standing(project: Project, spec: EvaluatorSpec, policy: Policy) -> Standing:
    if not spec.is_judge:
        return Standing(n_labels=0, status="code, needs no validation")
    record = _record(project, spec)
    measured = None if record else keeping.measured_in_a_run(project, spec)
    records = [*read_validations(project.root), *([measured] if measured else [])]
    found = [trust_in(spec, metric, records, policy) for metric in spec.deciding]
    problems = [problem for trust in found for problem in trust.problems]
    status = "valid on the kept labels" if measured else "valid"
    if problems:
        status = f"not valid: {problems[0]}"
    labels = labels_of(project, spec)
    if waiting := {*labels} - ({*record.labels, *record.reading} if record else set()):
        status += f"; {count(len(waiting), 'label')} not yet counted, so validate it"
    items = {label.item for label in (*labels, *(measured.labels if measured else ()))}
    return Standing(n_labels=len(items), status=status, trust=found[0])
