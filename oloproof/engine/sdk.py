"""`evaluate` and `evaluate_comparison`: the engine, from a script."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from oloproof.engine.job import Job, Opener, check_version
from oloproof.engine.ledger import Ledger, check_resumable, find_resumable, new_info, versions
from oloproof.engine.plan import Plan, is_finished, make_plan
from oloproof.engine.pool import Pool
from oloproof.engine.registry import Registry
from oloproof.engine.results import pair_up, result_of
from oloproof.engine.sources import open_dataset
from oloproof.engine.views import ComparedEvaluation, Evaluation, evaluation
from oloproof.evaluators.catalog import BUILT_IN_TYPES
from oloproof.gate.policy import Policy, load_policy
from oloproof.gate.targets import find_targets
from oloproof.model.errors import SetupError, describe
from oloproof.model.run import Arm, Run, Status
from oloproof.model.words import suggest
from oloproof.providers import Models
from oloproof.store.project import Project, StoredRun
from oloproof.store.validations import read_validations
from oloproof.systems.function import System

_Path = str | os.PathLike[str]


@attrs.frozen(kw_only=True)
class _Options:
    name: str = "default"
    stops_on: Any = ()
    repeats: int = 1
    user: Any = None
    judge: str | None = None
    judge_concurrency: int | None = None
    timeout: float | None = None
    cache: bool = True
    store: _Path | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> _Options:
        known = attrs.fields_dict(cls)
        for name in given.keys() - known.keys():
            raise SetupError(f'there is no argument "{name}"; {suggest(name, known)}')
        return cls(**given)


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
    or a bundle. The options are `name` (the suite's), `stops_on`, `repeats`, `user`, `judge`,
    `judge_concurrency`, `timeout`, `cache` and `store`, as in pytest.
    """
    call = _Call(dataset, evaluators, policy, concurrency, _Options.read(options))
    plan = call.plan(system, _name(system, "default"))
    before = None if baseline is None else call.project.resolve(os.fspath(baseline))
    call.check_policy(plan, before)
    run = call.run(plan, system, find_resumable(call.project, resume) if resume else None)
    return evaluation(result_of(call.project, run, call.policy, before))


def evaluate_comparison(
    *,
    candidate_system: Any,
    baseline_system: Any,
    dataset: Any,
    evaluators: Any,
    policy: _Path | Mapping[str, Any] | None = None,
    concurrency: int = 8,
    **options: Any,
) -> ComparedEvaluation:
    """Run the baseline and then the candidate, as two stored runs, and compare them in pairs.

    Takes the systems and options that `evaluate` does.
    """
    call = _Call(dataset, evaluators, policy, concurrency, _Options.read(options))
    new = call.plan(candidate_system, _name(candidate_system, "candidate"))
    old = call.plan(baseline_system, _name(baseline_system, "baseline"))
    call.check_policy(new, StoredRun(Run(info=new_info(), suites=(old.suite,))))
    baseline, candidate = call.run(old, baseline_system), call.run(new, candidate_system)
    return ComparedEvaluation(
        candidate=evaluation(result_of(call.project, candidate, None)),
        baseline=evaluation(result_of(call.project, baseline, None)),
        comparison=evaluation(result_of(call.project, candidate, call.policy, baseline)),
    )


def _name(system: object, otherwise: str) -> str:
    return system.name if isinstance(system, System) else otherwise


