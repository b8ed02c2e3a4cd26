"""Drive an application through one case, and record what it did."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from typing import Any

import attrs

from oloproof.model.case import Case, Recording
from oloproof.model.codec import snapshot
from oloproof.model.conversation import Conversation, Turn
from oloproof.model.errors import (
    DatasetError,
    OloproofError,
    SetupError,
    SystemContractError,
    TimedOut,
    Unavailable,
    describe,
    trace,
)
from oloproof.systems.function import CURRENT, CurrentCase, System
from oloproof.systems.replies import receive_opening, receive_output, receive_turn
from oloproof.systems.user import Exchange, User, UserView, max_turns
from oloproof.systems.waiter import Waiter


class EndConversation(Exception):
    """Raise from a session to end the conversation early, with or without a last reply."""

    def __init__(self, reply: Any = None) -> None:
        super().__init__()
        self.reply = reply


def version_of(adapter: object) -> str | None:
    """An `@system`'s version, or a session's if it has that attribute, as text."""
    version = getattr(adapter, "version", None)
    if version is None or callable(version):
        return None
    text = str(version)
    return None if " at 0x" in text else text  # An address would differ in every session.


@attrs.frozen(kw_only=True)
class Script:
    """How the user's side of a suite's conversations goes."""

    stops_on: tuple[type[BaseException], ...] = ()
    user: User | None = None
    logged: dict[tuple[str, int], Conversation] = attrs.Factory(dict)
    """By `Case.key`, the conversations that a user reenacts."""


class Play:
    """One attempt at one case. One thread runs it; any other may abandon it."""

    def __init__(self, case: Case, script: Script, wait: Waiter) -> None:
        self.case = case
        self.exception: BaseException | None = None
        """What made the case missing."""
        self.version: str | None = None
        self._stops_on: tuple[type[BaseException], ...] = (EndConversation, *script.stops_on)
        self._user = script.user
        self._logged = script.logged.get(case.key)
        self._all_messages = [case.input] if isinstance(case.input, str) else case.script or []
        self._reenacts = bool(getattr(script.user, "reenact", False))
        self._messages = self._all_messages[:1] if self._reenacts else self._all_messages
        self._planned = max(len(self._messages), max_turns(script.user) if script.user else 0)
        self._brief = case.input if isinstance(case.input, dict) else {}
        self._history: list[dict[str, Any]] = []
        self._turns: list[Turn] = []
        self._wait = wait
        self._abandoned = False
        self._started = time.perf_counter()

    def run(self, session: Any) -> Recording:
        """The application's exceptions become a missing case; ours stop the run."""
        self._started = time.perf_counter()
        try:
            return self._call(session) if isinstance(session, System) else self._converse(session)
        except SystemContractError as error:
            raise SystemContractError(f'case "{self.case.id}": {error}') from None
        except (OloproofError, KeyboardInterrupt):
            raise
        except BaseException as error:
            return self.lost(error)

    def lost(self, error: BaseException) -> Recording:
        """The recording of a missing case, with the turns that came before the error."""
        self.exception = error
        cause = error.__cause__ if isinstance(error, Unavailable | TimedOut) else error
        return self._record(
            conversation=self._conversation(self._planned, "error") if self._turns else None,
            error=describe(error),
            traceback=trace(cause) if cause else None,
            timed_out=isinstance(error, TimedOut),
        )

    def abandon(self) -> None:
        """Ask no further turn, and cancel the present one if it is async."""
        self._abandoned = True
        self._wait.cancel()

    def _record(self, **fields: Any) -> Recording:
        seconds = round(time.perf_counter() - self._started, 6)
        return Recording(seconds=seconds, version=self.version, **fields)

    def _conversation(self, declared: int, ended: str | None, **fields: Any) -> Conversation:
        return Conversation(
            turns=tuple(self._turns),
            declared_turns=declared,
            truncated=len(self._turns) < declared,
            ended=ended,
            history=tuple(self._history),
            **fields,
        )

    def _call(self, system: System) -> Recording:
        current = CurrentCase(self.case)
        output = None
        token = CURRENT.set(current)
        try:
            # The input is copied, since other systems and trials get the same row.
            returned = self._wait(system.function(copy.deepcopy(self.case.input)))
            output = receive_output(returned, self._wait)
        except self._stops_on:
            if not current.conversations:
                raise
        finally:
            CURRENT.reset(token)
            if current.breach:
                raise current.breach
        if len(current.conversations) > 1:
            recorded = len(current.conversations)
            raise Unavailable(f"the system recorded {recorded} conversations for one case")
        if current.other_calls is None:
            return self._record(output=output, artifacts=current.artifacts, state=current.end_state)
        current.other_calls.mark(output)
        conversation = current.conversations[0]
        if current.end_state is not None:
            conversation = attrs.evolve(conversation, end_state=current.end_state)
        return self._record(output=output, artifacts=current.artifacts, conversation=conversation)

    def _converse(self, session: Any) -> Recording:
        ask = self._asker(session)
        self._begin(session)
        declared = self._planned
        ended = "max_turns" if self._user else None
        cut_off = False
        for index in range(1, self._planned + 1):
            self._check_wanted()
            scripted = index <= len(self._messages)
            text = self._messages[index - 1] if scripted else self._next_message()
            if text is None:
                declared = index - 1
                ended = "user_ended"
                break
            known: dict[str, Any] = {
                "index": index,
                "asked": text,
                "asked_by": "script" if scripted else "simulator",
                "started": time.perf_counter(),
            }
            try:
                self._turns.append(receive_turn(self._wait(ask(text)), self._wait, **known))
            except (OloproofError, TimedOut):
                raise  # A `stops_on` as wide as Exception must not swallow these.
            except self._stops_on as error:
                ended = describe(error)
                reply = error.reply if isinstance(error, EndConversation) else None
                cut_off = reply is None
                if reply is not None:
                    self._turns.append(receive_turn(reply, self._wait, **known))
                break
        self._check_wanted()
        fields = self._end_state(session)
        if len(self._turns) < declared:
            fields["cut_off"] = cut_off
        return self._record(conversation=self._conversation(declared, ended, **fields))

    def _check_wanted(self) -> None:
        if self._abandoned:
            raise Unavailable("abandoned")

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

    def _begin(self, session: Any) -> None:
        """Give the session the row's history, and let it speak first."""
        history: list[dict[str, Any]] = []
        # Any other kind of value under that key is the row's own business.
        given = self._brief.get("history")
        if isinstance(given, list) and any(isinstance(message, dict) for message in given):
            from oloproof.messages import history_in

            history = list(history_in(self.case.input))
        start = getattr(session, "start_conversation", None)
        if start is None:
            if any(message["role"] == "user" for message in history):
                raise Unavailable(
                    "the row has a history, which the session cannot be given; "
                    "add start_conversation(history) to it"
                )
            return
        opening = receive_opening(self._wait(start(snapshot(history))), self._wait)
        self._history = [*history, opening] if opening else list(history)

    def _end_state(self, session: Any) -> dict[str, Any]:
        """The conversation's fields for its end state. An error leaves only the state missing."""
        read = getattr(session, "end_state", None)
        if read is None:
            return {}
        try:
            return {"end_state": snapshot(self._wait(read()), strict=True)}
        except (KeyboardInterrupt, TimedOut):
            raise
        except BaseException as error:
            return {"state_error": f"end_state() failed: {describe(error)}"}

    def _next_message(self) -> str | None:
        assert self._user is not None
        view = UserView(
            goal=snapshot(self._brief.get("goal")),
            persona=snapshot(self._brief.get("persona")),
            turns=tuple(Exchange(asked=t.asked or "", answer=t.answer) for t in self._turns),
            case_id=self.case.id,
            repeat=self.case.repeat,
            history=tuple(
                {"role": message["role"], "content": message.get("content")}
                for message in self._history
                if message.get("role") in ("user", "assistant")
            ),
            recorded=self._recorded() if self._reenacts else (),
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

    def _recorded(self) -> tuple[Exchange, ...]:
        """The script, with the answers that it was written for where the log has them."""
        turns = self._logged.turns if self._logged else ()
        answers = {turn.index: turn.answer for turn in turns}
        return tuple(
            Exchange(asked=text, answer=answers.get(index))
            for index, text in enumerate(self._all_messages, 1)
        )
