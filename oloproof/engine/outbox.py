"""The one way out of a job: entries are queued by any thread, masked, and delivered in order."""

from __future__ import annotations

import collections
import json
import threading
import time
from collections.abc import Callable
from typing import Any

import attrs

from oloproof.engine.stop import Stop
from oloproof.model.case import Trial
from oloproof.model.entries import (
    Entry,
    Judgments,
    SecondPlay,
    entry_json,
    read_entry,
)
from oloproof.model.followups import Replay
from oloproof.model.secrets import key_masker, map_text

Deliver = Callable[[list[tuple[Entry, str]]], None]
"""Takes a batch of entries, each with its JSON."""

_INTERVAL = 0.02
"""Where nobody asks for a flush, an entry waits for at most twice these seconds."""

# These fields pair a trial with its plan. They come from the dataset, not from the application.
_NAMES = ("type", "key", "suite", "system", "case_id", "node_id", "criterion", "label", "test")


class Outbox:
    """Adding is nearly free, so that thousands of conversations never queue for the disk."""

    def __init__(self, deliver: Deliver, stop: Stop) -> None:
        self._deliver = deliver
        self._stop = stop
        self._queue: collections.deque[Entry] = collections.deque()
        self._closed = threading.Event()
        self._flushed_at = 0.0
        self.lock = threading.RLock()
        """Held during a delivery, so that whatever `deliver` keeps can be read safely."""
        stop.start_thread(self._flush_often, "oloproof-outbox")

    def add(self, entry: Entry) -> None:
        self._queue.append(entry)

    def flush(self) -> None:
        """Return when everything added so far is delivered. A failure stops the run."""
        with self.lock:
            if not self._queue or self._closed.is_set():
                return
            self._flushed_at = time.monotonic()
            entries = [self._queue.popleft() for _ in range(len(self._queue))]
            try:
                self._deliver(_encoded(_joined(entries)))
            except Exception as error:
                self._closed.set()  # Later entries could refer to those that were lost.
                self._stop.fail(error)

    def close(self) -> None:
        """Deliver what is queued. Whatever is added from now on is dropped."""
        with self.lock:
            self.flush()
            self._closed.set()

    def _flush_often(self) -> None:
        # A serial run flushes for itself, and this thread would only take its time.
        while not self._closed.wait(_INTERVAL):
            if time.monotonic() - self._flushed_at >= _INTERVAL:
                self.flush()


def _joined(entries: list[Entry]) -> list[Entry]:
    """Judgments become part of their trial's entry where both are in one batch."""
    joined: list[Entry] = []
    places: dict[object, int] = {}
    for entry in entries:
        if isinstance(entry, Judgments) and entry.key in places:
            trial = joined[places[entry.key]]
            assert isinstance(trial, Trial)
            joined[places[entry.key]] = trial.judged(entry.judgments)
            continue
        if isinstance(entry, Trial) and entry.recording.error is None:
            places[entry.key] = len(joined)
        joined.append(entry)
    return joined


def _encoded(entries: list[Entry]) -> list[tuple[Entry, str]]:
    texts = [entry_json(entry) for entry in entries]
    mask = key_masker()
    if mask is None or not mask.finds("".join(texts)):
        return list(zip(entries, texts, strict=True))
    masked = [_masked(entry, mask) for entry in entries]
    return [(entry, entry_json(entry)) for entry in masked]


def _masked(entry: Entry, mask: Callable[[str], str]) -> Entry:
    if isinstance(entry, SecondPlay | Replay):
        return attrs.evolve(entry, trial=_masked(entry.trial, mask))  # type: ignore[arg-type]
    data = json.loads(entry_json(entry))
    masked = _mask_fields(data, mask)
    if masked.get("recording") != data.get("recording"):
        masked["recording"]["masked"] = True
    return read_entry(masked)


def _mask_fields(data: dict[str, Any], mask: Callable[[str], str]) -> dict[str, Any]:
    masked = {}
    for name, value in data.items():
        if name == "judgments":
            masked[name] = [_mask_fields(judgment, mask) for judgment in value]
        else:
            masked[name] = value if name in _NAMES else map_text(value, mask)
    return masked
