"""Set up, turns, end state, evaluators, body, tear down: in that order, on one thread."""

import re
import subprocess
import sys

import pytest

MODES = ["--oloproof-concurrency=1", "--oloproof-timeout=30", "--oloproof-concurrency=4"]
EVERY_MODE = pytest.mark.parametrize("mode", MODES)

TRACED = """
def step(case, name):
    log("step", case.id, name, threading.get_ident())

@pytest.fixture
def db(case):
    step(case, "db")
    yield case
    step(case, "db-closed")

@pytest.fixture
def adapter(db):
    class Session:
        def ask(self, text):
            step(db, "turn")
            return "right"
        def end_state(self):
            step(db, "state")
            return {"id": db.id}
    step(db, "adapter")
    yield Session()
    step(db, "adapter-closed")

@evaluator("good")
def looks(subject):
    log("step", subject.state["id"], "check", threading.get_ident())
    return True
"""


@EVERY_MODE
def test_the_order_and_the_thread_are_the_same_in_every_mode(shop, mode):
    shop.suite(
        "[looks]",
        marker="parallel_fixtures=['db']",
        adapter=TRACED,
        arguments="db, conversation",
        body="step(db, 'body'); assert conversation.state == {'id': db.id}",
    )
    assert shop.run(mode).ret == 0
    assert shop.result["warnings"] == []
    steps = [line.split() for line in shop.calls("step") if line.startswith("c07")]
    order = "db adapter turn turn state check body adapter-closed db-closed"
    assert " ".join(name for _, name, _ in steps) == order
    assert len({thread for _, _, thread in steps}) == 1


def test_sessions_that_wait_for_their_bodies_stay_within_the_concurrency(shop):
    shop.cases(*["fine"] * 30)
    shop.suite(
        adapter="""
        everyone, live = threading.Barrier(3, timeout=30), set()
        @pytest.fixture
        def adapter(case):
            live.add(case.id)
            log("open", len(live))
            everyone.wait()
            yield Bot()
            live.remove(case.id)
        """,
        arguments="case",
        body="assert case.id in live",
    )
    assert shop.run("--oloproof-concurrency=3").ret == 0
    assert max(shop.calls("open")) == "3"


def test_two_shuffled_suites_that_keep_sessions_open_do_not_deadlock(shop):
    other = "@pytest.mark.oloproof('cases.jsonl')\ndef test_other(output):\n    assert output"
    yielding = "@pytest.fixture\ndef adapter():\n    yield Bot()"
    shop.suite(prelude=other, adapter=yielding, body="assert conversation")
    shuffle = "def pytest_collection_modifyitems(items):\n    random.Random(1).shuffle(items)"
    shop.write("conftest.py", f"import random\n{shuffle}")
    shop.run("--oloproof-concurrency=2").assert_outcomes(passed=24)


@EVERY_MODE
def test_a_named_fixture_that_fails_is_an_ordinary_error(shop, mode):
    shop.suite(
        marker="parallel_fixtures=['db']",
        adapter="""
        @pytest.fixture
        def db(case):
            assert case.id != "c03", "no database"
        @pytest.fixture
        def adapter(db):
            return Bot()
        """,
    )
    run = shop.run(mode)
    assert (run.ret, shop.counts(), run.parseoutcomes()) == (
        1,
        (11, 1),
        {"passed": 11, "errors": 1},
    )


@pytest.mark.parametrize(
    ("end_state", "cause"),
    [("1 / 0", "end_state() failed: ZeroDivisionError"), ("object()", "not a JSON"), ("None", "")],
)
def test_an_end_state_that_cannot_be_had_is_missing_and_nothing_else_is(shop, end_state, cause):
    shop.cases(*["fine"] * 12, expected={"state": {}})
    shop.suite(
        "[good, EndState()]",
        prelude=f"Bot.end_state = lambda self: {end_state}",
        body="assert not conversation.state",
    )
    run = shop.run(gate=False)
    assert (run.ret, shop.counts("end_state"), shop.counts()) == (1, (0, 12), (12, 0))
    assert cause in run.text
    assert shop.counts("test_chat") == ((0, 12) if cause else (12, 0))


