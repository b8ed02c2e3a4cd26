import datetime
import enum
import functools
import re
import subprocess
import sys

import numpy
import pytest

from oloproof.evaluators import (
    NOT_APPLICABLE,
    Contains,
    Evaluator,
    EveryTurn,
    ExactMatch,
    JsonSchema,
    MaxLatency,
    NoToolLoop,
    Regex,
    ToolCalled,
    ToolNotCalled,
    ToolOrder,
    Verdict,
    evaluator,
)
from oloproof.evaluators.apply import apply
from oloproof.evaluators.fingerprint import specify
from oloproof.model.case import Case, Recording
from oloproof.model.conversation import Conversation, read_reply
from oloproof.model.errors import SetupError
from oloproof.systems.waiter import Waiter


def words(check, *replies, expected=None, declared=None, latency=None):
    turns = tuple(read_reply(r, index=n, latency=latency) for n, r in enumerate(replies, 1))
    conversation = Conversation(turns=turns, declared_turns=declared or len(turns))
    case, recording = (
        Case(id="c", input={}, expected=expected),
        Recording(conversation=conversation),
    )
    with Waiter() as wait:
        return ", ".join(j.word for j in apply(check, specify(check), case, recording, wait, ()))


def calls(*names, **arguments):
    return {"answer": "ok", "tool_calls": [{"name": n, "arguments": arguments} for n in names]}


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
        (exact(field="lable"), {"answer": "", "label": 1}, {"lable": 1}, "missing"),
        (contains(text="on"), None, None, "fail"),
        (contains(text=["a", "z"]), "abc", None, "fail"),
        (contains(text="B", casefold=True), "abc", None, "pass"),
        (contains(expected_field="n"), "it is 42", {"n": 42}, "pass"),
        (contains(expected_field="n"), "abc", {"n": ""}, "missing"),
        (contains(expected_field="n"), "abc", {"n": []}, "missing"),
        (regex(pattern=r"\d+"), "a 1", None, "pass"),
        (regex(pattern=".*"), None, None, "fail"),
        (schema(schema={"required": ["a"]}), '{"a": 1}', None, "pass"),
        (schema(schema={"required": ["a"]}), {"answer": {"b": 1}}, None, "fail"),
        (schema(schema={"required": ["a"]}), "Sorry, no.", None, "fail"),
        (schema(schema={"required": ["a"]}), None, None, "fail"),
        (schema(schema={"type": "string", "maxLength": 2}), "42", None, "pass"),
        (schema(schema={"enum": ["yes"]}), "yes", None, "pass"),
        (schema(schema={"$ref": "urn:elsewhere"}), "1", None, "missing"),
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
        (ToolOrder(order=["a", "b"]), calls("x", "a", "b", "a", "b"), None, "pass"),
        (ToolOrder(order=["a", "b"]), calls("b", "a", "b"), None, "fail"),
        (ToolOrder(order=["a", "b"]), calls("a"), None, "pass"),
        (ToolOrder(order=["a", "b"], require_all=True), calls("a"), None, "fail"),
        (NoToolLoop(), calls("a", "b", "a", "b"), None, "pass"),
        (NoToolLoop(), calls("a", "b", "a", "b", "a"), None, "fail"),
    ],
)
def test_built_in_checks(check, reply, expected, word):
    assert words(check, reply, expected=expected) == word


def test_turn_scope_uses_each_turns_own_reference():
    expected = {"turns": [{"answer": "a"}, None, {"answer": "x"}]}
    found = words(exact(scope="turn"), "a", "b", "c", "d", expected=expected, declared=5)
    assert found == "pass, not applicable, fail, missing, missing"


def test_latency():
    check = MaxLatency(seconds=2)
    assert [words(check, "a", latency=value) for value in (2, 2.1, None)] == [
        "pass",
        "fail",
        "missing",
    ]


def test_every_turn():
    @evaluator("a", scope="turn")
    async def starts_with_a(subject):
        return NOT_APPLICABLE if subject.turn.answer == "-" else subject.turn.answer[0] == "a"

    check = EveryTurn(starts_with_a)
    assert words(check, "a", "-", "ab") == "pass"
    assert words(check, "a", "", "b") == "fail"
    assert words(check, "a", declared=2) == "missing"
    assert words(check, "-") == "not applicable"


