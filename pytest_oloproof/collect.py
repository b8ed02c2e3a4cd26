"""Collection: a marked test becomes a suite, with one item for each system, case and repeat."""

from __future__ import annotations

import ast
import collections
import contextlib
import copy
import inspect
import itertools
import os
import textwrap
import traceback
from collections.abc import Generator, Iterator
from types import FunctionType
from typing import Any

import attrs
import pluggy
import pytest

from oloproof.engine.job import Job
from oloproof.engine.plan import Plan, is_finished, make_plan, shard_of
from oloproof.engine.player import Player
from oloproof.engine.registry import Registry
from oloproof.engine.resume import check_unwatched_files
from oloproof.engine.sources import open_dataset
from oloproof.evaluators.fingerprint import specify_body
from oloproof.model.case import TrialKey
from oloproof.model.errors import OloproofError, SetupError, describe
from oloproof.model.run import Suite
from oloproof.model.words import suggest
from oloproof.privacy import Masker
from pytest_oloproof import _compat
from pytest_oloproof.fixtures import (
    Fixtures,
    backend_id,
    is_our_fixture,
    needed_for_async,
    on_one_backend,
)
from pytest_oloproof.options import Options

JOB = pytest.StashKey[Job]()
FIXTURES = pytest.StashKey[Fixtures]()

_ARGUMENTS = (
    "dataset",
    "evaluators",
    "name",
    "format",
    "stops_on",
    "recorded",
    "repeats",
    "user",
    "parallel_fixtures",
)


@attrs.frozen
class Problem:
    """An error that stops the run."""

    message: str
    exit_code: int

    def as_error(self) -> OloproofError:
        kind = SetupError if self.exit_code == SetupError.exit_code else OloproofError
        return kind(self.message)


@attrs.frozen(kw_only=True)
class Manifest:
    """What was collected, as it was before any selection. It is plain data, for xdist."""

    suites: tuple[Suite, ...]
    is_idle: bool
    """Whether nothing of any suite was selected."""
    partial: bool
    selected: dict[str, TrialKey]
    """By node id."""
    problem: Problem | None
    passed_over: tuple[str, ...]
    collection_failed: bool
    result_hooks: tuple[str, ...]


