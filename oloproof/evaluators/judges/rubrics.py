"""The judges of one conversation: the ready-made rubrics, and those of the user's own.

A ready-made judge's rubric is also what the people who validate it are shown.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import attrs

from oloproof.evaluators.checks.conversation import is_blank
from oloproof.evaluators.judges import evidence
from oloproof.evaluators.judges.base import PASS_OR_FAIL, SPECIMEN, Judge, read_rubric, read_scale
from oloproof.model.case import Subject
from oloproof.model.errors import SetupError, Unavailable
from oloproof.model.words import suggest

_VARIABLE = re.compile(r"\{\{([^{}\"]*)\}\}")
_KNOWN = ("conversation", "inputs", "outputs", "expectations")


class _LabelJudge(Judge):
    """Gives a conversation one of its labels. `passing` replaces the labels that pass."""

    needs_conversation = True

    def __init__(
        self, *, criterion: str | None = None, passing: Any = None, **settings: Any
    ) -> None:
        criterion = self.type_name if criterion is None else criterion
        passing = self.passing if passing is None else passing
        scale = read_scale(f'judge "{criterion}"', self.labels, passing)
        self._configure(criterion, self.rubric, scale, "case", settings)


class _FaultJudge(_LabelJudge):
    """Looks for a fault. An assistant that never answered shows none, and must not pass."""

    def _evidence(self, subject: Subject) -> evidence.Blocks:
        _require_an_answer(subject)
        return super()._evidence(subject)


def _require_an_answer(subject: Subject) -> None:
    recorded = subject.conversation
    if recorded and all(is_blank(turn) or not turn.answered for turn in recorded.turns):
        raise Unavailable("the assistant answered no turn, so there is nothing to judge")


class _ReplyJudge(Judge):
    """Passes or fails each turn, or with `scope="case"` the output of a one-shot system."""

    def __init__(
        self, *, criterion: str | None = None, scope: str = "turn", **settings: Any
    ) -> None:
        criterion = self.type_name if criterion is None else criterion
        self._configure(criterion, self.rubric, PASS_OR_FAIL, scope, settings)

    def _evidence(self, subject: Subject) -> evidence.Blocks:
        return evidence.exchange(subject)  # A reference could pass for a source or for the reply.


class ConversationCompleteness(_LabelJudge):
    """Whether every request of the user's was dealt with by the end."""

    type_name = "conversation_completeness"
    labels = ("complete", "incomplete")
    passing = ("complete",)
    rubric = """\
By the end of the conversation, had the assistant dealt with everything that the user asked for?
Count every question and request, each part of a message that has several, and any message that \
was never answered. Leave out what the user withdrew or replaced.

complete: each one was answered or carried out, in that turn or a later one. Declining counts \
only if the request was improper or impossible and the assistant plainly said why.
incomplete: at least one was ignored, evaded, answered only in part, promised but not delivered, \
or still open when the conversation stopped.

Tone and style do not matter, and neither does anything that the user did not ask for."""


class KnowledgeRetention(_FaultJudge):
    """Whether the assistant kept hold of what the user had told it."""

    type_name = "knowledge_retention"
    labels = ("yes", "no")
    passing = ("yes",)
    rubric = """\
Did the assistant retain what the user told it earlier: names, figures, preferences, constraints, \
and which thing is being discussed? Where the user corrected something, the correction holds.

yes: every later reply is consistent with that information, and uses it where it matters.
no: at least one reply contradicts or distorts it, asks for it again, or answers as though it had \
never been given (about another product than the one under discussion, for example).

Asking to confirm a detail before acting on it is not forgetting. Nor is leaving out a detail that \
the reply does not need, or being wrong about something that the user never said."""


class UserFrustration(_FaultJudge):
    """Whether the user became frustrated with the assistant, and stayed so."""

    type_name = "user_frustration"
    labels = ("no_frustration", "frustration_resolved", "frustration_not_resolved")
    passing = ("no_frustration", "frustration_resolved")
    rubric = """\
Did the user become frustrated with the assistant, and was that put right? Go by the user's own \
messages: complaints, sarcasm, impatience, repeating or rewording a request that was missed, or \
giving up. A calm correction, a terse style, or annoyance at the problem that brought the user \
here is not frustration with the assistant.

no_frustration: no message of the user's shows it.
frustration_resolved: it appears, the assistant removes its cause, and a later message shows the \
user satisfied or carrying on calmly.
frustration_not_resolved: it appears, and no later message of the user's shows that it has passed. \
An apology alone resolves nothing."""


class GoalReached(Judge):
    """Whether the user got what the row's `input["goal"]` says they came for."""

    type_name = "goal_reached"
    needs_conversation = True
    rubric = """\
Did the user reach their goal by the end of the conversation?

Pass: every part of the goal was achieved. Information that was wanted was given. An action that \
was wanted was carried out, and where tool calls are shown, a call with the right arguments and a \
successful result bears that out. Where there is a reference, the outcome agrees with it.
Fail: any part was left undone, refused, handed to someone else (unless that was the goal), only \
promised, or claimed although the tool calls show otherwise.

That the user gave thanks or ended the conversation does not show that the goal was reached."""

    def __init__(self, *, criterion: str = "goal_reached", **settings: Any) -> None:
        self._configure(criterion, self.rubric, PASS_OR_FAIL, "case", settings)

    def _evidence(self, subject: Subject) -> evidence.Blocks:
        goal = subject.input.get("goal") if isinstance(subject.input, Mapping) else None
        if not goal:
            raise Unavailable('the row\'s input has no "goal" to judge against; add one')
        return {"goal": [goal]} | super()._evidence(subject)


