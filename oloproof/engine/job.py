"""The one lifecycle: set up, turns, end state, evaluators, test body, tear down.

Every front end takes a `Job` through these steps, in this order, with a sync session on one
thread throughout. Only judges of the transcript may run after the teardown.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from oloproof.engine.plan import Bound, Plan, is_settled, outstanding
from oloproof.engine.resume import check_version
from oloproof.evaluators.base import apply
from oloproof.model.case import Case, Judgment, Recording, Trial, TrialKey
from oloproof.model.entries import Entry, Judgments, SecondPlay, matters
from oloproof.model.errors import OloproofError, SetupError, describe
from oloproof.model.run import Fault, Replay
from oloproof.model.spec import BODY, EvaluatorSpec
from oloproof.systems.current import System
from oloproof.systems.play import Play, version_of, wait_heard
from oloproof.systems.waiter import Waiter

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from oloproof.reuse.run import Recorders

_SKIPS = ("Skipped", "SkipTest")
"""The exceptions of `pytest.skip` and of unittest, known by name since neither is imported."""


class Sink(Protocol):
    """Where a job's entries go."""

    def add(self, entry: Entry) -> None: ...

    def flush(self) -> None:
        """Return once what was added would survive a kill."""


class UsedSessions:
    """Stops a run in which one session is given to two conversations. Any thread may use it.

    The history that leaks from one into the next can hide a fault as well as cause one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._kept: dict[int, object] = {}
        """Those to which no weak reference can be made. Keeping one keeps its id from reuse."""

    def claim(self, adapter: object) -> None:
        session = adapter.__self__ if inspect.ismethod(adapter) else adapter
        if isinstance(session, (System, type, functools.partial)) or inspect.isroutine(session):
            return
        if not (callable(adapter) or hasattr(adapter, "ask")):
            return  # It is no session at all, and is refused as that.
        if getattr(session, "reusable", False) is True:
            return
        with self._lock:
            if id(session) in self._alive or id(session) in self._kept:
                raise SetupError(
                    f"one {type(session).__name__} object was given to two conversations, so the "
                    "first one's history would reach the second; make a new one for each, or set "
                    "`reusable = True` on it if it keeps nothing or is reset in between"
                )
            try:
                self._alive[id(session)] = session
            except TypeError:
                self._kept[id(session)] = session


class NotTheAdapter(Exception):
    """Another fixture failed in its set-up. That is the test's error, and no result."""


