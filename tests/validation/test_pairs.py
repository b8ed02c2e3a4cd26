"""People's blind labels on pairs, and the pairwise judge that they validate."""

import json
import re

import pytest

import oloproof
from oloproof.evaluators import PairwiseJudge

BETTER = {"rules": [{"metric": "better", "kind": "superiority"}]}
LENGTHS = [(9, 1)] * 30 + [(1, 9)] * 10 + [(5, 5)] * 5


def longer(first, second):
    return "A" if len(first) > len(second) else "B" if len(second) > len(first) else "tie"


def compare(rubric="Prefer the longer answer.", choose=longer, policy=BETTER):
    def provider(request):
        pair = request.subject
        chosen = choose(pair.first.output["answer"], pair.second.output["answer"])
        return json.dumps(
            {"rationale": "", "value": {"A": "first", "B": "second"}.get(chosen, "tie")}
        )

    def system(side):
        return lambda: lambda text: "x" * LENGTHS[int(text)][side]

    return oloproof.evaluate_comparison(
        candidate_system=system(0),
        baseline_system=system(1),
        dataset=[{"id": f"c{n}", "input": {"turns": [str(n)]}} for n in range(len(LENGTHS))],
        evaluators=[PairwiseJudge(criterion="better", rubric_text=rubric, provider=provider)],
        policy=policy,
    ).comparison


def answers(item):
    return re.findall(r"assistant +(x+)", item.transcript)


def label(result):
    items = oloproof.sample_to_label(result.run.id, criterion="better", sample=45)
    oloproof.add_labels({item.label_id: longer(*answers(item)) for item in items}, by="model")
    return items


def test_pairs_are_shown_unnamed_in_random_order_and_ties_are_not_counted():
    result = compare()
    assert result.decisions[0].reasons == ("evaluator_not_validated",)
    items = label(result)
    assert not any(re.search("candidate|baseline", item.transcript) for item in items)
    wins = [longer(*answers(item)) for item in items if int(item.case.id[1:]) < 30]
    assert 8 <= wins.count("A") <= 22
    with pytest.raises(oloproof.OloproofError, match="give A or B or tie"):
        oloproof.add_labels({items[0].label_id: "candidate"}, by="model")
    found = oloproof.validate_judge("better", by="model", keep=True)
    assert (found.valid, found.table) == (True, ((30, 0), (0, 10)))
    (decision,) = compare().decisions
    assert (decision.state, decision.adjusted.n_labels) == ("PASS", 40)
    assert 0 < decision.adjusted.lower < decision.measured.interval.lower
    (trust,) = compare("Prefer the fuller answer.").judges
    assert (trust.agreement.estimate, 20 < trust.n_labels < 40) == (1, True)


def test_a_judge_that_only_ties_cannot_be_validated():
    label(compare(choose=lambda first, second: "A"))
    found = oloproof.validate_judge("better", by="model")
    assert (found.valid, found.n_labels) == (False, 0)
    assert "no labelled pair was decided" in found.metrics[0].problems[0]


def wavers_on(length):
    """Picks the answer of that length when it comes first, and otherwise calls a tie."""
    return lambda first, second: "A" if len(first) == length else "tie"


@pytest.mark.parametrize("kind", ["non_inferiority", "equivalence"])
@pytest.mark.parametrize(
    ("choose", "missing", "lowest"),
    [
        (lambda first, second: "tie", 0, -0.1),
        (lambda first, second: "A", 40, -1),
        (wavers_on(9), 40, -0.4),
    ],
    ids=["ties", "picks the first", "wavers between a win and a tie"],
)
def test_two_orders_that_disagree_are_missing_and_no_tie(kind, choose, missing, lowest):
    rule = {"metric": "better", "kind": kind, "margin": 0.2}
    policy = {"rules": [rule], "require_validated_evaluators": False}
    (decision,) = compare(choose=choose, policy=policy).decisions
    found = decision.measured
    assert (found.n_missing, found.preferences.order_mattered) == (missing, missing)
    assert (found.preferences.ties, decision.blocks) == (45 - missing, missing > 0)
    assert found.interval.lower == pytest.approx(lowest, abs=0.05)
