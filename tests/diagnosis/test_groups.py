import json
import math
import random
import subprocess
import sys
from pathlib import Path

import pytest

import oloproof
from oloproof.diagnosis.groups import (
    Population,
    concentrations,
    fisher_upper,
    generalised,
    without_values,
)
from oloproof.evaluators import (
    NOT_APPLICABLE,
    Contains,
    ConversationJudge,
    PairwiseJudge,
    ToolCalled,
    Verdict,
    evaluator,
)
from oloproof.model.case import Case

pytestmark = pytest.mark.usefixtures("project")


class Shop:
    """Forgets the refund in German, crashes on gifts, and is curt about vouchers."""

    def __init__(self):
        self.said = []

    def ask(self, text):
        self.said.append(text)
        order = text.split()[-1]
        if "gift" in text:
            raise KeyError(order)
        names = ["lookup"] * (int(order) % 2) if "bitte" in text else ["refund"]
        return {
            "answer": "No." if "voucher" in text else f"Order {order} is done, thank you.",
            "tool_calls": [{"name": name, "arguments": {"order": order}} for name in names],
        }


def healthy():
    return lambda text: {
        "answer": f"Order {text.split()[-1]} is done, thank you.",
        "tool_calls": [{"name": "refund", "arguments": {"order": text.split()[-1]}}],
    }


def planted():
    rng = random.Random(0)
    for n in range(300):
        language = "de" if n < 60 else rng.choice(["en", "fr", "es"])
        word = "bitte" if n < 33 else "gift" if n % 50 == 49 and n > 60 else "please"
        first = "voucher" if n in (70, 140, 210) else word if word == "bitte" else "hello"
        yield {
            "id": f"c{n:03}",
            "turns": [f"{first} {n}", f"{word} {n}"],
            "metadata": {"language": language, "plan": rng.choice("abc"), "customer": n},
        }


CHECKS = [
    ToolCalled(name="refund"),
    Contains(criterion="thanks", text="thank you", scope="turn"),
]


def test_three_planted_causes_and_the_value_are_named_on_one_screen(cli):
    policy = {"rules": [{"metric": "tool_called", "min": 0.95}]}
    result = oloproof.evaluate(system=Shop, dataset=planted(), evaluators=CHECKS, policy=policy)
    summary = str(result)
    assert len(summary.splitlines()) <= 30
    cli("report latest --output report.md")
    for text in summary, Path("report.md").read_text(encoding="utf-8"):
        assert "41 conversations, 3 causes" in text
        assert "failed tool_called: refund was not called" in text
        assert "language=de: 33 of its 60 cases, against 0 of the other 235" in text
        assert "crashed on turn 2: KeyError at test_groups.py:" in text
        assert "failed thanks on turn 1: answer does not contain ..." in text
        assert text.count("concentrated") == 1
    assert [(g.criterion, g.turn, len(g.trials)) for g in result.failure_groups] == [
        ("tool_called", None, 33),
        (None, 2, 5),
        ("thanks", 1, 3),
    ]


def test_against_a_baseline_the_first_difference_is_given(cli):
    compared = oloproof.evaluate_comparison(
        candidate_system=Shop,
        baseline_system=healthy,
        dataset=[row for row in planted() if row["id"] in ("c001", "c070", "c099")],
        evaluators=CHECKS,
    )
    result = compared.comparison
    cli(f"report {result.run.id} --baseline {compared.baseline.run.id} --output report.json")
    groups = json.loads(Path("report.json").read_text())["failure_groups"]
    assert [(g["kind"], g["turn"], g["count"], g["case_ids"]) for g in groups] == [
        ("crashed", 2, 1, ["c099"]),
        ("failed", 1, 1, ["c070"]),
        ("failed", None, 1, ["c001"]),
    ]
    assert groups[1]["cause"] == "answer does not contain ..."
    found = {g["criterion"]: g["first_difference"] for g in groups}
    assert found["tool_called"] == {
        "turn": 1,
        "part": "tool calls",
        "candidate": 'lookup({"order": "1"})',
        "baseline": 'refund({"order": "1"})',
    }
    assert (found[None]["turn"], found[None]["candidate"]) == (2, "")
    assert 'first differs in turn 1\'s answer: "No.", where the baseline has "Order' in str(result)


def test_one_cause_on_many_turns_is_one_entry_and_hides_no_other():
    rows = [{"id": f"v{n}", "turns": ["hi 1"] * (n % 8) + ["voucher 1"]} for n in range(16)]
    rows.append({"id": "g", "turns": ["gift 1"]})
    result = oloproof.evaluate(system=Shop, dataset=rows, evaluators=CHECKS)
    assert len(result.failure_groups) == 9
    assert "16  failed thanks on turns 1, 2, 3, 4, 5 and 3 more" in str(result)
    assert "1  crashed on turn 1: KeyError" in str(result)


def test_a_judges_prose_makes_one_group_and_low_scores_count_under_a_rule():
    words = iter(["too curt", "it ignores the user", "rude", "unkind to a fault"])
    judge = ConversationJudge(
        criterion="kind",
        rubric_text="Be kind.",
        provider=lambda request: json.dumps({"pass": False, "rationale": next(words)}),
    )

    @evaluator(criterion="stars", score_range=(1, 5))
    def stars(subject):
        return Verdict(int(subject.input["turns"][0][-1]), rationale="so so")

    rows = [{"id": f"c{n}", "turns": [f"hi {n}"]} for n in (1, 2, 4, 5)]
    policy = {"rules": [{"metric": "stars", "min": 4}]}
    result = oloproof.evaluate(system=Shop, dataset=rows, evaluators=[judge, stars], policy=policy)
    assert [(g.kind, g.cause, list(g.case_ids)) for g in result.failure_groups] == [
        ("failed", "", ["c1", "c2", "c4", "c5"]),
        ("outside", "scored below 4", ["c1", "c2"]),
    ]


