"""Apply one evaluator to one recording. Whatever goes wrong is missing, never a pass."""

from __future__ import annotations

import copy
import functools
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from oloproof.model.case import NOT_APPLICABLE, Case, Judgment, Recording, Subject, Verdict
from oloproof.model.codec import snapshot
from oloproof.model.conversation import CONVERSATION, Conversation, Turn
from oloproof.model.errors import ProviderRefusedError, Unavailable, describe, trace
from oloproof.model.spec import EvaluatorSpec

UNANSWERED = "the turn was not answered"
NO_CONVERSATION = f"the system recorded no {CONVERSATION}"
CUT_OFF = (
    "a turn was cut off with no reply, so what it did was not seen; "
    "to hand off, raise EndConversation(reply) with that turn's tool calls and usage"
)
MASKED = (
    "parts of this recording were redacted (by redact:, or as a key or a header's value), "
    "so it is not what the application said"
)


class Asserted(Verdict):
    """A failure that counts against a floor, but is missing under a rule that wants it low.

    A failed `assert` is one, since it may mean that the evaluator broke. So is a search that found
    nothing in a conversation of which a part was not seen.
    """


def needs_conversation(evaluator: object) -> bool:
    by_turn = getattr(evaluator, "scope", "") == "turn"
    return by_turn or getattr(evaluator, "needs_conversation", False)


def apply(
    evaluator: Any,
    spec: EvaluatorSpec,
    case: Case,
    recording: Recording,
    wait: Callable[[Any], Any],
    done: Collection[int | None],
    *,
    on_a_copy: bool = True,
) -> Iterator[Judgment]:
    """One judgment for the case, or one for each declared turn. Turns in `done` are skipped.

    The user's code gets a copy of the evidence, unless the caller has made one to throw away.
    """
    criterion = spec.criterion
    conversation = recording.conversation
    places: Iterable[tuple[int | None, Turn | None]] = [(None, None)]
    if conversation is not None and spec.scope != "case":
        places = answered_turns(conversation)
    for index, turn in places:
        if index in done:
            continue
        if conversation is None and needs_conversation(evaluator):
            yield Judgment(criterion=criterion, error=NO_CONVERSATION)
        elif index is not None and turn is None:
            yield Judgment(criterion=criterion, turn=index, error=UNANSWERED)
        elif recording.masked:
            yield Judgment(criterion=criterion, turn=index, error=MASKED)
        else:
            subject = subject_of(case, recording, turn)
            if on_a_copy and runs_users_code(evaluator, spec):
                subject = copy.deepcopy(subject)  # What it changes must not reach another verdict.
            yield settle(spec, index, functools.partial(value_of, evaluator, subject, wait))


def runs_users_code(evaluator: Any, spec: EvaluatorSpec) -> bool:
    is_built_in = type(evaluator).__module__.startswith("oloproof.")
    return not is_built_in or spec.type_name in ("function", "every_turn")


def subject_of(case: Case, recording: Recording, turn: Turn | None = None) -> Subject:
    return Subject(
        input=case.input,
        expected=case.expected,
        metadata=case.metadata,
        output=recording.final_output if turn is None else turn.reply,
        conversation=recording.conversation,
        turn=turn,
        state=recording.state,
    )


def value_of(evaluator: Any, subject: Subject, wait: Callable[[Any], Any]) -> Any:
    """The evaluator's value, awaited. An evaluator that wraps another is handed `wait`."""
    if hasattr(type(evaluator), "evaluate_waiting"):
        return evaluator.evaluate_waiting(subject, wait)
    return wait(evaluator.evaluate(subject))


def answered_turns(conversation: Conversation) -> Iterator[tuple[int, Turn | None]]:
    """Every declared turn's number, with the turn if it was answered."""
    for index in range(1, conversation.declared_turns + 1):
        turn = conversation.turns[index - 1] if index <= len(conversation.turns) else None
        yield index, turn if turn and turn.answered else None


def settle(spec: EvaluatorSpec, turn: int | None, evaluate: Callable[[], Any]) -> Judgment:
    """Call `evaluate`, and check what it returns against what the evaluator declared."""
    try:
        try:
            value = evaluate()
        except AssertionError as error:
            value = Asserted(False, rationale=str(error) or "an assert failed")
        if not isinstance(value, Verdict):
            return Judgment(criterion=spec.criterion, turn=turn, **_fields(spec, value))
        return Judgment(
            criterion=spec.criterion,
            turn=turn,
            rationale=str(value.rationale or ""),
            metadata=snapshot(dict(value.metadata)) if value.metadata else {},
            asserted=isinstance(value, Asserted),
            **_fields(spec, value.value),
        )
    except (KeyboardInterrupt, ProviderRefusedError):
        raise
    except BaseException as error:
        details = "" if isinstance(error, Unavailable) else trace(error)
        return Judgment(
            criterion=spec.criterion, turn=turn, error=describe(error), rationale=details
        )


def _fields(spec: EvaluatorSpec, value: Any) -> dict[str, Any]:
    if type(value).__module__ == "numpy":
        value = value.item()
    if value is NOT_APPLICABLE:
        return {"excluded": True}
    if spec.labels:
        if isinstance(value, str) and value in spec.labels:
            return {"label": value, "passed": value in spec.passing if spec.passing else None}
        wanted = f"one of {', '.join(spec.labels)}"
    elif spec.score_range:
        low, high = spec.score_range
        # On any other scale, False could as well be the best score as the worst.
        usable = not isinstance(value, bool) or spec.score_range == (0, 1)
        if usable and isinstance(value, numbers.Real) and low <= float(value) <= high:
            return {"score": float(value)}
        wanted = f"a score from {low:g} to {high:g}"
    elif isinstance(value, bool):
        return {"passed": value}
    else:
        wanted = "True or False (a score needs score_range)"
    if value is None:
        raise Unavailable("the evaluator returned None; is a `return` missing?")
    raise Unavailable(f"the evaluator returned {value!r:.80}, not {wanted}")
