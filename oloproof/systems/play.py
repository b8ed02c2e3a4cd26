"""Drive an application through one case, and record what it did."""

from __future__ import annotations

import copy
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs

from oloproof.integrations.chat import STEPS_BEFORE
from oloproof.messages.fields import as_list
from oloproof.messages.fold import MODEL_FAILED, Fold, history_in
from oloproof.messages.own import understanding, with_calls_elsewhere
from oloproof.messages.parts import find_attachment, read_tools
from oloproof.model.case import Case, Recording
from oloproof.model.codec import snapshot
from oloproof.model.conversation import NOTHING_TO_APPROVE, Conversation, approval_in, user_side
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
from oloproof.providers.transport import RECORDER, heard_by
from oloproof.systems.current import CURRENT, CurrentCase, EndConversation, Mocks, System
from oloproof.systems.replies import Receiver, ReplyReader
from oloproof.systems.user import Exchange, LastMessage, User, UserTurn, UserView, max_turns
from oloproof.systems.waiter import Waiter


def version_of(adapter: object) -> str | None:
    """An `@system`'s version, or a session's if it has that attribute, as text."""
    version = getattr(adapter, "version", None)
    if version is None or callable(version):
        return None
    text = str(version)
    return None if " at 0x" in text else text  # An address would differ in every session.


def wait_heard(wait: Waiter, recorder: Any, value: Any) -> Any:
    """Wait for a value, with its model calls going to `recorder` also on the event loop."""

    async def heard() -> Any:
        with heard_by(recorder):
            return await value

    return wait(heard() if recorder is not None and hasattr(type(value), "__await__") else value)


@attrs.frozen(kw_only=True)
class Script:
    """How the user's side of a suite's conversations goes."""

    stops_on: tuple[type[BaseException], ...] = ()
    user: User | None = None
    logged: dict[tuple[str, int], Conversation] = attrs.Factory(dict)
    """By `Case.key`, the conversations that a user reenacts."""
    mocked: dict[str, str] = attrs.Factory(dict)
    """Each tool that any case of the suite mocks, with the id of one that does."""
    readers: tuple[ReplyReader, ...] = ()
    """The plugins' readers of replies."""


