"""Reused replies under the real frameworks and SDKs, and beside other libraries that patch them."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import httpx2
import openai
import pytest
import requests
import respx
import vcr
from frameworks.refund_model import answer
from frameworks.reusing_agents import LIBRARIES, ROWS, answering_at_random, sessions
from model_server import error
from reusing import Savings, savings

import oloproof
from oloproof.cli import main
from oloproof.evaluators import Contains, Evaluator, Verdict
from oloproof.systems import OpenAIChat

POLICY = {"rules": [{"metric": "*", "max_regressions": 0}]}
# Four of the sixteen orders are refunded, in four calls. The others take three.
CALLS = 52


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, model):
    (tmp_path / "pytest.ini").touch()
    monkeypatch.chdir(tmp_path)
    with answering_at_random():
        yield
    model.script(answer)


@pytest.fixture
def run(model):
    def run(system, dataset=ROWS, **options):
        model.requests.clear()
        if not options.get("record"):
            options = {"baseline": "latest", "policy": POLICY, **options}
        evaluators = [Contains(criterion="remembers", text="We spoke of")]
        options = {"evaluators": evaluators, "concurrency": 16, **options}
        return oloproof.evaluate(system=system, dataset=dataset, **options)

    return run


def said(result):
    assert [case.error for case in result.cases() if case.error] == []
    return {
        case.scenario.id: [list(turn.in_order()) for turn in case.conversation.turns]
        for case in result.cases()
    }


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_only_what_changed_is_paid_for(run, model, monkeypatch, library, stream):
    system = sessions(library, stream)
    before = said(run(system, record=True))
    assert [bool(sent.json.get("stream")) for sent in model.requests] == [stream] * CALLS

    with monkeypatch.context() as fork:
        fork.delenv("OPENAI_API_KEY")
        # The client is made within the run, where something stands in for its key.
        made = functools.cache(lambda: sessions(library, stream))
        same = run(lambda: made()(), offline=True, concurrency=1)
    assert (model.requests, said(same), same.gate.exit_code) == ([], before, 0)
    assert savings(same) == Savings(reused_calls=CALLS, live_calls=0, untouched=16)

    monkeypatch.setenv("REFUND_NOTE", " today")
    changed = run(system, reuse=True)
    assert [b" today" in sent.raw for sent in model.requests] == [True] * 8
    assert savings(changed) == Savings(reused_calls=CALLS - 8, live_calls=8, untouched=12)
    assert {order[0] for order, turns in said(changed).items() if turns != before[order]} == {"A"}
    assert "the result of `refund`, 4 conversations" in str(changed)


@pytest.mark.parametrize("library", LIBRARIES[:3])
def test_a_ready_session_puts_nothing_of_its_own_into_a_request(run, model, library):
    call = {"name": "check_order", "arguments": {"order": "B7"}, "result": "no"}
    history = [
        {"role": "user", "content": "Refund B7."},
        {"role": "assistant", "content": "I cannot.", "tool_calls": [call]},
    ]
    rows = [{"input": {"history": history, "turns": ["Which order?"]}}]
    system = sessions(library, False)
    before = run(system, rows, record=True)
    assert said(run(system, rows, offline=True)) == said(before)


def test_an_sdks_retries_are_replayed_only_where_they_mended_nothing(run, model):
    system = sessions("openai", False)
    busy = error(500, headers={"retry-after-ms": 1})
    for failures, is_lost in (2, False), (3, True):
        model.script(*[busy] * failures, answer)
        run(system, ROWS[:1], record=True)
        result = run(system, ROWS[:1], reuse=True, policy=None)
        assert model.requests == []
        assert result.reuse.reused_calls == (3 if is_lost else 4)
        assert ("InternalServerError" in (result.cases()[0].error or "")) == is_lost


SUITE = """
import pytest
from frameworks.reusing_agents import LIBRARIES, sessions
from oloproof.evaluators import Contains

MAKERS = {f"{name}-{on}": sessions(name, on) for name in LIBRARIES for on in (False, True)}

@pytest.fixture(params=MAKERS)
def adapter(request):
    return MAKERS[request.param]()

@pytest.mark.oloproof("cases.jsonl", evaluators=[Contains(criterion="good", text="We spoke")])
def test_refunds():
    pass
