"""What every pytest run loads: options, the marker and fixtures. The rest waits to be needed."""

from __future__ import annotations

import contextlib
import itertools
import os
from argparse import Namespace
from collections.abc import Generator
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_oloproof import hookspecs

if TYPE_CHECKING:
    from oloproof.model.case import Case
    from oloproof.model.conversation import Conversation
    from pytest_oloproof.collect import Collection

_COLLECTION = pytest.StashKey["Collection"]()
_IS_LOADED = pytest.StashKey[bool]()

_OPTIONS = {
    "policy": ("PATH", "decide the run by this policy, and exit on its gate"),
    "baseline": ("X", "compare with this system, stored run or bundle"),
    "json": ("PATH", "write the result as JSON"),
    "html": ("PATH", "write a one-file HTML report"),
    "markdown": ("PATH", "write a summary for a pull request"),
    "concurrency": ("N", "play N conversations at once (default: 1)"),
    "judge-concurrency": ("N", "judge N conversations at once (default: the concurrency)"),
    "timeout": ("SECONDS", "a conversation that takes longer is missing"),
    "repeats": ("N", "play every case N times"),
    "confirm": ("N", "replay a case up to N times before it counts as a regression (default: 4)"),
    "shrink": ("N", "find the shortest failing script for the N largest groups of failures"),
    "seed": ("N", "the seed that orders the cases under stop_early (default: random)"),
    "max-conversations": ("N", "start no more than N conversations"),
    "max-cost": ("X", "start nothing more once this much is spent"),
    "shard": ("I/N", "play part I of N and decide nothing; see `oloproof merge`"),
    "resume": ("RUN", "play only what this run, or `latest`, has no result for"),
    "judge": ("PROVIDER:/MODEL", "the model for judges that name none"),
    "store": ("DIR", "where runs are kept (default: .oloproof in the root directory)"),
}
_SWITCHES = {
    "no-cache": "ask judges again, and keep none of their replies",
    "mutate": "spoil the conversations that passed, and report what the checks do not notice",
    "record": "store the application's model calls, for later runs to reuse",
    "reuse": "give a request the baseline's reply if it made the very same one",
    "offline": "reuse, and let no model request leave the process",
}
_UNSET = (None, False)
_INI_TWINS = ("concurrency", "judge_concurrency", "timeout", "judge", "store")


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("oloproof", "evaluation of chat assistants")
    for name, (metavar, text) in _OPTIONS.items():
        group.addoption(f"--oloproof-{name}", metavar=metavar, help=text)
        if (twin := name.replace("-", "_")) in _INI_TWINS:
            parser.addini(f"oloproof_{twin}", text)
    for name, text in _SWITCHES.items():
        group.addoption(f"--oloproof-{name}", action="store_true", help=text)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "oloproof(dataset, *, evaluators=None, name=None, format=None, stops_on=(), "
        "recorded=False, repeats=1, user=None, parallel_fixtures=()): play each conversation of "
        "the dataset against the `adapter` fixture, as one test item, and evaluate it",
    )
    if _has_our_options(config.option):
        activate(config)


def _has_our_options(given: Namespace) -> bool:
    options = vars(given).items()
    return any(name.startswith("oloproof_") and value not in _UNSET for name, value in options)


def _load(config: pytest.Config) -> None:
    """Prepare to import the library, and watch from now on which files the project opens."""
    if _IS_LOADED not in config.stash:
        config.stash[_IS_LOADED] = True
        from pytest_oloproof._compat import spare_our_modules, until_the_end

        spare_our_modules(config)
        from oloproof.engine.interpreter import collecting_rarely
        from oloproof.engine.project_files import OPENED

        until_the_end(config, collecting_rarely())
        OPENED.listen()


def activate(config: pytest.Config) -> Collection:
    """Load and register the rest of the plugin, once, or end a session that is set up wrongly."""
    if _COLLECTION in config.stash:
        return config.stash[_COLLECTION]
    _load(config)
    from oloproof.model.errors import OloproofError, SetupError
    from oloproof.privacy import mask_keys
    from oloproof.reports.wording import printable
    from pytest_oloproof.options import is_dry
    from pytest_oloproof.runner import register_parts

    try:
        config.stash[_COLLECTION] = register_parts(config)
    except OloproofError as error:
        if not (is_dry(config.option) or config.option.oloproof_resume):
            _keep_failed_start(config, str(error))
        message = printable(mask_keys(str(error)))
        if isinstance(error, SetupError):
            raise pytest.UsageError(message) from None
        pytest.exit(f"oloproof: {message}", error.exit_code)
    return config.stash[_COLLECTION]


def used_store(config: pytest.Config) -> Path | None:
    """The store's folder, if it has runs that `latest` could be mistaken to mean."""
    store = config.rootpath / (config.getini("oloproof_store") or ".oloproof")
    if named := getattr(config.known_args_namespace, "oloproof_store", None):
        store = config.invocation_params.dir / named
    return store if (store / "runs.sqlite").exists() else None


def _keep_failed_start(config: pytest.Config, why: str) -> None:
    if store := used_store(config):
        from oloproof.engine.journal import store_failed_start

        store_failed_start(store, why)


