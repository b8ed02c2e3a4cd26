import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oloproof.datasets import read_dataset
from oloproof.model.errors import DatasetError


def trace(second, inputs, outputs, session="s", state="OK", time=None):
    values = {"mlflow.spanInputs": inputs, "mlflow.spanOutputs": outputs}
    root = {
        "span_id": "root",
        "name": "chat",
        "start_time_unix_nano": second * 10**9,
        "attributes": {key: json.dumps(value) for key, value in values.items()},
    }
    info = {
        "trace_id": f"tr-{second}",
        "request_time": time or f"1970-01-01T00:00:{second:02}Z",
        "state": state,
        "trace_metadata": {"mlflow.trace.session": session} if session else {},
        "tags": {"mlflow.traceName": "chat", "plan": "pro"},
    }
    return {"info": info, "data": {"spans": [root]}}


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def said(case):
    return [(turn.asked, turn.answer) for turn in case.recording.conversation.turns]


SESSION = [
    trace(1, {"messages": chat("a")}, "A"),
    trace(0, {"messages": chat("a", "A", "b")}, "B", time="1970-01-01T00:00:01.500Z"),
    trace(3, {"messages": chat("a", "A", "b", "B", "b")}, "C"),
    trace(4, {"messages": chat("x", "X", "y")}, "Y", session=None),
]


@given(st.permutations(SESSION + SESSION[:1]))
def test_traces_in_any_order_make_sessions_in_order_of_time(traces):
    session, alone = read_dataset(traces)
    assert (session.id, said(session)) == ("s", [("a", "A"), ("b", "B"), ("b", "C")])
    assert session.metadata == {"plan": "pro"}
    turns = session.recording.conversation.turns
    assert [turn.extra["trace_id"] for turn in turns] == ["tr-1", "tr-0", "tr-3"]
    assert (alone.id, said(alone)) == ("tr-4", [("y", "Y")])
    assert alone.metadata["history"] == [{"asked": "x", "answer": "X"}]


def test_a_session_may_span_files(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"traces": SESSION[1:]}))
    (tmp_path / "b.jsonl").write_text(json.dumps(SESSION[0]))
    assert read_dataset(tmp_path) == read_dataset(SESSION)


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ("Hi", "Ho"),
        ({"session_id": "s", "utterance": "Hi", "k": 3}, {"answer": "Ho", "sources": []}),
        (
            {"message": "Hi", "history": chat("x", "y")},
            {"choices": [{"message": chat(0, "Ho")[1]}]},
        ),
        ({"request": {"input": chat("Hi")}}, {"error": None, "output": chat(0, "Ho")[1:]}),
        (
            {"messages": [{"type": "human", "content": "Hi"}]},
            {"messages": [*chat("x", "y", "Hi"), {"type": "ai", "content": "Ho"}]},
        ),
    ],
)
def test_the_text_is_found_in_common_payloads(inputs, outputs):
    assert said(read_dataset([trace(1, inputs, outputs)])[0]) == [("Hi", "Ho")]


@pytest.mark.parametrize(
    ("second", "script"),
    [
        (trace(2, "b", "partial", state="ERROR"), "abc"),
        (trace(2, "b", "partial", state="IN_PROGRESS"), "abc"),
        (trace(2, "b", None), "abc"),
        (trace(2, "b", {"answer": None}), "abc"),
        (trace(2, "b", {"error": "timeout", "message": "Try again"}), "abc"),
        (trace(2, "b", {"messages": chat("a", "A", "b")}), "abc"),
        (trace(2, None, None, state="ERROR"), "ac"),
    ],
)
def test_a_failed_turn_truncates(second, script):
    (case,) = read_dataset([trace(1, "a", "A"), second, trace(3, "c", "C")])
    assert (said(case), case.script) == ([("a", "A")], list(script))
    assert case.recording.conversation.truncated
    assert case.recording.conversation.ended.startswith("turn 2 ")


def test_an_unclear_input_leaves_out_its_whole_session():
    unclear = trace(2, {"subject": "b", "body": "c"}, "B")
    dataset = read_dataset([trace(1, "a", "A"), unclear, trace(3, "x", "X", session="t")])
    assert [case.id for case in dataset] == ["t"]
    assert "row 2 (session s: any of subject, body could be" in dataset.warnings[0]


