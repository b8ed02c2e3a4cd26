"""What a run shows besides its metrics: what got worse, what is flaky and what it cost."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any

from oloproof.gate.values import Cell, Row, mean
from oloproof.model.result import Comparison, Cost, Stability
from oloproof.model.run import Arm


def _by_case(rows: list[Row]) -> dict[str, list[Cell]]:
    cells_of: dict[str, list[Cell]] = collections.defaultdict(list)
    for case, cells in rows:
        cells_of[case.id] += cells
    return dict(sorted(cells_of.items()))


def compare(arm: Arm, baseline: Arm, gains: Mapping[str, tuple[list[Row], int]]) -> Comparison:
    """`gains` has each metric's paired rows, with 1 if higher is better and -1 if lower is."""
    worse: dict[str, tuple[str, ...]] = {}
    better: dict[str, tuple[str, ...]] = {}
    for metric, (rows, sign) in gains.items():
        for case_id, cells in _by_case(rows).items():
            if abs(gain := (mean(cells) or 0) * sign) > 1e-12:
                side = better if gain > 0 else worse
                side[case_id] = (*side.get(case_id, ()), metric)
    new, old = ({case.id for case in side.suite.cases} for side in (arm, baseline))
    return Comparison(
        suite=arm.suite.name,
        system=arm.system,
        baseline_suite=baseline.suite.name,
        baseline=baseline.system,
        worse=dict(sorted(worse.items())),
        better=dict(sorted(better.items())),
        new_cases=tuple(sorted(new - old)),
        absent_cases=tuple(sorted(old - new)),
    )


def stability(arm: Arm, criterion: str, rows: list[Row]) -> Stability:
    repeated = {case: cells for case, cells in _by_case(rows).items() if len(cells) > 1}
    return Stability(
        suite=arm.suite.name,
        system=arm.system,
        criterion=criterion,
        flaky=tuple(case for case, cells in repeated.items() if 0.0 in cells and 1.0 in cells),
        always_failing=tuple(case for case, cells in repeated.items() if set(cells) == {0.0}),
    )


def _spending(arm: Arm) -> Iterator[tuple[float | None, Any]]:
    """Seconds and usage: of each turn, or of the case where its turns do not say."""
    for trial in arm.trials.values():
        recording = trial.recording
        turns = recording.conversation.turns if recording.conversation else ()
        timed = counted = False
        for turn in turns:
            timed, counted = timed or turn.latency is not None, counted or bool(turn.usage)
            yield turn.latency, turn.usage
        if recording.error is None:
            usage = recording.output.get("usage") if isinstance(recording.output, dict) else None
            yield None if timed else recording.seconds, None if counted else usage


def cost(arm: Arm) -> Cost:
    latencies = []
    tokens: collections.Counter[str] = collections.Counter()
    for seconds, usage in _spending(arm):
        if seconds is not None:
            latencies.append(seconds)
        if isinstance(usage, dict):
            found = {
                name: usage[key] for key, name in _TOKENS.items() if type(usage.get(key)) is int
            }
            tokens.update({"total": sum(found.values()), **found} if found else {})
    latencies.sort()

    def percentile(share: float) -> float | None:
        if not latencies:
            return None
        part, below = math.modf(share * (len(latencies) - 1))
        pair = latencies[int(below) : int(below) + 2]
        return round(pair[0] + part * (pair[-1] - pair[0]), 6)

    return Cost(
        suite=arm.suite.name,
        system=arm.system,
        latency_median=percentile(0.5),
        latency_p95=percentile(0.95),
        input_tokens=tokens.get("input"),
        output_tokens=tokens.get("output"),
        total_tokens=tokens.get("total"),
    )


_TOKENS = {
    "prompt_tokens": "input",
    "input_tokens": "input",
    "completion_tokens": "output",
    "output_tokens": "output",
    "total_tokens": "total",
}
