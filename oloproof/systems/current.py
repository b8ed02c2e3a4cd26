"""What an application can use of the run: `@system`, the case in play, and `mockable`."""

from __future__ import annotations

import collections
import contextvars
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, overload

from oloproof.messages.own import check_mocks_in, read_payload
from oloproof.model.case import Case, Recording
from oloproof.model.codec import snapshot
from oloproof.model.conversation import CONVERSATION, Conversation
from oloproof.model.errors import DatasetError, SetupError, SystemContractError, Unavailable
from oloproof.model.words import suggest

CURRENT: contextvars.ContextVar[CurrentCase] = contextvars.ContextVar("oloproof_case")
"""Set wherever the application's code runs for a conversation, and in the tasks that it starts."""

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Raises = Callable[[str], Exception]
_EVERY_TOOL = "*"
"""The name under which a row mocks every mockable tool that has no mock of its own."""
_NAME = "_oloproof_mockable"
"""The attribute of a mockable function that has its name. `functools.wraps` passes it on."""
_mockable_names: set[str] = set()
_in_play: set[Mocks] = set()
"""The mocks of the conversations that are being played now, on any thread."""
_lock = threading.Lock()


class EndConversation(Exception):
    """Raise from a session to end the conversation early, with or without a last reply."""

    def __init__(self, reply: Any = None) -> None:
        super().__init__()
        self.reply = reply


