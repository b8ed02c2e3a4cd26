"""How a run's entries reach the store: queued by any thread, masked, and appended in batches."""

from __future__ import annotations

import collections
import contextlib
import datetime
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs

from oloproof.engine.project_files import ProjectFiles
from oloproof.engine.threads import Stop
from oloproof.model.case import Trial
from oloproof.model.entries import (
    Assistant,
    Entry,
    Judgments,
    Loaded,
    SecondPlay,
    describing_once,
    entry_json,
    matters,
)
from oloproof.model.errors import StoreError
from oloproof.model.run import Run, RunInfo, Status
from oloproof.privacy import Masker, holds_key, mask_keys
from oloproof.store.project import Project
from oloproof.store.runs import FILE_NAME, RunStore

Batch = Sequence[tuple[Entry, str]]
"""Entries, each with its JSON."""

_INTERVAL = 0.02
"""Where nobody asks for a flush, an entry waits for at most twice these seconds."""
_FREE_INTERVAL = 0.25
"""The wait while instant conversations keep passing. Losing those to a kill costs nothing."""


class Outbox:
    """The one way out of a job, to the journal or to the xdist controller. Keys are masked here.

    Adding is nearly free, so that thousands of conversations never queue for the disk.
    """

    def __init__(self, deliver: Callable[[Batch], None], root: Path, stop: Stop) -> None:
        self._deliver = deliver
        self._files = ProjectFiles(root)
        self._stop = stop
        self._queue: collections.deque[Entry] = collections.deque()
        self._described: set[str] = set()
        self._is_open = False
        self._closed = threading.Event()
        self._flushed_at = 0.0
        self._mattered_at = 0.0
        self.lock = threading.RLock()
        """Held during a delivery, so that whatever `deliver` keeps can be read safely."""

    def open(self) -> None:
        """Begin to deliver. What was added before has waited for this."""
        self._is_open = True
        self._stop.start_thread(self._flush_often, "oloproof-outbox")

    def add(self, entry: Entry) -> None:
        self._queue.append(entry)
        if matters(entry):
            self._mattered_at = time.monotonic()

    def flush(self) -> None:
        """Return when everything added so far is delivered. A failure stops the run."""
        with self.lock:
            if not (self._queue and self._is_open):
                return
            self._flushed_at = time.monotonic()
            entries = [self._queue.popleft() for _ in range(len(self._queue))]
            try:
                # An answer is never stored without the files that had a part in it.
                if files := self._files.news():
                    entries.insert(0, Loaded(files))
                self._deliver(self._encoded(_folded(entries)))
            except Exception as error:
                self._is_open = False  # Later entries could refer to those that were lost.
                self._stop.fail(error)

    def _encoded(self, entries: list[Entry]) -> Batch:
        described = set(self._described)
        batch = [(one, entry_json(one)) for one in describing_once(entries, described)]
        if holds_key("".join(text for _, text in batch)):
            # Masking comes first, so that each recording knows if its own instructions changed.
            described = set(self._described)
            masked = map(Masker().record, entries)
            batch = [(one, entry_json(one)) for one in describing_once(masked, described)]
        self._described = described
        return batch

    def close(self) -> None:
        """Deliver what is queued. Whatever is added from now on is dropped."""
        with self.lock:
            if self._is_open and (files := self._files.news()):
                self.add(Loaded(files))
            self.flush()
            self._is_open = False
            self._closed.set()

    def _flush_often(self) -> None:
        seen = 0
        while not self._closed.wait(_INTERVAL):
            now = time.monotonic()
            is_growing = len(self._queue) > seen
            # What follows an entry that mattered may be its verdicts, so those are not held back.
            is_free = is_growing and now - self._mattered_at > _FREE_INTERVAL
            if now - self._flushed_at >= (_FREE_INTERVAL if is_free else _INTERVAL):
                self.flush()
            seen = len(self._queue)


def _folded(entries: list[Entry]) -> list[Entry]:
    """Judgments become part of their trial's entry where both are in one batch."""
    folded: list[Entry] = []
    places: dict[object, int] = {}
    for entry in entries:
        if isinstance(entry, Judgments) and entry.replay is None and entry.key in places:
            trial = folded[places[entry.key]]
            assert isinstance(trial, Trial)
            folded[places[entry.key]] = trial.judged(entry.judgments)
            continue
        if isinstance(entry, Trial) and entry.recording.error is None:
            places[entry.key] = len(folded)
        folded.append(entry)
    return folded


def new_info(**fields: Any) -> RunInfo:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return RunInfo(id=f"run_{os.urandom(6).hex()}", started=now, **fields)


