"""The values of a comparison: candidate minus baseline, or a pairwise judge's preference."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence

from oloproof.metrics.values import (
    IN_BASELINE,
    NOT_RUN,
    REMOVED,
    Absent,
    Cell,
    Row,
    Series,
    Unknown,
    by_case,
    cell_of,
    trial_key,
    unit_of,
)
from oloproof.model.case import Case, Judgment, Recording, TrialKey
from oloproof.model.result import Preferences
from oloproof.model.run import Arm, Preference

_EDITED = "its input was edited since the baseline"
ORDER_MATTERED = "the judge's choice changed with the order of the two"


def paired(candidate: list[Row], baseline: list[Row], series: Series, by_trial: bool) -> list[Row]:
    """Candidate minus baseline, for each of the baseline's cases.

    Trial j pairs with trial j. Where the baseline has more trials, each of the candidate's is
    set against their mean, unless `by_trial` needs every pair to be independent of the others.
    """
    low, high = series.value_range
    width = high - low
    if len(candidate) == len(baseline) and all(map(_same_trial, candidate, baseline)):
        return [_pair(new, old, width) for new, old in zip(candidate, baseline, strict=True)]
    mine = by_case(candidate)
    lacking = Unknown(-width, width, REMOVED)
    lost = lacking_trials((case for case, _ in candidate), (case for case, _ in baseline))
    pairs: list[Row] = []
    for case_id, olds in by_case(baseline).items():
        news = mine.get(case_id, [])
        case, cells = (news or olds)[0]
        news = news + [(case, (lacking,) * len(cells))] * lost[case_id]
        if len(olds) > len(news) and not by_trial and case.input == olds[0][0].input:
            columns = list(_by_turn([cells for _, cells in olds]))
            pairs += [(case, _less_means(cells, columns, width)) for case, cells in news]
        else:
            pairs += [_pair(new, old, width) for new, old in zip(news, olds, strict=False)]
    return pairs


def _same_trial(new: Row, old: Row) -> bool:
    return new[0].id == old[0].id and new[0].repeat == old[0].repeat


def _pair(new: Row, old: Row, width: float) -> Row:
    if new[0].input != old[0].input:
        # The two systems were asked different things, so neither value says anything of the other.
        edited = Unknown(-width, width, _EDITED)
        return new[0], tuple(x if x is Absent.NOT_REACHED else edited for x in new[1])
    return new[0], tuple([_less(one, other, width) for one, other in _by_turn([new[1], old[1]])])


def lacking_trials(candidate: Iterable[Case], baseline: Iterable[Case]) -> collections.Counter[str]:
    """For each of the baseline's cases, how many trials the candidate should have and does not.

    It may be repeated less than the baseline. But a case with fewer trials than the others has
    lost rows, and dropping a trial that failed must not help.
    """
    news = collections.Counter(case.id for case in candidate)
    olds = collections.Counter(case.id for case in baseline)
    shares = [min(news[key] / trials, 1.0) for key, trials in olds.items() if key in news]
    usual = max(statistics.multimode(shares), default=1.0)
    due = {key: max(round(trials * usual), 1) for key, trials in olds.items()}
    return collections.Counter(due) - news


def _by_turn(trials: Sequence[Sequence[Cell]]) -> Iterator[tuple[Cell, ...]]:
    return itertools.zip_longest(*trials, fillvalue=Absent.UNPLAYED)


def _less(new: Cell, old: Cell, width: float) -> Cell:
    if isinstance(new, float) and isinstance(old, float):
        return new - old
    if new is Absent.NOT_REACHED:
        return new
    if isinstance(new, Absent) and isinstance(old, Absent):
        return Absent.UNPLAYED if new is old is Absent.UNPLAYED else Absent.EXCLUDED
    if isinstance(new, Unknown):
        return Unknown(-width, width, new.cause)
    if isinstance(old, Unknown):
        return Unknown(-width, width, IN_BASELINE + old.cause)
    return Unknown(-width, width, "only one side has a value")


def _less_means(
    cells: tuple[Cell, ...], columns: list[tuple[Cell, ...]], width: float
) -> tuple[Cell, ...]:
    """One trial less the baseline's mean. `columns` has the baseline's trials for each turn."""
    differences = []
    for index in range(max(len(cells), len(columns))):
        new = cells[index] if index < len(cells) else Absent.UNPLAYED
        olds = columns[index] if index < len(columns) else (Absent.UNPLAYED,)
        least, most, size = unit_of(olds)
        gap = next((old for old in olds if isinstance(old, Unknown)), None)
        if gap is None:
            differences.append(_less(new, least / size if size else olds[0], width))
        elif isinstance(new, float):
            cause = IN_BASELINE + gap.cause
            differences.append(Unknown(new - most / size, new - least / size, cause))
        else:
            differences.append(_less(new, gap, width))
    return tuple(differences)


def preferred(
    arm: Arm, baseline: Arm, series: Series, not_reached: Collection[TrialKey] = ()
) -> list[Row]:
    """A pairwise judge's value for each trial that both systems were to have."""
    verdicts = _verdicts(arm, baseline, series)
    planned = {case.key: case for case in arm.suite.cases}
    lost = lacking_trials(arm.suite.cases, baseline.suite.cases)
    rows: list[Row] = []
    for case in baseline.suite.cases:
        cell: Cell
        if case.key not in planned:
            if not lost[case.id]:
                continue
            lost[case.id] -= 1
            cell = Unknown(*series.value_range, REMOVED)
        elif trial_key(arm, case) in not_reached:
            cell = Absent.NOT_REACHED
        elif planned[case.key].input != case.input:
            cell = Unknown(*series.value_range, _EDITED)
        elif case.key in verdicts:
            cell = _preference(series, verdicts[case.key])
        else:
            cell = Unknown(*series.value_range, _why_unjudged(arm, baseline, case))
        rows.append((planned.get(case.key, case), (cell,)))
    return rows


