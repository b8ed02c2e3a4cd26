"""People's labels on disk.

The label store is private to a checkout, and holds what was asked and answered there. Validation
records are small JSON files that are committed, so that every checkout has the same labels.
"""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from oloproof.files import read_text
from oloproof.model.codec import from_data, from_json, to_data, to_json
from oloproof.model.errors import SetupError, StoreError, describe
from oloproof.model.spec import GOOD_OR_BAD, EvaluatorSpec
from oloproof.model.validation import Audit, Label, Validation
from oloproof.store.database import Database

FILE_NAME = "labels.sqlite"
FOLDER = "oloproof-validations"
SCHEMA = "oloproof.validation/v1"

_MIGRATIONS = [
    [
        "CREATE TABLE judges (fingerprint TEXT PRIMARY KEY, spec TEXT)",
        "CREATE TABLE questions (id TEXT PRIMARY KEY, fingerprint TEXT, item TEXT,"
        " conversation TEXT, verdict TEXT, place TEXT)",
        "CREATE INDEX questions_by_item ON questions (fingerprint, item)",
        "CREATE TABLE labels (question TEXT, labeller TEXT, answer TEXT,"
        " given_at TEXT DEFAULT CURRENT_TIMESTAMP, PRIMARY KEY (question, labeller, answer))",
    ],
    [
        "CREATE TABLE samples (fingerprint TEXT, arm TEXT, seed TEXT, run TEXT, verdicts INTEGER,"
        " size INTEGER, audit TEXT, PRIMARY KEY (fingerprint, arm, seed))",
        "CREATE TABLE transcripts (item TEXT, scope TEXT, data TEXT, PRIMARY KEY (item, scope))",
    ],
    # Version 3 has notes, and good-or-bad labels, whose questions belong to no judge.
    [
        "ALTER TABLE labels ADD COLUMN note TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE labels ADD COLUMN note_turn INTEGER",
        "ALTER TABLE questions ADD COLUMN case_id TEXT",
    ],
]
_SAME_ITEM = (
    "labeller = ?2 AND question IN (SELECT id FROM questions WHERE (fingerprint, item) = "
    "(SELECT fingerprint, item FROM questions WHERE id = ?1))"
)
"""One person's labels on the transcript of a question, in whichever run they gave them."""
_CASE_IN_PLACE = re.compile(r"\S* ?(.*?)(?: \(repeat \d+\))?(?: turn \d+)?\Z", re.DOTALL)
"""Before version 3, a question named its case only as part of its place."""


@attrs.frozen
class Question:
    """Something drawn for labelling. It holds what a label needs, so the run may be gone."""

    id: str
    fingerprint: str
    item: str
    conversation: str
    verdict: str
    place: str
    case_id: str


@attrs.frozen
class Answer:
    """What a person says of one question."""

    label: str
    note: str | None = None
    """None leaves in place whatever note they gave before."""
    note_turn: int | None = None


@attrs.frozen(kw_only=True)
class StoredLabel:
    """A label with its note. Its text is as it was stored, so mask it before it is shown."""

    judge: EvaluatorSpec
    """`GOOD_OR_BAD` where the label was given on no criterion."""
    item: str
    conversation: str
    case_id: str
    place: str
    by: str
    answer: str
    note: str
    note_turn: int | None
    """The turn that the note is about, unless it is about all that was labelled."""
    verdict: str
    """The judge's answer, which is empty for a good-or-bad label."""


