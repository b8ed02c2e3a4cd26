"""Collection: a marked test becomes a suite, with one item for each system, case and repeat."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Generator, Iterator
from types import FunctionType
from typing import Any

import pytest

from oloproof.engine.budget import check_priced
from oloproof.engine.interpreter import collecting_rarely
from oloproof.engine.job import Job, Sink
from oloproof.engine.plan import Plan, is_finished, make_plan, shard_of
from oloproof.engine.reach import does_nothing
from oloproof.engine.resume import versions
from oloproof.engine.sources import open_dataset
from oloproof.engine.terms import Terms
from oloproof.evaluators.fingerprint import fingerprint_of_body
from oloproof.model.case import TrialKey
from oloproof.model.errors import OloproofError, SetupError, describe
from oloproof.model.masking import Masker
from oloproof.model.spec import BODY, EvaluatorSpec
from oloproof.model.words import suggest
from oloproof.providers import Models
from pytest_oloproof import _compat, async_fixtures
from pytest_oloproof.adapter import Fixtures
from pytest_oloproof.async_fixtures import FixtureLoops
from pytest_oloproof.hookcalls import Registries, plugin_name
from pytest_oloproof.manifest import Manifest, Problem
from pytest_oloproof.options import Options

JOB = pytest.StashKey[Job]()
FIXTURES = pytest.StashKey[Fixtures]()

_ARGUMENTS = (
    "dataset",
    "evaluators",
    "name",
    "stops_on",
    "recorded",
    "repeats",
    "user",
    "parallel_fixtures",
)


class Collection:
    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        terms: Terms,
        models: Models,
        sink: Sink,
        loops: FixtureLoops,
    ) -> None:
        self.items: dict[TrialKey, pytest.Function] = {}
        """Every planned item, selected or not."""
        self._config = config
        self._options = options
        self._terms = terms
        self._models = models
        self._sink = sink
        self._loops = loops
        self._earlier = {t.key: t for t in terms.earlier.trials} if terms.earlier else {}
        self._versions = versions(self._earlier.values())
        self._registries = Registries(config, options)
        self._plans: dict[str, Plan] = {}
        """By the node id of the marked function."""
        self._parametrizing: Plan | None = None
        self._set_aside: set[TrialKey] = set()
        """Selected, but another shard's, or finished before this resume."""
        self._problem: Problem | None = None
        self._until_the_end = contextlib.ExitStack()
        config.add_cleanup(self._until_the_end.close)

    @property
    def plans(self) -> dict[str, Plan]:
        """By suite."""
        return {plan.suite.name: plan for plan in self._plans.values()}

    def collect(
        self, collector: pytest.Collector, name: str, function: FunctionType, mark: pytest.Mark
    ) -> Generator[None, Any, Any]:
        """Wraps pytest's own collection of one marked function."""
        where = f"{collector.nodeid}::{name}"
        try:
            plan = self._plans.get(where) or self._plan(collector, name, function, mark)
            self._check_name(plan, where)
        except OloproofError as error:
            self.refuse(where, error)
            yield
            return []
        needs = ["case"] if plan.recordings is not None else ["case", "adapter"]
        needs += async_fixtures.needed_by(collector, function)
        self._until_the_end.enter_context(collecting_rarely(len(plan.suite.cases)))
        self._parametrizing = plan
        try:
            with _using_fixtures(function, needs):
                items = yield
        finally:
            self._parametrizing = None
        if not isinstance(items, list):
            return []
        try:
            items = async_fixtures.on_one_backend(items)
            self._plans[where] = self._make_jobs(plan, items, mark)
        except OloproofError as error:
            self.refuse(where, error)
            return []
        return items

    def refuse(self, where: str, error: OloproofError) -> None:
        if self._problem is None or error.exit_code > self._problem.exit_code:
            self._problem = Problem(f"{where}: {error}", error.exit_code)

    def _check_name(self, plan: Plan, where: str) -> None:
        for other, known in self._plans.items():
            if known.suite.name == plan.suite.name and other != where:
                raise SetupError(
                    f'suite "{plan.suite.name}" is already defined by {other}; rename one, or '
                    "give its marker a name="
                )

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
        given.pop("parallel_fixtures", None)
        source = mark.args[0] if mark.args else given.pop("dataset")
        name = given.pop("name", None) or name
        if not isinstance(name, str):
            raise SetupError(f"name must be a string; found {name!r}")
        evaluators = self._registries.visible_from(collector).resolve(given.pop("evaluators", None))
        if self._options.settings.repeats and not given.get("recorded"):
            given["repeats"] = self._options.settings.repeats
        try:
            dataset = open_dataset(source, collector.path.parent, self._options.project)
        except OloproofError:
            raise
        except Exception as error:
            raise OloproofError(f"the dataset's rows raised {describe(error)}") from error
        parts = {"test body": fingerprint_of_body(function)[:12]}
        has_asserts = not does_nothing(function)
        body = EvaluatorSpec(
            criterion=name, type_name=BODY, fingerprint=parts["test body"], parts=parts
        )
        plan = make_plan(
            name, dataset, evaluators, self._models, body=body, has_asserts=has_asserts, **given
        )
        if self._options.settings.max_cost is not None:
            check_priced(self._models.unpriced())
        return plan

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        # Ahead of every other parameter: the ids after ours name the system, and the systems
        # take each case in turn, so that a drift in a shared model reaches them all alike.
        if self._parametrizing is not None:
            cases = self._parametrizing.suite.cases
            repeated = {case.id for case in cases if case.repeat}
            shown = Masker(self._options.settings.redact).id
            ids = [
                shown(case.id) + (f"-r{case.repeat}" if case.id in repeated else "")
                for case in cases
            ]
            # A direct parameter is slower, and is needed only to override another `case` fixture.
            is_ours = is_our_fixture(_compat.definition_in_force(metafunc, "case"))
            metafunc.parametrize("case", cases, ids=ids, indirect=is_ours)
        return (yield)

    def _make_jobs(self, plan: Plan, items: list[pytest.Function], mark: pytest.Mark) -> Plan:
        """Give each item its job, and the plan its systems."""
        named = mark.kwargs.get("parallel_fixtures", ())
        fixtures = Fixtures(items[0], named, recorded=plan.recordings is not None)
        if any(map(fixtures.is_async, fixtures.behind_adapter)):
            self._loops.watch(self._config)
        names = [_system_of(item) for item in items]
        systems = tuple(dict.fromkeys(names))
        if len(items) != len(systems) * len(plan.suite.cases):
            raise SetupError("two sets of parameters have the same ids; give each system its own")
        plan = plan.with_systems(systems)
        _share_location(items)
        for item, system in zip(items, names, strict=True):
            case: Any = item.callspec.params["case"]
            if fixtures.case_is_used:  # What one item changes in its row must not reach another.
                case = item.callspec.params["case"] = copy.deepcopy(case)
            job = Job(plan, system, case, self._sink, item.nodeid)
            job.has_teardown = fixtures.has_teardown
            job.body_is_self_contained = fixtures.body_is_self_contained
            job.versions = self._versions.get((plan.suite.name, system), job.versions)
            if stored := self._earlier.get(job.key):
                job.take_over(stored)
            item.stash[JOB] = job
            item.stash[FIXTURES] = fixtures
            self.items[job.key] = item
        return plan

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        # Outermost, so that no other plugin selects or reorders after us.
        yield
        if self._options.settings.shard is not None or self._earlier:
            self._set_aside_others(items)
        if self._terms.stops_early:
            try:
                self._put_in_seeded_order(items)
            except OloproofError as error:
                self.refuse("--oloproof-seed", error)

    def _set_aside_others(self, items: list[pytest.Item]) -> None:
        shard = self._options.settings.shard or (1, 1)
        mine = {name: shard_of(plan.suite, shard) for name, plan in self.plans.items()}
        kept = []
        aside = []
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

    def _put_in_seeded_order(self, items: list[pytest.Item]) -> None:
        """Items move only among neighbours with the same wider fixtures, which thus stay few."""
        places = {
            (name, *case.key): place
            for name, plan in self.plans.items()
            for place, case in enumerate(self._terms.in_order(plan.suite))
        }

        def place_of(item: pytest.Item) -> int:
            suite, _, case_id, repeat = item.stash[JOB].key
            return places[suite, case_id, repeat]

        # Each suite keeps the positions that it had, so that none is mixed into another.
        ordered: list[pytest.Item] = []
        for stretch, group in itertools.groupby(items, stretch_of):
            neighbours = list(group)
            if stretch is None:
                ordered += neighbours
                continue
            suites = [item.stash[JOB].key[0] for item in neighbours]
            by_suite: dict[str, list[pytest.Item]] = {name: [] for name in suites}
            for item in sorted(neighbours, key=place_of):
                by_suite[item.stash[JOB].key[0]].append(item)
            queues = {name: iter(own) for name, own in by_suite.items()}
            ordered += [next(queues[name]) for name in suites]
        items[:] = ordered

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
            problem=self._problem,
            collection_failed=bool(session.testsfailed)
            and not self._config.option.continue_on_collection_errors,
            result_hooks=tuple(plugin_name(self._config, hook) for hook in hooks),
        )


