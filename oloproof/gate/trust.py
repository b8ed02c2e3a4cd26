"""How far a judge agrees with people, and whether that is enough for it to decide."""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Callable, Iterable

import attrs

from oloproof import stats
from oloproof.gate.policy import Policy
from oloproof.model.interval import Interval
from oloproof.model.spec import EvaluatorSpec, changed_parts
from oloproof.model.validation import LabelPattern, Rate, Trust, Validation
from oloproof.model.words import some

MIN_PER_CLASS = 5
_MOST_LABELS = 20_000


@attrs.frozen
class Evidence:
    """People's labels on one metric of one judge."""

    metric: str
    fingerprint: str
    patterns: tuple[LabelPattern, ...] = ()
    absence: str = "it has not been validated"
    """Why there are none."""
    kappa: float | None = None

    @property
    def n_labels(self) -> int:
        return sum(len(pattern.pairs) * pattern.count for pattern in self.patterns)

    def table(self) -> list[list[int]]:
        """Counts by [people passed][judge passed]. A score passes from the middle of its range."""
        table = [[0, 0], [0, 0]]
        for pattern in self.patterns:
            for judge, people in pattern.pairs:
                table[people >= 0.5][judge >= 0.5] += pattern.count
        return table

    def trust(self, policy: Policy, scale: float = 1.0) -> Trust:
        """With `scale`, what that many times as many labels like these would show."""
        if not self.patterns:
            return Trust(
                metric=self.metric,
                fingerprint=self.fingerprint,
                valid=False,
                problems=(self.absence,),
            )

        def rate(share: Callable[[float, float], tuple[float, float]], low: float = 0.0) -> Rate:
            return _rate(self.patterns, share, low, policy.confidence_level, scale)

        agreement = rate(lambda j, p: ((j >= 0.5) == (p >= 0.5), 1))
        bias = rate(lambda j, p: (j - p, 1), low=-1.0)
        # For scores, a class rate is the share of people's credit, or blame, that the judge also
        # gives. On zeros and ones that is the usual rate, and it bounds a judged mean the same way.
        passes = rate(lambda j, p: (min(j, p), p))
        fails = rate(lambda j, p: (1 - max(j, p), 1 - p))
        sides = [
            rate(lambda j, p: (min(j, p) >= 0.5, p >= 0.5)),
            rate(lambda j, p: (max(j, p) < 0.5, p < 0.5)),
        ]
        separation = min(sum(r.interval.lower for r in pair) for pair in (sides, (passes, fails)))
        failed, passed = (sum(row) * scale for row in self.table())
        least, most = policy.minimum_evaluator_agreement, policy.maximum_evaluator_bias
        checks = {
            f"its agreement with people may be as low as {agreement.interval.lower:.3f}, "
            f"under {least:g}": agreement.interval.lower >= least,
            f"its bias may be from {bias.interval.lower:+.3f} to {bias.interval.upper:+.3f}, "
            f"beyond {most:g}": -most <= bias.interval.lower and bias.interval.upper <= most,
            f"people passed {passed:.0f} and failed {failed:.0f}, and {MIN_PER_CLASS} of each "
            "are needed": min(passed, failed) >= MIN_PER_CLASS,
            "it is not shown to tell passes from fails: its two class rates' lower bounds sum to "
            f"{separation:.3f}, not over 1": separation > 1,
        }
        problems = tuple(problem for problem, met in checks.items() if not met)
        return Trust(
            metric=self.metric,
            fingerprint=self.fingerprint,
            valid=not problems,
            problems=problems,
            n_labels=self.n_labels,
            agreement=agreement,
            pass_rate=passes,
            fail_rate=fails,
            bias=bias,
            kappa=self.kappa,
        )

    def more_labels(self, policy: Policy, enough: Callable[[Trust], bool]) -> int | None:
        """About how many more labels like these would be enough; None if no number would."""
        now = self.n_labels

        def suffices(total: int) -> bool:
            return enough(self.trust(policy, total / now))

        if not now or not suffices(max(_MOST_LABELS, 2 * now)):
            return None
        totals = range(max(_MOST_LABELS, 2 * now))
        return bisect.bisect_left(totals, True, lo=now + 1, key=suffices) - now


def _rate(
    patterns: Iterable[LabelPattern],
    share: Callable[[float, float], tuple[float, float]],
    low: float,
    level: float,
    scale: float,
) -> Rate:
    """A ratio of sums, clustered by conversation. `share` gives one label's part and whole."""
    units: dict[tuple[float, float, float], float] = collections.defaultdict(float)
    for pattern in patterns:
        part, whole = map(math.fsum, zip(*(share(*pair) for pair in pattern.pairs), strict=True))
        if whole > 0:
            units[part, part, whole] += pattern.count * scale
    largest = max(len(pattern.pairs) for pattern in patterns)
    sample = stats.Sample(units=units, value_range=(low, 1.0), largest=largest)  # type: ignore[arg-type]
    whole = sum(size * count for (_, _, size), count in units.items())
    part = sum(total * count for (total, _, _), count in units.items())
    return Rate(
        estimate=part / whole if whole else None, interval=Interval(*stats.dirichlet(sample, level))
    )


def evidence_for(spec: EvaluatorSpec, metric: str, validations: Iterable[Validation]) -> Evidence:
    """The labels that hold for exactly this judge, or why there are none."""
    records = sorted(
        (record for record in validations if record.criterion == spec.criterion),
        key=lambda record: (record.fingerprint == spec.fingerprint, record.validated_at),
    )
    none = Evidence(metric, spec.fingerprint)
    if not records:
        return none
    record = records[-1]
    if record.fingerprint != spec.fingerprint:
        changed = some(changed_parts(record.parts, spec.parts))
        return attrs.evolve(none, absence=f"its {changed} changed after it was validated")
    return attrs.evolve(
        none,
        patterns=record.metrics.get(metric, ()),
        kappa=record.kappa.get(metric),
        absence=f'its validation has no labels for "{metric}"',
    )
