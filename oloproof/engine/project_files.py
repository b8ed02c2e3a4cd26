"""Which of the project's files a run has loaded, so that a resume can tell if one was edited.

A module is found in `sys.modules`. Any other file, such as a prompt, is seen as it is opened, by
an audit hook. A file that the run also writes is its state or its log, and is not held to a digest.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import re
import sys
import tokenize
from pathlib import Path
from types import FrameType
from typing import Any

_LARGEST_READ = 16_000_000
"""A file of more bytes is known by its size and time, since reading it would hold up the run."""

# Datasets and rubrics have digests of their own, and a policy may change before a resume.
_OUR_READERS = {"oloproof", "pytest_oloproof", "_pytest", "iniconfig", "coverage"}
_INSTALLED = {"site-packages", "dist-packages", "__pycache__"}
_TOOLS_STATE = {".git", ".oloproof", ".cache", ".pytest_cache", ".hypothesis", ".aws", ".config"}
_NOT_THE_PROJECT = (
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.join(Path(__file__).parents[2], "pytest_oloproof", ""),
)
_SDK_CALL = re.compile(rb"\bevaluate(_comparison)?\(")
_SESSION_ARGUMENTS = ("resume", "max_conversations", "max_cost", "concurrency", "judge_concurrency")


class _OpenedFiles:
    """The paths that this process has opened. There is one, as an audit hook cannot be removed."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.written: set[str] = set()
        self._is_listening = False

    def listen(self, *, keep_reads: bool = False) -> None:
        """Begin a run's record. A script reads its prompts before its run, so it keeps those."""
        self.written.clear()
        if not keep_reads:
            self.read.clear()
        if not self._is_listening:
            self._is_listening = True
            sys.addaudithook(_audit)


OPENED = _OpenedFiles()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" and event != "os.rename":
        return
    # Whatever an audit hook raises would fail the application's own call.
    with contextlib.suppress(OSError, TypeError, ValueError):
        if event == "os.rename":
            OPENED.written.add(_absolute(arguments[1]))
        elif arguments[2] & (os.O_WRONLY | os.O_RDWR):
            OPENED.written.add(_absolute(arguments[0]))
        elif _calling_package(sys._getframe(1)) not in _OUR_READERS:
            OPENED.read.add(_absolute(arguments[0]))


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _calling_package(frame: FrameType | None) -> str | None:
    """The nearest caller outside the standard library."""
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in sys.stdlib_module_names:
            return package
        frame = frame.f_back
    return None


class ProjectFiles:
    """Gives each file once, with its path from the project's root. One thread at a time may ask."""

    def __init__(self, root: Path) -> None:
        self._root = root = Path(os.path.realpath(root))
        # pytest's root may be a folder of tests, with the application's prompts beside it.
        checkouts = (folder for folder in (root, *root.parents) if (folder / ".git").exists())
        self._top = next(checkouts, root)
        self._sizes = (0, 0, 0)
        self._modules: set[str] = set()
        self._read: set[str] = set()
        self._written: set[str] = set()

    def news(self) -> dict[str, str | None]:
        """The files loaded since the last call, with their digests, and None for those written."""
        sizes = len(sys.modules), len(OPENED.read), len(OPENED.written)
        if sizes == self._sizes:
            return {}
        self._sizes = sizes
        modules = _take_new(set(sys.modules), self._modules)
        # A module counts wherever it lies, since pytest's root may be a folder beside the code.
        paths = [path for name in modules if (path := _file_of(sys.modules.get(name)))]
        paths += filter(self._is_data, _take_new(OPENED.read, self._read))
        found: dict[str, str | None] = {
            self._name(path): digest for path in paths if (digest := digest_of(Path(path)))
        }
        for path in filter(self._is_data, _take_new(OPENED.written, self._written)):
            found[self._name(path)] = None
        return found

    def _name(self, path: str) -> str:
        try:
            return os.path.relpath(path, self._root)
        except ValueError:  # On Windows, it is on another drive.
            return path

    def _is_data(self, path: str) -> bool:
        """Whether a file is the project's. A hidden one, such as `.env`, may hold a new key."""
        if _is_installed(path) or path.endswith(".pyc") or os.path.basename(path).startswith("."):
            return False
        folder = Path(os.path.realpath(os.path.dirname(path)))
        if not folder.is_relative_to(self._top):
            return False
        return _TOOLS_STATE.isdisjoint(folder.relative_to(self._top).parts)


def _take_new(now: set[str], known: set[str]) -> set[str]:
    new = now.copy() - known
    known |= new
    return new


def _file_of(module: object) -> str | None:
    # A lazy module would load itself if it were asked in the ordinary way.
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return path if isinstance(path, str) and not _is_installed(path) else None


@functools.cache  # Every run asks this of every module.
def _is_installed(path: str) -> bool:
    return path.startswith(_NOT_THE_PROJECT) or not _INSTALLED.isdisjoint(path.split(os.sep))


def digest_of(path: Path) -> str | None:
    """None where there is no such file to read."""
    try:
        if not path.is_file():
            return None
        if (status := path.stat()).st_size > _LARGEST_READ:
            return f"{status.st_size} {status.st_mtime_ns}"
        content = path.read_bytes()
    except OSError:
        return None
    if path.suffix == ".py" and b"oloproof" in content:
        content = _without_session_arguments(content)
    return hashlib.sha256(content).hexdigest()[:16]


@functools.cache  # Every run reads each module, so a bounded cache would miss on all of them.
def _without_session_arguments(source: bytes) -> bytes:
    """A script is resumed by adding `resume=` to its call, which is no edit of the application.

    This reads tokens, since `ast.parse` is not safe beside another thread's on Python 3.11.
    """
    if not _SDK_CALL.search(source):
        return source
    try:
        tokens = list(tokenize.tokenize(io.BytesIO(source).readline))
    except (SyntaxError, ValueError, tokenize.TokenError):
        return source
    words = [token.string for token in tokens if token.type not in (tokenize.NL, tokenize.COMMENT)]
    kept = []
    callers: list[str] = []  # The word before each bracket that is open.
    is_dropping = False
    for before, word, after in zip(words, words[1:], words[2:], strict=False):
        is_argument = bool(callers) and callers[-1] in ("evaluate", "evaluate_comparison")
        if is_argument and word in (",", ")"):
            is_dropping = False
        elif is_argument and word in _SESSION_ARGUMENTS and after == "=":
            is_dropping = True
        if word in ("(", "[", "{"):
            callers.append(before)
        elif word in (")", "]", "}"):
            del callers[-1:]
        if not (is_dropping or (is_argument and word == ",")):
            kept.append(word)
    return "\0".join(kept).encode()