class System:
    """What `@system` makes. Calling it calls the function."""

    def __init__(
        self, function: Callable[[Any], Any], name: str, version: str | None, records: Iterable[str]
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name = name
        self.version = version
        self.records = (records,) if isinstance(records, str) else tuple(records)

    def __call__(self, input: Any) -> Any:
        return self.function(input)


def system(
    *, name: str | None = None, version: object = None, records: Iterable[str] = ()
) -> Callable[[Callable[[Any], Any]], System]:
    """Mark a function, sync or async, that takes a row's `input` and returns the output.

    `records` lists the artifacts it promises, such as `CONVERSATION`. A run is only resumed
    with the same `version`.
    """
    return lambda function: System(
        function,
        name or getattr(function, "__name__", "default"),
        None if version is None else str(version),
        records,
    )


class CurrentCase:
    """The case that the application is working on. It never shows the reference."""

    def __init__(self, case: Case) -> None:
        self.id = case.id
        self.repeat = case.repeat
        self._script = case.script
        self.conversations: list[Conversation] = []
        self.mocks: Mocks | None = None
        """What stands in for the tools that the row mocks."""
        self.is_over = False
        self.is_whole_case = False
        """Whether an `@system` has the case, and so records its own conversation."""
        self.artifacts: dict[str, Any] = {}
        self.end_state: Any = None
        self.breach: SystemContractError | None = None
        """Kept as well as raised, so that the application's `except` cannot hide it."""

    def artifact(self, kind: str, payload: Any) -> None:
        """Keep evidence with the case. A `CONVERSATION` is checked against its contract now."""
        if kind != CONVERSATION:
            self.artifacts[str(kind)] = snapshot(payload)
            return
        try:
            self.conversations.append(read_payload(payload, self._script))
        except SystemContractError as error:
            self.breach = error
            raise

    def state(self, value: Any) -> None:
        """Record the application's end state, a JSON value, for `EndState` and `subject.state`."""
        try:
            self.end_state = snapshot(value, strict=True)
        except (TypeError, ValueError, RecursionError) as error:
            self.breach = SystemContractError(f"the end state cannot be kept as JSON: {error}")
            raise self.breach from None


def current_case() -> CurrentCase:
    """The case being run. Only for use inside an `@system` function."""
    if (case := CURRENT.get(None)) is None or not case.is_whole_case:
        raise SetupError(
            "current_case() only works inside an @system function that oloproof is running; "
            "call it before starting a thread, and pass the result along"
        )
    return case


@overload
def mockable(
    function: _Function, /, *, name: str | None = None, raises: _Raises = ...
) -> _Function: ...
@overload
def mockable(
    *, name: str | None = None, raises: _Raises = ...
) -> Callable[[_Function], _Function]: ...
def mockable(
    function: Any = None, /, *, name: str | None = None, raises: _Raises = RuntimeError
) -> Any:
    """Wrap a tool's function, sync or async, so that a row's `mocks` can stand in for it.

    The signature is kept, and without a mock the function runs as ever. `name` is what rows call
    the tool, by default the function's own name. `raises` makes the exception for a mock's `error`
    out of its text, for a tool whose failures the framework knows by their class.
    """
    if function is None:
        return functools.partial(mockable, name=name, raises=raises)
    tool = name or getattr(function, "__name__", None)
    if tool is None or not (inspect.isroutine(function) or isinstance(function, functools.partial)):
        raise SetupError(
            f"mockable takes a function with a name; found {type(function).__name__}. Put "
            "@oloproof.mockable right above the def, below the framework's own decorator"
        )

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        mocks = _mocks_of(tool)
        return function(*arguments, **options) if mocks is None else mocks.outcome(tool, raises)

    @functools.wraps(function)
    async def run_async(*arguments: Any, **options: Any) -> Any:
        if (mocks := _mocks_of(tool)) is None:
            return await function(*arguments, **options)
        return mocks.outcome(tool, raises)

    wrapper = run_async if inspect.iscoroutinefunction(function) else run
    setattr(wrapper, _NAME, tool)
    _mockable_names.add(tool)
    return wrapper


class Mocks:
    """What the mocked tools of one conversation do."""

    def __init__(self, case: Case) -> None:
        self.stray: str | None = None
        """A mocked tool that was called where its conversation could not be told."""
        self._case_id = case.id
        self._outcomes = _mocks_in(case)
        self._calls: collections.Counter[str] = collections.Counter()

    def covers(self, tool: str) -> bool:
        return tool in self._outcomes or _EVERY_TOOL in self._outcomes

    def outcome(self, tool: str, raises: _Raises) -> Any:
        """The result of the tool's next call, or its error raised. The last outcome repeats."""
        outcomes = self._outcomes.get(tool) or self._outcomes[_EVERY_TOOL]
        with _lock:
            outcome = outcomes[min(self._calls[tool], len(outcomes) - 1)]
            self._calls[tool] += 1
        if "error" in outcome:
            raise raises(outcome["error"])
        return copy.deepcopy(outcome["result"])

    def check(self, of_suite: Mapping[str, str], session: Any) -> None:
        """Refuse a mock that cannot take effect. Only a session shows that: it may wrap its tools.

        A named tool stops the run. A row that mocks every tool names none, and is only missing.
        """
        functions = session.tool_functions() if hasattr(session, "tool_functions") else {}
        is_remote = not getattr(session, "runs_tools", True)
        remote = f"{type(session).__name__} runs no tool in this process; remove the mock"
        for tool, case_id in of_suite.items():
            if is_remote:
                raise SetupError(f'case "{case_id}" mocks "{tool}", but {remote}')
            if tool not in _mockable_names:
                others = f"; {suggest(tool, _mockable_names)}" if _mockable_names else ""
                raise SetupError(_not_wrapped(case_id, tool) + others)
            if tool in functions and getattr(functions[tool], _NAME, None) != tool:
                raise SetupError(_not_wrapped(case_id, tool))
        if _EVERY_TOOL not in self._outcomes:
            return
        if is_remote:
            advice = "or generate with --kind ordinary,edge,hostile"
            raise Unavailable(f"the row mocks every tool, but {remote}, {advice}")
        are_all_bare = functions and not any(hasattr(one, _NAME) for one in functions.values())
        if are_all_bare or not _mockable_names:
            raise Unavailable(
                "the row mocks every tool, but none is mockable; put @oloproof.mockable right "
                "above each tool's def"
            )

    def around(self, play: Callable[[], Recording]) -> Recording:
        """Play the conversation with the mocks in force, and make sure that no real tool ran."""
        with _lock:
            _in_play.add(self)
        try:
            recording = play()
        finally:
            with _lock:
                _in_play.remove(self)
            if self.stray is not None:
                raise SetupError(f'case "{self._case_id}": {_strayed(self.stray)}')
        turns = recording.conversation.turns if recording.conversation else ()
        for call in (call for turn in turns for call in turn.calls):
            if self.covers(call.name) and call.status == "ok" and not self._calls[call.name]:
                error = SetupError if call.name in self._outcomes else Unavailable
                raise error(_not_wrapped(self._case_id, call.name))
        return recording


def _mocks_of(tool: str) -> Mocks | None:
    """The mocks that stand in for a tool in this call, or None if the real tool is to run."""
    case = CURRENT.get(None)
    own = case.mocks if case and case.mocks and case.mocks.covers(tool) else None
    if case is not None and not case.is_over:
        return own
    # A thread or task that no conversation started, or one that is over, may be working for any.
    with _lock:
        affected = [mocks for mocks in _in_play if mocks.covers(tool)]
    for mocks in affected:
        mocks.stray = tool
    if affected or own:
        raise RuntimeError(_strayed(tool))
    return None


def mocked_tools(cases: Iterable[Case]) -> dict[str, str]:
    """Each tool that any of the cases mocks, with the id of one that does."""
    return {tool: case.id for case in cases for tool in _mocks_in(case) if tool != _EVERY_TOOL}


def _mocks_in(case: Case) -> dict[str, list[dict[str, Any]]]:
    try:
        return check_mocks_in(case.input)
    except ValueError as error:
        raise DatasetError(f'case "{case.id}": {error}') from None


def _not_wrapped(case_id: str, tool: str) -> str:
    return (
        f'case "{case_id}" mocks "{tool}", but the assistant\'s tool of that name is not mockable; '
        "put @oloproof.mockable right above its def"
    )


def _strayed(tool: str) -> str:
    return (
        f'the mocked tool "{tool}" was called from a thread or task that does not know its '
        "conversation, and did not run; start it with asyncio.to_thread or "
        "contextvars.copy_context().run"
    )
