"""Numbers and findings in words, the same in every report."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from oloproof.model.case import Case, Judgment, Trial
from oloproof.model.result import Action, Comparison, Cost, Decision, Gate, Metric, Result
from oloproof.model.run import Arm, RunInfo
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.usage import Usage
from oloproof.model.validation import Rate
from oloproof.model.words import count, some
from oloproof.reports import selection

_METHODS = {
    "dirichlet_bootstrap_t": "approximate",
    "betting": "betting",
    "betting_dirichlet": "betting",
}
"""The methods that a reader should be told of, each with its word."""

_STORED = re.compile(r"run_\w+:")
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Text that cannot move a terminal's cursor, recolour it or reorder what follows."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, limit: int = 120) -> str:
    text = " ".join(text[: 4 * limit].split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def estimate(metric: Metric, limits: tuple[float | None, ...] = ()) -> str:
    """`0.900 [0.763, 0.972]`: signed for a difference, longer where a bound rounds onto a limit."""
    bounds = metric.interval.lower, metric.interval.upper
    return _figures(metric.estimate, bounds, limits, signed=bool(metric.baseline))


def adjusted(decision: Decision) -> str:
    """What people would have said, in the form of `estimate`. Empty unless a judge was adjusted."""
    found = decision.adjusted
    if found is None:
        return ""
    signed = bool(decision.measured.baseline)
    return _figures(found.estimate, (found.lower, found.upper), decision.limits, signed=signed)


def adjusted_basis(decision: Decision) -> str:
    """`audited, 100 labels`."""
    found = decision.adjusted
    return "" if found is None else f"{found.basis}, {count(found.n_labels, 'label')}"


def _figures(
    value: float | None,
    bounds: tuple[float, float],
    limits: tuple[float | None, ...],
    *,
    signed: bool,
) -> str:
    digits = 3
    while digits < 6 and any(
        bound != limit and round(bound, digits) == round(limit, digits)
        for bound in bounds
        for limit in limits
        if limit is not None
    ):
        digits += 1
    style = f"{'+' if signed else ''}z.{digits}f"
    middle = "none" if value is None else format(value, style)
    return f"{middle} [{bounds[0]:{style}}, {bounds[1]:{style}}]"


def rate(found: Rate | None, sign: str = "") -> str:
    if found is None or found.estimate is None:
        return "none"
    numbers = found.estimate, found.interval.lower, found.interval.upper
    return "{} [{}, {}]".format(*(format(number, f"{sign}z.3f") for number in numbers))


def judge_id(spec: EvaluatorSpec) -> str:
    return spec.fingerprint[:12]


def counts(metric: Metric) -> str:
    seen = (
        count(metric.n_observed, "pair") if metric.baseline else f"{metric.n_observed:,} observed"
    )
    parts = [seen, f"{metric.n_missing:,} missing", f"{metric.n_excluded:,} excluded"]
    if metric.n_clusters != metric.n_observed + metric.n_missing:
        parts.append(count(metric.n_clusters, "cluster"))
    if metric.method in _METHODS:
        parts.append(_METHODS[metric.method])
    if metric.population == "dataset":
        parts.append("on these cases")
    return ", ".join(parts)


def preferences(metric: Metric) -> str:
    """A pairwise judge's tally. Empty for any other metric."""
    found = metric.preferences
    if found is None:
        return ""
    losses = "1 loss" if found.losses == 1 else f"{found.losses:,} losses"
    return (
        f"{count(found.wins, 'win')}, {count(found.ties, 'tie')}, {losses}; "
        f"the order mattered in {found.order_mattered:,}"
    )


def preference(judgment: Judgment) -> str:
    """A pairwise judge's verdict on one trial."""
    if judgment.score is None:
        outcome = f"missing: {judgment.error}" if judgment.error else judgment.word
    else:
        outcome = {1.0: "won", -1.0: "lost"}.get(judgment.score, "tied")
    text = f"{judgment.criterion}, against the baseline: {outcome}"
    return f"{text} ({one_line(judgment.rationale, 600)})" if judgment.rationale else text


def regressions(decision: Decision) -> dict[str, Sequence[str]]:
    """The cases that a `max_regressions` rule looked into, by what came of it."""
    found = decision.regressions
    if found is None:
        return {}
    kinds = {"broke": found.broke, "flaky": found.flaky, "not known": found.unknown}
    return {what: ids for what, ids in kinds.items() if ids}


def rule_name(decision: Decision, result: Result) -> str:
    detail = rule_detail(decision, result)
    return f"{decision.rule_id} [{detail}]" if detail else decision.rule_id


def rule_detail(decision: Decision, result: Result) -> str:
    """The system and slice, where the rule was decided more than once."""
    systems = {other.system for other in result.decisions if other.rule_id == decision.rule_id}
    system = decision.system if len(systems) > 1 else None
    return ", ".join(filter(None, [system, decision.measured.slice]))


def gate_reason(gate: Gate) -> str:
    """What made the gate do as it did."""
    if gate.release_action is Action.ALLOW:
        return f"{count(len({d.rule_id for d in gate.decisions}), 'rule')} passed"
    named = [f"{state} on {', '.join(ids)}" for state, ids in selection.unmet_rules(gate).items()]
    return "; ".join([*named, *gate.blockers])


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.3g} ms"


