"""A suite made ready to run: everything that can be checked before a conversation is."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from oloproof.datasets import Dataset
from oloproof.evaluators import ConversationCompleted
from oloproof.evaluators.base import NO_CONVERSATION, UNANSWERED, bind, needs_conversation
from oloproof.evaluators.fingerprint import fingerprint_of_user, specify
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.codec import digest, to_data
from oloproof.model.conversation import CONVERSATION
from oloproof.model.errors import DatasetError, SetupError
from oloproof.model.run import Suite
from oloproof.model.spec import PAIR, EvaluatorSpec
from oloproof.model.words import count, some
from oloproof.privacy import holds_key, mask_keys
from oloproof.providers import Models
from oloproof.systems.current import System, mocked_tools
from oloproof.systems.play import Script
from oloproof.systems.replies import ReplyReader
from oloproof.systems.user import max_turns

Bound = tuple[Any, EvaluatorSpec]
"""An evaluator as this run uses it, with its description."""

_REPLAYED = (
    "these scripts come from a log, so their later messages were written for other answers; "
    "where that matters, give user=SimulatedUser(reenact=True)"
)


@attrs.frozen(kw_only=True)
class Plan:
    suite: Suite
    checks: tuple[Bound, ...]
    """The evaluators that run while the session is open, on its thread."""
    judges: tuple[Bound, ...]
    """Those that ask a model about the transcript alone, for which no session need wait."""
    pairwise: tuple[Bound, ...]
    script: Script
    recordings: dict[tuple[str, int], Recording] | None
    """By `Case.key`, where recorded answers are scored and no application runs."""

    @property
    def evaluators(self) -> tuple[Bound, ...]:
        """All but the pairwise judges."""
        return *self.checks, *self.judges

    def check(self, adapter: object) -> None:
        """Refuse an `@system` that cannot give what this suite needs."""
        if not isinstance(adapter, System):
            return
        if self.script.user is not None:
            raise SetupError(
                f'suite "{self.suite.name}" has a user=, who needs a session to talk to; '
                f'"{adapter.name}" is an @system'
            )
        if CONVERSATION in adapter.records:
            return
        for evaluator, spec in self.evaluators:
            if needs_conversation(evaluator):
                raise SetupError(
                    f'evaluator "{spec.criterion}" needs a {CONVERSATION}, which system '
                    f'"{adapter.name}" does not record; add records=(CONVERSATION,) to its '
                    "@system, and call current_case().artifact(CONVERSATION, ...)"
                )

    def with_systems(self, systems: tuple[str, ...]) -> Plan:
        return attrs.evolve(self, suite=attrs.evolve(self.suite, systems=systems))


def is_settled(spec: EvaluatorSpec, judgment: Judgment) -> bool:
    """A judge's error is tried again on a resume. No other judgment is."""
    return not spec.is_judge or judgment.error in (None, UNANSWERED, NO_CONVERSATION)


def outstanding(suite: Suite, trial: Trial) -> Iterator[EvaluatorSpec]:
    """The evaluators that a resumed run would still apply to a trial."""
    if trial.recording.error is not None:
        return
    conversation = trial.recording.conversation
    for spec in suite.evaluators:
        own = [j for j in trial.judgments if j.criterion == spec.criterion]
        wanted = conversation.declared_turns if conversation and spec.scope == "turn" else 1
        if len(own) < wanted or not all(is_settled(spec, judgment) for judgment in own):
            yield spec


