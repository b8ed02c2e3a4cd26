"""Rows in the shapes that DeepEval 4.3, Ragas 0.4, Inspect 0.3 and Google ADK 2.17 write."""

import pytest
from refusals import refused

from oloproof import read_dataset

PAY = {"name": "pay", "arguments": {"n": 1}}
HI = {"role": "user", "parts": [{"text": "Hi"}]}
GOLDEN_CALL = {"name": "pay", "inputParameters": {"n": 1}, "output": "ok", "reasoning": "To pay."}
EVENT = {"author": "a", "content": {"parts": [{"functionCall": {"name": "pay", "args": {"n": 1}}}]}}


@pytest.mark.parametrize(
    ("row", "given", "expected"),
    [
        (
            {"input": "Hi", "expectedOutput": "Ho", "expectedTools": [GOLDEN_CALL, {"name": "f"}]},
            "Hi",
            {"answer": "Ho", "tools": [PAY, {"name": "f"}]},
        ),
        (
            {
                "scenario": "Pay",
                "turns": None,
                "user_description": "Pat",
                "expected_outcome": "Paid",
            },
            {"goal": "Pay", "persona": "Pat"},
            {"outcome": "Paid"},
        ),
        (
            {
                "user_input": [{"type": "human", "content": "Hi"}],
                "reference_tool_calls": [{"name": "pay", "args": {"n": 1}}],
            },
            {"turns": ["Hi"]},
            {"tools": [PAY]},
        ),
        ({"user_input": "Hi", "reference": "Ho"}, {"turns": ["Hi"]}, {"answer": "Ho"}),
        ({"input": "Hi", "target": ["Ho"], "choices": None}, "Hi", {"answer": "Ho"}),
        ({"input": [{"role": "user", "content": "Hi"}], "target": ""}, {"turns": ["Hi"]}, None),
        ({"input": "Hi", "target": "fr", "expected": "Salut"}, "Hi", "Salut"),
        (
            {
                "evalId": "a",
                "conversation": [
                    {"userContent": HI, "intermediateData": {"invocationEvents": [EVENT]}},
                    {"userContent": HI, "intermediateData": {"toolUses": []}},
                ],
                "finalSessionState": {"paid": 1},
            },
            {"turns": ["Hi", "Hi"]},
            {"turns": [{"tools": [PAY]}, {"tools": []}], "tools": [PAY], "state": {"paid": 1}},
        ),
        (
            {
                "eval_id": "a",
                "conversation_scenario": {
                    "starting_prompt": "Hi",
                    "conversation_plan": "Pay",
                    "user_persona": {"description": "Pat"},
                },
            },
            {"turns": ["Hi"], "goal": "Pay", "persona": "Pat"},
            None,
        ),
        ({"scenario": "Pay", "name": "one"}, {"goal": "Pay"}, None),
        ({"instruction": "Sum up.", "input": "", "id": 1}, {"turns": ["Sum up."]}, None),
        (
            {"instruction": "Sum up.", "input": "Text", "output": "T", "history": [["Hi", "Ho"]]},
            {"turns": ["Hi", "Sum up.\n\nText"]},
            None,
        ),
    ],
)
def test_a_test_set_gives_its_input_and_its_references(row, given, expected):
    dataset = read_dataset([row])
    assert (dataset[0].input, dataset[0].expected, dataset.warnings) == (given, expected, ())


def test_recorded_answers_come_with_their_calls_and_passages():
    reply = {"tools_called": [GOLDEN_CALL], "retrieval_context": ["Fee: none."]}
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho", **reply}]
    for case in read_dataset([{"input": "Hi", "actual_output": "Ho", **reply}, {"turns": turns}]):
        (turn,) = case.recording.conversation.turns
        assert list(turn.in_order()) == [([{**PAY, "result": "ok"}], "Ho")]
        assert turn.retrieval["candidates"] == [{"doc_id": "1", "text": "Fee: none."}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": " ", "input": ""}, '"instruction" and "input" are both empty'),
        ({"instruction": "Hi", "output": "Ho", "history": ["Hey"]}, "a list of pairs"),
        ({"input": [{"role": "assistant", "content": "Ho"}], "target": "a"}, "must end with"),
    ],
)
def test_a_row_with_no_clear_question_is_refused(row, message):
    with refused(f"row 1: .*{message}"):
        read_dataset([row])