def test_a_trace_without_spans_is_refused():
    with pytest.raises(DatasetError, match=r"row 1: trace tr-1 has no spans"):
        read_dataset([{**SESSION[0], "data": {"spans": []}}])


def test_mlflow_2_traces():
    root = {
        "context": {"span_id": "0x1"},
        "start_time": 5,
        "status_code": "OK",
        "attributes": {"mlflow.spanInputs": '{"query": "Hi"}', "mlflow.spanOutputs": '"Ho"'},
    }
    info = {"request_id": "r", "request_metadata": {"mlflow.trace.session": "s"}}
    (case,) = read_dataset([{"info": info, "data": {"spans": [root]}}])
    assert (case.id, said(case)) == ("s", [("Hi", "Ho")])


def span(number, attributes, parent=None, trace_id="t", code=0):
    return {
        "traceId": trace_id,
        "spanId": str(number),
        "parentSpanId": str(parent or ""),
        "startTimeUnixNano": str(number),
        "status": {"code": code},
        "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()],
    }


def export(*spans):
    return [{"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}]


def llm(sent, reply):
    reply = [{"role": "assistant", "parts": [{"type": "text", "content": reply}]}]
    return {"gen_ai.input.messages": json.dumps(sent), "gen_ai.output.messages": json.dumps(reply)}


TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "ask"}
AGENT = export(
    span(1, {"gen_ai.conversation.id": "s"}),
    span(2, llm(chat("a"), "Wait"), parent=1),
    span(3, {**TOOL, "gen_ai.tool.call.result": "found"}, parent=1),
    span(4, llm(chat("inner question"), "inner answer"), parent=3),
    span(5, llm(chat("a", "Wait"), "A"), parent=1),
    span(6, llm(chat("a", "A", "b"), "B"), parent=1),
)


def test_an_agents_calls_make_a_turn_until_the_user_speaks_again():
    (case,) = read_dataset(AGENT)
    assert (case.id, said(case)) == ("s", [("a", "A"), ("b", "B")])
    assert [turn.tool_calls for turn in case.recording.conversation.turns] == [
        [{"name": "ask", "arguments": {}, "result": "found"}],
        [],
    ]


def test_a_call_that_sends_only_a_tools_result_finishes_the_turn():
    result = [{"type": "function_call_output", "call_id": "c", "output": "found"}]
    (case,) = read_dataset(export(span(1, llm(chat("a"), "Wait")), span(2, llm(result, "A"))))
    assert said(case) == [("a", "A")]


def test_an_error_counts_unless_a_retry_mends_it():
    retried = export(span(1, llm(chat("a"), ""), code=2), span(2, llm(chat("a"), "A")))
    assert said(read_dataset(retried)[0]) == [("a", "A")]
    failed = export(span(1, {}, code="STATUS_CODE_ERROR"), span(2, llm(chat("a"), "A"), parent=1))
    assert read_dataset(failed)[0].recording.conversation.ended == "turn 1 failed: error"


def test_openinference_reads_the_outermost_span_and_skips_other_traffic():
    dataset = read_dataset(
        export(
            span(1, {"session.id": "s", "input.value": "42", "output.value": "Yes"}),
            span(2, llm(chat("Context: ... Question: 42"), "draft"), parent=1),
            span(3, {"session.id": "s", "input.value": "b", "output.value": "B"}, trace_id="u"),
            span(4, {"http.route": "/health"}, trace_id="v"),
        )
    )
    assert [said(case) for case in dataset] == [[("42", "Yes"), ("b", "B")]]
    assert [entry.why for entry in dataset.left_out] == ["trace v has no user message"]


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


CALL = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
CHAT = [*chat("a", [{"type": "text", "text": "A"}]), {"role": "assistant", "tool_calls": [CALL]}]
JUNK = [None, True, -1, 1.5, "", "x", "[1]", '{"role": 1}', [], [None], [[]], {}, {"type": []}]


@settings(max_examples=300)
@given(st.sampled_from([SESSION, AGENT, [{"messages": CHAT}]]), st.data())
def test_a_damaged_log_is_read_or_refused_with_its_row(rows, data):
    rows = copy.deepcopy(rows)
    owner, key = data.draw(st.sampled_from([place for row in rows for place in places(row)]))
    owner[key] = data.draw(st.sampled_from(JUNK))
    try:
        assert all(case.script for case in read_dataset(rows))
    except DatasetError as error:
        assert "row " in str(error) or "empty" in str(error)
