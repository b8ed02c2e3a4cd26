"""What would settle an undecided rule whose values are taken as they are."""

from __future__ import annotations

import math

import attrs

from oloproof import stats
from oloproof.gate.limits import verdict
from oloproof.gate.measure import Measurement
from oloproof.gate.policy import Rule
from oloproof.gate.values import NOT_RUN
from oloproof.model.result import State
from oloproof.model.words import count

MOST_CASES = 1_000_000
_LONGEST_CAUSE = 120


@attrs.frozen
class Step:
    """What to do next."""

    words: str
    more_cases: int | None = None


def fix_missing(measured: Measurement) -> str:
    missing = count(measured.metric.n_missing, "missing value")
    if set(measured.causes) == {NOT_RUN}:
        return f"run the whole suite: {missing} did not run"
    ranked = sorted(measured.causes.items(), key=lambda item: (-item[1], item[0]))
    causes = [f"{n:,} x {_beginning(cause)}" for cause, n in ranked[:2]]
    if len(ranked) > 2:
        causes.append("...")
    return f"fix the errors behind {missing} ({'; '.join(causes)})"


def _beginning(cause: str) -> str:
    """The dots show that text was cut, which also lets redaction find a card number's start."""
    line = cause.partition("\n")[0]
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:_LONGEST_CAUSE]}..."


def add_cases(rule: Rule, measured: Measurement) -> Step:
    """Assumes that new cases, and the missing ones once fixed, behave like the observed."""

    def state(sample: stats.Sample) -> State:
        return verdict(rule, measured.planning_method(sample))[0]

    def settled(sample: stats.Sample) -> bool:
        return state(sample) is not State.INSUFFICIENT_EVIDENCE

    seen = measured.observed
    total = stats.units_needed(seen, settled, MOST_CASES)
    already_planned = total is not None and total <= measured.metric.n_clusters
    if measured.causes and (already_planned or settled(seen)):
        return Step("", 0)
    if total is None:
        more = "repeats" if measured.population == "dataset" else "cases"
        return Step(f"improve the system: it is too near the limit for more {more} to settle this")
    step = grow_to(measured, total)
    return attrs.evolve(
        step, words=f"{step.words}; at this rate it would {state(resized(seen, total))}"
    )


def grow_to(measured: Measurement, units: int) -> Step:
    """How to come by this many units in all: more cases or, on these cases only, more repeats."""
    if measured.population == "dataset":
        repeats = math.ceil(units / measured.n_cases)
        sides = ", for the baseline too" if measured.baseline else ""
        return Step(f"play each case about {repeats:,} times (--oloproof-repeats={repeats}{sides})")
    clusters = measured.metric.n_clusters
    more = math.ceil((units - clusters) * measured.n_cases / clusters)
    grouped = f" in {count(units - clusters, 'new group')}" if measured.n_cases > clusters else ""
    return Step(f"add about {count(more, 'more case')}{grouped}", more)


def resized(sample: stats.Sample, units: float) -> stats.Sample:
    """A sample of that many units, which look like these."""
    scale = units / sum(sample.units.values())
    return attrs.evolve(sample, units={unit: n * scale for unit, n in sample.units.items()})
