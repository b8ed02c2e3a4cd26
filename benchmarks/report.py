"""How quick the HTML report is with a comparison of 10,000 conversations, in headless Chromium.

PYTHONPATH=tests python benchmarks/report.py
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import browser

from oloproof import evaluate_comparison
from oloproof.evaluators import Contains, ConversationCompleted
from oloproof.reports.files import write_report

SEARCH = """
const box = document.getElementById("search"), started = performance.now();
box.value = arguments[0];
box.dispatchEvent(new Event("input"));
document.body.offsetHeight;
return performance.now() - started;
"""


def assistant(text):
    return f"I have looked into it for you. {text} It has shipped, and it arrives on Friday."


def main():
    rows = [{"turns": [f"Where is order {n}?", "When will it come?"]} for n in range(10_000)]
    result = evaluate_comparison(
        candidate_system=lambda: lambda text: "No idea." if "7?" in text else assistant(text),
        baseline_system=lambda: assistant,
        dataset=rows,
        evaluators=[ConversationCompleted(), Contains(criterion="day", text="Fri", scope="turn")],
        policy={"rules": [{"metric": "day", "kind": "non_inferiority", "margin": 0.02}]},
    ).comparison
    started = time.perf_counter()
    write_report(result, "html", path := Path("report.html"))
    print(f"written in {time.perf_counter() - started:.2f} s, {path.stat().st_size / 1e6:.1f} MB")
    with browser.start() as driver:
        rounds = []
        for _ in range(5):
            started = time.perf_counter()
            browser.show(driver, path)
            opened = 1000 * (time.perf_counter() - started)
            rounds.append([opened, *(driver.execute_script(SEARCH, x) for x in ("order", "9997"))])
    steps = "opening", "the first search", "a later search"
    for step, times in zip(steps, zip(*rounds, strict=True), strict=True):
        print(f"{step}: {statistics.median(times):.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("pytest.ini").touch()
        main()
