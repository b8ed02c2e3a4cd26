"""`evaluate` and `evaluate_comparison`: the engine, from a script."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import attrs

from oloproof.engine.coordinator import Coordinator, planned_keys
from oloproof.engine.followups import after_the_plan, before_the_plan
from oloproof.engine.interpreter import collecting_rarely, switching_rarely
from oloproof.engine.job import Job, Opener, Session
from oloproof.engine.journal import Journal, SplitJournal, joined, new_info, store_failed_start
from oloproof.engine.plan import Plan, is_finished, make_plan
from oloproof.engine.player import Player
from oloproof.engine.project_files import OPENED
from oloproof.engine.registry import Registry
from oloproof.engine.results import result_of
from oloproof.engine.resume import check_version, find_resumable, versions
from oloproof.engine.settings import NUMBERS, RunRequest, Settings, read_numbers
from oloproof.engine.sources import open_dataset
from oloproof.engine.threads import Stop
from oloproof.evaluators import BUILT_IN_TYPES
from oloproof.files import Located
from oloproof.gate.policy import load_policy
from oloproof.metrics.values import NOT_RUN
from oloproof.model.case import Case, Judgment, Recording, Trial, TrialKey
from oloproof.model.conversation import Conversation
from oloproof.model.entries import Finished
from oloproof.model.errors import OloproofError, SetupError, describe
from oloproof.model.result import Metric, Result
from oloproof.model.run import Run, Suite
from oloproof.model.words import suggest
from oloproof.privacy import Masker
from oloproof.store.project import Config, Project, StoredRun, read_config, read_prices, read_redact
from oloproof.systems.current import System

_Path = str | os.PathLike[str]
_P = ParamSpec("_P")
_R = TypeVar("_R")
_STORED = "What finished is stored"
_SWITCHES = ("mutate", "record", "reuse", "offline")
_OPTIONS = (
    *NUMBERS,
    *("name", "format", "reply_readers", "stops_on", "user"),
    *("judge", "cache", "store", "prices", "redact", *_SWITCHES),
)
_TYPES: dict[str, tuple[Any, str]] = {
    "store": (str | os.PathLike, "a folder, which may be a temporary one; every run is stored"),
    "policy": (str | os.PathLike | Mapping, "a path or a mapping"),
    "baseline": (str | os.PathLike, "a stored run's id, such as result.run.id, or a bundle"),
    "resume": (str, 'a stored run\'s id, or "latest"'),
    "reply_readers": (list | tuple, "a list"),
    **dict.fromkeys(("cache", *_SWITCHES), (int, "True or False")),
}
"""The type of each argument that nothing else checks, and that type in words."""

# A script reads its prompts before it calls us, and a resume must know of those files too.
OPENED.listen(keep_reads=True)


def _minding_errors(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Store a call that fails to start, so that `latest` cannot mean the run before it.

    Our own errors are also masked, since an uncaught one is printed.
    """

    @functools.wraps(function)
    def minding(*arguments: _P.args, **named: _P.kwargs) -> _R:
        try:
            for name, (kind, words) in _TYPES.items():
                if named.get(name) is not None and not isinstance(named[name], kind):
                    raise SetupError(f"{name} must be {words}; found {named[name]!r:.100}")
            with collecting_rarely():
                return function(*arguments, **named)
        except Exception as error:
            store = named.get("store")
            project = Project.find(store if isinstance(store, str | os.PathLike) else None)
            has_run = _STORED in "".join(getattr(error, "__notes__", ()))
            if not (has_run or named.get("resume")):
                why = str(error) if isinstance(error, OloproofError) else describe(error)
                store_failed_start(project.store, why)
            masker = Masker()
            # The error may be that the patterns themselves cannot be read.
            with contextlib.suppress(OloproofError):
                masker = Masker(_patterns(read_config(project.root), named))
            with masker.errors():
                raise

    return minding


def _patterns(config: Config, options: Mapping[str, Any]) -> tuple[str, ...]:
    return config.redact + read_redact(Located(options.get("redact") or [], "redact"))


