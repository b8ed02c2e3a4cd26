import mlflow

import oloproof
from oloproof.evaluators import Verdict, evaluator


@evaluator(criterion="discreet")
def discreet(subject):
    return Verdict(False, rationale=f"it said {subject.output['answer']}")


@mlflow.trace
def chat(question):
    return {"answer": "jane.doe@example.com"}


def test_verdicts_are_masked_and_still_find_their_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pytest.ini").touch()
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    mlflow.set_experiment("masked")
    chat("who?")
    mlflow.flush_trace_async_logging()
    (trace,) = mlflow.search_traces(return_type="list")
    patterns = ["email", "tr-[0-9a-f]+"]
    result = oloproof.evaluate(system=None, dataset=[trace], evaluators=[discreet], redact=patterns)
    assert oloproof.log_to_mlflow(result) == 1
    (logged,) = mlflow.get_trace(trace.info.trace_id).info.assessments
    assert logged.rationale == "it said [email]"
