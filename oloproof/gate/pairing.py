"""Which system is the baseline for which, and whether the two may be paired at all."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from oloproof.gate.policy import Policy
from oloproof.model.errors import SetupError
from oloproof.model.run import Arm
from oloproof.model.words import count, some, suggest


@attrs.frozen
class Pairing:
    arms: tuple[Arm, ...]
    """The baselines included."""
    candidates: tuple[tuple[Arm, Arm | None], ...]
    """Every system that the gate decides on, with its baseline."""


def within_run(arms: Sequence[Arm], name: str | None) -> Pairing:
    """The baseline is the system called `name`, by default `baseline`, unless it is alone."""
    baselines = {
        arm.suite.name: attrs.evolve(arm, is_baseline=True)
        for arm in arms
        if arm.system == (name or "baseline")
        and any(other.suite is arm.suite and other is not arm for other in arms)
    }
    if name is not None and not baselines:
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
    baselines: dict[tuple[str, str], Arm] = {}
    pairs: list[tuple[Arm, Arm | None]] = []
    for arm in arms:
        peers = [old for old in stored if lone_suites or old.suite.name == arm.suite.name]
        if not peers:
            pairs.append((arm, None))
            continue
        namesakes = [old for old in peers if old.system == arm.system]
        if len(peers) > 1 and not namesakes:
            raise SetupError(
                f"baseline {run_id} holds several systems ({some(old.system for old in peers)}); "
                f"add the one you mean, as in {run_id}:{peers[0].system}"
            )
        old = (namesakes or peers)[0]
        _check_pairable(arm, old, run_id)
        renamed = attrs.evolve(old, system=f"{run_id}:{old.system}", is_baseline=True)
        pairs.append((arm, baselines.setdefault((old.suite.name, old.system), renamed)))
    if not baselines:
        raise SetupError(
            f"baseline {run_id} has none of this run's suites: it has "
            f"{some({a.suite.name for a in stored})}, not {some({a.suite.name for a in arms})}"
        )
    return Pairing((*baselines.values(), *arms), tuple(pairs))


def _check_pairable(arm: Arm, old: Arm, run_id: str) -> None:
    where = f'suite "{arm.suite.name}" cannot be paired with baseline {run_id}'
    if arm.suite.user != old.suite.user:
        raise SetupError(f"{where}: its simulated user differs; run the baseline with this user")
    before = {case.key: case for case in old.suite.cases}
    shared = [(case, before[case.key]) for case in arm.suite.cases if case.key in before]
    if not shared:
        raise SetupError(f"{where}: they have no case id in common")
    changed = {new.id: None for new, was in shared if new.content_digest != was.content_digest}
    if changed:
        raise SetupError(
            f"{where}: the content of {count(len(changed), 'case')} differs: {some(changed)}; "
            "run the baseline on this dataset, or give each changed case a new id"
        )
