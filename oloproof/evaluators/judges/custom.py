"""Judges with a rubric of the user's own: a text that passes or fails, or `make_judge`."""

from __future__ import annotations

import os
import re
from typing import Any

from oloproof.evaluators.judges import evidence
from oloproof.evaluators.judges.base import PASS_OR_FAIL, Judge, read_rubric, read_scale
from oloproof.model.case import Subject
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.words import suggest

_VARIABLE = re.compile(r"\{\{([^{}\"]*)\}\}")
_KNOWN = ("conversation", "inputs", "outputs", "expectations")


class RubricJudge(Judge):
    """Passes or fails a case's output, given its input. It needs no conversation.

    `rubric_file` is relative to the file that names it. `settings` choose the model: `provider`,
    `model`, `base_url`, `api_key_env` and the others in docs/models.md.
    """

    type_name = "rubric_judge"

    def __init__(
        self,
        *,
        criterion: str | None = None,
        rubric_text: str | None = None,
        rubric_file: str | os.PathLike[str] | None = None,
        scope: str = "case",
        **settings: Any,
    ) -> None:
        rubric = read_rubric(self, rubric_text, rubric_file)
        self._configure(criterion, rubric, PASS_OR_FAIL, scope, settings)


class ConversationJudge(RubricJudge):
    """Passes or fails a whole conversation, or with `scope="turn"` each of its turns."""

    type_name = "conversation_judge"
    needs_conversation = True


class TemplateJudge(Judge):
    """What `make_judge` makes. In `oloproof.yaml`, `criterion` may stand for `name`."""

    type_name = "judge"

    def __init__(
        self,
        *,
        name: str | None = None,
        criterion: str | None = None,
        instructions: str | None = None,
        feedback_value_type: Any = bool,
        passing: Any = None,
        score_range: Any = None,
        scope: str | None = None,
        **settings: Any,
    ) -> None:
        if (name is None) == (criterion is None) or not isinstance(instructions, str):
            given = ", ".join(key for key, value in self._arguments.items() if value is not None)
            raise SetupError(
                f"a judge needs one name and its instructions; it was given {given or 'nothing'}"
            )
        owner = f'judge "{name or criterion}"'
        used = {variable.strip() for variable in _VARIABLE.findall(instructions)}
        if unknown := used.difference(_KNOWN):
            word = min(unknown)
            raise SetupError(f"{owner}: {{{{ {word} }}}} is no variable; {suggest(word, _KNOWN)}")
        whole = "conversation" in used
        if whole == bool(used & {"inputs", "outputs"}):
            raise SetupError(
                f"{owner}: the instructions must use either {{{{ conversation }}}}, or "
                "{{ inputs }} and {{ outputs }}; {{ expectations }} goes with both"
            )
        if whole and scope == "turn":
            raise SetupError(f"{owner}: {{{{ conversation }}}} is judged as a whole; remove scope")
        self.needs_conversation = whole
        self._needs_reference = "expectations" in used
        scale = read_scale(owner, feedback_value_type, passing, score_range)
        scope = scope or ("case" if whole else "turn")
        # A variable points to its block, which keeps the evidence out of the system message.
        rubric = _VARIABLE.sub(lambda found: f"[the {found[1].strip()} block]", instructions)
        self._configure(name or criterion, rubric, scale, scope, settings)

    def _evidence(self, subject: Subject) -> evidence.Blocks:
        blocks = super()._evidence(subject)
        if not self._needs_reference:
            blocks.pop("expectations", None)
        elif "expectations" not in blocks:
            lacking = "turn" if subject.turn else "case"
            raise Unavailable(
                f'the judge uses {{{{ expectations }}}}, but this {lacking} has no "expected"'
            )
        return blocks


def make_judge(
    name: str | None = None,
    instructions: str | None = None,
    *,
    feedback_value_type: Any = bool,
    passing: Any = None,
    score_range: tuple[float, float] | None = None,
    scope: str | None = None,
    **settings: Any,
) -> TemplateJudge:
    """A judge of conversations (`{{ conversation }}`) or turns (`{{ inputs }}`, `{{ outputs }}`).

    Either kind may use `{{ expectations }}`. `feedback_value_type` is `bool`, a `Literal` of
    labels, or `int` or `float` with a `score_range`. `passing`, labels or the lowest passing score,
    makes `name` a pass rate. `settings` choose the model: see docs/models.md.
    """
    return TemplateJudge(
        name=name,
        instructions=instructions,
        feedback_value_type=feedback_value_type,
        passing=passing,
        score_range=score_range,
        scope=scope,
        **settings,
    )
