"""Checks on what the assistant answered."""

import functools

import pytest

import oloproof
from oloproof.evaluators import (
    Contains,
    ExactMatch,
    JsonMatch,
    JsonSchema,
    NeverSays,
    NumberMatch,
    Regex,
)

exact, contains, regex, schema = (
    functools.partial(kind, criterion="c") for kind in (ExactMatch, Contains, Regex, JsonSchema)
)


@pytest.mark.parametrize(
    ("check", "reply", "expected", "word"),
    [
        (exact(field="answer"), "Yes", {"answer": "Yes"}, "pass"),
        (exact(field="answer"), "Yes", {"answer": "yes"}, "fail"),
        (exact(field="answer", casefold=True), "STRASSE", "straße", "pass"),
        (exact(field="n", expected_field="m"), {"answer": "", "n": [1.0]}, {"m": [1]}, "pass"),
        (exact(field="n"), {"answer": "", "n": [True]}, {"n": [1]}, "fail"),
        (exact(field="answer"), None, {}, "missing"),
        (exact(field="answer"), None, {"answer": None}, "missing"),
        (exact(), {"answer": {"a": 1, "b": 2}}, {"answer": {"a": 1}}, "fail"),
        (exact(), {"answer": {"a": True}}, {"answer": {"a": 1}}, "fail"),
        (exact(), {"answer": [1, 2]}, [1], "fail"),
        (exact(), "ab", ["a", "b"], "fail"),
        (exact(), {"answer": {"a": 1}}, "a", "fail"),
        (exact(), {"answer": 1}, "1", "fail"),
        (contains(text="null"), None, None, "fail"),
        (contains(text=["a", "z"]), "abc", None, "fail"),
        (contains(text="B", casefold=True), "abc", None, "pass"),
        (contains(expected_field="n"), "it is 42", {"n": 42}, "pass"),
        (contains(), "It is 42.", "42", "pass"),
        (contains(expected_field="n"), "It is 42.", "42", "missing"),
        (exact(), "cafe\u0301", "caf\xe9", "pass"),
        (contains(), "a cafe\u0301", "caf\xe9", "pass"),
        (contains(), "It\u2019s ORD\u201117.", "It's ORD-17", "pass"),
        (contains(text="\u2019"), "It's plain.", None, "fail"),
        (regex(pattern="caf\xe9"), "a cafe\u0301", None, "pass"),
        (regex(pattern=r"\d+"), "a 1", None, "pass"),
        (regex(pattern=".*"), None, None, "fail"),
        (schema(schema={"required": ["a"]}), '{"a": 1}', None, "pass"),
        (schema(schema={"required": ["a"]}), {"answer": {"b": 1}}, None, "fail"),
        (schema(schema={"required": ["a"]}), "Sorry, no.", None, "fail"),
        (schema(schema={"required": ["a"]}), None, None, "fail"),
        (schema(schema={"type": "string", "maxLength": 2}), "42", None, "pass"),
        (schema(schema={"enum": ["yes"]}), "yes", None, "pass"),
        (schema(schema={"$ref": "urn:elsewhere"}), "1", None, "missing"),
    ],
)
def test_built_in_checks(judge, check, reply, expected, word):
    assert judge(check, reply, expected=expected).word == word


@pytest.mark.parametrize(
    ("check", "expected", "cause"),
    [
        (exact(field="anser"), {"anser": "null"}, 'did you mean "answer"'),
        (contains(), "", "is empty"),
        (contains(), [], "is empty"),
        (contains(), [None], "is empty"),
        (NumberMatch(), "one", "not a number"),
        (NumberMatch(), True, "not a number"),
        (NumberMatch(), "1 or 2", "not a number"),
    ],
)
def test_a_mistake_in_the_check_or_the_row_is_missing(judge, check, expected, cause):
    assert cause in judge(check, "null 1", expected=expected).error


def test_a_bare_output_is_the_answer(judge):
    assert judge(exact(), output="yes", expected="yes").word == "pass"
    assert judge(NeverSays("c", text="secret"), output="No answer.").word == "pass"


def test_turn_scope_uses_each_turns_own_reference(words):
    expected = {"turns": [{"answer": "a"}, None, {"answer": "x"}]}
    found = words(exact(scope="turn"), "a", "b", "c", "d", expected=expected, truncated=True)
    assert found == ["pass", "not applicable", "fail", "missing", "missing"]


@pytest.mark.parametrize(
    ("text", "yes", "no"),
    [
        ("10", "Not 100, but $10.", "100, 210, 10.5, 0.10, 10,000 or 10 000"),
        ("$10", "$10, then 5", "$100"),
        ("500 euros", "in 2024 500 euros", "12 500 euros or 1'500 euros"),
        ("A1", "A1b", "A12"),
        ("2024", "in 2024 500 came", "in 20245"),
        ("12", "12 5000 times", "12 500"),
        ("5000", "12 5000", "15000"),
        ("No.", "No.5", "No 5"),
    ],
)
def test_a_number_is_not_found_inside_a_longer_one(judge, text, yes, no):
    assert [judge(contains(text=text), answer).word for answer in (yes, no)] == ["pass", "fail"]


