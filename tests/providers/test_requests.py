"""What is sent, to where, and with which key."""

import socket
import subprocess
import sys
import traceback

import pytest
from model_server import ModelServer, Reply, chat, claude, error, response, responses_only, verdict

from oloproof.evaluators import RubricJudge, Subject
from oloproof.model.errors import ProviderRefusedError, SetupError, Unavailable
from oloproof.providers import Models
from oloproof.providers.settings import Endpoint

KEY = "sk-test/0123456789"
SCHEMA = {
    "type": "object",
    "properties": {"rationale": {"type": "string"}, "pass": {"type": "boolean"}},
    "required": ["rationale", "pass"],
    "additionalProperties": False,
}
REMOTE = "https://models.invalid/v1"  # Only ever bound, which sends nothing.


def bind(models=None, **settings):
    return RubricJudge(criterion="c", rubric_text="r", **settings)._bind(models or Models())


def test_openai(server, ask, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f" {KEY}\n")
    assert ask(model="openai:/gpt").value is True
    (sent,) = server.requests
    body = sent.json
    assert sent.path == "/v1/chat/completions"
    assert sent.headers["Authorization"] == f"Bearer {KEY}"
    assert [message["role"] for message in body.pop("messages")] == ["system", "user"]
    named = {"name": "reply", "strict": True, "schema": SCHEMA}
    assert body == {
        "model": "gpt",
        "temperature": 0,
        "store": False,
        "max_completion_tokens": 4096,
        "response_format": {"type": "json_schema", "json_schema": named},
    }
    order = body["response_format"]["json_schema"]["schema"]["properties"]
    assert list(order) == ["rationale", "pass"]


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/messages"])
def test_anthropic(server, ask, monkeypatch, suffix):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    server.script(claude(verdict(False)))
    effort = {"output_config": {"effort": "low"}}
    assert (
        ask(provider="anthropic", base_url=server.origin + suffix, parameters=effort).value is False
    )
    (sent,) = server.requests
    body = sent.json
    assert sent.path == "/v1/messages"
    assert (sent.headers["x-api-key"], sent.headers["anthropic-version"]) == (KEY, "2023-06-01")
    assert "Kind?" in body.pop("system")
    assert [message["role"] for message in body.pop("messages")] == ["user"]
    assert body == {
        "model": "m",
        "max_tokens": 4096,
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}, "effort": "low"},
    }


def test_a_compatible_server_gets_no_key_meant_for_another(server, ask, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OLOPROOF_JUDGE_API_KEY", KEY)
    ask(base_url=server.url + "/?api-version=1", max_tokens=50, parameters={"seed": 1})
    (sent,) = server.requests
    assert sent.path == "/v1/chat/completions?api-version=1"
    assert "Authorization" not in sent.headers
    assert (sent.json["max_tokens"], sent.json["seed"]) == (50, 1)
    assert not {"store", "max_completion_tokens"} & sent.json.keys()


def test_the_default_model_takes_its_url_and_key_from_the_environment(server, ask, monkeypatch):
    monkeypatch.setenv("OLOPROOF_JUDGE_BASE_URL", server.url)
    monkeypatch.setenv("OLOPROOF_JUDGE_API_KEY", KEY)
    models = Models("openai_compatible:/org/llama3.1:8b")
    ask(models=models, model=None, base_url=None)
    ask(models=models, model="own")
    assert [sent.json["model"] for sent in server.requests] == ["org/llama3.1:8b", "own"]
    assert server.requests[0].headers["Authorization"] == f"Bearer {KEY}"


def test_text_is_utf_8_both_ways(server, ask):
    reply = chat(verdict(rationale="très 好"))
    reply.headers["Content-Type"] = "text/plain"
    server.script(reply)
    assert ask("Grüße 你好 🙂 \ud800").rationale == "très 好"
    assert "Grüße 你好 🙂".encode() in server.requests[0].raw


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "has no model.*--oloproof-judge"),
        ({"provider": "openai"}, "has no model"),
        ({"model": "gpt"}, 'names no provider; write "openai:/gpt"'),
        ({"model": "opnai:/gpt"}, 'did you mean "openai"'),
        ({"provider": "Anthropic", "model": "m"}, 'did you mean "anthropic"'),
        ({"model": "openai:/"}, "name is missing"),
        ({"model": "openai:/m", "provider": "anthropic"}, "contradicts"),
        ({"model": "openai_compatible:/m"}, "OLOPROOF_JUDGE_BASE_URL"),
        ({"model": "openai:/m", "base_url": REMOTE}, "no API key.*set OPENAI_API_KEY"),
        ({"model": "anthropic:/m", "base_url": REMOTE}, "no API key.*set ANTHROPIC_API_KEY"),
        ({"model": "m", "base_url": REMOTE}, "name its variable with api_key_env"),
        ({"model": "m", "base_url": REMOTE, "api_key_env": "NOT_SET"}, "set NOT_SET"),
        ({"model": "m", "base_url": "models.invalid:80/v1"}, "must look like"),
        ({"model": "m", "base_url": "http://models.invalid:port"}, "must look like"),
        ({"modle": "m"}, 'no argument "modle"; did you mean "model"'),
        ({"scop": "turn"}, 'did you mean "scope"'),
        ({"timeout": float("nan")}, "timeout must be"),
        ({"max_retries": -1}, "max_retries must be"),
        ({"max_tokens": "9"}, "max_tokens must be"),
        ({"parameters": {"stream": True}}, 'cannot set "stream"'),
        ({"parameters": {"max_completion_tokens": 9}}, "as max_tokens="),
        ({"parameters": {"seed": object()}}, "must be JSON"),
    ],
)
def test_mistakes_are_found_before_any_request(server, settings, message):
    with pytest.raises(SetupError, match=message):
        bind(**settings)


