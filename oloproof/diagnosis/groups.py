"""Group a result's failures by criterion, turn and cause, and say where each is concentrated.

A cause is concentrated in a metadata value if it is more common there than chance explains. The
test is Fisher's exact one (1935), one-sided, on clusters. Holm's method (1979) corrects it over
every cause, key and value of a run together. Both are computed here, since importing scipy would
take longer than a small run does.
"""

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
from oloproof.model.conversation import CALL_STATUSES
from oloproof.model.diagnosis import Concentration, Divergence, FailureGroup, FailureKind
from oloproof.model.result import Decision, Result, State
from oloproof.model.run import Arm
from oloproof.model.spec import EvaluatorSpec
from oloproof.privacy import Masker

_LEVEL = 0.025
"""The most often that a run whose failures are spread at random has any value named."""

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

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)
Mask = Callable[[str], str]
_Trials = Sequence[tuple[Case, Trial]]
_Value = tuple[str, str]
"""A metadata key, and one of its values."""


@attrs.frozen
class Failure:
    """One thing that went wrong in one trial."""

    case: Case
    trial: Trial
    kind: FailureKind
    criterion: str | None
    turn: int | None
    cause: str
    reason: str


@attrs.frozen(eq=False)
class _Cause:
    """One system's failures of one kind and criterion that share a cause, on whichever turn."""

    failures: list[Failure]
    population: Population
    baseline: dict[str, Trial]
    """The baseline's best trial of each case."""


