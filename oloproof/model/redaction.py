"""Old names, which go when their importers use `oloproof.privacy`."""

from collections.abc import Callable, Iterable

from oloproof.privacy import PLACEHOLDER, Masker

__all__ = ["PLACEHOLDER", "Mask", "redactor"]

Mask = Callable[[str], str]


def redactor(patterns: Iterable[str]) -> Mask:
    return Masker(patterns).text
