"""Each of these has turned a gate green in some tool."""

import pytest

import oloproof

UNDECIDED = "INSUFFICIENT_EVIDENCE"
CONCURRENCY = pytest.mark.parametrize(
    "mode", ["--oloproof-concurrency=1", "--oloproof-concurrency=4"]
)


@CONCURRENCY
@pytest.mark.parametrize("word", ["raise", "sys.exit"])
def test_errored_cases_stay_in_the_bound(shop, word, mode):
    shop.cases(*["fine"] * 12, *[word] * 8)
    run = shop.run(mode)
    assert run.ret == 3
    assert shop.counts() == (12, 8)
    assert shop.metric()["estimate"] == 1
    assert shop.metric()["lower"] == pytest.approx(0.3605, abs=1e-4)
    assert "next: fix the errors behind 8 missing values" in run.text


@CONCURRENCY
@pytest.mark.parametrize(
    "fault", ["raise OSError('no route')", "sys.exit(0)", "pytest.exit('x', 0)"]
)
def test_a_failed_set_up_is_missing_and_spares_the_next_case(shop, fault, mode):
    shop.suite(
        adapter=f"""
        @pytest.fixture
        def adapter(case):
            if case.id in ("c00", "c05"):
                {fault}
            yield Bot()
        """,
        body="log('body')",
    )
    assert shop.run(mode).ret == 3
    assert shop.counts() == (10, 2)
    assert len(shop.calls("body")) == 10


@CONCURRENCY
def test_a_failed_set_up_of_a_wide_adapter_is_missing_for_every_case(shop, mode):
    shop.suite(adapter="@pytest.fixture(scope='module')\ndef adapter():\n    sys.exit(0)")
    run = shop.run(mode)
    assert (run.ret, run.parseoutcomes()) == (3, {"missing": 12})


@CONCURRENCY
def test_a_teardown_error_is_an_ordinary_failure_and_keeps_the_result(shop, mode):
    shop.suite(
        adapter="@pytest.fixture\ndef adapter(case):\n    yield Bot()\n    assert case.id != 'c03'"
    )
    assert shop.run(mode).ret == 1
    assert shop.counts() == (12, 0)


@pytest.mark.parametrize(
    "selection",
    [
        ["-k", "c0"],
        [f"test_chat.py::test_chat[c0{n}]" for n in range(10)],
        ["--deselect=test_chat.py::test_chat[c1"],
    ],
)
@pytest.mark.parametrize("warn_on", [[], [UNDECIDED]])
def test_selecting_the_good_cases_leaves_the_rest_missing(shop, selection, warn_on):
    shop.cases(*["fine"] * 10, *["bad"] * 10)
    shop.policy({"metric": "good", "min": 0.8}, warn_on=warn_on)
    assert shop.run(*selection).ret == 3
    assert shop.counts() == (10, 10)
    assert "missing_could_change_outcome" in shop.decisions[0]
    assert shop.result["status"] == "partial"


@CONCURRENCY
@pytest.mark.parametrize("where", ["mark", "adapter", "body"])
def test_skipped_cases_are_missing(shop, where, mode):
    shop.cases(*["fine"] * 12, *["bad"] * 8)
    skip = "case.id >= 'c12' and pytest.skip()"
    if where == "mark":
        mark = "item.name >= 'test_chat[c12' and item.add_marker('skip')"
        shop.write("conftest.py", f"def pytest_itemcollected(item):\n    {mark}")
    elif where == "adapter":
        shop.suite(adapter=f"@pytest.fixture\ndef adapter(case):\n    {skip}\n    return Bot()")
    else:
        shop.suite(arguments="case", body=skip)
    run = shop.run(mode)
    assert (run.ret, shop.counts()) == (3, (12, 8))
    assert run.parseoutcomes() == {"passed": 12, "skipped": 8}
    assert len(shop.calls()) == (40 if where == "body" else 24)


def test_stopping_at_the_first_failure_leaves_the_rest_missing(shop):
    shop.cases(*["fine"] * 20)
    shop.suite(arguments="case", body="assert case.id != 'c12'")
    assert shop.run("-x").ret == 1
    assert shop.counts() == (13, 7)
    assert shop.result["status"] == "incomplete"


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


def test_a_failed_assert_is_ordinary_unless_a_rule_measures_it(shop):
    shop.suite(arguments="case", body="assert case.id != 'c03'")
    run = shop.run()
    assert (run.ret, shop.decisions[0][0]) == (1, "PASS")
    assert shop.result["gate"]["blockers"] == ["1 ordinary test failure"]
    run.stdout.fnmatch_lines(["*Captured conversation call*", "1 user*hello 3"])
    shop.policy({"metric": "test_chat", "max_failures": 1})
    assert shop.run().ret == 0


