"""The state of the git checkout in which a run is made."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from oloproof.model.run import Revision

_PATIENCE = 5.0
"""Seconds. A run does not wait longer for git in a huge checkout; it records no revision."""

# CI services check out a bare commit, and name its branch in one of these.
_BRANCH_VARIABLES = ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME")


def read_revision(root: Path) -> Revision | None:
    """The commit that is checked out at `root`. None without git, a checkout or a commit.

    Untracked files do not make a tree unclean, since a run's own reports are among them.
    """
    root = root.absolute()
    if not any(os.path.exists(folder / ".git") for folder in (root, *root.parents)):
        return None
    # Without the first option, `git status` takes a lock that the user's own git could trip on.
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch"]
    try:
        status = subprocess.run(
            [*command, "--untracked-files=no", "--no-ahead-behind"],
            cwd=root,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_PATIENCE,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return _revision_in(status.stdout.splitlines())


def _revision_in(lines: list[str]) -> Revision | None:
    headers = {}
    for line in lines:
        if line.startswith("# "):
            name, _, value = line.removeprefix("# ").partition(" ")
            headers[name] = value
    commit = headers.get("branch.oid", "(initial)")
    if commit == "(initial)":
        return None
    branch = headers.get("branch.head")
    if branch == "(detached)":
        branch = next(filter(None, map(os.environ.get, _BRANCH_VARIABLES)), None)
    clean = all(line.startswith("# ") for line in lines)
    return Revision(commit=commit, branch=branch, clean=clean)
