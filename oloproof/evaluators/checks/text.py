"""Find words, numbers and JSON in an answer as assistants write it."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from decimal import Decimal
from typing import Any, NoReturn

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


def numbers_in(value: Any) -> list[Decimal]:
    """The numbers in a text, in order, or the number that `value` is."""
    if isinstance(value, str):
        found = (_number(match) for match in _NUMBER.finditer(value))
        return [number for number in found if number is not None]
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return [Decimal(str(value))]
    return []


def read_number(value: Any) -> Decimal | None:
    """The one number that a reference gives, such as `49` or `"$1,200"`."""
    found = numbers_in(value)
    return found[0] if len(found) == 1 else None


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


def has_text(text: str, sought: str, *, whole_word: bool = False) -> bool:
    """Whether `sought` is in `text`, but not inside a longer number or, if asked, a longer word."""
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
