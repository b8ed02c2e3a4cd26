"""The one process that checks the plan and keeps the run, wherever its items are played."""

from __future__ import annotations

import os
from typing import Any

import pytest

from oloproof.engine.execution import Execution
from oloproof.engine.job import teardown_fault
from oloproof.engine.journal import new_info, store_failed_start
from oloproof.engine.plan import is_finished
from oloproof.engine.results import pair_up
from oloproof.engine.resume import find_resumable
from oloproof.engine.stop import Stop
from oloproof.engine.terms import Terms
from oloproof.engine.work import Briefing
from oloproof.gate.policy import Policy, load_policy
from oloproof.gate.targets import find_targets, strict_bodies
from oloproof.model.case import Recording, Trial, TrialKey
from oloproof.model.entries import Entry, Rerun
from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.followups import Fault
from oloproof.model.redaction import redactor
from oloproof.model.run import Run
from oloproof.reports.files import clear_report
from oloproof.reports.wording import printable
from oloproof.store.project import StoredRun
from oloproof.store.validations import read_validations
from pytest_oloproof import _compat
from pytest_oloproof.manifest import STOPPED, Manifest, Orders, Tally
from pytest_oloproof.options import Options, check_root
from pytest_oloproof.outcomes import FAILING, MISSING, kind_of

_SESSION = "another plugin failed the session"


