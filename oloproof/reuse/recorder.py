"""The model calls of one conversation or one judge: which are the same, reused, or kept.

A request is cut into pieces: its address, each parameter, each tool, each message and its headers.
Only their digests are kept. That is enough to match a request and to name the first piece that is
new, and no header or prompt is stored.
"""

from __future__ import annotations

import collections
import hashlib
import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import attrs

from oloproof.messages.fields import as_list
from oloproof.model.calls import ModelCall, Reuse, Tape
from oloproof.model.case import Judgment, Recording
from oloproof.model.codec import compact_json, digest
from oloproof.model.errors import Unavailable
from oloproof.privacy import Masker, keep_secret
from oloproof.providers.settings import host_of, is_credential, telling_headers

# The end of each known endpoint's path, with the keys that its body must have. A tool of the
# application's may post to `/messages` too, and must really run.
_ENDPOINTS: dict[str, set[str]] = {
    "/chat/completions": {"messages"},
    "/responses": {"model"},
    "/messages": {"model", "messages"},
    "/embeddings": {"input"},
    ":generateContent": {"contents"},
    ":streamGenerateContent": {"contents"},
    ":embedContent": {"content"},
    ":batchEmbedContents": {"requests"},
}
# These reach a model as well, so an offline run stops them, but they are not recorded.
_OTHER_ENDPOINTS: dict[str, set[str]] = {
    "/completions": {"model"},
    "/moderations": {"input"},
    "/rerank": {"model"},
    "/count_tokens": {"model"},
    "/audio/speech": {"model"},
    "/images/generations": {"prompt"},
    "/chat": {"model", "messages"},  # Ollama's own API, and Cohere's.
    "/generate": {"model", "prompt"},
    "/embed": {"model"},
    "/invoke": {"anthropic_version"},  # Anthropic's SDK, on Bedrock.
    "/invoke-with-response-stream": {"anthropic_version"},
    ":rawPredict": {"messages"},
    ":streamRawPredict": {"messages"},
}
_ALL_ENDPOINTS = _ENDPOINTS | _OTHER_ENDPOINTS

# The Agents SDK makes one up for each run. It only chooses the provider's cache.
_INCIDENTAL_PARAMETER = "prompt_cache_key"

_MESSAGE_LISTS = ("messages", "input", "contents")
_SYSTEM_PROMPTS = ("system", "instructions", "systemInstruction", "system_instruction")
_OWN_TOOL_TYPES = ("function", "custom", "namespace")
_OWN_TOOL_KEYS = {"functionDeclarations", "function_declarations"}
_HOSTED_PARAMETERS = ("web_search_options", "mcp_servers", "data_sources", "plugins")
_STATE_PARAMETERS = (
    *("previous_response_id", "conversation", "prompt"),
    *("background", "container", "cachedContent"),
)

# These are the reasons for which a call goes live, besides a piece that is new.
_HOSTED = "a tool that the provider runs"
_STATE = "state that the provider keeps"
_UNKNOWN_ENDPOINT = "an endpoint that is not recorded"
_EXTRA_CALL = "a call that the baseline did not make"
_USERS_VIEW = "what the simulated user was shown"

LEFT_UNREAD = "unread"
"""The failure of a stream that the application closed before its end."""
_LAST_EVENTS = ("[DONE]", "message_stop", "response.completed", "response.incomplete")


@attrs.frozen(kw_only=True)
class ModelRequest:
    """A request to a model, as far as it is compared."""

    digest: str
    pieces: dict[str, str]
    """Each piece's short digest with what a summary calls it, in the order of comparing."""
    unusable: str | None
    """Why its reply depends on more than the request, and so cannot be reused."""
    credentials: list[str] = attrs.field(repr=False)
    """The keys that it carries, which a server may echo."""


def endpoint_of(url: str) -> str | None:
    """A first look, which spares reading the body of a request that cannot be to a model."""
    path = urlsplit(url).path.rstrip("/")
    return next(filter(path.endswith, _ALL_ENDPOINTS), None)


