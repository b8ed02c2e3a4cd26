"""Follow each metric, and each case's outcomes, through a series of runs."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

import attrs

from oloproof.diagnosis.groups import grouped
from oloproof.gate.conclude import conclude
from oloproof.gate.pairing import within_run
from oloproof.model.case import Trial
from oloproof.model.errors import SetupError
from oloproof.model.result import FlakyCase, History, Metric, Point, Trend
from oloproof.model.run import Arm, RunInfo, Suite
from oloproof.model.spec import EvaluatorSpec, changed_parts
from oloproof.model.words import count, some, suggest
from oloproof.privacy import Masker

_Rows = dict[str, frozenset[str]]
"""The digests of each case's content. They do not depend on how often a case is repeated."""
_Outcomes = list[tuple[RunInfo, list[bool]]]
"""One case's passes and failures of one criterion, run by run."""


@attrs.frozen
class _Setting:
    """Everything besides the application that a metric depends on."""

    rows: _Rows
    spec: EvaluatorSpec
    user: str | None


def history_of(
    runs: Iterable[tuple[RunInfo, list[Arm]]], metric: str | None = None, redact: Sequence[str] = ()
) -> History:
    """Each metric's trend over the runs, and the flaky cases. `metric` keeps only that one.

    `runs` come oldest first, and only one is held in memory at a time.
    Every run is masked by `redact`, so that a redacted bundle's rows match a stored run's.
    """
    masker = Masker(redact)
    tracker = _Tracker()
    infos = []
    known: set[str] = set()
    for info, arms in runs:
        # A run is measured before it is masked: where it stopped early, its ids say what counts.
        metrics = conclude(info, within_run(arms, None), None).metrics if arms else ()
        known.update(one.metric for one in metrics)
        infos.append(masker.record(info))
        # Ten repeats make ten `pass^j` metrics, so those are followed only when one is named.
        usual = [one for one in metrics if ".pass^" not in one.metric]
        wanted = usual if metric is None else [one for one in metrics if one.metric == metric]
        for arm in masker.record(arms):
            tracker.add(infos[-1], arm, wanted)
    if metric is not None and not tracker.trends:
        raise SetupError(f'no run has metric "{metric}"; {suggest(metric, known)}')
    found = (_as_flaky(*key, outcomes) for key, (_, outcomes) in tracker.outcomes.items())
    flaky = sorted(filter(None, found), key=lambda case: case.passes / case.failures)
    trends = tuple(tracker.trends.values())
    return History(runs=tuple(infos), trends=trends, flaky_cases=tuple(flaky))


class _Tracker:
    def __init__(self) -> None:
        self.trends: dict[tuple[str, str, str], Trend] = {}
        self.outcomes: dict[tuple[str, str, str, str], tuple[object, _Outcomes]] = {}
        """The latest version of each case and criterion, with the outcomes since it came."""
        self._settings: dict[tuple[str, str, str], _Setting] = {}

    def add(self, info: RunInfo, arm: Arm, metrics: Sequence[Metric]) -> None:
        rows = _rows(arm.suite)
        own = [x for x in metrics if (x.suite, x.system) == (arm.suite.name, arm.system)]
        for spec in arm.suite.evaluators:
            setting = _Setting(rows, spec, arm.suite.user)
            followed = [x for x in own if x.metric.partition(".pass^")[0] in spec.metrics]
            for metric in followed:
                self._add_point(info, metric, setting)
            if followed and spec.is_pass_rate:
                self._add_outcomes(info, arm, setting)

    def _add_point(self, info: RunInfo, metric: Metric, setting: _Setting) -> None:
        key = metric.suite, metric.system, metric.metric
        changes = dict(_changes(self._settings.get(key, setting), setting))
        earlier = self.trends[key].points if key in self.trends else ()
        self._settings[key] = setting
        self.trends[key] = Trend(
            suite=metric.suite,
            system=metric.system,
            metric=metric.metric,
            by_judge=setting.spec.is_judge,
            points=(*earlier, Point(run=info, measured=metric, changes=changes)),
        )

    def _add_outcomes(self, info: RunInfo, arm: Arm, setting: _Setting) -> None:
        criterion = setting.spec.criterion
        by_case = collections.defaultdict(list)
        for trial in (*arm.trials.values(), *(replay.trial for replay in arm.replays)):
            passed = _passed(trial, criterion)
            if passed is not None:
                by_case[trial.case_id].append(passed)
        for case_id, passes in by_case.items():
            key = arm.suite.name, arm.system, case_id, criterion
            version = setting.rows[case_id], setting.spec.fingerprint, setting.user
            if key not in self.outcomes or self.outcomes[key][0] != version:
                self.outcomes[key] = version, []
            self.outcomes[key][1].append((info, passes))


