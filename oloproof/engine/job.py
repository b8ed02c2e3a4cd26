"""The one lifecycle: set up, turns, end state, evaluators, test body, tear down.

Every front end takes a `Job` through these steps, in this order, with a sync session on one
thread throughout. Only judges of the transcript may run after the teardown.
"""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from oloproof.engine.plan import Bound, Plan, is_settled, outstanding
from oloproof.engine.reach import is_self_contained
from oloproof.engine.resume import check_version
from oloproof.evaluators.apply import apply
from oloproof.model.case import Case, Judgment, Recording, Trial, TrialKey
from oloproof.model.entries import Entry, Judgments, SecondPlay
from oloproof.model.errors import OloproofError, describe
from oloproof.model.followups import Fault
from oloproof.model.spec import BODY
from oloproof.systems.play import Play, version_of
from oloproof.systems.waiter import Waiter

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Sink(Protocol):
    """Where a job's entries go."""

    def add(self, entry: Entry) -> None: ...

    def flush(self) -> None:
        """Return once what was added would survive a kill."""


class Unstored:
    """The sink of a job outside the plan, whose trial is read from the job itself."""

    def add(self, entry: Entry) -> None:
        pass

    def flush(self) -> None:
        pass


class NotTheAdapter(Exception):
    """Another fixture failed in its set-up. That is the test's error, and no result."""


class Session:
    """What a job holds from its set-up to its teardown."""

    def __init__(self, job: Job) -> None:
        self.wait = Waiter(f'case "{job.case.id}"', job.loop)
        self.play = Play(job.case, job.plan.script, self.wait)
        self.teardown = contextlib.ExitStack()
        self.has_teardown = False

    def on_close(self, step: Callable[[], object]) -> None:
        self.teardown.callback(step)
        self.has_teardown = True

    def enter(self, manager: Any) -> Any:
        """Enter a context manager, sync or async, until the teardown."""
        if hasattr(manager, "__aenter__"):
            entered = self.wait(manager.__aenter__())
            self.on_close(lambda: self.wait(manager.__aexit__(None, None, None)))
        else:
            entered = manager.__enter__()
            self.on_close(lambda: manager.__exit__(None, None, None))
        return entered


