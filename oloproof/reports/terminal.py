"""A result for a terminal: the summary that is read in ten seconds, and one trial in full.

A red summary fits one screen. It is built in passages, each with a need, and the least needed
ones are left out until the rest fit.
"""

from __future__ import annotations

import enum
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import Conversation, ToolCall, Turn, as_text, user_side
from oloproof.model.result import Action, Decision, Fact, Gate, Metric, Result, State, TurnCount
from oloproof.model.run import Suite
from oloproof.model.words import count, some
from oloproof.privacy import redacted
from oloproof.reports import causes, coverage, wording

Line = tuple[str, str | None]
"""Text, and its style: `bold`, `green`, `red` or `yellow`."""
_RerunCommand = Callable[[Trial], str]

SCREEN = 30
"""The lines of a red summary, with the gate's line and whatever stands around them."""
MARGIN = 15
"""The column in which each entry of a transcript begins, after its label."""

_CAUSES = 5
_MANY = 10
_WIDEST = 140
_COLOURS = {State.PASS: "green", State.FAIL: "red", Action.ALLOW: "green", Action.BLOCK: "red"}


class _Need(enum.IntEnum):
    """How much the reader of a red summary needs a passage, the most first."""

    ALWAYS = enum.auto()
    FIRST = enum.auto()
    """The causes that block, the main one's details, the first warnings, and the systems' table."""
    SOON = enum.auto()
    """Further blocks and causes, and the figures that they rest on."""
    LATER = enum.auto()
    """Their details, and what passed."""
    LAST = enum.auto()


@attrs.frozen(eq=False)
class _Passage:
    need: _Need
    lines: Sequence[Line]


@attrs.frozen(eq=False)
class _Section:
    title: str | None
    passages: list[_Passage]


def _plain(need: _Need, *texts: str, style: str | None = None) -> _Passage:
    return _Passage(need, [(text, style) for text in texts])


def summary(
    result: Result, rerun: _RerunCommand | None = None, room: int | None = SCREEN - 2
) -> list[Line]:
    """Everything but the gate's line.

    `rerun` gives the command that plays one trial again. Where the gate blocks, the summary keeps
    to `room` lines, unless that is None. The first decision of each rule that blocks always stays.
    """
    result = redacted(result)
    sections = [
        *_arms(result),
        *_scoreboard(result),
        *_differences(result),
        *_failures(result, rerun),
        *_mutated(result),
        _Section("rules", list(_rules(result))),
        _Section("outside the rules", list(_account(result))),
        _Section(None, list(_notes(result))),
    ]
    whole = _lines(sections)
    is_red = result.gate is not None and result.gate.release_action is Action.BLOCK
    if room is None or not is_red or len(whole) <= room:
        return whole
    lines = _fitted(sections, room - 1)
    left_out = count(len(whole) - len(lines), "line")
    return [*lines, (f"left out {left_out}, which -v and the reports show", None)]


def _fitted(sections: list[_Section], room: int) -> list[Line]:
    """The lines of the passages that there is room for, taken in the order of their need."""
    passages = [(passage, section) for section in sections for passage in section.passages]
    kept: set[_Passage] = set()
    begun: set[_Section] = set()
    used = -1  # The first section has no blank line before it.
    for passage, section in sorted(passages, key=lambda pair: pair[0].need):
        heading = 0 if section in begun else 1 + bool(section.title)
        if passage.need is _Need.ALWAYS or used + heading + len(passage.lines) <= room:
            used += heading + len(passage.lines)
            kept.add(passage)
            begun.add(section)
    return _lines(_Section(s.title, [p for p in s.passages if p in kept]) for s in sections)


def _lines(sections: Iterable[_Section]) -> list[Line]:
    lines: list[Line] = []
    for section in sections:
        if not section.passages:
            continue
        if lines:
            lines.append(("", None))
        if section.title:
            lines.append((section.title, "bold"))
        lines += [line for passage in section.passages for line in passage.lines]
    # Only the indent starts a line: a name with a line break cannot pose as our output.
    return [(wording.printable(text).replace("\n", "\\n"), style) for text, style in lines]


