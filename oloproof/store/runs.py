"""The run store. A run's entries are appended as they arrive."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

import attrs
import filelock

from oloproof.model.case import Case
from oloproof.model.codec import from_json, to_json
from oloproof.model.entries import (
    Loaded,
    RunBuilder,
    describing_once,
    entry_json,
    follow_ups,
    read_entry,
)
from oloproof.model.errors import SetupError
from oloproof.model.run import Run, RunInfo, Suite
from oloproof.store.database import Database

FILE_NAME = "runs.sqlite"

_MIGRATIONS = [
    [
        "CREATE TABLE runs (seq INTEGER PRIMARY KEY, id TEXT UNIQUE, info TEXT, suites TEXT)",
        "CREATE TABLE cases (run INTEGER, suite INTEGER, data TEXT)",
        # An entry's id is its run's seq and then its position, which spares each write an index.
        "CREATE TABLE entries (id INTEGER PRIMARY KEY, data TEXT)",
        "CREATE INDEX cases_by_run ON cases (run)",
    ],
    # From version 2, entries have a type tag. Older ones are read as they are.
    [],
    # Version 3 has more types of entry, and knows which runs were blocked against a baseline.
    ["ALTER TABLE runs ADD COLUMN blocked INTEGER NOT NULL DEFAULT 0"],
]
_ANSWERS = """(data LIKE '{"type":"trial"%' OR data LIKE '{"suite"%')"""
_USAGE = """data LIKE '{"type":"usage"%'"""
_Heads = tuple[Suite, ...]
_MOST_ROWS = 500
_OF_RUN = "FROM entries WHERE id >= ?1 << 32 AND id < (?1 + 1) << 32"


class RunStore(Database):
    """Every run of a project. One object reads any of them, and appends to the one it claimed."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / FILE_NAME, _MIGRATIONS)
        self._seq = 0
        self._next = 0
        self._claim: filelock.BaseFileLock | None = None

    def list(self) -> Sequence[tuple[RunInfo, tuple[Suite, ...]]]:
        """Newest first. The suites come without their cases."""
        with self.explaining():
            rows = self.read("SELECT info, suites FROM runs ORDER BY seq DESC")
            return [(from_json(info, RunInfo), from_json(heads, _Heads)) for info, heads in rows]

    def blocked(self) -> set[str]:
        """The ids of the runs that were set against a baseline, and have not been allowed."""
        return {run_id for (run_id,) in self.read("SELECT id FROM runs WHERE blocked")}

    def set_blocked(self, run_id: str, blocked: bool) -> None:
        self.write("UPDATE runs SET blocked = ? WHERE id = ?", blocked, run_id)

    def progress(self, run_id: str) -> tuple[int, int]:
        """How many trials have an answer, of how many were planned."""
        ((seq, suites),) = self.read("SELECT seq, suites FROM runs WHERE id = ?", run_id)
        sizes = self.read("SELECT suite, count(*) FROM cases WHERE run = ? GROUP BY suite", seq)
        ((done,),) = self.read(f"SELECT count(*) {_OF_RUN} AND {_ANSWERS}", seq)
        return done, sum(size * len(json.loads(suites)[n]["systems"]) for n, size in sizes)

    def load(self, run_id: str) -> Run:
        with self.explaining():
            query = "SELECT seq, info, suites FROM runs WHERE id = ?"
            ((seq, info, heads),) = self.read(query, run_id)
            query = "SELECT data FROM cases WHERE run = ? AND suite = ? ORDER BY rowid"
            suites = tuple(
                attrs.evolve(head, cases=tuple(self.records(Case, query, seq, n)))
                for n, head in enumerate(from_json(heads, _Heads))
            )
            builder = RunBuilder(Run(info=from_json(info, RunInfo), suites=suites))
            rows = self.read(f"SELECT data {_OF_RUN} ORDER BY id", seq)
            builder.extend(read_entry(json.loads(data)) for (data,) in rows)
            return builder.build()

    def create(self, run: Run) -> None:
        """Store a run, whole or not at all, and make it the one that this object appends to."""
        heads = to_json([attrs.evolve(suite, cases=()) for suite in run.suites])
        loaded = [Loaded(run.files)] if run.files else []
        entries = describing_once([*loaded, *run.trials, *follow_ups(run)], set())
        with self.transaction() as connection:
            seq = connection.execute(
                "INSERT INTO runs (id, info, suites) VALUES (?, ?, ?)",
                (run.id, to_json(run.info), heads),
            ).lastrowid
            connection.executemany(
                "INSERT INTO cases VALUES (?, ?, ?)",
                ((seq, n, to_json(c)) for n, suite in enumerate(run.suites) for c in suite.cases),
            )
            connection.executemany(
                "INSERT INTO entries VALUES ((? << 32) + ?, ?)",
                ((seq, n, entry_json(entry)) for n, entry in enumerate(entries)),
            )
        self.claim(run.id)

    def claim(self, run_id: str) -> None:
        """Become the run's one writer, with a lock that ends with the process, however it ends."""
        ((self._seq,),) = self.read("SELECT seq FROM runs WHERE id = ?", run_id)
        lock = filelock.FileLock(self.path.with_name(f"{run_id}.lock"), thread_local=False)
        with self.explaining():
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise SetupError(f"{run_id} is still running in another process") from None
        self._claim = lock
        ((self._next,),) = self.read(f"SELECT ifnull(max(id) + 1, ?1 << 32) {_OF_RUN}", self._seq)

    def append(self, entries: Sequence[str]) -> None:
        """Store entries, given as JSON. Only one thread at a time may call this."""
        for start in range(0, len(entries), _MOST_ROWS):
            batch = entries[start : start + _MOST_ROWS]
            values = [value for row in enumerate(batch, self._next) for value in row]
            self.write("INSERT INTO entries VALUES " + ",".join(["(?, ?)"] * len(batch)), *values)
            self._next += len(batch)

    def update(self, info: RunInfo) -> None:
        """The info's usage takes in the usage entries so far, which are therefore removed."""
        with self.transaction() as connection:
            connection.execute("UPDATE runs SET info = ? WHERE seq = ?", (to_json(info), self._seq))
            connection.execute(f"DELETE {_OF_RUN} AND {_USAGE}", (self._seq,))

    def close(self) -> None:
        super().close()
        if self._claim is not None:
            self._claim.release()
            with contextlib.suppress(OSError):
                Path(self._claim.lock_file).unlink()
