"""Run one page's examples in order, in the working directory: `python pages.py PAGE`.

A block with title="NAME" is written to that file. A python block is run, unless marked norun. In
a console block, lines after `$ ` are run; the last must exit with its exit=N, or 0, and print the
block's other lines in their order.
"""

import re
import runpy
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def console(text, code):
    lines = text.splitlines()
    for command in (line[2:] for line in lines if line.startswith("$ ")):
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        output = f"$ {command}\n{done.stdout}{done.stderr}"
        assert done.returncode in (0, code) or (
            command.startswith("pytest") and done.returncode == 1
        ), output
    assert done.returncode == code, output
    printed = iter(done.stdout.splitlines())
    for line in lines:
        assert line.startswith("$ ") or line == "..." or line in printed, f"{line!r} in\n{output}"


def run(page):
    names = {}
    for number, (language, flags, text) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
        if title := re.search(r'title="(.+)"', flags):
            Path(title[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(title[1]).write_text(text, "utf-8")
        elif language == "python" and "norun" in flags:
            compile(text, str(page), "exec")
        elif language == "python":
            Path(script := f"block_{number}.py").write_text(text, "utf-8")
            names = runpy.run_path(script, names)
        elif language == "console":
            console(text, int(flags.partition("exit=")[2] or 0))


if __name__ == "__main__":
    run(Path(sys.argv[1]))
