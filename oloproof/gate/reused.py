"""What a run that reused its baseline's replies can decide, and what it saved.

A reused reply is a true sample of the model for its request, so each trial is a fair pair with the
one whose replies it took. The model was not sampled anew, though, so the run says nothing new
about a level, and a change that was fitted to the baseline's failures gets a second draw on those.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from oloproof.gate.policy import Rule
from oloproof.metrics.values import Series
from oloproof.model.calls import Reuse, Savings
from oloproof.model.run import Arm, RunInfo
from oloproof.model.words import count

_MOST_PLACES = 4
_UNSEEN = "Calls through boto3, aiohttp or gRPC, or from another process, are not seen."


def is_timed(series: Series) -> bool:
    """Whether a metric is about latency, which a reused turn does not have."""
    return series.spec.type_name == "max_latency"


def check_rule(rule: Rule, series: Series) -> None:
    """Refuse a rule that needs the model to be sampled anew."""
    if rule.kind in ("min", "max", "superiority"):
        raise rule.error(
            "kind" if rule.compares else rule.kind,
            f"has {rule.kind}, which reused replies cannot show, since the model is not sampled "
            "anew; use non_inferiority, max_regressions or max_failures here, or run it live",
        )
    if rule.compares and is_timed(series):
        raise rule.error(
            "kind",
            "compares latency, which reused replies do not have; count it with max_failures or "
            "max_regressions here, or run it live",
        )


def _reuses(arms: Sequence[Arm], *, with_replays: bool = False) -> list[Reuse]:
    trials = [trial for arm in arms for trial in arm.trials.values()]
    if with_replays:
        trials += [replay.trial for arm in arms for replay in arm.replays]
    return [trial.reuse for trial in trials if trial.reuse]


def savings(info: RunInfo, arms: Sequence[Arm]) -> Savings | None:
    """None for a run that reuses nothing."""
    if info.reuses is None:
        return None
    played = _reuses(arms, with_replays=True)
    return Savings(
        reused_calls=sum(one.reused_calls for one in played),
        live_calls=sum(one.live_calls for one in played) + info.usage.stray_calls,
        untouched=sum(one.untouched for one in _reuses(arms)),
    )


def notes(info: RunInfo, arms: Sequence[Arm]) -> Iterator[str]:
    """What the run recorded or saved, and where its requests first differed."""
    if saved := savings(info, arms):
        yield from _on_reuse(saved, _reuses(arms))
    elif info.has_tapes:
        yield from _on_recording(arms)
    if strays := info.usage.stray_calls:
        yield (
            f"{count(strays, 'model call')} belonged to no conversation and went live. To have a "
            "thread's calls reused, start it with contextvars.copy_context().run."
        )


def _on_reuse(saved: Savings, planned: list[Reuse]) -> Iterator[str]:
    calls = saved.reused_calls + saved.live_calls
    share = f" ({100 * saved.reused_calls // calls}%)" if calls else ""
    yield (
        f"Reused {saved.reused_calls:,} of {count(calls, 'model call')}{share}; "
        f"{saved.untouched:,} of {count(len(planned), 'conversation')} untouched."
    )
    if places := _grouped([one.first_difference for one in planned]):
        yield f"Requests first differed at: {places}."
    if refused := sum(one.refused for one in planned):
        yield (
            f"Missing for want of a live call: {count(refused, 'conversation')}. Run with "
            "--oloproof-reuse and a key to decide those."
        )
    if redrawn := sum(one.was_redrawn for one in planned):
        yield (
            f"A margin counts {count(redrawn, 'pair')} as missing, since the baseline's replies "
            "there were masked. A baseline from the store, and not a bundle, keeps what redact: "
            "names."
        )
    if unseen := sum(not (one.reused_calls or one.first_difference) for one in planned):
        yield f"No model call was seen in {count(unseen, 'conversation')}. {_UNSEEN}"


def _on_recording(arms: Sequence[Arm]) -> Iterator[str]:
    tapes = [trial.tape for arm in arms for trial in arm.trials.values() if trial.tape]
    calls = sum(len(tape.calls) for tape in tapes)
    yield f"Recorded {count(calls, 'model call')} in {count(len(tapes), 'conversation')}."
    if causes := _grouped([tape.unusable for tape in tapes if tape.saw_application]):
        yield f"These will be played live, for: {causes}."
    if unseen := sum(not (tape.saw_application or tape.unusable) for tape in tapes):
        yield f"No model call was seen in {count(unseen, 'conversation')}. {_UNSEEN}"


def _grouped(places: Sequence[str | None]) -> str:
    """Such as "the result of `refund`, 12 conversations", for the most common places."""
    counted = collections.Counter(filter(None, places))
    ranked = sorted(counted.items(), key=lambda pair: (-pair[1], pair[0]))
    if rest := sum(times for _, times in ranked[_MOST_PLACES:]):
        ranked[_MOST_PLACES:] = [("other places", rest)]
    return "; ".join(f"{place}, {count(times, 'conversation')}" for place, times in ranked)
