"""Errors that users see, each with the exit code it leads to."""

from __future__ import annotations

import difflib
import os
import re
import traceback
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


def redact(text: str) -> str:
    """Hide the environment's secrets, which an application's exception may quote."""
    for name in os.environ:
        secret = os.environ.get(name, "").strip()  # Another thread may have removed it by now.
        if len(secret) >= 8 and re.search("(KEY|TOKEN|SECRET|PASSWORD)$", name):
            text = text.replace(secret, f"[{name}]")
    return text


def describe(error: BaseException) -> str:
    """An exception as the cause of a missing value."""
    message = redact(str(error))
    if isinstance(error, Unavailable):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def trace(error: BaseException) -> str:
    """The traceback from the first frame that is the user's own."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_MACHINERY):
        frames = frames.tb_next
    return redact("".join(traceback.format_exception(type(error), error, frames))).rstrip()


_MACHINERY = ("oloproof.", "pytest_oloproof.", "_pytest.", "pluggy.", "contextlib")
