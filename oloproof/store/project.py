"""A project on disk: its root, its store, its settings, and the runs that a reference can mean."""

from __future__ import annotations

import contextlib
import math
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import attrs

from oloproof.files import Located, read_yaml
from oloproof.model.calls import Price
from oloproof.model.errors import SetupError, StoreError
from oloproof.model.result import Result
from oloproof.model.run import Arm, Revision, Run, RunInfo, Status, Suite
from oloproof.model.words import count, some, suggest
from oloproof.privacy import Masker
from oloproof.store.bundles import bundle_at, read_bundle
from oloproof.store.labels import FOLDER
from oloproof.store.runs import FILE_NAME, RunStore

STORE = ".oloproof"
CONFIG_FILE = "oloproof.yaml"
_ROOT_MARKS = (
    STORE,
    FOLDER,
    "oloproof-labels",
    CONFIG_FILE,
    "pytest.ini",
    "pytest.toml",
    "pyproject.toml",
    ".git",
)
_STORE_SETTING = re.compile(
    r"""^\s*oloproof_store\s*[=:]\s*["']?([^"'\r\n]*[^"'\s])""", re.MULTILINE
)
_PYTEST_FILES = (
    "pytest.toml",
    ".pytest.toml",
    "pytest.ini",
    ".pytest.ini",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)
_GIT_PATIENCE = 5.0
"""Seconds. A run does not wait longer for git in a huge checkout; it records no revision."""

# CI services check out a bare commit, and name its branch in one of these.
_BRANCH_VARIABLES = ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME")


def _is_root(folder: Path) -> bool:
    marked = any((folder / mark).exists() for mark in _ROOT_MARKS)
    return marked or _configured_store(folder) != STORE


def _configured_store(root: Path) -> str:
    """The store that pytest's configuration names. The setting reads alike in TOML and ini."""
    for name in _PYTEST_FILES:
        text = (root / name).read_text("utf-8", "replace") if (root / name).is_file() else ""
        if found := _STORE_SETTING.search(text):
            return found[1]
    return STORE


def _split_reference(reference: str, base: Path) -> tuple[str, str | None]:
    """The run's name and the system's. A bundle's path, or a system's name, may hold a colon."""
    colons = [match.start() for match in re.finditer(":", reference)]
    if not colons or bundle_at(base / reference):
        return reference, None
    after_bundles = (colon for colon in colons if bundle_at(base / reference[:colon]))
    colon = next(after_bundles, colons[0])
    return reference[:colon], reference[colon + 1 :]


@attrs.frozen
class StoredRun:
    """A stored run, or the part of it that a reference chose."""

    run: Run
    system: str | None = None
    notes: tuple[str, ...] = ()
    """What the person should be told about how the reference was read."""
    passed_over: tuple[str, ...] = ()
    """The newer, partial runs that `latest` reached past."""

    @property
    def arms(self) -> list[Arm]:
        return [arm for arm in self.run.arms() if self.system in (None, arm.system)]


