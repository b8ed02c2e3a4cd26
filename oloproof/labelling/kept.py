"""Labels that outlive a judge: keep them with their transcripts, and measure the next on them.

They are in oloproof-labels/CRITERION.jsonl, one transcript a line, for the user to commit.
"""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from oloproof.calibration.labels import Transcript, judged_in
from oloproof.calibration.trust import make_record
from oloproof.files import read_text
from oloproof.labelling.samples import evaluators_of, masked, read_transcript, write_transcript
from oloproof.model.answers import answer_of, can_give, choices, share
from oloproof.model.case import Case, Judgment, Recording
from oloproof.model.errors import DatasetError, StoreError, SystemContractError, describe
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Keeping, Label, Validation
from oloproof.model.words import count
from oloproof.privacy import Masker, mask_keys
from oloproof.store.labels import FILE_NAME, LabelStore, read_validations
from oloproof.store.project import Project, read_config

FOLDER = "oloproof-labels"
SCHEMA = "oloproof.labels/v1"
_LARGEST_FILE = 200_000_000  # bytes
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, RecursionError, SystemContractError)
_CONFLICT_MARKERS = ("<<<<<<<", "=======", ">>>>>>>", "|||||||")
_DIGEST = re.compile(r"[0-9a-f]{16}")

JudgeAll = Callable[[list[tuple[Case, Recording, Any]]], Sequence[Judgment]]
"""Gives a judgment for each case, recording and turn; for a pair, the last is the baseline's."""


@attrs.frozen(kw_only=True)
class Kept:
    """One transcript with what people said of it."""

    item: str
    conversation: str
    """Both digests are of the original, so they outlast masking."""
    scale: str
    """The answers that people could give. A label means nothing on another scale."""
    answers: frozenset[tuple[str, str]]
    """Who said what."""
    transcript: Transcript
    line: int = attrs.field(default=0, eq=False)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.item, self.transcript.scope, self.scale

    @property
    def for_reading(self) -> bool:
        """Whether it is in the third that a rubric may be tuned on. Turns stay together."""
        return int(self.conversation, 16) % 3 == 0

    def fits(self, judge: EvaluatorSpec) -> bool:
        return self.transcript.scope == judge.scope and self.scale == scale_of(judge)


def scale_of(judge: EvaluatorSpec) -> str:
    return choices(attrs.evolve(judge, labels=tuple(sorted(judge.labels))))


def kept_path(root: Path, criterion: str) -> Path:
    name = re.sub(r"[^\w .-]", lambda match: f"%{ord(match[0]):02X}", criterion)
    return root / FOLDER / f"{name[:120]}.jsonl"


def read_kept(root: Path, judge: EvaluatorSpec) -> list[Kept]:
    """Every transcript kept under the criterion. One that two branches added counts once."""
    path = kept_path(root, judge.criterion)
    if not path.exists():
        return []
    found: dict[tuple[str, str, str], Kept] = {}
    for number, text in enumerate(read_text(path, DatasetError, _LARGEST_FILE).split("\n"), 1):
        if not text.strip():
            continue
        kept = attrs.evolve(_read_line(text, f"{path}:{number}", judge), line=number)
        first = found.setdefault(kept.key, kept)
        found[kept.key] = attrs.evolve(first, answers=first.answers | kept.answers)
    return list(found.values())


def _read_line(text: str, where: str, judge: EvaluatorSpec) -> Kept:
    if text.startswith(_CONFLICT_MARKERS):
        raise DatasetError(
            f"{where}: this is a merge conflict marker; delete the markers and keep the lines of "
            "both sides"
        )
    try:
        data = json.loads(text)
        if data["schema"] != SCHEMA:
            raise DatasetError(
                f"{where}: its schema is {data['schema']!r:.60} and this release reads {SCHEMA}; "
                "upgrade pytest-oloproof, or delete the line"
            )
        kept = _from_data(data)
    except _DAMAGE as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else describe(error)
        raise DatasetError(
            f"{where}: the kept label is damaged ({problem:.200}); restore the line, or delete it"
        ) from None
    for _, answer in sorted(kept.answers):
        if kept.fits(judge) and not can_give(judge, answer):
            allowed = "candidate or baseline or tie" if judge.scope == "pair" else choices(judge)
            raise DatasetError(f'{where}: the label is "{answer:.60}"; give {allowed}')
    return kept


