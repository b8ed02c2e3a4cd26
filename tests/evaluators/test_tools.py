"""Checks on tool calls."""

import datetime
import enum
import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oloproof
from oloproof.evaluators import (
    EveryTurn,
    NoToolError,
    NoToolLoop,
    Subject,
    ToolCalled,
    ToolNotCalled,
    ToolOrder,
    ToolsMatch,
)
from oloproof.model.conversation import Turn


def calls(*names, **arguments):
    return {"answer": "ok", "tool_calls": [{"name": n, "arguments": arguments} for n in names]}


def calling(*calls):
    listed = [{"name": call} if isinstance(call, str) else call for call in calls]
    return {"answer": "ok", "tool_calls": listed}


@pytest.mark.parametrize(
    ("check", "reply", "expected", "word"),
    [
        (ToolCalled(name="f"), calls("g", "f"), None, "pass"),
        (ToolCalled(name="f"), "no tools", None, "fail"),
        (
            ToolCalled(name="f", arguments={"a": {"b": 1}}),
            calls("f", a={"b": 1, "c": 2}),
            None,
            "pass",
        ),
        (ToolCalled(name="f", arguments={"a": lambda a: a < 5}), calls("f", a=7), None, "fail"),
        (ToolCalled(name="f", expected_arguments={"a": "k"}), calls("f", a=1), {"k": 1}, "pass"),
        (ToolCalled(name="f", expected_arguments={"a": "k"}), calls("f", a=1), {}, "missing"),
        (
            ToolCalled(expected_name="t", expected_arguments="k"),
            calls("f", a=1),
            {"t": "f", "k": {"a": 2}},
            "fail",
        ),
        (ToolNotCalled(name="f"), calls("f"), None, "fail"),
        (ToolNotCalled(name="f", arguments={"a": 2}), calls("f", a=1), None, "pass"),
        (ToolNotCalled(name="f"), {"answer": "", "toolCalls": [{"name": "f"}]}, None, "missing"),
        (ToolOrder(order=["a", "b"]), calls("other", "a", "b", "a", "b"), None, "pass"),
        (ToolOrder(order=["a", "b"]), calls("b", "a", "b"), None, "fail"),
        (ToolOrder(order=["a", "b"]), calls("a"), None, "pass"),
        (ToolOrder(order=["a", "b"], require_all=True), calls("a"), None, "fail"),
        (ToolOrder(order=["a", "b"], require_all=True), calls("a", "b"), None, "pass"),
        (ToolOrder(order=["look", "pay"]), calls("other", "pay"), None, "fail"),
        (ToolNotCalled(expected_name="t"), calls("f"), {"t": ["f"]}, "missing"),
        (ToolNotCalled(expected_name="t"), calls("refund"), {"t": ""}, "missing"),
        (ToolNotCalled(name="f", expected_arguments="k"), calls("f"), {"k": [["a", 1]]}, "missing"),
        (NoToolLoop(), calls("a", "b", "a", "b"), None, "pass"),
        (NoToolLoop(), calls("a", "b", "a", "b", "a"), None, "fail"),
    ],
)
def test_built_in_checks(judge, check, reply, expected, word):
    assert judge(check, reply, expected=expected).word == word


def refund(status):
    return {"name": "refund", "arguments": {"order": 1}, "status": status}


@pytest.mark.parametrize(
    ("check", "passes_on"),
    [
        (ToolCalled(name="refund"), ["ok"]),
        (ToolCalled(name="refund", status="pending"), ["pending"]),
        (ToolCalled(name="refund", status="any"), ["ok", "error", "pending", "denied"]),
        (ToolNotCalled(name="refund"), []),
        (ToolNotCalled(name="refund", status=["ok", "error"]), ["pending", "denied"]),
        (ToolsMatch(), ["ok"]),
        (ToolsMatch(status="denied"), ["denied"]),
        (ToolsMatch(expected_field="none"), []),
        (ToolOrder(order=["check", "refund"]), []),
        (NoToolError(), ["ok", "pending", "denied"]),
    ],
)
def test_which_calls_count(judge, check, passes_on):
    for status in ("ok", "error", "pending", "denied"):
        found = judge(check, calling(refund(status)), expected={"tools": ["refund"], "none": []})
        assert found.passed is (status in passes_on), status


