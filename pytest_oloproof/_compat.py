"""Every private name of pytest and xdist. The tests run on pytest's oldest and newest release."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
from _pytest import runner, skipping


def spare_our_modules(config: pytest.Config) -> None:
    """pytest rewrites a plugin's asserts, so it would compile all of ours again on a cold start."""
    marked: set[str] = getattr(config.pluginmanager.rewrite_hook, "_must_rewrite", set())
    marked -= {name for name in marked if name.partition(".")[0] in ("oloproof", "pytest_oloproof")}


def until_the_end(config: pytest.Config, manager: contextlib.AbstractContextManager[Any]) -> None:
    entered = contextlib.ExitStack()
    entered.enter_context(manager)
    config.add_cleanup(entered.close)


def steady_environment(patch: pytest.MonkeyPatch) -> None:
    """Keep `PYTEST_CURRENT_TEST` set between items, where pytest removes it.

    Another thread that is walking `os.environ` at that moment gets a KeyError, and requests and
    httpx both walk it to find proxies.
    """
    update = runner._update_current_test_var

    def set_only(item: pytest.Item, when: Any) -> None:
        if when:
            update(item, when)

    os.environ.pop("PYTEST_CURRENT_TEST", None)
    patch.setenv("PYTEST_CURRENT_TEST", "")  # The patch thus removes it after the last item.
    patch.setattr(runner, "_update_current_test_var", set_only)


def remember_hook_proxies(session: pytest.Session, patch: pytest.MonkeyPatch) -> None:
    """pytest works out which conftest.py files apply to an item fourteen times for each item.

    They are all loaded before the first item runs, so once for each file is enough.
    """
    patch.setattr(session, "gethookproxy", functools.cache(session.gethookproxy))


def fixture_definitions(item: pytest.Function) -> Mapping[str, Sequence[Any]]:
    """For each fixture that the item needs, its definitions. The last overrides the others."""
    return item._fixtureinfo.name2fixturedefs


def definition_in_force(metafunc: pytest.Metafunc, name: str) -> Any:
    """The fixture of that name that the test would get, or None."""
    definitions = metafunc._arg2fixturedefs.get(name)
    return definitions[-1] if definitions else None


def parameter_ids(item: pytest.Function) -> Sequence[str]:
    return item.callspec._idlist


def fixture_getter(item: pytest.Function) -> Callable[[str], Any]:
    return item._request.getfixturevalue


def asked_for(item: pytest.Function) -> Sequence[str]:
    """The fixtures that an item uses directly: by argument, by mark, or since they are autouse."""
    return item._fixtureinfo.initialnames


def test_arguments(item: pytest.Function) -> Sequence[str]:
    return item._fixtureinfo.argnames


def prepare_again(item: pytest.Function) -> None:
    """Let an item that has run be set up again, with a new instance of its class."""
    if item.cls is not None:
        vars(item).pop("_instance", None)
        item._obj = None
    item._initrequest()


def run_unreported(item: pytest.Item, following: Any) -> None:
    """Set an item up, call it and tear it down. Its reports are made, and none is logged."""
    runner.runtestprotocol(item, log=False, nextitem=following)
    item._report_sections.clear()


def finalize_last(item: pytest.Item, finalizer: Callable[[], None]) -> None:
    """Run this after the item's own fixtures and before any wider one: now, if it has none."""
    if entry := item.session._setupstate.stack.get(item):
        entry[0].insert(0, finalizer)
    else:
        finalizer()


def keep_wider_fixtures(session: pytest.Session, patch: pytest.MonkeyPatch) -> None:
    """Keep the last item from tearing down its module's and the session's fixtures."""
    state = session._setupstate
    tear_down = state.teardown_exact

    def spare(nextitem: Any) -> None:
        if nextitem is None and not (session.shouldfail or session.shouldstop):
            collectors = [node for node in state.stack if isinstance(node, pytest.Collector)]
            nextitem = collectors[-1] if collectors else None
        tear_down(nextitem)

    patch.setattr(state, "teardown_exact", spare)


