"""What plugins add through our hooks."""

import pytest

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


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("type: short\n    limt: 2", ':3: short takes no argument "limt"; did you mean "limit"?'),
        ("criterion: good", ':2: an evaluator needs a "type"'),
        ("type: shrt", ':2: unknown evaluator type "shrt"; did you mean "short"?'),
        ("shrt", ':2: no evaluator is called "shrt"'),
        ("{type: regex, criterion: r, pattern: (}", ":2: "),
    ],
)
def test_a_mistake_in_the_listed_evaluators_has_its_line(shop, entry, message):
    shop.write("conftest.py", PLUGIN)
    shop.write("oloproof.yaml", f"evaluators:\n  - {entry}")
    run = shop.run()
    assert (run.ret, f"oloproof.yaml{message}" in run.text) == (4, True)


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
        ("def pytest_oloproof_reply_readers():\n    return [3]", "must have claims(reply)"),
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


FORMAT_AND_READER = """
class Tickets:
    name = "tickets"
    def claims(self, row):
        return "ticket" in row
    def read(self, rows):
        return ({"id": row["ticket"], "turns": [row["text"]]} for row in rows)

class Envelopes:
    def claims(self, reply):
        return isinstance(reply, bytes)
    def read(self, reply):
        return reply.decode()

def pytest_oloproof_dataset_formats():
    return [Tickets()]

def pytest_oloproof_reply_readers():
    return [Envelopes()]
"""


@pytest.mark.parametrize(
    ("marker", "mode"),
    [("", []), ("format='tickets'", []), pytest.param("", ["-n1"], marks=pytest.mark.processes)],
)
def test_a_plugin_adds_a_dataset_format_and_a_reply_reader(shop, marker, mode):
    shop.write("conftest.py", FORMAT_AND_READER)
    shop.rows({"ticket": n, "text": f"right {n}"} for n in range(12))
    shop.suite(marker=marker, adapter="@pytest.fixture\ndef adapter():\n    return str.encode")
    assert (shop.run(*mode).ret, shop.counts()) == (0, (12, 0))