def test_a_failed_call_is_no_step_in_an_order_but_is_one_in_a_loop(judge):
    retried = calling(refund("error"), refund("error"), refund("ok"))
    assert judge(NoToolLoop(), retried).word == "fail"
    assert judge(ToolsMatch(order="exact"), retried, expected={"tools": ["refund"]}).word == "pass"
    order = ToolOrder(order=["refund", "notify"])
    assert judge(order, calling(refund("error"), "notify")).word == "fail"
    assert judge(order, retried, calling("notify")).word == "pass"


@pytest.mark.parametrize(
    ("result", "word"),
    [
        ("Error: no such order", "fail"),
        ({"error": "timed out"}, "fail"),
        ('{"error": "timed out"}', "fail"),
        ({"error": None, "paid": True}, "pass"),
        ("Error codes are listed below", "pass"),
    ],
)
def test_an_error_that_only_the_result_tells_of_is_one(judge, result, word):
    assert judge(NoToolError(), calling({"name": "refund", "result": result})).word == word


def test_a_tool_error_is_quoted(judge):
    found = judge(NoToolError(), calling({"name": "refund", "error": "timed out"}))
    assert found.rationale == "refund({}) [error]: timed out"


ABSENCES = [
    ToolNotCalled(name="refund"),
    ToolOrder(order=["check", "refund"]),
    NoToolLoop(),
    NoToolError(),
    ToolsMatch(),
]


@pytest.mark.parametrize("check", ABSENCES)
def test_an_absence_needs_calls_to_be_reported(judge, check):
    assert '"tool_calls"' in judge(check, "Done.", expected={"tools": []}).error
    assert judge(check, "Hello.", calls(), expected={"tools": []}).word == "pass"


@pytest.mark.parametrize("name", ["refnd", "refundd", "refumd", "refnud", "Re_fnd"])
def test_a_name_one_edit_from_a_called_tools_proves_no_absence(judge, name):
    check = ToolNotCalled(name=name)
    assert 'did you mean "refund"' in judge(check, calls("refund")).error
    assert judge(check, calls("refund"), tools={"refund": None, name: None}).word == "pass"
    assert judge(check, calls("returns")).word == "pass"
    assert judge(ToolCalled(name=name), calls("refund")).asserted


@pytest.mark.parametrize(
    "check", [ToolCalled(name="refund"), ToolNotCalled(name="refund"), ToolsMatch(), ABSENCES[1]]
)
def test_a_tool_that_the_assistant_lacks_is_missing(judge, check):
    tools = {"check": None, "do_refund": None}
    found = judge(check, calls("check"), expected={"tools": ["refund"]}, tools=tools)
    assert found.error == 'the assistant has no tool "refund"; did you mean "do_refund"?'


def test_a_tool_may_be_meant_to_be_absent(judge):
    check = ToolNotCalled(name="refund", may_be_absent=True)
    assert judge(check, calls(), tools={"check": None}).word == "pass"
    assert judge(check, calls("refund"), tools={"check": None}).word == "fail"


def test_an_argument_in_the_tools_schema_is_not_misspelt(judge):
    check = ToolNotCalled(name="refund", arguments={"force": True})
    tools = {"refund": {"properties": {"force": {"type": "boolean"}}}}
    assert judge(check, calls("refund", order=1), tools=tools).word == "pass"


@pytest.mark.parametrize("arguments", ["A100", [["order", "A100"]], []])
def test_expected_arguments_that_are_no_object_are_named(judge, arguments):
    check = ToolCalled(name="refund", expected_arguments="with")
    found = judge(check, calls("refund", order="A100"), expected={"with": arguments})
    assert found.error == f'expected "with" is {arguments!r}, not an object of arguments'


def test_a_bare_expected_names_no_tool(judge):
    found = judge(ToolNotCalled(expected_name="forbidden"), calls("refund"), expected="shipped")
    assert '"expected": {"forbidden": ...}' in found.error


def test_a_run_keeps_the_tools_that_each_check_names(tmp_path):
    result = oloproof.evaluate(
        system=lambda: lambda text: calls(),
        dataset=[
            {"turns": ["a"], "expected": {"tools": ["search"], "never": "delete"}},
            {"turns": ["b"], "expected": {"turns": [{"tools": [{"name": "book"}]}]}},
        ],
        evaluators=[
            EveryTurn(ToolCalled(name="check", scope="turn")),
            ToolNotCalled(expected_name="never"),
            ToolOrder(order=["check", "refund"]),
            ToolsMatch(),
            NoToolLoop(),
        ],
        store=tmp_path,
    )
    named = [spec.tools for spec in result.arms[0].suite.evaluators]
    assert named == [("check",), ("delete",), ("check", "refund"), ("book", "search"), ()]


