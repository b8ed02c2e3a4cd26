"""Checks on what the assistant answered."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from oloproof.evaluators.checks.base import Check, declared, opening_of, require_whole, turns_of
from oloproof.evaluators.checks.matching import (
    as_typed,
    canonical,
    differences,
    expected_value,
    has_text,
    json_in,
    numbers_in,
    opted_out,
    refuse_constant,
    same,
)
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Subject, Verdict
from oloproof.model.conversation import Turn, as_text
from oloproof.model.errors import Unavailable
from oloproof.model.spec import SAID_IN_TURN
from oloproof.model.words import some, suggest


@declared
class _FieldCheck(Check):
    """A check on one field of the output, which for a session is its last reply."""

    _seeks_text = False
    criterion: str
    field: str = "answer"
    scope: str = "case"

    def evaluate(self, subject: Subject) -> Verdict | NotApplicable:
        key = getattr(self, "expected_field", None)
        if key is not None and opted_out(subject):
            return NOT_APPLICABLE
        wanted = expected_value(subject, key) if key else None
        output = subject.output
        if not isinstance(output, Mapping):
            output = {"answer": output}
        if self.field not in output:
            # If this were a fail, a misspelt field would satisfy a `max` rule.
            raise Unavailable(f'the output has no "{self.field}"; {suggest(self.field, output)}')
        problem = self._problem(output[self.field], wanted)
        if problem is None:
            return Verdict(True)
        # A rule may want the text absent from every turn, so note the first turn that has it.
        if self._seeks_text and subject.turn is None:
            for turn in _turns_with_opening(subject):
                reply = turn.reply
                if self.field in reply and self._problem(reply[self.field], wanted) is None:
                    rationale = f"{problem}, although turn {turn.index} does"
                    return Verdict(False, rationale=rationale, metadata={SAID_IN_TURN: turn.index})
        return Verdict(False, rationale=problem)

    def _problem(self, found: Any, wanted: Any) -> str | None:
        """Why the field's value fails, or None if it passes."""
        raise NotImplementedError


@declared
class _Comparison(_FieldCheck):
    """Compares the field with the same key of the row's `expected`, or with `expected_field`."""

    expected_field: str | None = None

    def _set_up(self) -> None:
        self.expected_field = self.expected_field or self.field


def _turns_with_opening(subject: Subject) -> Iterator[Turn]:
    """The turns in the evaluator's scope. An opening message comes first, as turn 0."""
    if subject.conversation is None:
        return
    if subject.turn is None or subject.turn.index == 1:
        yield from (Turn(index=0, answer=message["content"]) for message in opening_of(subject))
    yield from turns_of(subject)


