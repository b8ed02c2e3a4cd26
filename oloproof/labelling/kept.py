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
from oloproof.labelling.given import GivenLabels, evaluators_of
from oloproof.labelling.samples import masked, read_transcript, write_transcript
from oloproof.model.case import Case, Judgment, Recording
from oloproof.model.errors import DatasetError, SystemContractError, describe
from oloproof.model.spec import EvaluatorSpec, answer_of, can_give, choices, share
from oloproof.model.validation import Keeping, Label, Validation
from oloproof.model.words import count
from oloproof.privacy import Masker, mask_keys
from oloproof.reports.files import write_whole
from oloproof.store.labels import FILE_NAME, LabelStore, read_validations
from oloproof.store.project import Project, read_config

FOLDER = "oloproof-labels"
SCHEMA = "oloproof.labels/v1"
_LARGEST_FILE = 200_000_000  # bytes
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, RecursionError, SystemContractError)
_DIGEST = re.compile(r"[0-9a-f]{16}")

_Key = tuple[str, str, str]
"""A transcript's item, with the scope and the scale on which it was labelled."""
JudgeAll = Callable[[list[tuple[Case, Recording, Any]]], Sequence[Judgment]]
"""Gives a judgment for each case, recording and turn; for a pair, the last is the baseline's."""


@attrs.frozen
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
    def key(self) -> _Key:
        return self.item, self.transcript.scope, self.scale

    @property
    def for_reading(self) -> bool:
        """Whether it is in the third that a rubric may be tuned on. Turns stay together."""
        return int(self.conversation, 16) % 3 == 0

    def fits(self, judge: EvaluatorSpec) -> bool:
        return self.transcript.scope == judge.scope and self.scale == _scale_of(judge)


def _scale_of(judge: EvaluatorSpec) -> str:
    return choices(attrs.evolve(judge, labels=tuple(sorted(judge.labels))))


def kept_path(root: Path, criterion: str) -> Path:
    name = re.sub(r"[^\w .-]", lambda match: f"%{ord(match[0]):02X}", criterion)
    return root / FOLDER / f"{name[:120]}.jsonl"


def read_kept(root: Path, judge: EvaluatorSpec) -> list[Kept]:
    """Every transcript kept under the criterion. One that two branches added counts once."""
    path = kept_path(root, judge.criterion)
    if not path.exists():
        return []
    found: dict[_Key, Kept] = {}
    for number, text in enumerate(read_text(path, DatasetError, _LARGEST_FILE).split("\n"), 1):
        if not text.strip():
            continue
        kept = attrs.evolve(_read_line(text, f"{path}:{number}", judge), line=number)
        first = found.setdefault(kept.key, kept)
        found[kept.key] = attrs.evolve(first, answers=first.answers | kept.answers)
    return list(found.values())


def _read_line(text: str, where: str, judge: EvaluatorSpec) -> Kept:
    try:
        kept = _from_data(json.loads(text))
    except _DAMAGE as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else describe(error)
        raise DatasetError(
            f"{where}: the line is damaged, or a merge conflict marker ({problem:.200}); restore "
            "it, or delete it"
        ) from None
    for _, answer in sorted(kept.answers):
        if kept.fits(judge) and not can_give(judge, answer):
            allowed = "candidate or baseline or tie" if judge.scope == "pair" else choices(judge)
            raise DatasetError(f'{where}: the label is "{answer:.60}"; give {allowed}')
    return kept


def _from_data(data: dict[str, Any]) -> Kept:
    if data["schema"] != SCHEMA:
        raise ValueError(f"its schema is not {SCHEMA}, so pytest-oloproof may need an upgrade")
    answers = frozenset((label["by"], label["answer"]) for label in data["labels"])
    texts = [data["scale"], *(text for answer in answers for text in answer)]
    if not answers or not all(isinstance(text, str) for text in texts):
        raise ValueError('"labels" must list a "by" and an "answer", both as text')
    if not _DIGEST.fullmatch(data["item"]) or not _DIGEST.fullmatch(data["conversation"]):
        raise ValueError('"item" and "conversation" must be digests')
    return Kept(data["item"], data["conversation"], data["scale"], answers, read_transcript(data))