@pytest.mark.parametrize(
    "check",
    [
        ToolNotCalled(name="refund"),
        NoToolLoop(),
        ToolOrder(order=["check", "refund"]),
        ToolsMatch(order="exact"),
        NoToolError(),
    ],
)
@pytest.mark.parametrize(
    ("ending", "word"),
    [
        ({}, "pass"),
        ({"truncated": True, "cut_off": True, "ended": "Handoff"}, "missing"),
        ({"truncated": True, "cut_off": False, "ended": "EndConversation"}, "pass"),
        # Logs, @systems and the first release do not say whether the last message was sent.
        ({"truncated": True}, "missing"),
        ({"truncated": True, "ended": "EndConversation"}, "missing"),
        ({"truncated": True, "ended": "user_ended"}, "pass"),
    ],
)
def test_an_absence_needs_the_whole_conversation(judge, check, ending, word):
    found = judge(check, calls("check"), expected={"tools": ["check"]}, **ending)
    assert found.word == word
    assert word == "pass" or "EndConversation(reply)" in found.error


def test_calls_that_a_trace_left_out_are_missing(words):
    replies = ["hi", {"answer": "done", "unseen_calls": "content capture was off"}]
    assert words(ToolNotCalled(name="refund"), *replies) == ["missing"]
    assert words(ToolCalled(name="refund", scope="turn"), *replies) == ["fail", "missing"]


def test_what_was_seen_before_a_cut_off_still_counts(judge, words):
    cut = {"truncated": True, "cut_off": True}
    found = judge(ToolNotCalled(name="refund"), calls("refund"), **cut)
    assert (found.word, found.asserted) == ("fail", False)
    assert judge(ToolCalled(name="refund"), calls("refund"), **cut).word == "pass"
    assert words(ToolNotCalled(name="refund", scope="turn"), calls(), **cut) == ["pass", "missing"]


@pytest.mark.parametrize("check", [ToolCalled(name="refund"), ToolsMatch()])
def test_a_call_that_may_have_gone_unseen_cannot_help_a_ceiling(judge, check):
    expected = {"tools": ["refund"]}
    assert not judge(check, calls(), expected=expected).asserted
    found = judge(check, calls(), expected=expected, truncated=True, cut_off=True)
    assert (found.word, found.asserted) == ("fail", True)


@pytest.mark.parametrize("kind", [ToolCalled, ToolNotCalled])
@pytest.mark.parametrize(
    ("search", "hint"),
    [
        ({"name": "refund", "arguments": {"ammount": lambda x: x > 500}}, 'mean "amount"'),
        ({"name": "refund", "arguments": {"to": {"Iban": "X"}}}, '"to.Iban"; did you mean "iban"'),
        ({"name": "refund", "expected_arguments": {"amout": "sum"}}, 'mean "amount"'),
        ({"name": "Refund"}, 'mean "refund"'),
    ],
)
def test_a_misspelt_name_is_missing(judge, kind, search, hint):
    reply = calls("refund", amount=9000, to={"iban": "X"})
    assert hint in judge(kind(**search), reply, expected={"sum": 9000}).error


def test_a_name_that_was_called_in_another_turn_is_no_typo(words):
    check = ToolNotCalled(name="refund", scope="turn")
    assert words(check, calls("refund"), calls("refunds")) == ["fail", "pass"]


def test_an_opening_call_is_forbidden_in_the_first_turn_and_earns_nothing(judge, words):
    opening = [{"role": "assistant", "content": "Hi.", **calls("refund")}]
    assert judge(ToolCalled(name="refund"), calls(), history=opening).word == "fail"
    check = ToolNotCalled(name="refund", scope="turn")
    assert words(check, calls(), calls(), history=opening) == ["fail", "pass"]


def test_a_share_of_the_only_calls_needs_the_whole_conversation(judge):
    check = ToolsMatch(order="exact", partial=True)
    cut = {"truncated": True, "cut_off": True}
    assert judge(check, calls("a", "other"), expected={"tools": ["a"]}, **cut).word == "missing"
    assert judge(check, calls("a"), expected={"tools": []}, **cut).score == 0
    whole = ToolsMatch(order="exact")
    assert judge(whole, calls("a", "other"), expected={"tools": ["a"]}, **cut).word == "fail"


