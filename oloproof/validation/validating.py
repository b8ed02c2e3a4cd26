"""Measure a judge against the labels given so far, and write the record that gates read."""

from __future__ import annotations

import datetime
import os
import shlex
from collections.abc import Mapping
from typing import Any

import attrs

from oloproof.gate.policy import Policy, load_policy
from oloproof.model.answers import read_answer
from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.spec import EvaluatorSpec, changed_parts
from oloproof.model.validation import Agreement, Label, Validation
from oloproof.model.words import count, some
from oloproof.store.labels import FILE_NAME, LabelStore
from oloproof.store.project import Project
from oloproof.store.validations import FOLDER, read_validations, write_validation
from oloproof.validation.labelling import choose_judge, person


class NoLabels(OloproofError):
    exit_code = 3


def validate_judge(
    judge: str,
    *,
    by: str,
    policy: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    store: str | os.PathLike[str] | None = None,
) -> Agreement:
    """Validate a judge, named by its id or (for its newest version) its criterion.

    The record is written whatever it shows, so that bad news replaces good.
    """
    from oloproof.gate.agreement import measure_agreement

    project, by = Project.find(store), person(by)
    levels = Policy() if policy is None else load_policy(policy)
    spec, *older = choose_judge(known_evaluators(project), judge, str(project.store))
    if not (labels := labels_of(project, spec)):
        raise NoLabels(_no_labels(spec, [old for old in older if labels_of(project, old)]))
    agreement, evidence = measure_agreement(spec, labels, levels)
    record = Validation(
        criterion=spec.criterion,
        fingerprint=spec.fingerprint,
        parts=spec.parts,
        validated_by=by,
        validated_at=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        labellers=tuple(sorted({label.by for label in labels})),
        metrics={one.metric: one.patterns for one in evidence},
        kappa={one.metric: one.kappa for one in evidence},
        labels=tuple(attrs.evolve(label, where="") for label in labels),
    )
    earlier = _record(project, spec)
    if earlier and attrs.evolve(earlier, validated_at=record.validated_at) == record:
        record = earlier  # Nothing new, so nothing to commit.
    return attrs.evolve(agreement, record=str(write_validation(project.root, record)))


def _no_labels(spec: EvaluatorSpec, labelled: list[EvaluatorSpec]) -> str:
    why = ""
    if labelled:
        changed = some(changed_parts(labelled[0].parts, spec.parts))
        why = f" since its {changed} changed"
    return (
        f'judge "{spec.criterion}" has no labels{why}; give some with: oloproof review latest '
        f"--criterion {shlex.quote(spec.criterion)} --by NAME"
    )


def known_evaluators(project: Project) -> list[EvaluatorSpec]:
    """Every version in the stored runs, newest first, then those known only from labels."""
    specs = [spec for _, suites in project.runs() for s in suites for spec in s.evaluators]
    if (project.store / FILE_NAME).exists():
        with LabelStore(project.store) as store:
            specs += store.judges()
    return list({spec.fingerprint: spec for spec in specs}.values())


def _record(project: Project, spec: EvaluatorSpec) -> Validation | None:
    records = read_validations(project.root)
    return next((record for record in records if record.fingerprint == spec.fingerprint), None)


def labels_of(project: Project, spec: EvaluatorSpec) -> list[Label]:
    """The store's, with the committed record's from anyone who has not labelled that item here."""
    here: list[Label] = []
    if (project.store / FILE_NAME).exists():
        with LabelStore(project.store) as store:
            here = store.labels(spec.fingerprint)
    relabelled, record = {(label.item, label.by) for label in here}, _record(project, spec)
    committed = [x for x in (record.labels if record else ()) if (x.item, x.by) not in relabelled]
    if any(read_answer(spec, word) != word for x in committed for word in (x.judge, x.people)):
        raise SetupError(
            f'the record of "{spec.criterion}" in {project.root / FOLDER} has a label that the '
            "judge cannot give; restore the file, or delete it"
        )
    return list(dict.fromkeys([*committed, *here]))


def standing(project: Project, spec: EvaluatorSpec, policy: Policy) -> str:
    """Whether a gate would trust an evaluator now, in words."""
    from oloproof.gate.trust import evidence_for

    if not spec.is_judge:
        return "code, needs no validation"
    records = read_validations(project.root)
    found = [evidence_for(spec, metric, records).trust(policy) for metric in spec.deciding]
    problems = [problem for trust in found for problem in trust.problems]
    record = _record(project, spec)
    waiting = len({*labels_of(project, spec)} - {*(record.labels if record else ())})
    newer = f"; {count(waiting, 'label')} not yet counted, so validate it" * bool(waiting)
    return (f"not valid: {problems[0]}" if problems else "valid") + newer
