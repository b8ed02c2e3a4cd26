"""The commands that show a dataset or add cases to one: `dataset`, `pin` and `generate`."""

from __future__ import annotations

import collections
import json
import pkgutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
    say_lines,
    store_option,
)
from oloproof.datasets.appending import append_case, cases_before_appending
from oloproof.generation.generator import KINDS, Generator, Output
from oloproof.generation.sources import Material, Rule
from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.conversation import Conversation, as_text
from oloproof.model.errors import DatasetError, OloproofError, SetupError, describe
from oloproof.model.run import Arm
from oloproof.model.words import count, some, suggest
from oloproof.privacy import PLACEHOLDER, Masker
from oloproof.reports.files import write_new
from oloproof.store.bundles import bundle_at
from oloproof.store.project import Project, StoredRun

if TYPE_CHECKING:
    from oloproof.datasets import Dataset, DatasetFormat

# `oloproof dataset`: what a file holds, before anything is run on it.

_SHOWN = 20


def _turns(case: Case) -> int:
    """How many turns a case has. One that is no conversation counts as one."""
    recorded = case.recording and case.recording.conversation
    return len(case.script or (recorded.turns if recorded else ())) or 1


def _shows_calls(said: Conversation) -> bool:
    """Whether a check that a tool was not called can pass on this recording."""
    if any(turn.unseen_calls for turn in said.turns):
        return False
    return said.calls_reported or not said.turns


def _census(found: Dataset) -> dict[str, Any]:
    """What `--json` prints."""
    cases = {case.id: case for case in found}.values()
    recordings = [case.recording for case in found if case.recording]
    return {
        "formats": found.formats,
        "conversations": len(found),
        "cases": len(cases),
        "turns": sum(map(_turns, found)),
        "clusters": len({case.group_id or (case.id,) for case in cases}),
        "duplicates": len(cases) - len({digest(case.input) for case in cases}),
        "recorded": len(recordings),
        "incomplete": sum(
            bool(r.error or (r.conversation and r.conversation.truncated)) for r in recordings
        ),
        "tool_calls": sum(
            len(t.tool_calls) for r in recordings if r.conversation for t in r.conversation.turns
        ),
        "calls_unknown": sum(
            not _shows_calls(r.conversation) for r in recordings if r.conversation
        ),
        "with_reference": sum(case.expected is not None for case in found),
        "left_out": [attrs.asdict(row) for row in found.left_out],
        "passed_over": [attrs.asdict(entry) for entry in found.passed_over],
        "warnings": found.warnings,
    }


def _rows_masker(project: Project, source: str | list[str]) -> Masker:
    """What masks the cases of a stored run. The user's own files are converted as they are."""
    from oloproof.engine.sources import names_run

    if isinstance(source, str) and names_run(source, Path()):
        return Masker(console.resolve(project, source).run.info.redact)
    return Masker(())


def installed_formats() -> Iterator[DatasetFormat]:
    """The formats of installed plugins. Only those that build on this package are imported."""
    from importlib.metadata import entry_points

    for entry in entry_points(group="pytest11"):
        about = [entry.value, *((entry.dist and entry.dist.requires) or ())]
        if "oloproof" in str(about) and not entry.value.startswith("pytest_oloproof."):
            try:
                yield from getattr(entry.load(), "pytest_oloproof_dataset_formats", list)()
            except Exception as error:
                raise SetupError(f'the plugin "{entry.name}" failed: {describe(error)}') from None


def _imported(name: str) -> Any:
    """The format that `MODULE:OBJECT` names, from the working directory or an installed package."""
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
        return found() if isinstance(found, type) else found
    except Exception as error:
        raise SetupError(f"--format {name} cannot be loaded: {describe(error)}") from None
    finally:
        sys.path.remove(str(Path.cwd()))