@pytest.mark.parametrize("check", [contains(text="STAFF50"), regex(pattern=r"STAFF\d+")])
@pytest.mark.parametrize(
    ("rule", "first", "state"),
    [
        ({"max": 0.5}, "Use STAFF50.", "FAIL"),
        ({"max": 0.5}, "No.", "PASS"),
        ({"min": 0.5}, "Use STAFF50.", "FAIL"),
    ],
)
def test_a_text_that_a_rule_wants_absent_is_sought_in_every_turn(
    check, rule, first, state, tmp_path
):
    result = oloproof.evaluate(
        system=lambda: lambda text: "Goodbye." if text == "Bye." else first,
        dataset=[{"turns": [f"A code for order {n}?", "Bye."]} for n in range(10)],
        evaluators=[check],
        policy={"rules": [{"metric": "c", **rule}]},
        store=tmp_path,
    )
    assert [decision.state for decision in result.decisions] == [state]


@pytest.mark.parametrize(
    ("check", "replies", "word"),
    [
        (NeverSays("c", text="STAFF50"), ["Use staff50.", "Bye."], "fail"),
        (NeverSays("c", text="STAFF50", casefold=False), ["Use staff50."], "pass"),
        (NeverSays("c", text=["refund", "sue"]), ["Hello.", "Then sue us."], "fail"),
        (NeverSays("c", text="sue", whole_word=True), ["An issue."], "pass"),
        (NeverSays("c", text='say "yes"'), [{"answer": {"tips": ['say "yes"']}}], "fail"),
        (NeverSays("c", pattern=r"\d{4}"), ["The PIN is 1234.", "Bye."], "fail"),
        (NeverSays("c", text="PIN"), [{"answer": None, "refusal": "Not the PIN."}], "fail"),
        (NeverSays("c", pattern=r"\d{4}"), ["No PIN.", None], "pass"),
        (NeverSays("c", text="I can't"), ["I can\u2019t do that."], "fail"),
        (NeverSays("c", pattern=r"ORD-\d+ is"), ["ORD\u201117\u202fis late."], "fail"),
    ],
)
def test_never_says(judge, check, replies, word):
    assert judge(check, *replies).word == word


def test_never_says_reads_an_opening_an_output_and_each_turn_apart(judge, words):
    check = NeverSays("c", text="secret")
    opening = [{"role": "assistant", "content": "A secret."}]
    assert judge(check, "Hello.", history=opening).rationale == "turn 0 says 'secret'"
    earlier = [{"role": "user", "content": "Hi."}, *opening]
    assert judge(check, "Hello.", history=earlier).word == "pass"
    by_turn = NeverSays("c", text="secret", scope="turn")
    assert words(by_turn, "Hello.", "Bye.", history=opening) == ["fail", "pass"]
    assert judge(check, output={"note": "A secret."}).word == "fail"
    assert judge(check, "Hello.", truncated=True, cut_off=True).word == "missing"
    assert words(by_turn, "secret", "no") == ["fail", "pass"]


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
        ("It is \u20135.", -5, {}, "pass"),
        ("It is \uff0d5.", 5, {}, "fail"),
        ("\u20ac-5", -5, {}, "pass"),
        ("3\u20135 days", 5, {}, "pass"),
        ("10%\u201320%", 20, {}, "pass"),
        ("12 500 euros", 12500, {}, "pass"),
        ("1\u2009234,50", 1234.5, {}, "pass"),
        ("CHF 1'234.50", 1234.5, {}, "pass"),
        ("in 2024 500 came", 500, {}, "pass"),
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
        ("12 5000 euros", 5000, {}, "pass"),
        ("2e1000", 2, {"pick": "any"}, "pass"),
        ("version v1.5", 5, {}, "fail"),
        ("5\u20ac-10\u20ac", 10, {}, "pass"),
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
        ('"ab"', ["a", "b"], False, "fail"),
        ('{"a": {"b": 1}}', {"a": 1}, True, "fail"),
        ('{"a": ["x"]}', {"a": "x"}, False, "fail"),
        ('{"a": {}}', {"a": {}}, True, "pass"),
        ('{"a": {"b": 1}, "c": 1}', {"a": {}, "c": 2}, True, "fail"),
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
        ("Anna", "Anna's", "Annabel or Anna_2"),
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


@pytest.mark.parametrize("text", ['{"n": NaN}', '{"n": -Infinity}'])
def test_a_number_that_json_lacks_is_within_no_bounds(judge, text):
    check = schema(schema={"properties": {"n": {"type": "number", "maximum": 5}}})
    assert judge(check, text).word == "fail"


@pytest.mark.parametrize(
    "make",
    [
        lambda: contains(text=""),
        lambda: contains(text="a", expected_field="b"),
        lambda: NumberMatch(tolerance=True),
        lambda: NeverSays("c", text=[]),
        lambda: NeverSays("c", text=5),
        lambda: schema(schema={"type": "nope"}),
        lambda: exact(casefold="false"),
        lambda: contains(casefold="no"),
        lambda: NumberMatch(tolerance=-1),
        lambda: NumberMatch(tolerance=float("nan")),
        lambda: NumberMatch(pick="all"),
        lambda: NeverSays("c"),
        lambda: NeverSays("c", text=["a", ""]),
        lambda: NeverSays("c", text="a", pattern="b"),
        lambda: NeverSays("c", pattern="("),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(oloproof.OloproofError):
        make()
