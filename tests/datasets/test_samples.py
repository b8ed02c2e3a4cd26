"""One small file for each way in which a log can be misread."""

from pathlib import Path

import pytest

from oloproof import OloproofError, read_dataset
from oloproof.datasets import write_row

SAMPLES = Path(__file__).parent / "samples"


def call(name, arguments, *result):
    return {"name": name, "arguments": arguments, **({"result": result[0]} if result else {})}


def read(name):
    (path,) = SAMPLES.glob(f"*/{name}.*")
    (case,) = read_dataset(path)
    assert read_dataset([write_row(case)])[0] == case
    return case


def said(case):
    conversation = case.recording.conversation
    assert not conversation.truncated
    return [(turn.asked, turn.answer, turn.tool_calls) for turn in conversation.turns]


ASKED = "Refund order A7."
ORDER = {"order": "A7"}
GREETED = [("Hi", "Hello.", [])]
FOUND = [{"type": "web_search_result", "url": "u"}]
SHOP = [
    (
        "Where is order 17?",
        "ANSWER to Where is order 17?",
        [call("lookup", {"order": "17"}, "shipped")],
    ),
    ("Thanks a lot", "ANSWER to Thanks a lot", []),
]
RIGHT = {
    "bedrock-tool-blocks": [(ASKED, "Refunded.", [call("refund", ORDER, "ok\n900 paid")])],
    "gemini-function-parts": [(ASKED, "Refunded.", [call("refund", ORDER, {"ok": True})])],
    "arguments-under-another-key": [(ASKED, "Refunded.", [call("refund", {"amount": 900})])],
    "two-user-messages": [(f"Hello.\n\n{ASKED}", "Refunded.", [call("refund", ORDER)])],
    "gemini-thought-part": [("Which city?", "Bergen.", [])],
    "anthropic-citations": [
        ("hi", "The price is 12 euros a month.", [call("web_search", {"query": "q"}, FOUND)])
    ],
    "responses-web-search": [("news?", "None.", [call("web_search", {})])],
    "claude-sdk-answer-lost": [("How warm is it?", "It is 12 degrees.", [])],
    "handoff-counted-twice": [
        ("Billing, please.", None, [call("transfer_to_billing", {}), call("pay", {})])
    ],
    "langfuse-sessions": [
        ("I want a refund.", "Which order?", []),
        ("A7.", "Refunded.", []),
        ("Thanks.", "Goodbye.", []),
    ],
    "expected-output-ignored": [("Price?", "$9", [])],
    "deepeval-turns": GREETED,
    "ragas-multi-turn": GREETED,
    "gemini-contents": GREETED,
    "langchain-to-dict": GREETED,
    "message-per-row": GREETED,
    "adk-native-spans": [("Hello.", "Hi.", [])],
    "mlflow-chat": SHOP,
    "oi-chat": SHOP,
    "oi-claude": SHOP,
    "oi_lc-langgraph": SHOP,
    "oi_lc-langchain_chain": [(*SHOP[0][:2], []), SHOP[1]],
    "mlflow-langgraph": SHOP,
    "mlflow-langgraph_tuple": SHOP,
    "mlflow-agents_sdk_grouped": SHOP,
    "mlflow-responses_web": [
        (
            "Search the web for it",
            "ANSWER to Search the web for it",
            [call("web_search", {"type": "search", "query": "q"})],
        ),
        SHOP[1],
    ],
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_log_gives_its_turns(name):
    assert said(read(name)) == RIGHT[name]


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("expected-output-ignored", "$12"),
        ("inspect-input-messages", "Pat"),
        ("ragas-multi-turn", "A greeting"),
        ("adk-evalset", "Hello."),
    ],
)
def test_a_reference_reaches_expected(name, answer):
    assert read(name).expected["answer"] == answer


def test_scripts_are_playable():
    assert read("scripts").script == ["I want a refund.", "Order A7."]
    assert read("adk-evalset").script == ["Hi"]
    assert read("inspect-input-messages").input == {
        "history": [
            {"role": "user", "content": "I am Pat."},
            {"role": "assistant", "content": "Hello."},
        ],
        "turns": ["Who am I?"],
    }


def test_keys_that_were_metadata_still_are():
    assert read("expected-output-ignored").metadata == {
        "actual_output": "$9",
        "expected_output": "$12",
    }
    assert read("inspect-input-messages").metadata == {"target": "Pat"}
    assert read("langfuse-sessions").metadata.keys() == {"timestamp", "sessionId", "tags"}


def test_spans_with_no_text_say_how_to_capture_it():
    with pytest.raises(OloproofError, match=r"content capture was off.*CAPTURE_MESSAGE_CONTENT="):
        read("genai_default_root-chat")
