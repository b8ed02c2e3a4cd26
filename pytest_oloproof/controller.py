"""The one process that checks the plan, keeps the run, sets the exit status and reports.

In a plain run it is also the process that plays. Under xdist the workers play, and each has a
`Worker` in its place.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import attrs
import pytest

from oloproof.engine.coordinator import Coordinator
from oloproof.engine.journal import store_failed_start
from oloproof.engine.plan import is_finished
from oloproof.engine.results import result_of
from oloproof.engine.resume import find_resumable
from oloproof.engine.settings import RunRequest
from oloproof.engine.threads import Stop
from oloproof.gate.policy import load_policy
from oloproof.model.case import Recording, Trial
from oloproof.model.entries import Rerun
from oloproof.model.errors import OloproofError, SetupError
from oloproof.model.result import Action, Result, worst_exit
from oloproof.model.run import Fault, Run, Status, Suite
from oloproof.privacy import Masker, redacted
from oloproof.reports.terminal import gate_line
from oloproof.reports.wording import printable
from oloproof.store.project import StoredRun
from pytest_oloproof import _compat
from pytest_oloproof.collect import Manifest, call_hook
from pytest_oloproof.options import Options, check_root
from pytest_oloproof.reporting import Summary, publish, write_line

STOPPED = "oloproof stopped the run"
"""What either side tells pytest. The reason itself is given once, at the end."""

# A report of an item of ours may have one of these as its attribute `oloproof`.
FAILING = "failing"
MISSING = "missing"
ACCOUNTED = "accounted"
"""A failed test that the run's record explains already, and so no further ordinary failure."""

_SESSION = "another plugin failed the session"


@attrs.frozen(kw_only=True)
class Orders:
    """The answer to a manifest, once the run is open."""

    strict: tuple[tuple[str, str], ...]
    """The suites and systems whose failed asserts are ordinary failures under the policy."""
    prepares: bool
    """Whether this is the process that does the work before the planned trials."""


@contextlib.contextmanager
def stopping_on_error(stop: Stop) -> Iterator[None]:
    """An error of ours stops the run. Any other is pytest's to report."""
    try:
        yield
    except OloproofError as error:
        stop.fail(error)