def _from_data(data: dict[str, Any]) -> Kept:
    answers = frozenset((label["by"], label["answer"]) for label in data["labels"])
    texts = [data["scale"], *(text for answer in answers for text in answer)]
    if not answers or not all(isinstance(text, str) for text in texts):
        raise ValueError('"labels" must list a "by" and an "answer", both as text')
    if not _DIGEST.fullmatch(data["item"]) or not _DIGEST.fullmatch(data["conversation"]):
        raise ValueError('"item" and "conversation" must be digests')
    return Kept(
        item=data["item"],
        conversation=data["conversation"],
        scale=data["scale"],
        answers=answers,
        transcript=read_transcript(data),
    )


def write_kept(path: Path, entries: Iterable[Kept]) -> None:
    """Lines are in the order of their digests, and git is told to keep both sides of a merge."""
    lines = [_line(kept) for kept in sorted(entries, key=lambda kept: kept.key)]
    try:
        path.parent.mkdir(exist_ok=True)
        attributes = path.with_name(".gitattributes")
        if not attributes.exists():
            attributes.write_text("*.jsonl merge=union\n", encoding="utf-8")
        draft = path.with_suffix(".part")
        # A lone surrogate becomes the JSON escape that stands for it.
        draft.write_text("".join(lines), "utf-8", "backslashreplace", newline="\n")
        draft.replace(path)
    except OSError as error:
        raise StoreError(f"{path}: cannot be written: {error.strerror}") from None


def _line(kept: Kept) -> str:
    data = {
        "item": kept.item,
        "labels": [{"by": by, "answer": answer} for by, answer in sorted(kept.answers)],
        "for_reading": kept.for_reading,
        **write_transcript(kept.transcript),
        "conversation": kept.conversation,
        "scale": kept.scale,
        "schema": SCHEMA,
    }
    return mask_keys(json.dumps(data, ensure_ascii=False)) + "\n"


def will_measure(root: Path, spec: EvaluatorSpec) -> bool:
    """Whether this is a judge with no record of its own, whose criterion has kept labels."""
    if not spec.is_judge or not kept_path(root, spec.criterion).exists():
        return False
    return not any(spec.matches(record.fingerprint) for record in read_validations(root))


def measure_kept(root: Path, spec: EvaluatorSpec, judge_all: JudgeAll) -> Validation | None:
    """Measure a judge that has no record on the kept transcripts, if its criterion has any."""
    entries = read_kept(root, spec) if will_measure(root, spec) else []
    if not entries:
        return None
    usable = [kept for kept in entries if kept.fits(spec) and not kept.transcript.is_masked]
    transcripts = (kept.transcript for kept in usable)
    questions = [(x.case, x.recording, x.baseline or x.turn) for x in transcripts]
    judgments = zip(usable, judge_all(questions) if usable else (), strict=True)
    return record_of(spec, entries, {kept.item: x for kept, x in judgments}, by="kept labels")


