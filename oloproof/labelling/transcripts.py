"""How a transcript that leaves its run is masked, shown to a person, and written down."""

from __future__ import annotations

from typing import Any

import attrs

from oloproof.calibration.labels import Transcript
from oloproof.model.case import Case, Recording
from oloproof.model.codec import digest, from_data, to_data
from oloproof.model.conversation import CONVERSATION, read_conversation, write_conversation
from oloproof.privacy import Masker
from oloproof.reports.transcript import evidence


def masked(transcript: Transcript, masker: Masker) -> Transcript:
    """A copy that may leave the store. It is marked if what people labelled has changed."""
    case = transcript.case
    copy = attrs.evolve(
        transcript,
        case=masker.record(attrs.evolve(case, recording=None)),
        recording=masker.record(transcript.recording),
        baseline=masker.record(transcript.baseline),
    )
    if (copy.case.input, copy.case.expected) == (case.input, case.expected):
        return copy
    return attrs.evolve(copy, recording=attrs.evolve(copy.recording, masked=True))


def as_text(transcript: Transcript, item: str) -> str:
    """A transcript as a person reads it, with no verdict and no system's name."""
    if transcript.baseline is None:
        return evidence(transcript.case, transcript.recording)
    recordings = {"candidate": transcript.recording, "baseline": transcript.baseline}
    return "\n\n".join(
        f"Conversation {letter}\n{evidence(transcript.case, recordings[side])}"
        for letter, side in sides_of(item).items()
    )


def sides_of(item: str) -> dict[str, str]:
    """Which of a pair is shown as A and which as B: a coin toss that is the same every time."""
    if int(digest(["side", item]), 16) % 2:
        return {"A": "candidate", "B": "baseline"}
    return {"A": "baseline", "B": "candidate"}


def write_transcript(transcript: Transcript) -> dict[str, Any]:
    data: dict[str, Any] = {} if transcript.turn is None else {"turn": transcript.turn}
    data["case"] = to_data(attrs.evolve(transcript.case, recording=None))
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
