"""Would the suite notice a broken assistant? Spoil conversations that passed, and check again.

Only stored conversations are spoiled, so the application is never called. Nothing that is found
here reaches a metric or the gate.
"""

from __future__ import annotations

import copy
import functools
import itertools
import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from oloproof.diagnosis.groups import grouped
from oloproof.evaluators.base import apply, runs_users_code
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import NO_RESULT, ToolCall, TurnPart, as_text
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
_Spoil = Callable[[ToolCall], Sequence[ToolCall]]
"""Gives the calls that take the place of one."""

_BESIDE_THE_ANSWER = ("model", "retrieval", "tool_calls", "usage")
"""The keys of an output that say how it came about, and which a faulty answer leaves alone."""
_NOT_REPEATABLE = "it gave another verdict on the same conversation"
_FIRST_DIGIT = re.compile(r"(?<!\w)(?<!\d[.,])[0-9]")
"""The start of a number that stands by itself, as against one in an id such as A100."""
_OTHER_DIGIT = str.maketrans("0123456789", "4567891234")
_SHIFTED = _OTHER_DIGIT | str.maketrans(
    string.ascii_letters, f"{string.ascii_lowercase[1:]}a{string.ascii_uppercase[1:]}A"
)


@attrs.frozen
class _Mutant:
    """A conversation that is spoiled in one way."""

    kind: str
    recording: Recording
    tool: str | None = None
    argument: str | None = None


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
    # The trials are in the plan's order, so that the findings do not depend on how they were run.
    passed = [
        (case, trial)
        for case, trial in arm
        if trial is not None
        and not (trial.failed or trial.missing or trial.recording.masked)
        and not arm.suite.unevaluated(trial)
    ]
    spoiler = _Spoiler(arm, passed)
    tally = _Tally(arm)
    for_judges = []
    with Waiter() as wait:
        for case, trial in passed:
            for mutant, caught in _check(case, trial, spoiler, checks, tally, wait):
                if judges and not caught:
                    for_judges.append((case, trial, mutant))
                else:
                    tally.add(case, mutant, caught)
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


class _Tally:
    """What has been tried and caught so far, and what each evaluator has shown of itself."""

    def __init__(self, arm: Arm) -> None:
        self.tried: list[Mutation] = []
        self.applied: set[str] = set()
        real = (judgment for trial in arm.trials.values() for judgment in trial.judgments)
        self.failed = {judgment.criterion for judgment in real if judgment.passed is False}
        self.excuses: dict[str, str] = {}
        """Why an evaluator gave no usable verdict."""

    def add(self, case: Case, mutant: _Mutant, caught: bool) -> None:
        one = Mutation(kind=mutant.kind, tool=mutant.tool, tried=1, caught=int(caught))
        if not caught:
            arguments = () if mutant.argument is None else (mutant.argument,)
            one = attrs.evolve(one, arguments=arguments, case_id=case.id)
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
    in_order = sorted(mutations, key=lambda one: (one.tool or "", KINDS.index(one.kind)))
    return tuple(
        Mutation(
            kind=kind,
            tool=tool,
            tried=sum(one.tried for one in parts),
            caught=sum(one.caught for one in parts),
            arguments=tuple(sorted({name for one in parts for name in one.arguments})),
            case_id=next((one.case_id for one in parts if one.case_id), None),
        )
        for (kind, tool), parts in grouped(in_order, lambda one: (one.kind, one.tool)).items()
    )


def _is_as_stored(new: Judgment, trial: Trial) -> bool:
    return any(
        (old.criterion, old.turn, old.word) == (new.criterion, new.turn, new.word)
        for old in trial.judgments
    )


def _check(
    case: Case, trial: Trial, spoiler: _Spoiler, checks: list[_Bound], tally: _Tally, wait: Waiter
) -> Iterator[tuple[_Mutant, bool]]:
    """Each mutant of one conversation, with whether a code check caught it.

    A copy of the evidence for each verdict would take most of the time. So the checks share one,
    and a check of the user's is first tried on the conversation as it is.
    """
    original = shared = (case, trial.recording)
    steady = []
    for bound in checks:
        if runs_users_code(*bound):
            shared = copy.deepcopy(original) if shared is original else shared
            verdicts = list(apply(*bound, *shared, wait, (), on_a_copy=False))
            # Either fault would make the suite seem to catch everything.
            if shared != original:
                tally.excuses[bound[1].criterion] = "it changes its subject"
                shared = copy.deepcopy(original)
                continue
            if not all(_is_as_stored(judgment, trial) for judgment in verdicts):
                tally.excuses[bound[1].criterion] = _NOT_REPEATABLE
                continue
        steady.append(bound)
    for mutant in spoiler.mutants(*shared):
        caught = False
        for bound in steady:
            criterion = bound[1].criterion
            if caught and criterion in tally.failed and criterion in tally.applied:
                continue  # There is nothing more to learn from it.
            verdicts = list(apply(*bound, shared[0], mutant.recording, wait, (), on_a_copy=False))
            # A value that goes missing never lets a gate pass, so that is noticed too.
            if is_missing := any(judgment.error is not None for judgment in verdicts):
                tally.applied.add(criterion)
            caught = tally.noticed(trial, verdicts) or is_missing or caught
        yield mutant, caught