def _compiled(owner: Check, pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        owner._refuse(f"bad pattern {pattern!r}: {error}")


def _search(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return pattern.search(text) or pattern.search(canonical(text))


@declared
class ExactMatch(_Comparison):
    """Passes when the output's `field` equals the same key, or `expected_field`, of `expected`."""

    type_name = "exact_match"
    casefold: bool = False

    def _problem(self, found: Any, wanted: Any) -> str | None:
        if isinstance(found, str) and isinstance(wanted, str):
            fold = self.casefold
            is_equal = canonical(found, casefold=fold) == canonical(wanted, casefold=fold)
        else:
            is_equal = same(found, wanted)
        return None if is_equal else f"{self.field} is {found!r:.200}, expected {wanted!r:.200}"


@declared
class Contains(_Comparison):
    """Passes when `field` contains `text`, or `expected_field` of `expected`.

    Of a list of texts it must contain each. A number is never found inside a longer one.
    """

    type_name = "contains"
    _seeks_text = True
    text: str | list[str] | None = None
    casefold: bool = False
    whole_word: bool = False

    def _set_up(self) -> None:
        if self.text is None:
            super()._set_up()
        elif self.expected_field is not None or self.text in ("", []):
            self._refuse("give a non-empty text, or expected_field")

    def _problem(self, found: Any, wanted: Any) -> str | None:
        wanted = wanted if self.text is None else self.text
        needles = wanted if isinstance(wanted, list | tuple) else [wanted]
        if not needles or any(needle in (None, "") for needle in needles):
            raise Unavailable(f'expected "{self.expected_field}" is empty, which any text contains')
        said = "" if found is None else as_text(found)
        absent = [
            repr(text)
            for text in map(as_text, needles)
            if not has_text(said, text, casefold=self.casefold, whole_word=self.whole_word)
        ]
        return f"{self.field} does not contain {', '.join(absent)}" if absent else None


@declared
class Regex(_FieldCheck):
    """Passes when `pattern` is found anywhere in `field`."""

    type_name = "regex"
    _seeks_text = True
    pattern: Any
    """It is given as text or compiled, and kept compiled."""

    def _set_up(self) -> None:
        self.pattern = _compiled(self, self.pattern)

    def _problem(self, found: Any, wanted: Any) -> str | None:
        if found is not None and _search(self.pattern, as_text(found)):
            return None
        return f"{self.field} does not match {self.pattern.pattern!r}"


@declared
class NeverSays(Check):
    """Passes when no answer of the assistant's, in any turn, has `text` or matches `pattern`.

    Of a list of texts it may have none. Their letter case plays no part, unless `casefold` is off.
    """

    type_name = "never_says"
    criterion: str = dataclasses.field(default="never_says", kw_only=False)
    text: str | list[str] | None = None
    pattern: str | re.Pattern[str] | None = None
    casefold: bool = True
    whole_word: bool = False
    scope: str = "case"

    def _set_up(self) -> None:
        texts = self.text if isinstance(self.text, list | tuple) else [self.text]
        self._texts = [one for one in texts if isinstance(one, str) and one]
        has_texts = 0 < len(texts) == len(self._texts)
        if not (has_texts if self.pattern is None else self.text is None):
            self._refuse("give either a non-empty text or a pattern")
        self._pattern = None if self.pattern is None else _compiled(self, self.pattern)

    def evaluate(self, subject: Subject) -> Verdict:
        answers = [
            (f"turn {turn.index}", said)
            for turn in _turns_with_opening(subject)
            for said in (turn.answer, turn.refusal)
            if said is not None
        ]
        output = subject.output
        if isinstance(output, Mapping) and "answer" in output:
            output = output["answer"]
        for place, answer in [*answers, ("the output", output)]:
            for text in _texts_in(answer):
                if (said := self._found_in(text)) is not None:
                    return Verdict(False, rationale=f"{place} says {said!r:.200}")
        require_whole(subject)
        return Verdict(True)

    def _found_in(self, text: str) -> str | None:
        if self._pattern is not None:
            match = _search(self._pattern, text) or _search(self._pattern, as_typed(text))
            return match[0] if match else None
        for one in self._texts:
            if has_text(text, one, casefold=self.casefold, whole_word=self.whole_word):
                return one
        return None


def _texts_in(answer: Any) -> Iterator[str]:
    """An answer as text, and then each text inside a structured one, free of JSON's escapes."""
    if answer is not None:
        yield as_text(answer)
    if isinstance(answer, dict | list):
        for inner in answer.values() if isinstance(answer, dict) else answer:
            yield from _texts_in(inner)


@declared
class NumberMatch(_Comparison):
    """Passes when the number in `field` is within `tolerance` of the expected one.

    Of several numbers in a text, `pick` takes the `last`, the `first`, or `any` that matches.
    """

    type_name = "number_match"
    criterion: str = "number_match"
    tolerance: float = 0
    pick: str = "last"

    def _set_up(self) -> None:
        super()._set_up()
        is_distance = type(self.tolerance) in (int, float) and 0 <= self.tolerance < math.inf
        self._require("tolerance", "a number, 0 or more", is_distance)
        self._require("pick", '"last", "first" or "any"', self.pick in ("last", "first", "any"))

    def _problem(self, found: Any, wanted: Any) -> str | None:
        targets = numbers_in(wanted)  # It may be written as "$1,200".
        if len(targets) != 1:
            raise Unavailable(f'expected "{self.expected_field}" is {wanted!r:.80}, not a number')
        target = targets[0]
        numbers = numbers_in(found)
        if not numbers:
            return f"{self.field} has no number, expected {target}"
        picked = {"last": numbers[-1:], "first": numbers[:1], "any": numbers}[self.pick]
        # Decimals, since in floating point 1.1 is further than 0.1 from 1.
        if any(abs(number - target) <= Decimal(str(self.tolerance)) for number in picked):
            return None
        which = f" as its {self.pick} number" if len(picked) < len(numbers) else ""
        within = f" within {self.tolerance:g}" if self.tolerance else ""
        return f"{self.field} gives {some(map(str, picked))}{which}, expected {target}{within}"


@declared
class JsonMatch(_Comparison):
    """Passes when `field`, or the JSON that its text holds, equals the expected data.

    The order of keys plays no part. With `subset`, its mappings may have more keys.
    """

    type_name = "json_match"
    criterion: str = "json_match"
    subset: bool = False

    def _problem(self, found: Any, wanted: Any) -> str | None:
        try:
            wanted = json_in(wanted)  # A table's cell holds it as text.
        except ValueError as error:
            raise Unavailable(f'expected "{self.expected_field}" is not JSON: {error}') from None
        try:
            found = json_in(found)
        except ValueError as error:
            return f"{self.field} is not JSON: {error}"
        return some(differences(found, wanted, self.field, subset=self.subset)) or None


@declared
class JsonSchema(_FieldCheck):
    """Passes when `field`, or the JSON that its text holds, is valid under `schema`."""

    type_name = "json_schema"
    schema: Mapping[str, Any]

    def _set_up(self) -> None:
        import jsonschema
        import referencing

        try:
            validator = jsonschema.validators.validator_for(self.schema)
            validator.check_schema(dict(self.schema))
        except (jsonschema.SchemaError, TypeError, ValueError) as error:
            self._refuse(f"bad schema: {getattr(error, 'message', error)}")
        # An empty registry, so that a remote $ref is an error and never a download.
        self._validator = validator(self.schema, registry=referencing.Registry())

    def _problem(self, found: Any, wanted: Any) -> str | None:
        import jsonschema

        if found is None:
            return f"{self.field} is null"
        if isinstance(found, str) and self.schema.get("type") != "string":
            try:
                found = json.loads(found, parse_constant=refuse_constant)
            except ValueError as error:
                # A schema with only `required` or `properties` would accept any prose.
                if not self._validator.is_valid(found) or self._validator.is_valid(0.5):
                    return f"{self.field} is not JSON: {error}"
        problem = jsonschema.exceptions.best_match(self._validator.iter_errors(found))
        return None if problem is None else f"{problem.json_path}: {problem.message:.300}"
