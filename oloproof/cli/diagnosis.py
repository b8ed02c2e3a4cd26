"""The commands that explain runs: `failures`, `coverage` and `history`."""

from __future__ import annotations

import datetime
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import (
    PATH,
    ModelChoice,
    asking,
    json_option,
    model_options,
    run_argument,
    say,
    say_json,
    store_option,
)
from oloproof.cli.labels import run_or_log
from oloproof.cli.runs import ReportingCommand, baseline_option, conclude
from oloproof.diagnosis import themes as theming
from oloproof.diagnosis.coverage import coverage_of
from oloproof.diagnosis.themes import Sorting
from oloproof.engine.results import check_gateable
from oloproof.gate.policy import Policy
from oloproof.labelling.given import GivenLabels
from oloproof.model.diagnosis import Coverage, FailureGroup
from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.result import FlakyCase, History, Point, Result, Trend
from oloproof.model.run import Arm, RunInfo
from oloproof.model.words import count, some
from oloproof.reports import wording
from oloproof.reports.coverage import coverage_data, gaps, headline
from oloproof.reports.files import write_rendered
from oloproof.reports.json import result_data
from oloproof.reports.terminal import failure_lines
from oloproof.reports.trends import history_data, owner, remarks, revision_words
from oloproof.reports.wording import one_line
from oloproof.store.bundles import bundle_at, read_bundle
from oloproof.store.project import Project, StoredRun, read_config

# `oloproof failures`: from a failing run to its causes, and to the themes of what was said.

_QUOTED = 2


@click.command()
@run_argument
@baseline_option
@click.option("--policy", type=PATH, help="Also group the scores and labels that its rules miss.")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, metavar="N")
@model_options(required=False, purpose="Also sort notes and judges' reasons into themes with it.")
@json_option
@store_option
def failures(
    reference: str,
    baseline: str | None,
    policy: Path | None,
    limit: int,
    model: ModelChoice | None,
    as_json: bool,
    project: Project,
) -> None:
    """Group a run's failures by cause, largest first. With --model, RUN may be a log file."""
    found = run_or_log(project, reference) if model else None
    if model and found and not found.run.info.started:  # A log is no stored run.
        sorting = _sort(project, found.arms, (), model)
        if as_json:
            say_json({"run_id": None, "failure_groups": [], "shrunk": [], **_as_data(sorting)})
        else:
            _say_themes(sorting, reference)
        return
    result = conclude(project, reference, baseline, policy, with_partner=True)
    for note in result.run.notes:
        console.warn(note)
    if not as_json:
        _say_causes(result, limit)
    themes: dict[str, Any] = {}
    if model and found:
        candidates = {(arm.suite.name, arm.system) for arm in result.arms if not arm.is_baseline}
        arms = [arm for arm in found.arms if (arm.suite.name, arm.system) in candidates]
        sorting = _sort(project, arms, result.failure_groups, model)
        themes = _as_data(sorting)
        if not as_json:
            _say_themes(sorting, reference)
    if as_json:
        data = result_data(result)
        say_json({key: data[key] for key in ("run_id", "failure_groups", "shrunk")} | themes)


def _say_causes(result: Result, limit: int) -> None:
    counted = [
        (arm, trial)
        for arm in result.arms
        if not arm.is_baseline
        for case, trial in arm
        if (arm.suite.name, arm.system, *case.key) not in result.not_reached
    ]
    unplayed = sum(trial is None for _, trial in counted)
    unevaluated = sum(bool(trial and arm.suite.unevaluated(trial)) for arm, trial in counted)
    if result.failure_groups:
        console.say_redacted(failure_lines(result, limit))
    elif result.arms and not unevaluated:
        say(f"{result.run.id}: no conversation failed or left a value missing")
    if unplayed:
        say(f"{count(unplayed, 'conversation')} did not run", "yellow")
    if unevaluated:
        say(f"{count(unevaluated, 'conversation')} not fully evaluated", "yellow")
    console.say_other_failures(result.run, has_cases=bool(result.arms))


def _sort(
    project: Project, arms: Sequence[Arm], groups: Sequence[FailureGroup], model: ModelChoice
) -> Sorting:
    given = GivenLabels(project)
    console.add_patterns(given.patterns())
    masker = console.current_masker()
    remarks = [
        *theming.notes_on(arms, given.listed, masker),
        *theming.reasons_in(arms, groups, masker),
    ]
    if not remarks:
        return Sorting(themes=(), problems=(), n_unsorted=0)
    with asking(model, project) as client:
        sorting = theming.sort_remarks(remarks, client, masker, model.concurrency)
    if sorting.n_unsorted == len(remarks):
        raise OloproofError(
            f"the model sorted no remark into its themes: {sorting.problems[0]}; try again, or "
            "name another with --model"
        )
    for problem in sorting.problems[:3]:
        console.warn(f"an answer of the model's was not valid: {problem}")
    if sorting.n_unsorted:
        console.warn(f'{count(sorting.n_unsorted, "remark")} got no theme, and went to "other"')
    elif [theme.name for theme in sorting.themes] == [theming.OTHER]:
        console.warn("the model put no remark into any of its own themes; try a stronger one")
    return sorting


