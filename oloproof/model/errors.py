"""Errors that users see, each with the exit code it leads to."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class OloproofError(Exception):
    """A problem whose message says what happened, where and what to do. Needs no traceback."""

    exit_code = 2


class SetupError(OloproofError):
    """A bad option, policy or evaluator set-up."""

    exit_code = 4


class DatasetError(OloproofError):
    """A dataset or labels file that cannot be read."""


class SystemContractError(OloproofError):
    """The application replied, or recorded, something that breaks the contract."""


class ProviderRefusedError(OloproofError):
    """A model provider refused the key or the quota, so no later request can succeed."""


class StoreError(OloproofError):
    """Stored data that cannot be read or written."""


class Unavailable(Exception):
    """One value could not be had. It becomes missing, with this message as its cause."""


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


def describe(error: BaseException) -> str:
    """An exception as the cause of a missing value."""
    if isinstance(error, Unavailable):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
