"""Group a result's failures by criterion, turn and cause, and say where each is concentrated."""

from __future__ import annotations

import collections
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any, TypeVar

import attrs

from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.codec import digest
from oloproof.model.conversation import CALL_STATUSES, Turn
from oloproof.model.diagnosis import Concentration, Divergence, FailureGroup, FailureKind
from oloproof.model.result import Decision, Result, State
from oloproof.model.run import Arm
from oloproof.model.spec import EvaluatorSpec
from oloproof.privacy import Masker

# Group a result's failures by criterion, turn and cause, and say where each is concentrated. A
# cause is concentrated in a metadata value if it is more common there than chance explains. The
# test is Fisher's exact one (1935), one-sided, on clusters. Holm's method (1979) corrects it over
# every cause, key and value of a run together. It is computed here, since importing scipy would
# take longer than a small run does.


@attrs.frozen
class _Member:
    case: Case
    trial: Trial
    failure: Failure


_CauseKey = tuple[str, str, FailureKind, str | None, str]
"""Suite, system, kind, criterion and cause: all that a group shares but its turn."""


def failure_groups(result: Result) -> tuple[FailureGroup, ...]:
    """The candidates' failures, with the largest group first."""
    members: dict[_CauseKey, list[_Member]] = {}
    masker = Masker(result.run.redact)
    tables = {}
    baselines = {}
    for arm in result.arms:
        if arm.is_baseline:
            continue
        counted = [(case, t) for case, t in arm if t and t.key not in result.not_reached]
        baseline = _baseline_of(result, arm)
        found = _by_cause(arm, list(_members(result, arm, counted, baseline, masker.text)))
        if not found:
            continue
        members.update(found)
        baselines[arm.suite.name, arm.system] = _best_trials(baseline)
        if not any(case.metadata for case, _ in counted):
            continue
        populations = {
            (kind, criterion): Population(_exposed(arm, counted, kind, criterion))
            for kind, criterion in {key[2:4] for key in found}
        }
        for key, own in found.items():
            tables[key] = populations[key[2:4]], {member.case.id for member in own}
    concentrated = concentrations(tables)
    groups = [
        _group(key, on_turn, concentrated.get(key), baselines[key[:2]], masker)
        for key, own in members.items()
        for on_turn in _by_turn(own)
    ]
    groups.sort(key=lambda g: (-len(g.trials), g.criterion or "", g.turn or 0, g.cause, g.example))
    return tuple(groups)


def _members(
    result: Result, arm: Arm, counted: list[tuple[Case, Trial]], baseline: Arm | None, mask: Mask
) -> Iterator[_Member]:
    judges = arm.suite.judges
    decisions = [
        decision
        for decision in result.decisions
        if (decision.measured.suite, decision.system) == (arm.suite.name, arm.system)
    ]
    for case, trial in counted:
        for failure in failures_in(case, trial, judges, mask):
            yield _Member(case, trial, failure)
    for case, trial, failure in shortfalls(arm, counted, decisions, baseline, mask):
        yield _Member(case, trial, failure)


def _by_cause(arm: Arm, members: list[_Member]) -> dict[_CauseKey, list[_Member]]:
    written = collections.defaultdict(set)
    for member in members:
        written[member.failure.criterion].add(member.failure.cause)
    shapes = {criterion: generalised(causes) for criterion, causes in written.items()}
    found = collections.defaultdict(list)
    for member in members:
        failure = member.failure
        cause = shapes[failure.criterion].get(failure.cause, failure.cause)
        found[arm.suite.name, arm.system, failure.kind, failure.criterion, cause].append(member)
    return found


def _by_turn(members: list[_Member]) -> list[list[_Member]]:
    turns: dict[int | None, dict[object, _Member]] = collections.defaultdict(dict)
    for member in members:  # Two rules may have found one value on their wrong side.
        turns[member.failure.turn][member.case.key] = member
    return [list(on_turn.values()) for on_turn in turns.values()]