class _Call:
    """What the runs of one call share."""

    def __init__(
        self, dataset: Any, evaluators: Any, policy: Any, concurrency: int, options: _Options
    ) -> None:
        for name, limit in (
            ("concurrency", concurrency),
            ("judge_concurrency", options.judge_concurrency or 1),
        ):
            if type(limit) is not int or limit < 1:
                raise SetupError(f"{name} must be a whole number, 1 or more; found {limit!r}")
        if options.timeout is not None and not options.timeout > 0:
            raise SetupError(
                f"timeout must be a number of seconds above 0; found {options.timeout!r}"
            )
        self.concurrency, self.options = concurrency, options
        self.project = Project.find(options.store)
        self.policy: Policy | None = None if policy is None else load_policy(policy)
        self.dataset = open_dataset(dataset, Path(), self.project)
        registry = Registry()
        registry.add_types(BUILT_IN_TYPES, "oloproof")
        self.evaluators = registry.resolve(evaluators)
        if not self.evaluators:
            raise SetupError("evaluators is empty, so there is nothing to measure")

    def plan(self, system: Any, name: str) -> Plan:
        options = self.options
        models = Models(options.judge, self.project.store if options.cache else None)
        plan = make_plan(
            options.name,
            self.dataset,
            self.evaluators,
            models,
            systems=(name,),
            stops_on=options.stops_on,
            recorded=system is None,
            repeats=options.repeats,
            user=options.user,
        )
        _opener(system)
        plan.check(system)
        return plan

    def check_policy(self, plan: Plan, baseline: StoredRun | None) -> None:
        arm = Arm(suite=plan.suite, system=plan.suite.systems[0], trials={})
        find_targets(self.policy or Policy(), pair_up([arm], baseline))
        read_validations(self.project.root)

    def run(self, plan: Plan, system: Any, earlier: Run | None = None) -> StoredRun:
        suite, models = plan.suite, plan.models
        name, opener = suite.systems[0], _opener(system)
        if earlier is not None:
            check_resumable(earlier, [suite], None)
        known = versions(earlier.trials if earlier else ()).get((suite.name, name), frozenset())
        if isinstance(system, System):
            check_version(name, system, known)
        ledger = Ledger(
            self.project, earlier or Run(info=new_info(), suites=(suite,)), resumed=bool(earlier)
        )

        def jobs() -> Iterator[Job]:
            for case in suite.cases:
                trial = ledger.trials.get((suite.name, name, *case.key))
                if trial is None or not is_finished(suite, trial):
                    yield Job(plan, name, case, ledger.add, trial=trial, versions=known)

        pool = Pool(self.concurrency, self.options.judge_concurrency, self.options.timeout)
        status, teardowns = Status.INCOMPLETE, []
        try:
            with _progress(name, len(suite.cases)) as advance:
                for job in _through(pool, jobs(), opener, max(1024, 4 * self.concurrency)):
                    advance()
                    if job.play and job.play.teardown_error:
                        teardowns.append(describe(job.play.teardown_error))
            status = Status.COMPLETE
        except BaseException as error:
            error.add_note(
                f'What finished is stored; go on with evaluate(..., resume="{ledger.info.id}").'
            )
            raise
        finally:
            pool.close()
            models.close()
            notes = [*models.notes, *(f"a session's teardown raised {t}" for t in teardowns[:1])]
            ledger.finish(status, models.usage, notes, len(teardowns))
        return StoredRun(ledger.run)


def _through(pool: Pool, jobs: Iterator[Job], opener: Opener, window: int) -> Iterator[Job]:
    """The jobs as they finish. After an error that stops the run, those under way still do."""
    out = 0
    while True:
        while out < window and pool.error is None and (job := next(jobs, None)):
            pool.submit(job, opener)
            out += 1
        if not out:
            break
        time.sleep(0.005)  # To wake for every job would take the interpreter from the workers.
        while finished := pool.next_finished(0):
            out -= 1
            yield finished
    if pool.error is not None:
        raise pool.error


def _opener(system: Any) -> Opener:
    if system is None or isinstance(system, System):
        return lambda _: system
    try:
        inspect.signature(system).bind()
        opens_sessions = isinstance(system, type) or not hasattr(system, "ask")
    except (TypeError, ValueError):
        opens_sessions = False
    if not opens_sessions or inspect.iscoroutinefunction(system):
        raise SetupError(
            "system must be an @system function, or something to call with no argument for a "
            f"fresh session, such as a class or `lambda: Bot()`; found {system!r:.100}. "
            "One session for all cases would carry history from each into the next"
        )
    if inspect.isgeneratorfunction(system):
        system = contextlib.contextmanager(system)
    elif inspect.isasyncgenfunction(system):
        system = contextlib.asynccontextmanager(system)

    def open_session(stack: contextlib.ExitStack) -> Any:
        session = system()
        if hasattr(session, "__enter__") and not hasattr(session, "__aenter__"):
            entered = stack.enter_context(session)
            return session if entered is None else entered
        return session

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
