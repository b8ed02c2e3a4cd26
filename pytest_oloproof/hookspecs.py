"""The hooks that a plugin or a conftest.py may implement."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from oloproof.datasets import DatasetFormat
    from oloproof.evaluators import Evaluator
    from oloproof.model.result import Result
    from oloproof.systems.replies import ReplyReader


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
def pytest_oloproof_dataset_formats() -> list[DatasetFormat] | None:
    """Return dataset formats. The marker's `format=` may name one.

    Each has a `name`; `claims(row)`, which says whether a row of a file is in that format; and
    `read(rows)`, which is given the rows of one file that it claimed, and yields native rows.
    """


@pytest.hookspec
def pytest_oloproof_reply_readers() -> list[ReplyReader] | None:
    """Return readers for replies of a kind that we do not know, such as a framework's result.

    Each has `claims(reply)`, and `read(reply)`, which gives a reply of a kind that we do know.
    """


@pytest.hookspec
def pytest_oloproof_result(config: pytest.Config, result: Result) -> None:
    """Receive the final result, once, after the gate has decided.

    Under pytest-xdist this is called on the controller, which loads only plugins and the root
    conftest.py.
    """
