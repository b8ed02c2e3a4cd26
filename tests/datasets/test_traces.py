"""Traces, tidy or not: each is read rightly, or says why it is not."""

import copy
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oloproof import OloproofError, evaluate, log_to_mlflow, read_dataset
from oloproof.evaluators import ToolNotCalled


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
        (chat("Hi")[0], {"agent": {"messages": chat("Hi", "Ho")}}),
        ([{"type": "text", "text": "Hi"}], [{"type": "text", "text": "Ho"}]),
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


def test_an_unclear_input_stops_the_run_or_skips_its_whole_session():
    unclear = trace(2, {"subject": "b", "body": "c"}, "B")
    rows = [trace(1, "a", "A"), unclear, trace(3, "x", "X", session="t")]
    with pytest.raises(OloproofError, match=r"row 2: session s: .*on_unknown"):
        read_dataset(rows)
    dataset = read_dataset(rows, on_unknown="skip")
    assert [case.id for case in dataset] == ["t"]
    assert "row 2 (session s: any of subject, body could be" in dataset.warnings[0]


def test_a_trace_without_spans_is_refused():
    with pytest.raises(OloproofError, match=r"row 1: trace tr-1 has no spans"):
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
        [{"name": "ask", "arguments": "(not recorded)", "result": "found"}],
        [],
    ]


def test_arguments_that_were_not_recorded_cannot_show_that_a_call_was_never_made(tmp_path):
    schema = {"type": "object", "properties": {"about": {"type": "string"}}}
    offered = {"gen_ai.tool.definitions": json.dumps([{"name": "ask", "parameters": schema}])}
    trace = export(span(1, llm(chat("a"), "A") | offered), span(2, TOOL, parent=1))
    never = ToolNotCalled(name="ask", arguments={"about": "salaries"})
    rows = list(read_dataset(trace))  # It is written as a native row and read again.
    (case,) = evaluate(system=None, dataset=rows, evaluators=[never], store=tmp_path).cases()
    assert "cannot be read" in case.judgments["tool_not_called"].outcome.error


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


@settings(max_examples=100)
@given(st.sampled_from([SESSION, AGENT, [{"messages": CHAT}]]), st.data())
def test_a_damaged_log_is_read_or_refused_with_its_row(rows, data):
    rows = copy.deepcopy(rows)
    owner, key = data.draw(st.sampled_from([place for row in rows for place in places(row)]))
    owner[key] = data.draw(st.sampled_from(JUNK))
    try:
        assert all(case.script for case in read_dataset(rows))
    except OloproofError as error:
        assert "row " in str(error) or "empty" in str(error)


ASK = {"role": "user", "content": "Pay"}
PAID = {"role": "assistant", "content": "Paid."}
PAY = {"name": "pay", "arguments": {"n": 1}, "result": "ok"}
TOKENS = {"input_tokens": 5, "output_tokens": 3}


def calling(call_id="c", text=None):
    function = {"name": "pay", "arguments": '{"n": 1}'}
    return {
        "role": "assistant",
        "content": text,
        "tool_calls": [{"id": call_id, "function": function}],
    }


def result(call_id="c"):
    return {"role": "tool", "tool_call_id": call_id, "content": "ok"}


def step(time, kind, inputs, outputs, parent=None, name="pay", **more):
    values = {"spanType": kind, "spanInputs": inputs, "spanOutputs": outputs, **more}
    attributes = {f"mlflow.{k}": json.dumps(v) for k, v in values.items() if v is not ...}
    return {
        "span_id": str(time),
        "parent_span_id": parent and str(parent),
        "name": name,
        "start_time": time,
        "attributes": attributes,
    }


def model_call(time, sent, reply, parent=None, usage=TOKENS):
    outputs = {"choices": [{"message": reply}]}
    return step(time, "LLM", {"messages": sent}, outputs, parent, **{"chat.tokenUsage": usage})


def traced(*spans, session="s"):
    info = {
        "trace_id": f"t{spans[0]['span_id']}",
        "trace_metadata": {"mlflow.trace.session": session},
    }
    return {"info": info, "data": {"spans": list(spans)}}


def turns(*traces):
    (case,) = read_dataset(traces)
    return case.recording.conversation.turns


