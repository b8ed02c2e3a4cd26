"""The page's list of cases, each with all of its trials, its baseline's and its replays."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from oloproof.model.case import Case, Trial, TrialKey
from oloproof.model.followups import Preference
from oloproof.model.result import Result
from oloproof.model.run import Arm
from oloproof.reports import selection, wording
from oloproof.reports.html.links import Links
from oloproof.reports.html.suspects import Merit, beyond_limit
from oloproof.reports.html.transcripts import Data, Shared, filled, transcript

# Each tag's label and tone, in the order of the list.
_TAGS = {
    "broke": ("Broke", "fail"),
    "worse": ("Got worse", "fail"),
    "failing": ("Failing", "fail"),
    "beyond": ("Beyond a limit", "fail"),
    "lost": ("Baseline preferred", "fail"),
    "missing": ("Missing", "open"),
    "flaky": ("Flaky", "open"),
    "better": ("Got better", "pass"),
    "scored": ("Scored", "plain"),
    "passing": ("Passing", "pass"),
    "edited": ("Not compared", "quiet"),
    "unreached": ("Not reached", "quiet"),
}
_RANKS = {tag: rank for rank, tag in enumerate(_TAGS)}

_Planned = tuple[Case, Trial | None]


def case_list(result: Result, links: Links) -> Data:
    shared = Shared()
    candidates = [_Candidate(result, arm, links, shared) for arm in links.candidates]
    ranked = [
        (rank, filled(arm=number) | case)
        for number, candidate in enumerate(candidates)
        for rank, case in candidate.cases()
    ]
    cases = [case for _, case in sorted(ranked, key=lambda pair: pair[0])]
    # A filter that could have matched is offered even if nothing does, since "none" is an answer.
    offered = {tag for candidate in candidates for tag in candidate.possible_tags()}
    offered.update(tag for case in cases for tag in case["tags"])
    return {
        "arms": [candidate.facts() for candidate in candidates],
        "tags": _TAGS,
        "filters": [tag for tag in _TAGS if tag in offered],
        "links": links.titles,
        "shared": shared.values,
        "cases": cases,
    }


def _by_case(planned: Iterable[_Planned]) -> dict[str, list[_Planned]]:
    found = collections.defaultdict(list)
    for case, trial in planned:
        found[case.id].append((case, trial))
    return {key: sorted(own, key=lambda one: one[0].repeat) for key, own in found.items()}


class _Candidate:
    """One system on one suite, with its baseline where it has one."""

    def __init__(self, result: Result, arm: Arm, links: Links, shared: Shared) -> None:
        self._arm = arm
        self._links = links
        self._shared = shared
        self._merit = Merit(result, arm)
        self._not_reached = result.not_reached
        self._pair = links.comparison_of(arm)
        self._baseline = links.baseline_of(arm)
        self._trials = _by_case(arm)
        self._baseline_trials = _by_case(self._baseline or ())
        self._edited = set(self._pair.changed_cases if self._pair else ())
        self._replays = collections.defaultdict(list)
        for replay in arm.replays:
            self._replays[replay.trial.case_id].append(replay.trial)
        self._preferences = collections.defaultdict(list)
        for preference in arm.preferences:
            self._preferences[preference.key].append(preference)
        self._beyond: dict[TrialKey, str] = {}
        self._broke: set[str] = set()
        self._flaky: set[str] = set()
        self._counts_regressions = False
        for decision in result.decisions:
            if (decision.measured.suite, decision.system) != (arm.suite.name, arm.system):
                continue
            self._beyond |= beyond_limit(decision, arm)
            if decision.regressions is not None:
                self._counts_regressions = True
                self._broke.update(decision.regressions.broke)
                self._flaky.update(decision.regressions.flaky)
        for stability in selection.of_arm(result.stability, arm.suite.name, arm.system):
            self._flaky.update(stability.flaky)

    def facts(self) -> Data:
        sides = [self._arm, self._baseline] if self._baseline else [self._arm]
        judges = {criterion for side in sides for criterion in side.suite.judges}
        judges.update(spec.criterion for spec in self._arm.suite.pairwise)
        return filled(
            name=wording.arm_name(self._arm),
            system=self._arm.system if self._arm.system != "default" else "",
            baseline=self._baseline and _baseline_name(self._baseline),
            judges=sorted(judges),
        )

    def possible_tags(self) -> Iterator[str]:
        yield from ("failing", "missing")
        if self._pair is not None:
            yield from ("worse", "better")
        if self._counts_regressions:
            yield from ("broke", "flaky")
        if len(self._trials) < len(self._arm.suite.cases):
            yield "flaky"

    def cases(self) -> Iterator[tuple[tuple[int, float, float], Data]]:
        """Each case, after its place in the list: by its worst tag, its passes and its scores."""
        for case_id in self._trials | self._baseline_trials:
            own = self._trials.get(case_id)
            if own is None:  # The candidate has lost a case that the baseline has.
                own = [(self._baseline_trials[case_id][0][0], None)]
            plays = [self._trial(case, trial) for case, trial in own]
            plays += self._others(own[0][0])
            tags = self._case_tags(case_id, plays[: len(own)])
            case = filled(
                id=case_id,
                tags=tags,
                change=self._change(case_id),
                plays=plays,
                pair=self._opening_pair(case_id, own, plays),
                shrunk=[
                    f"shrunk-{self._links.number_of(self._arm)}-{number}"
                    for number, shrunk in enumerate(self._arm.shrunk)
                    if shrunk.key[2] == case_id
                ],
            )
            score = min(self._merit.on_scores(trial) for _, trial in own)
            n_passing = sum(play["tags"] == ["passing"] for play in plays[: len(own)])
            yield (_RANKS[tags[0]], n_passing / len(own), score), case

    def _trial(self, case: Case, trial: Trial | None) -> Data:
        key = self._arm.suite.name, self._arm.system, case.id, case.repeat
        tags = _trial_tags(trial)
        notes = [_trouble(trial)]
        if trial and (unevaluated := self._arm.suite.unevaluated(trial)):
            tags = ["failing", "missing"] if trial.failed else ["missing"]
            notes.append(f"not evaluated on {', '.join(unevaluated)}")
        worse = self._pair.worse.get(case.id, ()) if self._pair else ()
        if tags == ["passing"] and any(name in self._merit.scores for name in worse):
            tags = ["scored"]  # Its checks passed, but "Passing" would hide that its score fell.
        if key in self._beyond:
            tags.append("beyond")
            notes.append(self._beyond[key])
        preferences = [_preference(one) for one in self._preferences.get(key, ())]
        if any(outcome == "fail" for _, _, outcome, _, _ in preferences):
            tags.append("lost")
        if trial is None and key in self._not_reached:
            tags = ["unreached"]
            notes = ["not played, since the gate was already settled"]
        elif key in self._not_reached:
            notes.append("not counted, since the gate was already settled")
        if len(tags) > 1:
            tags = [tag for tag in tags if tag not in ("passing", "scored")]
        return transcript(case, trial, self._shared) | filled(
            repeat=case.repeat or None,
            tags=sorted(tags, key=_RANKS.__getitem__),
            trouble="; ".join(filter(None, notes)),
            preferences=preferences,
            links=self._links.to_trial(key),
        )

    def _others(self, case: Case) -> Iterator[Data]:
        """The baseline's trials of a case, and then its replays."""
        others = [("baseline", *one) for one in self._baseline_trials.get(case.id, ())]
        others += [("replay", case, trial) for trial in self._replays.get(case.id, ())]
        for kind, row, trial in others:
            key = self._arm.suite.name, self._arm.system, row.id, row.repeat
            is_unreached = trial is None and key in self._not_reached
            yield transcript(row, trial, self._shared) | filled(
                kind=kind,
                repeat=row.repeat or None,
                tags=["unreached"] if is_unreached else _trial_tags(trial),
                trouble=_trouble(trial),
            )

    def _case_tags(self, case_id: str, trials: list[Data]) -> list[str]:
        tags = {tag for trial in trials for tag in trial["tags"]}
        if {"failing", "passing"} <= tags:
            tags.add("flaky")
        if len(tags) > 1:
            tags.discard("unreached")
        if tags - {"passing", "scored"}:
            tags -= {"passing", "scored"}
        groups = {
            "broke": self._broke,
            "flaky": self._flaky,
            "edited": self._edited,
            "worse": self._pair.worse if self._pair else (),
            "better": self._pair.better if self._pair else (),
        }
        tags.update(tag for tag, case_ids in groups.items() if case_id in case_ids)
        return sorted(tags, key=_RANKS.__getitem__)

    def _change(self, case_id: str) -> str:
        if self._pair is None:
            return ""
        sides = {"worse": self._pair.worse.get(case_id), "better": self._pair.better.get(case_id)}
        return "; ".join(f"{way} on {', '.join(names)}" for way, names in sides.items() if names)

    def _opening_pair(self, case_id: str, own: list[_Planned], plays: list[Data]) -> list[int]:
        """The plays to show first: the worst trial, after the best one to compare it with."""
        if len(plays) == 1:
            return [0]
        worse = self._pair.worse.get(case_id, ()) if self._pair else ()
        trials = [trial for _, trial in own]
        trials += [trial for _, trial in self._baseline_trials.get(case_id, ())]
        trials += self._replays.get(case_id, ())

        def merit(index: int) -> tuple[bool, float, int, float]:
            tag = plays[index]["tags"][0]
            on_worse = self._merit.on_metrics(trials[index], worse) if worse else 0
            return tag == "unreached", on_worse, _RANKS[tag], self._merit.on_scores(trials[index])

        worst = min(range(len(own)), key=merit)
        baseline = [index for index, play in enumerate(plays) if play.get("kind") == "baseline"]
        if baseline:
            return [max(baseline, key=merit), worst]
        passing = [index for index, play in enumerate(plays) if play["tags"] == ["passing"]]
        return [passing[0], worst] if passing and worst not in passing else [worst]


