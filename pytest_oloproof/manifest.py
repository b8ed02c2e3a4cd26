"""What passes between the side that runs items and the side that decides. Plain data, for xdist."""

from __future__ import annotations

from typing import Protocol

import attrs

from oloproof.engine.work import Keeper
from oloproof.model.case import TrialKey
from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.run import Suite

STOPPED = "oloproof stopped the run"
"""What either side tells pytest. The reason itself is given once, at the end."""


@attrs.frozen
class Problem:
    """An error that stops the run."""

    message: str
    exit_code: int

    def as_error(self) -> OloproofError:
        kind = SetupError if self.exit_code == SetupError.exit_code else OloproofError
        return kind(self.message)


@attrs.frozen(kw_only=True)
class Manifest:
    """Everything that was planned, as it was before any selection."""

    suites: tuple[Suite, ...]
    idle: tuple[str, ...]
    """The suites of which nothing was selected."""
    partial: bool
    selected: dict[str, TrialKey]
    """By node id."""
    problem: Problem | None
    collection_failed: bool
    result_hooks: tuple[str, ...]


@attrs.frozen(kw_only=True)
class Orders:
    """The answer to a manifest, once the run is open."""

    strict: tuple[tuple[str, str], ...]
    """The suites and systems whose failed asserts are ordinary failures under the policy."""
    prepares: bool
    """Whether this is the process that does the work before the planned trials."""


@attrs.frozen(kw_only=True)
class Tally:
    """What one process has to add to the run when it ends."""

    notes: tuple[str, ...]
    seconds: float = 0.0
    """Spent waiting for conversations and their judges."""


class Director(Keeper, Protocol):
    """The deciding side as the running side sees it: the `Controller`, or a worker's channel."""

    def announce(self, manifest: Manifest) -> None: ...

    def start(self) -> Orders | None:
        """The answer to the manifest, or None where no run is opened."""

    def prepared(self) -> None:
        """The work before the planned trials is done."""

    def is_last_to_finish(self) -> bool:
        """This process has no more items. The last to say so does the work that follows them."""

    def finish(self, tally: Tally) -> None: ...
