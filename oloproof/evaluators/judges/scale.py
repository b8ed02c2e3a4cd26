"""The values that a judge may give: how they are asked for, and how a reply is checked."""

from __future__ import annotations

import json
import math
import typing
from typing import Any

import attrs

from oloproof.model.case import Verdict
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.words import suggest
from oloproof.providers.text import object_schema, read_object


@attrs.frozen(kw_only=True)
class Scale:
    """Labels if it has any, else numbers if it has bounds, else pass or fail."""

    key: str = "value"
    labels: tuple[str, ...] = ()
    passing: tuple[str, ...] = ()
    bounds: tuple[float, float] | None = None
    whole: bool = False
    minimum: float | None = None
    """The lowest score that passes."""

    @property
    def wanted(self) -> str:
        if self.labels:
            return "one of " + ", ".join(json.dumps(x, ensure_ascii=False) for x in self.labels)
        if self.bounds:
            noun = "an integer" if self.whole else "a number"
            return f"{noun} from {self.bounds[0]:g} to {self.bounds[1]:g}"
        return "true or false"

    @property
    def schema(self) -> dict[str, Any]:
        value: dict[str, Any] = {"type": "boolean"}
        if self.labels:
            value = {"type": "string", "enum": list(self.labels)}
        elif self.bounds:
            value = {"type": "integer" if self.whole else "number"}
            low, high = map(int, self.bounds)
            if self.whole and high - low <= 100:  # Providers refuse `minimum` and `maximum`.
                value["enum"] = list(range(low, high + 1))
        return object_schema(rationale={"type": "string"}, **{self.key: value})

    def read(self, reply: str) -> Verdict:
        found = read_object(reply)
        keys = [self.key] if self.labels or self.bounds else ["pass", "value"]
        values = [self._checked(found[key]) for key in keys if key in found]
        if len(set(values)) != 1:
            raise Unavailable(f'the reply has no single verdict in "{self.key}": {reply!r:.200}')
        rationale = str(found.get("rationale") or "")
        if self.minimum is None:
            return Verdict(values[0], rationale=rationale)
        return Verdict(
            values[0] >= self.minimum, rationale=rationale, metadata={"score": values[0]}
        )

    def _checked(self, value: Any) -> Any:
        if self.labels:
            word = str(value).strip().casefold() if type(value) in (str, int) else None
            for label in self.labels:
                if word == label.casefold():
                    return label
        elif self.bounds:
            low, high = self.bounds
            if _is_number(value) and low <= value <= high and not (self.whole and value % 1):
                return float(value)
        elif isinstance(value, bool):
            return value
        raise Unavailable(f"the judge's verdict must be {self.wanted}; found {value!r:.80}")


PASS_OR_FAIL = Scale(key="pass")


def read_scale(owner: str, kind: Any, passing: Any = None, score_range: Any = None) -> Scale:
    """The scale for a `feedback_value_type`, as Python or YAML writes it."""
    if typing.get_origin(kind) is typing.Literal:
        kind = typing.get_args(kind)
    if kind in (int, "int", float, "float"):
        return _numbers(owner, kind in (int, "int"), passing, score_range)
    if score_range is not None:
        raise SetupError(f"{owner}: score_range needs feedback_value_type int or float")
    if isinstance(kind, list | tuple):
        return _labels(owner, kind, passing)
    if kind not in (bool, "bool"):
        raise SetupError(
            f'{owner}: feedback_value_type must be bool, int, float, Literal["a", "b"] or a list '
            f"of labels; found {kind!r:.80}"
        )
    if passing is not None and passing is not True:
        raise SetupError(f"{owner}: true passes a bool judge; word it so, and remove passing")
    return Scale()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _numbers(owner: str, whole: bool, passing: Any, bounds: Any) -> Scale:
    if not (
        isinstance(bounds, list | tuple)
        and len(bounds) == 2
        and all(
            _is_number(end) and math.isfinite(end) and not (whole and end % 1) for end in bounds
        )
        and bounds[0] < bounds[1]
    ):
        raise SetupError(
            f"{owner} needs score_range, its lowest and highest {'integer' if whole else 'score'}, "
            f"such as (1, 5); found {bounds!r:.80}"
        )
    low, high = bounds
    if passing is not None and not (_is_number(passing) and low < passing <= high):
        raise SetupError(
            f"{owner}: passing is the lowest score that passes, above {low:g} and at most "
            f"{high:g}; found {passing!r:.80}"
        )
    minimum = None if passing is None else float(passing)
    return Scale(bounds=(float(low), float(high)), whole=whole, minimum=minimum)


def _labels(owner: str, given: Any, passing: Any) -> Scale:
    labels = tuple(str(x).strip() for x in given if _is_number(x) or isinstance(x, str))
    if len({label.casefold() for label in labels if label}) < max(len(given), 2):
        raise SetupError(
            f"{owner} needs two or more labels, each a different word (for true and false, use "
            f"bool); found {given!r:.80}"
        )
    if not isinstance(passing, list | tuple | set | frozenset):
        passing = () if passing is None else [passing]
    chosen = {str(label) for label in passing}
    if unknown := chosen.difference(labels):
        word = min(unknown)
        raise SetupError(
            f'{owner}: passing names "{word}", no label of it; {suggest(word, labels)}'
        )
    if len(chosen) == len(labels):
        raise SetupError(f"{owner}: passing names every label, so nothing could fail; remove one")
    return Scale(labels=labels, passing=tuple(label for label in labels if label in chosen))
