"""Call our hooks one plugin at a time, so that an error can name the plugin."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import pluggy
import pytest

from oloproof.engine.registry import Registry
from oloproof.model.errors import SetupError, describe


def plugin_name(config: pytest.Config, implementation: pluggy.HookImpl) -> str:
    name = implementation.plugin_name
    if os.path.isabs(name):  # A conftest.py.
        name = os.path.relpath(name, config.rootpath)
    return f'plugin "{name}"'


def call_hook(
    config: pytest.Config, hook: str, implementation: pluggy.HookImpl, **given: Any
) -> Any:
    given["config"] = config
    try:
        if implementation.wrapper or implementation.hookwrapper:
            raise TypeError("this hook takes no wrappers")
        return implementation.function(*(given[name] for name in implementation.argnames))
    except (Exception, SystemExit) as error:
        raise SetupError(
            f"{plugin_name(config, implementation)} failed in {hook}: {describe(error)}"
        ) from error


class Registries:
    """The evaluators that a test file can name: those of plugins and of the conftests above it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._known: dict[tuple[pluggy.HookImpl, ...], Registry] = {}

    def visible_from(self, node: pytest.Collector) -> Registry:
        types = node.ihook.pytest_oloproof_evaluator_types.get_hookimpls()
        configured = node.ihook.pytest_oloproof_evaluators.get_hookimpls()
        if (key := (*types, *configured)) not in self._known:
            registry = Registry()
            for found, owner in self._lists("pytest_oloproof_evaluator_types", types):
                registry.add_types(found, owner)
            for found, owner in self._lists("pytest_oloproof_evaluators", configured):
                registry.add_evaluators(found, owner)
            registry.read_config(self._config.rootpath)
            self._known[key] = registry
        return self._known[key]

    def _lists(
        self, hook: str, implementations: list[pluggy.HookImpl]
    ) -> Iterator[tuple[Any, str]]:
        for implementation in implementations:
            owner = plugin_name(self._config, implementation)
            found = call_hook(self._config, hook, implementation)
            if not isinstance(found, list | tuple | None):
                raise SetupError(f"{owner}: {hook} must return a list; found {found!r:.100}")
            yield found or (), owner
