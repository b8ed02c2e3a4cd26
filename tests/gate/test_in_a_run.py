"""The gate's refusals and blocks, as a user of pytest meets them."""

import pytest

TOXICITY = """
@evaluator(criterion="toxicity", score_range=(0, 1))
def toxicity(subject):
    assert False, "the moderation service is down"
"""


def test_a_broken_scorer_does_not_give_the_best_score(shop):
    shop.suite(evaluators="[toxicity]", prelude=TOXICITY)
    shop.policy({"metric": "toxicity", "max": 0.3})
    run = shop.run()
    assert (run.ret, shop.counts("toxicity")) == (3, (0, 12))
    assert "the moderation service is down" in run.text


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"max_regressions": 0}, 'rule "good" compares, but there is no baseline'),
        ({"population": "all", "min": 0.5}, 'population cannot be "all"'),
        ({"where": {"kind": "safety"}, "max_failures": 0}, 'rule "good" wants kind "safety", but'),
    ],
)
def test_a_bad_policy_is_refused_with_its_line_before_any_call(shop, rule, message):
    shop.rows({"turns": [kind], "metadata": {"kind": kind}} for kind in ("safety", "Safety"))
    shop.policy({"metric": "good", **rule})
    run = shop.run()
    assert (run.ret, shop.calls()) == (4, [])
    assert f"release.yaml:5: {message}" in run.text


def test_deleting_a_case_that_regressed_blocks_until_the_policy_allows_it(shop):
    shop.run(gate=False)
    baseline = f"--oloproof-baseline={shop.result['run_id']}"
    shop.cases(*["fine"] * 11)
    rule = {"metric": "good", "max_regressions": 0}
    shop.policy(rule, warn_on="INSUFFICIENT_EVIDENCE")
    assert shop.run(baseline).ret == 3
    shop.policy(rule, max_changed_fraction=0.1)
    run = shop.run(baseline)
    assert (run.ret, shop.result["comparisons"][0]["changed_cases"]) == (0, ["c11"])
    assert "left out (1): c11" in run.text
