"""What has been found so far while a dataset is read."""

from __future__ import annotations

import attrs

from oloproof.datasets.dataset import LeftOut
from oloproof.messages import UnknownShape
from oloproof.model.case import Case
from oloproof.model.conversation import UNSEEN_CALLS
from oloproof.model.errors import DatasetError
from oloproof.model.words import count


class Refusal(Exception):
    """A row or a conversation that cannot be read."""

    def __init__(self, where: str, error: ValueError) -> None:
        super().__init__(where, error)
        self.where = where
        self.error = error


@attrs.define
class Findings:
    skips_unknown: bool = False
    cases: list[tuple[str, Case]] = attrs.Factory(list)
    """Each after its place."""
    formats: dict[str, None] = attrs.Factory(dict)
    left_out: list[LeftOut] = attrs.Factory(list)
    passed_over: list[LeftOut] = attrs.Factory(list)
    _notes: dict[str, tuple[str, int]] = attrs.field(init=False, factory=dict)

    def add(self, where: str, case: Case) -> None:
        self.cases.append((where, case))
        if case.recording is not None and case.recording.conversation is not None:
            for turn in case.recording.conversation.turns:
                if why := turn.extra.get(UNSEEN_CALLS):
                    self.note(where, f"checks on tools will be missing, since {why}")
                    break

    def leave_out(self, where: str, why: str) -> None:
        self.left_out.append(LeftOut(where=where, why=why))

    def refuse(self, refusal: Refusal) -> None:
        """Raise DatasetError, unless the user has asked to skip what is of unknown shape."""
        if not isinstance(refusal.error, UnknownShape):
            raise DatasetError(f"{refusal.where}: {refusal.error}") from None
        if not self.skips_unknown:
            problem = str(refusal.error)
            stop = "" if problem.endswith(("?", ".")) else "."
            raise DatasetError(
                f"{refusal.where}: {problem}{stop} To leave such conversations out, pass "
                'on_unknown="skip" to read_dataset'
            ) from None
        self.leave_out(refusal.where, str(refusal.error))

    def note(self, where: str, text: str) -> None:
        """Warn of something once, however many rows have it."""
        first, number = self._notes.get(text, (where, 0))
        self._notes[text] = first, number + 1

    def note_reference(self, where: str, key: str) -> None:
        self.note(where, f'"{key}" is only metadata; if it is the reference, name it "expected"')

    def note_session(self, where: str, key: str) -> None:
        self.note(
            where,
            f'rows that share a "{key}" are read as independent cases, which overstates the '
            'evidence; give them one "group_id", or write them as one conversation',
        )

    def notes(self) -> tuple[str, ...]:
        found = []
        for text, (where, number) in self._notes.items():
            others = f" and {count(number - 1, 'more row')}" if number > 1 else ""
            found.append(f"{where}{others}: {text}.")
        return tuple(found)
