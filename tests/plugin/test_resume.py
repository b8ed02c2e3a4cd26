"""A stopped run keeps what finished, and a resume neither pays twice nor retries a fault away."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap

import pytest
from commands import cli  # noqa: F401
from workshop import wait_for


def stored(shop):
    return shop.project.resolve("latest").run if shop.project.runs() else None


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
    assert run.info.status == "incomplete"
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
    assert shop.result["status"] == "complete"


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


JUDGE = """
def judge(request):
    log("judge", request.subject.input["turns"][0])
    if os.path.exists("outage") and request.subject.input["turns"][0] > "hello 5":
        raise OSError("judge is down")
    return json.dumps({"rationale": "ok", "pass": True})
"""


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
    shop.suite(
        "[good, ConversationJudge(criterion='j', rubric_text='r', provider=dying)]",
        prelude=JUDGE + "dying = lambda r: judge(r) if os.path.exists('go') else os._exit(9)",
    )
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
    return system(name="bot", version=os.environ["VERSION"])(lambda input: log("ask") or "right")
"""


@pytest.mark.parametrize("change", ["dataset", "evaluator", "version", "repeats"])
def test_a_changed_run_is_not_resumed(shop, change, monkeypatch):
    monkeypatch.setenv("VERSION", "1")
    shop.suite(adapter=VERSIONED)
    shop.run("-k", "c00")
    options = [f"--oloproof-resume={shop.result['run_id']}"]
    if change == "dataset":
        shop.cases(*["other"] * 12)
    elif change == "evaluator":
        shop.suite("[Contains(criterion='good', text='r')]", adapter=VERSIONED)
    elif change == "version":
        monkeypatch.setenv("VERSION", "2")
    else:
        options.append("--oloproof-repeats=2")
    run = shop.run(*options)
    assert run.ret == 4
    assert change in run.text.partition("cannot resume")[2]
    assert len(shop.calls()) == 1


def test_a_run_is_not_resumed_as_its_own_baseline(shop):
    shop.run("--oloproof-max-conversations=1")
    run_id = shop.result["run_id"]
    run = shop.run(f"--oloproof-resume={run_id}", f"--oloproof-baseline={run_id}")
    assert (run.ret, "the baseline is the run being resumed" in run.text) == (4, True)


def test_a_finished_system_whose_version_cannot_be_read_is_not_resumed(shop, monkeypatch):
    monkeypatch.setenv("VERSION", "1")
    shop.suite(adapter=VERSIONED)
    assert shop.run().ret == 0
    monkeypatch.delenv("VERSION")
    run = shop.run(f"--oloproof-resume={shop.result['run_id']}")
    assert (run.ret, "cannot be read" in run.text) == (2, True)


def test_a_damaged_store_is_no_usage_error_on_a_resume(shop):
    shop.write(".oloproof/runs.sqlite", "not a database " * 100)
    run = shop.run("--oloproof-resume=latest", interrupted=True)
    assert (run.ret, "Exit: oloproof: " in run.text) == (2, True)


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
        import os, resource
        def pytest_runtest_logstart():
            os.path.exists("go") or resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, -1))
        """,
    )
    run = shop.run(f"--oloproof-concurrency={width}", apart=True)
    assert run.ret == 2
    assert "the disk may be full" in run.outlines[-1]
    assert "Traceback" not in run.text
    assert 0 < len(stored(shop).trials) < 100
    shop.write("go", "")
    assert shop.run("--oloproof-resume=latest").ret == 0
    assert shop.counts() == (100, 0)


INTERRUPTIBLE = """
class Versioned(Bot):
    version = eval(os.environ.get("VERSION", "None"))
    def ask(self, text):
        if text == os.environ.get("STOP"):
            raise KeyboardInterrupt
        return super().ask(text)

@pytest.fixture
def adapter():
    return Versioned()
