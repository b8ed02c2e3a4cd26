"""A run that is made in parts, by a resume or by shards, and what keeps two parts apart."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs

from oloproof.engine.journal import new_info
from oloproof.engine.plan import is_finished, is_settled
from oloproof.engine.project_files import ProjectFiles, digest_of
from oloproof.model.case import Trial
from oloproof.model.entries import Loaded, RunBuilder, follow_ups
from oloproof.model.errors import SetupError
from oloproof.model.run import Reevaluation, Replay, Run, RunInfo, Status, Suite
from oloproof.model.spec import changed_parts
from oloproof.model.words import some
from oloproof.privacy import mask_keys
from oloproof.store.project import Project

Versions = dict[tuple[str, str], frozenset[str | None]]
"""By suite and system."""

SHRINKING_CAPPED = "shrinking stopped at the cap; resume the run to go on with it"


def find_resumable(project: Project, name: str) -> Run:
    """`latest` is the newest run and no other: an older one shows older code."""
    run = _newest(project) if name == "latest" else project.load(project.identify(name)[0])
    if run.info.status is Status.STOPPED_EARLY and not run.info.shrinking_capped:
        raise SetupError(f"cannot resume {run.id}: it stopped early, with its gate decided")
    return run


def _newest(project: Project) -> Run:
    runs = [info for info, _ in project.runs()]
    if runs:
        newest = project.load(runs[0].id)
        has_gaps = unfinished(newest) or any(one.left_out for one in newest.validations)
        is_cut_short = newest.info.status is Status.INCOMPLETE or newest.info.shrinking_capped
        if newest.suites and (is_cut_short or has_gaps):
            return newest
    older = [info.id for info in runs[1:] if info.status is Status.INCOMPLETE]
    if not older:
        raise SetupError(f"there is no incomplete run to resume in {project.store}")
    raise SetupError(
        f"cannot resume latest: the newest run, {runs[0].id}, has nothing to go on with, and "
        f"{older[0]} is older, so it may show older code; start a new run, or name that one by id"
    )


def unfinished(run: Run) -> int:
    """How many answers still wait for a verdict."""
    suites = {suite.name: suite for suite in run.suites}
    trials = sum(not is_finished(suites[trial.suite], trial) for trial in run.trials)
    pairs = sum(pair.judgment.error is not None for pair in run.preferences)
    replays = len(unfinished_replays(run))
    return trials + pairs + replays + len(run.reevaluations) - len(settled_reevaluations(run))


def unfinished_replays(run: Run) -> list[Replay]:
    """Those that still wait for a verdict. One with no number cannot be given any."""
    suites = {suite.name: suite for suite in run.suites}
    return [
        replay
        for replay in run.replays
        if replay.number and not is_finished(suites[replay.trial.suite], replay.trial)
    ]


def settled_reevaluations(run: Run) -> tuple[Reevaluation, ...]:
    """Those in which no judge left an error."""
    specs = {(s.name, spec.criterion): spec for s in run.suites for spec in s.evaluators}
    return tuple(
        one
        for one in run.reevaluations
        if all(is_settled(specs[one.key[0], j.criterion], j) for j in one.judgments)
    )


def versions(trials: Iterable[Trial]) -> Versions:
    """A trial that failed in set-up never learnt the version, and so shows none."""
    found: Versions = {}
    for trial in trials:
        if trial.recording.version is not None or trial.recording.error is None:
            key = trial.suite, trial.system
            found[key] = found.get(key, frozenset()) | {trial.recording.version}
    return found


def check_version(system: str, version: str | None, before: frozenset[str | None]) -> None:
    version = version and mask_keys(version)  # That is how the earlier ones were stored.
    if before and version not in before:
        raise SetupError(
            f'cannot resume: the version of system "{system}" was {some(map(repr, before))} '
            f"and is now {version!r}; start a new run"
        )


def difference(
    old: Sequence[Suite], new: Sequence[Suite], *, of_workers: bool = False
) -> str | None:
    """What keeps two plans from being parts of one run.

    Workers are compared without their module-level values, which may be named after the worker.
    """
    before = {suite.name: suite for suite in old}
    if before.keys() != {suite.name for suite in new}:
        return f"the suites were {some(before) or 'none'} and are now {some(s.name for s in new)}"
    for suite in new:
        was = before[suite.name]
        where = f'of suite "{suite.name}"'
        if was.digest != suite.digest:
            return f"the dataset {where}, or its number of repeats, changed"
        if set(was.systems) != set(suite.systems):
            return f"the systems {where} were {some(was.systems)} and are now {some(suite.systems)}"
        if was.user != suite.user:
            return f"the simulated user {where} changed"
        old_specs = {spec.criterion: spec for spec in was.specs}
        new_specs = {spec.criterion: spec for spec in suite.specs}
        if changed := old_specs.keys() ^ new_specs.keys():
            return f"the evaluators {where} changed ({some(sorted(changed))})"
        for criterion, spec in new_specs.items():
            stored = old_specs[criterion]
            if not spec.matches(stored.fingerprints[-1] if of_workers else stored.fingerprint):
                parts = some(changed_parts(stored.parts, spec.parts))
                return f'evaluator "{criterion}" {where} changed ({parts})'
    return None


def resumed(earlier: Run, session: Run, root: Path) -> Run:
    """The earlier run, going on with the `session` that would else be a run of its own.

    Refuses to add results to a run that was made of other code or cases, or in another way.
    """
    old = earlier.info
    new = session.info
    problems = []
    files = sorted(earlier.files.items())
    if changed := [name for name, digest in files if digest and digest_of(root / name) != digest]:
        problems.append(f"{some(changed)} changed since the run loaded it")
    if problem := difference(earlier.suites, session.suites):
        problems.append(problem)
    if problems:
        raise SetupError(f"cannot resume {old.id}: {', and '.join(problems)}; start a new run")
    if new.shard != old.shard:
        was = "no shard" if old.shard is None else "shard {}/{}".format(*old.shard)
        raise SetupError(f"cannot resume {old.id} as another shard: it was {was}")
    if (old.has_tapes, old.reuses) != (new.has_tapes, new.reuses):
        had = ["--oloproof-record"] if old.has_tapes else []
        if old.reuses:
            had.append(f"--oloproof-reuse --oloproof-baseline={old.reuses}")
        options = " ".join(had) or "neither --oloproof-record nor --oloproof-reuse"
        raise SetupError(f"cannot resume {old.id} in another way: it had {options}")
    # This session goes on with what these notes say was left undone.
    gaps = {SHRINKING_CAPPED, *(one.left_out for one in earlier.validations)}
    notes = [note for note in old.notes if note not in gaps]
    if old.revision and new.revision and old.revision.commit != new.revision.commit:
        commits = f"{old.revision.commit:.12} and went on with {new.revision.commit:.12}"
        notes.append(f"the run began on commit {commits}")
    info = attrs.evolve(
        _added(old, new),
        status=Status.INCOMPLETE,
        resumed=old.resumed + 1,
        stopping=new.stopping,
        capped=None,
        shrinking_capped=False,
        notes=tuple(notes),
    )
    return attrs.evolve(earlier, info=info)


def _added(info: RunInfo, part: RunInfo) -> RunInfo:
    """A run's info, with the counts, lists and prices of one more of its parts."""
    totals: dict[str, Any] = {"prices": info.prices | part.prices}
    for name in "resumed", "ordinary_failures", "usage":
        totals[name] = getattr(info, name) + getattr(part, name)
    for name in "failed_tests", "passed_over", "notes", "redact":
        totals[name] = tuple(dict.fromkeys(getattr(info, name) + getattr(part, name)))
    return attrs.evolve(info, **totals)


