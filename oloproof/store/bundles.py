"""A run as a folder of two text files, for CI artifacts and for other tools."""

from __future__ import annotations

import collections
import json
from pathlib import Path
from typing import Any

import attrs

from oloproof.files import read_text
from oloproof.model.case import Case, Recording, Trial
from oloproof.model.codec import from_data, to_data
from oloproof.model.conversation import CONVERSATION, read_conversation, write_conversation
from oloproof.model.entries import Entry, Loaded, RunBuilder, entry_data, follow_ups, read_entry
from oloproof.model.errors import OloproofError, StoreError, SystemContractError, describe
from oloproof.model.run import Arm, Run, RunInfo, Suite

SCHEMA = "oloproof.bundle/v1"
HEAD = "run.json"
CASES = "cases.jsonl"
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, RecursionError, SystemContractError)


def bundle_at(path: Path) -> Path | None:
    """The bundle's folder, if `path` is one or is its run.json."""
    folder = path.parent if path.name == HEAD else path
    try:
        return folder if (folder / HEAD).is_file() else None
    except OSError:  # Too long to be a path.
        return None


def write_bundle(run: Run, folder: Path, summary: dict[str, Any]) -> None:
    """Replaces an earlier bundle and nothing else. `summary` is for readers, not read back."""
    entries: list[Entry] = [*follow_ups(run)]
    if run.info.shard:
        entries.append(Loaded(run.files))  # A merge checks that every shard ran the same code.
    head = {
        **summary,
        "schema": SCHEMA,
        "run": to_data(run.info),
        "suites": [
            {**to_data(attrs.evolve(s, cases=())), "cases": len(s.cases)} for s in run.suites
        ],
        "entries": [entry_data(entry) for entry in entries],
    }
    try:
        if (folder / HEAD).exists():
            if b'"oloproof.bundle/' not in (folder / HEAD).read_bytes():
                raise StoreError(f"{folder / HEAD} is not a bundle's; export to another folder")
        elif (folder / CASES).exists():
            raise StoreError(f"{folder / CASES} is not a bundle's; export to another folder")
        folder.mkdir(parents=True, exist_ok=True)
        drafts = {name: folder / f".{name}.part" for name in (CASES, HEAD)}
        # A lone surrogate becomes the JSON escape that stands for it.
        with drafts[CASES].open("w", encoding="utf-8", errors="backslashreplace") as file:
            for arm in run.arms():
                for case, trial in arm:
                    file.write(json.dumps(case_line(arm, case, trial), ensure_ascii=False) + "\n")
        drafts[HEAD].write_text(json.dumps(head, indent=2) + "\n", encoding="utf-8")
        for name, draft in drafts.items():
            draft.replace(folder / name)
    except OSError as error:
        raise StoreError(f"{folder}: cannot write the bundle: {error.strerror}") from None


def case_line(arm: Arm, case: Case, trial: Trial | None) -> dict[str, Any]:
    line = {"suite": arm.suite.name, "system": arm.system, **to_data(case), "ran": bool(trial)}
    if trial is None:
        return line
    recording = trial.recording
    artifacts = dict(recording.artifacts)
    if recording.conversation is not None:
        artifacts[CONVERSATION] = write_conversation(recording.conversation)
    return {
        **line,
        **to_data(attrs.evolve(recording, conversation=None)),
        "artifacts": artifacts,
        "judgments": to_data(trial.judgments),
        "node_id": trial.node_id,
        **({"tape": to_data(trial.tape)} if trial.tape else {}),
        **({"reuse": to_data(trial.reuse)} if trial.reuse else {}),
    }


def read_bundle(folder: Path) -> Run:
    where = str(folder / HEAD)
    try:
        head = json.loads(read_text(folder / HEAD, StoreError))
        if head.get("schema") != SCHEMA:
            raise StoreError(
                f"{where}: its schema is {head.get('schema')!r} and this release reads {SCHEMA}; "
                "if it is a newer bundle, upgrade pytest-oloproof"
            )
        info = from_data(head["run"], RunInfo)
        suites = {data["name"]: from_data({**data, "cases": []}, Suite) for data in head["suites"]}
        cases: dict[tuple[str, str], dict[tuple[str, int], Case]] = collections.defaultdict(dict)
        trials = []
        for number, text in enumerate(read_text(folder / CASES, StoreError).split("\n"), 1):
            if not text.strip():
                continue
            where = f"{folder / CASES}:{number}"
            line = json.loads(text)
            case = from_data(line, Case)
            arm = cases[line["suite"], line["system"]]
            if case.key in arm or line["system"] not in suites[line["suite"]].systems:
                raise ValueError(f'case "{case.id}" does not belong here')
            arm[case.key] = case
            if line["ran"]:
                trials.append(_trial(case, line, suites[line["suite"]]))
        where = str(folder / CASES)
        for data in head["suites"]:
            suite = suites[data["name"]]
            planned = cases[suite.name, suite.systems[0]]
            if len(planned) != data["cases"] or any(
                cases[suite.name, system].keys() != planned.keys() for system in suite.systems
            ):
                raise ValueError(f'it does not hold the {data["cases"]} cases of "{suite.name}"')
            suites[suite.name] = attrs.evolve(suite, cases=tuple(planned.values()))
        where = str(folder / HEAD)
        builder = RunBuilder(Run(info=info, suites=tuple(suites.values()), trials=tuple(trials)))
        builder.extend(read_entry(data) for data in head.get("entries", ()))
    except _DAMAGE as error:
        problem = error if isinstance(error, ValueError | OloproofError) else describe(error)
        raise StoreError(f"{where}: the bundle is damaged ({problem}); export it again") from None
    return builder.build()


def _trial(case: Case, line: dict[str, Any], suite: Suite) -> Trial:
    specs = {spec.criterion: spec for spec in suite.evaluators}
    for judgment in line["judgments"]:
        spec = specs[judgment["criterion"]]
        low, high = spec.score_range or (0, 1)
        if (
            not isinstance(judgment.get("passed"), bool | None)
            or not low <= judgment.get("score", low) <= high
            or ("turn" in judgment and spec.scope != "turn")
        ):
            raise ValueError(f'"{spec.criterion}" cannot have given {judgment!r:.200}')
    payload = line["artifacts"].pop(CONVERSATION, None)
    conversation = None if payload is None else read_conversation(payload, None)
    recording = attrs.evolve(from_data(line, Recording), conversation=conversation)
    # A line holds the fields of the case, the trial and the recording side by side.
    trial = from_data({**line, "case_id": case.id, "recording": {}}, Trial)
    return attrs.evolve(trial, recording=recording)
