"""Labels that outlive a judge: keep them with their transcripts, and measure the next on them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs

from oloproof.model.answers import answer_of
from oloproof.model.case import Case, Judgment, Recording
from oloproof.model.masking import Masker
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Keeping, Label, Validation
from oloproof.model.words import count
from oloproof.store.config import read_config
from oloproof.store.labels import FILE_NAME, LabelStore
from oloproof.store.project import Project
from oloproof.store.validations import read_validations
from oloproof.validation.kept_file import Kept, kept_path, read_kept, scale_of, write_kept
from oloproof.validation.sampling import evaluators_of
from oloproof.validation.transcripts import Transcript, judged_in, read_transcript

JudgeAll = Callable[[list[tuple[Case, Recording, Any]]], Sequence[Judgment]]
"""Gives a judgment for each case, recording and turn; for a pair, the last is the baseline's."""


def will_measure(root: Path, spec: EvaluatorSpec) -> bool:
    """Whether this is a judge with no record of its own, whose criterion has kept labels."""
    if not spec.is_judge or not kept_path(root, spec.criterion).exists():
        return False
    return all(record.fingerprint != spec.fingerprint for record in read_validations(root))


def measure_kept(root: Path, spec: EvaluatorSpec, judge_all: JudgeAll) -> Validation | None:
    """Measure a judge that has no record on the kept transcripts, if its criterion has any."""
    entries = read_kept(root, spec) if will_measure(root, spec) else []
    if not entries:
        return None
    from oloproof.validation.agreement import make_record

    fitting = [kept for kept in entries if kept.fits(spec)]
    usable = [kept for kept in fitting if not kept.transcript.is_masked]
    transcripts = (kept.transcript for kept in usable)
    questions = [(x.case, x.recording, x.baseline or x.turn) for x in transcripts]
    labels: list[Label] = []
    reading: list[Label] = []
    failures = []
    for kept, judgment in zip(usable, judge_all(questions) if usable else (), strict=True):
        verdict = answer_of(spec, judgment) or ""
        if not verdict and not kept.for_reading:
            failures.append(judgment.error or "NOT_APPLICABLE")
        target = reading if kept.for_reading else labels
        target.extend(
            Label(item=kept.item, conversation=kept.conversation, by=by, judge=verdict, people=x)
            for by, x in sorted(kept.answers)
        )
    gaps = _gaps(spec, len(entries) - len(fitting), len(fitting) - len(usable), failures)
    return attrs.evolve(make_record(spec, labels, reading, by="kept labels"), left_out=gaps)


def _gaps(spec: EvaluatorSpec, unfit: int, masked: int, failures: list[str]) -> str:
    parts = []
    if unfit:
        parts.append(f"{unfit:,} labelled on another scale or scope (left out)")
    if masked:
        parts.append(f"{masked:,} masked by redact, and so no longer what was said (left out)")
    if failures:
        first = failures[0].partition("\n")[0]
        parts.append(f"{len(failures):,} with no verdict (counted against it), as in: {first:.200}")
    if not parts:
        return ""
    total = count(unfit + masked + len(failures), "kept transcript")
    return f'"{spec.criterion}" could not be measured on {total}: {"; ".join(parts)}.'


def measured_in_a_run(project: Project, spec: EvaluatorSpec) -> Validation | None:
    """The newest stored run's measurement of this judge on the kept labels."""
    if not kept_path(project.root, spec.criterion).exists():
        return None
    for info, suites in project.runs():
        if spec.fingerprint in (other.fingerprint for other in evaluators_of(suites)):
            records = project.load(info.id).validations
            return next((x for x in records if x.fingerprint == spec.fingerprint), None)
    return None


def keep(project: Project, versions: Sequence[tuple[EvaluatorSpec, list[Label]]]) -> Keeping:
    """Add the labels of every version of one judge, the newest first, to its kept file.

    A person's labels under the newest version that has any replace theirs on the same transcript.
    """
    newest = versions[0][0]
    before = {kept.key: kept for kept in read_kept(project.root, newest)}
    answers: dict[tuple[str, str, str], dict[str, set[str]]] = collections.defaultdict(dict)
    conversations = {}
    for spec, labels in reversed(versions):
        said = collections.defaultdict(set)
        for label in labels:
            said[label.item, label.by].add(label.people)
            conversations[label.item] = label.conversation
        for (item, by), words in said.items():
            answers[item, spec.scope, scale_of(spec)][by] = words

    wanted = {key[:2] for key in answers if key not in before or before[key].transcript.is_masked}
    transcripts = _find_transcripts(project, [spec for spec, _ in versions], wanted)
    after = dict(before)
    for key, by_person in answers.items():
        item, scope, scale = key
        old = before.get(key)
        transcript = transcripts.get((item, scope)) or (old.transcript if old else None)
        if transcript is None:
            continue
        others = {pair for pair in (old.answers if old else ()) if pair[0] not in by_person}
        after[key] = Kept(
            item=item,
            conversation=old.conversation if old else conversations[item],
            scale=scale,
            answers=frozenset(others | {(by, x) for by in by_person for x in by_person[by]}),
            transcript=transcript,
        )
    masker = Masker(read_config(project.root).redact)
    entries = [attrs.evolve(x, transcript=x.transcript.masked(masker)) for x in after.values()]
    path = kept_path(project.root, newest.criterion)
    if entries:
        write_kept(path, entries)
    return Keeping(
        path=str(path),
        n_transcripts=len(entries),
        n_new=len(after) - len(before),
        n_masked=sum(kept.transcript.is_masked for kept in entries),
        n_lost=len(answers.keys() - after.keys()),
    )


def _find_transcripts(
    project: Project, versions: Iterable[EvaluatorSpec], wanted: set[tuple[str, str]]
) -> dict[tuple[str, str], Transcript]:
    """By item and scope, each masked as its own run asks.

    Labels from release 0.1.0, or from another checkout, have theirs only in the stored runs.
    """
    found = {}
    if (project.store / FILE_NAME).exists():
        with LabelStore(project.store) as store, store.explaining():
            for key, data in store.transcripts(wanted).items():
                found[key] = read_transcript(data).masked(Masker(data["redact"]))
    by_fingerprint = {spec.fingerprint: spec for spec in versions}
    for info, suites in project.runs():
        if not wanted - found.keys():
            break
        judges = by_fingerprint.keys() & {spec.fingerprint for spec in evaluators_of(suites)}
        if not judges:
            continue
        masker = Masker(info.redact)
        for arm in project.load(info.id).arms():
            for _, transcript, _ in (x for f in judges for x in judged_in(arm, by_fingerprint[f])):
                key = transcript.item, transcript.scope
                if key in wanted and key not in found:
                    found[key] = transcript.masked(masker)
    return found
