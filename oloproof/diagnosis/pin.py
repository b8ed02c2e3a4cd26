"""Keep a case that failed, by adding it to a dataset."""

from __future__ import annotations

from pathlib import Path

import attrs

from oloproof.datasets.appending import append_case, cases_before_appending
from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.conversation import Conversation
from oloproof.model.errors import SetupError
from oloproof.privacy import Masker


def pin(case: Case, path: Path, masker: Masker) -> str | None:
    """Append the case, masked, and leave every byte that the file has as it is.

    Where the file asks and expects the same already, nothing is added and that row's id is given.
    """
    case = masker.record(attrs.evolve(case, repeat=0, recording=None))
    for other in cases_before_appending(path):
        masked = masker.record(attrs.evolve(other, recording=None))
        if digest([masked.input, masked.expected]) == digest([case.input, case.expected]):
            return other.id
        if masked.id == case.id:
            raise SetupError(
                f'{path} has another case with the id "{case.id}"; give this one its own with --id'
            )
    append_case(case, path)
    return None


def as_script(case: Case, conversation: Conversation) -> Case:
    """The case with what its user said in this conversation as its script, approvals included.

    The rest of the input stays, since mocks, fixtures and `GoalReached` depend on it.
    """
    given = case.input if isinstance(case.input, dict) else {}
    turns = [turn.script_entry for turn in conversation.turns]
    return attrs.evolve(case, input={**given, "turns": turns})
