"""What a run keeps besides its planned trials."""

from __future__ import annotations

import attrs

from oloproof.model.case import Case, Judgment, Recording, Trial, TrialKey


@attrs.frozen
class Fault:
    """An ordinary failure, which no metric accounts for. It stays with the run."""

    text: str
    test: str | None = None
    """The id of an ordinary test. Running that test again settles the fault anew."""
    key: TrialKey | None = None
    """The trial in whose teardown, or in a replay of which, it happened."""


@attrs.frozen(kw_only=True)
class Replay:
    """A case played again, to tell a regression from a flaky case. It enters no metric."""

    trial: Trial
    number: int | None = None
    """Tells it from the trial's other replays. Those that release 0.2.0 stored have none."""
    shorter_script: str | None = None
    """Set where shrinking played it: the digest of the case as it was cut. It decides nothing."""

    @property
    def key(self) -> TrialKey:
        return self.trial.key


@attrs.frozen(kw_only=True)
class Preference:
    """A pairwise judge's verdict on a candidate's trial and the baseline's."""

    key: TrialKey
    against: Recording
    """The baseline's conversation. The verdict says nothing about any other."""
    judgment: Judgment
    """Its score is +1 where the candidate won, -1 or 0. Its metadata has `order_mattered`."""


@attrs.frozen(kw_only=True)
class Reevaluation:
    """A stored baseline's trial, evaluated by this run's evaluators against this run's row."""

    key: TrialKey
    """This run's suite and system, and the baseline's case id and repeat."""
    baseline_run: str
    baseline_system: str
    judgments: tuple[Judgment, ...]


@attrs.frozen(kw_only=True)
class Shrunk:
    """The shortest script found that fails as a case did."""

    key: TrialKey
    criterion: str | None
    """None where the application itself failed."""
    case: Case
    """The case with the shorter script, and the references of the turns that are left."""
    turn_numbers: tuple[int, ...]
    """Where those turns stood in the original script, from 1."""
    plays: int
    note: str = ""
    seen_to_pass: bool = False
    """Whether any system passed this script. If none did, it may ask for the impossible."""
