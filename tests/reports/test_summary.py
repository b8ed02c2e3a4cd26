"""What a pytest run prints and writes at its end: one screen, the account and the scoreboard."""

import json
import re
from xml.etree import ElementTree

import judged
import pytest

SYSTEMS = """
@pytest.fixture(params={names})
def adapter(request):
    def ask(text):
        if request.param == "small" and "raise" in text:
            raise RuntimeError("the backend is down")
        is_wrong = request.param == "small" and "bad" in text
        usage = {{"input_tokens": 10, "output_tokens": 5, "cost": len(request.param) / 100}}
        return {{"answer": "wrong" if is_wrong else "right", "usage": usage}}
    return ask
"""


def summary_in(ran):
    """From our heading to the gate's line."""
    lines = ran.stdout.lines
    return lines[next(n for n, line in enumerate(lines) if "= oloproof =" in line) :]


def read(shop, name):
    return (shop.path / name).read_text("utf-8")


def test_with_one_blocking_rule_a_red_summary_fits_one_screen(shop):
    words = ["bad", "raise", "fine"] * 6
    shop.rows(
        {"id": f"c{n:02}", "turns": [f"hello {n}", f"{word} {n}"], "metadata": {"shop": n % 6}}
        for n, word in enumerate(words)
    )
    checks = "[Contains(criterion=f'check{n}', text='right', scope='turn') for n in range(8)]"
    shop.suite(f"[good, *{checks}]", adapter=SYSTEMS.format(names=["baseline", "small"]))
    shop.policy(
        {"id": "each-shop", "metric": "good", "max_failures": 0, "by": "shop"},
        {"id": "lenient", "metric": "*", "max_failures": 99},
    )
    options = "--oloproof-repeats=2", "--oloproof-html=r.html", "--oloproof-markdown=r.md"
    lines = summary_in(shop.run(*options))
    assert len(lines) <= 30
    text = "\n".join(lines)
    for part in "FAIL  each-shop [shop=0]", "next: ", "failed good: ", "crashed on", "left out":
        assert part in text
    assert lines[-1].startswith("oloproof gate: BLOCK (exit 1): FAIL on each-shop")

    whole = "\n".join(summary_in(shop.run(*options, "-v")))
    assert "left out" not in whole
    assert "PASS  lenient [check7]" in whole
    baseline = whole.partition("test_chat, baseline")[2].partition("\n\n")[0]
    assert "check7" in baseline
    assert "pass^" not in baseline
    assert not re.search(r"^  test_chat +\d", whole, re.MULTILINE)


def test_a_rule_that_only_leaves_cases_out_is_not_named_by_its_slice(shop):
    shop.rows(
        {"id": f"c{n}", "turns": [f"bad {n}"], "metadata": {"quarantine": True} if n else {}}
        for n in range(2)
    )
    shop.policy({"id": "none", "metric": "good", "max_failures": 0, "where": {"quarantine": None}})
    assert "  FAIL  none" in summary_in(shop.run())


def test_every_report_has_the_account_and_what_is_not_gated(shop):
    shop.cases("fine", "bad")
    shop.suite(
        "[good, Contains(criterion='waived', text='right'), ConversationCompleted(), stars]",
        prelude="""
        @evaluator(criterion="stars", score_range=(1, 5))
        def stars(subject):
            return 3
        """,
    )
    shop.policy({"metric": "conversation_completed", "max_failures": 0}, report_only=["waived"])
    ran = shop.run("--oloproof-html=r.html", "--oloproof-markdown=r.md", "--junitxml=r.xml")
    assert ran.ret == 1
    assert ran.stdout.lines[-1].endswith("; not gated: stars")
    gate = shop.result["gate"]
    assert gate["not_gated"] == ["stars"]
    blocking, waived = gate["account"]
    assert (blocking["treatment"], blocking["metric"]) == ("blocks", "good")
    assert (waived["treatment"], waived["case_ids"]) == ("waived", ["c01"])
    page = re.sub(r"<script.*", "", read(shop, "r.html"), flags=re.DOTALL)
    for text in "\n".join(summary_in(ran)), read(shop, "r.md"), page, read(shop, "r.xml"):
        for part in "BLOCKS", "WAIVED", "c01", "report_only: [good]", "ot gated: ":
            assert part in text
    cases = ElementTree.fromstring(read(shop, "r.xml")).iter("testcase")
    ours = {case.get("name"): [child.tag for child in case] for case in cases}
    assert ours["conversation_completed"] == []
    assert ours["failed good [test_chat]"] == ["failure"]
    assert ours["failed waived [test_chat]"] == ["skipped"]


@pytest.mark.parametrize("floor", [0.1, 0.99], ids=["green", "red"])
def test_one_scoreboard_compares_three_systems(shop, floor):
    shop.cases("fine", "fine", "fine", "bad")
    shop.suite(adapter=SYSTEMS.format(names=["small", "medium", "largest"]))
    shop.policy({"metric": "good", "min": floor})
    lines = summary_in(shop.run("--oloproof-html=r.html", "--oloproof-markdown=r.md"))
    start = lines.index("systems")
    header, *rows = (re.split(r"  +", line.strip()) for line in lines[start + 1 : start + 5])
    assert header == ["good", "cost", "tokens", "median latency", "p95 latency"]
    assert [row[:4] for row in rows] == [
        ["small", "0.750", "0.400", "120"],
        ["medium", "1.000", "0.480", "120"],
        ["largest", "1.000", "0.560", "120"],
    ]
    markdown = read(shop, "r.md").replace("`", "")
    page = re.search(r'<table class="scoreboard">.*?</table>', read(shop, "r.html"), re.DOTALL)[0]
    for text in markdown, " | ".join(re.findall(r">([^<>\n]+)<", page)):
        for row in (
            "small | medium | largest",
            "cost | 0.400 | 0.480 | 0.560",
            "good | 0.750 [0.194",
        ):
            assert row in text
        assert re.search(r"p95 latency( \| [\d.e-]+ m?s){3}", text)


def test_a_scoreboard_that_is_too_wide_has_a_line_for_each_metric(shop):
    shop.cases("fine", "raise")
    checks = "[Contains(criterion=f'a_long_name_{n}', text='right') for n in range(9)]"
    shop.suite(checks, adapter=SYSTEMS.format(names=["small", "medium"]))
    lines = summary_in(shop.run(gate=False))
    start = lines.index("systems (* some values are missing)")
    assert [line.split() for line in lines[start + 1 : start + 3]] == [
        ["small", "medium"],
        ["a_long_name_0", "1.000*", "1.000"],
    ]


@pytest.mark.parametrize("gate", [True, False])
def test_an_answer_gives_no_command_to_a_ci_system(shop, cli, gate):
    said = "no\n::error::owned\r::stop-commands::x\n ::new::y ##[error]z ##vso[task.x]\x1b[2J"
    shop.cases("fine")
    shop.suite(
        adapter=f"""
        @pytest.fixture
        def adapter():
            return lambda text: print({said!r}) or {said!r}
        """,
        body="raise AssertionError(conversation.turns[0].answer)",
    )
    as_json = "inspect latest --json"
    texts = [shop.run("-rA", gate=gate).text, cli("inspect latest").out, cli(as_json).out]
    for text in texts:
        assert "owned" in text
        assert not re.search(r"(?m)^\s*::|::error::|##(vso)?\[|\x1b", text)
    assert json.dumps(said) in json.dumps(cli(as_json).data)


def test_a_judges_many_failures_lead_to_their_themes(cli):
    judged.run([(False, False)] * 10)
    assert re.search(r"oloproof failures run_\w+ --model MODEL", cli("inspect latest").out)
