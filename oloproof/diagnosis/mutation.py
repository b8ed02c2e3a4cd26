"""Would the suite notice a broken assistant? Spoil conversations that passed, and check again.

Only stored conversations are spoiled, so the application is never called. Nothing that is found
here reaches a metric or the gate.
"""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from oloproof.evaluators.apply import apply, runs_users_code
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import NO_RESULT, ToolCall, Turn, TurnPart, as_text
from oloproof.model.diagnosis import Mutated, Mutation
from oloproof.model.errors import ProviderRefusedError
from oloproof.model.run import Arm
from oloproof.model.spec import BODY, EvaluatorSpec
from oloproof.model.words import count
from oloproof.systems.waiter import Waiter

KINDS = (
    "blank_answer",
    "other_answer",
    "changed_number",
    "dropped_call",
    "changed_argument",
    "repeated_call",
    "failed_call",
)

_Bound = tuple[Any, EvaluatorSpec]
Paying = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Applies a function that calls models to a list's first items, as many as the cap allows."""

_NOT_REPEATABLE = "it gave another verdict on the same conversation"


@attrs.frozen(kw_only=True)
class _Mutant:
    """A conversation that is spoiled in one way."""

    kind: str
    recording: Recording
    tool: str | None = None
    argument: str | None = None


@attrs.frozen
class _Passed:
    """A trial that passed, and what it can be spoiled with."""

    case: Case
    trial: Trial
    other_answers: Sequence[Any]
    """Another case's answers, to put in the place of its own."""
    returned_errors: Mapping[str, Any]
    """For each tool that was seen to return an error as its result, one such result."""


def mutate(
    arm: Arm,
    evaluators: Iterable[_Bound],
    paying: Paying | None = None,
    shard: tuple[int, int] | None = None,
) -> Mutated:
    """Spoil each of a system's conversations that passed. Judges take part only with `paying`."""
    not_applied = {
        spec.criterion: why
        for spec in (*arm.suite.evaluators, *arm.suite.pairwise)
        if (spec.type_name != BODY or arm.suite.has_asserts)
        and (why := _why_not(spec, arm, has_budget=paying is not None))
    }
    usable = [bound for bound in evaluators if bound[1].criterion not in not_applied]
    checks = [bound for bound in usable if not bound[1].is_judge]
    judges = [bound for bound in usable if bound[1].is_judge]
    tally = _Tally()
    for trial in arm.trials.values():
        tally.failed.update(one.criterion for one in trial.judgments if one.passed is False)
    passed = _passed(arm)
    for_judges = []
    with Waiter() as wait:
        for one in passed:
            for mutant, caught in _check(one, checks, tally, wait):
                if judges and not caught:
                    for_judges.append((one, mutant))
                else:
                    tally.add(one, mutant, caught)
    notes = _ask_judges(for_judges, judges, tally, paying) if paying and for_judges else []
    for _, spec in usable if tally.tried else ():
        if spec.criterion not in tally.applied:
            not_applied[spec.criterion] = tally.excuses.get(spec.criterion) or (
                "it was not asked" if spec.is_judge else "it applies to no case that passed"
            )
    return Mutated(
        suite=arm.suite.name,
        system=arm.system,
        shard=shard,
        conversations=len(passed),
        mutations=_summed(tally.tried),
        applied=tuple(spec.criterion for _, spec in usable if spec.criterion in tally.applied),
        failed=tuple(sorted(tally.failed)),
        not_applied=not_applied,
        notes=tuple(notes),
    )


def _why_not(spec: EvaluatorSpec, arm: Arm, *, has_budget: bool) -> str | None:
    if spec.type_name == BODY:
        return "a test's own asserts run only with the application"
    if spec in arm.suite.pairwise:
        return "it compares two systems"
    if not spec.transcript_only:
        return "it may look at the application; if it does not, give it transcript_only=True"
    if spec.is_judge and not has_budget:
        return "a judge takes part only under --oloproof-max-cost"
    return None


def _passed(arm: Arm) -> list[_Passed]:
    """The trials in the plan's order, so that the findings do not depend on how they were run."""
    whole = [
        (case, trial, _answers(trial.recording))
        for case, trial in arm
        if trial is not None
        and not (trial.failed or trial.missing or trial.recording.masked)
        and not arm.suite.unevaluated(trial)
    ]
    by_ending = {as_text(said[-1]): (case.id, said) for case, _, said in reversed(whole) if said}
    places = {ending: place for place, ending in enumerate(by_ending)}
    lenders = list(by_ending.values())
    returned_errors = {
        call.name: call.result
        for _, trial in arm
        for call in (_calls(trial.recording) if trial else ())
        if call.status == "ok" and call.went_wrong
    }
    passed = []
    for case, trial, said in whole:
        # The answers are borrowed from the nearest other case that ended on another one.
        place = places[as_text(said[-1])] if said else 0
        others = (lenders[place - step] for step in range(1, len(lenders)))
        borrowed = next((answers for case_id, answers in others if case_id != case.id), ())
        passed.append(_Passed(case, trial, borrowed, returned_errors))
    return passed


