"""The cases that were read, and the rows and files that gave none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import overload

import attrs

from oloproof.model.case import Case
from oloproof.model.errors import DatasetError
from oloproof.model.words import count, some

MAX_FILE_BYTES = 2**30


def check_unpacked(path: Path, size: int) -> None:
    """Hold a compressed file to the limit as well, by the size that it has once it is unpacked."""
    if size > MAX_FILE_BYTES:
        raise DatasetError(
            f"{path}: once unpacked, the file is over the limit of {MAX_FILE_BYTES:,} bytes"
        )


@attrs.frozen(kw_only=True)
class LeftOut:
    """A row, trace or file that gives no case: it holds no conversation, or the user waived it."""

    where: str
    why: str

    def __str__(self) -> str:
        return f"{self.where} ({self.why})"


def some_left_out(entries: Sequence[LeftOut]) -> str:
    """The first few with their reasons. Advice that they share is given once."""
    shown = []
    given = set()
    for entry in entries:
        what, _, advice = entry.why.partition(": ")
        shown.append(f"{entry.where} ({what})" if advice and advice in given else str(entry))
        given.add(advice)
    return some(shown, 3)


@attrs.frozen(kw_only=True)
class Dataset(Sequence[Case]):
    """A sequence of cases, each with its own `Case.key`."""

    cases: tuple[Case, ...] = attrs.field(repr=lambda cases: count(len(cases), "case"))
    formats: tuple[str, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    passed_over: tuple[LeftOut, ...] = attrs.field(default=(), eq=False)
    """A folder's notes, code and hidden files, and a workbook's hidden sheets."""

    @overload
    def __getitem__(self, index: int) -> Case: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Case]: ...
    def __getitem__(self, index: int | slice) -> Case | Sequence[Case]:
        return self.cases[index]

    def __len__(self) -> int:
        return len(self.cases)

    def __iter__(self) -> Iterator[Case]:
        return iter(self.cases)

    @property
    def warnings(self) -> tuple[str, ...]:
        """What gave no case, to print beside the gate."""
        found = []
        if self.left_out:
            rows = count(len(self.left_out), "row")
            found.append(f"{rows} left out of the dataset: {some_left_out(self.left_out)}.")
        if self.passed_over:
            names = some((entry.where for entry in self.passed_over), 10)
            found.append(f"Passed over, and not in the dataset: {names}.")
        return tuple(found)