"""


def interrupt(shop, monkeypatch, at, *options):
    with monkeypatch.context() as patch:
        patch.setenv("STOP", at)
        assert shop.run(*options, interrupted=True).ret == 2
    return shop.result["run_id"]


@pytest.mark.parametrize(("versions", "width"), [(("'v1'", "'v2'"), 1), (("(1, 0)", "None"), 4)])
def test_a_changed_version_is_refused_even_with_nothing_left_to_play(
    shop, monkeypatch, versions, width
):
    later = "@pytest.mark.oloproof([{'turns': ['later']}])\ndef test_later():\n    pass"
    shop.suite(adapter=INTERRUPTIBLE, body=f"pass\n{later}")
    monkeypatch.setenv("VERSION", versions[0])
    interrupt(shop, monkeypatch, "later")
    monkeypatch.setenv("VERSION", versions[1])
    options = "--oloproof-resume=latest", f"--oloproof-concurrency={width}"
    run = shop.run(*options)
    assert (run.ret, "cannot resume: the version" in run.text) == (4, True)
    assert "later" not in shop.calls()
    monkeypatch.setenv("VERSION", versions[0])
    assert (shop.run(*options).ret, len(shop.calls())) == (0, 25)


def test_latest_does_not_resume_past_a_newer_run(shop, monkeypatch):
    shop.suite(adapter=INTERRUPTIBLE)
    abandoned = interrupt(shop, monkeypatch, "fine 11")
    shop.run()
    run = shop.run("--oloproof-resume=latest")
    assert (run.ret, f"{abandoned} is older" in run.text) == (4, True)
    assert shop.run(f"--oloproof-resume={abandoned}").ret == 0


def test_an_ordinary_failure_stays_until_that_test_passes(shop, monkeypatch):
    shop.write("test_a.py", "import os\ndef test_a():\n    assert os.path.exists('go')")
    shop.suite(adapter=INTERRUPTIBLE)
    resume = f"--oloproof-resume={interrupt(shop, monkeypatch, 'fine 11')}"
    run = shop.run(resume, "test_chat.py")
    assert (run.ret, "test_a.py::test_a" in run.text) == (1, True)
    assert shop.run(resume, "-k", "not test_a").ret == 1
    shop.write("go", "")
    assert shop.run(resume).ret == 0


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest 9's subtests")
def test_a_failed_subtest_is_a_failed_body_and_survives_a_resume(shop, monkeypatch):
    body = "with subtests.test():\n        assert case.id > 'c02'"
    shop.suite(adapter=INTERRUPTIBLE, arguments="case, subtests", body=body)
    interrupt(shop, monkeypatch, "fine 11")
    assert shop.run("--oloproof-resume=latest").ret == 1
    assert shop.result["gate"]["blockers"] == ["3 ordinary test failures"]


def test_a_second_play_keeps_what_counted_against_the_first(shop):
    shop.cases("fine", "flaky")
    shop.suite(
        adapter="""
        @pytest.fixture
        def adapter():
            word = "flaky" if os.path.exists("go") else "bad"
            yield lambda text: Bot().ask(text.replace("flaky", word))
        """,
        arguments="case",
        body="if case.id == 'c01' and not os.path.exists('go'): raise KeyboardInterrupt",
    )
    shop.policy({"metric": "good", "max_failures": 0})
    shop.run(interrupted=True)
    shop.write("go", "")
    assert shop.run("--oloproof-resume=latest").ret == 1
    assert (shop.calls()[-1], shop.counts("test_chat")) == ("flaky 1", (2, 0))


def test_a_skipped_body_is_not_advised_to_resume(shop):
    shop.suite(arguments="case", body="case.id == 'c00' and pytest.skip()")
    assert "--oloproof-resume" not in shop.run().text


def test_an_interrupt_closes_waiting_sessions_and_keeps_no_fault_of_theirs(shop):
    shop.suite(
        adapter="""
        @pytest.fixture
        def adapter():
            yield Bot()
            log("closed")
            assert os.path.exists("go")
        """,
        body="os.path.exists('go') or wait_until_stored(4) or exec('raise KeyboardInterrupt')",
    )
    shop.run("--oloproof-concurrency=4", interrupted=True)
    assert (len(shop.calls("closed")), len(shop.calls())) == (4, 8)
    shop.write("go", "")
    assert shop.run("--oloproof-concurrency=4", "--oloproof-resume=latest").ret == 0


def start_in_a_group(shop, *options):
    command = [sys.executable, "-m", "pytest", *shop.arguments(options, True, ())]
    return subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL)


@pytest.mark.processes
def test_what_ctrl_c_killed_is_played_again(shop):
    shop.suite(
        adapter="""
        import subprocess
        @pytest.fixture
        def adapter():
            def ask(text):
                if not os.path.exists("go"):
                    child = subprocess.Popen(["sleep", "60"])
                    time.sleep(0.3)
                    log("waiting")
                    assert child.wait() == 0
                return "right"
            return ask
        """
    )
    process = start_in_a_group(shop, "--oloproof-concurrency=8")
    try:
        wait_for(lambda: len(shop.calls("waiting")) == 8)
    finally:
        os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 2
    shop.write("go", "")
    assert (shop.run("--oloproof-resume=latest").ret, shop.counts()) == (0, (12, 0))


@pytest.mark.processes
def test_under_xdist_answers_and_verdicts_are_stored_as_they_arrive(shop):
    shop.suite(
        "[good, ConversationJudge(criterion='j', rubric_text='r', scope='turn', provider=judge)]",
        prelude="""
        def judge(request):
            text = request.subject.turn.asked
            while text in ("fine 0", "fine 6") and not os.path.exists("go"):
                time.sleep(0.05)
            log("judge", text)
            return json.dumps({"rationale": "ok", "pass": True})
        """,
    )

    def verdicts():
        trials = shop.project.resolve("latest").run.trials if shop.project.runs() else ()
        return sum(j.criterion == "j" for trial in trials for j in trial.judgments)

    process = start_in_a_group(shop, "-n2", "--oloproof-concurrency=4")
    try:
        wait_for(lambda: verdicts() == 22)  # Each worker's first item has yet to report.
    finally:
        os.killpg(process.pid, signal.SIGTERM)
    process.wait(60)
    shop.write("go", "")
    assert shop.run("--oloproof-resume=latest").ret == 0
    assert (len(shop.calls()), len(shop.calls("judge"))) == (24, 24)


LOADING = """
import app
@pytest.fixture
def adapter():
    import late
    open("calls.log", "a+").close()
    return lambda text: app.PROMPT and open("calls.log").read() + Bot().ask(text)
