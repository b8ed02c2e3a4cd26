"""Rows that hold a list of messages."""

import json

import pytest
from refusals import refused

from oloproof import read_dataset


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def text(words):
    return {"type": "text", "text": words}


def call(call_id, city):
    function = {"name": "weather", "arguments": f'{{"city": "{city}"}}'}
    return {"id": call_id, "type": "function", "function": function}


OPENAI = [
    {"role": "developer", "content": "Be brief."},
    user([text("Weather?")]),
    assistant("Looking.", tool_calls=[call("c1", "Oslo")]),
    {"role": "tool", "tool_call_id": "c1", "content": "rain"},
    assistant("Rain."),
    user("Thanks"),
    assistant(None, refusal="No."),
]
RESPONSES = [
    *OPENAI[:2],
    {"type": "reasoning", "summary": []},
    assistant([{"type": "output_text", "text": "Looking."}], type="message"),
    {"type": "function_call", "id": "f", "call_id": "c1", **call("", "Oslo")["function"]},
    {"type": "function_call_output", "call_id": "c1", "output": "rain"},
    *OPENAI[4:],
]
USE = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
ANTHROPIC = [
    user("Weather?"),
    assistant([{"type": "thinking", "thinking": "Hm"}, text("Looking."), USE]),
    user([{"type": "tool_result", "tool_use_id": "c1", "content": [text("rain")]}]),
    assistant([text("Rain.")]),
    user([text("Thanks")]),
    assistant("No."),
]
SHAREGPT = [
    {"from": sender, "value": value}
    for sender, value in [
        ("system", "Be brief."),
        ("human", "Weather?"),
        ("gpt", "Looking."),
        ("function_call", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("observation", "rain"),
        ("gpt", "Rain."),
        ("Human", "Thanks"),
        ("GPT", "No."),
    ]
]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": OPENAI},
        {"Messages": RESPONSES},
        {"conversation": OPENAI},
        {"system": "Be brief.", "messages": ANTHROPIC},
        {"conversations": SHAREGPT},
        {"turns": [{"speaker": one["from"], "text": one["value"]} for one in SHAREGPT]},
    ],
)
def test_every_dialect_gives_the_same_conversation(row):
    (case,) = read_dataset([row])
    assert (case.input, case.metadata) == (
        {"turns": ["Weather?", "Thanks"]},
        {"system": "Be brief."},
    )
    said = case.recording.conversation
    assert [turn.answer for turn in said.turns] == ["Looking.\n\nRain.", "No."]
    assert [turn.tool_calls for turn in said.turns] == [
        [{"name": "weather", "arguments": {"city": "Oslo"}, "result": "rain"}],
        [],
    ]
    assert not said.truncated


def conversation(*messages):
    return read_dataset([{"messages": messages}])[0].recording.conversation


@pytest.mark.parametrize(("ids", "results"), [("ab", ["2nd", "1st"]), ("aa", ["1st", "2nd"])])
def test_results_find_their_calls(ids, results):
    said = conversation(
        user("Both?"),
        assistant("", tool_calls=[call(ids[0], "Oslo"), call(ids[1], "Rome")]),
        {"role": "tool", "tool_call_id": ids[1], "content": "1st"},
        {"role": "tool", "tool_call_id": ids[0], "content": "2nd"},
    )
    assert [found["result"] for found in said.turns[0].tool_calls] == results
    assert (said.turns[0].answer, said.truncated) == (None, False)


def test_an_unanswered_turn_truncates_and_the_script_stays_whole():
    messages = [user("a"), assistant(""), user("b"), assistant(None), user("c"), assistant("C")]
    (case,) = read_dataset([{"messages": messages}])
    said = case.recording.conversation
    assert case.script == ["a", "b", "c"]
    assert ([turn.answer for turn in said.turns], said.declared_turns) == ([""], 3)
    assert (said.truncated, said.ended) == (True, "turn 2 was not answered")


def test_malformed_arguments_are_kept_for_evaluators_to_see():
    said = conversation(user("a"), assistant([{**USE, "input": '{"city": '}]))
    assert said.turns[0].tool_calls == [{"name": "weather", "arguments": '{"city": '}]


