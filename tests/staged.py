"""Runs written by hand, for testing the gate with no application, store or pytest session.

A case's trials are a string with a letter for each: P passed, F failed, A failed the evaluator's
assert, N was not applicable, E was the evaluator's error, B passed but failed the test's own
assert, X crashed and - was not played. A list of numbers gives scores.
"""

import contextlib

import attrs
import pytest

from oloproof import OloproofError
from oloproof.advice import Adviser
from oloproof.gate.conclude import conclude
from oloproof.gate.pairing import against_stored, within_run
from oloproof.gate.policy import load_policy
from oloproof.gate.stopping import EarlyStop, plan_stopping, play_order
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import Conversation, Turn
from oloproof.model.run import Arm, Replay, RunInfo, Status, Suite
from oloproof.model.spec import BODY, EvaluatorSpec
from oloproof.model.validation import LabelPattern, Validation

INFO = RunInfo(id="run_new", started="", status=Status.COMPLETE)
SPEC = EvaluatorSpec(criterion="m", type_name="t", fingerprint="f", transcript_only=True)
JUDGE = attrs.evolve(SPEC, is_judge=True)
_FIELDS = {
    "P": {"passed": True},
    "B": {"passed": True},
    "F": {"passed": False},
    "A": {"passed": False, "asserted": True},
    "N": {"excluded": True},
    "E": {"error": "the evaluator broke"},
    "U": {"error": "the turn was not answered"},
}


def policy_of(*rules, **settings):
    listed = [{"id": f"r{n}", "metric": "m", **rule} for n, rule in enumerate(rules)]
    return load_policy({**settings, "rules": listed})


@contextlib.contextmanager
def refused(match=None):
    """Expects the error of a bad set-up, which exits with 4."""
    with pytest.raises(OloproofError, match=match) as caught:
        yield caught
    assert caught.value.exit_code == 4


def validation():
    """The judge passed 142 of people's 150 passes, and 4 of their 50 fails."""
    counts = {(1.0, 1.0): 142, (0.0, 1.0): 8, (1.0, 0.0): 4, (0.0, 0.0): 46}
    return Validation(
        criterion="m",
        fingerprint="f",
        parts={},
        validated_by="test",
        validated_at="",
        labellers=(),
        metrics={"m": tuple(LabelPattern(pairs=(pair,), count=n) for pair, n in counts.items())},
    )


def trial_of(suite, system, case, letter):
    key = {"suite": suite.name, "system": system, "case_id": case.id, "repeat": case.repeat}
    if letter == "X":
        return Trial(**key, recording=Recording(error="RuntimeError: boom"))
    judgments = []
    for spec in suite.evaluators:
        if spec.type_name != BODY:
            fields = _FIELDS.get(letter) or {"score": letter}
        elif letter != "B":
            fields = {"passed": True}
        else:
            fields = {"passed": False, "metadata": {"outcome": "failed"}}
        judgments.append(Judgment(criterion=spec.criterion, **fields))
    return Trial(
        **key, recording=Recording(output=f"{system} {letter}"), judgments=tuple(judgments)
    )


def arm_of(
    results, *, name="s", system="candidate", specs=(SPEC,), rows=None, replays=None, **suite
):
    """`results` has each case's trials, by id or in a list; `rows` more fields for some cases."""
    if not isinstance(results, dict):
        results = {f"c{n}": trials for n, trials in enumerate(results)}
    cases = tuple(
        Case(id=case_id, repeat=repeat, **{"input": case_id, **(rows or {}).get(case_id, {})})
        for case_id, trials in results.items()
        for repeat in range(len(trials))
    )
    if "has_asserts" in suite:
        specs = (*specs, EvaluatorSpec(criterion=name, type_name=BODY, fingerprint="body"))
    planned = Suite(name=name, digest="", cases=cases, systems=(system,), evaluators=specs, **suite)
    first = {case.id: case for case in reversed(cases)}
    return Arm(
        suite=planned,
        system=system,
        trials={
            case.key: trial_of(planned, system, case, results[case.id][case.repeat])
            for case in cases
            if results[case.id][case.repeat] != "-"
        },
        replays=tuple(
            Replay(trial=trial_of(planned, system, first[case_id], letter))
            for case_id, letters in (replays or {}).items()
            for letter in letters
        ),
    )