"""


def test_shards_record_and_xdist_reuses(model, monkeypatch):
    Path("test_refunds.py").write_text(SUITE)
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, ROWS[:4])))
    Path("policy.yaml").write_text(json.dumps(POLICY))
    # Each further process would import every framework, so the shards are played in this one.
    common = ["-q", "-pno:asyncio", "--import-mode=importlib", "--oloproof-concurrency=16"]
    for n in "12":
        assert pytest.main([*common, "--oloproof-record", f"--oloproof-shard={n}/2"]) == 0
        main(["export", "latest", f"--output=shard{n}"])
    main(["merge", "shard1", "shard2", "--output=main"])
    model.requests.clear()
    monkeypatch.setenv("REFUND_NOTE", " today")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    options = "--oloproof-baseline=main", "--oloproof-policy=policy.yaml", "--oloproof-json=r.json"
    command = [sys.executable, "-m", "pytest", *common, "-n2", "--oloproof-reuse", *options]
    assert subprocess.run(command).returncode == 0
    assert len(model.requests) == 20
    saved = json.loads(Path("r.json").read_text())["reuse"]
    assert saved == {"reused_calls": 110, "live_calls": 20, "untouched": 30}


def plain(post, url):
    def ask(text):
        system = {"role": "system", "content": "refunds"}
        messages = [system, {"role": "user", "content": text}]
        reply = post(f"{url}/chat/completions", json={"model": "m", "messages": messages})
        return "We spoke of " + reply.json()["choices"][0]["message"]["content"]

    return lambda: ask


def transports():
    modules = httpx, httpx2
    owners = [getattr(module, name) for module in modules for name in ("HTTPTransport", "Client")]
    return [dict(vars(owner)) for owner in (*owners, requests.adapters.HTTPAdapter)]


def test_beside_respx_a_tools_mock_works_and_the_model_is_reused(run, model):
    found = transports()
    ask = plain(httpx.post, model.url)()

    def with_a_tool(text):
        return ask(text) + httpx.get(f"{model.origin}/stock").text

    with respx.mock(assert_all_called=False) as mocks:
        stock = mocks.get(f"{model.origin}/stock").respond(text="in stock")
        mocks.post(url__startswith=model.url).pass_through()
        before = run(lambda: with_a_tool, ROWS[:2], record=True)
        after = run(lambda: with_a_tool, ROWS[:2], reuse=True)
    assert (said(after), model.requests, stock.call_count) == (said(before), [], 8)
    assert transports() == found


@pytest.mark.parametrize("post", [httpx.post, httpx2.post, requests.post])
@pytest.mark.parametrize("where", ["around the run", "inside a turn"])
def test_beside_vcrpy_we_still_hear_every_call(run, model, post, where):
    found = transports()
    ask = plain(post, model.url)()

    def cassette():
        return vcr.use_cassette("cassette.yaml", record_mode="all")

    def ask_with_a_cassette(text):
        with cassette():
            return ask(text)

    def run_beside(rows, **options):
        if where == "inside a turn":
            return run(lambda: ask_with_a_cassette, rows, **options)
        with cassette():
            return run(lambda: ask, rows, **options)

    before = run_beside(ROWS[:1], record=True)
    assert len(model.requests) == 2
    assert said(run_beside(ROWS[:1], reuse=True)) == said(before)
    assert model.requests == []
    edited = [{**ROWS[0], "turns": ["Something else."]}]
    assert "the run is offline" in run_beside(edited, offline=True).cases()[0].error
    assert model.requests == []
    assert transports() == found


def test_our_own_requests_work_beside_vcrpy(run, model):
    def session():
        return OpenAIChat(model="m", base_url=model.url, system_prompt="refunds")

    with vcr.use_cassette("cassette.yaml", record_mode="all"):
        before = said(run(session, ROWS[:1], record=True))
        assert said(run(session, ROWS[:1], offline=True)) == before


def test_a_judge_of_the_users_own_keeps_its_verdicts(model):
    client = openai.AsyncOpenAI()

    class Own(Evaluator):
        is_judge = True

        async def evaluate(self, subject):
            messages = [{"role": "user", "content": subject.output["answer"]}]
            reply = await client.chat.completions.create(model="judge", messages=messages)
            return Verdict(True, rationale=reply.choices[0].message.content)

    own = Own(criterion="own")

    def reasons(**options):
        model.requests.clear()
        system = sessions("openai", False)
        result = oloproof.evaluate(system=system, dataset=ROWS[:2], evaluators=[own], **options)
        return [case.judgments["own"].outcome.rationale for case in result.cases()]

    assert reasons(record=True) == reasons(baseline="latest", offline=True)
    assert model.requests == []