def test_a_pairwise_judges_losses_and_errors_are_causes(cli):
    def provider(request):
        shown = str(request)
        if "voucher 2" in shown:
            return "I cannot say."
        first_is_curt = shown.index("No.") < shown.index("is done")
        return json.dumps({"value": "second" if first_is_curt else "first", "rationale": "curt"})

    result = oloproof.evaluate_comparison(
        candidate_system=Shop,
        baseline_system=healthy,
        dataset=[{"id": f"c{n}", "turns": [f"voucher {n}"]} for n in range(3)],
        evaluators=[
            CHECKS[0],
            PairwiseJudge(criterion="nicer", rubric_text="r", provider=provider),
        ],
        policy={"rules": [{"metric": "nicer", "kind": "superiority"}]},
    ).comparison
    found = [(g.kind, g.criterion, list(g.case_ids)) for g in result.failure_groups]
    assert found == [("outside", "nicer", ["c0", "c1"]), ("missing", "nicer", ["c2"])]
    assert "nicer: the judge preferred the baseline" in str(result)
    assert "missing nicer" in cli("failures latest").out
    assert "nicer: worse than the baseline" in cli("inspect latest --case c0").out


def test_a_value_is_not_named_for_being_where_a_check_applies():
    @evaluator(criterion="refunds")
    def refunds(subject):
        return subject.metadata["n"] % 4 == 0 if subject.metadata["refund"] else NOT_APPLICABLE

    rows = [{"turns": [f"hi {n}"], "metadata": {"refund": n < 20, "n": n}} for n in range(80)]
    (group,) = oloproof.evaluate(system=Shop, dataset=rows, evaluators=[refunds]).failure_groups
    assert (len(group.trials), group.concentration) == (15, None)


@pytest.mark.parametrize(
    "reasons",
    [
        ["answer is 'Oslo', expected \"it's Lima\"", "answer is None, expected {'a': [1, 2]}"],
        ["refund was not called; called a, b", "refund was not called; called no tool"],
        ['only called pay({"a": 1})', 'only called pay({"a": "x)"}), pay({}) and 2 more'],
        ['pay({"a": "cu) was not called, b({}) was not called', "pay({}) was not called"],
        ['state.A1.paid is 0, expected 1, state.x is "y"', "state.b27.paid is null, expected true"],
        ['pay({"a": 1}) [error] came before any look', "pay({}) came before any look"],
        ["only called pay({}) [denied], pay({}) [pending]", 'only called pay({"a": 1})'],
        ["turn 3 took 1.25 s, over 1 s", "turn 12 took 9 s, over 0.5 s"],
        ["no order A-17 for jo@example.com", "no order 9f3c for al@example.org"],
        ["assert 'a' in 'b'\n + where x = 1", "assert 'the user didn't' in 'cut sho"],
    ],
)
def test_reasons_that_differ_only_in_their_values_are_one_cause(reasons):
    assert len({without_values(reason) for reason in reasons}) == 1


def test_a_bare_word_is_a_value_only_where_many_differ_in_it():
    few = [f"gave the wrong {what}" for what in ("date", "price", "name")]
    many = [f"no flight to {city}" for city in ("Oslo", "Lima", "Rome", "Bern", "Riga", "Kyiv")]
    assert generalised(few + many) == dict.fromkeys(many, "no flight to ...")
    assert without_values("the user's name isn't used") == "the user's name isn't used"


def test_fishers_test_agrees_with_counting():
    rng = random.Random(1)
    for _ in range(100):
        total = rng.choice([5, 40, 300, 1000])
        failed, having = rng.randrange(1, total), rng.randrange(1, total)
        least = failed * having // total + 1
        both = rng.randint(least, min(failed, having, least + 60))
        ways = (
            math.comb(having, k) * math.comb(total - having, failed - k)
            for k in range(both, failed + 1)
        )
        wanted = sum(ways) / math.comb(total, failed)
        assert fisher_upper(both, failed, having, total) == pytest.approx(wanted, rel=1e-8)


@pytest.mark.parametrize("cluster_size", [1, 6])
def test_failures_spread_at_random_seldom_have_a_value_named(cluster_size):
    """In a cluster, cases share their metadata and their fate, which would fool a test on cases."""
    rng = random.Random(cluster_size)
    clusters = [
        {f"k{key}": rng.randrange(2 + key) for key in range(10)} for _ in range(300 // cluster_size)
    ]
    population = Population(
        Case(id=f"{n}.{member}", input="", metadata=metadata, group_id=str(n))
        for n, metadata in enumerate(clusters)
        for member in range(cluster_size)
    )

    def failing(share):
        chosen = [n for n in range(len(clusters)) if rng.random() < share]
        return population, {f"{n}.{member}" for n in chosen for member in range(cluster_size)}

    runs = [concentrations({"a": failing(0.15), "b": failing(0.3)}) for _ in range(200)]
    assert sum(map(bool, runs)) <= 0.05 * len(runs)


def test_a_tag_that_varies_within_clusters_is_still_found():
    cases = [
        Case(id=f"{n}{tag}", input="", metadata={"tags": ["all", tag]}, group_id=str(n))
        for n in range(40)
        for tag in "ab"
    ]
    (found,) = concentrations({0: (Population(cases), {f"{n}b" for n in range(30)})}).values()
    assert (found.key, found.value, found.failing, found.total) == ("tags", "b", 30, 40)


def test_grouping_loads_no_heavy_library():
    code = "import sys, oloproof.diagnosis.groups; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy", "statsmodels", "numpy", "pandas"} & set(loaded)