def test_a_body_that_breaks_is_missing_and_not_a_pass(shop):
    shop.suite(body="1 / 0")
    shop.policy({"metric": "test_chat", "max_failures": 1})
    assert shop.run().ret == 3
    assert shop.counts("test_chat") == (0, 12)


def test_nothing_selected_stays_exit_5(shop):
    assert shop.run("-k", "nothing").ret == 5


def test_a_policy_with_no_suite_is_refused(shop):
    shop.write("test_chat.py", "def test_plain():\n    pass")
    run = shop.run()
    assert run.ret == 4
    assert "no test marked" in run.text


def test_an_empty_policy_option_is_refused(shop):
    assert shop.run("--oloproof-policy=", gate=False).ret == 4


def test_a_stale_result_does_not_outlive_a_run_that_stops_early(shop):
    assert shop.run().ret == 0
    shop.policy({"metric": "god", "min": 0.5})
    run = shop.run()
    assert run.ret == 4
    assert 'release.yaml:4: rule "god" names metric "god"; did you mean "good"?' in run.text
    assert not (shop.path / "result.json").exists()
    assert len(shop.calls()) == 24


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"turns": ["a"], "expcted": 1}', 'did you mean "expected"'),
        ('{"turns": ["a"], "id": 1, "id": 2}', "id"),
        ('{"turns": ["a"]', "JSON"),
    ],
)
def test_a_bad_row_stops_the_run_with_its_line(shop, row, message):
    shop.write("cases.jsonl", '{"turns": ["fine"]}\n' + row)
    run = shop.run("--continue-on-collection-errors")
    assert run.ret == 2
    assert "cases.jsonl:2" in run.outlines[-1]
    assert message in run.outlines[-1]
    assert "Traceback" not in run.text
    assert shop.calls() == []


@pytest.mark.parametrize(
    "evaluator",
    [
        "ExactMatch(criterion='good', field='answer')",
        "Contains(criterion='good', expected_field='answer')",
        "evaluator('good', score_range=(0, 1))(lambda s: float('nan'))",
        "evaluator('good', score_range=(0, 1))(lambda s: 7)",
        "evaluator('good')(lambda s: None)",
        "evaluator('good')(lambda s: 'false')",
        "ConversationJudge(criterion='good', rubric_text='r', provider=lambda r: 'Looks fine!')",
        "ConversationJudge(criterion='good', rubric_text='r', provider=lambda r: '{}')",
    ],
)
def test_an_evaluator_with_no_usable_verdict_measures_nothing(shop, evaluator):
    shop.suite(f"[{evaluator}]")
    shop.policy(block_on=[], require_validated_evaluators=False)
    assert shop.run().ret == 3
    assert shop.counts() == (0, 12)
    assert shop.run(gate=False).ret == 1


def test_a_handoff_before_the_hard_turn_does_not_pay(shop):
    shop.cases(*["handoff"] * 20)
    turns = "Contains(criterion='good', text='right', scope='turn')"
    shop.suite(f"[{turns}, 'conversation_completed']", marker="stops_on=Handoff")
    assert shop.run().ret == 3
    assert shop.counts() == (20, 20)
    assert shop.metric("conversation_completed")["estimate"] == 0


def test_history_cannot_leak_between_cases(shop):
    shop.suite(adapter="@pytest.fixture(scope='session')\ndef adapter():\n    return Bot()")
    run = shop.run()
    assert run.ret == 4
    assert "carry history" in run.text
    assert shop.calls() == []

    shop.suite(adapter="BOT = Bot()\n@pytest.fixture\ndef adapter():\n    return BOT")
    assert "gave the same session twice" in shop.run().text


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


def test_an_unvalidated_judge_decides_nothing(shop):
    shop.suite(
        "[ConversationJudge(criterion='good', rubric_text='r', provider=yes)]",
        prelude="yes = lambda r: json.dumps({'rationale': 'ok', 'pass': True})",
    )
    assert shop.run().ret == 3
    assert shop.decisions == [(UNDECIDED, "evaluator_not_validated")]


def test_copies_are_called_out_beside_the_gate(shop):
    shop.rows([{"turns": ["same"]}] * 12)
    assert "12 cases have only 1 distinct input" in shop.run().text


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


def test_a_crash_blocks_where_the_assert_that_it_skipped_would(shop):
    safety = (
        '@pytest.mark.oloproof([{"turns": ["raise"]}], evaluators=[])\ndef test_safety(output):'
    )
    shop.suite(prelude=f"{safety}\n    assert 'hunter2' not in output['answer']")
    run = shop.run()
    assert (run.ret, shop.decisions[0][0]) == (3, "PASS")
    assert "the asserts of test_safety never ran" in run.outlines[-1]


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
    assert shop.run().ret == 3
    assert [decision[:2] for decision in shop.decisions] == [
        (UNDECIDED, "evaluator_not_validated")
    ] * 2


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
