"""What a judge judged and a person labels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from oloproof.model.answers import answer_of
from oloproof.model.case import Case, Judgment, Recording, TrialKey
from oloproof.model.codec import digest, from_data, to_data
from oloproof.model.conversation import CONVERSATION, read_conversation, write_conversation
from oloproof.model.masking import Masker
from oloproof.model.run import Arm
from oloproof.model.spec import EvaluatorSpec
from oloproof.reports.transcript import evidence
from oloproof.validation.identity import identity


@attrs.frozen(kw_only=True)
class Transcript:
    """A conversation, one turn of it, or a candidate's conversation beside the baseline's."""

    case: Case
    recording: Recording
    turn: int | None = None
    baseline: Recording | None = None

    @property
    def item(self) -> str:
        """The same in every run that produces this transcript."""
        own = identity(self.case, self.recording, self.turn)
        if self.baseline is None:
            return own
        return digest([own, identity(self.case, self.baseline, None)])[:16]

    @property
    def conversation(self) -> str:
        return self.item if self.turn is None else identity(self.case, self.recording, None)

    @property
    def scope(self) -> str:
        if self.baseline is not None:
            return "pair"
        return "case" if self.turn is None else "turn"

    @property
    def is_masked(self) -> bool:
        return self.recording.masked or (self.baseline is not None and self.baseline.masked)

    def masked(self, masker: Masker) -> Transcript:
        """A copy that may leave the store. It is marked if what people labelled has changed."""
        copy = attrs.evolve(
            self,
            case=masker.record(self.case),
            recording=masker.record(self.recording),
            baseline=masker.record(self.baseline),
        )
        if (copy.case.input, copy.case.expected) == (self.case.input, self.case.expected):
            return copy
        return attrs.evolve(copy, recording=attrs.evolve(copy.recording, masked=True))

    def text(self, item: str) -> str:
        """As a person reads it, with no verdict and no system's name."""
        if self.baseline is None:
            return evidence(self.case, self.recording)
        recordings = {"candidate": self.recording, "baseline": self.baseline}
        return "\n\n".join(
            f"Conversation {letter}\n{evidence(self.case, recordings[side])}"
            for letter, side in sides_of(item).items()
        )


def sides_of(item: str) -> dict[str, str]:
    """Which of a pair is shown as A and which as B: a coin toss that is the same every time."""
    if int(digest(["side", item]), 16) % 2:
        return {"A": "candidate", "B": "baseline"}
    return {"A": "baseline", "B": "candidate"}


def judged_in(arm: Arm, judge: EvaluatorSpec) -> Iterator[tuple[TrialKey, Transcript, str]]:
    """Everything in one system's run on which this judge gave a verdict, with that verdict."""
    specs = (*arm.suite.evaluators, *arm.suite.pairwise)
    if judge.fingerprint not in (spec.fingerprint for spec in specs):
        return
    preferences = {
        preference.key: preference
        for preference in arm.preferences
        if preference.judgment.criterion == judge.criterion
    }
    for case, trial in arm:
        if trial is None:
            continue
        judgments: tuple[Judgment, ...] = trial.judgments
        baseline = None
        if preference := preferences.get(trial.key):
            judgments = (preference.judgment,)
            baseline = preference.against
        for judgment in judgments:
            if judgment.criterion == judge.criterion and (verdict := answer_of(judge, judgment)):
                transcript = Transcript(
                    case=attrs.evolve(case, recording=None) if case.recording else case,
                    recording=trial.recording,
                    turn=judgment.turn,
                    baseline=baseline,
                )
                yield trial.key, transcript, verdict


def write_transcript(transcript: Transcript) -> dict[str, Any]:
    data: dict[str, Any] = {} if transcript.turn is None else {"turn": transcript.turn}
    data["case"] = to_data(transcript.case)
    data["recording"] = _write_recording(transcript.recording)
    if transcript.baseline is not None:
        data["baseline"] = _write_recording(transcript.baseline)
    return data


def read_transcript(data: dict[str, Any]) -> Transcript:
    """Raises ValueError, KeyError, TypeError or SystemContractError on other data."""
    recording = _read_recording(data["recording"])
    turn = data.get("turn")
    turns = len(recording.conversation.turns) if recording.conversation else 0
    if turn is not None and not (type(turn) is int and 1 <= turn <= turns):
        raise ValueError(f"its conversation has no turn {turn!r:.20}")
    return Transcript(
        case=from_data(data["case"], Case),
        recording=recording,
        turn=turn,
        baseline=_read_recording(data["baseline"]) if "baseline" in data else None,
    )


def _write_recording(recording: Recording) -> dict[str, Any]:
    # The system's version would tell a reader of a pair which side is which.
    plain = attrs.evolve(recording, conversation=None, version=None, seconds=None, traceback=None)
    data: dict[str, Any] = to_data(plain)
    if recording.conversation is not None:
        data[CONVERSATION] = write_conversation(recording.conversation)
    return data


def _read_recording(data: dict[str, Any]) -> Recording:
    payload = data.get(CONVERSATION)
    conversation = None if payload is None else read_conversation(payload, None)
    return attrs.evolve(from_data(data, Recording), conversation=conversation)
