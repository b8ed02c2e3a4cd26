"""Shrinking, pinning and redaction as a user of pytest meets them."""

from pathlib import Path

import pytest

import oloproof
from oloproof.evaluators import Contains, EveryTurn, ToolNotCalled

FORGETFUL = """
class Forgetful:
    def __init__(self, broken):
        self.broken, self.said = broken, []
    def ask(self, text):
        self.said.append(text)
        log("ask", text)
        return "wrong" if self.broken and text == "m9" and "m3" in self.said else "right " + text

@pytest.fixture(params=["baseline", "candidate"])
def adapter(request):
    return Forgetful(request.param == "candidate")
"""
SCRIPT = [f"m{n}" for n in range(1, 13)]
LONG = {"id": "long", "turns": SCRIPT, "expected": {"turns": [{"answer": m} for m in SCRIPT]}}
CARD, EMAIL = "4111 1111 1111 1111", "jane.doe@example.com"


def test_a_shrunk_script_is_pinned_and_then_fails_only_on_the_candidate(shop, cli):
    shop.rows([LONG, {"id": "short", "turns": ["m9"], "expected": {"answer": "m9"}}])
    shop.suite("[Contains(criterion='good', scope='turn')]", adapter=FORGETFUL)
    shop.policy({"metric": "good", "max_failures": 0})
    plain = shop.run(), shop.numbers
    done = shop.run("--oloproof-shrink=2")
    assert (done.ret, shop.numbers) == (plain[0].ret, plain[1])
    (shrunk,) = shop.result["shrunk"]
    assert (shrunk["case_id"], shrunk["criterion"]) == ("long", "good")
    assert (shrunk["turns"], shrunk["turn_numbers"]) == (["m3", "m9"], [3, 9])
    assert shrunk["plays"] <= 40
    assert "turn 3: m3" in done.text
    assert "turn 3: m3" in cli("failures latest").out

    # A part of the run keeps what belongs to it, and only that.
    cli("export latest:candidate --output new")
    cli("export latest:baseline --output old")
    assert cli("pin old --case long --shrunk --to kept.jsonl").code == 4
    assert cli("pin new --case long --shrunk --to kept.jsonl").code == 0
    Path("kept.jsonl").replace("cases.jsonl")
    assert shop.run().ret == 1
    assert [shop.metric("good", name)["estimate"] for name in ("baseline", "candidate")] == [1, 0.5]


def test_the_sdk_shrinks_a_crash_and_a_check_on_the_whole_conversation(project):
    def session():
        said = []

        def ask(text):
            said.append(text)
            if text == "x7" and "x2" in said:
                raise KeyError(len(said))
            calls = [{"name": "delete"}] if text == "m9" and "m3" in said else []
            return {"answer": "done", "tool_calls": calls}

        return ask

    rows = [LONG, {"id": "crash", "turns": [f"x{n}" for n in range(1, 10)]}]
    checks = [ToolNotCalled(name="delete")]
    result = oloproof.evaluate(system=session, dataset=rows, evaluators=checks, shrink=5)
    assert {s.key[2]: s.turn_numbers for s in result.arms[0].shrunk} == {
        "long": (3, 9),
        "crash": (2, 7),
    }
    assert "may no longer ask for what is expected" in str(result)


@pytest.mark.parametrize(
    ("check", "expected", "turn"),
    [
        (Contains(criterion="good"), {"answer": "42"}, 12),
        (
            EveryTurn(Contains(criterion="good", scope="turn")),
            {"turns": [None, {"answer": "42"}, *[None] * 10]},
            2,
        ),
    ],
)
def test_a_check_on_one_answer_keeps_its_turn(project, check, expected, turn):
    """Without its question, any script would fail to give the expected answer."""
    row = {"id": "a", "turns": SCRIPT, "expected": expected}
    checks = [check]
    result = oloproof.evaluate(system=lambda: str.upper, dataset=[row], evaluators=checks, shrink=1)
    assert result.arms[0].shrunk[0].turn_numbers == (turn,)


LEAKY = """
@pytest.fixture
def adapter():
    def ask(text):
        print("asked", text)
        if "crash" in text:
            raise ValueError("cannot charge " + text)
        calls = [{"name": "pay", "arguments": {"with": text}}]
        return {"answer": "noted " + text, "tool_calls": calls}
    return ask
"""


def test_pytests_own_output_and_junit_are_masked_too(shop):
    shop.write("oloproof.yaml", "redact: [email, card]")
    shop.rows(
        {"id": name, "turns": ["hi", f"{name} {CARD} {EMAIL}"], "metadata": {"customer": EMAIL}}
        for name in ("plain", "crash")
    )
    checks = "[ExactMatch(criterion='good', expected_field='a'), ToolNotCalled(name='pay')]"
    shop.suite(checks, adapter=LEAKY, body="assert conversation.turns[-1].answer == 'no'")
    reports = "--junitxml=j.xml", "--oloproof-html=r.html", "--oloproof-markdown=r.md"
    for gate in True, False:
        done = shop.run(*reports, "--oloproof-shrink=3", "-vv", "-rA", "-l", gate=gate)
        assert "[card] [email]" in done.text
        written = [Path(name).read_text() for name in ("j.xml", "r.html", "r.md", "result.json")]
        for text in done.text, *written:
            assert [
                line for line in text.splitlines() if "1111 1" in line or "jane.d" in line
            ] == []


def test_a_masked_conversation_is_not_scored_as_if_it_were_the_original(project, cli):
    rows = [{"id": "a", "turns": [EMAIL]}, {"id": "b", "turns": ["hello"]}]
    leaks = [Contains(criterion="leaks", text="@")]
    oloproof.evaluate(system=lambda: str.lower, dataset=rows, evaluators=leaks, redact=["email"])
    cli("export latest --output bundle")
    cli("dataset latest --output rows.jsonl")
    for source, wanted in {"latest": (2, 0), "bundle": (1, 1), "rows.jsonl": (1, 1)}.items():
        (metric,) = oloproof.evaluate(system=None, dataset=source, evaluators=leaks).metrics
        assert (metric.n_observed, metric.n_missing) == wanted, source
