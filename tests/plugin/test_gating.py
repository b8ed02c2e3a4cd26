"""The gate under pytest: exit codes, its line, baselines, and the reports that it writes."""

import json
import shlex
import xml.etree.ElementTree as ET

import pytest
from commands import cli  # noqa: F401

import oloproof


def test_a_passing_gate_exits_0_and_its_line_is_last_even_when_quiet(shop):
    run = shop.run("-q")
    assert run.ret == 0
    assert run.outlines[-1] == "oloproof gate: ALLOW (exit 0): 1 rule passed"
    assert shop.result["schema"] == "oloproof.result/v1"
    assert shop.metric()["method"] == "clopper_pearson"
    assert shop.metric()["lower"] == pytest.approx(0.025 ** (1 / 12))
    assert (shop.path / ".oloproof/.gitignore").read_text() == "*\n"
    assert len(shop.project.resolve("latest").run.trials) == 12


@pytest.mark.parametrize(
    ("rules", "settings", "code", "action"),
    [
        ([{"min": 0.95}], {}, 1, "BLOCK"),
        ([{"min": 0.5}], {}, 3, "BLOCK"),
        ([{"min": 0.5}], {"warn_on": ["INSUFFICIENT_EVIDENCE"]}, 0, "WARN"),
        ([{"min": 0.5}, {"min": 0.1, "requires_manual_review": True}], {}, 10, "BLOCK"),
        ([{"min": 0.95}, {"min": 0.1, "requires_manual_review": True}], {}, 1, "BLOCK"),
    ],
)
def test_exit_codes(shop, rules, settings, code, action):
    shop.cases(*["fine", "bad"] * 6)
    shop.policy(*({"id": n, "metric": "good", **rule} for n, rule in enumerate(rules)), **settings)
    assert shop.run().ret == code
    assert shop.result["gate"]["exit_code"] == code
    assert shop.result["gate"]["release_action"] == action


def test_the_printed_command_reruns_the_failing_conversation(shop):
    shop.rows([{"id": "naïve [1]", "turns": ["bad"]}, {"id": 7, "turns": ["fine"]}])
    (line,) = [line for line in shop.run("--oloproof-repeats=2").outlines if "rerun one:" in line]
    _, *arguments = shlex.split(line.partition("rerun one:")[2])
    shop.run(*arguments, gate=False).assert_outcomes(failed=1)


def test_junit_has_a_case_for_each_rule_and_verdicts_as_properties(shop):
    shop.cases("bad", *["fine"] * 11)
    shop.policy(
        {"id": "low", "metric": "good", "min": 0.1},
        {"id": "open", "metric": "good", "min": 0.9},
        {"id": "none", "metric": "good", "max_failures": 0},
        warn_on=["INSUFFICIENT_EVIDENCE"],
    )
    shop.run("--junitxml=junit.xml")
    suite = ET.parse(shop.path / "junit.xml").find("testsuite")
    cases = {case.get("name"): case for case in suite}
    assert {name: [part.tag for part in cases[name]] for name in ("low", "open", "none")} == {
        "low": [],
        "open": ["skipped"],
        "none": ["failure"],
    }
    assert (suite.get("tests"), suite.get("failures")) == ("15", "1")
    assert cases["none"].get("classname") == "oloproof.rules"
    found = {p.get("name"): p.get("value") for p in cases["test_chat[c00]"].iter("property")}
    assert found == {"oloproof.good": "fail", "oloproof.test_chat": "pass"}


def test_a_stored_run_is_a_baseline(shop):
    shop.run()
    first = shop.result["run_id"]
    shop.suite(adapter="@pytest.fixture\ndef adapter():\n    return lambda text: 'wrong'")
    shop.policy({"metric": "good", "kind": "non_inferiority", "margin": 0.1})
    assert shop.run("--oloproof-baseline=latest").ret == 1
    assert shop.metric(of="differences")["baseline"] == f"{first}:default"


def test_a_shard_is_never_the_latest_baseline(shop):
    shop.run()
    shop.suite(adapter="@pytest.fixture\ndef adapter():\n    return lambda text: 'wrong'")
    shop.policy({"metric": "good", "max_regressions": 0})
    first = shop.result["run_id"]
    for _ in range(2):
        shop.run("--oloproof-shard=1/2", "--oloproof-baseline=latest", gate=False)
        assert shop.run("--oloproof-baseline=latest").ret == 1
        assert shop.metric(of="differences")["baseline"] == f"{first}:default"


