"""Old names, which go when their importers use `oloproof.privacy`."""

from collections.abc import Callable
from typing import Any

from oloproof.privacy import holds_key, keep_secret, mask_keys

__all__ = ["keep_secret", "key_masker", "map_text", "mask_keys"]


class _KeyMasker:
    __call__ = staticmethod(mask_keys)
    finds = staticmethod(holds_key)


def key_masker() -> _KeyMasker | None:
    return _KeyMasker()


def map_text(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, dict):
        return {map_text(key, change): map_text(item, change) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [map_text(item, change) for item in data]
    return data