@attrs.frozen
class Project:
    root: Path
    store: Path
    """The store's folder."""

    @classmethod
    def find(cls, store: str | os.PathLike[str] | None = None) -> Project:
        """The nearest folder, from the working directory up, that looks like a project's root."""
        here = Path.cwd()
        marked = (folder for folder in (here, *here.parents) if _is_root(folder))
        root = next(marked, here)
        return cls(root, root / _configured_store(root) if store is None else here / store)

    def runs(self) -> Sequence[tuple[RunInfo, tuple[Suite, ...]]]:
        """Newest first, with suites that lack their cases. Creates nothing."""
        if not (self.store / FILE_NAME).exists():
            return []
        with RunStore(self.store) as store:
            return store.list()

    def load(self, run_id: str) -> Run:
        with RunStore(self.store) as store:
            return store.load(run_id)

    def note_gate(self, result: Result) -> None:
        """Remember whether a run was blocked against a baseline, which `latest` depends on."""
        compared = any(decision.measured.baseline for decision in result.decisions)
        if result.gate is None or not compared or not (self.store / FILE_NAME).exists():
            return
        # A read-only store may still be gated. No new run can take its baseline from there.
        with contextlib.suppress(StoreError), RunStore(self.store) as store:
            store.set_blocked(result.run.id, result.gate.exit_code != 0)

    def resolve(
        self, reference: str, base: Path = Path(), *, as_baseline: bool = False
    ) -> StoredRun:
        """An id, a unique prefix, `latest`, `latest~1` or a bundle, perhaps with `:SYSTEM`."""
        name, system = _split_reference(reference, base)
        notes: tuple[str, ...] = ()
        if name and (folder := bundle_at(base / name)):
            run = read_bundle(folder)
        else:
            run_id, notes = self.identify(name, system, as_baseline=as_baseline)
            run = self.load(run_id)
        systems = {system for suite in run.suites for system in suite.systems}
        if system is not None and system not in systems:
            raise SetupError(f'{run.id} has no system "{system}"; {suggest(system, systems)}')
        if not notes or name not in ("latest", "latest~0"):
            return StoredRun(run, system, notes)
        ids = [info.id for info, _ in self.runs()]
        return StoredRun(run, system, notes, tuple(ids[: ids.index(run.id)]))

    def identify(
        self, name: str, system: str | None = None, *, as_baseline: bool = False
    ) -> tuple[str, tuple[str, ...]]:
        """A stored run's id, with notes on how it was chosen.

        For a baseline, `latest` passes over a run that was blocked against a baseline. Otherwise
        the command that has just been blocked would pass when it was run again.
        """
        runs = [info for info, suites in self.runs() if suites or not as_baseline]
        if latest := re.fullmatch(r"latest(?:~(\d+))?", name):
            if as_baseline:
                # A shard may be part of a blocked run, and reused replies are no new sample.
                runs = [info for info in runs if info.shard is None and info.reuses is None]
            chosen, notes = self._latest(runs, int(latest[1] or 0))
            # The baseline's side of a comparison is not what was blocked.
            if as_baseline and system != (chosen.baseline or "baseline"):
                return self._not_blocked(runs[runs.index(chosen) :], notes)
            return chosen.id, notes
        ids = [info.id for info in runs if name and info.id.startswith((name, f"run_{name}"))]
        if len(ids) > 1:
            raise SetupError(f'"{name}" could be any of {some(ids)}; give more of the id')
        if not ids:
            raise SetupError(
                f'"{name}" is neither a run in {self.store} nor a bundle (a folder with run.json); '
                "list the runs with: oloproof runs"
            )
        return ids[0], ()

    def _latest(self, runs: list[RunInfo], back: int) -> tuple[RunInfo, tuple[str, ...]]:
        if not runs:
            raise SetupError(f"there is no run in {self.store} yet; run pytest first")
        full = [info for info in runs if info.status is not Status.PARTIAL]
        if back >= len(full or runs):
            held = count(len(full or runs), "full run" if full else "run")
            raise SetupError(f"there is no latest~{back}: the store has {held}")
        chosen = (full or runs)[back]
        if not full:
            return chosen, (f"{chosen.id} is a partial run; the store has no full one",)
        passed = [info.id for info in runs[: runs.index(chosen)] if info.status is Status.PARTIAL]
        note = f"using {chosen.id}; passed over {count(len(passed), 'newer partial run')}"
        return chosen, (f"{note} ({some(passed, 3)})",) if passed else ()

    def _not_blocked(
        self, runs: list[RunInfo], notes: tuple[str, ...]
    ) -> tuple[str, tuple[str, ...]]:
        """The first run, or if it was blocked against a baseline, the next that was not."""
        with RunStore(self.store) as store:
            blocked = store.blocked()
        if runs[0].id not in blocked:
            return runs[0].id, notes
        accept = f"to accept it as the new baseline, give its id, {runs[0].id}"
        for info in runs:
            if info.id not in blocked and info.status is not Status.PARTIAL:
                return info.id, (f"using {info.id}, since the newer run was blocked; {accept}",)
        raise SetupError(f"every stored run was blocked against a baseline; {accept}")


