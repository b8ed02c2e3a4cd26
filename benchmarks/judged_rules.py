"""Simulated runs of a fallible judge, put through the product's own sampling and gate.

`coverage.py` prints the tables. People's labels are the simulated truth.
"""

import random
import re
import statistics
from collections import Counter

import attrs

from oloproof.advice import Adviser
from oloproof.calibration.audits import choose
from oloproof.calibration.labels import uncounted
from oloproof.calibration.trust import count_patterns
from oloproof.gate.conclude import conclude
from oloproof.gate.decide import Measurer, decide
from oloproof.gate.pairing import within_run
from oloproof.gate.policy import load_policy
from oloproof.metrics.values import series_of
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import Conversation, Turn
from oloproof.model.run import Preference, Run, RunInfo, Status, Suite
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Label, Validation

UNDECIDED = "INSUFFICIENT_EVIDENCE"


@attrs.frozen(kw_only=True)
class World:
    """A system and a judge. The judge is the shares of good and bad values that it gets right."""

    cases: int
    truth: float = 0.85
    judge: tuple[float, float] = (0.95, 0.85)
    labels: int = 200
    """From a run of a system that passes 0.75."""
    labelled_judge: tuple[float, float] | None = None
    """How the judge did on that run, if otherwise."""
    audit: int = 100
    turns: bool = False
    """Conversations have 2 to 8 turns, which tend to share their quality and the judge's errors."""
    transcripts: tuple[float, ...] = ()
    """How common each possible transcript is, where they repeat."""
    missing: float = 0.0
    """The share of bad values that get no verdict, and of those drawn that get no label."""
    repeats: int = 1
    """Trials of each case. Each is worded anew, and has the case's quality and verdict."""
    baseline: float | None = None
    pairwise: bool = False

    @property
    def spec(self):
        scope = "pair" if self.pairwise else "turn" if self.turns else "case"
        return EvaluatorSpec(
            criterion="good",
            type_name="simulated",
            fingerprint="f",
            is_judge=True,
            scope=scope,
            score_range=(-1, 1) if self.pairwise else None,
        )