def failure_lines(result: Result, limit: int) -> list[Line]:
    """The causes alone, each with its cases."""
    return _lines(_failures(redacted(result), None, limit, with_cases=True))


def mutation_lines(result: Result) -> list[list[Line]]:
    """What the checks made of spoiled conversations, for each suite and system."""
    return [_lines([section]) for section in _mutated(result)]


def gate_line(gate: Gate) -> Line:
    """The last line of a run. The gate must be a redacted result's, as it may quote an error."""
    reason = wording.printable(" ".join(wording.gate_reason(gate).split()))
    text = f"oloproof gate: {gate.release_action} (exit {gate.exit_code}): {reason}"
    return text, _COLOURS.get(gate.release_action, "yellow")


def summary_text(result: Result, room: int | None = SCREEN - 2) -> str:
    result = redacted(result)
    closing = [("", None), gate_line(result.gate)] if result.gate else []
    return "\n".join(text for text, _ in [*summary(result, room=room), *closing])


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table as lines. No cell is wrapped or cut, so that ids can be copied and lines searched."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _indented(texts: Iterable[str]) -> list[str]:
    return [f"  {text}" for text in texts if text]


def _listing(what: str, ids: Sequence[str]) -> str:
    return f"  {what} ({len(ids)}): {some(ids, 8) or 'none'}"


def _metrics(result: Result, metrics: Iterable[Metric], least: _Need) -> Iterator[_Passage]:
    """A passage for each metric. None is needed more than `least`."""
    shown = list(wording.worth_showing(result, metrics))
    blocking = {_identity(decision.measured) for decision in result.decisions if decision.blocks}
    width = max((len(metric.metric) for metric in shown), default=0)
    for metric in shown:
        texts = [f"{metric.metric:<{width}}  {wording.estimate(metric)}  {wording.counts(metric)}"]
        # A crash leaves missing even the turns to which the check does not apply.
        if len(turns := [turn for turn in metric.by_turn if turn.n_observed]) > 1:
            texts.append(f"{'':<{width}}  by turn {some(map(_on_turn, turns), 8)}")
        if tally := wording.preferences(metric):
            texts.append(f"{'':<{width}}  {tally}")
        need = _Need.SOON if _identity(metric) in blocking else _Need.LATER
        yield _plain(max(need, least), *_indented(texts))


def _identity(metric: Metric) -> tuple[str, str, str, str | None]:
    return metric.suite, metric.system, metric.metric, metric.baseline


def _on_turn(turn: TurnCount) -> str:
    missing = f" ({turn.n_missing} missing)" if turn.n_missing else ""
    return f"{turn.turn}: {turn.estimate:.2f}{missing}"


def _arms(result: Result) -> Iterator[_Section]:
    for arm in result.arms:
        name = wording.arm_name(arm)
        if not arm.trials:
            yield _Section(None, [_plain(_Need.SOON, f"{name}: no case was played")])
            continue
        least = _Need.LAST if arm.is_baseline else _Need.SOON
        passages = list(_metrics(result, wording.of_arm(result.metrics, arm), least))
        texts = _indented([wording.spending(result, arm)])
        texts += [_listing(what, ids) for what, ids in wording.instability(result, arm).items()]
        passages += [_plain(_Need.LAST, text) for text in texts]
        yield _Section(f"{name}: {wording.size(arm)}, {wording.level(result)}s", passages)


def _scoreboard(result: Result) -> Iterator[_Section]:
    """A line for each system, or a column where its many metrics would not fit on a line."""

    def cell(metric: Metric) -> str:
        return wording.estimate(metric).partition(" ")[0] + ("*" if metric.n_missing else "")

    if rows := wording.scoreboard(result, cell):
        texts = aligned(list(zip(*rows, strict=True)))
        if len(texts[0]) > _WIDEST:
            texts = aligned(rows)
        # Two systems are a candidate and its baseline, whose differences say more.
        need = _Need.FIRST if len(rows[0][1:]) > 2 else _Need.LATER
        has_missing = any(text.endswith("*") for row in rows[1:] for text in row[1:])
        title = "systems (* some values are missing)" if has_missing else "systems"
        yield _Section(title, [_plain(need, *_indented(texts))])


