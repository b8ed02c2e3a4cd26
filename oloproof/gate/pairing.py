"""Which system is the baseline for which, and a stored baseline brought up to date.

A stored baseline takes the candidate's rows and evaluators wherever they can stand in for the old
ones, and keeps no verdict that was given for another row or by another evaluator. A code check that
reads only the transcript is always applied again, since no fingerprint covers all that it may use.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence

import attrs

from oloproof.gate.policy import Policy
from oloproof.metrics.values import Series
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


@attrs.frozen
class Pairing:
    """The systems that a gate sees, each candidate lined up with its baseline."""

    arms: tuple[Arm, ...]
    """The baselines included."""
    candidates: tuple[tuple[Arm, Arm | None], ...]
    """Every system that the gate decides on, with its baseline."""
    baseline_run: str | None = None
    """Set where the baselines come from another run."""
    updates: Mapping[tuple[str, str], Update] = attrs.Factory(dict)
    """By a candidate's suite and system: what has changed since its stored baseline."""
    successors: tuple[tuple[Suite, Suite | None], ...] = ()
    """Each suite that the stored baseline played, as it was, with this run's if it has one."""

    def update_for(self, arm: Arm) -> Update | None:
        return self.updates.get((arm.suite.name, arm.system))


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
        if sharing := [arm for arm, its in zip(arms, chosen, strict=True) if its is old]:
            update = Update(old, sharing, run_id, policy)
            baselines.append(update.baseline)
            updates.update({(arm.suite.name, arm.system): update for arm in sharing})
    pairs = [
        (arm, old and updates[arm.suite.name, arm.system].baseline)
        for arm, old in zip(arms, chosen, strict=True)
    ]
    now = {old.suite.name: arm.suite for arm, old in zip(arms, chosen, strict=True) if old}
    played = {old.suite.name: old.suite for old in stored if old.trials}
    successors = tuple((suite, now.get(name)) for name, suite in played.items())
    return Pairing((*baselines, *arms), tuple(pairs), run_id, updates, successors)


def reevaluations_needed(pairing: Pairing) -> list[Stale]:
    """The stored baseline's trials that this run must evaluate again, and has not yet."""
    return [
        Stale((*key, *case.key), case, recording, criteria, *update.source)
        for key, update in pairing.updates.items()
        for case, recording, criteria in update.stale
    ]


def unpairable(series: Series, baseline: Mapping[str, Series]) -> str | None:
    """Why a metric cannot be compared with the baseline's."""
    old = baseline.get(series.name)
    if series.is_pairwise or (old and old.spec.fingerprint == series.spec.fingerprint):
        return None
    return _how_changed(series.name, series.spec, old.spec if old else None)


def _how_changed(name: str, spec: EvaluatorSpec, old: EvaluatorSpec | None) -> str:
    if old is None:
        return f'the baseline has no metric "{name}"'
    parts = some(changed_parts(old.parts, spec.parts))
    return f'the evaluator of "{name}" differs from the baseline\'s ({parts})'


