"""How a conversation shows as a test: failed by pytest's rules, or measured for the gate."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from oloproof.engine.job import Job
from oloproof.model.case import Judgment
from oloproof.model.errors import describe
from oloproof.model.secrets import mask_keys
from oloproof.reports.transcript import transcript
from oloproof.reports.wording import printable, trouble
from pytest_oloproof import internals
from pytest_oloproof.options import Options
from pytest_oloproof.suites import JOB

FAILING, MISSING = "failing", "missing"
ACCOUNTED = "accounted"
"""A failed test that the stored trial explains, and so no ordinary failure in its own right."""


def kind_of(report: object) -> str | None:
    return getattr(report, "oloproof", None)


def _details(job: Job) -> str:
    assert job.trial is not None
    return f"{printable(trouble(job.trial))}\n\n{transcript(job.plan.suite, job.case, job.trial)}"


class Outcomes:
    def __init__(self, options: Options) -> None:
        self.strict: set[tuple[str, str]] = set()
        """The suites and systems whose failed asserts are ordinary failures under a policy."""
        self.stopping = False
        self._measuring = options.measuring
        self._kind: str | None = None
        """Of the phase that has just run."""

    def raise_missing(self, item: pytest.Item, job: Job) -> NoReturn:
        error = job.play.exception if job.play else None
        if isinstance(error, pytest.skip.Exception):
            raise error
        self._kind = MISSING if self._measuring else ACCOUNTED
        if isinstance(error, Exception) and item.config.option.usepdb:
            raise error
        raise pytest.fail.Exception(_details(job), pytrace=False) from None

    def after_body(self, item: pytest.Item, job: Job, error: BaseException | None) -> None:
        """Record the body's verdict, and raise if the item is to fail."""
        __tracebackhide__ = True
        if isinstance(error, pytest.skip.Exception):
            raise error
        assert job.trial is not None
        name = job.plan.suite.name
        verdict = next((j for j in job.trial.judgments if j.criterion == name), None)
        if verdict is None:
            job.add([verdict := _body_verdict(item, name, error)])
        elif verdict.passed and error is not None:
            raise error
        elif not verdict.passed and error is None:  # A rerun never replaces a measurement.
            error = pytest.fail.Exception(f"at first: {verdict.error or verdict.rationale}", False)
        if item.config.option.xmlpath:
            item.user_properties += [
                (f"oloproof.{j.criterion}" + f".turn{j.turn}" * (j.turn is not None), j.word)
                for j in job.trial.judgments
            ]
        if not (job.trial.failed or job.trial.missing):
            return
        if self._measuring and (error is None or (name, job.system) not in self.strict):
            self._kind = FAILING if job.trial.failed else MISSING
            return
        self._kind = ACCOUNTED
        if error is None:
            raise pytest.fail.Exception(_details(job), pytrace=False)
        item.add_report_section("call", "conversation", _details(job))
        raise error

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        kind, self._kind = self._kind, None
        if (job := item.stash.get(JOB, None)) is None or job.trial is None:
            return report
        if kind in (FAILING, MISSING):
            # The form of an expected failure, which every plugin knows not to count or rerun.
            report.outcome, report.longrepr = "skipped", _details(job)
            report.wasxfail = printable(trouble(job.trial))
        elif report.skipped and not (hasattr(report, "wasxfail") or self.stopping):
            job.discard("the test was skipped")
        if kind is not None:
            report.oloproof = kind
        return report


def _body_verdict(item: pytest.Item, name: str, error: BaseException | None) -> Judgment:
    if error is None:
        return Judgment(criterion=name, passed=True)
    expected = isinstance(error, pytest.xfail.Exception) or internals.expects_failure(item)
    metadata = {"outcome": "xfailed" if expected else "failed"}
    if isinstance(error, AssertionError | pytest.fail.Exception):
        return Judgment(
            criterion=name, passed=False, rationale=mask_keys(str(error)), metadata=metadata
        )
    return Judgment(criterion=name, error=describe(error), metadata=metadata)
