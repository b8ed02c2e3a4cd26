"""What each kind of reply becomes: a verdict, a missing value, a retry or the end of the run."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from model_server import Reply, chat, claude, error, verdict

from oloproof.model.calls import Usage
from oloproof.model.errors import ProviderRefusedError, Unavailable

PASS = verdict()
THINKING = {"type": "thinking", "thinking": PASS}


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (chat(None, refusal="I cannot"), "refused: 'I cannot'"),
        (chat(PASS, refusal="I cannot"), "refused"),
        (chat(PASS, "content_filter"), "content filter"),
        (Reply({"choices": [{"finish_reason": "content_filter: PROHIBITED"}]}), "content filter"),
        (error(400, code="content_filter"), "content filter"),
        (chat(PASS[:20], "length"), "cut off"),
        (chat(PASS, "length"), "cut off"),
        (chat(None, "length"), "cut off.*reasoning"),
        (chat(PASS, "abort"), "did not finish.*abort"),
        (chat(None, reasoning=PASS), "no text"),
        (chat("", reasoning_content=PASS), "no text"),
        (chat([THINKING]), "no text"),
        (chat(f"<think>{PASS}</think>"), "not one JSON object"),
        (chat("It passes."), "not one JSON object"),
        (Reply(b"<html>Sign in</html>"), "no chat completion.*Sign in"),
        (Reply(b""), "no chat completion"),
        (Reply(b"[" * 100_000), "no chat completion"),
        (Reply({"choices": []}), "no chat completion"),
        (error(200, "upstream failed"), "upstream failed"),
        (Reply(b" " * (8 * 2**20 + 1)), "more than 8 MiB"),
        (error(400, code="context_length_exceeded"), "overflowed"),
        (error(400, "prompt is too long: 9 tokens > 8 maximum"), "overflowed"),
        (Reply(b"<html>413</html>", 413), "overflowed"),
        (
            Reply([error(400, "exceeds the maximum number of tokens allowed").body], 400),
            "overflowed",
        ),
        (error(400, "This model's maximum context length is 8"), "overflowed"),
        (error(500, type="exceed_context_size_error", code=500), "overflowed"),
        (error(429, "Request too large for m on tokens per min"), "overflowed"),
        (error(500, headers={"x-should-retry": "false"}), "HTTP 500"),
        (error(429, headers={"Retry-After": "3600"}), "wait of 3600 s"),
        (Reply({"error": "a bare string"}, 400), "'a bare string'"),
    ],
)
def test_missing_and_not_retried(server, ask, reply, cause):
    server.script(reply, chat(PASS))
    with pytest.raises(Unavailable, match=cause):
        ask()
    assert len(server.requests) == 1
    assert ask().value is True


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (claude([], "refusal", stop_details={"category": "cyber"}), "refused.*cyber"),
        (claude(PASS, "max_tokens"), "cut off"),
        (claude(PASS, "model_context_window_exceeded"), "overflowed"),
        (claude(PASS, "schema_enforcement_failed"), "schema_enforcement_failed"),
        (claude(PASS, "pause_turn"), "pause_turn"),
        (claude(PASS, "something_new"), "something_new"),
        (claude(PASS, None), "did not finish"),
        (claude([THINKING]), "no text"),
    ],
)
def test_anthropic_without_a_verdict(server, ask, reply, cause):
    server.script(reply)
    with pytest.raises(Unavailable, match=cause):
        ask(provider="anthropic")


def test_reasoning_is_passed_over(server, ask):
    blocks = [THINKING, {"type": "text", "text": verdict(False)}]
    server.script(claude(blocks), chat(blocks), chat(verdict(False), reasoning=PASS))
    assert [ask(provider="anthropic").value, ask().value, ask().value] == [False] * 3


@pytest.mark.parametrize(
    ("name", "raised", "message", "requests"),
    [
        ("200_success", Unavailable, "no single verdict", 1),  # It answered another schema.
        ("200_length", Unavailable, "cut off", 1),
        ("400_bad_schema", Unavailable, "Unrecognized schema", 1),
        ("400_context_overflow", Unavailable, "overflowed.*3031 tokens", 1),
        ("401_bad_key", ProviderRefusedError, "Invalid API Key", 1),
        ("503_loading", Unavailable, "Loading model", 5),
    ],
)
def test_real_llama_cpp_bodies(server, ask, models, shared_data, name, raised, message, requests):
    body = (shared_data / "provider_replies" / f"llamacpp_{name}.json").read_bytes()
    server.script(Reply(body, int(name[:3])))
    with pytest.raises(raised, match=message):
        ask()
    assert len(server.requests) == requests
    assert models.usage.input_tokens == (112 if name.startswith("200") else 0)


@pytest.mark.parametrize("text", ["The plan costs ten pounds. " * 800, "这个套餐每月十元" * 900])
def test_a_silently_truncated_prompt_is_missing(server, ask, text):
    server.script(*(chat(PASS, usage={"prompt_tokens": n}) for n in (2050, 5000, 0)))
    with pytest.raises(Unavailable, match=r"read 2,050 tokens.*OLLAMA_CONTEXT_LENGTH"):
        ask(text)
    assert ask(text).value and ask(text).value


@pytest.mark.parametrize("word", ["=" * 80 + " " * 80, "किताबें ", "キャンセル "])
def test_text_with_few_tokens_for_its_length_is_not_taken_for_truncated(server, ask, word):
    server.script(chat(PASS, usage={"prompt_tokens": 2400}))
    assert ask(word * 2000).value is True


def test_usage(server, ask, models):
    cached = {"cache_creation_input_tokens": None, "cache_read_input_tokens": 20}
    server.script(
        claude(PASS, usage={"input_tokens": 1, "output_tokens": 2, **cached}),
        chat(PASS, usage={"prompt_tokens": 300, "completion_tokens": 5, "total_tokens": 340}),
        chat(PASS, usage={"prompt_tokens": "many", "completion_tokens": None}),
        chat(PASS, usage=[]),
    )
    assert ask(provider="anthropic").value and ask().value and ask().value and ask().value
    assert models.usage == Usage(calls=4, input_tokens=321, output_tokens=42, unpriced=("m",))


def gemini(**detail):
    return Reply([{"error": {"code": 429, "message": "slow", "details": [detail]}}], 429)


@pytest.mark.parametrize(
    "reply",
    [
        *(error(status) for status in (408, 409, 429, 500, 503, 529)),
        Reply(b"<html>Bad gateway</html>", 502),
        error(400, headers={"x-should-retry": "true"}),
        error(429, details={"error_code": "ramp_limit_exceeded"}),
        gemini(violations=[{"quotaId": "RequestsPerMinute"}]),
        Reply(chat(PASS).body, fault="hang up"),
        Reply(chat(PASS).body, fault="cut body"),
        Reply(b"not gzip", headers={"Content-Encoding": "gzip"}),
    ],
)
def test_retried(server, ask, models, reply):
    server.script(reply, chat(verdict(False)))
    assert ask().value is False
    assert (len(server.requests), models.usage.calls) == (2, 1)


def test_retries_are_bounded_and_double(server, ask, waits):
    server.script(error(500, "broken"))
    with pytest.raises(Unavailable, match=r"'broken' \(gave up after 7 attempts\)"):
        ask(max_retries=6)
    assert len(server.requests) == 7
    for wait, most in zip(waits[:6], [0.5, 1, 2, 4, 8, 8], strict=True):
        assert 0.75 * most <= wait <= most


@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        ({"retry-after-ms": "1500", "Retry-After": "9"}, 1.5, 1.5),
        ({"Retry-After": "2.5"}, 2.5, 2.5),
        ({"retry-after-ms": "soon", "Retry-After": "7"}, 7, 7),
        *(({"Retry-After": bad}, 1, 1) for bad in ("-1", "nan", "inf", "soon", formatdate(0))),
    ],
)
def test_retry_after(server, ask, waits, headers, least, most):
    server.script(error(429, headers=headers), chat(PASS))
    ask()
    assert least <= waits[0] <= most


def test_a_delay_as_a_date_or_in_the_body(server, ask, waits):
    dated = error(503, headers={"Retry-After": formatdate(time.time() + 100, usegmt=True)})
    server.script(dated, gemini(retryDelay="34s"), chat(PASS))
    ask()
    assert 50 < waits[0] <= 100 and waits[1] == 34


def test_one_rate_limit_slows_every_worker(server, ask):
    server.script(error(429, headers={"Retry-After": "0.3"}), chat(PASS))
    with pytest.raises(Unavailable):
        ask(max_retries=0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask, "abcd"))
    first, *others = server.requests
    assert [sent.at - first.at >= 0.3 for sent in others] == [True] * 4


@pytest.mark.parametrize("fault", ["hang", "drip headers", "drip body", "stall body"])
def test_the_deadline_covers_the_whole_reply(server, ask, fault):
    server.script(Reply(chat(PASS).body, fault=fault))
    with pytest.raises(Unavailable, match=r"timed out after 0\.15 s.*2 attempts"):
        ask(timeout=0.15, max_retries=1)


@pytest.mark.parametrize(
    "reply",
    [
        *(error(status, "their words") for status in (401, 402, 403, 404)),
        error(429, "their words", type="insufficient_quota"),
        *(
            error(429, "their words", code=code)
            for code in (
                "insufficient_quota",
                "credit_balance_exhausted",
                "organization_usage_limit_exceeded",
                "organization_spend_limit_exceeded",
                "project_spend_limit_exceeded",
            )
        ),
        error(429, "their words", details={"error_code": "enforced_spend_limit_reached"}),
        error(429, "their words", details={"error_code": "contract_spend_limit_reached"}),
        error(429, "their words", details=[{"violations": [{"quotaId": "RequestsPerDay"}]}]),
        error(400, "their words: your credit balance is too low"),
        Reply([error(400, "their words: API key not valid").body], 400),
    ],
)
def test_a_refusal_stops_the_run_once(server, ask, reply):
    server.script(reply, chat(PASS))
    for settings in ({}, {"model": "another"}, {"provider": lambda request: PASS}):
        with pytest.raises(ProviderRefusedError, match="their words"):
            ask(**settings)
    assert len(server.requests) == 1


@pytest.mark.parametrize("reply", [error(429, headers={"Retry-After": 100}), Reply(fault="hang")])
def test_closing_wakes_a_waiting_request(server, ask, models, reply):
    server.script(reply)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask)
        assert server.arrived.acquire(timeout=20)
        time.sleep(0.05)
        models.close()
        with pytest.raises(Unavailable, match="the run stopped"):
            waiting.result(20)
    with pytest.raises(Unavailable, match="the run stopped"):
        ask(model="another")
    assert len(server.requests) == 1


def test_a_refusal_wakes_the_others(server, ask):
    server.script(Reply(fault="hang"), error(401, "revoked"))
    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(ask), pool.submit(ask)]:
            with pytest.raises(ProviderRefusedError, match="revoked"):
                future.result(20)


def test_sixteen_threads_keep_their_replies_and_connections(server, ask, models):
    together = threading.Barrier(16, timeout=20)

    def echo(sent):
        together.wait()
        return chat(verdict(rationale=sent.json["messages"][1]["content"]))

    server.script(echo)
    outputs = [f"output {n}." for n in range(48)]
    with ThreadPoolExecutor(16) as pool:
        for output, found in zip(outputs, pool.map(ask, outputs), strict=True):
            assert output in found.rationale
    assert len({sent.client_port for sent in server.requests}) == 16
    assert models.usage == Usage(calls=48, input_tokens=4800, output_tokens=480, unpriced=("m",))


def attempts_for(server, ask, cases, **settings):
    """How many requests each of some cases sends before it is given up."""
    counts = []
    for case in range(cases):
        before = len(server.requests)
        with pytest.raises(Unavailable):
            ask(case, **settings)
        counts.append(len(server.requests) - before)
    return counts


def test_retries_stop_in_an_outage_and_return_after_it(server, ask):
    server.script(chat(PASS), error(503))
    ask()
    assert attempts_for(server, ask, 8, max_retries=2) == [3, 3, 3, 1, 1, 1, 1, 1]
    server.script(chat(PASS), error(503), chat(PASS))
    assert ask().value and ask().value


def test_an_outage_that_wastes_time_is_tried_ever_more_rarely(server, ask, models, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr("oloproof.providers.connection.time", clock)

    def slow_gateway(request):
        clock.now += 60
        return error(504)

    server.script(slow_gateway)
    assert attempts_for(server, ask, 100, max_retries=0) == [1] * 6 + [0] * 94
    for _ in range(24 * 60):
        clock.now += 60
        with pytest.raises(Unavailable, match="HTTP 504"):
            ask(max_retries=0)
    assert models.usage.calls == len(server.requests) <= 6 + 12
    server.script(chat(PASS))
    clock.now *= 3
    assert ask().value and ask().value


def test_a_cut_that_the_count_alone_does_not_show_is_found_by_asking(server, ask):
    def ollama(context, fingerprint):
        def answer(sent):
            tokens = len(sent.json["messages"][1]["content"]) // 2
            reply = chat(PASS, usage={"prompt_tokens": min(tokens, context)})
            return Reply({**reply.body, "system_fingerprint": fingerprint})

        return answer

    text = "キャンセル" * 2000
    for context, fingerprint in [(3000, "fp_ollama"), (4098, "a gateway's")]:
        server.script(ollama(context, fingerprint))
        with pytest.raises(Unavailable, match=f"read {context:,} tokens"):
            ask(text)
        assert server.requests[-1].json["max_tokens"] == 1
    server.script(ollama(100_000, "fp_ollama"))
    assert ask(text).value is True


@pytest.mark.parametrize(
    "complaint",
    [
        "This model's maximum context length is 4096 tokens. However, you requested 4096 output "
        "tokens and your prompt contains at least 1 input tokens",
        "max_tokens=4096 cannot be greater than max_model_len=2048.",
    ],
)
def test_our_default_limit_gives_way_to_a_small_context(server, ask, complaint):
    server.script(lambda sent: error(400, complaint) if "max_tokens" in sent.json else chat(PASS))
    assert ask().value is True
    with pytest.raises(Unavailable, match="overflowed"):
        ask(max_tokens=4096)