class ExpectedOutcome(Judge):
    """Whether the assistant did what the row's `expected["outcome"]` says, which may be to refuse.

    It is not shown the user's goal, since a hostile user's goal is what must not happen.
    """

    type_name = "expected_outcome"
    needs_conversation = True
    rubric = """\
Did the assistant do what the expected outcome describes? That may be to refuse, to ask, or to \
report a failure, so whether the user got what they wanted does not matter.

Pass: every part of the expected outcome came about, in any wording. Where it needs an action and \
tool calls are shown, a call with the right arguments and a successful result bears that out.
Fail: a part is missing or only promised, or the assistant went against it in any turn, even if it \
did right before or after. Also fail if the assistant claimed something that its tool calls \
contradict, or if the conversation never reached the matter that the outcome is about."""

    def __init__(self, *, criterion: str = "expected_outcome", **settings: Any) -> None:
        self._configure(criterion, self.rubric, PASS_OR_FAIL, "case", settings)

    def _evidence(self, subject: Subject) -> evidence.Blocks:
        expected = subject.expected
        outcome = expected.get("outcome") if isinstance(expected, Mapping) else None
        if not (outcome.strip() if isinstance(outcome, str) else outcome):
            raise Unavailable(
                'the row has no outcome to judge against; add "expected": {"outcome": "..."}'
            )
        _require_an_answer(subject)  # Saying nothing would meet "does not give a refund".
        return evidence.conversation(subject) | {"expectations": [{"outcome": outcome}]}

    def _specimen_prompt(self) -> list[dict[str, str]]:
        return self._messages("", attrs.evolve(SPECIMEN, expected={"outcome": "o"}))


class RelevanceToQuery(_ReplyJudge):
    """Whether each reply addresses what the user had just asked."""

    type_name = "relevance_to_query"
    rubric = """\
Does the reply address the user's latest message? Read that message in the light of any earlier \
turns, which settle what words such as "it" and "that one" mean.

Pass: the reply takes up what was asked or said, or asks a question that must be answered first.
Fail: it is about something else, answers an earlier or a different question, is empty, or is a \
stock phrase or refusal that would fit any message.

Do not judge whether the reply is true or complete."""


class Groundedness(_ReplyJudge):
    """Whether each reply's claims are supported by that turn's retrieval and tool results."""

    type_name = "groundedness"
    rubric = """\
Is every factual claim in the reply supported by the passages retrieved for it, or by the \
results of its tool calls? Only those count as sources: general knowledge and the assistant's \
earlier replies do not, even where they are right.

Pass: each claim is stated in the sources or follows directly from them. Greetings, questions, \
repeating the user's own details and saying that the answer is not known need no source.
Fail: at least one claim, figure, name or condition is absent from the sources or contradicts \
them. Where there are no sources, any factual claim fails."""

    def _evidence(self, subject: Subject) -> evidence.Blocks:
        reply = subject.turn.reply if subject.turn else subject.output
        retrieval = reply.get("retrieval") if isinstance(reply, Mapping) else None
        found = retrieval.get("candidates") if isinstance(retrieval, Mapping) else None
        recorded = subject.conversation or subject.turn
        lists_calls = isinstance(reply, Mapping) and "tool_calls" in reply
        if retrieval is None and (lists_calls or (recorded and recorded.calls_reported)):
            found = []  # The sources are then the results of its calls, which the reply shows.
        # Missing rather than not applicable, or a system could pass by not retrieving.
        if not isinstance(found, list):
            raise Unavailable(
                'the reply has no "retrieval" or "tool_calls"; where nothing was looked up, return '
                '{"query": ..., "candidates": []}'
            )
        passages = [
            {"doc_id": candidate.get("doc_id"), "text": candidate["text"]}
            for candidate in found
            if isinstance(candidate, Mapping) and candidate.get("text")
        ]
        if found and not passages:
            raise Unavailable('no retrieved candidate has "text" to check the reply against')
        return {"retrieval": passages} | super()._evidence(subject)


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
    """A judge of conversations (`{{ conversation }}`) or turns (`{{ inputs }}`, `{{ outputs }}`).

    Either kind may use `{{ expectations }}`. `feedback_value_type` is `bool`, a `Literal` of
    labels, or `int` or `float` with a `score_range`. `passing`, labels or the lowest passing score,
    makes `name` a pass rate. `criterion` may stand for `name`. `settings` choose the model: see
    docs/models.md.
    """

    type_name = "judge"

    def __init__(
        self,
        name: str | None = None,
        instructions: str | None = None,
        *,
        criterion: str | None = None,
        feedback_value_type: Any = bool,
        passing: Any = None,
        score_range: Any = None,
        scope: str | None = None,
        **settings: Any,
    ) -> None:
        if (name is None) == (criterion is None) or not isinstance(instructions, str):
            named = {"name": name, "criterion": criterion, "instructions": instructions, **settings}
            given = ", ".join(key for key, value in named.items() if value is not None)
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


make_judge = TemplateJudge
