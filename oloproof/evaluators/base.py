"""The `Evaluator` base class, and `@evaluator` for plain functions."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

from oloproof.model.case import Case, NotApplicable, Subject, Verdict
from oloproof.model.errors import SetupError

if TYPE_CHECKING:
    from oloproof.providers import Models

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