def _exposed(
    arm: Arm, counted: list[tuple[Case, Trial]], kind: FailureKind, criterion: str | None
) -> Iterator[Case]:
    """The cases that could have failed so. A check cannot fail where it does not apply."""

    def exposes(judgment: Judgment) -> bool:
        observed = judgment.error is None or kind is FailureKind.MISSING
        return judgment.criterion == criterion and observed and not judgment.excluded

    preferred = {found.key for found in arm.preferences if exposes(found.judgment)}
    for case, trial in counted:
        if criterion is None or trial.key in preferred or any(map(exposes, trial.judgments)):
            yield case


def _baseline_of(result: Result, arm: Arm) -> Arm | None:
    names = [
        (pair.baseline_suite, pair.baseline)
        for pair in result.comparisons
        if (pair.suite, pair.system) == (arm.suite.name, arm.system)
    ]
    return next((old for old in result.arms if (old.suite.name, old.system) in names), None)


def _best_trials(baseline: Arm | None) -> dict[str, Trial]:
    """A trial of the baseline for each case: one that passed, where there is one."""
    found: dict[str, Trial] = {}
    for _, trial in baseline or ():
        if trial and (trial.case_id not in found or not _passed(found[trial.case_id])):
            found[trial.case_id] = trial
    return found


def _passed(trial: Trial) -> bool:
    return not trial.failed and not trial.missing


def _group(
    key: _CauseKey,
    members: list[_Member],
    concentration: Concentration | None,
    baseline: dict[str, Trial],
    masker: Masker,
) -> FailureGroup:
    def has_value(member: _Member) -> bool:
        if concentration is None:
            return False
        return (concentration.key, concentration.value) in values_of(member.case)

    def rank(member: _Member) -> tuple[bool, bool, int, tuple[str, int]]:
        """The best example passed on the baseline, is typical of the group, and is short."""
        before = baseline.get(member.case.id)
        regressed = before is not None and _passed(before)
        return not regressed, not has_value(member), len(member.case.script or ()), member.case.key

    members = sorted(members, key=rank)
    example = members[0]
    before = baseline.get(example.case.id)
    divergence = None
    if before is not None:
        sides = [example.trial.recording, before.recording]
        # A masked side would differ from an original wherever text was replaced.
        if any(side.masked for side in sides):
            sides = [masker.record(side) for side in sides]
        divergence = first_difference(*sides)
    suite, system, kind, criterion, cause = key
    return FailureGroup(
        suite=suite,
        system=system,
        kind=kind,
        criterion=criterion,
        turn=example.failure.turn,
        cause=cause,
        reason=example.failure.reason,
        trials=tuple(member.trial.key for member in members),
        concentration=concentration if any(map(has_value, members)) else None,
        divergence=divergence,
    )


# The rest finds the metadata value in which a cause is concentrated.

_LEVEL = 0.025
"""The most often that a run whose failures are spread at random has any value named."""

_Cause = TypeVar("_Cause", bound=Hashable)
_Value = tuple[str, str]
"""A metadata key, and one of its values."""


def values_of(case: Case) -> set[_Value]:
    """Each item of a list is a value by itself, as with tags."""
    return {
        (key, str(item).lower() if isinstance(item, bool) else str(item))
        for key, value in case.metadata.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None and not isinstance(item, dict | list)
    }


