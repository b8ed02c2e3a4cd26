"""The gate's last step: every adverse fact of a run is measured by a rule, is waived, or blocks.

The rules decide on what they name. This module goes through everything else that went wrong, so
that a release is never allowed just because no rule happened to be looking. A baseline's own
faults are exempt, since they must not block their own fix.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import attrs

from oloproof.calibration.labels import FailedLabel
from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import EVERY, Policy
from oloproof.gate.targets import Target
from oloproof.metrics.values import Unknown, cells_of, is_cut_short
from oloproof.model.case import Case, Judgment, Trial, TrialKey
from oloproof.model.result import Fact, Treatment
from oloproof.model.run import Arm, RunInfo, Status, Suite
from oloproof.model.spec import BODY, EvaluatorSpec
from oloproof.model.words import count, some

_EXIT_CODES = {"failed": 1, "labelled": 1, "ordinary": 1, "stopped": 2}
"""Any other kind of fact is about something that is missing, and exits with 3."""


@attrs.frozen
class Trouble:
    """Something that went wrong in one trial."""

    kind: str
    """As in `Fact.kind`."""
    spec: EvaluatorSpec | None = None
    """None where the whole conversation was lost."""
    judgment: Judgment | None = None


def troubles(suite: Suite, trial: Trial | None) -> Iterator[Trouble]:
    """Everything adverse in one trial, whatever a policy makes of it."""
    if trial is None or trial.recording.error is not None:
        yield Trouble("not_played" if trial is None or trial.recording.skipped else "crashed")
        return
    conversation = trial.recording.conversation
    for spec in suite.evaluators:
        due = conversation.declared_turns if conversation and spec.scope == "turn" else 1
        for judgment in trial.judgments:
            if judgment.criterion != spec.criterion:
                continue
            due -= 1
            # A test body that raised has no verdict, and has failed all the same.
            raised = spec.type_name == BODY and "outcome" in judgment.metadata
            if judgment.passed is False or raised:
                yield Trouble("failed", spec, judgment)
            elif judgment.error is not None:
                yield Trouble("missing", spec, judgment)
        if due > 0 and _can_fail(suite, spec):
            yield Trouble("missing", spec)


def _can_fail(suite: Suite, spec: EvaluatorSpec) -> bool:
    """An empty test body is stored as an evaluator too, and checks nothing."""
    return spec.type_name != BODY or suite.has_asserts


class Cover:
    """What a policy does about whatever may go wrong with one candidate system."""

    def __init__(self, policy: Policy, arm: Arm, targets: Sequence[Target]) -> None:
        self._policy = policy
        self.arm = arm
        self._targets = [target for target in targets if target.arm is arm]

    def treatment(self, spec: EvaluatorSpec, label: str | None = None) -> Treatment:
        """What becomes of an evaluator's failure, which may have one of its labels."""
        for target in self._targets:
            counted = target.series.label
            # A rule on one failing label says nothing of the evaluator's other failing labels.
            sees = counted is None or label in (None, counted) or counted in spec.passing
            if target.series.spec.criterion == spec.criterion and sees:
                return Treatment.MEASURED
        if self._policy.waives(spec):
            return Treatment.WAIVED
        is_check = spec.is_pass_rate and not spec.is_judge and spec.scope != "pair"
        return Treatment.BLOCKS if is_check else Treatment.NOT_GATED

    @functools.cached_property
    def held(self) -> list[EvaluatorSpec]:
        """The checks that must pass on every case, since no rule measures their failures."""
        suite = self.arm.suite
        held = []
        for spec in suite.evaluators:
            failing = [label for label in spec.labels if label not in spec.passing]
            treatments = [self.treatment(spec), *(self.treatment(spec, x) for x in failing)]
            if _can_fail(suite, spec) and Treatment.BLOCKS in treatments:
                held.append(spec)
        return held

    def settle(self, trouble: Trouble, case: Case, trial: Trial | None) -> Treatment:
        """Whether one trouble is measured, is waived, or blocks."""
        spec = trouble.spec
        judgment = trouble.judgment
        if trouble.kind in ("crashed", "missing") and trial and self._counts_loss(case, trial):
            return Treatment.MEASURED
        if spec is None:
            return self._loss
        if spec.type_name == BODY and judgment and judgment.metadata.get("outcome") == "xfailed":
            return Treatment.WAIVED
        if trouble.kind == "missing" and spec in self.held:
            return Treatment.BLOCKS
        return self.treatment(spec, judgment.label if judgment else None)

    @functools.cached_property
    def _loss(self) -> Treatment:
        """What becomes of a lost conversation, which leaves every evaluator without a verdict."""
        suite = self.arm.suite
        if not self.arm.trials and suite.name in self._policy.report_only:
            return Treatment.WAIVED
        if self.held:
            return Treatment.BLOCKS
        if self._targets:
            return Treatment.MEASURED
        if EVERY in self._policy.report_only or any(map(self._policy.waives, suite.evaluators)):
            return Treatment.WAIVED
        return Treatment.BLOCKS

    @functools.cached_property
    def _resting(self) -> list[tuple[Target, set[str]]]:
        """Each rule that decides by its values, with the ids of the cases that it rests on."""
        deciding = (target for target in self._targets if not target.rule.requires_manual_review)
        return [(target, {case.id for case in target.cases()}) for target in deciding]

    def _counts_loss(self, case: Case, trial: Trial) -> bool:
        """Whether the conversation crashed or was cut short, and that counts against some rule."""
        crashed = trial.recording.error is not None
        if not crashed and not is_cut_short(trial):
            return False
        for target, case_ids in self._resting:
            series = target.series
            if case.id not in case_ids or (series.is_pairwise and not crashed):
                continue
            worst = series.value_range[series.low_is_good]
            cells = cells_of(self.arm.suite, series, case, trial)
            if any(isinstance(cell, Unknown) or cell == worst for cell in cells):
                return True
        return False