class Session:
    """What a job holds from its set-up to its teardown."""

    def __init__(self, job: Job) -> None:
        self.wait = Waiter(f'case "{job.case.id}"', job.loop)
        self.play = Play(job.case, job.plan.script, self.wait)
        if job.recorders is not None:
            self.play.recorder = job.recorders.for_conversation(
                job.key, reuses=job.reuses, keeps=job.is_planned
            )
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
    """One system on one case: a planned trial, a replay of one, or a look at a version."""

    plan: Plan
    system: str
    case: Case
    sink: Sink
    node_id: str | None = None
    trial: Trial | None = None
    """What there is so far, which may come from the run being resumed."""
    versions: frozenset[str | None] = frozenset()
    """The system's versions in the run being resumed."""
    replay: int | None = None
    """The number of the replay that this is."""
    is_shortened: bool = False
    """Whether this replay is of a shorter script, which explains a failure and decides nothing."""
    only_version: bool = False
    """The adapter is opened to check its version, and is asked nothing."""
    loop: AbstractEventLoop | None = None
    """The loop of the async fixtures that the adapter uses."""
    session: Session | None = None
    exception: BaseException | None = None
    """What made the case missing."""
    teardown_error: BaseException | None = None
    first_play: Trial | None = None
    """The stored trial that is being played again, since what it lacks needs a session."""
    recorders: Recorders | None = None
    """Set where the run records or reuses model calls."""
    reuses: bool = True
    """False for a replay that is to draw the model's replies anew."""

    # The schedule keeps these, for a job that it plays on another thread.
    submitted: bool = False
    evaluated: bool = False
    closed: bool = False
    dropped: bool = False
    has_teardown: bool = False
    """Set where pytest, and not the session, holds a teardown."""
    errands: queue.SimpleQueue[Callable[[], None] | None] | None = None
    """Set to keep the session open, running what is put here, until None is put."""

    @property
    def key(self) -> TrialKey:
        return self.plan.suite.name, self.system, self.case.id, self.case.repeat

    @property
    def is_planned(self) -> bool:
        return self.replay is None and not self.only_version

    @property
    def needs_adapter(self) -> bool:
        return self.trial is None and self.plan.recordings is None

    def take_over(self, stored: Trial) -> None:
        """Go on from a stored trial, or play it again if what is left needs its session."""

        def can_do_without_session(spec: EvaluatorSpec) -> bool:
            is_empty = spec.type_name == BODY and not self.plan.suite.has_asserts
            return spec.transcript_only or is_empty or self.plan.recordings is not None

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

    def converse(self, opener: Opener, used: UsedSessions) -> Recording | None:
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
        if self.only_version:
            return None
        used.claim(adapter)
        if self.recorders is None:
            return session.play.run(adapter)
        from oloproof.reuse.run import unheard
        from oloproof.systems.http_chat import HttpChat

        if isinstance(adapter, HttpChat):
            raise unheard(self.system)
        with self.recorders.playing(session.play.recorder):
            return session.play.run(adapter)

    def answered(self, recording: Recording) -> None:
        """Make the trial of a conversation, and store it."""
        self.exception = self.session.play.exception if self.session else None
        if type(self.exception).__name__ in _SKIPS:
            recording = attrs.evolve(recording, skipped=True)
        self.trial = Trial(
            suite=self.plan.suite.name,
            system=self.system,
            case_id=self.case.id,
            repeat=self.case.repeat,
            recording=recording,
            node_id=self.node_id,
        )
        if self.recorders is not None:
            self.trial = self._with_calls(self.trial, self.recorders)
        if self.first_play is not None:
            self.trial = self._with_first_plays_faults(self.first_play, self.trial)
        if self.replay is not None:
            script = self.case.content_digest if self.is_shortened else None
            self.sink.add(Replay(trial=self.trial, number=self.replay, shorter_script=script))
        elif self.is_planned:
            self.sink.add(self.trial if self.first_play is None else SecondPlay(self.trial))

    def _with_calls(self, trial: Trial, recorders: Recorders) -> Trial:
        """The trial, with the model calls that it recorded and what it reused."""
        from oloproof.reuse.run import NO_APPLICATION

        keeps = recorders.keeps and self.is_planned
        if self.session is None or self.plan.recordings is not None:
            return attrs.evolve(trial, tape=NO_APPLICATION if keeps else None)
        recorder = self.session.play.recorder
        if recorders.reuses:
            recording, reuse = recorder.outcome(trial.recording)
            trial = attrs.evolve(trial, recording=recording, reuse=reuse)
        return attrs.evolve(trial, tape=recorder.tape() if keeps else None)

    def _with_first_plays_faults(self, first: Trial, second: Trial) -> Trial:
        """Whatever counted against the first play still does, or an interrupt could undo it."""
        specs = {spec.criterion: spec for spec in self.plan.suite.evaluators}
        kept = [one for one in first.judgments if is_settled(specs[one.criterion], one)]
        if all(judgment.passed or judgment.excluded for judgment in kept):
            return second
        return first if second.recording.error else second.judged(kept)

    def secure(self) -> None:
        """Store the trial now, if a kill would lose money with it or let a resume retry a fault."""
        if self.trial is not None and matters(self.trial):
            self.sink.flush()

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
                if self.recorders is None:
                    judgments = apply(evaluator, spec, self.case, trial.recording, wait, done)
                else:
                    judgments = self._heard(evaluator, spec, wait, done)
                if not spec.is_judge:
                    unpaid += judgments
                    continue
                # What was paid for is made safe before the next call is.
                self.sink.flush()
                for judgment in judgments:
                    self.add([judgment])
                    self.sink.flush()
                    if self.dropped:
                        return
        finally:
            self.add(unpaid)

    def _heard(
        self, evaluator: Any, spec: EvaluatorSpec, wait: Waiter, done: set[int | None]
    ) -> Iterator[Judgment]:
        """An evaluator's judgments, with its own model calls reused and kept."""
        assert self.recorders and self.trial
        with self.recorders.evaluating(
            self.key, spec, reuses=self.reuses, keeps=self.is_planned
        ) as recorder:
            heard = functools.partial(wait_heard, wait, recorder)
            for judgment in apply(evaluator, spec, self.case, self.trial.recording, heard, done):
                yield recorder.with_calls(judgment)

    def add(self, judgments: list[Judgment]) -> None:
        if judgments and self.trial is not None:
            self.trial = self.trial.judged(judgments)
            self.sink.add(Judgments(self.key, tuple(judgments), self.replay))

    def discard(self, cause: str) -> None:
        """Make every value missing, whatever was measured or is still to be."""
        if self.trial is None or self.trial.recording.error is not None:
            return
        places = {(j.criterion, j.turn): None for j in self.trial.judgments}
        for spec in outstanding(self.plan.suite, self.trial):
            if spec.scope == "case":
                places[spec.criterion, None] = None
        self.add([Judgment(criterion=name, turn=turn, error=cause) for name, turn in places])

    def close(self, *, interrupted: bool = False) -> None:
        """Tear down. An error here is an ordinary failure, unless Ctrl-C may have caused it."""
        session = self.session
        self.session = None
        if session is None:
            return
        try:
            session.teardown.close()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if not interrupted:
                self.teardown_failed(error)
        finally:
            session.wait.close()

    def teardown_failed(self, error: BaseException) -> None:
        self.teardown_error = error
        self.fault("failed in its teardown", describe(error))

    def fault(self, what: str, cause: str = "") -> None:
        """Keep an ordinary failure with the run, where no resume can undo it."""
        if self.is_shortened or self.only_version:
            return
        if self.replay is not None:
            text = f'a replay of case "{self.case.id}" {what}'
        elif self.node_id is None:
            text = f'case "{self.case.id}" {what}: {cause}'
        else:
            text = f"{self.node_id} {what}"  # pytest shows the cause, and tells of it again.
        self.sink.add(Fault(text, key=self.key))
        self.sink.flush()  # A kill must not lose it, since a resume keeps the trial.
