"""A report replaces only a report of ours, whole or not at all, and is never left stale."""

import errno
from pathlib import Path

import pytest

import oloproof
from oloproof.evaluators import Contains

REPORTS = "--html r.html --markdown r.md"


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pytest.ini").touch()
    Path("p.yaml").write_text("rules: [{metric: kind, max_failures: 0}]")
    oloproof.evaluate(
        system=lambda: lambda text: "Gladly.",
        dataset=[{"turns": ["Hello."]}],
        evaluators=[Contains(criterion="kind", text="Gladly")],
    )


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rubric.md", "## oloproof gate: how we use it\n"),
        ("cases.json", '{"cases": [{"turns": ["Hello."]}]}'),
        ("broken.json", "{"),
        ("index.html", "<!doctype html><title>Shop</title>"),
        ("pytest.ini", ""),
    ],
)
def test_a_file_that_is_not_our_report_is_kept(cli, name, text):
    Path(name).write_text(text)
    refused = cli(f"gate latest --policy p.yaml --markdown {name}")
    assert (refused.code, "not one of our reports" in refused.err) == (4, True)
    assert Path(name).read_text() == text


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("name", ["r.html", "r.md", "r.json"])
def test_our_report_and_an_empty_file_are_replaced_until_someone_edits_them(cli, name):
    Path(name).touch()
    for _ in range(2):
        assert cli(f"report latest --output {name}").code == 0
    Path(name).write_bytes(b"My notes.\n" + Path(name).read_bytes())
    assert cli(f"report latest --output {name}").code == 4


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("mistake", ["--policy gone.yaml", "--policy p.yaml --bogus", ""])
def test_a_refused_command_leaves_no_green_report(cli, mistake):
    assert cli(f"gate latest --policy p.yaml {REPORTS}").code == 0
    assert cli(f"gate latest {mistake} {REPORTS}").code == 4
    assert not list(Path().glob("r.*"))


@pytest.mark.usefixtures("run")
def test_a_link_to_a_report_is_written_through_and_left_with_no_green_report(cli):
    Path("link.md").symlink_to("r.md")
    assert cli("gate latest --policy p.yaml --markdown link.md").code == 0
    assert "ALLOW" in Path("r.md").read_text("utf-8")
    assert cli("gate latest --policy gone.yaml --markdown link.md").code == 4
    assert (Path("link.md").is_symlink(), Path("r.md").exists()) == (True, False)


@pytest.mark.usefixtures("run")
def test_two_reports_cannot_share_a_file(cli):
    refused = cli("gate latest --policy p.yaml --html r.md --markdown r.md")
    assert (refused.code, "a file of their own" in refused.err) == (4, True)


def test_a_file_that_appears_during_the_run_is_kept(shop):
    shop.suite(body="__import__('pathlib').Path('r.md').write_text('My notes.')")
    ran = shop.run("--oloproof-markdown=r.md")
    assert (ran.ret, (shop.path / "r.md").read_text()) == (4, "My notes.")


@pytest.mark.usefixtures("run")
def test_one_refused_path_does_not_keep_the_other_report(cli):
    cli(f"gate latest --policy p.yaml {REPORTS}")
    assert cli("gate latest --policy p.yaml --html p.yaml --markdown r.md").code == 4
    assert not Path("r.md").exists()


@pytest.mark.parametrize("mistake", ["--bogus", "--oloproof-repeats=0", "--oloproof-policy=gone"])
def test_a_refused_pytest_run_leaves_no_green_report(shop, mistake):
    assert shop.run().ret == 0
    assert shop.run(mistake).ret == 4
    assert not (shop.path / "result.json").exists()


@pytest.mark.usefixtures("run")
def test_a_full_disk_leaves_no_half_of_a_report(cli, monkeypatch):
    write = Path.write_bytes

    def write_half(path, content):
        write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    failed = cli("report latest --output out/r.html")
    assert (failed.code, "No space left" in failed.err) == (2, True)
    assert not list(Path("out").iterdir())
