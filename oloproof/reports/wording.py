"""What every report shows of a result, and in which words, so that they all say the same."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import attrs

from oloproof.model.calls import Usage
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import Conversation, ToolCall, Turn, as_text
from oloproof.model.result import (
    Action,
    Comparison,
    Cost,
    Decision,
    Fact,
    Gate,
    Metric,
    Point,
    Result,
    Stability,
    State,
    Treatment,
)
from oloproof.model.run import Arm, Revision, RunInfo, Status
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Interval, Rate
from oloproof.model.words import count, some

_OfArm = TypeVar("_OfArm", Metric, Cost, Stability, Comparison)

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
_CI_COMMAND = re.compile(
    r"""
    ^[^\S\n]*:(?=:\S)                                   # GitHub reads any such line,
    | :(?=:(?:error|warning|notice|debug|add-mask|stop-commands|set-output)(?:::|\ ))
    | \#(?=\#(?:vso|teamcity)?\[)                      # and these three read anywhere in one.
    """,
    re.VERBOSE | re.MULTILINE | re.IGNORECASE,
)
"""The first character of a command that a CI system would obey in a job's log."""


def printable(text: str) -> str:
    """Text that cannot move a terminal's cursor, recolour it, or give a CI system a command."""
    text = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
    return _CI_COMMAND.sub(r"\g<0> ", text)


def printable_json(text: str) -> str:
    """The same JSON, in which an escape hides each command from a CI system."""
    return _CI_COMMAND.sub(lambda match: f"\\u{ord(match[0][-1]):04x}", text)


def one_line(text: str, limit: int = 120) -> str:
    """The text on one line, ending in an ellipsis if any of it is left out."""
    line = " ".join(text.split(maxsplit=limit))
    return line if len(line) <= limit else line[: limit - 3] + "..."


def of_arm(records: Iterable[_OfArm], arm: Arm | Comparison) -> list[_OfArm]:
    """The records that are about one system on one suite."""
    suite = arm.suite if isinstance(arm, Comparison) else arm.suite.name
    return [record for record in records if (record.suite, record.system) == (suite, arm.system)]


def worth_showing(result: Result, metrics: Iterable[Metric]) -> Iterator[Metric]:
    """The metrics that a rule names, and those of the others that tell the reader something.

    `pass^1` is the pass rate itself, and a baseline's `pass^k` decides nothing. A test with an
    empty body always passes.
    """
    named = {decision.metric for decision in result.decisions}
    baselines = {(arm.suite.name, arm.system) for arm in result.arms if arm.is_baseline}
    empty_bodies = {arm.suite.name for arm in result.arms if not arm.suite.has_asserts}
    listed = list(metrics)
    highest = max((metric.power or 0 for metric in listed), default=0)
    for metric in listed:
        is_empty = metric.suite in empty_bodies and metric.metric.split(".pass^")[0] == metric.suite
        is_telling = metric.power is None or (
            metric.estimate != 1
            and metric.power in (2, 3, 4, highest)
            and (metric.suite, metric.system) not in baselines
        )
        if metric.metric in named or (is_telling and not is_empty):
            yield metric


def counted(result: Result, arm: Arm) -> list[tuple[Case, Trial | None]]:
    """The planned trials, less those that a run which stopped early did not need."""
    return [(case, trial) for case, trial in arm if arm.key_of(case) not in result.not_reached]


def urgency(decision: Decision) -> tuple[bool, bool, bool]:
    """Sorts what blocks first, and within that what failed."""
    return not decision.blocks, decision.state is State.PASS, decision.state is not State.FAIL


def by_rule(result: Result) -> dict[str, list[Decision]]:
    """Each rule's decisions, with the rules that block first."""
    rules: dict[str, list[Decision]] = {}
    for decision in result.decisions:
        rules.setdefault(decision.rule_id, []).append(decision)
    return dict(sorted(rules.items(), key=lambda rule: min(map(urgency, rule[1]))))


