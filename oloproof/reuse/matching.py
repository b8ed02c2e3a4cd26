"""Which HTTP requests are calls to a model, and when two of them are the very same.

A request is cut into pieces: its address, each parameter, each tool, each message and its headers.
Only their digests are kept. That is enough to match a request and to name the first piece that is
new, and no header or prompt is stored.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import attrs

from oloproof.model.codec import compact_json, digest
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
_PATH_ENDS = (*_ENDPOINTS, *_OTHER_ENDPOINTS)

# The Agents SDK makes one up for each run. It only chooses the provider's cache.
_INCIDENTAL_PARAMETER = "prompt_cache_key"

_MESSAGE_LISTS = ("messages", "input", "contents")
_SYSTEM_PROMPTS = ("system", "instructions", "systemInstruction", "system_instruction")
_OWN_TOOL_TYPES = ("function", "custom", "namespace")
_OWN_TOOL_KEYS = {"name", "functionDeclarations", "function_declarations"}
_HOSTED_PARAMETERS = ("web_search_options", "mcp_servers", "data_sources", "plugins")
_STATE_PARAMETERS = (
    *("previous_response_id", "conversation", "prompt"),
    *("background", "container", "cachedContent"),
)

HOSTED = "a tool that the provider runs"
STATE = "state that the provider keeps"
UNKNOWN_ENDPOINT = "an endpoint that is not recorded"


@attrs.frozen
class Piece:
    digest: str
    place: str
    """What to call it in a summary, such as "the system prompt"."""


@attrs.frozen(kw_only=True)
class ModelRequest:
    """A request to a model, as far as it is compared."""

    digest: str
    pieces: tuple[Piece, ...] = ()
    """In the order in which a difference is looked for."""
    unusable: str | None = None
    """Why its reply depends on more than the request, and so cannot be reused."""
    credentials: tuple[str, ...] = attrs.field(default=(), repr=False)
    """The keys that it carries, which a server may echo."""


def may_reach_a_model(method: str | None, url: str) -> bool:
    """A first look, which spares reading the body of any other request."""
    return method == "POST" and urlsplit(url).path.rstrip("/").endswith(_PATH_ENDS)


def read_request(
    url: str, headers: Mapping[str, Any], content: bytes | str, ignore: Sequence[str]
) -> ModelRequest | None:
    """None for a request that is not to a model.

    What `ignore` matches in the body's text is left out, and so is a header that it matches whole.
    It never applies to the address or the model, whose versions are often dates too.
    """
    address = urlsplit(url)
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        return None
    end = next((end for end in _PATH_ENDS if address.path.rstrip("/").endswith(end)), None)
    if end is None or not isinstance(body, dict):
        return None
    if not body.keys() >= (_ENDPOINTS | _OTHER_ENDPOINTS)[end]:
        return None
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
    digests = [_digest(value) for _, value in values]
    return ModelRequest(
        digest=digest(digests),
        pieces=tuple(
            Piece(whole[:8], place) for whole, (place, _) in zip(digests, values, strict=True)
        ),
        unusable=_unusable(body) if end in _ENDPOINTS else UNKNOWN_ENDPOINT,
        credentials=tuple(
            str(value).rpartition(" ")[2]
            for name, value in (*query, *headers.items())
            if is_credential(name)
        ),
    )


def _digest(value: Any) -> str:
    """The order of keys counts here, since a model reads a schema's properties in order."""
    return hashlib.sha256(compact_json(value).encode()).hexdigest()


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


def _name_in(tool_or_call: Any) -> str | None:
    if not isinstance(tool_or_call, dict):
        return None
    name = tool_or_call.get("name") or _name_in(tool_or_call.get("function"))
    return name if isinstance(name, str) else None


def _place_of(message: Any, called: dict[str, str]) -> str:
    """What to call a message. `called` has the names of earlier calls by id, and gains its own."""
    if not isinstance(message, dict):
        return "the input"
    blocks = [message]
    for key in ("content", "tool_calls", "parts"):
        if isinstance(message.get(key), list):
            blocks += [block for block in message[key] if isinstance(block, dict)]
    results = []
    for block in blocks:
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
    items = body["input"] if isinstance(body.get("input"), list) else []
    refers = any(isinstance(item, dict) and item.get("type") == "item_reference" for item in items)
    if refers or any(body.get(name) for name in _STATE_PARAMETERS):
        return STATE
    tools = body["tools"] if isinstance(body.get("tools"), list) else []
    if any(body.get(name) is not None for name in _HOSTED_PARAMETERS):
        return HOSTED
    return None if all(map(_is_run_by_the_application, tools)) else HOSTED


def _is_run_by_the_application(tool: Any) -> bool:
    if not isinstance(tool, dict):
        return False
    if tool.get("type") is not None:
        return tool["type"] in _OWN_TOOL_TYPES
    return "name" in tool or tool.keys() <= _OWN_TOOL_KEYS
