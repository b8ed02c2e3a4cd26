"""The fields of data from outside: keys in any spelling, JSON inside strings, and objects."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from oloproof.files import normal_name
from oloproof.model import codec

MAX_DEPTH = 100
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep, which is the limit"

_NESTING = frozenset((dict, list))
_may_be_json = re.compile(r'\s*([\[{"\d-]|true|false|null|NaN|Infinity)').match
spelling = functools.lru_cache(maxsize=4096)(normal_name)


def fields_of(item: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that have a value, with `toolUseId` and `Tool-Use-ID` spelt `tool_use_id`."""
    fields: dict[str, Any] = {}
    for key, value in item.items():
        if value is not None and fields.setdefault(spelling(key), value) != value:
            raise ValueError(f'"{key}" is given twice, in different spellings; keep one')
    return fields


def take(fields: dict[str, Any], *keys: str) -> Any:
    """Remove and return the first of these keys that is there."""
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def first(fields: Mapping[str, Any], *keys: str) -> Any:
    """The value of the first of these keys that has one, and leave it where it is."""
    for key in keys:
        if (value := fields.get(key)) is not None and value != "":
            return value
    return None


def inside(value: Any, key: str) -> Any:
    """What a value of unknown shape has under a key, or None if it is no object."""
    return value.get(key) if isinstance(value, dict) else None


def take_id(fields: dict[str, Any], *keys: str) -> str | None:
    found = take(fields, *keys)
    return None if found in (None, "") else str(found)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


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


def is_model(value: Any) -> bool:
    """Whether a value is a pydantic model, which nearly every vendor's objects are."""
    return hasattr(type(value), "model_dump")


def package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def dumped(value: Any) -> Any:
    """A vendor's object as JSON data."""
    if hasattr(type(value), "__pydantic_serializer__") and is_model(value):
        # The SDKs fill their models unchecked, which makes pydantic warn of what it finds.
        return value.model_dump(mode="json", warnings=False)
    return codec.as_data(value)


def tool_result(value: Any) -> Any:
    """What a tool returned, as data. Of what JSON cannot hold, only the type's name is kept."""
    try:
        return codec.as_data(value)
    except (TypeError, ValueError):
        return f"<{type(value).__name__}>"


def own_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a mapping, a pydantic model, a dataclass or a named tuple, unconverted."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if not is_model(value):
        return codec.fields_of(value)
    kind = type(value)
    declared = getattr(kind, "model_fields", {})
    names = [name for name, field in declared.items() if not field.exclude]
    names += getattr(kind, "model_computed_fields", ())
    names += getattr(value, "model_extra", None) or ()
    return {name: getattr(value, name) for name in names} if names else dict(value.model_dump())
