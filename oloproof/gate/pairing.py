"""Which system is the baseline for which, and a stored baseline brought up to date.

A stored baseline takes the candidate's rows and evaluators wherever they can stand in for the old
ones, and keeps no verdict that was given for another row or by another evaluator. A code check that
reads only the transcript is always applied again, since no fingerprint covers all that it may use.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence

import attrs

from oloproof.gate.policy import Policy
from oloproof.model.case import Case, Judgment, Recording, Trial, TrialKey
from oloproof.model.codec import digest
from oloproof.model.errors import SetupError
from oloproof.model.run import Arm, Suite
from oloproof.model.spec import BODY, UNREPORTED, EvaluatorSpec, changed_parts
from oloproof.model.words import count, some, suggest
from oloproof.privacy import Masker


@attrs.frozen
class Stale:
    """A trial of the baseline that the candidate's run is to evaluate again."""

    key: TrialKey
    """The candidate's suite and system, and the baseline's case id and repeat."""
    case: Case
    """The row as it is now."""
    recording: Recording
    criteria: tuple[str, ...]
    baseline_run: str
    baseline_system: str


@attrs.frozen(kw_only=True)
class Updated:
    """A baseline as it may be compared, with what has changed since it was made."""

    baseline: Arm
    left_out: tuple[str, ...]
    """The ids of the edited and removed cases, where the policy allows that many."""
    stale: tuple[Stale, ...]
    outdated: Mapping[str, str]
    """Why, for each criterion that needed evaluating again and got none of it."""
    warnings: tuple[str, ...]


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
            updated = _bring_up_to_date(old, sharing, run_id, policy)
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


@attrs.frozen(kw_only=True)
class _Edits:
    """How the candidate's rows differ from the baseline's."""

    restated: set[str]
    """The cases with the same input and another `expected` or metadata."""
    rewritten: set[str]
    """The cases whose input differs. The baseline keeps their old row and their old result."""
    removed: set[str]


def _bring_up_to_date(old: Arm, candidates: Sequence[Arm], run_id: str, policy: Policy) -> Updated:
    """`candidates` are the systems of one suite that have `old` as their baseline."""
    suite = candidates[0].suite
    refusal = f'suite "{suite.name}" cannot be paired with baseline {run_id}'
    if suite.user != old.suite.user:
        raise SetupError(f"{refusal}: its simulated user differs; run the baseline with this user")
    old = _renamed(old, suite)
    edits = _edits(suite, old.suite)
    before = {spec.criterion: spec for spec in old.suite.evaluators}
    masked = {trial.case_id for trial in old.trials.values() if trial.recording.masked}
    same = {spec.criterion: spec for spec in suite.evaluators if _same(spec, before)}
    # An edited or added evaluator replaces the old one only if it can read every conversation.
    replaced = {
        spec.criterion: spec
        for spec in suite.evaluators
        if spec.transcript_only and not masked and spec.criterion not in same
    }
    # An empty test body reads nothing, so no edit to a row changes its verdict.
    kept = [spec for spec in same.values() if suite.has_asserts or spec.type_name != BODY]
    left_out = _left_out(edits, old.suite, _compared(kept, suite, policy), masked, policy, refusal)

    cases = [case for case in _as_now(old.suite, suite, edits) if case.id not in left_out]
    renewed = _renewed(candidates, run_id, old.system)
    repeatable = {*replaced, *(spec.criterion for spec in kept if spec.transcript_only)}
    always = [spec.criterion for spec in kept if spec.transcript_only and not spec.is_judge]
    trials = {}
    stale = []
    waiting: set[str] = set()
    for case in cases:
        trial = old.trials.get(case.key)
        if trial is None:
            continue
        # A void verdict is missing unless it is given again. Any other stands until it is.
        void = list(replaced)
        if case.id in edits.restated:
            void += [spec.criterion for spec in kept]
        wanted = list(dict.fromkeys([*void, *always]))
        if wanted and trial.recording.error is None:
            fresh = [j for j in renewed.get(case.key, ()) if j.criterion in wanted]
            given = {judgment.criterion for judgment in fresh}
            again = tuple(name for name in wanted if name in repeatable and name not in given)
            if again and not trial.recording.masked:
                waiting.update(name for name in again if name in void and not renewed)
                for arm in candidates:
                    key = suite.name, arm.system, case.id, case.repeat
                    stale.append(Stale(key, case, trial.recording, again, run_id, old.system))
            if void or any(judgment not in trial.judgments for judgment in fresh):
                trial = _with_verdicts(trial, void, fresh)
        trials[case.key] = trial

    evaluators = {**before, **same, **replaced}
    return Updated(
        baseline=Arm(
            suite=attrs.evolve(
                old.suite, cases=tuple(cases), evaluators=tuple(evaluators.values())
            ),
            system=f"{run_id}:{old.system}",
            trials=trials,
            is_baseline=True,
        ),
        left_out=tuple(sorted(left_out)),
        stale=tuple(stale),
        outdated={name: _why(replaced.get(name), before.get(name), edits) for name in waiting},
        warnings=_warnings(edits, left_out, old.suite, run_id),
    )