def test_a_system_records_its_end_state(shop):
    shop.cases("fine", expected={"state": {"paid": 1}})
    stating = "system()(lambda input: current_case().state({'paid': 1, 'more': 2}) or 'right')"
    shop.suite("[EndState()]", adapter=f"@pytest.fixture\ndef adapter():\n    return {stating}")
    shop.run(gate=False).assert_outcomes(passed=1)


@EVERY_MODE
def test_an_autouse_fixture_is_never_bypassed_whatever_its_folder(shop, mode):
    shop.suite(
        adapter="""
        tenant = {}
        @pytest.fixture(autouse=True)
        def choose(case, monkeypatch):
            monkeypatch.setitem(tenant, "id", case.id)
        @pytest.fixture
        def adapter(case):
            return lambda text: "right" if tenant["id"] == case.id else "wrong"
        """
    )
    (shop.path / "my-packages").mkdir()
    for name in ("test_chat.py", "cases.jsonl"):
        (shop.path / name).rename(shop.path / "my-packages" / name)
    shop.run(mode).assert_outcomes(passed=12)


def test_naming_a_fixture_does_not_make_monkeypatch_parallel(shop):
    patching = "@pytest.fixture\ndef env(monkeypatch):\n    pass"
    shop.suite(marker="parallel_fixtures=['env']", prelude=patching, arguments="env")
    shop.run("--oloproof-concurrency=4")
    assert '"monkeypatch" changes the whole process' in shop.result["warnings"][0]


HARMLESS = [
    "tmp_path",
    "record_property",
    "request",
    *["subtests"] * (pytest.version_tuple >= (9,)),
]
TOGETHER = """
everyone = threading.Barrier(4, timeout=30)
@pytest.fixture
def adapter({arguments}):
    {body}
    everyone.wait()
    return Bot()
"""


@pytest.mark.parametrize("fixture", HARMLESS)
def test_a_harmless_fixture_is_no_obstacle(shop, fixture):
    adapter = TOGETHER.format(arguments="", body="pass")
    shop.suite(adapter=adapter, arguments=fixture, body=f"assert {fixture}")
    shop.run("--oloproof-concurrency=4").assert_outcomes(passed=12)


def test_each_conversation_has_its_own_folder_which_its_body_shares(shop):
    body = "log('path', tmp_path, tmp_path_factory.mktemp('db')); (tmp_path / 'made').touch()"
    adapter = TOGETHER.format(arguments="tmp_path, tmp_path_factory", body=body)
    shop.suite(adapter=adapter, arguments="tmp_path", body="assert (tmp_path / 'made').exists()")
    shop.run("--oloproof-concurrency=4").assert_outcomes(passed=12)
    assert len({path for line in shop.calls("path") for path in line.split()}) == 24


DJANGO = """
@pytest.fixture
def adapter():
    from django.contrib.auth.models import Group
    def ask(text):
        Group.objects.create(name=text)
        return "right" if Group.objects.count() <= 2 else "wrong"
    return ask
pytestmark = pytest.mark.django_db
"""


@pytest.mark.processes
def test_djangos_rollback_is_kept_and_an_unused_django_is_no_obstacle(shop):
    pytest.importorskip("pytest_django")
    shop.suite(adapter=TOGETHER.format(arguments="", body="pass"))
    assert shop.run("--oloproof-concurrency=4", plugins=["django"]).ret == 0
    shop.suite(adapter=DJANGO)
    shop.write(
        "settings.py",
        """
        INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}}
        """,
    )
    options = "--ds=settings", "--oloproof-concurrency=4", "--oloproof-timeout=30"
    run = shop.run(*options, plugins=["django"], apart=True)
    run.assert_outcomes(passed=12)
    assert "ran serially" in run.text


