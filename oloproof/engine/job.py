"""One trial on its way: play the conversation, store the answer, evaluate it, store that."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import attrs

from oloproof.engine.plan import Plan
from oloproof.model.case import Case, Event, Fault, Judged, Judgment, Recording, Trial, TrialKey
from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.words import some
from oloproof.systems.play import Play, version_of

Opener = Callable[[contextlib.ExitStack], Any]
"""Sets an adapter up and gives it, leaving its teardown on the stack."""

Sink = Callable[[Event], None]


@attrs.define(eq=False)
class Job:
    plan: Plan
    system: str
    case: Case
    sink: Sink
    node_id: str | None = None
    trial: Trial | None = None
    """What there is so far, which may come from the run being resumed."""
    versions: frozenset[str | None] = frozenset()
    """The system's versions in the run being resumed."""
    play: Play | None = None
    done: bool = False
    """Set by the pool."""
    reported: bool = False
    """Set by a front end that may come back to a job, and must not run it again."""

    @property
    def key(self) -> TrialKey:
        return self.plan.suite.name, self.system, self.case.id, self.case.repeat

    @property
    def needs_adapter(self) -> bool:
        return self.trial is None and self.plan.recordings is None

    def converse(self, opener: Opener) -> Recording:
        """Set up, all turns and teardown, on the calling thread."""
        play, stack = self.start(), contextlib.ExitStack()
        try:
            try:
                adapter = opener(stack)
            except (OloproofError, KeyboardInterrupt):
                raise
            except BaseException as error:
                return play.lost(error)
            self.check(adapter)
            return play.run(adapter)
        finally:
            try:
                stack.close()
            except BaseException as error:
                play.teardown_error = error

    def start(self) -> Play:
        self.play = self.play or self.plan.play(self.case)
        return self.play

    def check(self, adapter: object) -> None:
        self.plan.check(adapter)
        check_version(self.system, adapter, self.versions)

    def answered(self, recording: Recording) -> None:
        self.trial = Trial(
            suite=self.plan.suite.name,
            system=self.system,
            case_id=self.case.id,
            repeat=self.case.repeat,
            recording=recording,
            node_id=self.node_id,
        )
        if self.play and self.play.teardown_error:
            self.sink(Fault(f"{self.node_id or self.case.id} failed in its teardown"))
        self.sink(self.trial)

    def evaluate(self) -> None:
        if self.trial is None:
            assert self.plan.recordings is not None
            self.answered(self.plan.recordings[self.case.key])
        assert self.trial is not None
        found: list[Judgment] = []
        try:
            for judgment in self.plan.judge(self.case, self.trial):
                found.append(judgment)
        finally:  # Verdicts already paid for are kept, even if the run stops here.
            self.add(found)

    def discard(self, cause: str) -> None:
        """Make every value missing, whatever was measured."""
        found = self.trial.judgments if self.trial else ()
        self.add([Judgment(criterion=j.criterion, turn=j.turn, error=cause) for j in found])

    def add(self, judgments: list[Judgment]) -> None:
        if judgments and self.trial is not None:
            self.trial = self.trial.judged(judgments)
            self.sink(Judged(self.key, tuple(judgments)))


def check_version(system: str, adapter: object, before: frozenset[str | None]) -> None:
    if before and (version := version_of(adapter)) not in before:
        raise SetupError(
            f'cannot resume: the version of system "{system}" was {some(map(repr, before))} '
            f"and is now {version!r}; start a new run"
        )
