"""The command line and its ini twins, checked."""

from __future__ import annotations

import os
import re
import shlex
from argparse import Namespace
from pathlib import Path

import attrs
import pytest

from oloproof.engine.settings import NUMBERS, Settings, read_numbers
from oloproof.model.errors import SetupError
from oloproof.reports import files
from oloproof.store.project import STORE, Config, Project, read_config
from pytest_oloproof import _compat

_REPORTS = ("json", "html", "markdown")
_DRY = (
    *("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test"),
    *("help", "version", "markers", "cacheshow"),
)


@attrs.frozen(kw_only=True)
class Options:
    """What the command line, pytest's configuration and oloproof.yaml ask for."""

    project: Project
    config: Config
    settings: Settings
    policy: str | None
    baseline: str | None
    resume: str | None
    reports: dict[str, Path]
    judge: str | None
    cache: bool
    dry: bool
    """Nothing will run: `--collect-only`, `--setup-plan` and the like."""

    @property
    def measuring(self) -> bool:
        """Whether a failing conversation is a measurement rather than a failed test."""
        return self.policy is not None or self.settings.shard is not None

    @property
    def is_concurrent(self) -> bool:
        return self.settings.width > 1


def _flag(name: str) -> str:
    return f"--oloproof-{name.replace('_', '-')}"


def is_dry(config: pytest.Config) -> bool:
    return any(getattr(config.option, name, False) for name in _DRY)


def _report_paths(config: pytest.Config, given: Namespace) -> dict[str, Path]:
    paths = {kind: getattr(given, f"oloproof_{kind}") for kind in _REPORTS}
    here = config.invocation_params.dir
    return {kind: here / os.path.expanduser(path) for kind, path in paths.items() if path}


def clear_reports(config: pytest.Config, given: Namespace) -> None:
    """Do this before anything can be refused, or an earlier run's report would stand for this."""
    if not any(getattr(given, name, False) for name in _DRY):
        files.clear_reports({_flag(k): path for k, path in _report_paths(config, given).items()})


def read_options(config: pytest.Config) -> Options:
    option = config.option
    here = config.invocation_params.dir

    def given(name: str) -> str | None:
        value: str | None = getattr(option, f"oloproof_{name}")
        if value is None:
            return _compat.ini_value(config, f"oloproof_{name}") or None
        return value

    for name, value in vars(option).items():
        # An unset variable in a CI script must not switch the gate off.
        if name.startswith("oloproof_") and value == "":
            raise SetupError(f"{_flag(name.removeprefix('oloproof_'))} is empty; give it a value")
    if option.oloproof_shard and option.oloproof_policy:
        raise SetupError(
            "a shard sees only some of the cases, so it cannot decide a policy; drop "
            "--oloproof-policy here, and when every shard is exported run: oloproof merge DIR... "
            f"&& oloproof gate latest --policy {shlex.quote(option.oloproof_policy)}"
        )
    store = (here if option.oloproof_store else config.rootpath) / (given("store") or STORE)
    file = read_config(config.rootpath)
    return Options(
        project=Project(config.rootpath, store),
        config=file,
        settings=Settings(
            shard=_shard(given("shard")),
            mutate=bool(option.oloproof_mutate),
            record=bool(option.oloproof_record),
            reuse=bool(option.oloproof_reuse),
            offline=bool(option.oloproof_offline),
            ignore=file.ignore,
            prices=file.prices,
            redact=file.redact,
            **read_numbers({name: given(name) for name in NUMBERS}, _flag),
        ),
        policy=given("policy"),
        baseline=given("baseline"),
        resume=given("resume"),
        reports=_report_paths(config, option),
        judge=given("judge"),
        cache=not option.oloproof_no_cache,
        dry=is_dry(config),
    )


def _shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise SetupError(f"--oloproof-shard takes 1/N to N/N, such as 2/4; found {text!r}")
    return int(match[1]), int(match[2])


def check_root(config: pytest.Config) -> None:
    """pytest chooses its root before it knows our options, and takes their values for tests."""
    here = config.invocation_params.dir
    arguments = config.invocation_params.args
    spaced = [
        (flag, value)
        for flag, value in zip(map(str, arguments), map(str, arguments[1:]), strict=False)
        if re.fullmatch(r"--oloproof-(?!no-cache|mutate|record|reuse|offline)[\w-]+", flag)
        and os.path.exists(here / value)
    ]
    if not spaced:
        return
    root, ini = _compat.root_for(config, list(config.option.file_or_dir))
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
    kept = []
    arguments = iter(map(str, config.invocation_params.args))
    for argument in arguments:
        if argument in replaced:
            next(arguments, None)
        elif argument.partition("=")[0] not in replaced:
            kept.append(argument)
    return shlex.join(["pytest", *kept, *(f"{flag}={value}" for flag, value in replaced.items())])