def _rows(suite: Suite) -> _Rows:
    repeats = grouped(suite.cases, lambda case: case.id).items()
    return {case_id: frozenset(case.content_digest for case in own) for case_id, own in repeats}


def _changes(old: _Setting, new: _Setting) -> Iterator[tuple[str, str]]:
    if old.rows != new.rows:
        shared = old.rows.keys() & new.rows.keys()
        numbers = {
            "added": len(new.rows) - len(shared),
            "removed": len(old.rows) - len(shared),
            "edited": sum(old.rows[case_id] != new.rows[case_id] for case_id in shared),
        }
        parts = [f"{count(number, 'case')} {what}" for what, number in numbers.items() if number]
        yield "dataset", ", ".join(parts)
    if old.spec.fingerprint != new.spec.fingerprint:
        yield "evaluator", some(changed_parts(old.spec.parts, new.spec.parts))
    if old.user != new.user:
        yield "simulated user", ""


def _passed(trial: Trial, criterion: str) -> bool | None:
    """Whether the trial passed. A missing value is None, so that an outage is not flakiness."""
    own = [judgment for judgment in trial.judgments if judgment.criterion == criterion]
    if any(judgment.passed is False for judgment in own):
        return False
    if trial.recording.error is not None or any(judgment.error is not None for judgment in own):
        return None
    return any(judgment.passed for judgment in own) or None


def _as_flaky(
    suite: str, system: str, case_id: str, criterion: str, outcomes: _Outcomes
) -> FlakyCase | None:
    values = [passed for _, passes in outcomes for passed in passes]
    evidence = _evidence_of_chance(outcomes) if len(set(values)) > 1 else None
    if evidence is None:
        return None
    return FlakyCase(
        suite=suite,
        system=system,
        case_id=case_id,
        criterion=criterion,
        passes=values.count(True),
        failures=values.count(False),
        evidence=evidence,
        outcomes={info.id: _word(passes) for info, passes in outcomes},
    )


def _word(passes: list[bool]) -> str:
    if all(passes):
        return "pass"
    return "both" if any(passes) else "fail"


def _evidence_of_chance(by_run: _Outcomes) -> str | None:
    """Why the case is taken to be flaky. None for one that merely broke, or was fixed."""
    mixed = sum(_word(passes) == "both" for _, passes in by_run)
    if mixed:
        return f"passed and failed within {count(mixed, 'run')}"
    by_commit = collections.defaultdict(set)
    for info, passes in by_run:
        if info.revision is not None and info.revision.clean:
            by_commit[info.revision.commit].update(passes)
    for commit, seen in by_commit.items():
        if len(seen) > 1:
            return f"passed and failed at commit {commit[:7]}"
    streaks = [len(list(runs)) for _, runs in itertools.groupby(by_run, lambda run: run[1][0])]
    # Three streaks are one bug and its fix if the middle one lasted, or commits account for it.
    is_blip = len(streaks) == 3 and streaks[1] == 1 and len(by_commit) < 3
    if is_blip or len(streaks) > 3:
        return f"changed {len(streaks) - 1} times in {len(by_run)} runs"
    return None