def _differences(result: Result) -> Iterator[_Section]:
    for pair in result.comparisons:
        passages = list(_metrics(result, wording.of_arm(result.differences, pair), _Need.SOON))
        for what, ids in wording.pairing(pair).items():
            need = _Need.SOON if ids else _Need.LAST
            alarm = "red" if ids and what == "got worse" else None
            passages.append(_plain(need, _listing(what, ids), style=alarm))
        yield _Section(wording.pair_name(pair), passages)


def _failures(
    result: Result, rerun: _RerunCommand | None, limit: int = _CAUSES, *, with_cases: bool = False
) -> Iterator[_Section]:
    """The causes, and then each shrunk script."""
    shown = causes.leading(result, limit)
    if not shown:
        return
    (main,) = causes.leading(result, 1)
    width = len(f"{len(shown[0].trials):,}")
    passages = []
    for cause in shown:
        place = causes.place(cause, result)
        where = f" [{place}]" if place else ""
        heading = f"  {len(cause.trials):>{width},}  {causes.title(cause)}{where}"
        phrases = causes.details(cause)
        if with_cases and len(cause.case_ids) > 1:
            phrases.append(f"cases: {some(cause.case_ids, 12)}")
        details = [" " * (width + 4) + phrase for phrase in phrases]
        if cause == main:
            passages += [_plain(_Need.ALWAYS, heading), _plain(_Need.FIRST, *details)]
        else:
            need = _Need.SOON if causes.is_aside(cause, result) else _Need.FIRST
            passages += [_plain(need, heading), _plain(_Need.LATER, *details)]
    commands = []
    if (total := len(causes.causes(result.failure_groups))) > len(shown):
        every = f"oloproof failures {result.run.id} --limit {total}"
        commands.append(f"  all {total:,} causes: {every}")
    arm, _, trial = causes.find_trial(result, main.first.example)
    # A judge's failures are all one cause here, since only a model can sort its reasons.
    if main.first.criterion in arm.suite.judges and len(main.trials) >= _MANY and not with_cases:
        commands.append(f"  by theme:  oloproof failures {result.run.id} --model MODEL")
    if trial.node_id:
        command = rerun(trial) if rerun else shlex.join(["pytest", trial.node_id])
        commands.append(f"  rerun one: {command}")
    reading = ["oloproof", "inspect", result.run.id, "--case", trial.case_id]
    passages.append(_plain(_Need.FIRST, *commands))
    passages.append(_plain(_Need.ALWAYS, f"  read one:  {shlex.join(reading)}"))
    yield _Section(f"failing or missing: {causes.headline(result)}", passages)

    for shrunk in causes.shrunk_scripts(result):
        need = _Need.FIRST if shrunk in causes.shrunk_for(main, result)[:1] else _Need.LATER
        keep = f"keep it: {causes.pin_command(shrunk, result)}"
        texts = [*causes.shrunk_lines(shrunk), shrunk.note, keep]
        yield _Section(f"shrunk: {causes.shrunk_title(shrunk)}", [_plain(need, *_indented(texts))])


def _mutated(result: Result) -> Iterator[_Section]:
    for mutated in result.mutated:
        passages = [_plain(_Need.FIRST, f"  {coverage.mutation_headline(mutated)}")]
        if rows := [coverage.mutation_row(one) for one in coverage.unnoticed(mutated)]:
            passages.append(_plain(_Need.SOON, *_indented(aligned([coverage.COLUMNS, *rows]))))
        for position, text in enumerate(_indented(coverage.about_checks(mutated, result))):
            passages.append(_plain(_Need.SOON if position else _Need.FIRST, text, style="yellow"))
        place = wording.place(mutated.suite, mutated.system)
        yield _Section(f"mutation [{place}]" if place else "mutation", passages)


