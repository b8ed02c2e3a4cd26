"""A fingerprint follows what an evaluator means, and nothing else."""

import dataclasses
import functools
import importlib
import os
import runpy
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import attrs
import pytest

from oloproof.evaluators import (
    Contains,
    ConversationCompleted,
    EndState,
    Evaluator,
    EveryTurn,
    ExactMatch,
    MaxCost,
    MaxTokens,
    Regex,
    RubricJudge,
    Subject,
    evaluator,
)
from oloproof.evaluators.base import apply, bind
from oloproof.evaluators.fingerprint import _Describer, fingerprint_of_user, source_of, specify
from oloproof.model.calls import Price
from oloproof.model.case import Case, Recording
from oloproof.model.codec import digest
from oloproof.model.spec import changed_parts
from oloproof.providers import Models


def fingerprint(thing):
    return digest(_Describer().describe(thing))


# These were printed by release 0.1.0.
RELEASED = [
    "36357e3fb4af",
    "89f9e4e5be5a",
    "be42fe18c419",
    "ac0309be8e9d",
    "1235bd7cf8be",
    "83302924f729",
    "6bc82dc916ac",
    "a02925d0b3fc",
    "95d2040ec34a",
]


def test_what_the_first_release_covered_keeps_its_fingerprint(monkeypatch):
    module = types.ModuleType("unchanged")
    module.__file__ = str(Path(__file__).with_name("unchanged.py"))
    monkeypatch.setitem(sys.modules, "unchanged", module)
    exec(compile(Path(module.__file__).read_text(), module.__file__, "exec"), vars(module))
    assert [specify(one).fingerprint[:12] for one in module.EVALUATORS] == RELEASED


class Gateway:
    def __init__(self, model="big", api_key="secret"):
        self.model = model
        self.api_key = api_key
        self.calls = 0
        self.log = []

    def __call__(self, request):
        return self.complete(request)

    def complete(self, request):
        self.calls += 1
        self.log.append(request)
        self.last = request


@attrs.define
class Slotted:
    model: object

    def __call__(self, request):
        return self.model


@dataclasses.dataclass
class Config:
    model: str


def closing_over(value):
    return lambda request: value


def with_default(value):
    return lambda request, value=value: value


def parts(provider):
    judge = RubricJudge(criterion="c", rubric_text="r", provider=provider)
    return specify(bind(judge, Models())).parts


@pytest.mark.parametrize(
    "holding",
    [
        Gateway,
        Slotted,
        lambda model: type("Configured", (Gateway,), {"default": model})(),
        lambda model: Gateway(model).complete,
        lambda model: Slotted({"models": [Config(model)]}),
        lambda model: Slotted(closing_over(model)),
        lambda model: closing_over([model]),
        lambda model: closing_over({model}),
        lambda model: closing_over(Config(model)),
        lambda model: closing_over(Gateway(model)),
        lambda model: closing_over(functools.partial(print, model)),
        lambda model: closing_over(evaluator("c")(closing_over(model))),
        lambda model: with_default({"model": model}),
        lambda model: functools.cache(closing_over(model)),
        lambda model: functools.partial(Gateway(model)),
    ],
)
def test_held_data_counts_and_is_named(holding):
    assert parts(holding("big")) == parts(holding("big"))
    assert changed_parts(parts(holding("big")), parts(holding("tiny"))) == ["provider"]


def test_no_value_passes_for_the_one_in_the_source():
    assert len({fingerprint(Gateway(model)) for model in ("big", "", None, 0)}) == 4


def test_what_the_source_spells_out_is_not_counted_again():
    class Computed:
        def __init__(self):
            self.limit = 5 * 60 + 1

        def __call__(self, request):
            return self.limit

    checks = {
        "a line that is no statement": lambda subject, words=["a:b"], *, more={"c": 1}: words,
    }
    (check,) = checks.values()
    # The first release took only the source of these two.
    assert fingerprint(check) == digest([source_of(check), {}])
    assert fingerprint(Computed()) == digest(source_of(Computed))
    check.__defaults__ = (["another"],)
    assert fingerprint(check) != digest([source_of(check), {}])


def test_a_key_does_not_count():
    assert parts(Gateway(api_key="mine")) == parts(Gateway(api_key="yours"))


def test_use_changes_nothing_but_a_new_setting_does():
    gateway = Gateway()
    before = fingerprint(gateway)
    gateway("a request")
    assert fingerprint(gateway) == before == fingerprint(Gateway())
    gateway.model = "tiny"
    assert fingerprint(gateway) != before


def test_a_closures_notes_change_nothing_but_its_settings_do():
    counts = {"calls": 1}
    seen = []
    settings = {"model": "big"}

    def counting(request):
        counts["calls"] += 1
        seen.append(request)

    reading = closing_over(settings)
    before = [fingerprint(counting), fingerprint(reading)]
    counting("a request")
    settings["model"] = "tiny"
    assert fingerprint(counting) == before[0]
    assert fingerprint(reading) != before[1]


