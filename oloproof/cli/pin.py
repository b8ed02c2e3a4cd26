"""`oloproof pin`: keep a case of a run, by adding it to a dataset."""

from __future__ import annotations

from pathlib import Path

import attrs
import click

from oloproof.cli import console
from oloproof.cli.console import PATH, run_argument, say, store_option
from oloproof.datasets.appending import append_case, cases_before_appending
from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.conversation import Conversation, as_text
from oloproof.model.errors import SetupError
from oloproof.model.run import Arm
from oloproof.model.words import count, some
from oloproof.privacy import PLACEHOLDER, Masker
from oloproof.store.project import Project, StoredRun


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
