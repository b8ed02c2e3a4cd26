"""Judges' replies, kept between runs. Losing them only costs calls, so no fault here is fatal."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from oloproof.model.codec import digest

_TABLE = "CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT, checksum TEXT)"
_GET = "SELECT reply, checksum FROM replies WHERE key = ? AND typeof(reply) = 'text'"
_PUT = "INSERT OR REPLACE INTO replies VALUES (?, ?, ?)"


class ReplyCache:
    """Each statement has its own connection, so threads and processes share only SQLite's lock."""

    def __init__(self, folder: Path, note: Callable[[str], None]) -> None:
        self.path = folder / "replies-v1.sqlite"
        self._note = note
        self._failed: set[str] = set()

    def get(self, key: str) -> str | None:
        row = self._execute(_GET, key)
        return json.loads(row[0]) if row and row[1] == digest([key, row[0]]) else None

    def put(self, key: str, reply: str) -> None:
        stored = json.dumps(reply)  # Unlike SQLite, JSON can hold half a surrogate pair.
        self._execute(_PUT, key, stored, digest([key, stored]))

    @contextmanager
    def asking(self, key: str, check_running: Callable[[], None]) -> Iterator[None]:
        """Wait until no other thread or process is asking for this reply, and keep them waiting.

        Those who waited then find the reply here. The system frees a killed process's lock.
        """
        import filelock

        path = self.path.with_name("asking") / key
        lock = filelock.FileLock(path)
        with suppress(OSError, NotImplementedError):  # Without a lock, a reply may cost twice.
            while not lock.is_locked:
                check_running()
                with suppress(filelock.Timeout):
                    lock.acquire(timeout=0.2, poll_interval=0.02)
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
            lock.release()

    def _execute(self, statement: str, *values: str) -> Any:
        import sqlite3

        if statement in self._failed:  # A read-only cache still serves; a locked one stalls once.
            return None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=5, isolation_level=None)) as database:
                # The journal still covers a killed process, and the checksum a power cut.
                database.execute("PRAGMA synchronous = OFF")
                database.execute("PRAGMA secure_delete = ON")  # A replaced reply may hold a key.
                database.execute(_TABLE)
                return database.execute(statement, values).fetchone()
        except (OSError, sqlite3.Error) as error:
            self._failed.add(statement)
            self._note(
                f"The reply cache {self.path} could not be used ({error}), which costs calls; "
                "it is safe to delete."
            )
            return None
