"""The one process that stores the run, decides it and sets the exit code."""

from __future__ import annotations

import os
import shlex
from collections.abc import Generator
from typing import Any

import attrs
import pytest

from oloproof.engine.ledger import Ledger, check_resumable, find_resumable, new_info, unfinished
from oloproof.engine.project import Found, line_up
from oloproof.gate.policy import Policy, load_policy
from oloproof.gate.targets import find_targets, strict_bodies
from oloproof.model.case import Entry, Recording, Trial
from oloproof.model.errors import OloproofError, SetupError, count
from oloproof.model.result import Action, Result
from oloproof.model.run import Run, Status, Usage
from oloproof.reports import terminal
from oloproof.reports.wording import printable
from oloproof.store.validations import read_validations
from pytest_oloproof import extensions, internals, outputs
from pytest_oloproof.manifest import Manifest, Problem, Tally
from pytest_oloproof.options import Options, check_root, resume_command
from pytest_oloproof.outcomes import FAILING, MISSING, kind_of

_SLOW = 3.0
"""Seconds of conversation from which a serial run is told about concurrency."""


class Controller:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config, self._options, self._project = config, options, options.project
        if not options.dry:
            outputs.clear(options.reports)
        check_root(config)
        self._policy: Policy | None = None
        if options.policy is not None:
            path = config.invocation_params.dir / os.path.expanduser(options.policy)
            self._policy = load_policy(path, options.policy)
        self.earlier = find_resumable(self._project, options.resume) if options.resume else None
        self.problem: Problem | None = None
        self.manifest: Manifest | None = None
        self.tallies: list[Tally] = []
        self.strict: set[tuple[str, str]] = set()
        self._ledger: Ledger | None = None
        self._baseline: Found | str | None = None
        self._measured: list[pytest.TestReport] = []
        self._failures = self._ordinary_failures = 0
        self._interrupted = self._crashed = self._partial = False
        self._result: Result | None = None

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
        self._baseline = self._find_baseline(planned)
        lineup = line_up(planned.arms(), self._baseline)
        targets = find_targets(self._policy or Policy(), lineup, manifest.idle)
        self.strict = strict_bodies(lineup, targets) if self._policy else set()
        read_validations(self._project.root)
        named = {target.arm.suite.name for target in targets}
        suites = tuple(s for s in manifest.suites if s.name in named or s.name not in manifest.idle)
        self._partial = manifest.partial or bool(named.intersection(manifest.idle))
        if self.earlier is not None:
            check_resumable(self.earlier, suites, options.shard)
        if suites and not options.dry:
            baseline = self._baseline if isinstance(self._baseline, str) else None
            run = Run(info=new_info(baseline=baseline, shard=options.shard), suites=suites)
            self._ledger = Ledger(self._project, self.earlier or run, resumed=bool(self.earlier))

    def _find_baseline(self, planned: Run) -> Found | str | None:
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

    def add(self, entry: Entry) -> None:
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
        if report.when not in ("setup", "call", "teardown") and self.manifest:
            self._crashed = True
            if key := self.manifest.selected.get(report.nodeid):
                suite, system, case_id, repeat = key
                lost = Recording(error="its xdist worker crashed")
                self.add(
                    Trial(
                        suite=suite,
                        system=system,
                        case_id=case_id,
                        repeat=repeat,
                        recording=lost,
                        node_id=report.nodeid,
                    )
                )

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        if (kind := kind_of(report)) in (FAILING, MISSING):
            return kind, kind[0], (kind.upper(), {"yellow": True})
        return None

    def pytest_keyboard_interrupt(self) -> None:
        self._interrupted = True

    def finish(self, session: pytest.Session) -> None:
        """Store the run, decide it, write the reports and set the exit status."""
        status = int(session.exitstatus)
        for report in self._measured:
            internals.remember_as_failed(self._config, report)
        if (ledger := self._ledger) is None or self.manifest is None:
            return
        stopped = (
            self.problem.message if self.problem else "interrupted" if self._interrupted else None
        )
        unplayed = any(key not in ledger.trials for key in self.manifest.selected.values())
        cut_short = unplayed and (self._crashed or session.shouldfail)
        state = Status.PARTIAL if self._partial else Status.COMPLETE
        if stopped or cut_short or status == pytest.ExitCode.INTERNAL_ERROR:
            state = Status.INCOMPLETE
        # Another plugin, such as a coverage floor, can fail the session with no failed test.
        failures = self._ordinary_failures or int(status == 1 and not self._failures)
        usage = sum((tally.usage for tally in self.tallies), Usage())
        notes = [note for tally in self.tallies for note in tally.notes]
        try:
            ledger.finish(state, usage, notes, failures)
        except OloproofError as error:
            self.stop(error)
            stopped = stopped or str(error)
        if status == pytest.ExitCode.INTERNAL_ERROR:
            return
        policy = None if self._options.shard else self._policy
        result = self._project.conclude(Found(ledger.run), policy, self._baseline, stopped=stopped)
        if status == pytest.ExitCode.NO_TESTS_COLLECTED and self.earlier and not self._partial:
            status = 0  # Only because every item had its result already.
        if self.earlier and not self._options.measuring:  # Failures that were not run again.
            status = status or int(any(t.failed or t.missing for t in ledger.trials.values()))
        self._settle(session, result, status)
        try:
            for hook in reversed(self._config.hook.pytest_oloproof_result.get_hookimpls()):
                extensions.call(self._config, "pytest_oloproof_result", hook, result=self._result)
        except OloproofError as error:
            self.stop(error)
        try:
            outputs.write(
                self._config, self._options.reports, self._settle(session, result, status)
            )
        except OloproofError as error:
            self.stop(error)
            self._settle(session, result, status)

    def stop(self, error: OloproofError) -> None:
        self.problem = self.problem or Problem(str(error), error.exit_code)

    def _settle(self, session: pytest.Session, result: Result, status: int) -> Result:
        """Make the gate and the exit status agree, on the worse of the two."""
        from oloproof.gate.conclude import worst_exit

        gate, problem = result.gate, self.problem
        codes = [status, problem.exit_code if problem else 0, 2 if self._interrupted else 0]
        code = status if status == 5 else worst_exit([*codes, gate.exit_code if gate else 0])
        if gate is not None and code != gate.exit_code:
            said = problem and any(problem.message in blocker for blocker in gate.blockers)
            extra = () if said else (problem.message if problem else f"pytest exited with {code}",)
            gate = attrs.evolve(
                gate, release_action=Action.BLOCK, exit_code=code, blockers=(*gate.blockers, *extra)
            )
        session.exitstatus = code
        self._result = attrs.evolve(result, gate=gate)
        return self._result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        yield  # After pytest's list of failures, so that the summary is what stays on the screen.
        if self._result is None:
            return
        terminalreporter.write_sep("=", "oloproof")
        for line in [*terminal.summary(self._result, self._rerun), *self._next_steps(self._result)]:
            _write(terminalreporter, line)

    def _rerun(self, trial: Trial) -> str:
        repeats = [f"--oloproof-repeats={self._options.repeats}"] if self._options.repeats else []
        judge = [f"--oloproof-judge={name}"] if (name := self._config.option.oloproof_judge) else []
        path, separator, rest = (trial.node_id or "").partition("::")
        path = os.path.relpath(self._config.rootpath / path, self._config.invocation_params.dir)
        return shlex.join(["pytest", path + separator + rest, *repeats, *judge])

    def _next_steps(self, result: Result) -> Generator[terminal.Line]:
        assert self._ledger is not None
        run, options = self._ledger.run, self._options
        pinned = None
        if isinstance(self._baseline, Found) and (options.baseline or "").startswith("latest"):
            pinned = ":".join(filter(None, [self._baseline.run.id, self._baseline.system]))
        command = printable(resume_command(self._config, run.id, pinned))
        if run.info.status is Status.INCOMPLETE:
            yield f"what finished is stored; to go on: {command}", "yellow"
        elif waiting := unfinished(run):
            yield f"to judge {count(waiting, 'stored answer')} again: {command}", "yellow"
        if options.shard:
            yield f"a shard decides nothing; next: oloproof export {run.id} --output DIR", None
            yield "  then, with every shard: oloproof merge DIR... && oloproof gate latest", None
        for name, path in options.reports.items():
            yield f"{name} report: {printable(str(path))}", None
        waited = sum(tally.seconds for tally in self.tallies)
        if options.concurrency == 1 and len(run.trials) > 1 and waited >= _SLOW:
            hint = "--oloproof-concurrency=16 would play 16 at once"
            yield f"hint: the conversations took {waited:.0f} s, one at a time; {hint}", None

    def last_line(self, session: pytest.Session) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        status = int(session.exitstatus)
        if self._result is not None and self._result.gate is not None:
            gate = self._settle(session, self._result, status).gate
            assert gate is not None
            line = terminal.gate_line(gate)
        elif self.problem is not None:
            session.exitstatus = self.problem.exit_code
            line = f"oloproof: {printable(self.problem.message)}", "red"
        elif self._policy and self.manifest and self.manifest.collection_failed:
            line = (
                f"oloproof gate: BLOCK (exit {status}): pytest could not collect the tests",
                "red",
            )
        else:
            return
        if reporter is not None:
            _write(reporter, line)


def _write(reporter: Any, line: terminal.Line) -> None:
    text, style = line
    reporter.write_line(text, **({style: True} if style else {}))
