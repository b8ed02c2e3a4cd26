"""What a session prints and writes at its end: the summary, the reports, and JUnit's rules."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from typing import Any, Literal

import attrs
import pytest

from oloproof.engine.resume import unfinished
from oloproof.model.case import Trial
from oloproof.model.result import Gate, Result, State
from oloproof.model.run import Run, Status
from oloproof.model.words import count
from oloproof.reports import terminal, wording
from oloproof.reports.files import write_report
from oloproof.reports.wording import printable
from oloproof.store.project import StoredRun
from pytest_oloproof import _compat
from pytest_oloproof.options import Options, resume_command

_JUnitCase = tuple[str, Literal["passed", "failed", "skipped"], list[terminal.Line]]
"""Its name, its outcome and what it says."""

_AROUND = 3
"""The lines that stand around the summary: its heading, pytest's count and the gate's line."""
SLOW = 3.0
"""Seconds of conversation from which a serial run is told about concurrency."""


def write_line(config: pytest.Config, line: terminal.Line) -> None:
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        text, style = line
        reporter.write_line(text, **({style: True} if style else {}))
        reporter.flush()


@attrs.frozen
class Summary:
    """The section that a session ends with: its result, and what to do next."""

    options: Options
    run: Run
    baseline: StoredRun | str | None
    waited: float

    def lines(self, result: Result) -> list[terminal.Line]:
        next_steps = list(self._next_steps())
        room = None
        if self.options.config.get_verbosity() <= 0:
            room = terminal.SCREEN - _AROUND - len(next_steps)
        return [*terminal.summary(result, self._rerun, room), *next_steps]

    def _rerun(self, trial: Trial) -> str:
        config = self.options.config
        path, separator, rest = (trial.node_id or "").partition("::")
        path = os.path.relpath(config.rootpath / path, self.options.here)
        options = [
            f"--oloproof-{name}={value}"
            for name in ("repeats", "judge", "timeout")
            if (value := getattr(config.option, f"oloproof_{name}"))
        ]
        return shlex.join(["pytest", path + separator + rest, *options, *self._same_replies(trial)])

    def _same_replies(self, trial: Trial) -> list[str]:
        """The options that give a trial its model's replies again, where a run has them."""
        info = self.run.info
        if trial.reuse and trial.reuse.untouched:
            baseline = self._pinned_baseline() or self.options.baseline
        elif trial.tape and trial.tape.calls and not (info.reuses or info.stopping):
            baseline = info.id
        else:
            return []
        store = self.options.config.option.oloproof_store
        elsewhere = [f"--oloproof-store={store}"] if store else []
        return [f"--oloproof-baseline={baseline}", "--oloproof-offline", *elsewhere]

    def _pinned_baseline(self) -> str | None:
        """What `latest` meant as the baseline when the run began."""
        baseline = self.baseline
        if isinstance(baseline, StoredRun) and (self.options.baseline or "").startswith("latest"):
            return ":".join(filter(None, [baseline.run.id, baseline.system]))
        return None

    def _next_steps(self) -> Iterator[terminal.Line]:
        options = self.options
        run = self.run
        command = printable(resume_command(options.config, run.id, self._pinned_baseline()))
        if run.info.status is Status.INCOMPLETE:
            yield f"what finished is stored; to go on: {command}", "yellow"
        elif run.info.status is not Status.STOPPED_EARLY and (waiting := unfinished(run)):
            yield f"to judge {count(waiting, 'stored answer')} again: {command}", "yellow"
        if options.settings.shard:
            yield f"a shard decides nothing; next: oloproof export {run.id} --output DIR", None
            yield "  then, with every shard: oloproof merge DIR..., and oloproof gate", None
        if store := options.config.option.oloproof_store:
            yield f"give oloproof's commands --store {printable(shlex.quote(store))}", None
        for name, path in options.reports.items():
            yield f"{name} report: {printable(str(path))}", None
        is_slow = len(run.trials) > 1 and self.waited >= max(SLOW, len(run.trials) * SLOW / 1000)
        if options.settings.concurrency == 1 and is_slow:
            hint = "--oloproof-concurrency=16 would play 16 at once"
            yield f"hint: the conversations took {self.waited:.0f} s, one at a time; {hint}", None


def publish(options: Options, result: Result) -> None:
    """Write the reports of a result that is masked, and whose gate is final."""
    _add_to_junit(options.config, result)
    for kind, path in options.reports.items():
        write_report(result, kind, path)


def _add_to_junit(config: pytest.Config, result: Result) -> None:
    """Hand the gate to pytest's own JUnit writer, as test cases that no other plugin sees."""
    if result.gate is None or (log := _compat.junit_logger(config)) is None:
        return
    for name, outcome, lines in *_rule_cases(result), *_account_cases(result, result.gate):
        node_id = f"oloproof.rules::{printable(name).replace('::', ':')}"
        place = ("", 0, name)
        text = printable("\n".join(line.strip() for line, _ in lines))
        details: Any = {"failed": text, "skipped": ("policy", 0, text)}.get(outcome)
        log(pytest.TestReport(node_id, place, {}, outcome, details, "call"))
        log(pytest.TestReport(node_id, place, {}, "passed", None, "teardown"))


def _rule_cases(result: Result) -> Iterator[_JUnitCase]:
    """One for each rule and metric, whatever its systems and slices."""
    for rule_id in dict.fromkeys(decision.rule_id for decision in result.decisions):
        own = [decision for decision in result.decisions if decision.rule_id == rule_id]
        metrics = dict.fromkeys(decision.metric for decision in own)
        for metric in metrics:
            name = f"{rule_id} [{metric}]" if len(metrics) > 1 else rule_id
            unmet = [d for d in own if d.metric == metric and d.state is not State.PASS]
            lines = [line for d in unmet for line in terminal.decision_lines(d, result)]
            if any(decision.blocks for decision in unmet):
                yield name, "failed", lines
            else:
                yield name, "skipped" if unmet else "passed", lines


def _account_cases(result: Result, gate: Gate) -> Iterator[_JUnitCase]:
    """One for each fact about an unmeasured check, and one named `gate` for what else blocks."""
    others: dict[str, list[terminal.Line]] = {why: [(why, None)] for why in gate.blockers}
    for fact in wording.unmeasured(result):
        lines = list(terminal.fact_lines(fact))
        if wording.blocks(fact) and fact.metric is None:
            others[fact.explanation] = lines
            continue
        others.pop(fact.explanation, None)
        place = wording.place(fact.suite or "default", fact.system or "default")
        name = " ".join(filter(None, [fact.kind, fact.metric, place and f"[{place}]"]))
        yield name, "failed" if wording.blocks(fact) else "skipped", lines
    if others:
        yield "gate", "failed", [line for lines in others.values() for line in lines]
    if gate.not_gated:
        yield "not gated", "skipped", [(f"not gated: {', '.join(gate.not_gated)}", None)]
