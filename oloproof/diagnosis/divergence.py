"""Where a candidate's conversation first differs from the baseline's."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Any

from oloproof.model.case import Recording
from oloproof.model.conversation import Turn
from oloproof.model.failures import Divergence

_NO_TURN = Turn(index=0)


def first_difference(candidate: Recording, baseline: Recording) -> Divergence | None:
    """None where the two said and did the same. Timings, tokens and calls' ids are passed over."""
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
    if value is None:
        return ""
    return (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
    )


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