Opener = Callable[[Session], Any]
"""Sets an adapter up and gives it, leaving its teardown with the session."""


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
    has_teardown: bool = False
    """Set where pytest, and not the session, holds a teardown."""
    body_is_self_contained: bool = False
    """Whether the test's body is known not to look at the application."""
    only_version: bool = False
    """The adapter is opened to check its version, and is asked nothing."""
    loop: AbstractEventLoop | None = None
    """The loop of the async fixtures that the adapter uses."""
    session: Session | None = None
    exception: BaseException | None = None
    """What made the case missing."""
    teardown_error: BaseException | None = None
    first_play: Trial | None = None

    # The schedule keeps these, for a job that it plays on another thread.
    submitted: bool = False
    evaluated: bool = False
    closed: bool = False
    dropped: bool = False
    errands: queue.SimpleQueue[Callable[[], None] | None] | None = None
    """Set to keep the session open, running what is put here, until None is put."""

    @property
    def key(self) -> TrialKey:
        return self.plan.suite.name, self.system, self.case.id, self.case.repeat

    @property
    def needs_adapter(self) -> bool:
        return self.trial is None and self.plan.recordings is None

    def take_over(self, stored: Trial) -> None:
        """Go on from a stored trial, or play it again if what is left needs its session."""
        evaluators = {spec.criterion: evaluator for evaluator, spec in self.plan.checks}

        def can_do_without_session(spec: Any) -> bool:
            if spec.transcript_only or self.plan.recordings is not None:
                return True
            if spec.type_name == BODY and not self.plan.suite.has_asserts:
                return True
            if stored.had_teardown:
                return False
            if spec.type_name == BODY:
                return self.body_is_self_contained
            return is_self_contained(evaluators[spec.criterion])

        left = list(outstanding(self.plan.suite, stored))
        # A masked answer is not what the application said, so nothing more can be asked of it.
        if all(map(can_do_without_session, left)) and not (left and stored.recording.masked):
            self.trial = stored
        elif self.plan.recordings is None:
            self.first_play = stored
        else:
            self.trial = attrs.evolve(stored, recording=self.plan.recordings[self.case.key])

    def open(self) -> Session:
        self.session = self.session or Session(self)
        return self.session

    def converse(self, opener: Opener) -> Recording | None:
        """Set up, take every turn and read the end state. The session stays open."""
        session = self.open()
        try:
            adapter = opener(session)
            self.plan.check(adapter)
            session.play.version = version_of(adapter)
            if hasattr(adapter, "__aenter__"):
                entered = session.enter(adapter)
                adapter = adapter if entered is None else entered
                session.play.version = session.play.version or version_of(adapter)
        except NotTheAdapter:
            return None
        except (OloproofError, KeyboardInterrupt):
            raise
        except BaseException as error:
            return session.play.lost(error)
        check_version(self.system, session.play.version, self.versions)
        return None if self.only_version else session.play.run(adapter)

    def answered(self, recording: Recording) -> None:
        session = self.session
        self.exception = session.play.exception if session else None
        self.trial = Trial(
            suite=self.plan.suite.name,
            system=self.system,
            case_id=self.case.id,
            repeat=self.case.repeat,
            recording=recording,
            node_id=self.node_id,
            had_teardown=self.has_teardown or bool(session and session.has_teardown),
        )
        if self.first_play is None:
            self.sink.add(self.trial)
            return
        # Whatever counted against the first play still does, or an interrupt could undo it.
        specs = {spec.criterion: spec for spec in self.plan.suite.evaluators}
        kept = [
            judgment
            for judgment in self.first_play.judgments
            if is_settled(specs[judgment.criterion], judgment)
        ]
        if any(not (judgment.passed or judgment.excluded) for judgment in kept):
            self.trial = self.first_play if recording.error else self.trial.judged(kept)
        self.sink.add(SecondPlay(self.trial))

    def check(self) -> None:
        """Apply the evaluators that may look at the application."""
        if self.trial is None and self.plan.recordings is not None:
            self.answered(self.plan.recordings[self.case.key])
        if self.session is not None:
            self._evaluate(self.plan.checks, self.session.wait)
        else:
            with Waiter() as wait:
                self._evaluate(self.plan.checks, wait)

    def judge(self) -> None:
        """Apply the judges of the transcript. Any thread may do this, at any later time."""
        if self.plan.judges:
            with Waiter() as wait:
                self._evaluate(self.plan.judges, wait)

    def _evaluate(self, evaluators: Iterable[Bound], wait: Waiter) -> None:
        trial = self.trial
        if trial is None or trial.recording.error is not None:
            return
        unpaid: list[Judgment] = []
        try:
            for evaluator, spec in evaluators:
                done = {
                    judgment.turn
                    for judgment in trial.judgments
                    if judgment.criterion == spec.criterion and is_settled(spec, judgment)
                }
                judgments = apply(evaluator, spec, self.case, trial.recording, wait, done)
                if not spec.is_judge:
                    unpaid += judgments
                    continue
                # What was paid for is made safe before the next call is.
                self.sink.flush()
                for judgment in judgments:
                    self.add([judgment])
                    self.sink.flush()
        finally:
            self.add(unpaid)

    def add(self, judgments: list[Judgment]) -> None:
        if judgments and self.trial is not None:
            self.trial = self.trial.judged(judgments)
            self.sink.add(Judgments(self.key, tuple(judgments)))

    def discard(self, cause: str) -> None:
        """Make every value missing, whatever was measured or is still to be."""
        if self.trial is None or self.trial.recording.error is not None:
            return
        places = {(j.criterion, j.turn): None for j in self.trial.judgments}
        for spec in outstanding(self.plan.suite, self.trial):
            if spec.scope == "case":
                places[spec.criterion, None] = None
        self.add([Judgment(criterion=name, turn=turn, error=cause) for name, turn in places])

    def close(self) -> None:
        """Tear down. An error here is an ordinary failure, and the result is kept."""
        session = self.session
        self.session = None
        if session is None:
            return
        try:
            session.teardown.close()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.teardown_failed(error)
        finally:
            session.wait.close()

    def teardown_failed(self, error: BaseException) -> None:
        self.teardown_error = error
        if self.node_id is None:
            self.sink.add(Fault(f'case "{self.case.id}" failed in its teardown: {describe(error)}'))
        else:
            self.sink.add(teardown_fault(self.node_id))
        self.sink.flush()  # A kill must not lose it, since a resume keeps the trial.


def teardown_fault(node_id: str) -> Fault:
    return Fault(f"{node_id} failed in its teardown")
