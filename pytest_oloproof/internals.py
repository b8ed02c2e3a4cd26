"""Every use of pytest's private attributes. The tests run on its oldest and newest release."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
from _pytest import fixtures, runner, skipping


def spare_our_modules(config: pytest.Config) -> None:
    """pytest rewrites a plugin's asserts, so it would compile all of ours again on a cold start."""
    marked: set[str] = getattr(config.pluginmanager.rewrite_hook, "_must_rewrite", set())
    marked -= {name for name in marked if name.partition(".")[0] in ("oloproof", "pytest_oloproof")}


@contextlib.contextmanager
def steady_environment() -> Iterator[None]:
    """Keep `PYTEST_CURRENT_TEST` set between items, where pytest removes it.

    Another thread that is walking `os.environ` at that moment gets a KeyError, and requests and
    httpx both walk it to find proxies.
    """
    update = runner._update_current_test_var

    def set_only(item: pytest.Item, when: Any) -> None:
        if when:
            update(item, when)

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner, "_update_current_test_var", set_only)
            yield
    finally:
        os.environ.pop("PYTEST_CURRENT_TEST", None)


def fixture_definitions(item: pytest.Function) -> Mapping[str, Sequence[Any]]:
    """For each fixture that the item needs, its definitions. The last overrides the others."""
    return item._fixtureinfo.name2fixturedefs


def parameter_ids(item: pytest.Function) -> Sequence[str]:
    return item.callspec._idlist


def fixture_getter(item: pytest.Function) -> Callable[[str], Any]:
    return item._request.getfixturevalue


def fixture_function(definition: Any, item: pytest.Function) -> Callable[..., Any]:
    """Bound to the item's instance, if it is a method."""
    return fixtures.resolve_fixture_function(definition, item._request)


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
