"""What reusing a baseline's replies does to decisions, to time and to the size of a bundle.

    python benchmarks/reuse.py [--quick] [--part NAME]

The `decisions` part hands simulated verdicts straight to the gate. The others call
`oloproof.evaluate` on an agent that talks to a model on a loopback port.
"""

import argparse
import http.server
import json
import random
import statistics
import tempfile
import threading
import time
import uuid
from pathlib import Path

import attrs
import httpx2
from pull_requests import (
    INFO,
    MARGIN,
    decision_on,
    heading,
    play_all,
    policy_of,
    row,
    share,
    suite_of,
    trial_of,
)

import oloproof
from oloproof.evaluators import Contains
from oloproof.gate.pairing import against_stored
from oloproof.model.calls import Reuse
from oloproof.model.codec import to_json
from oloproof.model.result import State

# With each case's chance drawn from this Beta distribution, pass^1 is 0.42 and pass^2 is 0.27,
# which is about as flaky as tau-bench's airline tasks.
FLAKINESS = 0.64, 0.88
MEAN = FLAKINESS[0] / sum(FLAKINESS)
UNTOUCHED = Reuse(reused_calls=2, untouched=True)
TOUCHED = Reuse(reused_calls=1, live_calls=1)


def passes(suite, touched, worse, generator):
    """Whether a margin passes with everything live, and with reuse, against the same baseline.

    A conversation that the change touches is taken as wholly new, and bears all of the loss.
    """
    draw = generator.random
    policy = policy_of(MARGIN)
    chances = [generator.betavariate(*FLAKINESS) for _ in suite.cases]
    baseline = play_all(suite, chances, draw)
    is_touched = [draw() < touched for _ in chances]
    left = 1 - worse / (touched * MEAN) if worse else 1
    live = play_all(
        suite, [c * left if t else c for c, t in zip(chances, is_touched, strict=True)], draw
    )
    trials = {}
    for case in suite.cases:
        source = live if is_touched[case.input] else baseline
        trial = trial_of(case, source.trials[case.key].judgments[0].passed)
        trials[case.key] = attrs.evolve(trial, reuse=TOUCHED if source is live else UNTOUCHED)
    for arm in live, attrs.evolve(live, trials=trials, reuses=True):
        pairing = against_stored([arm], [baseline], "main", policy)
        yield decision_on(INFO, pairing, policy).state is State.PASS


def decisions(quick):
    heading("Cases", "Touched", "Truly worse by", "Runs", "Passes live", "Passes with reuse")
    for cases, touched, worse, runs in [
        (100, 0.0, 0, 300),
        (100, 0.1, 0, 300),
        (300, 0.1, 0, 500),
        (300, 0.3, 0, 300),
        (300, 0.3, 0.05, 1500),
        (1000, 0.15, 0.05, 1000),
    ]:
        runs = 3 if quick else runs
        generator = random.Random(f"{cases} {touched} {worse}")
        suite = suite_of(cases)
        results = [tuple(passes(suite, touched, worse, generator)) for _ in range(runs)]
        rates = map(share, zip(*results, strict=True))
        row(f"{cases:,}", f"{touched:.0%}", f"{worse:g}", f"{runs:,}", *rates)


class Model(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(self.server.seconds)
        words = " ".join(uuid.uuid4().hex[:5] for _ in range(50))
        message = {"role": "assistant", "content": f"Done: {words}"}
        body = json.dumps({"choices": [{"message": message}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


def evaluator(seconds, store):
    """A function that plays so many conversations of so many turns, on a model this slow."""
    server = Server(("127.0.0.1", 0), Model)
    server.seconds = seconds
    threading.Thread(target=server.serve_forever, daemon=True).start()
    client = httpx2.Client(base_url=f"http://127.0.0.1:{server.server_port}", trust_env=False)

    def session():
        messages = [{"role": "system", "content": "You handle refunds. " * 200}]

        def ask(text):
            messages.append({"role": "user", "content": text})
            reply = client.post("/v1/chat/completions", json={"model": "m", "messages": messages})
            messages.append(reply.json()["choices"][0]["message"])
            return messages[-1]["content"]

        return ask

    def evaluate(cases, turns, **options):
        return oloproof.evaluate(
            system=session,
            dataset=[{"turns": [f"{n}.{turn}" for turn in range(turns)]} for n in range(cases)],
            evaluators=[Contains(criterion="good", text="Done")],
            store=store,
            **options,
        )

    return evaluate


def speed(quick):
    """Each round plays 40 conversations of four calls, eight at once, in the three ways."""
    heading("At 1 s a call", "Seconds", "To live, median of the rounds")
    times = {"live": [], "recording": [], "unchanged, reusing": []}
    with tempfile.TemporaryDirectory() as store:
        evaluate = evaluator(0.01 if quick else 1.0, store)
        evaluate(1, 1, record=True)  # This loads the libraries.
        reusing = {"reuse": True, "baseline": "latest"}
        for _ in range(1 if quick else 3):
            for seconds, options in zip(
                times.values(), [{}, {"record": True}, reusing], strict=True
            ):
                started = time.perf_counter()
                result = evaluate(40, 4, **options)
                seconds.append(time.perf_counter() - started)
            assert result.reuse.untouched == 40
    for name, seconds in times.items():
        ratios = (own / live for own, live in zip(seconds, times["live"], strict=True))
        row(name, f"{statistics.median(seconds):.2f}", f"{statistics.median(ratios):.3f}")


def size(quick):
    heading("Turns", "Bytes of the recording", "To the first")
    with tempfile.TemporaryDirectory() as store:
        evaluate = evaluator(0, Path(store))
        sizes = {}
        for turns in 10, 100:
            (trial,) = evaluate(1, turns, record=True).arms[0].trials.values()
            sizes[turns] = len(to_json(trial.tape))
            row(str(turns), f"{sizes[turns]:,}", f"{sizes[turns] / sizes[10]:.1f}")


def main():
    parts = {part.__name__: part for part in (decisions, speed, size)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a smoke run, too small to quote")
    parser.add_argument("--part", choices=parts, action="append", help="by default, all")
    options = parser.parse_args()
    for name in options.part or parts:
        parts[name](options.quick)
    print(f"\n{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
