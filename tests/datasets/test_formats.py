"""Formats as plugins: how one is found or chosen, and what a mistake in one looks like."""

import json

import pytest
from commands import cli  # noqa: F401
from workshop import OTHER_PLUGINS

from oloproof import OloproofError, evaluate, read_dataset
from oloproof.evaluators import ConversationCompleted

FORMAT = """
class Tickets:
    name = "tickets"

    def claims(self, row):
        return "wrote" in row

    def read(self, rows):
        for row in rows:
            yield {"id": row["ticket"], "turns": [row["wrote"]]}
"""
HOOK = "def pytest_oloproof_dataset_formats(): return [Tickets()]\n"
SUITE = """
import pytest

@pytest.fixture
def adapter():
    return str.upper

@pytest.mark.oloproof(%s)
def test_chat():
    pass
"""
TICKETS = (
    '{"ticket": "a", "wrote": "Hi"}\n{"id": "b", "turns": ["Ho"]}\n{"ticket": "c", "wrote": "Yo"}'
)


class Format:
    name = "mine"

    def __init__(self, read, claims=lambda row: True):
        self.read = read
        self.claims = claims


def play(pytester, conftest, data=TICKETS, marker='"rows.jsonl"'):
    pytester.makeconftest(conftest)
    pytester.makefile(".jsonl", rows=data)
    pytester.makepyfile(SUITE % marker)
    return pytester.runpytest("-v", *(f"-pno:{plugin}" for plugin in OTHER_PLUGINS))


def test_a_plugins_rows_may_stand_among_ours_and_keep_their_order(pytester):
    result = play(pytester, FORMAT + HOOK)
    result.stdout.fnmatch_lines([f"*test_chat?{name}? PASSED*" for name in "abc"])


def test_a_plugin_reads_a_table_with_columns_of_its_own(pytester):
    play(pytester, FORMAT + HOOK, "Tickets\nTicket;Wrote\na;Hi\nb;Ho").assert_outcomes(passed=2)


def test_a_row_that_two_formats_claim_is_refused_until_one_is_named(pytester):
    row = json.dumps({"ticket": "a", "wrote": "Hi", "messages": []})
    result = play(pytester, FORMAT + HOOK, row)
    assert result.ret == 2
    result.stdout.fnmatch_lines(['*rows.jsonl:1: both "messages" and "tickets" claim this row*'])
    play(pytester, FORMAT + HOOK, row, '"rows.jsonl", format="tickets"').assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("conftest", "message"),
    [
        (
            FORMAT.replace('"wrote" in row', 'row["wrote"]'),
            '2: the format "tickets" failed*KeyError*',
        ),
        (FORMAT.replace('"wrote" in row', "True"), '2: the format "tickets" could not*KeyError*'),
    ],
)
def test_a_plugins_exception_gets_a_place_and_no_traceback(pytester, conftest, message):
    result = play(pytester, conftest + HOOK)
    result.stdout.fnmatch_lines([f"*rows.jsonl:{message}"])
    result.stdout.no_fnmatch_line("*conftest.py:*")


def test_a_plugin_cannot_take_the_name_of_another_format(pytester):
    result = play(pytester, FORMAT.replace('"tickets"', '"table"') + HOOK)
    assert 'two dataset formats are named "table"' in result.stdout.str() + result.stderr.str()


def test_a_chosen_format_gets_every_row_and_may_yield_a_log():
    def read(rows):
        yield {"messages": [[row["who"], row["input"]] for row in rows]}

    rows = [{"who": "user", "input": "Hi"}, {"who": "assistant", "input": "Ho"}]
    chosen = Format(read, claims=lambda row: False)
    assert read_dataset(rows, format=chosen).formats == ("mine",)
    evaluators = [ConversationCompleted()]
    result = evaluate(system=None, dataset=rows, format=chosen, evaluators=evaluators)
    assert result.metrics[0].estimate == 1


