"""What would settle an undecided rule."""

from __future__ import annotations

import math
import shlex

from oloproof import stats
from oloproof.gate.limits import survives_judge_error, verdict
from oloproof.gate.measure import Measurement
from oloproof.gate.policy import Policy, Rule
from oloproof.gate.trust import MIN_PER_CLASS, Evidence
from oloproof.gate.values import NOT_RUN
from oloproof.model.result import State
from oloproof.model.validation import Trust
from oloproof.model.words import count

_MOST_CASES = 1_000_000
_FIRST_SAMPLE = 20


def fix_missing(measured: Measurement, run_id: str) -> str:
    missing = count(measured.metric.n_missing, "missing value")
    if set(measured.causes) == {NOT_RUN}:
        return f"run the whole suite: {missing} did not run"
    ranked = sorted(measured.causes.items(), key=lambda item: (-item[1], item[0]))
    causes = [f"{n:,} x {cause.partition(chr(10))[0]:.100}" for cause, n in ranked[:2]]
    return f"fix the errors behind {missing} ({'; '.join(causes)}{'; ...' * (len(ranked) > 2)})"


def add_cases(rule: Rule, measured: Measurement, trust: Trust | None) -> tuple[str, int | None]:
    """Assumes that new cases, and the missing ones once fixed, behave like the observed."""

    def state(sample: stats.Sample) -> State:
        bounds = measured.planning_method(sample)
        found = verdict(rule, bounds)[0]
        if found is State.PASS and trust:  # noqa: SIM102
            if not survives_judge_error(rule, measured.series, bounds, trust):
                return State.INSUFFICIENT_EVIDENCE
        return found

    def settled(sample: stats.Sample) -> bool:
        return state(sample) is not State.INSUFFICIENT_EVIDENCE

    seen, clusters = measured.observed, measured.metric.n_clusters
    total = stats.units_needed(seen, settled, _MOST_CASES)
    if measured.causes and (settled(seen) or (total is not None and total <= clusters)):
        return "", 0
    if total is None:
        doubt = "the limit, given the judge's error," if trust else "the limit"
        return f"improve the system: it is too near {doubt} for more cases to settle this", None
    more = math.ceil((total - clusters) * measured.n_cases / clusters)
    grouped = f" in {count(total - clusters, 'new group')}" if measured.n_cases > clusters else ""
    scale = total / sum(seen.units.values())
    units = {unit: n * scale for unit, n in seen.units.items()}
    outcome = state(stats.Sample(units=units, value_range=seen.value_range, largest=seen.largest))
    return f"add about {count(more, 'more case')}{grouped}; at this rate it would {outcome}", more


def _labelling(measured: Measurement, sample: int, run_id: str) -> str:
    criterion = shlex.quote(measured.series.spec.criterion)
    return (
        f"\n  oloproof review {run_id} --criterion {criterion} --by NAME --sample {sample}"
        f"\n  oloproof evaluators validate {criterion} --by NAME"
    )


def _first_labels(measured: Measurement, run_id: str) -> str:
    """A sample that should hold enough of the rarer verdict, since fewer cannot validate."""
    metric, sample, caveat = measured.metric, _FIRST_SAMPLE, ""
    if measured.series.is_pass_rate and not (metric.baseline or metric.slice):
        failed, passed = measured.failures, metric.n_observed - measured.failures
        if (rarer := min(failed, passed)) >= MIN_PER_CLASS:
            sample = max(sample, math.ceil(MIN_PER_CLASS * metric.n_observed / rarer))
        else:
            caveat = (
                f" (it passed {passed:,} and failed {failed:,}; {MIN_PER_CLASS} of each are "
                f"needed, so label a {'weaker' if failed <= passed else 'better'} system's run too)"
            )
    return f"validate the judge against people{caveat}:{_labelling(measured, sample, run_id)}"


def validate(measured: Measurement, evidence: Evidence, policy: Policy, run_id: str) -> str:
    if not evidence.patterns:
        return _first_labels(measured, run_id)
    more = evidence.more_labels(policy, lambda trust: trust.valid)
    if more is None:
        return (
            "more labels like these will not validate the judge; see its disagreements with: "
            f"oloproof evaluators validate {shlex.quote(measured.series.spec.criterion)} --by NAME"
        )
    commands = _labelling(measured, evidence.n_labels + more, run_id)
    return f"add about {count(more, 'more label')} and validate the judge again:{commands}"


def label_more(
    rule: Rule, measured: Measurement, evidence: Evidence, policy: Policy, run_id: str
) -> str:
    bounds = measured.metric.interval.lower, measured.metric.interval.upper
    more = evidence.more_labels(
        policy, lambda trust: survives_judge_error(rule, measured.series, bounds, trust)
    )
    if more is None:
        return "improve the judge or add cases: more labels alone will not settle this"
    commands = _labelling(measured, evidence.n_labels + more, run_id)
    return f"add about {count(more, 'more label')} to narrow the judge's error:{commands}"
