"""The scripts of docs/ci.md, run in a git repository with stand-ins for the services."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from model_server import chat, server  # noqa: F401
from pages import BLOCK
from ruamel.yaml import YAML
from workshop import OTHER_PLUGINS

pytestmark = pytest.mark.processes

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
FILES = {
    flags.split('"')[1]: text
    for _, flags, text in BLOCK.findall((ROOT / "docs/ci.md").read_text("utf-8"))
    if "title=" in flags
}
# What the services keep is in the folder $KEPT. A new environment is this one again.
STAND_INS = {
    "pip": "",
    "python": "mkdir -p .venv/bin; ln -s $(command -v pip pytest oloproof) .venv/bin",
    "gh": """
        case "$1 $2" in
          "run list") [ ! -d "$KEPT/$6" ] || echo "$6" ;;
          "run download") cp -r "$KEPT/$3/baseline" . ;;
          "release list") ls "$KEPT" | grep '^v' | tail -n 1 ;;
          "release download") cp "$KEPT/$3/bundle.tar.gz" . ;;
          "release create") mkdir "$KEPT/$3" && cp "$4" "$KEPT/$3" ;;
        esac""",
    "curl": """
        kept=$KEPT/${8#*/oloproof/}
        if [ "$6" = --output ]; then cp "$kept" "$7"; else install -D "$7" "$kept"; fi""",
}


class Repository:
    def __init__(self, folder, url):
        self.path = folder / "project"
        self.kept = folder / "kept"
        self.kept.mkdir()
        for name, script in STAND_INS.items():
            (folder / name).write_text(f"#!/bin/bash\n{script}\n")
            (folder / name).chmod(0o755)
        self.environment = {
            **os.environ,
            **dict.fromkeys(["GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME", "EMAIL"], "ci"),
            "PATH": os.pathsep.join([str(folder), str(BIN), os.environ["PATH"]]),
            "PYTEST_ADDOPTS": " ".join(f"-pno:{plugin}" for plugin in OTHER_PLUGINS),
            "KEPT": str(self.kept),
            "OPENAI_API_KEY": "sk-of-the-loopback-model",
            "CI_DEFAULT_BRANCH": "main",
        }
        hidden = shutil.ignore_patterns(".*", "__*")
        shutil.copytree(ROOT / "examples/quickstart", self.path, ignore=hidden)
        test = self.path / "test_assistant.py"
        ask = "    def ask(self, text):\n"
        call = (
            f"        requests.post('{url}/chat/completions', json={{'messages': [text]}}).json()\n"
        )
        test.write_text(f"import requests\n{test.read_text().replace(ask, ask + call)}")
        for name in ("make-baseline.sh", "proof.yaml"):
            (self.path / name).write_text(FILES[name])
        self.run("git init -b main; git remote add origin .; git add .; git commit -m Start")
        self.base = self.run("git rev-parse HEAD").stdout.strip()

    def run(self, script, **variables):
        return subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script],
            cwd=self.path,
            env={**self.environment, **variables},
            capture_output=True,
            text=True,
        )

    def commit(self, *, broken):
        test = self.path / "test_assistant.py"
        if broken:
            test.write_text(test.read_text().replace("else self.order", "else None"))
        self.run("git commit -a --allow-empty -m Change")

    def jobs(self, service, *names, **variables):
        """Run jobs one after another in a clean checkout, and give the last exit code."""
        self.run("git clean -dfx")
        for name in names:
            done = self.run(script_of(service, name), **variables)
            if done.returncode:
                break
        self.output = done.stdout + done.stderr
        return done.returncode


def script_of(service, job):
    if service == "gitlab":
        jobs = YAML(typ="safe").load(FILES[".gitlab-ci.yml"])
        steps = jobs["default"]["before_script"] + jobs[job]["script"]
        return "\n".join(steps + jobs[job].get("after_script", []))
    if job in ("play", "publish"):
        steps = YAML(typ="safe").load(FILES[".github/workflows/release.yml"])["jobs"][job]["steps"]
        return "\n".join(step["run"] for step in steps if "run" in step)
    steps = YAML(typ="safe").load(FILES[".github/workflows/assistant.yml"])["jobs"]["gate"]["steps"]
    scripts = {step.get("name"): step.get("run") for step in steps}
    if job == "merge-request":
        return scripts["Gate the pull request"]
    upload = 'mkdir "$KEPT/$CI_COMMIT_SHA"; cp -r baseline "$KEPT/$CI_COMMIT_SHA"'
    return scripts["Make the baseline"] + upload


@pytest.fixture
def repository(tmp_path, server):  # noqa: F811
    server.script(chat("Noted."))
    return Repository(tmp_path, server.url)


@pytest.mark.parametrize("service", ["github", "gitlab"])
def test_a_pull_request_is_gated_against_its_base_whether_or_not_that_was_kept(
    repository,
    service,
    server,  # noqa: F811
):
    base = {"CI_MERGE_REQUEST_DIFF_BASE_SHA": repository.base}
    assert repository.jobs(service, "main", CI_COMMIT_SHA=repository.base) == 0, repository.output
    repository.commit(broken=False)
    server.requests.clear()
    for fork in ({}, {"OPENAI_API_KEY": ""}):
        assert repository.jobs(service, "merge-request", **base, **fork) == 0, repository.output
    assert server.requests == []

    for expired in list(repository.kept.glob("*/*")):
        shutil.rmtree(expired) if expired.is_dir() else expired.unlink()
    repository.run("git reset --hard HEAD^")
    repository.commit(broken=True)
    assert repository.jobs(service, "merge-request", **base) == 1, repository.output
    assert "mostly-answers" in repository.output
    assert "FAIL on nothing-broke" in repository.output


@pytest.mark.parametrize("service", ["github", "gitlab"])
def test_only_a_release_that_the_gate_allows_is_published(repository, service):
    assert repository.jobs(service, "play", "publish", GITHUB_REF_NAME="v1") == 0, repository.output
    (published,) = repository.kept.glob("*/bundle.tar.gz")
    first = published.read_bytes()
    repository.commit(broken=True)
    assert repository.jobs(service, "play", "publish", GITHUB_REF_NAME="v2") == 1, repository.output
    assert [path.read_bytes() for path in repository.kept.glob("*/bundle.tar.gz")] == [first]
