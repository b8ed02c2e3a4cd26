"""Messages to turns. Live replies, streams, logs and traces all go through the one `Fold`."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from oloproof.messages.fields import first, inside
from oloproof.messages.read import is_message, read_messages
from oloproof.messages.records import (
    NOT_RECORDED,
    Message,
    Part,
    ToolResult,
    UnknownShape,
    calls_in,
    content_of,
    placed,
)
from oloproof.messages.unread import why_unseen
from oloproof.messages.usage import total_usage
from oloproof.model.conversation import NO_RESULT, PARAGRAPH, ToolCall, Turn, user_side
from oloproof.model.errors import Unavailable

MODEL_FAILED = 'the reply failed part of the way through (finish_reason "error", or an "error" key)'
CALL_NOT_RECORDED = "a model called a tool, but the call was not recorded"

# What vendors call each way in which a model stops.
_CALLED = frozenset(("tool_call", "tool_calls", "tool_use", "function_call"))
_FINISHED = frozenset(("stop", "eos", "end_turn", "stop_sequence", *_CALLED))
_CUT_SHORT = frozenset(
    """length max_tokens max_output_tokens model_length model_context_window_exceeded incomplete
    pause_turn recitation abort cancelled timeout insufficient_system_resource error_limit
    malformed_function_call malformed_tool_use malformed_model_output unexpected_tool_call
    too_many_tool_calls""".split()  # noqa: SIM905
)
_REFUSED = frozenset(
    """refusal content_filter content_filtered guardrail_intervened safety prohibited_content
    blocklist spii""".split()  # noqa: SIM905
)
_THOUGHT = re.compile(
    r"""
      <think>(?:(?!</?think>).)*+</think>\s*
    | \A\s*<think>(?:(?!</think>).)*+\Z  # The model stopped while it was still thinking.
    | \A(?:(?!</?think>).)*+</think>[ ]*\n\s*  # The prompt's template opened the tag.
    """,
    re.DOTALL | re.VERBOSE,
)


@attrs.define
class Reply:
    """The assistant's side of one turn, as a reader hands it to the fold."""

    messages: list[Message] = attrs.Factory(list)
    usages: list[dict[str, Any] | None] | None = None
    """One for each call of a model, None where its tokens are unknown. By default the messages'."""
    answer: Any = None
    """The answer as JSON data, where it is not what the messages say, such as a structured one."""
    retrieval: Any = None
    usage: Any = None
    """The whole turn's usage as the application gave it, which stands in for `usages`."""
    calls_reported: bool = True
    unseen_calls: str | None = None
    refusal: str | None = None
    cut_short: bool = False
    paused: bool = False
    """Whether the agent waits for the user's yes or no, even if no call does."""
    extra: dict[str, Any] = attrs.Factory(dict)
    first_token_at: float | None = None
    """When a stream's first words came, by `time.perf_counter`."""

    @property
    def said(self) -> list[Message]:
        return [message for message in self.messages if message.role == "assistant"]

    @property
    def finish_reason(self) -> str | None:
        """Why the last message ended. An earlier one that was cut short does not count."""
        return self.said[-1].finish_reason if self.said else None

    @property
    def usage_by_call(self) -> list[dict[str, Any] | None]:
        return [message.usage for message in self.said] if self.usages is None else self.usages

    @property
    def failed(self) -> bool:
        return str(self.finish_reason).lower() == "error"

    def mapping(self) -> ReplyMapping:
        """The reply as a session of the user's own would write it, unless the model failed."""
        if self.failed:
            raise Unavailable(MODEL_FAILED)
        fold = Fold(strict=False)
        fold.add(self)
        (turn,) = fold.turns
        mapping = ReplyMapping(turn.reply)
        if self.calls_reported:
            mapping.setdefault("tool_calls", [])
        mapping.reply = self
        return mapping


class ReplyMapping(dict[str, Any]):
    """What a ready session returns: a plain mapping to code that wraps the session.

    It carries the reply that it was made from, which has the order of text and calls.
    """

    reply: Reply