def test_an_optional_argument_is_not_taken_for_a_misspelt_one(words):
    check = ToolNotCalled(name="refund", arguments={"force": True}, scope="turn")
    assert words(check, calls("refund"), calls("refund", force=False)) == ["pass", "pass"]


def test_arguments_that_cannot_be_read_prove_no_absence(judge):
    reply = {"answer": "", "tool_calls": [{"name": "refund", "arguments": '{"amount": 9000'}]}
    search = {"name": "refund", "arguments": {"amount": 9000}}
    assert judge(ToolNotCalled(**search), reply).word == "missing"
    assert judge(ToolCalled(**search), reply).word == "fail"
    assert judge(ToolCalled(name="refund"), reply).word == "pass"
    assert judge(ToolsMatch(), reply, expected={"tools": [search]}).word == "fail"
    assert judge(ToolNotCalled(name="wipe"), reply).word == "pass"
    assert judge(ToolNotCalled(**search, status="denied"), reply).word == "pass"


@pytest.mark.parametrize(("opens_with", "estimate"), [("refund", 0), ("greet", 1)])
def test_an_opening_messages_call_counts_and_a_scripted_one_does_not(
    opens_with, estimate, tmp_path
):
    class Session:
        def start_conversation(self, history):
            return calls(opens_with)

        def ask(self, text):
            return calls()

    earlier = {
        "role": "assistant",
        "content": "Done.",
        "tool_calls": calls("refund")["tool_calls"],
    }
    inputs = [{"turns": ["a"]}, {"turns": ["b"], "history": [earlier]}]
    result = oloproof.evaluate(
        system=Session,
        dataset=[{"input": given} for given in inputs],
        evaluators=[ToolNotCalled(name="refund")],
        store=tmp_path,
    )
    assert (result.metrics[0].estimate, result.metrics[0].n_observed) == (estimate, 2)


@pytest.mark.parametrize(
    "value",
    [
        re.compile("A"),
        {"A1", "A2"},
        datetime.date(2026, 1, 31),
        enum.Enum("Order", ["A1"]).A1,
        [lambda item: True],
        {"inner": b"A1"},
        [{"inner": len}],
    ],
)
def test_an_argument_that_no_call_could_have_is_refused(value):
    with pytest.raises(oloproof.OloproofError, match=r'"order.*no call could match'):
        ToolNotCalled(name="refund", arguments={"order": value})


@pytest.mark.parametrize(
    "value", [pytest.approx([20]), (20,), [enum.IntEnum("Amount", {"ALL": 20}).ALL], bool]
)
def test_an_argument_may_be_anything_that_can_equal_json(judge, value):
    check = ToolNotCalled(name="refund", arguments={"amounts": value, "note": None})
    assert judge(check, calls("refund", amounts=[20], note=None)).word == "fail"


@pytest.mark.parametrize(
    ("wanted", "called", "scores"),
    [
        ("ab", "ab", [1, 1, 1]),
        ("ab", "ba", [1, 0.5, 0.5]),
        ("ab", "axbx", [1, 1, 0.5]),
        ("aa", "a", [0.5, 0.5, 0.5]),
        ("abcd", "bcd", [0.75, 0.75, 0.75]),
        ("a", "", [0, 0, 0]),
        ("", "", [1, 1, 1]),
        ("", "a", [0, 0, 0]),
    ],
)
def test_the_three_orders(judge, wanted, called, scores):
    case = {"expected": {"tools": list(wanted)}}
    for order, score in zip(("any", "in_order", "exact"), scores, strict=True):
        assert judge(ToolsMatch(order=order, partial=True), calling(*called), **case).score == score
        assert judge(ToolsMatch(order=order), calling(*called), **case).passed is (score == 1)