def read_request(
    url: str, headers: Mapping[str, Any], content: bytes | str, ignore: Sequence[str]
) -> ModelRequest | None:
    """None for a request that is not to a model.

    What `ignore` matches in the body's text is left out, and so is a header that it matches whole.
    It never applies to the address or the model, whose versions are often dates too.
    """
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        return None
    end = endpoint_of(url)
    if end is None or not isinstance(body, dict) or not body.keys() >= _ALL_ENDPOINTS[end]:
        return None
    address = urlsplit(url)
    query = parse_qsl(address.query, keep_blank_values=True)
    host = host_of(url)
    port = None if host == "localhost" else address.port  # A test's server takes any free port.
    matched_query = sorted(pair for pair in query if not is_credential(pair[0]))
    matched_headers = [
        line
        for line in telling_headers(headers.items())
        if not any(re.fullmatch(pattern, line) for pattern in ignore)
    ]
    values = [
        ("the address", [host, port, address.path, matched_query]),
        ("the model", body.pop("model", None)),
        *_body_pieces(_ignoring(body, ignore) if ignore else body),
        ("the headers", matched_headers),
    ]
    # The order of keys counts here, since a model reads a schema's properties in order.
    digests = [hashlib.sha256(compact_json(value).encode()).hexdigest() for _, value in values]
    credentials = (value for name, value in (*query, *headers.items()) if is_credential(name))
    return ModelRequest(
        digest=digest(digests),
        pieces={whole[:8]: place for whole, (place, _) in zip(digests, values, strict=True)},
        unusable=_unusable(body) if end in _ENDPOINTS else _UNKNOWN_ENDPOINT,
        credentials=[str(value).rpartition(" ")[2] for value in credentials],
    )


def _ignoring(value: Any, patterns: Sequence[str]) -> Any:
    """Each text is searched by itself, so that no pattern can reach from one into the next."""
    if isinstance(value, str):
        for pattern in patterns:
            value = re.sub(pattern, "\0", value)
        return value
    if isinstance(value, dict):
        return {key: _ignoring(item, patterns) for key, item in value.items()}
    if isinstance(value, list):
        return [_ignoring(item, patterns) for item in value]
    return value


