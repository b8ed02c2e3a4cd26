"""How often each interval misses, how often a judged rule decides, and whether its advice works.

    python benchmarks/coverage.py [--quick] [--part intervals|passes|limits|advice|growing]

Prints the Markdown tables of docs/statistics.md (the first part) and of judged_rules.md (the
others). Seeded, on one core.
"""

import argparse
import bisect
import functools
import math
import os
import time
import timeit
from collections import Counter

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Read when numpy is first imported.

import judged_rules
import numpy as np
from scipy import stats

from oloproof.stats import Sample, approximate, betting, dirichlet

LEVEL = 0.95


def table(title, header, rows):
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def sample_of(totals, sizes, value_range=(0, 1)):
    units = Counter(zip(totals.tolist(), totals.tolist(), sizes.tolist(), strict=True))
    # As in a real run, the largest cluster is the largest that this dataset happens to have.
    return Sample(units=units, value_range=value_range, largest=int(sizes.max()))


@functools.cache
def paired(method, pairs, better, worse):
    units = {(1, 1, 1): better, (-1, -1, 1): worse, (0, 0, 1): pairs - better - worse}
    return method(Sample(units=units, value_range=(-1, 1), largest=1), LEVEL)


def worst_paired_misses(method, pairs, steps):
    """The highest exact chance of a miss on each side, over a grid of true distributions."""
    outcomes = [(b, w, pairs - b - w) for b in range(pairs + 1) for w in range(pairs + 1 - b)]
    lower, upper = np.array([paired(method, pairs, b, w) for b, w, _ in outcomes]).T
    outcomes, misses = np.array(outcomes), []
    orderings = np.array([float(math.comb(pairs, b) * math.comb(w + s, w)) for b, w, s in outcomes])
    for better in range(steps + 1):
        for worse in range(steps + 1 - better):
            shares = np.array([better, worse, steps - better - worse]) / steps
            chances, truth = orderings * (shares**outcomes).prod(1), (better - worse) / steps
            misses.append((chances[lower > truth].sum(), chances[upper < truth].sum()))
    return "{:.4f} / {:.4f}".format(*np.max(misses, axis=0))


def power(method, pairs, better, worse, limit):
    """The chance that the lower bound clears `limit`, summed over all but the rarest outcomes."""
    total, needed = 0.0, 0
    fewest, most = stats.binom.interval(1 - 1e-4, pairs, worse)
    for lost in range(max(0, int(fewest)), int(most) + 1):

        def clears(won, lost=lost):
            return paired(method, pairs, won, lost)[0] > limit

        if not total:
            needed = bisect.bisect_left(range(pairs - lost + 1), True, key=clears)
        while needed <= pairs - lost and not clears(needed):  # More losses never need fewer wins.
            needed += 1
        enough = stats.binom.sf(needed - 1, pairs - lost, better / (1 - worse))
        total += stats.binom.pmf(lost, pairs, worse) * enough
    return total


