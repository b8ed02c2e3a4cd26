import json
import random
import traceback
from pathlib import Path

import pytest

import oloproof
from oloproof import OloproofError
from oloproof.evaluators import Verdict, evaluator
from oloproof.privacy import Masker

pytestmark = pytest.mark.usefixtures("project")

CARD, EMAIL = "4111 1111 1111 1111", "jane.doe@example.com"
TRACES = "4111", "jane.doe", "Falcon"
ALL = Masker(["email", "phone", "card"]).text


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("to Jane.O'Neil+a@mail.example.co.uk.", "to [email]."),
        ("?to=jane%40example.com&x", "?to=[email]&x"),
        ("<zoë@bücher.de>", "<[email]>"),
        ("4111-1111-1111-1111, 4242424242424242", "[card], [card]"),
        ("3782 822463 10005 exp 12/28", "[card] exp 12/28"),
        ("no 12 4111 1111 1111 1111 12 28", "no 12 [card] 12 28"),
        ("mistyped 1234 5678 9012 3456", "mistyped [card]"),
        ("4111\u00a01111\u00a01111\n1111", "[card]"),
        ("'a\\n4111111111111111'", "'a\\n[card]'"),
        ("assert 'card 4111 1111 1...11 1111'", "assert 'card [card]...[card]'"),
        ("is 'paid by 4111 1111 1111 11, expected", "is 'paid by [card], expected"),
        ("is 'ask jane.doe@exam, expected", "is 'ask [email], expected"),
        ("+44 (0)20 7946 0958 or +14155550132", "[phone] or [phone]"),
        ("(415) 555-0132, 415.555.0132, 1-800-555-0199", "[phone], [phone], [phone]"),
        ("020 7946 0958, 030/1234567, 06.12.34.56.78", "[phone], [phone], [phone]"),
    ],
)
def test_the_kinds_are_found_as_people_write_them(text, masked):
    assert ALL(text) == masked


@pytest.mark.parametrize(
    "text",
    [
        "good  0.950 [0.863, 0.972]  +0.025 [-0.088, +0.088]  1,000,000 observed",
        "2026-12-26T08:30:32+00:00 and 01.02.2026 or 01/02/2026 10:30 - 2026-12-27 2026-12-28",
        "0.4111111111111111 at 1766737832 or 1766737832123456",
        "run_4155550132ab, ORD-2345678901, pkg@1.2.3, @someone, 127.0.0.1:8000",
    ],
)
def test_figures_dates_and_ids_are_left_alone(text):
    assert ALL(text) == text


@pytest.mark.parametrize("quote", [repr, ascii, json.dumps])
def test_the_escapes_of_quoted_text_hide_nothing(quote):
    mask = Masker(["card", "phone", r"\b\d{3}-\d\d-\d{4}\b", "Zoë"]).text
    for gap in "\n", "\t", "\r\n", "\u00a0", "\u2009":
        for secret in "078-05-1120", "Zoë", "4155550132", CARD.replace(" ", gap):
            text = f"It is:{gap}{secret}{gap}no less"
            assert mask(quote(text)) == quote(mask(text)) != quote(text)


def test_masking_twice_or_in_another_order_changes_nothing():
    patterns = ["email", "phone", "card", r"[a-z]{4,}\]?", r"\d{3} x"]
    pieces = [CARD, EMAIL, "+14155550132", "abcde", "123 x", "[card]", "ab"]
    rng = random.Random(0)
    for _ in range(200):
        text = ", ".join(rng.choices(pieces, k=4))
        once = Masker(patterns).text(text)
        assert once == Masker(rng.sample(patterns, 5)).text(text) == Masker(patterns).text(once)
        assert not any(trace in once for trace in TRACES)


@pytest.mark.parametrize("pattern", ["emails", "Email", "ssn", "credit card", "(", "", 4111])
def test_a_pattern_that_would_mask_nothing_is_refused(pattern):
    with pytest.raises(OloproofError, match="redact") as raised:
        play(redact=[pattern])
    assert raised.value.exit_code == 4


def test_two_keys_that_are_masked_alike_stay_two_entries():
    assert list(Masker(["email"]).data({EMAIL: 1, f"x{EMAIL}": 2}).values()) == [1, 2]


def leaky(text):
    if "crash" in text:
        raise ValueError(f"cannot charge {CARD} for {EMAIL}")
    arguments = {"card": int(CARD.replace(" ", "")), EMAIL: "receipt"}
    return {
        "answer": f"Falcon charged {CARD}, and wrote to {EMAIL}",
        "tool_calls": [{"name": "charge", "arguments": arguments, "result": CARD}],
    }


@evaluator(criterion="discreet")
def discreet(subject):
    said = subject.output["answer"]
    return Verdict(CARD not in said, rationale=f"it said {said}", metadata={"to": EMAIL})


ROWS = [
    {
        "id": f"{EMAIL[:8]}{n}@example.com" if n < 2 else f"c{n}",
        "turns": [f"{n}: my card is {CARD}", f"{'crash' if n == 3 else 'mail'} {EMAIL}"],
        "expected": {"to": EMAIL},
        "metadata": {"customer": EMAIL if n % 2 else f"x{EMAIL}", "tier": "gold"},
    }
    for n in range(8)
]


def play(answer=leaky, rows=ROWS, **more):
    return oloproof.evaluate(system=lambda: answer, dataset=rows, evaluators=[discreet], **more)


def write_policy(**rule):
    Path("p.yaml").write_text(json.dumps({"rules": [{"metric": "discreet", **rule}]}))


@pytest.fixture
def private(project):
    (project / "oloproof.yaml").write_text("redact: [email, card, Falcon]")