class Controller:
    def __init__(self, config: pytest.Config, options: Options, stop: Stop) -> None:
        self._config = config
        self._options = options
        self._project = options.project
        self.stop = stop
        if not options.dry:
            for kind, path in options.reports.items():
                clear_report(path, f"--oloproof-{kind}")
        check_root(config)
        policy = None
        if options.policy is not None:
            path = config.invocation_params.dir / os.path.expanduser(options.policy)
            policy = load_policy(path, options.policy)
        earlier = find_resumable(self._project, options.resume) if options.resume else None
        self.terms = Terms(settings=options.settings, policy=policy, earlier=earlier)
        self.manifest: Manifest | None = None
        self.baseline: StoredRun | str | None = None
        self.outlook: list[str] = []
        """The warnings about rules that cannot pass."""
        self.tallies: list[Tally] = []
        self._execution: Execution | None = None
        self._before_opening: list[Entry] = []
        self._unsettled = {fault.test for fault in earlier.faults} if earlier else set()
        """The ordinary tests that failed before this resume, and have not been run since."""
        self._measured: list[pytest.TestReport] = []
        self._uncollected: list[str] = []
        self._refusal: str | None = None
        self._any_failed = False
        self._crashed = False
        self._partial = False

    def announce(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def start(self) -> Orders | None:
        """Check all that can be checked and open the run, or end the session."""
        assert self.manifest is not None
        try:
            return self._start(self.manifest)
        except SetupError as error:
            self._refusal = str(error)
            redact = redactor(self._options.settings.redact)
            raise pytest.UsageError(printable(redact(str(error)))) from None
        except OloproofError as error:
            self.stop.fail(error)
            raise pytest.Session.Interrupted(STOPPED) from None

    def _start(self, manifest: Manifest) -> Orders | None:
        options = self._options
        policy = self.terms.policy
        if manifest.problem:
            raise manifest.problem.as_error()
        if manifest.collection_failed:
            return None
        if not manifest.suites and (options.measuring or options.baseline or options.resume):
            raise SetupError(
                "no test marked @pytest.mark.oloproof was collected, so there is nothing to "
                "decide; check the paths given to pytest"
            )
        planned = Run(info=new_info(redact=options.settings.redact), suites=manifest.suites)
        self.baseline = self._find_baseline(planned)
        pairing = pair_up(planned.arms(), self.baseline, policy, planned.info)
        targets = find_targets(policy or Policy(), pairing, manifest.idle)
        read_validations(self._project.root)
        named = {target.arm.suite.name for target in targets}
        suites = tuple(s for s in manifest.suites if s.name in named or s.name not in manifest.idle)
        self._partial = manifest.partial or bool(named.intersection(manifest.idle))
        if not suites or options.dry:
            return None
        self._execution = Execution(
            self._project,
            self.terms,
            suites,
            self.baseline,
            self.stop,
            selected=manifest.selected.values(),
        )
        self._settle(_SESSION)
        for entry in self._before_opening:
            self.add(entry)
        self._warn_before_spending(self._execution)
        strict = strict_bodies(pairing, targets) if policy else set()
        return Orders(strict=tuple(sorted(strict)), prepares=True)

    def _warn_before_spending(self, execution: Execution) -> None:
        self.outlook = [] if self._options.settings.shard else execution.outlook()
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            for warning in self.outlook:
                reporter.write_line(f"oloproof warning: {printable(warning)}", yellow=True)
            reporter.flush()

    def _find_baseline(self, planned: Run) -> StoredRun | str | None:
        name = self._options.baseline
        if name is None or any(name in suite.systems for suite in planned.suites):
            return name
        try:
            found = self._project.resolve(
                name, self._config.invocation_params.dir, as_baseline=True
            )
        except SetupError as error:
            systems = ", ".join(sorted({arm.system for arm in planned.arms()}))
            raise SetupError(
                f"--oloproof-baseline: {error} (this run's systems: {systems})"
            ) from None
        if self.terms.earlier is not None and found.run.id == self.terms.earlier.id:
            raise SetupError(f"baseline {name} is the run being resumed; give the baseline's id")
        return found

    # The running side calls these, from any thread.

    def add(self, entry: Entry) -> None:
        if self._execution is None:
            self._before_opening.append(entry)
        else:
            self._execution.add(entry)

    def flush(self) -> None:
        if self._execution is not None:
            self._execution.flush()

    def admit(self, key: TrialKey | None, plays: bool, needed: bool = True) -> bool:
        return self._execution is None or self._execution.admit(key, plays, needed)

    def briefing(self) -> Briefing:
        assert self._execution is not None
        return self._execution.briefing()

    def prepared(self) -> None:
        assert self._execution is not None
        self._execution.watch_for_early_stop()

    def is_last_to_finish(self) -> bool:
        return True

    def finish(self, tally: Tally) -> None:
        self.tallies.append(tally)

    # pytest's reports tell of the failures that no metric accounts for.

    def _settle(self, test: str) -> None:
        if test in self._unsettled:
            self._unsettled.remove(test)
            self.add(Rerun(test))

    def _fault(self, fault: Fault) -> None:
        self._unsettled.discard(fault.test)
        self.add(fault)
        self.flush()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._any_failed = True
            self._uncollected.append(report.nodeid)
            self._fault(Fault(f"{report.nodeid} could not be collected", report.nodeid))
        elif report.passed:
            self._settle(report.nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        kind = kind_of(report)
        self._any_failed |= report.failed
        if kind in (FAILING, MISSING):
            self._measured.append(report)
        if report.failed and kind is None:
            self._keep_failure(report)
        elif kind is not None or (report.passed and report.when == "call"):
            self._settle(report.nodeid)

    def _keep_failure(self, report: pytest.TestReport) -> None:
        node_id = report.nodeid
        crashed = report.when not in ("setup", "call", "teardown")
        self._crashed |= crashed
        key = self.manifest.selected.get(node_id) if self.manifest else None
        if key is not None and crashed:
            suite, system, case_id, repeat = key
            lost = Recording(error="its xdist worker crashed")
            self.add(
                Trial(
                    suite=suite,
                    system=system,
                    case_id=case_id,
                    repeat=repeat,
                    recording=lost,
                    node_id=node_id,
                )
            )
            self._fault(Fault(f"{node_id} crashed its worker"))
        elif key is not None and report.when == "teardown":
            self._fault(teardown_fault(node_id))
        else:
            self._fault(Fault(f"{node_id} failed", node_id))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        if (kind := kind_of(report)) in (FAILING, MISSING):
            return kind, kind[0], (kind.upper(), {"yellow": True})
        return None

    def pytest_keyboard_interrupt(self) -> None:
        self.stop.interrupt()

    def close(self, session: pytest.Session) -> Run | None:
        """Close the run in the store, if one was opened."""
        for report in self._measured:
            _compat.remember_as_failed(self._config, report)
        if self._execution is None or self.manifest is None:
            self._keep_failed_start(session)
            return None
        # A coverage floor, for one, fails the session with no failed test.
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED and not self._any_failed:
            self._fault(Fault(_SESSION, _SESSION))
        cut_short = session.exitstatus in (
            pytest.ExitCode.INTERNAL_ERROR,
            pytest.ExitCode.USAGE_ERROR,
        )
        if self._crashed or session.shouldfail:
            cut_short |= self._has_unfinished(self._execution.run, self.manifest)
        notes = [note for tally in self.tallies for note in tally.notes]
        return self._execution.close(notes, cut_short=cut_short, partial=self._partial)

    def _has_unfinished(self, run: Run, manifest: Manifest) -> bool:
        suites = {suite.name: suite for suite in run.suites}
        finished = {trial.key for trial in run.trials if is_finished(suites[trial.suite], trial)}
        return not finished.issuperset(manifest.selected.values())

    def _keep_failed_start(self, session: pytest.Session) -> None:
        if self._options.dry or self._options.resume:
            return
        why = self._refusal
        if self._uncollected and not (self.manifest and self.manifest.problem):
            why = f"{self._uncollected[0]} could not be collected"
        elif self.stop.error is not None:
            why = self.stop.reason
        elif self.manifest is None and session.exitstatus not in (0, 1, 5):
            why = "pytest stopped while it was collecting"
        if why is not None:
            store_failed_start(self._project.store, why)