class LabelStore(Database):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder / FILE_NAME, _MIGRATIONS)

    def ask(
        self,
        judge: EvaluatorSpec,
        run_id: str,
        questions: Iterable[Question],
        samples: Iterable[Audit],
        transcripts: Mapping[str, Any],
    ) -> None:
        """Remember what was drawn. A sample never replaces a larger one of the same run."""
        with self.transaction() as connection:
            if judge.is_judge:
                row = judge.fingerprint, to_json(judge)
                connection.execute("INSERT OR IGNORE INTO judges VALUES (?, ?)", row)
            connection.executemany(
                "INSERT OR IGNORE INTO questions VALUES (?, ?, ?, ?, ?, ?, ?)",
                map(attrs.astuple, questions),
            )
            connection.executemany(
                "INSERT OR IGNORE INTO transcripts VALUES (?, ?, ?)",
                ((item, judge.scope, json.dumps(data)) for item, data in transcripts.items()),
            )
            for sample in samples:
                key = judge.fingerprint, sample.arm, str(sample.seed)
                extent = sample.n_verdicts, len(sample.draws)
                connection.execute(
                    "DELETE FROM samples WHERE (fingerprint, arm, seed) = (?, ?, ?)"
                    " AND (verdicts, size) <= (?, ?)",
                    (*key, *extent),
                )
                connection.execute(
                    "INSERT OR IGNORE INTO samples VALUES (?, ?, ?, ?, ?, ?, ?)",
                    (*key, run_id, *extent, to_json(sample)),
                )

    def samples(self, fingerprint: str) -> list[tuple[Audit, set[str]]]:
        """Each sample, oldest first, with the items that were labelled as part of its run."""
        labelled = collections.defaultdict(set)
        for question, item in self.read(
            "SELECT id, item FROM labels JOIN questions ON id = question WHERE fingerprint = ?",
            fingerprint,
        ):
            labelled[question.rpartition("-")[0]].add(item)
        rows = self.read(
            "SELECT audit, run FROM samples WHERE fingerprint = ? ORDER BY rowid", fingerprint
        )
        with self.explaining():
            return [(from_json(audit, Audit), labelled[run]) for audit, run in rows]

    def transcripts(self, wanted: Iterable[tuple[str, str]]) -> dict[tuple[str, str], Any]:
        """Those that were drawn here, by item and scope."""
        query = "SELECT data FROM transcripts WHERE item = ? AND scope = ?"
        with self.explaining():
            return {key: json.loads(data) for key in wanted for (data,) in self.read(query, *key)}

    def patterns(self) -> list[str]:
        """The patterns of `redact:` that came with the transcripts."""
        query = "SELECT DISTINCT value FROM transcripts, json_each(data, '$.redact')"
        return [pattern for (pattern,) in self.read(query)]

    def judges(self) -> list[EvaluatorSpec]:
        """Newest first, by when each was first sampled."""
        return self.records(EvaluatorSpec, "SELECT spec FROM judges ORDER BY rowid DESC")

    def _by_fingerprint(self) -> dict[str, EvaluatorSpec]:
        return {judge.fingerprint: judge for judge in (*self.judges(), GOOD_OR_BAD)}

    def asked(self) -> dict[str, tuple[EvaluatorSpec, str]]:
        """Each question's id, with its judge and its item."""
        rows = self.read("SELECT id, fingerprint, item FROM questions")
        judges = self._by_fingerprint()
        return {id_: (judges[fingerprint], item) for id_, fingerprint, item in rows}

    def add(self, answers: Mapping[str, Answer], by: str, *, replace: bool) -> tuple[int, int]:
        """Store all or none. Counts the new ones, and those unlike this person's earlier ones."""
        others = f"FROM labels WHERE answer != ?3 AND {_SAME_ITEM}"
        earlier_note = f"SELECT note, note_turn FROM labels WHERE {_SAME_ITEM}"
        new = 0
        changed = 0
        with self.transaction() as connection:
            for question, answer in answers.items():
                row = question, by, answer.label
                note = answer.note, answer.note_turn
                if answer.note is None:
                    note = connection.execute(earlier_note, row[:2]).fetchone() or ("", None)
                changed += connection.execute(f"SELECT count(*) > 0 {others}", row).fetchone()[0]
                if replace:
                    connection.execute(f"DELETE {others}", row)
                new += connection.execute(
                    "INSERT OR IGNORE INTO labels (question, labeller, answer) VALUES (?, ?, ?)",
                    row,
                ).rowcount
                connection.execute(
                    f"UPDATE labels SET note = ?3, note_turn = ?4 WHERE {_SAME_ITEM}",
                    (question, by, *note),
                )
        return new, changed

    def withdraw(self, question: str, by: str) -> None:
        """Take back what one person said of a question's transcript."""
        self.write(f"DELETE FROM labels WHERE {_SAME_ITEM}", question, by)

    def listed(self) -> list[StoredLabel]:
        """Every label with its note, oldest first. One that was given again is listed once."""
        rows = self.read(
            "SELECT fingerprint, item, conversation, case_id, place, labeller, answer, note, "
            "note_turn, verdict FROM labels JOIN questions ON id = question "
            "GROUP BY fingerprint, item, labeller, answer ORDER BY min(labels.rowid)"
        )
        judges = self._by_fingerprint()
        found = []
        for row in rows:
            fields = dict(zip(attrs.fields_dict(StoredLabel), row, strict=True))
            fields["judge"] = judges[fields["judge"]]
            if fields["case_id"] is None:
                fields["case_id"] = _CASE_IN_PLACE.sub(r"\1", fields["place"], count=1)
            found.append(StoredLabel(**fields))
        return found

    def labels(self, fingerprint: str) -> list[Label]:
        rows = self.read(
            "SELECT item, conversation, labeller, verdict, answer, place FROM labels JOIN "
            "questions ON id = question WHERE fingerprint = ? ORDER BY labels.rowid",
            fingerprint,
        )
        names = attrs.fields_dict(Label)
        return [Label(**dict(zip(names, row, strict=True))) for row in rows]


