"""One trial as text: the whole conversation, the output and every verdict."""

from __future__ import annotations

from collections.abc import Iterator

from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import Turn, as_text
from oloproof.model.run import Suite
from oloproof.reports.wording import judged_what, printable, steps

_MARGIN = 15


def _entry(label: str, value: object) -> str:
    """Further lines are indented, so that no text can pass for another entry."""
    text = printable(as_text(value)).replace("\n", "\n" + " " * _MARGIN)
    return f"{label:<{_MARGIN - 1}} {text}"


def _turn(turn: Turn) -> Iterator[str]:
    user = "user" if turn.asked_by == "script" else "user (sim)"
    yield _entry(f"{turn.index} {user}", "(not recorded)" if turn.asked is None else turn.asked)
    for label, text in steps(turn):
        yield _entry(f"  {label}", text)
    yield _entry("  assistant", "(no answer)" if turn.answer is None else turn.answer)


def evidence(case: Case, recording: Recording) -> str:
    """What was asked, answered and expected, with no verdict."""
    conversation, lines = recording.conversation, []
    if conversation is None or case.script is None or len(case.input) > 1:
        brief = case.input
        if conversation is not None and isinstance(brief, dict):
            brief = {key: value for key, value in brief.items() if key != "turns"}
        lines.append(_entry("input", brief))
    if conversation is not None:
        lines += [line for turn in conversation.turns for line in _turn(turn)]
        played = len(conversation.turns)
        if conversation.truncated:
            why = f": {conversation.ended}" if conversation.ended else ""
            lines.append(
                _entry("truncated", f"after {played} of {conversation.declared_turns} turns{why}")
            )
            lines += [_entry("  unanswered", text) for text in (case.script or [])[played:]]
        elif conversation.ended:
            lines.append(_entry("ended", conversation.ended))
    if recording.output is not None:
        lines.append(_entry("output", recording.output))
    if case.expected is not None:
        lines.append(_entry("expected", case.expected))
    return "\n".join(lines)


def _verdict(judgment: Judgment, by_judge: bool) -> str:
    text = judged_what(judgment)
    if judgment.error is not None:
        text += f": {judgment.error}" + f"\n{judgment.rationale}" * bool(judgment.rationale)
    elif judgment.rationale:
        text += f": {judgment.rationale}"
        text += " (the judge's words, not verified)" * by_judge
    return _entry(judgment.word.upper() if judgment.passed is not None else judgment.word, text)


def transcript(suite: Suite, case: Case, trial: Trial) -> str:
    judges, recording = suite.judges, trial.recording
    verdicts = [_verdict(judgment, judgment.criterion in judges) for judgment in trial.judgments]
    if recording.error is not None:
        verdicts.append(_entry("missing", recording.error))
    if recording.traceback:
        verdicts.append(_entry("", recording.traceback))
    return "\n".join([evidence(case, recording), "", *verdicts]).rstrip()
