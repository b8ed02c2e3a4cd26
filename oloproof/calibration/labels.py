"""People's labels, matched to the transcripts of a run.

A label belongs to a criterion, a transcript and its reference. It does not belong to a run or to
one version of a judge, so it holds wherever that transcript turns up again.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from oloproof.model.case import Case, Judgment, Recording, Subject, Trial, TrialKey
from oloproof.model.codec import digest
from oloproof.model.conversation import Turn
from oloproof.model.run import Arm
from oloproof.model.spec import EvaluatorSpec, answer_of, can_give, share
from oloproof.model.validation import Label, Validation

BY_PEOPLE = "by_people"
"""The metadata key that marks a judgment in which people's label stands for the verdict."""
FailedLabel = tuple[TrialKey, str]
"""A trial, and a criterion on which a person failed it."""


def identity(case: Case, recording: Recording, index: int | None) -> str:
    """A digest of what was said and expected up to a turn, without ids, timings or token counts.

    Stored labels are matched by this, so it cannot change between releases. What earlier releases
    did not record enters only where it is present.
    """

    def said(turn: Turn) -> list[Any]:
        calls = [
            [call.name, call.arguments, call.result if call.has_result else None]
            + ([call.status] if call.status in ("pending", "denied") else [])
            for call in turn.calls
        ]
        refusal = [turn.refusal] if turn.answer is None and turn.refusal is not None else []
        found = turn.retrieval["candidates"] if turn.retrieval else ()
        return [turn.asked, turn.answer, calls, [entry.get("text") for entry in found], *refusal]

    conversation = recording.conversation
    later: dict[str, Any] = {}
    if conversation is not None and conversation.history:
        later["history"] = [[entry["role"], entry.get("content")] for entry in conversation.history]
    state = recording.state if conversation is None else conversation.end_state
    if state is not None and index is None:
        later["state"] = state
    extra = [later] if later else []
    if conversation is None or not conversation.turns:
        output = recording.output
        if isinstance(output, dict):
            output = {key: value for key, value in output.items() if key != "usage"}
        return digest([case.input, case.expected, output, *extra])[:16]
    last = None if index is None else conversation.turns[index - 1]
    reference = Subject(input=case.input, expected=case.expected, turn=last).reference
    return digest([[said(turn) for turn in conversation.turns[:index]], reference, *extra])[:16]


@attrs.frozen(kw_only=True)
class Transcript:
    """What a judge judges and a person labels: a conversation, one turn of it, or a pair."""

    case: Case
    recording: Recording
    turn: int | None = None
    baseline: Recording | None = None
    """The other conversation of a pair."""

    @property
    def item(self) -> str:
        """The digest that labels are filed under. It is the same in every run."""
        own = identity(self.case, self.recording, self.turn)
        if self.baseline is None:
            return own
        return digest([own, identity(self.case, self.baseline, None)])[:16]

    @property
    def conversation(self) -> str:
        """The digest of the whole conversation, by which labels on its turns are clustered."""
        return self.item if self.turn is None else identity(self.case, self.recording, None)

    @property
    def scope(self) -> str:
        if self.baseline is not None:
            return "pair"
        return "case" if self.turn is None else "turn"

    @property
    def is_masked(self) -> bool:
        return self.recording.masked or (self.baseline is not None and self.baseline.masked)


@attrs.frozen(kw_only=True)
class Judged:
    """One verdict of a judge, with the transcript that it is about."""

    key: TrialKey
    transcript: Transcript
    item: str
    answer: str


def judged_in(
    arm: Arm, judge: EvaluatorSpec, cases: Iterable[Case] | None = None
) -> Iterator[Judged]:
    """The verdicts given under a judge's criterion on one system's trials, or on some of them."""
    preferences = {
        preference.key: preference
        for preference in arm.preferences
        if preference.judgment.criterion == judge.criterion
    }
    for case in arm.suite.cases if cases is None else cases:
        trial = arm.trials.get(case.key)
        if trial is None:
            continue
        judgments = trial.judgments
        baseline = None
        if preference := preferences.get(trial.key):
            judgments = (preference.judgment,)
            baseline = preference.against
        for judgment in judgments:
            if judgment.criterion == judge.criterion and (answer := answer_of(judge, judgment)):
                transcript = Transcript(
                    case=case, recording=trial.recording, turn=judgment.turn, baseline=baseline
                )
                yield Judged(
                    key=trial.key, transcript=transcript, item=transcript.item, answer=answer
                )


