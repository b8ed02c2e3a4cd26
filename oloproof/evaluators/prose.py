"""Find words, numbers and JSON in an answer as assistants write it."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from decimal import Decimal
from typing import Any, NoReturn

from oloproof.providers.text import unfenced

# Digits after a letter are a name, as in A100 and ORD-100. The hyphen in 3-5 is no minus sign.
_NUMBER = re.compile(
    r"(?<![A-Za-z_\d])(?<!\d\.)(?<![A-Za-z]-)"
    r"(?P<minus>[-\u2212][$€£¥]?)?"
    r"(?P<digits>\.?\d+(?:[.,]\d+|[\u00a0\u202f]\d{3}(?!\d))*)"
    r"(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?"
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
    digits = "".join(match["digits"].split())
    # So 1,234 is over a thousand, and a comma is a decimal mark only where it can be nothing else.
    if _WITH_POINT.fullmatch(digits):
        digits = digits.replace(",", "")
    elif _WITH_COMMA.fullmatch(digits):
        digits = digits.replace(".", "").replace(",", ".")
    else:
        return None  # It is a date or a version.
    number = Decimal(digits + (match["exponent"] or ""))
    return number.copy_negate() if match["minus"] else number


def has_word(text: str, word: str) -> bool:
    """Whether `word` is in `text` other than as a part of a longer word or number."""
    start = text.find(word)
    while start >= 0:
        end = start + len(word)
        before = text[max(start - 2, 0) : start]
        after = text[end : end + 3]
        # "can" is not in "can't", although "Anna" is in "Anna's".
        negated = word[-1] in "nN" and re.match(r"['\u2019][tT]\b", after)
        if not (negated or _runs_on(word[0], before[::-1]) or _runs_on(word[-1], after)):
            return True
        start = text.find(word, start + 1)
    return False


def _runs_on(edge: str, beyond: str) -> bool:
    if edge.isdigit() and re.match(r"[.,]\d", beyond):
        return True
    return bool(beyond) and _joins(edge) and _joins(beyond[0])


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
