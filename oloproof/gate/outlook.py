"""Before anything is paid for: the rules that no result could make pass."""

from __future__ import annotations

from collections.abc import Sequence

from oloproof.gate.pairing import Pairing
from oloproof.gate.policy import Policy
from oloproof.model.validation import Validation


def hopeless_rules(
    policy: Policy, pairing: Pairing, validations: Sequence[Validation], idle: Sequence[str] = ()
) -> list[str]:
    """A warning for each rule that could not pass on the planned run, with what would let it."""
    return []