def _rules(result: Result) -> Iterator[_Passage]:
    """A rule with several blocking decisions, as by slice, is sure to keep only its worst."""
    rules = wording.by_rule(result)
    worst = {rule_id: min(own, key=wording.urgency) for rule_id, own in rules.items()}
    of_many = {d.rule_id for d in result.decisions if d.metric != worst[d.rule_id].metric}
    for decision in result.decisions:
        heading, *details = decision_lines(decision, result)
        if decision.blocks and worst[decision.rule_id] is decision:
            yield _Passage(_Need.ALWAYS, [heading, *details])
        elif decision.blocks:
            yield _Passage(_Need.SOON, [heading])
            yield _Passage(_Need.LATER, details)
        elif decision.rule_id in of_many and _is_plain_pass(decision):
            yield _Passage(_Need.LATER, [(f"{heading[0]}  {details[0][0].strip()}", heading[1])])
        else:
            yield _Passage(_Need.LATER, [heading])
            yield _Passage(_Need.LAST, details)


def _is_plain_pass(decision: Decision) -> bool:
    """Whether its figure says it all, so that a rule on every metric can give it one line."""
    has_more = decision.notes or decision.advice or wording.regressions(decision)
    return decision.state is State.PASS and not has_more


def decision_lines(decision: Decision, result: Result) -> Iterator[Line]:
    measured = decision.measured
    waived = " (does not block)" if decision.state != State.PASS and not decision.blocks else ""
    name = wording.rule_name(decision, result)
    yield f"  {decision.state}  {name}{waived}", _COLOURS.get(decision.state, "yellow")
    counts = f" ({wording.counts(measured)})" if measured.slice else ""
    found = f"{measured.metric} {wording.finding(decision)}{counts}"
    yield f"    {found}, wanted {decision.requirement}", None
    yield f"    {decision.explanation} ({', '.join(decision.reasons)})", None
    for what, ids in wording.regressions(decision).items():
        yield f"  {_listing(what, ids)}", "red" if what == "broke" else None
    for note in decision.notes:
        yield f"    {note}", None
    yield from _next(decision.advice)


def _next(advice: str) -> Iterator[Line]:
    for position, line in enumerate(advice.splitlines()):
        yield f"    {'' if position else 'next: '}{line}", None


def _account(result: Result) -> Iterator[_Passage]:
    for position, fact in enumerate(wording.unmeasured(result)):
        if fact.kind == "stopped":  # The gate's line has the cause in full, which may be long.
            fact = attrs.evolve(fact, explanation=fact.explanation.partition(": ")[0])
        if not wording.blocks(fact):
            yield _Passage(_Need.SOON, list(fact_lines(fact))[:1])
        else:
            yield _Passage(_Need.SOON if position else _Need.ALWAYS, list(fact_lines(fact)))


def fact_lines(fact: Fact) -> Iterator[Line]:
    colour = "red" if wording.blocks(fact) else None
    yield f"  {wording.treatment(fact)}  {fact.explanation}", colour
    if fact.case_ids:
        yield f"    cases: {some(fact.case_ids, 8)}", None
    yield from _next(fact.advice)


def _notes(result: Result) -> Iterator[_Passage]:
    run = result.run
    if run.failed_tests:
        text = f"{wording.ordinary_failures(run)}: {some(run.failed_tests, 3)}"
        yield _plain(_Need.ALWAYS, text, style="red")
    for position, warning in enumerate(result.warnings):
        need = _Need.FIRST if position < 2 else _Need.SOON
        yield _plain(need, f"warning: {warning}", style="yellow")
    for note in result.notes:
        yield _plain(_Need.SOON, note)
    if usage := wording.model_usage(run.usage):
        yield _plain(_Need.ALWAYS, f"models: {usage}")
    if cost := wording.run_cost(result):
        yield _plain(_Need.ALWAYS, f"cost: {cost}")
    yield _plain(_Need.ALWAYS, f"run: {run.id} ({wording.run_facts(run)})")