def store_failed_start(folder: Path, why: str) -> None:
    """Keep a session that never opened its run, so that `latest` cannot mean an older one."""
    if not (folder / FILE_NAME).exists():
        return
    # A store that cannot be written has no run to mislead with, and must not hide the first error.
    with contextlib.suppress(StoreError), RunStore(folder) as store:
        store.create(Run(info=new_info(fault=mask_keys(why)), suites=()))


class Journal:
    """The stored run to which entries are appended."""

    _store: RunStore

    def __init__(self, project: Project) -> None:
        self._project = project
        self._opened = contextlib.ExitStack()

    def open(self, run: Run, *, resumed: bool, blocked: bool = False) -> None:
        """A run that is `blocked` is no baseline for `latest` until its gate has allowed it."""
        self._store = self._opened.enter_context(RunStore(self._project.store))
        if resumed:
            self._store.claim(run.id)
            self._store.update(run.info)
        else:
            self._store.create(run)
        if blocked:
            self._store.set_blocked(run.id, True)

    def append(self, batch: Batch) -> None:
        self._store.append([text for _, text in batch])

    def update(self, info: RunInfo) -> None:
        self._store.update(info)

    def close(self) -> None:
        self._opened.close()


class SplitJournal(Journal):
    """Stores the baseline of a run of two systems as a run of its own, which others can name."""

    def __init__(self, project: Project, stored_name: str, info: RunInfo) -> None:
        """`stored_name` and `info` are the baseline's. It may have the candidate's name there."""
        super().__init__(project)
        self._baseline = self._opened.enter_context(contextlib.closing(Journal(project)))
        self._stored_name = stored_name
        self._info = info
        self._name = ""

    def split(self, run: Run) -> tuple[Run, Run]:
        """The baseline's run and the candidate's."""
        (suite,) = run.suites
        old, new = suite.systems
        baseline_info, candidate_info = self._split_info(run.info)
        baseline = Run(
            info=baseline_info,
            suites=(attrs.evolve(suite, systems=(self._stored_name,)),),
            trials=tuple(_renamed(t, self._stored_name) for t in run.trials if t.system == old),
        )
        candidate = attrs.evolve(
            run,
            info=candidate_info,
            suites=(attrs.evolve(suite, systems=(new,)),),
            trials=tuple(trial for trial in run.trials if trial.system == new),
        )
        return baseline, candidate

    def _split_info(self, info: RunInfo) -> tuple[RunInfo, RunInfo]:
        shared = ("status", "resumed", "stopping", "capped", "prices", "redact", "revision")
        baseline = attrs.evolve(self._info, **{name: getattr(info, name) for name in shared})
        return baseline, attrs.evolve(info, baseline=None, baseline_run=baseline.id)

    def open(self, run: Run, *, resumed: bool, blocked: bool = False) -> None:
        self._name = run.suites[0].systems[0]
        baseline, candidate = self.split(run)
        self._baseline.open(baseline, resumed=resumed)
        super().open(candidate, resumed=resumed, blocked=blocked)

    def append(self, batch: Batch) -> None:
        old: list[tuple[Entry, str]] = []
        new = []
        for entry, text in batch:
            if isinstance(entry, Assistant):
                old.append((entry, text))
            if self._is_baselines(entry):
                old.append((entry, entry_json(_renamed(entry, self._stored_name))))
            else:
                new.append((entry, text))
        self._baseline.append(old)
        super().append(new)

    def _is_baselines(self, entry: Entry) -> bool:
        """Only planned trials are. Replays of either system stay with the candidate."""
        match entry.trial if isinstance(entry, SecondPlay) else entry:
            case Trial(key=key) | Judgments(key=key, replay=None):
                return key[1] == self._name
        return False

    def update(self, info: RunInfo) -> None:
        baseline, candidate = self._split_info(info)
        self._baseline.update(baseline)
        super().update(candidate)


def joined(baseline: Run, candidate: Run, name: str) -> Run:
    """The reverse of `SplitJournal.split`. `name` is the baseline's in the joined run."""
    suites = (attrs.evolve(suite, systems=(name, *suite.systems)) for suite in candidate.suites)
    return attrs.evolve(
        candidate,
        info=attrs.evolve(candidate.info, baseline=name, status=Status.INCOMPLETE),
        suites=tuple(suites),
        trials=(*(_renamed(trial, name) for trial in baseline.trials), *candidate.trials),
    )


def _renamed(entry: Any, system: str) -> Any:
    """A trial, or an entry about one, as another system's."""
    if isinstance(entry, SecondPlay):
        return SecondPlay(_renamed(entry.trial, system))
    if isinstance(entry, Trial):
        return attrs.evolve(entry, system=system)
    suite, _, case_id, repeat = entry.key
    return attrs.evolve(entry, key=(suite, system, case_id, repeat))