class Simulation:
    """One draw of a world. An answer's text says whether it is good, so labels can be read off."""

    def __init__(self, world, seed):
        self.world = world
        self.random = random.Random(seed)
        self.pool = [self.values(world.truth, world.judge)[0] for _ in world.transcripts]
        self.truth = world.truth
        if self.pool:
            good = (w for w, (_, good, _) in zip(world.transcripts, self.pool, strict=True) if good)
            self.truth = sum(good) / sum(world.transcripts)
        self.rows = []
        self.labels = []
        self.audits = []
        self.add_cases(world.cases)
        if world.repeats > 1:
            # The claim is about these very cases.
            self.truth = statistics.mean(row["candidate"][0][1] for row in self.rows)

    def values(self, truth, judge, quality=None):
        """One conversation, as (text, good, verdict) for each turn."""
        draw = self.random.random
        shared = draw(), draw()
        found = []
        for _ in range(self.random.randint(2, 8) if self.world.turns else 1):
            own, error = (x if draw() < 0.7 else draw() for x in shared)
            good = (own if quality is None else quality) < truth
            right = error < judge[0 if good else 1]
            found.append((f"{good} {draw()}", good, good == right))
        return found

    def add_cases(self, number):
        world = self.world
        for _ in range(number):
            if self.pool:
                row = {"candidate": self.random.choices(self.pool, world.transcripts)}
                if world.baseline is not None:
                    row["baseline"] = self.values(
                        self.truth + world.baseline - world.truth, world.judge
                    )
            elif world.baseline is None:
                row = {"candidate": self.values(world.truth, world.judge)}
            else:
                # Four cases in five are as hard for one system as for the other.
                quality = self.random.random() if self.random.random() < 0.8 else None
                row = {
                    "candidate": self.values(world.truth, world.judge, quality),
                    "baseline": self.values(world.baseline, world.judge, quality),
                }
            self.rows.append(row)
        self.run = self._run()

    def _run(self):
        spec = self.world.spec
        cases = tuple(
            Case(id=str(n), input=0, repeat=repeat)
            for n in range(len(self.rows))
            for repeat in range(self.world.repeats)
        )
        trials = [
            self._trial(case, system, values)
            for case in cases
            for system, values in self.rows[int(case.id)].items()
        ]
        suite = Suite(
            name="s", digest="", cases=cases, systems=tuple(self.rows[0]), evaluators=(spec,)
        )
        info = RunInfo(id=f"run_{len(cases)}", started="", status=Status.COMPLETE)
        run = Run(info=info, suites=(suite,), trials=tuple(trials))
        return self._as_pairs(run) if self.world.pairwise else run

    def _trial(self, case, system, values):
        judgments = tuple(
            Judgment(criterion="good", turn=n if self.world.turns else None, **self._verdict(value))
            for n, value in enumerate(values, 1)
        )
        wording = " again" * case.repeat
        turns = tuple(Turn(index=n, answer=x[0] + wording) for n, x in enumerate(values, 1))
        recording = Recording(conversation=Conversation(turns=turns, declared_turns=len(turns)))
        return Trial(
            suite="s",
            system=system,
            case_id=case.id,
            repeat=case.repeat,
            recording=recording,
            judgments=judgments,
        )

    def _verdict(self, value):
        _, good, verdict = value
        lost = not good and self.random.random() < self.world.missing
        return {"error": "lost"} if lost else {"passed": verdict}

    def _as_pairs(self, run):
        """A good value is now a win for the candidate, and three pairs in ten are ties."""
        other = Recording(output="baseline")
        preferences = []
        for trial in run.trials:
            score = 1.0 if trial.judgments[0].passed else -1.0
            judgment = Judgment(
                criterion="good", score=0.0 if self.random.random() < 0.3 else score
            )
            preferences.append(Preference(key=trial.key, against=other, judgment=judgment))
        new = [attrs.evolve(trial, judgments=()) for trial in run.trials]
        old = [attrs.evolve(trial, system="baseline", recording=other) for trial in new]
        suite = attrs.evolve(
            run.suites[0],
            systems=("candidate", "baseline"),
            evaluators=(),
            pairwise=(self.world.spec,),
        )
        return attrs.evolve(
            run, suites=(suite,), trials=(*new, *old), preferences=tuple(preferences)
        )

    def label_another_run(self, number):
        world = self.world
        words = ("baseline", "candidate") if world.pairwise else ("fail", "pass")
        if self.pool:
            drawn = dict.fromkeys(self.random.choices(self.pool, world.transcripts, k=20 * number))
            conversations = [[value] for value in drawn]
        else:
            judge = world.labelled_judge or world.judge
            conversations = [self.values(0.75, judge) for _ in range(number)]
        values = [(turns[0][0], value) for turns in conversations for value in turns]
        chosen = self.random.sample(values, number) if world.turns else values[:number]
        self.labels += [
            Label(item=text, conversation=first, by="truth", judge=words[said], people=words[good])
            for first, (text, good, said) in chosen
        ]

    def label_this_run(self, size):
        run = self.run
        labelled = {label.item for label in self.labels}
        asked, audits = choose(run.id, run.arms(), self.world.spec, size, 0, self.audits, labelled)
        self.audits = audits
        for item, drawn in asked.items():
            if item in labelled:
                continue
            transcript = drawn.transcript
            answer = transcript.recording.conversation.turns[(transcript.turn or 1) - 1].answer
            good = answer.startswith("True")
            if good or self.random.random() >= self.world.missing:
                label = Label(
                    item=item,
                    conversation=transcript.conversation,
                    by="truth",
                    judge=drawn.answer,
                    people="pass" if good else "fail",
                )
                self.labels.append(label)

    def label_until_settled(self, first, rule):
        """The last decision, and the labels that it took. Only the rule is decided, for speed."""
        run = self.run
        (arm,) = run.arms()
        policy = load_policy({"rules": [{"metric": "good", **rule}]})
        measurer = Measurer(run.info, within_run([arm], None), policy, ())
        measured = measurer.whole(series_of(arm.suite)["good"], arm)
        self.label_this_run(first)
        self.label_this_run(len(self.rows))
        (audit,) = self.audits
        labels = self.labels
        for look in audit.looks:
            self.labels = labels[: look.sample]
            self.audits = [attrs.evolve(audit, draws=audit.draws[: look.draws])]
            record = attrs.evolve(uncounted(self.world.spec, self.labels), audits=self.audits)
            (decision,) = decide(policy.rules[0], [measured], policy, [record], run.id)
            if decision.state != UNDECIDED:
                break
        return decision.state, len(self.labels)

    def decide(self, rule, *bases, advise=False):
        record = Validation(
            criterion="good",
            fingerprint="f",
            parts={},
            validated_by="truth",
            validated_at="",
            labellers=("truth",),
            metrics={"good": count_patterns(self.world.spec, "good", self.labels)},
            labels=tuple(dict.fromkeys(self.labels)),
            audits=tuple(self.audits),
        )
        rules = [{"id": basis, "metric": "good", "judge_errors": basis, **rule} for basis in bases]
        pairing = within_run(self.run.arms(), None)
        records = [record] if self.labels else []
        policy = load_policy({"rules": rules})
        adviser = Adviser(self.run.info, policy, records) if advise else None
        return conclude(self.run.info, pairing, policy, records, advise=adviser).decisions