def test_a_tool_and_a_retriever_that_are_traces_of_their_own_join_their_turn():
    (turn,) = turns(
        traced(step(1, "RETRIEVER", {"query": "fees"}, [{"page_content": "No fee.", "id": 4}])),
        traced(model_call(2, [ASK], calling(text="One moment."))),
        traced(step(3, "TOOL", {"n": 1}, "ok")),
        traced(model_call(4, [ASK, calling(), result()], PAID)),
    )
    assert list(turn.in_order()) == [([], "One moment."), ([PAY], "Paid.")]
    assert turn.retrieval == {"query": "fees", "candidates": [{"doc_id": "4", "text": "No fee."}]}
    assert turn.usage["total_tokens"] == 16


def test_a_loop_that_reuses_one_id_keeps_every_call():
    sent = [[ASK, *[calling(), result()] * n] for n in range(4)]
    replies = [calling(), calling(), calling(), PAID]
    (turn,) = turns(*(traced(model_call(n + 1, sent[n], replies[n])) for n in range(4)))
    assert turn.tool_calls == [PAY] * 3


def test_the_loops_of_strangers_with_no_session_do_not_mix():
    other = {"role": "user", "content": "Pay again"}
    dataset = read_dataset(
        traced(model_call(*arguments), session=None)
        for arguments in [
            (1, [ASK], calling()),
            (2, [other], calling()),
            (3, [other, calling(), result()], {**PAID, "content": "Twice."}),
            (4, [ASK, calling(), result()], PAID),
        ]
    )
    found = [(case.id, case.recording.conversation.turns[0].answer) for case in dataset]
    assert found == [("t1", "Paid."), ("t2", "Twice.")]


def test_calls_inside_a_span_that_calls_itself_a_model_are_found():
    (turn,) = turns(
        traced(
            step(1, "CHAT_MODEL", "Pay", "Paid."),
            model_call(2, [ASK], calling(), parent=1),
            model_call(3, [ASK, calling(), result()], PAID, parent=1),
        )
    )
    assert (turn.answer, turn.tool_calls, turn.usage["total_tokens"]) == ("Paid.", [PAY], 16)


def test_a_call_that_only_the_next_model_call_was_sent_is_found():
    last = model_call(2, [ASK, calling(), result()], PAID, parent=1)
    assert turns(traced(step(1, "CHAIN", "Pay", "Paid."), last))[0].tool_calls == [PAY]


def test_a_call_that_only_the_next_request_recalls_is_found():
    history = [ASK, calling(), result(), PAID, {"role": "user", "content": "Thanks"}]
    first, second = turns(
        traced(step(1, "CHAIN", {"messages": [ASK]}, "Paid.")),
        traced(step(2, "CHAIN", {"messages": history}, "Bye.")),
    )
    assert (first.tool_calls, second.tool_calls) == ([PAY], [])


def test_a_graph_that_is_resumed_goes_on_with_its_turn():
    (turn,) = turns(
        traced(step(1, "CHAIN", {"messages": [ASK]}, {"messages": [ASK, calling()]})),
        traced(step(2, "CHAIN", {"resume": "yes"}, {"messages": [ASK, calling(), result(), PAID]})),
    )
    assert (turn.answer, turn.tool_calls) == ("Paid.", [PAY])


def test_usage_that_would_lack_a_call_is_left_out():
    (turn,) = turns(
        traced(model_call(1, [ASK], calling())),
        traced(model_call(2, [ASK, calling(), result()], PAID, usage=...)),
    )
    assert turn.usage is None


def test_history_before_the_first_trace_is_kept_for_judges():
    sent = [{"role": "assistant", "content": "Hello."}, ASK, calling(), result(), PAID, ASK]
    (case,) = read_dataset([traced(model_call(1, sent, PAID))])
    assert case.recording.conversation.history == (
        sent[0],
        ASK,
        {"role": "assistant", "content": None, "tool_calls": [PAY]},
        PAID,
    )
    assert case.metadata == {"greeting": "Hello.", "history": [{"asked": "Pay", "answer": "Paid."}]}


def chained(follows):
    """Two requests to the Responses API, each with its response. The second has no history."""
    for number, (asked, answer, previous) in enumerate([("a", "A", None), ("b", "B", follows)], 1):
        response = {"id": f"r{number}", "object": "response", "output": chat(0, answer)[1:]}
        yield number, {"input": asked, "previous_response_id": previous}, response


def chained_in_mlflow(follows):
    return [traced(*(step(number, "LLM", *both) for number, *both in chained(follows)))]


def chained_in_openinference(follows):
    def attributes(request, response):
        return {
            "openinference.span.kind": "LLM",
            "llm.input_messages.0.message.role": "user",
            "llm.input_messages.0.message.content": request["input"],
            "input.value": json.dumps(request),
            "output.value": json.dumps(response),
        }

    return export(*(span(number, attributes(*both)) for number, *both in chained(follows)))