def test_a_name_skips_detection():
    row = {"input": "Hi", "target": "fr", "expected": None, "trace_id": "t", "start_time": 1}
    assert read_dataset([{**row, "expected": 1}], format="Native")[0].input == "Hi"
    with pytest.raises(OloproofError, match='row 1: a chat log needs a list under "messages"'):
        read_dataset([row], format="messages")


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ("langfus", 'no dataset format is named "langfus"; did you mean "langfuse"'),
        (object(), "is an object with name, claims.* has no name"),
        (Format(lambda rows: ({"trns": 1} for _ in rows)), 'row 1: a row needs "input"'),
        (Format(lambda rows: ({"input": object()} for _ in rows)), 'row 1: .*"mine".*JSON data'),
        (Format(lambda rows: ["Hi"]), 'row 1 to row 2: .*"mine".*must be an object'),
        (Format(lambda rows: None), 'row 1 to row 2: the format "mine" could not read'),
        (Format(lambda rows: []), 'is empty.*"mine" found no conversation'),
    ],
)
def test_a_mistake_in_a_format_is_named(chosen, message):
    with pytest.raises(OloproofError, match=message):
        read_dataset([{"a": 1}, {"a": 2}], format=chosen)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input": "Hi", "output": "Ho", "span_id": "a", "root_span_id": "a"}, "Braintrust's"),
        ({"input": "Hi", "output": "Ho", "traceId": "t", "startTime": 1}, "a span of a tracing"),
        ({"inputs": {"q": "Hi"}, "outputs": {"a": "Ho"}}, "LangSmith's.*from a generator"),
        ({"model": "m", "instructions": "Be brief.", "input": "Hi"}, "the Responses API"),
        ({"role": "user", "parts": [{"text": "Hi"}]}, "one message"),
        ({"query": "Hi", "expected_tool_use": []}, "ADK's oldest format"),
        ({"input": "", "task": "Sum it up."}, '"input" is empty, and "task" has text'),
        ({"scenario": "Pay", "steps": ["Hi"]}, 'unknown shape of row, with the keys "scenario"'),
    ],
)
def test_another_tools_row_is_refused_with_what_it_seems_to_be(row, message):
    with pytest.raises(OloproofError, match=f"row 1: .*{message}"):
        read_dataset([row])


@pytest.mark.parametrize(
    "metadata",
    [
        {"attributes": {}, "context": "A shop."},
        {"run_type": "nightly", "start_time": 1},
        {"task_id": 1, "termination_reason": "done", "traj": []},
        {"type": "faq", "content": "Opening hours."},
        {"scenario": "Pay", "mock": True},
    ],
)
def test_another_tools_keys_do_not_take_a_row_of_ours(metadata):
    rows = [{"input": "Hi"}, {"turns": ["Hi"]}, {"messages": [["user", "Ho"]]}]
    dataset = read_dataset([row | metadata for row in rows])
    assert [case.metadata for case in dataset] == [metadata] * 3


def test_the_command_takes_a_module_and_finds_installed_plugins(pytester, cli):  # noqa: F811
    pytester.makepyfile(desk_format=FORMAT + HOOK)
    pytester.makefile(".jsonl", rows='{"ticket": "a", "wrote": "Hi"}')
    assert cli("dataset rows.jsonl").code == 2
    assert cli("dataset rows.jsonl --format desk_format:Tickets").code == 0
    assert cli("dataset rows.jsonl --format desk_format:Absent").code == 4
    installed = pytester.mkdir("desk-1.dist-info")
    (installed / "METADATA").write_text("Name: desk\nVersion: 1\nRequires-Dist: pytest-oloproof\n")
    (installed / "entry_points.txt").write_text("[pytest11]\ndesk = desk_format\n")
    pytester.syspathinsert()
    done = cli("dataset rows.jsonl")
    assert (done.code, "format: tickets" in done.out) == (0, True)
    (installed / "entry_points.txt").write_text("[pytest11]\ndesk = desk_absent\n")
    done = cli("dataset rows.jsonl")
    assert (done.code, 'the plugin "desk" failed' in done.err) == (4, True)