class _Tally:
    """What has been tried and caught so far, and what each evaluator has shown of itself."""

    def __init__(self) -> None:
        self.tried: list[Mutation] = []
        self.applied: set[str] = set()
        self.failed: set[str] = set()
        self.excuses: dict[str, str] = {}
        """Why an evaluator gave no usable verdict."""

    def add(self, passed: _Passed, mutant: _Mutant, caught: bool) -> None:
        one = Mutation(kind=mutant.kind, tool=mutant.tool, tried=1, caught=int(caught))
        if not caught:
            arguments = () if mutant.argument is None else (mutant.argument,)
            one = attrs.evolve(one, arguments=arguments, case_id=passed.case.id)
        self.tried.append(one)

    def noticed(self, trial: Trial, judgments: Iterable[Judgment]) -> bool:
        """Whether an evaluator failed a spoiled conversation, or moved its score or its label."""
        found = False
        for new in judgments:
            if new.excluded or new.error is not None:
                continue
            self.applied.add(new.criterion)
            if new.passed is False or (new.passed is None and not _is_as_stored(new, trial)):
                self.failed.add(new.criterion)
                found = True
        return found


def _summed(mutations: Iterable[Mutation]) -> tuple[Mutation, ...]:
    """One mutation for each kind and tool. Those of the answers come first."""
    alike = collections.defaultdict(list)
    for one in sorted(mutations, key=lambda one: (one.tool or "", KINDS.index(one.kind))):
        alike[one.kind, one.tool].append(one)
    return tuple(
        Mutation(
            kind=kind,
            tool=tool,
            tried=sum(one.tried for one in parts),
            caught=sum(one.caught for one in parts),
            arguments=tuple(sorted({name for one in parts for name in one.arguments})),
            case_id=next((one.case_id for one in parts if one.case_id), None),
        )
        for (kind, tool), parts in alike.items()
    )


def _is_as_stored(new: Judgment, trial: Trial) -> bool:
    return any(
        (old.criterion, old.turn, old.word) == (new.criterion, new.turn, new.word)
        for old in trial.judgments
    )


def _check(
    passed: _Passed,
    checks: Sequence[_Bound],
    tally: _Tally,
    wait: Waiter,
    *,
    copy_each: bool = False,
) -> list[tuple[_Mutant, bool]]:
    """Each mutant of one conversation, with whether a code check caught it.

    A copy of the evidence for each verdict would take most of the time. So the user's checks share
    one, and only if they turn out to have changed it is the work done again with a copy each.
    """
    trial = passed.trial
    original = (passed.case, trial.recording, passed.other_answers)
    is_shared = not copy_each and any(runs_users_code(*bound) for bound in checks)
    case, whole, others = copy.deepcopy(original) if is_shared else original
    known = (set(tally.applied), set(tally.failed), dict(tally.excuses))

    def verdicts(bound: _Bound, recording: Recording) -> list[Judgment]:
        return list(apply(*bound, case, recording, wait, (), on_a_copy=copy_each))

    # A check that does not repeat its own verdict would seem to catch everything.
    steady = []
    for bound in checks:
        if all(_is_as_stored(judgment, trial) for judgment in verdicts(bound, whole)):
            steady.append(bound)
        else:
            tally.excuses[bound[1].criterion] = _NOT_REPEATABLE
    found = []
    for mutant in _mutants(whole, others, passed.returned_errors):
        caught = False
        for bound in steady:
            criterion = bound[1].criterion
            if caught and criterion in tally.failed and criterion in tally.applied:
                continue  # There is nothing more to learn from it.
            judgments = verdicts(bound, mutant.recording)
            # A value that goes missing never lets a gate pass, so that is noticed too.
            if is_missing := any(judgment.error is not None for judgment in judgments):
                tally.applied.add(criterion)
            caught = tally.noticed(trial, judgments) or is_missing or caught
        found.append((mutant, caught))
    if is_shared and (case, whole, others) != original:
        tally.applied, tally.failed, tally.excuses = known
        return _check(passed, checks, tally, wait, copy_each=True)
    return found


