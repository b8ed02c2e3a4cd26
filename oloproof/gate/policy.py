"""The policy and its rules: what a release must show. Anything doubtful in the file is refused."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from oloproof.files import Located, normal_word, read_yaml
from oloproof.metrics.values import Series, Standards, pairwise_series, series_of
from oloproof.model.errors import SetupError
from oloproof.model.result import State
from oloproof.model.run import Suite
from oloproof.model.spec import BODY, EvaluatorSpec
from oloproof.model.words import count, suggest

COMPARISONS = ("superiority", "non_inferiority", "equivalence")
_WITH_MARGIN = ("non_inferiority", "equivalence")
_COUNTS = ("max_failures", "max_regressions")
_THRESHOLDS = ("min", "max", *_COUNTS)
EVERY = "*"
"""As a rule's metric or in `report_only`, this stands for every evaluator."""
NO_VALUE = "(none)"
"""Stands for a metadata key that a row does not have."""
MISSING_MATTERS = "missing_could_change_outcome"
_BLOCKABLE = frozenset(State) - {State.PASS}
_FINDINGS = {
    "min": {
        "lower_bound_meets_minimum": "the whole interval meets the minimum",
        "upper_bound_below_minimum": "the whole interval is under the minimum",
        "interval_overlaps_threshold": "the interval lies on both sides of the threshold",
    },
    "max": {
        "upper_bound_meets_maximum": "the whole interval meets the maximum",
        "lower_bound_above_maximum": "the whole interval is over the maximum",
        "interval_overlaps_threshold": "the interval lies on both sides of the threshold",
    },
    "superiority": {
        "difference_above_zero": "the candidate is better",
        "difference_below_zero": "the candidate is not better",
        "interval_overlaps_zero": "the candidate may or may not be better",
    },
    "non_inferiority": {
        "lower_bound_above_margin": "any loss is within the margin",
        "upper_bound_below_margin": "the loss is larger than the margin",
        "interval_overlaps_margin": "a loss larger than the margin is not ruled out",
    },
    "equivalence": {
        "interval_within_margins": "any change is within the margins",
        "interval_outside_margins": "the change is larger than the margins",
        "interval_overlaps_margins": "a change larger than the margins is not ruled out",
    },
}
"""For each rule on an interval, its reason and words for a PASS, for a FAIL and for neither."""


@attrs.frozen(kw_only=True)
class Rule:
    """One entry of a policy's `rules`."""

    id: str
    metric: str
    kind: str
    """A comparison, a threshold's key, or `review` for a rule that only asks for one."""
    limit: float = 0.0
    """The threshold, the number of failures or regressions, or the margin."""
    lower_is_better: bool = False
    suite: str | None = None
    where: Mapping[str, tuple[str, ...]] = attrs.Factory(dict)
    by: str | None = None
    requires_manual_review: bool = False
    max_missing_fraction: float | None = None
    judge_errors: str | None = None
    """None where the policy does not say, since the default depends on the kind of rule."""
    population: str = "traffic"
    places: Mapping[str, str] = attrs.Factory(dict)
    """The `file:line` of each key."""

    @property
    def compares(self) -> bool:
        """Whether it tests the interval of a difference."""
        return self.kind in COMPARISONS

    @property
    def counts(self) -> bool:
        """Whether it counts cases, and so rests on no interval."""
        return self.kind in _COUNTS

    @property
    def needs_baseline(self) -> bool:
        return self.compares or self.kind == "max_regressions"

    @property
    def window(self) -> tuple[float | None, float | None]:
        """The least and the most that the interval may hold. None is no limit."""
        match self.kind:
            case "min":
                return self.limit, None
            case "max":
                return None, self.limit
            case "equivalence":
                return -self.limit, self.limit
            case "superiority" | "non_inferiority":
                # Subtracting from 0 keeps a margin of zero from being printed as -0.
                return (None, self.limit) if self.lower_is_better else (0 - self.limit, None)
        return None, None

    @property
    def requirement(self) -> str:
        """What it asks, in words."""
        way = " (lower is better)" if self.lower_is_better else ""
        return {
            "min": f"at least {self.limit:g}",
            "max": f"at most {self.limit:g}",
            "max_failures": f"at most {count(int(self.limit), 'failure')}",
            "max_regressions": f"at most {count(int(self.limit), 'regression')}",
            "superiority": f"better than the baseline{way}",
            "non_inferiority": f"no more than {self.limit:g} worse than the baseline{way}",
            "equivalence": f"within {self.limit:g} of the baseline",
            "review": "reviewed by a person",
        }[self.kind]

    def state(self, bounds: tuple[float, float]) -> State:
        """What it makes of an interval."""
        lower, upper = bounds
        least, most = self.window
        if self.kind == "superiority":  # A tie is not better.
            lower, upper = (-upper, -lower) if self.lower_is_better else bounds
            inside = lower > 0
            outside = upper <= 0
        else:
            inside = (least is None or lower >= least) and (most is None or upper <= most)
            outside = (least is not None and upper < least) or (most is not None and lower > most)
        if inside:
            return State.PASS
        return State.FAIL if outside else State.INSUFFICIENT_EVIDENCE

    def finding(self, state: State) -> tuple[str, str]:
        """The reason and the words for a state to which an interval has led."""
        passed, failed, undecided = _FINDINGS[self.kind].items()
        return {State.PASS: passed, State.FAIL: failed}.get(state, undecided)

    def allows_missing(self, n_missing: int, n_observed: int) -> bool:
        allowed = self.max_missing_fraction
        return allowed is None or n_missing / (n_missing + n_observed) <= allowed

    def error(self, key: str, problem: str) -> SetupError:
        """A complaint about this rule, at the line of a key. A threshold's key is its `kind`."""
        place = self.places.get(key) or self.places[self.kind]
        return SetupError(f'{place}: rule "{self.id}" {problem}')


