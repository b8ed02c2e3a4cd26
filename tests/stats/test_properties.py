"""What must hold for any sample, and at the edges."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oloproof.stats import (
    Sample,
    approximate,
    betting,
    clopper_pearson,
    dirichlet,
    pass_power,
    tail_probability,
)

# Only numerical warnings count, since the collector may close an earlier test's socket here.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NOISE = 1e-9
levels = st.sampled_from([0.5, 0.8, 0.95, 0.999])
values = st.sampled_from([-1.0, 0.0, 1.0, None]) | st.floats(-1, 1)


def datasets(largest):
    return st.lists(st.lists(values, min_size=1, max_size=largest), min_size=1, max_size=30)


methods_and_data = st.tuples(st.just(dirichlet), datasets(5)) | st.tuples(
    st.sampled_from([dirichlet, betting]), datasets(1)
)


def sample_of(rows, value_range=(-1, 1)):
    """From each unit's values, where None is missing."""
    units = Counter(
        (*(sum(end if v is None else v for v in row) for end in value_range), len(row))
        for row in rows
    )
    return Sample(units=units, value_range=value_range, largest=max(map(len, rows), default=0))


def contains(outer, inner):
    return outer[0] <= inner[0] + NOISE and inner[1] <= outer[1] + NOISE


@given(methods_and_data, levels)
def test_the_interval_is_in_range_and_holds_the_mean(drawn, level):
    method, rows = drawn
    lower, upper = method(sample_of(rows), level)
    flat = [value for row in rows for value in row]
    assert -1 <= lower < upper <= 1
    assert contains(
        (lower, upper), [np.mean([e if v is None else v for v in flat]) for e in (-1, 1)]
    )


@given(methods_and_data, levels)
def test_swapping_the_systems_mirrors_the_interval_exactly(drawn, level):
    method, rows = drawn
    lower, upper = method(sample_of(rows), level)
    swapped = [[None if value is None else -value for value in row] for row in rows]
    assert method(sample_of(swapped), level) == (-upper, -lower)


@given(methods_and_data, st.randoms(use_true_random=False))
def test_order_changes_nothing(drawn, random):
    method, rows = drawn
    assert method(sample_of(random.sample(rows, len(rows))), 0.95) == method(sample_of(rows), 0.95)


@settings(max_examples=8)
@given(st.permutations([[1] * c + [0] * (n - c) for n in range(2, 7) for c in range(n + 1)]))
def test_order_does_not_reach_the_bootstrap(rows):
    found = approximate(sample_of(rows, (0, 1)), 0.95)
    assert found == approximate(sample_of(sorted(rows), (0, 1)), 0.95)
    assert contains(dirichlet(sample_of(rows, (0, 1)), 0.95), found)


@given(methods_and_data, levels, st.data())
def test_a_missing_value_never_narrows_the_interval(drawn, level, data):
    method, rows = drawn
    before = method(sample_of(rows), level)
    row = rows[data.draw(st.integers(0, len(rows) - 1))]
    row[data.draw(st.integers(0, len(row) - 1))] = None
    assert contains(method(sample_of(rows), level), before)


@pytest.mark.parametrize("units", [64, 65, 257, 3000])
@pytest.mark.parametrize(("method", "largest"), [(dirichlet, 1), (dirichlet, 6), (betting, 1)])
def test_nor_among_many_distinct_scores(method, largest, units):
    random = np.random.default_rng(units)
    rows = [random.uniform(-1, 1, random.integers(1, largest + 1)).tolist() for _ in range(units)]
    before = method(sample_of(rows), 0.95)
    # Losing the lowest values moves the lower bound least, so any slip would show there.
    for row in sorted(rows)[:3]:
        row[0] = None
        after = method(sample_of(rows), 0.95)
        assert contains(after, before)
        before = after


@given(methods_and_data)
def test_levels_nest(drawn):
    method, rows = drawn
    low, middle, high = (method(sample_of(rows), level) for level in (0.5, 0.95, 0.9999))
    assert contains(high, middle)
    assert contains(middle, low)


@given(datasets(5), levels, st.sampled_from([-2, -1, 0, 1, 2]) | st.floats(-1, 1))
def test_the_p_value_is_small_exactly_when_the_bound_excludes(rows, level, threshold):
    sample, tail = sample_of(rows), (1 - level) / 2
    lower, upper = dirichlet(sample, level)
    for side, bound, outward in ("lower", lower, -1), ("upper", upper, 1):
        assert tail_probability(sample, bound + outward * 1e-7, side) < tail
        assert tail_probability(sample, bound - outward * 1e-7, side) > tail
        if abs(threshold - bound) > NOISE or abs(bound) == 1:
            excluded = (threshold - bound) * outward > 0
            assert (tail_probability(sample, threshold, side) < tail) == excluded


@pytest.mark.parametrize("units", [{}, {(1, 1, 1): 0}, {(0, 0, 0): 3}, {(1, 5, 1): 7}])
def test_no_evidence_gives_the_whole_range(units):
    sample = Sample(units=units, value_range=(1, 5), largest=1)
    assert dirichlet(sample, 0.95) == betting(sample, 0.95) == (1, 5)
    assert approximate(sample, 0.95) is None
    assert tail_probability(sample, 1, "lower") == tail_probability(sample, 5, "upper") == 1


@pytest.mark.parametrize("units", [1, 30])
def test_values_at_an_end_give_that_end_whatever_their_sum_rounds_to(units):
    top, bottom = (sample_of([[0.1] * 10] * units, ends) for ends in [(-0.3, 0.1), (0.1, 0.7)])
    assert dirichlet(top, 0.95) == (pytest.approx(-0.3 + 0.4 * 0.025 ** (1 / units)), 0.1)
    assert dirichlet(bottom, 0.95)[0] == 0.1
    assert tail_probability(top, 0.1, "upper") == tail_probability(bottom, 0.1, "lower") == 1


def test_a_range_of_one_value():
    assert dirichlet(sample_of([[3], [3]], (3, 3)), 0.95) == (3, 3)


def test_a_level_beyond_the_arithmetic_errs_wide():
    assert clopper_pearson(20, 40, 1 - 1e-14) == (0, 1)


def test_a_larger_planned_unit_widens_and_a_smaller_one_cannot_narrow():
    units = {(2, 2, 3): 20}
    small, true, large = (
        dirichlet(Sample(units=units, value_range=(0, 1), largest=m), 0.95) for m in (1, 3, 9)
    )
    assert small == true
    assert large[0] < true[0] < true[1] < large[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dirichlet(sample_of([[math.nan]]), 0.95), "must be within"),
        (lambda: dirichlet(sample_of([[1.5]]), 0.95), "must be within"),
        (lambda: dirichlet(sample_of([[1]]), 95), "between 0 and 1; got 95"),
        (lambda: betting(sample_of([[1, 0]]), 0.95), "not clusters"),
        (lambda: clopper_pearson(3, 2, 0.95), "from 0 to 2; got 3"),
        (lambda: pass_power(2, 2, 3), "2 passes in 2 trials"),
    ],
)
def test_impossible_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
