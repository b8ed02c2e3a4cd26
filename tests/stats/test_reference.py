"""Known values, and oracles that share no code with the package."""

import itertools
import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint

from oloproof.stats import (
    Sample,
    Stratum,
    approximate,
    betting,
    chance_of_so_many_failures,
    clopper_pearson,
    dirichlet,
    kappa,
    pass_power,
    tail_probability,
    units_needed,
)

# Only numerical warnings count, since the collector may close an earlier test's socket here.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def clusters(totals, sizes, value_range=(0, 1)):
    units = Counter(zip(totals, totals, sizes, strict=True))
    return Sample(units=units, value_range=value_range, largest=max(sizes))


def scores(values, value_range=(0, 1)):
    return clusters(values, [1] * len(values), value_range)


def pairs(total, better, worse):
    return scores([1] * better + [-1] * worse + [0] * (total - better - worse), (-1, 1))


def rounded(interval, digits=4):
    return tuple(round(end, digits) for end in interval)


TURNS = clusters([1] * 24 + [2] * 12, [2] * 36)
NEARLY_ALL = clusters([1] + [2] * 35, [2] * 36)
THREE_MISSING = Sample(
    units={(1, 1, 1): 33, (0, 0, 1): 4, (0, 1, 1): 3}, value_range=(0, 1), largest=1
)


@pytest.mark.parametrize(
    ("method", "sample", "expected"),
    [
        (dirichlet, scores([1] * 36 + [0] * 4), (0.7634, 0.9721)),
        (dirichlet, scores([1] * 16 + [0] * 24), (0.2486, 0.5667)),
        (dirichlet, THREE_MISSING, (0.6722, 0.9721)),
        (dirichlet, scores([0.1, 0.4, 0.5, 0.5, 0.7, 0.9, 0.9, 1, 1, 1]), (0.4267, 0.8760)),
        (dirichlet, pairs(40, 0, 0), (-0.0881, 0.0881)),
        (betting, pairs(40, 0, 0), (-0.1267, 0.1267)),
        (dirichlet, pairs(40, 24, 0), (0.3892, 0.7514)),
        (betting, pairs(40, 24, 0), (0.3370, 0.8169)),
        (dirichlet, pairs(200, 30, 10), (0.0344, 0.1663)),
        (betting, pairs(200, 30, 10), (0.0054, 0.2030)),
        (dirichlet, TURNS, (0.5694, 0.7549)),
        (dirichlet, NEARLY_ALL, (0.8855, 0.9996)),
        (dirichlet, clusters([1] * 24 + [0] * 12, [2] * 36, (-1, 1)), (0.1828, 0.4306)),
        (dirichlet, clusters([1, 2, 3, 0, 5, 4, 2, 6], [2, 2, 4, 1, 5, 6, 3, 6]), (0.3710, 0.9354)),
    ],
)
def test_reference_values(method, sample, expected):
    assert rounded(method(sample, 0.95)) == expected


def test_reference_value_at_99_percent():
    assert rounded(clopper_pearson(36, 40, 0.99)) == (0.7174, 0.9827)


def test_taubench_gives_its_published_pass_powers(shared_data):
    passes = Counter()
    for row in json.loads((shared_data / "taubench/gpt-4o-airline.json").read_bytes()):
        passes[row["task_id"]] += row["reward"] == 1
    powers = [[pass_power(c, 4, j) for c in passes.values()] for j in (1, 2, 3, 4)]
    assert rounded([sum(values) / 50 for values in powers], 3) == (0.420, 0.273, 0.220, 0.200)
    assert rounded(dirichlet(scores(powers[0]), 0.95)) == (0.3152, 0.5345)
    assert rounded(dirichlet(scores(powers[3]), 0.95)) == (0.1003, 0.3372)