@attrs.frozen(kw_only=True)
class Policy(Standards):
    """The rules and settings of a policy file. docs/policy.md describes each key."""

    rules: tuple[Rule, ...] = ()
    block_on: frozenset[State] = _BLOCKABLE
    require_validated_evaluators: bool = True
    population: str = "traffic"
    """Of the metrics that are reported. Each rule has its own."""
    stop_early: bool = False
    max_changed_fraction: float = 0.0
    report_only: Mapping[str, str] = attrs.Factory(dict)
    """The metrics that may fail with no rule on them, each with the `file:line` that says so."""

    def named(self, rule: Rule, suite: Suite) -> list[Series]:
        """The metrics of a suite that a rule names.

        `metric: "*"` names each evaluator's pass rate, but for those that `report_only` lists.
        """
        if rule.suite not in (None, suite.name):
            return []
        metrics = series_of(suite) | pairwise_series(suite)
        if rule.metric != EVERY:
            return [metrics[rule.metric]] if rule.metric in metrics else []
        return [
            series
            for name, series in metrics.items()
            if series.is_pass_rate
            and not (series.is_pairwise or series.spec.type_name == BODY)
            and name not in self.report_only
        ]

    def waives(self, spec: EvaluatorSpec) -> bool:
        """Whether `report_only` covers an evaluator. The test's own asserts must be named."""
        if EVERY in self.report_only and spec.type_name != BODY:
            return True
        return spec.criterion in self.report_only


def load_policy(
    source: str | os.PathLike[str] | Mapping[str, Any], name: str | None = None
) -> Policy:
    """Read a policy from a file, or from the mapping that the file would hold."""
    if isinstance(source, Mapping):
        root = Located(source, "policy")
    else:
        root = read_yaml(Path(source), name or str(source))
    if root.value is None:
        raise root.error("the policy is empty; it needs rules")
    keys = root.keys("the policy", ["rules", *_POLICY_KEYS])
    settings = {key: read(key, keys[key]) for key, read in _POLICY_KEYS.items() if key in keys}
    if settings.pop("version", 1) != 1:
        raise keys["version"].error("this release reads policy version 1; upgrade pytest-oloproof")
    if "rules" not in keys or not keys["rules"].value:
        raise keys.get("rules", root).error("the policy has no rules, so it could never block")
    warn_on = settings.pop("warn_on", frozenset())
    if both := warn_on & settings.setdefault("block_on", _BLOCKABLE - warn_on):
        raise keys["warn_on"].error(f"{min(both)} is in both block_on and warn_on; keep one")
    inherited = {key: settings.pop(key) for key in _INHERITED_KEYS if key in settings}
    rules: dict[str, Rule] = {}
    for entry in keys["rules"].items("rules"):
        rule = _rule(entry, inherited)
        if rule.id in rules:
            first = rules[rule.id].places["metric"]
            raise entry.error(f'rule id "{rule.id}" is already used at {first}; give each its own')
        rules[rule.id] = rule
    settings["population"] = inherited.get("population", "traffic")
    return Policy(rules=tuple(rules.values()), **settings)


def _rule(entry: Located, inherited: Mapping[str, Any]) -> Rule:
    keys = entry.keys("a rule", _RULE_KEYS)
    if "metric" not in keys:
        raise entry.error('a rule needs a "metric"')
    fields = {**inherited, **{key: _RULE_KEYS[key](key, keys[key]) for key in keys}}
    named = f'rule "{fields.setdefault("id", fields["metric"])}"'
    tests = [key for key in (*_THRESHOLDS, "kind") if key in keys]
    if len(tests) > 1 or not (tests or fields.get("requires_manual_review")):
        found = f"has {' and '.join(tests)}" if tests else "tests nothing"
        raise entry.error(f"{named} {found}; give one of {', '.join(_THRESHOLDS)} or kind")
    kind = fields.setdefault("kind", tests[0] if tests else "review")
    if kind in _WITH_MARGIN and "margin" not in keys:
        raise entry.error(f"{named} needs a margin: the largest change you would accept")
    for key, kinds in ("margin", _WITH_MARGIN), ("direction", COMPARISONS):
        if key in keys and kind not in kinds:
            raise keys[key].error(f"{named}: a {kind} rule takes no {key}; remove it")
    limit = fields.pop("margin" if kind in _WITH_MARGIN else kind, 0.0)
    if kind in _COUNTS and (limit < 0 or not limit.is_integer() or "%" in str(keys[kind].value)):
        raise keys[kind].error(f"{named}: {kind} is a count, 0 or more")
    lower_is_better = fields.pop("direction", None) == "lower" or kind == "max"
    places = {key: value.where for key, value in keys.items()}
    return Rule(limit=limit, lower_is_better=lower_is_better, places=places, **fields)


