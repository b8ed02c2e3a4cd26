"""Expected tools, numbers, JSON, whole words, and limits on spending."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oloproof.evaluators import (
    Contains,
    ConversationCompleted,
    JsonMatch,
    MaxCost,
    MaxTokens,
    NumberMatch,
    ToolsMatch,
)
from oloproof.evaluators.base import bind
from oloproof.evaluators.fingerprint import specify
from oloproof.model.case import Recording
from oloproof.model.errors import SetupError
from oloproof.model.usage import Price
from oloproof.providers import Models


def calling(*calls):
    listed = [{"name": call} if isinstance(call, str) else call for call in calls]
    return {"answer": "ok", "tool_calls": listed}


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


@settings(derandomize=True, max_examples=60, deadline=None)
@given(*[st.lists(st.sampled_from([1, 2, 3, None]), min_size=1, max_size=4)] * 2)
def test_the_best_pairing_is_found(judge, wanted, called):
    """None stands for an entry that takes any arguments, and could use up a stricter one's call."""
    expected = {"tools": [{"name": "f", "args": n and {"n": n}} for n in wanted]}
    reply = calling(*({"name": "f", "arguments": {"n": n}} for n in called))
    for order, pick in (("any", itertools.permutations), ("in_order", itertools.combinations)):
        best = max(
            size
            for size in range(len(wanted) + 1)
            for entries in itertools.combinations(wanted, size)
            for calls in pick(called, size)
            if all(entry in (None, call) for entry, call in zip(entries, calls, strict=True))
        )
        found = judge(ToolsMatch(order=order, partial=True), reply, expected=expected)
        assert found.score == best / len(wanted)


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


@pytest.mark.parametrize(
    ("answer", "wanted", "arguments", "word"),
    [
        ("The total is $1,234.50.", 1234.5, {}, "pass"),
        ("Das macht 1.234,50 €", "1234.5", {}, "pass"),
        ("12,5 %", 12.5, {}, "pass"),
        ("1\u202f200", "$1,200", {}, "pass"),
        ("Rs.1,20,000", 120_000, {}, "pass"),
        ("是42元", 42, {}, "pass"),
        ("It is 142", 42, {}, "fail"),
        ("42.5", 42, {}, "fail"),
        ("about .5", 0.5, {}, "pass"),
        ("-$5", 5, {}, "fail"),
        ("\u22125", -5, {}, "pass"),
        ("3-5 days", 5, {}, "pass"),
        ("1.5e3", 1500, {}, "pass"),
        ("49 for order A100, on 1.2.2026", 49, {}, "pass"),
        ("49 for order ORD-100", 49, {}, "pass"),
        ("41, 42 or 43", 42, {}, "fail"),
        ("41, 42 or 43", 42, {"pick": "any"}, "pass"),
        ("41, 42 or 43", 41, {"pick": "first"}, "pass"),
        ("1.1", 1, {"tolerance": 0.1}, "pass"),
        ("1.11", 1, {"tolerance": 0.1}, "fail"),
        ("9007199254740993", 9007199254740992, {}, "fail"),
        ({"answer": 42}, 42.0, {}, "pass"),
        ({"answer": True}, 1, {}, "fail"),
        ("none", 0, {}, "fail"),
        (None, 0, {}, "fail"),
        ("1", "one", {}, "missing"),
        ("1", True, {}, "missing"),
    ],
)
def test_numbers(judge, answer, wanted, arguments, word):
    assert judge(NumberMatch(**arguments), answer, expected={"answer": wanted}).word == word


@pytest.mark.parametrize(
    ("answer", "wanted", "subset", "word"),
    [
        ('{"b": [1.0], "a": null}', {"a": None, "b": [1]}, False, "pass"),
        ('```json\n{"a": 1}\n```', '{"a": 1}', False, "pass"),
        ({"answer": {"a": 1, "b": 2}}, {"a": 1}, False, "fail"),
        ({"answer": {"a": 1, "b": 2}}, {"a": 1}, True, "pass"),
        ('{"a": true}', {"a": 1}, False, "fail"),
        ("[1, 2]", [2, 1], True, "fail"),
        ('{"a": 2, "a": 1}', {"a": 1}, False, "fail"),
        ('Here it is: {"a": 1}', {"a": 1}, False, "fail"),
        pytest.param("[" * 100_000, [], False, "fail", id="deep"),
        (None, {"a": 1}, False, "fail"),
        ('{"a": 1}', "{a: 1}", False, "missing"),
    ],
)
def test_json(judge, answer, wanted, subset, word):
    assert judge(JsonMatch(subset=subset), answer, expected={"answer": wanted}).word == word


