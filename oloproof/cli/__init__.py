"""The `oloproof` command, a front end over the store that pytest and the SDK write."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence

import click

from oloproof.cli import (
    coverage,
    datasets,
    evaluators,
    failures,
    gates,
    generate,
    history,
    inspect,
    labels,
    pin,
    runs,
    start,
)
from oloproof.cli.console import Privacy
from oloproof.model.errors import OloproofError, SetupError

__all__ = ["main"]


@click.group(
    "oloproof",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        start.init,
        datasets.dataset,
        generate.generate,
        runs.runs,
        inspect.inspect,
        runs.export,
        runs.merge,
        gates.gate,
        gates.compare,
        gates.plan,
        gates.report,
        failures.failures,
        pin.pin,
        coverage.coverage,
        history.history,
        labels.review,
        labels.labels,
        evaluators.evaluators,
    ],
)
@click.version_option(package_name="pytest-oloproof")
def _oloproof() -> None:
    """Write cases, read and gate the runs that pytest and the SDK stored, and validate judges.

    RUN is a run's id, the start of one, latest, latest~1 or an exported bundle. Add :SYSTEM to
    choose one system of a run. No command calls your application, and one calls a model only
    if you give it --model.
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
