"""People's labels, matched to the transcripts of a run.

A label belongs to a criterion, a transcript and its reference. It does not belong to a run or to
one version of a judge, so it holds wherever that transcript turns up again.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from oloproof.model.answers import answer_of, can_give, share
from oloproof.model.case import Case, Judgment, Recording, Subject, Trial, TrialKey
from oloproof.model.codec import digest
from oloproof.model.conversation import Turn
from oloproof.model.run import Arm
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Label, Validation

BY_PEOPLE = "by_people"
"""The metadata key that marks a judgment in which people's label stands for the verdict."""


def identity(case: Case, recording: Recording, index: int | None) -> str:
    """A digest of what was said and expected up to a turn, without ids, timings or token counts.

    Stored labels are matched by this, so it cannot change between releases. What earlier releases
    did not record enters only where it is present.
    """

    def said(turn: Turn) -> list[Any]:
        calls = [[call["name"], call["arguments"], call.get("result")] for call in turn.tool_calls]
        found = turn.retrieval["candidates"] if turn.retrieval else ()
        return [turn.asked, turn.answer, calls, [entry.get("text") for entry in found]]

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


def arm_digest(run_id: str, arm: Arm) -> str:
    """Names one system's part of a run in a committed record, which holds no user's text."""
    return digest([run_id, arm.suite.name, arm.system])[:16]


def case_digest(case_id: str) -> str:
    return digest(case_id)[:8]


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


def judged_in(arm: Arm, judge: EvaluatorSpec, cases: Iterable[Case]) -> Iterator[Judged]:
    """The verdicts that a judge gave on these trials of one system."""
    preferences = {
        preference.key: preference
        for preference in arm.preferences
        if preference.judgment.criterion == judge.criterion
    }
    for case in cases:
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
    items = collections.defaultdict(list)
    for (item, _), labels in standing.items():
        items[item] += labels
    return dict(items)


class _Relabeller:
    """Puts people's labels in place of one pass/fail judge's verdicts."""

    def __init__(self, judge: EvaluatorSpec, validations: Sequence[Validation]) -> None:
        self._judge = judge
        self.labels = labels_by_item(judge, validations)
        self._drawn = collections.defaultdict(set)
        for record in on_same_scale(judge, validations):
            for draw in (draw for audit in record.audits for draw in audit.draws):
                self._drawn[draw.case].add(draw.item)

    def _label(self, case: Case, recording: Recording, turn: int | None) -> Label | None:
        """Where people disagree, a failing label stands."""
        labels = self.labels.get(identity(case, recording, turn), [])
        if not labels and recording.masked:
            # Masking changed this transcript's digest, and it may be one that people failed. The
            # samples say which transcripts of this case they were shown.
            shown = sorted(self._drawn[case_digest(case.id)])
            labels = [x for item in shown for x in self.labels.get(item, ()) if self._fails(x)]
        return max(labels, key=self._fails, default=None)

    def _fails(self, label: Label) -> bool:
        return not share(self._judge, label.people)

    def judgment(self, case: Case, recording: Recording, judgment: Judgment) -> Judgment:
        turns = recording.conversation.turns if recording.conversation else ()
        played = judgment.turn is None if self._judge.scope == "case" else bool(judgment.turn)
        if not played or (judgment.turn or 0) > len(turns):
            return judgment
        label = self._label(case, recording, judgment.turn)
        if label is None or (judgment.excluded and not self._fails(label)):
            return judgment
        return Judgment(
            criterion=judgment.criterion,
            turn=judgment.turn,
            passed=not self._fails(label),
            label=label.people if self._judge.labels else None,
            rationale=f"{label.by} labelled it {label.people}",
            metadata={BY_PEOPLE: True, "by": label.by},
        )


def with_labels(arm: Arm, validations: Sequence[Validation]) -> Arm:
    """The arm with people's label in place of each pass/fail judge's verdict that has one.

    Rules that count are decided on this. Intervals are not, since the transcripts that happen to
    have labels are no random sample.
    """
    judges = (spec for spec in arm.suite.evaluators if spec.is_judge and spec.is_pass_rate)
    relabellers = {judge.criterion: _Relabeller(judge, validations) for judge in judges}
    relabellers = {criterion: one for criterion, one in relabellers.items() if one.labels}
    if not relabellers:
        return arm
    cases = {case.id: case for case in arm.suite.cases}
    planned = {case.key: case for case in arm.suite.cases}

    def relabelled(trial: Trial) -> Trial:
        case = planned.get((trial.case_id, trial.repeat)) or cases.get(trial.case_id)
        if case is None or trial.recording.error is not None:
            return trial
        return trial.judged(
            relabellers[judgment.criterion].judgment(case, trial.recording, judgment)
            for judgment in trial.judgments
            if judgment.criterion in relabellers
        )

    return attrs.evolve(
        arm,
        trials={key: relabelled(trial) for key, trial in arm.trials.items()},
        replays=tuple(attrs.evolve(one, trial=relabelled(one.trial)) for one in arm.replays),
    )


@attrs.frozen(kw_only=True)
class FailedLabel:
    """A transcript of this run that a person failed."""

    key: TrialKey
    criterion: str
    turn: int | None
    by: str


def failed_by_people(arm: Arm, validations: Sequence[Validation]) -> list[FailedLabel]:
    """Every failing label on one system's transcripts, whatever the judge said of them."""
    labelled = with_labels(arm, validations)
    if labelled is arm:
        return []
    return [
        FailedLabel(key=trial.key, criterion=x.criterion, turn=x.turn, by=x.metadata["by"])
        for trial in labelled.trials.values()
        for x in trial.judgments
        if x.passed is False and x.metadata.get(BY_PEOPLE)
    ]
