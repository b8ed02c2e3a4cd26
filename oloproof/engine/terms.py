"""What is asked of a run: its settings, its policy, and the run that it goes on from."""

from __future__ import annotations

import os
from collections.abc import Sequence

import attrs

from oloproof.engine.settings import Settings
from oloproof.gate.policy import Policy
from oloproof.model.case import Case
from oloproof.model.errors import SetupError
from oloproof.model.run import Run, Stopping, Suite

_DEFAULT_CONFIRM = 4


@attrs.frozen(kw_only=True)
class Terms:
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
        return bool(self.policy and self.policy.stop_early) and not (
            self.settings.shard or in_file_order
        )

    @property
    def counts_regressions(self) -> bool:
        rules = self.policy.rules if self.policy else ()
        return any(rule.kind == "max_regressions" for rule in rules)

    @property
    def most_replays(self) -> int:
        """How often a case may be played again before it counts as a regression."""
        if self.settings.confirm is not None:
            return self.settings.confirm
        return _DEFAULT_CONFIRM if self.counts_regressions else 0

    @property
    def may_replay(self) -> bool:
        return bool(self.most_replays or self.settings.shrink)
