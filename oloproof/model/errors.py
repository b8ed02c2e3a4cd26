"""Errors that users see, each with the exit code it leads to."""

from __future__ import annotations

import traceback

_MACHINERY = ("oloproof.", "pytest_oloproof.", "_pytest.", "pluggy.", "contextlib")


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


class TimedOut(BaseException):
    """A conversation ran out of time. The application's `except Exception` cannot catch it."""


def describe(error: BaseException) -> str:
    """An exception as the cause of a missing value."""
    message = str(error)
    if isinstance(error, Unavailable | TimedOut):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def trace(error: BaseException) -> str:
    """The traceback from the first frame that is the user's own."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_MACHINERY):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
