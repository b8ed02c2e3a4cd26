"""Concurrency is shown with barriers and events, which would hang without it, not with clocks."""

import os

import pytest

MIXED = ["fine", "bad", "fine", "raise", "handoff"] * 4
EVALUATORS = (
    "[good, 'conversation_completed', Contains(criterion='each', text='right', scope='turn')]"
)


def adapter(body, scope="function", arguments=""):
    return f"@pytest.fixture(scope='{scope}')\ndef adapter({arguments}):\n    {body}\n"


def test_results_equal_the_serial_runs(shop):
    shop.cases(*MIXED)
    shop.suite(EVALUATORS, marker="stops_on=Handoff, repeats=2")
    serial, numbers, asked = shop.run(), shop.numbers, sorted(shop.calls())
    (shop.path / "calls.log").unlink()
    together = shop.run("--oloproof-concurrency=8")
    assert (together.ret, together.parseoutcomes()) == (serial.ret, serial.parseoutcomes())
    assert (shop.numbers, sorted(shop.calls())) == (numbers, asked)


def test_hundreds_of_sync_sessions_run_at_once_each_on_one_thread(shop):
    shop.cases(*["fine"] * 200)
    shop.suite(
        prelude="everyone = threading.Barrier(200, timeout=30)",
        adapter="""
        @pytest.fixture
        def adapter(request):
            mine = threading.get_ident()
            def ask(text):
                everyone.wait()
                return "right" if threading.get_ident() == mine else "wrong"
            request.addfinalizer(lambda: log("closed", threading.get_ident() == mine))
            yield ask
        """,
    )
    shop.run("--oloproof-concurrency=200").assert_outcomes(passed=200)
    assert shop.calls("closed") == ["True"] * 200


@pytest.mark.parametrize("width", [1, 6])
def test_async_sessions_share_one_loop_and_each_keeps_one_task(shop, width):
    shop.suite(
        prelude=f"""
        everyone = asyncio.Barrier({width})
        class Session:
            async def __aenter__(self):
                self.task = asyncio.current_task()
                return self
            async def ask(self, text):
                await asyncio.wait_for(everyone.wait(), 30)
                return "right"
            async def __aexit__(self, *_):
                log("left", id(asyncio.get_running_loop()), self.task is asyncio.current_task())
        """,
        adapter=adapter("return Session()"),
    )
    shop.run(f"--oloproof-concurrency={width}").assert_outcomes(passed=12)
    assert len(shop.calls("left")) == 12
    (left,) = set(shop.calls("left"))
    assert left.endswith("True")


def test_one_slow_conversation_does_not_idle_the_pool(shop):
    shop.cases(*["fine"] * 100)
    shop.suite(
        prelude="""
        last = threading.Event()
        def ask(text):
            if text == "fine 99":
                last.set()
            return "right" if text != "hello 0" or last.wait(30) else "wrong"
        """,
        adapter=adapter("return ask"),
    )
    shop.run("--oloproof-concurrency=2").assert_outcomes(passed=100)


def test_judges_have_their_own_limit_and_hold_up_no_conversation(shop):
    shop.suite(
        "[good, ConversationJudge(criterion='j', rubric_text='r', provider=judge)]",
        prelude="""
        last, alone = threading.Event(), threading.Lock()
        def ask(text):
            text == "fine 11" and last.set()
            return "right"
        def judge(request):
            assert alone.acquire(blocking=False) and last.wait(30)
            time.sleep(0.005)
            alone.release()
            return json.dumps({"rationale": "ok", "pass": True})
        """,
        adapter=adapter("return ask"),
    )
    shop.run("--oloproof-concurrency=3", "--oloproof-judge-concurrency=1")
    assert shop.counts("j") == (12, 0)


