"""The conversations as data for the page's script, which draws only those in view."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.model.case import Case, Judgment, Trial
from oloproof.model.conversation import Turn, as_text
from oloproof.model.result import Comparison, Result
from oloproof.model.run import Arm
from oloproof.reports import wording

_ORDER = ("worse", "failing", "missing", "better", "passing")


def chats(result: Result) -> dict[str, Any]:
    """A case's sides are its baseline's trial, where it has one, and then its candidate's."""
    arms = {(arm.suite.name, arm.system): arm for arm in result.arms}
    pairs = {(pair.suite, pair.system): pair for pair in result.comparisons}
    groups: list[dict[str, Any]] = []
    cases: list[dict[str, Any]] = []
    for key, arm in arms.items():
        if arm.is_baseline:
            continue
        pair = pairs.get(key)
        sides = [arms[pair.baseline_suite, pair.baseline], arm] if pair else [arm]
        cases += ({"group": len(groups), **case} for case in _cases(sides, pair))
        judges = {criterion for side in sides for criterion in side.suite.judges}
        names = [side.system + wording.role(side) for side in sides]
        groups.append({"name": wording.arm_name(arm), "sides": names, "judges": sorted(judges)})
    cases.sort(key=lambda case: min(map(_ORDER.index, case["tags"])))
    return {"groups": groups, "cases": cases}


def _filled(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def _text(value: Any) -> str | None:
    return None if value is None else as_text(value)


def _cases(sides: list[Arm], pair: Comparison | None) -> Iterator[dict[str, Any]]:
    for case in {case.key: case for side in sides for case in side.suite.cases}.values():
        trials = [side.trials.get(case.key) for side in sides]
        trial, brief = trials[-1], case.input
        if case.script is not None and any(t and t.recording.conversation for t in trials):
            brief = {key: value for key, value in brief.items() if key != "turns"} or None
        tags = {
            "worse": pair and case.id in pair.worse,
            "failing": trial and trial.failed,
            "missing": not trial or trial.missing,
            "better": pair and case.id in pair.better,
            "passing": trial and not (trial.failed or trial.missing),
        }
        yield _filled(
            name=wording.trial_name(case),
            tags=[tag for tag, holds in tags.items() if holds],
            trouble=wording.trouble(trial) if trial else "did not run",
            input=_text(brief),
            expected=_text(case.expected),
            metadata=_text(case.metadata or None),
            sides=[trial and _side(case, trial) for trial in trials],
        )


def _side(case: Case, trial: Trial) -> dict[str, Any]:
    recording = trial.recording
    conversation = recording.conversation
    turns = conversation.turns if conversation else ()
    return _filled(
        turns=list(map(_turn, turns)),
        unanswered=(case.script or [])[len(turns) :] if conversation else None,
        ended=conversation and (conversation.ended or "cut short" * conversation.truncated),
        output=_text(recording.output),
        error=recording.traceback or recording.error,
        verdicts=list(map(_verdict, trial.judgments)),
    )


def _turn(turn: Turn) -> dict[str, Any]:
    answer = {} if turn.answer is None else {"answer": as_text(turn.answer)}
    simulated = turn.asked_by != "script" or None
    return _filled(asked=turn.asked, simulated=simulated, steps=list(wording.steps(turn))) | answer


def _verdict(judgment: Judgment) -> list[Any]:
    """Criterion, turn, tone, word and reason."""
    tone = "missing" if judgment.error else {True: "pass", False: "fail", None: ""}[judgment.passed]
    reason = "\n".join(filter(None, [judgment.error, judgment.rationale]))
    return [judgment.criterion, judgment.turn or 0, tone, judgment.word, reason]
