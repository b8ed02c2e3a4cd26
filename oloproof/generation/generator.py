"""Spread cases over the rules and kinds, have a model write them, and add them to a dataset.

Each row is appended as soon as it is written, and what to ask next depends only on the dataset and
on the attempts on record. So the same command goes on from wherever it was stopped.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Protocol, TypeVar, cast

import attrs

from oloproof.datasets.appending import append_case, cases_before_appending
from oloproof.generation import prompts
from oloproof.generation.prompts import Assignment, Unusable
from oloproof.generation.sources import Document, Material, Rule, words
from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.conversation import as_text
from oloproof.model.errors import OloproofError, Unavailable
from oloproof.model.words import count, some
from oloproof.privacy import Masker
from oloproof.providers import Client, Request
from oloproof.store.database import make_folder

_Job = TypeVar("_Job")
_Reply = TypeVar("_Reply")

# In characters. A model lists the rules of a short passage more fully than those of a long one,
# but it needs the rules around one to tell what the right outcome is.
_PASSAGE = 1_500
_CONTEXT = 4_000
_PATIENCE = 20
"""So many useless replies in a row end the work."""


class Progress(Protocol):
    """Hears how the work goes."""

    def advance(self, what: str, done: int, total: int) -> None: ...

    def warn(self, text: str) -> None: ...


class Output:
    """The dataset that cases go to, and the attempts that were made for it.

    The attempts are kept in the store, so that a reply that was dropped is not paid for again, and
    a row that the user has deleted does not come back.
    """

    def __init__(self, path: Path, record: Path) -> None:
        self.path = path
        self.cases = list(cases_before_appending(path))
        self._record = record
        if not any("generated_by" in case.metadata for case in self.cases):
            record.unlink(missing_ok=True)  # The user has started afresh.
        recorded = record.read_text("utf-8").split("\n") if record.exists() else []
        self.attempted = {*recorded, *(case.id for case in self.cases)}
        self._requests = [_request_words(case) for case in self.cases]

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path, store: Path) -> Iterator[Output]:
        """Two commands at once would write the same rows, so the second is refused."""
        import filelock

        make_folder(store)
        record = store / "generated" / digest(str(path.resolve()))
        record.parent.mkdir(exist_ok=True)
        lock = filelock.FileLock(record.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise OloproofError(f"another oloproof generate is writing to {path}") from None
        try:
            yield cls(path, record)
        finally:
            lock.release()

    def generated(self, material: Material, kinds: Sequence[str]) -> list[Case]:
        """The rows of these kinds that a model wrote from this material."""
        return [
            case
            for case in self.cases
            if "generated_by" in case.metadata
            and case.metadata.get("kind") in kinds
            and str(case.metadata.get("source")).rpartition(":")[0] in material.names
        ]

    def has_near_duplicate(self, case: Case) -> bool:
        asked = _request_words(case)
        return any(prompts.is_near(asked, other) for other in self._requests)

    def add(self, case: Case) -> None:
        append_case(Masker().record(case), self.path)  # A quote from a prompt may hold a key.
        self.cases.append(case)
        self._requests.append(_request_words(case))

    def note_attempt(self, case_id: str) -> None:
        with self._record.open("a", encoding="utf-8") as file:
            file.write(case_id + "\n")


def _request_words(case: Case) -> set[str]:
    """The words of what a row's user asks for, whether as a goal or as a script."""
    goal = case.input.get("goal") if isinstance(case.input, dict) else None
    asked = [goal] if goal else case.script or [case.input]
    return set(words(" ".join(map(as_text, asked))))


