"""When a run's entries are committed: at once if they were paid for, else with the next."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterable

from oloproof.model.case import Entry, Judged
from oloproof.model.run import Suite
from oloproof.store.runs import RunStore

_INSTANT = 0.001
"""Seconds. An answer that came sooner did not come from a model."""
_BATCH = 500


class Writer:
    def __init__(self, store: RunStore, suites: Iterable[Suite]) -> None:
        self._store = store
        self._judges = {criterion for suite in suites for criterion in suite.judges}
        self._unwritten: collections.deque[Entry] = collections.deque()
        self._writing = threading.Lock()

    def add(self, entry: Entry) -> None:
        """Entries are stored in the order of these calls."""
        self._unwritten.append(entry)

    def commit(self, entry: Entry) -> None:
        """Return when `entry` is safe, unless losing it could neither cost nor hide anything."""
        if isinstance(entry, Judged):
            if not all(j.passed and j.criterion not in self._judges for j in entry.judgments):
                self.flush()
            return
        recording = entry.recording
        free = not (self._judges or recording.error) and (recording.seconds or 0) < _INSTANT
        self.flush(wait=not free)

    def flush(self, *, wait: bool = True) -> None:
        """Without `wait`, leave the entries to the thread that is writing, if there is one."""
        if not self._writing.acquire(blocking=wait):
            return
        try:
            while self._unwritten:
                batch = [self._unwritten[n] for n in range(min(len(self._unwritten), _BATCH))]
                self._store.append(*_joined(batch))
                for _ in batch:  # Only now, so that a failed write leaves no gap.
                    self._unwritten.popleft()
        finally:
            self._writing.release()


def _joined(entries: list[Entry]) -> list[Entry]:
    """Judgments that follow their own trial's entry become part of it."""
    joined = entries[:1]
    for entry in entries[1:]:
        if not isinstance(entry, Judged) or (last := joined[-1]).key != entry.key:
            joined.append(entry)
        elif isinstance(last, Judged):
            joined[-1] = Judged(entry.key, last.judgments + entry.judgments)
        else:
            joined[-1] = last.judged(entry.judgments)
    return joined
