"""The work before and after the planned trials, which needs the evaluators or the application.

One playing process does it, on the main thread, from a briefing by the process that decides.
"""

from __future__ import annotations

import contextlib

from oloproof.engine import rejudging, replays
from oloproof.engine.schedule import Halted
from oloproof.engine.work import Work


def before_the_plan(work: Work) -> None:
    with contextlib.suppress(Halted):
        briefing = work.keeper.briefing()
        replays.check_versions(work, briefing)
        rejudging.measure_judges(work, briefing)
        rejudging.reevaluate_baseline(work, briefing)


def after_the_plan(work: Work) -> None:
    """Each step is briefed anew, since it builds on the one before."""
    with contextlib.suppress(Halted):
        if any(plan.pairwise for plan in work.plans.values()):
            rejudging.compare_pairs(work, work.keeper.briefing())
        if work.terms.most_replays:
            replays.confirm(work, work.keeper.briefing())
        if work.terms.settings.shrink and not work.schedule.stop.halted:
            replays.shrink_failures(work, work.keeper.briefing())
