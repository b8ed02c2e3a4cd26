"""Headers, tokens, private authorities, and the errors of gateways."""

import itertools
import re
import shutil
import ssl
import subprocess
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from model_server import ModelServer, Reply, chat, claude, error, verdict

from oloproof.evaluators import RubricJudge
from oloproof.evaluators.base import bind
from oloproof.evaluators.fingerprint import specify
from oloproof.model.calls import Price, Usage
from oloproof.model.errors import ProviderRefusedError, SetupError, Unavailable
from oloproof.privacy import mask_keys
from oloproof.providers import Models, Settings
from oloproof.systems import OpenAIChat

PASS = verdict()
TOKEN = "token/0123456789"
VALUE = "tenant-0123456789"
SECRETS = {"api_key": lambda: TOKEN, "headers": {"X-Tenant": f"Bearer {VALUE}"}}
REMOTE = "https://models.invalid/v1"  # It is only ever bound, which sends nothing.


def spec(**settings):
    settings = {"model": "m", "base_url": REMOTE, **settings}
    return specify(bind(RubricJudge(criterion="c", rubric_text="r", **settings), Models()))


def tokens():
    numbers = itertools.count(1)
    return lambda: f"expiring-token-{next(numbers)}"


def sent(server, name):
    return [request.headers.get(name) for request in server.requests]


def test_the_providers_own_variables_go_to_that_provider_only(server, ask, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-1")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-A: a:b\r\nno colon\nX-B: theirs")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-A: claude")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", TOKEN)
    server.script(chat(PASS), claude(PASS), chat(PASS))
    ask(provider="openai", headers={"x-b": "mine"})
    ask(provider="anthropic")
    ask()
    assert sent(server, "OpenAI-Organization") == ["org-1", None, None]
    assert sent(server, "OpenAI-Project") == ["proj-1", None, None]
    assert sent(server, "X-A") == ["a:b", "claude", None]
    assert server.requests[0].headers.get_all("X-B") == ["mine"]
    assert sent(server, "Authorization") == [None, f"Bearer {TOKEN}", None]
    assert sent(server, "x-api-key") == [None] * 3


def test_anthropics_key_comes_before_its_token(server, ask, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", TOKEN)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    server.script(claude(PASS))
    ask(provider="anthropic")
    assert (sent(server, "x-api-key"), sent(server, "Authorization")) == (["key"], [None])


def test_a_dated_azure_url_takes_a_key_and_a_token_differently(server, ask, monkeypatch):
    url = f"{server.origin}/openai/deployments/d?api-version=2024-10-21"
    for key in ("key", "eyJ.a.b"):
        monkeypatch.setenv("AZURE_KEY", key)
        ask(base_url=url, api_key_env="AZURE_KEY")
    ask(base_url=url, api_key=lambda: "entra")
    assert sent(server, "api-key") == ["key", None, None]
    assert sent(server, "Authorization") == [None, "Bearer eyJ.a.b", "Bearer entra"]
    assert server.requests[0].path.endswith("/d/chat/completions?api-version=2024-10-21")


def test_another_deployment_is_another_judge():
    same, other = (
        spec(base_url=f"https://models.invalid/openai/deployments/{name}", api_key_env=False)
        for name in "mn"
    )
    assert same == spec(api_key_env=False) != other


def test_a_header_can_be_the_key(server, ask, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    ask(provider="openai", headers={"authorization": "Basic abc"})
    assert server.requests[0].headers.get_all("Authorization") == ["Basic abc"]
    assert spec(headers={"Ocp-Apim-Subscription-Key": "k"})
    with pytest.raises(SetupError, match="no API key"):
        spec(headers={"X-Title": "t"})


def test_a_token_is_kept_until_it_is_refused(server, ask):
    server.script(chat(PASS), chat(PASS), error(401), chat(PASS))
    api_key = tokens()
    assert all(ask(api_key=api_key, max_retries=0).value for _ in "1234")
    assert [header[-1] for header in sent(server, "Authorization")] == list("11122")


def test_many_threads_ask_for_one_new_token(server, ask):
    together = threading.Barrier(8, timeout=20)

    def answer(request):
        if request.headers["Authorization"].endswith("2"):
            return chat(PASS)
        together.wait()
        return error(401)

    server.script(answer)
    api_key = tokens()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: ask(api_key=api_key).value, range(8)))
    assert api_key() == "expiring-token-3"


