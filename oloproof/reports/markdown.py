"""The result for a pull-request comment or a job summary."""

from __future__ import annotations

import html
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from oloproof.model.result import Action, Decision, Metric, Result, State
from oloproof.model.words import count, some
from oloproof.reports import wording
from oloproof.reports.transcript import transcript

_BUDGET = 60_000
"""Bytes. A GitHub comment holds 65,536 characters, the tightest limit of those we aim at."""
_ROWS = 40
_TRANSCRIPTS = 10
_TRANSCRIPT_LENGTH = 2_500
_MARKS = {State.PASS: "✅", State.FAIL: "❌", Action.ALLOW: "✅", Action.BLOCK: "❌"}
_BREAK = "\N{ZERO WIDTH SPACE}"


def result_markdown(result: Result) -> str:
    """The gate first. Whole blocks are left off the end where they would not fit."""
    sections = _head, _rules, _comparisons, _metrics, _judges, _troubles
    blocks, size = [], 0
    for block in itertools.chain.from_iterable(section(result) for section in sections):
        if (size := size + len(block.encode()) + 2) > _BUDGET:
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
    fence = _fence(plain := _plain(text, limit) or " ", 1)
    pad = " " * ("`" in plain)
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
    rest = f"\n\nAnd {len(listed) - _ROWS:,} more." * (len(listed) > _ROWS)
    return "\n".join(lines) + rest


def _head(result: Result) -> Iterator[str]:
    if (gate := result.gate) is None:
        yield "## oloproof: measured, with no policy to decide"
    else:
        mark = _MARKS.get(gate.release_action, "⚠️")
        yield f"## {mark} oloproof gate: {gate.release_action} (exit {gate.exit_code})"
        yield f"Why: {_prose(wording.gate_reason(gate))}."
    yield from (f"> ⚠️ {_prose(warning)}" for warning in result.warnings[:10])


def _rules(result: Result) -> Iterator[str]:
    def row(decision: Decision) -> list[str]:
        waived = " (does not block)" * (decision.state != State.PASS and not decision.blocks)
        return [
            f"{_MARKS.get(decision.state, '⚠️')} {_prose(decision.state)}{waived}",
            _cell(wording.rule_name(decision, result)),
            _cell(decision.metric) + " difference" * bool(decision.measured.baseline),
            _code(wording.estimate(decision.measured, decision.limits)),
            _prose(decision.requirement),
        ]

    ranked = sorted(result.decisions, key=wording.urgency)
    if ranked:
        header = "Decision", "Rule", "Metric", f"Estimate [{wording.level(result)}]", "Wanted"
        yield _table(header, map(row, ranked))
    for decision in [d for d in ranked if d.state is not State.PASS][:10]:
        name, reasons = _code(wording.rule_name(decision, result)), ", ".join(decision.reasons)
        yield f"{name}: {_prose(decision.explanation)} ({_code(reasons)})."
        if decision.advice:
            yield _block(f"next: {decision.advice}")


def _figures(result: Result, metrics: Iterable[Metric]) -> str:
    rows = (
        [_cell(metric.metric), _code(wording.estimate(metric)), wording.counts(metric)]
        for metric in wording.telling(result, metrics)
    )
    return _table(("Metric", f"Estimate [{wording.level(result)}]", "Counts"), rows)


def _comparisons(result: Result) -> Iterator[str]:
    for pair in result.comparisons:
        yield f"### {_code(pair.system)} minus {_code(pair.baseline)}, in {_code(pair.suite)}"
        yield _figures(result, wording.own(result.differences, pair.suite, pair.system))
        for what, ids in wording.pairing(pair).items():
            yield f"- {what} ({len(ids):,}): {some(map(_code, ids), 15) or 'none'}"


def _metrics(result: Result) -> Iterator[str]:
    for arm in result.arms:
        key = arm.suite.name, arm.system
        yield f"### {_code(wording.arm_name(arm))}: {wording.size(arm)}"
        yield _figures(result, wording.own(result.metrics, *key))
        for cost in filter(None, map(wording.spending, wording.own(result.costs, *key))):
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


def _troubles(result: Result) -> Iterator[str]:
    if troubled := wording.troubled(result):
        first = f", first {_TRANSCRIPTS}" * (len(troubled) > _TRANSCRIPTS)
        yield f"### Failing or missing: {count(len(troubled), 'conversation')}{first}"
    for arm, case, trial in troubled[:_TRANSCRIPTS]:
        title = _plain(f"{wording.trial_name(case)}: {wording.trouble(trial)}", 200)
        # Markdown is not read inside the tag, but mentions and links are, unless they are code.
        body = _block(transcript(arm.suite, case, trial))
        summary = f"<summary><code>{html.escape(title)}</code></summary>"
        yield f"<details>{summary}\n\n{body}\n\n</details>"