def fails():
    raise AssertionError("too long")


@pytest.mark.parametrize(
    ("give", "score_range", "word"),
    [
        (lambda: numpy.bool_(True), None, "pass"),
        (lambda: Verdict(False, rationale="no"), None, "fail"),
        (lambda: Verdict(None), None, "missing"),
        (fails, None, "fail"),
        (fails, (0, 1), "0"),
        (fails, (1, 5), "missing"),
        (lambda: 1, None, "missing"),
        (lambda: [True], None, "missing"),
        (lambda: numpy.float32(2.5), (1, 5), "2.5"),
        (lambda: float("inf"), (1, 5), "missing"),
        (lambda: "3", (1, 5), "missing"),
        (sys.exit, None, "missing"),
        (pytest.skip, None, "missing"),
    ],
)
def test_what_an_evaluator_may_return(give, score_range, word):
    assert words(evaluator("c", score_range=score_range)(lambda subject: give()), "a") == word


@pytest.mark.parametrize(
    "make",
    [
        lambda: evaluator(len),
        lambda: specify(evaluator("c", scope="turns")(len)),
        lambda: specify(evaluator("c", score_range=(5, 1))(len)),
        lambda: specify(evaluator("c.pass^2")(len)),
        lambda: contains(text=""),
        lambda: schema(schema={"type": "nope"}),
        lambda: ToolCalled(),
        lambda: ToolOrder(order="ab"),
        lambda: ToolOrder(order={"a", "b"}),
        lambda: ToolOrder(order=[len, max]),
        lambda: ToolOrder(order=["a", "b"], require_all="no"),
        lambda: exact(casefold="false"),
        lambda: contains(casefold="no"),
        lambda: ToolNotCalled(name=""),
        lambda: EveryTurn(evaluator("c", score_range=(0, 1))(len)),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(SetupError):
        make()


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
    with pytest.raises(SetupError, match=r'"order.*no call could match'):
        ToolNotCalled(name="refund", arguments={"order": value})


@pytest.mark.parametrize(
    "value", [pytest.approx([20]), (20,), [enum.IntEnum("Amount", {"ALL": 20}).ALL], bool]
)
def test_an_argument_may_be_anything_that_can_equal_json(value):
    check = ToolNotCalled(name="refund", arguments={"amounts": value, "note": None})
    assert words(check, calls("refund", amounts=[20], note=None)) == "fail"


@pytest.mark.parametrize("text", ['{"n": NaN}', '{"n": -Infinity}'])
def test_a_number_that_json_lacks_is_within_no_bounds(text):
    check = schema(schema={"properties": {"n": {"type": "number", "maximum": 5}}})
    assert words(check, text) == "fail"


def shorter_than(limit):
    count = 0

    def check(subject):
        nonlocal count
        count += 1
        return len(subject.output) < limit

    return evaluator("short")(check)


class Custom(Evaluator):
    criterion = "custom"

    def __init__(self, *, words):
        self.words, self.seen = words, object()


def test_a_fingerprint_follows_meaning_and_not_state():
    def of(check):
        return specify(check).fingerprint

    used = shorter_than(5)
    words(used, "a")
    assert of(used) == of(shorter_than(5)) != of(shorter_than(6))
    assert of(Custom(words={"a", "b"})) == of(Custom(words={"b", "a"})) != of(Custom(words={"a"}))
    assert of(exact(field="answer")) == of(exact()) != of(exact(casefold=True))
    first = evaluator("c")(lambda subject: True)
    second = evaluator("c")(lambda subject: False)
    assert of(first) != of(second)


def test_a_built_in_fingerprint_is_the_same_in_every_process_and_release():
    code = (
        "from oloproof.evaluators import Regex;"
        "from oloproof.evaluators.fingerprint import specify;"
        "print(specify(Regex(criterion='c', pattern='a')).fingerprint)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert (
        printed.strip()
        == specify(regex(pattern="a")).fingerprint
        == "7708a9d74da2a2082ce735be9b2aaa7a"
    )