@pytest.mark.parametrize("rows", [chained_in_mlflow, chained_in_openinference])
def test_a_question_that_follows_the_last_response_begins_a_turn_in_the_same_trace(rows):
    (case,) = read_dataset(rows("r1"))
    assert said(case) == [("a", "A"), ("b", "B")]
    for other in ("r0", None):
        with pytest.raises(OloproofError, match="asked different things"):
            read_dataset(rows(other))


TITLE = [{"role": "user", "content": "Write a title."}]


@pytest.mark.parametrize(
    ("spans", "why"),
    [
        ([step(1, "CHAIN", "Pay", {"step": 3, "draft": "x"})], "no answer is found.*step, draft"),
        ([step(1, "CHAIN", "Pay", ["Pa", "id"])], "no answer is found"),
        ([step(1, "CHAIN", ["P", "ay"], "Paid.")], "the input is not a user's message"),
        ([step(1, "CHAIN", "Pay", "content='Paid.' additional_kwargs={}")], "Python repr"),
        ([step(1, "CHAIN", "<Request object at 0x7f0b>", "Paid.")], "Python repr"),
        ([step(1, "CHAIN", "Pay", ...), model_call(2, [ASK], PAID, 1)], "has no output"),
        ([model_call(1, [{"role": "user"} | {"content": None}], PAID)], "without its text"),
        ([model_call(1, [ASK], PAID), model_call(2, TITLE, PAID)], "asked different things"),
        ([model_call(1, [ASK], PAID), step(2, "CHAIN", "Pay", None)], "but another has"),
        ([step(1, "CHAIN", "__REDACTED__", "Paid.")], "hidden by the instrumentation"),
        ([step(1, "LLM", [ASK], {"odd": 1}), model_call(2, [ASK], PAID)], "no answer is found"),
    ],
)
def test_a_session_whose_question_or_answer_is_not_found_is_refused(spans, why):
    with pytest.raises(OloproofError, match=f"row 1: session s: .*{why}"):
        read_dataset([traced(*spans)])


ASKED = {"session.id": "s", "input.value": "a", "output.value": "A"}
CUT = {"input.value": '{"question": "b', "input.mime_type": "application/json"}
SILENT = {"session.id": "s", "gen_ai.operation.name": "chat"}
ORPHAN = {"id": "r", "run_type": "llm", "start_time": 1, "parent_run_id": "p"}
ODD = {"messages": [{"role": "assistant", "content": [{"type": "wire_money"}]}]}


@pytest.mark.parametrize(
    ("rows", "why"),
    [
        (export(span(1, ASKED), span(2, ASKED | CUT, trace_id="u")), "input.value is not valid"),
        (export(span(1, {"gen_ai.input.messages": '[{"role'})), "messages is not valid JSON"),
        (export(span(1, ASKED), span(2, SILENT, trace_id="u")), "session s: .*capture was off"),
        (export(span(1, {"session.id": "s"}, code=2)), "no user message, and turn 1 failed"),
        (export(span(1, ASKED) | {"spanId": ""}), "a span needs a trace id, its own id"),
        (export(span(2**64, ASKED)), "not a time in nanoseconds"),
        ([ORPHAN], 'has a parent but no "trace_id"'),
        ([traced(step(1, "CHAIN", "Pay", "Paid."), step(2, "CHAIN", None, ODD, 1))], "wire_money"),
        ([traced(step(1, "CHAIN", "Pay", "Paid."), step(2, "LLM", ODD, "Hm", 1))], "wire_money"),
    ],
)
def test_a_damaged_trace_is_refused_with_the_cause(rows, why):
    with pytest.raises(OloproofError, match=f"row 1: .*{why}"):
        read_dataset(rows)


@pytest.mark.parametrize(
    ("inside", "calls"),
    [
        ([step(2, "CHAIN", None, {"messages": [calling(), result()]}, 1)], [PAY]),
        ([step(2, "TOOL", {"n": 1}, "ok", 1), step(3, "TOOL", {"n": 1}, "ok", 2)], [PAY]),
        (
            [model_call(2, [ASK, result() | {"name": "pay"}], PAID, 1)],
            [PAY | {"arguments": "(not recorded)"}],
        ),
    ],
)
def test_a_call_that_only_an_inner_span_tells_of_counts_once(inside, calls):
    assert turns(traced(step(1, "CHAIN", "Pay", "Paid."), *inside))[0].tool_calls == calls