def test_a_bad_default_is_refused():
    with pytest.raises(SetupError, match="--oloproof-judge: unknown provider"):
        Models("gemini:/m")
    with pytest.raises(SetupError, match="contradicts"):
        bind(Models("openai:/m"), provider="anthropic", base_url=REMOTE)


def test_the_key_check_can_be_waived_and_changes_no_fingerprint(server, monkeypatch):
    settings = {"model": "openai:/m", "base_url": REMOTE}
    unchecked = bind(Models(check_keys=False), **settings)._identity()
    assert unchecked == bind(**settings, api_key_env=False)._identity()
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert unchecked == bind(**settings)._identity()


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key_env": "BROKEN"},
        {"api_key_env": "ACCENTED"},
        {"api_key_env": "sk-secret"},
        {"api_key_env": "gsk_secret"},
        {"api_key": "secret"},
        {"base_url": "https://me:secret@models.invalid"},
    ],
)
def test_a_malformed_or_misplaced_key_is_not_printed(monkeypatch, settings):
    monkeypatch.setenv("BROKEN", "secret\nsecret")
    monkeypatch.setenv("ACCENTED", "secret\u2019")
    with pytest.raises(SetupError) as raised:
        bind(**{"model": "m", "base_url": REMOTE, **settings})
    assert "secret" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "reply",
    [
        error(401, f"bad key {KEY}"),
        error(500, "x" * 385 + KEY),
        Reply(f"<html>{KEY.replace('/', chr(92) + '/')}</html>".encode(), 400),
        Reply({"echo": KEY}),
        chat(f"I was sent {KEY}"),
    ],
)
def test_an_echoed_key_is_not_printed(server, ask, monkeypatch, reply):
    monkeypatch.setenv("MY_KEY", KEY)
    server.script(reply)
    with pytest.raises((Unavailable, ProviderRefusedError), match=r"\[(key|\w+_KEY)\]") as raised:
        ask(api_key_env="MY_KEY")
    assert "sk-test" not in "".join(traceback.format_exception(raised.value))


def test_a_placeholder_key_leaves_replies_alone(server, ask, monkeypatch):
    monkeypatch.setenv("MY_KEY", "ollama")
    server.script(chat(verdict(rationale="ollama said so")))
    assert ask(api_key_env="MY_KEY").rationale == "ollama said so"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_bypasses_a_proxy(server, ask, monkeypatch, host):
    with ModelServer() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.origin)
        monkeypatch.setenv("ALL_PROXY", proxy.origin)
        ask(base_url=f"http://{host}:{server.server_port}/v1")
    assert (len(proxy.requests), len(server.requests)) == (0, 1)


def test_another_host_uses_the_proxy_but_not_netrc(server, ask, monkeypatch, tmp_path):
    # Both ends are still our own servers.
    monkeypatch.setattr("oloproof.providers.transport.host_of", lambda url: "elsewhere")
    (tmp_path / "netrc").write_text("default login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("MY_KEY", KEY)
    with ModelServer() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.origin)
        ask(api_key_env="MY_KEY")
    assert [sent.headers["Authorization"] for sent in proxy.requests] == [f"Bearer {KEY}"]


def test_azure_gets_the_newer_limit_field(server, ask, monkeypatch):
    monkeypatch.setattr(Endpoint, "host", "resource.openai.azure.com")
    ask(api_key_env=False)
    assert {"max_tokens", "max_completion_tokens"} & server.requests[0].json.keys() == {
        "max_completion_tokens"
    }


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_not_followed(server, ask, monkeypatch, status):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    with ModelServer() as other:
        server.script(Reply(status=status, headers={"Location": other.url}))
        with pytest.raises(Unavailable, match="redirect"):
            ask(provider="anthropic")
    assert (len(server.requests), other.requests) == (1, [])


