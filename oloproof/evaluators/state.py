"""A check on what the application did to the world, and not only on what it said."""

from __future__ import annotations

from oloproof.evaluators.base import Evaluator
from oloproof.evaluators.matching import differences, expected_value
from oloproof.model.case import Subject, Verdict
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.words import some


class EndState(Evaluator):
    """Passes when everything under `expected_field` of `expected` is in the end state.

    Mappings match by subset. Lists and other values must be equal.
    """

    type_name = "end_state"
    transcript_only = True

    def __init__(self, *, criterion: str = "end_state", expected_field: str = "state") -> None:
        super().__init__(criterion=criterion)
        if not isinstance(expected_field, str) or not expected_field:
            raise SetupError(
                f'EndState "{criterion}": expected_field is a key of "expected"; '
                f"found {expected_field!r:.80}"
            )
        self.expected_field = expected_field

    def evaluate(self, subject: Subject) -> Verdict:
        wanted = expected_value(subject, self.expected_field)
        state = subject.state
        if state is None:
            raise Unavailable(
                "no end state was recorded; give the session an end_state() that returns it, "
                "or in an @system call current_case().state(value)"
            )
        found = differences(state, wanted, "state", subset=True)
        return Verdict(not found, rationale=some(found))
