"""The result for a pull-request comment or a job summary.

Many more people read those than may read customers' conversations. So it has figures, causes and
case ids, and nothing that was said, called or returned.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from oloproof.model.result import Action, Decision, Metric, Result, State
from oloproof.model.words import count, some
from oloproof.privacy import redacted
from oloproof.privacy.keys import replaced
from oloproof.reports import causes, terminal, wording

_BUDGET = 60_000
"""Bytes. A GitHub comment holds 65,536 characters, the tightest limit of those we aim at."""
_ROWS = 40
_PARAGRAPHS = 10
_CAUSES = 10
_QUOTE = 3
"""This many words in a row, if a conversation has them too, are taken for a quote of it."""
_PLACE_IN_CODE = re.compile(r"[\w.]+ at \S+:\d+ in \S+")
_WORD = re.compile(r"\w+")
_MARKS = {State.PASS: "✅", State.FAIL: "❌", Action.ALLOW: "✅", Action.BLOCK: "❌"}
_BREAK = "\N{ZERO WIDTH SPACE}"


def result_markdown(result: Result) -> str:
    """The gate first. Whole blocks are left off the end where they would not fit."""
    result = redacted(result)
    sections = _head, _rules, _account, _scoreboard, _failures, _metrics, _judges, _mutated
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


def _block(text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}text\n{wording.printable(text)}\n{fence}"


def _cell(text: str) -> str:
    return _code(text, 200).replace("\\|", f"\\{_BREAK}|").replace("|", "\\|")


def _table(header: Sequence[str], *rows: Sequence[str]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows[:_ROWS])]
    rest = f"\n\nAnd {len(rows) - _ROWS:,} more." if len(rows) > _ROWS else ""
    return "\n".join(lines) + rest


def _ids(ids: Iterable[str]) -> str:
    return some(map(_code, ids), 15)


def _listings(lists: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for what, ids in lists.items():
        yield f"- {_prose(what)} ({len(ids):,}): {_ids(ids) or 'none'}"


def _head(result: Result) -> Iterator[str]:
    if (gate := result.gate) is None:
        yield "## oloproof: measured, with no policy to decide"
    else:
        mark = _MARKS.get(gate.release_action, "⚠️")
        yield f"## {mark} oloproof gate: {gate.release_action} (exit {gate.exit_code})"
        brief = attrs.evolve(gate, blockers=tuple(map(_without_error, gate.blockers)))
        yield f"Why: {_prose(wording.gate_reason(brief))}."
    if failed := result.run.failed_tests:
        names = some(_code(name, 200) for name in failed)
        yield f"{wording.ordinary_failures(result.run)}: {names}"
    for warning in result.warnings[:_PARAGRAPHS]:
        is_fault = result.run.fault and result.run.fault in warning
        yield f"> ⚠️ {_prose(_without_error(warning) if is_fault else warning)}"
    if rest := result.warnings[_PARAGRAPHS:]:
        yield f"> ⚠️ The HTML report has {count(len(rest), 'more warning')}."
    yield from map(_prose, result.notes[:_PARAGRAPHS])
    if cost := wording.run_cost(result):
        yield f"Cost: {_prose(cost)}."


def _without_error(explanation: str) -> str:
    """What happened, less the error that follows a colon, which may quote a reply or a row."""
    what, colon, _ = explanation.partition(": ")
    return f"{what} (the log says why)" if colon else what


def _rule_row(decision: Decision, result: Result) -> list[str]:
    state = f"{_MARKS.get(decision.state, '⚠️')} {_prose(decision.state)}"
    if decision.state != State.PASS and not decision.blocks:
        state += " (does not block)"
    metric = _cell(decision.metric)
    if decision.measured.baseline:
        metric += " difference"
    name = _cell(wording.rule_name(decision, result))
    return [state, name, metric, _cell(wording.finding(decision)), _prose(decision.requirement)]


def _rules(result: Result) -> Iterator[str]:
    ranked = sorted(result.decisions, key=wording.urgency)
    if ranked:
        header = "Decision", "Rule", "Metric", f"Estimate [{wording.level(result)}]", "Wanted"
        yield _table(header, *(_rule_row(decision, result) for decision in ranked))
    explained = [
        d for d in ranked if d.state is not State.PASS or d.notes or wording.regressions(d)
    ]
    for decision in explained[:_PARAGRAPHS]:
        name = _code(wording.rule_name(decision, result))
        reasons = _code(", ".join(decision.reasons))
        explanation = f"{name}: {_prose(decision.explanation)} ({reasons})."
        yield " ".join([explanation, *map(_prose, decision.notes)])
        yield from _listings(wording.regressions(decision))
        if decision.advice:
            yield _block(f"next: {decision.advice}")


def _account(result: Result) -> Iterator[str]:
    facts = wording.unmeasured(result)
    if facts:
        yield "### Outside the rules"
    for fact in facts[:_ROWS]:
        mark = "❌ " if wording.blocks(fact) else ""
        cases = f" Cases: {_ids(fact.case_ids)}" if fact.case_ids else ""
        explanation = _prose(_without_error(fact.explanation))
        yield f"{mark}{wording.treatment(fact)}: {explanation}.{cases}"
        if fact.advice:
            yield _block(f"next: {fact.advice}")
    if facts[_ROWS:]:
        yield f"And {len(facts) - _ROWS:,} more."


def _scoreboard(result: Result) -> Iterator[str]:
    if rows := wording.scoreboard(result):
        yield f"### Systems, with {wording.level(result)}s"
        yield _table(*([text and _cell(text) for text in row] for row in rows))


def _metrics(result: Result) -> Iterator[str]:
    for pair in result.comparisons:
        yield f"### {_code(wording.pair_name(pair), 300)}"
        yield _figures(result, wording.of_arm(result.differences, pair))
        yield from _listings(wording.pairing(pair))
    for arm in result.arms:
        yield f"### {_code(wording.arm_name(arm))}: {wording.size(arm)}"
        yield _figures(result, wording.of_arm(result.metrics, arm))
        if spent := wording.spending(result, arm):
            yield f"- {spent}"
        yield from _listings(wording.instability(result, arm))


def _figures(result: Result, metrics: Iterable[Metric]) -> str:
    rows = [
        [_cell(metric.metric), _cell(wording.estimate(metric)), wording.counts_and_tally(metric)]
        for metric in wording.worth_showing(result, metrics)
    ]
    return _table(("Metric", f"Estimate [{wording.level(result)}]", "Counts"), *rows)


def _judges(result: Result) -> Iterator[str]:
    rows = []
    for trust in result.judges:
        valid = "yes" if trust.valid else f"no: {_prose(trust.problems[0])}"
        agreement = _cell(wording.rate(trust.agreement))
        rows.append([_cell(trust.metric), valid, f"{trust.n_labels:,}", agreement])
    if rows:
        yield "### Judges"
        yield _table(("Metric", "Validated", "Labels", "Agreement with people"), *rows)


def _mutated(result: Result) -> Iterator[str]:
    for lines in terminal.mutation_lines(result):
        yield _block("\n".join(text for text, _ in lines))


def _failures(result: Result) -> Iterator[str]:
    shown = causes.leading(result, _CAUSES)
    if not shown:
        return
    yield f"### Failing or missing: {causes.headline(result)}"
    yield from (_cause(cause, result) for cause in shown)
    if hidden := len(causes.causes(result.failure_groups)) - len(shown):
        yield f"And {count(hidden, 'other cause')}."
    for shrunk in causes.shrunk_scripts(result):
        turns = ", ".join(f"turn {number}" for number in shrunk.turn_numbers)
        note = f" {_prose(shrunk.note)}" if shrunk.note else ""
        yield f"Shrunk: {_prose(causes.shrunk_title(shrunk))}: {turns}.{note}"
    command = _code(f"oloproof inspect {result.run.id} --failures")
    yield f"The conversations are in the HTML report, and {command} prints them."


def _cause(cause: causes.Cause, result: Result) -> str:
    group = cause.first
    title = causes.what_failed(cause)
    if group.cause:
        _, case, trial = causes.find_trial(result, group.example)
        title += f": {_without_quotes(group.cause, terminal.evidence(case, trial.recording))}"
    place = causes.place(cause, result)
    where = f" in {_code(place)}" if place else ""
    details = [f"cases: {_ids(cause.case_ids)}"]
    if concentration := causes.concentration(cause, most_words=_QUOTE - 1):
        details.append(_prose(concentration))
    if group.divergence:
        part = causes.divergence_place(group.divergence)
        details.append(f"{_code(group.example[2])} first differs from the baseline in {part}")
    return "\n  - ".join([f"- {len(cause.trials):,}: {_code(title, 250)}{where}", *details])


def _without_quotes(cause: str, conversation: str) -> str:
    """The cause, less what it repeats of the conversation.

    What stood in quotation marks is gone already, but a user's own reason or exception may hold
    an answer bare. A run of words counts as a quote, in any letter case. So does a cause with no
    word of its own, and any word that is unlike plain lower-case English, such as a name.
    """
    if _PLACE_IN_CODE.fullmatch(cause):
        return cause
    names = {x for x in _WORD.findall(conversation) if not (x.isascii() and x.islower())}
    said = _words(conversation)
    found = list(_WORD.finditer(cause))
    words = _words(cause)
    if {*words} <= {*said}:
        return "..."
    runs = {said[start : start + _QUOTE] for start in range(len(said))}
    # Each line of the transcript has a label, and then what was said.
    runs |= {_words(line[terminal.MARGIN :]) for line in conversation.splitlines()}
    spans = [
        (found[start].start(), found[end - 1].end(), "...")
        for start in range(len(words))
        for end in range(start + 1, min(start + _QUOTE, len(words)) + 1)
        if words[start:end] in runs or (end == start + 1 and found[start][0] in names)
    ]
    return re.sub(r"\.\.\.(?:[ ,:?!.]*\.\.\.)+", "...", replaced(cause, spans))


def _words(text: str) -> tuple[str, ...]:
    return tuple(word.casefold() for word in _WORD.findall(text))