def unmet_rules(gate: Gate) -> dict[State, list[Decision]]:
    """The decisions that made the gate block or warn, by their state, the worst first."""
    warns = gate.release_action is Action.WARN
    decisions = [decision for decision in gate.decisions if decision.blocks or warns]
    found = {
        state: [decision for decision in decisions if decision.state is state]
        for state in (State.FAIL, State.MANUAL_REVIEW, State.INSUFFICIENT_EVIDENCE)
    }
    return {state: own for state, own in found.items() if own}


def unmeasured(result: Result) -> list[Fact]:
    """The facts of the gate's account that no rule's decision shows. Those that block are first."""
    account = result.gate.account if result.gate else ()
    return [fact for fact in account if fact.treatment is not Treatment.MEASURED]


def blocks(fact: Fact) -> bool:
    return fact.treatment is Treatment.BLOCKS


def treatment(fact: Fact) -> str:
    """`BLOCKS`, `WAIVED`, `NOT GATED` or `MEASURED`."""
    return fact.treatment.upper().replace("_", " ")


def estimate(found: Metric | Rate, limits: Iterable[float | None] = (), sign: str = "") -> str:
    """`0.900 [0.763, 0.972]`: signed for a difference, longer where a bound rounds onto a limit."""
    bounds = found.interval.lower, found.interval.upper
    apart = [(bound, x) for x in limits if x is not None for bound in bounds if bound != x]
    digits = 3
    while digits < 6 and any(round(bound, digits) == round(x, digits) for bound, x in apart):
        digits += 1
    if isinstance(found, Metric) and found.baseline:
        sign = "+"
    style = f"{sign}z.{digits}f"
    middle = "none" if found.estimate is None else format(found.estimate, style)
    return f"{middle} [{bounds[0]:{style}}, {bounds[1]:{style}}]"


def rate(found: Rate | None, sign: str = "") -> str:
    return "none" if found is None or found.estimate is None else estimate(found, sign=sign)


def as_adjusted(decision: Decision) -> Metric:
    """The metric that decided a rule: for a judge's, what people would have said."""
    if (adjusted := decision.adjusted) is None:
        return decision.measured
    interval = Interval(adjusted.lower, adjusted.upper)
    return attrs.evolve(decision.measured, estimate=adjusted.estimate, interval=interval)


def finding(decision: Decision) -> str:
    """A rule's estimate. A judge's has what people would have said after it."""
    text = estimate(decision.measured, decision.limits)
    if (found := decision.adjusted) is None:
        return text
    adjusted = estimate(as_adjusted(decision), decision.limits)
    basis = f"{found.basis}, {count(found.n_labels, 'label')}"
    return f"{text} by the judge, {adjusted} adjusted ({basis})"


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
    tally = f"{count(found.wins, 'win')}, {count(found.ties, 'tie')}, {losses}"
    if found.order_mattered:
        tally += f"; {found.order_mattered:,} missing, since the two orders disagree"
    return tally


def counts_and_tally(metric: Metric) -> str:
    return "; ".join(filter(None, [counts(metric), preferences(metric)]))


def preference_outcome(judgment: Judgment) -> tuple[str, str]:
    """A pairwise judge's verdict as `pass`, `fail`, `missing` or nothing, and then in words."""
    if judgment.metadata.get("order_mattered"):
        return "missing", "missing: the two orders disagree"
    if judgment.score is None:
        return "missing", "missing"
    if judgment.score == 0:
        return "", "tie"
    if judgment.score > 0:
        return "pass", "better than the baseline"
    return "fail", "worse than the baseline"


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
    """What tells a decision from the others of its rule: its suite, metric, system or slice."""
    siblings = [other.measured for other in result.decisions if other.rule_id == decision.rule_id]
    measured = decision.measured
    parts = [
        getattr(measured, field)
        for field in ("suite", "metric", "system")
        if any(getattr(other, field) != getattr(measured, field) for other in siblings)
    ]
    # A `where` that only leaves some cases out, such as `quarantine=(none)`, names nothing.
    is_only_slice = all(other.slice == measured.slice for other in siblings)
    conditions = (measured.slice or "").split(", ")
    parts += [one for one in conditions if not (is_only_slice and one.endswith("=(none)"))]
    return ", ".join(filter(None, parts))


