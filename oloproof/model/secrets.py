"""Mask API keys. Every way out of a run passes through here: the store, reports and errors."""

from __future__ import annotations

import functools
import json
import os
import re
import threading
from collections.abc import Callable
from typing import Any

_SHORTEST = 8
_WORDS = "KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?"
_ENDS_IN_SECRET = re.compile(f"({_WORDS})$", re.IGNORECASE)
_HOLDS_SECRET = re.compile(f"(^|_)({_WORDS})S?(_|[0-9]|$)", re.IGNORECASE)
# These name a setting beside a key, as in TOKEN_FILE and KEY_VAULT_NAME.
_SETTING = re.compile("_(FILE|PATH|DIR|URL|NAME|TYPE|LIMIT|ENV|HEADER|MODEL)$", re.IGNORECASE)

_given: dict[str, str] = {}
"""Secrets that are in no variable, each with its stand-in. A key is secret process-wide."""
_giving = threading.Lock()


def keep_secret(value: str, name: str) -> None:
    """Mask a token or a header's value from now on, as `[name]`."""
    if len(value.strip()) >= _SHORTEST:
        with _giving:
            _given[value.strip()] = f"[{name}]"


@functools.lru_cache(maxsize=4)
def _secret_names(names: tuple[str, ...]) -> list[str]:
    return [
        name
        for name in names
        if _ENDS_IN_SECRET.search(name)
        or (_HOLDS_SECRET.search(name) and not _SETTING.search(name))
    ]


class KeyMasker:
    """Replaces each secret with its stand-in."""

    def __init__(self, secrets: dict[str, str]) -> None:
        self._secrets = sorted(secrets.items(), key=lambda item: -len(item[0]))

    def __call__(self, text: str) -> str:
        for secret, stand_in in self._secrets:
            text = text.replace(secret, stand_in)
        return text

    def finds(self, json_text: str) -> bool:
        """Whether any string in the JSON holds a secret."""
        return any(json.dumps(secret)[1:-1] in json_text for secret, _ in self._secrets)


def key_masker() -> KeyMasker | None:
    """What masks the keys that are known now, or None if there are none."""
    with _giving:
        secrets = dict(_given)
    for name in _secret_names(tuple(os.environ)):
        value = os.environ.get(name, "").strip()  # Another thread may have removed it by now.
        if len(value) >= _SHORTEST:
            secrets[value] = f"[{name}]"
    return KeyMasker(secrets) if secrets else None


def mask_keys(text: str) -> str:
    """The text with each key replaced by its variable's name."""
    mask = key_masker()
    return text if mask is None else mask(text)


def map_text(data: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON data with every string changed, the keys of mappings included."""
    if isinstance(data, str):
        return change(data)
    if isinstance(data, dict):
        return {map_text(key, change): map_text(item, change) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [map_text(item, change) for item in data]
    return data
