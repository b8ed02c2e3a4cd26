"""Match an answer against what its row expects.

This reads the row's reference, finds words, numbers and JSON in text as assistants write it, and
compares JSON data.
"""

from __future__ import annotations

import functools
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NoReturn

from oloproof.model.case import Subject
from oloproof.model.errors import Unavailable
from oloproof.model.words import count, suggest
from oloproof.providers.text import unfenced

_BETWEEN_THOUSANDS = "[ '\u00a0\u2009\u2019\u202f]"
# Digits after a letter are a name, as in A100 and ORD-100. The dash in 3-5 is no minus sign.
_NUMBER = re.compile(
    r"(?<![A-Za-z_\d])(?<!\d\.)(?<![A-Za-z]-)"
    r"(?P<minus>(?<![%€£¥])[-\u2010-\u2013\u2212\ufe63\uff0d][$€£¥]?|(?<=(?<!\d)[€£¥])-)?"
    rf"(?P<digits>(?:\d{{1,3}}(?:{_BETWEEN_THOUSANDS}\d{{3}}(?!\d))+|\.?\d+)(?:[.,]\d+)*)"
    r"(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?"
)
# The places between two characters that lie inside one number.
_INSIDE_NUMBER = re.compile(
    r"(?<=\d)[.,]?\d|(?<=\d[.,])\d"
    rf"|(?<=\d)(?<!\d{{4}}){_BETWEEN_THOUSANDS}\d{{3}}(?!\d)"
    rf"|(?<=\d{_BETWEEN_THOUSANDS})(?<!\d{{4}}.)\d{{3}}(?!\d)"
)
_WITH_POINT = re.compile(r"(\d*|[1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d+)?")
_WITH_COMMA = re.compile(r"(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?")
_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2011\u2012\u2013\u00a0\u2009\u202f", "''\"\"----   "
)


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


def numbers_in(value: Any) -> list[Decimal]:
    """The numbers in a text, in order, or the number that `value` is."""
    if isinstance(value, str):
        found = (_number(match) for match in _NUMBER.finditer(value))
        return [number for number in found if number is not None]
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return [Decimal(str(value))]
    return []


def _number(match: re.Match[str]) -> Decimal | None:
    digits = re.sub(_BETWEEN_THOUSANDS, "", match["digits"])
    # 1,234 is over a thousand: a comma is a decimal mark only where it can be nothing else.
    if _WITH_POINT.fullmatch(digits):
        digits = digits.replace(",", "")
    elif _WITH_COMMA.fullmatch(digits):
        digits = digits.replace(".", "").replace(",", ".")
    else:
        return None  # It is a date or a version.
    number = Decimal(digits + (match["exponent"] or ""))
    return number.copy_negate() if match["minus"] else number


def canonical(text: str, *, casefold: bool = False) -> str:
    """The text in one spelling, since Unicode has two for a letter with an accent."""
    return unicodedata.normalize("NFC", text.casefold() if casefold else text)


def as_typed(text: str) -> str:
    """The text with a keyboard's quotes, hyphens and spaces where a model wrote a printer's."""
    return text if text.isascii() else text.translate(_TYPOGRAPHY)


@functools.lru_cache(maxsize=256)  # A mutation asks about the same answers many times.
def has_text(text: str, sought: str, *, casefold: bool, whole_word: bool) -> bool:
    """Whether `sought` is in `text`, but not inside a longer number or, if asked, a longer word."""
    text = canonical(text, casefold=casefold)
    sought = canonical(sought, casefold=casefold)
    return any(_is_in(spelling, sought, whole_word) for spelling in {text, as_typed(text)})


def _is_in(text: str, sought: str, whole_word: bool) -> bool:
    start = text.find(sought)
    while start >= 0:
        end = start + len(sought)
        in_number = (sought[0].isdigit() and _INSIDE_NUMBER.match(text, start)) or (
            sought[-1].isdigit() and _INSIDE_NUMBER.match(text, end)
        )
        if not in_number and not (whole_word and _is_in_word(text, start, end)):
            return True
        start = text.find(sought, start + 1)
    return False


def _is_in_word(text: str, start: int, end: int) -> bool:
    # "can" is not in "can't", although "Anna" is in "Anna's".
    if re.match(r"[nN]['\u2019][tT]\b", text[end - 1 : end + 3]):
        return True
    edges = [edge for edge in (start, end) if 0 < edge < len(text)]
    return any(_joins(text[edge - 1]) and _joins(text[edge]) for edge in edges)


def _joins(character: str) -> bool:
    if unicodedata.east_asian_width(character) == "W":
        return False  # Chinese and Japanese put no spaces between words.
    return character == "_" or unicodedata.category(character)[0] in "LMN"


def json_in(value: Any) -> Any:
    """The data that a text spells out, bare or in a code fence. Raises ValueError for prose."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(
            unfenced(value), object_pairs_hook=_each_key_once, parse_constant=refuse_constant
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def refuse_constant(name: str) -> NoReturn:
    """Python reads NaN and Infinity, which JSON lacks. NaN would be within every bound."""
    raise ValueError(f"{name} is no JSON value")


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("it gives one key twice")
    return found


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
