"""How often the pull-request rules decide rightly, and how many conversations they play.

    python benchmarks/pull_requests.py [--quick] [--part NAME]

Only the application is simulated, by a seeded chance that each case passes. The `regressions` part
calls `oloproof.evaluate` as a user would, with a stored baseline and replays. The others need many
more cases, so they hand verdicts straight to the gate's own order of play, stop and decision.
"""

import argparse
import collections
import itertools
import math
import random
import statistics
import tempfile

import attrs

import oloproof
from oloproof.evaluators import Contains
from oloproof.gate.decide import Measurer
from oloproof.gate.pairing import against_stored, within_run
from oloproof.gate.policy import load_policy
from oloproof.gate.stopping import EarlyStop, plan_stopping, play_order
from oloproof.gate.targets import find_targets
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.run import Arm, RunInfo, Status, Suite
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import LabelPattern, Validation

SPEC = EvaluatorSpec(criterion="good", type_name="simulated", fingerprint="")
INFO = RunInfo(id="candidate", started="", status=Status.COMPLETE)
VERDICTS = {
    True: (Judgment(criterion="good", passed=True),),
    False: (Judgment(criterion="good", passed=False),),
    None: (Judgment(criterion="good", error="lost"),),
}
ANSWER = Recording()
SIXTY = [1.0] * 45 + [0.8] * 10 + [0.3] * 5
MARGIN = {"kind": "non_inferiority", "margin": 0.05}


def policy_of(rule, **settings):
    return load_policy({"rules": [{"metric": "good", **rule}], **settings})


def suite_of(n_cases, trials=1, group_of=lambda n: None):
    cases = tuple(
        Case(id=str(n), input=n, repeat=repeat, group_id=group_of(n))
        for n in range(n_cases)
        for repeat in range(trials)
    )
    return Suite(name="s", digest="", cases=cases, systems=("bot",), evaluators=(SPEC,))


def trial_of(case, passed, system="bot"):
    return Trial(
        suite="s",
        system=system,
        case_id=case.id,
        repeat=case.repeat,
        recording=ANSWER,
        judgments=VERDICTS[passed],
    )


def play_all(suite, chances, draw):
    trials = {case.key: trial_of(case, draw() < chances[case.input]) for case in suite.cases}
    return Arm(suite=suite, system="bot", trials=trials)


def decision_on(info, pairing, policy, validations=()):
    """The gate's decision, without the metrics that no rule names and without its advice."""
    (target,) = find_targets(policy, pairing)
    return Measurer(info, pairing, policy, validations).decide(target)[0].decision


def against_main(policy, chances, trials, draw):
    """Whether a candidate is blocked on the sixty cases, with so many trials on each side."""
    baseline = play_all(suite_of(60, trials), SIXTY, draw)
    arm = play_all(suite_of(60, trials), chances, draw)
    return decision_on(INFO, against_stored([arm], [baseline], "main", policy), policy).blocks


def stop_early(policy, suite, systems, outcomes, seed, validations=()):
    """The decision under stop_early, and the cases played. `outcomes` has one for each system."""
    arms = [Arm(suite=suite, system=system, trials={}) for system in systems]
    pairing = within_run(arms, None)
    stopping = plan_stopping(policy, [suite], seed)
    watcher = EarlyStop(policy, pairing, validations, stopping)
    for case in itertools.chain.from_iterable(play_order(suite, stopping)):
        if not watcher.wants(("s", systems[0], *case.key)):
            break
        for arm, passed in zip(arms, outcomes(case), strict=True):
            trial = arm.trials[case.key] = trial_of(case, passed, arm.system)
            watcher.add(trial.key, trial)
    info = attrs.evolve(INFO, stopping=attrs.evolve(stopping, reached=watcher.reached()))
    return decision_on(info, pairing, policy, validations).state, len(arms[0].trials)