def _baseline_name(arm: Arm) -> str:
    """A stored baseline's `system` starts with its run's id, which its trials do without."""
    name = next((trial.system for trial in arm.trials.values()), "baseline")
    return "baseline" if name in ("baseline", "default") else f"baseline ({name})"


def _trial_tags(trial: Trial | None) -> list[str]:
    if trial is None:
        return ["missing"]
    tags = ["failing"] if trial.failed else []
    if trial.missing:
        tags.append("missing")
    return tags or ["passing" if any(j.passed for j in trial.judgments) else "scored"]


def _trouble(trial: Trial | None) -> str:
    return wording.trouble(trial) if trial else "did not run"


def _preference(preference: Preference) -> list[object]:
    """In the shape of a verdict on the whole case."""
    judgment = preference.judgment
    if judgment.score is None:
        return [judgment.criterion, 0, "missing", "missing", judgment.error or ""]
    if judgment.score > 0:
        return [judgment.criterion, 0, "pass", "better than the baseline", judgment.rationale]
    if judgment.score < 0:
        return [judgment.criterion, 0, "fail", "worse than the baseline", judgment.rationale]
    word = "tie: the order swayed the judge" if judgment.metadata.get("order_mattered") else "tie"
    return [judgment.criterion, 0, "", word, judgment.rationale]