def test_sharegpt_may_have_a_call_between_tags():
    tagged = 'Looking. <tool_call>{"name": "weather", "arguments": {}}</tool_call>'
    (turn,) = conversation(user("a"), {"from": "gpt", "value": tagged}).turns
    assert (turn.answer, turn.tool_calls) == ("Looking.", [{"name": "weather", "arguments": {}}])


def test_native_fields_a_greeting_and_an_image():
    messages = [assistant("Welcome"), user([text("See"), {"type": "image_url"}]), assistant("Yes")]
    row = {
        "id": 3,
        "group_id": 4,
        "repeat": 1,
        "expected": 5,
        "error": "lost",
        "messages": messages,
    }
    (case,) = read_dataset([row])
    assert (case.key, case.group_id, case.expected) == (("3", 1), "4", 5)
    assert (case.script, case.metadata) == (["See\n[image_url]"], {"greeting": "Welcome"})
    assert case.recording.error == "lost"


@pytest.mark.parametrize("response", ["b", {"choices": [{"message": assistant("b")}]}])
def test_the_reply_may_stand_beside_the_messages(response):
    (case,) = read_dataset([{"messages": [user("a")], "response": response}])
    assert [turn.answer for turn in case.recording.conversation.turns] == ["b"]
    with refused('"answer" may be the reference or the reply'):
        read_dataset([{"messages": [user("a")], "answer": "b"}])


def test_a_log_says_what_the_assistant_had_unless_its_list_of_tools_is_not_whole():
    def read(*names):
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        return read_dataset([{"messages": OPENAI, "tools": tools}])[0].recording.conversation

    said = read("weather", "pay")
    assert (said.tools, said.instructions) == ({"weather": None, "pay": None}, "Be brief.")
    assert read("pay").tools is read("weather", "transfer_to_billing").tools is None


def test_calls_with_no_user_are_not_left_out():
    rows = [{"messages": OPENAI}, {"messages": [assistant(None, tool_calls=[call("c", "Oslo")])]}]
    with refused(r"row 2: the assistant calls tools"):
        read_dataset(rows)


def test_a_label_on_a_message_is_kept_and_is_not_what_was_said():
    (case,) = read_dataset([{"messages": [user("a"), assistant("b", value=0.9, mood="calm")]}])
    assert case.recording.conversation.turns[0].answer == "b"
    assert case.recording.artifacts == {
        "message_labels": [{"message": 2, "value": 0.9, "mood": "calm"}]
    }


def test_a_row_with_no_user_is_left_out_visibly():
    rows = [{"messages": [user("a")]}, {"messages": [assistant("b")]}]
    assert read_dataset(rows).warnings == (
        "1 row left out of the dataset: row 2 (no user message).",
    )
    with refused(r"empty; left out: row 1 \(no user message"):
        read_dataset(rows[1:])


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": "asistant", "content": "a"}, 'did you mean "assistant"'),
        ({"role": "assistant", "contnet": "a"}, 'needs "content"'),
        (assistant("a", text="Something else."), 'unknown key "text"'),
        (assistant({"intent": "pay"}), "a structure, not text"),
        ({"content": "a"}, 'needs a "role"'),
        ("Hello", "is an object"),
        (assistant(None, tool_calls=[{"id": 1}]), 'needs a "name"'),
        (assistant("a", Content="b"), "given twice"),
        (assistant([{**USE, "args": {"city": "Rome"}}]), "two different sets of arguments"),
        (assistant(None, tool_calls=[{"name": "pay", "with": {"n": 1}}]), 'no "arguments"'),
        (assistant([{"type": "text", "txet": "a"}]), "a text part needs text"),
        (assistant([{"type": "thinking", "steps": [USE]}]), "holds a tool call"),
        (assistant("a", additional_kwargs="b"), "must be an object"),
        (assistant("a", tool_call_chunks=[{"name": "pay"}]), "but no whole call"),
        (user([USE]), "only the assistant can make"),
        ({"from": "gpt", "value": "<tool_call>{"}, "never closed"),
        ({"kind": "response", "parts": [{"content": "a"}]}, "lacks 'part_kind'"),
        ({"kind": "response", "parts": [{"part_kind": "hologram"}]}, "unknown part"),
    ],
)
def test_a_bad_message_is_refused(message, problem):
    with refused(f"row 1: message 2: .*{problem}"):
        conversation(user("a"), message)


