"""The end of a session: decide the run, set the exit status, and say what to do next."""

from __future__ import annotations

import os
import shlex
from collections.abc import Generator, Iterator
from typing import Any

import attrs
import pytest
from oloproof.engine.stop import Stop

from oloproof.engine.results import result_of
from oloproof.engine.resume import unfinished
from oloproof.model.case import Trial
from oloproof.model.errors import OloproofError
from oloproof.model.redaction import redactor
from oloproof.model.result import Action, Result, worst_exit
from oloproof.model.run import Run, Status
from oloproof.model.secrets import mask_keys
from oloproof.model.words import count
from oloproof.privacy import redacted
from oloproof.reports import terminal
from oloproof.reports.files import write_report
from oloproof.reports.wording import printable
from oloproof.store.project import StoredRun
from pytest_oloproof.hookcalls import call_hook
from pytest_oloproof.junit import log_rules
from pytest_oloproof.options import Options, resume_command
from pytest_oloproof.session import Controller

SLOW = 3.0
"""Seconds of conversation from which a serial run is told about concurrency."""


class Conclusion:
    def __init__(
        self, config: pytest.Config, options: Options, controller: Controller, stop: Stop
    ) -> None:
        self._config = config
        self._options = options
        self._controller = controller
        self._stop = stop
        self._run: Run | None = None
        self._result: Result | None = None
        self._session: pytest.Session | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """Outside other plugins' hooks, so that the result is there for them."""
        self._decide(session)
        try:
            return (yield)
        finally:
            self._settle(session)  # Again, in case another plugin changed the status.
            self._session = session

    def _decide(self, session: pytest.Session) -> None:
        controller = self._controller
        run = self._run = controller.close(session)
        if run is None or session.exitstatus == pytest.ExitCode.INTERNAL_ERROR:
            return
        if controller.terms.earlier:  # Items that had their result already were deselected.
            if session.exitstatus == 5 and run.info.status is not Status.PARTIAL:
                session.exitstatus = 0
            troubled = any(trial.failed or trial.missing for trial in run.trials)
            if run.info.ordinary_failures or (troubled and not self._options.measuring):
                session.exitstatus = session.exitstatus or 1
        try:
            self._result = result_of(
                self._options.project,
                StoredRun(run, notes=tuple(controller.outlook)),
                None if self._options.settings.shard else controller.terms.policy,
                controller.baseline,
                stopped=self._stop_reason(),
            )
            hook = self._config.hook.pytest_oloproof_result
            call_hook(hook, self._config, config=self._config, result=self._settle(session))
        except OloproofError as error:
            self._stop.fail(error)
        self._result = self._result and redacted(self._result)
        try:
            if result := self._settle(session):
                self._options.project.note_gate(result)
                log_rules(self._config, result)
                for kind, path in self._options.reports.items():
                    write_report(result, kind, path)
        except OloproofError as error:
            self._stop.fail(error)

    def _stop_reason(self) -> str | None:
        reason = self._stop.reason
        return reason and redactor(self._options.settings.redact)(mask_keys(reason))

    def _settle(self, session: pytest.Session) -> Result | None:
        """Make the exit status and the gate agree, on the worse of the two."""
        status = int(session.exitstatus)
        if status == pytest.ExitCode.INTERNAL_ERROR and self._result is None:
            return None
        gate = self._result.gate if self._result else None
        error = self._stop.error
        stopped = 0
        if isinstance(error, OloproofError):
            stopped = error.exit_code
        elif self._run and (self._stop.reason or (self._run.info.capped and gate is None)):
            stopped = pytest.ExitCode.INTERRUPTED
        code = status
        if stopped or status != pytest.ExitCode.NO_TESTS_COLLECTED:
            code = int(worst_exit([status, stopped, gate.exit_code if gate else 0]))
        if self._result and gate and code != gate.exit_code:
            why = self._stop_reason() or f"pytest exited with {code}"
            blockers = gate.blockers
            if not any(why in blocker for blocker in blockers):
                blockers += (why,)
            gate = attrs.evolve(
                gate, release_action=Action.BLOCK, exit_code=code, blockers=blockers
            )
            self._result = attrs.evolve(self._result, gate=gate)
        if code != status:
            session.exitstatus = code
        return self._result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        yield  # After pytest's list of failures, so that the summary is what stays on the screen.
        if self._result and self._run:
            terminalreporter.write_sep("=", "oloproof")
            for line in terminal.summary(self._result, self._rerun):
                self._write(line)
            for line in self._next_steps(self._run):
                self._write(line)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        """The gate's line comes last of all."""
        manifest = self._controller.manifest
        if self._session is None:
            return
        if self._result and self._result.gate:
            self._write(terminal.gate_line(self._result.gate))
        elif self._stop.error is not None:
            self._write((f"oloproof: {printable(self._stop_reason() or '')}", "red"))
        elif self._controller.terms.policy and manifest and manifest.collection_failed:
            code = int(self._session.exitstatus)
            why = "a test file could not be collected"
            self._write((f"oloproof gate: BLOCK (exit {code}): {why}", "red"))

    def _write(self, line: terminal.Line) -> None:
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            text, style = line
            reporter.write_line(text, **({style: True} if style else {}))

    def _rerun(self, trial: Trial) -> str:
        config = self._config
        path, separator, rest = (trial.node_id or "").partition("::")
        path = os.path.relpath(config.rootpath / path, config.invocation_params.dir)
        needed = {
            name: getattr(config.option, f"oloproof_{name}")
            for name in ("repeats", "judge", "timeout")
        }
        options = [f"--oloproof-{name}={value}" for name, value in needed.items() if value]
        return shlex.join(["pytest", path + separator + rest, *options])

    def _next_steps(self, run: Run) -> Iterator[terminal.Line]:
        options = self._options
        baseline = self._controller.baseline
        pinned = None
        if isinstance(baseline, StoredRun) and (options.baseline or "").startswith("latest"):
            pinned = ":".join(filter(None, [baseline.run.id, baseline.system]))
        command = printable(resume_command(self._config, run.id, pinned))
        if run.info.status is Status.INCOMPLETE:
            yield f"what finished is stored; to go on: {command}", "yellow"
        elif run.info.status is not Status.STOPPED_EARLY and (waiting := unfinished(run)):
            yield f"to judge {count(waiting, 'stored answer')} again: {command}", "yellow"
        if options.settings.shard:
            yield f"a shard decides nothing; next: oloproof export {run.id} --output DIR", None
            yield "  then, with every shard: oloproof merge DIR..., and oloproof gate", None
        if store := self._config.option.oloproof_store:
            yield f"give oloproof's commands --store {printable(shlex.quote(store))}", None
        for name, path in options.reports.items():
            yield f"{name} report: {printable(str(path))}", None
        waited = sum(tally.seconds for tally in self._controller.tallies)
        is_slow = len(run.trials) > 1 and waited >= max(SLOW, len(run.trials) * SLOW / 1000)
        if options.settings.concurrency == 1 and is_slow:
            hint = "--oloproof-concurrency=16 would play 16 at once"
            yield f"hint: the conversations took {waited:.0f} s, one at a time; {hint}", None