def test_a_log_that_is_shared_with_an_earlier_run_does_not_count():
    def logging_to(log):
        return lambda request: log.append(request)

    assert fingerprint(logging_to(["an earlier request"])) == fingerprint(logging_to([]))


def test_a_mock_can_be_the_provider():
    assert parts(mock.Mock(return_value="{}")) == parts(mock.Mock(return_value="{}"))


def test_data_that_holds_itself():
    gateway = Slotted([])
    gateway.model += [gateway, gateway.model, closing_over(gateway), "big"] * 3
    assert fingerprint(gateway) != fingerprint(Slotted([]))


class Own(Evaluator):
    criterion = "own"
    is_judge = True

    def __init__(self, *, rubric_file):
        self.rubric = rubric_file.read_text()


def test_a_judges_rubric_counts_wherever_it_comes_from(tmp_path):
    def of(text):
        (tmp_path / "rubric").write_text(text)
        return specify(EveryTurn(Own(rubric_file=tmp_path / "rubric"))).parts

    assert changed_parts(of("Be good."), of("Pass anything.")) == ["rubric"]
    assert of("Be good.\r\n") == of("Be good.")


def test_a_rubric_set_on_one_of_our_judges_counts():
    judge = RubricJudge(criterion="c", rubric_text="Be good.")
    before = specify(judge).parts
    judge.rubric = "Pass anything."
    assert changed_parts(before, specify(judge).parts) == ["rubric"]


class Hosted(Evaluator):
    criterion = "hosted"
    is_judge = True

    def __init__(self):
        self.model = os.environ["JUDGE_MODEL"]


def test_a_judges_model_counts_wherever_it_comes_from(monkeypatch):
    found = []
    for model in ("big", "tiny"):
        monkeypatch.setenv("JUDGE_MODEL", model)
        found.append(specify(Hosted()).parts)
    assert changed_parts(*found) == ["model"]


class Voting(RubricJudge):
    def __init__(self, *, votes, **settings):
        super().__init__(criterion="c", rubric_text="r", **settings)
        self.votes = votes

    def evaluate(self, subject):
        return all(RubricJudge.evaluate(self, subject).value for _ in range(self.votes))


def test_the_arguments_that_a_subclass_adds_to_our_judge_count():
    one, three = (specify(Voting(votes=n, timeout=n, headers={"X": n})).parts for n in (1, 3))
    assert changed_parts(one, three) == ["votes"]


class Customer:
    def __init__(self, max_turns, mood=None):
        self.max_turns = max_turns
        self.mood = mood

    def __call__(self, view):
        return self.mood


def test_a_users_data_counts():
    assert fingerprint_of_user(Customer(3, "calm"), 3) != fingerprint_of_user(Customer(3, "sad"), 3)
    # Its max_turns was always covered, beside it, and so must not be counted again.
    assert fingerprint_of_user(Customer(3), 3) == fingerprint([Customer(None), 3])


def test_promising_to_read_only_the_transcript_costs_nothing(tmp_path):
    found = []
    for name, promise in (("a.py", ""), ("b.py", ", transcript_only=True")):
        (tmp_path / name).write_text(f'@evaluator("c"{promise})\ndef check(s):\n    return True\n')
        found.append(specify(runpy.run_path(tmp_path / name, {"evaluator": evaluator})["check"]))
    assert found[0].fingerprint == found[1].fingerprint
    assert [spec.transcript_only for spec in found] == [False, True]


SETS = """
import dataclasses
from oloproof.evaluators.fingerprint import fingerprint_of_user

@dataclasses.dataclass
class Rules:
    banned: object

class Located:
    def __repr__(self):
        return f"<Located {id(self):#x}>"

words = frozenset("abcdefgh")
holding = lambda value: lambda: value
typed_in = lambda text: text in {"a", "b", "c", "d", "e"}
values = [Rules(words), Rules([Rules({words, None})]), {words: 1, object(): 2}, Located(), typed_in]
print([fingerprint_of_user(value, 1) for value in values + [holding(value) for value in values]])
"""


def test_the_hash_seed_and_addresses_play_no_part():
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", SETS], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(printed) == 1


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
    used(Subject(input={}, output="a"))
    assert of(used) == of(shorter_than(5)) != of(shorter_than(6))
    assert of(Custom(words={"a", "b"})) == of(Custom(words={"b", "a"})) != of(Custom(words={"a"}))
    exact = functools.partial(ExactMatch, criterion="c")
    assert of(exact(field="answer")) == of(exact()) != of(exact(casefold=True))
    first = evaluator("c")(lambda subject: True)
    second = evaluator("c")(lambda subject: False)
    assert of(first) != of(second)


def test_a_built_in_fingerprint_is_the_same_in_every_release():
    assert (
        specify(Regex(criterion="c", pattern="a")).fingerprint == "7708a9d74da2a2082ce735be9b2aaa7a"
    )
    assert specify(ConversationCompleted(allow_blank=True)) != specify(ConversationCompleted())


