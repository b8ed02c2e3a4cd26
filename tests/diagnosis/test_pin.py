import json
from pathlib import Path

import pytest

import oloproof
from oloproof.evaluators import Contains

ROWS = [
    {"id": "a", "turns": ["hello", "tschüß"], "expected": {"x": 1}, "metadata": {"tier": "gold"}},
    {"id": "b", "turns": ["write to jo@example.com"]},
]
OTHER = b'{ "turns":["caf\\u00e9"],   "id": "old" }'


@pytest.fixture(autouse=True)
def stored(project):
    checks = [Contains(criterion="good", text="right")]
    oloproof.evaluate(system=lambda: str.upper, dataset=ROWS, evaluators=checks, repeats=2)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xef\xbb\xbf\r\n",
        b"# none yet",
        OTHER,
        b"[\n" + OTHER + b"\n]\n\n",
        b"\xef\xbb\xbf# kept by hand\r\n" + OTHER + b"\r\n// the end",
    ],
)
def test_a_case_is_added_once_and_every_other_byte_stays(cli, content):
    path = Path("kept.jsonl")
    path.write_bytes(content)
    assert cli("pin latest --case a --to kept.jsonl").out == "added a (2 turns) to kept.jsonl\n"
    pinned = path.read_bytes()
    assert pinned.startswith(content)
    assert pinned.endswith(b"}\r\n" if b"\r" in content else b"}\n")
    assert oloproof.read_dataset(path)[-1] == oloproof.read_dataset(ROWS)[0]
    again = cli("pin latest --case a --to kept.jsonl --id other")
    assert (again.code, "already" in again.out, path.read_bytes()) == (0, True, pinned)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("k.yaml", b"- turns: [hi]\n", "", "added as a line of JSON"),
        ("k.csv", b"conversation_id,user\n1,hi\n", "", ".jsonl"),
        ("k.jsonl", b"conversation_id,user\n1,hi\n", "", "table"),
        ("k.jsonl", OTHER.decode().encode("utf-16"), "", "UTF-8"),
        ("k.jsonl", b'{"id": "a", "turns": ["another"]}\n', "", "--id"),
        ("k.jsonl", OTHER + b'\n{"id": "cut', "", "k.jsonl:2"),
        ("k.jsonl", OTHER, "--shrunk", "--oloproof-shrink"),
        ("k.jsonl", OTHER, "--shrunk --script", "a script already"),
        ("cases.jsonl", OTHER, "", "part of a bundle"),
        ("k.jsonl", OTHER, "--suite chat", "no suite"),
    ],
)
def test_what_cannot_be_pinned_changes_nothing(cli, name, content, options, message):
    Path(name).write_bytes(content)
    Path("run.json").touch()
    done = cli(f"pin latest --case a --to {name} {options}")
    assert (done.code in (2, 4), message in done.err) == (True, True)
    assert Path(name).read_bytes() == content


def test_a_conversation_that_crashed_gives_only_the_script_that_was_recorded(cli):
    checks = [Contains(criterion="good", text="right")]
    oloproof.evaluate(system=lambda: {"hello": "Hi."}.__getitem__, dataset=ROWS, evaluators=checks)
    assert "lacks any message" in cli("pin latest --case a --script --to k.jsonl").err
    assert "has no script" in cli("pin latest --case b --script --to k.jsonl").err
    assert "cannot be written" in cli("pin latest --case a --to k.jsonl/below.jsonl").err


def test_a_shrunk_script_that_no_system_passed_needs_force(cli):
    checks = [Contains(criterion="good", text="right")]
    oloproof.evaluate(system=lambda: str.upper, dataset=ROWS[:1], evaluators=checks, shrink=1)
    assert "--force" in cli("pin latest --case a --shrunk --to k.jsonl").err
    assert "added a-shrunk" in cli("pin latest --case a --shrunk --force --to k.jsonl").out


def test_a_masked_case_stays_pinned_when_it_is_given_a_made_up_value(cli):
    Path("oloproof.yaml").write_text("redact: [email]")
    assert "masked" in cli("pin latest --case b --to new/k.jsonl").err
    path = Path("new/k.jsonl")
    assert json.loads(path.read_text())["input"] == {"turns": ["write to [email]"]}
    path.write_text(path.read_text().replace("[email]", "nobody@example.org"))
    assert "already" in cli("pin latest --case b --to new/k.jsonl").out


def test_a_simulated_conversation_that_failed_becomes_a_script(cli):
    def user(view):
        return ["right", "wrong"][view.repeat] if len(view.turns) < 2 else None

    row = {"id": "g", "input": {"goal": "be heard"}, "expected": {"outcome": "x"}, "group_id": "r"}
    options = {
        "system": lambda: str.lower,
        "evaluators": [Contains(criterion="good", text="right")],
    }
    oloproof.evaluate(dataset=[row], user=user, repeats=2, **options)
    assert "added g-script (2 turns)" in cli("pin latest --case g --script --to k.jsonl").out
    assert "already" in cli("pin latest --case g --script --to k.jsonl").out
    script = {"goal": "be heard", "turns": ["wrong", "wrong"]}
    assert json.loads(Path("k.jsonl").read_text()) == row | {"id": "g-script", "input": script}
    (case,) = oloproof.evaluate(dataset="k.jsonl", **options).cases()
    assert [turn.asked for turn in case.conversation.turns] == script["turns"]
    assert case.judgments["good"].outcome.passed is False


def test_an_id_that_two_suites_use_for_different_cases_needs_the_suite(shop, cli):
    shop.rows([{"id": "a", "turns": ["bad", "bad again"]}])
    other = """
    @pytest.mark.oloproof([{"id": "a", "turns": ["so bad", "bad too"]}], evaluators=[good])
    def test_other():
        pass
    """
    shop.suite("[Contains(criterion='fine', text='right')]", prelude=other)
    shop.run("--oloproof-shrink=2", gate=False)
    pin = "pin latest --case a --to k.jsonl"
    assert "each have a case" in cli(pin).err
    assert "was shrunk for" in cli(f"{pin} --shrunk --force").err
    assert not Path("k.jsonl").exists()
    assert cli(f"{pin} --suite test_other").code == 0
    assert oloproof.read_dataset("k.jsonl")[0].script == ["so bad", "bad too"]
