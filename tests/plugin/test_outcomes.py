"""How a conversation and its test's body show as a test, and what reaches the run's record."""

import xml.etree.ElementTree as ET

import pytest
from commands import cli  # noqa: F401


def test_without_a_policy_pytests_rules_hold(shop):
    shop.cases("fine", "bad", "raise")
    run = shop.run(gate=False)
    run.assert_outcomes(passed=1, failed=1, errors=1)
    assert run.ret == 1
    assert shop.result["gate"] is None
    run.stdout.fnmatch_lines(["*in ask", "*RuntimeError: the backend is down"])
    run.stdout.fnmatch_lines(
        ["2 user*bad 1", "  assistant*wrong", "FAIL*good: answer does not contain 'right'*"]
    )
    run.stdout.fnmatch_lines(["  good *0.500 [[]0.008, 0.992[]]  2 observed, 1 missing*"])


def test_under_a_policy_conversations_are_measurements(shop):
    shop.cases("bad", "raise", *["fine"] * 20)
    shop.policy({"metric": "good", "min": 0.6})
    run = shop.run("-x", "--junitxml=junit.xml")
    assert run.ret == 0
    assert run.parseoutcomes() == {"passed": 20, "failing": 1, "missing": 1}
    run.stdout.fnmatch_lines(["test_chat.py fm....*", "*RuntimeError: the backend is down"])
    assert ET.parse(shop.path / "junit.xml").find("testsuite").get("failures") == "0"
    shop.run("--lf", gate=False).assert_outcomes(failed=1, errors=1)


CONCURRENCY = pytest.mark.parametrize(
    "mode", ["--oloproof-concurrency=1", "--oloproof-concurrency=4"]
)


@CONCURRENCY
def test_a_teardown_error_is_an_ordinary_failure_and_keeps_the_result(shop, mode):
    shop.suite(
        adapter="@pytest.fixture\ndef adapter(case):\n    yield Bot()\n    assert case.id != 'c03'"
    )
    assert shop.run(mode).ret == 1
    assert shop.counts() == (12, 0)


def test_a_failed_assert_is_ordinary_unless_a_rule_measures_it(shop):
    shop.suite(arguments="case", body="assert case.id != 'c03'")
    run = shop.run()
    assert (run.ret, shop.decisions[0][0]) == (1, "PASS")
    assert shop.result["gate"]["blockers"] == ["1 ordinary test failure"]
    run.stdout.fnmatch_lines(["*Captured conversation call*", "1 user*hello 3"])
    shop.policy({"metric": "test_chat", "max_failures": 1})
    assert shop.run().ret == 0


@CONCURRENCY
@pytest.mark.parametrize("fixture", ["conversation", "adapter"])
def test_a_body_that_returns_its_verdict_does_not_pass(shop, mode, fixture):
    adapter = "@pytest.fixture\ndef adapter():\n    yield Bot()"
    shop.cases("fine")
    shop.suite(arguments=fixture, adapter=adapter, body="return 1 == 2")
    run = shop.run(mode)
    assert (run.ret, "assert" in run.text) == (1, True)


def test_a_body_that_breaks_is_missing_and_not_a_pass(shop):
    shop.suite(body="1 / 0")
    shop.policy({"metric": "test_chat", "max_failures": 1})
    assert shop.run().ret == 3
    assert shop.counts("test_chat") == (0, 12)


@CONCURRENCY
def test_a_broken_contract_stops_the_run_once(shop, mode):
    shop.cases(*["fine"] * 12, "contract", *["sleep 1"] * 40)
    run = shop.run(mode)
    assert run.ret == 2
    assert run.text.count("found keys ['reply']") == 1
    # Only the conversations that the other threads had under way can be lost.
    others = int(mode.partition("=")[2]) - 1
    assert shop.counts()[0] >= 12 - others
    assert len(shop.calls()) < 60


def test_a_crash_blocks_where_the_assert_that_it_skipped_would(shop):
    safety = (
        '@pytest.mark.oloproof([{"turns": ["raise"]}], evaluators=[])\ndef test_safety(output):'
    )
    shop.suite(prelude=f"{safety}\n    assert 'hunter2' not in output['answer']")
    run = shop.run()
    assert (run.ret, shop.decisions[0][0]) == (3, "PASS")
    assert "test_safety crashed, which leaves its asserts unchecked" in run.outlines[-1]