@attrs.define(eq=False)
class _Slot:
    """Where a turn keeps a call, whose result may come in a later message or turn."""

    call: ToolCall
    place: int
    """Its turn's place in the conversation, from 0."""

    @property
    def recorded(self) -> ToolCall:
        """The call without its vendor's id, which is new in every run and has done its work."""
        return self.call if self.call.id is None else attrs.evolve(self.call, id=None)

    @property
    def is_open(self) -> bool:
        call = self.call
        return call.status == "pending" or (call.status == "ok" and not call.has_result)


class Fold:
    """Makes the turns of one conversation out of its replies, taken in order.

    Each call is listed once, in the turn that made it, and each result finds its own call. A later
    reply may still change a call's status and result.
    """

    def __init__(self, *, strict: bool = True) -> None:
        """Unless `strict`, a result that answers no call is passed over and not refused."""
        self.turns: list[Turn] = []
        self.errors: dict[int, str] = {}
        """Why the turns with these indexes failed."""
        self.awaits_approval = False
        self._strict = strict
        self._steps: dict[int, list[str | _Slot]] = {}
        """The texts and calls of the turns, by place, for when one has to be made again."""
        self._changed: set[int] = set()
        """The places of the turns whose calls have changed since they were made."""
        self._called: set[str] = set()
        self._by_id: dict[str | None, _Slot] = {}
        """The latest call with each id."""
        self._open: dict[Any, collections.deque[_Slot]] = {}
        """The calls that may still get a result, oldest first, under each key that finds them."""
        self._recent: list[_Slot] = []
        """The calls of this turn, and those that were pending when it began."""
        self._asked_about: set[_Slot] = set()
        """The calls that were pending when this turn began, and have not been heard of since."""
        self._approval: bool | None = None

    @property
    def pending(self) -> list[ToolCall]:
        """The calls that wait for approval."""
        return [slot.call for slot in self._recent if slot.call.status == "pending"]

    def add_logged(self, reply: Reply, asked: Any, approval: bool | None, **known: Any) -> None:
        """Add a recorded turn. An approval that nothing asked for was for the calls yet to run."""
        if approval is not None and not self.awaits_approval:
            for slot in self._recent:
                if slot.is_open:
                    self._set(slot, status="pending")
        user = {"asked": asked} if approval is None else user_side({"approve": approval})
        self.add(reply, **user, **known)

    def add_text(self, text: str | None, *, calls_reported: bool = False, **known: Any) -> None:
        """Add a turn whose reply is only a text. Most are, so these take the short way."""
        # Without one of these signs, a text holds no reasoning and no call that is written out.
        if text is None or self.awaits_approval or "<" in text or "{" in text or "[T" in text:
            said = [] if text is None else [Message("assistant", [text])]
            self.add(Reply(said, calls_reported=calls_reported), **known)
            return
        if self._recent:
            self._carry_pending_calls()
        known.setdefault("index", len(self.turns) + 1)
        self.turns.append(Turn(parts=(text,), calls_reported=calls_reported, **known))

    def add(self, reply: Reply, **known: Any) -> None:
        """Add a turn. `known` has its fields that the reply does not decide, such as `asked`."""
        place = len(self.turns)
        index = known.setdefault("index", place + 1)
        self._approval = known.get("approval")
        self._carry_pending_calls()
        steps = self.take(self._new_parts(reply.messages))
        # A pending call of which nothing was heard ran if approved, and was otherwise denied.
        for slot in self._asked_about:
            self._set(slot, status="ok" if self._approval else "denied", waited=True)
        if (answer := _stated_answer(reply)) is not None:
            # It replaces what the messages said, and follows the calls.
            steps = [step for step in steps if isinstance(step, _Slot)]
            if isinstance(answer, str):
                steps.append(answer)
            else:
                known["structured"] = answer
        self._steps[place] = steps
        turn = Turn(parts=_parts(steps), **_about(reply, known.get("asked")) | known)
        if not turn.unseen_calls and (why := why_unseen(turn, self._called)):
            turn = attrs.evolve(turn, unseen_calls=why)
        self.turns.append(turn)
        if reply.failed:
            self.errors[index] = MODEL_FAILED
        self.awaits_approval = reply.paused or bool(self.pending)
        for earlier in self._changed - {place}:
            parts = _parts(self._steps[earlier])
            self.turns[earlier] = attrs.evolve(self.turns[earlier], parts=parts)
        self._changed.clear()

    def _carry_pending_calls(self) -> None:
        """Begin a turn. A result can then reach an earlier call only by its id, or if it waits."""
        self._recent = [slot for slot in self._recent if slot.call.status == "pending"]
        self._asked_about = set(self._recent)
        self._open = {}
        for slot in self._recent:
            self._wait_for_result(slot)

    def _new_parts(self, messages: Iterable[Message]) -> list[Part]:
        """A reply's parts, without those that a resumed run repeats before the call that waited."""
        parts = [part for message in messages for part in _said_and_called(message)]
        unknown: list[Part] = []
        for number, part in enumerate(parts if self.awaits_approval else ()):
            slot = self._by_id.get(part.id) if isinstance(part, ToolCall) else None
            if slot in self._asked_about:
                return unknown + parts[number:]
            if slot is None and not isinstance(part, str):
                unknown.append(part)
        return parts

    def take(self, parts: Iterable[Part]) -> list[str | _Slot]:
        """The texts and the new calls among some parts. Each result is put beside its call."""
        steps: list[str | _Slot | None] = []
        for part in parts:
            if isinstance(part, ToolResult):
                steps.append(self._add_result(part))
            else:
                steps.append(self._add_call(part) if isinstance(part, ToolCall) else part)
        return [step for step in steps if step is not None]

    def _add_call(self, call: ToolCall) -> _Slot | None:
        """A new call's slot, or None if the call was only listed again."""
        if slot := self._listed_before(call):
            if call.has_result or call.status != "ok":
                self._settle(slot, call)
            return None
        slot = _Slot(call, len(self.turns))
        self._called.add(call.name)
        self._recent.append(slot)
        if call.id is not None:
            self._by_id[call.id] = slot
        self._wait_for_result(slot)
        return slot

    def _listed_before(self, call: ToolCall) -> _Slot | None:
        """The slot of a call that waited for approval, or of an open one with the same id."""
        last = self._by_id.get(call.id)
        key = ("id", call.id) if last else ("name", call.name)
        for slot in self._open.get(key, ()) if self._asked_about else ():
            known = slot.call
            has_other_id = None not in (call.id, known.id) and call.id != known.id
            has_same_arguments = call.arguments in (known.arguments, {}, NOT_RECORDED)
            is_same = known.name == call.name and has_same_arguments and not has_other_id
            if is_same and slot in self._asked_about:
                return slot
        # Logs reuse ids, so the same id is the same call only while that has no result.
        if last is None or not last.is_open or key not in self._open:
            return None
        return last if content_of(last.call) == content_of(call) else None

    def _wait_for_result(self, slot: _Slot) -> None:
        call = slot.call
        for key in (("id", call.id), ("both", call.id, call.name), ("name", call.name), "any"):
            self._open.setdefault(key, collections.deque()).append(slot)

    def _add_result(self, result: ToolResult) -> _Slot | None:
        """Put a result beside its call. Returns a new slot if only the result was recorded."""
        if slot := self._oldest_open(result) or self._by_id.get(result.id):
            self._settle(slot, result)
        elif result.name is not None:
            outcome = (result.status, result.result, result.error)
            return self._add_call(ToolCall(result.name, NOT_RECORDED, result.id, *outcome))
        elif self._strict:
            raise UnknownShape("a tool's result answers no call, so the log has lost one")
        return None

    def _oldest_open(self, result: ToolResult) -> _Slot | None:
        """Logs reuse ids or have none, so a result goes to the oldest call that it can fit."""
        key: Any = "any" if result.name is None else ("name", result.name)
        if ("both", result.id, result.name) in self._open and result.id is not None:
            key = ("both", result.id, result.name)
        elif result.id in self._by_id:
            key = ("id", result.id)
        elif result.id is not None and result.name is None:
            key = ("id", None)
        waiting = self._open.get(key)
        while waiting and not waiting[0].is_open:
            waiting.popleft()
        return waiting[0] if waiting else None

    def _settle(self, slot: _Slot, outcome: ToolResult | ToolCall) -> None:
        """Record what became of a call. That holds even where the user answered otherwise."""
        call = slot.call
        status = outcome.status
        if slot in self._asked_about:
            self._asked_about.remove(slot)
            # Frameworks tell the model of a denial as they tell it of a failure.
            if status == "error" and self._approval is False:
                status = "denied"
        elif call.status == "denied" or (call.status == "error" and status == "ok"):
            status = call.status  # The result is then the text that explains it.
        result = call.result if outcome.result is NO_RESULT else outcome.result
        if call.has_result and call.status != "pending" and result != call.result:
            result = [call.result, result]
        waited = call.waited or (call.status == "pending" and status != "pending")
        error = outcome.error or call.error
        self._set(slot, status=status, result=result, error=error, waited=waited)

    def _set(self, slot: _Slot, **changes: Any) -> None:
        slot.call = attrs.evolve(slot.call, **changes)
        self._changed.add(slot.place)