@pytest.mark.parametrize("messages", [OPENAI, RESPONSES])
def test_a_file_that_is_a_list_of_messages_is_one_conversation(messages, tmp_path):
    (tmp_path / "log.json").write_text(json.dumps(messages, indent=1))
    assert read_dataset(tmp_path / "log.json").cases == read_dataset([{"messages": messages}]).cases


def test_messages_with_a_key_that_may_tell_conversations_apart_are_not_joined(tmp_path):
    messages = [one | {"ticket": n} for n in (1, 2) for one in (user("Hi"), assistant("Ho"))]
    (tmp_path / "log.json").write_text(json.dumps(messages))
    with refused("must say which rows belong together"):
        read_dataset(tmp_path / "log.json")


@pytest.mark.parametrize(("key", "shown"), [("images", "[image]"), ("attachments", "[file]")])
def test_what_a_user_sent_beside_the_text_is_not_lost(key, shown):
    (case,) = read_dataset([{"messages": [user("What is this?") | {key: ["aGk="]}]}])
    assert case.script == [f"What is this?\n\n{shown}"]


@pytest.mark.parametrize(
    "result",
    [
        {"content": [text("down")], "isError": True},
        json.dumps({"content": [text("down")], "isError": True}),
        "Error: ValueError('down')\n Please fix your mistakes.",
    ],
)
def test_a_result_that_tells_of_a_failure_in_a_fixed_form_is_one(result):
    answer = {"role": "tool", "tool_call_id": "c", "content": result}
    (turn,) = conversation(
        user("Hi"), assistant(None, tool_calls=[call("c", "Oslo")]), answer
    ).turns
    assert turn.calls[0].status == "error"


@pytest.mark.parametrize(
    ("reply", "beside"),
    [
        ({"role": "assistant", "parts": [text("Half") | {"state": "streaming"}]}, {}),
        (assistant("Half", finish_reason="abort"), {}),
        (assistant("Half", status="incomplete"), {}),
        (assistant("Half"), {"finish_reason": "length"}),
    ],
)
def test_a_reply_that_stopped_before_its_end_is_cut_short(reply, beside):
    (case,) = read_dataset([{"messages": [user("Hi"), reply], **beside}])
    assert case.recording.conversation.turns[0].cut_short


@pytest.mark.parametrize("sign", [{"error": "timed out"}, {"is_error": True}, {"status": "failed"}])
def test_a_reply_that_is_marked_as_failed_ends_the_recording(sign):
    assert conversation(user("Hi"), assistant("Sorry.", **sign)).ended.startswith("turn 1 failed")
    assert not conversation(user("Hi"), assistant("Ho", error=None, is_error=False)).truncated


def test_a_call_that_langchain_could_not_parse_never_ran():
    invalid = {"name": "pay", "args": "{", "id": "c", "error": None, "type": "invalid_tool_call"}
    reply = {"type": "ai", "content": "", "invalid_tool_calls": [invalid]}
    assert [call.status for call in conversation(user("Hi"), reply).turns[0].calls] == ["error"]


def test_a_ui_message_says_whether_a_denied_call_ran_and_an_unknown_state_is_refused():
    def status(state):
        part = {"type": "tool-pay", "toolCallId": "c", "approval": {"approved": False}}
        reply = {"role": "assistant", "parts": [{**part, "state": state}, text("So.")]}
        return conversation(user("Hi"), reply).turns[0].calls[0].status

    assert (status("output-denied"), status("output-available")) == ("denied", "ok")
    with refused('unknown state "output-lost"'):
        status("output-lost")


@pytest.mark.parametrize(
    "row",
    [
        {"model": "m", "input": [user("Hi")], "output": [assistant("Ho")]},
        {"instruction": "Translate.", "input": "Hi", "response": "Salut"},
        {"name": "chat", "input": {}, "output": {}, "start_time": 1, "end_time": 2},
    ],
)
def test_another_tools_row_with_an_input_is_not_taken_for_a_native_one(row):
    with refused("this seems to be"):
        read_dataset([row])