def test_wider_fixtures_outlive_the_conversations_that_use_them(shop):
    shop.suite(
        adapter="""
        @pytest.fixture(scope="module", params=["a", "b"])
        def client(request):
            state = {"open": True, "name": request.param}
            yield state
            state["open"] = False

        @pytest.fixture
        def adapter(client, case):
            def ask(text):
                time.sleep(0.002)
                log("ask", client["name"], case.id)
                return "right" if client["open"] else "wrong"
            return ask
        """
    )
    shop.run("--oloproof-concurrency=4").assert_outcomes(passed=24)
    assert sorted(shop.calls()) == sorted([f"{c} c{n:02}" for c in "ab" for n in range(12)] * 2)


def test_a_wide_system_and_plain_parameters_run_ahead(shop):
    shop.suite(
        prelude="""
        everyone = threading.Barrier(4, timeout=30)
        @system(name="bot")
        def bot(input):
            everyone.wait()
            return "right"
        def pytest_generate_tests(metafunc):
            metafunc.parametrize("model", ["x", "y"])
        """,
        adapter=adapter("return bot", arguments="model"),
    )
    shop.run("--oloproof-concurrency=4").assert_outcomes(passed=24)
    shop.write(
        "test_chat.py",
        (shop.path / "test_chat.py")
        .read_text()
        .replace("'function'", "'session'")
        .replace("(model)", "()")
        .replace("pytest_generate", "unused"),
    )
    shop.run("--oloproof-concurrency=4").assert_outcomes(passed=12)


@pytest.mark.parametrize(
    ("suite", "option", "reason"),
    [
        ({"adapter": adapter("return Bot()", arguments="monkeypatch")}, "-q", "whole process"),
        ({"prelude": "@pytest.fixture(autouse=True)\ndef env(): pass"}, "-q", 'fixtures=["env"]'),
        (
            {"arguments": "adapter", "body": "assert isinstance(adapter, Bot)"},
            "-q",
            'asks for "adapter"',
        ),
        (
            {
                "adapter": adapter(
                    "request.getfixturevalue('case'); return Bot()", arguments="request"
                )
            },
            "-q",
            "calls request.getfixturevalue",
        ),
        (
            {"adapter": adapter("return Bot()", arguments="record_property")},
            "-q",
            "record_property",
        ),
        ({}, "--pdb", "debugger"),
    ],
)
def test_where_running_ahead_would_be_wrong_the_reason_is_named(shop, suite, option, reason):
    shop.suite(**suite)
    assert shop.run("--oloproof-concurrency=4", option).ret == 0
    (warning,) = shop.result["warnings"]
    assert "ran serially" in warning
    assert reason in warning
    assert shop.calls()[:3] == ["hello 0", "fine 0", "hello 1"]


def test_a_failed_set_up_is_stored_before_its_item_is_reached(shop):
    shop.cases("fine", "fine")
    body = "wait_until_stored(1) if case.id == 'c00' else 1 / 0; return Bot()"
    shop.suite(adapter=adapter(body, arguments="case"))
    shop.run("--oloproof-concurrency=2")
    assert shop.counts() == (1, 1)


def test_an_interrupt_that_a_conversations_thread_raises_is_pytests_own(shop):
    shop.suite(prelude="def ask(text): raise KeyboardInterrupt", adapter=adapter("return ask"))
    run = shop.run("--oloproof-concurrency=2", interrupted=True)
    assert (run.ret, "! KeyboardInterrupt !" in run.text) == (2, True)


def test_after_exitfirst_no_new_conversation_starts(shop):
    shop.cases("bad", *["sleep 0.05"] * 60)
    assert shop.run("-x", "--oloproof-concurrency=4", gate=False).ret == 1
    started = [text for text in shop.calls() if text.startswith("hello")]
    assert len(started) <= 8
    assert shop.counts()[0] == len(started)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("hang", "arguments", "width"),
    [
        ("def hang(text): threading.Event().wait()", "", 2),
        ("def hang(text): threading.Event().wait()", "monkeypatch", 1),
        ("async def hang(text): await asyncio.to_thread(threading.Event().wait)", "", 1),
    ],
)
def test_hung_conversations_are_missing_starve_nobody_and_let_the_process_end(
    shop, hang, arguments, width
):
    body = "return hang if case.id < 'c02' else Bot()"
    shop.suite(prelude=hang, adapter=adapter(body, arguments=f"case, {arguments}"))
    run = shop.run("--oloproof-timeout=2", f"--oloproof-concurrency={width}", apart=True)
    assert (run.ret, shop.counts()) == (3, (10, 2))
    assert "timed out after 2 s" in run.text