def write_kept(path: Path, entries: Iterable[Kept]) -> None:
    """Lines are in the order of their digests, and git is told to keep both sides of a merge."""
    lines = [_line(kept) for kept in sorted(entries, key=lambda kept: kept.key)]
    # A lone surrogate becomes the JSON escape that stands for it.
    write_whole(path, "".join(lines).encode(errors="backslashreplace"))
    if not (attributes := path.with_name(".gitattributes")).exists():
        write_whole(attributes, b"*.jsonl merge=union\n")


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
    labels = []
    gaps: collections.Counter[str] = collections.Counter()
    errors = []
    for kept in entries:
        verdict = ""
        if not kept.fits(spec):
            gaps["labelled on another scale or scope (left out)"] += 1
            continue
        if not kept.transcript.is_masked:
            verdict = answer_of(spec, judgments[kept.item]) or ""
            if not (verdict or kept.for_reading):
                errors.append(judgments[kept.item].error or "NOT_APPLICABLE")
        elif any(share(spec, answer) < 0.5 for _, answer in kept.answers):
            # A masked transcript is no longer what was said, so no judge can be asked about it.
            # But the failures that masking hides may be a kind of their own, such as leaks.
            gaps["masked by redact that people failed (counted against it)"] += 1
        else:
            gaps["masked by redact that people passed (left out)"] += 1
            continue
        labels += [
            Label(item=kept.item, conversation=kept.conversation, by=who, judge=verdict, people=x)
            for who, x in sorted(kept.answers)
        ]
    if errors:
        first = errors[0].partition("\n")[0]
        gaps[f"with no verdict (counted against it), as in: {first:.200}"] = len(errors)
    record = make_record(spec, labels, {x.item for x in entries if x.for_reading}, by=by)
    total = count(gaps.total(), "kept transcript")
    parts = "; ".join(f"{number:,} {what}" for what, number in gaps.items())
    left_out = f'"{spec.criterion}" could not be measured on {total}: {parts}.'
    return attrs.evolve(record, left_out=left_out if gaps else "")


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
    given: GivenLabels, versions: Sequence[EvaluatorSpec], borrowed: Iterable[Label] = ()
) -> tuple[list[Kept], Keeping]:
    """What the kept file would hold with the labels on a judge's versions. This writes nothing.

    `versions` has the newest first, and that one also takes the `borrowed` labels. A person's
    labels under the newest version that has any replace theirs on the same transcript.
    """
    root = given.project.root
    before = {kept.key: kept for kept in read_kept(root, versions[0])}
    filed = {(kept.item, by) for kept in before.values() for by, _ in kept.answers}
    said: dict[tuple[_Key, str], list[Label]] = {}
    for spec in reversed(versions):
        # A record's copy of a label never overwrites the kept file's own.
        committed = [x for x in given.committed(spec) if (x.item, x.by) not in filed]
        own = collections.defaultdict(list)
        taken = borrowed if spec is versions[0] else ()
        for label in (*committed, *given.in_store(spec), *taken):
            own[(label.item, spec.scope, _scale_of(spec)), label.by].append(label)
        said.update(own)
    keys = {key for key, _ in said}
    wanted = {key[:2] for key in keys if key not in before or before[key].transcript.is_masked}
    transcripts = _find_transcripts(given.project, versions, wanted)
    after = dict(before)
    for (key, by), labels in said.items():
        item, scope, scale = key
        old = after.get(key)
        if transcript := transcripts.get((item, scope)) or (old and old.transcript):
            kept = old or Kept(item, labels[-1].conversation, scale, frozenset(), transcript)
            answers = {x for x in kept.answers if x[0] != by} | {(by, x.people) for x in labels}
            after[key] = attrs.evolve(kept, answers=frozenset(answers), transcript=transcript)
    masker = Masker(read_config(root).redact)
    entries = [attrs.evolve(x, transcript=masked(x.transcript, masker)) for x in after.values()]
    return entries, Keeping(
        path=str(kept_path(root, versions[0].criterion)),
        n_transcripts=len(entries),
        n_new=len(after) - len(before),
        n_masked=sum(kept.transcript.is_masked for kept in entries),
        n_lost=len(keys - after.keys()),
    )


def _find_transcripts(
    project: Project, versions: Sequence[EvaluatorSpec], wanted: set[tuple[str, str]]
) -> dict[tuple[str, str], Transcript]:
    """The wanted transcripts by item and scope, each masked as its own run asks.

    Labels from release 0.1.0, or from another checkout, have theirs only in the stored runs.
    """
    found = {}
    if (project.store / FILE_NAME).exists():
        with LabelStore(project.store) as store, store.explaining():
            for key, data in store.transcripts(wanted).items():
                found[key] = masked(read_transcript(data), Masker(data["redact"]))
    for info, suites in project.runs():
        if wanted <= found.keys():
            break
        used = {spec.fingerprint for spec in evaluators_of(suites)}
        judges = [spec for spec in versions if spec.fingerprint in used]
        masker = Masker(info.redact)
        for arm in project.load(info.id).arms() if judges else ():
            for verdict in (one for judge in judges for one in judged_in(arm, judge)):
                key = verdict.item, verdict.transcript.scope
                if key in wanted and key not in found:
                    found[key] = masked(verdict.transcript, masker)
    return found