def test_a_retriever_that_recorded_no_passages_leaves_them_unknown():
    spans = step(1, "CHAIN", "Pay", "Paid."), step(2, "RETRIEVER", "fees", ..., 1)
    assert turns(traced(*spans))[0].retrieval is None


def test_an_unknown_part_in_a_trace_is_refused_or_skipped():
    odd = {"role": "assistant", "content": [{"type": "wire_money"}]}
    traces = [traced(model_call(1, [ASK], PAID)), traced(model_call(2, [ASK], odd), session="odd")]
    with pytest.raises(OloproofError, match=r'row 2: .*"wire_money".*on_unknown'):
        read_dataset(traces)
    assert [case.id for case in read_dataset(traces, on_unknown="skip")] == ["s"]


def test_a_call_that_was_not_captured_keeps_tool_checks_from_passing():
    ids = {"trace_id": "t", "start_time": 1}
    model = {"gen_ai.operation.name": "chat", "gen_ai.response.finish_reasons": ["tool_calls"]}
    dataset = read_dataset(
        [
            {**ids, "span_id": "a", "attributes": {"input.value": "Pay", "output.value": "Paid."}},
            {**ids, "span_id": "b", "parent_span_id": "a", "attributes": model},
        ]
    )
    (turn,) = dataset[0].recording.conversation.turns
    assert "content capture was off" in turn.extra["unseen_calls"]


@pytest.mark.parametrize(
    "lost", [trace(2, None, "Refunded."), trace(2, None, None, session=None, state="ERROR")]
)
def test_an_answer_or_an_error_with_no_question_is_not_passed_over(lost):
    with pytest.raises(OloproofError, match=r"row 2: .*no user message, but has an"):
        read_dataset([trace(1, "a", "A"), lost])


def test_a_tool_that_ran_in_no_conversation_is_not_passed_over():
    loose = traced(step(5, "TOOL", {"n": 1}, "ok", name="refund"), session=None)
    with pytest.raises(OloproofError, match=r'row 2: .*no user message, but runs "refund"'):
        read_dataset([traced(model_call(1, [ASK], PAID)), loose])


@pytest.mark.parametrize(
    "wrapped",
    [
        {"args": [], "kwargs": {"n": 1}},
        {"args": [], "sanitize_inputs_outputs": False, "kwargs": {"n": 1}},
        {"kwargs": {"n": 1}},
        {"args": [{"n": 1}], "kwargs": {}},
    ],
)
def test_a_tools_arguments_are_unwrapped(wrapped):
    (turn,) = turns(traced(step(1, "CHAIN", "Pay", "Paid."), step(2, "TOOL", wrapped, "ok", 1)))
    assert turn.tool_calls == [PAY]


@pytest.mark.parametrize("wrapped", [{"args": [1], "kwargs": {}}, {"input": "{'n': 1}"}])
def test_the_models_arguments_serve_where_a_span_does_not_name_them(wrapped):
    asking = model_call(2, [ASK], calling(), 1)
    spans = step(1, "CHAIN", "Pay", "Paid."), asking, step(3, "TOOL", wrapped, "ok", 1)
    assert turns(traced(*spans))[0].tool_calls == [PAY]


@pytest.mark.parametrize(
    ("errors", "status"),
    [(["timed out"], "error"), (["GraphInterrupt: Pay?"], "pending"), (["timed out", None], "ok")],
)
def test_a_tools_span_gives_its_call_a_status_and_a_retry_counts_once(errors, status):
    runs = [step(n, "TOOL", {"n": 1}, ..., 1) for n, _ in enumerate(errors, 2)]
    for run, error in zip(runs, errors, strict=True):
        run["attributes"]["tool_call_id"] = "c"
        run["status"] = {"code": "ERROR" if error else "OK", "message": error}
    (turn,) = turns(traced(step(1, "CHAIN", "Pay", "Wait."), *runs))
    assert [call["status"] for call in turn.tool_calls] == [status]


@pytest.mark.parametrize(("asked", "statuses"), [(1, ["ok"]), (2, ["error", "ok"])])
def test_with_no_id_a_second_run_is_a_retry_unless_the_model_asked_again(asked, statuses):
    models = [model_call(2 + 2 * n, [ASK], calling(f"c{n}"), 1) for n in range(asked)]
    failed = step(3, "TOOL", {"n": 1}, ..., 1) | {"status": {"code": "ERROR"}}
    worked = step(5, "TOOL", {"n": 1}, "ok", 1)
    (turn,) = turns(traced(step(1, "CHAIN", "Pay", "Paid."), *models, failed, worked))
    assert [call.status for call in turn.calls] == statuses


