"""A versioned SQLite file that threads and processes share, and that is never overwritten."""

from __future__ import annotations

import contextlib
import os
import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from oloproof.model.codec import from_json
from oloproof.model.errors import StoreError

T = TypeVar("T")

_APPLICATION_ID = 0x4F4C4F50  # "OLOP"
_PATIENCE = 60.0
"""Seconds to wait for another process's write."""
_DAMAGED = "the file is damaged and was left as it is; move it away, or use another store"


class Database:
    """An open SQLite file, brought up to the newest version of its format.

    `migrations[n]` holds the statements that take version n to n + 1, and version 0 is empty. A
    file that cannot be written is read through a temporary copy.
    """

    def __init__(self, path: Path, migrations: Sequence[Sequence[str]]) -> None:
        self.path = path
        self._lock = threading.RLock()
        with self.explaining(), contextlib.ExitStack() as opened:
            places = path, path.parent
            is_read_only = path.exists() and not all(os.access(one, os.W_OK) for one in places)
            if is_read_only:
                path = _copy(path, Path(opened.enter_context(tempfile.TemporaryDirectory())))
            else:
                make_folder(path.parent)
            self._connection = sqlite3.connect(
                path, timeout=_PATIENCE, isolation_level=None, check_same_thread=False
            )
            opened.callback(self._connection.close)
            self._upgrade(migrations)
            if is_read_only:
                # What is written to the copy would be lost with it, so a write must fail.
                self._connection.execute("PRAGMA query_only = ON")
            self._opened = opened.pop_all()

    def _version(self, newest: int) -> int:
        owner, version, tables = self.read(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )[0]
        if version > newest:
            raise StoreError(
                f"{self.path}: written by a newer release (format {version}; this one reads up to "
                f"{newest}) and left as it is; upgrade pytest-oloproof, or use another store"
            )
        if (tables or version) and owner != _APPLICATION_ID:
            raise StoreError(f"{self.path}: not an oloproof store; move it, or use another store")
        return int(version)

    def _upgrade(self, migrations: Sequence[Sequence[str]]) -> None:
        if self._version(len(migrations)) < len(migrations):
            for _ in range(100):  # SQLite does not wait for a lock when it changes journal mode.
                with contextlib.suppress(sqlite3.OperationalError):
                    self._connection.execute("PRAGMA journal_mode = WAL")
                    break
                time.sleep(0.02)
            with self.transaction() as connection:
                for statements in migrations[self._version(len(migrations)) :]:
                    for statement in statements:
                        connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {len(migrations)}")
        # With a write-ahead log, this loses no commit to a killed process and spares an fsync.
        self._connection.execute("PRAGMA synchronous = NORMAL")

    def read(self, query: str, *values: Any) -> list[Any]:
        with self._lock, self.explaining():
            return self._connection.execute(query, values).fetchall()

    def records(self, kind: type[T], query: str, *values: Any) -> list[T]:
        """The records whose JSON a query selects."""
        with self.explaining():
            return [from_json(text, kind) for (text,) in self.read(query, *values)]

    def write(self, statement: str, *values: Any) -> None:
        with self._lock, self.explaining():
            self._connection.execute(statement, values)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self.explaining(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn a failure of the disk, or of reading what it held, into a StoreError."""
        try:
            yield
        except (sqlite3.Error, OSError, ValueError, KeyError, TypeError) as error:
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                advice = "the disk may be full: free some space. What was stored is intact"
            elif isinstance(error, OSError | sqlite3.OperationalError):
                advice = "check that the folder can be written, or use another store"
            else:
                advice = _DAMAGED
            raise StoreError(f"{self.path}: {error}; {advice}") from None

    def close(self) -> None:
        with self._lock:
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _copy(path: Path, folder: Path) -> Path:
    """Copy a database with its write-ahead log, which holds the last commits of a killed run.

    SQLite must write beside a database to read that log, and an old format must be migrated.
    """
    for file in path.parent.glob(f"{path.name}*"):
        shutil.copyfile(file, folder / file.name)
    return folder / path.name


def make_folder(folder: Path) -> None:
    """A folder of our own making ignores itself in git; one that is in use is left alone."""
    folder.mkdir(parents=True, exist_ok=True)
    if folder.name == ".oloproof" or not any(folder.iterdir()):
        with contextlib.suppress(FileExistsError), (folder / ".gitignore").open("x") as file:
            file.write("*\n")