def _renamed(old: Arm, suite: Suite) -> Arm:
    """The baseline with today's ids for its edited rows that have no id of their own.

    Such a row is named after its content, so an edit renames it. It is found again by its input.
    """
    before = _unnamed(old.suite, suite)
    now = _unnamed(suite, old.suite) if before else {}
    names = {before[key]: now[key] for key in before.keys() & now.keys()}
    if not names:
        return old
    cases = tuple(attrs.evolve(case, id=names.get(case.id, case.id)) for case in old.suite.cases)
    trials = [attrs.evolve(t, case_id=names.get(t.case_id, t.case_id)) for t in old.trials.values()]
    return attrs.evolve(
        old,
        suite=attrs.evolve(old.suite, cases=cases),
        trials={(trial.case_id, trial.repeat): trial for trial in trials},
    )


def _unnamed(suite: Suite, other: Suite) -> dict[str, str]:
    """The made-up ids that `other` lacks, by their input where that tells them apart."""
    known = {case.id for case in other.cases}
    ids: dict[str, set[str]] = collections.defaultdict(set)
    for case in suite.cases:
        if case.id not in known and case.id == case.content_digest[:12]:
            ids[digest(case.input)].add(case.id)
    return {key: min(found) for key, found in ids.items() if len(found) == 1}


def _same(spec: EvaluatorSpec, before: Mapping[str, EvaluatorSpec]) -> bool:
    return spec.criterion in before and spec.matches(before[spec.criterion].fingerprint)


def _edits(suite: Suite, old: Suite) -> _Edits:
    by_key = {case.key: case for case in suite.cases}
    by_id = {case.id: case for case in reversed(suite.cases)}
    sharing = {case.id for case in old.cases if case.key in by_key}
    edits = _Edits(restated=set(), rewritten=set(), removed=set())
    for was in old.cases:
        if was.id not in by_id:
            edits.removed.add(was.id)
            continue
        # The baseline's further trials of a case go by those that both runs have.
        now = by_key.get(was.key) if was.id in sharing else by_id[was.id]
        if now is None or now.content_digest == was.content_digest:
            continue
        if _differ(now.input, was.input):
            edits.rewritten.add(was.id)
        elif _differ([now.expected, now.metadata], [was.expected, was.metadata]):
            edits.restated.add(was.id)
    edits.restated.difference_update(edits.rewritten)
    return edits


def _differ(now: object, was: object) -> bool:
    """A row is stored without its API keys, so a key that only one side shows is no edit."""
    masker = Masker()
    return digest(masker.data(now)) != digest(masker.data(was))


def _as_now(old: Suite, suite: Suite, edits: _Edits) -> Iterator[Case]:
    """The baseline's trials, with the present `expected` and metadata."""
    by_key = {case.key: case for case in suite.cases}
    by_id = {case.id: case for case in reversed(suite.cases)}
    for case in old.cases:
        if case.id in edits.restated:
            now = by_key.get(case.key) or by_id[case.id]
            case = attrs.evolve(case, expected=now.expected, metadata=now.metadata)
        yield case


def _compared(specs: Sequence[EvaluatorSpec], suite: Suite, policy: Policy) -> list[EvaluatorSpec]:
    """Those of the evaluators that a rule compares with the baseline."""
    rules = [rule for rule in policy.rules if rule.needs_baseline]
    named = {series.spec.criterion for rule in rules for series in policy.named(rule, suite)}
    return [spec for spec in specs if spec.criterion in named]