def _ask_judges(
    waiting: Sequence[tuple[_Passed, _Mutant]],
    judges: Sequence[_Bound],
    tally: _Tally,
    paying: Paying,
) -> list[str]:
    """Show the judges what no code check caught. Gives a note on whatever they did not decide."""
    refusals: list[str] = []

    def ask(item: tuple[_Passed, _Mutant]) -> list[Judgment] | None:
        passed, mutant = item
        if refusals:
            return None
        try:
            with Waiter() as wait:
                return [
                    judgment
                    for bound in judges
                    for judgment in apply(*bound, passed.case, mutant.recording, wait, ())
                ]
        except ProviderRefusedError as error:
            refusals.append(str(error))  # The run is whole without this, so it must not stop.
            return None

    # Each kind and tool has its first turn before any has its second, in case the cap is near.
    seen: collections.Counter[tuple[str, str | None]] = collections.Counter()
    ranks = []
    for _, mutant in waiting:
        seen[mutant.kind, mutant.tool] += 1
        ranks.append(seen[mutant.kind, mutant.tool])
    ordered = [waiting[place] for place in sorted(range(len(waiting)), key=ranks.__getitem__)]
    answers = paying(ask, ordered)
    undecided = 0
    for place, (passed, mutant) in enumerate(ordered):
        judgments = answers[place] if place < len(answers) else None
        caught = tally.noticed(passed.trial, judgments or ())
        errors = {one.criterion: one.error for one in judgments or () if one.error is not None}
        tally.excuses |= errors
        undecided += not caught and (judgments is None or bool(errors))
        tally.add(passed, mutant, caught)
    if not undecided:
        return []
    why = "a judge's call failed"
    if refusals or len(answers) < len(ordered):
        why = refusals[0] if refusals else "the cost cap was reached"
    return [f"{count(undecided, 'spoiled conversation')} went unjudged, so unnoticed: {why}"]


def combined(records: Iterable[Mutated], arms: Iterable[Arm]) -> tuple[Mutated, ...]:
    """One record for each of these systems that has any, with those of its shards added up."""
    parts = collections.defaultdict(list)
    for record in records:
        parts[record.suite, record.system].append(record)
    wanted = [(arm.suite.name, arm.system) for arm in arms if not arm.is_baseline]
    return tuple(_added(parts[key]) for key in wanted if key in parts)


def _added(parts: Sequence[Mutated]) -> Mutated:
    applied = tuple(dict.fromkeys(name for part in parts for name in part.applied))
    excuses = {name: why for part in parts for name, why in part.not_applied.items()}
    return Mutated(
        suite=parts[0].suite,
        system=parts[0].system,
        conversations=sum(part.conversations for part in parts),
        mutations=_summed(one for part in parts for one in part.mutations),
        applied=applied,
        failed=tuple(sorted({name for part in parts for name in part.failed})),
        not_applied={name: why for name, why in excuses.items() if name not in applied},
        notes=tuple(note for part in parts for note in part.notes),
    )


# The rest is the ways of spoiling. Each is what an assistant with one fault would have done, so it
# holds through the conversation: all of the answers, or all of one tool's calls that worked.


def _mutants(
    recording: Recording, other_answers: Sequence[Any], returned_errors: Mapping[str, Any]
) -> Iterator[_Mutant]:
    answers = _answers(recording)
    # The two conversations are lined up at their ends, since most checks read the last answer.
    borrowed = [*list(other_answers[:1]) * len(answers), *other_answers][-len(answers) :]
    for kind, spoiled in (
        ("blank_answer", [_blank(answer) for answer in answers]),
        ("other_answer", borrowed),
        ("changed_number", [_with_other_numbers(answer) for answer in answers]),
    ):
        if answers and spoiled and spoiled != answers:
            yield _Mutant(kind=kind, recording=_with_answers(recording, spoiled))
    calls_of = collections.defaultdict(list)
    for call in _calls(recording):
        if call.status == "ok" and not call.went_wrong:
            calls_of[call.name].append(call)
    for tool, calls in calls_of.items():
        faults: dict[str, _Spoil] = {
            "dropped_call": lambda call: (),
            "repeated_call": _twice,
            "failed_call": functools.partial(_failed, returned_errors.get(tool)),
        }
        for kind, spoil in faults.items():
            yield _Mutant(kind=kind, tool=tool, recording=_with_calls(recording, tool, spoil))
        given = (call.arguments for call in calls if isinstance(call.arguments, Mapping))
        for name in dict.fromkeys(itertools.chain(*given)):
            changed = _with_calls(recording, tool, functools.partial(_changed, name))
            yield _Mutant(kind="changed_argument", tool=tool, argument=name, recording=changed)


_Spoil = Callable[[ToolCall], Sequence[ToolCall]]
"""Gives the calls that take the place of one."""


def _twice(call: ToolCall) -> Sequence[ToolCall]:
    return call, attrs.evolve(call, id=call.id and f"{call.id}-again")