def turn_arm_of(results, replays=None):
    """The same for a turn metric, where each trial is a string with a letter for each turn.

    U is a turn that was not answered, since the assistant had ended the conversation.
    """
    arm = arm_of(
        ["P" * len(trials) for trials in results],
        specs=(attrs.evolve(SPEC, scope="turn"),),
        rows={f"c{n}": {"input": {"turns": [n] * len(x[0])}} for n, x in enumerate(results)},
    )

    def played(trial, letters):
        numbered = list(enumerate(letters, 1))
        turns = tuple(Turn(index=n, answer="ok") for n, x in numbered if x != "U")
        talk = Conversation(turns=turns, declared_turns=len(letters), truncated="U" in letters)
        return attrs.evolve(
            trial,
            recording=Recording(conversation=talk),
            judgments=tuple(Judgment(criterion="m", turn=n, **_FIELDS[x]) for n, x in numbered),
        )

    return attrs.evolve(
        arm,
        trials={
            key: played(trial, results[int(key[0][1:])][key[1]])
            for key, trial in arm.trials.items()
        },
        replays=tuple(
            Replay(trial=played(arm.trials[case_id, 0], letters))
            for case_id, again in (replays or {}).items()
            for letters in again
        ),
    )


def beside(arm, results, system="baseline"):
    """Another system of the same suite."""
    other = arm_of(results, name=arm.suite.name, system=system, specs=arm.suite.evaluators)
    return attrs.evolve(other, suite=arm.suite)


def pair(arms, policy, stored=None):
    arms = arms if isinstance(arms, list) else [arms]
    if stored is None:
        return within_run(arms, None)
    return against_stored(arms, stored if isinstance(stored, list) else [stored], "run_old", policy)


def gate(arms, policy, stored=None, validations=(), **info):
    run = attrs.evolve(INFO, **info)
    advise = Adviser(run, policy, validations)
    return conclude(run, pair(arms, policy, stored), policy, validations, advise=advise)


def play(arms, policy, stored=None, validations=(), *, seed=0, width=1, slow=None, budget=None):
    """Gate a run under stop_early, in which each trial turns out as it does in `arms`.

    `width` trials are under way at once, and of those the ones that are `slow` finish last.
    """
    arms = arms if isinstance(arms, list) else [arms]
    planned = [attrs.evolve(arm, trials={}) for arm in arms]
    suites = list({arm.suite.name: arm.suite for arm in arms}.values())
    stopping = plan_stopping(policy, suites, seed)
    watcher = EarlyStop(policy, pair(planned, policy, stored), validations, stopping)
    flying = []
    started = 0
    capped = None

    def finish():
        quick = [job for job in flying if not (slow and slow(job[2]))]
        job = (quick or flying)[0]
        flying.remove(job)
        key, trials, trial = job
        if trial is not None:
            trials[key[2:]] = trial
        watcher.add(key, trial)

    for suite in suites:
        for case in (case for unit in play_order(suite, stopping) for case in unit):
            for arm, played in zip(arms, planned, strict=True):
                key = suite.name, arm.system, *case.key
                if arm.suite is not suite or not watcher.wants(key):
                    continue
                if started == budget:
                    capped = f"{budget} conversations"
                    continue
                started += 1
                flying.append((key, played.trials, arm.trials.get(case.key)))
                if len(flying) == width:
                    finish()
    while flying:
        finish()
    reached = watcher.reached()
    status = Status.INCOMPLETE if capped else Status.STOPPED_EARLY if reached else Status.COMPLETE
    stopping = attrs.evolve(stopping, reached=reached)
    return gate(
        planned, policy, stored, validations, status=status, stopping=stopping, capped=capped
    )


def regate(result, policy):
    return conclude(
        result.run, within_run(result.arms, None), policy, advise=Adviser(result.run, policy)
    )


def n_played(result):
    return sum(len(arm.trials) for arm in result.arms if not arm.system.startswith("run_old"))


def bounds(metric):
    return metric.interval.lower, metric.interval.upper


def said(result):
    return [(decision.state, *decision.reasons) for decision in result.decisions]


def with_metadata(results, *metadata, **suite):
    rows = {f"c{n}": {"metadata": one} for n, one in enumerate(metadata)}
    return arm_of(results, rows=rows, **suite)
