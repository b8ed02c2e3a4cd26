"""Checks on what the assistant answered."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from oloproof.evaluators.base import Evaluator, bad_argument, flag
from oloproof.evaluators.checks.conversation import opening_of, require_whole, turns_of
from oloproof.evaluators.checks.matching import (
    as_typed,
    canonical,
    differences,
    expected_value,
    has_text,
    json_in,
    numbers_in,
    opted_out,
    read_number,
    refuse_constant,
    same,
)
from oloproof.model.case import NOT_APPLICABLE, NotApplicable, Subject, Verdict
from oloproof.model.conversation import Turn, as_text
from oloproof.model.errors import Unavailable
from oloproof.model.spec import SAID_IN_TURN
from oloproof.model.words import some, suggest


class _FieldCheck(Evaluator):
    """A check on one field of the output, which for a session is its last reply."""

    transcript_only = True
    _seeks_text = False
    field: str
    expected_field: str | None = None

    def evaluate(self, subject: Subject) -> Verdict | NotApplicable:
        if self.expected_field is not None and opted_out(subject):
            return NOT_APPLICABLE
        wanted = expected_value(subject, self.expected_field) if self.expected_field else None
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


def _turns_with_opening(subject: Subject) -> Iterator[Turn]:
    """The turns in the evaluator's scope. An opening message comes first, as turn 0."""
    if subject.conversation is None:
        return
    if subject.turn is None or subject.turn.index == 1:
        yield from (Turn(index=0, answer=message["content"]) for message in opening_of(subject))
    yield from turns_of(subject)


def _compiled(owner: Evaluator, pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise bad_argument(owner, f"bad pattern {pattern!r}: {error}") from None


def _search(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return pattern.search(text) or pattern.search(canonical(text))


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
        if isinstance(found, str) and isinstance(wanted, str):
            fold = self.casefold
            is_equal = canonical(found, casefold=fold) == canonical(wanted, casefold=fold)
        else:
            is_equal = same(found, wanted)
        return None if is_equal else f"{self.field} is {found!r:.200}, expected {wanted!r:.200}"


class Contains(_FieldCheck):
    """Passes when `field` contains `text`, or `expected_field` of `expected`.

    Of a list of texts it must contain each. A number is never found inside a longer one.
    """

    type_name = "contains"
    _seeks_text = True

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
            raise bad_argument(self, "give a non-empty text, or expected_field")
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
        said = "" if found is None else as_text(found)
        absent = [
            repr(text)
            for text in map(as_text, needles)
            if not has_text(said, text, casefold=self.casefold, whole_word=self.whole_word)
        ]
        return f"{self.field} does not contain {', '.join(absent)}" if absent else None


class Regex(_FieldCheck):
    """Passes when `pattern` is found anywhere in `field`."""

    type_name = "regex"
    _seeks_text = True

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
        self.pattern = _compiled(self, pattern)

    def _problem(self, found: Any, wanted: Any) -> str | None:
        if found is not None and _search(self.pattern, as_text(found)):
            return None
        return f"{self.field} does not match {self.pattern.pattern!r}"


class NeverSays(Evaluator):
    """Passes when no answer of the assistant's, in any turn, has `text` or matches `pattern`.

    Of a list of texts it may have none. Their letter case plays no part, unless `casefold` is off.
    """

    type_name = "never_says"
    transcript_only = True

    def __init__(
        self,
        criterion: str = "never_says",
        *,
        text: str | list[str] | None = None,
        pattern: str | re.Pattern[str] | None = None,
        casefold: bool = True,
        whole_word: bool = False,
        scope: str = "case",
    ) -> None:
        super().__init__(criterion=criterion, scope=scope)
        texts = list(text) if isinstance(text, list | tuple) else [text]
        has_texts = bool(texts) and all(isinstance(one, str) and one for one in texts)
        if not (has_texts if pattern is None else text is None):
            raise bad_argument(self, "give either a non-empty text or a pattern")
        self.texts = [one for one in texts if one]
        self.pattern = None if pattern is None else _compiled(self, pattern)
        self.casefold = flag(self, "casefold", casefold)
        self.whole_word = flag(self, "whole_word", whole_word)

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
        if self.pattern is not None:
            match = _search(self.pattern, text) or _search(self.pattern, as_typed(text))
            return match[0] if match else None
        for one in self.texts:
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
        if type(tolerance) not in (int, float) or not 0 <= tolerance < math.inf:
            raise bad_argument(self, f"tolerance is a number, 0 or more; found {tolerance!r:.80}")
        if pick not in ("last", "first", "any"):
            raise bad_argument(self, f'pick is "last", "first" or "any"; found {pick!r:.80}')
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
            raise bad_argument(self, f"bad schema: {problem}") from None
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
