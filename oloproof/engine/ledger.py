"""The run that this process is writing: begun anew or resumed, and stored as it goes."""

from __future__ import annotations

import datetime
import os
import threading
from collections.abc import Iterable, Sequence

import attrs

from oloproof.engine.plan import is_finished
from oloproof.model.case import Event, Fault, Trial, TrialKey
from oloproof.model.errors import SetupError
from oloproof.model.run import Run, RunInfo, Status, Suite
from oloproof.model.spec import changed_parts
from oloproof.model.usage import Usage
from oloproof.model.words import some
from oloproof.store.project import Project
from oloproof.store.runs import RunStore
from oloproof.store.writer import Writer


def new_info(**fields: object) -> RunInfo:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return RunInfo(id=f"run_{os.urandom(6).hex()}", started=now, **fields)  # type: ignore[arg-type]


class Ledger:
    """Safe to share between threads. A trial's first answer is the only one that counts."""

    def __init__(self, project: Project, run: Run, *, resumed: bool = False) -> None:
        # By trial. Threads that all share one lock fall into taking turns, which is slow.
        self._locks = [threading.Lock() for _ in range(251)]
        self._open = True
        self._store = RunStore(project.store)
        try:
            if resumed:
                self._store.claim(run.id)
                info = attrs.evolve(
                    run.info, status=Status.INCOMPLETE, resumed=run.info.resumed + 1
                )
                run = attrs.evolve(run, info=info)
                self._store.update(info)
            else:
                self._store.create(run)
        except BaseException:
            self._store.close()
            raise
        self.info, self.suites = run.info, run.suites
        self._inherited = run.info.fault
        self._writer = Writer(self._store, run.suites)
        self.trials: dict[TrialKey, Trial] = {trial.key: trial for trial in run.trials}

    def add(self, entry: Event) -> None:
        if isinstance(entry, Fault):
            self._keep(entry)
            return
        key = entry.key
        with self._locks[hash(key) % len(self._locks)]:
            known = self.trials.get(key)
            if isinstance(entry, Trial):
                trial = entry if known is None else None
            else:
                trial = (
                    known.judged(entry.judgments) if known and not known.recording.error else None
                )
            if trial is None or not self._open:
                return
            self.trials[key] = trial
            self._writer.add(entry)
        self._writer.commit(entry)

    def _keep(self, fault: Fault) -> None:
        with self._locks[0]:
            if self._open and self.info.fault is None:
                self.info = attrs.evolve(self.info, fault=fault.fault)
                self._store.update(self.info)

    def finish(
        self, status: Status, usage: Usage, notes: Iterable[str] = (), ordinary_failures: int = 0
    ) -> None:
        for lock in self._locks:
            with lock:
                self._open = False
        if self._inherited:
            notes = [*notes, f"{self._inherited}, and resuming does not undo that"]
            ordinary_failures += 1
        with self._store:
            self._writer.flush()
            info = attrs.evolve(
                self.info,
                status=status,
                usage=self.info.usage + usage,
                notes=tuple(dict.fromkeys([*self.info.notes, *notes])),
                ordinary_failures=ordinary_failures,
            )
            self._store.update(info)
            self.info = info

    @property
    def run(self) -> Run:
        return Run(info=self.info, suites=self.suites, trials=tuple(self.trials.values()))


def find_resumable(project: Project, name: str) -> Run:
    """`latest` is the newest run if its judges left errors, else the newest incomplete one."""
    if name != "latest":
        return project.load(project.identify(name)[0])
    for position, (info, _) in enumerate(project.runs()):
        if info.status is Status.INCOMPLETE:
            return project.load(info.id)
        if position == 0 and unfinished(run := project.load(info.id)):
            return run
    raise SetupError(f"there is no incomplete run to resume in {project.store}")


def unfinished(run: Run) -> int:
    """How many answers still wait for a verdict."""
    suites = {suite.name: suite for suite in run.suites}
    return sum(not is_finished(suites[trial.suite], trial) for trial in run.trials)


def versions(trials: Iterable[Trial]) -> dict[tuple[str, str], frozenset[str | None]]:
    """By suite and system. A trial that failed in set-up never learnt the version."""
    found: dict[tuple[str, str], frozenset[str | None]] = {}
    for trial in trials:
        if trial.recording.version is not None or trial.recording.error is None:
            key = trial.suite, trial.system
            found[key] = found.get(key, frozenset()) | {trial.recording.version}
    return found


def difference(old: Sequence[Suite], new: Sequence[Suite]) -> str | None:
    """What keeps two plans from being parts of one run."""
    before = {suite.name: suite for suite in old}
    if before.keys() != {suite.name for suite in new}:
        return f"the suites were {some(before)} and are now {some(s.name for s in new)}"
    for suite in new:
        was, where = before[suite.name], f'of suite "{suite.name}"'
        if was.digest != suite.digest:
            return f"the dataset {where}, or its number of repeats, changed"
        if set(was.systems) != set(suite.systems):
            return f"the systems {where} were {some(was.systems)} and are now {some(suite.systems)}"
        if was.user != suite.user:
            return f"the simulated user {where} changed"
        specs = {spec.criterion: spec for spec in was.evaluators}
        if changed := specs.keys() ^ {spec.criterion for spec in suite.evaluators}:
            return f"the evaluators {where} changed ({some(sorted(changed))})"
        for spec in suite.evaluators:
            if spec.fingerprint != specs[spec.criterion].fingerprint:
                parts = some(changed_parts(specs[spec.criterion].parts, spec.parts))
                return f'evaluator "{spec.criterion}" {where} changed ({parts})'
    return None


def check_resumable(run: Run, suites: Sequence[Suite], shard: tuple[int, int] | None) -> None:
    if problem := difference(run.suites, suites):
        raise SetupError(f"cannot resume {run.id}: {problem}; start a new run")
    if shard != run.info.shard:
        was = "no shard" if run.info.shard is None else "shard {}/{}".format(*run.info.shard)
        raise SetupError(f"cannot resume {run.id} as another shard: it was {was}")
