"""Advice about cases: how many more would settle a rule, and what to do about missing values."""

from __future__ import annotations

import collections
import math
import re

import attrs

from oloproof import stats
from oloproof.gate.policy import Rule
from oloproof.metrics.differences import ORDER_MATTERED
from oloproof.metrics.measure import Measurement
from oloproof.metrics.values import IN_BASELINE, NEEDS_LIVE_CALL, NOT_RUN, REMOVED, Unknown
from oloproof.model.result import State
from oloproof.model.words import count

MOST_CASES = 1_000_000
_KIND = re.compile(r"(baseline: )?([\w.]{1,60}|[a-z][a-z' ]{0,70}( [\d.]+ ?s\w*)?)(?=[:;,]|$)")


@attrs.frozen
class Step:
    """What to do next."""

    words: str
    more_cases: int | None = None


def fix_missing(measured: Measurement, run_id: str) -> str:
    """What to do about a rule's missing values. Not every cause is an error of this run's."""
    missing = measured.metric.n_missing
    if set(measured.causes) == {NOT_RUN}:
        return f"run the whole suite: {count(missing, 'missing value')} did not run"
    if set(measured.causes) == {REMOVED}:
        return "put back what was removed, or allow it with max_changed_fraction"
    if all(cause.startswith(IN_BASELINE) for cause in measured.causes):
        return f"make the baseline again: it lacks {count(missing, 'verdict')} that this rule needs"
    if all(cause.startswith(NEEDS_LIVE_CALL) for cause in measured.causes):
        return "run with --oloproof-reuse and a key, since the missing values need live calls"
    if set(measured.causes) == {ORDER_MATTERED}:
        pairs = count(missing, "pair")
        return f"sharpen the judge's rubric, or use a stronger model: in {pairs}, {ORDER_MATTERED}"
    # A crash leaves every turn of its conversation missing, and is still one thing to fix.
    kinds: collections.Counter[str] = collections.Counter()
    for _, cells in measured.rows:
        if gap := next((cell for cell in cells if isinstance(cell, Unknown)), None):
            kinds[_kind_of(gap.cause)] += 1
    ranked = sorted(kinds.items(), key=lambda item: (-item[1], item[0]))
    causes = [f"{n:,} x {kind}" for kind, n in ranked[:2]] + (["..."] if len(ranked) > 2 else [])
    return (
        f"fix the errors in {count(kinds.total(), 'conversation')} ({'; '.join(causes)}), which "
        f"this shows: oloproof inspect {run_id} --failures"
    )


def _kind_of(cause: str) -> str:
    """An exception's type, or the plain words with which a cause begins.

    Advice is posted on pull requests, and the rest of an error may quote a conversation.
    """
    found = _KIND.match(cause)
    return found[0] if found else "another cause"


def improve(why: str, run_id: str) -> str:
    """For a rule that more evidence would not pass."""
    return f"improve the system: {why}. See what fails with: oloproof inspect {run_id} --failures"


def add_cases(rule: Rule, measured: Measurement, run_id: str) -> Step:
    """For an undecided rule whose values are taken as they are.

    It assumes that new cases, and the missing ones once fixed, behave like the observed.
    """

    def state(sample: stats.Sample) -> State:
        return rule.state(measured.planning_method(sample))

    def settled(sample: stats.Sample) -> bool:
        return state(sample) is not State.INSUFFICIENT_EVIDENCE

    seen = measured.observed
    total = stats.units_needed(seen, settled, MOST_CASES)
    already_planned = total is not None and total <= measured.metric.n_clusters
    if measured.causes and (already_planned or settled(seen)):
        return Step("", 0)
    more = "repeats" if measured.population == "dataset" else "cases"
    if total is None:
        return Step(improve(f"it is too near the limit for more {more} to settle this", run_id))
    step = grow_to(measured, total)
    if state(resized(seen, total)) is State.FAIL:
        words = improve(
            f"it falls short so far, and more {more} like these would confirm it", run_id
        )
        return Step(words, step.more_cases)
    return Step(f"{step.words}; at this rate it would PASS", step.more_cases)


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
