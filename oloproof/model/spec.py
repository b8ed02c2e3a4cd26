"""An evaluator as data, and the words by which its verdicts speak to the gate."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from oloproof.model.case import Judgment
from oloproof.model.codec import digest

GLOBAL = "global "
"""Begins the name of each fingerprint part that covers a function or value of the project's."""
SAID_IN_TURN = "said_in_turn"
"""The key of a verdict's metadata that gives an earlier turn in which a sought text was said."""
UNREPORTED = (
    "no reply reported its tool calls, so one may have gone unseen; return "
    '{"answer": ..., "tool_calls": [...]}, with [] where there were none'
)
"""Why a check cannot say that a tool was not called."""


@attrs.frozen(kw_only=True)
class EvaluatorSpec:
    """An evaluator as data, so that a stored run can be gated with no plugin loaded."""

    criterion: str
    type_name: str
    scope: str = "case"
    score_range: tuple[float, float] | None = None
    labels: tuple[str, ...] = ()
    passing: tuple[str, ...] = ()
    """The labels that count as a pass."""
    is_judge: bool = False
    rubric: str = ""
    """What a person who labels the same transcripts must be told."""
    context: str = ""
    """Background that the judge and those people both see, such as the assistant's policy."""
    fingerprint: str
    parts: dict[str, str] = attrs.Factory(dict)
    """A digest of each part of the fingerprint (`rubric`, `model`), to name what changed."""
    transcript_only: bool = attrs.field(default=False, eq=False)
    """Whether it reads only what is stored, so that it can run after the session has closed."""
    tools: tuple[str, ...] = attrs.field(default=(), eq=False)
    """The tools that a check names, in its arguments or through the suite's rows."""
    skips_null_turns: bool = attrs.field(default=False, eq=False)
    """Whether it is known not to apply to a turn for which the row expects `null`."""

    @property
    def fingerprints(self) -> tuple[str, ...]:
        """The fingerprints under which this evaluator may have been stored.

        Releases before 0.3 did not cover the functions and values that an evaluator names. What
        they stored is compared on the parts that it has.
        """
        own = {name: part for name, part in self.parts.items() if not name.startswith(GLOBAL)}
        if own == self.parts:
            return (self.fingerprint,)
        return self.fingerprint, own["test body"] if self.type_name == BODY else digest(own)

    def matches(self, stored_fingerprint: str) -> bool:
        """Whether verdicts or a validation with that fingerprint hold for this evaluator."""
        return stored_fingerprint in self.fingerprints

    @property
    def is_pass_rate(self) -> bool:
        return self.score_range is None and (not self.labels or bool(self.passing))

    @property
    def metrics(self) -> dict[str, str | None]:
        """Each metric's name, with the label that it counts (None for a pass rate or score)."""
        own = {self.criterion: None} if self.is_pass_rate or self.score_range else {}
        return {**own, **{f"{self.criterion}.{label}": label for label in self.labels}}

    @property
    def deciding(self) -> tuple[str, ...]:
        """The metrics on which a judge is validated: its own, or else one for each label."""
        return (self.criterion,) if self.criterion in self.metrics else tuple(self.metrics)

    def value(self, judgment: Judgment, label: str | None = None) -> float | None:
        """What an observed judgment adds to one of the metrics; None if it was not observed."""
        if label is not None:
            return None if judgment.label is None else float(judgment.label == label)
        return judgment.score if judgment.passed is None else float(judgment.passed)


def changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The names of the fingerprint parts that differ."""
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))


BODY = "test_body"
"""The `type_name` of the evaluator that stands for a marked test's own asserts."""

PAIR = "pair"
"""The `scope` of a judge that compares two systems' conversations of one case."""
