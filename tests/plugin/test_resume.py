import shlex
import signal

import pytest
from workshop import wait_for

from oloproof.model.run import Status

BLOCKING = """
class Blocking(Bot):
    def ask(self, text):
        while "block" in text and not os.path.exists("go"):
            log("blocked", text)
            time.sleep(0.05)
        return super().ask(text)

@pytest.fixture
def adapter():
    return Blocking()
"""
JUDGE = """
def judge(request):
    log("judge", request.subject.input["turns"][0])
    if os.path.exists("outage") and request.subject.input["turns"][0] > "hello 5":
        raise OSError("judge is down")
    return json.dumps({"rationale": "ok", "pass": True})
"""


def stored(shop):
    return shop.project.resolve("latest").run if shop.project.runs() else None


def blocked_run(shop, *options):
    """A run in which all that can finish has, and the last two conversations wait."""
    shop.cases("raise", "bad", *["fine"] * 18, "block", "block")
    shop.suite(adapter=BLOCKING)
    process = shop.start(*options)
    try:
        wait_for(lambda: shop.calls("blocked") and len(stored(shop).trials) == 20)
    except BaseException:
        process.kill()
        raise
    return process


@pytest.mark.processes
@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_keeps_what_finished_and_resumes_the_rest(shop, stop, width):
    process = blocked_run(shop, f"--oloproof-concurrency={width}")
    process.send_signal(stop)
    output, _ = process.communicate(timeout=60)
    run = stored(shop)
    assert run.info.status is Status.INCOMPLETE
    arguments = shop.arguments(["--oloproof-resume=latest"], True, ())
    if stop == signal.SIGINT:
        assert process.returncode == 2
        assert output.splitlines()[-1].startswith("oloproof gate: BLOCK (exit 2)")
        (line,) = [line for line in output.splitlines() if "to go on:" in line]
        _, *arguments = shlex.split(line.partition("to go on:")[2])
    (shop.path / "calls.log").unlink()
    shop.write("go", "")
    assert shop.pytester.runpytest_inprocess(*arguments).ret == 0
    assert sorted(shop.calls()) == ["block 20", "block 21", "hello 20", "hello 21"]
    assert (shop.result["run_id"], shop.result["resumed"]) == (run.id, True)
    assert (shop.counts(), shop.counts("test_chat")) == ((21, 1), (21, 1))
    assert stored(shop).info.status is Status.COMPLETE


@pytest.mark.processes
def test_a_live_run_cannot_be_resumed_but_others_may_share_its_store(shop):
    process = blocked_run(shop)
    try:
        run = shop.run("--oloproof-resume=latest")
        assert run.ret == 4
        assert "still running" in run.text
        assert shop.run("-k", "c05", gate=False).ret == 0
    finally:
        shop.write("go", "")
        process.communicate(timeout=60)
    assert process.returncode == 0


@pytest.mark.processes
@pytest.mark.parametrize("options", [[], ["--oloproof-concurrency=4"], ["-n2"]])
def test_a_judge_outage_never_costs_the_conversations(shop, options):
    shop.suite(
        "[good, ConversationJudge(criterion='j', rubric_text='r', provider=judge)]", prelude=JUDGE
    )
    shop.write("outage", "")
    assert "to judge 4 stored answers again: pytest" in shop.run().text
    assert shop.counts("j") == (8, 4)
    (shop.path / "outage").unlink()
    (shop.path / "calls.log").unlink()
    assert shop.run("--oloproof-resume=latest", *options, apart="-n2" in options).ret == 0
    assert (shop.counts("j"), shop.calls(), len(shop.calls("judge"))) == ((12, 0), [], 4)


@pytest.mark.processes
def test_answers_are_stored_before_they_are_judged(shop):
    dying = "evaluator('good')(lambda s: os.path.exists('go') or os._exit(9))"
    shop.suite(f"[{dying}]")
    assert shop.run(apart=True).ret == 9
    shop.write("go", "")
    assert shop.run("--oloproof-resume=latest").ret == 0
    assert len(shop.calls()) == 24


def test_resuming_cannot_retry_a_failure_away(shop):
    shop.suite(arguments="case", body="assert os.path.exists('go') or case.id != 'c03'")
    assert shop.run("-x").ret == 1
    shop.write("go", "")
    assert shop.run("--oloproof-resume=latest").ret == 1
    assert shop.run(f"--oloproof-resume={shop.result['run_id']}", gate=False).ret == 1


