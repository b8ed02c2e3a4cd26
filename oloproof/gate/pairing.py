"""Which system is the baseline for which, and whether the two may be paired at all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from oloproof.gate.baseline import Stale, Updated, bring_up_to_date
from oloproof.gate.policy import Policy
from oloproof.model.errors import SetupError
from oloproof.model.run import Arm, Suite
from oloproof.model.words import some, suggest

__all__ = ["Pairing", "Stale", "against_stored", "reevaluations_needed", "within_run"]


@attrs.frozen
class Pairing:
    """The systems that a gate sees, each candidate lined up with its baseline."""

    arms: tuple[Arm, ...]
    """The baselines included."""
    candidates: tuple[tuple[Arm, Arm | None], ...]
    """Every system that the gate decides on, with its baseline."""
    baseline_run: str | None = None
    """Set where the baselines come from another run."""
    updates: Mapping[tuple[str, str], Updated] = attrs.Factory(dict)
    """By a candidate's suite and system: what has changed since its stored baseline."""
    successors: tuple[tuple[Suite, Suite | None], ...] = ()
    """Each suite that the stored baseline played, as it was, with this run's if it has one."""


def within_run(arms: Sequence[Arm], name: str | None) -> Pairing:
    """The baseline is the system called `name`, by default `baseline`, unless it is alone."""
    baselines = {
        arm.suite.name: attrs.evolve(arm, is_baseline=True)
        for arm in arms
        if arm.system == (name or "baseline")
        and any(other.suite is arm.suite and other is not arm for other in arms)
    }
    if name is not None and arms and not baselines:
        systems = {arm.system for arm in arms}
        why = "it is the only system" if name in systems else suggest(name, systems)
        raise SetupError(f'system "{name}" cannot be the baseline: {why}')
    lined = [
        base if (base := baselines.get(arm.suite.name)) and base.system == arm.system else arm
        for arm in arms
    ]
    pairs = [(arm, baselines.get(arm.suite.name)) for arm in lined if not arm.is_baseline]
    return Pairing(tuple(lined), tuple(pairs))


def against_stored(
    arms: Sequence[Arm], stored: Sequence[Arm], run_id: str, policy: Policy
) -> Pairing:
    """Pair suites by name, or the only two; then systems by name, or with the only one."""
    lone_suites = len({a.suite.name for a in arms}) == len({a.suite.name for a in stored}) == 1
    chosen: list[Arm | None] = []
    for arm in arms:
        peers = [old for old in stored if lone_suites or old.suite.name == arm.suite.name]
        namesakes = [old for old in peers if old.system == arm.system]
        if len(peers) > 1 and not namesakes:
            raise SetupError(
                f"baseline {run_id} holds several systems ({some(old.system for old in peers)}); "
                f"add the one you mean, as in {run_id}:{peers[0].system}"
            )
        chosen.append(next(iter(namesakes or peers), None))
    if arms and all(old is None for old in chosen):
        raise SetupError(
            f"baseline {run_id} has none of this run's suites: it has "
            f"{some({a.suite.name for a in stored})}, not {some({a.suite.name for a in arms})}"
        )
    baselines = []
    updates = {}
    for old in stored:
        sharing = [arm for arm, its in zip(arms, chosen, strict=True) if its is old]
        if sharing:
            updated = bring_up_to_date(old, sharing, run_id, policy)
            baselines.append(updated.baseline)
            updates.update({(arm.suite.name, arm.system): updated for arm in sharing})
    pairs = []
    for arm in arms:
        update = updates.get((arm.suite.name, arm.system))
        pairs.append((arm, update.baseline if update else None))
    now = {old.suite.name: arm.suite for arm, old in zip(arms, chosen, strict=True) if old}
    played = {old.suite.name: old.suite for old in stored if old.trials}
    successors = tuple((suite, now.get(name)) for name, suite in played.items())
    return Pairing((*baselines, *arms), tuple(pairs), run_id, updates, successors)


def reevaluations_needed(pairing: Pairing) -> list[Stale]:
    """The stored baseline's trials that this run must evaluate again, and has not yet."""
    return [
        stale
        for key, update in pairing.updates.items()
        for stale in update.stale
        if stale.key[:2] == key
    ]