def test_a_slow_serial_run_ends_with_a_hint(shop, monkeypatch):
    assert "hint:" not in shop.run().text
    monkeypatch.setattr("pytest_oloproof.reporting.SLOW", 0)
    assert "--oloproof-concurrency=16" in shop.run().text
    assert "hint:" not in shop.run("--oloproof-concurrency=2").text


def test_a_session_may_read_the_environment_while_pytest_is_between_items(shop):
    """requests and httpx walk `os.environ` to find proxies, and pytest changes it for each item."""
    shop.rows({"id": word, "turns": [word]} for word in ("first", "second"))
    shop.write(
        "conftest.py",
        """
        import threading
        begun, between, read = (threading.Event() for _ in range(3))
        def pytest_runtest_logfinish():
            between.set()
            read.wait(30)
        """,
    )
    shop.suite(
        prelude="from conftest import begun, between, read",
        adapter="""
        @pytest.fixture
        def adapter():
            def ask(text):
                if "first" in text:
                    return "right" if begun.wait(30) else "wrong"
                variables = iter(os.environ.items())
                seen = dict([next(variables)])
                begun.set()
                assert between.wait(30)
                try:
                    seen.update(variables)
                finally:
                    read.set()
                return "right" if "PYTEST_CURRENT_TEST" in seen else "wrong"
            return ask
        """,
    )
    shop.run("--oloproof-concurrency=2", gate=False).assert_outcomes(passed=2)
    assert "PYTEST_CURRENT_TEST" not in os.environ


@pytest.mark.processes
def test_other_plugins_keep_working(shop):
    shop.cases(*MIXED)
    shop.suite(EVALUATORS, marker="stops_on=Handoff")
    code, numbers = shop.run().ret, shop.numbers
    source = (shop.path / "test_chat.py").read_text()
    source = (
        source.replace("def test_chat", "async def test_chat") + "\nasync def test_plain(): pass"
    )
    shop.write("test_chat.py", source)
    options = "--asyncio-mode=auto --timeout=60 --reruns=2 --cov=. --oloproof-concurrency=4"
    plugins = ("asyncio", "randomly", "timeout", "rerunfailures", "pytest_cov")
    run = shop.run(*options.split(), plugins=plugins, apart=True)
    assert (run.ret, shop.numbers) == (code, numbers)
    assert "ran serially" not in run.text
    assert run.outlines[-1].startswith("oloproof gate")
    run.stdout.fnmatch_lines(["test_chat.py*%"])


@pytest.mark.processes
def test_a_coverage_floor_blocks_a_passing_gate(shop):
    run = shop.run("--cov=.", "--cov-fail-under=100", plugins=["pytest_cov"], apart=True)
    assert (run.ret, shop.result["gate"]["release_action"]) == (1, "BLOCK")


@pytest.mark.processes
@pytest.mark.parametrize("width", [1, 4])
def test_a_rerun_never_replaces_a_measurement(shop, width):
    shop.cases("bad", "raise", "fine", "fine")
    body = "assert case.id != 'c02' or seen.append(1) or len(seen) > 1"
    shop.suite(prelude="seen = []", arguments="case", body=body)
    run = shop.run(
        "--reruns=2",
        f"--oloproof-concurrency={width}",
        gate=False,
        plugins=["rerunfailures"],
        apart=True,
    )
    assert run.parseoutcomes() == {"failed": 2, "errors": 1, "passed": 1, "rerun": 6}
    assert len(shop.calls()) == 8
    assert shop.metric("test_chat")["estimate"] == pytest.approx(2 / 3)
