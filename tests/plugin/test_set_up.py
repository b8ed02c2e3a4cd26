"""Mistakes in set-up are found before any conversation runs, and say what to do."""

import pytest

SYSTEM = """
@pytest.fixture(scope="module")
def adapter():
    @system(name="bot", version="1")
    def bot(input):
        log("ask", input)
        return "right"
    return bot
"""


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        ({"adapter": ""}, 'no "adapter" fixture'),
        ({"marker": "parallel_fixtures=['adaptor']"}, 'did you mean "adapter"'),
        ({"marker": "parallel_fixtures=3"}, "a list of fixtures' names"),
        ({"adapter": "@pytest.fixture\ndef adapter():\n    Bot()"}, "must give a session"),
        ({"marker": "repeat=2"}, 'did you mean "repeats"'),
        ({"marker": "repeats=0"}, "1 or more"),
        ({"marker": "stops_on='Handoff'"}, "exception classes"),
        ({"evaluators": "['conversation_complete']"}, 'did you mean "conversation_completed"'),
        ({"evaluators": "['regex']"}, "give its arguments in oloproof.yaml"),
        ({"evaluators": "[ConversationCompleted]"}, "write ConversationCompleted(...)"),
        ({"evaluators": "[len]"}, "add @evaluator"),
        ({"evaluators": "[good, good]"}, 'two evaluators measure "good"'),
        ({"evaluators": "[good, Regex(criterion='r', pattern='(')]"}, "bad pattern"),
        ({"evaluators": "[good, 'knowledge_retention']"}, "--oloproof-judge"),
        (
            {"evaluators": "[good, 'conversation_completed']", "adapter": SYSTEM},
            "records=(CONVERSATION,)",
        ),
        (
            {
                "prelude": "@pytest.mark.oloproof('cases.jsonl', name='test_chat')\n"
                "def test_x(): pass"
            },
            "already defined",
        ),
    ],
)
def test_bad_suites(shop, suite, message):
    shop.suite(**suite)
    run = shop.run()
    assert run.ret == 4
    assert message in run.text
    assert shop.calls() == []


@pytest.mark.parametrize(
    "option",
    [
        "concurrency=0",
        "concurrency=many",
        "timeout=-1",
        "timeout=nan",
        "shard=5/4",
        "shard=1",
        "repeats=1.5",
        "confirm=-1",
        "max-cost=0",
        "max-conversations=few",
        "seed=x",
        "judge=opnai:/gpt",
        "resume=latest",
        "baseline=default",
        "baseline=nowhere",
        "html=test_chat.py",
        "policy=absent.yaml",
    ],
)
def test_bad_options(shop, option):
    run = shop.run(f"--oloproof-{option}")
    assert run.ret == 4
    assert "Traceback" not in run.text
    assert shop.calls() == []


def test_a_missing_key_is_found_first_but_does_not_stop_collecting(shop, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    shop.suite("[good, KnowledgeRetention(model='openai:/m', base_url='https://judge.invalid/v1')]")
    run = shop.run()
    assert (run.ret, shop.calls()) == (4, [])
    assert "OPENAI_API_KEY" in run.text
    assert shop.run("--collect-only").ret == 0


def test_ini_twins(shop):
    shop.pytester.makeini("[pytest]\noloproof_store = kept\noloproof_concurrency = 2")
    shop.suite(
        adapter="@pytest.fixture\ndef adapter():\n"
        "    log('on', threading.current_thread().name)\n    return Bot()"
    )
    assert shop.run().ret == 0
    assert (shop.path / "kept/runs.sqlite").exists()
    assert set(shop.calls("on")) == {"oloproof-conversation"}


def test_fixtures_outside_a_suite_say_what_is_missing(pytester):
    pytester.makepyfile("def test_it(conversation): pass\ndef test_that(case): pass")
    run = pytester.runpytest_inprocess("-pno:asyncio", "-pno:randomly")
    run.assert_outcomes(errors=2)
    assert "needs a test marked" in run.stdout.str()


PLUGIN = """
from oloproof.evaluators import Evaluator, Regex

class Short(Evaluator):
    type_name = "short"
    def __init__(self, *, criterion="short", limit=5):
        self.criterion, self.limit = criterion, limit
    def evaluate(self, subject):
        return len(subject.output["answer"]) <= self.limit

def pytest_oloproof_evaluator_types():
    return [Short]
"""


def test_hooks_offer_types_and_evaluators_and_receive_the_result(shop):
    shop.write(
        "conftest.py",
        PLUGIN
        + """
def pytest_oloproof_evaluators(config):
    return [Regex(criterion="good", pattern="right"), Regex(criterion="unused", pattern="x")]

def pytest_oloproof_result(config, result):
    print("RESULT", result.gate.release_action.value, [m.metric for m in result.metrics])
""",
    )
    shop.suite("['short', 'good']")
    run = shop.run()
    assert run.text.count("RESULT") == 1
    assert "RESULT ALLOW ['short', 'good', 'test_chat']" in run.text


def test_oloproof_yaml_lists_the_default_evaluators(shop):
    shop.write("conftest.py", PLUGIN)
    shop.write("rubrics/r.md", "Be kind.")
    shop.write(
        "oloproof.yaml",
        """
        evaluators:
          - {type: short, criterion: good, limit: 2}
          - conversation_completed
          - type: every_turn
            evaluator: {type: regex, criterion: r, pattern: right, scope: turn}
        """,
    )
    shop.suite("None")
    assert shop.run().ret == 1
    assert [(m["metric"], m["estimate"]) for m in shop.result["metrics"]] == [
        ("conversation_completed", 1),
        ("good", 0),
        ("r_every_turn", 1),
        ("test_chat", 1),
    ]
    shop.write("oloproof.yaml", "evaluators:\n  - type: short\n    limt: 2")
    assert (
        'oloproof.yaml:3: short takes no argument "limt"; did you mean "limit"?' in shop.run().text
    )


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (PLUGIN, 'plugin "first" and plugin "conftest.py" both define the evaluator type "short"'),
        ("def pytest_oloproof_evaluator_types():\n    1 / 0", 'plugin "conftest.py" failed in'),
        ("def pytest_oloproof_evaluator_types():\n    return dict", "must return a list"),
        (
            "def pytest_oloproof_evaluator_types():\n    return [dict]",
            'plugin "conftest.py" offers',
        ),
        ("def pytest_oloproof_evaluators():\n    return [3]", 'plugin "conftest.py": 3 is not'),
        (
            "def pytest_oloproof_result():\n    raise SystemExit(0)",
            'plugin "conftest.py" failed in',
        ),
    ],
)
def test_a_faulty_plugin_is_named(shop, hook, message):
    shop.write("first.py", PLUGIN)
    shop.write("conftest.py", hook)
    shop.pytester.syspathinsert()
    run = shop.run("-pfirst")
    assert run.ret == 4
    assert message in run.text