def rule_ids(decisions: Sequence[Decision], gate: Gate) -> list[str]:
    """The rules of these decisions. One that covers several metrics names those that are meant."""
    names = []
    for rule_id in dict.fromkeys(decision.rule_id for decision in decisions):
        meant = dict.fromkeys(d.metric for d in decisions if d.rule_id == rule_id)
        covered = {d.metric for d in gate.decisions if d.rule_id == rule_id}
        names.append(f"{rule_id} [{some(meant)}]" if len(covered) > 1 else rule_id)
    return names


def gate_reason(gate: Gate) -> str:
    """What made the gate do as it did, and what it did not look at."""
    if gate.release_action is Action.ALLOW:
        parts = [f"{count(len({d.rule_id for d in gate.decisions}), 'rule')} passed"]
    else:
        unmet = unmet_rules(gate).items()
        parts = [f"{state} on {', '.join(rule_ids(own, gate))}" for state, own in unmet]
        parts += gate.blockers
    if gate.not_gated:
        parts.append(f"not gated: {', '.join(gate.not_gated)}")
    return "; ".join(parts)


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.3g} ms"


def money(amount: float) -> str:
    """An amount in the prices' currency, which we do not know. A small one keeps three digits."""
    if not 0 < amount < 1:
        return f"{amount:,.2f}"
    return f"{amount:.{2 - math.floor(math.log10(amount))}f}"


def spending(result: Result, arm: Arm) -> str:
    """The application's latency, tokens and cost, as far as they are known."""
    cost = next(iter(of_arm(result.costs, arm)), None)
    if cost is None:
        return ""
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
    """The calls to judges and simulated users, and their cost. Empty if there were none."""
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


def was_played(result: Result, system: str) -> bool:
    """False for a stored baseline, whose name begins with the id of the run that paid for it."""
    return not _STORED.match(system) or system.startswith(f"{result.run.baseline_run}:")


def run_cost(result: Result) -> str:
    """What this run spent, and what that leaves out. Empty where no cost is known."""
    usage = result.run.usage
    played = [cost.cost for cost in result.costs if was_played(result, cost.system)]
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
    if "application" in known and result.reuse and result.reuse.reused_calls:
        text += ", counting the reused replies, which were not paid for again"
    return f"{text}; not known for {some(unknown, 3)}" if unknown else text


def was_recorded(recording: Recording) -> bool:
    """Whether the conversation comes from a log. Whatever we play, we also time."""
    return recording.conversation is not None and recording.seconds is None


def call_status(call: ToolCall) -> str:
    """Such as `denied` or `approved, error`. Empty for a call that simply worked."""
    words = {"ok": "", "pending": "waits for approval"}.get(call.status, call.status)
    was_approved = call.waited and call.status in ("ok", "error")
    return ", ".join(filter(None, ["approved" if was_approved else "", words]))


def call_outcomes(call: ToolCall) -> Iterator[str]:
    """The result and the error, where they are known."""
    if call.has_result:
        yield as_text(call.result)
    if call.error is not None:
        yield as_text(call.error)


def other_input(case: Case, conversation: Conversation | None) -> dict[str, Any]:
    """The row's input, but for the messages that a conversation shows."""
    if not isinstance(case.input, dict):
        return {} if case.input is None else {"input": case.input}
    shown = ("turns", "history") if conversation and conversation.history else ("turns",)
    return {key: value for key, value in case.input.items() if key not in shown}


def end_state(recording: Recording) -> str | None:
    conversation = recording.conversation
    if conversation is not None and conversation.state_error is not None:
        return f"(not read: {conversation.state_error})"
    state = recording.state
    if state is None and conversation is not None:
        state = conversation.end_state
    return None if state is None else as_text(state)


