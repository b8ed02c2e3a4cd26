"""Whatever has no result is missing, whichever way it was lost."""

import pytest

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
    assert "next: fix the errors in 8 conversations" in run.text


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


UNDECIDED = "INSUFFICIENT_EVIDENCE"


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
    shop.policy(report_only=["conversation_completed"])
    assert shop.run().ret == 3
    assert shop.counts() == (20, 20)
    assert shop.metric("conversation_completed")["estimate"] == 0