def slice_value(value: Any) -> str:
    """A metadata value as text, since a spreadsheet's `3` and a policy's `3` differ in type."""
    if value is None:
        return NO_VALUE
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def percent_hint(number: float) -> str:
    return f'; did you mean {number / 100:g} or "{number:g}%"?' if 1 < number <= 100 else ""


# Each of the rest reads one key's value, and the tables at the end say which reads which.

_Reader = Callable[[str, Located], Any]


def _name(key: str, entry: Located) -> str:
    if not isinstance(entry.value, str | int) or not str(entry.value).strip():
        raise entry.error(f"{key} must be a name; found {entry.value!r:.80}")
    return str(entry.value).strip()


def _one_of(*choices: str) -> _Reader:
    def read(key: str, entry: Located) -> str:
        for choice in choices:
            if normal_word(choice) == normal_word(entry.value):
                return choice
        raise entry.error(f'{key} cannot be "{entry.value}"; {suggest(str(entry.value), choices)}')

    return read


def _flag(key: str, entry: Located) -> bool:
    word = normal_word(entry.value)
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise entry.error(f"{key} must be true or false; found {entry.value!r:.80}")
    return word in ("true", "yes", "on")


def _number(key: str, entry: Located) -> float:
    text = str(entry.value).strip()
    try:
        number = float(f"{text[:-1].strip()}e-2" if text.endswith("%") else text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise entry.error(f'{key} must be a number such as 0.8 or "80%"; found {text!r:.80}')
    return number


def _fraction(key: str, entry: Located) -> float:
    if not 0 <= (number := _number(key, entry)) <= 1:
        raise entry.error(f"{key} must be from 0 to 1; found {number:g}{percent_hint(number)}")
    return number


def _level(key: str, entry: Located) -> float:
    if not 0.5 <= (level := _fraction(key, entry)) <= 0.9999:
        raise entry.error(f"{key} must be from 0.5 to 0.9999, and is usually 0.95; found {level:g}")
    return level


def _listed(key: str, entry: Located) -> list[Located]:
    if entry.value is None and key == "block_on":
        raise entry.error("block_on has no value; list states, or write [] for none")
    if entry.value is None:
        return []
    return [entry] if isinstance(entry.value, str) else list(entry.items(key))


def _states(key: str, entry: Located) -> frozenset[State]:
    return frozenset(_one_of(*_BLOCKABLE)(key, item) for item in _listed(key, entry))


def _where(key: str, entry: Located) -> dict[str, tuple[str, ...]]:
    if not isinstance(entry.value, Mapping) or not entry.value:
        raise entry.error(f"{key} must map metadata keys to values, as in {{language: de}}")
    return {
        str(name): tuple(map(slice_value, wanted if isinstance(wanted, list | tuple) else [wanted]))
        for name, wanted in entry.value.items()
    }


_INHERITED_KEYS: dict[str, _Reader] = {
    "population": _one_of("traffic", "dataset"),
    "judge_errors": _one_of("bounded", "corrected", "audited"),
    "max_missing_fraction": _fraction,
}
"""The settings that a rule takes from its policy, unless it has its own."""
_POLICY_KEYS: dict[str, _Reader] = {
    "version": _number,
    "confidence_level": _level,
    "block_on": _states,
    "warn_on": _states,
    "report_only": lambda key, entry: {_name(key, x): x.where for x in _listed(key, entry)},
    "require_validated_evaluators": _flag,
    "minimum_evaluator_agreement": _fraction,
    "maximum_evaluator_bias": _fraction,
    "allow_approximate_methods": _flag,
    "difference_method": _one_of("dirichlet", "betting"),
    "stop_early": _flag,
    "max_changed_fraction": _fraction,
    **_INHERITED_KEYS,
}
_RULE_KEYS: dict[str, _Reader] = {
    **dict.fromkeys(["id", "metric", "suite", "by"], _name),
    **dict.fromkeys([*_THRESHOLDS, "margin"], _number),
    "kind": _one_of(*COMPARISONS),
    "direction": _one_of("higher", "lower"),
    "where": _where,
    "requires_manual_review": _flag,
    **_INHERITED_KEYS,
}
