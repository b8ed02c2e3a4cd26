"""The cases that a rule's `where` and `by` pick out by their metadata."""

from __future__ import annotations

import collections
from collections.abc import Collection

from oloproof.gate.policy import NO_VALUE, Rule, slice_value
from oloproof.gate.values import Row
from oloproof.model.case import Case
from oloproof.model.words import suggest


def selects(rule: Rule, case: Case) -> bool:
    return all(not _values(case, key).isdisjoint(wanted) for key, wanted in rule.where.items())


def slices(rule: Rule, rows: list[Row]) -> dict[str | None, list[Row]]:
    """The rows of each slice that a rule decides on, by name. None names the whole suite."""
    if not rule.where and rule.by is None:
        return {None: rows}
    names = [f"{key}={'|'.join(values)}" for key, values in rule.where.items()]
    chosen = [row for row in rows if selects(rule, row[0])]
    if rule.by is None or not chosen:
        return {", ".join(names): chosen}
    groups: dict[str, list[Row]] = collections.defaultdict(list)
    for row in chosen:
        for value in _values(row[0], rule.by):
            groups[", ".join([*names, f"{rule.by}={value}"])].append(row)
    return {name: groups[name] for name in sorted(groups)}


def _values(case: Case, key: str) -> set[str]:
    """A row whose value is a list, such as of tags, has each value in it."""
    found = case.metadata.get(key)
    if isinstance(found, list | tuple):
        return set(map(slice_value, found)) or {NO_VALUE}
    return {slice_value(found)}


def check_slices(rule: Rule, cases: Collection[Case]) -> None:
    """Refuse what would leave a row out of its slice for the sake of a typing slip."""
    for key, wanted in rule.where.items():
        # A rule may leave out the rows with some tag, while no row has that tag.
        holders = _holders(rule, "where", key, cases, optional=NO_VALUE in wanted)
        for value in wanted:
            if value not in holders and value != NO_VALUE:
                hint = suggest(value, holders)
                raise rule.error("where", f'wants {key} "{value}", which no row has; {hint}')
        spellings = {_folded(value): value for value in wanted}
        for value, case in holders.items():
            if value not in wanted and _folded(value) in spellings:
                raise rule.error(
                    "where",
                    f'wants {key} "{spellings[_folded(value)]}", but case "{case.id}" has '
                    f'"{value}"; spell them alike, or list both',
                )
    if rule.by is not None:
        spellings = {}
        for value, case in _holders(rule, "by", rule.by, cases).items():
            if spellings.setdefault(_folded(value), value) != value:
                raise rule.error(
                    "by",
                    f'would put {rule.by} "{value}" of case "{case.id}" in another slice than '
                    f'"{spellings[_folded(value)]}"; spell them alike',
                )
    if rule.where and not any(selects(rule, case) for case in cases):
        raise rule.error("where", "matches no row")


def _holders(
    rule: Rule, place: str, key: str, cases: Collection[Case], optional: bool = False
) -> dict[str, Case]:
    """Each value of a metadata key, with the first case that has it."""
    keys: dict[str, Case] = {}
    holders: dict[str, Case] = {}
    for case in cases:
        for name in case.metadata:
            keys.setdefault(name, case)
        if key in case.metadata:
            for value in sorted(_values(case, key)):
                holders.setdefault(value, case)
    if not holders and not optional:
        raise rule.error(place, f'slices on "{key}", which no row has; {suggest(key, keys)}')
    for name, case in keys.items():
        if name != key and _folded(name) == _folded(key):
            raise rule.error(
                place, f'slices on "{key}", but case "{case.id}" has "{name}"; spell them alike'
            )
    return holders


def _folded(text: str) -> str:
    return str(text).strip().casefold()