def _left_out(
    edits: _Edits,
    old: Suite,
    compared: Sequence[EvaluatorSpec],
    masked: set[str],
    policy: Policy,
    refusal: str,
) -> set[str]:
    """The cases that cannot be compared, if the policy allows so many to be left out."""
    ids = {case.id for case in old.cases}
    if edits.removed == ids:
        raise SetupError(f"{refusal}: they have no case id in common")
    stuck = [spec.criterion for spec in compared if not spec.transcript_only]
    edited: set[str] = set()
    if compared:
        edited = edits.restated if stuck else edits.restated & masked
    changed = edited | edits.removed
    # Only a margin needs an edited input left out. A count holds the case to its old result.
    has_margin = any(rule.compares for rule in policy.rules)
    for leaving in (changed | edits.rewritten if has_margin else changed, changed):
        if leaving != ids and len(leaving) / len(ids) <= policy.max_changed_fraction:
            return leaving
    if not edited:
        return set()  # Removed cases stay in, as missing pairs.
    ways = ["run the baseline on this dataset"]
    if changed != ids:
        ways.append(f"allow it with {_allowance(len(changed) / len(ids))}")
    if stuck:
        ways.append(
            f'if "{stuck[0]}" reads only the stored conversation, make it an evaluator with '
            "transcript_only=True, which is evaluated again"
        )
    why = ""
    if edited & masked:
        why = " (a conversation that is masked in the baseline cannot be evaluated again)"
    raise SetupError(
        f"{refusal}: the content of {count(len(edited), 'case')} differs: "
        f"{some(sorted(edited))}{why}; {', or '.join(ways)}"
    )


def _allowance(share: float) -> str:
    """The setting that would leave out this share of the cases, rounded up to a whole per cent."""
    return f"max_changed_fraction: {math.ceil(round(100 * share, 6)) / 100:g}"


def _renewed(
    candidates: Sequence[Arm], run_id: str, system: str
) -> dict[tuple[str, int], list[Judgment]]:
    """The verdicts that the candidates' run gave on this baseline's conversations."""
    found: dict[tuple[str, int], list[Judgment]] = {}
    for arm in candidates:
        for one in arm.reevaluations:
            if (one.baseline_run, one.baseline_system) == (run_id, system):
                found.setdefault(one.key[2:], []).extend(one.judgments)
    return found


def _with_verdicts(trial: Trial, void: Sequence[str], fresh: Sequence[Judgment]) -> Trial:
    """The trial with its fresh verdicts. A `void` criterion that got none is missing."""
    # Releases before 0.3 did not store that a reply listed no calls. Their own verdicts stand.
    fresh = [j for j in fresh if j.criterion in void or UNREPORTED not in (j.error or j.rationale)]
    given = {judgment.criterion for judgment in fresh}
    cause = "its row or evaluator changed, and it was not evaluated again"
    holding = tuple(j for j in trial.judgments if j.criterion not in (*void, *given))
    missing = [Judgment(criterion=name, error=cause) for name in void if name not in given]
    return attrs.evolve(trial, judgments=holding).judged([*fresh, *missing])


def _why(spec: EvaluatorSpec | None, old: EvaluatorSpec | None, edits: _Edits) -> str:
    """Why stored verdicts do not hold. `spec` is None where only rows were edited."""
    if spec is None:
        edited = sorted(edits.restated)
        return f"the content of {count(len(edited), 'case')} differs: {some(edited)}"
    if old is None:
        return f'the baseline has no metric "{spec.criterion}"'
    parts = some(changed_parts(old.parts, spec.parts))
    return f'the evaluator of "{spec.criterion}" differs from the baseline\'s ({parts})'


def _warnings(edits: _Edits, left_out: set[str], old: Suite, run_id: str) -> tuple[str, ...]:
    if left_out or not edits.removed:
        return ()
    share = len(edits.removed) / len({case.id for case in old.cases})
    return (
        f"this run lacks {count(len(edits.removed), 'case')} of baseline {run_id}; a removed case "
        f"is a missing pair, unless the policy allows it with {_allowance(share)}",
    )