@_minding_errors
def evaluate(
    *,
    system: Any,
    dataset: Any,
    evaluators: Any,
    policy: _Path | Mapping[str, Any] | None = None,
    concurrency: int = 8,
    baseline: _Path | None = None,
    resume: str | None = None,
    **options: Any,
) -> Evaluation:
    """Run a dataset through a system, store the run, and gate it if there is a policy.

    `system` is an `@system` function; or a class, function or generator function that opens a
    fresh session; or None, to score the dataset's recorded answers. `baseline` is a stored run
    or a bundle. The options are `name` (the suite's), `format`, `stops_on`, `repeats`, `user`,
    `judge`, `judge_concurrency`, `timeout`, `confirm`, `shrink`, `mutate`, `seed`,
    `max_conversations`, `max_cost`, `prices`, `redact`, `cache`, `store`, `record`, `reuse` and
    `offline`, as in pytest; and `reply_readers`.
    """
    script = _Script(dataset, evaluators, policy, {**options, "concurrency": concurrency})
    project = script.project
    earlier = find_resumable(project, resume) if resume else None
    before = None if baseline is None else project.resolve(os.fspath(baseline), as_baseline=True)
    run = script.execute({_name(system, "default"): system}, before, earlier, Journal(project))
    return script.gated(run, before)


@_minding_errors
def evaluate_comparison(
    *,
    candidate_system: Any,
    baseline_system: Any,
    dataset: Any,
    evaluators: Any,
    policy: _Path | Mapping[str, Any] | None = None,
    concurrency: int = 8,
    resume: str | None = None,
    **options: Any,
) -> ComparedEvaluation:
    """Play each case on both systems in turn, store a run for each, and compare them in pairs.

    Takes the systems and options that `evaluate` does. `resume` names the candidate's run.
    """
    if any(options.get(name) for name in ("record", "reuse", "offline")):
        raise SetupError(
            "evaluate_comparison plays both systems live; to reuse replies, call "
            "evaluate(record=True) and then evaluate(baseline=RUN, reuse=True)"
        )
    script = _Script(dataset, evaluators, policy, {**options, "concurrency": concurrency})
    project = script.project
    new = _name(candidate_system, "candidate")
    stored_name = _name(baseline_system, "baseline")
    old = f"{stored_name} (baseline)" if stored_name == new else stored_name
    earlier = None
    baseline_info = new_info()
    if resume:
        stopped = find_resumable(project, resume)
        if stopped.info.baseline_run is None:
            raise SetupError(f"cannot resume {stopped.id}: it is no comparison's candidate")
        partner = project.load(stopped.info.baseline_run)
        earlier = joined(partner, stopped, old)
        baseline_info = partner.info
    journal = SplitJournal(project, stored_name, baseline_info)
    run = script.execute({old: baseline_system, new: candidate_system}, old, earlier, journal)
    before, after = journal.split(run)
    return ComparedEvaluation(
        comparison=script.gated(after, StoredRun(before)),
        candidate=_evaluation(result_of(project, StoredRun(after), None)),
        baseline=_evaluation(result_of(project, StoredRun(before), None)),
    )


def _name(system: object, otherwise: str) -> str:
    return system.name if isinstance(system, System) else otherwise


