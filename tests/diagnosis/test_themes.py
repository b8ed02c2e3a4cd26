"""A model's faulty list of themes is reported. The whole path is tested with drafting."""

import json

import pytest
from model_server import chat, server, verdict  # noqa: F401

from oloproof import evaluate
from oloproof.evaluators import RubricJudge


@pytest.mark.parametrize(
    ("themes", "problem"),
    [
        ([{"name": "Rude"}], "needs a name and a description"),
        ([{"name": "Other", "description": "The rest."}], "no list of themes"),
    ],
)
def test_a_reply_with_no_usable_theme(project, cli, server, monkeypatch, themes, problem):  # noqa: F811
    judge = RubricJudge(criterion="kind", rubric_text="r", provider=lambda _: verdict(False))
    evaluate(system=lambda: str.upper, dataset=[{"turns": ["Hi."]}], evaluators=[judge])
    monkeypatch.setenv("OLOPROOF_JUDGE_BASE_URL", server.url)
    server.script(chat(json.dumps({"themes": themes})))
    done = cli("failures latest --model openai_compatible:/m")
    assert done.code != 0
    assert problem in done.err
