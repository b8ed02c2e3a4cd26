"""The `oloproof` command, a front end over the store that pytest and the SDK write."""

from __future__ import annotations

import collections
import importlib
import io
import sys
from collections.abc import Sequence
from typing import Any

import click

from oloproof.cli.console import Privacy
from oloproof.model.errors import OloproofError, SetupError

__all__ = ["main"]

_PURPOSES = {
    "Get cases": ["init", "dataset", "generate", "pin"],
    "Read runs": ["runs", "inspect", "failures", "coverage", "history", "report"],
    "Decide": ["gate", "compare", "plan"],
    "Label, and validate judges": ["review", "labels", "evaluators"],
    "Move runs": ["export", "merge"],
}
_MODULES = {
    "datasets": ["init", "dataset", "generate", "pin"],
    "runs": ["runs", "inspect", "export", "merge", "gate", "compare", "plan", "report"],
    "diagnosis": ["failures", "coverage", "history"],
    "labels": ["review", "labels", "evaluators"],
}


class _Lazy(collections.UserDict[str, Any]):
    """Holds each command's module, and imports it only when the command is asked for."""

    def __getitem__(self, name: str) -> Any:
        return getattr(importlib.import_module(f"oloproof.cli.{self.data[name]}"), name)


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands by what they are for. Click would sort them, and cut their text."""
        for title, names in _PURPOSES.items():
            with formatter.section(title):
                formatter.write_dl([(x, self.commands[x].get_short_help_str(200)) for x in names])


@click.group(
    "oloproof",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=_Lazy({name: module for module, names in _MODULES.items() for name in names}),
)
@click.version_option(package_name="pytest-oloproof")
def _oloproof() -> None:
    """Evaluate chat assistants. pytest plays the cases, and these commands do the rest.

    \b
    To start from an example: oloproof init
    To start from your logs:  oloproof review FILE --web --by NAME

    RUN is a run's id, the start of one, latest, latest~1 or an exported bundle. Add :SYSTEM to
    choose one system of a run. No command calls your application, and only those that are given
    --model call a model.
    """


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code, from the same table as pytest's."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    privacy = Privacy()
    try:
        return int(_oloproof.main(arguments, "oloproof", standalone_mode=False, obj=privacy) or 0)
    except click.ClickException as error:
        error.show()
        return SetupError.exit_code
    except click.Abort:
        return OloproofError.exit_code
    except (OloproofError, OSError) as error:  # A traceback would exit 1, as a failed rule does.
        click.echo(f"error: {privacy.shown(str(error))}", err=True)
        return getattr(error, "exit_code", OloproofError.exit_code)
