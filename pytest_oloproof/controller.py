"""The one process that checks the plan and keeps the run, wherever its items are played."""

from __future__ import annotations

import os
from typing import Any

import pytest

from oloproof.engine.ledger import Ledger, check_resumable, find_resumable, new_info
from oloproof.engine.results import pair_up
from oloproof.gate.policy import Policy, load_policy
from oloproof.gate.targets import find_targets, strict_bodies
from oloproof.model.case import Event, Fault, Recording, Trial
from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.run import Run, Status
from oloproof.model.usage import Usage
from oloproof.reports.files import clear_report
from oloproof.reports.wording import printable
from oloproof.store.project import StoredRun
from oloproof.store.validations import read_validations
from pytest_oloproof import internals
from pytest_oloproof.manifest import Manifest, Problem, Tally
from pytest_oloproof.options import Options, check_root
from pytest_oloproof.outcomes import FAILING, MISSING, kind_of


class Controller:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config, self._options, self._project = config, options, options.project
        if not options.dry:
            for kind, path in options.reports.items():
                clear_report(path, f"--oloproof-{kind}")
        check_root(config)
        self.policy: Policy | None = None
        if options.policy is not None:
            path = config.invocation_params.dir / os.path.expanduser(options.policy)
            self.policy = load_policy(path, options.policy)
        self.earlier = find_resumable(self._project, options.resume) if options.resume else None
        self.problem: Problem | None = None
        self.manifest: Manifest | None = None
        self.tallies: list[Tally] = []
        self.strict: set[tuple[str, str]] = set()
        self._ledger: Ledger | None = None
        self.baseline: StoredRun | str | None = None
        self._measured: list[pytest.TestReport] = []
        self._failures = self._ordinary_failures = 0
        self._interrupted = self._crashed = self._partial = False

    def start(self, manifest: Manifest) -> None:
        """Check all that can be checked and open the run, or end the session."""
        try:
            self._start(manifest)
        except SetupError as error:
            raise pytest.UsageError(printable(str(error))) from None
        except OloproofError as error:
            self.stop(error)
            raise pytest.Session.Interrupted("oloproof stopped the run") from None

    def _start(self, manifest: Manifest) -> None:
        self.manifest, options = manifest, self._options
        if manifest.problem:
            kind = (
                SetupError if manifest.problem.exit_code == SetupError.exit_code else OloproofError
            )
            raise kind(manifest.problem.message)
        if manifest.collection_failed:
            return
        if not manifest.suites and (options.measuring or options.baseline or options.resume):
            raise SetupError(
                "no test marked @pytest.mark.oloproof was collected, so there is nothing to "
                "decide; check the paths given to pytest"
            )
        planned = Run(info=new_info(), suites=manifest.suites)
        self.baseline = self._find_baseline(planned)
        pairing = pair_up(planned.arms(), self.baseline)
        targets = find_targets(self.policy or Policy(), pairing, manifest.idle)
        self.strict = strict_bodies(pairing, targets) if self.policy else set()
        read_validations(self._project.root)
        named = {target.arm.suite.name for target in targets}
        suites = tuple(s for s in manifest.suites if s.name in named or s.name not in manifest.idle)
        self._partial = manifest.partial or bool(named.intersection(manifest.idle))
        if self.earlier is not None:
            check_resumable(self.earlier, suites, options.shard)
        if suites and not options.dry:
            baseline = self.baseline if isinstance(self.baseline, str) else None
            run = Run(info=new_info(baseline=baseline, shard=options.shard), suites=suites)
            self._ledger = Ledger(self._project, self.earlier or run, resumed=bool(self.earlier))

    def _find_baseline(self, planned: Run) -> StoredRun | str | None:
        name = self._options.baseline
        if name is None or any(name in suite.systems for suite in planned.suites):
            return name
        try:
            found = self._project.resolve(name, self._config.invocation_params.dir)
        except SetupError as error:
            systems = ", ".join(sorted({arm.system for arm in planned.arms()}))
            raise SetupError(
                f"--oloproof-baseline: {error} (this run's systems: {systems})"
            ) from None
        if self.earlier is not None and found.run.id == self.earlier.id:
            raise SetupError(f"baseline {name} is the run being resumed; give the baseline's id")
        return found

    def add(self, entry: Event) -> None:
        if self._ledger is not None:
            self._ledger.add(entry)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._failures += report.failed
        self._ordinary_failures += report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        kind = kind_of(report)
        if kind in (FAILING, MISSING):
            self._measured.append(report)
        elif report.failed:
            self._failures += 1
            self._ordinary_failures += kind is None
        crashed = report.when not in ("setup", "call", "teardown")
        self._crashed |= crashed
        if crashed or (report.failed and report.when == "teardown"):
            try:
                self._keep_fault(report.nodeid, crashed)
            except OloproofError as error:
                self.stop(error)

    def _keep_fault(self, node_id: str, crashed: bool) -> None:
        if not (key := self.manifest and self.manifest.selected.get(node_id)):
            return  # An ordinary test, which a resumed run runs again.
        self.add(
            Fault(f"{node_id} {'crashed its worker' if crashed else 'failed in its teardown'}")
        )
        if crashed:
            suite, system, case_id, repeat = key
            self.add(
                Trial(
                    suite=suite,
                    system=system,
                    case_id=case_id,
                    repeat=repeat,
                    recording=Recording(error="its xdist worker crashed"),
                    node_id=node_id,
                )
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        if (kind := kind_of(report)) in (FAILING, MISSING):
            return kind, kind[0], (kind.upper(), {"yellow": True})
        return None

    def pytest_keyboard_interrupt(self) -> None:
        self._interrupted = True

    def stop(self, error: OloproofError) -> None:
        self.problem = self.problem or Problem(str(error), error.exit_code)

    @property
    def stopped(self) -> str | None:
        """Why the run was cut short."""
        return (
            self.problem.message if self.problem else "interrupted" if self._interrupted else None
        )

    def finish(self, session: pytest.Session) -> Run | None:
        """Close the run in the store, if one was opened."""
        for report in self._measured:
            internals.remember_as_failed(self._config, report)
        if (ledger := self._ledger) is None or self.manifest is None:
            return None
        unplayed = any(key not in ledger.trials for key in self.manifest.selected.values())
        cut_short = unplayed and (self._crashed or session.shouldfail)
        status = Status.PARTIAL if self._partial else Status.COMPLETE
        if self.stopped or cut_short or session.exitstatus == pytest.ExitCode.INTERNAL_ERROR:
            status = Status.INCOMPLETE
        # Another plugin, such as a coverage floor, can fail the session with no failed test.
        failures = self._ordinary_failures or int(session.exitstatus == 1 and not self._failures)
        usage = sum((tally.usage for tally in self.tallies), Usage())
        notes = [note for tally in self.tallies for note in tally.notes]
        try:
            ledger.finish(status, usage, notes, failures)
        except OloproofError as error:
            self.stop(error)
        return ledger.run