"""


@pytest.fixture
def capped(shop):
    """Half a run of an application that has modules, a prompt and a log."""
    shop.write("app.py", "PROMPT = open('prompt.txt').read()")
    for name in ("late.py", "unused.py", "prompt.txt", "README.md"):
        shop.write(name, "'Be good.'")
    shop.suite(adapter=LOADING)
    return lambda *mode: shop.run("--oloproof-max-conversations=6", *mode)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, []) for name in ("app.py", "late.py", "prompt.txt", "test_chat.py")),
        pytest.param("late.py", ["-n1"], marks=pytest.mark.processes),
    ],
)
def test_a_resume_is_refused_after_an_edit_of_a_file_that_was_loaded(shop, capped, name, mode):
    capped(*mode)
    shop.write(name, (shop.path / name).read_text() + "\nEDITED = True")
    run = shop.run("--oloproof-resume=latest")
    assert (run.ret, f"{name} changed" in run.text, len(shop.calls())) == (4, True, 12)


@pytest.mark.parametrize(
    ("name", "code"),
    [("../prompts/a.txt", 4), (".prompts/a.txt", 4), (".env", 0), ("../.git/HEAD", 0)],
)
def test_a_resume_watches_the_whole_checkout_but_for_keys_and_tools(shop, name, code):
    shop.suite(prelude=f"(pathlib.Path(__file__).parent / {name!r}).read_text()")
    shop.write("evals/pytest.ini", "")
    for moved in "test_chat.py", "cases.jsonl":
        (shop.path / moved).rename(shop.path / "evals" / moved)
    shop.write(".git/description", "")
    shop.write(f"evals/{name}", "Be good.")
    assert shop.run("evals", "--oloproof-max-conversations=6").ret == 3
    shop.write(f"evals/{name}", "Be bad.")
    assert shop.run("evals", "--oloproof-resume=latest").ret == code


def test_a_merged_run_is_not_resumed_after_an_edit(shop, capped, cli):  # noqa: F811
    assert shop.run("--oloproof-shard=1/2", gate=False).ret == 0
    cli("export latest --output=first")
    cli("merge first")
    shop.write("prompt.txt", "Be bad.")
    run = shop.run(f"--oloproof-resume={stored(shop).id}")
    assert (run.ret, "prompt.txt changed since the run loaded it" in run.text) == (4, True)


def test_a_prompt_that_was_read_before_any_of_our_options_is_watched_too(shop, monkeypatch):
    shop.write("prompt.txt", "Be good.")
    shop.suite(prelude="PROMPT = open('prompt.txt').read()", adapter=INTERRUPTIBLE)
    with monkeypatch.context() as patch:
        patch.setenv("STOP", "fine 11")
        without_options = shop.arguments([], False, ())[:-1]
        shop.pytester.runpytest_inprocess(*without_options, no_reraise_ctrlc=True)
    before = os.stat("prompt.txt").st_mtime
    os.utime("prompt.txt", (before + 3600, before + 3600))
    run = shop.run("--oloproof-resume=latest")
    assert (run.ret, "prompt.txt changed since the run began" in run.text) == (4, True)
    os.utime("prompt.txt", (before, before))
    assert shop.run("--oloproof-resume=latest").ret == 0


def test_a_verdict_that_comes_just_after_an_interrupt_is_not_paid_for_again(shop):
    shop.cases("fine", "fine")
    shop.suite(
        "[good, ConversationJudge(criterion='j', rubric_text='r', provider=slow)]",
        prelude=JUDGE
        + textwrap.dedent("""
        asked, stopping = threading.Event(), threading.Event()
        def slow(request):
            if not os.path.exists("go") and request.subject.input["turns"][0] == "hello 1":
                asked.set()
                stopping.wait(60)
                time.sleep(0.1)
            return judge(request)
        def stop():
            asked.wait(60)
            stopping.set()
            raise KeyboardInterrupt
        """),
        body="os.path.exists('go') or stop()",
    )
    shop.run("--oloproof-concurrency=2", interrupted=True)
    assert sum(j.criterion == "j" for t in stored(shop).trials for j in t.judgments) == 2


def test_other_files_and_the_policy_may_change_before_a_resume(shop, capped):
    capped()
    shop.write("unused.py", "")
    shop.write("README.md", "")
    shop.policy({"metric": "good", "min": 0.6})
    assert (shop.run("--oloproof-resume=latest").ret, len(shop.calls())) == (0, 24)


@pytest.mark.parametrize(("promise", "asked"), [(False, 26), (True, 24)])
def test_code_that_had_not_run_plays_again_unless_it_is_transcript_only(shop, promise, asked):
    shop.suite(
        "[own]",
        prelude=f"""
        @evaluator("good", transcript_only={promise})
        def own(subject):
            if not os.path.exists("go"):
                raise KeyboardInterrupt
            return True
        """,
    )
    shop.run(interrupted=True)
    shop.write("go", "")
    assert (shop.run("--oloproof-resume=latest").ret, len(shop.calls())) == (0, asked)