def test_marking_a_subclass_leaves_its_sibling_alone(shop):
    shop.write(
        "test_chat.py",
        """
        import pytest
        @pytest.fixture
        def adapter(): return str.upper
        class Base:
            def test_it(self): pass
        @pytest.mark.oloproof([{"turns": ["a"]}], evaluators=["conversation_completed"])
        class TestMarked(Base): pass
        class TestPlain(Base): pass
        """,
    )
    shop.run(gate=False).assert_outcomes(passed=2)


def test_the_judges_concurrency_works_alone(shop):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    shop.rows({"id": n, "messages": chat} for n in range(12))
    shop.suite(
        "[ConversationJudge(criterion='j', rubric_text='r', provider=judge)]",
        marker="recorded=True",
        prelude="""
        everyone = threading.Barrier(12, timeout=30)
        def judge(request):
            everyone.wait()
            return json.dumps({"rationale": "ok", "pass": True})
        """,
    )
    shop.run("--oloproof-judge-concurrency=12", gate=False).assert_outcomes(passed=12)


@pytest.mark.parametrize("capture", ["fd", "sys"])
def test_what_a_conversation_prints_stays_with_its_own_item(shop, capture):
    shop.cases("bad", *["fine"] * 7)
    between = "def pytest_runtest_logfinish():\n    time.sleep(0.005)"
    shop.write("conftest.py", f"import time\n{between}")
    shop.suite(
        adapter="""
        @pytest.fixture
        def adapter(case):
            def ask(text):
                for _ in range(10 * int(case.id[1:]) + 1):
                    print("private", case.id)
                    time.sleep(0.0005)
                return Bot().ask(text)
            return ask
        """
    )
    run = shop.run("--oloproof-concurrency=8", f"--capture={capture}", gate=False)
    assert re.findall(r"private (\w+)", run.text) == ["c00", "c00"]


@pytest.mark.parametrize("width", [1, 4])
def test_a_blocked_event_loop_is_named_and_costs_one_conversation(shop, width):
    shop.suite(
        adapter="""
        @pytest.fixture
        def adapter():
            async def ask(text):
                if text == "hello 3":
                    threading.Event().wait(60)
                return "right"
            return ask
        """
    )
    run = shop.run("--oloproof-timeout=2", f"--oloproof-concurrency={width}")
    assert shop.counts() == (11, 1)
    assert 'warning: case "c03" blocked the event loop' in run.text


@pytest.mark.processes
@pytest.mark.parametrize("width", [1, 2])
def test_a_hung_executor_does_not_keep_the_process_alive(shop, width):
    shop.suite(
        adapter="""
        import atexit, concurrent.futures
        atexit.register(log, "exit")
        @pytest.fixture
        def adapter():
            def ask(text):
                with concurrent.futures.ThreadPoolExecutor() as pool:
                    pool.submit(time.sleep, 600 if text == "hello 0" else 0).result()
                return "right"
            return ask
        """
    )
    shop.policy({"metric": "good", "min": 0.5})
    run = shop.run("--oloproof-timeout=2", f"--oloproof-concurrency={width}", apart=True)
    assert (run.ret, shop.counts(), shop.calls("exit"), run.errlines) == (0, (11, 1), [""], [])


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(("where", "code"), [("set-up", 0), ("swallowed", 0), ("teardown", 1)])
def test_the_timeout_covers_the_whole_session(shop, where, code, width):
    shop.suite(
        adapter=f"""
        def hang(case, where):
            if (case.id, where) == ("c01", {where!r}):
                threading.Event().wait(30)
        @pytest.fixture
        def adapter(case):
            def ask(text):
                try:
                    hang(case, "swallowed")
                finally:
                    return "right"
            hang(case, "set-up")
            yield ask
            hang(case, "teardown")
        """
    )
    shop.policy({"metric": "good", "min": 0.5})
    run = shop.run("--oloproof-timeout=2", f"--oloproof-concurrency={width}")
    assert (run.ret, shop.counts()) == (code, (12, 0) if code else (11, 1))
    assert "timed out after 2 s" in run.text


