"""Neither a resume, nor a kill, nor a session that never started can make a result look better."""

import os
import signal
import subprocess
import sys

import pytest
from commands import cli  # noqa: F401
from workshop import wait_for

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


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("versions", [("'v1'", "'v2'"), ("1", "2"), ("(1, 0)", "None")])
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
    shop.write("test_a.py", "import pytest\ndef test_a():\n    pytest.skip()")
    assert shop.run(resume).ret == 1
    shop.write("test_a.py", "def test_a():\n    pass")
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


def test_a_body_that_reads_only_the_transcript_costs_no_second_play(shop):
    shop.write(
        "conftest.py",
        """
        import os
        def pytest_runtest_call(item):
            if os.environ.pop("STOP", None):
                item.module.wait_until_stored(12)
                raise KeyboardInterrupt
        """,
    )
    shop.suite(body="assert len(conversation.turns) == 2")
    os.environ["STOP"] = "1"
    shop.run("--oloproof-concurrency=4", interrupted=True)
    assert (shop.run("--oloproof-resume=latest").ret, len(shop.calls())) == (0, 24)


def test_a_skipped_body_is_not_advised_to_resume(shop):
    shop.suite(arguments="case", body="case.id == 'c00' and pytest.skip()")
    assert "--oloproof-resume" not in shop.run().text


@pytest.mark.processes
@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("test_chat.py", "syntax error(", []),
        ("test_chat.py", "syntax error(", ["-n1"]),
        ("conftest.py", "syntax error(", []),
        ("cases.jsonl", "{", []),
    ],
)
def test_a_session_that_dies_in_collection_is_a_run_that_blocks(shop, cli, name, text, options):  # noqa: F811
    shop.run()
    shop.write(name, text)
    assert shop.pytester.runpytest_inprocess("-pno:asyncio", *options).ret != 0
    gated = cli("gate latest --policy release.yaml")
    assert (gated.code, name in gated.out) == (2, True)
    assert cli("gate latest~1 --policy release.yaml").code == 0


@pytest.mark.parametrize("rule", [{"metric": "god", "min": 0.5}, {"metric": "good", "mni": 0.5}])
def test_a_refused_session_hides_the_older_run_from_the_gate_but_not_as_a_baseline(shop, cli, rule):  # noqa: F811
    shop.run()
    shop.policy(rule)
    assert shop.run().ret == 4
    shop.policy()
    assert cli("gate latest --policy release.yaml").code == 2
    assert shop.run("--oloproof-baseline=latest").ret == 0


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


def test_a_broken_conftest_leaves_no_green_report(shop):
    shop.run()
    shop.write("conftest.py", "syntax error(")
    assert (shop.run().ret, (shop.path / "result.json").exists()) == (4, False)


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


LEAKY = """
import warnings
@pytest.fixture
def adapter(case):
    def ask(text):
        print(os.environ["AZURE_KEY"])
        warnings.warn(os.environ["AZURE_KEY"])
        if "raise" in text:
            raise RuntimeError("x" * 90 + os.environ["OPENAI_API_KEY_PROD"])
        call = {"name": "fetch", "arguments": {"key": os.environ["AZURE_KEY"]}}
        return {"answer": "401 for " + os.environ["AZURE_KEY"], "tool_calls": [call]}
    yield ask
    raise RuntimeError(os.environ["hf_token"])
"""


@pytest.mark.processes
@pytest.mark.parametrize("mode", ["--oloproof-concurrency=1", "--oloproof-concurrency=2", "-n1"])
def test_keys_are_masked_on_every_way_out_but_evaluators_see_them(shop, cli, monkeypatch, mode):  # noqa: F811
    for name in ("AZURE_KEY", "OPENAI_API_KEY_PROD", "hf_token"):
        monkeypatch.setenv(name, f"sk-dummy-{name[::-1]}-0123456789")
    shop.cases("fine", "raise")
    leaks = "[good, Regex(criterion='leaks', pattern='sk-d[u]mmy')]"
    shop.suite(
        leaks,
        adapter=LEAKY,
        arguments="output, record_property",
        body="record_property('said', output); assert not output",
    )
    reports = "--oloproof-html=r.html", "--oloproof-markdown=r.md", "--junitxml=r.xml"
    text = shop.run(mode, *reports).text
    cli("export latest --output bundle")
    files = b"".join(path.read_bytes() for path in shop.path.rglob("*") if path.is_file())
    assert b"sk-dummy" not in files + text.encode()
    assert ("[AZURE_KEY]" in text, shop.metric("leaks")["estimate"]) == (True, 1)
