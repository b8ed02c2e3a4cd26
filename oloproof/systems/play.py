"""Drive an application through one case, and record what it did."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from typing import Any

from oloproof.model.case import Case, Recording
from oloproof.model.codec import snapshot
from oloproof.model.conversation import Conversation, Turn, read_reply
from oloproof.model.errors import (
    DatasetError,
    OloproofError,
    SetupError,
    SystemContractError,
    Unavailable,
    describe,
    trace,
)
from oloproof.systems.function import CURRENT, CurrentCase, System
from oloproof.systems.user import Exchange, User, UserView, max_turns
from oloproof.systems.waiter import Waiter


class EndConversation(Exception):
    """Raise from a session to end the conversation early, with or without a last reply."""

    def __init__(self, reply: Any = None) -> None:
        super().__init__()
        self.reply = reply


def version_of(adapter: object) -> str | None:
    """An `@system`'s version, or a session's if it has that attribute."""
    version = getattr(adapter, "version", None)
    return version if isinstance(version, str) else None


class Play:
    """One attempt at one case. One thread runs it; any other may abandon it."""

    def __init__(
        self, case: Case, stops_on: tuple[type[BaseException], ...], user: User | None
    ) -> None:
        self.case = case
        self.recording: Recording | None = None
        """Set as soon as the last turn is in, which is before any teardown."""
        self.exception: BaseException | None = None
        self.teardown_error: BaseException | None = None
        self._stops_on: tuple[type[BaseException], ...] = (EndConversation, *stops_on)
        self._user = user
        self._script = [case.input] if isinstance(case.input, str) else case.script or []
        self._planned = max(len(self._script), max_turns(user) if user else 0)
        self._turns: list[Turn] = []
        self._version: str | None = None
        self._wait = Waiter()
        self._abandoned = False
        self._started = time.perf_counter()

    def run(self, adapter: Any) -> Recording:
        """The application's exceptions become a missing case; ours stop the run."""
        self._started, self._version = time.perf_counter(), version_of(adapter)
        with self._wait:
            try:
                if isinstance(adapter, System):
                    self._call(adapter)
                elif hasattr(adapter, "__aenter__"):
                    self._converse_within(adapter)
                else:
                    self._converse(adapter)
            except SystemContractError as error:
                raise SystemContractError(f'case "{self.case.id}": {error}') from None
            except (OloproofError, KeyboardInterrupt):
                raise
            except BaseException as error:
                self.recording = self.lost(error)
        assert self.recording is not None
        return self.recording

    def lost(self, error: BaseException) -> Recording:
        """The recording of a missing case, with the turns that came before the error."""
        self.exception = error
        cause = error.__cause__ if isinstance(error, Unavailable) else error
        return self._record(
            conversation=self._conversation(self._planned, "error") if self._turns else None,
            error=describe(error),
            traceback=trace(cause) if cause else None,
        )

    def abandon(self) -> None:
        """Ask no further turn, and cancel the present one if it is async."""
        self._abandoned = True
        self._wait.cancel()

    def _record(self, **fields: Any) -> Recording:
        seconds = round(time.perf_counter() - self._started, 6)
        return Recording(seconds=seconds, version=self._version, **fields)

    def _conversation(self, declared: int, ended: str | None) -> Conversation:
        turns = tuple(self._turns)
        return Conversation(
            turns=turns, declared_turns=declared, truncated=len(turns) < declared, ended=ended
        )

    def _call(self, system: System) -> None:
        current, output = CurrentCase(self.case), None
        token = CURRENT.set(current)
        try:
            # A copy, since other systems and trials get the same row.
            output = self._wait(system.function(copy.deepcopy(self.case.input)))
        except self._stops_on:
            if not current._conversations:
                raise
        finally:
            CURRENT.reset(token)
            if current._breach:
                raise current._breach
        recorded = current._conversations
        if len(recorded) > 1:
            raise Unavailable(f"the system recorded {len(recorded)} conversations for one case")
        try:
            output = snapshot(output)
        except (TypeError, ValueError, RecursionError) as error:
            raise SystemContractError(f"the output cannot be kept as JSON: {error}") from None
        self.recording = self._record(
            output=output,
            conversation=recorded[0] if recorded else None,
            artifacts=current._artifacts,
        )

    def _converse_within(self, manager: Any) -> None:
        session = self._wait(manager.__aenter__())
        try:
            self._converse(manager if session is None else session)
        except KeyboardInterrupt:
            manager = None  # Its task is still busy with the turn, and stopping must be quick.
            raise
        finally:
            try:
                if manager is not None:
                    self._wait(manager.__aexit__(None, None, None))
            except (Exception, SystemExit) as error:
                self.teardown_error = error

    def _converse(self, session: Any) -> None:
        ask = self._asker(session)
        declared, ended = self._planned, "max_turns" if self._user else None
        for index in range(1, self._planned + 1):
            if self._abandoned:
                raise Unavailable("abandoned")
            scripted = index <= len(self._script)
            text = self._script[index - 1] if scripted else self._next_message()
            if text is None:
                declared, ended = index - 1, "user_ended"
                break
            started, stop = time.perf_counter(), None
            try:
                reply = self._wait(ask(text))
            except self._stops_on as error:
                stop, ended = error, describe(error)
                reply = error.reply if isinstance(error, EndConversation) else None
            latency = round(time.perf_counter() - started, 6)
            if stop is None or reply is not None:
                by = "script" if scripted else "simulator"
                self._turns.append(
                    read_reply(reply, index=index, asked=text, asked_by=by, latency=latency)
                )
            if stop is not None:
                break
        self.recording = self._record(conversation=self._conversation(declared, ended))

    def _asker(self, session: Any) -> Callable[[str], Any]:
        ask: Callable[[str], Any] = getattr(session, "ask", session)
        if isinstance(session, type) or not callable(ask):
            raise SetupError(
                "the adapter must give a session (an object with ask(text), or a callable) "
                f"or an @system function; found {session!r:.100}"
            )
        if not self._planned:
            raise DatasetError(
                f'case "{self.case.id}" has no "turns" for a session to play; add them, '
                "or give user= to write them, or use an @system function"
            )
        return ask

    def _next_message(self) -> str | None:
        assert self._user is not None
        brief = self.case.input if isinstance(self.case.input, dict) else {}
        view = UserView(
            goal=snapshot(brief.get("goal")),
            persona=snapshot(brief.get("persona")),
            turns=tuple(Exchange(asked=t.asked or "", answer=t.answer) for t in self._turns),
            case_id=self.case.id,
            repeat=self.case.repeat,
        )
        try:
            text = self._wait(self._user(view))
        except OloproofError:
            raise
        except (Exception, SystemExit) as error:
            cause = None if isinstance(error, Unavailable) else error
            raise Unavailable(f"the simulated user failed: {describe(error)}") from cause
        if text is None and not self._turns:
            raise Unavailable("the simulated user ended the conversation before it began")
        if text is not None and not (isinstance(text, str) and text.strip()):
            raise Unavailable(f"the simulated user returned {text!r:.100}, not a message or None")
        return text
