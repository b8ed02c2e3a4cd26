"""One person's sitting at `oloproof review`: what they are shown and say, and when to stop."""

from __future__ import annotations

import functools
import shlex
import sys
from collections.abc import Collection
from typing import Any

import attrs

from oloproof.calibration.audits import FEWEST_LABELS, can_audit, find_audit, sample_reaching
from oloproof.gate.conclude import conclude
from oloproof.gate.judged import AUDIT_NEEDED, JUDGE_MATTERS
from oloproof.gate.pairing import within_run
from oloproof.gate.policy import Policy
from oloproof.labelling import samples
from oloproof.labelling.given import GivenLabels
from oloproof.labelling.samples import Sample, Typed, sides_of
from oloproof.model.result import Decision, State
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Validation
from oloproof.model.words import some
from oloproof.reports.html import review_html
from oloproof.reports.html.cases import question_data, task_data
from oloproof.reports.wording import judge_id
from oloproof.store.labels import LabelStore
from oloproof.store.project import Project, StoredRun

Data = dict[str, Any]

FIRST_SAMPLE = 60
_LABELS_HELP = {AUDIT_NEEDED, JUDGE_MATTERS, "interval_overlaps_threshold"}


def next_commands(
    project: Project, judge: EvaluatorSpec, by: str, reference: str
) -> list[tuple[str, str]]:
    """What to type once labels are given on a run or a log, each with what it is for."""
    if not judge.is_judge:
        sort = f"oloproof failures {shlex.quote(reference)} --model MODEL"
        draft = "oloproof evaluators draft CRITERION --model MODEL --out rubric.md"
        return [
            ("Read the labels and notes", "oloproof labels list"),
            ("Have a model sort the notes into themes", sort),
            ("Have it draft a judge's rubric from them", draft),
        ]
    is_newest = GivenLabels(project).versions(judge.criterion)[:1] == [judge]
    name = judge.criterion if is_newest else judge_id(judge)
    command = shlex.join(["oloproof", "evaluators", "validate", name, "--by", by])
    return [("Measure the judge against the labels", command)]


@attrs.frozen
class Progress:
    """Where the labelling stands."""

    size: int
    """The sample to label up to: the first, or else the next at which an audit is decided."""
    settled: bool
    """Whether to stop, since the rules are decided or no more labels on this run could help."""
    message: str