class Population:
    """The cases that could have failed for some cause, counted by cluster and metadata value."""

    def __init__(self, cases: Iterable[Case]) -> None:
        distinct = {case.id: case for case in cases}
        self._values = {case.id: values_of(case) for case in distinct.values()}
        self._cluster = {case.id: case.cluster for case in distinct.values()}
        members = collections.defaultdict(list)
        for case_id, cluster in self._cluster.items():
            members[cluster].append(case_id)
        # Where a key varies within clusters, one case stands for each. Its digest picks it, so
        # that the choice knows nothing of what failed.
        self._delegate = {
            cluster: ids[0] if len(ids) == 1 else min(ids, key=digest)
            for cluster, ids in members.items()
        }
        self._varying = {
            key
            for case_id, cluster in self._cluster.items()
            for key, _ in self._values[case_id] ^ self._values[self._delegate[cluster]]
        }
        having = collections.Counter(
            value for case_id in self._delegate.values() for value in self._values[case_id]
        )
        self.testable = {value: n for value, n in having.items() if 1 < n < len(members)}
        """How many clusters have each value, for those that could show anything."""

    def tests(self, failing: Collection[str]) -> Iterator[tuple[float, _Value]]:
        """The p-value of each value that has more than its share of these failing cases."""
        delegates = {self._delegate[self._cluster[case_id]] for case_id in failing}
        failing_delegates = sum(case_id in failing for case_id in delegates)
        hits = collections.Counter(
            value
            for case_id in delegates
            for value in self._values[case_id]
            if value in self.testable and (case_id in failing or value[0] not in self._varying)
        )
        clusters = len(self._delegate)
        for value, both in hits.items():
            failed = failing_delegates if value[0] in self._varying else len(delegates)
            if both * clusters > failed * self.testable[value]:
                yield fisher_upper(both, failed, self.testable[value], clusters), value

    def describe(self, value: _Value, failing: Collection[str], p_value: float) -> Concentration:
        having = [case_id for case_id, values in self._values.items() if value in values]
        both = sum(case_id in failing for case_id in having)
        return Concentration(
            key=value[0],
            value=value[1],
            failing=both,
            total=len(having),
            failing_elsewhere=len(failing) - both,
            total_elsewhere=len(self._values) - len(having),
            p_value=p_value,
        )


def concentrations(
    causes: Mapping[_Cause, tuple[Population, Collection[str]]],
) -> dict[_Cause, Concentration]:
    """Each cause comes with the ids of its failing cases. Its strongest value is given, if any."""
    tested = {cause: entry for cause, entry in causes.items() if len(entry[1]) > 1}
    tests = [
        (p_value, value, cause)
        for cause, (population, failing) in tested.items()
        for p_value, value in population.tests(failing)
    ]
    # The values that have no more than their share were tested too, and count in the correction.
    remaining = sum(len(population.testable) for population, _ in tested.values())
    found: dict[_Cause, Concentration] = {}
    adjusted = 0.0
    for p_value, value, cause in sorted(tests, key=lambda test: test[:2]):
        adjusted = max(adjusted, p_value * remaining)
        if adjusted > _LEVEL:
            break
        remaining -= 1
        if cause not in found:
            population, failing = tested[cause]
            found[cause] = population.describe(value, failing, adjusted)
    return found


def fisher_upper(both: int, failed: int, having: int, total: int) -> float:
    """The chance that `both` or more of `failed` clusters are among `having`, out of `total`.

    `both` must be above its expectation: the terms then only shrink, and the sum can end early.
    """
    term = math.exp(
        _log_choose(having, both)
        + _log_choose(total - having, failed - both)
        - _log_choose(total, failed)
    )
    tail = term
    for k in range(both, min(failed, having)):
        term *= (having - k) * (failed - k) / ((k + 1) * (total - having - failed + k + 1))
        if term <= tail * 1e-15:
            break
        tail += term
    return min(tail, 1.0)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


# What went wrong in a trial, in a form that is the same for failures with one cause. That is a
# crash, a failed or missing verdict, or a value that holds a rule back. Against a baseline, it is
# also the place where the two conversations first differ.

Mask = Callable[[str], str]
_Trials = Sequence[tuple[Case, Trial]]

BLANK = "…"
"""What stands for a value that is taken out. It ends as three dots, which any console shows."""

_LONGEST = 600
_MANY_VALUES = 6

_FRAME = re.compile(r'^[ |]+File "(.+)", line (\d+), in (\S+)$', re.MULTILINE)
_PLACE = re.compile(r" at \S+:\d+ in \S+$")
_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\]|[/\\][Ll]ib[/\\]python[\d.]+[/\\]|^<")