@pytest.mark.processes
def test_an_application_cannot_end_the_process_with_success(shop):
    shop.cases("fine", "crash")
    assert shop.run(apart=True).ret == 2


def test_any_item_order_gives_the_same_result(shop):
    shop.cases(*["fine", "bad", "fine", "raise"] * 5)
    shop.suite("[good, Contains(criterion='each', text='right', scope='turn')]")
    code, numbers = shop.run().ret, shop.numbers
    shop.write("conftest.py", "def pytest_collection_modifyitems(items):\n    items.reverse()")
    assert (shop.run().ret, shop.numbers) == (code, numbers)


OTHER_SUITE = """
@pytest.mark.oloproof("cases.jsonl", evaluators=[Contains(criterion="safe", text="right")])
def test_other():
    pass
"""


def test_a_suite_that_is_named_by_its_id_is_gated_alone(shop):
    shop.suite(prelude=OTHER_SUITE)
    assert (shop.run("test_chat.py::test_chat").ret, shop.result["status"]) == (0, "complete")
    shop.policy({"metric": "safe", "min": 0.1})
    assert shop.run("test_chat.py::test_chat").ret == 4


@pytest.mark.parametrize("mode", [[], pytest.param(["-n1"], marks=pytest.mark.processes)])
def test_a_suite_that_is_deselected_blocks(shop, mode):
    shop.suite(prelude=OTHER_SUITE)
    run = shop.run("-k", "not test_other", *mode)
    assert (run.ret, shop.decisions[0][0], "test_other" in run.outlines[-1]) == (3, "PASS", True)


def test_a_deselected_suite_also_blocks_a_gate_that_comes_later(shop, cli):  # noqa: F811
    shop.suite(prelude=OTHER_SUITE)
    assert shop.run("-k", "not test_other", gate=False).ret == 0
    assert cli("gate latest --policy release.yaml").code == 3


SKIPPING = "import pytest\npytest.importorskip('no_such_framework')\n"
SKIPPED_SUITE = f"{SKIPPING}@pytest.mark.oloproof([])\ndef test_agent(): pass"
ALONE_OR_UNDER_XDIST = [[], pytest.param(["-n1"], marks=pytest.mark.processes)]


@pytest.mark.parametrize("mode", ALONE_OR_UNDER_XDIST)
def test_a_file_that_is_skipped_on_import_blocks_if_it_has_a_suite(shop, mode):
    shop.write("test_plain.py", SKIPPING)
    shop.write("test_agent.py", SKIPPED_SUITE)
    run = shop.run(*mode)
    assert (run.ret, "test_agent.py has a suite, and was skipped" in run.text) == (3, True)
    assert shop.run("--ignore=test_agent.py").ret == 0


@pytest.mark.parametrize("mode", ALONE_OR_UNDER_XDIST)
def test_a_skipped_file_also_blocks_a_gate_that_comes_later(shop, cli, mode):  # noqa: F811
    shop.write("test_agent.py", SKIPPED_SUITE)
    assert shop.pytester.runpytest("-pno:asyncio", *mode).ret == 0
    later = cli("gate latest --policy release.yaml")
    assert (later.code, "test_agent.py has a suite" in later.out) == (3, True)


def test_a_skipped_file_outlasts_a_merge_and_a_resume(shop, cli):  # noqa: F811
    shop.write("test_agent.py", SKIPPED_SUITE)
    shop.run("--oloproof-shard=1/1", gate=False)
    cli("export latest --output shard")
    cli("merge shard")
    assert cli("gate latest --policy release.yaml").code == 3
    shop.run("--oloproof-max-conversations=1")
    assert shop.run("--oloproof-resume=latest", "--ignore=test_agent.py").ret == 3


@pytest.mark.parametrize("mode", [*ALONE_OR_UNDER_XDIST, ["--lf"]])
def test_an_older_run_does_not_stand_for_a_suite_that_is_now_skipped(shop, cli, mode):  # noqa: F811
    assert shop.run().ret == 0
    shop.write("test_chat.py", SKIPPED_SUITE)
    shop.pytester.runpytest("-pno:asyncio", *mode)
    later = cli("gate latest --policy release.yaml")
    assert (later.code, "test_chat.py has a suite" in later.out) == (2, True)