def uncounted(judge: EvaluatorSpec, labels: Iterable[Label]) -> Validation:
    """A record that only carries labels, and says nothing of how far the judge can be trusted."""
    return Validation(
        criterion=judge.criterion,
        fingerprint=judge.fingerprint,
        parts=judge.parts,
        validated_by="",
        validated_at="",
        labellers=(),
        metrics={},
        labels=tuple(labels),
    )


def on_same_scale(judge: EvaluatorSpec, validations: Iterable[Validation]) -> list[Validation]:
    """The records of every version of a criterion's judge that offered people the same answers."""
    return [
        record
        for record in validations
        if record.criterion == judge.criterion
        and all(record.parts.get(part) == judge.parts.get(part) for part in ("scope", "values"))
    ]


def labels_by_item(
    judge: EvaluatorSpec, validations: Iterable[Validation]
) -> dict[str, list[Label]]:
    """Everything that people have said under this criterion, by transcript.

    People can change their minds. So a person's label under this version of the judge replaces
    theirs under another, and one in the label store replaces its committed copy.
    """
    ranked: dict[tuple[bool, bool], dict[tuple[str, str], list[Label]]] = {}
    for record in on_same_scale(judge, validations):
        rank = judge.matches(record.fingerprint), not record.is_counted
        given = ranked.setdefault(rank, {})
        for label in (*record.labels, *record.reading):
            if can_give(judge, label.people):
                given.setdefault((label.item, label.by), []).append(label)
    standing: dict[tuple[str, str], list[Label]] = {}
    for rank in sorted(ranked):
        standing.update(ranked[rank])
    items: dict[str, list[Label]] = collections.defaultdict(list)
    for (item, _), labels in standing.items():
        items[item] += labels
    return dict(items)


def with_labels(arm: Arm, validations: Sequence[Validation]) -> Arm:
    """The arm with people's label in place of each pass/fail judge's verdict that has one.

    Rules that count are decided on this. Intervals are not, since the transcripts that happen to
    have labels are no random sample.
    """
    for judge in arm.suite.evaluators:
        if judge.is_judge and judge.is_pass_rate and (labels := labels_by_item(judge, validations)):
            arm = _relabelled(arm, judge, labels)
    return arm


def _relabelled(arm: Arm, judge: EvaluatorSpec, labels: Mapping[str, list[Label]]) -> Arm:
    planned = {case.key: case for case in arm.suite.cases}
    by_id = {case.id: case for case in arm.suite.cases}

    def by_people(trial: Trial) -> Iterator[Judgment]:
        # A replay is numbered after the planned trials of its case.
        case = planned.get((trial.case_id, trial.repeat)) or by_id.get(trial.case_id)
        if case is None or trial.recording.error is not None:
            return
        conversation = trial.recording.conversation
        played = range(1, len(conversation.turns) + 1) if conversation else ()
        turns = [None] if judge.scope == "case" else played
        for judgment in trial.judgments:
            if judgment.criterion != judge.criterion or judgment.turn not in turns:
                continue
            given = labels.get(identity(case, trial.recording, judgment.turn), ())
            # Where people disagree, the failing label stands.
            label = min(given, key=lambda label: share(judge, label.people), default=None)
            if label is None:
                continue
            passed = bool(share(judge, label.people))
            if not (passed and judgment.excluded):
                yield Judgment(
                    criterion=judge.criterion,
                    turn=judgment.turn,
                    passed=passed,
                    label=label.people if judge.labels else None,
                    rationale=f"{label.by} labelled it {label.people}",
                    metadata={BY_PEOPLE: True},
                )

    return attrs.evolve(
        arm,
        trials={key: trial.judged(by_people(trial)) for key, trial in arm.trials.items()},
        replays=tuple(
            attrs.evolve(replay, trial=replay.trial.judged(by_people(replay.trial)))
            for replay in arm.replays
        ),
    )


def failed_by_people(arm: Arm, validations: Sequence[Validation]) -> set[FailedLabel]:
    """Every failing label on one system's transcripts, whatever the judge said of them."""
    labelled = with_labels(arm, validations)
    if labelled is arm:
        return set()
    return {
        (trial.key, judgment.criterion)
        for trial in labelled.trials.values()
        for judgment in trial.judgments
        if judgment.passed is False and judgment.metadata.get(BY_PEOPLE)
    }
