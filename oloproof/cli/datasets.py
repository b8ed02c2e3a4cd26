"""The commands that get cases: `init`, `dataset`, `pin` and `generate`."""

from __future__ import annotations

import json
import pkgutil
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, json_option, say, say_lines, store_option
from oloproof.datasets import Dataset, DatasetFormat, write_row
from oloproof.datasets.appending import append_case, cases_before_appending
from oloproof.engine.sources import names_run, open_dataset
from oloproof.generation import KINDS, Generator, Material, attempts_at
from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.conversation import as_text
from oloproof.model.errors import DatasetError, OloproofError, SetupError, describe
from oloproof.model.run import Arm
from oloproof.model.words import count, some, suggest
from oloproof.privacy import PLACEHOLDER, Masker
from oloproof.reports.files import write_new
from oloproof.store.bundles import bundle_at
from oloproof.store.project import Project, StoredRun

_EXAMPLES = ("quickstart", "conversation", "agent", "plugin")
_PYTEST_SETTINGS = ("pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_SHOWN = 20


@click.command()
@click.argument("folder", metavar="[DIR]", type=PATH, default=".")
@click.option(
    "--example", type=click.Choice(_EXAMPLES), default="quickstart", help="Start from this one."
)
def init(folder: Path, example: str) -> None:
    """Write a working test, dataset and policies to edit. Never overwrites."""
    files = _example_files(example)
    if any((folder / name).exists() for name in _PYTEST_SETTINGS):
        files.pop(Path("pytest.ini"), None)  # It would take the place of the project's settings.
    if taken := [str(folder / path) for path in files if (folder / path).exists()]:
        raise SetupError(f"nothing was written, as it would replace {some(taken)}; name a new DIR")
    for path, content in files.items():
        write_new(folder / path, content)
        say(f"wrote {folder / path}")
    move = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    gated = Path("release.yaml") in files
    command = "pytest --oloproof-policy=release.yaml" if gated else "pip install -e . && pytest"
    if Path("pull-request.yaml") in files:
        say("release.yaml gates a release; pull-request.yaml says how to gate each pull request")
    say(f"next: {move}{command}", "bold")


def _example_files(example: str) -> dict[Path, bytes]:
    here = Path(__file__).parent
    # The wheel carries the examples in this package. A checkout has them at its top.
    root = (here if (here / "examples").is_dir() else here.parents[1]) / "examples" / example
    paths = (path.relative_to(root) for path in sorted(root.rglob("*")) if path.is_file())
    return {
        path: (root / path).read_bytes()
        for path in paths
        if not any(part.startswith((".", "__pycache__")) for part in path.parts)
    }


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
    # The cases of a stored run are masked. The user's own files are converted as they are.
    is_run = isinstance(source, str) and names_run(source, Path())
    masker = Masker(console.resolve(project, sources[0]).run.info.redact if is_run else ())
    if output is not None:
        rows = (write_row(masker.record(case)) for case in found)
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        write_new(output, text.encode(errors="backslashreplace"))
    census = _census(found)
    if as_json:
        masker = console.current_masker()
        console.say_json({key: masker.data(value) for key, value in census.items()})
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
    first = f", first {_SHOWN}" if len(found.left_out) > _SHOWN else ""
    say(f"{count(len(found.left_out), 'row')} left out{first}")
    say_lines((f"  {row}", None) for row in found.left_out[:_SHOWN])
    if found.passed_over:
        say(f"{len(found.passed_over):,} passed over")
        say_lines((f"  {entry}", None) for entry in found.passed_over)
    if output is not None:
        say(f"wrote {output}")


def _turns(case: Case) -> int:
    """How many turns a case has. One that is no conversation counts as one."""
    recorded = case.recording and case.recording.conversation
    return len(case.script or (recorded.turns if recorded else ())) or 1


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
        "left_out": [attrs.asdict(row) for row in found.left_out],
        "passed_over": [attrs.asdict(entry) for entry in found.passed_over],
        "warnings": found.warnings,
    }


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
@console.run_argument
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
    case = attrs.evolve(case, id=(new_id or "").strip() or name, repeat=0, recording=None)
    row = masker.record(case)
    for other in cases_before_appending(path):
        masked = masker.record(attrs.evolve(other, recording=None))
        if digest([masked.input, masked.expected]) == digest([row.input, row.expected]):
            say(f"{path} has this case already, as {masked.id}")
            return
        if masked.id == row.id:
            raise SetupError(
                f'{path} has another case with the id "{row.id}"; give this one its own with --id'
            )
    append_case(row, path)
    size = f" ({count(len(case.script), 'turn')})" if case.script else ""
    say(f"added {case.id}{size} to {path}")
    if PLACEHOLDER.search(as_text([row.input, row.expected])):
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
        if all(turn.script_entry is not None for turn in said.turns)
    ]
    if not played:
        raise SetupError(
            f'what the user of "{case_id}" wrote was not recorded, so it has no script'
        )
    _, case, said = min(played, key=lambda entry: entry[0])
    if said.ended == "error" or said.cut_off:
        console.warn("the script lacks any message that got no reply, since that is not recorded")
    # The rest of the input stays, since mocks, fixtures and `GoalReached` depend on it.
    given = case.input if isinstance(case.input, dict) else {}
    return attrs.evolve(case, input={**given, "turns": [turn.script_entry for turn in said.turns]})