def _ask_judges(
    waiting: list[tuple[Case, Trial, _Mutant]], judges: list[_Bound], tally: _Tally, paying: Paying
) -> list[str]:
    """Show the judges what no code check caught. Gives a note on whatever they did not decide."""
    refusals: list[str] = []

    def ask(item: tuple[Case, Trial, _Mutant]) -> list[Judgment]:
        case, _, mutant = item
        verdicts: list[Judgment] = []
        try:
            with Waiter() as wait:
                for bound in () if refusals else judges:
                    verdicts += apply(*bound, case, mutant.recording, wait, ())
        except ProviderRefusedError as error:
            refusals.append(str(error))  # The run is whole without this, so it must not stop.
            return []
        return verdicts

    # Each kind and tool has its first turn before any has its second, in case the cap is near.
    alike = grouped(waiting, lambda item: (item[2].kind, item[2].tool)).values()
    waiting = [item for row in itertools.zip_longest(*alike) for item in row if item]
    answers = paying(ask, waiting)
    undecided = 0
    for place, (case, trial, mutant) in enumerate(waiting):
        verdicts = answers[place] if place < len(answers) else []
        caught = tally.noticed(trial, verdicts)
        errors = {one.criterion: one.error for one in verdicts if one.error is not None}
        tally.excuses |= errors
        undecided += not caught and bool(errors or not verdicts)
        tally.add(case, mutant, caught)
    if not undecided:
        return []
    why = "a judge's call failed"
    if refusals or len(answers) < len(waiting):
        why = refusals[0] if refusals else "the cost cap was reached"
    return [f"{count(undecided, 'spoiled conversation')} went unjudged, so unnoticed: {why}"]


def combined(records: Iterable[Mutated], arms: Iterable[Arm]) -> tuple[Mutated, ...]:
    """One record for each of these systems that has any, with those of its shards added up."""
    parts = grouped(records, lambda record: (record.suite, record.system))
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


class _Spoiler:
    """Spoils a system's conversations, each time as an assistant with one fault would have.

    So a fault holds through the conversation: in all answers, or all of a tool's calls that worked.
    """

    def __init__(self, arm: Arm, passed: Iterable[tuple[Case, Trial]]) -> None:
        said = ((case.id, _answers(trial.recording)) for case, trial in passed)
        self._endings = {as_text(own[-1]): (case_id, own) for case_id, own in said if own}
        """For each last answer, a case that gave it, with all of that case's answers."""
        calls = (call for _, trial in arm if trial for call in calls_made(trial.recording))
        self._errors = {x.name: x.result for x in calls if x.status == "ok" and x.went_wrong}
        """For each tool that was seen to return an error as its result, one such result."""

    def mutants(self, case: Case, recording: Recording) -> Iterator[_Mutant]:
        answers = _answers(recording)
        for kind, spoiled in (
            ("blank_answer", [_blank(answer) for answer in answers]),
            ("other_answer", self._borrowed(case, answers)),
            ("changed_number", _changed(answers, _with_other_numbers)),
        ):
            if answers and spoiled != answers:
                yield _Mutant(kind, _with_answers(recording, spoiled))
        faults: dict[str, _Spoil] = {
            "dropped_call": lambda call: (),
            "repeated_call": _twice,
            "failed_call": self._failed,
        }
        worked = (
            call for call in calls_made(recording) if call.status == "ok" and not call.went_wrong
        )
        for tool, calls in grouped(worked, lambda call: call.name).items():
            for kind, spoil in faults.items():
                yield _Mutant(kind, _with_calls(recording, tool, spoil), tool)
            given = (call.arguments for call in calls if isinstance(call.arguments, Mapping))
            for name in dict.fromkeys(itertools.chain(*given)):
                changed = _with_calls(recording, tool, functools.partial(_with_another, name))
                yield _Mutant("changed_argument", changed, tool, name)

    def _borrowed(self, case: Case, answers: list[Any]) -> list[Any]:
        """The answers of another case that ended otherwise, or these if there is none."""
        for case_id, others in self._endings.values() if answers else ():
            if case_id != case.id and others[-1] != answers[-1]:
                # The two are lined up at their ends, since most checks read the last answer.
                return copy.deepcopy([others[0]] * len(answers) + others)[-len(answers) :]
        return answers

    def _failed(self, call: ToolCall) -> Sequence[ToolCall]:
        """A tool that returns its errors fails in that way, which leaves the status `ok`."""
        if call.name in self._errors:
            return (attrs.evolve(call, result=copy.deepcopy(self._errors[call.name])),)
        return (attrs.evolve(call, status="error", result=NO_RESULT, error="the tool failed"),)


