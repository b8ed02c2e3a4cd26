"""`oloproof init`: a working project to edit."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from oloproof.cli.console import PATH, say
from oloproof.model.errors import SetupError
from oloproof.model.words import some
from oloproof.reports.files import write_new

_EXAMPLES = ("quickstart", "conversation", "agent", "plugin")
_PYTEST_SETTINGS = ("pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")


def _files(example: str) -> dict[Path, bytes]:
    here = Path(__file__).parent
    # The wheel carries the examples in this package. A checkout has them at its top.
    root = (here if (here / "examples").is_dir() else here.parents[1]) / "examples" / example
    paths = (path.relative_to(root) for path in sorted(root.rglob("*")) if path.is_file())
    return {
        path: (root / path).read_bytes()
        for path in paths
        if not any(part.startswith((".", "__pycache__")) for part in path.parts)
    }


@click.command()
@click.argument("folder", metavar="[DIR]", type=PATH, default=".")
@click.option(
    "--example", type=click.Choice(_EXAMPLES), default="quickstart", help="Start from this one."
)
def init(folder: Path, example: str) -> None:
    """Write a working test, dataset and policies to edit. Never overwrites."""
    files = _files(example)
    if any((folder / name).exists() for name in _PYTEST_SETTINGS):
        files.pop(Path("pytest.ini"), None)  # It would take the place of the project's settings.
    if taken := [str(folder / path) for path in files if (folder / path).exists()]:
        raise SetupError(f"nothing was written, as it would replace {some(taken)}; name a new DIR")
    for path, content in files.items():
        write_new(folder / path, content)
        say(f"wrote {folder / path}")
    move = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    gated = Path("release.yaml") in files
    command = "pytest --oloproof-policy=release.yaml" if gated else "pip install -e . && pytest"
    if Path("pull-request.yaml") in files:
        say("release.yaml gates a release; pull-request.yaml says how to gate each pull request")
    say(f"next: {move}{command}", "bold")
