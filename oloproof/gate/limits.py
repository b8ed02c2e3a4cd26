"""What a rule asks of an interval."""

from __future__ import annotations

from oloproof.gate.policy import Rule
from oloproof.metrics.measure import Bounds
from oloproof.model.result import State
from oloproof.model.words import count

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


def window(rule: Rule) -> tuple[float | None, float | None]:
    """The least and the most that the interval may hold."""
    margin = rule.limit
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


def verdict(rule: Rule, bounds: Bounds) -> tuple[State, str]:
    lower, upper = bounds
    least, most = window(rule)
    passed, failed, undecided = _REASONS[rule.kind]
    if rule.kind == "superiority":  # A tie is not better.
        lower, upper = (-upper, -lower) if rule.lower_is_better else bounds
        inside = lower > 0
        outside = upper <= 0
    else:
        inside = (least is None or lower >= least) and (most is None or upper <= most)
        outside = (least is not None and upper < least) or (most is not None and lower > most)
    if inside:
        return State.PASS, passed
    return (State.FAIL, failed) if outside else (State.INSUFFICIENT_EVIDENCE, undecided)


def requirement(rule: Rule) -> str:
    way = " (lower is better)" if rule.lower_is_better else ""
    return {
        "min": f"at least {rule.limit:g}",
        "max": f"at most {rule.limit:g}",
        "max_failures": f"at most {count(int(rule.limit), 'failure')}",
        "max_regressions": f"at most {count(int(rule.limit), 'regression')}",
        "superiority": f"better than the baseline{way}",
        "non_inferiority": f"no more than {rule.limit:g} worse than the baseline{way}",
        "equivalence": f"within {rule.limit:g} of the baseline",
        "review": "reviewed by a person",
    }[rule.kind]
