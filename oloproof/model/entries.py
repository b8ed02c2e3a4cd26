"""A run as a stream of entries, which is how it is stored and how it crosses between processes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from oloproof.model.case import Judgment, Trial, TrialKey
from oloproof.model.codec import compact_json, from_data, to_data
from oloproof.model.followups import Fault, Preference, Reevaluation, Replay, Shrunk
from oloproof.model.run import Run
from oloproof.model.usage import Usage
from oloproof.model.validation import Validation


@attrs.frozen
class Judgments:
    """More judgments on a trial that an earlier entry gave."""

    key: TrialKey
    judgments: tuple[Judgment, ...]
    replay: int | None = None
    """The number of the replay that they are about, or None for the planned trial."""


@attrs.frozen
class SecondPlay:
    """Takes the place of a trial whose session was lost before it had been evaluated."""

    trial: Trial


@attrs.frozen
class Rerun:
    """An ordinary test is being run again, so its earlier fault no longer counts."""

    test: str


@attrs.frozen
class Finished:
    """This session will add nothing more to a trial, played or not. It is never stored."""

    key: TrialKey


@attrs.frozen
class Loaded:
    """More of the project's files that the run has loaded, as `Run.files` has them."""

    files: dict[str, str | None]


FollowUp = Replay | Preference | Reevaluation | Shrunk | Validation | Fault
Entry = Trial | Judgments | SecondPlay | FollowUp | Rerun | Usage | Loaded | Finished

# These tags are stored data.
_TYPES: dict[str, type[Entry]] = {
    "trial": Trial,
    "judgments": Judgments,
    "second_play": SecondPlay,
    "replay": Replay,
    "preference": Preference,
    "reevaluation": Reevaluation,
    "shrunk": Shrunk,
    "validation": Validation,
    "fault": Fault,
    "rerun": Rerun,
    "usage": Usage,
    "loaded": Loaded,
    "finished": Finished,
}
_TAGS = {kind: tag for tag, kind in _TYPES.items()}


def entry_data(entry: Entry) -> dict[str, Any]:
    return {"type": _TAGS[type(entry)], **to_data(entry)}


def entry_json(entry: Entry) -> str:
    return compact_json(entry_data(entry))


def read_entry(data: dict[str, Any]) -> Entry:
    # Version 1 of the store had two kinds of entry, and no tags.
    untagged = "judgments" if "key" in data else "trial"
    return from_data(data, _TYPES[data.get("type", untagged)])


def follow_ups(run: Run) -> list[FollowUp]:
    """Everything in a run besides its plan and its trials."""
    return [
        *run.replays,
        *run.preferences,
        *run.reevaluations,
        *run.shrunk,
        *run.validations,
        *run.faults,
        *run.shrink_plays,
    ]


class RunBuilder:
    """Folds entries into a run. A trial's first answer is the only one that counts."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.trials = {trial.key: trial for trial in run.trials}
        self._usage = run.info.usage
        self._files = dict(run.files)
        self._follow_ups: dict[object, FollowUp] = {}
        self.extend(follow_ups(run))

    def extend(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        match entry:
            case Trial():
                self.trials.setdefault(entry.key, entry)
            case Judgments(replay=int()):
                replay = self._follow_ups[Replay, entry.key, entry.replay]
                assert isinstance(replay, Replay)
                self.add(attrs.evolve(replay, trial=replay.trial.judged(entry.judgments)))
            case Judgments():
                trial = self.trials[entry.key]
                if trial.recording.error is None:
                    self.trials[entry.key] = trial.judged(entry.judgments)
            case SecondPlay():
                self.trials[entry.trial.key] = entry.trial
            case Usage():
                self._usage += entry
            case Loaded():
                for name, digest in entry.files.items():
                    if digest is None or name not in self._files:
                        self._files[name] = digest
            case Rerun():
                self._follow_ups.pop((Fault, entry.test), None)
            case Finished():
                pass
            case _:
                self._follow_ups[_identity(entry)] = entry

    def build(self) -> Run:
        def all_of(kind: type[Any]) -> tuple[Any, ...]:
            return tuple(entry for entry in self._follow_ups.values() if type(entry) is kind)

        return Run(
            info=attrs.evolve(self._run.info, usage=self._usage),
            suites=self._run.suites,
            trials=tuple(self.trials.values()),
            replays=tuple(one for one in all_of(Replay) if one.shorter_script is None),
            preferences=all_of(Preference),
            reevaluations=all_of(Reevaluation),
            shrunk=all_of(Shrunk),
            validations=all_of(Validation),
            faults=all_of(Fault),
            shrink_plays=tuple(one for one in all_of(Replay) if one.shorter_script is not None),
            files=dict(self._files),
        )


def _identity(entry: FollowUp) -> object:
    """What a later entry has in common with the one that it replaces."""
    match entry:
        case Preference():
            return Preference, entry.key, entry.judgment.criterion
        case Reevaluation():
            return Reevaluation, entry.key, entry.baseline_run, entry.baseline_system
        case Shrunk():
            return Shrunk, entry.key, entry.criterion
        case Validation():
            return Validation, entry.criterion, entry.fingerprint
        case Fault():
            return Fault, entry.test or entry.text
        case Replay():
            return object() if entry.number is None else (Replay, entry.key, entry.number)