def turn_remarks(turn: Turn) -> Iterator[str]:
    """What a reader must know of a reply besides its words and its calls."""
    if turn.refusal is not None:
        yield f"refused: {turn.refusal}"
    if turn.cut_short:
        yield "the reply was cut short"
    if turn.unseen_calls:
        yield f"some calls may not be shown: {turn.unseen_calls}"


def judged_what(judgment: Judgment) -> str:
    turn = "" if judgment.turn is None else f" on turn {judgment.turn}"
    return judgment.criterion + turn


def reason(judgment: Judgment) -> str:
    return "\n".join(filter(None, [judgment.error, judgment.rationale]))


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


def pair_name(pair: Comparison) -> str:
    """Such as `test_chat, candidate minus baseline`."""
    system = "this run" if pair.system == "default" else pair.system
    return place(pair.suite, f"{system} minus {pair.baseline.removesuffix(':default')}")


def size(arm: Arm) -> str:
    return count(len({case.id for case in arm.suite.cases}), "case")


def level(result: Result) -> str:
    return f"{result.confidence_level * 100:g}% interval"


def instability(result: Result, arm: Arm) -> dict[str, Sequence[str]]:
    """The repeated cases that fail a criterion, by whether they always do."""
    return {
        f"{what} on {found.criterion}": ids
        for found in of_arm(result.stability, arm)
        for what, ids in (("flaky", found.flaky), ("always failing", found.always_failing))
        if ids
    }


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


def revision_words(revision: Revision | None) -> str:
    if revision is None:
        return ""
    words = revision.commit[:7] + (f" on {revision.branch}" if revision.branch else "")
    return words if revision.clean else f"{words}, with uncommitted changes"


def point_remarks(point: Point) -> Iterator[str]:
    """Whatever a reader should know before comparing a point of a history with the one before."""
    for what, how in point.changes.items():
        yield f"{what} changed ({how})" if how else f"{what} changed"
    if point.run.status is not Status.COMPLETE or point.run.shard:
        yield run_facts(point.run)
    if point.measured.n_missing:
        yield f"{point.measured.n_missing:,} missing"


def _in_full(metric: Metric) -> str:
    """A system that crashed on its hard cases must not look the best."""
    return estimate(metric) + (f" ({metric.n_missing:,} missing)" if metric.n_missing else "")


def scoreboard(result: Result, cell: Callable[[Metric], str] = _in_full) -> list[list[str]]:
    """The table that sets several systems side by side, or no row where there is only one.

    The first row names the systems, and each other begins with what was measured. It names no
    winner, since that is a rule's job.
    """
    played = [arm for arm in result.arms if was_played(result, arm.system)]
    n_systems = collections.Counter(arm.suite.name for arm in played)
    arms = [arm for arm in played if n_systems[arm.suite.name] > 1]
    named = {decision.metric for decision in result.decisions}
    rows: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for arm in arms:
        prefix = f"{arm.suite.name}: " if len(arms) > n_systems[arm.suite.name] else ""
        for metric in worth_showing(result, of_arm(result.metrics, arm)):
            if not metric.power or metric.metric in named:
                rows[prefix + metric.metric][arm.system] = cell(metric)
        for cost in of_arm(result.costs, arm):
            for name, (field, write) in _SPENDING.items():
                value = getattr(cost, field)
                rows[prefix + name][arm.system] = "-" if value is None else write(value)
    systems = list(dict.fromkeys(arm.system for arm in arms))
    names = [_STORED.sub("", system, count=1) for system in systems]
    header = ["", *(names if len(set(names)) == len(names) else systems)]
    body = [[name, *(row.get(system, "-") for system in systems)] for name, row in rows.items()]
    return [header, *body] if body else []


_SPENDING: dict[str, tuple[str, Callable[[float], str]]] = {
    "cost": ("cost", money),
    "tokens": ("total_tokens", "{:,}".format),
    "median latency": ("latency_median", seconds),
    "p95 latency": ("latency_p95", seconds),
}
"""The scoreboard's last rows, each with its field of `Cost` and the way to write it."""