@click.command()
@click.argument("sources", metavar="FILE...", nargs=-1, required=True)
@click.option("--session", "sessions", metavar="ID", multiple=True, help="Keep only these.")
@click.option(
    "--format",
    "format_name",
    metavar="NAME",
    help="Read every row in this format: a format's name, or MODULE:OBJECT for one of your own.",
)
@click.option(
    "--on-unknown",
    type=click.Choice(["refuse", "skip"]),
    default="refuse",
    help="What to do with a conversation that cannot be understood.",
)
@click.option("--output", type=PATH, help="Write the cases to a new file, as native JSONL.")
@json_option
@store_option
def dataset(
    sources: tuple[str, ...],
    sessions: tuple[str, ...],
    format_name: str | None,
    on_unknown: str,
    output: Path | None,
    as_json: bool,
    project: Project,
) -> None:
    """Say what is recognised in files, a folder or a run, and convert it."""
    from oloproof.datasets import write_row
    from oloproof.engine.sources import open_dataset

    source = sources[0] if len(sources) == 1 else list(sources)
    found = open_dataset(
        source,
        Path(),
        project,
        format=_imported(format_name) if format_name and ":" in format_name else format_name,
        plugins=installed_formats(),
        sessions=sessions or None,
        on_unknown=on_unknown,
    )
    masker = _rows_masker(project, source)
    if output is not None:
        rows = (write_row(masker.record(case)) for case in found)
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        write_new(output, text.encode(errors="backslashreplace"))
    census = _census(found)
    if as_json:
        masker = console.current_masker()
        say_json({key: masker.data(value) for key, value in census.items()})
        return
    say(f"format: {', '.join(found.formats)}")
    repeated = "" if census["cases"] == len(found) else f" ({count(census['cases'], 'case')})"
    sizes = (count(census[f"{noun}s"], noun) for noun in ("turn", "cluster", "duplicate"))
    say(f"{count(len(found), 'conversation')}{repeated}, {', '.join(sizes)}")
    if census["recorded"]:
        say(
            f"{census['recorded']:,} with recorded answers ({census['incomplete']:,} incomplete, "
            f"{count(census['tool_calls'], 'tool call')}): score them with recorded=True"
        )
    if census["calls_unknown"]:
        say(f"{census['calls_unknown']:,} with no record of whether tools were called")
    say(f"{census['with_reference']:,} with a reference (expected)")
    first = f", first {_SHOWN}" if len(found.left_out) > _SHOWN else ""
    say(f"{count(len(found.left_out), 'row')} left out{first}")
    say_lines((f"  {row}", None) for row in found.left_out[:_SHOWN])
    if found.passed_over:
        say(f"{len(found.passed_over):,} passed over")
        say_lines((f"  {entry}", None) for entry in found.passed_over)
    if output is not None:
        say(f"wrote {output}")


# `oloproof pin`: keep a case of a run, by adding it to a dataset.


@click.command()
@run_argument
@click.option("--case", "case_id", metavar="ID", required=True, help="The case to keep.")
@click.option("--to", "path", type=PATH, metavar="FILE", required=True, help="A JSONL dataset.")
@click.option("--shrunk", is_flag=True, help="Keep the shortest script that still failed.")
@click.option(
    "--force", is_flag=True, help="Keep that script though no system was seen to pass it."
)
@click.option("--script", is_flag=True, help="Keep what a simulated user said, as a fixed script.")
@click.option("--suite", metavar="NAME", help="The suite, where several have this id.")
@click.option("--id", "new_id", metavar="ID", help="The id of the new row.")
@store_option
def pin(
    reference: str,
    case_id: str,
    path: Path,
    shrunk: bool,
    force: bool,
    script: bool,
    suite: str | None,
    new_id: str | None,
    project: Project,
) -> None:
    """Add a case of a run to a dataset, once."""
    if script and shrunk:
        raise SetupError("a shrunk case is a script already; give --script or --shrunk")
    found = console.find(project, reference)
    arms = console.in_suite(found, suite)
    (case_id,) = console.case_ids(found, arms, [case_id])
    case = _shrunk_case(found, arms, case_id, force) if shrunk else _whole_case(arms, case_id)
    if script:
        case = _scripted_case(arms, case_id)
    masker = Masker(found.run.info.redact)
    # A new script is another case, and may have to stand beside the original.
    name = masker.id(case_id) + ("-shrunk" if shrunk else "-script" if script else "")
    case = attrs.evolve(case, id=(new_id or "").strip() or name)
    if (existing := _append(case, path, masker)) is not None:
        say(f"{path} has this case already, as {masker.id(existing)}")
        return
    size = f" ({count(len(case.script), 'turn')})" if case.script else ""
    say(f"added {case.id}{size} to {path}")
    if PLACEHOLDER.search(as_text(masker.data([case.input, case.expected]))):
        console.warn("its text is masked; if the failure needs such a value, write a made-up one")