def shares(name, world, bases, draws, rule):
    """For each basis, the shares of PASS and of FAIL."""
    states = Counter()
    carried = [basis for basis in bases if basis != "audited"]
    for seed in range(draws):
        simulation = Simulation(world, f"{name} {seed}")
        limit = rule or {"min": simulation.truth}
        if world.repeats > 1:
            limit = {"min": min(simulation.truth + 1e-3, 1), "population": "dataset"}
        decisions = []
        if carried:
            simulation.label_another_run(world.labels)
            decisions += simulation.decide(limit, *carried)
        if "audited" in bases:
            simulation.labels = []
            simulation.label_this_run(world.audit)
            decisions += simulation.decide(limit, "audited")
        states.update((decision.rule_id, decision.state) for decision in decisions)
    return {x: (states[x, "PASS"] / draws, states[x, "FAIL"] / draws) for x in bases}


AUDITED = ("audited",)
CARRIED = ("bounded", "corrected")
EVERY = AUDITED + CARRIED


def pass_shares(draws):
    for cases, truth, audit, judge, bases in [
        (100, 0.99, 40, (0.98, 0.90), AUDITED),
        (300, 0.93, 100, (0.95, 0.85), AUDITED),
        (1000, 0.93, 100, (0.88, 0.88), AUDITED),
        (1000, 0.93, 100, (0.98, 0.90), AUDITED),
        (1000, 0.93, 0, (0.95, 0.85), CARRIED),
        (1000, 0.93, 0, (0.88, 0.88), CARRIED),
    ]:
        world = World(cases=cases, truth=truth, judge=judge, audit=audit)
        labels = f"{audit} on this run" if audit else "200 from a 0.75 system"
        found = shares(f"{cases} {judge}", world, bases, draws, {"min": 0.85})
        for basis, (passed, failed) in found.items():
            quality = "{:.2f} and {:.2f}".format(*judge)
            yield f"{cases:,} at {truth}", labels, quality, basis, f"{passed:.2f}", f"{failed:.2f}"


SKEWED = tuple(1 / rank for rank in range(1, 401))
AT_THE_LIMIT = {
    "300 cases": (World(cases=300), EVERY, None),
    "300 cases; judge 0.99 and 0.60": (World(cases=300, judge=(0.99, 0.6)), EVERY, None),
    "80 conversations of 2 to 8 turns": (World(cases=80, turns=True), EVERY, None),
    "300 cases; a tenth of the bad ones lack a verdict or a label": (
        World(cases=300, missing=0.1),
        EVERY,
        None,
    ),
    "300 cases from 400 transcripts, equally common": (
        World(cases=300, transcripts=(1,) * 400),
        EVERY,
        None,
    ),
    "300 cases from 400 transcripts, of which ten are 45% of the traffic": (
        World(cases=300, transcripts=SKEWED),
        EVERY,
        None,
    ),
    "40 cases, all labelled": (World(cases=40, audit=40), AUDITED, None),
    "20 cases played 15 times, on these cases": (World(cases=20, repeats=15), EVERY, None),
    "300 pairs, truly 0.05 worse, margin 0.05; the candidate repeats those ten transcripts": (
        World(cases=300, truth=0.7, baseline=0.75, transcripts=SKEWED),
        CARRIED,
        {"kind": "non_inferiority", "margin": 0.05},
    ),
    "300 pairs, truly 0.05 worse, margin 0.05": (
        World(cases=300, truth=0.8, baseline=0.85),
        CARRIED,
        {"kind": "non_inferiority", "margin": 0.05},
    ),
    "300 pairs, truly level; a pairwise judge that leans to the candidate": (
        World(cases=300, truth=0.5, judge=(0.97, 0.8), pairwise=True),
        CARRIED,
        {"kind": "superiority"},
    ),
    "Assumption broken: 1,000 cases, truly 0.83; false alarms fall from 12% to 2%": (
        World(cases=1000, truth=0.83, judge=(0.98, 0.88), labelled_judge=(0.88, 0.88)),
        EVERY,
        {"min": 0.85},
    ),
    "Assumption broken: 1,000 cases, truly 0.83; missed failures rise from 15% to 50%": (
        World(cases=1000, truth=0.83, judge=(0.98, 0.5), labelled_judge=(0.98, 0.85)),
        EVERY,
        {"min": 0.85},
    ),
}


