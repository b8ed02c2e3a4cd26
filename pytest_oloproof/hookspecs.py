"""The hooks that a plugin or a conftest.py may implement."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from oloproof.evaluators import Evaluator
    from oloproof.model.result import Result


@pytest.hookspec
def pytest_oloproof_evaluator_types() -> list[type[Evaluator]] | None:
    """Return evaluator classes, each with a `type_name` that no other plugin uses.

    That name then works as `type:` in oloproof.yaml, and in a marker's `evaluators` if the class
    needs no argument.
    """


@pytest.hookspec
def pytest_oloproof_evaluators(config: pytest.Config) -> list[Evaluator] | None:
    """Return configured evaluators. Each runs where a marker names its criterion."""


@pytest.hookspec
def pytest_oloproof_result(config: pytest.Config, result: Result) -> None:
    """Receive the final result, once, after the gate has decided.

    Under pytest-xdist this is called on the controller, which loads only plugins and the root
    conftest.py.
    """