def read_revision(root: Path) -> Revision | None:
    """The commit that is checked out at `root`. None without git, a checkout or a commit.

    Untracked files do not make a tree unclean, since a run's own reports are among them.
    """
    root = root.absolute()
    if not any(os.path.exists(folder / ".git") for folder in (root, *root.parents)):
        return None
    # Without the first option, `git status` takes a lock that the user's own git could trip on.
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch"]
    try:
        status = subprocess.run(
            [*command, "--untracked-files=no", "--no-ahead-behind"],
            cwd=root,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_GIT_PATIENCE,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(r"^# branch.oid (\w+)\n# branch.head (.*)", status.stdout, re.MULTILINE)
    if found is None:
        return None
    commit, branch = found.groups()
    if branch == "(detached)":
        branch = next(filter(None, map(os.environ.get, _BRANCH_VARIABLES)), None)
    clean = all(line.startswith("# ") for line in status.stdout.splitlines())
    return Revision(commit=commit, branch=branch, clean=clean)


@attrs.frozen(kw_only=True)
class Config:
    """oloproof.yaml: a project's default evaluators, its prices, and what it keeps private."""

    evaluators: Located | None = None
    prices: dict[str, Price] = attrs.Factory(dict)
    redact: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    """What `reuse:` leaves out where requests are matched."""


def read_config(root: Path) -> Config:
    path = root / CONFIG_FILE
    if not path.exists() or (file := read_yaml(path, CONFIG_FILE)).value is None:
        return Config()
    keys = file.keys("the file", ["evaluators", "prices", "redact", "reuse", "version"])
    return Config(
        evaluators=keys.get("evaluators"),
        prices=read_prices(keys["prices"]) if "prices" in keys else {},
        redact=read_redact(keys["redact"]) if "redact" in keys else (),
        ignore=_read_ignore(keys["reuse"]) if "reuse" in keys else (),
    )


def _read_ignore(reuse: Located) -> tuple[str, ...]:
    if (entry := reuse.keys("reuse", ["ignore"]).get("ignore")) is None:
        return ()
    patterns = []
    for item in [entry] if isinstance(entry.value, str) else entry.items("ignore"):
        try:
            matches_nothing = re.fullmatch(item.value, "")
        except (re.error, TypeError, OverflowError, RecursionError) as error:
            problem = f"ignore takes regular expressions in quotes; found {item.value!r:.80}"
            raise item.error(f"{problem} ({error})") from None
        if matches_nothing:
            raise item.error(
                f"ignore: {item.value!r:.80} matches an empty text, so it could hide any change; "
                r"write out what varies, as in '\d{4}-\d\d-\d\d'"
            )
        patterns.append(str(item.value))
    return tuple(patterns)


def read_prices(entry: Located) -> dict[str, Price]:
    # The models' names are taken as they are written, where other keys ignore their case.
    entries = entry.keys("prices").values()
    prices = {}
    for model, price in zip(entry.value, entries, strict=True):
        keys = price.keys(f'the price of "{model}"', ["input", "output"])
        if len(keys) < 2:
            raise price.error(f'the price of "{model}" needs input and output, each per million')
        prices[str(model)] = Price(input=_amount(keys["input"]), output=_amount(keys["output"]))
    return prices


def _amount(entry: Located) -> float:
    try:
        amount = float(str(entry.value))
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise entry.error(f"a price is a number, 0 or more, such as 2.5; found {entry.value!r:.80}")
    return amount


def read_redact(entry: Located) -> tuple[str, ...]:
    patterns = []
    for item in [entry] if isinstance(entry.value, str) else entry.items("redact"):
        try:
            Masker([item.value])
        except SetupError as error:
            raise item.error(str(error)) from None
        patterns.append(str(item.value))
    return tuple(patterns)
