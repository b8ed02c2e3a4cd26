"""Addresses within the report, from a rule, a cause or a case's id to its conversations."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from urllib.parse import urlencode

from oloproof.model.case import TrialKey
from oloproof.model.result import Comparison, Decision, Result, State
from oloproof.model.run import Arm
from oloproof.reports import causes, wording
from oloproof.reports.html.suspects import counting_against


class Links:
    """scripts/address.js reads the addresses that this writes."""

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
            keys = counting_against(decision, arm, self.comparison_of(arm)) - result.not_reached
            title = f"Counts against {wording.rule_name(decision, result)}"
            self._add(f"rule-{number}", title, keys)
            self._of_decision[id(decision)] = f"rule-{number}", len({key[2] for key in keys})
        for number, cause in enumerate(causes.causes(result.failure_groups), 1):
            self._add(f"cause-{number}", f"One cause: {causes.title(cause)}", cause.trials)

    def _add(self, name: str, title: str, keys: Iterable[TrialKey]) -> None:
        self.titles[name] = title
        for key in keys:
            self._sets[key].append(name)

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
