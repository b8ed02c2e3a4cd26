"""What is kept of measuring a judge against people. It holds no transcript.

A `Validation` is the stored record of labels. `Trust` is what a policy concludes from it, on one
metric. `Agreement` is the report that `validate_judge` returns.
"""

from __future__ import annotations

import attrs

from oloproof.model.spec import EvaluatorSpec


@attrs.frozen
class Interval:
    """The two ends of a confidence interval."""

    lower: float
    upper: float


@attrs.frozen(kw_only=True)
class Rate:
    """A proportion measured against people's labels."""

    estimate: float | None
    interval: Interval


@attrs.frozen(kw_only=True)
class Trust:
    """How far a judge can be trusted on one metric."""

    metric: str
    fingerprint: str
    valid: bool
    problems: tuple[str, ...] = ()
    """Why it is not valid, in words: never validated, what changed, or the checks that failed."""
    n_labels: int = 0
    agreement: Rate | None = None
    pass_rate: Rate | None = None
    """The judge's passes among people's passes."""
    fail_rate: Rate | None = None
    """The judge's fails among people's fails."""
    bias: Rate | None = None
    kappa: float | None = None


@attrs.frozen(kw_only=True)
class Adjusted:
    """What people would have said, where a judge gave the values."""

    basis: str
    """`audited`, `bounded` or `corrected`."""
    estimate: float | None
    lower: float
    upper: float
    n_labels: int


@attrs.frozen(kw_only=True)
class Label:
    """A person's answer beside the judge's. Each is `pass`, `fail`, a label or a number."""

    item: str
    """A digest of what was judged, the same in every run that produced it."""
    conversation: str
    """A digest of the conversation, by which turns are clustered."""
    by: str
    judge: str
    """Empty where the judge gave no verdict on a kept transcript."""
    people: str
    where: str = attrs.field(default="", eq=False)
    """The run, case and turn. It stays in the store."""


@attrs.frozen(kw_only=True)
class LabelPattern:
    """How many conversations were judged and labelled just like this."""

    pairs: tuple[tuple[float, float], ...]
    """(judge, people) for each labelled value of one conversation, scaled to [0, 1]."""
    count: int


@attrs.frozen(kw_only=True)
class Draw:
    """One of a run's verdicts, drawn at random for people to label."""

    case: str
    """A digest of the case's id."""
    item: str
    judge: str


@attrs.frozen(kw_only=True)
class Look:
    """A size at which an audit is decided."""

    draws: int
    sample: int
    """The `--sample` that reaches so many draws, given the run and the system."""


@attrs.frozen(kw_only=True)
class Audit:
    """A blind sample drawn evenly from one system's verdicts in one run."""

    arm: str
    """A digest of the run's id, the suite and the system."""
    seed: int
    n_verdicts: int
    """How many there were to draw from. A resumed run may have more, which had no chance."""
    draws: tuple[Draw, ...]
    looks: tuple[Look, ...] = ()
    """The first size that was asked for, two, four and eight times that, and the whole run.

    An audit from before release 0.3 has none, and is decided at the size that it has.
    """


@attrs.frozen(kw_only=True)
class Validation:
    """Counts, not conclusions: each gate draws those at its own policy's levels."""

    criterion: str
    fingerprint: str
    parts: dict[str, str]
    validated_by: str
    validated_at: str
    labellers: tuple[str, ...]
    metrics: dict[str, tuple[LabelPattern, ...]]
    kappa: dict[str, float | None] = attrs.Factory(dict)
    """By metric. It decides nothing, and keeping it spares every gate the statsmodels import."""
    labels: tuple[Label, ...] = ()
    """What `metrics` counts, so that labels given in another checkout add up with these."""
    reading: tuple[Label, ...] = ()
    """Labels on the kept transcripts that a rubric is tuned on, which `metrics` leaves out."""
    audits: tuple[Audit, ...] = ()
    """Each ends at its last labelled item. It holds for any run that draws the same sample."""
    left_out: str = ""
    """Which kept transcripts the judge could not be measured on, as a sentence."""

    @property
    def is_counted(self) -> bool:
        """False for the label store's contents, which travel as a record that has no counts.

        Such labels speak for their own transcripts at once. They say how far the judge can be
        trusted elsewhere only when someone has validated it with them.
        """
        return bool(self.metrics)


@attrs.frozen(kw_only=True)
class Keeping:
    """What became of the labelled transcripts that `--keep` was asked to keep."""

    path: str
    n_transcripts: int
    n_new: int
    n_masked: int
    n_lost: int
    """Labelled items whose transcript is no longer stored."""


@attrs.frozen(kw_only=True)
class Agreement:
    """What validating a judge found."""

    judge: EvaluatorSpec
    valid: bool
    """Of the judge's pass rate or score. Where it has only labels, of all of them."""
    metrics: tuple[Trust, ...]
    classes: tuple[str, ...]
    table: tuple[tuple[int, ...], ...]
    """Counts by [people's class][judge's class]."""
    kappa: float | None
    disagreements: tuple[Label, ...]
    conflicts: int
    """Items that were given different answers, each counted at its worst for the judge."""
    more_labels: int | None
    """About how many more would validate it; None where more like these would not."""
    record: str = ""
    """The file to commit."""
    n_reading: int = 0
    """The kept transcripts that are for reading, and that this judge is not measured on."""
    withheld: int = 0
    """The disagreements on kept transcripts that are not for reading, and so are not listed."""
    kept: Keeping | None = None

    @property
    def n_labels(self) -> int:
        return sum(map(sum, self.table))


@attrs.frozen(kw_only=True)
class Draft:
    """A rubric that a model wrote, and how a judge with it did on labels that it never saw."""

    rubric: str
    borrowed: bool
    """Whether the criterion had no labels, and took the good-or-bad ones."""
    n_reading: int
    n_shown: int
    """How many of the transcripts for reading the model was given."""
    record: Validation
    new: Agreement
    old: Agreement | None
    """The earlier rubric under the same model, if there was one."""
    files: dict[str, str] = attrs.Factory(dict)
    """Where the `rubric`, the `previous` one, the `labels` and the `validation` were written."""