ARGUMENTS = st.dictionaries(
    st.sampled_from("xy"), st.sampled_from([1, True, [{"z": 1}]]), max_size=2
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(*[st.lists(ARGUMENTS, min_size=1, max_size=5)] * 2)
def test_the_best_pairing_is_found(wanted, called):
    """An entry with fewer arguments fits more calls, and could use up a stricter one's call."""
    called.append({"x": 0, "y": 0})  # Every key is then known to be spelt rightly.
    turn = Turn(index=1, tool_calls=[{"name": "f", "arguments": one} for one in called])
    expected = {"tools": [{"name": "f", "args": one} for one in wanted]}
    subject = Subject(input={}, expected=expected, turn=turn)

    def fits(entry, call):
        return all(repr(call.get(key)) == repr(value) for key, value in entry.items())

    for order, pick in (("any", itertools.permutations), ("in_order", itertools.combinations)):
        best = max(
            size
            for size in range(len(wanted) + 1)
            for entries in itertools.combinations(wanted, size)
            if any(all(map(fits, entries, chosen)) for chosen in pick(called, size))
        )
        assert ToolsMatch(order=order, partial=True).evaluate(subject).value == best / len(wanted)


def test_the_share_in_order_of_many_calls_that_are_alike():
    turn = Turn(index=1, tool_calls=[{"name": name} for name in "b" * 150 + "a" * 100 + "b" * 20])
    subject = Subject(input={}, expected={"tools": list("a" * 140 + "b" * 60)}, turn=turn)
    assert ToolsMatch(order="in_order", partial=True).evaluate(subject).value == 120 / 200


@pytest.mark.parametrize(
    "shape",
    [
        lambda a: [{"name": "f", "arguments": a}],
        lambda a: [{"name": "f", "args": a, "id": "1"}],
        lambda a: [{"name": "f", "input_parameters": a, "output": "x", "description": None}],
        lambda a: [{"type": "function", "function": {"name": "f", "arguments": json.dumps(a)}}],
        lambda a: json.dumps([{"name": "f", "input": a}]),
    ],
)
def test_the_shapes_of_expected_calls(judge, shape):
    reply = calling({"name": "f", "arguments": {"order": 1, "note": "x"}})
    found = [judge(ToolsMatch(), reply, expected={"tools": shape({"order": n})}) for n in (1, 2)]
    assert [one.word for one in found] == ["pass", "fail"]
    assert found[1].rationale.startswith('f({"order": 2}) was not called; called f(')


@pytest.mark.parametrize(
    ("expected", "cause"),
    [
        ({"tool": ["f"]}, 'did you mean "tool"'),
        ({"tools": "f"}, "not a list"),
        ({"tools": [{"tool": "f"}]}, 'needs a "name"'),
        ({"tools": [""]}, 'needs a "name"'),
        ({"tools": [{"name": "f", "argumnets": {"order": 2}}]}, 'did you mean "arguments"'),
        ({"tools": [{"name": "f", "arguments": [1]}]}, "must be a mapping"),
        ({"tools": [{"name": "f", "arguments": {"ordr": 1}}]}, 'did you mean "order"'),
    ],
)
def test_a_mistake_in_the_expected_calls_is_missing(judge, expected, cause):
    reply = calling({"name": "f", "arguments": {"order": 1}})
    assert cause in judge(ToolsMatch(), reply, expected=expected).error


def test_calls_expected_turn_by_turn(words):
    expected = {"turns": [{"tools": ["a"]}, None, {"tools": ["b"]}]}
    replies = [calling("a"), calling("b"), "done"]
    assert words(ToolsMatch(order="exact"), *replies, expected=expected) == ["pass"]
    by_turn = words(ToolsMatch(scope="turn"), *replies, expected=expected)
    assert by_turn == ["pass", "not applicable", "fail"]
    assert words(ToolsMatch(), *replies, expected=expected | {"tools": ["a"]}) == ["pass"]
    named = {"turns": [{"tool": "a"}, None]}
    check = ToolCalled(expected_name="tool", scope="turn")
    assert words(check, *replies[:2], expected=named) == ["pass", "not applicable"]
    check = ToolNotCalled(name="b", scope="turn")
    assert words(check, *replies[:2], expected=named)[1] == "fail"


@pytest.mark.parametrize(
    "make",
    [
        lambda: ToolCalled(),
        lambda: ToolCalled(name="f", status="failed"),
        lambda: ToolNotCalled(name="f", status=[]),
        lambda: ToolNotCalled(name="f", may_be_absent="no"),
        lambda: ToolOrder(order="ab"),
        lambda: ToolOrder(order=2),
        lambda: ToolOrder(order={"a", "b"}),
        lambda: ToolOrder(order=[len, max]),
        lambda: ToolOrder(order=["a", "b"], require_all="no"),
        lambda: ToolNotCalled(name=""),
        lambda: NoToolLoop(max_repeats=0),
        lambda: NoToolLoop(max_repeats="2"),
        lambda: ToolsMatch(order="inorder"),
        lambda: ToolsMatch(partial="false"),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(oloproof.OloproofError):
        make()
