"""JSON inside strings, which logs use for arguments and other nested values."""

from __future__ import annotations

import json
import math
import re
from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep, which is the limit"

_NESTING = frozenset((dict, list))
_may_be_json = re.compile(r'\s*([\[{"\d-]|true|false|null|NaN|Infinity)').match


def finite(text: str) -> float:
    if math.isfinite(number := float(text)):
        return number
    raise ValueError(f"{text:.40} is not a JSON number; write null for a value that is absent")


_decode = json.JSONDecoder(parse_float=finite, parse_constant=lambda _: None).decode


def embedded_json(value: Any) -> Any:
    """The data in a string of JSON. Anything else, as it is."""
    if not isinstance(value, str) or not _may_be_json(value):
        return value
    try:
        data = _decode(value)
    except ValueError:
        return value
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if value.count("{") + value.count("[") > MAX_DEPTH:
        check_depth(data)
    return data


def check_depth(value: Any) -> None:
    """Refuse JSON data that the code which stores and shows it could not recurse into."""
    level = [value] if type(value) in _NESTING else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in _NESTING
        ]
        if not level:
            return
    raise ValueError(TOO_DEEP)