def stretch_of(item: Any) -> object:
    """Equal for items between which no wider fixture is torn down. None if it is not ours."""
    if item is None or FIXTURES not in item.stash:
        return None
    indices = item.callspec.indices
    return item.parent, [(name, indices[name]) for name in item.stash[FIXTURES].wide_parameters]


def is_our_fixture(definition: Any) -> bool:
    return definition is not None and definition.func.__module__ == "pytest_oloproof.plugin"


def _share_location(items: list[pytest.Function]) -> None:
    """pytest would look the one function's file and line up again for each of its items."""
    path, line, name = items[0].location
    if name.endswith(items[0].name):
        prefix = name.removesuffix(items[0].name)
        for item in items:
            item.location = path, line, prefix + item.name


def _system_of(item: pytest.Function) -> str:
    ids = list(_compat.parameter_ids(item)[1:])
    if (backend := async_fixtures.backend_id(item, ids)) is not None:
        ids.remove(backend)
    return "-".join(ids) or "default"


@contextlib.contextmanager
def _using_fixtures(function: FunctionType, names: list[str]) -> Iterator[None]:
    """Mark a function only while it is collected, since an unmarked class may inherit it too."""
    marks = vars(function).get("pytestmark")
    pytest.mark.usefixtures(*names)(function)
    try:
        yield
    finally:
        del vars(function)["pytestmark"]
        if marks is not None:
            vars(function)["pytestmark"] = marks
