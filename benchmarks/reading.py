"""Time and peak memory of reading two-turn conversations, by format and number.

    python benchmarks/reading.py [SIZE ...]

Prints the Markdown tables of docs/datasets.md. Each reading is done by a new process, on one
core. Time is the process's CPU time, and memory the rise of its peak resident size (Linux).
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


LINES = {lines.__name__: lines for lines in (native, messages, table, mlflow, opentelemetry, yaml)}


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
    print(f"| Format | {' | '.join(f'{size:,}' for size in sizes)} | Largest file |")
    print("|---" * (len(sizes) + 2) + "|")
    for form in (*LINES, "xlsx", "parquet"):
        path = path.with_suffix(".yaml" if form == "yaml" else ".data")
        cells = []
        for size in sizes:
            write(path, form, size)
            cells.append("{:.2f} s, {:.0f} MB".format(*measure(path, size)))
        print(f"| {form} | {' | '.join(cells)} | {path.stat().st_size / 1e6:.1f} MB |")

    print("\n| Refused | After |\n|---|---|")
    for name, text in [
        ("a row of 100 million characters", json.dumps({"input": "x" * 10**8})),
        ("a row nested a million deep", '{"input": ' + "[" * 10**6),
    ]:
        path.write_text(text)
        print(f"| {name} | {measure(path, None)[0]:.3f} s |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--read"]:
        read(sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main([*map(int, sys.argv[1:])] or [1_000, 10_000], Path(folder, "data"))