def _body_pieces(body: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Every part of the body but an incidental one, each with what to call it."""
    names = sorted(body.keys() - {_INCIDENTAL_PARAMETER})
    lists = [name for name in ("tools", *_MESSAGE_LISTS) if isinstance(body.get(name), list)]
    for name in names:
        if name in _SYSTEM_PROMPTS:
            yield "the system prompt", {name: body[name]}
        elif name not in lists:
            yield f"the parameter `{name}`", {name: body[name]}
    for name in lists:
        if name == "tools":
            for tool in body[name]:
                yield f"the definition of `{_name_in(tool) or 'a tool'}`", {name: tool}
            yield "the list of tools", [_name_in(tool) for tool in body[name]]
        else:
            called: dict[str, str] = {}
            for message in body[name]:
                yield _place_of(message, called), {name: message}
    yield "the list of parameters", names


def _objects_in(holder: dict[str, Any], *keys: str) -> list[dict[str, Any]]:
    """The objects in the lists under these keys, which may also hold a text, or nothing."""
    lists = (holder[key] for key in keys if isinstance(holder.get(key), list))
    return [item for items in lists for item in items if isinstance(item, dict)]


def _name_in(tool_or_call: Any) -> str | None:
    if not isinstance(tool_or_call, dict):
        return None
    name = tool_or_call.get("name") or _name_in(tool_or_call.get("function"))
    return name if isinstance(name, str) else None


def _place_of(message: Any, called: dict[str, str]) -> str:
    """What to call a message. `called` has the names of earlier calls by id, and gains its own."""
    if not isinstance(message, dict):
        return "the input"
    results = []
    for block in (message, *_objects_in(message, "content", "tool_calls", "parts")):
        answered = block.get("tool_call_id") or block.get("tool_use_id")
        if "output" in block:
            answered = block.get("call_id")
        if answered or "functionResponse" in block:
            name = called.get(str(answered)) or _name_in(block.get("functionResponse"))
            results.append(f"`{name}`" if name else "a tool")
        elif name := _name_in(block):
            called[str(block.get("call_id") or block.get("id"))] = name
    if results:
        return f"the result of {' or '.join(dict.fromkeys(results))}"
    if message.get("role") in ("system", "developer"):
        return "the system prompt"
    return "a user's message" if message.get("role") == "user" else "an assistant's message"


def _unusable(body: dict[str, Any]) -> str | None:
    refers = any(item.get("type") == "item_reference" for item in _objects_in(body, "input"))
    if refers or any(body.get(name) for name in _STATE_PARAMETERS):
        return _STATE
    if any(body.get(name) is not None for name in _HOSTED_PARAMETERS):
        return _HOSTED
    tools = as_list(body.get("tools") or [])
    return None if all(map(_is_run_by_the_application, tools)) else _HOSTED


def _is_run_by_the_application(tool: Any) -> bool:
    if not isinstance(tool, dict):
        return False
    if tool.get("type") is not None:
        return tool["type"] in _OWN_TOOL_TYPES
    return "name" in tool or tool.keys() <= _OWN_TOOL_KEYS


@attrs.define(kw_only=True, eq=False)
class LiveCall:
    """A call that has gone to the model. Its transport fills it in as the reply arrives."""

    request: ModelRequest
    turn: int | None
    status: int = 0
    media_type: str = ""
    received: list[bytes] = attrs.Factory(list)
    failure: str | None = LEFT_UNREAD
    """None once the reply has been read to its end."""

    def recorded(self) -> ModelCall | None:
        """The call as it is kept, or None if it cannot be played back."""
        reply = b"".join(self.received).decode(errors="surrogateescape")
        failure = self.failure
        is_begun_stream = reply and "event-stream" in self.media_type
        if failure == LEFT_UNREAD and self.status < 400 and not is_begun_stream:
            return None  # It was cancelled.
        if 300 <= self.status < 400:  # A redirect means nothing without its header.
            return None
        last_event = reply.rstrip().replace("\r", "").rpartition("\n\n")[2]
        if failure == LEFT_UNREAD and any(word in last_event for word in _LAST_EVENTS):
            failure = None  # SDKs stop reading at the last event.
        for credential in self.request.credentials:
            if credential in reply:
                keep_secret(credential, "key")
        return ModelCall(
            request=self.request.digest,
            reply=reply,
            status=self.status,
            media_type=self.media_type,
            failure=failure,
        )


class Recorder:
    """Hears the calls of one conversation, or of one evaluator on it. Any thread may use it.

    `source` is the baseline's tape for the very same trial, and no other is ever in reach.
    """

    def __init__(
        self,
        source: Tape,
        ignore: Sequence[str],
        *,
        keeps: bool,
        offline: bool,
        is_conversation: bool = True,
    ) -> None:
        self.ignore = ignore
        self.is_conversation = is_conversation
        self.turn: int | None = 0
        """The turn that is being answered: 0 outside any, and None while the user is writing."""
        self.is_over = False
        self._source = source
        self._keeps = keeps
        self._offline = offline
        self._lock = threading.Lock()
        self._unused: dict[str, collections.deque[ModelCall]] = {}
        for call in source.calls:
            self._unused.setdefault(call.request, collections.deque()).append(call)
        self._made: list[ModelCall | LiveCall] = []
        self._pieces: dict[str, str] = {}
        self._reused: list[int | None] = []
        self._live: list[int | None] = []
        """The turn of each call of either kind."""
        self._first_difference: str | None = None
        self._unusable: str | None = None
        self._refusal: str | None = None
        self._is_complete = True
        """Whether every call that the conversation may have made was heard here."""

    def hear(self, request: ModelRequest) -> ModelCall | LiveCall:
        """The baseline's reply, or else a call to make. Offline, that raises `Unavailable`."""
        with self._lock:
            if self.turn is not None:
                self._pieces |= request.pieces
            if request.unusable in (_HOSTED, _STATE):
                # The rest of the conversation rests on what only the provider knows.
                self._unused.clear()
            if request.unusable == _STATE:
                # An earlier reply's id may be asked for, which only a live call makes valid.
                self._unusable = _STATE
            if (reused := self._take(request.digest)) is not None:
                return reused
            self._go_live(request.unusable or self._new_in(request))
            call = LiveCall(request=request, turn=self.turn)
            if self._keeps and request.unusable is None:
                self._made.append(call)
            return call

    # Our own judges and simulated users come through these two, and not through a transport.

    def reply_to(self, request: str) -> str | None:
        with self._lock:
            reused = self._take(request)
            if reused is None and self.is_conversation:
                self._go_live(_USERS_VIEW)
        return None if reused is None else reused.reply

    def keep(self, request: str, reply: str) -> None:
        if self._keeps:
            with self._lock:
                self._made.append(ModelCall(request=request, reply=reply))

    def _take(self, request: str) -> ModelCall | None:
        if not (waiting := self._unused.get(request)):
            return None
        call = waiting.popleft()
        self._reused.append(self.turn)
        if self._keeps:
            self._made.append(call)
        return call

    def _go_live(self, place: str) -> None:
        self._differ(place)
        if self._offline:
            cause = self._first_difference if self.is_conversation else "an evaluator's request"
            self._refusal = self._refusal or needs_a_live_call(cause)
            raise Unavailable(self._refusal)
        self._live.append(self.turn)

    def _differ(self, place: str) -> None:
        """Note the first difference. A tape that cannot be used comes before any request's.

        The gate knows by it that the baseline's replies were masked, so nothing may hide that.
        """
        self._first_difference = self._first_difference or self._source.unusable or place

    def _new_in(self, request: ModelRequest) -> str:
        """The first piece of a request that the baseline's conversation never sent."""
        if self.turn is None:
            return _USERS_VIEW
        if not any(self._unused.values()):
            return _EXTRA_CALL
        known = set(self._source.pieces)
        new = (place for piece, place in request.pieces.items() if piece not in known)
        return next(new, "the number or order of the messages")

    def doubt(self, place: str, refusal: str | None) -> None:
        """Note that what was heard is not all of the conversation. A `refusal` makes it missing."""
        with self._lock:
            self._is_complete = False
            self._differ(place)
            self._refusal = self._refusal or refusal

    @property
    def live_calls(self) -> int:
        return len(self._live)

    def tape(self) -> Tape:
        """The calls since the last tape was taken. A reply that holds a key empties it."""
        with self._lock:
            made, self._made = self._made, []
            tape = Tape(pieces=tuple(self._pieces), saw_application=bool(self._pieces))
        if self._unusable:
            return tape.sealed().emptied(self._unusable)
        return Masker().record(attrs.evolve(tape, calls=_less_mended_errors(made)).sealed())

    def with_calls(self, judgment: Judgment) -> Judgment:
        """An evaluator's judgment, with the calls that were made since its last one."""
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            # The evaluator may have caught the error and given a verdict all the same.
            return Judgment(criterion=judgment.criterion, turn=judgment.turn, error=refusal)
        tape = self.tape() if self._made else None
        return attrs.evolve(judgment, tape=tape) if tape and tape.calls else judgment

    def outcome(self, recording: Recording) -> tuple[Recording, Reuse]:
        """What the conversation reused, and its recording as that leaves it."""
        with self._lock:
            reused = set(self._reused) - {None}
            live = set(self._live)
            turns = recording.conversation.turns if recording.conversation else ()
            # An `@system` answers all its turns in one call to it, so they cannot be told apart.
            if reused == {0} and not live - {0, None}:
                reused = {turn.index for turn in turns} | reused
                live = reused if 0 in live else live
            reuse = Reuse(
                reused_calls=len(self._reused),
                live_calls=len(self._live),
                untouched=bool(reused and self._is_complete and not (self._live or self._refusal)),
                first_difference=self._first_difference,
                free_turns=tuple(sorted(turn for turn in reused - live if turn is not None)),
                refused=self._refusal is not None,
            )
        if recording.conversation is not None:
            # A reused reply takes no time, so such a turn's latency would flatter the application.
            turns = tuple(
                attrs.evolve(turn, replies_reused=True, latency=None, first_token=None)
                if turn.index in reused
                else turn
                for turn in turns
            )
            conversation = attrs.evolve(recording.conversation, turns=turns)
            recording = attrs.evolve(recording, conversation=conversation)
        if self._refusal is not None:
            # The application may have caught the error and answered all the same.
            recording = attrs.evolve(recording, error=self._refusal, traceback=None, skipped=True)
        return recording, reuse


def needs_a_live_call(place: str | None) -> str:
    return f"it needs a live call, for {place}, and the run is offline"


def _less_mended_errors(made: Sequence[ModelCall | LiveCall]) -> tuple[ModelCall, ...]:
    """An error that a retry mended is left out, so that no later run waits out its back-off.

    Any other stays. Otherwise only the conversations that failed would get a second chance.
    """
    kept = []
    answered: set[tuple[str, int | None]] = set()
    for one in reversed(made):
        if isinstance(one, ModelCall):
            kept.append(one)
        elif (call := one.recorded()) is None:
            continue
        elif 200 <= call.status < 300:
            kept.append(call)
            answered.add((call.request, one.turn))
        elif (call.request, one.turn) not in answered:
            kept.append(call)
    return tuple(reversed(kept))