class _Script:
    """One call's arguments, checked, and the run that it makes."""

    def __init__(self, dataset: Any, evaluators: Any, policy: Any, options: dict[str, Any]) -> None:
        for name in options.keys() - set(_OPTIONS):
            raise SetupError(f'there is no argument "{name}"; {suggest(name, _OPTIONS)}')
        OPENED.listen(keep_reads=True)
        self._options = options
        self.project = Project.find(options.get("store"))
        config = read_config(self.project.root)
        switches: dict[str, Any] = {name: bool(options.get(name)) for name in _SWITCHES}
        self._settings = Settings(
            prices=config.prices | read_prices(Located(options.get("prices") or {}, "prices")),
            redact=_patterns(config, options),
            ignore=config.ignore,
            **read_numbers(options, str),
            **switches,
        )
        self._policy = None if policy is None else load_policy(policy)
        self._dataset = open_dataset(dataset, Path(), self.project, format=options.get("format"))
        registry = Registry()
        registry.add_types(BUILT_IN_TYPES, "oloproof")
        self._evaluators = registry.resolve(evaluators)
        if not self._evaluators:
            raise SetupError("evaluators is empty, so there is nothing to measure")
        self._warnings: list[str] = []

    def gated(self, run: Run, baseline: StoredRun | None) -> Evaluation:
        found = StoredRun(run, notes=tuple(self._warnings))
        result = result_of(self.project, found, self._policy, baseline)
        self.project.note_gate(result)
        return _evaluation(result)

    def execute(
        self,
        systems: Mapping[str, Any],
        baseline: StoredRun | str | None,
        earlier: Run | None,
        journal: Journal,
    ) -> Run:
        """Make the run. The candidate is the last of the systems."""
        self._openers = {name: _opener(system) for name, system in systems.items()}
        request = RunRequest(settings=self._settings, policy=self._policy, earlier=earlier)
        stop = Stop()
        coordinator = Coordinator(self.project, request, stop, journal)
        judge = self._options.get("judge")
        cache = self._options.get("cache", True)
        player = Player(self.project, request, coordinator, stop, judge=judge, cache=cache)
        with player.listening():
            self._plans = self._make_plans(systems, player)
            (suite,) = (plan.suite for plan in player.plans.values())
            coordinator.check([suite], baseline)
            trials = earlier.trials if earlier else ()
            for (_, name), known in versions(trials).items():
                if isinstance(system := systems.get(name), System):
                    check_version(name, system.version, known)
            finished = {trial.key for trial in trials if is_finished(suite, trial)}
            selected = set(planned_keys([suite])) - finished
            coordinator.open([suite], selected)
            with stop.on_error():
                self._warnings = coordinator.hopeless_rules()
                for warning in self._warnings:
                    logging.getLogger("oloproof").warning("oloproof: %s", warning)
                self._play(player, suite, selected)
            run = coordinator.close(player.close())
        if stop.error is not None:
            stop.error.add_note(f'{_STORED}; go on with resume="{run.id}".')
            raise stop.error
        return run

    def _make_plans(self, systems: Mapping[str, Any], player: Player) -> dict[str, Plan]:
        """Each system's plan. They differ only where one system is the recorded answers."""
        plans: dict[bool, Plan] = {}
        for system in systems.values():
            if (recorded := system is None) not in plans:
                plans[recorded] = make_plan(
                    self._options.get("name") or "default",
                    self._dataset,
                    self._evaluators,
                    player.models,
                    systems=tuple(systems),
                    stops_on=self._options.get("stops_on", ()),
                    recorded=recorded,
                    repeats=self._settings.repeats or 1,
                    user=self._options.get("user"),
                    reply_readers=self._options.get("reply_readers") or (),
                )
            plans[recorded].check(system)
            player.add_plan(plans[recorded])
        return {name: plans[system is None] for name, system in systems.items()}

    def _play(self, player: Player, suite: Suite, selected: set[TrialKey]) -> None:
        """Play the selected trials, with the work before and after."""
        request = player.request

        def play(jobs: Iterable[Job], *, stops_early: bool = False) -> Iterator[Job]:
            opened = ((job, self._openers[job.system]) for job in jobs)
            return player.schedule.play(opened, player.admit, stops_early=stops_early)

        def play_again(jobs: list[Job]) -> Iterator[Job]:
            for job in jobs:
                job.plan = self._plans[job.system]
            return play(jobs)

        player.load_replies()
        before_the_plan(player, play_again)
        planned = (
            player.planned_job(plan, name, case)
            for case in request.in_order(suite)
            for name, plan in self._plans.items()
            if (suite.name, name, *case.key) in selected
        )
        with (
            switching_rarely(min(len(selected), request.settings.concurrency)),
            _progress(suite.systems[-1], len(selected)) as advance,
        ):
            for job in play(planned, stops_early=request.stops_early):
                advance()
                if request.stops_early:
                    player.coordinator.add(Finished(job.key))
        after_the_plan(player, play_again)


def _opener(system: Any) -> Opener:
    if system is None or isinstance(system, System):
        return lambda _: system
    try:
        inspect.signature(system).bind()
        opens_sessions = isinstance(system, type) or not hasattr(system, "ask")
    except (TypeError, ValueError):
        opens_sessions = False
    if not opens_sessions:
        raise SetupError(
            "system must be an @system function, or something to call with no argument for a "
            f"fresh session, such as a class or `lambda: Bot()`; found {system!r:.100}. "
            "One session for all cases would carry history from each into the next"
        )
    if inspect.isgeneratorfunction(system):
        system = contextlib.contextmanager(system)
    elif inspect.isasyncgenfunction(system):
        system = contextlib.asynccontextmanager(system)

    def open_session(session: Session) -> Any:
        adapter = system()
        if inspect.iscoroutine(adapter):
            adapter = session.wait(adapter)
        if hasattr(adapter, "__enter__") and not hasattr(adapter, "__aenter__"):
            entered = session.enter(adapter)
            return adapter if entered is None else entered
        return adapter

    return open_session