class Update:
    """A stored baseline as it may be compared, with what has changed since it was made."""

    def __init__(self, old: Arm, candidates: Sequence[Arm], run_id: str, policy: Policy) -> None:
        """`candidates` are the systems of one suite that have `old` as their baseline."""
        suite = candidates[0].suite
        self.source = run_id, old.system
        self.stale: list[tuple[Case, Recording, tuple[str, ...]]] = []
        """The trials that are still to be evaluated again, each with the criteria."""
        self.outdated: dict[str, str] = {}
        """Why, for each criterion that needed evaluating again and got none of it."""
        self.warnings: list[str] = []
        self._refusal = f'suite "{suite.name}" cannot be paired with baseline {run_id}'
        if suite.user != old.suite.user:
            problem = "its simulated user differs; run the baseline with this user"
            raise SetupError(f"{self._refusal}: {problem}")
        old = _renamed(old, suite)
        self._masked = {trial.case_id for trial in old.trials.values() if trial.recording.masked}

        self._before = {spec.criterion: spec for spec in old.suite.evaluators}
        self._kept: dict[str, EvaluatorSpec] = {}
        self._replaced: dict[str, EvaluatorSpec] = {}
        for spec in suite.evaluators:
            was = self._before.get(spec.criterion)
            if was is not None and spec.matches(was.fingerprint):
                self._kept[spec.criterion] = spec
            elif spec.transcript_only and not self._masked:
                # An edited or added evaluator stands in only if it can read every conversation.
                self._replaced[spec.criterion] = spec
        evaluators = tuple({**self._before, **self._kept, **self._replaced}.values())
        if not suite.has_asserts:  # An empty test body reads nothing, so no edit can void it.
            self._kept = {name: x for name, x in self._kept.items() if x.type_name != BODY}

        self._restated: set[str] = set()
        """The cases with the same input and another `expected` or metadata."""
        self._rewritten: set[str] = set()
        """The cases whose input differs. The baseline keeps their old row and their old result."""
        cases = self._as_now(old.suite, suite)
        self.left_out = self._leave_out(old.suite, suite, policy)
        """The ids of the edited and removed cases, where the policy allows that many."""
        cases = [case for case in cases if case.id not in self.left_out]

        self._renewed: dict[tuple[str, int], list[Judgment]] = {}
        for one in (one for arm in candidates for one in arm.reevaluations):
            if (one.baseline_run, one.baseline_system) == self.source:
                self._renewed.setdefault(one.key[2:], []).extend(one.judgments)
        played = (case for case in cases if case.key in old.trials)
        self.baseline = Arm(
            suite=attrs.evolve(old.suite, cases=tuple(cases), evaluators=evaluators),
            system=f"{run_id}:{old.system}",
            trials={case.key: self._rejudged(case, old.trials[case.key]) for case in played},
            is_baseline=True,
        )

    def _as_now(self, old: Suite, suite: Suite) -> list[Case]:
        """Note the edited rows, and give the baseline's with today's `expected` and metadata."""
        by_key = {case.key: case for case in suite.cases}
        by_id = {case.id: case for case in reversed(suite.cases)}
        sharing = {case.id for case in old.cases if case.key in by_key}
        for was in old.cases:
            # The baseline's further trials of a case go by those that both runs have.
            now = by_key.get(was.key) if was.id in sharing else by_id.get(was.id)
            if now is None or now.content_digest == was.content_digest:
                continue
            if _differ(now.input, was.input):
                self._rewritten.add(was.id)
            elif _differ([now.expected, now.metadata], [was.expected, was.metadata]):
                self._restated.add(was.id)
        self._restated -= self._rewritten
        cases = []
        for case in old.cases:
            if case.id in self._restated:
                now = by_key.get(case.key) or by_id[case.id]
                case = attrs.evolve(case, expected=now.expected, metadata=now.metadata)
            cases.append(case)
        return cases

    def _leave_out(self, old: Suite, suite: Suite, policy: Policy) -> set[str]:
        """The cases that cannot be compared, if the policy allows so many to be left out."""
        ids = {case.id for case in old.cases}
        removed = ids - {case.id for case in suite.cases}
        if removed == ids:
            raise SetupError(f"{self._refusal}: they have no case id in common")
        rules = [rule for rule in policy.rules if rule.needs_baseline]
        named = {series.spec.criterion for rule in rules for series in policy.named(rule, suite)}
        compared = [spec for name, spec in self._kept.items() if name in named]
        stuck = [spec.criterion for spec in compared if not spec.transcript_only]
        edited = {key for key in self._restated if compared and (stuck or key in self._masked)}
        changed = edited | removed
        # Only a margin needs an edited input left out. A count holds the case to its old result.
        has_margin = any(rule.compares for rule in rules)
        for leaving in (changed | self._rewritten if has_margin else changed, changed):
            if leaving != ids and len(leaving) / len(ids) <= policy.max_changed_fraction:
                return leaving
        percent = math.ceil(round(100 * len(changed) / len(ids), 6))
        allowance = f"max_changed_fraction: {percent / 100:g}"
        if not edited:
            self.warnings.append(
                f"this run lacks {count(len(removed), 'case')} of baseline {self.source[0]}; a "
                f"removed case is a missing pair, unless the policy allows it with {allowance}"
            )
            return set()
        problem = _differing(edited)
        if edited & self._masked:
            problem += " (a conversation that is masked in the baseline cannot be evaluated again)"
        problem += "; run the baseline on this dataset"
        if changed != ids:
            problem += f", or allow it with {allowance}"
        if stuck:
            problem += (
                f', or if "{stuck[0]}" reads only the stored conversation, make it an evaluator '
                "with transcript_only=True, which is evaluated again"
            )
        raise SetupError(f"{self._refusal}: {problem}")

    def _rejudged(self, case: Case, trial: Trial) -> Trial:
        """The trial with the verdicts that this run gave it. Those that it still needs are noted.

        A void verdict is missing unless it is given again. Any other stands until it is.
        """
        void = {**self._replaced, **(self._kept if case.id in self._restated else {})}
        checks = {name: x for name, x in self._kept.items() if x.transcript_only and not x.is_judge}
        wanted = void | checks
        if trial.recording.error is not None:
            return trial
        fresh = [j for j in self._renewed.get(case.key, ()) if j.criterion in wanted]
        given = {judgment.criterion for judgment in fresh}
        again = [name for name, x in wanted.items() if x.transcript_only and name not in given]
        if again and not trial.recording.masked:
            self.stale.append((case, trial.recording, tuple(again)))
            for name in again:
                if name in void and not self._renewed and name not in self.outdated:
                    self.outdated[name] = self._why_void(name)
        if not void and all(judgment in trial.judgments for judgment in fresh):
            return trial
        # Releases before 0.3 did not store that a reply listed no calls. Their own verdicts stand.
        fresh = [
            j for j in fresh if j.criterion in void or UNREPORTED not in (j.error or j.rationale)
        ]
        given = {judgment.criterion for judgment in fresh}
        cause = "its row or evaluator changed, and it was not evaluated again"
        holding = tuple(j for j in trial.judgments if j.criterion not in (*void, *given))
        missing = [Judgment(criterion=name, error=cause) for name in void if name not in given]
        return attrs.evolve(trial, judgments=holding).judged([*fresh, *missing])

    def _why_void(self, name: str) -> str:
        if name in self._replaced:
            return _how_changed(name, self._replaced[name], self._before.get(name))
        return _differing(self._restated)


def _differing(case_ids: set[str]) -> str:
    return f"the content of {count(len(case_ids), 'case')} differs: {some(sorted(case_ids))}"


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


def _differ(now: object, was: object) -> bool:
    """A row is stored without its API keys, so a key that only one side shows is no edit."""
    masker = Masker()
    return digest(masker.data(now)) != digest(masker.data(was))
