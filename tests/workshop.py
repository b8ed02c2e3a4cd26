"""A scratch project for testing the plugin as a user meets it."""

import functools
import importlib.metadata
import json
import sys
import textwrap
import time
from unittest import mock

import pytest

from oloproof.store.project import Project

OTHER_PLUGINS = (
    "anyio",
    "asyncio",
    "django",
    "randomly",
    "hypothesispytest",
    "pytest_cov",
    "timeout",
    "rerunfailures",
    "check",
)

SUITE = """
import asyncio, json, os, pathlib, sys, threading, time
import pytest
from oloproof import CONVERSATION, EndConversation, current_case, system
from oloproof.evaluators import *

def log(*words):
    with open(pathlib.Path(__file__).with_name("calls.log"), "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

def wait_until_stored(trials):
    from oloproof.store.project import Project
    project = Project(pathlib.Path(), pathlib.Path(".oloproof"))
    deadline = time.monotonic() + 60
    while len(project.resolve("latest").run.trials) < trials:
        assert time.monotonic() < deadline
        time.sleep(0.02)

class Handoff(Exception):
    pass

class Bot:
    \"\"\"Acts as each message tells it to.\"\"\"
    def ask(self, text):
        log("ask", text)
        if "raise" in text:
            raise RuntimeError("the backend is down")
        if "handoff" in text:
            raise Handoff("to a person")
        if "sys.exit" in text:
            sys.exit(0)
        if "crash" in text:
            os._exit(0)
        if "contract" in text:
            return {{"reply": "hello"}}
        if "sleep" in text:
            time.sleep(float(text.split()[1]))
        return "wrong" if "bad" in text else "right"

good = Contains(criterion="good", text="right")
{prelude}
{adapter}

@pytest.mark.oloproof("cases.jsonl", evaluators={evaluators}, {marker})
def test_chat({arguments}):
    {body}
"""

ADAPTER = """
@pytest.fixture
def adapter():
    return Bot()
"""


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class ReadOnce(importlib.metadata.PathDistribution):
    entry_points = functools.cached_property(importlib.metadata.Distribution.entry_points.fget)
    files = functools.cached_property(importlib.metadata.Distribution.files.fget)


@functools.cache
def installed():
    """pytest reads every installed package's metadata each time it starts, and once is enough."""
    return [ReadOnce(one._path) for one in importlib.metadata.distributions()]


class Workshop:
    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        pytester.makeini("[pytest]")

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))

    def cases(self, *words, **fields):
        """A two-turn conversation `cNN` for each word, which is its second message."""
        self.rows(
            {"id": f"c{n:02}", "turns": [f"hello {n}", f"{word} {n}"], **fields}
            for n, word in enumerate(words)
        )

    def rows(self, rows):
        self.write("cases.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def suite(
        self,
        evaluators="[good]",
        marker="",
        body="pass",
        arguments="conversation",
        prelude="",
        adapter=ADAPTER,
    ):
        parts = {"prelude": textwrap.dedent(prelude), "adapter": textwrap.dedent(adapter)}
        text = SUITE.format(
            evaluators=evaluators, marker=marker, body=body, arguments=arguments, **parts
        )
        self.write("test_chat.py", text)

    def policy(self, *rules, **settings):
        rules = rules or [{"metric": "good", "min": 0.7}]
        self.write("release.yaml", json.dumps({**settings, "rules": rules}, indent=1))

    def arguments(self, arguments, gate, plugins):
        off = [f"-pno:{name}" for name in OTHER_PLUGINS if name not in plugins]
        policy = ["--oloproof-policy=release.yaml"] if gate else []
        return [*off, *policy, f"--oloproof-json={self.path / 'result.json'}", *arguments]

    def run(self, *arguments, gate=True, plugins=(), apart=False, interrupted=False):
        arguments = self.arguments(arguments, gate, plugins)
        if apart:
            result = self.pytester.runpytest_subprocess(*arguments, timeout=120)
        else:
            with mock.patch("importlib.metadata.distributions", return_value=installed()):
                result = self.pytester.runpytest_inprocess(*arguments, no_reraise_ctrlc=interrupted)
        result.text = f"{result.stdout.str()}\n{result.stderr.str()}"
        return result

    def start(self, *arguments):
        command = [sys.executable, "-m", "pytest", *self.arguments(arguments, True, ())]
        return self.pytester.popen(command, stdin=None, text=True)

    @property
    def result(self):
        return json.loads((self.path / "result.json").read_text())

    def metric(self, name="good", system=None, of="metrics"):
        (found,) = [
            m for m in self.result[of] if m["metric"] == name and system in (None, m["system"])
        ]
        return found

    def counts(self, name="good", system=None):
        metric = self.metric(name, system)
        return metric["n_observed"], metric["n_missing"]

    @property
    def decisions(self):
        return [(d["state"], *d["reasons"]) for d in self.result["gate"]["decisions"]]

    @property
    def numbers(self):
        """The result, without what differs from one run to the next."""
        result = self.result
        return json.loads(
            json.dumps([result["metrics"], result["differences"], result["gate"]]).replace(
                result["run_id"], "RUN"
            )
        )

    def calls(self, kind="ask"):
        log = self.path / "calls.log"
        lines = log.read_text().splitlines() if log.exists() else []
        return [line.partition(" ")[2] for line in lines if line.split()[0] == kind]

    @property
    def project(self):
        return Project(self.path, self.path / ".oloproof")


@pytest.fixture
def shop(pytester):
    workshop = Workshop(pytester)
    workshop.cases(*["fine"] * 12)
    workshop.suite()
    workshop.policy()
    return workshop