def genai_turn(*replies, **more):
    attributes = {**llm(chat("a"), ""), "gen_ai.output.messages": json.dumps(replies), **more}
    return read_dataset(export(span(1, attributes)))[0].recording.conversation.turns[0]


def choice(*parts, reason="stop"):
    parts = [{"type": "text", "content": part} if isinstance(part, str) else part for part in parts]
    return {"role": "assistant", "parts": parts, "finish_reason": reason}


def test_of_several_choices_the_first_is_the_answer_and_no_call_is_lost():
    call = {"type": "tool_call", "id": "c", "name": "pay"}
    assert genai_turn(choice("A"), choice("B")).answer == "A"
    assert genai_turn(choice("A"), choice(call)).tool_calls == [{"name": "pay", "arguments": {}}]
    assert genai_turn(choice("A"), choice(call), **{"gen_ai.request.choice.count": 2}).calls == []


def test_a_call_that_the_providers_server_ran_is_read():
    asked = {"type": "server_tool_call", "id": "c", "name": "web_search"}
    asked["server_tool_call"] = {"type": "web_search", "query": "q"}
    found = {"type": "server_tool_call_response", "id": "c"}
    found["server_tool_call_response"] = {"type": "web_search", "hits": 1}
    turn = genai_turn(choice(asked, found, "A"))
    ((name, arguments, result),) = (call.values() for call in turn.tool_calls)
    assert (name, arguments["query"], result["hits"], turn.answer) == ("web_search", "q", 1, "A")


@pytest.mark.parametrize(("answer", "is_cut"), [("It is on", True), ("Sorry, try again.", False)])
def test_an_answer_that_reached_the_token_limit_is_cut_short(answer, is_cut):
    inner = {**llm(chat("a"), "It is on"), "gen_ai.response.finish_reasons": '["length"]'}
    rows = export(span(1, {"input.value": "a", "output.value": answer}), span(2, inner, parent=1))
    assert read_dataset(rows)[0].recording.conversation.turns[0].cut_short is is_cut


def test_attributes_that_are_not_read_are_named():
    attributes = {"ai.prompt.messages": "[]", "ai.response.text": "Hi"}
    with pytest.raises(OloproofError, match=r"not read: ai.prompt.messages, ai.response.text"):
        read_dataset([{"trace_id": "t", "span_id": "a", "start_time": 1, "attributes": attributes}])


def observation(number, kind, given, returned, **more):
    return {
        "id": f"o{number}",
        "traceId": "t",
        "type": kind,
        "name": "pay",
        "startTime": f"2026-01-01T10:00:0{number}Z",
        "input": json.dumps(given),
        "output": returned,
        **more,
    }


COSTS = {"model": "m", "usageDetails": {"input": 3, "input_cached": 2, "output": 3}}
OFFERED = {"role": "tool", "content": {"type": "function", "function": {"name": "pay"}}}
OBSERVED = [
    observation(1, "GENERATION", [ASK, OFFERED], calling(), **COSTS),
    observation(2, "GENERATION", [ASK, calling(), result(), OFFERED], PAID, **COSTS),
]
LANGFUSE = {"id": "t", "timestamp": "2026-01-01T10:00:00Z", "sessionId": "s", "input": "Pay"}
LANGFUSE |= {"output": "Paid.", "observations": ["o1", "o2"]}


@pytest.mark.parametrize(
    "rows",
    [
        [{**LANGFUSE, "observations": OBSERVED}],
        [{"data": OBSERVED, "meta": {}}, {"data": [LANGFUSE], "meta": {}}],
    ],
)
def test_langfuse_observations_give_calls_and_tokens(rows):
    (turn,) = turns(*rows)
    assert (turn.tool_calls, turn.extra) == ([PAY], {"langfuse_trace_id": "t"})
    assert turn.usage == {"input_tokens": 10, "output_tokens": 6, "total_tokens": 16, "model": "m"}


def test_langfuse_traces_without_their_observations_have_unseen_calls():
    assert "observations" in turns(LANGFUSE)[0].extra["unseen_calls"]


def test_writing_back_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(OloproofError, match="mlflow extra") as caught:
        log_to_mlflow(None)
    assert caught.value.exit_code == 4