@contextlib.contextmanager
def _progress(name: str, total: int) -> Iterator[Callable[[], None]]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(name), total=total)
        yield lambda: bar.advance(task)


# The rest is what the two calls return: the result, with a convenient way to its cases.


@attrs.frozen
class Assessment:
    """One evaluator on one case."""

    outcome: Judgment
    """In turn scope: the first failing turn's, else the first missing one's, else the last's."""
    turns: tuple[Judgment, ...] = ()


@attrs.frozen(kw_only=True)
class CaseResult:
    """One trial of one case."""

    scenario: Case
    output: Any
    conversation: Conversation | None
    artifacts: Mapping[str, Any]
    error: str | None
    judgments: Mapping[str, Assessment]
    is_replay: bool = False
    """Whether the case was played again to confirm a regression. Only `failures` lists those."""


@attrs.frozen(kw_only=True, repr=False)
class Evaluation(Result):
    """One system's result. `print` shows the summary."""

    def metric(self, name: str) -> Metric:
        found = {metric.metric: metric for metric in self.metrics}
        if name not in found:
            raise KeyError(f'no metric "{name}"; {suggest(name, found)}')
        return found[name]

    def cases(self) -> list[CaseResult]:
        """Every trial that was played."""
        return [self._view(case, trial) for case, trial in self._counted() if trial]

    def failures(self) -> list[CaseResult]:
        """Every trial in which something went wrong, as the gate's account finds them.

        That is a failed or missing verdict, a crash, a trial that was not played, a failed
        teardown, a person's failing label, or any of those in a replay.
        """
        from oloproof.gate.account import troubles

        arm = self.arms[-1]
        faults = {fault.key: fault.text for fault in arm.faults}
        found = []
        for case, trial in self._counted():
            key = arm.key_of(case)
            if key in faults or key in self.failed_by_people or any(troubles(arm.suite, trial)):
                view = self._view(case, trial)
                found.append(attrs.evolve(view, error=view.error or faults.get(key)))
        cases = {case.id: case for case in arm.suite.cases}
        for trial in (replay.trial for replay in arm.replays):
            if trial.failed or trial.missing:
                found.append(attrs.evolve(self._view(cases[trial.case_id], trial), is_replay=True))
        return found

    def to_pandas(self) -> Any:
        """A data frame with a row for each verdict, masked as any report is."""
        from oloproof.reports.exports import result_frame

        return result_frame(self)

    def _counted(self) -> list[tuple[Case, Trial | None]]:
        """A trial that was still in flight when the run stopped early counts for nothing."""
        arm = self.arms[-1]
        return [(case, t) for case, t in arm if arm.key_of(case) not in self.not_reached]

    def _view(self, case: Case, trial: Trial | None) -> CaseResult:
        judgments = {}
        recording = trial.recording if trial else Recording(error=NOT_RUN)
        for spec in self.arms[-1].suite.evaluators:
            own = [j for j in (trial.judgments if trial else ()) if j.criterion == spec.criterion]
            own = own or [Judgment(criterion=spec.criterion, error=recording.error or "not judged")]
            telling = [j for j in own if j.passed is False] or [j for j in own if j.error]
            observed = [j for j in own if not j.excluded] or own
            turns = tuple(j for j in own if j.turn is not None)
            judgments[spec.criterion] = Assessment(telling[0] if telling else observed[-1], turns)
        return CaseResult(
            scenario=case,
            output=recording.final_output,
            conversation=recording.conversation,
            artifacts=recording.artifacts,
            error=recording.error,
            judgments=judgments,
        )

    def __str__(self) -> str:
        from oloproof.reports.terminal import summary_text

        return summary_text(self)

    def _repr_html_(self) -> str:
        from oloproof.reports.html import notebook_html

        return notebook_html(self)

    def __repr__(self) -> str:
        return f"<Evaluation {self.run.id}>"


def _evaluation(result: Result) -> Evaluation:
    return Evaluation(**attrs.asdict(result, recurse=False))


@attrs.frozen(kw_only=True)
class ComparedEvaluation:
    """Each system's own result, and their comparison, which alone has the gate."""

    candidate: Evaluation
    baseline: Evaluation
    comparison: Evaluation

    def to_pandas(self) -> Any:
        """A data frame with a row for each verdict of either system."""
        return self.comparison.to_pandas()

    def __str__(self) -> str:
        return str(self.comparison)

    def _repr_html_(self) -> str:
        return self.comparison._repr_html_()
