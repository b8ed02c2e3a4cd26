"""Traces that are not as tidy as the recorded ones: each is read rightly, or says why not."""

import json

import pytest

from oloproof.datasets import read_dataset
from oloproof.model.errors import DatasetError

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


def span(time, kind, inputs, outputs, parent=None, name="pay", **more):
    values = {"spanType": kind, "spanInputs": inputs, "spanOutputs": outputs, **more}
    attributes = {f"mlflow.{k}": json.dumps(v) for k, v in values.items() if v is not ...}
    return {
        "span_id": str(time),
        "parent_span_id": parent and str(parent),
        "name": name,
        "start_time": time,
        "attributes": attributes,
    }


def llm(time, sent, reply, parent=None, usage=TOKENS):
    outputs = {"choices": [{"message": reply}]}
    return span(time, "LLM", {"messages": sent}, outputs, parent, **{"chat.tokenUsage": usage})


def trace(*spans, session="s"):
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
        trace(span(1, "RETRIEVER", {"query": "fees"}, [{"page_content": "No fee.", "id": 4}])),
        trace(llm(2, [ASK], calling(text="One moment."))),
        trace(span(3, "TOOL", {"n": 1}, "ok")),
        trace(llm(4, [ASK, calling(), result()], PAID)),
    )
    assert list(turn.in_order()) == [([], "One moment."), ([PAY], "Paid.")]
    assert turn.retrieval == {"query": "fees", "candidates": [{"doc_id": "4", "text": "No fee."}]}
    assert turn.usage["total_tokens"] == 16


def test_a_loop_that_reuses_one_id_keeps_every_call():
    sent = [[ASK, *[calling(), result()] * n] for n in range(4)]
    replies = [calling(), calling(), calling(), PAID]
    (turn,) = turns(*(trace(llm(n + 1, sent[n], replies[n])) for n in range(4)))
    assert turn.tool_calls == [PAY] * 3


def test_the_loops_of_strangers_with_no_session_do_not_mix():
    other = {"role": "user", "content": "Pay again"}
    dataset = read_dataset(
        trace(llm(*arguments), session=None)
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
        trace(
            span(1, "CHAT_MODEL", "Pay", "Paid."),
            llm(2, [ASK], calling(), parent=1),
            llm(3, [ASK, calling(), result()], PAID, parent=1),
        )
    )
    assert (turn.answer, turn.tool_calls, turn.usage["total_tokens"]) == ("Paid.", [PAY], 16)


def test_a_call_that_only_the_next_request_recalls_is_found():
    history = [ASK, calling(), result(), PAID, {"role": "user", "content": "Thanks"}]
    first, second = turns(
        trace(span(1, "CHAIN", {"messages": [ASK]}, "Paid.")),
        trace(span(2, "CHAIN", {"messages": history}, "Bye.")),
    )
    assert (first.tool_calls, second.tool_calls) == ([PAY], [])


def test_a_graph_that_is_resumed_goes_on_with_its_turn():
    (turn,) = turns(
        trace(span(1, "CHAIN", {"messages": [ASK]}, {"messages": [ASK, calling()]})),
        trace(span(2, "CHAIN", {"resume": "yes"}, {"messages": [ASK, calling(), result(), PAID]})),
    )
    assert (turn.answer, turn.tool_calls) == ("Paid.", [PAY])


def test_usage_that_would_lack_a_call_is_left_out():
    (turn,) = turns(
        trace(llm(1, [ASK], calling())), trace(llm(2, [ASK, calling(), result()], PAID, usage=...))
    )
    assert turn.usage is None


def test_history_before_the_first_trace_is_kept_for_judges():
    sent = [{"role": "assistant", "content": "Hello."}, ASK, calling(), result(), PAID, ASK]
    (case,) = read_dataset([trace(llm(1, sent, PAID))])
    assert case.recording.conversation.history == (
        sent[0],
        ASK,
        {"role": "assistant", "content": None, "tool_calls": [PAY]},
        PAID,
    )
    assert case.metadata == {"greeting": "Hello.", "history": [{"asked": "Pay", "answer": "Paid."}]}


TITLE = [{"role": "user", "content": "Write a title."}]


@pytest.mark.parametrize(
    ("spans", "why"),
    [
        ([span(1, "CHAIN", "Pay", {"step": 3, "draft": "x"})], "no answer is found.*step, draft"),
        ([span(1, "CHAIN", "Pay", ["Pa", "id"])], "no answer is found"),
        ([span(1, "CHAIN", "Pay", "content='Paid.' additional_kwargs={}")], "Python repr"),
        ([span(1, "CHAIN", "<Request object at 0x7f0b>", "Paid.")], "Python repr"),
        ([span(1, "CHAIN", "Pay", ...), llm(2, [ASK], PAID, 1)], "has no output"),
        ([llm(1, [{"role": "user"} | {"content": None}], PAID)], "without its text"),
        ([llm(1, [ASK], PAID), llm(2, TITLE, PAID)], "asked different things"),
        ([llm(1, [ASK], PAID), span(2, "CHAIN", "Pay", None)], "but another has"),
    ],
)
def test_a_session_whose_question_or_answer_is_not_found_is_left_out(spans, why):
    with pytest.raises(DatasetError, match=f"left out: row 1 .session s: .*{why}"):
        read_dataset([trace(*spans)])


def test_an_unknown_part_in_a_trace_is_refused_or_skipped():
    odd = {"role": "assistant", "content": [{"type": "wire_money"}]}
    traces = [trace(llm(1, [ASK], PAID)), trace(llm(2, [ASK], odd), session="odd")]
    with pytest.raises(DatasetError, match=r'row 2: .*"wire_money".*on_unknown'):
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
    assert "checks on tools will be missing" in dataset.warnings[0]


def test_attributes_that_are_not_read_are_named():
    attributes = {"ai.prompt.messages": "[]", "ai.response.text": "Hi"}
    with pytest.raises(DatasetError, match=r"not read: ai.prompt.messages, ai.response.text"):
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