@pytest.mark.parametrize(
    ("api_key", "message", "requests"),
    [
        (tokens(), "Check the key in the api_key function", 2),
        (lambda: 1 / 0, "raised ZeroDivisionError", 0),
        (lambda: None, "it returned NoneType", 0),
        (lambda: "Bearer hidden", "has a space", 0),
    ],
)
def test_a_token_that_cannot_be_had_stops_the_run(server, ask, api_key, message, requests):
    server.script(error(401))
    for _ in "12":
        with pytest.raises(ProviderRefusedError, match=message) as raised:
            ask(api_key=api_key)
    assert len(server.requests) == requests
    assert "hidden" not in str(raised.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"headers": {"X-Key": "hidden\nhidden"}},
        {"headers": {"X-Key": "hidden\u2019"}},
        {"headers": {"X-Key": None}},
        {"headers": {"X-Key: hidden": ""}},
        {"headers": ["X-Key: hidden"]},
        {"api_key": lambda: "", "api_key_env": "KEY"},
    ],
)
def test_bad_headers_are_refused_unseen(settings):
    with pytest.raises(SetupError) as raised:
        spec(**{"api_key_env": False, **settings})
    assert "hidden" not in "".join(traceback.format_exception(raised.value))


def test_no_secret_reaches_a_message_the_cache_or_a_fingerprint(server, ask, tmp_path):
    echo = f"You sent {TOKEN} and {VALUE}."
    server.script(chat(verdict(rationale=echo)), error(400, echo))
    models = Models(cache_dir=tmp_path)
    masked = r"You sent \[\w+\] and \[X-Tenant\]"
    assert re.match(masked, ask(models=models, **SECRETS).rationale)
    with pytest.raises(Unavailable, match=masked):
        ask("another", models=models, **SECRETS)
    assert b"0123456789" not in (tmp_path / "replies-v1.sqlite").read_bytes()
    # With another key it comes from the cache. Any other header may choose the model.
    assert ask(models=models, headers={"X-Tenant": "Bearer another", "X-Api-Key": "a"}).value
    with pytest.raises(Unavailable):
        ask(models=models, headers={"X-Tenant": "another"})
    assert spec(**SECRETS) == spec(api_key_env=False)
    settings = Settings.read("judge", {"model": "m", "base_url": server.url, **SECRETS})
    assert "0123456789" not in f"{settings} {settings.endpoint('judge')!r} {mask_keys(echo)}"


def test_a_key_in_the_url_is_a_secret_too(server, ask):
    server.script(error(308, "Moved to /v2?api-version=2026-01-31&code=in%2Bthe-url (in+the-url)"))
    with pytest.raises(Unavailable, match=r"2026-01-31&code=\[key\] \(\[key\]\)"):
        ask(base_url=f"{server.url}?api-version=2026-01-31&code=in%2Bthe-url")
    assert mask_keys("in+the-url") == "[key]"


def test_a_media_type_is_no_secret(ask):
    ask(headers={"Accept": "application/json"})
    assert mask_keys("application/json") == "application/json"


def test_a_refusal_within_a_callable_provider_stops_the_run(server, ask):
    server.script(error(401, "revoked"))
    inner = OpenAIChat(model="m", base_url=server.url)
    with pytest.raises(ProviderRefusedError, match="revoked"):
        ask(provider=lambda request: inner.ask("Kind?"))


def test_a_url_that_is_not_text_is_not_shown(ask):
    with pytest.raises(SetupError, match=r"base_url must be a URL, as text$"):
        ask(base_url=f"https://me:{VALUE}@models.invalid".encode())


def test_a_redirect_gets_no_header(server, ask):
    with ModelServer() as other:
        server.script(Reply(status=307, headers={"Location": other.url}))
        with pytest.raises(Unavailable, match="redirect"):
            ask(**SECRETS)
    assert other.requests == []


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_private_authority(ask, monkeypatch, tmp_path):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        "-keyout key.pem -out ca.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(variable, raising=False)
    secure = ModelServer()
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    url = secure.url.replace("http", "https")
    with secure:
        with pytest.raises(Unavailable, match=r"certificate.*SSL_CERT_FILE or REQUESTS_CA_BUNDLE$"):
            ask(base_url=url)
        for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
            monkeypatch.setenv(variable, str(tmp_path / "absent.pem"))
            with pytest.raises(ProviderRefusedError, match=r"absent\.pem"):
                ask(base_url=url, models=Models())
            monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
            assert ask(base_url=url, models=Models()).value is True
            monkeypatch.delenv(variable)