def read_validations(root: Path) -> list[Validation]:
    """Every committed record in a project."""
    return [_read(path) for path in sorted((root / FOLDER).glob("*.json"))]


def _read(path: Path) -> Validation:
    try:
        data = json.loads(read_text(path, SetupError, 10_000_000))
        if data.get("schema") != SCHEMA:
            raise SetupError(
                f"{path}: its schema is {data.get('schema')!r} and this release reads {SCHEMA}; "
                "upgrade pytest-oloproof, or move the file away"
            )
        record = from_data(data, Validation)
        for pattern in (pattern for patterns in record.metrics.values() for pattern in patterns):
            values = [value for pair in pattern.pairs for value in pair]
            if pattern.count < 1 or not values or not all(0 <= value <= 1 for value in values):
                raise ValueError("a count or a value is out of range")
        if any(record.metrics.values()) and not record.labels:
            raise ValueError("it has counts and none of the labels behind them")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise SetupError(
            f"{path}: the validation record is damaged ({describe(error)}); restore it, or "
            "delete it and validate the judge again"
        ) from None
    return record


def write_validation(root: Path, record: Validation) -> Path:
    """One file for each version of a judge, replaced when that version is validated again."""
    name = re.sub(r"[^\w-]", "_", record.criterion)[:80]
    path = root / FOLDER / f"{name}-{record.fingerprint[:12]}.json"
    try:
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".part")
        draft.write_text(_text({"schema": SCHEMA, **to_data(record)}), encoding="utf-8")
        return draft.replace(path)
    except OSError as error:
        raise StoreError(f"{path}: cannot be written: {error.strerror}") from None


def _text(data: dict[str, Any]) -> str:
    """JSON with a line for each key, label and audit, so that a review shows what was added."""
    data.setdefault("labels", [])
    entries = []
    for key, value in data.items():
        text = json.dumps(value)
        if key in ("labels", "reading", "audits"):
            text = "[" + ",".join(f"\n  {json.dumps(entry)}" for entry in value) + "\n ]"
        entries.append(f" {json.dumps(key)}: {text}")
    return "{\n" + ",\n".join(entries) + "\n}\n"
