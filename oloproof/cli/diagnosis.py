"""The commands that explain runs: `failures`, `coverage` and `history`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, run_argument, say, say_json, store_option
from oloproof.cli.runs import ReportingCommand, baseline_option, conclude
from oloproof.diagnosis import themes as theming
from oloproof.diagnosis.coverage import coverage_of
from oloproof.engine.results import check_gateable
from oloproof.gate.policy import Policy
from oloproof.model.diagnosis import FailureGroup
from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.result import FlakyCase, Metric, Point, Result, Trend
from oloproof.model.run import Arm, RunInfo
from oloproof.model.words import count
from oloproof.reports import coverage as covering
from oloproof.reports import wording
from oloproof.reports.files import write_rendered
from oloproof.reports.json import coverage_data, history_data, result_data
from oloproof.reports.terminal import failure_lines
from oloproof.store.bundles import bundle_at, read_bundle
from oloproof.store.project import Project

_QUOTED = 2
_FLAKY_SHOWN = 20
_PLOT_WIDTH = 25
_TOO_FEW = 1
_NOT_KNOWN = 3
"""The exit codes of a rule that fails, and of one that lacks the evidence."""

_Source = tuple[RunInfo, Path | None]
"""A run, with its bundle's folder unless it is in the store."""


@click.command()
@run_argument
@baseline_option
@click.option("--policy", type=PATH, help="Also group the scores and labels that its rules miss.")
@console.number_option("--limit", 20, "How many causes.")
@console.model_options(required=False, purpose="Also sort notes and judges' reasons into themes.")
@json_option
@store_option
def failures(
    reference: str,
    baseline: str | None,
    policy: Path | None,
    limit: int,
    model: console.ModelChoice | None,
    as_json: bool,
    project: Project,
) -> None:
    """Group a run's failures by cause, largest first. With --model, RUN may be a log file."""
    found = None
    if model:
        from oloproof.cli.labels import run_or_log  # It loads the review's server.

        found = run_or_log(project, reference)
    arms = found.arms if found else []
    groups: Sequence[FailureGroup] = ()
    data: dict[str, Any] = {"run_id": None, "failure_groups": [], "shrunk": []}
    if found is None or found.run.info.started:  # A log is no stored run, and has only notes.
        result = conclude(project, reference, baseline, policy, with_partner=True)
        console.warn(*result.run.notes)
        candidates = {(arm.suite.name, arm.system) for arm in result.arms if not arm.is_baseline}
        arms = [arm for arm in arms if (arm.suite.name, arm.system) in candidates]
        groups = result.failure_groups
        if as_json:
            data = {key: value for key, value in result_data(result).items() if key in data}
        else:
            _say_causes(result, limit)
    if model:
        themes = _themes(project, arms, groups, model)
        data["themes"] = [{"count": len(one.remarks), **attrs.asdict(one)} for one in themes]
        if not as_json:
            _say_themes(themes, reference)
    if as_json:
        say_json(data)


def _say_causes(result: Result, limit: int) -> None:
    candidates = [arm for arm in result.arms if not arm.is_baseline]
    counted = [(arm, trial) for arm in candidates for _, trial in wording.counted(result, arm)]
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


def _themes(
    project: Project,
    arms: Sequence[Arm],
    groups: Sequence[FailureGroup],
    model: console.ModelChoice,
) -> Sequence[theming.Theme]:
    from oloproof.labelling.given import GivenLabels  # It loads numpy.

    given = GivenLabels(project)
    console.add_patterns(given.patterns())
    masker = console.current_masker()
    remarks = [
        *theming.notes_on(arms, given.listed, masker),
        *theming.reasons_in(arms, groups, masker),
    ]
    if not remarks:
        return ()
    with console.asking(model, project) as client:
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
    return sorting.themes