@attrs.define
class Sitting:
    """Nothing that this gives out has a verdict, a system's name or another person's label."""

    project: Project
    found: StoredRun
    judge: EvaluatorSpec
    by: str = attrs.field(converter=samples.person)
    reference: str
    """What the person typed to name the run or the log."""
    first_size: int | None
    """With none, an audit that was begun goes on to its next size."""
    seed: int
    policy: Policy
    sample: Sample = attrs.field(init=False)
    _committed: dict[str, Data] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        given = GivenLabels(self.project)
        own = (label for label in given.committed(self.judge) if label.by == self.by)
        self._committed = {label.item: {"label": label.people} for label in own}
        size = self.first_size
        if size is None:
            size = self.progress().size if given.audits(self.judge) else FIRST_SAMPLE
        self._take(samples.draw(self.project, self.found, self.judge, size, self.seed))

    def _take(self, sample: Sample) -> None:
        sample.record(())
        self.sample = sample

    def _larger(self, progress: Progress) -> Sample:
        now = len(self.sample.drawn)
        size = progress.size if progress.size > now else 2 * now
        return samples.draw(self.project, self.found, self.judge, size, self.seed)

    def resume(self) -> None:
        """Go on with the larger sample that an earlier sitting had begun."""
        while (done := len(self.labels())) == len(self.sample.drawn):
            larger = self._larger(self.progress())
            if len(self.labels(larger)) == done:
                return
            self._take(larger)

    def grow(self) -> None:
        """Extend a sample that is fully labelled, so a second tab cannot do it again."""
        if len(self.labels()) == len(self.sample.drawn):
            self._take(self._larger(self.progress()))

    def labels(self, sample: Sample | None = None) -> dict[str, Data]:
        """This person's labels on the sample, by question, whichever tab or process took them."""
        said = dict(self._committed)
        with LabelStore(self.project.store) as store:
            for one in store.listed():
                if one.by == self.by and self.judge.matches(one.judge.fingerprint):
                    note = self.sample.masker.text(one.note)
                    said[one.item] = {"label": one.answer, "note": note, "turn": one.note_turn}
        return {
            label_id: found | {"label": self._as_shown(found["label"], verdict.item)}
            for label_id, verdict in (sample or self.sample).drawn.items()
            if (found := said.get(verdict.item))
        }

    def _as_shown(self, answer: str, item: str) -> str:
        """A pair's answer is stored as the side that won, which the page must not know."""
        if self.judge.scope != "pair":
            return answer
        return {side: letter for letter, side in sides_of(item).items()}.get(answer, answer)

    def state(self) -> Data:
        return {"ids": list(self.sample.drawn), "labels": self.labels()}

    def questions(self, ids: Collection[str]) -> dict[str, Data]:
        """They are recorded too, so that their labels can be imported with no server."""
        sample = self.sample
        sample.record(ids)
        return {x: question_data(*sample.shown(x), sample.drawn[x].transcript.turn) for x in ids}

    def page(self, *, to_send: bool = False) -> bytes:
        """The page that a server backs, or else one that holds every conversation itself."""
        task = task_data(self.judge, rubric=self.sample.rubric, context=self.sample.context)
        data = {"by": self.by, **task, **self.state()}
        if self.judge.scope == "case":
            data["drawn_from"] = sum(len(arm.trials) for arm in self.found.arms)
        if to_send:
            data["questions"] = self.questions(self.sample.drawn)
        return review_html(data).encode(errors="backslashreplace")

    def save(self, typed: Typed) -> None:
        """A label of None takes this person's label back."""
        if typed.label is None:
            with LabelStore(self.project.store) as store:
                store.withdraw(typed.label_id, self.by)
            return
        self.sample.record([typed.label_id])
        samples.store_labels(self.project, [typed], self.by, replace=True)

    def ending(self) -> Data:
        """Whether to stop, how many `more` could be labelled, and what comes next."""
        progress = self.progress()
        more = len(self._larger(progress).drawn) - len(self.sample.drawn)
        advice = progress.message if more or self.judge.is_judge else ""
        return {
            "settled": progress.settled,
            "advice": self.sample.masker.text(advice),
            "more": more,
            "commands": next_commands(self.project, self.judge, self.by, self.reference),
        }

    def progress(self) -> Progress:
        """How the labels given so far leave the policy's `min` and `max` rules on the judge.

        With no such rule there is nothing to settle, and a sample that is finished is enough.
        """
        judge = self.judge
        found = self.found
        if not judge.is_judge:
            message = "You can stop here. If the last few still surprised you, label some more."
            return Progress(0, True, message)
        if not can_audit(judge):
            return Progress(FIRST_SAMPLE, True, "The next step is to validate the judge.")
        known = [*GivenLabels(self.project).for_the_gate([judge]), *found.run.validations]
        metric = judge.deciding[0]
        audits = {
            (arm.suite.name, arm.system): find_audit(found.run.id, arm, judge, metric, known, 1)
            for arm in found.arms
            if any(judge.matches(spec.fingerprint) for spec in arm.suite.evaluators)
        }
        size_of = functools.partial(sample_reaching, found.arms, judge, self.seed)
        now = size_of({key: len(x.values) + len(x.unreached) for key, x in audits.items()})
        has_looks = any(audit.ahead or audit.has_grown for audit in audits.values())
        if not has_looks and now < (everything := size_of(dict.fromkeys(audits, sys.maxsize))):
            message = f"An audit needs {FEWEST_LABELS} labels or more."
            return Progress(min(FIRST_SAMPLE, everything), False, message)
        decisions = self._decisions(known)
        undecided = [x for x in decisions if x.state is State.INSUFFICIENT_EVIDENCE]
        waiting = {(x.measured.suite, x.system) for x in undecided if _LABELS_HELP & {*x.reasons}}
        if not decisions:
            waiting = {key for key, audit in audits.items() if audit.unreached or audit.beyond}
        looks = {key: x.ahead[0].draws for key, x in audits.items() if key in waiting and x.ahead}
        if size := size_of(looks):
            message = f"It is not settled yet. Label on to {size:,}, where it is next decided."
            return Progress(size, False, message)
        return Progress(now, True, _why_to_stop(decisions, undecided))

    def _decisions(self, known: list[Validation]) -> list[Decision]:
        """The decisions that an audit of this judge bears on."""
        policy = self.policy
        arms = self.found.arms
        metrics = self.judge.metrics
        rules = tuple(
            rule
            for rule in policy.rules
            if rule.kind in ("min", "max")
            and any(x.name in metrics for arm in arms for x in policy.named(rule, arm.suite))
        )
        if not rules:
            return []
        info = self.found.run.info
        pairing = within_run(arms, None if self.found.system else info.baseline)
        # `report_only` may name a check of a baseline, which is not here.
        result = conclude(info, pairing, attrs.evolve(policy, rules=rules, report_only={}), known)
        return [decision for decision in result.decisions if decision.metric in metrics]


def _why_to_stop(decisions: list[Decision], undecided: list[Decision]) -> str:
    if not decisions:
        return "This sample is finished. If a rule needs more labels, the gate will say how many."
    if undecided:
        names = some(dict.fromkeys(decision.rule_id for decision in undecided))
        return f"You can stop: more labels on this run cannot settle {names}. The gate says why."
    states = dict.fromkeys(f"{decision.rule_id} is {decision.state}" for decision in decisions)
    return f"You can stop, as it is settled: {some(states)}."