def strict_bodies(
    policy: Policy, pairing: Pairing, targets: Sequence[Target]
) -> set[tuple[str, str]]:
    """The suites and systems whose failed asserts block, and so show as failed tests."""
    return {
        (arm.suite.name, arm.system)
        for arm, _ in pairing.candidates
        for spec in arm.suite.evaluators
        if spec.type_name == BODY
        and Cover(policy, arm, targets).treatment(spec) is Treatment.BLOCKS
    }


def not_gated(policy: Policy, pairing: Pairing, targets: Sequence[Target]) -> tuple[str, ...]:
    """The judges and scores that only report, although the policy does not say that they should."""
    names = (
        spec.criterion
        for arm, _ in pairing.candidates
        for spec in arm.suite.specs
        if Cover(policy, arm, targets).treatment(spec) is Treatment.NOT_GATED
    )
    return tuple(dict.fromkeys(names))


def take_account(
    info: RunInfo,
    pairing: Pairing,
    policy: Policy,
    targets: Sequence[Target],
    labels: Collection[FailedLabel],
    *,
    not_reached: Collection[TrialKey],
    stopped: str | None,
) -> list[Fact]:
    """Every adverse fact of a run, with those that block first.

    `not_reached` has the trials that an early stop spared and that this policy can do without.
    `stopped` says why the run has just been cut short, if it has.
    """
    unfinished = stopped is not None or (info.status is Status.INCOMPLETE and not info.capped)
    facts = list(_dropped(pairing, policy))
    advice = "install what it needs, or leave it out with --ignore"
    facts += [_blocker("not_played", sentence, advice) for sentence in info.passed_over]
    # pytest shows a failed assert as a failed test, so it is counted with the ordinary failures.
    failed_tests = info.ordinary_failures
    first_assert = None
    for arm, _ in pairing.candidates:
        cover = Cover(policy, arm, targets)
        for line, case_ids in _gather(cover, labels, not_reached).items():
            if unfinished and line.kind in ("not_played", "missing"):
                continue  # The run's end blocks by itself, and is the cause of these.
            fact = _fact(line, case_ids, cover, info)
            is_assert = line.kind == "failed" and line.metric == arm.suite.name
            if is_assert and line.treatment is Treatment.BLOCKS:
                failed_tests += len(case_ids)
                first_assert = first_assert or fact
            else:
                facts.append(fact)
    facts.sort(key=lambda fact: (fact.treatment is not Treatment.BLOCKS, fact.exit_code))
    if unfinished:
        why = f"the run stopped: {stopped}" if stopped else "the run did not finish"
        facts.insert(0, _blocker("stopped", why, f"go on with --oloproof-resume={info.id}"))
    if failed_tests:
        explanation = count(failed_tests, "ordinary test failure")
        fact = attrs.evolve(first_assert or _blocker("ordinary", ""), explanation=explanation)
        if info.ordinary_failures:
            fact = attrs.evolve(fact, kind="ordinary", advice="fix the tests that pytest reports")
        facts.insert(0, fact)
    return facts


def _blocker(kind: str, explanation: str, advice: str = "", **where: Any) -> Fact:
    return Fact(
        kind=kind,
        treatment=Treatment.BLOCKS,
        explanation=explanation,
        advice=advice,
        exit_code=_EXIT_CODES.get(kind, 3),
        **where,
    )


def _dropped(pairing: Pairing, policy: Policy) -> Iterator[Fact]:
    """The baseline's suites and checks that a `"*"` would compare, if this run still had them.

    A rule that names such a metric is refused. With `"*"`, a module that skips itself, a deleted
    test or a deleted check would otherwise take its regressions out of the gate.
    """
    stars = [rule for rule in policy.rules if rule.metric == EVERY and rule.needs_baseline]

    def compared(suite: Suite) -> set[str]:
        return {series.name for rule in stars for series in policy.named(rule, suite)}

    def gone(what: str, name: str, mend: str, **where: str) -> Fact:
        advice = f"{mend}; or list it in report_only: [{name}] until the next baseline"
        return _blocker("not_played", f"the baseline's {what} is not in this run", advice, **where)

    for old, new in pairing.successors:
        if new is not None:
            for name in sorted(compared(attrs.evolve(old, name=new.name)) - compared(new)):
                what = f'pass rate "{name}" of {new.name}'
                yield gone(what, name, "put it back", suite=new.name, metric=name)
        elif compared(old) and old.name not in policy.report_only:
            mend = "collect its test, or give the rule a suite"
            yield gone(f"suite {old.name}", old.name, mend, suite=old.name)