def test_conture_turns_clustered_by_dialogue(shared_data):
    dialogues = [d["turns"] for d in json.loads((shared_data / "conture/data.json").read_bytes())]
    totals = [sum(turn["overall impression"] == 2 for turn in turns) for turns in dialogues]
    sizes = [len(turns) for turns in dialogues]
    assert round(sum(totals) / sum(sizes), 4) == 0.4700
    assert rounded(dirichlet(clusters(totals, sizes), 0.95)) == (0.4170, 0.5238)


@pytest.mark.parametrize("trials", [1, 2, 7, 40, 1000, 100_000])
@pytest.mark.parametrize("level", [0.5, 0.95, 0.999])
def test_pass_rates_match_statsmodels(trials, level):
    for passes in {0, 1, trials // 3, trials - 1, trials}:
        expected = proportion_confint(passes, trials, 1 - level, method="beta")
        assert clopper_pearson(passes, trials, level) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("units", "largest"), [(6, 1), (12, 7), (300, 5)])
def test_the_bound_is_a_quantile_of_randomly_weighted_means(units, largest):
    random = np.random.default_rng(units)
    sizes = random.integers(1, largest + 1, units)
    totals = sizes * (1 + 4 * random.beta(2, 0.7, units))
    lower, upper = dirichlet(clusters(totals.tolist(), sizes.tolist(), (1, 5)), 0.8)
    weights, worst = random.exponential(size=(40_000, units + 1)), sizes.max()

    def means(end):
        return weights @ np.append(totals, end * worst) / (weights @ np.append(sizes, worst))

    assert (means(1) < lower).mean() == pytest.approx(0.1, abs=0.005)
    assert (means(5) > upper).mean() == pytest.approx(0.1, abs=0.005)


@pytest.mark.parametrize(
    ("units", "passes"), [(100, 50), (2000, 1), (100_000, 1), (100_000, 70_000)]
)
def test_many_distinct_scores_lose_no_accuracy(units, passes):
    jitter = np.random.default_rng(0).random(units) * 1e-9
    values = np.abs((np.arange(units) < passes) - jitter).tolist()
    expected = proportion_confint(passes, units, method="beta")
    assert dirichlet(scores(values), 0.95) == pytest.approx(expected, abs=2e-9)


@pytest.mark.parametrize("ties", [0, 25])
def test_superiority_is_the_exact_mcnemar_test(ties):
    for worse in range(5):
        for better in range(worse + 1, 16):
            sample = pairs(better + worse + ties, better, worse)
            one_sided = mcnemar([[ties, better], [worse, 0]], exact=True).pvalue / 2
            assert tail_probability(sample, 0, "lower") == pytest.approx(one_sided, abs=1e-9)
            assert (dirichlet(sample, 0.95)[0] > 0) == (one_sided < 0.025)


def test_betting_on_scores_is_just_outside_its_definition():
    values = np.random.default_rng(1).beta(5, 2, 500)
    lower, upper = betting(scores(values.tolist()), 0.95)
    for y, mean in (values, lower), (1 - values, 1 - upper):
        wealth = np.mean([np.prod(1 - f + f * y / mean) for f in np.arange(1, 21) / 21])
        assert 40 <= wealth < 40.001


def test_approximate_takes_the_tighter_bound_on_each_side():
    assert rounded(approximate(TURNS, 0.95), 3) == (0.588, 0.749)
    assert approximate(NEARLY_ALL, 0.95)[0] == dirichlet(NEARLY_ALL, 0.95)[0]
    assert approximate(TURNS, 0.99999) == dirichlet(TURNS, 0.99999)


def test_approximate_matches_a_plain_bootstrap_on_unequal_clusters():
    random = np.random.default_rng(2)
    sizes = random.integers(1, 9, 30)
    totals = random.binomial(sizes, 0.7)

    def mean_and_error(s, n):
        mean = s.sum(1) / n.sum(1)
        return mean, np.sqrt(30 / 29 * ((s - mean[:, None] * n) ** 2).sum(1)) / n.sum(1)

    drawn = random.integers(30, size=(50_000, 30))
    mean, error = mean_and_error(totals[None], sizes[None])
    means, errors = mean_and_error(totals[drawn], sizes[drawn])
    expected = mean - error * np.quantile((means - mean) / errors, [0.975, 0.025])
    found = approximate(clusters(totals.tolist(), sizes.tolist()), 0.95)
    assert found == pytest.approx(expected, abs=0.004)


