"""Validation records: small JSON files that are committed, so that CI trusts the same judges."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from oloproof.files.text import read_text
from oloproof.model.codec import from_data, to_data
from oloproof.model.errors import SetupError, StoreError, describe
from oloproof.model.validation import Validation

FOLDER = "oloproof-validations"
SCHEMA = "oloproof.validation/v1"


def read_validations(root: Path) -> list[Validation]:
    return [_read(path) for path in sorted((root / FOLDER).glob("*.json"))]


def _read(path: Path) -> Validation:
    try:
        data = json.loads(read_text(path, SetupError, 10_000_000))
        if data.get("schema") != SCHEMA:
            raise SetupError(
                f"{path}: its schema is {data.get('schema')!r} and this release reads {SCHEMA}; "
                "upgrade pytest-oloproof, or move the file away"
            )
        record = from_data(data, Validation)
        for pattern in (pattern for patterns in record.metrics.values() for pattern in patterns):
            values = [value for pair in pattern.pairs for value in pair]
            if pattern.count < 1 or not values or not all(0 <= value <= 1 for value in values):
                raise ValueError("a count or a value is out of range")
        if any(record.metrics.values()) and not record.labels:
            raise ValueError("it has counts and none of the labels behind them")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise SetupError(
            f"{path}: the validation record is damaged ({describe(error)}); restore it, or "
            "delete it and validate the judge again"
        ) from None
    return record


def write_validation(root: Path, record: Validation) -> Path:
    """One file for each version of a judge, replaced when that version is validated again."""
    name = re.sub(r"[^\w-]", "_", record.criterion)[:80]
    path = root / FOLDER / f"{name}-{record.fingerprint[:12]}.json"
    try:
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".part")
        draft.write_text(_text({"schema": SCHEMA, **to_data(record)}), encoding="utf-8")
        return draft.replace(path)
    except OSError as error:
        raise StoreError(f"{path}: cannot be written: {error.strerror}") from None


def _text(data: dict[str, Any]) -> str:
    """JSON with a line for each key, label and audit, so that a review shows what was added."""
    data.setdefault("labels", [])
    entries = []
    for key, value in data.items():
        text = json.dumps(value)
        if key in ("labels", "reading", "audits"):
            text = "[" + ",".join(f"\n  {json.dumps(entry)}" for entry in value) + "\n ]"
        entries.append(f" {json.dumps(key)}: {text}")
    return "{\n" + ",\n".join(entries) + "\n}\n"
