"""A suite made ready to run: everything that can be checked before a conversation is."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from oloproof.datasets import Dataset
from oloproof.evaluators.apply import NO_CONVERSATION, UNANSWERED, apply, needs_conversation
from oloproof.evaluators.fingerprint import fingerprint, specify
from oloproof.evaluators.flow import ConversationCompleted
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.codec import digest, to_data
from oloproof.model.conversation import CONVERSATION
from oloproof.model.errors import DatasetError, SetupError
from oloproof.model.run import Suite
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.words import count, some
from oloproof.providers import Models
from oloproof.systems.function import System
from oloproof.systems.play import Play
from oloproof.systems.user import User, max_turns
from oloproof.systems.waiter import Waiter


@attrs.frozen(kw_only=True)
class Plan:
    suite: Suite
    evaluators: tuple[tuple[Any, EvaluatorSpec], ...]
    stops_on: tuple[type[BaseException], ...]
    user: User | None
    models: Models
    recordings: dict[tuple[str, int], Recording] | None
    """By `Case.key`, where recorded answers are scored and no application runs."""

    @property
    def has_judges(self) -> bool:
        return any(spec.is_judge for _, spec in self.evaluators)

    def play(self, case: Case) -> Play:
        return Play(case, self.stops_on, self.user)

    def check(self, adapter: object) -> None:
        """Refuse an `@system` that cannot give what this suite needs."""
        if not isinstance(adapter, System):
            return
        if self.user is not None:
            raise SetupError(
                f'suite "{self.suite.name}" has a user=, who needs a session to talk to; '
                f'"{adapter.name}" is an @system'
            )
        needy = [spec.criterion for one, spec in self.evaluators if needs_conversation(one)]
        if needy and CONVERSATION not in adapter.records:
            raise SetupError(
                f'evaluator "{needy[0]}" needs a {CONVERSATION}, which system "{adapter.name}" '
                "does not record; add records=(CONVERSATION,) to its @system, and call "
                "current_case().artifact(CONVERSATION, ...)"
            )

    def judge(self, case: Case, trial: Trial) -> Iterator[Judgment]:
        """The judgments that the trial lacks. A judge's error is tried again; no other is."""
        if trial.recording.error is not None:
            return
        with Waiter() as wait:
            for evaluator, spec in self.evaluators:
                done = {
                    judgment.turn
                    for judgment in trial.judgments
                    if judgment.criterion == spec.criterion and not _retried(spec, judgment)
                }
                yield from apply(evaluator, spec, case, trial.recording, wait, done)


def _retried(spec: EvaluatorSpec, judgment: Judgment) -> bool:
    return spec.is_judge and judgment.error not in (None, UNANSWERED, NO_CONVERSATION)


def is_finished(suite: Suite, trial: Trial) -> bool:
    """Whether resuming has nothing left to do for this trial."""
    conversation = trial.recording.conversation
    for spec in () if trial.recording.error else suite.evaluators:
        own = [j for j in trial.judgments if j.criterion == spec.criterion]
        wanted = conversation.declared_turns if conversation and spec.scope == "turn" else 1
        if len(own) < wanted or any(_retried(spec, judgment) for judgment in own):
            return False
    return True


def make_plan(
    name: str,
    dataset: Dataset,
    evaluators: Sequence[Any],
    models: Models,
    *,
    systems: tuple[str, ...] = (),
    stops_on: Any = (),
    recorded: bool = False,
    repeats: int = 1,
    user: Any = None,
    body: EvaluatorSpec | None = None,
) -> Plan:
    if type(repeats) is not int or repeats < 1:
        raise SetupError(f"repeats must be a whole number, 1 or more; found {repeats!r}")
    if recorded and (repeats > 1 or user is not None):
        raise SetupError("recorded answers cannot be repeated or continued; drop repeats and user")
    stops = tuple(stops_on) if isinstance(stops_on, list | tuple | set) else (stops_on,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in stops):
        raise SetupError(f"stops_on takes exception classes; found {stops_on!r}")
    if user is not None:
        if isinstance(user, type) or not callable(user) or max_turns(user) < 1:
            raise SetupError(f"user must be a callable that may take a turn; found {user!r:.100}")
        user = user._bind(models) if hasattr(user, "_bind") else user
    ordered = sorted(evaluators, key=lambda one: not isinstance(one, ConversationCompleted))
    bound = [_bound(evaluator, models) for evaluator in ordered]
    specs = [*map(specify, bound), *([body] if body else [])]
    names = collections.Counter(n for spec in specs for n in {spec.criterion, *spec.metrics})
    if twice := [metric for metric, times in names.items() if times > 1]:
        raise SetupError(f'two evaluators measure "{twice[0]}"; give each its own criterion')
    recordings = _recordings(dataset) if recorded else None
    cases = tuple(
        case
        if repeats == 1 and case.recording is None
        else attrs.evolve(case, repeat=case.repeat * repeats + n, recording=None)
        for case in dataset
        for n in range(repeats)
    )
    rows = sorted(f"{case.content_digest} {case.repeat} {case.id}" for case in cases)
    answers = sorted(digest([key, to_data(one)]) for key, one in (recordings or {}).items())
    suite = Suite(
        name=name,
        digest=digest([rows, answers]),
        cases=cases,
        systems=systems,
        evaluators=tuple(specs),
        user=None if user is None else fingerprint([user, max_turns(user)]),
        max_turns=None if user is None else max_turns(user),
        warnings=dataset.warnings,
    )
    return Plan(
        suite=suite,
        evaluators=tuple(zip(bound, specs, strict=False)),
        stops_on=stops,
        user=user,
        models=models,
        recordings=recordings,
    )


def _bound(evaluator: Any, models: Models) -> Any:
    if isinstance(evaluator, type) or not hasattr(evaluator, "_bind"):
        return evaluator
    return evaluator._bind(models)


def _recordings(dataset: Dataset) -> dict[tuple[str, int], Recording]:
    if not any(case.recording for case in dataset):
        raise DatasetError(
            f"none of the {count(len(dataset), 'case')} ({some((c.id for c in dataset), 3)}) has "
            "recorded answers to score; give a system to play them against"
        )
    none = Recording(error="the row has no recorded answers")
    return {case.key: case.recording or none for case in dataset}


def shard_of(suite: Suite, shard: tuple[int, int]) -> set[str]:
    """The ids of one shard's cases. Clusters are dealt out whole, whatever the rows' order."""
    cluster = {case.id: (case.group_id is None, case.group_id or case.id) for case in suite.cases}
    mine = set(sorted(set(cluster.values()))[shard[0] - 1 :: shard[1]])
    return {case_id for case_id, key in cluster.items() if key in mine}
