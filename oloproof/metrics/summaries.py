"""What a run shows besides its metrics: what got worse, what is flaky and what it cost."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from oloproof.messages.usage import cost_of, replies_in, tokens_in
from oloproof.metrics.measure import Table
from oloproof.metrics.values import NOT_RUN, Absent, Cell, Row, Series, Unknown, mean, unit_of
from oloproof.model.case import Trial
from oloproof.model.errors import Unavailable
from oloproof.model.result import Comparison, Cost, Stability
from oloproof.model.run import Arm
from oloproof.model.usage import Price

_NO_REPLY = {"answer": None}
"""What stands for a turn on which the application crashed or hung."""


def _cells_by_case(rows: list[Row]) -> dict[str, list[Cell]]:
    found: dict[str, list[Cell]] = collections.defaultdict(list)
    for case, cells in rows:
        found[case.id] += [cell for cell in cells if cell is not Absent.NOT_REACHED]
    return dict(sorted(found.items()))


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
        for case_id, cells in _cells_by_case(table.rows(series, arm, baseline)).items():
            gain = -1.0 if case_id in lost else (mean(cells) or 0) * sign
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
    damaged = {
        case.id
        for case, cells in table.rows(series, arm)
        for cell in cells
        if isinstance(cell, Unknown) and cell.cause != NOT_RUN
    }
    if not damaged:
        return
    news = _cells_by_case(table.rows(series, arm))
    olds = _cells_by_case(table.rows(series, baseline))
    for case_id in damaged.intersection(olds):
        least, most, size = unit_of(news[case_id])
        old_least, old_most, old_size = unit_of(olds[case_id])
        if series.low_is_good:
            is_worse = most * old_size > old_most * size
        else:
            is_worse = least * old_size < old_least * size
        if is_worse:
            yield case_id


def stability(arm: Arm, criterion: str, rows: list[Row]) -> Stability:
    """Which repeated cases fail a criterion only sometimes, and which every time."""
    repeated = {case: cells for case, cells in _cells_by_case(rows).items() if len(cells) > 1}
    return Stability(
        suite=arm.suite.name,
        system=arm.system,
        criterion=criterion,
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
                    amounts.append(cost_of(reply, prices, _own_name(arm)))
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


def _own_name(arm: Arm) -> str:
    """The system's name, without the run by which a stored baseline is known."""
    return next((trial.system for trial in arm.trials.values()), arm.system)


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
