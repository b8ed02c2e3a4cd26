"""One conversation as each tool exports it, in each of the layouts that the tool has."""

import copy
import csv
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oloproof import OloproofError, read_dataset

EXPORTS = Path(__file__).parent / "samples" / "exports"
LOOKUP = {"name": "lookup", "arguments": {"order": "17"}, "result": "shipped"}
SAID = [("Where is order 17?", "It has shipped.", [LOOKUP]), ("Thanks", "You are welcome.", [])]
AGENTS = EXPORTS.with_name("agents")
OUTCOMES = {
    "fails": ("error", []),
    "waits": ("pending", []),
    "approved": ("ok", [True]),
    "denied": ("denied", [False]),
}
INSTRUCTED = ("otel-system", "pydantic", "tau2")


def load(name):
    (path,) = EXPORTS.glob(f"{name}*")
    text = path.read_text()
    return json.loads(text) if path.suffix == ".json" else [*map(json.loads, text.splitlines())]


def conversation(source):
    (case,) = read_dataset(source)
    return case.recording.conversation


def said(source):
    return [(turn.asked, turn.answer, turn.tool_calls) for turn in conversation(source).turns]


@pytest.mark.parametrize("path", sorted(EXPORTS.iterdir()), ids=lambda path: path.name)
def test_each_export_gives_the_conversation(path):
    (case,) = dataset = read_dataset(path)
    assert read_dataset(list(dataset))[0] == case
    recorded = case.recording.conversation
    has_failed = "error" in path.name
    expected = [(*SAID[0][:2], [])] if "alpaca" in path.name else SAID[: 1 if has_failed else 2]
    assert (said(path), recorded.truncated) == (expected, has_failed)
    assert not any(turn.unseen_calls for turn in recorded.turns)
    system = "You track orders." if path.name.startswith(INSTRUCTED) else None
    assert case.metadata.get("system") == recorded.instructions == system


def as_text(rows):
    """The rows as a bulk export has them, with each object as JSON."""
    return [
        {key: json.dumps(v) if isinstance(v, dict | list) else v for key, v in row.items()}
        for row in rows
    ]


def nested(runs):
    roots = [run for run in runs if not run["parent_run_id"]]
    return [
        {**root, "child_runs": [run for run in runs if run["parent_run_id"] == root["id"]]}
        for root in roots
    ]


def without(rows, key):
    return [{name: value for name, value in row.items() if name != key} for row in rows]


