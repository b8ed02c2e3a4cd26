"""Datasets, including the one kind that only the engine can read: a stored run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from oloproof.datasets import Dataset, DatasetFormat
from oloproof.datasets import read_dataset as read_rows
from oloproof.model.case import Recording
from oloproof.model.errors import DatasetError, SetupError
from oloproof.model.words import some
from oloproof.store.bundles import bundle_at
from oloproof.store.project import Project


def read_dataset(
    source: Any,
    *,
    format: str | DatasetFormat | None = None,
    sessions: Iterable[str] | None = None,
    on_unknown: str = "refuse",
) -> Dataset:
    """Read cases from a file, a folder, several of them, rows, traces, a stored run or a bundle.

    `format` is a format's name, or an object with `name`, `claims` and `read`, and skips detection.
    `sessions` keeps only the conversations with these ids. A conversation that cannot be
    understood is refused, or with `on_unknown="skip"` left out.
    """
    options: dict[str, Any] = {"format": format, "sessions": sessions, "on_unknown": on_unknown}
    return open_dataset(source, Path(), Project.find(), **options)


def open_dataset(source: Any, base: Path, project: Project, **options: Any) -> Dataset:
    """`read_dataset` for the fronts, which know the base folder, the project and the `plugins`."""
    if isinstance(source, str | os.PathLike) and names_run(os.fspath(source), base):
        source = _run_as_dataset(os.fspath(source), base, project)
    return read_rows(source, base=base, **options)


def names_run(name: str, base: Path) -> bool:
    """Whether a name stands for a stored run or a bundle, and not for a file."""
    if bundle_at(base / name) or (":" in name and bundle_at(base / name.rpartition(":")[0])):
        return True
    looks_like = re.fullmatch(r"(latest(~\d+)?|run_[0-9a-f]+)(:.+)?", name)
    return bool(looks_like) and not (base / name).exists()


def _run_as_dataset(reference: str, base: Path, project: Project) -> Dataset:
    try:
        found = project.resolve(reference, base)
    except SetupError as error:
        raise DatasetError(str(error)) from None
    if not found.arms:
        raise DatasetError(f"{found.run.id} ended before it had any case")
    arm, *others = found.arms
    if any(other.suite is not arm.suite for other in others):
        suites = some(suite.name for suite in found.run.suites)
        raise DatasetError(
            f"{reference} holds several suites ({suites}); export the one you mean with: "
            f"oloproof export {found.run.id} --suite {arm.suite.name}"
        )
    if others:
        raise DatasetError(
            f"{reference} holds several systems ({some(arm.suite.systems)}); "
            f"add the one you mean, as in {reference}:{arm.system}"
        )
    unanswered = Recording(error=f"did not run in {found.run.id}")
    cases = (attrs.evolve(case, recording=t.recording if t else unanswered) for case, t in arm)
    return Dataset(cases=tuple(cases), formats=(f"run {found.run.id}",))
