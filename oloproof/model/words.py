"""Counts, short lists and suggestions, worded the same in every message."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of an error message: the nearest known word, or else all of them."""
    choices = sorted(known)
    by_folded = {choice.casefold(): choice for choice in choices}
    if near := difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.7):
        return f'did you mean "{by_folded[near[0]]}"?'
    return f"known: {some(choices, 20) or 'none'}"


def some(words: Iterable[str], limit: int = 5) -> str:
    """A list short enough for one line of a message."""
    listed = list(words)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def count(number: int, noun: str) -> str:
    """`1 case`, `1,200 cases`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