DOWNLOAD = load("langfuse-download")
TRACES = load("langfuse-double")
OBSERVATIONS = load("langfuse-observations")
RUNS = load("langsmith")
SCORE = {"id": "1", "timestamp": "2026-01-05", "trace_id": "t", "name": "good", "value": 1}
SCORE |= {"source": "API", "data_type": "NUMERIC"}
LAYOUTS = {
    "langfuse, observations alone": {"observations": DOWNLOAD["observations"], "scores": []},
    "langfuse, no trace ids": without(DOWNLOAD["observations"], "traceId"),
    "langfuse, a session": {"id": "chat-1", "traces": without(TRACES, "sessionId")},
    "langfuse, a page": {"data": OBSERVATIONS[::-1], "meta": {"cursor": None}},
    "langfuse, with scores": [SCORE, *as_text(OBSERVATIONS)],
    "langsmith, nested": nested(RUNS),
    "langsmith, a page": {"runs": RUNS[::-1], "cursors": {"next": None}},
    "langsmith, in bulk": as_text(RUNS),
    "jaeger, bare traces": load("jaeger")["data"],
    "jaeger, API v3": {"result": load("otel-system")},
    "tau2, simulations alone": load("tau2")["simulations"],
    "pydantic-ai, in a row": {"id": 1, "messages": load("pydantic")},
    "vercel, in a row": {"id": "chat", "messages": load("vercel")},
    "vercel, a list of chats": [load("vercel")],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_conversation(name, tmp_path):
    (tmp_path / "export.json").write_text(json.dumps(LAYOUTS[name], indent=1))
    assert said(tmp_path / "export.json") == SAID


@pytest.mark.parametrize("rows", [OBSERVATIONS, RUNS], ids=["langfuse", "langsmith"])
def test_an_export_may_be_csv(rows, tmp_path):
    with (tmp_path / "export.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(as_text(rows))
    assert said(tmp_path / "export.csv") == SAID


def test_a_download_without_its_observations_text_is_not_taken_for_whole():
    empty = [one | {"input": None, "output": None} for one in DOWNLOAD["observations"]]
    with pytest.raises(OloproofError, match="no input and output, as in some downloads"):
        read_dataset({**DOWNLOAD, "observations": empty})
    trace = DOWNLOAD["trace"] | {"input": "Hi", "output": "Ho"}
    assert conversation({"trace": trace, "observations": empty}).turns[0].unseen_calls


@pytest.mark.parametrize("path", sorted(AGENTS.iterdir()), ids=lambda path: path.name)
def test_what_a_toolkit_recorded_of_a_refund_gives_its_call_once_with_its_status(path):
    """The AI SDK wrote the messages. The observations hold what Langfuse's SDK put in its spans."""
    outcome = path.name.partition(".")[0].rpartition("-")[2]
    status, answers = OUTCOMES[outcome]
    (case,) = read_dataset(path)
    calls = [call for turn in case.recording.conversation.turns for call in turn.calls]
    assert [call.status for call in calls] == ["ok", status]
    assert [entry["approve"] for entry in case.script if isinstance(entry, dict)] == answers


def test_langfuse_says_which_tools_were_offered():
    about = json.dumps({"parameters": json.dumps({"type": "object"})})
    rows = [row | {"tool_definitions": {"lookup": about}} for row in OBSERVATIONS]
    assert conversation(rows).tools == {"lookup": {"type": "object"}}


def test_langfuses_counts_may_be_text():
    rows = [row | {"usage_details": {"input": "10", "output": "5"}} for row in OBSERVATIONS]
    assert conversation(rows).turns[0].usage["total_tokens"] == 30


def test_a_users_quotes_are_not_taken_for_a_second_encoding():
    rows = [{**trace, "observations": []} for trace in TRACES]
    rows[1] |= {"input": '"Thanks"', "output": '"Bye"'}
    assert [turn[0] for turn in said(rows)] == ['"Where is order 17?"', "Thanks"]


def test_the_sessions_id_among_positional_arguments_is_not_the_question():
    row = {**TRACES[1], "observations": [], "input": {"args": ["chat-1", "Hi"], "kwargs": {}}}
    assert said([row])[0][0] == "Hi"


def test_runs_that_are_missing_from_an_export_make_its_calls_unseen():
    rows = [{**RUNS[0], "child_run_ids": [run["id"] for run in RUNS[1:4]]}, RUNS[3]]
    assert "missing; export them too" in conversation(rows).turns[0].unseen_calls


def test_a_run_that_failed_or_never_ended_fails_its_call_or_its_turn():
    rows = copy.deepcopy(RUNS)
    rows[2] |= {"error": "Timeout()\n\nTraceback (most recent call last):", "outputs": None}
    rows[4] |= {"status": "pending", "outputs": None}
    recorded = conversation(rows)
    assert [(call.status, call.error) for call in recorded.turns[0].calls] == [
        ("error", "Timeout()")
    ]
    assert recorded.ended == "turn 2 failed: the run's status is pending"


def test_jaegers_tags_say_that_a_span_failed():
    export = load("jaeger")
    export["data"][0]["spans"][2]["tags"].append({"key": "error", "type": "bool", "value": True})
    assert conversation(export).turns[0].calls[0].status == "error"


def test_arrays_of_messages_are_conversations_unless_they_name_one(tmp_path):
    path = tmp_path / "saved.jsonl"
    steps = load("pydantic")
    for lines in ([steps[:4], steps[4:]], [steps[:4], steps]):
        path.write_text("\n".join(map(json.dumps, lines)))
        assert said(path) == SAID
    path.write_text("\n".join(map(json.dumps, [load("vercel"), load("vercel")[2:]])))
    assert [len(case.script) for case in read_dataset(path)] == [2, 1]


def test_tau2_gives_trials_with_the_tasks_actions_and_none_of_the_users():
    results = load("tau2")
    run = results["simulations"][0]
    own = {"id": "u", "name": "reboot", "arguments": {}, "requestor": "user"}
    run["messages"][4:4] = [
        {"role": "user", "content": None, "tool_calls": [own]},
        {"role": "tool", "tool_messages": [{"role": "tool", "id": "u", "requestor": "user"}]},
    ]
    results["simulations"] += [
        {**run, "trial": 1, "termination_reason": "max_steps"},
        {**run, "trial": 2, "termination_reason": "infrastructure_error", "messages": []},
        {**run, "trial": 3, "termination_reason": "user_error"},
        {**run, "trial": 4, "ticks": [{}]},
    ]
    whole, cut, lost, spoilt = dataset = read_dataset(results, on_unknown="skip")
    assert "user_error" in spoilt.recording.error
    assert "full-duplex" in dataset.left_out[0].why
    assert (whole.key, said([whole])) == (("0", 0), SAID)
    assert whole.expected == {"tools": [{"name": "lookup", "arguments": {"order": "17"}}]}
    assert cut.recording.conversation.truncated
    assert "infrastructure_error" in lost.recording.error


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


JUNK = [None, True, -1, 1.5, "", "x", "[1]", '{"role": 1}', [], [None], [[]], {}, {"type": []}]


@settings(max_examples=100)
@given(st.sampled_from([path.name for path in sorted(EXPORTS.iterdir())]), st.data())
def test_a_damaged_export_is_read_or_refused_with_its_row(name, data):
    export = load(name)
    rows = export if isinstance(export, list) else [export]
    owner, key = data.draw(st.sampled_from([place for row in rows for place in places(row)]))
    owner[key] = data.draw(st.sampled_from(JUNK))
    try:
        assert all(case.input != "" for case in read_dataset(export))
    except OloproofError as error:
        assert "row " in str(error)
