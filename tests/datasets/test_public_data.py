import pytest
from generators import conture, tau_bench

from oloproof import read_dataset
from oloproof.datasets import write_row


def turns(dataset):
    return [turn for case in dataset for turn in case.recording.conversation.turns]


@pytest.mark.parametrize(
    ("source", "form", "cases", "scripted", "tool_calls", "left_out"),
    [
        ("openai_chat/toy_chat_fine_tuning.jsonl", "messages", 4, 7, 0, 1),
        ("openai_chat/drone_training.jsonl", "messages", 103, 103, 103, 0),
        ("sharegpt", "sharegpt", 500, 1000, 0, 0),
        ("traces_mlflow", "mlflow", 4, 9, 1, 0),
        ("traces_tempo", "opentelemetry", 1, 1, 1, 0),
        ("traces_strands", "opentelemetry", 3, 3, 10, 0),
    ],
)
def test_logs_load_whole(shared_data, source, form, cases, scripted, tool_calls, left_out):
    dataset = read_dataset(shared_data / source)
    assert (dataset.formats, len(dataset), len(dataset.left_out)) == ((form,), cases, left_out)
    assert sum(len(case.script) for case in dataset) == scripted
    assert sum(len(turn.tool_calls) for turn in turns(dataset)) == tool_calls
    assert read_dataset(map(write_row, dataset)).cases == dataset.cases


def test_mt_bench(shared_data):
    dataset = read_dataset(shared_data / "mtbench" / "question.jsonl")
    assert [(case.id, len(case.script)) for case in dataset] == [
        (str(n), 2) for n in range(81, 161)
    ]
    assert (dataset[0].metadata, dataset.warnings) == ({"category": "writing"}, ())


def test_tau_bench_keeps_every_tool_call(shared_data):
    dataset = read_dataset(tau_bench(shared_data / "taubench" / "gpt-4o-airline.json"))
    calls = [call for turn in turns(dataset) for call in turn.tool_calls]
    assert (len(dataset), len({case.id for case in dataset}), len(calls)) == (200, 50, 1164)
    assert all(call.keys() == {"name", "arguments", "result"} for call in calls)
    assert read_dataset(shared_data / "taubench" / "gpt-4o-airline.json").cases == dataset.cases


def test_conture_keeps_its_empty_replies(shared_data):
    dataset = read_dataset(conture(shared_data / "conture" / "data.json"))
    ratings = [entry["rating"] for case in dataset for entry in case.expected["turns"]]
    assert (len(dataset), len(turns(dataset)), ratings.count(2)) == (119, 1066, 501)
    assert any(turn.answer == "" for turn in turns(dataset))


def test_mlflow_sessions(shared_data):
    plain, messages, error, alone = read_dataset(shared_data / "traces_mlflow")
    assert [text.split()[0] for text in plain.script] == ["Hi,", "Can", "What"]
    assert [len(text) for text in messages.script] == [30, 22]
    assert (error.id, len(error.script), len(turns([error]))) == ("session-error", 3, 1)
    assert error.recording.conversation.ended.startswith("turn 2 failed: TimeoutError")
    assert alone.id == turns([alone])[0].extra["trace_id"]


def test_agents_answer_with_their_last_word(shared_data):
    found = turns(read_dataset([shared_data / "traces_tempo", shared_data / "traces_strands"]))
    expected = [("helm", "two Helm"), ("Seattle", "62°F"), ("42", "**238**"), ("AMZN", "$240,980")]
    for turn, (asked, answer) in zip(found, expected, strict=True):
        assert asked in turn.asked
        assert answer in turn.answer
        assert all(call["result"] for call in turn.tool_calls)
