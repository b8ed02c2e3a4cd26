"""Numbers and findings in words, the same in every report."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from oloproof.model.case import Case, Judgment, Trial
from oloproof.model.conversation import Turn, as_text
from oloproof.model.result import (
    Action,
    Comparison,
    Cost,
    Decision,
    Gate,
    Metric,
    Result,
    Stability,
    State,
)
from oloproof.model.run import Arm, RunInfo
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.usage import Usage
from oloproof.model.validation import Rate
from oloproof.model.words import count

_Record = TypeVar("_Record", Metric, Cost, Stability)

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
    bounds, digits = (metric.interval.lower, metric.interval.upper), 3
    while digits < 6 and any(
        bound != limit and round(bound, digits) == round(limit, digits)
        for bound in bounds
        for limit in limits
        if limit is not None
    ):
        digits += 1
    style = f"{'+' if metric.baseline else ''}z.{digits}f"
    value = "none" if metric.estimate is None else format(metric.estimate, style)
    return f"{value} [{metric.interval.lower:{style}}, {metric.interval.upper:{style}}]"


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
    text = f"{seen}, {metric.n_missing:,} missing, {metric.n_excluded:,} excluded"
    if metric.n_clusters != metric.n_observed + metric.n_missing:
        text += f", {count(metric.n_clusters, 'cluster')}"
    return text + {"dirichlet_bootstrap_t": ", approximate", "betting": ", betting"}.get(
        metric.method, ""
    )


def rule_name(decision: Decision, result: Result) -> str:
    detail = rule_detail(decision, result)
    return f"{decision.rule_id} [{detail}]" if detail else decision.rule_id


def rule_detail(decision: Decision, result: Result) -> str:
    """The system and slice, where the rule was decided more than once."""
    systems = {other.system for other in result.decisions if other.rule_id == decision.rule_id}
    parts = [decision.system] * (len(systems) > 1) + [decision.measured.slice or ""]
    return ", ".join(filter(None, parts))


def urgency(decision: Decision) -> tuple[bool, bool, bool]:
    """Sorts what blocks first, and within that what failed."""
    return not decision.blocks, decision.state is State.PASS, decision.state is not State.FAIL


def gate_reason(gate: Gate) -> str:
    """What made the gate do as it did."""
    if gate.release_action is Action.ALLOW:
        return f"{count(len({d.rule_id for d in gate.decisions}), 'rule')} passed"
    telling = [
        decision
        for decision in gate.decisions
        if decision.blocks or (gate.release_action is Action.WARN and decision.state != State.PASS)
    ]
    by_state = {
        state: list(dict.fromkeys(d.rule_id for d in telling if d.state is state))
        for state in (State.FAIL, State.MANUAL_REVIEW, State.INSUFFICIENT_EVIDENCE)
    }
    named = [f"{state} on {', '.join(ids)}" for state, ids in by_state.items() if ids]
    return "; ".join([*named, *gate.blockers])


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.3g} ms"


def spending(cost: Cost) -> str:
    parts = []
    if cost.latency_median is not None and cost.latency_p95 is not None:
        parts.append(
            f"latency median {seconds(cost.latency_median)}, p95 {seconds(cost.latency_p95)}"
        )
    if cost.total_tokens is not None:
        split = f" ({cost.input_tokens or 0:,} in, {cost.output_tokens or 0:,} out)"
        parts.append(count(cost.total_tokens, "token") + split * (cost.input_tokens is not None))
    return "; ".join(parts)


def model_usage(usage: Usage) -> str:
    """Empty where no judge or simulated user was asked anything."""
    if not usage.calls + usage.cache_hits:
        return ""
    tokens = f"{usage.input_tokens:,} input and {usage.output_tokens:,} output tokens"
    calls = f"{count(usage.calls, 'call')}, {count(usage.cache_hits, 'cache hit')}"
    return f"{calls}, {tokens}" if usage.input_tokens or usage.output_tokens else calls


def steps(turn: Turn) -> Iterator[tuple[str, str]]:
    """What the assistant did before it answered, each with its label."""
    for found in turn.retrieval["candidates"] if turn.retrieval else ():
        yield "retrieved", f"{found['doc_id']}: {found.get('text') or ''}"
    for call in turn.tool_calls:
        result = f" -> {as_text(call['result'])}" if "result" in call else ""
        yield "tool", f"{call['name']}({as_text(call['arguments'])}){result}"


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


def troubled(result: Result) -> list[tuple[Arm, Case, Trial]]:
    """The candidates' trials that failed or left a value missing; first, those that block."""
    blocking = {d.metric.partition(".pass^")[0] for d in result.decisions if d.blocks}
    found = (
        (arm, case, trial)
        for arm in result.arms
        for case, trial in (() if arm.is_baseline else arm)
        if trial and (trial.failed or trial.missing)
    )
    return sorted(
        found, key=lambda t: all(j.passed or j.criterion not in blocking for j in t[2].judgments)
    )


def trial_name(case: Case) -> str:
    return f"{case.id} (repeat {case.repeat})" if case.repeat else case.id


def own(records: Iterable[_Record], suite: str, system: str) -> list[_Record]:
    return [record for record in records if (record.suite, record.system) == (suite, system)]


def telling(result: Result, metrics: Iterable[Metric]) -> Iterator[Metric]:
    """Of `pass^1` to `pass^k`, the first is the pass rate itself, and few are of interest."""
    named = {decision.metric for decision in result.decisions}
    listed = list(metrics)
    names = {metric.metric for metric in listed}
    for metric in listed:
        criterion, _, j = metric.metric.rpartition(".pass^")
        last = criterion and f"{criterion}.pass^{int(j) + 1}" not in names
        tells = criterion and metric.estimate != 1 and (last or 1 < int(j) <= 4)
        if not criterion or tells or metric.metric in named:
            yield metric


def arm_name(arm: Arm) -> str:
    names = [name for name in (arm.suite.name, arm.system) if name != "default"]
    return (", ".join(names) or "metrics") + role(arm)


def role(arm: Arm) -> str:
    return " (the baseline)" * (arm.is_baseline and arm.system != "baseline")


def size(arm: Arm) -> str:
    return count(len({case.id for case in arm.suite.cases}), "case")


def level(result: Result) -> str:
    return f"{result.confidence_level * 100:g}% interval"


def instability(result: Result, arm: Arm) -> Iterator[tuple[str, tuple[str, ...]]]:
    for found in own(result.stability, arm.suite.name, arm.system):
        for what, ids in ("flaky", found.flaky), ("always failing", found.always_failing):
            if ids:
                yield f"{what} on {found.criterion}", ids


def pairing(pair: Comparison) -> dict[str, Sequence[str]]:
    """The cases worth naming in a comparison. Those that got worse are there even if none did."""
    odd = {
        "new, so counted in thresholds only": pair.new_cases,
        "not in the candidate, so missing pairs": pair.absent_cases,
    }
    worse = [f"{case} ({', '.join(metrics)})" for case, metrics in pair.worse.items()]
    return {"got worse": worse, **{what: ids for what, ids in odd.items() if ids}}


def run_facts(run: RunInfo) -> str:
    shard = ["shard {}/{}".format(*run.shard)] if run.shard else []
    return ", ".join([run.status.value, *["resumed"] * bool(run.resumed), *shard])
