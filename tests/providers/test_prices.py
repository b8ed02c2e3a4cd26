"""What calls cost: by the reply, by the project's prices, or by the list in genai-prices."""

import json

import genai_prices
import pytest
from model_server import chat, verdict

import oloproof
from oloproof.cli import main
from oloproof.evaluators import MaxCost


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listed(model, input_tokens, output_tokens):
    usage = genai_prices.Usage(input_tokens=input_tokens, output_tokens=output_tokens)
    return pytest.approx(float(genai_prices.calc_price(usage, model).total_price))


def run_with(usage, **options):
    return oloproof.evaluate(
        system=lambda: lambda text: {"answer": "ok", "usage": usage},
        dataset=[{"turns": ["Hi"]}],
        evaluators=[MaxCost(limit=100)],
        **options,
    )


def cost_in(result):
    (cost,) = result.costs
    return cost.cost


@pytest.mark.parametrize(
    ("named", "model", "input_tokens"),
    [
        ("gpt-5-mini-2025-08-07", "gpt-5-mini", 1000),
        ("openai/gpt-5-mini", "gpt-5-mini", 1000),
        ("openai:gpt-5-mini", "gpt-5-mini", 1000),
        ("claude-sonnet-4-5", "claude-sonnet-4-5", 200_000),
        ("claude-sonnet-4-5", "claude-sonnet-4-5", 200_001),
    ],
)
def test_a_model_with_no_price_of_ours_has_its_listed_one(named, model, input_tokens):
    result = run_with({"input_tokens": input_tokens, "output_tokens": 100, "model": named})
    assert cost_in(result) == listed(model, input_tokens, 100)
    assert result.cases()[0].judgments["max_cost"].outcome.passed is True


def test_the_projects_price_comes_first():
    usage = {"input_tokens": 1000, "output_tokens": 0, "model": "gpt-5-mini-2025-08-07"}
    assert cost_in(run_with(usage, prices={"gpt-5-mini": {"input": 1000, "output": 0}})) == 1


@pytest.mark.parametrize("model", ["my-model", "deepseek-r1:7b", "claude-sonnet-4-5 + my-model"])
def test_an_unknown_model_is_not_free(model):
    result = run_with({"input_tokens": 1, "output_tokens": 1, "model": model})
    assert cost_in(result) is None


def test_a_run_keeps_the_prices_that_it_used(tmp_path, monkeypatch, capsys):
    run_with({"input_tokens": 1000, "output_tokens": 100, "model": "gpt-5-mini"})
    expected = listed("gpt-5-mini", 1000, 100)
    monkeypatch.setattr("oloproof.messages.usage._listed_price", lambda model: None)
    (tmp_path / "release.yaml").write_text("rules: [{metric: max_cost, max_failures: 0}]")
    main(["gate", "latest", "--policy=release.yaml", "--json"])
    assert json.loads(capsys.readouterr().out)["costs"][0]["cost"] == expected


def test_a_judge_is_priced_from_the_list(ask, models):
    ask(model="gpt-5-mini")
    assert (models.usage.cost, models.unpriced()) == (listed("gpt-5-mini", 100, 10), [])


@pytest.mark.parametrize(("own_key", "cost"), [(True, 21), (False, 1)])
def test_openrouter_with_your_own_key_reports_the_providers_cost_apart(
    server, ask, models, own_key, cost
):
    usage = {"cost": 1, "is_byok": own_key, "cost_details": {"upstream_inference_cost": 20}}
    server.script(chat(verdict(), usage=usage))
    ask()
    assert models.usage.cost == cost_in(run_with(usage)) == cost