LEAKY = """
@pytest.fixture
def adapter(case):
    if case.id == "c09" and not os.path.exists("go"):
        os._exit(9)
    yield Bot()
    assert case.id != "c03"
"""


@pytest.mark.processes
@pytest.mark.parametrize(("width", "gate"), [(1, True), (1, False), (2, True)])
def test_resuming_keeps_a_failed_teardown_even_after_a_kill(shop, width, gate):
    shop.suite(adapter=LEAKY)
    # The first conversation holds the items up, so a concurrent run never reports the teardown.
    shop.cases(f"sleep {width - 1}", *["sleep 0.01"] * 11)
    assert shop.run(f"--oloproof-concurrency={width}", apart=True).ret == 9
    shop.write("go", "")
    run = shop.run("--oloproof-resume=latest", gate=gate)
    assert (run.ret, shop.counts()) == (1, (12, 0))
    assert "test_chat[c03] failed in its teardown, and resuming does not undo that" in run.text
    assert shop.run(f"--oloproof-resume={shop.result['run_id']}").ret == 1


@pytest.mark.processes
def test_resuming_keeps_a_workers_crash(shop):
    shop.cases("crash", *["fine"] * 29)
    assert shop.run("-n1", "--max-worker-restart=0", apart=True).ret == 1
    run = shop.run("--oloproof-resume=latest")
    assert (run.ret, shop.counts(), shop.decisions[0][0]) == (1, (29, 1), "PASS")


@pytest.mark.processes
def test_a_workers_failed_teardown_reaches_the_store(shop):
    shop.suite(adapter=LEAKY)
    shop.write("go", "")
    assert shop.run("-n1", "--oloproof-concurrency=2", apart=True).ret == 1
    assert shop.run(f"--oloproof-resume={shop.result['run_id']}").ret == 1


def test_resuming_runs_ordinary_tests_again(shop):
    shop.write("test_a.py", "import os\ndef test_a():\n    assert os.path.exists('go')")
    assert shop.run("-x").ret == 1
    shop.write("go", "")
    assert shop.run("--oloproof-resume=latest").ret == 0


VERSIONED = """
@pytest.fixture
def adapter():
    return system(name="bot", version=open("version").read())(lambda input: log("ask") or "right")
"""


@pytest.mark.parametrize("change", ["dataset", "evaluator", "version", "repeats"])
def test_a_changed_run_is_not_resumed(shop, change):
    shop.write("version", "1")
    shop.suite(adapter=VERSIONED)
    shop.run("-k", "c00")
    options = [f"--oloproof-resume={shop.result['run_id']}"]
    if change == "dataset":
        shop.cases(*["other"] * 12)
    elif change == "evaluator":
        shop.suite("[Contains(criterion='good', text='r')]", adapter=VERSIONED)
    elif change == "version":
        shop.write("version", "2")
    else:
        options.append("--oloproof-repeats=2")
    run = shop.run(*options)
    assert run.ret == 4
    assert change in run.text.partition("cannot resume")[2]
    assert len(shop.calls()) == 1


def test_a_damaged_store_stops_the_run_before_anything_is_paid_for(shop):
    shop.write(".oloproof/runs.sqlite", "not a database " * 100)
    run = shop.run()
    assert (run.ret, shop.calls()) == (2, [])
    assert "damaged and was left as it is" in run.outlines[-1]
    assert (shop.path / ".oloproof/runs.sqlite").read_text() == "not a database " * 100


WORDY = """
@pytest.fixture
def adapter(case):
    if case.id in ("c04", "c05", "c06", "c07"):
        wait_until_stored(4)
    return lambda text: Bot().ask(text) + "!" * 5000
"""


@pytest.mark.processes
@pytest.mark.parametrize("width", [1, 4])
def test_a_full_disk_stops_the_run_and_keeps_what_was_stored(shop, width):
    # The first answers are committed alone, while the next ones wait. All together take 1 MB,
    # which overflows the limit however few commits they are batched into.
    shop.cases(*["fine"] * 100)
    shop.suite(adapter=WORDY)
    shop.write(
        "conftest.py",
        """
        import resource
        def pytest_runtest_logstart():
            resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, resource.RLIM_INFINITY))
        """,
    )
    run = shop.run(f"--oloproof-concurrency={width}", apart=True)
    assert run.ret == 2
    assert "the disk may be full" in run.outlines[-1]
    assert "Traceback" not in run.text
    assert 0 < len(stored(shop).trials) < 100
    (shop.path / "conftest.py").unlink()
    assert shop.run("--oloproof-resume=latest").ret == 0
    assert shop.counts() == (100, 0)
