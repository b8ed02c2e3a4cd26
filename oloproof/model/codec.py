"""Records to and from JSON data, and digests of that data."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import cattrs

T = TypeVar("T")

_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


@functools.cache
def _converter() -> cattrs.Converter:
    import cattrs

    converter = cattrs.Converter(omit_if_default=True, detailed_validation=False)
    # Fields typed Any hold JSON data already, so walking them would only copy.
    converter.register_unstructure_hook_func(lambda kind: kind is Any, lambda value: value)
    return converter


def to_data(record: object) -> Any:
    """A record as JSON data. Fields at their default are left out."""
    return _converter().unstructure(record)


def from_data(data: object, kind: type[T]) -> T:
    """The reverse of `to_data`. Raises KeyError, TypeError or ValueError on other data."""
    return _converter().structure(data, kind)


def to_json(record: object) -> str:
    return _compact(to_data(record))


def digest(data: object) -> str:
    """A digest of JSON data that ignores key order and formatting."""
    return hashlib.sha256(_canonical(data).encode()).hexdigest()[:32]


def _convert(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("model_dump", "tolist", "isoformat"):  # pydantic, numpy, dates
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"{type(value).__name__} is not a JSON value")


def _convert_or_repr(value: Any) -> Any:
    try:
        return _convert(value)
    except TypeError:
        return repr(value)


_encode = json.JSONEncoder(default=_convert_or_repr).encode
_encode_strictly = json.JSONEncoder(default=_convert, allow_nan=False).encode
_decode = json.JSONDecoder(parse_constant=lambda _: None).decode


def snapshot(value: Any, *, strict: bool = False) -> Any:
    """A copy of `value` as JSON data, which later changes to the original cannot reach.

    What JSON cannot hold becomes its repr (NaN becomes null), or with `strict` raises TypeError
    or ValueError.
    """
    if value is None or type(value) is str:
        return value
    return _decode((_encode_strictly if strict else _encode)(value))