def broken_off(code):
    reply = chat(PASS, "error")
    reply.body["choices"][0]["error"] = {"code": code, "message": "upstream"}
    return reply


@pytest.mark.parametrize(
    "reply",
    [
        error(200, code=429),
        error(200, code="502"),
        broken_off(502),
        error(402, headers={"Retry-After": "0"}),
    ],
)
def test_retried(server, ask, reply):
    server.script(reply, chat(verdict(False)))
    assert ask().value is False


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (error(403, metadata={"flagged_input": "insufficient_quota"}), "moderation"),
        (error(200, "Your input was flagged", code=403), "moderation"),
        (chat(PASS, "error"), "failed in the middle"),
        (Reply({**chat(PASS).body, "error": "upstream"}), "upstream"),
    ],
)
def test_one_value_is_missing(server, ask, reply, cause):
    server.script(reply, Reply({**chat(verdict(rationale='"error"')).body, "error": None}))
    with pytest.raises(Unavailable, match=cause):
        ask()
    assert ask().value is True


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (error(400, "You have reached your specified API usage limits."), "is spent"),
        (error(200, "Insufficient credits", code=402), "is spent"),
        (error(400, "m is not a valid model ID"), "model's name"),
        (error(401), "No key was sent"),
        # These have the words of a LiteLLM proxy, whose status for a budget depends on its version.
        *((error(status, type="budget_exceeded"), "is spent") for status in (400, 422, 429)),
        (error(429, "No deployments available - crossed budget: Exceeded budget"), "is spent"),
        (error(400, "/chat/completions: Invalid model name passed in model=m."), "model's name"),
    ],
)
def test_the_run_stops_once(server, ask, reply, advice):
    server.script(reply, chat(PASS))
    for _ in "12":
        with pytest.raises(ProviderRefusedError, match=advice):
            ask()
    assert len(server.requests) == 1


def test_a_quota_by_the_minute_is_outlasted_once(server, ask, waits):
    server.script(error(429))
    with pytest.raises(Unavailable, match="after 5 attempts"):
        ask()
    assert 60 < sum(waits) < 120
    with pytest.raises(Unavailable, match="after 1 attempt"):
        ask()
    server.script(chat(PASS), error(429), chat(PASS))
    assert ask().value and ask().value


def test_a_quota_that_other_threads_use_up_is_waited_for_again(server, ask, waits):
    last_refusal = threading.Event()
    refusals = itertools.count(1)

    def answer(request):
        if b"lucky" in request.raw:
            last_refusal.wait(20)
            return chat(PASS)
        if (number := next(refusals)) == 5:
            last_refusal.set()
        return error(429) if number <= 7 else chat(PASS)

    server.script(answer)
    with ThreadPoolExecutor(1) as pool:
        lucky = pool.submit(ask, "lucky")
        assert server.arrived.acquire(timeout=20)
        assert ask().value and lucky.result().value


def test_each_call_is_priced_on_its_own_thread(server, ask, tmp_path):
    heard = []
    models = Models(
        cache_dir=tmp_path,
        prices={"m": Price(input=1000, output=10_000)},
        on_usage=lambda usage: heard.append((usage, threading.current_thread())),
    )
    server.script(chat(PASS), chat(PASS, usage={}), chat(PASS, usage={"cost": 3}), chat("prose"))
    for output in "aabc":
        ask(output, models=models)
    with pytest.raises(Unavailable):  # A reply with no verdict is paid for all the same.
        ask("d", models=models)
    paid = Usage(calls=1, input_tokens=100, output_tokens=10, cost=0.2)
    unknown = Usage(calls=1, unpriced=("m",))
    expected = [paid, Usage(cache_hits=1), unknown, Usage(calls=1, cost=3), paid]
    assert heard == [(usage, threading.current_thread()) for usage in expected]
    bind(RubricJudge(criterion="c", rubric_text="r", model="n", base_url=server.url), models)
    assert models.unpriced() == ["n"]
