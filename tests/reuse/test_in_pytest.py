"""Recording and reuse under pytest: concurrency, xdist, shards, a kill and the debugger."""

import subprocess
import sys

import pytest
from reusing import model, rows

from oloproof.cli import main

REUSE = ("--oloproof-reuse", "--oloproof-baseline=main")
ADAPTER = """
from reusing import Agent

@pytest.fixture(params=SYSTEMS)
def adapter(request):
    changes = {"refund": os.environ.get("REFUND", "refunded"), "after": after}
    return Agent(os.environ["MODEL_URL"], stream=True, **changes)

def after(text):
    if os.environ.get("KILL") and "lookup 5" in repr(sys._getframe(1).f_locals["text"]):
        wait_until_stored(5)
        os.kill(os.getpid(), 9)
    if os.environ.get("BREAK"):
        raise ValueError(text)
    return text
"""


@pytest.fixture
def shop(shop, server, monkeypatch, request):
    server.script(model)
    monkeypatch.setenv("MODEL_URL", f"{server.url}/chat/completions")
    monkeypatch.setenv("PYTHONPATH", str(request.path.parents[1]), prepend=":")
    shop.rows(rows())
    shop.policy({"metric": "good", "max_regressions": 0})
    with_systems(shop, "v1")
    return shop


def with_systems(shop, *names):
    evaluators = '[Contains(criterion="good", text="Done")]'
    shop.suite(evaluators, prelude=f"SYSTEMS = {names}", adapter=ADAPTER)


def record(shop, server, *arguments, **options):
    assert shop.run("--oloproof-record", *arguments, gate=False, **options).ret == 0
    main(["export", "latest", "--output=main"])
    server.requests.clear()


def said(shop):
    trials = shop.project.resolve("latest").run.trials
    return {t.key[1:]: [turn.answer for turn in t.recording.conversation.turns] for t in trials}


@pytest.mark.parametrize(
    "how", ["", "--oloproof-concurrency=16", pytest.param("-n2", marks=pytest.mark.processes)]
)
def test_only_what_changed_is_paid_for(shop, server, monkeypatch, how):
    apart = how == "-n2"
    record(shop, server, *how.split(), apart=apart)
    before = said(shop)
    monkeypatch.setenv("REFUND", "refunded in full")
    result = shop.run(*REUSE, *how.split(), apart=apart)
    assert (result.ret, len(server.requests)) == (0, 2)
    assert shop.result["reuse"] == {"reused_calls": 30, "live_calls": 2, "untouched": 6}
    assert [key[1] for key in sorted(before) if before[key] != said(shop)[key]] == ["c0", "c4"]
    assert "the result of `refund`, 2 conversations" in result.text


def test_shards_record_and_reuse(shop, server, capsys):
    def in_shards(name, *arguments):
        for shard in "12":
            assert shop.run(f"--oloproof-shard={shard}/2", *arguments, gate=False).ret == 0
            main(["export", "latest", f"--output={name}{shard}"])
        main(["merge", f"{name}1", f"{name}2", f"--output={name}"])

    in_shards("main", "--oloproof-record")
    before = said(shop)
    in_shards("change", *REUSE)
    assert (len(server.requests), said(shop)) == (32, before)
    assert not main(["compare", "change", "main", "--policy=release.yaml"])
    assert "Reused 32 of 32 model calls" in capsys.readouterr().out
    assert main(["merge", "main1", "change2"]) == 4


def test_no_reply_crosses_between_systems(shop, server):
    with_systems(shop, "v1", "v2")
    record(shop, server)
    before = said(shop)
    assert (shop.run(*REUSE).ret, said(shop), server.requests) == (0, before, [])
    assert before["v1", "c0", 0] != before["v2", "c0", 0]

    with_systems(shop, "v1")
    record(shop, server)
    with_systems(shop, "v1", "v2")
    shop.run(*REUSE)
    assert shop.result["reuse"] == {"reused_calls": 32, "live_calls": 32, "untouched": 8}


@pytest.mark.processes
def test_a_kill_loses_no_recorded_trial(shop, server, monkeypatch):
    monkeypatch.setenv("KILL", "1")
    assert shop.run("--oloproof-record", gate=False, apart=True).ret == -9
    monkeypatch.delenv("KILL")
    server.requests.clear()
    assert shop.run("--oloproof-record", "--oloproof-resume=latest", gate=False).ret == 0
    assert len(server.requests) == 3 * 4
    assert shop.run("--oloproof-offline", "--oloproof-baseline=latest").ret == 0
    assert shop.result["reuse"]["untouched"] == 8


@pytest.mark.processes
def test_a_failure_is_stepped_through_offline_with_no_key(shop, server, monkeypatch):
    monkeypatch.setenv("BREAK", "1")
    recorded = shop.run("--oloproof-record", gate=False)
    assert "--oloproof-offline" in recorded.text.partition("rerun one:")[2].splitlines()[0]
    (trial,) = [t for t in shop.project.resolve("latest").run.trials if t.case_id == "c3"]
    server.requests.clear()
    shop.write("conftest.py", "import os; os.environ['OPENAI_API_KEY']")
    options = ["-kc3", "--oloproof-baseline=latest", "--oloproof-offline", "--pdb"]
    command = [sys.executable, "-m", "pytest", *shop.arguments(options, False, ())]
    done = subprocess.run(command, input="p text\nc\n", capture_output=True, text=True)
    assert f"(Pdb) '{trial.recording.error.removeprefix('ValueError: ')}'" in done.stdout
    assert (done.returncode, server.requests) == (1, [])


def test_nothing_of_it_is_loaded_without_the_options(shop, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("oloproof.reuse")]:
        monkeypatch.delitem(sys.modules, name)
    assert shop.run(gate=False).ret == 0
    assert "oloproof.reuse" not in sys.modules