def test_nothing_outside_the_store_holds_the_original(cli, private):
    play(lambda text: "done")
    result = play()
    write_policy(max_failures=0)
    shown = [str(result), result._repr_html_(), result.to_pandas().to_csv()]
    for command, code in {
        "runs --json": 0,
        "inspect latest": 0,
        "inspect latest --json": 0,
        f"inspect latest --case {ROWS[0]['id']}": 0,
        "inspect latest --case jane.doe@example.org": 4,
        "failures latest --baseline latest~1": 0,
        "failures latest --baseline latest~1 --json": 0,
        "compare latest latest~1 --policy p.yaml --html out/r.html --markdown out/r.md": 1,
        "compare latest latest~1 --policy p.yaml --json": 1,
        "report latest --output out/r.json": 0,
        "export latest --output out/bundle": 0,
        "pin latest --case c3 --to out/pinned.jsonl": 0,
        "dataset latest --output out/cases.jsonl": 0,
    }.items():
        done = cli(command)
        assert done.code == code, (command, done.err)
        shown.append(f"{command.split()[0]}: {done.out}{done.err}")
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert len(files) == 7
    for text in [*shown, *(path.read_text() for path in files)]:
        # A run's id or a digest may hold four such digits by chance.
        assert not [trace for trace in (*TRACES[1:], "1111 1111", "11111111") if trace in text], (
            text
        )
    assert "it said [redacted] charged [card], and wrote to [email]" in shown[0]
    # The evaluator saw the original, and the store and the SDK's own objects keep it.
    assert result.metric("discreet").estimate == 0
    assert CARD in result.cases()[0].output["answer"]


def test_patterns_that_came_after_a_run_mask_it_too(cli):
    play()
    assert CARD in cli("inspect latest").out
    Path("oloproof.yaml").write_text("redact: card")
    shown = cli("inspect latest").out
    assert (CARD in shown, EMAIL in shown) == (False, True)
    Path("oloproof.yaml").write_text("redact:\n  - cards")
    broken = cli("inspect latest")
    assert (broken.code, broken.out) == (4, "")
    assert 'oloproof.yaml:2: redact has no kind "cards"; did you mean "card"?' in broken.err


def test_a_masked_bundle_gates_and_pairs_as_the_original_does(cli, private):
    write_policy(kind="non_inferiority", margin=0.1)
    play(lambda text: f"done, {EMAIL}")
    assert "8 masked" in cli("export latest --output old").out
    play()
    cli("export latest --output new")
    lines = [json.loads(line) for line in Path("old/cases.jsonl").read_text().splitlines()]
    assert [line["masked"] for line in lines] == [True] * 8
    assert len({line["id"] for line in lines}) == 8
    found = [
        cli(f"compare {pair} --policy p.yaml --json").data
        for pair in ("latest latest~1", "latest old", "new old", "new latest~1")
    ]
    assert found[0]["differences"][0]["n_observed"] == 7
    for data in found[1:]:
        assert data["differences"] == found[0]["differences"]
        assert data["comparisons"] == found[0]["comparisons"]
        assert data["failure_groups"][0]["first_difference"]["part"] == "tool calls"


def test_an_edit_outside_the_masked_text_is_still_noticed(cli, private):
    write_policy(kind="non_inferiority", margin=0.1)
    play()
    cli("export latest --output old")
    play(rows=[*ROWS[:7], {**ROWS[7], "turns": [f"another question {CARD}"]}])
    compared = cli("compare latest old --policy p.yaml --json")
    assert compared.data["differences"][0]["n_observed"] == 6  # One crashes, and one is edited.


def test_a_masked_bundle_is_not_sliced_by_a_masked_value(cli, private):
    play()
    cli("export latest --output bundle")
    write_policy(min=0.9, by="tier")
    assert cli("gate bundle --policy p.yaml").code == 1
    write_policy(min=0.9, by="customer")
    refused = cli("gate bundle --policy p.yaml")
    assert (refused.code, "masked" in refused.err) == (4, True)


def test_what_is_said_about_a_users_own_file_is_masked(cli, private):
    rows = [{"id": EMAIL, "turns": [text]} for text in ("one", "other")]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for option in "", "--json":
        done = cli(f"dataset log.jsonl {option}")
        assert "[email]" in done.out + done.err
        assert EMAIL not in done.out + done.err


@pytest.mark.parametrize("pattern", [r"^AC-\d{12}$", r"\AAC-[^$]\d{11}\Z", r"AC-\d{12}"])
def test_a_pattern_finds_its_value_in_a_reason_even_where_that_is_cut_short(pattern):
    @evaluator(criterion="brief")
    def brief(subject):
        said = subject.output["answer"]
        return Verdict(False, rationale=f"it said {said}, or '{said[:11]}...' or '...{said[-7:]}'")

    result = oloproof.evaluate(
        system=lambda: lambda text: "AC-918273645546",
        dataset=[{"turns": ["My account?"]}],
        evaluators=[brief],
        redact=[pattern],
    )
    assert "it said [redacted], or '[redacted]...' or '...[redacted]'" in str(result)


def test_the_sdks_errors_are_masked(private):
    with pytest.raises(OloproofError) as raised:
        play(rows=[{"id": EMAIL, "turns": [text]} for text in ("one", "two")])
    shown = "".join(traceback.format_exception(raised.value))
    assert ("[email]" in shown, EMAIL in shown) == (True, False)


@pytest.mark.parametrize(("said", "keeps_cause"), [("the warehouse", True), (EMAIL, False)])
def test_an_error_keeps_its_cause_unless_it_was_masked(private, said, keeps_cause):
    def ask(text):
        raise OloproofError(f"no answer from {said}") from ConnectionError(said)

    with pytest.raises(OloproofError) as raised:
        play(ask)
    assert isinstance(raised.value.__cause__, ConnectionError) == keeps_cause