def record_of(
    spec: EvaluatorSpec, entries: Sequence[Kept], judgments: Mapping[str, Judgment], *, by: str
) -> Validation:
    """A judge's record, from its judgment on each kept transcript that fits it and is whole."""
    fitting = [kept for kept in entries if kept.fits(spec)]
    usable = [kept for kept in fitting if not kept.transcript.is_masked]
    verdicts = {kept.item: answer_of(spec, judgments[kept.item]) or "" for kept in usable}
    failures = [
        judgments[kept.item].error or "NOT_APPLICABLE"
        for kept in usable
        if not verdicts[kept.item] and not kept.for_reading
    ]
    # A masked transcript is no longer what was said, so no judge can be asked about it. But the
    # failures that masking hides may be a kind of their own, such as leaks. So each of those counts
    # as one that the judge missed.
    hidden = [kept for kept in fitting if kept.transcript.is_masked]
    hidden_failures = [
        kept for kept in hidden if any(share(spec, x) < 0.5 for _, x in kept.answers)
    ]
    labels: list[Label] = []
    reading: list[Label] = []
    for kept in (*usable, *hidden_failures):
        verdict = verdicts.get(kept.item, "")
        target = reading if kept.for_reading else labels
        target.extend(
            Label(item=kept.item, conversation=kept.conversation, by=who, judge=verdict, people=x)
            for who, x in sorted(kept.answers)
        )
    first = failures[0].partition("\n")[0] if failures else ""
    gaps = {
        "labelled on another scale or scope (left out)": len(entries) - len(fitting),
        "masked by redact that people failed (counted against it)": len(hidden_failures),
        "masked by redact that people passed (left out)": len(hidden) - len(hidden_failures),
        f"with no verdict (counted against it), as in: {first:.200}": len(failures),
    }
    record = make_record(spec, labels, reading, by=by)
    return attrs.evolve(record, left_out=_in_words(spec, gaps))


def _in_words(spec: EvaluatorSpec, gaps: dict[str, int]) -> str:
    if not any(gaps.values()):
        return ""
    total = count(sum(gaps.values()), "kept transcript")
    parts = "; ".join(f"{number:,} {what}" for what, number in gaps.items() if number)
    return f'"{spec.criterion}" could not be measured on {total}: {parts}.'


def measured_in_a_run(project: Project, spec: EvaluatorSpec) -> Validation | None:
    """The newest stored run's measurement of this judge on the kept labels."""
    if not kept_path(project.root, spec.criterion).exists():
        return None
    for info, suites in project.runs():
        if any(spec.matches(other.fingerprint) for other in evaluators_of(suites)):
            records = project.load(info.id).validations
            return next((x for x in records if spec.matches(x.fingerprint)), None)
    return None


def gather(
    project: Project, versions: Sequence[tuple[EvaluatorSpec, list[Label]]]
) -> tuple[list[Kept], Keeping]:
    """What the kept file would hold with these labels added. This writes nothing.

    `versions` are those of one judge, the newest first, each with its labels.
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
    entries = [attrs.evolve(x, transcript=masked(x.transcript, masker)) for x in after.values()]
    path = kept_path(project.root, newest.criterion)
    return entries, Keeping(
        path=str(path),
        n_transcripts=len(entries),
        n_new=len(after) - len(before),
        n_masked=sum(kept.transcript.is_masked for kept in entries),
        n_lost=len(answers.keys() - after.keys()),
    )


def _find_transcripts(
    project: Project, versions: Iterable[EvaluatorSpec], wanted: set[tuple[str, str]]
) -> dict[tuple[str, str], Transcript]:
    """The wanted transcripts by item and scope, each masked as its own run asks.

    Labels from release 0.1.0, or from another checkout, have theirs only in the stored runs.
    """
    found = {}
    if (project.store / FILE_NAME).exists():
        with LabelStore(project.store) as store, store.explaining():
            for key, data in store.transcripts(wanted).items():
                found[key] = masked(read_transcript(data), Masker(data["redact"]))
    by_fingerprint = {spec.fingerprint: spec for spec in versions}
    for info, suites in project.runs():
        if not wanted - found.keys():
            break
        judges = by_fingerprint.keys() & {spec.fingerprint for spec in evaluators_of(suites)}
        if not judges:
            continue
        masker = Masker(info.redact)
        for arm in project.load(info.id).arms():
            for verdict in (x for f in judges for x in judged_in(arm, by_fingerprint[f])):
                key = verdict.item, verdict.transcript.scope
                if key in wanted and key not in found:
                    found[key] = masked(verdict.transcript, masker)
    return found
