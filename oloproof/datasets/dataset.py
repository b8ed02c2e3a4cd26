"""The cases that were read, and what a person should know before trusting them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, overload

import attrs

from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.words import count, some


class DatasetFormat(Protocol):
    name: str

    def claims(self, row: Any) -> bool: ...
    def read(self, rows: Any) -> Iterable[Any]: ...


@attrs.frozen(kw_only=True)
class LeftOut:
    """A well-formed row, trace or file that gives no case."""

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
    """The files of a folder, and the sheets of a workbook, that do not look like data."""
    notes: tuple[str, ...] = attrs.field(default=(), eq=False)
    """What was read in a way that its author may not have meant."""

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
        """What to print beside the gate."""
        found = list(self.notes)
        # A case with several trials is known by its first, whatever the order of the rows.
        firsts = {case.id: case for case in sorted(self.cases, key=lambda case: -case.repeat)}
        seen: dict[str, Case] = {}
        copies = []
        for case_id in sorted(firsts):
            case = firsts[case_id]
            original = seen.setdefault(digest(case.input), case)
            if original is not case and (
                case.group_id is None or case.group_id != original.group_id
            ):
                copies.append(f"{case.id} repeats {original.id}")
        if copies:
            found.append(
                f"{count(len(firsts), 'case')} have only {count(len(seen), 'distinct input')} "
                f"({some(copies, 3)}). Copies overstate the evidence: remove them, or give "
                "identical inputs one group_id."
            )
        if self.left_out:
            rows = count(len(self.left_out), "row")
            found.append(f"{rows} left out of the dataset: {some_left_out(self.left_out)}.")
        if self.passed_over:
            names = some((entry.where for entry in self.passed_over), 10)
            found.append(f"Passed over, and not in the dataset: {names}.")
        return tuple(found)
