"""Collection: a marked test becomes a suite, with one item for each system, case and repeat."""

from __future__ import annotations

import inspect
from collections.abc import Generator, Mapping
from types import FunctionType
from typing import Any

import attrs
import pytest

from oloproof.engine.job import Job, Sink
from oloproof.engine.ledger import versions
from oloproof.engine.plan import Plan, is_finished, make_plan, shard_of
from oloproof.engine.sources import open_dataset
from oloproof.evaluators.fingerprint import fingerprint_of_body
from oloproof.model.case import Trial, TrialKey
from oloproof.model.errors import OloproofError, SetupError, describe
from oloproof.model.spec import BODY, EvaluatorSpec
from oloproof.model.words import suggest
from oloproof.providers import Models
from pytest_oloproof import internals
from pytest_oloproof.extensions import Registries, plugin_name
from pytest_oloproof.manifest import Manifest, Problem
from pytest_oloproof.options import Options

JOB = pytest.StashKey[Job]()

_ARGUMENTS = ("dataset", "evaluators", "name", "stops_on", "recorded", "repeats", "user")


class Suites:
    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        models: Models,
        sink: Sink,
        earlier: Mapping[TrialKey, Trial],
    ) -> None:
        """`earlier` has the trials of the run being resumed."""
        self._config, self._options, self._models, self._sink = config, options, models, sink
        self._earlier, self._versions = earlier, versions(earlier.values())
        self._registries = Registries(config)
        self._plans: dict[str, Plan] = {}
        """By the node id of the marked function."""
        self._parametrizing: Plan | None = None
        self._set_aside: set[TrialKey] = set()
        """Selected, but another shard's, or finished before this resume."""
        self.problem: Problem | None = None

    def collect(
        self, collector: pytest.Collector, name: str, function: FunctionType, mark: pytest.Mark
    ) -> Generator[None, Any, Any]:
        """Wraps pytest's own collection of one marked function."""
        where, plan = f"{collector.nodeid}::{name}", None
        try:
            plan = self._plans.get(where) or self._plan(collector, name, function, mark)
            if twin := next(
                (
                    w
                    for w, p in self._plans.items()
                    if p.suite.name == plan.suite.name and w != where
                ),
                None,
            ):
                raise SetupError(
                    f'suite "{plan.suite.name}" is already defined by {twin}; rename one, or '
                    "give its marker a name="
                )
            needs = ["case", *["adapter"] * (plan.recordings is None)]
            pytest.mark.usefixtures(*needs)(function)
        except OloproofError as error:
            self.refuse(where, error)
            plan = None
        self._parametrizing = plan
        try:
            items = yield
        finally:
            self._parametrizing = None
        if plan is None or not isinstance(items, list):
            return []
        try:
            self._plans[where] = self._with_systems(plan, items)
        except OloproofError as error:
            self.refuse(where, error)
            return []
        return items

    def refuse(self, where: str, error: OloproofError) -> None:
        if self.problem is None or error.exit_code > self.problem.exit_code:
            self.problem = Problem(f"{where}: {error}", error.exit_code)

    def _plan(
        self, collector: pytest.Collector, name: str, function: FunctionType, mark: pytest.Mark
    ) -> Plan:
        for key in mark.kwargs:
            if key not in _ARGUMENTS:
                raise SetupError(
                    f'the marker takes no argument "{key}"; {suggest(key, _ARGUMENTS)}'
                )
        if len(mark.args) + ("dataset" in mark.kwargs) != 1:
            raise SetupError("the marker takes one dataset; its other arguments need their names")
        given = dict(mark.kwargs)
        source = mark.args[0] if mark.args else given.pop("dataset")
        name = given.pop("name", None) or name
        if not isinstance(name, str):
            raise SetupError(f"name must be a string; found {name!r}")
        evaluators = self._registries.visible_from(collector).resolve(given.pop("evaluators", None))
        if self._options.repeats and not given.get("recorded"):
            given["repeats"] = self._options.repeats
        try:
            dataset = open_dataset(source, collector.path.parent, self._options.project)
        except OloproofError:
            raise
        except Exception as error:
            raise OloproofError(f"the dataset's rows raised {describe(error)}") from error
        parts = {"test body": fingerprint_of_body(function)[:12]}
        body = EvaluatorSpec(
            criterion=name, type_name=BODY, fingerprint=parts["test body"], parts=parts
        )
        return make_plan(name, dataset, evaluators, self._models, body=body, **given)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        # Ahead of every other parameter: the ids after ours name the system, and the systems
        # take each case in turn, so that a drift in a shared model reaches them all alike.
        if self._parametrizing is not None:
            cases = self._parametrizing.suite.cases
            repeated = {case.id for case in cases if case.repeat}
            ids = [
                f"{case.id}-r{case.repeat}" if case.id in repeated else case.id for case in cases
            ]
            metafunc.parametrize("case", cases, ids=ids)
        return (yield)

    def _with_systems(self, plan: Plan, items: list[pytest.Function]) -> Plan:
        if plan.recordings is None:
            definitions = internals.fixture_definitions(items[0]).get("adapter")
            if not definitions:
                raise SetupError(
                    'no "adapter" fixture is defined; write one that yields a session with your '
                    "assistant, or use recorded=True to score the dataset's own answers"
                )
            function = inspect.unwrap(definitions[-1].func)
            if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
                raise SetupError(
                    'the "adapter" fixture must be a plain def; it may give an async session, or '
                    "an async context manager, which is entered and left for you"
                )
        names = ["-".join(internals.parameter_ids(item)[1:]) or "default" for item in items]
        systems = tuple(dict.fromkeys(names))
        if len(items) != len(systems) * len(plan.suite.cases):
            raise SetupError("two sets of parameters have the same ids; give each system its own")
        plan = attrs.evolve(plan, suite=attrs.evolve(plan.suite, systems=systems))
        for item, system in zip(items, names, strict=True):
            case: Any = item.callspec.params["case"]
            job = item.stash[JOB] = Job(plan, system, case, self._sink, item.nodeid)
            if self._earlier:
                job.trial = self._earlier.get(job.key)
                job.versions = self._versions.get((plan.suite.name, system), frozenset())
        return plan

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        shard = self._options.shard
        if shard is None and not self._earlier:
            return
        mine = {p.suite.name: shard_of(p.suite, shard or (1, 1)) for p in self._plans.values()}
        kept, aside = [], []
        for item in items:
            job = item.stash.get(JOB, None)
            if job and (
                job.case.id not in mine[job.plan.suite.name]
                or (job.trial and is_finished(job.plan.suite, job.trial))
            ):
                aside.append(item)
                self._set_aside.add(job.key)
            else:
                kept.append(item)
        items[:] = kept
        self._config.hook.pytest_deselected(items=aside)

    def manifest(self, session: pytest.Session) -> Manifest:
        selected = {item.nodeid: item.stash[JOB].key for item in session.items if JOB in item.stash}
        chosen = {*selected.values(), *self._set_aside}
        suites = sorted((plan.suite for plan in self._plans.values()), key=lambda s: s.name)
        active = {key[0] for key in chosen}
        planned = sum(len(s.cases) * len(s.systems) for s in suites if s.name in active)
        hooks = self._config.hook.pytest_oloproof_result.get_hookimpls()
        return Manifest(
            suites=tuple(suites),
            idle=tuple(suite.name for suite in suites if suite.name not in active),
            partial=len(chosen) < planned,
            selected=selected,
            problem=self.problem,
            collection_failed=bool(session.testsfailed)
            and not self._config.option.continue_on_collection_errors,
            result_hooks=tuple(plugin_name(self._config, hook) for hook in hooks),
        )