# A check may have cut a long value short, so a quote or a bracket need not be closed.
_ARGUMENTS = re.compile(
    r"(?<=\w)\(\{.*?\)(?= was (?:not|out|called) | came before |, [\w.-]+\(| and \d+ more|; |$)"
)
_STATUS = re.compile(rf"(?<=\)) \[(?:{'|'.join(CALL_STATUSES)})\]")
_QUOTED = re.compile(r"""(?<!\w)b?(?:'(?:\\.|[^'\\]|'(?=\w))*+'?|"(?:\\.|[^"\\])*+"?|`[^`]*+`)""")
_BRACKETED = re.compile(r"\{[^{}]*\}|\[[^\[\]]*\]|<[^<>\s][^<>]*>")
_UNCLOSED = re.compile(r"[{\[].*")
_ADDRESS = re.compile(r"(?<!\S)\S+(?:@|://)[^\s,;)]+")
_WITH_DIGIT = re.compile(r"(?<![^\s,;:().=…])[^\s,;:().=…\d]*\d[^\s,;:().=…]*")
_SHARE = re.compile(r"\b\d[\d,]*(?: of | out of )\d[\d,]*\b")
_CONSTANT = re.compile(r"\b(?:None|null|True|False|true|false)\b")
_TELLING_WORD = re.compile(r"[a-zA-Z]{4}|[^\W\x00-\x7f]")
_BLANKS = re.compile(r"…(?:[ ,:.]*…)+")
_FURTHER = re.compile(
    r"""
    ;\ called\ .*
    | (?:(?<=not\ called) | (?<=out\ of\ order) | (?<=expected\ …) | (?<=not\ expected)) ,\ .*
    | (?<=\(…\)) ,\ \S+\(…\)
    | \ and\ …\ more
    """,
    re.VERBOSE,
)
"""What our own checks list after the first problem. It varies within one cause."""

_NO_TURN = Turn(index=0)


@attrs.frozen
class Failure:
    """One thing that went wrong in one trial."""

    kind: FailureKind
    criterion: str | None
    turn: int | None
    cause: str
    reason: str


def failures_in(
    case: Case, trial: Trial, judges: Collection[str] = (), mask: Mask = str
) -> Iterator[Failure]:
    """The trial's crash, or else each of its failed and missing verdicts.

    `judges` are the criteria whose reasons are a model's prose, which no two failures share.
    A cause is made from masked text: with values taken out, a pattern might no longer match it.
    """
    recording = trial.recording
    if recording.error is not None:
        yield Failure(
            kind=FailureKind.MISSING if recording.skipped else FailureKind.CRASHED,
            criterion=None,
            turn=_crashed_turn(case, trial),
            cause=error_cause(mask(recording.error), recording.traceback),
            reason=recording.error,
        )
        return
    for judgment in trial.judgments:
        if judgment.error is not None:
            yield _missing(judgment, judgment.error, mask)
        elif judgment.passed is False:
            if judgment.label is not None:
                cause = f"labelled {judgment.label}"
            elif judgment.criterion in judges:
                cause = ""
            else:
                cause = without_values(mask(judgment.rationale))
            yield _of_verdict(FailureKind.FAILED, judgment, cause)


def shortfalls(
    arm: Arm, trials: _Trials, decisions: Sequence[Decision], baseline: Arm | None, mask: Mask
) -> Iterator[tuple[Case, Trial, Failure]]:
    """The values that are no fail by themselves, and yet keep a rule from passing.

    A score of 2 is bad only under a rule that wants 4, and so is a label or a pairwise judge's
    loss. `decisions` are those on this arm. A pairwise judge's missing verdicts are given here too.
    """
    unmet = [decision for decision in decisions if decision.state is not State.PASS]
    for decision in unmet:
        if decision.measured.baseline is None:
            yield from _past_a_limit(arm, trials, decision)
    if baseline is not None and arm.preferences:
        yield from _lost(arm, trials, {decision.metric for decision in unmet}, baseline, mask)


