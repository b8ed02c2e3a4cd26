import contextlib

import mlflow
import pytest

from oloproof import OloproofError, log_to_mlflow
from oloproof.datasets import read_dataset
from oloproof.model.case import Judgment, Recording, Trial
from oloproof.model.result import Result
from oloproof.model.run import Run, RunInfo, Suite
from oloproof.model.spec import EvaluatorSpec

EVALUATORS = (
    EvaluatorSpec(criterion="coherent", type_name="judge", is_judge=True, fingerprint="a"),
    EvaluatorSpec(criterion="polite", type_name="code", scope="turn", fingerprint="b"),
)


@mlflow.trace(span_type="TOOL")
def look_up(word):
    return word.upper()


@mlflow.trace
def chat(question, session_id):
    mlflow.update_current_trace(metadata={"mlflow.trace.session": session_id})
    if question == "crash":
        raise TimeoutError("no backend")
    return {"answer": look_up(question)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with contextlib.chdir(folder):
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        yield


@pytest.fixture
def dataset(store, request):
    mlflow.set_experiment(request.node.name)
    for question, session in [("a", "good"), ("crash", "bad"), ("b", "good"), ("c", "bad")]:
        with contextlib.suppress(TimeoutError):
            chat(question, session)
    mlflow.flush_trace_async_logging()
    return read_dataset(mlflow.search_traces(return_type="list"))


def result(case, *judgments, run_id="run_1", recording=None):
    suite = Suite(name="s", digest="d", cases=(case,), systems=("x",), evaluators=EVALUATORS)
    recording = recording or case.recording
    trial = Trial(suite="s", system="x", case_id=case.id, recording=recording, judgments=judgments)
    run = Run(info=RunInfo(id=run_id, started=""), suites=(suite,), trials=(trial,))
    return Result(run=run.info, arms=tuple(run.arms()), confidence_level=0.95, metrics=())


def assessments(case):
    return [mlflow.get_trace(key).info.assessments for key in case.recording.artifacts["trace_ids"]]


def logged(case):
    return [
        sorted((entry.name, entry.value, entry.error_message) for entry in on_trace)
        for on_trace in assessments(case)
    ]


def test_searched_traces_are_a_dataset(dataset):
    good, bad = dataset
    turns = good.recording.conversation.turns
    assert [(turn.asked, turn.answer) for turn in turns] == [("a", "A"), ("b", "B")]
    assert turns[0].tool_calls == [{"name": "look_up", "arguments": {"word": "a"}, "result": "A"}]
    assert bad.script == ["crash", "c"]
    assert bad.recording.conversation.ended == "turn 1 failed: TimeoutError: no backend"
    from_frame = read_dataset(mlflow.search_traces())
    assert [case.script for case in from_frame] == [good.script, bad.script]


def test_verdicts_land_on_their_traces_once(dataset):
    scored = result(
        dataset[0],
        Judgment(criterion="coherent", passed=False, rationale="Lost the thread."),
        Judgment(criterion="polite", turn=1, score=0.0),
        Judgment(criterion="polite", turn=2, error="the judge timed out"),
    )
    assert (log_to_mlflow(scored), log_to_mlflow(scored)) == (3, 0)
    assert logged(dataset[0]) == [
        [("coherent", False, None), ("polite", 0.0, None)],
        [("polite", None, "the judge timed out")],
    ]
    (whole,) = (entry for entry in assessments(dataset[0])[0] if entry.name == "coherent")
    assert (whole.rationale, whole.source.source_type) == ("Lost the thread.", "LLM_JUDGE")
    assert whole.metadata["mlflow.trace.session"] == "good"


def test_a_later_run_replaces_only_our_verdicts(dataset):
    case = dataset[0]
    mlflow.log_feedback(trace_id=case.recording.artifacts["trace_ids"][0], name="polite", value=7)
    log_to_mlflow(result(case, Judgment(criterion="coherent", passed=True)))
    excluded = [Judgment(criterion="polite", turn=turn, excluded=True) for turn in (1, 2)]
    log_to_mlflow(result(case, Judgment(criterion="coherent", passed=False), *excluded, run_id="2"))
    assert logged(case) == [[("coherent", False, None), ("polite", 7, None)], []]


def test_turns_that_failed_get_errors(dataset):
    log_to_mlflow(result(dataset[1], Judgment(criterion="coherent", passed=False)))
    missing = ("polite", None, "no verdict was reached")
    assert logged(dataset[1]) == [[("coherent", False, None), missing], [missing]]


def test_a_replay_is_not_logged_on_the_recorded_traces(dataset):
    with pytest.raises(OloproofError, match="has a trace id"):
        log_to_mlflow(result(dataset[0], recording=Recording(output="new")))


def test_an_absent_trace_stops_everything(dataset):
    ids = [*dataset[0].recording.artifacts["trace_ids"], "tr-" + "0" * 32]
    with pytest.raises(OloproofError, match="lacks 1 trace"):
        log_to_mlflow(result(dataset[0], recording=Recording(artifacts={"trace_ids": ids})))
    assert logged(dataset[0]) == [[], []]
