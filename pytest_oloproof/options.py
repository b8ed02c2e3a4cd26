"""The command line and its ini twins, checked."""

from __future__ import annotations

import math
import os
import re
import shlex
from pathlib import Path

import attrs
import pytest

from oloproof.model.errors import SetupError
from oloproof.store.project import STORE, Project
from pytest_oloproof import internals

_REPORTS = ("json", "html", "markdown")


@attrs.frozen(kw_only=True)
class Options:
    project: Project
    policy: str | None
    baseline: str | None
    resume: str | None
    reports: dict[str, Path]
    concurrency: int
    judge_concurrency: int | None
    timeout: float | None
    repeats: int | None
    shard: tuple[int, int] | None
    judge: str | None
    cache: bool
    dry: bool
    """Nothing will run: `--collect-only`, `--setup-plan` and the like."""

    @property
    def measuring(self) -> bool:
        """Whether a failing conversation is a measurement rather than a failed test."""
        return self.policy is not None or self.shard is not None


def read_options(config: pytest.Config) -> Options:
    option, here = config.option, config.invocation_params.dir
    for name, value in vars(option).items():
        # An unset variable in a CI script must not switch the gate off.
        if name.startswith("oloproof_") and value == "":
            raise SetupError(f"--{name.replace('_', '-')} is empty; give it a value")

    def twin(name: str) -> str | None:
        return getattr(option, f"oloproof_{name}") or str(config.getini(f"oloproof_{name}")) or None

    store = (here if option.oloproof_store else config.rootpath) / (twin("store") or STORE)
    reports = {name: getattr(option, f"oloproof_{name}") for name in _REPORTS}
    dry = (
        "collectonly",
        "setuponly",
        "setupplan",
        "showfixtures",
        "show_fixtures_per_test",
        "help",
    )
    return Options(
        project=Project(config.rootpath, store),
        policy=option.oloproof_policy,
        baseline=option.oloproof_baseline,
        resume=option.oloproof_resume,
        reports={name: here / os.path.expanduser(path) for name, path in reports.items() if path},
        concurrency=_count("concurrency", twin("concurrency")) or 1,
        judge_concurrency=_count("judge-concurrency", twin("judge_concurrency")),
        timeout=_seconds(twin("timeout")),
        repeats=_count("repeats", option.oloproof_repeats),
        shard=_shard(option.oloproof_shard),
        judge=twin("judge"),
        cache=not option.oloproof_no_cache,
        dry=any(getattr(option, name, False) for name in dry),
    )


def _count(name: str, text: str | None) -> int | None:
    if text is not None and not (text.isdecimal() and 0 < int(text) <= 10_000):
        raise SetupError(f"--oloproof-{name} takes a whole number from 1 to 10,000; found {text!r}")
    return None if text is None else int(text)


def _seconds(text: str | None) -> float | None:
    try:
        if text is None or 0 < float(text) < math.inf:
            return None if text is None else float(text)
    except ValueError:
        pass
    raise SetupError(f"--oloproof-timeout takes a number of seconds above 0; found {text!r}")


def _shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise SetupError(f"--oloproof-shard takes 1/N to N/N, such as 2/4; found {text!r}")
    return int(match[1]), int(match[2])


def check_root(config: pytest.Config) -> None:
    """pytest chooses its root before it knows our options, and takes their values for tests."""
    here, arguments = config.invocation_params.dir, config.invocation_params.args
    spaced = [
        (flag, value)
        for flag, value in zip(map(str, arguments), map(str, arguments[1:]), strict=False)
        if re.fullmatch(r"--oloproof-(?!no-cache)[\w-]+", flag) and os.path.exists(here / value)
    ]
    if not spaced:
        return
    root, ini = internals.root_for(config, list(config.option.file_or_dir))
    # With no configuration file, a policy in a folder above us marks the project's top.
    above = ini is None and all(
        here.resolve().is_relative_to((here / value).resolve().parent)
        or (here / value).resolve().is_relative_to(here.resolve())
        for _, value in spaced
    )
    if (root, ini) != (config.rootpath, config.inipath) and not above:
        right = " ".join(shlex.quote(f"{flag}={value}") for flag, value in spaced)
        raise SetupError(
            f"a path after a space moved pytest's root directory from {root} to "
            f"{config.rootpath}; write it with an equals sign: {right}"
        )


def resume_command(config: pytest.Config, run_id: str, baseline: str | None) -> str:
    """The same command line, with `latest` pinned to what it meant at the start."""
    replaced = {
        "--oloproof-resume": run_id,
        **({"--oloproof-baseline": baseline} if baseline else {}),
    }
    kept, arguments = [], iter(map(str, config.invocation_params.args))
    for argument in arguments:
        if argument in replaced:
            next(arguments, None)
        elif argument.partition("=")[0] not in replaced:
            kept.append(argument)
    return shlex.join(["pytest", *kept, *(f"{flag}={value}" for flag, value in replaced.items())])