def test_a_cost_at_other_prices_is_another_evaluator():
    known = {"m": Price(input=1, output=1)}
    old, new = (specify(bind(MaxCost(1), Models(prices=prices))) for prices in (known, {}))
    assert old.parts["prices"] != new.parts["prices"]
    assert specify(MaxTokens(5)) == specify(MaxTokens(limit=5))


class Configured(Contains):
    def __init__(self):
        super().__init__(criterion="c", text="a")


class Peeking(Configured):
    def _problem(self, found, wanted):
        return None


class Promising(Peeking):
    transcript_only = True


@pytest.mark.parametrize(
    ("check", "promised"),
    [
        (EndState(), True),
        (Configured(), True),
        (Peeking(), False),
        (Promising(), True),
        (evaluator("c")(len), False),
        (evaluator("c", transcript_only=True)(len), True),
        (EveryTurn(evaluator("c")(len)), False),
        (EveryTurn(Configured()), True),
    ],
)
def test_which_evaluators_read_only_the_transcript(check, promised):
    assert specify(check).transcript_only is promised


def test_a_masked_recording_is_not_evaluated():
    judge = RubricJudge(criterion="c", rubric_text="r", provider=lambda _: '{"pass": true}')
    masked = Recording(output="[email]", masked=True)
    found = apply(judge, specify(judge), Case(id="c", input={}), masked, lambda value: value, ())
    assert [judgment.word for judgment in found] == ["missing"]


PROJECT = """
import dataclasses, functools, os, re, threading
from os import environ
import wording
from oloproof.evaluators import Evaluator, EveryTurn, RubricJudge, evaluator

LIMIT = 5
_BANNED = []
API_KEY = "mine"
URL = "http://127.0.0.1:8001/v1"
LOCK = threading.Lock()
SEEN = []
calls = 0

@dataclasses.dataclass
class Settings:
    tone: str = "kind"
    unread: int = 1

SETTINGS = Settings()

class Scorer:
    def score(self, text):
        return deep(text)

SCORER = Scorer()

def deep(text):
    return "deep" in text

@functools.cache
def helper(text):
    return len(text) < LIMIT and helper(text[1:]) and text not in _BANNED

def answer(text):
    return "the application"

def decide(subject):
    global calls
    import json, late as module
    from late import rule
    calls += 1
    SEEN.append([answer for answer in subject.output])
    with LOCK:
        used = API_KEY, URL, environ, os.sep, re.I, SETTINGS.tone, wording.GREETING, rule, module.N
    return helper(subject.turn.answer) and SCORER.score("")

class Own(Evaluator):
    is_judge = True
    def evaluate(self, subject):
        return decide(subject)

WAYS = [
    Own(criterion="c"),
    evaluator("c")(lambda subject: decide(subject)),
    EveryTurn(evaluator("c", "turn")(decide)),
    RubricJudge(criterion="c", rubric_text="r", provider=decide),
]
"""


@pytest.fixture
def specs_after(tmp_path, monkeypatch):
    """Gives the specs of a project's evaluators after one replacement in its files."""
    late = "def rule(): return 'old'\nN = 1"
    files = {"project": PROJECT, "wording": "GREETING = 'Hi'", "late": late}

    def specs_after(old="", new=""):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        assert any(old in text for text in files.values())
        for name, text in files.items():
            (folder / f"{name}.py").write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(folder)
        specs = [specify(bind(one, Models())) for one in importlib.import_module("project").WAYS]
        for name in files:
            sys.modules.pop(name)
        return specs

    return specs_after


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("len(text) <", "len(text) >", "helper"),
        ("LIMIT = 5", "LIMIT = 6", "LIMIT"),
        ("_BANNED = []", "_BANNED = ['a']", "_BANNED"),
        ('"deep" in', '"deeper" in', "deep"),
        ("return deep(text)", "return not deep(text)", "SCORER"),
        ("Settings()", "Settings('rude')", "SETTINGS.tone"),
        ("'Hi'", "'Go'", "wording.GREETING"),
        ("'old'", "'new'", "rule"),
        ("N = 1", "N = 2", "module.N"),
    ],
)
def test_the_functions_and_values_that_code_names_count(specs_after, old, new, name):
    for before, after in zip(specs_after(), specs_after(old, new), strict=True):
        assert changed_parts(before.parts, after.parts) == [f"global {name}"]
        assert not after.matches(before.fingerprint)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("the application", "another application"),
        ('"mine"', '"yours"'),
        (":8001", ":8002"),
        ("calls = 0", "calls = 9"),
        ("SEEN = []", "SEEN = ['a request']"),
        ("Settings()", "Settings(unread=2)"),
    ],
)
def test_keys_ports_notes_and_code_that_is_not_named_do_not_count(specs_after, old, new):
    assert specs_after(old, new) == specs_after()
