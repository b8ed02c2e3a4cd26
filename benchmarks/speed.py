"""Whole-process time and peak memory, beside bare pytest and the peers (Linux).

    python benchmarks/speed.py VENVS --targets
    python benchmarks/speed.py VENVS [--runs 3] [--only waiting early crowd small ...]

VENVS is a throwaway folder, where each tool gets a virtual environment of its own. This checkout
is installed afresh. Prints the tables of benchmarks/README.md: medians of runs that take turns,
each with a fresh store, after one run to compile bytecode.
"""

import argparse
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYTEST = "-m pytest -q"
TOOLS = {
    "pytest": ("ours", f"{PYTEST} test_plugin.py --oloproof-policy=release.yaml"),
    "pytest, async": ("ours", f"{PYTEST} test_plugin_async.py --oloproof-policy=release.yaml"),
    "pytest, stop_early": (
        "ours",
        f"{PYTEST} test_plugin.py --oloproof-policy=early_with_asserts.yaml",
    ),
    "SDK": ("ours", "sdk.py"),
    "SDK, async": ("ours", "sessions.py async release.yaml"),
    "SDK, stop_early": ("ours", "sessions.py sync early.yaml"),
    "bare pytest": ("ours", f"{PYTEST} test_bare.py -p no:oloproof"),
    "bare pytest, plugin loaded": ("ours", f"{PYTEST} test_bare.py"),
    "published Oloproof": ("oloproof", "sdk.py --published"),
    "pydantic-evals": ("pydantic-evals", "with_pydantic_evals.py"),
    "Inspect": ("inspect-ai", "with_inspect.py"),
}
PEERS = ["published Oloproof", "pydantic-evals"]
WORKLOADS = {  # Conversations, seconds a turn, how many at once, a multiple of --runs, and tools.
    "waiting": (1_000, 0.2, 64, 1, ["pytest", "SDK", *PEERS, "Inspect"]),
    "early": (1_000, 0.2, 64, 3, ["pytest, stop_early", "SDK, stop_early"]),
    "crowd": (20_000, 1, 2_000, 1, ["SDK", "SDK, async", "pytest", "pytest, async", PEERS[1]]),
    "small": (40, 0, 8, 3, ["pytest", "SDK", "bare pytest", *PEERS]),
    "large": (10_000, 0, 8, 1, ["pytest", "SDK", "bare pytest", *PEERS]),
    "huge": (100_000, 0, 8, 1, ["SDK"]),
    "unrelated": (1, 0, 1, 20, ["bare pytest", "bare pytest, plugin loaded"]),
}
TARGETS = [  # A workload, a tool, what it is set against, and the most that their ratio may be.
    ("large", "pytest", "bare pytest", 1.5),
    ("waiting", "pytest", "the ideal", 1.15),
    ("waiting", "SDK", "the ideal", 1.15),
    ("large", "SDK", "pydantic-evals", 0.6),
]
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
}


def install(venvs, name):
    pip = [venvs / name / "bin/pip", "install", "-q"]
    if not (venvs / name).exists():
        subprocess.run([sys.executable, "-m", "venv", venvs / name], check=True)
        subprocess.run([*pip, HERE.parent if name == "ours" else name], check=True)
    elif name == "ours":
        subprocess.run([*pip, "--force-reinstall", "--no-deps", HERE.parent], check=True)


def write_cases(folder, size):
    with (folder / "cases.jsonl").open("w") as file:
        for n in range(size):
            turns = [f"Where is my order {n}?", "Can you send it to my office instead?"]
            print(json.dumps({"id": f"c{n}", "input": {"turns": turns}}), file=file)


def measure(python, arguments, folder, delay, at_once, fresh=True):
    """Seconds, peak megabytes and the output."""
    for name in (".oloproof", ".pytest_cache", "logs") * fresh:
        shutil.rmtree(folder / name, ignore_errors=True)
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **NO_TELEMETRY}
    environment |= {"DELAY": str(delay), "CONCURRENCY": str(at_once)}
    if "early" in arguments:
        environment["PASS_RATE"] = "0.95"
    if delay and "--oloproof-policy" in arguments:
        arguments += f" --oloproof-concurrency={at_once}"
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            [python, *arguments.split()], cwd=folder, env=environment, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if status:
        sys.exit(f"{arguments} failed:\n{output[-2000:]}")
    return seconds, usage.ru_maxrss / 1024, output


