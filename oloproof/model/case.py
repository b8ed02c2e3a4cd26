"""A case, what the application did with it, and what evaluators made of that."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from oloproof.model.calls import Reuse, Tape
from oloproof.model.codec import digest
from oloproof.model.conversation import Conversation, Turn


@attrs.frozen(kw_only=True)
class Recording:
    """What the application did with one case."""

    output: Any = None
    """What an `@system` returned. A session's output is its last reply: see `final_output`."""
    conversation: Conversation | None = None
    artifacts: dict[str, Any] = attrs.Factory(dict)
    error: str | None = None
    """Set where the case is missing. `conversation` then has the turns before the error."""
    traceback: str | None = None
    seconds: float | None = None
    version: str | None = None
    """The system's version."""
    state: Any = None
    """The end state of an `@system` that recorded no conversation to hold it."""
    timed_out: bool = False
    """Whether the timeout ended it. `seconds` then says how long it was waited for."""
    skipped: bool = False
    """Whether it is missing by no fault of the application's: a skip, or an offline run."""
    masked: bool = False
    """Whether any text was replaced, so that this is no longer what the application said."""

    @property
    def final_output(self) -> Any:
        """What evaluators and the `output` fixture get."""
        if self.output is not None or self.conversation is None:
            return self.output
        return self.conversation.turns[-1].reply if self.conversation.turns else {"answer": None}


@attrs.frozen(kw_only=True)
class Case:
    """One dataset row. Rows with one `id` and different `repeat` are trials of one case."""

    id: str
    input: Any
    expected: Any = None
    metadata: dict[str, Any] = attrs.Factory(dict)
    group_id: str | None = None
    repeat: int = 0
    recording: Recording | None = attrs.field(default=None, repr=False)
    """The answers that came with the row, which `recorded=True` scores."""
    copy_of: str | None = attrs.field(default=None, repr=False)
    """The least id of the played rows that have this very input and no `group_id`."""

    @property
    def script(self) -> list[str] | None:
        """The user's scripted turns, where the input has them."""
        turns = self.input.get("turns") if isinstance(self.input, dict) else None
        return turns if isinstance(turns, list) else None

    @property
    def key(self) -> tuple[str, int]:
        return self.id, self.repeat

    @property
    def cluster(self) -> tuple[bool, str]:
        """Equal for cases whose results go together, and so count as one piece of evidence."""
        if self.group_id is not None:
            return True, self.group_id
        return False, self.copy_of or self.id

    @property
    def content_digest(self) -> str:
        """Covers what is asked and expected, and not who answered what."""
        return digest([self.input, self.expected, self.metadata, self.group_id])


@attrs.frozen(kw_only=True)
class Subject:
    """What an evaluator sees. In turn scope, `output` is that turn's reply."""

    input: Any
    expected: Any = None
    metadata: Mapping[str, Any] = attrs.Factory(dict)
    output: Any = None
    conversation: Conversation | None = None
    turn: Turn | None = None
    _state: Any = None

    @property
    def state(self) -> Any:
        """The application's end state. If reading that failed, the evaluator's value is missing."""
        if self._state is None and self.conversation is not None:
            return self.conversation.state
        return self._state

    @property
    def reference(self) -> Any:
        """`expected`, or in turn scope this turn's entry of `expected["turns"]` if it has any."""
        entries = self.expected.get("turns") if isinstance(self.expected, dict) else None
        if self.turn is None or not isinstance(entries, list):
            return self.expected
        return entries[self.turn.index - 1] if self.turn.index <= len(entries) else None


class NotApplicable(enum.Enum):
    NOT_APPLICABLE = "NOT_APPLICABLE"


NOT_APPLICABLE = NotApplicable.NOT_APPLICABLE


@attrs.frozen
class Verdict:
    """An evaluator's answer (a bool, a score or a label), with its reasons."""

    value: bool | float | str | NotApplicable
    rationale: str = attrs.field(default="", kw_only=True)
    metadata: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)


@attrs.frozen(kw_only=True)
class Judgment:
    """A verdict as stored: checked, and tied to its criterion and turn. Or why there is none."""

    criterion: str
    turn: int | None = None
    passed: bool | None = None
    score: float | None = None
    label: str | None = None
    excluded: bool = False
    error: str | None = None
    """Set where the value is missing."""
    rationale: str = ""
    metadata: dict[str, Any] = attrs.Factory(dict)
    asserted: bool = False
    """Whether this is the value of a failed `assert`, which must never help a rule."""
    tape: Tape | None = attrs.field(default=None, repr=False, eq=False)
    """A judge's replies, where the run recorded them."""

    @property
    def word(self) -> str:
        """`pass`, `fail`, the label, the score, `not applicable` or `missing`."""
        if self.error is not None:
            return "missing"
        if self.excluded:
            return "not applicable"
        if self.passed is None:
            return self.label if self.label is not None else f"{self.score:g}"
        state = "pass" if self.passed else "fail"
        return state if self.label is None else f"{state} ({self.label})"


TrialKey = tuple[str, str, str, int]
"""Suite, system, case id and repeat."""


@attrs.frozen(kw_only=True)
class Trial:
    """One system's attempt at one case."""

    suite: str
    system: str
    case_id: str
    repeat: int = 0
    recording: Recording
    judgments: tuple[Judgment, ...] = ()
    node_id: str | None = None
    assistant: str | None = None
    """Only in a stored entry: the id under which its tools and instructions are stored."""
    tape: Tape | None = attrs.field(default=None, repr=False)
    """The conversation's model calls, where the run recorded them."""
    reuse: Reuse | None = None
    """Set where the run reused its baseline's replies."""

    @property
    def key(self) -> TrialKey:
        return self.suite, self.system, self.case_id, self.repeat

    @property
    def failed(self) -> bool:
        return any(judgment.passed is False for judgment in self.judgments)

    @property
    def missing(self) -> bool:
        """Whether the application or any evaluator left a value missing."""
        return self.recording.error is not None or any(j.error is not None for j in self.judgments)

    def judged(self, judgments: Iterable[Judgment]) -> Trial:
        """This trial with more judgments. Each replaces any for the same criterion and turn."""
        merged = {(j.criterion, j.turn): j for j in (*self.judgments, *judgments)}
        return attrs.evolve(self, judgments=tuple(merged.values()))
