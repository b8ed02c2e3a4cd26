"""What the commands share: their options, their ways to print, and asking a model."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.engine.results import with_project_patterns
from oloproof.model.errors import SetupError
from oloproof.model.run import Arm, RunInfo
from oloproof.model.words import count, some, suggest
from oloproof.privacy import Masker
from oloproof.providers import Client, Models, Settings
from oloproof.reports import wording
from oloproof.reports.terminal import Line, aligned
from oloproof.store.database import make_folder
from oloproof.store.project import Project, StoredRun, read_config

PATH = click.Path(path_type=Path)

_Command = Callable[..., Any]
_Decorator = Callable[[_Command], _Command]
_AS_OPTIONS = {
    "api_key_env=False": '--api-key-env ""',
    "api_key_env=": "--api-key-env",
    "base_url=": "--base-url",
}
"""The providers' messages name a judge's arguments, which a command has as options."""


@attrs.define
class Privacy:
    """What one command must mask: the project's patterns, and those of each run that it opens."""

    masker: Masker = attrs.Factory(Masker)

    def shown(self, text: str) -> str:
        return wording.printable(self.masker.text(text))


def _privacy() -> Privacy:
    return click.get_current_context().ensure_object(Privacy)


def current_masker() -> Masker:
    return _privacy().masker


def add_patterns(patterns: Iterable[str]) -> None:
    """Mask these too in whatever the command prints from now on."""
    _privacy().masker = Masker([*current_masker().patterns, *patterns])


def _open_project(_context: object, _option: object, store: str | None) -> Project:
    project = Project.find(store)
    add_patterns(read_config(project.root).redact)
    return project


run_argument = click.argument("reference", metavar="RUN")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
store_option = click.option(
    "--store",
    "project",
    metavar="DIR",
    callback=_open_project,
    help="The store's folder, if not .oloproof in the project's root.",
)


def number_option(name: str, default: int, purpose: str, most: int | None = None) -> _Decorator:
    kind = click.IntRange(1, most)
    return click.option(
        name, type=kind, default=default, show_default=True, metavar="N", help=purpose
    )


def resolve(project: Project, reference: str, *, as_baseline: bool = False) -> StoredRun:
    """The run, with the project's patterns among its own. What is said from now on obeys both."""
    found = project.resolve(reference, as_baseline=as_baseline)
    run = with_project_patterns(project, found.run)
    add_patterns(run.info.redact)
    return attrs.evolve(found, run=run)


def find(project: Project, reference: str) -> StoredRun:
    """The run, with a word on standard error where `latest` passed over another."""
    found = resolve(project, reference)
    warn(*found.notes)
    return found


def stale_latest(found: StoredRun) -> str | None:
    """Why `latest` may not stand for the present code, where it passed over a newer run."""
    if not found.passed_over:
        return None
    newer = count(len(found.passed_over), "newer run")
    return (
        f"latest passed over {newer} ({some(found.passed_over, 3)}); "
        f"run every case again, or name the run by its id: {found.run.id}"
    )


def in_suite(found: StoredRun, name: str | None) -> list[Arm]:
    """The run's arms, or those of the suite that `--suite` named."""
    arms = found.arms
    names = {arm.suite.name for arm in arms}
    if name is not None and name not in names:
        raise SetupError(f'{found.run.id} has no suite "{name}"; {suggest(name, names)}')
    return [arm for arm in arms if name in (None, arm.suite.name)]


def case_ids(found: StoredRun, arms: Iterable[Arm], typed: Sequence[str]) -> list[str]:
    """The stored ids of these cases. An id may be typed as it was printed, which is masked."""
    if not typed:
        return []
    if not found.run.suites:
        raise SetupError(f"{found.run.id} ended before it had any case")
    masker = Masker(found.run.info.redact)
    stored = {masker.id(case.id): case.id for arm in arms for case in arm.suite.cases}
    names = [masker.id(name) for name in typed]
    for name in names:
        if name not in stored:
            raise SetupError(f'{found.run.id} has no case "{name}"; {suggest(name, stored)}')
    return [stored[name] for name in names]


