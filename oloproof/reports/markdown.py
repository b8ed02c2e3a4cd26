"""The result for a pull-request comment or a job summary."""

from __future__ import annotations

import html
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from oloproof.model.masking import redacted
from oloproof.model.result import Action, Decision, Metric, Result, State
from oloproof.model.words import count, some
from oloproof.reports import causes, selection, wording
from oloproof.reports.transcript import transcript

_BUDGET = 60_000
"""Bytes. A GitHub comment holds 65,536 characters, the tightest limit of those we aim at."""
_ROWS = 40
_PARAGRAPHS = 10
_CAUSES = 10
_TRANSCRIPT_LENGTH = 2_500
_MARKS = {State.PASS: "✅", State.FAIL: "❌", Action.ALLOW: "✅", Action.BLOCK: "❌"}
_BREAK = "\N{ZERO WIDTH SPACE}"


def result_markdown(result: Result) -> str:
    """The gate first. Whole blocks are left off the end where they would not fit."""
    result = redacted(result)
    sections = _head, _rules, _failures, _shrunk, _comparisons, _metrics, _judges, _examples
    blocks = []
    size = 0
    for block in itertools.chain.from_iterable(section(result) for section in sections):
        size += len(block.encode()) + 2
        if size > _BUDGET:
            blocks.append("The rest is left out for size; it is in the HTML report.")
            break
        blocks.append(block)
    facts = "; ".join(
        filter(None, [wording.run_facts(result.run), wording.model_usage(result.run.usage)])
    )
    return "\n\n".join([*blocks, f"<sub>{_code(result.run.id)}: {_prose(facts)}</sub>"]) + "\n"


def _plain(text: str, limit: int) -> str:
    return wording.printable(wording.one_line(text, limit))


def _prose(text: str) -> str:
    """Text that makes no markup, link, emoji or mention."""
    unlinked = re.sub(r"(?i)(?<=[@#])|(?<=:)(?=\S)|(?<=www)(?=\.)", _BREAK, _plain(text, 600))
    return re.sub(r"[\\`*_\[\]<>&|~$!#]", r"\\\g<0>", unlinked)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str, limit: int = 100) -> str:
    plain = _plain(text, limit) or " "
    fence = _fence(plain, 1)
    pad = " " if "`" in plain else ""
    return fence + pad + plain + pad + fence


def _cell(text: str) -> str:
    return _code(text).replace("\\|", f"\\{_BREAK}|").replace("|", "\\|")


def _block(text: str) -> str:
    if len(text) > _TRANSCRIPT_LENGTH:  # The verdicts are at the end.
        half = _TRANSCRIPT_LENGTH // 2
        text = f"{text[:half]}\n[...]\n{text[-half:]}"
    fence = _fence(text, 3)
    return f"{fence}text\n{wording.printable(text)}\n{fence}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    listed = list(rows)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *listed[:_ROWS])]
    rest = f"\n\nAnd {len(listed) - _ROWS:,} more." if len(listed) > _ROWS else ""
    return "\n".join(lines) + rest


def _head(result: Result) -> Iterator[str]:
    if (gate := result.gate) is None:
        yield "## oloproof: measured, with no policy to decide"
    else:
        mark = _MARKS.get(gate.release_action, "⚠️")
        yield f"## {mark} oloproof gate: {gate.release_action} (exit {gate.exit_code})"
        yield f"Why: {_prose(wording.gate_reason(gate))}."
    if failed := result.run.failed_tests:
        names = some(_code(name, 200) for name in failed)
        yield f"{wording.ordinary_failures(result.run)}: {names}"
    yield from (f"> ⚠️ {_prose(warning)}" for warning in result.warnings[:_PARAGRAPHS])
    if rest := result.warnings[_PARAGRAPHS:]:
        yield f"> ⚠️ The HTML report has {count(len(rest), 'more warning')}."
    yield from map(_prose, result.notes[:_PARAGRAPHS])
    if cost := wording.run_cost(result):
        yield f"Cost: {_prose(cost)}."


def _rule_row(decision: Decision, result: Result) -> list[str]:
    state = f"{_MARKS.get(decision.state, '⚠️')} {_prose(decision.state)}"
    if decision.state != State.PASS and not decision.blocks:
        state += " (does not block)"
    metric = _cell(decision.metric)
    if decision.measured.baseline:
        metric += " difference"
    found = _code(wording.estimate(decision.measured, decision.limits))
    if decision.adjusted:
        basis = _prose(wording.adjusted_basis(decision))
        found += f" by the judge, {_code(wording.adjusted(decision))} adjusted ({basis})"
    name = _cell(wording.rule_name(decision, result))
    return [state, name, metric, found, _prose(decision.requirement)]