class Play:
    """One attempt at one case. One thread runs it; any other may abandon it."""

    def __init__(self, case: Case, script: Script, wait: Waiter) -> None:
        self.case = case
        self.exception: BaseException | None = None
        """What made the case missing."""
        self.version: str | None = None
        self.recorder: Any = None
        """Hears the conversation's model calls, where the run records or reuses them."""
        self._stops_on: tuple[type[BaseException], ...] = (EndConversation, *script.stops_on)
        self._user = script.user
        self._all_messages = [case.input] if isinstance(case.input, str) else case.script or []
        self._reenacts = bool(getattr(script.user, "reenact", False))
        self._messages = self._all_messages[:1] if self._reenacts else self._all_messages
        self._planned = max(len(self._messages), max_turns(script.user) if script.user else 0)
        self._brief = case.input if isinstance(case.input, dict) else {}
        self._history: list[dict[str, Any]] = []
        self._script = script
        self._fold = Fold()
        self._turns = self._fold.turns
        self._current = CurrentCase(case)
        self._waiter = wait
        self._abandoned = False
        self._started = time.perf_counter()

    def run(self, session: Any) -> Recording:
        """The application's exceptions become a missing case; ours stop the run."""
        self._started = time.perf_counter()
        token = CURRENT.set(self._current)
        hearing = None if self.recorder is None else RECORDER.set(self.recorder)
        try:
            self._check_replayable()
            play = self._call if isinstance(session, System) else self._converse
            if not self._script.mocked and "mocks" not in self._brief:
                return play(session)
            mocks = self._current.mocks = Mocks(self.case)
            mocks.check(self._script.mocked, session)
            return mocks.around(lambda: play(session))
        except SystemContractError as error:
            raise SystemContractError(f'case "{self.case.id}": {error}') from None
        except (OloproofError, KeyboardInterrupt):
            raise
        except BaseException as error:
            return self.lost(error)
        finally:
            self._current.is_over = True
            CURRENT.reset(token)
            if hearing is not None:
                RECORDER.reset(hearing)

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
        self._waiter.cancel()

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

    def _wait(self, value: Any) -> Any:
        """A value, or what it gives when awaited."""
        if not hasattr(type(value), "__await__"):
            return value
        return wait_heard(self._waiter, self.recorder, self._awaited(value))

    async def _awaited(self, value: Awaitable[Any]) -> Any:
        # The task that awaits it may have begun with the fixtures, before the case was current.
        token = CURRENT.set(self._current)
        try:
            return await value
        finally:
            CURRENT.reset(token)

    def _receiver(self, place: str, asked: str | None = None) -> Receiver:
        return Receiver(place, self._wait, self._script.readers, asked)

    def _check_replayable(self) -> None:
        """A log keeps only a placeholder for an image, and no user ever wrote that."""
        try:
            said = [one["content"] for one in history_in(self._brief) if one["role"] == "user"]
        except ValueError:
            said = []  # It may be an `@system`'s own data. A session's is refused when it begins.
        for text in (*said, *self._messages):
            if isinstance(text, str) and "[" in text and (found := find_attachment(text)):
                raise Unavailable(
                    f"the user sent an image or a file ({found[0]}), which cannot be sent again; "
                    "score the log with recorded=True, or leave this case out"
                )

    def _call(self, system: System) -> Recording:
        current = self._current
        current.is_whole_case = True
        output = None
        try:
            # The input is copied, since other systems and trials get the same row.
            output = self._wait(system.function(copy.deepcopy(self.case.input)))
            if output is not None and type(output) is not str:
                output = self._receiver("the output cannot be kept as JSON").output(output)
        except self._stops_on:
            output = None
            if not current.conversations:
                raise
        finally:
            if current.breach:
                raise current.breach
        if len(current.conversations) > 1:
            recorded = len(current.conversations)
            raise Unavailable(f"the system recorded {recorded} conversations for one case")
        if not current.conversations:
            return self._record(output=output, artifacts=current.artifacts, state=current.end_state)
        conversation = with_calls_elsewhere(current.conversations[0], {"output": output})
        if _approves_nothing(conversation):
            conversation = attrs.evolve(conversation, truncated=True, ended=NOTHING_TO_APPROVE)
        if current.end_state is not None:
            conversation = attrs.evolve(conversation, end_state=current.end_state)
        return self._record(output=output, artifacts=current.artifacts, conversation=conversation)

    def _converse(self, session: Any) -> Recording:
        ask = self._asker(session)
        self._begin(session)
        ended = "max_turns" if self._user else None
        cut_off = False
        for index in range(1, self._planned + 1):
            self._go_on_as(None)
            scripted = index <= len(self._messages)
            entry = self._messages[index - 1] if scripted else self._next_message()
            if entry is None:
                ended = "user_ended"
                break
            approval = approval_in(entry)
            if approval is not None and not self._fold.awaits_approval:
                ended = NOTHING_TO_APPROVE
                break
            self._go_on_as(index)
            known = user_side(str(entry) if approval is None else entry)
            known["asked_by"] = "script" if scripted else "simulator"
            send = ask if approval is None else _approver(session)
            started = time.perf_counter()
            try:
                reply = self._wait(send(known["asked"] if approval is None else approval))
                self._add_turn(reply, started, known)
            except (OloproofError, TimedOut):
                raise  # A `stops_on` as wide as Exception must not swallow these.
            except self._stops_on as error:
                ended = describe(error)
                is_asked_for = isinstance(error, EndConversation)
                reply = getattr(error, "reply" if is_asked_for else STEPS_BEFORE, None)
                cut_off = reply is None
                if reply is not None:
                    self._add_turn(reply, started, known)
                break
            if isinstance(entry, LastMessage):
                ended = "user_ended"
                break
        self._go_on_as(0)
        declared = len(self._turns) if ended == "user_ended" else self._planned
        fields = self._end_state(session) | self._description(session)
        if len(self._turns) < declared:
            fields["cut_off"] = cut_off
        return self._record(conversation=self._conversation(declared, ended, **fields))

    def _add_turn(self, value: Any, started: float, known: dict[str, Any]) -> None:
        """Add the turn for what the session gave. `started` is the time when it was asked."""
        if value is None or type(value) is str:
            latency = round(time.perf_counter() - started, 6)
            self._fold.add_text(value, latency=latency, **known)
            return
        place = f"turn {len(self._turns) + 1}"
        reply = self._receiver(place, known["asked"]).reply(value)
        times = {"latency": round(time.perf_counter() - started, 6)}
        if reply.first_token_at is not None:
            times["first_token"] = round(reply.first_token_at - started, 6)
        if reply.failed:
            raise Unavailable(MODEL_FAILED)
        with understanding(place):
            self._fold.add(reply, **known, **times)

    def _go_on_as(self, turn: int | None) -> None:
        """Say whose model calls come next: a turn's, the user's (None), or neither's (0)."""
        if self._abandoned:
            raise Unavailable("abandoned")
        if self.recorder is not None:
            self.recorder.turn = turn

    def _asker(self, session: Any) -> Callable[[Any], Any]:
        ask: Callable[[Any], Any] = getattr(session, "ask", session)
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
        history = history_in(self._brief)
        start = getattr(session, "start_conversation", None)
        if start is None:
            if any(message["role"] == "user" for message in history):
                raise Unavailable(
                    "the row has a history, which the session cannot be given; "
                    "add start_conversation(history) to it"
                )
            return
        self._history = history
        if (said := self._wait(start(snapshot(history)))) is None:
            return
        place = "start_conversation()"
        reply = self._receiver(place).reply(said)
        with understanding(place):
            opening = reply.mapping()
        calls = {"tool_calls": opening["tool_calls"]} if opening.get("tool_calls") else {}
        if calls or opening["answer"] is not None:
            history.append({"role": "assistant", "content": opening["answer"], **calls})

    def _description(self, session: Any) -> dict[str, Any]:
        """The conversation's fields for what the assistant had, which it may have found by now."""
        if not hasattr(session, "describe_assistant"):
            return {}
        given = self._wait(session.describe_assistant())
        with understanding("describe_assistant()"):
            return _read_description(given)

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

    def _next_message(self) -> UserTurn:
        assert self._user is not None
        spoken = (one for one in self._history if one["role"] in ("user", "assistant"))
        view = UserView(
            goal=snapshot(self._brief.get("goal")),
            persona=snapshot(self._brief.get("persona")),
            turns=tuple(Exchange(asked=t.asked or "", answer=t.answer) for t in self._turns),
            case_id=self.case.id,
            repeat=self.case.repeat,
            history=tuple({"role": one["role"], "content": one["content"]} for one in spoken),
            recorded=self._recorded() if self._reenacts else (),
            pending=tuple(
                {"name": call.name, "arguments": snapshot(call.arguments)}
                for call in self._fold.pending
            ),
        )
        try:
            text: UserTurn = wait_heard(self._waiter, self.recorder, self._user(view))
        except OloproofError:
            raise
        except (Exception, SystemExit) as error:
            cause = None if isinstance(error, Unavailable) else error
            raise Unavailable(f"the simulated user failed: {describe(error)}") from cause
        if text is None and not self._turns:
            raise Unavailable("the simulated user ended the conversation before it began")
        is_message = isinstance(text, str) and text.strip()
        if text is not None and not is_message and approval_in(text) is None:
            raise Unavailable(f"the simulated user returned {text!r:.100}, not a message or None")
        return text

    def _recorded(self) -> tuple[Exchange, ...]:
        """The script, with the answers that it was written for where the log has them."""
        logged = self._script.logged.get(self.case.key)
        answers = {turn.index: turn.answer for turn in logged.turns} if logged else {}
        return tuple(
            Exchange(asked=user_side(text)["asked"], answer=answers.get(index))
            for index, text in enumerate(self._all_messages, 1)
        )


