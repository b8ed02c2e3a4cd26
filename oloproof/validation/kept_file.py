"""oloproof-labels/CRITERION.jsonl: labelled transcripts, one a line, for the user to commit."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from oloproof.model.answers import can_give, choices
from oloproof.model.errors import DatasetError, StoreError, SystemContractError, describe
from oloproof.model.files import read_text
from oloproof.model.secrets import mask_keys
from oloproof.model.spec import EvaluatorSpec
from oloproof.validation.transcripts import Transcript, read_transcript, write_transcript

FOLDER = "oloproof-labels"
SCHEMA = "oloproof.labels/v1"
_LARGEST_FILE = 200_000_000  # bytes
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, RecursionError, SystemContractError)
_CONFLICT_MARKERS = ("<<<<<<<", "=======", ">>>>>>>", "|||||||")
_DIGEST = re.compile(r"[0-9a-f]{16}")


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
        """A third of the conversations are. Their turns stay together, since they are alike."""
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