@pytest.mark.parametrize(
    ("complaint", "gone", "added", "note"),
    [
        (
            error(400, param="temperature", code="unsupported_value"),
            "temperature",
            None,
            "left out",
        ),
        (error(400, "This response_format is unavailable"), "response_format", None, "left out"),
        (
            error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
            "max_tokens",
            "max_completion_tokens",
            "sent as max_completion_tokens",
        ),
    ],
)
def test_a_refused_parameter_is_changed_once(server, ask, models, complaint, gone, added, note):
    server.script(lambda sent: complaint if gone in sent.json else chat(verdict()))
    assert ask("one").value and ask("two").value
    assert [gone in sent.json for sent in server.requests] == [True, False, False]
    assert added is None or server.requests[2].json[added] == 4096
    assert models.notes == (
        f"m at {server.url}/chat/completions refused the parameter {gone}, so it was {note}.",
    )


def test_a_change_that_does_not_help_is_forgotten(server, ask, models):
    server.script(*[error(400, "max_tokens is too large")] * 2, chat(verdict()))
    with pytest.raises(Unavailable, match="too large"):
        ask()
    ask()
    assert ["max_tokens" in sent.json for sent in server.requests] == [True, False, True]
    assert models.notes == ()


def test_anthropics_limit_field_is_never_swapped(server, ask):
    server.script(error(400, "max_tokens: 4096 > 2048"), error(400, "Field required"))
    with pytest.raises(Unavailable, match="4096 > 2048"):
        ask(provider="anthropic")


def test_the_users_own_parameters_are_never_dropped(server, ask):
    server.script(error(400, param="temperature"))
    with pytest.raises(Unavailable, match="HTTP 400"):
        ask(parameters={"temperature": 1, "response_format": None})
    assert ["response_format" in sent.json for sent in server.requests] == [False]


def test_a_server_that_was_never_there_is_waited_for_once(ask):
    with socket.socket() as reserved:  # Bound but not listening.
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/v1?token=secret"
        for attempts in ("5 attempts", "1 attempt"):
            with pytest.raises(Unavailable, match=f"refused.*after {attempts}") as raised:
                ask(base_url=url)
            assert "secret" not in str(raised.value)


def test_a_judge_works_outside_a_run(server):
    judge = RubricJudge(criterion="c", rubric_text="r", model="m", base_url=server.url)
    assert judge.evaluate(Subject(input="a", output="b")).value is True


def test_a_callable_provider_loads_no_heavy_library(tmp_path):
    program = """
import sys
import oloproof.systems.openai_chat, oloproof.systems.user
from oloproof.evaluators import RubricJudge, Subject
from oloproof.providers import Models
judge = RubricJudge(criterion="c", rubric_text="r", provider=lambda _: '{"pass": true}')
assert judge._bind(Models(cache_dir="store")).evaluate(Subject(input=1)).value
heavy = {"requests", "tenacity", "jsonschema", "jinja2", "asyncio", "sqlite3", "httpx2"}
print(heavy & set(sys.modules))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).strip() == b"set()"
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "temperature"),
    [
        ({"model": "gemini-2.5-pro"}, 0),
        ({"model": "google/gemini-3.1-pro"}, None),
        ({"model": "gemini-flash-latest"}, None),
        ({"model": "gemini-3.1-pro", "temperature": 0}, 0),
    ],
)
def test_newer_gemini_models_keep_their_own_temperature(server, ask, settings, temperature):
    ask(**settings)
    assert server.requests[0].json.get("temperature") == temperature


def test_a_model_that_only_the_responses_api_serves(server, ask, models):
    server.script(responses_only(response(verdict(False))))
    assert ask("one", parameters={"reasoning_effort": "high"}).value is False
    assert ask("two").value is False
    assert ask(base_url=f"{server.url}/responses").value is False
    paths = [sent.path for sent in server.requests]
    assert paths == ["/v1/chat/completions", *["/v1/responses"] * 3]
    body = server.requests[1].json
    assert [message["role"] for message in body.pop("input")] == ["system", "user"]
    assert body == {
        "model": "m",
        "store": False,
        "temperature": 0,
        "max_output_tokens": 4096,
        "reasoning": {"effort": "high"},
        "text": {
            "format": {"type": "json_schema", "name": "reply", "strict": True, "schema": SCHEMA}
        },
    }
    assert (models.usage.calls, models.usage.input_tokens) == (3, 300)
    cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    server.script(response(verdict(), **cut))
    with pytest.raises(Unavailable, match="cut off at the token limit"):
        ask()
