import subprocess

import pytest

import oloproof


@pytest.fixture
def read_revision(monkeypatch):
    """What a run in some folder records."""

    def read(folder):
        (folder / "pytest.ini").touch()
        monkeypatch.chdir(folder)
        return oloproof.evaluate(
            system=lambda: str.upper,
            dataset=[{"turns": ["Hello."]}],
            evaluators=["conversation_completed"],
        ).run.revision

    return read


@pytest.fixture
def git(tmp_path, monkeypatch):
    for name in ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        command = ["git", *identity, "-c", "commit.gpgsign=false", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    run("init", "--quiet", "--initial-branch=trunk")
    return run


def test_the_commit_the_branch_and_whether_the_tree_is_clean(
    git, read_revision, tmp_path, monkeypatch
):
    assert read_revision(tmp_path) is None
    (tmp_path / "evals").mkdir()
    (tmp_path / "prompt.txt").write_text("Be kind.")
    git("add", ".")
    git("commit", "--quiet", "--message", "Add a prompt")
    (tmp_path / "report.html").write_text("untracked")
    revision = read_revision(tmp_path / "evals")
    assert revision.commit == git("rev-parse", "HEAD")
    assert revision.branch == "trunk"
    assert revision.clean

    (tmp_path / "prompt.txt").write_text("Be brief.")
    assert not read_revision(tmp_path).clean

    git("checkout", "--quiet", "--detach")
    assert read_revision(tmp_path).branch is None
    monkeypatch.setenv("GITHUB_HEAD_REF", "shorter-prompt")
    assert read_revision(tmp_path).branch == "shorter-prompt"


def test_no_revision_without_a_checkout_or_without_git(read_revision, tmp_path, monkeypatch):
    assert read_revision(tmp_path) is None
    (tmp_path / ".git").write_text("not a checkout")
    assert read_revision(tmp_path) is None
    monkeypatch.setenv("PATH", "")
    assert read_revision(tmp_path) is None