class Collection:
    """Makes the plan of each marked test, and the job of each of its items."""

    def __init__(self, options: Options, player: Player) -> None:
        self.items: dict[TrialKey, pytest.Function] = {}
        """Every planned item, selected or not."""
        self.passed_over: list[str] = []
        """Why each file that has a suite gave no item. Such a suite has no plan to miss."""
        self._config = options.config
        self._options = options
        self._player = player
        self._registries: dict[tuple[pluggy.HookImpl, ...], Registry] = {}
        self._plans: dict[str, Plan] = {}
        """By the node id of the marked function."""
        self._parametrizing: Plan | None = None
        self._set_aside: set[TrialKey] = set()
        """Selected, but another shard's, or finished before this resume."""
        self._problem: Problem | None = None

    def collect(
        self,
        collector: pytest.Collector,
        name: str,
        function: FunctionType,
        marks: list[pytest.Mark],
    ) -> Generator[None, Any, Any]:
        """Wraps pytest's own collection of one marked function."""
        where = f"{collector.nodeid}::{name}"
        mark, *others = marks
        try:
            if others:
                raise SetupError("it has two oloproof markers; give one marker a list of datasets")
            plan = self._plans.get(where) or self._plan(collector, name, function, mark)
            self._check_name(plan, where)
        except OloproofError as error:
            self.refuse(where, error)
            yield
            return []
        needs = ["case"] if plan.recordings is not None else ["case", "adapter"]
        needs += needed_for_async(collector, function)
        self._parametrizing = plan
        try:
            with _using_fixtures(function, needs):
                items = yield
        finally:
            self._parametrizing = None
        if isinstance(items, list):
            with self._refusing(where):
                items = on_one_backend(items)
                self._plans[where] = self._make_jobs(plan, items, mark)
                self._player.add_plan(self._plans[where])
                return items
        return []

    def check_marked(self, items: list[pytest.Item]) -> None:
        """Refuse a marker that made no suite, since its test would pass with nothing played."""
        for item in items:
            is_ordinary = isinstance(item, pytest.Function) and JOB not in item.stash
            if is_ordinary and item.get_closest_marker("oloproof"):
                problem = (
                    "the oloproof marker works only where it is written on a test function, its "
                    "class or its module; not in a unittest.TestCase, pytest.param or a hook"
                )
                self.refuse(item.nodeid, SetupError(problem))

    def refuse(self, where: str, error: OloproofError) -> None:
        if self._problem is None or error.exit_code > self._problem.exit_code:
            self._problem = Problem(f"{where}: {error}", error.exit_code)

    @contextlib.contextmanager
    def _refusing(self, where: str) -> Iterator[None]:
        try:
            yield
        except OloproofError as error:
            self.refuse(where, error)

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
        evaluators = self._registry(collector).resolve(given.pop("evaluators", None))
        if self._options.settings.repeats and not given.get("recorded"):
            given["repeats"] = self._options.settings.repeats
        formats = self._all_from(collector.ihook.pytest_oloproof_dataset_formats)
        try:
            dataset = open_dataset(
                source,
                collector.path.parent,
                self._options.project,
                format=given.pop("format", None),
                plugins=formats,
            )
        except OloproofError:
            raise
        except Exception as error:
            raise OloproofError(f"the dataset's rows raised {describe(error)}") from error
        return make_plan(
            name,
            dataset,
            evaluators,
            self._player.models,
            body=specify_body(function, criterion=name),
            has_asserts=not _is_empty(function),
            reply_readers=self._all_from(collector.ihook.pytest_oloproof_reply_readers),
            **given,
        )

    def _registry(self, node: pytest.Collector) -> Registry:
        """The evaluators that plugins, and the conftest.py files above a test file, offer."""
        types = node.ihook.pytest_oloproof_evaluator_types
        configured = node.ihook.pytest_oloproof_evaluators
        key = (*types.get_hookimpls(), *configured.get_hookimpls())
        if key not in self._registries:
            registry = Registry()
            for found, owner in self._lists(types):
                registry.add_types(found, owner)
            for found, owner in self._lists(configured, config=self._config):
                registry.add_evaluators(found, owner)
            if (listed := self._options.file.evaluators) is not None:
                registry.add_listed(listed, self._config.rootpath)
            self._registries[key] = registry
        return self._registries[key]

    def _all_from(self, caller: pluggy.HookCaller) -> tuple[Any, ...]:
        return tuple(one for found, _ in self._lists(caller) for one in found)

    def _lists(self, caller: pluggy.HookCaller, **arguments: Any) -> Iterator[tuple[Any, str]]:
        """Each plugin's list with its name, in the order in which they were registered."""
        results = call_hook(caller, self._config, **arguments)[::-1]
        plain = [one for one in caller.get_hookimpls() if not (one.wrapper or one.hookwrapper)]
        owners = [_plugin_name(self._config, one) for one in plain]
        if len(owners) != len(results):  # One gave None, or a wrapper changed the results.
            owners = [" or ".join(owners)] * len(results)
        for found, owner in zip(results, owners, strict=True):
            if not isinstance(found, list | tuple):
                raise SetupError(f"{owner}: {caller.name} must return a list; found {found!r:.100}")
            yield found, owner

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
        names = [_system_of(item) for item in items]
        systems = tuple(dict.fromkeys(names))
        if len(items) != len(systems) * len(plan.suite.cases):
            raise SetupError("two sets of parameters have the same ids; give each system its own")
        plan = plan.with_systems(systems)
        _share_location(items)
        for name in fixtures.handed_over:
            items[0].fixturenames.remove(name)  # A test's items all share this one list.
        for item, system in zip(items, names, strict=True):
            case: Any = item.callspec.params["case"]
            if fixtures.case_is_used:  # What one item changes in its row must not reach another.
                case = item.callspec.params["case"] = copy.deepcopy(case)
            job = self._player.planned_job(plan, system, case, item.nodeid)
            job.has_teardown = fixtures.has_teardown
            item.stash[JOB] = job
            item.stash[FIXTURES] = fixtures
            self.items[job.key] = item
        return plan

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        # Outermost, so that no other plugin selects or reorders after us.
        if any("::" in argument for argument in self._config.args):
            self._forget_unnamed_suites(items)
        yield
        request = self._player.request
        if request.earlier:
            with self._refusing("--oloproof-resume"):
                check_unwatched_files(request.earlier, self._options.project.root)
        if request.settings.shard is not None or request.earlier:
            self._set_aside_others(items)
        if request.stops_early:
            with self._refusing("--oloproof-seed"):
                self._put_in_seeded_order(items)

    def _forget_unnamed_suites(self, items: list[pytest.Item]) -> None:
        """pytest looks through a whole file to find a test that is named by its id.

        The file's other suites were no more asked for than those of other files. One that `-k` or
        a plugin deselects stays in the run, where the gate finds that it was not played.
        """
        # In a file that is not itself an argument, only `--lf` can have left a suite out.
        in_folders = [one for one in self.items.values() if not one.session.isinitpath(one.path)]
        named = {item.stash[JOB].key[0] for item in (*items, *in_folders) if JOB in item.stash}
        for name in self._player.plans.keys() - named:
            del self._player.plans[name]

    def _set_aside_others(self, items: list[pytest.Item]) -> None:
        shard = self._options.settings.shard or (1, 1)
        mine = {name: shard_of(plan.suite, shard) for name, plan in self._player.plans.items()}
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
            for name, plan in self._player.plans.items()
            for place, case in enumerate(self._player.request.in_order(plan.suite))
        }

        def place_of(item: pytest.Item) -> int:
            suite, _, case_id, repeat = item.stash[JOB].key
            return places[suite, case_id, repeat]

        # Each suite keeps the positions that it had, so that none is mixed into another.
        for stretch, group in itertools.groupby(enumerate(items), lambda pair: stretch_of(pair[1])):
            by_suite = collections.defaultdict[str, dict[int, pytest.Item]](dict)
            for position, item in group if stretch else ():
                by_suite[item.stash[JOB].key[0]][position] = item
            for own in by_suite.values():
                for position, item in zip(own, sorted(own.values(), key=place_of), strict=True):
                    items[position] = item

    def manifest(self, session: pytest.Session) -> Manifest:
        selected = {item.nodeid: item.stash[JOB].key for item in session.items if JOB in item.stash}
        chosen = {*selected.values(), *self._set_aside}
        suites = [plan.suite for _, plan in sorted(self._player.plans.items())]
        planned = sum(len(suite.cases) * len(suite.systems) for suite in suites)
        return Manifest(
            suites=tuple(suites),
            is_idle=not chosen,
            partial=len(chosen) < planned,
            selected=selected,
            problem=self._problem,
            passed_over=tuple(self.passed_over),
            collection_failed=bool(session.testsfailed)
            and not self._config.option.continue_on_collection_errors,
            result_hooks=result_hooks(self._config),
        )