def _approves_nothing(conversation: Conversation) -> bool:
    """Whether a conversation that an `@system` recorded has an approval that no call waited for."""
    turns = conversation.turns
    for place in (place for place, turn in enumerate(turns) if turn.approval is not None):
        # A call that an earlier approval left pending stays in the turn that made it.
        last_message = max((n for n in range(place) if turns[n].approval is None), default=0)
        calls = (call for earlier in turns[last_message:place] for call in earlier.calls)
        if not any(call.waited or call.status == "pending" for call in calls):
            return True
    return False


def _approver(session: Any) -> Callable[[Any], Any]:
    answer: Callable[[Any], Any] | None = getattr(session, "answer_approval", None)
    if answer is None:
        raise SetupError(
            "a call waits for approval, which the session cannot be given; add "
            "answer_approval(approved) to it, which returns a reply as ask(text) does"
        )
    return answer


def _read_description(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.keys() - {"tools", "instructions"}:
        raise ValueError(f'return {{"tools": ..., "instructions": ...}}; found {given!r:.80}')
    listed = given.get("tools")
    if isinstance(listed, list | tuple | set):
        listed = [getattr(tool, "__name__", tool) for tool in listed]
    tools = read_tools(snapshot(listed))
    # A vendor's own tool is given by its type alone, and leaves the list of names unknown.
    has_hosted = any(isinstance(tool, dict) and "type" in tool for tool in as_list(listed))
    if tools is None and listed is not None and not has_hosted:
        raise ValueError(
            '"tools" is a list of names, functions or a vendor\'s definitions, or a mapping of '
            f"names to schemas; found {listed!r:.80}"
        )
    if not isinstance(instructions := given.get("instructions"), str | None):
        raise ValueError(f'"instructions" must be a string; found {instructions!r:.80}')
    return {"tools": tools, "instructions": instructions}
