"""Find the metadata value, if there is one, in which a cause is more common than by chance.

The test is Fisher's exact one (1935), one-sided, on clusters. Holm's method (1979) corrects it
over every cause, key and value of a run together. It is computed here, since importing scipy
would take longer than a small run does.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.failures import Concentration

_LEVEL = 0.025
"""The most often that a run whose failures are spread at random has any value named."""

_Cause = TypeVar("_Cause", bound=Hashable)
_Value = tuple[str, str]
"""A metadata key, and one of its values."""


def values_of(case: Case) -> set[_Value]:
    """Each item of a list is a value by itself, as with tags."""
    return {
        (key, str(item).lower() if isinstance(item, bool) else str(item))
        for key, value in case.metadata.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None and not isinstance(item, dict | list)
    }


class Population:
    """The cases that could have failed for some cause, counted by cluster and metadata value."""

    def __init__(self, cases: Iterable[Case]) -> None:
        distinct = {case.id: case for case in cases}
        self._values = {case.id: values_of(case) for case in distinct.values()}
        self._cluster = {case.id: case.cluster for case in distinct.values()}
        members = collections.defaultdict(list)
        for case_id, cluster in self._cluster.items():
            members[cluster].append(case_id)
        # Where a key varies within clusters, one case stands for each. Its digest picks it, so
        # that the choice knows nothing of what failed.
        self._delegate = {
            cluster: ids[0] if len(ids) == 1 else min(ids, key=digest)
            for cluster, ids in members.items()
        }
        self._varying = {
            key
            for case_id, cluster in self._cluster.items()
            for key, _ in self._values[case_id] ^ self._values[self._delegate[cluster]]
        }
        having = collections.Counter(
            value for case_id in self._delegate.values() for value in self._values[case_id]
        )
        self.testable = {value: n for value, n in having.items() if 1 < n < len(members)}
        """How many clusters have each value, for those that could show anything."""

    def tests(self, failing: Collection[str]) -> Iterator[tuple[float, _Value]]:
        """The p-value of each value that has more than its share of these failing cases."""
        delegates = {self._delegate[self._cluster[case_id]] for case_id in failing}
        failing_delegates = sum(case_id in failing for case_id in delegates)
        hits = collections.Counter(
            value
            for case_id in delegates
            for value in self._values[case_id]
            if value in self.testable and (case_id in failing or value[0] not in self._varying)
        )
        clusters = len(self._delegate)
        for value, both in hits.items():
            failed = failing_delegates if value[0] in self._varying else len(delegates)
            if both * clusters > failed * self.testable[value]:
                yield fisher_upper(both, failed, self.testable[value], clusters), value

    def describe(self, value: _Value, failing: Collection[str], p_value: float) -> Concentration:
        having = [case_id for case_id, values in self._values.items() if value in values]
        both = sum(case_id in failing for case_id in having)
        return Concentration(
            key=value[0],
            value=value[1],
            failing=both,
            total=len(having),
            failing_elsewhere=len(failing) - both,
            total_elsewhere=len(self._values) - len(having),
            p_value=p_value,
        )


def concentrations(
    causes: Mapping[_Cause, tuple[Population, Collection[str]]],
) -> dict[_Cause, Concentration]:
    """Each cause comes with the ids of its failing cases. Its strongest value is given, if any."""
    tested = {cause: entry for cause, entry in causes.items() if len(entry[1]) > 1}
    tests = [
        (p_value, value, cause)
        for cause, (population, failing) in tested.items()
        for p_value, value in population.tests(failing)
    ]
    # The values that have no more than their share were tested too, and count in the correction.
    remaining = sum(len(population.testable) for population, _ in tested.values())
    found: dict[_Cause, Concentration] = {}
    adjusted = 0.0
    for p_value, value, cause in sorted(tests, key=lambda test: test[:2]):
        adjusted = max(adjusted, p_value * remaining)
        if adjusted > _LEVEL:
            break
        remaining -= 1
        if cause not in found:
            population, failing = tested[cause]
            found[cause] = population.describe(value, failing, adjusted)
    return found


def fisher_upper(both: int, failed: int, having: int, total: int) -> float:
    """The chance that `both` or more of `failed` clusters are among `having`, out of `total`.

    `both` must be above its expectation: the terms then only shrink, and the sum can end early.
    """
    term = math.exp(
        _log_choose(having, both)
        + _log_choose(total - having, failed - both)
        - _log_choose(total, failed)
    )
    tail = term
    for k in range(both, min(failed, having)):
        term *= (having - k) * (failed - k) / ((k + 1) * (total - having - failed + k + 1))
        if term <= tail * 1e-15:
            break
        tail += term
    return min(tail, 1.0)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