def is_finished(suite: Suite, trial: Trial) -> bool:
    return next(outstanding(suite, trial), None) is None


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
    has_asserts: bool = False,
    reply_readers: Sequence[ReplyReader] = (),
) -> Plan:
    if not isinstance(name, str):
        raise SetupError(f"name must be a string; found {name!r:.100}")
    if type(repeats) is not int or repeats < 1:
        raise SetupError(f"repeats must be a whole number, 1 or more; found {repeats!r}")
    for reader in reply_readers:
        if not all(callable(getattr(reader, name, None)) for name in ("claims", "read")):
            raise SetupError(
                f"a reply reader must have claims(reply) and read(reply); found {reader!r:.100}"
            )
    if recorded and (repeats > 1 or user is not None):
        raise SetupError("recorded answers cannot be repeated or continued; drop repeats and user")
    stops = tuple(stops_on) if isinstance(stops_on, list | tuple | set) else (stops_on,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in stops):
        raise SetupError(f"stops_on takes exception classes; found {stops_on!r}")
    if user is not None:
        if isinstance(user, type) or not callable(user) or max_turns(user) < 1:
            raise SetupError(f"user must be a callable that may take a turn; found {user!r:.100}")
        user = bind(user, models)
    ordered = sorted(evaluators, key=lambda one: not isinstance(one, ConversationCompleted))
    bound = [(one, specify(one, dataset)) for one in (bind(one, models) for one in ordered)]
    specs = [spec for _, spec in bound] + ([body] if body else [])
    names = collections.Counter(n for spec in specs for n in {spec.criterion, *spec.metrics})
    if twice := [metric for metric, times in names.items() if times > 1]:
        raise SetupError(f'two evaluators measure "{twice[0]}"; give each its own criterion')
    _check_ids(dataset)
    recordings = _recordings(dataset) if recorded else None
    trials = list(_trials(dataset, repeats))
    cases = tuple(case for case, _ in trials)
    if not recorded:
        cases = _with_copies_marked(cases)
    logged = {case.key: log.conversation for case, log in trials if log and log.conversation}
    rows = sorted(f"{case.content_digest} {case.repeat} {case.id}" for case in cases)
    answers = sorted(digest([key, to_data(one)]) for key, one in (recordings or {}).items())
    warnings = list(dataset.warnings)
    reenacts = getattr(user, "reenact", False)
    if not (recorded or reenacts) and any(len(log.turns) > 1 for log in logged.values()):
        warnings.append(_REPLAYED)
    suite = Suite(
        name=name,
        digest=digest([rows, answers]),
        cases=cases,
        systems=systems,
        evaluators=tuple(spec for spec in specs if spec.scope != PAIR),
        pairwise=tuple(spec for spec in specs if spec.scope == PAIR),
        user=None if user is None else fingerprint_of_user(user, max_turns(user)),
        max_turns=None if user is None else max_turns(user),
        warnings=tuple(warnings),
        has_asserts=has_asserts,
    )
    single = [(one, spec) for one, spec in bound if spec.scope != PAIR]
    return Plan(
        suite=suite,
        checks=tuple(pair for pair in single if not _needs_no_session(pair[1])),
        judges=tuple(pair for pair in single if _needs_no_session(pair[1])),
        pairwise=tuple((one, spec) for one, spec in bound if spec.scope == PAIR),
        script=Script(
            stops_on=stops,
            user=user,
            logged=logged if reenacts else {},
            mocked={} if recorded else mocked_tools(cases),
            readers=tuple(reply_readers),
        ),
        recordings=recordings,
    )


def _check_ids(dataset: Dataset) -> None:
    """Records find each other by their ids, so those are stored as they are, and never masked."""
    ids = [name for case in dataset for name in (case.id, case.group_id) if name]
    if holds_key("\n".join(ids)):
        shown = some(map(mask_keys, filter(holds_key, ids)), 3)
        raise DatasetError(f"an id or a group_id holds a key or a password: {shown}; change it")


def _needs_no_session(spec: EvaluatorSpec) -> bool:
    return spec.is_judge and spec.transcript_only


def _trials(dataset: Dataset, repeats: int) -> Iterator[tuple[Case, Recording | None]]:
    """Each planned trial, apart from the answers that came with its row."""
    for row in dataset:
        if repeats == 1 and row.recording is None:
            yield row, None
            continue
        for n in range(repeats):
            yield attrs.evolve(row, repeat=row.repeat * repeats + n, recording=None), row.recording


def _with_copies_marked(cases: tuple[Case, ...]) -> tuple[Case, ...]:
    """Playing one input many times shows no more of the application than repeats of it do."""
    inputs: dict[str, str] = {}
    for case in cases:
        if case.group_id is None and case.id not in inputs:
            inputs[case.id] = digest(case.input)
    originals: dict[str, str] = {}
    for case_id in sorted(inputs):
        originals.setdefault(inputs[case_id], case_id)
    copies = {name: originals[seen] for name, seen in inputs.items() if originals[seen] != name}
    return tuple(
        attrs.evolve(case, copy_of=copies[case.id]) if case.id in copies else case for case in cases
    )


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
    clusters = sorted({case.cluster for case in suite.cases})
    mine = set(clusters[shard[0] - 1 :: shard[1]])
    return {case.id for case in suite.cases if case.cluster in mine}