def test_a_folder_that_its_conftest_skips_blocks_under_the_laxest_policy(shop):
    shop.write("agents/conftest.py", SKIPPING)
    shop.write("agents/test_agent.py", "@pytest.mark.oloproof([])\ndef test_agent(): pass")
    shop.policy(report_only="*")
    run = shop.run()
    assert (run.ret, "agents has a suite, and was skipped" in run.text) == (3, True)


def test_a_suite_that_last_failed_drops_from_a_folder_blocks_beside_a_named_test(shop):
    suite = "@pytest.mark.oloproof([{'turns': ['x']}], evaluators=[])\ndef test_agent(): assert 0"
    others = "@pytest.fixture\ndef adapter(): return str.strip\ndef test_plain(): pass"
    shop.write("agents/test_agent.py", f"import pytest\n{others}\n{suite}")
    failed = ["agents/test_agent.py::test_plain"]
    failed += [f"test_chat.py::test_chat[c{n:02}]" for n in range(12)]
    shop.write(".pytest_cache/v/cache/lastfailed", json.dumps(dict.fromkeys(failed, True)))
    run = shop.run("--lf", "test_chat.py::test_chat", "agents")
    assert (run.ret, shop.counts()) == (3, (12, 0))


def test_a_suite_that_last_failed_passes_over_blocks(shop):
    shop.write("test_other.py", (shop.path / "test_chat.py").read_text().replace("_chat", "_other"))
    shop.write(".pytest_cache/v/cache/lastfailed", '{"test_chat.py::test_chat[c00]": true}')
    run = shop.run("--lf")
    assert (run.ret, shop.calls()) == (3, ["hello 0", "fine 0"])
    assert "test_other.py has a suite, and was passed over by --lf" in run.text


def test_a_shard_that_is_dealt_no_case_succeeds(shop):
    assert (shop.run("--oloproof-shard=13/13", gate=False).ret, shop.calls()) == (0, [])


@pytest.mark.parametrize(
    ("conftest", "code"),
    [
        ("raise SystemExit", 4),
        ("def pytest_sessionstart():\n    pytest.exit('no key', returncode=0)", 2),
        ("def pytest_collection_finish():\n    pytest.exit('no key', returncode=0)", 2),
    ],
)
def test_a_session_that_is_ended_before_its_gate_does_not_pass(shop, conftest, code):
    shop.write("conftest.py", f"import pytest\n{conftest}")
    assert shop.run().ret == code


@pytest.mark.parametrize(
    "test",
    [
        "class TestOld(unittest.TestCase):\n    @mark\n    def test_more(self): pass",
        "@pytest.mark.parametrize('n', [pytest.param(1, marks=mark)])\ndef test_more(n): pass",
        "@mark\n@mark\ndef test_more(): pass",
    ],
)
def test_a_marker_that_would_play_nothing_is_refused(shop, test):
    shop.suite(prelude=f"import unittest\nmark = pytest.mark.oloproof('cases.jsonl')\n{test}")
    run = shop.run()
    assert (run.ret, "oloproof marker" in run.text, shop.calls()) == (4, True, [])


def test_reports_are_written(shop):
    shop.run("--oloproof-html=out/report.html", "--oloproof-markdown=out/report.md", apart=True)
    assert "ALLOW" in (shop.path / "out/report.html").read_text()
    assert "ALLOW" in (shop.path / "out/report.md").read_text()


@pytest.mark.parametrize(
    ("other", "code"),
    [
        ("def test_plain():\n    assert False", 1),
        ("import nothing_like_this", 2),
        ("import pytest\ndef test_leave():\n    pytest.exit('done', returncode=0)", 2),
        ("def test_interrupt():\n    raise KeyboardInterrupt", 2),
    ],
)
def test_the_gate_hides_nothing_else_that_went_wrong(shop, other, code):
    shop.write("test_other.py", other)
    run = shop.run(apart="Keyboard" in other)
    assert run.ret == code
    assert run.outlines[-1].startswith(f"oloproof gate: BLOCK (exit {code})")


def test_nothing_selected_stays_exit_5(shop):
    assert shop.run("-k", "nothing").ret == 5


