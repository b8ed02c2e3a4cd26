"""A run as a stream of entries, which is how it is stored and how it crosses between processes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from oloproof.model.calls import Usage
from oloproof.model.case import Judgment, Trial, TrialKey
from oloproof.model.codec import compact_json, digest, from_data, to_data
from oloproof.model.diagnosis import Mutated
from oloproof.model.run import Fault, Preference, Reevaluation, Replay, Run, Shrunk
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


@attrs.frozen
class Assistant:
    """The tools and instructions that later trials' conversations had. They name it by its id."""

    id: str
    tools: dict[str, Any] | None = None
    instructions: str | None = None


FollowUp = Replay | Preference | Reevaluation | Shrunk | Validation | Fault | Mutated
Entry = Trial | Judgments | SecondPlay | FollowUp | Rerun | Usage | Loaded | Assistant | Finished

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
    "mutated": Mutated,
    "rerun": Rerun,
    "usage": Usage,
    "loaded": Loaded,
    "assistant": Assistant,
    "finished": Finished,
}
_TAGS = {kind: tag for tag, kind in _TYPES.items()}

_FOLLOW_UPS: dict[type, tuple[str, Callable[[Any], object]]] = {
    Replay: ("replays", lambda one: (one.key, one.number or object())),
    Preference: ("preferences", lambda one: (one.key, one.judgment.criterion)),
    Reevaluation: ("reevaluations", lambda one: (one.key, one.baseline_run, one.baseline_system)),
    Shrunk: ("shrunk", lambda one: (one.key, one.criterion)),
    Validation: ("validations", lambda one: (one.criterion, one.fingerprint)),
    Fault: ("faults", lambda one: one.test or one.text),
    Mutated: ("mutated", lambda one: (one.suite, one.system, one.shard)),
}
"""Each kind's field of `Run`, and what a later entry has in common with the one it replaces."""

_INSTANT = 0.02
"""A conversation of fewer seconds called no model."""


def entry_data(entry: Entry) -> dict[str, Any]:
    return {"type": _TAGS[type(entry)], **to_data(entry)}


def entry_json(entry: Entry) -> str:
    return compact_json(entry_data(entry))


def read_entry(data: dict[str, Any]) -> Entry:
    # Version 1 of the store had two kinds of entry, and no tags.
    untagged = "judgments" if "key" in data else "trial"
    return from_data(data, _TYPES[data.get("type", untagged)])


def matters(entry: Entry) -> bool:
    """Whether a kill that lost this entry would lose money, or let a resume retry a fault."""
    match entry:
        case Trial():
            is_paid = (entry.recording.seconds or 0) >= _INSTANT
            return is_paid or entry.failed or entry.missing
        case Judgments():
            return any(one.passed is False or one.error for one in entry.judgments)
    return not isinstance(entry, Finished)


def follow_ups(run: Run) -> list[FollowUp]:
    """Everything in a run besides its plan and its trials."""
    fields = [*(field for field, _ in _FOLLOW_UPS.values()), "shrink_plays"]
    return [entry for field in fields for entry in getattr(run, field)]


def describing_once(entries: Iterable[Entry], described: set[str]) -> Iterator[Entry]:
    """The entries as they are stored: tools and instructions come once, and not with each trial.

    `described` has the ids that earlier entries gave, and gains the new ones.
    """
    for entry in entries:
        trial = entry.trial if isinstance(entry, SecondPlay | Replay) else entry
        had = trial.recording.conversation if isinstance(trial, Trial) else None
        if had is None or (had.tools is None and had.instructions is None):
            yield entry
            continue
        assistant = Assistant(digest([had.tools, had.instructions]), had.tools, had.instructions)
        if assistant.id not in described:
            described.add(assistant.id)
            yield assistant
        assert isinstance(trial, Trial)
        bare = _with_assistant(trial, Assistant(assistant.id), assistant.id)
        yield attrs.evolve(entry, trial=bare) if isinstance(entry, SecondPlay | Replay) else bare


def _with_assistant(trial: Trial, had: Assistant, reference: str | None) -> Trial:
    conversation = trial.recording.conversation
    assert conversation is not None
    conversation = attrs.evolve(conversation, tools=had.tools, instructions=had.instructions)
    recording = attrs.evolve(trial.recording, conversation=conversation)
    return attrs.evolve(trial, recording=recording, assistant=reference)


class RunBuilder:
    """Folds entries into a run. A trial's first answer is the only one that counts."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.trials = {trial.key: trial for trial in run.trials}
        self._usage = run.info.usage
        self._files = dict(run.files)
        self._assistants: dict[str, Assistant] = {}
        self._follow_ups: dict[type, dict[object, Any]] = {kind: {} for kind in _FOLLOW_UPS}
        self.extend(follow_ups(run))

    def extend(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        match entry:
            case Trial():
                self.trials.setdefault(entry.key, self._whole(entry))
            case Judgments(replay=int()):
                replay = self._follow_ups[Replay][entry.key, entry.replay]
                self._keep(attrs.evolve(replay, trial=replay.trial.judged(entry.judgments)))
            case Judgments():
                trial = self.trials[entry.key]
                if trial.recording.error is None:
                    self.trials[entry.key] = trial.judged(entry.judgments)
            case SecondPlay():
                self.trials[entry.trial.key] = self._whole(entry.trial)
            case Replay():
                self._keep(attrs.evolve(entry, trial=self._whole(entry.trial)))
            case Assistant():
                self._assistants[entry.id] = entry
            case Usage():
                self._usage += entry
            case Loaded():
                for name, content in entry.files.items():
                    if content is None or name not in self._files:
                        self._files[name] = content
            case Rerun():
                self._follow_ups[Fault].pop(entry.test, None)
            case Finished():
                pass
            case _:
                self._keep(entry)

    def _keep(self, entry: FollowUp) -> None:
        _, identity = _FOLLOW_UPS[type(entry)]
        self._follow_ups[type(entry)][identity(entry)] = entry

    def _whole(self, trial: Trial) -> Trial:
        if trial.assistant is None:
            return trial
        return _with_assistant(trial, self._assistants[trial.assistant], None)

    def build(self) -> Run:
        kept = {
            field: tuple(self._follow_ups[kind].values())
            for kind, (field, _) in _FOLLOW_UPS.items()
        }
        replays = kept.pop("replays")
        return Run(
            info=attrs.evolve(self._run.info, usage=self._usage),
            suites=self._run.suites,
            trials=tuple(self.trials.values()),
            replays=tuple(one for one in replays if one.shorter_script is None),
            shrink_plays=tuple(one for one in replays if one.shorter_script is not None),
            files=dict(self._files),
            **kept,
        )
