"""What a rule asks of an interval."""

from __future__ import annotations

from oloproof.gate.policy import Rule
from oloproof.gate.values import Series
from oloproof.model.result import State
from oloproof.model.validation import Trust
from oloproof.model.words import count

Bounds = tuple[float, float]

_REASONS = {
    "min": (
        "lower_bound_meets_minimum",
        "upper_bound_below_minimum",
        "interval_overlaps_threshold",
    ),
    "max": (
        "upper_bound_meets_maximum",
        "lower_bound_above_maximum",
        "interval_overlaps_threshold",
    ),
    "superiority": ("difference_above_zero", "difference_below_zero", "interval_overlaps_zero"),
    "non_inferiority": (
        "lower_bound_above_margin",
        "upper_bound_below_margin",
        "interval_overlaps_margin",
    ),
    "equivalence": (
        "interval_within_margins",
        "interval_outside_margins",
        "interval_overlaps_margins",
    ),
}


def window(rule: Rule, margin_factor: float = 1.0) -> tuple[float | None, float | None]:
    """The least and the most that the interval may hold."""
    margin = rule.limit * margin_factor
    match rule.kind:
        case "min":
            return rule.limit, None
        case "max":
            return None, rule.limit
        case "equivalence":
            return -margin, margin
        case "superiority" | "non_inferiority":
            return (None, margin) if rule.lower_is_better else (0 - margin, None)
    return None, None


def verdict(rule: Rule, bounds: Bounds, margin_factor: float = 1.0) -> tuple[State, str]:
    (lower, upper), (least, most) = bounds, window(rule, margin_factor)
    passed, failed, undecided = _REASONS[rule.kind]
    if rule.kind == "superiority":  # A tie is not better.
        lower, upper = (-upper, -lower) if rule.lower_is_better else bounds
        inside, outside = lower > 0, upper <= 0
    else:
        inside = (least is None or lower >= least) and (most is None or upper <= most)
        outside = (least is not None and upper < least) or (most is not None and lower > most)
    if inside:
        return State.PASS, passed
    return (State.FAIL, failed) if outside else (State.INSUFFICIENT_EVIDENCE, undecided)


def survives_judge_error(rule: Rule, series: Series, bounds: Bounds, trust: Trust) -> bool:
    """Whether the rule still passes with the judge as wrong as its validation allows."""
    if not trust.valid or trust.pass_rate is None or trust.fail_rate is None:
        return False
    passes, fails = trust.pass_rate.interval.lower, trust.fail_rate.interval.lower
    passes **= series.power or 1  # All j passes must be seen; one seen fail is enough.
    if rule.compares:
        return verdict(rule, bounds, max(passes + fails - 1, 0))[0] is State.PASS
    low, high = series.value_range
    widened = high - (high - bounds[0]) / fails, low + (bounds[1] - low) / passes
    return verdict(rule, widened)[0] is State.PASS


def requirement(rule: Rule) -> str:
    way = " (lower is better)" if rule.lower_is_better else ""
    return {
        "min": f"at least {rule.limit:g}",
        "max": f"at most {rule.limit:g}",
        "max_failures": f"at most {count(int(rule.limit), 'failure')}",
        "superiority": f"better than the baseline{way}",
        "non_inferiority": f"no more than {rule.limit:g} worse than the baseline{way}",
        "equivalence": f"within {rule.limit:g} of the baseline",
        "review": "reviewed by a person",
    }[rule.kind]
