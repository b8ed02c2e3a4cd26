"""Checks on one field of the output."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from oloproof.evaluators.base import Evaluator, flag
from oloproof.evaluators.matching import differences, expected_value, opted_out, same
from oloproof.evaluators.prose import has_word, json_in, numbers_in, read_number, refuse_constant
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Subject, Verdict
from oloproof.model.conversation import as_text
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.words import some, suggest


class _FieldCheck(Evaluator):
    transcript_only = True
    field: str
    expected_field: str | None = None

    def evaluate(self, subject: Subject) -> Verdict | NotApplicable:
        if self.expected_field is not None and opted_out(subject):
            return NOT_APPLICABLE
        wanted = expected_value(subject, self.expected_field) if self.expected_field else None
        output = (
            subject.output if isinstance(subject.output, Mapping) else {"answer": subject.output}
        )
        if self.field not in output:
            # Not a fail: a misspelt field would then satisfy a `max` rule.
            raise Unavailable(f'the output has no "{self.field}"; {suggest(self.field, output)}')
        problem = self._problem(output[self.field], wanted)
        return Verdict(problem is None, rationale=problem or "")

    def _problem(self, found: Any, wanted: Any) -> str | None:
        raise NotImplementedError


class ExactMatch(_FieldCheck):
    """Passes when the output's `field` equals the same key, or `expected_field`, of `expected`."""

    type_name = "exact_match"

    def __init__(
        self,
        *,
        criterion: str,
        field: str = "answer",
        expected_field: str | None = None,
        casefold: bool = False,
        scope: str = "case",
    ) -> None:
        super().__init__(criterion=criterion, scope=scope)
        self.field = field
        self.expected_field = expected_field or field
        self.casefold = flag(self, "casefold", casefold)

    def _problem(self, found: Any, wanted: Any) -> str | None:
        if self.casefold and isinstance(found, str) and isinstance(wanted, str):
            is_equal = found.casefold() == wanted.casefold()
        else:
            is_equal = same(found, wanted)
        return None if is_equal else f"{self.field} is {found!r:.200}, expected {wanted!r:.200}"


class Contains(_FieldCheck):
    """Passes when `field` contains `text`, or `expected_field` of `expected`; if a list, all."""

    type_name = "contains"

    def __init__(
        self,
        *,
        criterion: str,
        field: str = "answer",
        text: str | list[str] | None = None,
        expected_field: str | None = None,
        casefold: bool = False,
        whole_word: bool = False,
        scope: str = "case",
    ) -> None:
        super().__init__(criterion=criterion, scope=scope)
        if text is not None and (expected_field is not None or text in ("", [])):
            raise SetupError(f'Contains "{criterion}": give a non-empty text, or expected_field')
        self.field = field
        self.text = text
        self.casefold = flag(self, "casefold", casefold)
        self.whole_word = flag(self, "whole_word", whole_word)
        self.expected_field = (expected_field or field) if text is None else None

    def _problem(self, found: Any, wanted: Any) -> str | None:
        wanted = wanted if self.text is None else self.text
        needles = wanted if isinstance(wanted, list | tuple) else [wanted]
        if not needles or any(needle in (None, "") for needle in needles):
            raise Unavailable(f'expected "{self.expected_field}" is empty, which any text contains')
        fold = str.casefold if self.casefold else str
        haystack = "" if found is None else fold(as_text(found))
        holds = has_word if self.whole_word else str.__contains__
        absent = [repr(text) for text in map(as_text, needles) if not holds(haystack, fold(text))]
        return f"{self.field} does not contain {', '.join(absent)}" if absent else None


class Regex(_FieldCheck):
    """Passes when `pattern` is found anywhere in `field`."""

    type_name = "regex"

    def __init__(
        self,
        *,
        criterion: str,
        pattern: str | re.Pattern[str],
        field: str = "answer",
        scope: str = "case",
    ) -> None:
        super().__init__(criterion=criterion, scope=scope)
        self.field = field
        try:
            self.pattern = re.compile(pattern)
        except (re.error, TypeError) as error:
            raise SetupError(f'Regex "{criterion}": bad pattern {pattern!r}: {error}') from None

    def _problem(self, found: Any, wanted: Any) -> str | None:
        if found is not None and self.pattern.search(as_text(found)):
            return None
        return f"{self.field} does not match {self.pattern.pattern!r}"


class NumberMatch(_FieldCheck):
    """Passes when the number in `field` is within `tolerance` of the expected one.

    Of several numbers in a text, `pick` takes the `last`, the `first`, or `any` that matches.
    """

    type_name = "number_match"

    def __init__(
        self,
        *,
        criterion: str = "number_match",
        field: str = "answer",
        expected_field: str | None = None,
        tolerance: float = 0,
        pick: str = "last",
        scope: str = "case",
    ) -> None:
        super().__init__(criterion=criterion, scope=scope)
        owner = f'NumberMatch "{criterion}"'
        if type(tolerance) not in (int, float) or not 0 <= tolerance < math.inf:
            raise SetupError(f"{owner}: tolerance is a number, 0 or more; found {tolerance!r:.80}")
        if pick not in ("last", "first", "any"):
            raise SetupError(f'{owner}: pick is "last", "first" or "any"; found {pick!r:.80}')
        self.field = field
        self.expected_field = expected_field or field
        self.tolerance = tolerance
        self.pick = pick

    def _problem(self, found: Any, wanted: Any) -> str | None:
        target = read_number(wanted)
        if target is None:
            raise Unavailable(f'expected "{self.expected_field}" is {wanted!r:.80}, not a number')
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


class JsonMatch(_FieldCheck):
    """Passes when `field`, or the JSON that its text holds, equals the expected data.

    The order of keys plays no part. With `subset`, its mappings may have more keys.
    """

    type_name = "json_match"

    def __init__(
        self,
        *,
        criterion: str = "json_match",
        field: str = "answer",
        expected_field: str | None = None,
        subset: bool = False,
        scope: str = "case",
    ) -> None:
        super().__init__(criterion=criterion, scope=scope)
        self.field = field
        self.expected_field = expected_field or field
        self.subset = flag(self, "subset", subset)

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


class JsonSchema(_FieldCheck):
    """Passes when `field`, or the JSON that its text holds, is valid under `schema`."""

    type_name = "json_schema"

    def __init__(
        self,
        *,
        criterion: str,
        schema: Mapping[str, Any],
        field: str = "answer",
        scope: str = "case",
    ) -> None:
        import jsonschema
        import referencing

        super().__init__(criterion=criterion, scope=scope)
        self.field = field
        try:
            validator = jsonschema.validators.validator_for(schema)
            validator.check_schema(dict(schema))
        except (jsonschema.SchemaError, TypeError, ValueError) as error:
            problem = getattr(error, "message", error)
            raise SetupError(f'JsonSchema "{criterion}": bad schema: {problem}') from None
        # An empty registry, so that a remote $ref is an error and never a download.
        self._validator = validator(schema, registry=referencing.Registry())
        self._wants_text = schema.get("type") == "string"

    def _problem(self, found: Any, wanted: Any) -> str | None:
        import jsonschema

        if found is None:
            return f"{self.field} is null"
        if isinstance(found, str) and not self._wants_text:
            try:
                found = json.loads(found, parse_constant=refuse_constant)
            except ValueError as error:
                # A schema with only `required` or `properties` would accept any prose.
                if not self._validator.is_valid(found) or self._validator.is_valid(0.5):
                    return f"{self.field} is not JSON: {error}"
        problem = jsonschema.exceptions.best_match(self._validator.iter_errors(found))
        return None if problem is None else f"{problem.json_path}: {problem.message:.300}"
