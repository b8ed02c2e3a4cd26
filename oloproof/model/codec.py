"""Records to and from JSON data, and digests of that data."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import json
import sys
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

if TYPE_CHECKING:
    import cattrs

T = TypeVar("T")

compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


@functools.cache
def _converter() -> cattrs.Converter:
    import cattrs

    converter = cattrs.Converter(omit_if_default=True, detailed_validation=False)
    # Fields typed Any hold JSON data already, so walking them would only copy.
    converter.register_unstructure_hook_func(lambda kind: kind is Any, lambda value: value)
    # A record whose stored form is not simply its fields converts itself.
    converter.register_unstructure_hook_func(_converts_itself, lambda record: record.to_data())
    converter.register_structure_hook_func(
        _converts_itself, lambda data, kind: kind.from_data(data)
    )
    return converter


def _converts_itself(kind: Any) -> bool:
    return hasattr(kind, "to_data") and hasattr(kind, "from_data")


def to_data(record: object) -> Any:
    """A record as JSON data. Fields at their default are left out."""
    return _converter().unstructure(record)


def from_data(data: object, kind: type[T]) -> T:
    """The reverse of `to_data`. Raises KeyError, TypeError or ValueError on other data."""
    return _converter().structure(data, kind)


def to_json(record: object) -> str:
    return compact_json(to_data(record))


def from_json(text: str, kind: type[T]) -> T:
    return from_data(json.loads(text), kind)


def digest(data: object) -> str:
    """A digest of JSON data that ignores key order and formatting."""
    return hashlib.sha256(_canonical(data).encode()).hexdigest()[:32]


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, an attrs record or a namespace; None for anything else.

    Private fields are left out, as are those hidden from its repr, which is how keys are kept.
    """
    if dataclasses.is_dataclass(type(value)):
        names = [field.name for field in dataclasses.fields(value) if field.repr]
    elif attrs.has(type(value)):
        names = [field.name for field in attrs.fields(type(value)) if field.repr]
    elif isinstance(value, types.SimpleNamespace):
        names = list(vars(value))
    else:
        return None
    return {name: getattr(value, name) for name in names if not name.startswith("_")}


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, without loading a module that nobody has used."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _convert(value: Any) -> Any:
    """One step towards JSON, for a value whose data is plain to see."""
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("model_dump", "tolist", "isoformat"):  # pydantic, numpy, dates
        if hasattr(type(value), method):
            return getattr(value, method)()
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, set | frozenset):
        return sorted(value, key=_encode_leniently)  # A set's own order changes with each process.
    if _is_a(value, "decimal", "Decimal"):
        return float(value)
    if _is_a(value, "pathlib", "PurePath") or _is_a(value, "uuid", "UUID"):
        return str(value)
    if _converts_itself(type(value)) and type(value).__module__.startswith("oloproof."):
        return value.to_data()
    if (fields := fields_of(value)) is not None:
        return fields
    raise TypeError(f"{type(value).__name__} is not a JSON value")


def _convert_or_repr(value: Any) -> Any:
    try:
        return _convert(value)
    except TypeError:
        return repr(value)


_encode = json.JSONEncoder(default=_convert).encode
_encode_leniently = json.JSONEncoder(default=_convert_or_repr).encode
_encode_strictly = json.JSONEncoder(default=_convert, allow_nan=False).encode
_decode = json.JSONDecoder(parse_constant=lambda _: None).decode
_IMMUTABLE = frozenset((str, int, bool, type(None)))


def as_data(value: Any) -> Any:
    """A copy of `value` as JSON data, for what evaluators score: an output, a usage, a state.

    NaN becomes null. Anything else that JSON cannot hold raises TypeError or ValueError, since a
    check would take its repr for what the application said.
    """
    return _copied(value, _encode)


def snapshot(value: Any, *, strict: bool = False) -> Any:
    """A copy of `value` as JSON data, which later changes to the original cannot reach.

    What JSON cannot hold becomes its repr (NaN becomes null), which suits only what is kept for
    people to read. With `strict` it raises TypeError or ValueError.
    """
    return _copied(value, _encode_strictly if strict else _encode_leniently)


def _copied(value: Any, encode: Callable[[Any], str]) -> Any:
    # Most values are a text or a flat mapping, which need not be written out and read back.
    if type(value) in _IMMUTABLE:
        return value
    is_flat = type(value) is dict and _IMMUTABLE.issuperset(map(type, value.values()))
    if is_flat and {str}.issuperset(map(type, value)):
        return dict(value)
    return _decode(encode(value))
