"""Join the shards of a CI matrix into one run."""

from __future__ import annotations

from collections.abc import Sequence

from oloproof.engine.journal import new_info
from oloproof.engine.resume import difference, versions
from oloproof.model.calls import Usage
from oloproof.model.entries import Loaded, RunBuilder, follow_ups
from oloproof.model.errors import SetupError
from oloproof.model.run import Run, Status
from oloproof.model.words import some


def merge(shards: Sequence[tuple[str, Run]]) -> Run:
    """Each shard comes with what to call it in messages. An absent one is missing cases."""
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
    notes = [note for run in runs for note in run.info.notes]
    if absent := [f"{index}/{total}" for index in range(1, total + 1) if index not in seen]:
        notes.append(f"shard {some(absent)} is absent from the merge, so its cases are missing")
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
        resumed=sum(run.info.resumed for run in runs),
        ordinary_failures=sum(run.info.ordinary_failures for run in runs),
        failed_tests=tuple(dict.fromkeys(name for run in runs for name in run.info.failed_tests)),
        passed_over=tuple(dict.fromkeys(why for run in runs for why in run.info.passed_over)),
        usage=sum((run.info.usage for run in runs), Usage()),
        notes=tuple(dict.fromkeys(notes)),
        prices={model: price for run in runs for model, price in run.info.prices.items()},
        redact=tuple(dict.fromkeys(pattern for run in runs for pattern in run.info.redact)),
        revision=first.info.revision,
        **_use_of_replies(first),
    )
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
