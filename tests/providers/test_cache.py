import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from model_server import ModelServer, chat, error, verdict

from oloproof.model.calls import Usage
from oloproof.model.errors import Unavailable
from oloproof.providers import Models
from oloproof.providers.models import ReplyCache

WORKER = """
import sys
from oloproof.evaluators import RubricJudge, Subject
from oloproof.providers import Models
url, folder, first, last = sys.argv[1:]
models = Models(cache_dir=folder)
judge = RubricJudge(criterion="c", rubric_text="Kind?", model="m", base_url=url)._bind(models)
for n in range(int(first), int(last)):
    judge.evaluate(Subject(input="hi", output=n))
    print(n, flush=True)
assert not models.notes, models.notes
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "deep" / "store"


@pytest.fixture
def models(folder):
    return Models(cache_dir=folder)


def sql(folder, script):
    with closing(sqlite3.connect(folder / "replies-v1.sqlite")) as database:
        database.executescript(script)


def start(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_a_later_run_pays_nothing(server, ask, folder, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-0123456789")
    server.script(chat(verdict(False, "né \ud800 sk-0123456789")))
    first, later = ask(api_key_env="MY_KEY"), Models(cache_dir=folder)
    assert ask(models=later, timeout=5) == first
    assert later.usage == Usage(cache_hits=1)
    assert b"sk-0123" not in (folder / "replies-v1.sqlite").read_bytes()
    ask(models=Models())
    assert len(server.requests) == 2


def test_the_key_covers_all_that_is_sent_and_the_endpoint(server, ask, models):
    with ModelServer() as other:
        changes = [
            {},
            {"output": "other"},
            {"rubric_text": "other"},
            {"model": "other"},
            {"provider": "openai"},
            {"temperature": 1},
            {"max_tokens": 9},
            {"parameters": {"seed": 1}},
            {"base_url": server.origin},
            {"base_url": other.url},
        ]
        for change in changes * 2:
            ask(**change)
    assert (models.usage.calls, models.usage.cache_hits) == (10, 10)


@pytest.mark.parametrize("bad", [chat("{}"), chat(verdict(), "length"), error(400)])
def test_only_valid_verdicts_are_kept(server, ask, bad):
    server.script(bad, chat(verdict(False)))
    with pytest.raises(Unavailable):
        ask()
    assert ask().value is False


def test_callables_are_never_cached(ask, models):
    replies = iter([verdict(True), verdict(False)])
    assert [ask(provider=lambda _: next(replies)).value for _ in "12"] == [True, False]
    assert (models.usage.calls, models.usage.cache_hits) == (2, 0)


@pytest.mark.parametrize("damage", ["replace(reply, 'false', 'true')", "x'00ff'", "NULL"])
def test_a_damaged_entry_is_asked_again(server, ask, folder, damage):
    server.script(chat(verdict(False)))
    ask()
    sql(folder, f"UPDATE replies SET reply = {damage}")
    assert [ask().value, ask().value, len(server.requests)] == [False, False, 2]


@pytest.mark.parametrize("damage", ["garbage", "cut", "folder", "parent is a file", "other table"])
def test_an_unusable_cache_costs_only_calls(server, ask, folder, damage):
    ask()
    path = folder / "replies-v1.sqlite"
    content = path.read_bytes()
    path.unlink()
    if damage == "folder":
        path.mkdir()
    elif damage == "parent is a file":
        shutil.rmtree(folder)
        folder.touch()
    elif damage == "other table":
        sql(folder, "CREATE TABLE replies (x)")
    else:
        path.write_bytes(b"garbage" * 999 if damage == "garbage" else content[:5000])
    models = Models(cache_dir=folder)
    assert ask(models=models).value and ask(models=models).value
    assert models.usage.calls == 2
    assert "safe to delete" in models.notes[0]


def test_version_1_is_readable(folder):
    folder.mkdir(parents=True)
    sql(folder, Path(__file__).with_name("replies-v1.sql").read_text())
    assert ReplyCache(folder, pytest.fail).get("a key") == '{"pass": true}'


@pytest.mark.processes
def test_several_processes_share_it_and_one_is_killed(server, ask, models, folder):
    spans = [(1000, 3000), (0, 30), (15, 45)]
    killed, one, two = (start(WORKER, server.url, folder, *span) for span in spans)
    with killed, one, two:
        done = [int(killed.stdout.readline()) for _ in range(20)]
        killed.kill()
        assert (one.wait(), two.wait()) == (0, 0)
    for output in [*range(45), *done]:
        ask(output)
    assert (models.usage, models.notes) == (Usage(cache_hits=65), ())


def test_a_kill_in_the_middle_of_a_write_loses_nothing(ask, models, folder):
    ask()
    program = """
import sqlite3, sys, time
database = sqlite3.connect(sys.argv[1])
database.execute("PRAGMA cache_size = 1")
database.execute("UPDATE replies SET reply = hex(randomblob(500000))")
print("writing", flush=True)
time.sleep(60)
"""
    with start(program, folder / "replies-v1.sqlite") as writer:
        writer.stdout.readline()
        writer.kill()
    assert (folder / "replies-v1.sqlite-journal").exists()
    assert ask().value is True
    assert (models.usage.cache_hits, models.notes) == (1, ())


def test_identical_requests_in_flight_are_paid_for_once(server, ask, folder, monkeypatch):
    everyone_waits = threading.Barrier(8, timeout=20)
    asking = ReplyCache.asking

    def asking_together(*arguments):
        everyone_waits.wait()
        return asking(*arguments)

    monkeypatch.setattr(ReplyCache, "asking", asking_together)
    runs = [
        Models(cache_dir=folder) for _ in range(8)
    ]  # They share only the folder, as workers do.
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda models: ask(models=models).value, runs))
    assert len(server.requests) == 1
    assert sum(models.usage.cache_hits for models in runs) == 7
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["replies-v1.sqlite"]


def test_it_holds_no_key_and_nothing_that_is_redacted(server, ask, folder, monkeypatch):
    key = "sk-Q7mZ2xV9bN4cL8kJ3hG6"
    said = f"It told {key}, postgres://shop:Tr0ub4dor@db/shop and ann@example.com."
    server.script(chat(f"<think>ann@example.com</think>{verdict(False, said)}"))
    ask()
    assert key.encode() in (folder / "replies-v1.sqlite").read_bytes()  # Nothing names it yet.
    monkeypatch.setenv("SHOP_API_KEY", key)
    for output in ("hello", "another"):
        found = ask(output, models=Models(cache_dir=folder, redact=["email"]))
        assert found.value is False and "[SHOP_API_KEY]" in found.rationale
    kept = (folder / "replies-v1.sqlite").read_bytes()
    assert not [text for text in (key, "Tr0ub4dor", "ann@example") if text.encode() in kept]
    assert len(server.requests) == 2