def check_unwatched_files(run: Run, root: Path) -> None:
    """Refuse a file that this process has read, and that was edited after the run began.

    A pytest session with none of our options starts to watch files only at its first marked test.
    So it has no digest of a prompt that was read on import, and only the file's time can tell.
    """
    began = datetime.datetime.fromisoformat(run.info.started).timestamp() + 1  # It is rounded down.
    read = [name for name, digest in ProjectFiles(root).news().items() if digest]
    unwatched = [name for name in read if name not in run.files and not name.endswith(".py")]
    if edited := sorted(name for name in unwatched if (root / name).stat().st_mtime > began):
        raise SetupError(
            f"cannot resume {run.id}: {some(edited)} changed since the run began; start a new run"
        )


def merge(shards: Sequence[tuple[str, Run]]) -> Run:
    """Join shards, each with what to call it in messages. An absent one is missing cases."""
    first_name, first = shards[0]
    seen: dict[int, str] = {}
    total = first.info.shard[1] if first.info.shard else 0
    for name, run in shards:
        if not run.suites:
            raise SetupError(f"{name} never started: {run.info.fault}; run that shard again")
        if run.info.shard is None:
            raise SetupError(f"{name} is a whole run, not a shard; gate it as it is")
        index, of = run.info.shard
        if of != total:
            raise SetupError(f"{name} is one of {of} shards, but {first_name} is one of {total}")
        if index in seen:
            raise SetupError(
                f"shard {index}/{total} is repeated, in {seen[index]} and {name}; keep one"
            )
        if problem := difference(first.suites, run.suites):
            raise SetupError(f"{name} does not belong with {first_name}: {problem}")
        if _use_of_replies(run) != _use_of_replies(first):
            raise SetupError(
                f"{name} does not belong with {first_name}: run every shard with the same "
                "--oloproof-record or --oloproof-reuse, baseline and reuse: in oloproof.yaml"
            )
        seen[index] = name
    runs = [run for _, run in shards]
    trials = tuple(trial for run in runs for trial in run.trials)
    for (_, system), found in versions(trials).items():
        if len(found) > 1:
            mixed = some(sorted(map(repr, found)))
            raise SetupError(f'the shards ran different versions of system "{system}": {mixed}')
    stopped = [run.info for run in runs if run.info.status is Status.INCOMPLETE]
    commits = {run.info.revision.commit for run in runs if run.info.revision}
    if len(commits) > 1:
        raise SetupError(
            f"the shards ran on different commits ({some(c[:12] for c in sorted(commits))}); "
            "run them all on one"
        )
    _check_files(shards)
    info = new_info(
        status=Status.INCOMPLETE if stopped else Status.COMPLETE,
        capped=stopped[0].capped if stopped and all(one.capped for one in stopped) else None,
        baseline=first.info.baseline,
        revision=first.info.revision,
        **_use_of_replies(first),
    )
    info = functools.reduce(_added, (run.info for run in runs), info)
    if absent := [f"{index}/{total}" for index in range(1, total + 1) if index not in seen]:
        note = f"shard {some(absent)} is absent from the merge, so its cases are missing"
        info = attrs.evolve(info, notes=(*info.notes, note))
    builder = RunBuilder(Run(info=info, suites=first.suites, trials=trials))
    builder.extend(entry for run in runs for entry in follow_ups(run))
    builder.extend(Loaded(run.files) for run in runs)
    return builder.build()


def _use_of_replies(run: Run) -> dict[str, object]:
    return {name: getattr(run.info, name) for name in ("has_tapes", "reuses", "ignore")}


def _check_files(shards: Sequence[tuple[str, Run]]) -> None:
    """Shards that loaded different code are no sample of one application."""
    written = {path for _, run in shards for path, digest in run.files.items() if digest is None}
    first_seen: dict[str, tuple[str, str | None]] = {}
    for name, run in shards:
        for path in sorted(run.files.keys() - written):
            other, digest = first_seen.setdefault(path, (name, run.files[path]))
            if digest != run.files[path]:
                raise SetupError(
                    f"{name} does not belong with {other}: {path} differs between them; "
                    "run every shard on the same code"
                )