class Controller(Coordinator):
    """The run's coordinator under pytest, which also learns from pytest's own reports."""

    def __init__(self, options: Options, stop: Stop) -> None:
        check_root(options.config)
        policy = None
        if options.policy is not None:
            policy = load_policy(options.here / os.path.expanduser(options.policy), options.policy)
        earlier = find_resumable(options.project, options.resume) if options.resume else None
        request = RunRequest(settings=options.settings, policy=policy, earlier=earlier)
        super().__init__(options.project, request, stop)
        self.manifest: Manifest | None = None
        self.result: Result | None = None
        """Once the hook has had it, it is masked."""
        self._run: Run | None = None
        """The run, once it is closed."""
        self._session: pytest.Session | None = None
        self._waited = 0.0
        self._config = options.config
        self._options = options
        self._masker = Masker(options.settings.redact)
        self._warnings: list[str] = []
        self._notes: list[str] = []
        self._unsettled = {fault.test for fault in earlier.faults} if earlier else set()
        """The ordinary tests that failed before this resume, and have not been run since."""
        self._measured: list[pytest.TestReport] = []
        self._uncollected: list[str] = []
        self._refusal: str | None = None
        self._any_failed = False
        self._crashed = False

    def start(self, manifest: Manifest) -> Orders | None:
        """Check all that can be checked and open the run, if one is due, or end the session."""
        self.manifest = manifest
        try:
            return self._start(manifest)
        except SetupError as error:
            self._refusal = str(error)
            raise pytest.UsageError(printable(self._masker.text(str(error)))) from None
        except OloproofError as error:
            self.stop.fail(error)
            raise pytest.Session.Interrupted(STOPPED) from None

    def _start(self, manifest: Manifest) -> Orders | None:
        options = self._options
        if manifest.problem:
            raise manifest.problem.as_error()
        if manifest.collection_failed:
            return None
        if not manifest.suites and (options.measuring or options.baseline or options.resume):
            why = "; ".join(manifest.passed_over) or "check the paths given to pytest"
            raise SetupError(
                "no test marked @pytest.mark.oloproof was collected, so there is nothing to "
                f"decide; {why}"
            )
        strict = self.check(manifest.suites, self._find_baseline(manifest.suites))
        if options.dry or (manifest.is_idle and not options.measuring):
            return None
        self.open(manifest.suites, manifest.selected.values(), manifest.passed_over)
        self._settle_fault(_SESSION)
        self._warnings = self.hopeless_rules()
        for warning in self._warnings:
            write_line(self._config, (f"oloproof warning: {printable(warning)}", "yellow"))
        return Orders(strict=tuple(sorted(strict)), prepares=True)

    def _find_baseline(self, suites: tuple[Suite, ...]) -> StoredRun | str | None:
        name = self._options.baseline
        systems = {system for suite in suites for system in suite.systems}
        if name is None or name in systems:
            return name
        try:
            return self.project.resolve(name, self._options.here, as_baseline=True)
        except SetupError as error:
            raise SetupError(
                f"--oloproof-baseline: {error} (this run's systems: {', '.join(sorted(systems))})"
            ) from None

    def is_last_to_finish(self) -> bool:
        """This process has no more items. The last to say so does the work that follows them."""
        return True

    def finish(self, notes: Iterable[str], waited: float = 0.0) -> None:
        """Take a process's notes, and the seconds that it waited for conversations and judges."""
        self._notes += notes
        self._waited += waited

    # pytest's reports tell of the failures that no metric accounts for.

    def _settle_fault(self, test: str) -> None:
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
            self._settle_fault(report.nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        kind = getattr(report, "oloproof", None)
        if kind in (FAILING, MISSING):
            self._measured.append(report)
        if report.failed:
            self._any_failed = True
        if report.failed and kind != ACCOUNTED:
            self._keep_failure(report)
        elif self._unsettled and (kind is not None or (report.passed and report.when == "call")):
            self._settle_fault(report.nodeid)

    def _keep_failure(self, report: pytest.TestReport) -> None:
        node_id = report.nodeid
        crashed = report.when not in ("setup", "call", "teardown")
        self._crashed |= crashed
        key = self.manifest.selected.get(node_id) if self.manifest else None
        if key is None or not crashed:
            self._fault(Fault(f"{node_id} failed", node_id, key))
            return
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
        self._fault(Fault(f"{node_id} crashed its worker", key=key))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        kind = getattr(report, "oloproof", "")
        if kind in (FAILING, MISSING) and not report.failed:
            return kind, kind[0], (kind.upper(), {"yellow": True})
        return None

    def pytest_keyboard_interrupt(self) -> None:
        self.stop.interrupt()

    # At the end of the session the run is closed and decided.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """Outside other plugins' hooks, so that the result is there for them."""
        self._session = session
        for report in self._measured:
            _compat.remember_as_failed(self._config, report)
        if self.is_open:
            self._run = self._close(session)
            self._decide(session, self._run)
        else:
            self._keep_failed_start(session)
        try:
            return (yield)
        finally:
            self._settle_exit(session)  # Again, in case another plugin changed the status.

    def _close(self, session: pytest.Session) -> Run:
        assert self.manifest is not None
        # A coverage floor, for one, fails the session with no failed test.
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED and not self._any_failed:
            self._fault(Fault(_SESSION, _SESSION))
        cut_short = session.exitstatus in (
            pytest.ExitCode.INTERNAL_ERROR,
            pytest.ExitCode.USAGE_ERROR,
        )
        if self._crashed or session.shouldfail:
            cut_short |= self._has_unfinished(self.run_so_far(), self.manifest)
        return self.close(self._notes, cut_short=cut_short, partial=self.manifest.partial)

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
        elif why is None and self.manifest and not self.manifest.suites:
            # What `--lf` passes over is left out by choice, as with `-k`.
            why = next((one for one in self.manifest.passed_over if not one.endswith("--lf")), None)
        if why is not None:
            store_failed_start(self.project.store, why)

    def _decide(self, session: pytest.Session, run: Run) -> None:
        if session.exitstatus == pytest.ExitCode.INTERNAL_ERROR:
            return
        # Items were deselected that had their result already, or that are another shard's.
        nothing_left = session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED
        if nothing_left and run.info.status is not Status.PARTIAL:
            session.exitstatus = pytest.ExitCode.OK
        # pytest has not seen the failures of replays, or of the run that was resumed.
        troubled = (trial.failed or trial.missing for trial in run.trials)
        has_failed = self.request.earlier and not self._options.measuring and any(troubled)
        if has_failed or run.info.ordinary_failures:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        with stopping_on_error(self.stop):
            self.result = result_of(
                self.project,
                StoredRun(run, notes=tuple(self._warnings)),
                self.request.policy,
                self.baseline,
                stopped=self._stop_reason(),
            )
            hook = self._config.hook.pytest_oloproof_result
            call_hook(hook, self._config, config=self._config, result=self._settle_exit(session))
        self.result = self.result and redacted(self.result)
        with stopping_on_error(self.stop):
            if result := self._settle_exit(session):
                self.project.note_gate(result)
                publish(self._options, result)

    def _stop_reason(self) -> str | None:
        """Why the run was cut short, as it may be shown."""
        reason = self.stop.reason
        return reason and self._masker.text(reason)

    def _settle_exit(self, session: pytest.Session) -> Result | None:
        """Make the exit status and the gate agree, on the worse of the two."""
        status = int(session.exitstatus)
        if status == pytest.ExitCode.INTERNAL_ERROR and self.result is None:
            return None
        gate = self.result.gate if self.result else None
        error = self.stop.error
        stopped = 0
        if isinstance(error, OloproofError):
            stopped = error.exit_code
        elif self._run and (self.stop.reason or (self._run.info.capped and gate is None)):
            stopped = pytest.ExitCode.INTERRUPTED
        code = status
        if stopped or status != pytest.ExitCode.NO_TESTS_COLLECTED:
            code = int(worst_exit([status, stopped, gate.exit_code if gate else 0]))
        if self.result and gate and code != gate.exit_code:
            why = self._stop_reason() or f"pytest exited with {code}"
            blockers = gate.blockers
            if not any(why in blocker for blocker in blockers):
                blockers += (why,)
            gate = attrs.evolve(
                gate, release_action=Action.BLOCK, exit_code=code, blockers=blockers
            )
            self.result = attrs.evolve(self.result, gate=gate)
        if code != status:
            session.exitstatus = code
        return self.result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        yield  # After pytest's list of failures, so that the summary is what stays on the screen.
        if self.result and self._run:
            terminalreporter.write_sep("=", "oloproof")
            summary = Summary(self._options, self._run, self.baseline, self._waited)
            for line in summary.lines(self.result):
                write_line(self._config, line)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        """The gate's line comes last of all."""
        if self._session is None:
            return
        if self.result and self.result.gate:
            write_line(self._config, gate_line(self.result.gate))
        elif self.stop.error is not None:
            write_line(self._config, (f"oloproof: {printable(self._stop_reason() or '')}", "red"))
        elif self.request.policy and self.manifest and self.manifest.collection_failed:
            block = f"oloproof gate: BLOCK (exit {int(self._session.exitstatus)})"
            write_line(self._config, (f"{block}: a test file could not be collected", "red"))