def pairs_needed(method, *truth):
    """Where power crosses 80%. Counts are whole, so it can dip again just after."""

    def enough(pairs):
        return power(method, pairs, *truth) >= 0.8

    pairs = 16
    while not enough(pairs):
        pairs *= 2
    return bisect.bisect_left(range(pairs), True, lo=pairs // 2, key=enough)


def cluster_t(sample, level):
    """The textbook cluster-robust t interval, for contrast."""
    totals, _, sizes = np.array(list(Counter(sample.units).elements())).T
    clusters, mean = len(sizes), totals.sum() / sizes.sum()
    error = (
        math.sqrt(clusters / (clusters - 1) * ((totals - mean * sizes) ** 2).sum()) / sizes.sum()
    )
    reach = t_quantile(clusters - 1, level) * error
    return mean - reach, mean + reach


@functools.cache
def t_quantile(freedom, level):
    return stats.t.ppf((1 + level) / 2, freedom)


def clustered(clusters, *kinds):
    """Clusters of the given kinds: (share, possible sizes, chance that a turn passes)."""
    rows = [(share / len(sizes), size, rate) for share, sizes, rate in kinds for size in sizes]
    shares, sizes, rates = map(np.array, zip(*rows, strict=True))

    def draw(random):
        kind = random.choice(len(rows), clusters, p=shares)
        return sample_of(random.binomial(sizes[kind], rates[kind]), sizes[kind])

    return draw, (shares * sizes) @ rates / (shares @ sizes), (dirichlet, approximate, cluster_t)


def clustered_pairs(random):
    """40 conversations: 30% gain on half their turns, 5% lose every turn."""
    sizes, kind = random.integers(2, 9, 40), random.choice(3, 40, p=[0.3, 0.05, 0.65])
    return sample_of(
        random.binomial(sizes, 0.5) * (kind == 0) - sizes * (kind == 1), sizes, (-1, 1)
    )


def skewed_scores(random):
    return sample_of(random.beta(2, 0.2, 30), np.ones(30, int))


TURNS = range(2, 9)
UNCLUSTERED = dirichlet, betting, cluster_t
SCENARIOS = {
    "100 cases, 97% pass": (*clustered(100, (1, [1], 0.97))[:2], UNCLUSTERED),
    "30 scores from Beta(2, 0.2)": (skewed_scores, 2 / 2.2, UNCLUSTERED),
    "36 clusters of 2, turns independent": clustered(36, (1, [2], 2 / 3)),
    "40 clusters of 4; half pass 90%, half 50%": clustered(40, (0.5, [4], 0.9), (0.5, [4], 0.5)),
    "30 clusters; 2 to 4 turns pass 90%, 5 to 8 pass 60%": clustered(
        30, (0.6, range(2, 5), 0.9), (0.4, range(5, 9), 0.6)
    ),
    "30 clusters of 2 to 8, 99% pass": clustered(30, (1, TURNS, 0.99)),
    "20 clusters of 8; 8% fail wholly, the rest pass 90%": clustered(
        20, (0.08, [8], 0), (0.92, [8], 0.9)
    ),
    "30 clusters of 2 to 8; 5% fail wholly, the rest pass 95%": clustered(
        30, (0.05, TURNS, 0), (0.95, TURNS, 0.95)
    ),
    "40 clusters of 2 to 8 pairs; 30% gain, 5% lose wholly": (
        clustered_pairs,
        0.3 * 0.5 - 0.05,
        (dirichlet, cluster_t),
    ),
    "Assumption broken: 30 clusters of 2 pass 90%, but 2% have 40 turns and fail": clustered(
        30, (0.02, [40], 0), (0.98, [2], 0.9)
    ),
}
METHODS = dirichlet, betting, approximate, cluster_t


def simulate(draws):
    for seed, (name, (draw, truth, methods)) in enumerate(SCENARIOS.items()):
        random, known, intervals = np.random.default_rng(seed), {}, []
        for _ in range(draws):
            sample = draw(random)
            key = frozenset(sample.units.items())
            if key not in known:
                known[key] = [m(sample, LEVEL) or dirichlet(sample, LEVEL) for m in methods]
            intervals.append(known[key])
        cells = {
            method: f"{(lower > truth).mean():.3f} / {(upper < truth).mean():.3f} "
            f"({(upper - lower).mean():.2f})"
            for method, (lower, upper) in zip(
                methods, np.transpose(intervals, (1, 2, 0)), strict=True
            )
        }
        yield name, *(cells.get(method, "") for method in METHODS)


def timings(units):
    random = np.random.default_rng(0)
    ones, sizes = np.ones(units, int), random.integers(2, 9, units)
    for name, totals, counts, other in [
        ("40 cases", random.binomial(1, 0.9, 40), np.ones(40, int), betting),
        (f"{units:,} cases", random.binomial(1, 0.9, units), ones, betting),
        (f"{units:,} distinct scores", random.random(units), ones, betting),
        (f"{units:,} clusters of 2 to 8", random.binomial(sizes, 0.9), sizes, approximate),
        (f"{units:,} clusters of 2 to 8 scores", random.random(units) * sizes, sizes, None),
    ]:
        sample, cells = sample_of(totals, counts), {}
        for method in filter(None, (dirichlet, other)):
            seconds = timeit.repeat(
                functools.partial(method, sample, LEVEL), timer=time.process_time, number=1
            )
            cells[method] = f"{1000 * np.median(seconds):.0f} ms"
        yield name, *(cells.get(method, "") for method in METHODS[:3])


def intervals(quick):
    both = dirichlet, betting
    sizes, steps, draws = ([5], 10, 10) if quick else ([5, 10, 20, 40, 80], 100, 2000)
    table(
        "Paired pass/fail data: worst exact miss, lower / upper",
        ["Pairs", "Dirichlet", "Betting"],
        ((n, *(worst_paired_misses(method, n, steps) for method in both)) for n in sizes),
    )
    table(
        f"Misses in {draws:,} simulated datasets, lower / upper (mean width)",
        ["Data", "Dirichlet", "Betting", "Approximate", "Textbook t"],
        simulate(draws),
    )
    questions = [
        ("superiority", 0.30, 0.05, 0),
        ("superiority", 0.15, 0.05, 0),
        ("superiority", 0.06, 0.01, 0),
        ("non-inferiority, margin 0.05", 0, 0, -0.05),
        ("non-inferiority, margin 0.05", 0.02, 0.02, -0.05),
        ("non-inferiority, margin 0.10", 0.05, 0.05, -0.10),
    ]
    table(
        "Pairs for 80% power",
        ["Rule", "Truly better", "Truly worse", "Dirichlet", "Betting"],
        (
            (rule, f"{b:.0%}", f"{w:.0%}", *(pairs_needed(m, b, w, limit) for m in both))
            for rule, b, w, limit in questions[: 1 if quick else None]
        ),
    )
    table(
        "CPU time for one interval",
        ["Data", "Dirichlet", "Betting", "Approximate"],
        timings(1000 if quick else 100_000),
    )


def passes(quick):
    draws = 3 if quick else 600
    table(
        f"Good systems against min: 0.85, in {draws} simulations",
        ["Cases, and true rate", "Labels", "Judge", "Basis", "PASS", "FAIL"],
        judged_rules.pass_shares(draws),
    )


def limits(quick):
    draws = 3 if quick else 400
    table(
        f"Wrong PASS / wrong FAIL with the truth at the limit, in {draws} simulations",
        ["Data", "Audited", "Bounded", "Corrected"],
        judged_rules.wrong_decisions(draws),
    )


def advice(quick):
    draws = 2 if quick else 30
    table(
        f"Following the advice once, in {draws} simulations",
        ["Situation", "Undecided", "Given a plan", "Then settled", "Median labels", "Median cases"],
        judged_rules.following_advice(draws),
    )


def growing(quick):
    table(
        "Labelling until it is settled, on 600 cases against min: 0.85",
        ["True rate", "Judge", "Simulations", "PASS", "FAIL", "Median labels"],
        judged_rules.until_settled(2 if quick else 400),
    )


def main():
    parts = {part.__name__: part for part in (intervals, passes, limits, advice, growing)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a smoke run, too small to quote")
    parser.add_argument("--part", choices=parts, action="append", help="by default, all")
    options = parser.parse_args()
    for name in options.part or parts:
        parts[name](options.quick)
    print(f"\n{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
