"""Which conversations stand behind a rule or a cause, and their addresses within the report."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from urllib.parse import urlencode

from oloproof.model.case import Judgment, Trial, TrialKey
from oloproof.model.result import Comparison, Decision, Result, State
from oloproof.model.run import Arm
from oloproof.model.spec import EvaluatorSpec
from oloproof.reports import causes, wording


class Links:
    """scripts/report.js reads the addresses that this writes."""

    def __init__(self, result: Result) -> None:
        self.candidates = [arm for arm in result.arms if not arm.is_baseline]
        self.titles: dict[str, str] = {}
        """What each set of conversations is, by its name."""
        self._arms = {(arm.suite.name, arm.system): arm for arm in result.arms}
        self._numbers = {(arm.suite.name, arm.system): n for n, arm in enumerate(self.candidates)}
        self._pairs = {(pair.suite, pair.system): pair for pair in result.comparisons}
        self._sets: dict[TrialKey, list[str]] = collections.defaultdict(list)
        self._of_decision: dict[int, tuple[str, int]] = {}
        for number, decision in enumerate(result.decisions, 1):
            arm = self._arms.get((decision.measured.suite, decision.system))
            if arm is None or decision.state is State.PASS:
                continue
            keys = set(self._counting_against(decision, arm)) - result.not_reached
            title = f"Counts against {wording.rule_name(decision, result)}"
            self._add(f"rule-{number}", title, keys)
            self._of_decision[id(decision)] = f"rule-{number}", len({key[2] for key in keys})
        for number, cause in enumerate(causes.causes(result.failure_groups), 1):
            self._add(f"cause-{number}", f"One cause: {causes.title(cause)}", cause.trials)

    def _add(self, name: str, title: str, keys: Iterable[TrialKey]) -> None:
        self.titles[name] = title
        for key in keys:
            self._sets[key].append(name)

    def _counting_against(self, decision: Decision, arm: Arm) -> Iterator[TrialKey]:
        """The planned trials that hold a rule back: by their values, or by having none."""
        spec = evaluator_of(decision, arm)
        moved = self._moved(decision, arm, spec)
        lost = {
            preference.key
            for preference in arm.preferences
            if preference.judgment.criterion == decision.metric
            and preference_outcome(preference.judgment)[0] in ("fail", "missing")
        }
        in_slice = None if decision.measured.case_ids is None else set(decision.measured.case_ids)
        for case, trial in arm:
            key = arm.suite.name, arm.system, case.id, case.repeat
            if in_slice is not None and case.id not in in_slice:
                continue
            if case.id in moved or key in lost or (spec and _holds_back(decision, spec, trial)):
                yield key

    def _moved(self, decision: Decision, arm: Arm, spec: EvaluatorSpec | None) -> set[str]:
        """The cases that got worse; for a rule with a limit on each side, those that changed."""
        if (found := decision.regressions) is not None:
            is_broad = "more_failures_than_baseline" in decision.reasons
            return {*found.broke, *found.unknown, *(found.flaky if is_broad else ())}
        pair = self.comparison_of(arm)
        if pair is None or spec is None or not decision.measured.baseline:
            return set()
        sides = [pair.worse] if None in decision.limits else [pair.worse, pair.better]
        return {case for side in sides for case, names in side.items() if spec.criterion in names}

    def number_of(self, arm: Arm) -> int:
        return self._numbers[arm.suite.name, arm.system]

    def comparison_of(self, arm: Arm) -> Comparison | None:
        return self._pairs.get((arm.suite.name, arm.system))

    def baseline_of(self, arm: Arm) -> Arm | None:
        pair = self.comparison_of(arm)
        return self._arms[pair.baseline_suite, pair.baseline] if pair else None

    def to_trial(self, key: TrialKey) -> list[str]:
        """The names of the sets that hold a trial."""
        return self._sets.get(key, [])

    def n_against(self, decision: Decision) -> int:
        """How many cases count against a rule that did not pass."""
        return self._of_decision.get(id(decision), ("", 0))[1]

    def decision(self, decision: Decision) -> str:
        return "#" + urlencode({"only": self._of_decision[id(decision)][0]})

    def cause(self, number: int) -> str:
        return "#" + urlencode({"only": f"cause-{number}"})

    def tagged(self, tag: str) -> str:
        return "#" + urlencode({"show": tag})

    def metadata(self, key: str, value: str) -> str:
        return "#" + urlencode({"q": f'meta:"{key}={value}"'}, errors="replace")

    def case(self, suite: str, system: str, case_id: str, repeat: int | None = None) -> str | None:
        """None for a baseline, whose trials are shown with its candidate's."""
        number = self._numbers.get((suite, system))
        if number is None:
            return None
        fields: dict[str, object] = {"case": case_id}
        if number:
            fields["arm"] = number
        if repeat is not None:
            fields["trial"] = f"t{repeat}"
        return "#" + urlencode(fields, errors="replace")


def evaluator_of(decision: Decision, arm: Arm) -> EvaluatorSpec | None:
    """None for a pairwise judge, whose verdicts are in no trial."""
    name = decision.metric.removesuffix(f".pass^{decision.measured.power}")
    return next((spec for spec in arm.suite.evaluators if name in spec.metrics), None)


def is_beyond(decision: Decision, spec: EvaluatorSpec, judgment: Judgment) -> bool:
    """Whether a value is on the wrong side of a `min` or a `max`, as a score of 1 may be."""
    if judgment.criterion != spec.criterion or decision.measured.baseline:
        return False
    value = spec.value(judgment, spec.metrics.get(decision.metric))
    least, most = decision.limits
    if value is None:
        return False
    return (least is not None and value < least) or (most is not None and value > most)


def _holds_back(decision: Decision, spec: EvaluatorSpec, trial: Trial | None) -> bool:
    if decision.regressions is not None:
        return False
    own = [j for j in trial.judgments if j.criterion == spec.criterion] if trial else []
    if not own or any(judgment.error is not None for judgment in own):
        return True
    if decision.limits == (None, None):  # The rule counts failures.
        label = spec.metrics.get(decision.metric)
        return any(spec.value(judgment, label) == 0 for judgment in own)
    return any(is_beyond(decision, spec, judgment) for judgment in own)


def preference_outcome(judgment: Judgment) -> tuple[str, str]:
    """A pairwise judge's verdict as `pass`, `fail`, `missing` or nothing, and then in words."""
    if judgment.metadata.get("order_mattered"):
        return "missing", "missing: the two orders disagree"
    if judgment.score is None:
        return "missing", "missing"
    if judgment.score == 0:
        return "", "tie"
    if judgment.score > 0:
        return "pass", "better than the baseline"
    return "fail", "worse than the baseline"