@pytest.mark.parametrize("width", [1, 2])
def test_pytest_timeout_makes_a_hung_conversation_missing(shop, width):
    shop.cases("sleep 30", *["fine"] * 11)
    run = shop.run("--timeout=2", f"--oloproof-concurrency={width}", plugins=["timeout"])
    assert (shop.counts(), run.parseoutcomes()) == ((11, 1), {"passed": 11, "missing": 1})


def test_pytest_timeout_in_the_wait_for_a_judge_is_an_error_of_the_test(shop):
    shop.cases("fine")
    reporting = "import threading\nreported = threading.Event()\n"
    shop.write("conftest.py", f"{reporting}def pytest_runtest_logreport(): reported.set()")
    late = """
    import signal
    from conftest import reported
    def late(request):
        signal.raise_signal(signal.SIGALRM)
        reported.wait(30)
        return json.dumps({"rationale": "ok", "pass": True})
    """
    shop.suite("[ConversationJudge(criterion='j', rubric_text='r', provider=late)]", prelude=late)
    run = shop.run("--timeout=60", "--oloproof-concurrency=2", gate=False, plugins=["timeout"])
    assert (run.ret, "Failed: Timeout" in run.text) == (1, True)


def test_a_timeout_that_cannot_be_applied_says_so(shop):
    assert "timeout cannot be applied" in shop.run("--oloproof-timeout=9", "--pdb").text


@pytest.mark.parametrize("allowed", [0, 1, 3, 5])
def test_a_thread_that_cannot_start_ends_the_run(shop, allowed, monkeypatch):
    import threading

    shop.cases(*["sleep 0.02"] * 12)
    shop.suite(
        "[good, ConversationJudge(criterion='j', rubric_text='r', provider=yes)]",
        prelude="yes = lambda r: json.dumps({'rationale': 'ok', 'pass': True})",
    )
    start, started = threading.Thread.start, []

    def limited(thread):
        if len(started) >= allowed:
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    monkeypatch.setattr(threading.Thread, "start", limited)
    run = shop.run("--oloproof-concurrency=4", "--oloproof-timeout=30")
    assert run.ret == 2
    assert "the system refused another thread" in run.outlines[-1]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest 9's [tool.pytest]")
def test_numbers_in_native_toml(shop):
    (shop.path / "tox.ini").unlink()
    shop.write("pyproject.toml", "[tool.pytest]\noloproof_concurrency = 4\noloproof_timeout = 30.5")
    shop.suite(adapter=TOGETHER.format(arguments="", body="pass"))
    assert shop.run().ret == 0


def test_the_printed_command_finds_a_store_that_the_configuration_names(shop):
    shop.pytester.makeini("[pytest]\noloproof_store = out")
    shop.cases("bad")
    command = re.search(r"oloproof (inspect .*)", shop.run().text)[1].split()
    done = subprocess.run([sys.executable, "-m", "oloproof.cli", *command], capture_output=True)
    assert (done.returncode, b"bad 0" in done.stdout) == (0, True)


def giving(session):
    return f"POOL = [Bot(), Bot()]\n@pytest.fixture\ndef adapter(case):\n    return {session}"


@pytest.mark.parametrize(
    ("adapter", "width"),
    [
        ("@pytest.fixture(scope='session')\ndef adapter():\n    return Bot()", 1),
        (giving("POOL[0]"), 1),
        (giving("POOL[0]"), 4),
        (giving("POOL[0].ask"), 1),
        (giving("POOL[int(case.id[1:]) % 2]"), 1),
    ],
)
def test_a_shared_session_stops_the_run(shop, adapter, width):
    shop.suite(adapter=adapter)
    run = shop.run(f"--oloproof-concurrency={width}")
    assert (run.ret, "history" in run.text) == (4, True)
    assert len(shop.calls()) <= 4


def test_a_session_that_says_it_is_reusable_may_be_shared(shop):
    shop.suite(prelude="Bot.reusable = True", adapter=giving("POOL[0]"))
    assert shop.run().ret == 0
