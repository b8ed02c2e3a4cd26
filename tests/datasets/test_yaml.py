"""Conversations that people type in YAML."""

import pytest
from refusals import refused

from oloproof import read_dataset


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "d.yaml").write_bytes(text.encode(encoding))
        return read_dataset(tmp_path / "d.yaml")

    return read


CLEAN = "- id: a\n  turns:\n    - Größe?\n    - Two\n- id: b\n  turns: [Hi]\n"
ROWS = [{"id": "a", "turns": ["Größe?", "Two"]}, {"id": "b", "turns": ["Hi"]}]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        f"```yaml\n{CLEAN}```\n",
        "\ufeff" + CLEAN.replace("\n", "  \r\n\r\n"),
        "# Refunds\n---\n" + CLEAN.replace("Two", "Two  # the second") + "...\n",
        CLEAN.replace("id:", "ID:").replace("turns:", "Turns:"),
        CLEAN.replace("Two", "|\n      Two").replace("Größe?", "'Größe?'"),
        CLEAN.replace("Two", "user: Two"),
        CLEAN.replace("Größe?", "user: Größe?"),
        "title: Refunds\nconversations:\n" + CLEAN,
        "id: a\nturns:\n- Größe?\n- Two\n---\nid: b\nturns:\n- user: Hi\n---\n",
        "- &a {id: a, turns: [Größe?, Two]}\n- {<<: *a, id: b, turns: [Hi]}",
    ],
)
def test_every_way_to_type_scripts_gives_the_cases_that_json_gives(read, text):
    assert read(text).cases == read_dataset(ROWS).cases


def test_what_was_typed_as_a_message_stays_text(read):
    typed = ["no", "007", "12:30", "1.10", "2026-01-01", "True", "1e3", "4417"]
    (case,) = read("- id: 1.10\n  turns:\n" + "".join(f"  - {text}\n" for text in typed), "utf-16")
    assert (case.id, case.script) == ("1.10", typed)


def test_an_alias_is_text_or_a_number_by_where_it_stands(read):
    (case,) = read("expected: {order: &n 4417}\nturns: [*n]")
    assert (case.script, case.expected) == (["4417"], {"order": 4417})


def test_a_reference_has_numbers_only_where_json_would(read):
    (case,) = read("turns: [a]\nexpected: {n: 12.50, id: 7, zip: 01234, ok: true, say: no, x: ~}")
    assert case.expected == {"n": 12.5, "id": 7, "zip": "01234", "ok": True, "say": "no", "x": None}


def test_a_key_in_quotes_merges_nothing(read):
    assert read('{input: {"<<": {a: 1}}}')[0].input == {"<<": {"a": 1}}


def test_both_sides_may_be_written(read):
    (case,) = read("""
- turns:
    - user: Refund 17
      tool_calls: [{name: refund, arguments: {id: 17}}]
      assistant: 12
      expected: Done
    - User: Thanks
    - Assistant: Bye
""")
    first, second = case.recording.conversation.turns
    assert (first.answer, first.tool_calls) == ("12", [{"name": "refund", "arguments": {"id": 17}}])
    assert (second.asked, second.answer) == ("Thanks", "Bye")
    assert case.expected == {"turns": [{"answer": "Done"}, None]}


@pytest.mark.parametrize("said", ["", "user: "])
def test_a_turn_may_be_an_approval(read, said):
    (case,) = read(f"- turns:\n  - {said}Refund 17\n  - approve: true\n  - {said}Thanks\n")
    assert (case.script, case.recording) == (["Refund 17", {"approve": True}, "Thanks"], None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- turns: [a]\n- turns:\n  - Order #4417\n", ':3: "#" begins a comment'),
        ("- turns: [a]\n- turns:\n  - Hi\n  - Note: late\n", ":2: .*put quotes around"),
        ("- turns:\n  - user: Hi\n    asistant: Ho\n", ':1: turn 1: unknown key "asistant"'),
        ("- turns:\n  - Hi\n  - System: down?\n", ":1: .*put quotes around"),
        ("- turns:\n  - a\n  -\n", ":1: .*list of strings"),
        ("- turns: [a]\n  turns: [b]\n", ':2: duplicate key "turns"'),
        ("- id: a\n\tturns: [a]\n", ":2: .*tab here; indent with spaces$"),
        ("- turns: [!!python/name:os.getcwd a]\n", ":1: the tag"),
        ("- turns: [*urgent]\n", ":1: .*put quotes"),
        ("- &a {turns: [*a]}\n", ":1: .*no finished anchor"),
        ("- turns: [{{name}}]\n", ":1: a key must be text"),
        ("- {<<: 1, turns: [a]}\n", ':1: "<<" takes a mapping'),
        ("- turns: [{user: a, expected: b}]\n  expected: c\n", 'both have "expected"'),
        ("- turns: [{user: a}, [b]]\n", ":1: turn 2: a turn is a message"),
        ("- turns: [{user: a, assistant: b, bot: c}]\n", "mean the same"),
        ("- turns: [{user: }]\n", '"user" is empty'),
        ("- turns: [a\n", "not valid YAML"),
        ("- turns: [a\x00]\n", "not valid YAML"),
        ('- turns: ["\\UFFFFFFFF"]\n', "not valid YAML"),
        ("%YAML 1.3\n---\n- turns: [a]\n", "not valid YAML"),
        ("rules: []\n", "holds no list of rows"),
        ("- input: " + "[" * 120 + "]" * 120, "100 levels"),
        ("# Nothing yet\n", "the dataset is empty"),
    ],
)
def test_bad_yaml_is_refused_with_its_line(read, text, message):
    with refused(message):
        read(text)


def test_aliases_cannot_get_round_the_limits(read, monkeypatch):
    lists = [f"  k{n + 1}: &k{n + 1} [{', '.join([f'*k{n}'] * 9)}]\n" for n in range(12)]
    with refused("aliases written out"):
        read("input:\n  k0: &k0 []\n" + "".join(lists))
    chain = [f"  k{n + 1}: &k{n + 1} [*k{n}]\n" for n in range(120)]
    with refused("100 levels"):
        read("input:\n  k0: &k0 []\n" + "".join(chain))
    monkeypatch.setattr("oloproof.datasets.yaml_rows.MAX_YAML_CHARACTERS", 2000)
    with refused("the limit of 2,000"):
        read(f"turns: [&a {'x' * 900}, *a, *a]")