def _stated_answer(reply: Reply) -> Any:
    """The answer that a reply gives apart from the text of its messages, if any."""
    if isinstance(reply.answer, str):
        return _without_reasoning(reply.answer)
    if reply.answer is not None:
        return reply.answer
    return reply.said[-1].structured if reply.said else None


def _said_and_called(message: Message) -> Iterator[Part]:
    has_calls = any(isinstance(part, ToolCall) for part in message.parts)
    for part in message.parts:
        if not isinstance(part, str):
            yield part
        elif message.role == "assistant":
            text = _without_reasoning(part)
            # Beside a call, empty text is how vendors write that there is none.
            if text or not has_calls:
                yield text


def _without_reasoning(text: str) -> str:
    """A model's text without what it wrote in `<think>` tags, which no user is shown."""
    if "think>" not in text:
        return text
    said = _THOUGHT.sub("", text)
    return text if said == text else said.strip()


def _parts(steps: Iterable[str | _Slot]) -> list[str | ToolCall]:
    return [step if isinstance(step, str) else step.recorded for step in steps]


def _about(reply: Reply, asked: Any) -> dict[str, Any]:
    """The fields of a turn, other than its parts, that its reply decides."""
    said = reply.said
    reason = (reply.finish_reason or "stop").lower()
    fields = {
        "usage": total_usage(reply.usage_by_call) if reply.usage is None else reply.usage,
        "retrieval": reply.retrieval,
        "calls_reported": reply.calls_reported,
        "unseen_calls": reply.unseen_calls,
        "refusal": reply.refusal or (said[-1].refusal if said else None),
        "cut_short": reply.cut_short or reason in _CUT_SHORT,
        "extra": reply.extra,
    }
    found = [message.passages for message in said if message.passages is not None]
    if found and reply.retrieval is None:
        fields["retrieval"] = retrieval_of(asked, [one for some in found for one in some])
    if reason not in _FINISHED:
        fields["extra"] = {"finish_reason": reply.finish_reason, **reply.extra}
    if reason in _REFUSED:
        words = next((message.text for message in reversed(said) if message.text), None)
        fields["refusal"] = fields["refusal"] or words or reply.finish_reason
    # A structured answer is often made by a call, which is then not listed as one.
    if reason in _CALLED and not calls_in(said) and _stated_answer(reply) is None:
        fields["unseen_calls"] = reply.unseen_calls or CALL_NOT_RECORDED
    return fields


