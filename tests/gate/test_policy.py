from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pages import BLOCK
from staged import policy_of, refused

import oloproof
from oloproof.gate.policy import load_policy
from oloproof.model.codec import from_data, to_data
from oloproof.model.result import State

CLEAN = """\
version: 1
warn_on: [MANUAL_REVIEW]
allow_approximate_methods: true
rules:
  - {id: floor, metric: good, min: 0.8}
  - id: no-worse
    kind: non_inferiority
    metric: good
    margin: 0.05
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "p.yaml").write_bytes(text.encode(encoding))
        return load_policy(tmp_path / "p.yaml", "p.yaml")

    return load


def test_defaults(load):
    policy = load("rules: [{metric: good, min: 0.5}]")
    assert policy.block_on == {State.FAIL, State.INSUFFICIENT_EVIDENCE, State.MANUAL_REVIEW}
    assert (policy.confidence_level, policy.require_validated_evaluators) == (0.95, True)
    assert load(CLEAN).block_on == {State.FAIL, State.INSUFFICIENT_EVIDENCE}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN + "report_only:\n", "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace("0.8", '"80%"').replace("0.05", "5 %"), "utf-8"),
        (CLEAN.replace("rules", "Rules").replace("min:", "MIN:"), "utf-8"),
        (CLEAN.replace("non_inferiority", "Non-Inferiority").replace("true", "yes"), "utf-8"),
        (CLEAN.replace("[MANUAL_REVIEW]", "manual review"), "utf-8"),
    ],
)
def test_a_policy_as_people_type_it_means_the_same(load, text, encoding):
    assert load(text, encoding) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("min:", "mni:", 'p.yaml:5: a rule has unknown key "mni"'),
        (
            "warn_on",
            "warn_no",
            'p.yaml:2: the policy has unknown key "warn_no"; did you mean "warn_on"?',
        ),
        (
            "    margin: 0.05",
            "    margin: 0.05\n    margin: 0.5",
            'p.yaml:10: duplicate key "margin"',
        ),
        (
            "    margin: 0.05",
            "    margin: 0.05\n    Margin: 0.5",
            "p.yaml:10: a rule has duplicate key",
        ),
        ("    margin: 0.05", "", "needs a margin"),
        ("    margin: 0.05", "    margin: 0,05", "p.yaml:9: margin must be a number"),
        ("min: 0.8", "min: 0,8", 'unknown key "8"'),
        ("min: 0.8", "min: .nan", "must be a number"),
        ("min: 0.8", "min: true", "must be a number"),
        ("min: 0.8", "min: 0.8, max: 0.9", "has min and max"),
        (", min: 0.8", "", "tests nothing"),
        ("min: 0.8", "min: 0.8, margin: 0.1", "takes no margin"),
        ("min: 0.8", "min: 0.8, direction: lower", "takes no direction"),
        ("min: 0.8", "max_failures: 1.5", "is a count"),
        ("min: 0.8", "max_failures: 100%", "is a count"),
        ("min: 0.8", "max_regressions: -1", 'p.yaml:5: rule "floor": max_regressions is a count'),
        ("min: 0.8", "max_regressions: 0, margin: 0.1", "takes no margin"),
        ("min: 0.8", "min: 0.8, population: all", 'p.yaml:5: population cannot be "all"'),
        ("min: 0.8", "min: 0.8, stop_early: true", 'p.yaml:5: a rule has unknown key "stop_early"'),
        ("version: 1", "population: all", 'p.yaml:1: population cannot be "all"'),
        ("version: 1", "stop_early: 50", "p.yaml:1: stop_early must be true or false"),
        ("version: 1", "max_changed_fraction: 10", "p.yaml:1: max_changed_fraction must be from"),
        ("no-worse", "floor", "already used at p.yaml:5"),
        ("non_inferiority", "non_inferior", 'did you mean "non_inferiority"?'),
        ("MANUAL_REVIEW", "PASS", "warn_on cannot be"),
        ("version: 1", "version: 2", "upgrade"),
        ("version: 1", "confidence_level: 95", "did you mean 0.95"),
        ("version: 1", "block_on: [MANUAL_REVIEW]", "in both"),
        ("version: 1", "confidence_level: 0.05", "p.yaml:1: confidence_level must be from 0.5"),
        ("metric: good, min", "min", 'p.yaml:5: a rule needs a "metric"'),
        ("metric: good, min", "metric: [good], min", "p.yaml:5: metric must be a name"),
        ("min: 0.8", "min: 0.8, where: de", "p.yaml:5: where must map metadata keys"),
        ("version: 1", "block_on:", "has no value"),
        ("metric: good, min", "metric: *, min", 'write "*" in quotes'),
        ("version: 1", "report_only: {a: b}", "p.yaml:1: report_only must be a list"),
        ("true", "maybe", "true or false"),
        ("    kind", "\tkind", "p.yaml:7"),
        (CLEAN, "", "empty"),
        (CLEAN, "rules: []", "no rules"),
        (CLEAN, "- a", "must be a mapping"),
        (CLEAN, CLEAN + "---\n" + CLEAN, "not valid YAML"),
        pytest.param(CLEAN, "rules: " + "[" * 100, "nested deeper", id="deep"),
        pytest.param(CLEAN, "#" * 1_000_001, "the limit is", id="large"),
        (CLEAN, "rules: &a [*a]", "aliases"),
    ],
)
def test_refusals_name_the_line_and_the_fix(tmp_path, monkeypatch, old, new, message):
    monkeypatch.chdir(tmp_path)
    Path("p.yaml").write_bytes(CLEAN.replace(old, new).encode())
    with refused() as caught:
        oloproof.evaluate(system=None, dataset=[], evaluators=[], policy="p.yaml")
    assert message in str(caught.value)


def test_aliases_work_and_alias_bombs_are_refused(load):
    policy = load("rules:\n- &a {id: a, metric: good, min: 0.5}\n- {<<: *a, id: b}")
    assert [(rule.id, rule.limit) for rule in policy.rules] == [("a", 0.5), ("b", 0.5)]
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)]
    with refused("aliases"):
        load("\n".join(["a0: &a0 [x]", *levels]))


@given(
    st.integers(0, len(CLEAN)), st.integers(0, 9), st.text("-:[]{}&*!?,#|>%'\" \n\tx0", max_size=5)
)
def test_any_damage_gives_a_policy_with_rules_or_our_error(tmp_path_factory, at, cut, extra):
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(CLEAN[:at] + extra + CLEAN[at + cut :])
    try:
        assert load_policy(path).rules
    except oloproof.OloproofError as error:
        assert "damaged.yaml" in str(error)


def test_the_policies_in_the_manual_load(load):
    page = (Path(__file__).parents[2] / "docs/policy.md").read_text("utf-8")
    policies = [text for language, _, text in BLOCK.findall(page) if language == "yaml"]
    assert len(policies) > 3
    assert all(load(text).rules for text in policies)


def test_a_policy_survives_its_journey_to_a_worker():
    rule = {"max_regressions": 1, "where": {"a": [1.0, None, True]}, "population": "dataset"}
    policy = policy_of(
        rule, stop_early=True, max_changed_fraction=0.1, warn_on="FAIL", report_only=["a"]
    )
    assert from_data(to_data(policy), type(policy)) == policy
