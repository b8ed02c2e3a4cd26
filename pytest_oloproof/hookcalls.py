"""Call our hooks through pluggy, and name the plugin in any error."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator
from typing import Any

import pluggy
import pytest

from oloproof.engine.registry import Registry
from oloproof.model.errors import SetupError, describe
from pytest_oloproof.options import Options


def plugin_name(config: pytest.Config, implementation: pluggy.HookImpl) -> str:
    name = implementation.plugin_name
    if os.path.isabs(name):  # A conftest.py is registered under its path.
        name = os.path.relpath(name, config.rootpath)
    return f'plugin "{name}"'


def call_hook(caller: pluggy.HookCaller, config: pytest.Config, /, **arguments: Any) -> Any:
    try:
        return caller(**arguments)
    except (Exception, SystemExit) as error:
        owners = {
            getattr(one.function, "__code__", None): plugin_name(config, one)
            for one in caller.get_hookimpls()
        }
        # A wrapper's frame is in the traceback too, so the innermost plugin is the one to blame.
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        owner = next((owners[code] for code in reversed(codes) if code in owners), "a plugin")
        raise SetupError(f"{owner} failed in {caller.name}: {describe(error)}") from error


class Registries:
    """The evaluators that a test file can name: those of plugins and of the conftests above it."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config = config
        self._listed = options.config.evaluators
        self._known: dict[tuple[pluggy.HookImpl, ...], Registry] = {}

    def visible_from(self, node: pytest.Collector) -> Registry:
        types = node.ihook.pytest_oloproof_evaluator_types
        configured = node.ihook.pytest_oloproof_evaluators
        key = (*types.get_hookimpls(), *configured.get_hookimpls())
        if key not in self._known:
            registry = Registry()
            for found, owner in self._lists(types):
                registry.add_types(found, owner)
            for found, owner in self._lists(configured, config=self._config):
                registry.add_evaluators(found, owner)
            if self._listed is not None:
                registry.add_listed(self._listed, self._config.rootpath)
            self._known[key] = registry
        return self._known[key]

    def _lists(self, caller: pluggy.HookCaller, **arguments: Any) -> Iterator[tuple[Any, str]]:
        """Each plugin's list with its name, in the order in which they were registered."""
        results = call_hook(caller, self._config, **arguments)[::-1]
        plain = [one for one in caller.get_hookimpls() if not (one.wrapper or one.hookwrapper)]
        owners = [plugin_name(self._config, one) for one in plain]
        if len(owners) != len(results):  # One gave None, or a wrapper changed the results.
            owners = [" or ".join(owners)] * len(results)
        for found, owner in zip(results, owners, strict=True):
            if not isinstance(found, list | tuple):
                raise SetupError(f"{owner}: {caller.name} must return a list; found {found!r:.100}")
            yield found, owner