@pytest.mark.parametrize(
    "sample",
    [
        clusters([1] * 10 + [2] * 9, [2] * 19),
        clusters([1] * 15 + [2] * 15, [3] * 15 + [6] * 15),
        Sample(units={**TURNS.units, (1, 2, 2): 1}, value_range=(0, 1), largest=2),
        clusters(range(2001), [2001] * 2001),
    ],
    ids=["19 clusters", "one rate", "a missing value", "too many kinds"],
)
def test_approximate_declines(sample):
    assert approximate(sample, 0.95) is None


@pytest.mark.parametrize(("method", "needed"), [(dirichlet, 72), (betting, 107)])
def test_pairs_needed_where_none_differ(method, needed):
    def settled(sample):
        return method(sample, 0.95)[0] >= -0.05

    assert units_needed(pairs(40, 0, 0), settled) == needed
    assert settled(pairs(needed, 0, 0))
    assert not settled(pairs(needed - 1, 0, 0))
    assert units_needed(pairs(40, 0, 0), settled, limit=needed) == needed
    assert units_needed(pairs(40, 0, 0), settled, limit=needed - 1) is None


def test_units_needed_keeps_the_proportions_and_asks_few_times():
    asked = []

    def settled(sample):
        asked.append(sample)
        return sample.units[2, 2, 2] >= 100_000

    assert units_needed(TURNS, settled) == 300_000
    assert len(asked) < 35


def test_units_needed_at_the_edges():
    assert units_needed(TURNS, lambda _: True) == 37
    assert units_needed(TURNS, lambda sample: dirichlet(sample, 0.95)[0] >= 2 / 3) is None
    assert units_needed(Sample(units={}, value_range=(0, 1), largest=1), lambda _: True) is None


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ([[20, 5], [10, 15]], (0.7 - 0.5) / (1 - 0.5)),
        ([[5, 0], [0, 5]], 1),
        ([[0, 5], [0, 0]], 0),
        ([[35, 5], [0, 0]], 0),
        ([[0, 5], [5, 0]], -1),
        ([[40, 0], [0, 0]], None),
        ([[0, 0], [0, 0]], None),
        ([], None),
    ],
)
def test_kappa(table, expected):
    assert kappa(table) == pytest.approx(expected)


def test_intervals_import_neither_statsmodels_nor_scipy():
    code = (
        "import sys, oloproof.stats as s; s.clopper_pearson(1, 2, 0.95);"
        "assert not {'statsmodels', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("seed", range(8))
def test_the_chance_of_a_broad_drop_is_that_of_every_way_to_deal_the_failures(seed):
    random = np.random.default_rng(seed)
    strata = [Stratum(*map(int, random.integers(0, 3, 4))) for _ in range(3)]
    totals = np.zeros(1)
    for old_passes, old_failures, new_passes, new_failures in strata:
        trials = [1] * (old_failures + new_failures) + [0] * (old_passes + new_passes)
        dealt = itertools.combinations(trials, new_passes + new_failures)
        totals = np.add.outer(totals, [sum(hand) for hand in dealt]).ravel()
    expected = (totals >= sum(stratum.new_failures for stratum in strata)).mean()
    assert chance_of_so_many_failures(strata) == pytest.approx(expected)


@pytest.mark.parametrize("losses", [0, 1500, 1570, 3000])
def test_with_one_trial_a_side_the_broad_drop_is_the_sign_test(losses):
    from scipy.stats import binom

    strata = [Stratum(1, 0, 0, 1)] * losses + [Stratum(0, 1, 1, 0)] * (3000 - losses)
    expected = binom.sf(losses - 1, 3000, 0.5)
    assert chance_of_so_many_failures(strata) == pytest.approx(expected, abs=1e-12)
