"""`oloproof history`: each metric over the stored runs and any bundles, and the flaky cases."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, say, say_json, store_option
from oloproof.cli.gates import ReportingCommand
from oloproof.engine.results import check_gateable
from oloproof.gate.policy import Policy
from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.history import FlakyCase, History, Point, Trend
from oloproof.model.run import Arm, RunInfo
from oloproof.model.words import count
from oloproof.reports import wording
from oloproof.reports.files import write_rendered
from oloproof.reports.trends import history_data, owner, remarks, revision_words
from oloproof.store.bundles import bundle_at, read_bundle
from oloproof.store.config import read_config
from oloproof.store.project import Project

_PLOT_WIDTH = 25
_FLAKY_SHOWN = 20

_Source = tuple[RunInfo, Path | None]
"""A run, with its bundle's folder unless it is in the store."""


@click.command(cls=ReportingCommand)
@click.argument("bundles", metavar="[BUNDLE]...", type=PATH, nargs=-1)
@click.option("--metric", metavar="M", help="Show only this metric.")
@click.option("--html", type=PATH, metavar="FILE", help="Also write a page with a plot of each.")
@click.option(
    "--limit",
    type=click.IntRange(1),
    default=30,
    show_default=True,
    metavar="N",
    help="Take the newest N runs.",
)
@json_option
@store_option
def history(
    bundles: Sequence[Path],
    metric: str | None,
    html: Path | None,
    limit: int,
    as_json: bool,
    project: Project,
) -> None:
    """Show each metric over the stored runs and any bundles, and list the flaky cases.

    A BUNDLE may also be a folder of bundles.
    """
    from oloproof.diagnosis.tracking import history_of  # It loads numpy.

    sources = _oldest_first(project, bundles)
    if not sources:
        raise SetupError(f"there is no run in {project.store} yet; run pytest, or name bundles")
    newest = sources[-limit:]
    patterns = [*read_config(project.root).redact]
    patterns += [pattern for info, _ in newest for pattern in info.redact]
    found = history_of(_loaded(project, newest), metric, patterns)
    if html is not None:
        from oloproof.reports.html import history_html

        write_rendered(html, history_html(found))
    if as_json:
        say_json(history_data(found))
        return
    for trend in found.trends:
        _say_trend(trend)
    _say_flaky(found)
    if len(sources) > limit:
        older = count(len(sources) - limit, "older run")
        say(f"left out {older}; see them with --limit {len(sources)}")
    if html is not None:
        say(f"wrote the history of {count(len(found.runs), 'run')} to {html}")


def _oldest_first(project: Project, paths: Sequence[Path]) -> list[_Source]:
    """A run that is both stored and exported counts once."""
    stored = {info.id: (info, None) for info, _ in reversed(project.runs())}
    exported = {}
    for path in paths:
        for folder in _bundles_in(path):
            info = read_bundle(folder).info
            if info.id not in stored:
                exported[info.id] = info, folder
    # Times are in whole seconds, so runs that tie keep the order in which they were given.
    sources: list[_Source] = [*exported.values(), *stored.values()]
    return sorted(sources, key=lambda source: _start_of(source[0]))


def _start_of(info: RunInfo) -> float:
    try:
        return datetime.datetime.fromisoformat(info.started).timestamp()
    except ValueError:
        raise OloproofError(f'{info.id} has no valid start time: "{info.started}"') from None


def _bundles_in(path: Path) -> list[Path]:
    if folder := bundle_at(path):
        return [folder]
    inner = [child for child in sorted(path.glob("*")) if child.is_dir() and bundle_at(child)]
    if not inner:
        raise SetupError(f"{path} is neither a bundle (a folder with run.json) nor holds any")
    return inner


def _loaded(project: Project, sources: list[_Source]) -> Iterator[tuple[RunInfo, list[Arm]]]:
    """Each run with its arms. One that cannot be measured has none."""
    for info, folder in sources:
        run = project.load(info.id) if folder is None else read_bundle(folder)
        arms = run.arms()
        if not arms:
            console.warn(f"{run.id} measured nothing, so it has no point in any metric")
        try:
            check_gateable(run.info, arms, Policy())
        except SetupError:
            console.warn(
                f"{run.id} stopped early and its ids are masked, so it has no point in any metric"
            )
            arms = []
        yield run.info, arms


def _say_table(header: Sequence[str], rows: list[list[str]]) -> None:
    """Without the columns that no row fills."""
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    console.say_table([header[i] for i in used], ([row[i] for i in used] for row in rows))


def _say_trend(trend: Trend) -> None:
    facts = [owner(trend), "the judge's own rate" if trend.by_judge else ""]
    detail = "; ".join(filter(None, facts))
    title = f"{trend.metric} ({detail})" if detail else trend.metric
    console.say_lines([(title, "bold")])
    low, high = trend.points[-1].measured.value_range
    scale = f"{low:<{_PLOT_WIDTH - 8}g}{high:>8g}"
    header = "run", "started (UTC)", "estimate [95% interval]", scale, "commit", "notes"
    _say_table(header, [_point_row(point) for point in trend.points])
    say()


def _point_row(point: Point) -> list[str]:
    return [
        point.run.id,
        wording.start_time(point.run.started),
        wording.estimate(point.measured),
        _plot(point),
        revision_words(point.run.revision),
        "; ".join(remarks(point)),
    ]


def _plot(point: Point) -> str:
    """The interval on the metric's whole range, such as `.......===o==..`."""
    metric = point.measured
    low, high = metric.value_range

    def column(value: float) -> int:
        return round((value - low) / (high - low) * (_PLOT_WIDTH - 1))

    marks = ["."] * _PLOT_WIDTH
    for index in range(column(metric.interval.lower), column(metric.interval.upper) + 1):
        marks[index] = "="
    if metric.estimate is not None:
        marks[column(metric.estimate)] = "o"
    return "".join(marks)


def _say_flaky(found: History) -> None:
    if not found.flaky_cases:
        say(f"no case was flaky in {count(len(found.runs), 'run')}")
        return
    say("flaky cases", "bold")
    header = "case", "criterion", "failed", "seen", "suite and system"
    _say_table(header, [_flaky_row(case) for case in found.flaky_cases[:_FLAKY_SHOWN]])
    if len(found.flaky_cases) > _FLAKY_SHOWN:
        say(f"and {len(found.flaky_cases) - _FLAKY_SHOWN:,} more; --json and --html list them all")


def _flaky_row(case: FlakyCase) -> list[str]:
    failed = f"{case.failures:,} of {case.failures + case.passes:,}"
    return [case.case_id, case.criterion, failed, case.evidence, owner(case)]