def _twice(call: ToolCall) -> Sequence[ToolCall]:
    return call, attrs.evolve(call, id=call.id and f"{call.id}-again")


def _with_another(name: str, call: ToolCall) -> Sequence[ToolCall]:
    if isinstance(call.arguments, Mapping) and name in call.arguments:
        other = _changed(call.arguments[name], _another)
        call = attrs.evolve(call, arguments={**call.arguments, name: other})
    return (call,)


def calls_made(recording: Recording) -> list[ToolCall]:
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
    spoiled = attrs.evolve(recording.conversation, turns=tuple(turns))
    output = recording.output
    # An `@system` may list the calls in its output too: those of the last turn, or all of them.
    if isinstance(output, Mapping) and isinstance(output.get("tool_calls"), list):
        for which in slice(-1, None), slice(None):
            made = sum(len(turn.calls) for turn in recording.conversation.turns[which])
            if 0 < made == len(output["tool_calls"]):
                calls = [call for turn in turns[which] for call in turn.tool_calls]
                output = {**output, "tool_calls": calls}
                break
    return attrs.evolve(recording, conversation=spoiled, output=output)


def _answers(recording: Recording) -> list[Any]:
    """Each turn's answer, where it has one, and then that in the output of an `@system`."""
    turns = recording.conversation.turns if recording.conversation else ()
    last = recording.output
    if isinstance(last, Mapping):
        last = last.get("answer", {k: v for k, v in last.items() if k not in _BESIDE_THE_ANSWER})
    return [answer for answer in (*(turn.answer for turn in turns), last) if answer is not None]


def _with_answers(recording: Recording, answers: Sequence[Any]) -> Recording:
    """The reverse of `_answers`."""
    new = iter(answers)
    conversation = recording.conversation
    if conversation is not None:
        turns = tuple(
            turn if turn.answer is None else attrs.evolve(turn, answer=next(new))
            for turn in conversation.turns
        )
        conversation = attrs.evolve(conversation, turns=turns)
    output = recording.output
    last = next(new, None)
    if isinstance(output, Mapping) and "answer" in output:
        last = {**output, "answer": last}
    elif isinstance(output, Mapping) and isinstance(last, Mapping):
        last = {**{key: output[key] for key in _BESIDE_THE_ANSWER if key in output}, **last}
    return attrs.evolve(recording, conversation=conversation, output=last)


def _blank(answer: Any) -> Any:
    """A structured answer keeps its keys, or every check of a field would seem to notice."""
    if isinstance(answer, Mapping):
        return {key: _blank(value) for key, value in answer.items()}
    return [] if isinstance(answer, list) else ""


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    """Data keeps its keys and its length, or a check of its shape would seem to notice."""
    if isinstance(value, Mapping) and value:
        return {key: _changed(item, change) for key, item in value.items()}
    if isinstance(value, list) and value:
        return [_changed(item, change) for item in value]
    return change(value)


def _with_other_numbers(value: Any) -> Any:
    """Each number keeps its form, so that only a check of its value can notice."""
    if isinstance(value, str):
        return _FIRST_DIGIT.sub(lambda digit: digit[0].translate(_OTHER_DIGIT), value)
    return _another(value) if type(value) in (int, float) else value


def _another(value: Any) -> Any:
    """A different value, of the same form where it has one."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + max(1, abs(value))
    if isinstance(value, str) and (shifted := value.translate(_SHIFTED)) != value:
        return shifted
    if isinstance(value, Mapping):
        return {"other": "other"}
    return ["other"] if isinstance(value, list) else "other"
