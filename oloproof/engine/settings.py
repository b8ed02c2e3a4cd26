"""What is asked of a run, whether pytest's options or the SDK's arguments said so."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from oloproof.gate.policy import Policy
from oloproof.model.calls import Price
from oloproof.model.case import Case
from oloproof.model.errors import SetupError
from oloproof.model.run import Run, Stopping, Suite

MOST_THREADS = 10_000
_DEFAULT_CONFIRM = 4

# Each whole number's least and greatest value.
_COUNTS = {
    "concurrency": (1, MOST_THREADS),
    "judge_concurrency": (1, MOST_THREADS),
    "repeats": (1, 10_000),
    "confirm": (0, 100),
    "shrink": (0, 100),
    "seed": (0, 2**63),
    "max_conversations": (1, 10**9),
}
_AMOUNTS = {"timeout": "a number of seconds", "max_cost": "an amount"}
NUMBERS = (*_COUNTS, *_AMOUNTS)


@attrs.frozen(kw_only=True)
class Settings:
    """How a run is played. Each field has an option of the same name."""

    concurrency: int = 1
    judge_concurrency: int | None = None
    timeout: float | None = None
    repeats: int | None = None
    confirm: int | None = None
    """None is four replays in a shard or where the policy counts regressions, and else none."""
    shrink: int = 0
    mutate: bool = False
    record: bool = False
    reuse: bool = False
    offline: bool = False
    seed: int | None = None
    max_conversations: int | None = None
    max_cost: float | None = None
    shard: tuple[int, int] | None = None
    prices: dict[str, Price] = attrs.Factory(dict)
    redact: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()

    @property
    def reuses(self) -> bool:
        """Whether the baseline's replies are reused, as they also are offline."""
        return self.reuse or self.offline

    @property
    def width(self) -> int:
        """The most trials that may be under way at once, in conversation or being judged."""
        return max(self.concurrency, self.judge_concurrency or 1)

    @property
    def is_capped(self) -> bool:
        return self.max_conversations is not None or self.max_cost is not None


def read_numbers(given: Mapping[str, Any], shown: Callable[[str], str]) -> dict[str, Any]:
    """The numbers among `given`, as values or as text, checked. `shown` names one in an error."""
    numbers: dict[str, Any] = {}
    for name, value in given.items():
        if value is None or name not in NUMBERS:
            continue
        if name in _COUNTS:
            least, most = _COUNTS[name]
            if not (str(value).isdecimal() and least <= int(value) <= most):
                raise SetupError(
                    f"{shown(name)} must be a whole number, {least} or more and at most {most:,}; "
                    f"found {value!r}"
                )
            numbers[name] = int(value)
            continue
        try:
            numbers[name] = float(str(value))
        except ValueError:
            numbers[name] = math.nan
        if not 0 < numbers[name] < math.inf:
            raise SetupError(f"{shown(name)} must be {_AMOUNTS[name]} above 0; found {value!r}")
    return numbers


@attrs.frozen(kw_only=True)
class RunRequest:
    """What is known of a run before its suites are. It is plain data, for xdist's workers."""

    settings: Settings
    policy: Policy | None = None
    earlier: Run | None = None
    """The run being resumed."""
    seed: int = attrs.field(factory=lambda: int.from_bytes(os.urandom(3)))
    """Orders the cases, unless the settings or the earlier run have a seed."""

    def stopping(self, suites: Sequence[Suite]) -> Stopping | None:
        """The order of play, where the run may stop early. A resumed run keeps its own."""
        seed = self.settings.seed
        if self.earlier is not None:
            kept = self.earlier.info.stopping
            if kept and seed not in (None, kept.seed):
                raise SetupError(f"cannot resume {self.earlier.id}: its seed was {kept.seed}")
            return kept and attrs.evolve(kept, reached={})
        if self.policy is None or not self.stops_early:
            return None
        from oloproof.gate.stopping import plan_stopping

        return plan_stopping(self.policy, suites, self.seed if seed is None else seed)

    def in_order(self, suite: Suite) -> Sequence[Case]:
        """A suite's planned trials, in the order in which they are played."""
        if (stopping := self.stopping([suite])) is None:
            return suite.cases
        from oloproof.gate.stopping import play_order

        return [case for unit in play_order(suite, stopping) for case in unit]

    @property
    def is_limited(self) -> bool:
        """Whether a planned trial may turn out to be unwanted."""
        return self.stops_early or self.settings.is_capped

    @property
    def stops_early(self) -> bool:
        # Cases that were played in the file's order are no random sample to stop on.
        in_file_order = self.earlier is not None and self.earlier.info.stopping is None
        return bool(self.policy and self.policy.stop_early) and not in_file_order

    @property
    def counts_regressions(self) -> bool:
        rules = self.policy.rules if self.policy else ()
        return any(rule.kind == "max_regressions" for rule in rules)

    @property
    def most_replays(self) -> int:
        """How often a case may be played again before it counts as a regression."""
        if self.settings.confirm is not None:
            return self.settings.confirm
        # A shard cannot know the policy that will gate the merge, so it prepares for any.
        return _DEFAULT_CONFIRM if self.counts_regressions or self.settings.shard else 0

    @property
    def may_replay(self) -> bool:
        return bool(self.most_replays or self.settings.shrink)