# The rest gives one trial as text: the whole conversation, the output and every verdict.


def transcript(suite: Suite, case: Case, trial: Trial) -> str:
    recording = trial.recording
    judges = suite.judges
    verdicts = [_verdict(judgment, judgment.criterion in judges) for judgment in trial.judgments]
    verdicts += _entries(
        ("masked", "personal data was replaced" if recording.masked else None),
        ("missing", recording.error),
        ("", recording.traceback or None),
    )
    return "\n".join([evidence(case, recording), "", *verdicts]).rstrip()


def evidence(case: Case, recording: Recording) -> str:
    """What was asked, answered and expected, with no verdict."""
    conversation = recording.conversation
    if conversation is None:
        lines = [_entry("input", case.input)]
    else:
        rest = wording.other_input(case, conversation) or None
        lines = _entries(("input", rest if isinstance(case.input, dict) else case.input))
        lines += _conversation(case, conversation)
    lines += _entries(
        ("output", recording.output),
        ("end state", wording.end_state(recording)),
        ("expected", case.expected),
    )
    return "\n".join(lines)


def _entry(label: str, value: object) -> str:
    """Further lines are indented, so that no text can pass for another entry."""
    text = wording.printable(as_text(value)).replace("\n", "\n" + " " * MARGIN)
    return f"{label:<{MARGIN - 1}} {text}"


def _entries(*entries: tuple[str, object]) -> list[str]:
    """The entries that have a value."""
    return [_entry(label, value) for label, value in entries if value is not None]


def _conversation(case: Case, conversation: Conversation) -> Iterator[str]:
    """What was said before the first turn is numbered 0."""
    for message in conversation.history:
        yield from _entries((f"0 {wording.one_line(message['role'])}", message["content"]))
        yield from map(_tool_call, map(ToolCall.from_data, message.get("tool_calls") or ()))
    for turn in conversation.turns:
        yield from _turn(turn)
    played = len(conversation.turns)
    if conversation.truncated:
        why = f": {conversation.ended}" if conversation.ended else ""
        yield _entry("truncated", f"after {played} of {conversation.declared_turns} turns{why}")
        for entry in (case.script or [])[played:]:
            yield _entry("  unanswered", user_side(entry)["asked"])
    elif conversation.ended:
        yield _entry("ended", conversation.ended)


def _turn(turn: Turn) -> Iterator[str]:
    user = "user" if turn.asked_by == "script" else "user (sim)"
    yield _entry(f"{turn.index} {user}", "(not recorded)" if turn.asked is None else turn.asked)
    for found in turn.retrieval["candidates"] if turn.retrieval else ():
        yield _entry("  retrieved", f"{found['doc_id']}: {found.get('text') or ''}")
    for part in turn.parts:
        yield _entry("  assistant", part) if isinstance(part, str) else _tool_call(part)
    if turn.structured is not None:
        yield _entry("  assistant", turn.structured)
    elif turn.answer is None and turn.refusal is None:
        yield _entry("  assistant", "(no answer)")
    yield from (_entry("  note", remark) for remark in wording.turn_remarks(turn))


def _tool_call(call: ToolCall) -> str:
    text = f"{call.name}({as_text(call.arguments)})"
    if status := wording.call_status(call):
        text += f" [{status}]"
    return _entry("  tool", " -> ".join([text, *wording.call_outcomes(call)]))


def _verdict(judgment: Judgment, by_judge: bool) -> str:
    text = wording.judged_what(judgment)
    if reason := wording.reason(judgment):
        text += f": {reason}"
        if by_judge and judgment.error is None:
            text += " (the judge's words, not verified)"
    return _entry(judgment.word.upper() if judgment.passed is not None else judgment.word, text)