@pytest.mark.parametrize(
    ("text", "yes", "no"),
    [
        ("no", "I know: no.", "I know, nothing"),
        ("can", "I can.", "I can't"),
        ("Anna", "Anna's", "Annabel"),
        ("49", "It is $49.", "149, 49.99 or 1,49"),
        ("C++", "in C++.", "in ObjC++"),
        ("caf", "caf au lait", "café"),
        ("किताब", "यह किताब है", "किताबें"),
        ("退款", "已经退款了", "已经退了"),
    ],
)
def test_whole_words(judge, text, yes, no):
    check = Contains(criterion="c", text=text, whole_word=True)
    assert [judge(check, answer).word for answer in (yes, no)] == ["pass", "fail"]


def using(**usage):
    return {"answer": "ok", "usage": usage}


TEN = using(input_tokens=6, output_tokens=4, model="m")
PRICES = {"m": Price(input=10_000, output=10_000), "openai:/n": Price(input=0, output=0)}


@pytest.mark.parametrize(
    ("check", "replies", "word"),
    [
        (MaxTokens(20), [TEN, using(prompt_tokens=5, completion_tokens=5)], "pass"),
        (MaxTokens(19), [TEN, using(total_tokens=10)], "fail"),
        (MaxTokens(99), [TEN, "no usage"], "missing"),
        (MaxTokens(9), [TEN, "no usage"], "fail"),
        (MaxTokens(99), [using(output_tokens=1)], "missing"),
        (MaxTokens(99), [using(input_tokens=-1, output_tokens=1)], "missing"),
        (MaxTokens(99), [using(input_tokens=1, output_tokens=1, total_tokens=100)], "fail"),
        (MaxTokens(9), [using(input_tokens=1, output_tokens=1, cache_read_input_tokens=9)], "fail"),
        (MaxCost(0.3), [using(cost=0.2), TEN], "pass"),
        (MaxCost(0.29), [using(cost=0.2), TEN], "fail"),
        (MaxCost(0.15), [using(models=[TEN["usage"]] * 2)], "fail"),
        (MaxCost(1), [using(input_tokens=1, output_tokens=1, model="m-2026-01-31")], "pass"),
        (MaxCost(1), [using(input_tokens=1, output_tokens=1, model="n")], "pass"),
        (MaxCost(1), [using(input_tokens=1, output_tokens=1, model="m-pro")], "missing"),
        (MaxCost(1), [using(input_tokens=1, output_tokens=1)], "missing"),
        (MaxCost(1, model="m"), [using(input_tokens=1, output_tokens=1)], "pass"),
        (MaxCost(1), [using(cost="0.1")], "missing"),
    ],
)
def test_spending(judge, check, replies, word):
    assert judge(check, *replies, prices=PRICES).word == word


def test_spending_by_turn_and_without_a_conversation(words):
    by_turn = words(MaxTokens(10, scope="turn"), TEN, using(total_tokens=11), "none")
    assert by_turn == ["pass", "fail", "missing"]
    assert words(MaxTokens(9), recording=Recording(output=TEN)) == ["fail"]
    assert words(MaxTokens(9), recording=Recording(output="text")) == ["missing"]
    assert words(MaxTokens(9), recording=Recording()) == ["missing"]


def test_a_cost_at_other_prices_is_another_evaluator():
    old, new = (specify(bind(MaxCost(1), Models(prices=prices))) for prices in (PRICES, {}))
    assert old.parts["prices"] != new.parts["prices"]
    assert specify(MaxTokens(5)) == specify(MaxTokens(limit=5))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ToolsMatch(order="inorder"),
        lambda: ToolsMatch(partial="false"),
        lambda: NumberMatch(tolerance=-1),
        lambda: NumberMatch(tolerance=float("nan")),
        lambda: NumberMatch(pick="all"),
        lambda: ConversationCompleted(allow_blank="no"),
        lambda: MaxTokens("100"),
        lambda: MaxCost(float("inf")),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(SetupError):
        make()