def _rules(result: Result) -> Iterator[str]:
    ranked = sorted(result.decisions, key=selection.urgency)
    if ranked:
        header = "Decision", "Rule", "Metric", f"Estimate [{wording.level(result)}]", "Wanted"
        yield _table(header, (_rule_row(decision, result) for decision in ranked))
    explained = [
        d for d in ranked if d.state is not State.PASS or d.notes or wording.regressions(d)
    ]
    for decision in explained[:_PARAGRAPHS]:
        name = _code(wording.rule_name(decision, result))
        reasons = _code(", ".join(decision.reasons))
        explanation = f"{name}: {_prose(decision.explanation)} ({reasons})."
        yield " ".join([explanation, *map(_prose, decision.notes)])
        for what, ids in wording.regressions(decision).items():
            yield f"- {what} ({len(ids):,}): {some(map(_code, ids), 15)}"
        if decision.advice:
            yield _block(f"next: {decision.advice}")


def _failures(result: Result) -> Iterator[str]:
    shown = causes.leading(result, _CAUSES)
    if shown:
        yield f"### Failing or missing: {causes.headline(result)}"
    for cause in shown:
        place = causes.place(cause, result)
        where = f" in {_code(place)}" if place else ""
        lines = [f"- {len(cause.trials):,}: {_code(causes.title(cause), 250)}{where}"]
        lines += [f"  - {_prose(phrase)}" for phrase in causes.details(cause)]
        yield "\n".join(lines)
    if hidden := len(causes.causes(result.failure_groups)) - len(shown):
        yield f"And {count(hidden, 'other cause')}."


def _shrunk(result: Result) -> Iterator[str]:
    for shrunk in causes.shrunk_scripts(result):
        yield f"Shrunk: {_prose(causes.shrunk_title(shrunk))}. {_prose(shrunk.note)}".rstrip()
        yield _block("\n".join(causes.shrunk_turns(shrunk)))


def _metric_row(metric: Metric) -> list[str]:
    counts = "; ".join(filter(None, [wording.counts(metric), wording.preferences(metric)]))
    return [_cell(metric.metric), _code(wording.estimate(metric)), counts]


def _figures(result: Result, metrics: Iterable[Metric]) -> str:
    rows = map(_metric_row, selection.worth_showing(result, metrics))
    return _table(("Metric", f"Estimate [{wording.level(result)}]", "Counts"), rows)


def _comparisons(result: Result) -> Iterator[str]:
    for pair in result.comparisons:
        yield f"### {_code(pair.system)} minus {_code(pair.baseline)}, in {_code(pair.suite)}"
        yield _figures(result, selection.of_arm(result.differences, pair.suite, pair.system))
        for what, ids in wording.pairing(pair).items():
            yield f"- {what} ({len(ids):,}): {some(map(_code, ids), 15) or 'none'}"


def _metrics(result: Result) -> Iterator[str]:
    for arm in result.arms:
        key = arm.suite.name, arm.system
        yield f"### {_code(wording.arm_name(arm))}: {wording.size(arm)}"
        yield _figures(result, selection.of_arm(result.metrics, *key))
        for cost in filter(None, map(wording.spending, selection.of_arm(result.costs, *key))):
            yield f"- {cost}"
        for what, ids in wording.instability(result, arm):
            yield f"- {_prose(what)} ({len(ids):,}): {some(map(_code, ids), 15)}"


def _judges(result: Result) -> Iterator[str]:
    rows = [
        [
            _cell(trust.metric),
            "yes" if trust.valid else f"no: {_prose(trust.problems[0])}",
            f"{trust.n_labels:,}",
            _code(wording.rate(trust.agreement)),
        ]
        for trust in result.judges
    ]
    if rows:
        yield "### Judges"
        yield _table(("Metric", "Validated", "Labels", "Agreement with people"), rows)


def _examples(result: Result) -> Iterator[str]:
    examples = dict.fromkeys(cause.first.example for cause in causes.leading(result, _CAUSES))
    if examples:
        yield "### An example of each cause"
    for key in examples:
        arm, case, trial = causes.find_trial(result, key)
        words = filter(None, [wording.trial_name(case), wording.trouble(trial)])
        title = _plain(": ".join(words), 200)
        # Markdown is not read inside the tag, but mentions and links are, unless they are code.
        body = _block(transcript(arm.suite, case, trial))
        summary = f"<summary><code>{html.escape(title)}</code></summary>"
        yield f"<details>{summary}\n\n{body}\n\n</details>"