def _say_themes(themes: Sequence[theming.Theme], reference: str) -> None:
    remarks = [remark for theme in themes for remark in theme.remarks]
    if not remarks:
        review = f"oloproof review {shlex.quote(reference)} --web --by NAME"
        say(f"no failure has a note or a judge's reason to sort; write some with: {review}")
        return
    notes = sum(remark.source == "note" for remark in remarks)
    sources = [count(notes, "note")] if notes else []
    sources += [f"{count(len(remarks) - notes, 'reason')} of judges"] if remarks[notes:] else []
    say(f"themes of {' and '.join(sources)}", "bold")
    width = len(f"{len(remarks):,}")
    for theme in themes:
        title = ": ".join(filter(None, [theme.name, theme.description]))
        lines = [f"  {len(theme.remarks):>{width},}  {title}"]
        distinct = {remark.text: remark for remark in reversed(theme.remarks)}
        for remark in [x for x in theme.remarks if distinct[x.text] is x][:_QUOTED]:
            where = remark.case_id + (f" turn {remark.turn}" if remark.turn else "")
            quote = wording.one_line(remark.text, 200)
            lines.append(f'{"":{width + 4}}{where}, {remark.by}: "{quote}"')
        console.say_redacted((line, None) for line in lines)
    if notes:
        say("next: oloproof evaluators draft CRITERION --model M --out rubric.md", "bold")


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
        say(covering.headline(covered), "bold")
        for header, *rows in covering.tool_table(covered), covering.source_table(covered):
            console.say_table(header, rows)
        console.say_lines((gap, "yellow") for gap in covering.gaps(covered))
        if covered.never_called:
            say(f"next: oloproof generate --from {found.run.id} --model M --out cases.jsonl")
    if fail_under is None or (covered.share is not None and covered.share >= fail_under):
        return 0
    code = _NOT_KNOWN if covered.share is None else _TOO_FEW
    why = covering.headline(covered)
    console.warn(f"--fail-under {fail_under:g} is not met (exit {code}): {why}")
    return code


@click.command(cls=ReportingCommand)
@click.argument("bundles", metavar="[BUNDLE]...", type=PATH, nargs=-1)
@click.option("--metric", metavar="M", help="Show only this metric.")
@click.option("--html", type=PATH, metavar="FILE", help="Also write a page with a plot of each.")
@console.number_option("--limit", 30, "Take the newest N runs.")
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
    console.add_patterns(pattern for info, _ in newest for pattern in info.redact)
    found = history_of(_loaded(project, newest), metric, console.current_masker().patterns)
    if html is not None:
        from oloproof.reports.html import history_html

        write_rendered(html, history_html(found))
    if as_json:
        say_json(history_data(found))
        return
    for trend in found.trends:
        _say_trend(trend)
    _say_flaky(found.flaky_cases, len(found.runs))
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
    # Times are in UTC and whole seconds, so runs that tie keep the order in which they were given.
    sources: list[_Source] = [*exported.values(), *stored.values()]
    return sorted(sources, key=lambda source: source[0].started)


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


def _say_trend(trend: Trend) -> None:
    caveat = "the judge's own rate" if trend.by_judge else ""
    detail = "; ".join(filter(None, [wording.place(trend.suite, trend.system), caveat]))
    console.say_lines([(f"{trend.metric} ({detail})" if detail else trend.metric, "bold")])
    low, high = trend.points[-1].measured.value_range
    scale = f"{low:<{_PLOT_WIDTH - 8}g}{high:>8g}"
    header = "run", "started (UTC)", "estimate [95% interval]", scale, "commit", "notes"
    console.say_table(header, map(_point_row, trend.points))
    say()


def _point_row(point: Point) -> list[str]:
    return [
        point.run.id,
        wording.start_time(point.run.started),
        wording.estimate(point.measured),
        _plot(point.measured),
        wording.revision_words(point.run.revision),
        "; ".join(wording.point_remarks(point)),
    ]


def _plot(metric: Metric) -> str:
    """The interval on the metric's whole range, such as `.......===o==..`."""
    low, high = metric.value_range

    def column(value: float) -> int:
        return round((value - low) / (high - low) * (_PLOT_WIDTH - 1))

    bar = range(column(metric.interval.lower), column(metric.interval.upper) + 1)
    dot = None if metric.estimate is None else column(metric.estimate)
    return "".join("o" if x == dot else "=" if x in bar else "." for x in range(_PLOT_WIDTH))


def _say_flaky(cases: Sequence[FlakyCase], n_runs: int) -> None:
    if not cases:
        say(f"no case was flaky in {count(n_runs, 'run')}")
        return
    say("flaky cases", "bold")
    header = "case", "criterion", "failed", "seen", "suite and system"
    rows = []
    for case in cases[:_FLAKY_SHOWN]:
        failed = f"{case.failures:,} of {case.failures + case.passes:,}"
        place = wording.place(case.suite, case.system)
        rows.append([case.case_id, case.criterion, failed, case.evidence, place])
    console.say_table(header, rows)
    if len(cases) > _FLAKY_SHOWN:
        say(f"and {len(cases) - _FLAKY_SHOWN:,} more; --json and --html list them all")
