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

# The milliseconds from the start of loading until the list has been painted.
OPENED = """
const done = arguments[0];
requestAnimationFrame(() => setTimeout(() => done(performance.now())));
"""
SEARCH = """
const box = document.getElementById("search"), started = performance.now();
box.value = arguments[0];
box.dispatchEvent(new Event("input"));
document.body.offsetHeight;
return performance.now() - started;
"""


def baseline(text):
    return f"I have looked into it for you. {text} It has shipped, and it arrives on Friday."


def candidate(text):
    """No answer is like another, since the report would keep only one of them."""
    return "No idea." if "7?" in text else baseline(text).replace("I have", "We have")


def main():
    rows = [{"turns": [f"Where is order {n}?", f"When will {n} come?"]} for n in range(10_000)]
    result = evaluate_comparison(
        candidate_system=lambda: candidate,
        baseline_system=lambda: baseline,
        dataset=rows,
        evaluators=[ConversationCompleted(), Contains(criterion="day", text="Fri", scope="turn")],
        policy={"rules": [{"metric": "day", "kind": "non_inferiority", "margin": 0.02}]},
    ).comparison
    started = time.perf_counter()
    path = Path("report.html")
    write_report(result, "html", path)
    print(f"written in {time.perf_counter() - started:.2f} s, {path.stat().st_size / 1e6:.1f} MB")
    with browser.start() as driver:
        rounds = []
        for _ in range(5):
            browser.show(driver, path)
            opened = driver.execute_async_script(OPENED)
            rounds.append([opened, *(driver.execute_script(SEARCH, x) for x in ("order", "9997"))])
    steps = "opening", "the first search", "a later search"
    for step, times in zip(steps, zip(*rounds, strict=True), strict=True):
        print(f"{step}: {statistics.median(times):.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("pytest.ini").touch()
        main()
