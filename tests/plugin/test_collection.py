"""The marker, its fixtures and its systems, and the runs that the plugin leaves alone."""

import gc
import signal
import sys

import pytest

import oloproof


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


@pytest.mark.parametrize(
    ("arguments", "asked"), [("conversation, late", "24"), ("late, conversation", "22")]
)
def test_a_fixture_named_after_the_conversation_is_set_up_after_it(shop, arguments, asked):
    late = "@pytest.fixture\ndef late():\n    log('saw', open('calls.log').read().count('ask'))"
    shop.write("calls.log", "")
    shop.suite(prelude=late, arguments=arguments, body="assert len(conversation.turns) == 2")
    assert (shop.run().ret, shop.calls("saw")[-1]) == (0, asked)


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

    run = shop.run("--oloproof-baseline=candidate", "-v")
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


def test_the_interpreter_is_left_as_it_was_found(shop):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGVTALRM)]
        collector = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()
        return collector, handlers, sys.getswitchinterval(), sys.stdout, sys.stderr

    before = state()
    shop.suite(prelude="import gc", body="assert gc.isenabled() and gc.get_threshold()[0] > 10_000")
    assert shop.run("--oloproof-concurrency=400", "--oloproof-timeout=30").ret == 0
    assert state() == before


@pytest.mark.parametrize("who", ["evaluator", "body"])
def test_what_one_trial_changes_in_its_row_reaches_no_other(shop, who):
    shop.cases(*["fine"] * 4, expected={"words": ["right"]})
    shop.suite(
        "[ticked]"
        if who == "evaluator"
        else "[Contains(criterion='good', expected_field='words')]",
        adapter="""
        @evaluator("good")
        def ticked(subject):
            left = subject.expected["words"]
            if subject.output["answer"] in left:
                left.remove(subject.output["answer"])
            return not left
        @pytest.fixture(params=["baseline", "candidate"])
        def adapter(request):
            return lambda text: "right" if request.param == "baseline" else "no idea"
        """,
        arguments="case",
        body="case.expected['words'][:] = ['i']" if who == "body" else "pass",
    )
    shop.policy({"metric": "good", "max_failures": 0})
    assert (shop.run().ret, shop.metric(system="candidate")["estimate"]) == (1, 0)


def test_a_run_of_several_suites_or_systems_is_no_dataset_by_itself(shop):
    systems = "@pytest.fixture(params=['a', 'b'])\ndef adapter():\n    return Bot()"
    shop.suite(adapter=systems)
    shop.run()
    with pytest.raises(oloproof.OloproofError, match="as in latest:a"):
        oloproof.read_dataset("latest")
    shop.suite(prelude="@pytest.mark.oloproof('cases.jsonl')\ndef test_other(): pass")
    shop.run()
    with pytest.raises(oloproof.OloproofError, match="holds several suites"):
        oloproof.read_dataset("latest")