@attrs.frozen
class _Line:
    """What the troubles that share a line of the account have in common."""

    kind: str
    metric: str | None
    treatment: Treatment
    in_replay: bool = False


def _gather(
    cover: Cover, labels: Collection[FailedLabel], not_reached: Collection[TrialKey]
) -> dict[_Line, list[str]]:
    """One system's troubles, with a case id for each conversation that had one."""
    arm = cover.arm
    lines: dict[_Line, list[str]] = collections.defaultdict(list)

    def enter(case: Case, trial: Trial | None, in_replay: bool) -> None:
        own: dict[_Line, None] = {}  # A conversation counts once, however many turns failed.
        for trouble in troubles(arm.suite, trial):
            metric = trouble.spec.criterion if trouble.spec else None
            treatment = cover.settle(trouble, case, trial)
            own[_Line(trouble.kind, metric, treatment, in_replay)] = None
        for line in own:
            lines[line].append(case.id)

    for case, trial in arm:
        if not not_reached or arm.key_of(case) not in not_reached:
            enter(case, trial, in_replay=False)
    cases = {case.id: case for case in arm.suite.cases} if arm.replays else {}
    for replay in arm.replays:
        enter(cases[replay.trial.case_id], replay.trial, in_replay=True)

    specs = {spec.criterion: spec for spec in arm.suite.evaluators}
    own = [(key, criterion) for key, criterion in labels if key[:2] == (arm.suite.name, arm.system)]
    for key, criterion in sorted(own):
        treatment = cover.treatment(specs[criterion])
        # A judge with no rule only reports, since it may be wrong. A person's word is evidence.
        if treatment is Treatment.NOT_GATED:
            treatment = Treatment.BLOCKS
        lines[_Line("labelled", criterion, treatment)].append(key[2])
    return lines


def _fact(line: _Line, case_ids: list[str], cover: Cover, info: RunInfo) -> Fact:
    """One line of the account in words, with what to do if it blocks."""
    suite = cover.arm.suite
    some_played = count(len(case_ids), "replay" if line.in_replay else "conversation")
    subject = f"the asserts of {suite.name}" if line.metric == suite.name else f'"{line.metric}"'
    explanation = {
        "failed": f"{subject} failed in {some_played}",
        "missing": f"{subject} gave no verdict on {some_played}",
        "labelled": f"people failed {some_played} on {subject}",
        "crashed": f"{some_played} of {suite.name} crashed",
        "not_played": f"{some_played} of {suite.name} did not run",
    }[line.kind]
    if sum(system != "baseline" for system in suite.systems) > 1:
        explanation += f" [{cover.arm.system}]"
    where: dict[str, Any] = {
        "suite": suite.name,
        "system": cover.arm.system,
        "metric": line.metric,
        "case_ids": tuple(dict.fromkeys(case_ids)),
    }
    if line.treatment is not Treatment.BLOCKS:
        return Fact(kind=line.kind, treatment=line.treatment, explanation=explanation, **where)
    if line.metric is not None:
        explanation += ", and no rule measures that"
    elif cover.held:
        unchecked = ("its asserts" if s.type_name == BODY else s.criterion for s in cover.held)
        explanation += f", which leaves {some(unchecked, 3)} unchecked"
    return _blocker(line.kind, explanation, _way_on(line, cover, info), **where)


def _way_on(line: _Line, cover: Cover, info: RunInfo) -> str:
    """What to type: mend the cause, or else have the policy measure or waive it."""
    arm = cover.arm
    names = [line.metric] if line.metric else [spec.criterion for spec in cover.held]
    mend = f"read why with: oloproof inspect {info.id} --failures"
    if line.kind == "not_played":
        mend = "run every test, with none skipped or deselected"
        if info.capped:
            mend = f"go on with --oloproof-resume={info.id}"
        elif info.status is Status.STOPPED_EARLY:
            mend = "run again under this policy"
        elif any(trial.reuse and trial.reuse.refused for trial in arm.trials.values()):
            mend = "run with --oloproof-reuse and a key, since they need live calls"
        elif not arm.trials:
            mend = "run it, or give pytest only the other files"
            names = []
    waive = f"report_only: [{', '.join(names or [arm.suite.name])}]"
    if not names:
        return f"{mend}; or waive it with {waive}"
    rule = f"{{metric: {names[0]}, max_failures: N}}"
    return f"{mend}; or add a rule such as {rule}, or waive it with {waive}"