def share(events):
    events = list(events)
    rate = statistics.fmean(events)
    return f"{rate:.3f} ({math.sqrt(rate * (1 - rate) / len(events)):.3f})"


def heading(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def evaluate(chances, draw, **options):
    """One whole run of an assistant that passes each case with its chance."""

    def ask(text):
        return "right" if draw() < chances[int(text)] else "wrong"

    return oloproof.evaluate(
        system=lambda: ask,
        dataset=[{"id": n, "turns": [str(n)]} for n in range(len(chances))],
        evaluators=[Contains(criterion="good", text="right")],
        concurrency=1,  # So that the seed fixes each conversation's outcome.
        **options,
    )


def pull_request(chances, baseline_trials, draw):
    """Make a baseline of the sixty cases, and gate a candidate against it."""
    policy = {"rules": [{"metric": "*", "max_regressions": 0}]}
    with tempfile.TemporaryDirectory() as store:
        main = evaluate(SIXTY, draw, repeats=baseline_trials, store=store)
        return evaluate(chances, draw, baseline=main.run.id, policy=policy, store=store)


def regressions(runs):
    heading("max_regressions: 0", "Baseline trials", "Runs", "Blocked", "As a broad drop", "Played")
    for name, chances, trials, times in [
        ("unchanged", SIXTY, 3, 2 * runs),
        ("a tenth worse", [0.9 * chance for chance in SIXTY], 3, runs // 5),
        ("a fifth worse", [0.8 * chance for chance in SIXTY], 3, runs // 2),
        ("one sure case broken", [0.0, *SIXTY[1:]], 3, runs // 10),
        ("unchanged", SIXTY, 1, runs // 5),
    ]:
        draw = random.Random(f"{name} {trials}").random
        blocked = []
        drops = []
        played = []
        for _ in range(times):
            result = pull_request(chances, trials, draw)
            blocked.append(result.gate.exit_code != 0)
            drops.append("more_failures_than_baseline" in result.decisions[0].reasons)
            played.append(len(result.arms[-1].trials) + len(result.arms[-1].replays))
        mean = f"{statistics.fmean(played):.1f}"
        row(name, str(trials), f"{times:,}", share(blocked), share(drops), mean)


def dataset(runs):
    heading("Margin 0.05", "Unchanged: blocked", "Exactly 0.05 worse: passed")
    # Every case loses the same share of its passes, which varies more than three broken cases.
    worse = [chance * (1 - 0.05 / statistics.fmean(SIXTY)) for chance in SIXTY]
    for population, trials in ("traffic", 1), ("dataset", 5), ("dataset", 10):
        policy = policy_of(MARGIN, population=population)
        draw = random.Random(trials).random

        def blocked(chances, policy=policy, trials=trials, draw=draw):
            return against_main(policy, chances, trials, draw)

        row(
            f"population: {population}, repeats={trials}",
            share(blocked(SIXTY) for _ in range(runs // 2)),
            share(not blocked(worse) for _ in range(runs // 2)),
        )


def passing(rate, lost=0.0):
    """Like each scenario below, it gives the systems of one run and their outcomes on a case."""

    def outcomes(draw):
        def outcome(case):
            passed = draw() < rate
            return [None if not passed and draw() < lost else passed]

        return ["bot"], outcome

    return outcomes


def differing(better, worse):
    def outcomes(draw):
        def outcome(case):
            chance = draw()
            return [not better <= chance < better + worse, chance >= better]

        return ["bot", "baseline"], outcome

    return outcomes


def in_clusters(rate):
    """Every case of a cluster passes or fails together."""

    def outcomes(draw):
        fates = {}
        return ["bot"], lambda case: [fates.setdefault(case.group_id, draw() < rate)]

    return outcomes


def by_chances(chances):
    return lambda draw: (["bot"], lambda case: [draw() < chances[case.input]])


def simulate(rule, suite, outcomes, runs, **settings):
    policy = policy_of(rule, stop_early=True, **settings)
    draw = random.Random(0).random
    return [stop_early(policy, suite, *outcomes(draw), seed) for seed in range(runs)]


def stopping(runs):
    heading("Of 1,000 planned", "Mean played", "Decides rightly")
    suite = suite_of(1000)
    for name, rule, outcomes, right in [
        ("true 0.95, min 0.8", {"min": 0.8}, passing(0.95), "PASS"),
        ("true 0.70, min 0.9", {"min": 0.9}, passing(0.7), "FAIL"),
        ("3% better, 3% worse, margin 0.05", MARGIN, differing(0.03, 0.03), "PASS"),
        ("true 0.93, min 0.9", {"min": 0.9}, passing(0.93), "PASS"),
    ]:
        found = simulate(rule, suite, outcomes, runs // 4)
        played = statistics.fmean(n for _, n in found)
        row(name, f"{played:.0f}", share(state == right for state, _ in found))


def limit(runs):
    heading("Stopping early, with the truth at the limit", "Wrong PASS", "Wrong FAIL")
    plain = suite_of(300)
    clusters = suite_of(300, group_of=lambda n: str(n // 2 if n < 200 else n // 5 + 100))
    rounds = {"min": statistics.fmean(SIXTY), "population": "dataset"}
    for name, rule, suite, outcomes in [
        ("300 cases, 0.8", {"min": 0.8}, plain, passing(0.8)),
        ("the same, with half of the failures missing", {"min": 0.8}, plain, passing(0.8, 0.5)),
        ("300 cases in clusters of 2 and 5, 0.8", {"min": 0.8}, clusters, in_clusters(0.8)),
        ("300 pairs, 3% better and 8% worse, margin 0.05", MARGIN, plain, differing(0.03, 0.08)),
        (
            "the sixty cases, 5 rounds, population: dataset",
            rounds,
            suite_of(60, 5),
            by_chances(SIXTY),
        ),
    ]:
        states = [state for state, _ in simulate(rule, suite, outcomes, runs // 2)]
        row(name, *(share(state == wrong for state in states) for wrong in ("PASS", "FAIL")))


def judged(runs):
    """The judge is right about 95% of good conversations and 85% of bad ones."""
    heading("A judged rule, min 0.8, corrected, 300 planned", "Mean played", "PASS", "FAIL")
    policy = policy_of({"min": 0.8}, stop_early=True, judge_errors="corrected")
    suite = attrs.evolve(suite_of(300), evaluators=(attrs.evolve(SPEC, is_judge=True),))
    draw = random.Random(0).random

    def verdicts(rate):
        good = draw() < rate
        return draw() < (0.95 if good else 0.15), good

    def labels():
        pairs = collections.Counter(tuple(map(float, verdicts(0.75))) for _ in range(200))
        return Validation(
            criterion="good",
            fingerprint="",
            parts={},
            validated_by="",
            validated_at="",
            labellers=(),
            metrics={"good": tuple(LabelPattern(pairs=(p,), count=n) for p, n in pairs.items())},
        )

    for rate in 0.8, 0.5:

        def outcome(case, rate=rate):
            return [verdicts(rate)[0]]

        seeds = range(runs // 4 if rate == 0.8 else runs // 10)
        found = [stop_early(policy, suite, ["bot"], outcome, seed, [labels()]) for seed in seeds]
        shares = [share(state == wanted for state, _ in found) for wanted in ("PASS", "FAIL")]
        row(f"true {rate}", f"{statistics.fmean(n for _, n in found):.0f}", *shares)


PARTS = {part.__name__: part for part in (regressions, dataset, stopping, limit, judged)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="a smoke run, with few simulations")
    parser.add_argument("--part", choices=PARTS, help="print only this table")
    arguments = parser.parse_args()
    print("Shares are followed by their standard errors.")
    for name, part in PARTS.items():
        if arguments.part in (None, name):
            part(10 if arguments.quick else 1000)