def money(amount: float) -> str:
    """With no sign of a currency, which is that of the prices. A small cost keeps three digits."""
    if not 0 < amount < 1:
        return f"{amount:,.2f}"
    return f"{amount:.{2 - math.floor(math.log10(amount))}f}"


def spending(cost: Cost) -> str:
    parts = []
    if cost.latency_median is not None and cost.latency_p95 is not None:
        parts.append(
            f"latency median {seconds(cost.latency_median)}, p95 {seconds(cost.latency_p95)}"
        )
    if cost.total_tokens is not None:
        tokens = count(cost.total_tokens, "token")
        if cost.input_tokens is not None:
            tokens += f" ({cost.input_tokens:,} in, {cost.output_tokens or 0:,} out)"
        parts.append(tokens)
    if cost.cost is not None:
        parts.append(f"cost {money(cost.cost)}")
    return "; ".join(parts)


def model_usage(usage: Usage) -> str:
    """Empty where no judge or simulated user was asked anything."""
    if not usage.calls + usage.cache_hits:
        return ""
    parts = [count(usage.calls, "call"), count(usage.cache_hits, "cache hit")]
    if usage.input_tokens or usage.output_tokens:
        parts.append(f"{usage.input_tokens:,} input and {usage.output_tokens:,} output tokens")
    if usage.cost and usage.unpriced:
        parts.append(f"cost {money(usage.cost)} without {some(usage.unpriced, 3)} (no price)")
    elif usage.cost:
        parts.append(f"cost {money(usage.cost)}")
    return ", ".join(parts)


def run_cost(result: Result) -> str:
    """What this run spent, and what that leaves out. Empty where no cost is known."""
    usage = result.run.usage
    # A baseline from another run has that run's id in its name, and was paid for then.
    played = [
        cost.cost
        for cost in result.costs
        if not _STORED.match(cost.system) or cost.system.startswith(f"{result.run.baseline_run}:")
    ]
    known = {}
    unknown = []
    if played and None not in played:
        known["application"] = sum(filter(None, played))
    elif played:
        unknown.append("the application")
    if usage.cost:
        known["models"] = usage.cost
    unknown += usage.unpriced
    if not known:
        return ""
    parts = [
        f"{what} {money(amount)}" if len(known) > 1 else what for what, amount in known.items()
    ]
    text = f"{money(sum(known.values()))} ({', '.join(parts)})"
    return f"{text}; not known for {some(unknown, 3)}" if unknown else text


def judged_what(judgment: Judgment) -> str:
    turn = "" if judgment.turn is None else f" on turn {judgment.turn}"
    return judgment.criterion + turn


def trouble(trial: Trial) -> str:
    """What went wrong in a trial, in a line."""
    if trial.recording.error is not None:
        return f"missing: {one_line(trial.recording.error)}"
    failed = [judged_what(j) for j in trial.judgments if j.passed is False]
    lacking = [j for j in trial.judgments if j.error is not None]
    parts = [f"failed {', '.join(failed)}"] if failed else []
    if lacking:
        parts.append(f"missing {judged_what(lacking[0])}: {one_line(lacking[0].error or '')}")
    return "; ".join(parts)


def trial_name(case: Case) -> str:
    return f"{case.id} (repeat {case.repeat})" if case.repeat else case.id


def place(suite: str, system: str) -> str:
    """The suite and the system, where they have names of their own."""
    return ", ".join(name for name in (suite, system) if name != "default")


def arm_name(arm: Arm) -> str:
    name = place(arm.suite.name, arm.system) or "metrics"
    return f"{name} (the baseline)" if arm.is_baseline and arm.system != "baseline" else name


def size(arm: Arm) -> str:
    return count(len({case.id for case in arm.suite.cases}), "case")


def level(result: Result) -> str:
    return f"{result.confidence_level * 100:g}% interval"


def instability(result: Result, arm: Arm) -> Iterator[tuple[str, tuple[str, ...]]]:
    for found in selection.of_arm(result.stability, arm.suite.name, arm.system):
        for what, ids in ("flaky", found.flaky), ("always failing", found.always_failing):
            if ids:
                yield f"{what} on {found.criterion}", ids


def pairing(pair: Comparison) -> dict[str, Sequence[str]]:
    """The cases worth naming in a comparison. Those that got worse are there even if none did."""
    odd = {
        "new, so counted in thresholds only": pair.new_cases,
        "not in the candidate, so missing pairs": pair.absent_cases,
        "edited or removed, so left out": pair.changed_cases,
    }
    worse = [f"{case} ({', '.join(metrics)})" for case, metrics in pair.worse.items()]
    return {"got worse": worse, **{what: ids for what, ids in odd.items() if ids}}


def ordinary_failures(run: RunInfo) -> str:
    return count(run.ordinary_failures or len(run.failed_tests), "ordinary test failure")


def start_time(started: str) -> str:
    """`2026-01-31 09:30`, from a time in ISO 8601."""
    return started[:16].replace("T", " ")


def run_facts(run: RunInfo) -> str:
    facts = [run.status.replace("_", " ")]
    if run.resumed:
        facts.append("resumed")
    if run.shard:
        facts.append("shard {}/{}".format(*run.shard))
    if run.stopping:
        facts.append(f"seed {run.stopping.seed}")
    if run.capped:
        facts.append(f"stopped by {run.capped}")
    return ", ".join(facts)