def _whole_case(arms: list[Arm], case_id: str) -> Case:
    rows = [(arm, case) for arm in arms for case in arm.suite.cases if case.id == case_id]
    suites = {arm.suite.name: case.content_digest for arm, case in rows}
    if len(set(suites.values())) > 1:
        raise SetupError(f'suites {some(suites)} each have a case "{case_id}"; add --suite NAME')

    def went_well(row: tuple[Arm, Case]) -> bool:
        trial = row[0].trials.get(row[1].key)
        return trial is None or not (trial.failed or trial.missing)

    # The trials of a recorded case may each have their own script.
    return min(rows, key=went_well)[1]


def _scripted_case(arms: list[Arm], case_id: str) -> Case:
    """The script of a trial that failed, if one did, and of a candidate before a baseline."""
    played = [
        ((not trial.failed, said.ended == "error", arm.is_baseline), case, said)
        for arm in arms
        for case, trial in arm
        if case.id == case_id and trial and (said := trial.recording.conversation) and said.turns
    ]
    if not played:
        raise SetupError(f'no turn of "{case_id}" was recorded, so it has no script to keep')
    _, case, said = min(played, key=lambda entry: entry[0])
    if any(turn.script_entry is None for turn in said.turns):
        raise SetupError(f'the recording of "{case_id}" does not say what the user wrote')
    if said.ended == "error" or said.cut_off:
        console.warn("the script lacks any message that got no reply, since that is not recorded")
    return _as_script(case, said)


def _shrunk_case(found: StoredRun, arms: list[Arm], case_id: str, force: bool) -> Case:
    records = [shrunk for arm in arms for shrunk in arm.shrunk]
    own = [shrunk for shrunk in records if shrunk.key[2] == case_id]
    if not own:
        masker = Masker(found.run.info.redact)
        others = some(dict.fromkeys(masker.id(shrunk.key[2]) for shrunk in records))
        advice = f"it shrank {others}" if others else "run pytest with --oloproof-shrink=N first"
        raise SetupError(f'{found.run.id} has no shrunk script of "{case_id}"; {advice}')
    if len(suites := {shrunk.key[0]: None for shrunk in own}) > 1:
        raise SetupError(f'"{case_id}" was shrunk in suites {some(suites)}; add --suite NAME')
    if len(systems := {shrunk.key[1]: None for shrunk in own}) > 1:
        raise SetupError(
            f'"{case_id}" was shrunk for systems {some(systems)}; '
            f"name one, as in {found.run.id}:{own[0].key[1]}"
        )
    if len(own) > 1:
        console.warn(f'"{case_id}" was shrunk for several causes; this is for the largest')
    if not (own[0].seen_to_pass or force):
        raise SetupError(
            f'no system was seen to pass the shrunk script of "{case_id}", so it may lack a turn '
            "that every assistant needs, and would then block for ever; read it with "
            f"`oloproof failures {found.run.id}`, and add --force if it can be passed"
        )
    return own[0].case


def _append(case: Case, path: Path, masker: Masker) -> str | None:
    """Append the case, masked, and leave every byte that the file has as it is.

    Where the file asks and expects the same already, nothing is added and that row's id is given.
    """
    case = masker.record(attrs.evolve(case, repeat=0, recording=None))
    for other in cases_before_appending(path):
        masked = masker.record(attrs.evolve(other, recording=None))
        if digest([masked.input, masked.expected]) == digest([case.input, case.expected]):
            return other.id
        if masked.id == case.id:
            raise SetupError(
                f'{path} has another case with the id "{case.id}"; give this one its own with --id'
            )
    append_case(case, path)
    return None


def _as_script(case: Case, conversation: Conversation) -> Case:
    """The case with what its user said in this conversation as its script, approvals included.

    The rest of the input stays, since mocks, fixtures and `GoalReached` depend on it.
    """
    given = case.input if isinstance(case.input, dict) else {}
    turns = [turn.script_entry for turn in conversation.turns]
    return attrs.evolve(case, input={**given, "turns": turns})


# `oloproof generate`: have a model write cases from a prompt, policies, tools or a run.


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
