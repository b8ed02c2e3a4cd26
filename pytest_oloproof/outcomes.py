"""How a conversation shows as a test: failed by pytest's rules, or measured for the gate."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn

import attrs
import pytest

from oloproof.engine.job import Job
from oloproof.engine.stop import Stop
from oloproof.model.case import Judgment, Trial
from oloproof.model.errors import describe
from oloproof.model.redaction import redactor
from oloproof.model.secrets import mask_keys
from oloproof.reports.transcript import transcript
from oloproof.reports.wording import printable, trouble
from pytest_oloproof import _compat
from pytest_oloproof.collect import JOB
from pytest_oloproof.options import Options

FAILING = "failing"
MISSING = "missing"
ACCOUNTED = "accounted"
"""A failed test that the stored trial explains, and so no ordinary failure in its own right."""


def kind_of(report: object) -> str | None:
    return getattr(report, "oloproof", None)


class Outcomes:
    def __init__(self, options: Options, stop: Stop) -> None:
        self.strict: set[tuple[str, str]] = set()
        """The suites and systems whose failed asserts are ordinary failures under a policy."""
        self._measuring = options.measuring
        self._stop = stop
        self._redact = redactor(options.settings.redact)
        self._kind: str | None = None
        """Of the phase that has just run."""
        self._in_body: pytest.Item | None = None
        self._subtest_error: BaseException | None = None
        self._last_body: Job | None = None
        self._skipped: Job | None = None
        self._reporting: str | None = None
        """The id of the item of ours whose reports are being made."""

    def _details(self, job: Job) -> str:
        assert job.trial is not None
        whole = transcript(job.plan.suite, job.case, job.trial)
        return f"{self._trouble(job)}\n\n{whole}"

    def _trouble(self, job: Job) -> str:
        """The text is masked before it is cut short, since half a key would not be recognised."""
        assert job.trial is not None
        return printable(trouble(_with_masked_errors(job.trial, self._mask)))

    def _mask(self, text: str) -> str:
        return self._redact(mask_keys(text))

    def raise_missing(self, item: pytest.Item, job: Job) -> NoReturn:
        if isinstance(job.exception, pytest.skip.Exception):
            raise job.exception
        self._kind = MISSING if self._measuring else ACCOUNTED
        if isinstance(job.exception, Exception) and item.config.option.usepdb:
            raise job.exception
        raise pytest.fail.Exception(self._details(job), pytrace=False) from None

    @contextlib.contextmanager
    def watching_subtests(self, item: pytest.Item) -> Iterator[None]:
        """A failed subtest does not raise, but is reported while the body is still running."""
        self._in_body = item
        self._subtest_error = None
        try:
            yield
        finally:
            self._in_body = None

    def has_earlier_verdict(self, job: Job) -> bool:
        """Whether the body's verdict was given before this session."""
        return job is not self._last_body and _stored_verdict(job) is not None

    def _is_measured(self, job: Job) -> bool:
        return self._measuring and (job.plan.suite.name, job.system) not in self.strict

    def after_body(self, item: pytest.Item, job: Job, error: BaseException | None) -> None:
        """Record the body's verdict, and raise if the item is to fail."""
        __tracebackhide__ = True
        if isinstance(error, pytest.skip.Exception):
            raise error
        error = error or self._subtest_error
        verdict = _stored_verdict(job)
        self._last_body = job
        if verdict is None:
            job.add([_body_verdict(item, job.plan.suite.name, error)])
        elif verdict.passed and error is not None:
            raise error
        elif not verdict.passed and error is None:  # A rerun never replaces a measurement.
            error = pytest.fail.Exception(f"at first: {verdict.error or verdict.rationale}", False)
        assert job.trial is not None
        if item.config.option.xmlpath:
            item.user_properties += [(_property(j), j.word) for j in job.trial.judgments]
        if not (job.trial.failed or job.trial.missing):
            return
        job.sink.flush()  # A kill must not lose a failure, which a resume would then play again.
        if self._is_measured(job) or (self._measuring and error is None):
            self._kind = FAILING if job.trial.failed else MISSING
            return
        self._kind = ACCOUNTED
        if error is None:
            raise pytest.fail.Exception(self._details(job), pytrace=False)
        item.add_report_section("call", "conversation", self._details(job))
        raise error

    def discard_if_skipped(self, job: Job) -> None:
        """Call this once the job is over, so that no later verdict can take a skip's place."""
        if job is self._skipped:
            job.discard("the test was skipped")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        kind = self._kind
        self._kind = None
        if (job := item.stash.get(JOB, None)) is None:
            return report
        self._reporting = item.nodeid
        if item is self._in_body and report.failed and call.excinfo is not None:
            self._subtest_error = self._subtest_error or call.excinfo.value
            kind = ACCOUNTED
            if self._is_measured(job):
                report.outcome = "skipped"
                report.wasxfail = "a rule measures this test"
        elif kind in (FAILING, MISSING):
            # The form of an expected failure, which every plugin knows not to count or rerun.
            report.outcome = "skipped"
            report.longrepr = self._details(job)
            report.wasxfail = self._trouble(job)
        elif report.skipped and not (hasattr(report, "wasxfail") or self._stop.halted):
            self._skipped = job
        if kind is not None:
            report.oloproof = kind
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        """Mask what pytest has gathered, before the terminal, JUnit or any other plugin sees it."""
        if report.nodeid != self._reporting:
            return
        report.user_properties = [
            (name, value if self._mask(str(value)) == str(value) else self._mask(str(value)))
            for name, value in report.user_properties
        ]
        report.sections = [(title, self._mask(text)) for title, text in report.sections]
        if isinstance(report.longrepr, tuple):
            report.longrepr = (*report.longrepr[:2], self._mask(report.longrepr[2]))
        elif report.longrepr and self._mask(report.longreprtext) != report.longreprtext:
            report.longrepr = self._mask(report.longreprtext)
        if hasattr(report, "wasxfail"):
            report.wasxfail = self._mask(report.wasxfail)

    @pytest.hookimpl(tryfirst=True)
    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        text = str(warning_message.message)
        if self._mask(text) != text:
            warning_message.message = self._mask(text)


def _with_masked_errors(trial: Trial, mask: Callable[[str], str]) -> Trial:
    def masked(record: Any) -> Any:
        return attrs.evolve(record, error=record.error and mask(record.error))

    judgments = tuple(map(masked, trial.judgments))
    return attrs.evolve(trial, recording=masked(trial.recording), judgments=judgments)


def _stored_verdict(job: Job) -> Judgment | None:
    judgments = job.trial.judgments if job.trial else ()
    return next((j for j in judgments if j.criterion == job.plan.suite.name), None)


def _property(judgment: Judgment) -> str:
    turn = "" if judgment.turn is None else f".turn{judgment.turn}"
    return f"oloproof.{judgment.criterion}{turn}"


def _body_verdict(item: pytest.Item, name: str, error: BaseException | None) -> Judgment:
    if error is None:
        return Judgment(criterion=name, passed=True)
    expected = isinstance(error, pytest.xfail.Exception) or _compat.expects_failure(item)
    metadata = {"outcome": "xfailed" if expected else "failed"}
    if isinstance(error, AssertionError | pytest.fail.Exception):
        return Judgment(
            criterion=name, passed=False, rationale=mask_keys(str(error)), metadata=metadata
        )
    return Judgment(criterion=name, error=describe(error), metadata=metadata)
