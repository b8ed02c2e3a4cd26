"""Judges through the engine, against a loopback provider."""

import json

import pytest
from model_server import chat, error, verdict

import oloproof
from oloproof.model.errors import ProviderRefusedError, SetupError

ROWS = [{"id": str(n), "input": {"turns": [f"first {n}", "second"]}} for n in range(3)]


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OLOPROOF_JUDGE_BASE_URL", server.url)

    def run(**options):
        return oloproof.evaluate(
            system=lambda: lambda text: run.asked.append(text) or "an answer",
            dataset=ROWS,
            evaluators=["user_frustration", "relevance_to_query"],
            concurrency=1,
            **{"judge": "openai_compatible:/m", **options},
        )

    run.asked = []
    return run


def test_turn_and_conversation_judges_mix_and_are_cached(server, run):
    def answer(sent):
        evidence = sent.json["messages"][1]["content"]
        if "<conversation>" not in evidence:
            return chat(verdict("<earlier_turns>" not in evidence))
        label = "puzzled" if "first 0" in evidence else "frustration_resolved"
        return chat(json.dumps({"rationale": "r", "value": label}))

    server.script(answer)
    result = run()
    assert {m.metric: (m.estimate, m.n_observed, m.n_missing) for m in result.metrics} == {
        "user_frustration": (1, 2, 1),
        "user_frustration.no_frustration": (0, 2, 1),
        "user_frustration.frustration_resolved": (1, 2, 1),
        "user_frustration.frustration_not_resolved": (0, 2, 1),
        "relevance_to_query": (0.5, 6, 0),
    }
    usages = [result.run.usage, run().run.usage, run(cache=False).run.usage]
    assert [(usage.calls, usage.cache_hits) for usage in usages] == [(9, 0), (1, 8), (9, 0)]


def test_a_missing_key_is_found_before_any_conversation(run, monkeypatch):
    monkeypatch.setenv("OLOPROOF_JUDGE_BASE_URL", "https://models.invalid/v1")
    with pytest.raises(SetupError, match="OLOPROOF_JUDGE_API_KEY"):
        run()
    assert run.asked == []


def test_a_spent_quota_stops_the_run(server, run):
    server.script(error(429, "Top up your account", type="insufficient_quota"))
    with pytest.raises(ProviderRefusedError, match="Top up your account"):
        run()
    assert len(server.requests) == 1