def retrieval_of(query: Any, passages: Iterable[Any]) -> dict[str, Any]:
    """retrieval/v1 for some texts or documents. One with no id of its own gets its number."""
    candidates = []
    for number, passage in enumerate(passages, 1):
        if not isinstance(passage, dict):
            passage = {"text": passage}
        if passage.get("type") == "constructor" and isinstance(passage.get("kwargs"), dict):
            passage = passage["kwargs"]
        about = passage.get("metadata")
        fields = dict(about) if isinstance(about, dict) else {}
        fields |= {key: value for key, value in passage.items() if value is not None}
        doc_id = first(fields, "doc_id", "id", "doc_uri", "source")
        candidate = {"doc_id": str(number if doc_id is None else doc_id)}
        text = first(passage, "text", "page_content", "content", "context")
        if isinstance(text, str):
            candidate["text"] = text
        candidates.append(candidate)
    return {"query": query, "candidates": candidates}


@attrs.frozen
class Dialogue:
    """A list of messages, taken apart."""

    turns: list[Turn]
    """One for each time that the user spoke, answered or not."""
    opening: list[dict[str, Any]]
    """What the assistant said and called before the user spoke, as history."""
    instructions: str | None
    """The system and developer messages."""
    errors: dict[int, str] = attrs.Factory(dict)
    """Why the turns with these indexes failed."""