def failure_groups(result: Result) -> tuple[FailureGroup, ...]:
    """The candidates' failures, with the largest group first."""
    masker = Masker(result.run.redact)
    candidates = (arm for arm in result.arms if not arm.is_baseline)
    causes = [cause for arm in candidates for cause in _causes(result, arm, masker.text)]
    concentrated = concentrations(
        {cause: (cause.population, {one.case.id for one in cause.failures}) for cause in causes}
    )
    groups = [
        _group(cause, on_turn, concentrated.get(cause), masker)
        for cause in causes
        for on_turn in grouped(cause.failures, lambda failure: failure.turn).values()
    ]
    groups.sort(key=lambda g: (-len(g.trials), g.criterion or "", g.turn or 0, g.cause, g.example))
    return tuple(groups)


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """The items that share each key, with the keys in the order in which they first come."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _causes(result: Result, arm: Arm, mask: Mask) -> Iterator[_Cause]:
    trials = [(case, t) for case, t in arm if t and t.key not in result.not_reached]
    judges = arm.suite.judges
    failures = [one for case, trial in trials for one in failures_in(case, trial, judges, mask)]
    # A score of 2 is bad only under a rule that wants 4, and so is a label or a pairwise loss.
    unmet = [
        decision
        for decision in result.decisions
        if (decision.measured.suite, decision.system) == (arm.suite.name, arm.system)
        and decision.state is not State.PASS
    ]
    for decision in unmet:
        failures += _past_a_limit(arm, trials, decision)
    baseline = _baseline_of(result, arm)
    if baseline is not None and arm.preferences:
        failures += _lost(arm, trials, {decision.metric for decision in unmet}, baseline, mask)
    best = _best_trials(baseline) if failures else {}
    for (kind, criterion), alike in grouped(failures, lambda f: (f.kind, f.criterion)).items():
        population = Population(_exposed(arm, trials, kind, criterion))
        shapes = generalised(failure.cause for failure in alike)
        alike = [attrs.evolve(one, cause=shapes.get(one.cause, one.cause)) for one in alike]
        for own in grouped(alike, lambda failure: failure.cause).values():
            yield _Cause(own, population, best)


def _exposed(arm: Arm, trials: _Trials, kind: FailureKind, criterion: str | None) -> Iterator[Case]:
    """The cases that could have failed so. A check cannot fail where it does not apply."""

    def exposes(judgment: Judgment) -> bool:
        observed = judgment.error is None or kind is FailureKind.MISSING
        return judgment.criterion == criterion and observed and not judgment.excluded

    if not any(case.metadata for case, _ in trials):
        return  # There is no value to find, so a large run is spared the counting.
    preferred = {found.key for found in arm.preferences if exposes(found.judgment)}
    for case, trial in trials:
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
    cause: _Cause, failures: list[Failure], concentration: Concentration | None, masker: Masker
) -> FailureGroup:
    value = concentration and (concentration.key, concentration.value)

    def has_value(failure: Failure) -> bool:
        return value is not None and value in values_of(failure.case)

    def rank(failure: Failure) -> tuple[bool, bool, int, tuple[str, int]]:
        """The best example passed on the baseline, is typical of the group, and is short."""
        case = failure.case
        regressed = case.id in cause.baseline and _passed(cause.baseline[case.id])
        return not regressed, not has_value(failure), len(case.script or ()), case.key

    failures = sorted(failures, key=rank)
    example = failures[0]
    divergence = None
    if before := cause.baseline.get(example.case.id):
        sides = [example.trial.recording, before.recording]
        # A masked side would differ from an original wherever text was replaced.
        if any(side.masked for side in sides):
            sides = [masker.record(side) for side in sides]
        divergence = first_difference(*sides)
    return FailureGroup(
        suite=example.trial.suite,
        system=example.trial.system,
        kind=example.kind,
        criterion=example.criterion,
        turn=example.turn,
        cause=example.cause,
        reason=example.reason,
        # Two rules may have found one value on their wrong side.
        trials=tuple(dict.fromkeys(failure.trial.key for failure in failures)),
        concentration=concentration if any(map(has_value, failures)) else None,
        divergence=divergence,
    )


# This part finds the metadata value in which a cause is concentrated.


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
        members = grouped(distinct, self._cluster.__getitem__)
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
    causes: Mapping[_Key, tuple[Population, Collection[str]]],
) -> dict[_Key, Concentration]:
    """Each cause comes with the ids of its failing cases. Its strongest value is given, if any."""
    tested = {
        cause: (population, failing)
        for cause, (population, failing) in causes.items()
        if population.testable and len(failing) > 1
    }
    tests = [
        (p_value, value, cause)
        for cause, (population, failing) in tested.items()
        for p_value, value in population.tests(failing)
    ]
    # The values that have no more than their share were tested too, and count in the correction.
    remaining = sum(len(population.testable) for population, _ in tested.values())
    found: dict[_Key, Concentration] = {}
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
    """The chance that `both` or more of `failed` clusters are among `having`, out of `total`."""
    all_ways = _log_choose(total, failed)
    return math.fsum(
        math.exp(_log_choose(having, k) + _log_choose(total - having, failed - k) - all_ways)
        for k in range(both, min(failed, having) + 1)
    )


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


# This part says what went wrong in a trial, in a form that is the same for failures with one cause.
# That is a crash, a failed or missing verdict, or a value that holds a rule back.


def failures_in(
    case: Case, trial: Trial, judges: Collection[str] = (), mask: Mask = str
) -> Iterator[Failure]:
    """The trial's crash, or else each of its failed and missing verdicts.

    `judges` are the criteria whose reasons are a model's prose, which no two failures share.
    A cause is made from masked text: with values taken out, a pattern might no longer match it.
    """
    recording = trial.recording
    if recording.error is not None:
        kind = FailureKind.MISSING if recording.skipped else FailureKind.CRASHED
        cause = error_cause(mask(recording.error), recording.traceback)
        yield Failure(case, trial, kind, None, _crashed_turn(case, trial), cause, recording.error)
        return
    for judgment in trial.judgments:
        if judgment.error is not None:
            yield _missing(case, trial, judgment, judgment.error, mask)
        elif judgment.passed is False:
            if judgment.label is not None:
                cause = f"labelled {judgment.label}"
            elif judgment.criterion in judges:
                cause = ""
            else:
                cause = without_values(mask(judgment.rationale))
            yield _of_verdict(case, trial, judgment, FailureKind.FAILED, cause)


def _of_verdict(case: Case, trial: Trial, of: Judgment, kind: FailureKind, cause: str) -> Failure:
    return Failure(case, trial, kind, of.criterion, of.turn, cause, of.rationale)


def _missing(case: Case, trial: Trial, of: Judgment, error: str, mask: Mask) -> Failure:
    cause = error_cause(mask(error), of.rationale)
    return Failure(case, trial, FailureKind.MISSING, of.criterion, of.turn, cause, error)


def _past_a_limit(arm: Arm, trials: _Trials, decision: Decision) -> Iterator[Failure]:
    """The values that are no fail by themselves, and yet are on the wrong side of a rule."""
    spec = next((spec for spec in arm.suite.evaluators if decision.metric in spec.metrics), None)
    if spec is None or decision.measured.baseline is not None:
        return
    in_slice = None if decision.measured.case_ids is None else set(decision.measured.case_ids)
    for case, trial in trials:
        if in_slice is not None and case.id not in in_slice:
            continue
        for judgment in trial.judgments:
            if judgment.criterion != spec.criterion or judgment.passed is False:
                continue
            if cause := _wrong_side(decision, spec, judgment):
                yield _of_verdict(case, trial, judgment, FailureKind.OUTSIDE, cause)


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
) -> Iterator[Failure]:
    """A pairwise judge's missing verdicts, and its losses under the rules that are `unmet`."""
    by_key = {trial.key: (case, trial) for case, trial in trials}
    for preference in arm.preferences:
        verdict = preference.judgment
        disagree = verdict.metadata.get("order_mattered") and "the two orders disagree"
        error = verdict.error or disagree
        is_loss = verdict.score == -1 and verdict.criterion in unmet
        old = baseline.trials.get(preference.key[2:])
        if not ((error or is_loss) and old and preference.key in by_key):
            continue
        if first_difference(preference.against, old.recording):
            continue  # The verdict is about another baseline than the one that is compared now.
        case, trial = by_key[preference.key]
        if error:
            yield _missing(case, trial, verdict, error, mask)
        else:
            cause = "the judge preferred the baseline"
            yield _of_verdict(case, trial, verdict, FailureKind.OUTSIDE, cause)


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


