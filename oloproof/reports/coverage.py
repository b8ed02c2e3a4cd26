"""What a run covered and what its checks would miss, in the same words for every report."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator

from oloproof.model.diagnosis import Coverage, Mutated, Mutation
from oloproof.model.result import Result
from oloproof.model.words import count, some
from oloproof.reports.wording import one_line

COLUMNS = ("in", "fault", "unnoticed", "a check that would catch it")
"""The heading of the table of what went unnoticed."""

_REMEDIES = {
    "blank_answer": 'Contains(criterion="says_it", expected_field="says")',
    "other_answer": 'Contains(criterion="says_it", expected_field="says")',
    "changed_number": 'NumberMatch(expected_field="number", pick="any")',
    "repeated_call": "NoToolLoop(max_repeats=1)",
    "failed_call": "NoToolError()",
}
_OUT_OF_REACH = frozenset(
    {
        *("tool_not_called", "no_tool_loop", "never_says", "end_state"),
        *("max_latency", "max_tokens", "max_cost"),
    }
)
"""The types of check that look for what no way of spoiling brings about."""


def headline(coverage: Coverage) -> str:
    """The share of the tools that were called, or why there is none."""
    if coverage.undescribed:
        suites = [name for name in coverage.undescribed if name != "default"]
        where = f" in {some(suites)}" if suites else ""
        return f"the assistant's tools are not known{where}, so there is no share"
    if coverage.share is None:
        return "the assistant has no tools, so there is no share"
    called = len(coverage.by_tool) - len(coverage.never_called)
    return f"{called} of {count(len(coverage.by_tool), 'tool')} called ({coverage.share:.0%})"


def gaps(coverage: Coverage) -> Iterator[str]:
    """Each thing that the suite leaves untested, with what to do about it."""
    if coverage.undescribed:
        yield (
            "to tell us the tools, give the session a describe_assistant() that returns "
            '{"tools": [...]}, use a ready session, or keep "tools" in the log'
        )
    if names := coverage.never_called:
        yield f"no case reaches: {some(names, 12)}"
    if names := coverage.unchecked:
        yield f"no check names: {some(names, 12)}; ToolCalled or ToolsMatch would"
    if names := [tool.name for tool in coverage.by_tool if tool.case_ids and not tool.errors]:
        yield f'never seen to fail: {some(names, 12)}; a row\'s "mocks" can make a tool fail'
    if coverage.strangers:
        yield f"called, but not among the assistant's tools: {some(coverage.strangers, 12)}"


def tool_table(coverage: Coverage) -> Iterator[list[str]]:
    yield ["tool", "cases", "errors", "named by a check", "called in"]
    for tool in coverage.by_tool:
        counts = f"{len(tool.case_ids):,}", f"{tool.errors:,}"
        yield [tool.name, *counts, "yes" if tool.checked else "no", some(tool.case_ids, 3)]


def source_table(coverage: Coverage) -> Iterator[list[str]]:
    yield ["source", "cases", "played", "failed", "quote"]
    for one in coverage.by_source:
        counts = f"{len(one.case_ids):,}", f"{one.played:,}", f"{one.failed:,}"
        yield [one.source, *counts, one_line(one.quote)]


def mutation_headline(mutated: Mutated) -> str:
    if not mutated.conversations:
        return "no conversation passed every check, so there was none to spoil"
    tried = sum(mutation.tried for mutation in mutated.mutations)
    caught = sum(mutation.caught for mutation in mutated.mutations)
    passed = count(mutated.conversations, "passing conversation")
    return f"the checks noticed {caught:,} of {tried:,} faults put into {passed}"


def unnoticed(mutated: Mutated) -> list[Mutation]:
    """The ways of spoiling that got past the checks: those of the answers, and then by tool."""
    found = (mutation for mutation in mutated.mutations if mutation.caught < mutation.tried)
    return sorted(found, key=lambda mutation: mutation.tool or "")


def mutation_row(mutation: Mutation) -> list[str]:
    """The cells under `COLUMNS`."""
    where = "answers" if mutation.tool is None else f"{mutation.tool}()"
    missed = f"{mutation.tried - mutation.caught:,} of {mutation.tried:,}"
    return [where, mutation.kind, missed, remedy(mutation)]


def remedy(mutation: Mutation) -> str:
    """A check that would catch it, as it is typed. Its expected values come from the rows."""
    if mutation.kind in _REMEDIES:
        return _REMEDIES[mutation.kind]
    name = json.dumps(mutation.tool, ensure_ascii=False)
    if mutation.kind == "dropped_call":
        return f"ToolCalled(name={name})"
    if len(mutation.arguments) > 2:
        return f"ToolsMatch(), with rows that list its {some(mutation.arguments, 4)}"
    keys = json.dumps({key: key for key in mutation.arguments}, ensure_ascii=False)
    return f"ToolCalled(name={name}, expected_arguments={keys})"


def about_checks(mutated: Mutated, result: Result) -> Iterator[str]:
    """The checks that never failed, and those that could not be applied, with the reason."""
    suite = next(arm.suite for arm in result.arms if arm.suite.name == mutated.suite)
    excused = {spec.criterion for spec in suite.evaluators if spec.type_name in _OUT_OF_REACH}
    if names := [name for name in mutated.never_failed if name not in excused]:
        yield f"never failed, on a real or a spoiled conversation: {', '.join(names)}"
    if names := [name for name in mutated.never_failed if name in excused]:
        yield f"never failed, but no fault here is of the sort that it seeks: {', '.join(names)}"
    states = [spec.criterion for spec in suite.evaluators if spec.type_name == "end_state"]
    if states and any(mutation.tool for mutation in unnoticed(mutated)):
        yield f"a spoiled call leaves the stored state as it is, so {some(states)} may notice more"
    by_reason = collections.defaultdict(list)
    for criterion, why in mutated.not_applied.items():
        by_reason[why].append(criterion)
    for why, names in by_reason.items():
        yield f"not applied: {', '.join(names)} ({why})"
    yield from mutated.notes
