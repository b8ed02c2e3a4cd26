import gc
import json
import shlex
import signal
import sys
import xml.etree.ElementTree as ET

import pytest

from oloproof.privacy import mask_keys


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


def test_without_a_policy_pytests_rules_hold(shop):
    shop.cases("fine", "bad", "raise")
    run = shop.run(gate=False)
    run.assert_outcomes(passed=1, failed=1, errors=1)
    assert run.ret == 1
    assert shop.result["gate"] is None
    run.stdout.fnmatch_lines(["*in ask", "*RuntimeError: the backend is down"])
    run.stdout.fnmatch_lines(
        ["2 user*bad 1", "  assistant*wrong", "FAIL*good: answer does not contain 'right'"]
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


def test_fixtures(shop):
    shop.rows([{"id": "a", "turns": ["x", "y"], "expected": {"k": 1}, "group_id": "g", "tag": "t"}])
    shop.suite(
        arguments="case, conversation, output",
        adapter="""
        @pytest.fixture
        def adapter(case):
            return lambda text: {"answer": "right " + case.id, "mood": "calm", "usage": {"n": 1}}
        """,
        body="""
    assert (case.id, case.group_id) == ("a", "g")
    assert (case.expected, case.metadata) == ({"k": 1}, {"tag": "t"})
    assert [(t.index, t.asked) for t in conversation.turns] == [(1, "x"), (2, "y")]
    assert conversation.turns[0].extra == {"mood": "calm"}
    assert (conversation.declared_turns, conversation.truncated) == (2, False)
    assert output == {"answer": "right a", "mood": "calm", "usage": {"n": 1}}""",
    )
    shop.run(gate=False).assert_outcomes(passed=1)


@pytest.mark.parametrize("width", [1, 4])
def test_another_fixture_named_case_is_not_used(shop, width):
    shop.suite(
        prelude="@pytest.fixture\ndef case():\n    return 'a briefcase'",
        arguments="case",
        body="log('case', case.id)",
    )
    shop.run(f"--oloproof-concurrency={width}").assert_outcomes(passed=12)
    assert shop.calls("case") == [f"c{n:02}" for n in range(12)]


def test_each_item_has_the_location_that_pytest_would_give_it(shop):
    shop.write(
        "test_class.py",
        """
        import pytest
        class TestShop:
            @pytest.mark.oloproof([{"turns": [word]} for word in "ab"], evaluators=[])
            def test_it(self): pass
        @pytest.fixture
        def adapter(): return str.upper
        """,
    )
    items, _ = shop.pytester.inline_genitems(*shop.arguments([], False, ()))
    assert len(items) == 14
    for item in items:
        assert item.location == (item.path.name, *item.reportinfo()[1:])


def test_the_conversation_runs_whether_or_not_the_test_names_it(shop):
    shop.suite(arguments="")
    assert shop.run().ret == 0
    assert len(shop.calls()) == 24


def test_markers_on_classes_and_modules(shop):
    shop.write(
        "test_chat.py",
        """
        import pytest
        pytestmark = pytest.mark.oloproof("cases.jsonl", evaluators=["conversation_completed"])

        class TestBot:
            @pytest.fixture
            def adapter(self):
                return str.upper

            def test_loud(self, output):
                assert output["answer"].isupper()
        """,
    )
    shop.run("--oloproof-concurrency=3", gate=False).assert_outcomes(passed=12)
    assert shop.counts("test_loud") == (12, 0)


def test_parameters_name_systems_and_the_baseline_is_not_gated(shop):
    shop.suite(
        adapter="""
        @pytest.fixture(params=["baseline", "candidate"])
        def adapter(request):
            return lambda text: "right" if request.param == "candidate" else "wrong"
        """,
        body="assert conversation.turns[0].answer == 'right'",
    )
    shop.policy(
        {"id": "floor", "metric": "good", "min": 0.7}, {"metric": "good", "kind": "superiority"}
    )
    assert shop.run().ret == 0
    assert [d["system"] for d in shop.result["gate"]["decisions"]] == ["candidate"] * 2
    assert shop.metric(of="differences")["estimate"] == 1

    run = shop.run("--oloproof-baseline=candidate")
    assert run.ret == 1
    run.stdout.fnmatch_lines(["  got worse (12): c00 (good, test_chat), *"])


def test_several_parameters_join_and_a_lone_baseline_is_gated(shop):
    shop.cases(*["bad"] * 12)
    fixture = "@pytest.fixture(params={})\ndef {}(request):\n    return Bot()\n"
    shop.suite(adapter=fixture.format(["baseline"], "adapter"))
    assert shop.run().ret == 1
    shop.suite(
        adapter=fixture.format(["a", "b"], "adapter") + fixture.format([1], "x"), arguments="x"
    )
    shop.run()
    assert {m["system"] for m in shop.result["metrics"]} == {"a-1", "b-1"}


def test_a_stored_run_is_a_baseline(shop):
    shop.run()
    first = shop.result["run_id"]
    shop.suite(adapter="@pytest.fixture\ndef adapter():\n    return lambda text: 'wrong'")
    shop.policy({"metric": "good", "kind": "non_inferiority", "margin": 0.1})
    assert shop.run("--oloproof-baseline=latest").ret == 1
    assert shop.metric(of="differences")["baseline"] == f"{first}:default"

    shop.cases("edited", *["fine"] * 11)
    shop.suite()
    asked = len(shop.calls())
    run = shop.run(f"--oloproof-baseline={first}")
    assert run.ret == 4
    assert "the content of 1 case differs: c00" in run.text
    assert len(shop.calls()) == asked


def test_repeats_really_run_and_cluster_by_case(shop):
    shop.suite(marker="repeats=2")
    shop.policy({"metric": "good.pass^3", "min": 0.7})
    assert shop.run("--oloproof-repeats=3").ret == 0
    assert len(shop.calls()) == 72
    assert (shop.metric()["n_observed"], shop.metric()["n_clusters"]) == (36, 12)


def test_recorded_answers_need_no_adapter_and_can_be_the_baseline_of_a_replay(shop):
    chat = [("user", "hi"), ("assistant", "wrong")]
    shop.rows(
        {"id": n, "messages": [{"role": r, "content": f"{c} {n}"} for r, c in chat]}
        for n in range(12)
    )
    shop.suite(marker="recorded=True", adapter="")
    assert shop.run("--oloproof-concurrency=2").ret == 1
    assert shop.calls() == []
    shop.suite()
    shop.policy({"metric": "good", "kind": "superiority"})
    assert shop.run("--oloproof-baseline=latest").ret == 0


def test_mt_bench_runs_unchanged(shop, shared_data):
    (shop.path / "cases.jsonl").write_bytes((shared_data / "mtbench/question.jsonl").read_bytes())
    shop.suite(
        "['conversation_completed']",
        adapter="@pytest.fixture\ndef adapter():\n    return str.strip",
    )
    run = shop.run("-v", gate=False)
    run.assert_outcomes(passed=80)
    assert "test_chat[81]" in run.text


def test_any_item_order_gives_the_same_result(shop):
    shop.cases(*["fine", "bad", "fine", "raise"] * 5)
    shop.suite("[good, Contains(criterion='each', text='right', scope='turn')]")
    code, numbers = shop.run().ret, shop.numbers
    shop.write("conftest.py", "def pytest_collection_modifyitems(items):\n    items.reverse()")
    assert (shop.run().ret, shop.numbers) == (code, numbers)


@pytest.mark.parametrize("option", ["--collect-only", "--setup-plan", "--setup-only", "--fixtures"])
def test_dry_runs_call_nothing_and_decide_nothing(shop, option):
    run = shop.run(option)
    assert run.ret == 0
    assert "oloproof gate" not in run.text
    assert shop.calls() == []
    assert not (shop.path / ".oloproof").exists()
    assert not (shop.path / "result.json").exists()


@pytest.mark.processes
def test_an_unrelated_run_is_untouched(pytester):
    pytester.makepyfile(
        """
        import sys
        def test_nothing_is_loaded():
            assert not [m for m in sys.modules if m.partition(".")[0] in ("numpy", "oloproof")]
        """
    )
    runs = [
        pytester.runpytest_subprocess("-q", "-pno:randomly", *off)
        for off in ([], ["-pno:oloproof"])
    ]
    assert [run.ret for run in runs] == [0, 0]
    assert runs[0].outlines[:-1] == runs[1].outlines[:-1]
    assert not list(pytester.path.rglob("*oloproof*"))


@pytest.mark.processes
@pytest.mark.parametrize("has_ini", [True, False])
@pytest.mark.parametrize(
    "option", [["--oloproof-policy", "../release.yaml"], ["--oloproof-policy=../release.yaml"]]
)
def test_the_policy_option_works_from_a_subfolder(shop, monkeypatch, option, has_ini):
    if not has_ini:
        (shop.path / "tox.ini").unlink()
    (shop.path / "sub").mkdir()
    for name in ("test_chat.py", "cases.jsonl"):
        (shop.path / name).rename(shop.path / "sub" / name)
    monkeypatch.chdir(shop.path / "sub")
    command = [sys.executable, "-m", "pytest", "-pno:hypothesispytest", *option]
    assert shop.pytester.run(*command).outlines[-1].startswith("oloproof gate: ALLOW")


@pytest.mark.processes
def test_a_spaced_path_that_moves_the_root_is_refused(shop, tmp_path):
    policy = tmp_path / "release.yaml"
    policy.write_text(json.dumps({"rules": [{"metric": "good", "min": 0.5}]}))
    run = shop.pytester.run(sys.executable, "-m", "pytest", "--oloproof-policy", policy)
    assert run.ret == 4
    assert f"--oloproof-policy={policy}" in run.stderr.str()


def test_one_suite_of_a_file_can_be_gated_alone(shop):
    other = '@pytest.mark.oloproof("cases.jsonl", evaluators=[good])\ndef test_other():\n    pass'
    shop.suite(prelude=other)
    assert "several suites have" in shop.run().text
    assert shop.run("test_chat.py::test_chat").ret == 0
    assert shop.result["status"] == "complete"
    shop.policy(
        {"metric": "good", "suite": "test_other", "min": 0.1}, warn_on=["INSUFFICIENT_EVIDENCE"]
    )
    assert shop.run("test_chat.py::test_chat").ret == 3
    assert shop.decisions == [("INSUFFICIENT_EVIDENCE", "no_observations")]


@pytest.mark.processes
def test_reports_are_written(shop):
    shop.run("--oloproof-html=out/report.html", "--oloproof-markdown=out/report.md", apart=True)
    assert "ALLOW" in (shop.path / "out/report.html").read_text()
    assert "ALLOW" in (shop.path / "out/report.md").read_text()


def test_users_text_cannot_drive_the_terminal(shop):
    shop.rows([{"id": "a\x1b[2J", "turns": ["bad \x1b[31m\noloproof gate: ALLOW \ud800"]}])
    shop.suite(adapter="@pytest.fixture\ndef adapter():\n    return str.strip")
    run = shop.run(gate=False)
    assert run.ret == 1
    assert "\x1b" not in run.text
    assert not any(line.startswith("oloproof gate") for line in run.outlines)


def test_secrets_are_hidden_while_a_variable_is_being_removed(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-very-secret-1")
    monkeypatch.setenv("SHOP_REGION", "north")

    class Interrupted(str):
        def replace(self, old, new):
            if new == "[SHOP_API_KEY]":
                monkeypatch.delenv("SHOP_REGION")
            return Interrupted(super().replace(old, new))

    assert mask_keys(Interrupted("refused sk-very-secret-1")) == "refused [SHOP_API_KEY]"


def test_secrets_in_exceptions_reach_neither_the_output_nor_the_store(shop, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-very-secret-1")
    shop.suite(
        adapter="@pytest.fixture\ndef adapter():\n    raise OSError(os.environ['SHOP_API_KEY'])"
    )
    text = shop.run(gate=False).text
    assert "[SHOP_API_KEY]" in text
    stored = b"".join(path.read_bytes() for path in (shop.path / ".oloproof").iterdir())
    assert b"sk-very-secret-1" not in stored + text.encode()


def test_the_interpreter_is_left_as_it_was_found(shop, monkeypatch):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGVTALRM)]
        collector = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()
        return collector, handlers, sys.getswitchinterval(), sys.stdout, sys.stderr

    monkeypatch.setattr("oloproof.engine.threads.LARGE", 10)
    before = state()
    shop.suite(prelude="import gc", body="assert gc.isenabled() and gc.get_threshold()[0] > 10_000")
    assert shop.run("--oloproof-concurrency=400", "--oloproof-timeout=30").ret == 0
    assert state() == before