def say_other_failures(run: RunInfo, *, has_cases: bool) -> None:
    """What went wrong in a run outside its conversations."""
    if not has_cases:
        why = f": {wording.one_line(_privacy().shown(run.fault), 300)}" if run.fault else ""
        say(f"{run.id} ended before it had any case{why}", "red")
    elif run.ordinary_failures:
        names = f": {some(run.failed_tests)}" if run.failed_tests else ""
        say_lines([(wording.ordinary_failures(run) + names, "red")])


def warn(*texts: str) -> None:
    for text in texts:
        click.secho(f"warning: {_privacy().shown(text)}", err=True, fg="yellow")


def say(text: str = "", style: str | None = None) -> None:
    _echo(_privacy().shown(text), style)


def say_lines(lines: Iterable[Line]) -> None:
    for text, style in lines:
        say(text.replace("\n", "\\n"), style)


def say_redacted(lines: Iterable[Line]) -> None:
    """Print the lines of a redacted result. Masking them again could hide its figures."""
    for text, style in lines:
        _echo(wording.printable(text).replace("\n", "\\n"), style)


def _echo(text: str, style: str | None) -> None:
    if style == "bold":
        click.secho(text, bold=True)
    else:
        click.secho(text, fg=style)


def say_json(data: object) -> None:
    """Print JSON. Mask the data first, since only the caller knows which strings are a user's."""
    click.echo(wording.printable_json(json.dumps(data, indent=2)))


def say_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table, without the columns that no row fills. With no row, it prints nothing."""
    cells = [[" ".join(_privacy().shown(cell).split()) for cell in row] for row in rows]
    columns = [column for column in zip(header, *cells, strict=True) if any(column[1:])]
    for number, line in enumerate(aligned(list(zip(*columns, strict=True)))):
        _echo(wording.printable(line), None if number else "bold")


@attrs.frozen
class ModelChoice:
    """The model that a command was told to ask."""

    name: str
    settings: Settings
    concurrency: int
    cache: bool


def model_options(*, required: bool, purpose: str) -> _Decorator:
    """Give a command `--model` and the options that go with it, as its one argument `model`.

    That is a `ModelChoice`, or None where no model is required and none was named.
    """
    options = [
        click.option(
            "--model", metavar="M", required=required, help=f"{purpose} Such as openai:/NAME."
        ),
        click.option("--base-url", metavar="URL", help="The model's server, if not the usual one."),
        click.option("--api-key-env", metavar="NAME", help="The variable that holds its key."),
        number_option("--concurrency", 8, "Requests in flight at once.", most=256),
        click.option(
            "--timeout",
            type=click.FloatRange(0, 86_400, min_open=True),
            default=600,  # A local server answers one request at a time, and the others wait.
            show_default=True,
            metavar="SECONDS",
            help="How long a request may take.",
        ),
        click.option("--no-cache", is_flag=True, help="Ask again what was answered before."),
    ]

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def run(*, model: str | None, concurrency: int, no_cache: bool, **others: Any) -> Any:
            given = {name: others.pop(name) for name in ("base_url", "api_key_env", "timeout")}
            if given["api_key_env"] == "":
                given["api_key_env"] = False
            if model is None:
                return command(model=None, **others)
            settings = Settings.read("--model", {"model": model, **given})
            return command(model=ModelChoice(model, settings, concurrency, not no_cache), **others)

        for option in reversed(options):
            option(run)  # It notes the option on the function.
        return run

    return decorate


@contextlib.contextmanager
def asking(model: ModelChoice, project: Project, *, redact: bool = True) -> Iterator[Client]:
    """A client that threads may share. However the block ends, standard error is told the cost.

    Valid replies are cached in the store, so a command that was stopped does not pay for them
    again. With `redact`, they are masked there as everything that the command prints is.
    """
    models = Models(
        cache_dir=project.store if model.cache else None,
        prices=read_config(project.root).prices,
        redact=current_masker().patterns if redact else (),
    )
    try:
        client = models.client("--model", model.settings, judging=True)
    except SetupError as error:
        said = re.sub("|".join(_AS_OPTIONS), lambda found: _AS_OPTIONS[found[0]], str(error))
        raise SetupError(said) from None
    if model.cache:
        make_folder(project.store)
    try:
        yield client
    finally:
        models.close()
        warn(*models.notes)
        if spent := wording.model_usage(models.usage):
            unknown = "" if models.usage.cost or not models.usage.unpriced else ", cost unknown"
            click.echo(f"model: {spent}{unknown}", err=True)