def wrong_decisions(draws):
    for name, (world, bases, rule) in AT_THE_LIMIT.items():
        is_slow = world.transcripts or world.repeats > 1
        found = shares(name, world, bases, draws // 2 if is_slow else draws, rule)
        # Under the limit, only a PASS is wrong.
        form = "{:.3f}" if world.labelled_judge or world.repeats > 1 else "{:.3f} / {:.3f}"
        yield name, *(form.format(*found[x]) if x in found else "" for x in EVERY)


FLOOR = {"min": 0.85}
UNDECIDED_RULES = {
    "300 cases at 0.93; no labels": (World(cases=300, truth=0.93, labels=0, audit=0), FLOOR),
    "300 cases at 0.93; an audit of 30": (World(cases=300, truth=0.93, labels=0, audit=30), FLOOR),
    "300 cases at 0.75; an audit of 30": (World(cases=300, truth=0.75, labels=0, audit=30), FLOOR),
    "60 cases at 0.93, all audited": (World(cases=60, truth=0.93, labels=0, audit=60), FLOOR),
    "1,000 cases at 0.93; judge 0.88 and 0.88; 200 other labels": (
        World(cases=1000, truth=0.93, judge=(0.88, 0.88), audit=0),
        FLOOR,
    ),
    "100 conversations of 2 to 8 turns at 0.95; an audit of 40": (
        World(cases=100, truth=0.95, turns=True, labels=0, audit=40),
        FLOOR,
    ),
    "100 level pairs, margin 0.1; 60 other labels": (
        World(cases=100, truth=0.8, baseline=0.8, labels=60, audit=0),
        {"kind": "non_inferiority", "margin": 0.1},
    ),
}


def until_settled(draws):
    """Labels 60, and goes on to each size at which the audit is decided while it is undecided."""
    for truth, runs in ((0.85, draws), (0.93, max(draws // 2, 1))):
        for judge in ((0.95, 0.85), (0.88, 0.88)):
            world = World(cases=600, truth=truth, judge=judge)
            states = Counter()
            labels = []
            for seed in range(runs):
                simulation = Simulation(world, f"growing {truth} {judge} {seed}")
                state, given = simulation.label_until_settled(60, FLOOR)
                states[state] += 1
                labels.append(given)
            rates = (f"{states[state] / runs:.3f}" for state in ("PASS", "FAIL"))
            quality = "{:.2f} and {:.2f}".format(*judge)
            yield truth, quality, runs, *rates, f"{statistics.median(labels):.0f}"


def following_advice(draws):
    """Does what the advice says, to the letter, and decides again."""
    for name, (world, rule) in UNDECIDED_RULES.items():
        basis = "audited" if "min" in rule else "bounded"
        undecided = 0
        followed = []
        for seed in range(draws):
            simulation = Simulation(world, f"{name} {seed}")
            simulation.label_another_run(world.labels)
            if world.audit:
                simulation.label_this_run(world.audit)
            (first,) = simulation.decide(rule, basis, advise=True)
            undecided += first.state == UNDECIDED
            sample = re.search(r"--sample (\d+)", first.advice)
            if not first.advice or "improve the system" in first.advice:
                continue
            known = len(set(simulation.labels))
            if first.more_cases:
                simulation.add_cases(first.more_cases)
            if sample:
                simulation.label_this_run(int(sample[1]))
            (second,) = simulation.decide(rule, basis)
            labels = len(set(simulation.labels)) - known
            followed.append((second.state != UNDECIDED, labels, first.more_cases or 0))
        if not followed:
            yield name, undecided, 0, "", "", ""
            continue
        settled, labels, cases = zip(*followed, strict=True)
        medians = (f"{statistics.median(work):.0f}" for work in (labels, cases))
        yield name, undecided, len(followed), f"{statistics.mean(settled):.2f}", *medians