def compare(venvs, folder, runs, size, delay, at_once, multiple, tools):
    """Prints a row for each tool, and gives each one's seconds in every round."""

    def run(tool, delay):
        venv, arguments = TOOLS[tool]
        return measure(venvs / venv / "bin/python", arguments, folder, delay, at_once)

    write_cases(folder, 40 if size != 1_000 else size)
    for tool in tools:
        run(tool, 0)
    write_cases(folder, size)
    rounds = [[run(tool, delay) for tool in tools] for _ in range(runs * multiple)]
    name = f"{size:,} at {delay} s a turn, {at_once} at once" if delay else f"{size:,} instant"
    times = {"the ideal": [math.ceil(size / at_once) * 2 * delay] * len(rounds)}
    for tool, results in zip(tools, zip(*rounds, strict=True), strict=True):
        seconds, peaks, outputs = zip(*results, strict=True)
        times[tool] = seconds
        spread = f"{statistics.median(seconds):.3f} | {min(seconds):.2f} to {max(seconds):.2f}"
        print(f"| {name} | {tool} | {spread} | {max(peaks):.0f} |", flush=True)
        if started := sorted(map(int, re.findall(r"started (\d+)", "".join(outputs)))):
            spread = f"{statistics.median(started):g} | {started[0]} to {started[-1]}"
            print(f"| | conversations started | {spread} | |", flush=True)
    return times


def print_targets(times):
    """Each ratio is taken within a round, so that a busy spell slows both of its sides."""
    print("\n| Workload | Ratio | Median | Range | Target |\n|---|---|---|---|---|")
    for workload, tool, other, most in TARGETS:
        if {tool, other} <= times.get(workload, {}).keys():
            pairs = zip(times[workload][tool], times[workload][other], strict=True)
            ratios = [ours / theirs for ours, theirs in pairs]
            spread = f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
            print(f"| {workload} | {tool} to {other} | {spread} | at most {most} |")


def gate_repeats(python, folder):
    """The time that intervals and the gate take, as 40 cases get more trials each."""
    write_cases(folder, 40)
    for repeats in (10, 100, 1_000):
        measure(python, f"sessions.py sync release.yaml {repeats}", folder, 0, 8)
        seconds = float(measure(python, "gate_only.py", folder, 0, 1, fresh=False)[2])
        print(f"| 40 stored, {repeats:,} trials each | intervals and gate | {seconds:.3f} | | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venvs", type=lambda text: Path(text).resolve())
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--targets", action="store_true", help="only what the targets need")
    options = parser.parse_args()
    if options.targets:
        options.only = ["large", "waiting"]
    chosen = {name: [t for t in WORKLOADS[name][-1] if t in options.tools] for name in options.only}
    if options.targets:
        needed = {(name, tool) for name, *tools, _ in TARGETS for tool in tools}
        chosen = {name: [t for t in tools if (name, t) in needed] for name, tools in chosen.items()}
    for venv in {TOOLS[tool][0] for tools in chosen.values() for tool in tools}:
        install(options.venvs, venv)
    print("| Conversations | Tool | Seconds | Range | Peak MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(HERE / "workloads", Path(scratch, "project"))
        (folder / "pytest.ini").touch()
        times = {}
        for name, tools in chosen.items():
            times[name] = compare(options.venvs, folder, options.runs, *WORKLOADS[name][:-1], tools)
            if name == "huge":
                python = options.venvs / "ours/bin/python"
                seconds = float(measure(python, "gate_only.py", folder, 0, 1, fresh=False)[2])
                print(f"| 100,000 stored | intervals and gate | {seconds:.3f} | | |")
                gate_repeats(python, folder)
    print_targets(times)


if __name__ == "__main__":
    main()