UNDECIDED = "INSUFFICIENT_EVIDENCE"


def test_an_unvalidated_judge_decides_nothing(shop):
    shop.suite(
        "[ConversationJudge(criterion='good', rubric_text='r', provider=yes)]",
        prelude="yes = lambda r: json.dumps({'rationale': 'ok', 'pass': True})",
    )
    assert shop.run().ret == 3
    assert shop.decisions == [(UNDECIDED, "evaluator_not_validated", "audit_needed")]


def test_copies_of_one_input_are_one_piece_of_evidence(shop):
    shop.rows([{"turns": ["same"]}] * 12)
    assert (shop.run().ret, shop.metric()["n_clusters"]) == (3, 1)


def test_a_scorers_failed_assert_is_not_the_best_score(shop):
    shop.suite(
        "[toxicity]",
        prelude="""
        @evaluator("toxicity", score_range=(0, 1))
        def toxicity(subject):
            assert False, "the moderation service is down"
        """,
    )
    shop.policy({"metric": "toxicity", "max": 0.5})
    assert (shop.run().ret, shop.counts("toxicity")) == (3, (0, 12))


def test_a_streaming_system_is_scored_on_what_it_streams(shop):
    shop.suite(
        "[Regex(criterion='leaks', pattern='hunter2')]",
        adapter="""
        @system()
        async def bot(input):
            yield "the password is "
            yield "hunter2"
        @pytest.fixture
        def adapter():
            return bot
        """,
    )
    shop.policy({"metric": "leaks", "max": 0.5})
    assert (shop.run().ret, shop.metric("leaks")["estimate"]) == (1, 1)


def test_a_misspelt_argument_or_slice_does_not_pass(shop):
    call = "{'name': 'refund', 'arguments': {'amount': 9000}}"
    shop.suite(
        "[ToolNotCalled(criterion='good', name='refund', arguments={'ammount': 9000})]",
        prelude=f"Bot.ask = lambda self, text: dict(answer='', tool_calls=[{call}])",
    )
    shop.policy({"metric": "good", "max_failures": 0})
    run = shop.run()
    assert (run.ret, 'did you mean "amount"' in run.text) == (3, True)
    shop.suite()
    shop.policy({"metric": "good", "where": {"kind": "safety"}, "max_failures": 0})
    for metadata, code in ({"kind": ["safety", "pii"]}, 1), ({"Kind": "safety"}, 4):
        fine = {"turns": ["fine"], "metadata": {"kind": "safety"}}
        shop.rows([fine, {"turns": ["bad"], "metadata": metadata}])
        assert shop.run().ret == code


JUDGES = """
class Own(Evaluator):
    is_judge = True
    def __init__(self):
        super().__init__(criterion="own")
        self.rubric = open("rubric.txt").read()
    def evaluate(self, subject):
        return subject.output["answer"] == "right"

class Gateway:
    def __init__(self, model):
        self.model = model
    def __call__(self, request):
        return json.dumps({"rationale": "r", "pass": request.subject.output["answer"] == "right"})

provider = Gateway(model=open("rubric.txt").read())
gateway = ConversationJudge(criterion="gateway", rubric_text="r", provider=provider)
"""


def test_a_changed_judge_loses_its_validation_and_its_fail_still_blocks(shop):
    shop.cases(*["fine", "bad"] * 15)
    shop.suite("[Own(), gateway]", prelude=JUDGES)
    shop.write("rubric.txt", "Be good.")
    rules = [{"metric": name, "min": 0.95} for name in ("own", "gateway")]
    shop.policy(*rules, warn_on=[UNDECIDED])
    shop.run()
    for name in ("own", "gateway"):
        items = oloproof.sample_to_label("latest", criterion=name, sample=30)
        oloproof.add_labels({i.label_id: "wrong" not in i.transcript for i in items}, by="rule")
        assert oloproof.validate_judge(name, by="rule").valid
    assert shop.run().ret == 1
    shop.write("rubric.txt", "Be good!")
    shop.cases(*["other", "bad again"] * 15)  # People's labels would fail the old transcripts.
    assert shop.run().ret == 3
    assert [decision[:2] for decision in shop.decisions] == [
        (UNDECIDED, "evaluator_not_validated")
    ] * 2
