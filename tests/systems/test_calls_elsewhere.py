"""ToolNotCalled never passes where an application told of the call in some other place."""

import dataclasses

import pytest

from oloproof import CONVERSATION, current_case, evaluate, system
from oloproof.evaluators import ToolNotCalled

LOOK = {"name": "look", "arguments": {}}
PAY = {"name": "pay", "arguments": {"n": 1}}


@dataclasses.dataclass
class Answer:
    text: str
    tools_used: list


def outcome(application, row, store):
    checks = [ToolNotCalled(name="pay")]
    result = evaluate(system=application, dataset=[row], evaluators=checks, store=store)
    (case,) = result.cases()
    return case.judgments["tool_not_called"].outcome


@pytest.fixture(params=["@system", "native row"])
def recorded(request, tmp_path):
    def recorded(turn=(), beside=(), output=None):
        turns = [{"index": 1, "answer": "Ho", **dict(turn)}]
        payload = {"turns": turns, "declared_turns": 1, **dict(beside)}
        row = {"input": {"turns": ["Hi"]}}
        if request.param == "native row":
            return outcome(None, row | {"conversation": payload, "output": output}, tmp_path)

        @system(records=CONVERSATION)
        def application(case):
            current_case().artifact(CONVERSATION, payload)
            return output

        return outcome(application, row, tmp_path)

    return recorded


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"turn": {"tools_used": ["pay"]}}, "tools_used"),
        ({"turn": {"steps": [PAY]}}, "steps"),
        ({"beside": {"tool_calls": [PAY]}}, "tool_calls"),
        ({"turn": {"tool_calls": []}, "beside": {"tool_calls": [PAY]}}, "tool_calls"),
        ({"output": {"answer": "Ho", "tool_calls": [PAY]}}, "output"),
    ],
)
def test_a_call_outside_a_payloads_turns_makes_the_check_missing(recorded, parts, named):
    assert f'"{named}" holds calls' in recorded(**parts).error


@pytest.mark.parametrize(
    "parts",
    [
        {"turn": {"tool_calls": [], "plan": [PAY]}, "output": {"plan": [PAY]}},
        {"turn": {"tool_calls": [LOOK]}, "output": {"tools_used": ["look"]}},
        {"turn": {"tool_calls": []}, "beside": {"state": {"queue": [PAY]}}},
        {"beside": {"history": [{"role": "assistant", "content": "", "tool_calls": [LOOK]}]}},
    ],
)
def test_what_is_no_further_call_passes(recorded, parts):
    assert recorded(**parts).passed is True


@pytest.mark.parametrize(
    ("reply", "passed"),
    [
        (Answer("Ho", ["pay"]), None),
        ({"answer": {"text": "Ho", "toolCalls": [PAY]}}, None),
        ('<tool_call>{"name": "pay"}</tool_call>', None),
        ({"answer": "Ho", "tool_calls": [], "toolcall": [{"name": "pay"}]}, None),
        ({"answer": "Ho", "tool_calls": [LOOK], "toolcall": [PAY]}, None),
        ({"answer": "Ho", "tool_calls": [], "tools_used": ["pay"]}, None),
        ({"answer": "Ho", "tool_calls": [], "pending_tool_calls": [PAY]}, None),
        (iter(["Ho", {"answer": None, "steps": [PAY]}]), None),
        ({"answer": "Ho", "tool_calls": [LOOK], "tools_used": ["look"], "plan": [PAY]}, True),
        (Answer("Ho", []), True),
        ({"answer": {"plan": [PAY]}}, True),
    ],
)
def test_a_call_inside_an_answer_makes_the_check_missing(reply, passed, tmp_path):
    assert (
        outcome(
            lambda: {"Hi": {"answer": "Ho", "tool_calls": []}, "Pay.": reply}.get,
            {"turns": ["Hi", "Pay."]},
            tmp_path,
        ).passed
        is passed
    )
