"""Whether the tests notice when a guard is removed (Linux).

    python benchmarks/guards.py FOLDER [--only oloproof/gate] [PYTEST ARGUMENTS]

A guard is an `if` that ends in `raise`: a refusal, or a value that is made missing. In the gate it
is also any `if` with no `else` that ends in `return`, `yield` or `continue`. The checkout is copied
to FOLDER, where each guard can be switched off. The tests run once, to learn which of them trip
which guard. Then each guard is switched off in turn, under the tests that tripped it.
"""

import argparse
import ast
import collections
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

ROOT = Path(__file__).resolve().parents[1]
SECONDS_FOR_A_TEST = 60
MOST_BYTES = 6 * 2**30

# Every guard calls this once its condition holds. It goes by the environment, so that it also works
# in the processes that tests start.
SWITCH = """
import contextlib
import os

FOLDER = os.path.dirname(__file__)
log = os.open(FOLDER + "/tripped.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
logged = set()

def is_on(guard):
    test = os.environ.get("GUARD_TEST")
    if test and (guard, test) not in logged:
        logged.add((guard, test))
        with contextlib.suppress(OSError):  # Some tests fill the disk.
            os.write(log, f"{guard} {test}\\n".encode())
    return guard != os.environ.get("GUARD_OFF")
"""


def guards_in(path, source):
    leaving = (ast.Return, ast.Yield, ast.Continue) if "gate" in path.parts else ()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.If):
            last = node.body[-1]
            last = last.value if isinstance(last, ast.Expr) else last
            if isinstance(last, ast.Raise) or (isinstance(last, leaving) and not node.orelse):
                yield node


def with_switches(path, source):
    """The source with a switch after each guard's condition, and the guards' conditions by name."""
    lines = source.encode().split(b"\n")
    conditions = {}
    for guard in sorted(guards_in(path, source), key=lambda node: -node.lineno):
        test = guard.test
        name = f"{path}:{guard.lineno}"
        conditions[name] = ast.unparse(test)
        switch = f') and __import__("guard_switch").is_on("{name}")'.encode()
        for number, column, text in (
            (test.end_lineno, test.end_col_offset, switch),
            (test.lineno, test.col_offset, b"("),
        ):
            line = lines[number - 1]
            lines[number - 1] = line[:column] + text + line[column:]
    return b"\n".join(lines).decode(), conditions


def prepare(copy):
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    conditions = {}
    for path in map(Path, tracked):
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, copy / path)
        if path.suffix == ".py" and path.parts[0] in ("oloproof", "pytest_oloproof"):
            source, found = with_switches(path, (ROOT / path).read_text())
            (copy / path).write_text(source)
            conditions |= found
    (copy / "guard_switch.py").write_text(SWITCH)
    return conditions


# The rest runs inside pytest, which loads this file as a plugin.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    os.environ["GUARD_TEST"] = item.nodeid
    return (yield)


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        with (ROOT / "passed.txt").open("a") as file:
            print(report.duration, report.nodeid, file=file)


def pytest_runtestloop(session):
    """Once it is known which tests trip each guard, switch the guards off, two at a time."""
    if not (ROOT / "plan.json").exists():
        return None
    items = {item.nodeid: item for item in session.items}
    running = {}

    def wait_for_one():
        process, status = os.wait()
        with (ROOT / "outcomes.txt").open("a") as file:
            print(running.pop(process), "noticed" if status else "unnoticed", file=file)

    for guard, tests in json.loads((ROOT / "plan.json").read_text()).items():
        if len(running) == 2:
            wait_for_one()
        if (process := os.fork()) == 0:
            os._exit(any_fails(guard, [items[test] for test in tests]))
        running[process] = guard
    while running:
        wait_for_one()
    return True


def any_fails(guard, items):
    """Whether a test fails for this guard alone. One that hangs has noticed too."""

    def fails(item, off):
        os.environ["GUARD_OFF"] = off
        signal.alarm(SECONDS_FOR_A_TEST)
        return any(report.failed for report in runtestprotocol(item, log=False, nextitem=None))

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    items[0].config._tmp_path_factory._given_basetemp = ROOT.parent / "scratch" / str(os.getpid())
    return any(fails(item, guard) and not fails(item, "") for item in items)


# The rest is the command.


def pairs(path):
    return [line.split(" ", 1) for line in path.read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", default="", help="the start of the paths of the guards to try")
    parser.add_argument("--most-tests", type=int, default=12, help="for one guard, the quickest")
    options, for_pytest = parser.parse_known_args()
    options.folder.mkdir()
    (options.folder / "scratch").mkdir()
    (options.folder / "shared").symlink_to(ROOT.parent / "shared")
    copy = options.folder / "checkout"
    guards = {name: test for name, test in prepare(copy).items() if name.startswith(options.only)}

    def run_pytest(*arguments):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-pbenchmarks.guards",
            *arguments,
            *for_pytest,
        ]
        subprocess.run(command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)})

    run_pytest("-n3")
    seconds = {test: float(taken) for taken, test in pairs(copy / "passed.txt")}
    tripping = collections.defaultdict(set)
    for guard, test in pairs(copy / "tripped.txt"):
        if guard in guards and test in seconds:
            tripping[guard].add(test)
    plan = {
        guard: sorted(tests, key=seconds.get)[: options.most_tests]
        for guard, tests in tripping.items()
    }
    (copy / "plan.json").write_text(json.dumps(plan))
    run_pytest()

    outcomes = dict.fromkeys(guards, "never tripped") | dict(pairs(copy / "outcomes.txt"))
    for guard, outcome in sorted(outcomes.items()):
        if outcome != "noticed":
            print(f"{outcome}: {guard}: if {guards[guard]}")
    print(dict(collections.Counter(outcomes.values())))


if __name__ == "__main__":
    main()