def _shrunk_case(found: StoredRun, arms: list[Arm], case_id: str, force: bool) -> Case:
    records = [shrunk for arm in arms for shrunk in arm.shrunk]
    own = [shrunk for shrunk in records if shrunk.key[2] == case_id]
    if not own:
        masker = Masker(found.run.info.redact)
        others = some(dict.fromkeys(masker.id(shrunk.key[2]) for shrunk in records))
        advice = f"it shrank {others}" if others else "run pytest with --oloproof-shrink=N first"
        raise SetupError(f'{found.run.id} has no shrunk script of "{case_id}"; {advice}')
    if len(places := {f"{shrunk.key[1]} in {shrunk.key[0]}" for shrunk in own}) > 1:
        raise SetupError(
            f'"{case_id}" was shrunk for {some(sorted(places))}; add --suite NAME, or name a '
            f"system, as in {found.run.id}:{own[0].key[1]}"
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
@console.model_options(required=True, purpose="The model that writes the cases.")
@store_option
def generate(
    sources: tuple[str, ...],
    more_sources: tuple[str, ...],
    path: Path,
    wanted: int,
    kinds: list[str],
    model: console.ModelChoice,
    project: Project,
) -> None:
    """Have a model write cases from your prompt, policies and tools.

    If it is stopped, the same command goes on from there. From a RUN, it begins with the tools
    and rules that the run did not cover.
    """
    material = Material()
    for source in dict.fromkeys((*sources, *more_sources)):
        _add_source(material, source, project)
    with attempts_at(path, project.store) as record:
        generator = Generator(
            material=material,
            kinds=kinds,
            path=path,
            record=record,
            model=model.name,
            concurrency=model.concurrency,
            progress=_say_progress,
            warn=console.warn,
        )
        before = len(generator.generated())
        if before >= wanted:
            say(f"{path} has {count(before, 'case')} from these sources already; raise -n for more")
            return
        # The cache is not masked, since a masked quote would not be found in its source again.
        with console.asking(model, project, redact=False) as client:
            try:
                rules = generator.find_rules(client)
                generator.write_cases(client, rules, wanted)
            except KeyboardInterrupt:
                raise OloproofError("interrupted; the same command goes on from here") from None
    cases = generator.generated()
    say(f"added {count(len(cases) - before, 'case')} to {path}")
    if dropped := +generator.dropped:
        say(f"dropped {', '.join(count(number, what) for what, number in dropped.items())}")
    if len(cases) < wanted:
        raise OloproofError(
            f"stopped at {len(cases):,} of {count(wanted, 'case')}, since too many replies were "
            f"of no use. The last: {generator.last_cause}. Every row is kept; run the same "
            "command to go on, perhaps with a stronger model or more sources"
        )
    groups = {case.group_id for case in cases}
    reached = f"{sum(rule.group_id in groups for rule in rules):,} of {len(rules):,}"
    say(f"they test {reached} rules and tools; the cases of each count as one cluster")
    inputs = (case.input for case in cases if isinstance(case.input, dict))
    if mocked := sorted({tool for given in inputs for tool in given.get("mocks") or ()}):
        say(f"put @oloproof.mockable on {'every tool' if '*' in mocked else some(mocked)}")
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


def _say_progress(what: str, done: int, total: int) -> None:
    """A terminal rewrites one line, and a log gets a line for each step."""
    end = "\r" if done < total and sys.stderr.isatty() else "\n"
    click.echo(f"{what}: {done:,}/{total:,}{end}", err=True, nl=False)