def _of_verdict(kind: FailureKind, judgment: Judgment, cause: str, reason: str = "") -> Failure:
    reason = reason or judgment.rationale
    return Failure(kind, judgment.criterion, judgment.turn, cause, reason)


def _missing(judgment: Judgment, error: str, mask: Mask) -> Failure:
    cause = error_cause(mask(error), judgment.rationale)
    return _of_verdict(FailureKind.MISSING, judgment, cause, error)


def _past_a_limit(
    arm: Arm, trials: _Trials, decision: Decision
) -> Iterator[tuple[Case, Trial, Failure]]:
    spec = next((spec for spec in arm.suite.evaluators if decision.metric in spec.metrics), None)
    if spec is None:
        return
    in_slice = None if decision.measured.case_ids is None else set(decision.measured.case_ids)
    for case, trial in trials:
        if in_slice is not None and case.id not in in_slice:
            continue
        for judgment in trial.judgments:
            if judgment.criterion != spec.criterion or judgment.passed is False:
                continue
            if cause := _wrong_side(decision, spec, judgment):
                yield case, trial, _of_verdict(FailureKind.OUTSIDE, judgment, cause)


def _wrong_side(decision: Decision, spec: EvaluatorSpec, judgment: Judgment) -> str | None:
    low, high = decision.limits
    value = spec.value(judgment, spec.metrics[decision.metric])
    if value is None:
        return None
    if low is not None and value < low:
        cause = f"scored below {low:g}"
    elif high is not None and value > high:
        cause = f"scored above {high:g}"
    else:
        return None
    if judgment.label is not None:
        return f"labelled {judgment.label}"
    return cause if spec.score_range else "true, where a rule limits how often it may be"


def _lost(
    arm: Arm, trials: _Trials, unmet: set[str], baseline: Arm, mask: Mask
) -> Iterator[tuple[Case, Trial, Failure]]:
    by_key = {trial.key: (case, trial) for case, trial in trials}
    for preference in arm.preferences:
        judgment = preference.judgment
        disagree = judgment.metadata.get("order_mattered") and "the two orders disagree"
        if error := judgment.error or disagree:
            failure = _missing(judgment, error, mask)
        elif judgment.score == -1 and judgment.criterion in unmet:
            failure = _of_verdict(FailureKind.OUTSIDE, judgment, "the judge preferred the baseline")
        else:
            continue
        # The verdict may be about another baseline than the one that is compared now.
        old = baseline.trials.get(preference.key[2:])
        is_current = old and first_difference(preference.against, old.recording) is None
        if is_current and preference.key in by_key:
            yield *by_key[preference.key], failure


def _crashed_turn(case: Case, trial: Trial) -> int | None:
    """The turn that got no reply. None where the crash was not within a turn, or may not be."""
    conversation = trial.recording.conversation
    if conversation is None:
        # With no turn recorded, only the traceback shows that a session was being asked.
        was_asked = ", in ask\n" in (trial.recording.traceback or "")
        return 1 if case.script and was_asked else None
    answered = len(conversation.turns)
    return answered + 1 if answered < conversation.declared_turns else None


def error_cause(error: str, traceback: str | None) -> str:
    """The exception's type, and the last place in the user's own code that it passed."""
    last_raised = (traceback or "").rpartition("Traceback (most recent call last):\n")[2]
    frames = _FRAME.findall(last_raised)
    if not frames:
        return without_values(error)
    own = [frame for frame in frames if not _LIBRARY.search(frame[0])]
    path, line, function = (own or frames)[-1]
    name = PureWindowsPath(path).name  # It splits at either slash: a bundle may be from anywhere.
    return f"{error.partition(':')[0]} at {name}:{line} in {function}"


