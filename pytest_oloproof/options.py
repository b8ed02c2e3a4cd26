"""The command line and its ini twins, checked."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from argparse import Namespace
from pathlib import Path

import pytest

from oloproof.engine.settings import NUMBERS, Settings, read_numbers
from oloproof.model.errors import SetupError
from oloproof.reports import files
from oloproof.store.project import STORE, Project, read_config
from pytest_oloproof import _compat

_DRY = (
    *("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test"),
    *("help", "version", "markers", "cacheshow"),
)


class Options:
    """What the command line, pytest's configuration and oloproof.yaml ask for."""

    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        _check_given(option)
        self.config = config
        self.here = config.invocation_params.dir
        above_store = self.here if option.oloproof_store else config.rootpath
        self.project = Project(config.rootpath, above_store / (self._given("store") or STORE))
        self.file = read_config(config.rootpath)
        self.settings = Settings(
            shard=_shard(self._given("shard")),
            mutate=option.oloproof_mutate,
            record=option.oloproof_record,
            reuse=option.oloproof_reuse,
            offline=option.oloproof_offline,
            ignore=self.file.ignore,
            prices=self.file.prices,
            redact=self.file.redact,
            **read_numbers({name: self._given(name) for name in NUMBERS}, _flag),
        )
        self.policy = self._given("policy")
        self.baseline = self._given("baseline")
        self.resume = self._given("resume")
        self.judge = self._given("judge")
        self.reports = _report_paths(config, option)
        self.dry = is_dry(option)
        self.is_concurrent = self.settings.width > 1
        self.measuring = self.policy is not None or self.settings.shard is not None
        """Whether a failing conversation is a measurement rather than a failed test."""

    def _given(self, name: str) -> str | None:
        key = f"oloproof_{name}"
        return getattr(self.config.option, key) or _compat.ini_value(self.config, key) or None


def _flag(name: str) -> str:
    return f"--oloproof-{name.replace('_', '-')}"


def is_dry(given: Namespace) -> bool:
    """Whether nothing will run, as under `--collect-only` and `--setup-plan`."""
    return any(getattr(given, name, False) for name in _DRY)


def _report_paths(config: pytest.Config, given: Namespace) -> dict[str, Path]:
    paths = {kind: getattr(given, f"oloproof_{kind}") for kind in ("json", "html", "markdown")}
    here = config.invocation_params.dir
    return {kind: here / os.path.expanduser(path) for kind, path in paths.items() if path}


def clear_reports(config: pytest.Config, given: Namespace) -> None:
    """Do this before anything can be refused, or an earlier run's report would stand for this."""
    if not is_dry(given):
        files.clear_reports({_flag(k): path for k, path in _report_paths(config, given).items()})


def _check_given(given: Namespace) -> None:
    for name, value in vars(given).items():
        # An unset variable in a CI script must not switch the gate off.
        if name.startswith("oloproof_") and value == "":
            raise SetupError(f"{_flag(name.removeprefix('oloproof_'))} is empty; give it a value")
    if given.oloproof_shard and given.oloproof_policy:
        raise SetupError(
            "a shard sees only some of the cases, so it cannot decide a policy; drop "
            "--oloproof-policy here, and when every shard is exported run: oloproof merge DIR... "
            f"&& oloproof gate latest --policy {shlex.quote(given.oloproof_policy)}"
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
    with_values = {
        _flag(name.removeprefix("oloproof_"))
        for name, value in vars(config.option).items()
        if name.startswith("oloproof_") and isinstance(value, str)
    }
    pairs = itertools.pairwise(map(str, config.invocation_params.args))
    spaced = [pair for pair in pairs if pair[0] in with_values and os.path.exists(here / pair[1])]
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
    replaced = {"--oloproof-resume": run_id}
    if baseline:
        replaced["--oloproof-baseline"] = baseline
    kept = []
    arguments = iter(map(str, config.invocation_params.args))
    for argument in arguments:
        if argument in replaced:
            next(arguments, None)
        elif argument.partition("=")[0] not in replaced:
            kept.append(argument)
    return shlex.join(["pytest", *kept, *(f"{flag}={value}" for flag, value in replaced.items())])
