"""`oloproof generate`: have a model write cases from a prompt, policies, tools or a run."""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import click

from oloproof.cli import console
from oloproof.cli.console import PATH, say, store_option
from oloproof.cli.models import ModelChoice, asking, model_options
from oloproof.generation.generator import Generator, Output
from oloproof.generation.prompts import KINDS
from oloproof.generation.sources import Material, Rule
from oloproof.model.case import Case
from oloproof.model.errors import DatasetError, OloproofError, SetupError
from oloproof.model.words import count, some, suggest
from oloproof.store.bundles import bundle_at
from oloproof.store.project import Project


def _read_kinds(_context: object, _option: object, given: Sequence[str]) -> list[str]:
    named = {kind.strip().lower().replace("-", "_") for one in given for kind in one.split(",")}
    if unknown := named.difference(KINDS):
        raise SetupError(f'--kind: there is no "{min(unknown)}"; {suggest(min(unknown), KINDS)}')
    return [kind for kind in KINDS if kind in named or not named]


@click.command()
@click.option(
    "--from",
    "sources",
    metavar="PATH...",
    multiple=True,
    required=True,
    help="A system prompt, policy documents, tool schemas in JSON, a folder of them, or a RUN.",
)
@click.argument("more_sources", metavar="", nargs=-1)
@click.option(
    "--out",
    "path",
    type=PATH,
    metavar="FILE",
    required=True,
    help="The JSONL dataset to add to. Its rows are never changed.",
)
@click.option(
    "-n",
    "wanted",
    type=click.IntRange(1, 5000),
    default=100,
    show_default=True,
    metavar="N",
    help="How many cases from these sources FILE should end up with.",
)
@click.option(
    "--kind",
    "kinds",
    metavar="KIND,...",
    multiple=True,
    callback=_read_kinds,
    help=f"Only these of {', '.join(KINDS)}.",
)
@model_options(required=True, purpose="The model that writes the cases.")
@store_option
def generate(
    sources: tuple[str, ...],
    more_sources: tuple[str, ...],
    path: Path,
    wanted: int,
    kinds: list[str],
    model: ModelChoice,
    project: Project,
) -> None:
    """Have a model write cases from your prompt, policies and tools.

    If it is stopped, the same command goes on from there. From a RUN, it begins with the tools
    and rules that the run did not cover.
    """
    material = Material()
    for source in dict.fromkeys((*sources, *more_sources)):
        _add_source(material, source, project)
    with Output.open(path, project.store) as output:
        earlier = output.generated(material, kinds)
        if stale := [case.id for case in earlier if material.has_lost(case)]:
            console.warn(f"the source no longer has the rule of {some(stale)}; check or delete")
        before = len(earlier)
        if before >= wanted:
            say(f"{path} has {count(before, 'case')} from these sources already; raise -n for more")
            return
        progress = _Progress()
        # The cache is not masked, since a masked quote would not be found in its source again.
        with asking(model, project, redact=False) as client:
            generator = Generator(
                material=material,
                output=output,
                client=client,
                model=model.name,
                concurrency=model.concurrency,
                progress=progress,
            )
            try:
                rules = generator.find_rules()
                generator.write_cases(rules, kinds, wanted)
            except KeyboardInterrupt:
                raise OloproofError("interrupted; the same command goes on from here") from None
            finally:
                progress.end_line()
        cases = output.generated(material, kinds)
    say(f"added {count(len(cases) - before, 'case')} to {path}")
    _say_spread(cases, rules, generator.dropped)
    if len(cases) < wanted:
        raise OloproofError(
            f"stopped at {len(cases):,} of {count(wanted, 'case')}, since too many replies were "
            f"of no use. The last: {generator.last_cause}. Every row is kept; run the same "
            "command to go on, perhaps with a stronger model or more sources"
        )
    say("next: read the rows, delete the bad ones, and mark a test with", "bold")
    say(f'  @pytest.mark.oloproof("{path}", user=SimulatedUser(), evaluators=[ExpectedOutcome()])')


def _add_source(material: Material, source: str, project: Project) -> None:
    """A source is a path where there is one, and otherwise a run."""
    path = Path(source)
    if path.exists() and not bundle_at(path):
        material.add_path(path, project.root)
        return
    try:
        found = console.find(project, source)
    except OloproofError as error:
        if path.exists():
            raise
        raise DatasetError(
            f"{source}: no such file" + ("" if path.suffix else f"; {error}")
        ) from None
    arms = [arm for arm in found.arms if arm.system != found.run.info.baseline] or found.arms
    material.add_run(found.run.id, arms, console.current_masker())


def _say_spread(
    cases: Sequence[Case], rules: Sequence[Rule], dropped: collections.Counter[str]
) -> None:
    groups = {case.group_id for case in cases}
    reached = [
        f"{sum(rule.group_id in groups for rule in own)} of {count(len(own), noun)}"
        for noun in ("rule", "tool")
        if (own := [rule for rule in rules if bool(rule.tool) == (noun == "tool")])
    ]
    of_kind = collections.Counter(case.metadata["kind"] for case in cases)
    if cases:
        kinds = ", ".join(f"{of_kind[kind]} {kind}" for kind in KINDS if of_kind[kind])
        say(f"{count(len(cases), 'case')} for {' and '.join(reached)}: {kinds}")
        say(f"cases of one rule are one cluster, so intervals rest on {len(groups):,} of those")
    if +dropped:
        where = {"quote": " not found in the source"}
        parts = (count(n, what) + where.get(what, "") for what, n in (+dropped).items())
        say(f"dropped {', '.join(parts)}")
    mocks = [c.input["mocks"] for c in cases if isinstance(c.input, dict) and c.input.get("mocks")]
    if mocks:
        tools = sorted({tool for one in mocks for tool in one})
        named = "every tool" if "*" in tools else some(tools)
        say(f"{count(len(mocks), 'case')} with mocks: put @oloproof.mockable on {named}")


class _Progress:
    """One line on standard error that a terminal rewrites. A log gets a line now and then."""

    def __init__(self) -> None:
        self._open_line: str | None = None
        self._last = ("", 0)
        self._last_at = 0.0

    def advance(self, what: str, done: int, total: int) -> None:
        line = f"{what}: {done:,}/{total:,}"
        step = (what, 10 * done // total)
        if sys.stderr.isatty():
            if what != self._open_line:
                self.end_line()
            click.echo(f"\r{line}", err=True, nl=False)
            self._open_line = what
        elif step != self._last or time.monotonic() - self._last_at > 10:
            click.echo(line, err=True)
            self._last = step
            self._last_at = time.monotonic()

    def warn(self, text: str) -> None:
        self.end_line()
        console.warn(text)

    def end_line(self) -> None:
        if self._open_line is not None:
            click.echo(err=True)
            self._open_line = None