@attrs.define(kw_only=True)
class Generator:
    """One command's work. Only the requests run on other threads."""

    material: Material
    output: Output
    client: Client
    model: str
    concurrency: int
    progress: Progress
    dropped: collections.Counter[str] = attrs.Factory(collections.Counter)
    """How many of each thing were thrown away, by its name in the singular."""
    last_cause: str = ""
    """Why the latest useless reply was so."""
    _useless_in_a_row: int = 0

    def find_rules(self) -> list[Rule]:
        """The rules of the documents and the tools, each once."""
        documents = self.material.documents
        passages = [(doc, passage) for doc in documents for passage in doc.passages(_PASSAGE)]
        spans: dict[str, list[range]] = collections.defaultdict(list)
        unread = dict.fromkeys(passages)
        if passages:
            self.progress.advance("passages read", 0, len(passages))
        for done, (job, reply) in enumerate(self._replies(passages, self._list_rules), 1):
            if isinstance(reply, Unavailable):
                self._drop(reply)
            else:
                document, _ = job
                found, not_found = reply
                del unread[job]
                self._useless_in_a_row = 0
                spans[document.name] += found
                self.dropped["quote"] += not_found
            self.progress.advance("passages read", done, len(passages))
        rules = [rule for doc in documents for rule in doc.rules(spans[doc.name], _CONTEXT)]
        if documents and not rules and (unread or not self.material.tools):
            why = self.last_cause or "the model listed none (--no-cache asks it again)"
            raise OloproofError(
                f"no rule was found in {some(doc.name for doc in documents)}: {why}. Nothing was "
                "written; check the source and the model, or try a stronger one"
            )
        if unread:
            places = some(doc.place(passage.start) for doc, passage in unread)
            self.progress.warn(
                f"no rule was read from {count(len(unread), 'passage')}, at {places}: "
                f"{self.last_cause}"
            )
        self._useless_in_a_row = 0
        by_group = {rule.group_id: rule for rule in reversed(rules)}
        # With fewer cases than rules, an order by id draws them from all over the documents.
        return [*self.material.tools.values(), *(by_group[key] for key in sorted(by_group))]

    def write_cases(self, rules: Sequence[Rule], kinds: Sequence[str], wanted: int) -> None:
        """Add cases until the dataset has `wanted` of them, or the model has too little to give."""
        have = len(self.output.generated(self.material, kinds))
        most_attempts = 3 * (wanted - have) + _PATIENCE
        self.progress.advance("cases", have, wanted)
        while have < wanted and most_attempts > 0 and self._useless_in_a_row < _PATIENCE:
            planned = self._plan(rules, kinds, min(wanted - have, most_attempts))
            most_attempts -= len(planned)
            for (assignment, _), reply in self._replies(planned, self._write):
                have += self._keep(assignment, reply)
                self.progress.advance("cases", have, wanted)

    def _plan(
        self, rules: Sequence[Rule], kinds: Sequence[str], most: int
    ) -> list[tuple[Assignment, list[str]]]:
        """What to ask next, each with the goals that it must differ from.

        The rule with the fewest cases comes first, and gets the kind of which it has the fewest.
        No rule gets one kind twice in a plan, so that the second can be shown the first.
        """
        goals = collections.defaultdict(list)
        for case in self.output.cases:
            goal = case.input.get("goal") if isinstance(case.input, dict) else None
            goals[case.group_id, str(case.metadata.get("kind"))].append(as_text(goal or ""))
        of_kind = collections.Counter(
            str(case.metadata["kind"]) for case in self.output.generated(self.material, kinds)
        )
        queue = []
        for position, rule in enumerate(rules):
            written = sum(len(goals[rule.group_id, kind]) for kind in kinds)
            attempts = sum(self._next_number(rule, kind) - 1 for kind in kinds)
            # A rule on which the model keeps failing must not use up every attempt.
            failures = max(attempts - written, 0)
            load = self.material.covered[rule.group_id] + written + failures // 3
            first = position % len(kinds)  # Ties go to each kind in turn.
            queue.append((load, position, (*kinds[first:], *kinds[:first])))
        heapq.heapify(queue)
        planned: list[tuple[Assignment, list[str]]] = []
        # Once a rule has had every kind, none that is better off may go before its next case.
        ceiling = math.inf
        while queue and len(planned) < most and queue[0][0] <= ceiling:
            load, position, open_kinds = heapq.heappop(queue)
            rule = rules[position]
            kind = min(open_kinds, key=lambda k: (len(goals[rule.group_id, k]), of_kind[k]))
            of_kind[kind] += 1
            assignment = Assignment(
                rule=rule,
                kind=kind,
                number=self._next_number(rule, kind),
                position=position,
                tools=list(self.material.tools),
            )
            planned.append((assignment, goals[rule.group_id, kind][-5:]))
            if rest := tuple(other for other in open_kinds if other != kind):
                heapq.heappush(queue, (load + 1, position, rest))
            else:
                ceiling = min(ceiling, load)
        return planned

    def _next_number(self, rule: Rule, kind: str) -> int:
        number = 1
        while f"{rule.group_id}-{kind}-{number}" in self.output.attempted:
            number += 1
        return number

    def _list_rules(self, job: tuple[Document, range]) -> tuple[list[range], int]:
        document, passage = job
        read = functools.partial(prompts.read_rules, document=document, passage=passage)
        return self._ask(prompts.rules_request(document, passage), read)

    def _write(self, job: tuple[Assignment, list[str]]) -> Case:
        assignment, earlier = job
        read = functools.partial(assignment.read, model=self.model)
        return self._ask(assignment.request(earlier), read)

    def _ask(self, request: Request, read: Callable[[str], _Reply]) -> _Reply:
        # Only a function of the user's own may be async, and a command cannot name one.
        return cast(_Reply, self.client.ask(request, read))

    def _keep(self, assignment: Assignment, reply: Case | Unavailable) -> bool:
        """Add the case, or else count why there is none. Says whether it was added."""
        self.output.attempted.add(assignment.id)
        is_kept = False
        if isinstance(reply, Unavailable):
            self._drop(reply)
        elif self.output.has_near_duplicate(reply):
            self.dropped["near-duplicate"] += 1
            self.last_cause = f"the model repeats itself: {reply.input['goal']!r:.120}"
            self._useless_in_a_row += 1
        else:
            self.output.add(reply)
            self._useless_in_a_row = 0
            is_kept = True
        if isinstance(reply, Case | Unusable):  # A request that failed is worth making again.
            self.output.note_attempt(assignment.id)
        return is_kept

    def _drop(self, error: Unavailable) -> None:
        self.dropped["unusable answer" if isinstance(error, Unusable) else "failed request"] += 1
        self.last_cause = str(error)
        self._useless_in_a_row += 1

    def _replies(
        self, jobs: Iterable[_Job], ask: Callable[[_Job], _Reply]
    ) -> Iterator[tuple[_Job, _Reply | Unavailable]]:
        """Each job with its reply, as they come. None is begun once our patience has run out."""
        waiting = collections.deque(jobs)
        running: dict[futures.Future[_Reply], _Job] = {}
        pool = futures.ThreadPoolExecutor(self.concurrency)
        try:
            while running or (waiting and self._useless_in_a_row < _PATIENCE):
                has_room = len(running) < self.concurrency
                if waiting and has_room and self._useless_in_a_row < _PATIENCE:
                    job = waiting.popleft()
                    running[pool.submit(ask, job)] = job
                    continue
                finished, _ = futures.wait(running, return_when=futures.FIRST_COMPLETED)
                for future in [future for future in running if future in finished]:
                    error = future.exception()
                    reply = error if isinstance(error, Unavailable) else future.result()
                    yield running.pop(future), reply
        finally:
            pool.shutdown(wait=False)  # After Ctrl-C, closing the client ends the requests.
