"""People's labels, and the questions that they answer."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

import attrs

from oloproof.model.codec import from_data, to_json
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Label
from oloproof.store.database import Database

FILE_NAME = "labels.sqlite"

_MIGRATIONS = [
    [
        "CREATE TABLE judges (fingerprint TEXT PRIMARY KEY, spec TEXT)",
        "CREATE TABLE questions (id TEXT PRIMARY KEY, fingerprint TEXT, item TEXT,"
        " conversation TEXT, verdict TEXT, place TEXT)",
        "CREATE INDEX questions_by_item ON questions (fingerprint, item)",
        "CREATE TABLE labels (question TEXT, labeller TEXT, answer TEXT,"
        " given_at TEXT DEFAULT CURRENT_TIMESTAMP, PRIMARY KEY (question, labeller, answer))",
    ]
]


@attrs.frozen
class Question:
    """Something drawn for labelling. It holds what a label needs, so the run may be gone."""

    id: str
    fingerprint: str
    item: str
    conversation: str
    verdict: str
    place: str


class LabelStore(Database):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder / FILE_NAME, _MIGRATIONS)

    def ask(self, judge: EvaluatorSpec, questions: Iterable[Question]) -> None:
        with self.transaction() as connection:
            connection.execute(
                "INSERT OR IGNORE INTO judges VALUES (?, ?)", (judge.fingerprint, to_json(judge))
            )
            connection.executemany(
                "INSERT OR IGNORE INTO questions VALUES (?, ?, ?, ?, ?, ?)",
                map(attrs.astuple, questions),
            )

    def judges(self) -> list[EvaluatorSpec]:
        """The one most lately sampled comes first."""
        with self.explaining():
            rows = self.read("SELECT spec FROM judges ORDER BY rowid DESC")
            return [from_data(json.loads(spec), EvaluatorSpec) for (spec,) in rows]

    def asked(self) -> dict[str, EvaluatorSpec]:
        """Each question's id, with its judge."""
        judges = {judge.fingerprint: judge for judge in self.judges()}
        return {id_: judges[f] for id_, f in self.read("SELECT id, fingerprint FROM questions")}

    def add(self, answers: dict[str, str], by: str, *, replace: bool) -> tuple[int, int]:
        """Store all or none. Counts the new ones, and those unlike this person's earlier ones."""
        others = (
            "FROM labels WHERE labeller = ?2 AND answer != ?3 AND question IN (SELECT id FROM "
            "questions WHERE (fingerprint, item) = "
            "(SELECT fingerprint, item FROM questions WHERE id = ?1))"
        )
        new = changed = 0
        with self.transaction() as connection:
            for question, answer in answers.items():
                row = question, by, answer
                changed += connection.execute(f"SELECT count(*) > 0 {others}", row).fetchone()[0]
                if replace:
                    connection.execute(f"DELETE {others}", row)
                new += connection.execute(
                    "INSERT OR IGNORE INTO labels (question, labeller, answer) VALUES (?, ?, ?)",
                    row,
                ).rowcount
        return new, changed

    def labels(self, fingerprint: str) -> list[Label]:
        rows = self.read(
            "SELECT item, conversation, labeller, verdict, answer, place FROM labels JOIN "
            "questions ON id = question WHERE fingerprint = ? ORDER BY labels.rowid",
            fingerprint,
        )
        names = attrs.fields_dict(Label)
        return [Label(**dict(zip(names, row, strict=True))) for row in rows]
