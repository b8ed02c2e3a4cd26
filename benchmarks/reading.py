"""Time and peak memory of reading two-turn conversations, by format and number.

    python benchmarks/reading.py [SIZE ...]

Prints the figures of docs/datasets.md. Each reading is done by a new process, on one core, and the
quicker of two is kept. Time is the process's CPU time, and memory the rise of its peak resident
size (Linux). Growth is the time for the last size over that for the first: with ten times the
rows, it must be at most twelve.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from oloproof.datasets import read_dataset
from oloproof.model.errors import DatasetError

READINGS = 2


def turns(n):
    return [
        (f"Where is my order {n}? It was due on Monday.", f"Order {n} will arrive on Friday."),
        ("Can you send it to my office instead?", f"Yes. Order {n} now goes to your office."),
    ]


def native(n):
    script = [asked for asked, _ in turns(n)]
    yield json.dumps({"id": n, "input": {"turns": script}, "expected": {"order": n}})


def messages(n):
    said = [pair for turn in turns(n) for pair in zip(("user", "assistant"), turn, strict=True)]
    yield json.dumps({"messages": [{"role": role, "content": text} for role, text in said]})


def table(n):
    if n == 0:
        yield "conversation_id,user,assistant"
    yield from (f"{n},{asked},{answer}" for asked, answer in turns(n))


def yaml(n):
    yield f"- id: {n}\n  turns:"
    yield from (f"    - {asked}" for asked, _ in turns(n))


def mlflow(n):
    for index, (asked, answer) in enumerate(turns(n)):
        sides = {"mlflow.spanInputs": {"question": asked}, "mlflow.spanOutputs": answer}
        attributes = {key: json.dumps(value) for key, value in sides.items()}
        span = {"span_id": "a", "start_time_unix_nano": index, "attributes": attributes}
        info = {"trace_id": f"tr-{n}-{index}", "trace_metadata": {"mlflow.trace.session": str(n)}}
        yield json.dumps({"info": info, "data": {"spans": [span]}})


def opentelemetry(n):
    for index, (asked, answer) in enumerate(turns(n)):
        attributes = {"session.id": str(n), "input.value": asked, "output.value": answer}
        span = {"trace_id": f"{n}-{index}", "span_id": "a", "start_time": index}
        yield json.dumps({**span, "attributes": attributes})


def jaeger(n):
    for index, (asked, answer) in enumerate(turns(n)):
        values = {"session.id": str(n), "input.value": asked, "output.value": answer}
        tags = [{"key": key, "type": "string", "value": value} for key, value in values.items()]
        ids = {"traceID": f"{n}-{index}", "spanID": "a"}
        yield json.dumps({**ids, "operationName": "chat", "startTime": index, "tags": tags})


def langfuse(n):
    for index, (asked, answer) in enumerate(turns(n)):
        ids = {"id": "a", "trace_id": f"{n}-{index}", "session_id": str(n)}
        start = f"2026-01-05 10:00:0{index}"
        yield json.dumps(
            {**ids, "type": "SPAN", "start_time": start, "input": asked, "output": answer}
        )


def langsmith(n):
    for index, (asked, answer) in enumerate(turns(n)):
        run = {
            "id": f"{n}-{index}",
            "run_type": "chain",
            "start_time": f"2026-01-05T10:00:0{index}",
        }
        sides = {"inputs": {"question": asked}, "outputs": {"output": answer}}
        yield json.dumps({**run, **sides, "extra": {"metadata": {"thread_id": n}}})


def tau2(n):
    (row,) = map(json.loads, messages(n))
    yield json.dumps(
        {"task_id": n, "trial": 0, "duration": 1, "termination_reason": "user_stop", **row}
    )


def pydantic_ai(n):
    for asked, answer in turns(n):
        for kind, part, text in (("request", "user-prompt", asked), ("response", "text", answer)):
            parts = [{"part_kind": part, "content": text}]
            yield json.dumps({"kind": kind, "conversation_id": f"c{n}", "parts": parts})


def vercel(n):
    (row,) = map(json.loads, messages(n))
    yield json.dumps(
        [
            {
                "id": index,
                "role": said["role"],
                "parts": [{"type": "text", "text": said["content"]}],
            }
            for index, said in enumerate(row["messages"])
        ]
    )


def alpaca(n):
    earlier, (asked, answer) = turns(n)
    yield json.dumps({"instruction": asked, "input": "", "output": answer, "history": [earlier]})


def one_conversation(n):
    """The size is here the number of turns, each with a call, in a single session's traces."""
    session = {"session.id": "s"}
    spans = {
        "a": {**session, "input.value": f"Where is order {n}?", "output.value": "It has shipped."},
        "b": {**session, "tool.name": "lookup", "input.value": json.dumps({"order": n})},
    }
    for name, attributes in spans.items():
        ids = {"trace_id": str(n), "span_id": name, "parent_id": "a" if name == "b" else None}
        yield json.dumps({**ids, "start_time": n, "attributes": attributes})


def write(path, form, size):
    if form in ("xlsx", "parquet"):
        import pandas

        write(path, "table", size)
        frame = pandas.read_csv(path)
        with path.open("wb") as file:
            (frame.to_excel if form == "xlsx" else frame.to_parquet)(file, index=False)
        return
    with path.open("w") as file:
        file.writelines(f"{line}\n" for n in range(size) for line in LINES[form](n))


WRITERS = (native, messages, table, yaml, pydantic_ai, vercel, tau2, alpaca)
WRITERS += (mlflow, opentelemetry, jaeger, langfuse, langsmith, one_conversation)
LINES = {lines.__name__: lines for lines in WRITERS}


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def read(path):
    before = peak_megabytes()
    start = time.process_time()
    try:
        cases = len(read_dataset(path))
    except DatasetError:
        cases = None
    print(json.dumps([cases, time.process_time() - start, peak_megabytes() - before]))


def measure(path, expected):
    cases, seconds, megabytes = json.loads(
        subprocess.check_output([sys.executable, __file__, "--read", path])
    )
    assert cases == expected, (cases, expected)
    return seconds, megabytes


def main(sizes, path):
    print(f"| Format | {' | '.join(f'{size:,}' for size in sizes)} | Growth | Largest file |")
    print("|---" * (len(sizes) + 3) + "|")
    for form in (*LINES, "xlsx", "parquet"):
        path = path.with_suffix(".yaml" if form == "yaml" else ".data")
        costs = []
        for size in sizes:
            write(path, form, size)
            cases = 1 if form == "one_conversation" else size
            costs.append(min(measure(path, cases) for _ in range(READINGS)))
        cells = " | ".join("{:.2f} s, {:.0f} MB".format(*cost) for cost in costs)
        growth = costs[-1][0] / costs[0][0]
        print(
            f"| {form} | {cells} | {growth:.1f} | {path.stat().st_size / 1e6:.1f} MB |", flush=True
        )

    print("\n| Refused | After |\n|---|---|")
    for name, text in [
        ("a row of 100 million characters", json.dumps({"input": "x" * 10**8})),
        ("a line of CSV of 200 million", "conversation_id,user\n1," + "x," * 10**8),
        ("a row nested a million deep", '{"input": ' + "[" * 10**6),
    ]:
        path.write_text(text)
        print("| {} | {:.3f} s, {:.0f} MB |".format(name, *measure(path, None)))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--read"]:
        read(sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main([*map(int, sys.argv[1:])] or [1_000, 10_000], Path(folder, "data"))
