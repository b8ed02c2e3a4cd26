"""Async adapters and fixtures, with the real pytest-asyncio and anyio, and with neither."""

import pytest

WIDTHS = pytest.mark.parametrize("width", [1, 4])

POOL = """
@{fixture}(scope="module")
async def pool():
    \"\"\"Like a database's, it works only on the loop that it was opened on.\"\"\"
    async def echo(reader, writer):
        while line := await reader.readline():
            writer.write(line)
        writer.close()
    async with await asyncio.start_server(echo, "127.0.0.1") as server:
        address = server.sockets[0].getsockname()
        connections = asyncio.Queue()
        for _ in range(4):
            connections.put_nowait(await asyncio.open_connection(*address))
        yield connections
        while not connections.empty():
            connections.get_nowait()[1].close()

def session(pool):
    async def ask(text):
        reader, writer = await pool.get()
        await everyone.wait()
        writer.write(b"right\\n")
        answer = await asyncio.wait_for(reader.readline(), 10)
        pool.put_nowait((reader, writer))
        return answer.decode()
    return ask

everyone = asyncio.Barrier({width})
"""
SYNC_ADAPTER = "@pytest.fixture\ndef adapter(pool):\n    return session(pool)"
ASYNC_ADAPTER = """
@{fixture}
async def adapter(pool):
    task = asyncio.current_task()
    yield session(pool)
    log("closed", task is asyncio.current_task())
"""
PLUGINS = {
    "asyncio, auto": ("asyncio", "pytest.fixture", "", "asyncio_mode = auto"),
    "asyncio, strict": ("asyncio", "pytest_asyncio.fixture", "import pytest_asyncio", ""),
    "anyio": ("anyio", "pytest.fixture", "pytestmark = pytest.mark.anyio", ""),
}


@WIDTHS
@pytest.mark.parametrize("adapter", [SYNC_ADAPTER, ASYNC_ADAPTER], ids=["def", "async def"])
@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_conversation_runs_on_its_fixtures_loop(shop, plugin, adapter, width):
    name, fixture, prelude, ini = PLUGINS[plugin]
    pytest.importorskip("anyio" if name == "anyio" else "pytest_asyncio")
    scope = "asyncio_default_fixture_loop_scope = module" * (name == "asyncio")
    shop.pytester.makeini(f"[pytest]\n{ini}\n{scope}")
    shop.suite(prelude=prelude, adapter=(POOL + adapter).format(fixture=fixture, width=width))
    run = shop.run(f"--oloproof-concurrency={width}", "--oloproof-timeout=20", plugins=[name])
    run.assert_outcomes(passed=12)
    assert {metric["system"] for metric in shop.result["metrics"]} == {"default"}
    assert shop.calls("closed") == (["True"] * 12 if adapter is ASYNC_ADAPTER else [])


@WIDTHS
def test_an_async_adapter_needs_no_plugin(shop, width):
    shop.suite(
        adapter="""
        @pytest.fixture
        async def adapter(case):
            assert case.id != "c00"
            yield Bot()
            assert case.id != "c01"
        """
    )
    run = shop.run(f"--oloproof-concurrency={width}")
    assert (run.ret, run.parseoutcomes()) == (1, {"passed": 11, "missing": 1, "errors": 1})


def test_an_async_test_shares_its_loop_with_the_adapter_that_it_asks_for(shop):
    shop.write(
        "test_chat.py",
        """
        import asyncio, pytest
        @pytest.fixture
        async def adapter():
            loop = asyncio.get_running_loop()
            async def ask(text):
                return str(loop is asyncio.get_running_loop())
            return ask
        @pytest.mark.oloproof("cases.jsonl", evaluators=[])
        async def test_chat(adapter, output):
            assert (output["answer"], await adapter("again")) == ("True", "True")
        """,
    )
    shop.pytester.makeini(
        "[pytest]\nasyncio_mode=auto\nasyncio_default_fixture_loop_scope=function"
    )
    shop.run(gate=False, plugins=["asyncio"]).assert_outcomes(passed=12)


def test_a_fixture_on_trio_is_refused_by_name(shop):
    pytest.importorskip("trio")
    shop.suite(
        prelude="pytestmark = pytest.mark.anyio",
        adapter="""
        @pytest.fixture
        def anyio_backend():
            return "trio"
        @pytest.fixture
        async def pool():
            return None
        @pytest.fixture
        def adapter(pool):
            return Bot()
        """,
    )
    run = shop.run(plugins=["anyio"])
    assert (run.ret, 'fixture "pool" is not on asyncio' in run.text) == (4, True)


@WIDTHS
def test_a_session_gets_the_history_and_may_speak_first(shop, width):
    history = [{"role": "user", "content": "I am Ana."}, {"role": "assistant", "content": "Hi."}]
    shop.rows([{"input": {"history": history, "turns": ["Who am I?"]}}])
    shop.suite(
        prelude="""
        async def start_conversation(self, history):
            return f"Welcome back, {history[0]['content'][5:]}"
        Bot.start_conversation = start_conversation
        """,
        body="assert [m['content'][-4:] for m in conversation.history] == ['Ana.', 'Hi.', 'Ana.']",
    )
    shop.run(f"--oloproof-concurrency={width}", gate=False).assert_outcomes(passed=1)
    shop.suite()
    run = shop.run(f"--oloproof-concurrency={width}", gate=False)
    assert (shop.counts(), "add start_conversation(history)" in run.text) == ((0, 1), True)