def _failed(returned_error: Any, call: ToolCall) -> Sequence[ToolCall]:
    """A tool that returns its errors fails in that way, which leaves the call's status `ok`."""
    if returned_error is not None:
        return (attrs.evolve(call, result=copy.deepcopy(returned_error)),)
    return (attrs.evolve(call, status="error", result=NO_RESULT, error="the tool failed"),)


def _changed(name: str, call: ToolCall) -> Sequence[ToolCall]:
    if not (isinstance(call.arguments, Mapping) and name in call.arguments):
        return (call,)
    return (attrs.evolve(call, arguments={**call.arguments, name: _another(call.arguments[name])}),)


def _calls(recording: Recording) -> list[ToolCall]:
    turns = recording.conversation.turns if recording.conversation else ()
    return [call for turn in turns for call in turn.calls]


def _with_calls(recording: Recording, tool: str, spoil: _Spoil) -> Recording:
    assert recording.conversation is not None
    turns = []
    for turn in recording.conversation.turns:
        parts: list[TurnPart] = []
        is_touched = False
        for part in turn.parts:
            if isinstance(part, ToolCall) and part.name == tool and part.status == "ok":
                parts += spoil(part)
                is_touched = True
            else:
                parts.append(part)
        # An assistant that no longer makes a call would still report that it made none.
        turns.append(attrs.evolve(turn, parts=parts, calls_reported=True) if is_touched else turn)
    return _with_turns(recording, turns)


def _with_turns(recording: Recording, turns: Sequence[Turn]) -> Recording:
    """The recording with other turns. An output that lists the same calls follows them."""
    assert recording.conversation is not None
    output = recording.output
    if isinstance(output, Mapping) and isinstance(output.get("tool_calls"), list):
        for which in (slice(-1, None), slice(None)):
            before = [call for turn in recording.conversation.turns[which] for call in turn.calls]
            if before and len(before) == len(output["tool_calls"]):
                after = [call for turn in turns[which] for call in turn.tool_calls]
                output = {**output, "tool_calls": after}
                break
    conversation = attrs.evolve(recording.conversation, turns=tuple(turns))
    return attrs.evolve(recording, conversation=conversation, output=output)


def _answers(recording: Recording) -> list[Any]:
    """Each turn's answer, where it has one, and then that in the output of an `@system`."""
    turns = recording.conversation.turns if recording.conversation else ()
    output = recording.output
    last = output["answer"] if isinstance(output, Mapping) and "answer" in output else output
    return [answer for answer in (*(turn.answer for turn in turns), last) if answer is not None]


def _with_answers(recording: Recording, answers: Sequence[Any]) -> Recording:
    """The reverse of `_answers`."""
    new = iter(answers)
    if recording.conversation is not None:
        turns = [
            turn if turn.answer is None else attrs.evolve(turn, answer=next(new))
            for turn in recording.conversation.turns
        ]
        recording = _with_turns(recording, turns)
    if (last := next(new, None)) is None:
        return recording
    output = recording.output
    has_field = isinstance(output, Mapping) and "answer" in output
    return attrs.evolve(recording, output={**output, "answer": last} if has_field else last)


def _blank(answer: Any) -> Any:
    """A structured answer keeps its keys, or every check of a field would seem to notice."""
    if isinstance(answer, Mapping):
        return {key: _blank(value) for key, value in answer.items()}
    return [] if isinstance(answer, list) else ""


_FIRST_DIGIT = re.compile(r"(?<!\w)(?<!\d[.,])[0-9]")
"""The start of a number that stands by itself, as against one in an id such as A100."""
_OTHER_DIGIT = str.maketrans("0123456789", "4567891234")
_SHIFTED = _OTHER_DIGIT | str.maketrans(
    string.ascii_letters, f"{string.ascii_lowercase[1:]}a{string.ascii_uppercase[1:]}A"
)


def _with_other_numbers(value: Any) -> Any:
    """Each number keeps its form, so that only a check of its value can notice."""
    if isinstance(value, str):
        return _FIRST_DIGIT.sub(lambda digit: digit[0].translate(_OTHER_DIGIT), value)
    if isinstance(value, Mapping):
        return {key: _with_other_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_other_numbers(item) for item in value]
    return _another(value) if type(value) in (int, float) else value


def _another(value: Any) -> Any:
    """A value of the same form in which every part differs."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + max(1, abs(value))
    if isinstance(value, Mapping):
        return {key: _another(item) for key, item in value.items()} or {"other": "other"}
    if isinstance(value, list):
        return [_another(item) for item in value] or ["other"]
    if isinstance(value, str) and (shifted := value.translate(_SHIFTED)) != value:
        return shifted
    return "other"