def _preference(series: Series, judgment: Judgment) -> Cell:
    """Two orders that disagree are no tie. The value is missing, and lies between the two."""
    if not judgment.metadata.get("order_mattered"):
        return cell_of(series, judgment, "was not evaluated")
    orders = judgment.metadata.get("orders", series.value_range)
    return Unknown(float(min(orders)), float(max(orders)), ORDER_MATTERED)


def preferences(rows: list[Row]) -> Preferences:
    values = [cells[0] for _, cells in rows]
    return Preferences(
        wins=values.count(1.0),
        ties=values.count(0.0),
        losses=values.count(-1.0),
        order_mattered=sum(isinstance(x, Unknown) and x.cause == ORDER_MATTERED for x in values),
    )


def current_preferences(arm: Arm, baseline: Arm | None) -> tuple[Preference, ...]:
    """The verdicts against this baseline. One against any other says nothing about it."""
    current = []
    for preference in arm.preferences:
        new = arm.trials.get(preference.key[2:])
        old = baseline.trials.get(preference.key[2:]) if baseline else None
        if new is None or old is None or new.recording.error is not None:
            continue
        if _said(old.recording) == _said(preference.against):
            current.append(preference)
    return tuple(current)


def _verdicts(arm: Arm, baseline: Arm, series: Series) -> dict[tuple[str, int], Judgment]:
    return {
        preference.key[2:]: preference.judgment
        for preference in current_preferences(arm, baseline)
        if preference.judgment.criterion == series.spec.criterion
    }


def _said(recording: Recording) -> object:
    """A recording without its timings and usage, which no judge reads."""
    conversation = recording.conversation
    if conversation is None:
        return recording.error, recording.output
    turns = [(t.asked, t.answer, t.tool_calls, t.retrieval) for t in conversation.turns]
    return recording.error, conversation.history, turns


def _why_unjudged(arm: Arm, baseline: Arm, case: Case) -> str:
    for side, prefix in (arm, ""), (baseline, IN_BASELINE):
        trial = side.trials.get(case.key)
        if trial is None:
            return prefix + NOT_RUN
        if trial.recording.error is not None:
            return prefix + trial.recording.error
    return "the pair was not judged; run again with this baseline"
