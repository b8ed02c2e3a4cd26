"""What an application can use of the run: `@system`, the case in play, and `EndConversation`."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import Any

from oloproof.messages import read_payload
from oloproof.model.case import Case
from oloproof.model.codec import snapshot
from oloproof.model.conversation import CONVERSATION, Conversation
from oloproof.model.errors import SetupError, SystemContractError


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
        self.mocks: Any = None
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


CURRENT: contextvars.ContextVar[CurrentCase] = contextvars.ContextVar("oloproof_case")
"""Set wherever the application's code runs for a conversation, and in the tasks that it starts."""


def current_case() -> CurrentCase:
    """The case being run. Only for use inside an `@system` function."""
    if (case := CURRENT.get(None)) is None or not case.is_whole_case:
        raise SetupError(
            "current_case() only works inside an @system function that oloproof is running; "
            "call it before starting a thread, and pass the result along"
        )
    return case