def _clear_reports_early(config: pytest.Config) -> None:
    """An unknown option or a broken conftest.py ends the session before we are activated."""
    from oloproof.model.errors import OloproofError
    from pytest_oloproof.options import clear_reports

    if "PYTEST_XDIST_WORKER" not in os.environ:
        with contextlib.suppress(OloproofError):  # The activation tries again, and says why not.
            clear_reports(config, config.known_args_namespace)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    if _has_our_options(early_config.known_args_namespace):
        _load(early_config)  # A conftest.py may import the application, which reads its prompts.
        _clear_reports_early(early_config)
    if early_config.known_args_namespace.oloproof_offline:
        # A conftest.py may make a client, which wants a key, or even call a model.
        from oloproof.reuse.transports import Listener
        from pytest_oloproof._compat import until_the_end

        until_the_end(early_config, Listener(offline=True))
    try:
        return (yield)
    except (Exception, SystemExit) as error:
        _keep_failed_start(early_config, "a conftest.py could not be loaded")
        if isinstance(error, SystemExit) and not error.code and _IS_LOADED in early_config.stash:
            raise pytest.UsageError("a conftest.py called sys.exit(), so nothing ran") from None
        raise


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    """With a policy, only its gate can give exit 0, however early something ends the session."""
    status = yield
    if status != 0 or not config.option.oloproof_policy or hasattr(config, "workerinput"):
        return status
    from pytest_oloproof.options import is_dry

    controller = config.pluginmanager.get_plugin("oloproof-controller")
    if is_dry(config.option) or getattr(controller, "result", None):
        return status
    print("oloproof gate: BLOCK (exit 2): the session was ended before any case was played")
    return pytest.ExitCode.INTERRUPTED


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> Generator[None, Any, Any]:
    function = obj.__func__ if isinstance(obj, staticmethod | classmethod) else obj
    if type(function) is FunctionType and collector.istestfunction(obj, name):
        marks = getattr(function, "pytestmark", [])
        marks = marks if isinstance(marks, list) else [marks]
        own = [mark for mark in marks if mark.name == "oloproof"]
        if found := own or list(itertools.islice(collector.iter_markers("oloproof"), 1)):
            collection = activate(collector.config)
            return (yield from collection.collect(collector, name, function, found))
    return (yield)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if any(item.get_closest_marker("oloproof") for item in items):
        activate(config).check_marked(items)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """Keep with the run each suite whose file is passed over, or no gate would miss it."""
    report = yield
    is_bare_file = report.passed and not report.result and isinstance(collector, pytest.File)
    is_emptied = is_bare_file and collector.config.getoption("lf", False)
    if (report.skipped or is_emptied) and _names_our_marker(collector.path):
        how = "passed over by --lf" if is_emptied else "skipped on import"
        activate(collector.config).passed_over.append(f"{report.nodeid} has a suite, and was {how}")
    return report


def _names_our_marker(path: Path) -> bool:
    """Whether a test file or folder has a suite. One that is not imported cannot tell us."""
    files = path.rglob("*.py") if path.is_dir() else [path]
    return any(file.is_file() and b"mark.oloproof" in file.read_bytes() for file in files)


def pytest_exception_interact(node: pytest.Item | pytest.Collector, call: Any, report: Any) -> None:
    if call.when != "collect":
        return
    # The file may have held a suite, so the failure is kept as a run. If the failure was our own
    # refusal to start, it comes again here, where pytest shows it with no traceback.
    is_worker = hasattr(node.config, "workerinput")
    if used_store(node.config) or (_IS_LOADED in node.config.stash and not is_worker):
        activate(node.config)
    # An evaluator that refuses its arguments does so while its test file is imported.
    if call.excinfo.type.__module__ == "oloproof.model.errors":
        frames = [frame for frame in call.excinfo.traceback if frame.path == node.path]
        where = f"{node.nodeid}:{frames[-1].lineno + 1}" if frames else node.nodeid
        activate(node.config).refuse(where, call.excinfo.value)
        report.longrepr = f"{where}: {call.excinfo.value}"


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    from pytest_oloproof.xdist.channels import Channels

    plugins = node.config.pluginmanager
    channels = plugins.get_plugin("oloproof-channels")
    if channels is None:
        channels = Channels(node.config, activate, used_store)
        plugins.register(channels, "oloproof-channels")
    channels.connect(node)


def pytest_oloproof_evaluator_types() -> list[Any]:
    from oloproof.evaluators import BUILT_IN_TYPES

    return list(BUILT_IN_TYPES)


# In a marked test, the runner gives these their values.


def _unmarked(name: str) -> BaseException:
    problem = f'the "{name}" fixture needs a test marked @pytest.mark.oloproof(...)'
    return pytest.fail.Exception(problem, pytrace=False)


@pytest.fixture
def case() -> Case:
    """The dataset row of a test marked `oloproof`: id, input, expected, metadata, group_id."""
    raise _unmarked("case")


@pytest.fixture
def conversation() -> Conversation | None:
    """What was said in a test marked `oloproof`: turns, declared_turns, truncated, state."""
    raise _unmarked("conversation")


@pytest.fixture
def output() -> Any:
    """The session's last reply as a mapping, or what the `@system` returned."""
    raise _unmarked("output")
