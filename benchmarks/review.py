"""How quick the review page is with a log of 10,000 conversations, in headless Chromium.

PYTHONPATH=tests python benchmarks/review.py

The first conversation is timed from starting the command until it is painted, in a browser that is
already open. Each next one is timed from the key until it is painted, and until its label is saved.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import browser

from oloproof import evaluate
from oloproof.evaluators import ConversationJudge

SIZE = 10_000
ROUNDS = 5
KEYS = 30
SITTINGS = {
    "60 of a log": ["log.jsonl"],
    "all of a log": ["log.jsonl", "--sample", str(SIZE)],
    "60 of a judged run": ["latest", "--criterion", "helpful"],
}

UNTIL = """
const done = arguments[0];
const painted = () => new Promise((go) => requestAnimationFrame(() => setTimeout(go)));
const text = (query) => document.querySelector(query)?.textContent ?? "";
async function until(isSo) {
  while (!isSo()) await new Promise((go) => setTimeout(go));
}
"""
FIRST = UNTIL + "until(() => text('.bubble')).then(painted).then(done);"
NEXT = (
    UNTIL
    + """
const key = document.querySelector("#choices kbd").textContent;
const before = text("#question h2"), started = performance.now();
document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
const since = () => performance.now() - started;
const shown = until(() => ![before, ""].includes(text("#question h2"))).then(painted).then(since);
const saved = until(() => text("#status").includes("saved as")).then(since);
Promise.all([shown, saved]).then(done);
"""
)


def conversation(n):
    texts = [
        f"Where is order {n}?",
        f"I have looked into it for you. Order {n} has shipped.",
        "When will it come?",
        "It arrives on Friday, between nine and five.",
        "Can I change the address?",
        f"Yes. Tell me the new address for order {n}, and I will pass it on.",
    ]
    roles = ("user", "assistant") * 3
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    return {"id": f"order_{n}", "messages": messages}


def one_sitting(driver, options):
    for path in Path().glob(".oloproof/labels.sqlite*"):
        path.unlink()
    command = [sys.executable, "-m", "oloproof.cli", "review", "--web", "--by", "code"]
    started = time.perf_counter()
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stdout if line.startswith("http"))
            listening = time.perf_counter() - started
            browser.show(driver, address.strip())
            driver.execute_async_script(FIRST)
            first = time.perf_counter() - started
            return listening, first, [driver.execute_async_script(NEXT) for _ in range(KEYS)]
        finally:
            server.kill()


def main():
    Path("log.jsonl").write_text("".join(json.dumps(conversation(n)) + "\n" for n in range(SIZE)))
    verdict = '{"rationale": "It helps.", "pass": true}'
    judge = ConversationJudge(
        criterion="helpful", rubric_text="Helpful?", provider=lambda _: verdict
    )
    evaluate(system=None, dataset="log.jsonl", evaluators=[judge])
    with browser.start() as driver:
        for name, options in SITTINGS.items():
            rounds = [one_sitting(driver, options) for _ in range(ROUNDS)]
            listening, first, keys = zip(*rounds, strict=True)
            shown, saved = zip(*(key for sitting in keys for key in sitting), strict=True)
            print(f"{name}:")
            print(f"  the address: {statistics.median(listening):.2f} s")
            print(f"  the first conversation: {statistics.median(first):.2f} s")
            for step, times in ("the next", shown), ("the save", saved):
                slow = statistics.quantiles(times, n=20)[-1]
                print(f"  {step}: {statistics.median(times):.0f} ms, 95% within {slow:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("pytest.ini").touch()
        main()
