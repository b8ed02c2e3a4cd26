import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pages import BLOCK
from workshop import OTHER_PLUGINS

import oloproof
from oloproof.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text("utf-8") for page in PAGES)
RUNNABLE = [page for page in PAGES if re.search("```(python|console)", page.read_text("utf-8"))]


def as_parameter(page):
    """Every command starts a process, so only the README is among the quick tests."""
    marks = [] if page.name == "README.md" else [pytest.mark.processes]
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [as_parameter(page) for page in RUNNABLE])
def test_the_examples_run_and_print_what_is_shown(page, tmp_path):
    (tmp_path / "oloproof-validations").mkdir()  # Marks the project's root.
    if page.name == "README.md":
        shutil.copy(ROOT / "examples/quickstart/conversations.jsonl", tmp_path)
        shutil.copy(ROOT / "examples/quickstart/test_assistant.py", tmp_path / "shop.py")
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTEST_ADDOPTS": " ".join(f"-pno:{plugin}" for plugin in OTHER_PLUGINS),
    }
    command = [sys.executable, ROOT / "tests/pages.py", page]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in anchors(target), (page.name, name, anchor)


def test_every_public_name_and_command_is_in_the_manual(capsys):
    main(["--help"])
    commands = re.findall(r"^  (\w+)  ", capsys.readouterr().out, re.MULTILINE)
    assert len(commands) > 10
    public = [*oloproof.__all__, *oloproof.evaluators.__all__, *oloproof.systems.__all__]
    assert [name for name in public if name not in MANUAL] == []
    assert [name for name in commands if f"`{name}" not in MANUAL] == []


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_github_workflow_passes_actionlint():
    blocks = BLOCK.findall((ROOT / "docs/ci.md").read_text("utf-8"))
    workflows = [text for _, flags, text in blocks if ".github" in flags]
    assert workflows
    for workflow in workflows:
        done = subprocess.run(["actionlint", "-"], input=workflow, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