@functools.lru_cache(maxsize=1024)
def without_values(reason: str) -> str:
    """The reason's first line, less what is quoted or bracketed, numbers, ids and addresses."""
    text = _STATUS.sub("", reason.strip().partition("\n")[0][: 4 * _LONGEST])
    text = _ARGUMENTS.sub(f"({BLANK})", text)
    if len(text) > _LONGEST:
        text = text[:_LONGEST].rpartition(" ")[0] + f" {BLANK}"
    text = _QUOTED.sub(BLANK, text)
    replaced = 1
    while replaced:  # From the innermost brackets outwards.
        text, replaced = _BRACKETED.subn(BLANK, text)
    text = _SHARE.sub("N of M", text)
    for value in _UNCLOSED, _ADDRESS, _WITH_DIGIT, _CONSTANT, _BLANKS:
        text = value.sub(BLANK, text)
    if BLANK in text and not _TELLING_WORD.search(text):
        return ""  # `... > ...` says nothing, and the example's own reason is shown anyway.
    return " ".join(_FURTHER.sub("", text).replace(BLANK, "...").split())


def generalised(causes: Iterable[str]) -> dict[str, str]:
    """The causes that hold a value with no quotes around it, each with that value taken out.

    `no flight to Oslo` and `no flight to Lima` could be two causes. Where many differ in just
    one word, that word is a value.
    """
    variants: dict[str, list[str]] = collections.defaultdict(list)
    for cause in sorted(set(causes)):
        words = cause.split()
        if not 2 < len(words) < 40 or _PLACE.search(cause):
            continue
        for position in range(len(words)):
            variants[" ".join([*words[:position], "...", *words[position + 1 :]])].append(cause)
    common = [shape for shape, alike in variants.items() if len(alike) >= _MANY_VALUES]
    # The shape that covers most is written last, and so wins.
    common.sort(key=lambda shape: len(variants[shape]))
    return {cause: shape for shape in common for cause in variants[shape]}


def first_difference(candidate: Recording, baseline: Recording) -> Divergence | None:
    """Where two conversations first differ, if they do. Timings, tokens and ids do not count."""
    for turn, part, new, old in _parts(candidate, baseline):
        if new != old:
            return Divergence(turn=turn, part=part, candidate=new, baseline=old)
    return None


def _parts(candidate: Recording, baseline: Recording) -> Iterator[tuple[int | None, str, str, str]]:
    """Both sides of each part, in the order in which they happened."""
    pairs = itertools.zip_longest(_turns(candidate), _turns(baseline), fillvalue=_NO_TURN)
    for number, (new, old) in enumerate(pairs, 1):
        # A turn that only one side has was not answered by the other, whatever it was asked.
        if new is not _NO_TURN and old is not _NO_TURN:
            yield number, "message", _text(new.asked), _text(old.asked)
            yield number, "retrieval", _documents(new), _documents(old)
            yield number, "tool calls", _calls(new), _calls(old)
            yield number, "tool results", _results(new), _results(old)
        yield number, "answer", _text(new.answer), _text(old.answer)
    yield None, "output", _output(candidate), _output(baseline)
    yield None, "end state", _state(candidate), _state(baseline)


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _turns(recording: Recording) -> tuple[Turn, ...]:
    return recording.conversation.turns if recording.conversation else ()


def _documents(turn: Turn) -> str:
    found = turn.retrieval["candidates"] if turn.retrieval else ()
    return ", ".join(_text(candidate["doc_id"]) for candidate in found)


def _calls(turn: Turn) -> str:
    return ", ".join(f"{call.name}({_text(call.arguments)})" for call in turn.calls)


def _results(turn: Turn) -> str:
    outcomes = []
    for call in turn.calls:
        if call.status != "ok":
            outcomes.append(f"[{call.status}]")
        if call.has_result:
            outcomes.append(_text(call.result))
    return ", ".join(outcomes)


def _output(recording: Recording) -> str:
    output = recording.output
    if isinstance(output, dict):
        output = {key: value for key, value in output.items() if key != "usage"}
    return _text(output)


def _state(recording: Recording) -> str:
    if recording.state is None and recording.conversation is not None:
        return _text(recording.conversation.end_state)
    return _text(recording.state)
