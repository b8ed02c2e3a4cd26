"""The end of a session: decide the run, set the exit status, and say what to do next."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator

import attrs
import pytest

from oloproof.engine.ledger import unfinished
from oloproof.engine.results import result_of
from oloproof.model.case import Trial
from oloproof.model.errors import OloproofError
from oloproof.model.result import Action, Result, worst_exit
from oloproof.model.run import Run, Status
from oloproof.model.words import count
from oloproof.reports import terminal
from oloproof.reports.wording import printable
from oloproof.store.project import StoredRun
from pytest_oloproof.controller import Controller
from pytest_oloproof.extensions import call_hook
from pytest_oloproof.options import Options, resume_command
from pytest_oloproof.outputs import write_outputs

SLOW = 3.0
"""Seconds of conversation from which a serial run is told about concurrency."""


class Closing:
    def __init__(self, config: pytest.Config, options: Options, controller: Controller) -> None:
        self._config, self._options, self._controller = config, options, controller
        self._run: Run | None = None
        self._result: Result | None = None

    def decide(self, session: pytest.Session) -> None:
        config, controller = self._config, self._controller
        run = self._run = controller.finish(session)
        if run is None or session.exitstatus == pytest.ExitCode.INTERNAL_ERROR:
            return
        if controller.earlier:  # Items that had their result already were deselected.
            if session.exitstatus == 5 and run.info.status is Status.COMPLETE:
                session.exitstatus = 0
            troubled = any(trial.failed or trial.missing for trial in run.trials)
            if run.info.ordinary_failures or (troubled and not self._options.measuring):
                session.exitstatus = session.exitstatus or 1
        policy = None if self._options.shard else controller.policy
        try:
            self._result = result_of(
                self._options.project,
                StoredRun(run),
                policy,
                controller.baseline,
                stopped=controller.stopped,
            )
            for hook in reversed(config.hook.pytest_oloproof_result.get_hookimpls()):
                call_hook(config, "pytest_oloproof_result", hook, result=self.settle(session))
        except OloproofError as error:
            controller.stop(error)
        try:
            if result := self.settle(session):
                write_outputs(config, self._options.reports, result)
        except OloproofError as error:
            controller.stop(error)

    def settle(self, session: pytest.Session) -> Result | None:
        """Make the exit status and the gate agree, on the worse of the two."""
        status, problem = int(session.exitstatus), self._controller.problem
        if status == pytest.ExitCode.INTERNAL_ERROR and self._result is None:
            return None
        gate = self._result.gate if self._result else None
        stop = problem.exit_code if problem else 2 if self._run and self._controller.stopped else 0
        code = (
            status
            if status == 5 and not stop
            else worst_exit([status, stop, gate.exit_code if gate else 0])
        )
        if self._result and gate and code != gate.exit_code:
            why = problem.message if problem else f"pytest exited with {code}"
            blockers = (
                gate.blockers if any(why in b for b in gate.blockers) else (*gate.blockers, why)
            )
            gate = attrs.evolve(
                gate, release_action=Action.BLOCK, exit_code=code, blockers=blockers
            )
            self._result = attrs.evolve(self._result, gate=gate)
        if code != status:
            session.exitstatus = code
        return self._result

    def summary(self) -> None:
        if (
            self._result
            and self._run
            and (reporter := self._config.pluginmanager.get_plugin("terminalreporter"))
        ):
            reporter.write_sep("=", "oloproof")
            for line in [
                *terminal.summary(self._result, self._rerun),
                *self._next_steps(self._run),
            ]:
                self._write(line)

    def last_line(self, session: pytest.Session) -> None:
        controller, result = self._controller, self._result
        if result and result.gate:
            self._write(terminal.gate_line(result.gate))
        elif controller.problem:
            self._write((f"oloproof: {printable(controller.problem.message)}", "red"))
        elif controller.policy and controller.manifest and controller.manifest.collection_failed:
            code = int(session.exitstatus)
            self._write(
                (f"oloproof gate: BLOCK (exit {code}): a test file could not be collected", "red")
            )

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
        options, baseline, pinned = self._options, self._controller.baseline, None
        if isinstance(baseline, StoredRun) and (options.baseline or "").startswith("latest"):
            pinned = ":".join(filter(None, [baseline.run.id, baseline.system]))
        command = printable(resume_command(self._config, run.id, pinned))
        if run.info.status is Status.INCOMPLETE:
            yield f"what finished is stored; to go on: {command}", "yellow"
        elif waiting := unfinished(run):
            yield f"to judge {count(waiting, 'stored answer')} again: {command}", "yellow"
        if options.shard:
            yield f"a shard decides nothing; next: oloproof export {run.id} --output DIR", None
            yield "  then, with every shard: oloproof merge DIR..., and oloproof gate", None
        for name, path in options.reports.items():
            yield f"{name} report: {printable(str(path))}", None
        waited = sum(tally.seconds for tally in self._controller.tallies)
        if (
            options.concurrency == 1
            and len(run.trials) > 1
            and waited >= max(SLOW, len(run.trials) * SLOW / 1000)
        ):
            hint = "--oloproof-concurrency=16 would play 16 at once"
            yield f"hint: the conversations took {waited:.0f} s, one at a time; {hint}", None
