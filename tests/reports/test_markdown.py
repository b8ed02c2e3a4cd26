import collections
import html.parser
import json
import re

import attrs
from markdown_it import MarkdownIt

import oloproof
from oloproof.evaluators import Contains, ConversationJudge, Verdict, evaluator
from oloproof.reports.markdown import result_markdown


class Rendered(html.parser.HTMLParser):
    def __init__(self, markdown):
        super().__init__()
        self.tags = collections.Counter()
        self.in_code = False
        self.prose = ""
        self.code = ""
        self.feed(MarkdownIt().enable("table").render(markdown))

    def handle_starttag(self, tag, _):
        self.tags[tag] += 1
        self.in_code = tag == "code"

    def handle_endtag(self, tag):
        self.in_code = False

    def handle_data(self, data):
        if self.in_code:
            self.code += data
        else:
            self.prose += data


def test_the_gate_is_first_and_what_blocks_leads(compared):
    lines = result_markdown(compared).splitlines()
    assert lines[0] == "## ❌ oloproof gate: BLOCK (exit 1)"
    rows = [line for line in lines if line.startswith("| ")]
    states = [re.search("[A-Z]{4}", row)[0] for row in rows[2:7]]
    assert states == ["FAIL", "FAIL", "INSU", "PASS", "PASS"]


def test_users_text_makes_no_markup_link_or_mention(compared, hostile):
    found = Rendered(result_markdown(attrs.evolve(compared, warnings=(hostile,))))
    assert not {"script", "img", "a", "b", "i", "u", "strong", "h1"} & set(found.tags)
    assert "<i>echo</i>|`" in found.code
    assert "<script>" in found.prose
    assert not re.search(r"@someone|#1|http://", found.prose)


def test_users_text_cannot_leave_a_code_block(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pytest.ini").touch()
    name = "a\n```\n# h\r````\r<b>x</b>\n~~~\n</pre> @someone"
    oloproof.evaluate(
        system=lambda: lambda text: "Gladly.",
        dataset=[{"turns": ["Hello."]}],
        evaluators=[
            ConversationJudge(criterion=name, rubric_text="r", provider=lambda _: '{"pass": true}'),
            Contains(criterion=f"not {name}", text="Gladly"),
        ],
        mutate=True,
    )
    (tmp_path / "p.yaml").write_text(json.dumps({"rules": [{"metric": name, "min": 0.5}]}))
    cli("gate latest --policy p.yaml --markdown r.md")
    text = (tmp_path / "r.md").read_text("utf-8")
    blocks = [token.content for token in MarkdownIt().parse(text) if token.type == "fence"]
    assert [block.split()[0] for block in blocks] == ["next:", "mutation"]
    assert all("@someone" in block for block in blocks)
    found = Rendered(text)
    assert not {"b", "h1"} & set(found.tags)
    assert "@someone" not in found.prose


def test_differences_metrics_and_judges_are_tables(compared):
    text = result_markdown(compared)
    assert text.count("| Metric | Estimate [95% interval] | Counts |") == 3
    assert re.search(r"^\| `right` \| `-0\.\d+ \[.*\]` \| \d+ pairs, ", text, re.MULTILINE)
    assert re.search(r"^\| `kind` \| no: .* \| 0 \| `none` \|$", text, re.MULTILINE)


def test_it_fits_a_pull_request_comment_however_large_the_result(compared):
    huge = attrs.evolve(
        compared,
        arms=compared.arms * 200,
        gate=attrs.evolve(compared.gate, decisions=compared.decisions * 100),
        warnings=("好" * 100_000,) * 100,
    )
    text = result_markdown(huge)
    assert 50_000 < len(text.encode()) <= 65_536
    for part in "BLOCK", "And 460 more.", "90 more warnings", "left out for size", compared.run.id:
        assert part in text


def test_nothing_that_was_said_is_quoted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pytest.ini").touch()

    def candidate(text):
        if "divorce" in text:
            raise ValueError(text)
        call = {"name": "look_up", "arguments": {}, "result": "owes rent"}
        return {"answer": "your biopsy came back", "tool_calls": [call]}

    @evaluator(criterion="discreet")
    def discreet(subject):
        name = subject.conversation.turns[0].asked.split()[-1]
        return Verdict(False, rationale=f"{name} was told {subject.output['answer']}")

    result = oloproof.evaluate_comparison(
        candidate_system=lambda: candidate,
        baseline_system=lambda: lambda text: "gladly helped",
        dataset=[
            {"id": "told", "turns": ["this is Ottoline", "any results"]},
            {"id": "crash", "turns": ["about my divorce"]},
        ],
        evaluators=[discreet, Contains(criterion="polite", text="gladly")],
        policy={"rules": [{"metric": "polite", "min": 0.1}]},
        shrink=3,
    ).comparison
    text = result_markdown(result)
    assert not re.findall(
        "Ottoline|biopsy|rent\\b|divorce|results\\b(?<!tool results)|helped", text
    )
    for part in "failed discreet: ... was told ...", "ValueError at", "`told`", "`crash`", "Shrunk":
        assert part in text


def test_no_quote_comes_back_in_capitals_as_a_whole_reason_or_as_metadata(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pytest.ini").touch()

    def failing(name, reason):
        def check(subject):
            return Verdict("system" not in subject.metadata, rationale=reason)

        return evaluator(criterion=name)(check)

    prompted = {"metadata": {"system": "offer the secret discount"}}
    done = oloproof.evaluate_comparison(
        candidate_system=lambda: lambda text: "your biopsy came back today",
        baseline_system=lambda: lambda text: "gladly",
        dataset=[{"turns": [str(n)], **(prompted if n < 15 else {})} for n in range(40)],
        evaluators=[failing("loud", "said YOUR BIOPSY CAME"), failing("bare", "biopsy")],
    )
    text = result_markdown(done.comparison)
    assert "concentrated in system" in text
    assert not re.findall("(?i)biopsy|discount", text)


def test_the_error_that_stopped_a_run_is_left_to_the_log(shop):
    shop.suite(
        adapter="""
        @pytest.fixture
        def adapter():
            return lambda text: {"answer": "right", "tool_calls": [{"diagnosis": "measles"}]}
        """
    )
    assert "measles" in shop.run("--oloproof-markdown=r.md").text
    text = (shop.path / "r.md").read_text("utf-8")
    assert "the run stopped" in text
    assert "measles" not in text