def test_the_judges_concurrency_alone_starts_no_conversation_before_the_last_body(shop):
    shop.cases("bad", *["fine"] * 3)
    shop.suite(
        "[ConversationJudge(criterion='j', rubric_text='r', provider=slow)]",
        adapter="""
        said = []
        def slow(request):
            time.sleep(0.05)
            return json.dumps({"rationale": "ok", "pass": True})
        @pytest.fixture
        def adapter():
            said.clear()
            return lambda text: said.append(text) or "right"
        """,
        body="assert 'bad 0' not in said",
    )
    shop.run("--oloproof-judge-concurrency=4", gate=False).assert_outcomes(failed=1, passed=3)


SOFT = "import pytest_check; pytest_check.is_not_in('bad', conversation.turns[1].asked)"
RAISED_OUTSIDE = """
import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    yield
    assert "c00" not in item.name
"""


@CONCURRENCY
@pytest.mark.parametrize("way", ["pytest-check", "a wrapper"])
def test_a_body_that_another_plugin_fails_counts_as_a_failed_assert(shop, way, mode):
    shop.cases("bad", *["fine"] * 11)
    if way == "pytest-check":
        pytest.importorskip("pytest_check")
        shop.suite(body=SOFT)
    else:
        shop.write("conftest.py", RAISED_OUTSIDE)
    lenient = {"metric": "good", "max_failures": 1}
    shop.policy(lenient)
    run = shop.run(mode, plugins=["check"])
    assert (run.ret, run.parseoutcomes()) == (1, {"failed": 1, "passed": 11})
    assert shop.metric("test_chat")["estimate"] == pytest.approx(11 / 12)
    shop.policy(lenient, {"metric": "test_chat", "max_failures": 1})
    assert shop.run(mode, plugins=["check"]).ret == 0


def test_a_soft_assert_in_a_conversation_that_crashes_is_not_lost_with_it(shop):
    pytest.importorskip("pytest_check")
    shop.suite(
        adapter="""
        import pytest_check
        @pytest.fixture
        def adapter(case):
            pytest_check.not_equal(case.id, "c00")
            return Bot()
        """
    )
    shop.cases("raise", *["fine"] * 11)
    shop.policy({"metric": "good", "max_failures": 1})
    assert shop.run(plugins=["check"]).ret == 1
    assert shop.run(f"--oloproof-resume={shop.result['run_id']}").ret == 1


def test_a_strict_xfail_is_met_by_a_failure_that_is_measured(shop):
    shop.cases("bad")
    shop.suite(prelude="pytestmark = pytest.mark.xfail(strict=True)")
    shop.policy({"metric": "good", "max_failures": 1})
    assert shop.run().ret == 0


def test_a_plugin_that_fails_the_session_also_blocks_a_gate_that_comes_later(shop, cli):  # noqa: F811
    failing = """
    import pytest
    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(session):
        yield
        session.testsfailed += 1
    """
    shop.write("conftest.py", failing)
    assert shop.run().ret == 1
    assert cli("gate latest --policy release.yaml").code == 1


def test_a_body_that_returns_its_verdict_on_its_sessions_thread_does_not_pass(shop):
    shop.suite(marker="parallel_fixtures=['adapter']", arguments="adapter", body="return False")
    run = shop.run("--oloproof-concurrency=2")
    assert (run.ret, "use assert, and not return" in run.text) == (1, True)


TWICE = """
from _pytest.runner import runtestprotocol

def pytest_runtest_protocol(item):
    runtestprotocol(item, log=False, nextitem=item.parent)
    item._initrequest()
"""


@pytest.mark.parametrize(
    "suite",
    [
        {"body": "once()"},
        {"adapter": "@pytest.fixture\ndef adapter(): once(); return Bot()", "arguments": "adapter"},
    ],
)
def test_a_failure_in_a_plugins_second_run_of_an_item_is_not_hidden_by_the_first(shop, suite):
    shop.cases("fine")
    shop.write("conftest.py", TWICE)
    shop.suite(prelude="runs = []\ndef once(): runs.append(1); 1 / (2 - len(runs))", **suite)
    shop.policy({"metric": "good", "max_failures": 0})
    run = shop.run()
    assert (run.ret, "ZeroDivisionError" in run.text) == (1, True)
