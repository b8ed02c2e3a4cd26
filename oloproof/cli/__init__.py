"""The `oloproof` command, a front end over the store that pytest and the SDK write."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence

import click

from oloproof.cli import datasets, diagnosis, labels, runs, start
from oloproof.cli.console import Privacy
from oloproof.model.errors import OloproofError, SetupError

__all__ = ["main"]


_COMMANDS = {
    "Get cases": [start.init, datasets.dataset, datasets.generate, datasets.pin],
    "Read runs": [
        runs.runs,
        runs.inspect,
        diagnosis.failures,
        diagnosis.coverage,
        diagnosis.history,
        runs.report,
    ],
    "Decide": [runs.gate, runs.compare, runs.plan],
    "Label, and validate judges": [labels.review, labels.labels, labels.evaluators],
    "Move runs": [runs.export, runs.merge],
}


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands by what they are for. Click would sort them, and cut their text."""
        for title, commands in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(str(x.name), x.get_short_help_str(200)) for x in commands])


@click.group(
    "oloproof",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[command for commands in _COMMANDS.values() for command in commands],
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
    except OloproofError as error:
        click.echo(f"error: {privacy.shown(str(error))}", err=True)
        return error.exit_code
    except OSError as error:  # A traceback would exit 1, which means that a rule failed.
        click.echo(f"error: {privacy.shown(str(error))}", err=True)
        return OloproofError.exit_code
