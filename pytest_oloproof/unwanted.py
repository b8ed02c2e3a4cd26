"""Pass over the items that early stopping or a cap has made unwanted."""

from __future__ import annotations

import pytest

from pytest_oloproof import _compat
from pytest_oloproof.collect import JOB
from pytest_oloproof.replay import report_teardown
from pytest_oloproof.runtest import Runner


class PassOver:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> object:
        runner = self._runner
        job = item.stash.get(JOB, None)
        if job is None or runner.schedule.stop.halted:
            return None
        if _compat.will_not_run(item) or runner.admit(job):
            return None
        runner.schedule.drop(job)
        item.config.hook.pytest_deselected(items=[item])
        runner.lookahead.leave(nextitem)
        # The item before this one left up the wider fixtures that this one would have used.
        if nextitem is None or nextitem.parent is not item.parent:
            call = _compat.tear_down_to(item, nextitem)
            if call.excinfo is not None:
                report_teardown(item, call)
        return True
