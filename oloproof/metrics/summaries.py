"""What a run shows besides its metrics: what got worse, what is flaky, what it cost and saved."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from oloproof.messages.usage import cost_of, replies_in, tokens_in
from oloproof.metrics import values
from oloproof.metrics.values import NEEDS_LIVE_CALL, NOT_RUN, Cell, Series, Table, Unknown
from oloproof.model.calls import Price, Savings
from oloproof.model.case import Trial
from oloproof.model.errors import Unavailable
from oloproof.model.result import Comparison, Cost, Stability
from oloproof.model.run import Arm, RunInfo
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.words import count

_MOST_PLACES = 4
_NO_REPLY = {"answer": None}
"""What stands for a turn on which the application crashed or hung."""


def compare(
    arm: Arm, baseline: Arm, metrics: Iterable[Series], table: Table, left_out: Collection[str]
) -> Comparison:
    """Which cases got worse or better than on the baseline, and which only one side has."""
    worse: dict[str, tuple[str, ...]] = {}
    better: dict[str, tuple[str, ...]] = {}
    for series in metrics:
        if series.label is not None or series.power is not None:
            continue
        sign = -1 if series.low_is_good else 1
        lost = set() if series.is_pairwise else set(_lost(series, arm, baseline, table))
        for case_id, (_, cells) in values.merged(table.rows(series, arm, baseline)).items():
            gain = -1.0 if case_id in lost else (values.mean(cells) or 0) * sign
            if abs(gain) > 1e-12:
                side = better if gain > 0 else worse
                side[case_id] = (*side.get(case_id, ()), series.name)
    new = {case.id for case in arm.suite.cases}
    old = {case.id for case in baseline.suite.cases}
    return Comparison(
        suite=arm.suite.name,
        system=arm.system,
        baseline_suite=baseline.suite.name,
        baseline=baseline.system,
        worse=dict(sorted(worse.items())),
        better=dict(sorted(better.items())),
        new_cases=tuple(sorted(new.difference(old, left_out))),
        absent_cases=tuple(sorted(old - new)),
        changed_cases=tuple(left_out),
    )


def _lost(series: Series, arm: Arm, baseline: Arm, table: Table) -> Iterator[str]:
    """The played cases that are worse than the baseline with their missing values at the worst."""

    def is_lost(cell: Cell) -> bool:
        return isinstance(cell, Unknown) and not cell.cause.startswith((NOT_RUN, NEEDS_LIVE_CALL))

    rows = table.rows(series, arm)
    damaged = {case.id for case, cells in rows if any(map(is_lost, cells))}
    news = values.merged(row for row in rows if row[0].id in damaged)
    olds = values.merged(row for row in table.rows(series, baseline) if row[0].id in damaged)
    for case_id in olds:
        least, most, size = values.unit_of(news[case_id][1])
        old_least, old_most, old_size = values.unit_of(olds[case_id][1])
        is_higher = most * old_size > old_most * size
        is_lower = least * old_size < old_least * size
        if is_higher if series.low_is_good else is_lower:
            yield case_id


def stability(arm: Arm, spec: EvaluatorSpec, table: Table) -> Stability:
    """Which repeated cases fail a criterion only sometimes, and which every time."""
    rows = values.merged(table.rows(Series(spec.criterion, spec), arm))
    repeated = {case_id: cells for case_id, (_, cells) in sorted(rows.items()) if len(cells) > 1}
    return Stability(
        suite=arm.suite.name,
        system=arm.system,
        criterion=spec.criterion,
        flaky=tuple(case for case, cells in repeated.items() if 0.0 in cells and 1.0 in cells),
        always_failing=tuple(case for case, cells in repeated.items() if set(cells) == {0.0}),
    )


def cost(arm: Arm, prices: Mapping[str, Price]) -> tuple[Cost, str | None]:
    """What one system took, and why its cost is unknown if it is. Replays are paid for too."""
    planned = [trial.recording for trial in arm.trials.values()]
    latencies = [seconds for trial in arm.trials.values() for seconds in _latencies(trial)]
    tokens: collections.Counter[str] = collections.Counter()
    amounts = []
    problem = None
    # A stored baseline's arm is named after its run, and a price goes by the system's own name.
    system = next((trial.system for trial in arm.trials.values()), arm.system)
    for recording in [*planned, *(replay.trial.recording for replay in arm.replays)]:
        turns = recording.conversation.turns if recording.conversation else ()
        if problem and recording.output is None and not any(turn.usage for turn in turns):
            continue  # It has no tokens to add, and the cost is already known to be unknown.
        for reply in replies_in(recording):
            if reply == _NO_REPLY:
                continue
            if isinstance(reply, dict) and "usage" in reply:
                tokens.update(tokens_in(reply["usage"]))
            if problem is None:
                try:
                    amounts.append(cost_of(reply, prices, system))
                except Unavailable as error:
                    problem = str(error)
    spent = Cost(
        suite=arm.suite.name,
        system=arm.system,
        latency_median=_percentile(latencies, 50),
        latency_p95=_percentile(latencies, 95),
        input_tokens=tokens.get("input"),
        output_tokens=tokens.get("output"),
        total_tokens=tokens.get("total"),
        cost=math.fsum(amounts) if amounts and problem is None else None,
    )
    return spent, problem


def _latencies(trial: Trial) -> list[float]:
    """The seconds of each turn, or of the case where its turns do not say and none was reused."""
    recording = trial.recording
    turns = recording.conversation.turns if recording.conversation else ()
    timed = [turn.latency for turn in turns if turn.latency is not None]
    if recording.seconds is None or (trial.reuse and trial.reuse.reused_calls):
        return timed
    if recording.timed_out:
        # The turn that never came took at least the rest of the time that was waited.
        return [*timed, max(recording.seconds - sum(timed), 0.0)]
    if not timed and recording.error is None:
        return [recording.seconds]
    return timed


def _percentile(seconds: Sequence[float], percent: int) -> float | None:
    if len(seconds) < 2:
        return round(seconds[0], 6) if seconds else None
    return round(statistics.quantiles(seconds, n=100, method="inclusive")[percent - 1], 6)


def savings(info: RunInfo, arms: Sequence[Arm]) -> Savings | None:
    """None for a run that reuses nothing."""
    if info.reuses is None:
        return None
    planned = [trial.reuse for arm in arms for trial in arm.trials.values() if trial.reuse]
    played = planned + [one.trial.reuse for arm in arms for one in arm.replays if one.trial.reuse]
    return Savings(
        reused_calls=sum(one.reused_calls for one in played),
        live_calls=sum(one.live_calls for one in played) + info.usage.stray_calls,
        untouched=sum(one.untouched for one in planned),
    )


def reuse_notes(info: RunInfo, arms: Sequence[Arm]) -> Iterator[str]:
    """What the run recorded or saved, and where its requests first differed."""
    trials = [trial for arm in arms for trial in arm.trials.values()]
    unseen = 0
    if saved := savings(info, arms):
        reuses = [trial.reuse for trial in trials if trial.reuse]
        calls = saved.reused_calls + saved.live_calls
        share = f" ({100 * saved.reused_calls // calls}%)" if calls else ""
        yield (
            f"Reused {saved.reused_calls:,} of {count(calls, 'model call')}{share}; "
            f"{saved.untouched:,} of {count(len(reuses), 'conversation')} untouched."
        )
        if places := _grouped(one.first_difference for one in reuses):
            yield f"Requests first differed at: {places}."
        if refused := sum(one.refused for one in reuses):
            yield (
                f"Missing for want of a live call: {count(refused, 'conversation')}. Run with "
                "--oloproof-reuse and a key to decide those."
            )
        if redrawn := sum(one.was_redrawn for one in reuses):
            yield (
                f"A margin counts {count(redrawn, 'pair')} as missing, since the baseline's "
                "replies there were masked. A baseline from the store, and not a bundle, keeps "
                "what redact: names."
            )
        unseen = sum(not (one.reused_calls or one.first_difference) for one in reuses)
    elif info.has_tapes:
        tapes = [trial.tape for trial in trials if trial.tape]
        calls = sum(len(tape.calls) for tape in tapes)
        yield f"Recorded {count(calls, 'model call')} in {count(len(tapes), 'conversation')}."
        if causes := _grouped(tape.unusable for tape in tapes if tape.saw_application):
            yield f"These will be played live, for: {causes}."
        unseen = sum(not (tape.saw_application or tape.unusable) for tape in tapes)
    if unseen:
        yield (
            f"No model call was seen in {count(unseen, 'conversation')}. Calls through boto3, "
            "aiohttp or gRPC, or from another process, are not seen."
        )
    if strays := info.usage.stray_calls:
        yield (
            f"{count(strays, 'model call')} belonged to no conversation and went live. To have a "
            "thread's calls reused, start it with contextvars.copy_context().run."
        )


def _grouped(places: Iterable[str | None]) -> str:
    """Such as "the result of `refund`, 12 conversations", for the most common places."""
    ranked = collections.Counter(sorted(filter(None, places))).most_common()
    if rest := sum(times for _, times in ranked[_MOST_PLACES:]):
        ranked[_MOST_PLACES:] = [("other places", rest)]
    return "; ".join(f"{place}, {count(times, 'conversation')}" for place, times in ranked)
