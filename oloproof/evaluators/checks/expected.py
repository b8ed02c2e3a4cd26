"""Read what a row expects, and compare JSON data with it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from oloproof.model.case import Subject
from oloproof.model.errors import Unavailable
from oloproof.model.words import count, suggest


def expected_value(subject: Subject, key: str) -> Any:
    """One key of the reference. Its absence is a gap in the dataset, so the value is missing."""
    reference = subject.reference
    if reference is None:
        raise Unavailable(f'the row has no "expected", and "{key}" is needed from it')
    if not isinstance(reference, Mapping):
        if key == "answer":
            return reference
        raise Unavailable(
            f'a bare "expected" stands only for the answer; write "expected": {{"{key}": ...}}'
        )
    if key not in reference:
        raise Unavailable(f'"expected" has no "{key}"; {suggest(key, reference)}')
    if reference[key] is None:
        raise Unavailable(f'expected "{key}" is null; give it a value')
    return reference[key]


def listed_under(expected: Any, key: str) -> list[Any]:
    """What a row has under `key`, for the whole conversation and for any of its turns."""
    turns = expected.get("turns") if isinstance(expected, Mapping) else None
    references = [expected, *(turns if isinstance(turns, list) else ())]
    return [one[key] for one in references if isinstance(one, Mapping) and key in one]


def opted_out(subject: Subject) -> bool:
    """Whether the row gives references turn by turn, and null for this turn."""
    turns = subject.expected.get("turns") if isinstance(subject.expected, Mapping) else None
    if subject.turn is None or not isinstance(turns, list):
        return False
    return subject.turn.index <= len(turns) and subject.reference is None


def same(found: Any, wanted: Any) -> bool:
    """JSON equality: unlike Python's, true is not 1."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        return found.keys() == wanted.keys() and all(same(found[k], wanted[k]) for k in wanted)
    if isinstance(found, list) and isinstance(wanted, list | tuple):
        return len(found) == len(wanted) and all(map(same, found, wanted))
    return bool(found == wanted) and isinstance(found, bool) == isinstance(wanted, bool)


def differences(found: Any, wanted: Any, path: str, *, subset: bool) -> list[str]:
    """Where `found` is not as wanted, in words. With `subset`, mappings may have more keys.

    A list is always compared exactly, along with everything in it.
    """
    vacuous: list[str] = []

    def compare(found: Any, wanted: Any, path: str, subset: bool) -> list[str]:
        problems = []
        if isinstance(found, dict) and isinstance(wanted, dict):
            if subset and found and not wanted:
                vacuous.append(path)
            for key, value in wanted.items():
                if key in found:
                    problems += compare(found[key], value, f"{path}.{key}", subset)
                else:
                    problems.append(f"{path}.{key} is absent, expected {_show(value)}")
            if not subset:
                problems += [f"{path}.{key} is not expected" for key in found if key not in wanted]
        elif isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
            for position, value in enumerate(wanted):
                problems += compare(found[position], value, f"{path}[{position}]", False)
        elif isinstance(found, list) and isinstance(wanted, list):
            problems.append(
                f"{path} has {count(len(found), 'item')}, {_show(found)}, expected {_show(wanted)}"
            )
        elif not same(found, wanted):
            problems.append(f"{path} is {_show(found)}, expected {_show(wanted)}")
        return problems

    problems = compare(found, wanted, path, subset)
    if vacuous and not problems:
        # Its author may well have meant "nothing here", and then a pass would be wrong.
        raise Unavailable(
            f"{vacuous[0]} is expected to be {{}}, which every mapping contains; "
            "name a key, or use a list, which must match exactly"
        )
    return problems


def _show(value: Any) -> str:
    return f"{json.dumps(value, ensure_ascii=False, default=str):.200}"