def read_dialogue(messages: Iterable[Message], *, calls_reported: bool = True) -> Dialogue:
    """A turn runs from the user's message, or several in a row, to the next."""
    instructions = []
    asked: list[list[Message]] = []
    replies: list[list[Message]] = [[]]  # The first is what came before the user spoke.
    for message in messages:
        if message.role == "system":
            instructions.append(message.text)
        elif message.role != "user":
            replies[-1].append(message)
        elif message.approval is not None:
            # Several calls that waited together are answered in one turn.
            is_repeat = bool(asked) and asked[-1][0].approval is not None
            if not is_repeat or any(one.role == "assistant" for one in replies[-1]):
                asked.append([message])
                replies.append([])
            replies[-1].append(Message("tool", message.parts))
        else:
            if results := message.without_text().parts:
                replies[-1].append(Message("tool", results))
            if not asked or replies[-1]:
                asked.append([])
                replies.append([])
            asked[-1].append(message)
    fold = Fold()
    for said, reply in zip(asked, replies[1:], strict=True):
        text = PARAGRAPH.join(filter(None, (one.text for one in said)))
        is_plain = len(reply) == 1 and reply[0] == Message("assistant", [reply[0].text or ""])
        if is_plain and said[0].approval is None:
            fold.add_text(reply[0].text, calls_reported=calls_reported, asked=text)
        else:
            fold.add_logged(Reply(reply, calls_reported=calls_reported), text, said[0].approval)
    system = PARAGRAPH.join(filter(None, instructions)) or None
    return Dialogue(fold.turns, as_history(replies[0]), system, fold.errors)


def after_last_user(messages: Sequence[Message], asked: str | None = None) -> list[Message]:
    """The reply in an agent's state, which has the whole history.

    An application may write notes in the user's name, so the reply begins after the message that
    is `asked` where there is one. A message that also carries a tool's result never begins it.
    """
    places = [
        place
        for place, message in enumerate(messages)
        if message.role == "user" and message.approval is None
    ]
    exact = [place for place in places if messages[place].text == asked]
    words_only = [place for place in places if not messages[place].without_text().parts]
    return list(messages[max(exact or words_only or [-1]) + 1 :])


def as_history(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Messages as `Conversation.history` has them. `read_messages` reads that form too."""
    # History is often the end of a longer one, cut between a call and its result.
    fold = Fold(strict=False)
    history: list[dict[str, Any]] = []
    for message in messages:
        slots = fold.take(message.without_text().parts)
        role = "user" if message.role == "tool" else message.role
        if slots:
            text = (message.text or None) if role == "assistant" else None
            history.append({"role": "assistant", "content": text, "tool_calls": slots})
        if message.text is not None and not (slots and role == "assistant"):
            history.append({"role": role, "content": message.text})
    for entry in history:  # Each call has its result only now.
        if "tool_calls" in entry:
            entry["tool_calls"] = [slot.recorded.to_data() for slot in entry["tool_calls"]]
    return history


def history_in(given: Any) -> list[dict[str, Any]]:
    """The `history` in a case's input, in any vendor's form, as ours. Raises ValueError."""
    items = inside(given, "history")
    if not isinstance(items, list) or not any(isinstance(i, dict) or is_message(i) for i in items):
        return []  # Any other kind of value under that key is the row's own business.
    try:
        return as_history(read_messages(items))
    except ValueError as error:
        raise placed('"history"', error) from None