# The rest finds where a conversation first differs from the baseline's.


def first_difference(candidate: Recording, baseline: Recording) -> Divergence | None:
    """Where two conversations first differ, if they do. Timings, tokens and ids do not count."""
    # A turn that only one side has was not answered by the other, whatever it was asked.
    turns = itertools.zip_longest(_turns(candidate), _turns(baseline), fillvalue={"answer": ""})
    for turn, (new, old) in (*enumerate(turns, 1), (None, (_end(candidate), _end(baseline)))):
        for part in new:
            if part in old and new[part] != old[part]:
                return Divergence(turn=turn, part=part, candidate=new[part], baseline=old[part])
    return None


def _turns(recording: Recording) -> Iterator[dict[str, str]]:
    """The parts of each turn, in the order in which they happened."""
    for turn in recording.conversation.turns if recording.conversation else ():
        documents = turn.retrieval["candidates"] if turn.retrieval else ()
        outcomes = []
        for call in turn.calls:
            if call.status != "ok":
                outcomes.append(f"[{call.status}]")
            if call.has_result:
                outcomes.append(_text(call.result))
        yield {
            "message": _text(turn.asked),
            "retrieval": ", ".join(_text(document["doc_id"]) for document in documents),
            "tool calls": ", ".join(f"{call.name}({_text(call.arguments)})" for call in turn.calls),
            "tool results": ", ".join(outcomes),
            "answer": _text(turn.answer),
        }


def _end(recording: Recording) -> dict[str, str]:
    output = recording.output
    if isinstance(output, dict):
        output = {key: value for key, value in output.items() if key != "usage"}
    state = recording.state
    if state is None and recording.conversation is not None:
        state = recording.conversation.end_state
    return {"output": _text(output), "end state": _text(state)}


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