def tear_down_to(item: pytest.Item, following: Any) -> pytest.CallInfo[None]:
    """Tear down the wider fixtures that `following`, an item, a collector or None, does not use."""
    capture = item.config.pluginmanager.get_plugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
        return pytest.CallInfo.from_call(
            lambda: item.session._setupstate.teardown_exact(following),
            "teardown",
            reraise=KeyboardInterrupt,
        )


def stream_captures(config: pytest.Config) -> list[Any]:
    """pytest's captures of `sys.stdout` and `sys.stderr`. Each has `name` and `tmpfile`."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    both = capture._global_capturing if capture else None
    found = [getattr(one, "syscapture", one) for one in (both.out, both.err)] if both else []
    return [one for one in found if hasattr(one, "_old")]


def replace_suspended_stream(capture: Any, patch: pytest.MonkeyPatch, stream: Any) -> None:
    """Choose what a stream is between an item's phases, when pytest does not capture it."""
    patch.setattr(capture, "_old", stream)


def ini_value(config: pytest.Config, name: str) -> str:
    """A setting of pytest's configuration as text, which is empty where there is no such one."""
    if name not in config._parser._inidict:
        return ""
    try:
        return str(config.getini(name))
    except (TypeError, pytest.UsageError):
        # A [tool.pytest] table may hold a number, which pytest will not convert.
        return str(config._inicfg[name].value)


def allow_sending_from_threads(channel: Any) -> None:
    """execnet writes to a socket with no lock, so two threads' messages could interleave."""
    send = channel.gateway._send
    lock = threading.RLock()

    def locked(*arguments: Any, **named: Any) -> None:
        with lock:
            send(*arguments, **named)

    channel.gateway._send = locked


def have_same_collection(scheduler: Any) -> bool:
    return bool(scheduler._check_nodes_have_same_collection())


def give_fixture_value(definition: Any, request: Any, value: object) -> None:
    definition.cached_result = (value, definition.cache_key(request), None)


def settle_failed_fixture(definition: Any, request: Any, error: BaseException) -> None:
    """pytest records no result for SystemExit, and trips over that fixture in the next item."""
    if definition.cached_result is None:
        failure = (error, error.__traceback__) if pytest.version_tuple >= (8, 3) else error
        definition.cached_result = (None, definition.cache_key(request), failure)


def will_not_run(item: pytest.Item) -> bool:
    try:
        expected = skipping.evaluate_xfail_marks(item)
        return bool(skipping.evaluate_skip_marks(item) or (expected and not expected.run))
    except (Exception, pytest.fail.Exception):  # pytest reports the bad mark when it gets there.
        return True


def expects_failure(item: pytest.Item) -> bool:
    return item.stash.get(skipping.xfailed_key, None) is not None


def remember_as_failed(config: pytest.Config, report: pytest.TestReport) -> None:
    """For `--lf`."""
    if last_failed := config.pluginmanager.get_plugin("lfplugin"):
        failed = copy.copy(report)
        failed.outcome = "failed"
        last_failed.pytest_runtest_logreport(failed)


def junit_logger(config: pytest.Config) -> Callable[[pytest.TestReport], None] | None:
    from _pytest.junitxml import xml_key

    log = config.stash.get(xml_key, None)
    return log.pytest_runtest_logreport if log else None


def root_for(config: pytest.Config, paths: list[str]) -> tuple[Path, Path | None]:
    """The root directory and configuration file that pytest would choose for these arguments."""
    from _pytest.config.findpaths import determine_setup

    known: dict[str, Any] = {
        "inifile": config.option.inifilename,
        "override_ini": None,
        "args": paths,
        "rootdir_cmd_arg": config.option.rootdir,
        "invocation_dir": config.invocation_params.dir,
    }
    wanted = inspect.signature(determine_setup).parameters
    root, ini, *_ = determine_setup(**{name: known[name] for name in wanted})
    return root, ini