def _as_data(sorting: Sorting) -> dict[str, Any]:
    themes = [{"count": len(theme.remarks), **attrs.asdict(theme)} for theme in sorting.themes]
    return {"themes": themes, "unsorted": sorting.n_unsorted}


def _say_themes(sorting: Sorting, reference: str) -> None:
    remarks = [remark for theme in sorting.themes for remark in theme.remarks]
    if not remarks:
        review = f"oloproof review {shlex.quote(reference)} --web --by NAME"
        say(f"no failure has a note or a judge's reason to sort; write some with: {review}")
        return
    notes = sum(remark.source == "note" for remark in remarks)
    sources = [count(notes, "note")] if notes else []
    sources += [f"{count(len(remarks) - notes, 'reason')} of judges"] if remarks[notes:] else []
    say(f"themes of {' and '.join(sources)}", "bold")
    width = len(f"{len(remarks):,}")
    for theme in sorting.themes:
        title = ": ".join(filter(None, [theme.name, theme.description]))
        lines = [f"  {len(theme.remarks):>{width},}  {title}"]
        distinct = {remark.text: remark for remark in reversed(theme.remarks)}
        for remark in [x for x in theme.remarks if distinct[x.text] is x][:_QUOTED]:
            where = remark.case_id + (f" turn {remark.turn}" if remark.turn else "")
            lines.append(f'{"":{width + 4}}{where}, {remark.by}: "{one_line(remark.text, 200)}"')
        console.say_redacted((line, None) for line in lines)
    if notes:
        say("next: oloproof evaluators draft CRITERION --model M --out rubric.md", "bold")


# The command that says what a run's cases and checks leave untested.

_TOO_FEW = 1
_NOT_KNOWN = 3
"""The exit codes of a rule that fails, and of one that lacks the evidence."""


@click.command()
@run_argument
@click.option(
    "--fail-under",
    type=float,
    metavar="SHARE",
    help="Exit 1 if a smaller share of the tools was called, and 3 if the share is not known.",
)
@click.option("--suite", metavar="NAME", help="Only this suite.")
@json_option
@store_option
def coverage(
    reference: str, fail_under: float | None, suite: str | None, as_json: bool, project: Project
) -> int:
    """Show the tools that no case reaches or no check names."""
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise SetupError(f"--fail-under is a share from 0 to 1, such as 0.8; found {fail_under:g}")
    found = console.find(project, reference)
    if not found.run.suites:
        raise SetupError(f"{found.run.id} ended before it had any case")
    if fail_under is not None and (stale := console.stale_latest(found)):
        raise SetupError(stale)
    # What a baseline called says nothing of the assistant that is to be released.
    baseline = None if found.system else found.run.info.baseline
    in_suite = console.in_suite(found, suite)
    arms = [arm for arm in in_suite if arm.system != baseline] or in_suite
    covered = console.current_masker().record(coverage_of(arms))
    if unplayed := sum(trial is None for arm in arms for _, trial in arm):
        console.warn(f"{count(unplayed, 'conversation')} of {found.run.id} did not run")
    if as_json:
        say_json({"run_id": found.run.id, **coverage_data(covered)})
    else:
        _show(covered, found, arms)
    if fail_under is None or (covered.share is not None and covered.share >= fail_under):
        return 0
    code = _NOT_KNOWN if covered.share is None else _TOO_FEW
    verdict = f"--fail-under {fail_under:g} is not met (exit {code}): {headline(covered)}"
    if as_json:
        console.warn(verdict)
    else:
        say(verdict, "red")
    return code


def _show(covered: Coverage, found: StoredRun, arms: list[Arm]) -> None:
    say(headline(covered), "bold")
    if covered.by_tool:
        console.say_table(
            ["tool", "cases", "errors", "checked", "called in"],
            (
                [
                    tool.name,
                    f"{len(tool.case_ids):,}",
                    f"{tool.errors:,}",
                    "yes" if tool.checked else "no",
                    some(tool.case_ids, 3),
                ]
                for tool in covered.by_tool
            ),
        )
    console.say_lines((gap, "yellow") for gap in gaps(covered))
    known = {arm.suite.name for arm in arms}.difference(covered.undescribed)
    if covered.undescribed and known:
        console.say_lines([(f'for the share in one suite: --suite "{min(known)}"', None)])
    if covered.never_called:
        say(f"next: oloproof generate --from {found.run.id} --model M --out cases.jsonl")
    if covered.by_source:
        say()
        console.say_table(
            ["source", "cases", "played", "failed", "quote"],
            (
                [
                    one.source,
                    f"{len(one.case_ids):,}",
                    f"{one.played:,}",
                    f"{one.failed:,}",
                    one_line(one.quote, 60),
                ]
                for one in covered.by_source
            ),
        )


# `oloproof history`: each metric over the stored runs and any bundles, and the flaky cases.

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