def stretch_of(item: Any) -> object:
    """Equal for items between which no wider fixture is torn down. None if it is not ours."""
    if item is None or FIXTURES not in item.stash:
        return None
    indices = item.callspec.indices
    return item.parent, [(name, indices[name]) for name in item.stash[FIXTURES].wide_parameters]


def _is_empty(function: FunctionType) -> bool:
    """Whether a test's body is only `pass`, `...` or a docstring, and so cannot fail."""
    if hasattr(function, "__wrapped__"):
        return False
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return False
    return isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef) and all(
        isinstance(statement, ast.Pass)
        or (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
        for statement in definition.body
    )


def _share_location(items: list[pytest.Function]) -> None:
    """pytest would look the one function's file and line up again for each of its items."""
    path, line, name = items[0].location
    if name.endswith(items[0].name):
        prefix = name.removesuffix(items[0].name)
        for item in items:
            item.location = path, line, prefix + item.name


def _system_of(item: pytest.Function) -> str:
    ids = list(_compat.parameter_ids(item)[1:])
    if (backend := backend_id(item, ids)) is not None:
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


def result_hooks(config: pytest.Config) -> tuple[str, ...]:
    """The plugins in this process that want the result."""
    hooks = config.hook.pytest_oloproof_result.get_hookimpls()
    return tuple(_plugin_name(config, hook) for hook in hooks)


def _plugin_name(config: pytest.Config, implementation: pluggy.HookImpl) -> str:
    name = implementation.plugin_name
    if os.path.isabs(name):  # A conftest.py is registered under its path.
        name = os.path.relpath(name, config.rootpath)
    return f'plugin "{name}"'


def call_hook(caller: pluggy.HookCaller, config: pytest.Config, /, **arguments: Any) -> Any:
    """Call one of our hooks, and name the plugin in any error."""
    try:
        return caller(**arguments)
    except (Exception, SystemExit) as error:
        owners = {
            getattr(one.function, "__code__", None): _plugin_name(config, one)
            for one in caller.get_hookimpls()
        }
        # A wrapper's frame is in the traceback too, so the innermost plugin is the one to blame.
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        owner = next((owners[code] for code in reversed(codes) if code in owners), "a plugin")
        raise SetupError(f"{owner} failed in {caller.name}: {describe(error)}") from error
