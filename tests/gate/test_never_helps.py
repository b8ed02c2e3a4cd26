"""Making any one thing worse or unknown never turns a blocking gate into exit 0.

GATE_SEEDS=1000 searches further than the suite has time for.
"""

import os
import random

import attrs
import pytest
import staged
from staged import JUDGE, SPEC, arm_of, gate, play, policy_of, validation

from oloproof.gate import conclude

SEEDS = int(os.environ.get("GATE_SEEDS", "40"))
RISING = [
    {"min": 0.3},
    {"min": 0.6},
    {"min": 0.8},
    {"min": 0.4, "metric": "m.pass^2"},
    {"max_failures": 0},
    {"max_failures": 3},
    {"max_regressions": 0},
    {"max_regressions": 2},
    {"kind": "superiority"},
    {"kind": "non_inferiority", "margin": 0.3},
]
FALLING = [
    {"max": 0.3},
    {"max": 0.7},
    {"kind": "superiority", "direction": "lower"},
    {"kind": "non_inferiority", "margin": 0.3, "direction": "lower"},
]
EITHER = [{"kind": "equivalence", "margin": 0.4}]


@attrs.frozen
class Setting:
    """A suite with rules, its stored baseline, and a second suite that only its asserts guard."""

    rules: list
    settings: dict
    rows: dict
    spec: object
    candidate: dict
    baseline: dict
    replays: dict
    guarded: dict
    validated: bool = True

    def exit_code(self):
        policy = policy_of(*self.rules, **self.settings)
        suite = {"specs": (self.spec,), "rows": self.rows}
        arms = [
            arm_of(self.candidate, replays=self.replays, **suite),
            arm_of(self.guarded, name="guarded", specs=(), has_asserts=True),
        ]
        records = [validation()] if self.validated else []
        run = play if policy.stop_early else gate
        return run(arms, policy, arm_of(self.baseline, **suite), records).gate.exit_code


def random_setting(chance):
    ids = [f"c{n}" for n in range(chance.choice([6, 12, 24]))]
    rules = [dict(rule) for rule in chance.sample(chance.choice([RISING, FALLING]), 2)]
    rules = chance.choice([rules, rules[:1], rules[:1], [dict(EITHER[0])]])
    trials = 2 if any("metric" in rule for rule in rules) else chance.choice([1, 2])
    for rule in rules:
        rule |= chance.choice([{}, {}, {"by": "tag"}, {"where": {"tag": 0}}])
        rule |= chance.choice([{}, {}, {"population": "dataset"}, {"max_missing_fraction": 0.1}])
    spec = chance.choice([SPEC] * 7 + [JUDGE])
    # Moving a judged rule's limits is slow, so only a longer search stops early on a judge.
    stop_early = chance.random() < 0.3 and (not spec.is_judge or "GATE_SEEDS" in os.environ)
    grouped = chance.random() < 0.3

    def results(trials):
        rate = chance.choice([0.2, 0.5, 0.8, 0.97])
        weights = [rate, (1 - rate) * 0.8, (1 - rate) * 0.2, 0.02, 0.01, 0.01]
        return {key: "".join(chance.choices("PFANXE", weights, k=trials)) for key in ids}

    return Setting(
        rules=rules,
        settings={
            "block_on": chance.choice([["FAIL"]] * 4 + [["FAIL", "INSUFFICIENT_EVIDENCE"]]),
            "stop_early": stop_early,
            "judge_errors": chance.choice(["bounded", "corrected"]),
        },
        rows={
            key: {"metadata": {"tag": n % 2}, "group_id": f"g{n // 2}" if grouped else None}
            for n, key in enumerate(ids)
        },
        spec=spec,
        candidate=results(trials),
        baseline=results(chance.choice([trials, 3])),
        replays={key: chance.choice(["FF", "FP"]) for key in chance.sample(ids, 2)},
        guarded={"c0": chance.choice("P" * 11 + "B")},
    )


def worsened(setting, chance):
    """The same run with something worse or unknown, in each way that it could be."""

    def one(field, old, new):
        results = getattr(setting, field)
        places = [(key, n) for key, text in results.items() for n in range(len(text))]
        if places := [(key, n) for key, n in places if results[key][n] in old]:
            key, n = chance.choice(places)
            text = results[key][:n] + chance.choice(new) + results[key][n + 1 :]
            yield attrs.evolve(setting, **{field: {**results, key: text}})

    def every(field, old, new):
        """One change seldom tips a gate, and if none can, then neither can many in a row."""
        table = str.maketrans(old, new * len(old))
        results = {key: text.translate(table) for key, text in getattr(setting, field).items()}
        yield attrs.evolve(setting, **{field: results})

    rule = setting.rules[0]
    falling = "max" in rule or "direction" in rule
    bad = "P" if falling else "FA"
    yield from one("candidate", "PFAN", "XE-")
    yield from one("baseline", "PFAN", "XE-")
    yield from every("candidate", bad, chance.choice("XE-"))
    yield from every("candidate", bad, "-")
    yield from every("baseline", "FA" if falling else "P", chance.choice("XE-"))
    yield from every("replays", "F", chance.choice("XE"))
    if falling:
        yield from one("candidate", "F", "P")
        yield from every("candidate", "P", "A")
    elif rule.get("kind") != "equivalence":
        yield from one("candidate", "P", "FA")
    if all("kind" in rule or "max_regressions" in rule for rule in setting.rules):
        # The first two cases stay, so that each slice keeps a row.
        kept = [
            k for k, text in setting.candidate.items() if k in ("c0", "c1") or text[0] not in bad
        ]
        yield attrs.evolve(
            setting,
            candidate={key: setting.candidate[key] for key in kept},
            replays={key: text for key, text in setting.replays.items() if key in kept},
        )
    yield from one("guarded", "B", "X-")
    if setting.spec.is_judge:
        yield attrs.evolve(setting, validated=False)


@pytest.fixture(autouse=True)
def decisions_alone(monkeypatch):
    """Advice, and the metrics that no rule names, take most of a gate's time and decide nothing."""
    monkeypatch.setattr(staged, "Adviser", lambda *_: None)
    monkeypatch.setattr(conclude, "_series", lambda *_: [])


def test_nothing_worse_or_unknown_lets_a_blocked_release_through():
    blocked = 0
    for seed in range(SEEDS):
        chance = random.Random(seed)
        setting = random_setting(chance)
        if setting.exit_code() == 0:
            continue
        blocked += 1
        for worse in worsened(setting, chance):
            assert worse.exit_code() != 0, (seed, setting, worse)
    assert SEEDS / 4 < blocked < SEEDS
