"""What diagnosis finds: the causes of failures, and what a suite reaches and would notice."""

from __future__ import annotations

import enum

import attrs

from oloproof.model.case import TrialKey


class FailureKind(enum.StrEnum):
    FAILED = "failed"
    """An evaluator gave a fail."""
    CRASHED = "crashed"
    """The application raised or timed out, so the whole conversation is missing."""
    MISSING = "missing"
    """An evaluator gave no value or, with no criterion, the conversation was not played."""
    OUTSIDE = "outside"
    """A score, a label or a pairwise verdict is on the wrong side of a rule that did not pass."""


@attrs.frozen(kw_only=True)
class Concentration:
    """A metadata value in which a cause is more common than chance explains.

    The counts are of cases, and take the cause's failures on every turn together.
    """

    key: str
    value: str
    failing: int
    total: int
    failing_elsewhere: int
    total_elsewhere: int
    p_value: float
    """From Fisher's exact test on clusters, after Holm's correction."""


@attrs.frozen(kw_only=True)
class Divergence:
    """The first place in which a conversation differs from the baseline's."""

    turn: int | None
    part: str
    """`message`, `retrieval`, `tool calls`, `tool results`, `answer`, `output` or `end state`."""
    candidate: str
    baseline: str


@attrs.frozen(kw_only=True)
class FailureGroup:
    """The trials of one system that failed on one criterion and turn, for one cause."""

    suite: str
    system: str
    criterion: str | None
    """None where the whole conversation is missing."""
    turn: int | None
    cause: str
    """An exception's type and place, or a check's reason with its values taken out."""
    trials: tuple[TrialKey, ...]
    """The first is the example."""
    kind: FailureKind = FailureKind.FAILED
    reason: str = ""
    """The example's own error or rationale."""
    concentration: Concentration | None = None
    divergence: Divergence | None = None
    """Of the example, where it has a baseline."""

    @property
    def example(self) -> TrialKey:
        return self.trials[0]

    @property
    def case_ids(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(case_id for _, _, case_id, _ in self.trials))


# The rest is what a suite reached of the assistant, and what it would notice of a broken one.


@attrs.frozen(kw_only=True)
class ToolUse:
    """One tool, and what the run did with it."""

    name: str
    case_ids: tuple[str, ...]
    """The cases in which the assistant tried to call it, whatever came of that."""
    errors: int
    """How many of its calls ended in an error."""
    checked: bool
    """Whether any check names it."""


@attrs.frozen(kw_only=True)
class SourceUse:
    """One place in a prompt or a policy, and the rows that were generated from it."""

    source: str
    """A file and a line, as the rows' metadata has it."""
    quote: str
    case_ids: tuple[str, ...]
    played: int
    failed: int


@attrs.frozen(kw_only=True)
class Coverage:
    """What a run's cases reached."""

    by_tool: tuple[ToolUse, ...] = ()
    """Each tool that the assistant has or, where those are not known, each that was seen."""
    share: float | None = None
    """The share of the assistant's tools that were called. None unless all of them are known."""
    undescribed: tuple[str, ...] = ()
    """The suites in which the assistant's tools are not known."""
    strangers: tuple[str, ...] = ()
    """Tools that were called, although the assistant's list does not have them."""
    by_source: tuple[SourceUse, ...] = ()

    @property
    def never_called(self) -> list[str]:
        return [tool.name for tool in self.by_tool if not tool.case_ids]

    @property
    def unchecked(self) -> list[str]:
        return [tool.name for tool in self.by_tool if not tool.checked]


@attrs.frozen(kw_only=True)
class Mutation:
    """One way of spoiling conversations, and how often the checks noticed it."""

    kind: str
    tool: str | None = None
    """None where it is the answers that were spoiled."""
    tried: int = 0
    caught: int = 0
    arguments: tuple[str, ...] = ()
    """The arguments whose change went unnoticed."""
    case_id: str | None = None
    """One case in which it went unnoticed."""


@attrs.frozen(kw_only=True)
class Mutated:
    """What came of spoiling one system's conversations in one suite. A run stores it."""

    suite: str
    system: str
    shard: tuple[int, int] | None = None
    """Each shard has a record of its own, and those of a merged run are added up."""
    conversations: int = 0
    """How many had passed, and so could be spoiled."""
    mutations: tuple[Mutation, ...] = ()
    applied: tuple[str, ...] = ()
    """The checks that gave a verdict on some spoiled conversation."""
    failed: tuple[str, ...] = ()
    """The checks that were seen to fail, on a spoiled conversation or on a real one."""
    not_applied: dict[str, str] = attrs.Factory(dict)
    """Why each of the other checks took no part."""
    notes: tuple[str, ...] = ()

    @property
    def never_failed(self) -> list[str]:
        return [criterion for criterion in self.applied if criterion not in self.failed]
