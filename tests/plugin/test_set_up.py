"""Mistakes in set-up are found before any conversation runs, and say what to do."""

import json
import sys

import pytest
from commands import cli  # noqa: F401

SYSTEM = """
@pytest.fixture(scope="module")
def adapter():
    @system(name="bot", version="1")
    def bot(input):
        log("ask", input)
        return "right"
    return bot
"""
AMBIGUOUS = """
def pytest_generate_tests(metafunc):
    metafunc.parametrize("x", ["a", "a-b"])
    metafunc.parametrize("y", ["b-c", "c"])
"""


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        ({"adapter": ""}, 'no "adapter" fixture'),
        ({"marker": "parallel_fixtures=['adaptor']"}, 'did you mean "adapter"'),
        ({"marker": "parallel_fixtures=3"}, "a list of fixtures' names"),
        ({"adapter": "@pytest.fixture\ndef adapter():\n    Bot()"}, "must give a session"),
        (
            {"adapter": "@pytest.fixture(scope='module')\ndef adapter(): return Bot()"},
            "module scope",
        ),
        ({"prelude": AMBIGUOUS, "arguments": "x, y"}, "the same ids"),
        ({"marker": "repeat=2"}, 'did you mean "repeats"'),
        ({"marker": "repeats=0"}, "1 or more"),
        ({"marker": "stops_on='Handoff'"}, "exception classes"),
        ({"marker": "dataset='cases.jsonl'"}, "takes one dataset"),
        ({"marker": "name=3"}, "name must be a string"),
        ({"marker": "recorded=True, repeats=2"}, "cannot be repeated"),
        ({"marker": "user='a customer'"}, "user must be a callable"),
        ({"marker": "user=lambda view: 'hi'", "adapter": SYSTEM}, "needs a session to talk to"),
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
        "timeout=soon",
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


@pytest.mark.parametrize("shard", ["5/4", "0/4", "1"])
def test_a_shard_is_one_of_so_many(shop, shard):
    run = shop.run(f"--oloproof-shard={shard}", gate=False)
    assert (run.ret, "takes 1/N to N/N" in run.text) == (4, True)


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


@pytest.mark.processes
@pytest.mark.parametrize("has_ini", [True, False])
@pytest.mark.parametrize(
    "option", [["--oloproof-policy", "../release.yaml"], ["--oloproof-policy=../release.yaml"]]
)
def test_the_policy_option_works_from_a_subfolder(shop, monkeypatch, option, has_ini):
    if not has_ini:
        (shop.path / "tox.ini").unlink()
    (shop.path / "sub").mkdir()
    for name in ("test_chat.py", "cases.jsonl"):
        (shop.path / name).rename(shop.path / "sub" / name)
    monkeypatch.chdir(shop.path / "sub")
    command = [sys.executable, "-m", "pytest", "-pno:hypothesispytest", *option]
    assert shop.pytester.run(*command).outlines[-1].startswith("oloproof gate: ALLOW")


@pytest.mark.processes
def test_a_spaced_path_that_moves_the_root_is_refused(shop, tmp_path):
    policy = tmp_path / "release.yaml"
    policy.write_text(json.dumps({"rules": [{"metric": "good", "min": 0.5}]}))
    run = shop.pytester.run(sys.executable, "-m", "pytest", "--oloproof-policy", policy)
    assert run.ret == 4
    assert f"--oloproof-policy={policy}" in run.stderr.str()


def test_a_policy_with_no_suite_is_refused(shop):
    shop.write("test_chat.py", "def test_plain():\n    pass")
    run = shop.run()
    assert run.ret == 4
    assert "no test marked" in run.text


def test_an_empty_policy_option_is_refused(shop):
    run = shop.run("--oloproof-policy=", gate=False)
    assert (run.ret, "--oloproof-policy is empty" in run.text) == (4, True)


def test_bad_settings_are_refused_plainly_in_a_first_run_with_no_option(shop):
    shop.write("oloproof.yaml", "price: {}")
    run = shop.pytester.runpytest_inprocess("-pno:asyncio")
    assert (run.ret, "UsageError" in run.stdout.str()) == (4, False)
    assert run.errlines[0].startswith("ERROR: oloproof.yaml:1")


def test_a_stale_result_does_not_outlive_a_run_that_stops_early(shop):
    assert shop.run().ret == 0
    shop.policy({"metric": "god", "min": 0.5})
    run = shop.run()
    assert run.ret == 4
    assert 'release.yaml:4: rule "god" names metric "god"; did you mean "good"?' in run.text
    assert not (shop.path / "result.json").exists()
    assert len(shop.calls()) == 24


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"turns": ["a"], "expcted": 1}', 'did you mean "expected"'),
        ('{"turns": ["a"], "id": 1, "id": 2}', "id"),
        ('{"turns": ["a"]', "JSON"),
    ],
)
def test_a_bad_row_stops_the_run_with_its_line(shop, row, message):
    shop.write("cases.jsonl", '{"turns": ["fine"]}\n' + row)
    run = shop.run("--continue-on-collection-errors")
    assert run.ret == 2
    assert "cases.jsonl:2" in run.outlines[-1]
    assert message in run.outlines[-1]
    assert "Traceback" not in run.text
    assert shop.calls() == []


@pytest.mark.processes
@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("test_chat.py", "syntax error(", []),
        ("test_chat.py", "syntax error(", ["-n1"]),
        ("conftest.py", "syntax error(", []),
        ("cases.jsonl", "{", []),
    ],
)
def test_a_session_that_dies_in_collection_is_a_run_that_blocks(shop, cli, name, text, options):  # noqa: F811
    shop.run()
    shop.write(name, text)
    assert shop.pytester.runpytest_inprocess("-pno:asyncio", *options).ret != 0
    gated = cli("gate latest --policy release.yaml")
    assert (gated.code, name in gated.out) == (2, True)
    assert cli("gate latest~1 --policy release.yaml").code == 0


@pytest.mark.parametrize("rule", [{"metric": "god", "min": 0.5}, {"metric": "good", "mni": 0.5}])
def test_a_refused_session_hides_the_older_run_from_the_gate_but_not_as_a_baseline(shop, cli, rule):  # noqa: F811
    shop.run()
    shop.policy(rule)
    assert shop.run().ret == 4
    shop.policy()
    assert cli("gate latest --policy release.yaml").code == 2
    assert shop.run("--oloproof-baseline=latest").ret == 0


def test_a_broken_conftest_leaves_no_green_report(shop):
    shop.run()
    shop.write("conftest.py", "syntax error(")
    assert (shop.run().ret, (shop.path / "result.json").exists()) == (4, False)
