"""Join the shards of a CI matrix into one run."""

from __future__ import annotations

from collections.abc import Sequence

from oloproof.engine.ledger import difference, new_info, versions
from oloproof.model.errors import SetupError
from oloproof.model.run import Run, Status
from oloproof.model.usage import Usage
from oloproof.model.words import some


def merge(shards: Sequence[tuple[str, Run]]) -> Run:
    """Each shard comes with what to call it in messages. An absent one is missing cases."""
    first_name, first = shards[0]
    seen: dict[int, str] = {}
    total = first.info.shard[1] if first.info.shard else 0
    for name, run in shards:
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
    stopped = any(run.info.status is Status.INCOMPLETE for run in runs)
    info = new_info(
        status=Status.INCOMPLETE if stopped else Status.COMPLETE,
        baseline=first.info.baseline,
        resumed=sum(run.info.resumed for run in runs),
        ordinary_failures=sum(run.info.ordinary_failures for run in runs),
        usage=sum((run.info.usage for run in runs), Usage()),
        notes=tuple(dict.fromkeys(notes)),
    )
    return Run(info=info, suites=first.suites, trials=trials)
