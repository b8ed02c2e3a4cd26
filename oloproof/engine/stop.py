"""The one stop state, which every thread of a process shares."""

from __future__ import annotations

import threading
from collections.abc import Callable

from oloproof.model.errors import OloproofError


class Stop:
    """Whether, and why, nothing more may start. Any thread may set or read it."""

    def __init__(self) -> None:
        self.halted = False
        """Nothing more starts. What is under way may finish."""
        self.error: BaseException | None = None
        """The first error that stopped the run."""
        self.interrupted = threading.Event()
        """Set on Ctrl-C. From then on, nothing that a conversation gives is a result."""

    def halt(self) -> None:
        self.halted = True

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        if isinstance(error, KeyboardInterrupt):
            self.interrupted.set()
        self.halted = True

    def interrupt(self) -> None:
        self.interrupted.set()
        self.halted = True

    @property
    def reason(self) -> str | None:
        """Why the run was cut short, in words."""
        if isinstance(self.error, OloproofError):
            return str(self.error)
        if self.interrupted.is_set():
            return "interrupted"
        return None if self.error is None else f"{type(self.error).__name__}: {self.error}"

    def start_thread(self, work: Callable[[], object], name: str) -> bool:
        """Start a daemon thread. If the system refuses one, the run stops and this gives False."""
        try:
            threading.Thread(target=work, name=name, daemon=True).start()
        except (RuntimeError, MemoryError) as error:
            self.fail(
                OloproofError(
                    f"the system refused another thread after {threading.active_count()} "
                    f"({error}); lower the concurrency, or raise the limit on threads or memory"
                )
            )
            return False
        return True
