"""How a command takes `--model`, asks that model, and says what it cost."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import click

from oloproof.cli import console
from oloproof.model.errors import SetupError
from oloproof.providers import Client, Models, Settings
from oloproof.reports.wording import model_usage
from oloproof.store.config import read_config
from oloproof.store.database import make_folder
from oloproof.store.project import Project

_Command = Callable[..., Any]
# The providers' messages name a judge's arguments, which a command has as options.
_AS_OPTIONS = {
    "api_key_env=False": '--api-key-env ""',
    "api_key_env=": "--api-key-env",
    "base_url=": "--base-url",
}


@attrs.frozen(kw_only=True)
class ModelChoice:
    """The model that a command was told to ask."""

    name: str
    settings: Settings
    concurrency: int
    cache: bool


def model_options(*, required: bool, purpose: str) -> Callable[[_Command], _Command]:
    """Give a command `--model` and the options that go with it, as its one argument `model`.

    That is a `ModelChoice`, or None where no model is required and none was named.
    """
    options = [
        click.option(
            "--model", metavar="M", required=required, help=f"{purpose} Such as openai:/NAME."
        ),
        click.option("--base-url", metavar="URL", help="The model's server, if not the usual one."),
        click.option("--api-key-env", metavar="NAME", help="The variable that holds its key."),
        click.option(
            "--concurrency",
            type=click.IntRange(1, 256),
            default=8,
            show_default=True,
            metavar="N",
            help="Requests in flight at once.",
        ),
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
            choice = ModelChoice(
                name=model, settings=settings, concurrency=concurrency, cache=not no_cache
            )
            return command(model=choice, **others)

        return functools.reduce(lambda wrapped, option: option(wrapped), reversed(options), run)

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
        redact=console.current_masker().patterns if redact else (),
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
        for note in models.notes:
            console.warn(note)
        if spent := model_usage(models.usage):
            unknown = "" if models.usage.cost or not models.usage.unpriced else ", cost unknown"
            click.echo(f"model: {spent}{unknown}", err=True)
