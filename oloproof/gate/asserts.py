"""The marked tests' own asserts, where no rule measures them and so each must hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from oloproof.gate.pairing import Pairing
from oloproof.gate.targets import Target, strict_bodies
from oloproof.model.case import Case, Judgment, Trial
from oloproof.model.run import Arm
from oloproof.model.spec import BODY


def failed_asserts(pairing: Pairing, targets: Sequence[Target]) -> int:
    return sum(
        _failed(_verdict(trial, criterion))
        for arm, criterion in _strict(pairing, targets)
        for trial in arm.trials.values()
    )


def guarding_asserts(pairing: Pairing, targets: Sequence[Target]) -> list[tuple[Arm, str]]:
    """Each system whose test has asserts that would block, with the criterion that they have."""
    return [(arm, name) for arm, name in _strict(pairing, targets) if arm.suite.has_asserts]


def unbounded_cases(pairing: Pairing, targets: Sequence[Target]) -> Iterator[tuple[Arm, Case]]:
    """The planned trials that only their asserts guard: no rule would notice their loss."""
    for arm, _ in guarding_asserts(pairing, targets):
        bounded = {
            case.key
            for target in targets
            if target.arm is arm and not target.rule.requires_manual_review
            for case in target.cases()
        }
        yield from ((arm, case) for case in arm.suite.cases if case.key not in bounded)


def unrun_asserts(pairing: Pairing, targets: Sequence[Target]) -> dict[str, int]:
    """For each suite, how many of those trials never got as far as their asserts."""
    criteria = {arm.suite.name: criterion for arm, criterion in _strict(pairing, targets)}
    found: dict[str, int] = {}
    for arm, case in unbounded_cases(pairing, targets):
        verdict = _verdict(arm.trials.get(case.key), criteria[arm.suite.name])
        # A body that raised has an outcome, and is either a failure or was expected to be one.
        if verdict is None or (verdict.error is not None and "outcome" not in verdict.metadata):
            found[arm.suite.name] = found.get(arm.suite.name, 0) + 1
    return found


def _strict(pairing: Pairing, targets: Sequence[Target]) -> Iterator[tuple[Arm, str]]:
    """Each system whose failed asserts block, with the criterion under which they are stored."""
    strict = strict_bodies(pairing, targets)
    for arm, _ in pairing.candidates:
        for spec in arm.suite.evaluators:
            if spec.type_name == BODY and (arm.suite.name, arm.system) in strict:
                yield arm, spec.criterion


def _verdict(trial: Trial | None, criterion: str) -> Judgment | None:
    judgments = trial.judgments if trial else ()
    return next((judgment for judgment in judgments if judgment.criterion == criterion), None)


def _failed(verdict: Judgment | None) -> bool:
    return verdict is not None and verdict.metadata.get("outcome") == "failed"
