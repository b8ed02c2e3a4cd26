"""What an evaluator is, and how one is applied. Whatever goes wrong is missing, never a pass."""

from __future__ import annotations

import copy
import functools
import inspect
import numbers
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

from oloproof.model.case import (
    NOT_APPLICABLE,
    Case,
    Judgment,
    NotApplicable,
    Recording,
    Subject,
    Verdict,
)
from oloproof.model.codec import snapshot
from oloproof.model.conversation import CONVERSATION, Conversation, Turn
from oloproof.model.errors import ProviderRefusedError, SetupError, Unavailable, describe, trace
from oloproof.model.spec import EvaluatorSpec

if TYPE_CHECKING:
    from oloproof.providers import Models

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

Value = bool | float | str | Verdict | NotApplicable


class Evaluator:
    """Turns one case's evidence into a verdict. It is shared by threads, so keep no state.

    A subclass takes keyword arguments, which become part of its fingerprint, and sets
    `type_name` to be usable from `oloproof.yaml`.
    """

    type_name: ClassVar[str]

    criterion: str
    scope: str = "case"
    score_range: tuple[float, float] | None = None
    labels: tuple[str, ...] = ()
    """Where set, `evaluate` returns one of these and each is a metric, `criterion.label`."""
    passing: tuple[str, ...] = ()
    """The labels that count as a pass."""
    needs_conversation: bool = False
    is_judge: bool = False
    """A judge's rules decide nothing until it has been validated against people."""
    rubric: str = ""
    """Shown to the people who label a judge's transcripts."""
    transcript_only: bool = False
    """A promise to read only the subject, and never the live application.

    Such an evaluator may run after the session has closed, and on a stored baseline.
    """

    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        arguments = {f"argument {n}": value for n, value in enumerate(args, 1)} | kwargs
        object.__setattr__(instance, "_arguments", arguments)
        return instance

    def __init__(
        self,
        *,
        criterion: str | None = None,
        scope: str | None = None,
        score_range: tuple[float, float] | None = None,
        transcript_only: bool | None = None,
    ) -> None:
        if transcript_only is not None:
            self.transcript_only = transcript_only
        if criterion is not None:
            self.criterion = criterion
        if scope is not None:
            self.scope = scope
        if score_range is not None:
            self.score_range = score_range

    def evaluate(self, subject: Subject) -> Value | Awaitable[Value]:
        """Return a bool, a score, a label, a `Verdict` or `NOT_APPLICABLE`. May be async."""
        raise NotImplementedError

    def tools_named(self, expected: Any) -> Iterable[str]:
        """The tools that this evaluator checks by name, for a row with this `expected`."""
        return ()

    def _bind(self, models: Models) -> Evaluator:
        """This evaluator as one run uses it. Judges return a copy that has a model to call."""
        return self

    def _identity(self) -> dict[str, Any]:
        """The named things whose change makes this another evaluator. Callables count by source."""
        # An argument at its default is left out, so that a later release can add arguments.
        parameters = inspect.signature(type(self).__init__).parameters
        return {
            name: value
            for name, value in self._arguments.items()
            if name != "transcript_only"
            and (name not in parameters or repr(value) != repr(parameters[name].default))
        }


class FunctionEvaluator(Evaluator):
    """What `@evaluator` makes. Calling it calls the function, which keeps that testable."""

    type_name = "function"

    def __init__(self, *, function: Callable[[Subject], Any], **settings: Any) -> None:
        super().__init__(**settings)
        self.function = function

    def evaluate(self, subject: Subject) -> Any:
        return self.function(subject)

    __call__ = evaluate


def evaluator(
    criterion: str,
    scope: str = "case",
    score_range: tuple[float, float] | None = None,
    *,
    transcript_only: bool = False,
) -> Callable[[Callable[[Subject], Any]], FunctionEvaluator]:
    """Make an evaluator of a function, sync or async, that takes the subject."""
    if not isinstance(criterion, str):
        raise SetupError('@evaluator needs the name of its metric: @evaluator(criterion="polite")')
    return lambda function: FunctionEvaluator(
        function=function,
        criterion=criterion,
        scope=scope,
        score_range=score_range,
        transcript_only=transcript_only,
    )


# These ask about any evaluator, since a user's need not be an `Evaluator`.


def needs_conversation(evaluator: object) -> bool:
    by_turn = getattr(evaluator, "scope", "") == "turn"
    return by_turn or getattr(evaluator, "needs_conversation", False)


def runs_users_code(evaluator: Any, spec: EvaluatorSpec) -> bool:
    is_built_in = type(evaluator).__module__.startswith("oloproof.")
    return not is_built_in or spec.type_name in ("function", "every_turn")


def bind(thing: Any, models: Models) -> Any:
    """An evaluator or a simulated user as one run uses it. Anything else is returned as it is."""
    return thing._bind(models) if hasattr(type(thing), "_bind") else thing


def tools_named_by(evaluator: Any, cases: Iterable[Case]) -> set[str]:
    """The tools that an evaluator names, in its arguments or through any of these rows."""
    if getattr(type(evaluator), "tools_named", Evaluator.tools_named) is Evaluator.tools_named:
        return set()
    references = (None, *(case.expected for case in cases))
    return {name for expected in references for name in evaluator.tools_named(expected)}


def is_ours(kind: type) -> bool:
    """Whether a class is this package's or the language's, so that its code is not the user's."""
    return kind.__module__.partition(".")[0] in ("oloproof", "builtins", "abc", "typing")


def reads_only_transcript(evaluator: object) -> bool:
    """Whether the evaluator is `transcript_only`.

    A built-in class promises that only for its own code, so a subclass that adds methods must
    make the promise again.
    """
    if getattr(evaluator, "transcript_only", False) is not True:
        return False
    if "transcript_only" in getattr(evaluator, "__dict__", {}):
        return True
    kinds = type(evaluator).__mro__
    promiser = next((kind for kind in kinds if "transcript_only" in vars(kind)), object)
    return not (is_ours(promiser) and has_users_methods(evaluator))


def skips_null_turns(evaluator: object) -> bool:
    """Whether this is a built-in turn check that takes what it wants from the row's `expected`."""
    if getattr(evaluator, "scope", None) != "turn" or not is_ours(type(evaluator)):
        return False
    keys = "expected_field", "expected_name", "expected_arguments"
    is_judge = getattr(evaluator, "is_judge", False)
    return not is_judge and any(getattr(evaluator, key, None) for key in keys)


def has_users_methods(evaluator: object) -> bool:
    """Whether a class of the user's gives the evaluator any method besides `__init__`."""
    return any(
        hasattr(member, "__get__") and not name.startswith("__")
        for kind in type(evaluator).__mro__
        if not is_ours(kind)
        for name, member in vars(kind).items()
    )


# The rest applies one evaluator to one recording.


class Asserted(Verdict):
    """A failure that counts against a floor, but is missing under a rule that wants it low.

    A failed `assert` is one, since it may mean that the evaluator broke. So is a search that found
    nothing in a conversation of which a part was not seen.
    """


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
