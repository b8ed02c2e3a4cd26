"""Listen for model calls at the transports of httpx, httpx2 and requests, and undo that afterwards.

A context variable says whose call it is, so that threads and tasks of any number of conversations
can share one client. A live reply is passed on as it arrives, and a stream is replayed event by
event. A client whose transport never reaches the network, such as an ASGI one, is left alone.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import io
import itertools
import json
import os
import re
import threading
import types
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

import requests
import urllib3

from oloproof.model.calls import ModelCall
from oloproof.model.errors import OloproofError, Unavailable
from oloproof.providers.settings import NO_KEY, OFFLINE
from oloproof.providers.transport import RECORDER, pieces_of
from oloproof.reuse.recorder import LEFT_UNREAD, LiveCall, Recorder, endpoint_of, read_request

# The vendors' SDKs refuse to make a client without one of these.
_KEY_VARIABLES = (
    *("OPENAI_API_KEY", "AZURE_OPENAI_API_KEY", "OPENROUTER_API_KEY"),
    *("ANTHROPIC_API_KEY", "GEMINI_API_KEY"),
)
_OF_THE_ENCODING = ("content-encoding", "content-length")
OUTSIDE = "a model was called outside any conversation, and the run is offline"
_FAILED_AGAIN = "the call failed in the same way when it was recorded"
_OVERRUN = (
    "the application read more of a stream than the baseline did, and so more than was recorded; "
    "play it live, without reuse"
)
_NOBODY = object()

_listeners: list[Listener] = []
"""The last one is in force. With none, whatever is left of our wrappers only passes calls on."""
_installed = contextlib.ExitStack()
"""Puts the transports back, once the last listener has left."""
_installing = threading.Lock()
_being_sent: set[int] = set()
"""The ids of the requests that have been heard, so that a second wrapper passes them on."""


class Listener:
    """While it is entered, the process's model calls go to the recorder of whoever makes them."""

    def __init__(self, *, offline: bool, on_stray: Callable[[], None] = lambda: None) -> None:
        self.offline = offline
        self.on_stray = on_stray
        """Hears of each call that belongs to no conversation."""
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Listener:
        with _installing:
            if not _listeners:
                for name in ("httpx", "httpx2"):
                    if importlib.util.find_spec(name):
                        _install_in(importlib.import_module(name))
                _replace(requests.adapters.HTTPAdapter, "send", _around_requests)
            if self.offline and not OFFLINE.is_set():
                self._undo.enter_context(_needing_no_key())
            _listeners.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        with _installing:
            _listeners.remove(self)
            self._undo.close()
            if not _listeners:
                _installed.close()


@contextlib.contextmanager
def _needing_no_key() -> Iterator[None]:
    """A fork's secrets are unset or empty."""
    before = {name: os.environ.get(name) for name in _KEY_VARIABLES if not os.environ.get(name)}
    os.environ.update(dict.fromkeys(before, NO_KEY))
    OFFLINE.set()
    try:
        yield
    finally:
        OFFLINE.clear()
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _replace(owner: type, name: str, wrap: Callable[[Any], Any]) -> Any:
    """Wrap a method. If another library has since wrapped ours, it is theirs to put ours back."""
    original = owner.__dict__[name]

    def inner(instance: Any, *arguments: Any, **options: Any) -> Any:
        # What vcrpy puts in a method's place is no function, and works only once it is bound.
        return original.__get__(instance, owner)(*arguments, **options)

    wrapper = functools.wraps(getattr(owner, name))(wrap(inner))
    setattr(owner, name, wrapper)

    def restore() -> None:
        if owner.__dict__[name] is wrapper:
            setattr(owner, name, original)

    _installed.callback(restore)
    return wrapper


def _is_to_be_heard(request: Any) -> bool:
    if not _listeners or id(request) in _being_sent:
        return False
    return request.method == "POST" and endpoint_of(str(request.url)) is not None


@contextlib.contextmanager
def _sending(request: Any, call: LiveCall | None) -> Iterator[None]:
    _being_sent.add(id(request))
    try:
        with _noting_failure(call):
            yield
    finally:
        _being_sent.discard(id(request))


@contextlib.contextmanager
def _noting_failure(call: LiveCall | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if call is not None:
            call.failure = type(error).__name__
        raise


class _Playback:
    """A recorded reply, or the refusal of an offline run, as a transport gives it."""

    def __init__(self, call: ModelCall, recorder: Recorder) -> None:
        self._failure = call.failure
        self._recorder = recorder
        self.status = call.status
        self._body = call.reply.encode(errors="surrogateescape")
        self.headers = {"content-type": call.media_type} if call.media_type else {}
        if call.status >= 400:
            self.headers["retry-after-ms"] = "1"  # Nothing is gained by a back-off.

    def chunks(self, errors: types.ModuleType, usual_error: type[Exception]) -> Iterator[bytes]:
        """The body. One that broke off does so again, with the same class of `errors`."""
        yield from filter(None, re.split(rb"(?<=\n\n)|(?<=\r\n\r\n)", self._body))
        if self._failure == LEFT_UNREAD:
            self._recorder.doubt("how far a stream was read", _OVERRUN)
            raise usual_error(_OVERRUN)
        if self._failure is not None:
            raise self.error(errors, usual_error)

    def error(self, errors: types.ModuleType, usual_error: type[Exception]) -> Exception:
        kind = getattr(errors, str(self._failure), None)
        if isinstance(kind, type) and issubclass(kind, Exception):
            with contextlib.suppress(TypeError):  # Some take other arguments.
                return kind(_FAILED_AGAIN)
        return usual_error(_FAILED_AGAIN)


def _hear(url: str, headers: Mapping[str, Any], body: bytes | str) -> _Playback | LiveCall | None:
    """What to do with a request: play a reply back, send it and keep the reply, or just send it."""
    listener = _listeners[-1]
    recorder: Any = RECORDER.get(_NOBODY)
    is_owned = isinstance(recorder, Recorder) and not recorder.is_over
    request = read_request(url, headers, body, recorder.ignore if is_owned else ())
    if request is None:
        return None
    if recorder is None:  # The sender is our own, and keeps its own count.
        if listener.offline:
            raise Unavailable("it needs a live call, and the run is offline")
        return None
    if not is_owned:
        listener.on_stray()
        if listener.offline:
            raise OloproofError(OUTSIDE)
        return None
    try:
        heard = recorder.hear(request)
    except Unavailable as refusal:
        # An SDK would retry an exception, and wait in between. It takes this status as final.
        reply = json.dumps({"type": "error", "error": {"type": "offline", "message": str(refusal)}})
        heard = ModelCall(request="", reply=reply, status=400, media_type="application/json")
    return _Playback(heard, recorder) if isinstance(heard, ModelCall) else heard


def _copied(chunks: Iterator[bytes], call: LiveCall) -> Iterator[bytes]:
    with _noting_failure(call):
        for chunk in chunks:
            call.received.append(chunk)
            yield chunk
    call.failure = None


# Here are the wrappers for httpx and for httpx2, which are alike.


def _install_in(httpx: Any) -> None:
    for client, transport, method, around in (
        (httpx.Client, httpx.HTTPTransport, "handle_request", _around_sync),
        (httpx.AsyncClient, httpx.AsyncHTTPTransport, "handle_async_request", _around_async),
    ):
        wrap = functools.partial(around, httpx)
        ours = _replace(transport, method, wrap)
        above = functools.partial(_staying_above, transport, method, ours, wrap)
        _replace(client, "_transport_for_url", above)


def _around_sync(httpx: Any, send: Any) -> Any:
    def handle_request(transport: Any, request: Any) -> Any:
        if not _is_to_be_heard(request):
            return send(transport, request)
        heard = _hear(str(request.url), request.headers, request.read())
        if isinstance(heard, _Playback):
            return _played_back(httpx, heard)
        with _sending(request, heard):
            return _passed_on(httpx, heard, send(transport, request))

    return handle_request


def _around_async(httpx: Any, send: Any) -> Any:
    async def handle_async_request(transport: Any, request: Any) -> Any:
        if not _is_to_be_heard(request):
            return await send(transport, request)
        heard = _hear(str(request.url), request.headers, await request.aread())
        if isinstance(heard, _Playback):
            return _played_back(httpx, heard)
        with _sending(request, heard):
            return _passed_on(httpx, heard, await send(transport, request))

    return handle_async_request


def _played_back(httpx: Any, playback: _Playback) -> Any:
    if not playback.status:
        raise playback.error(httpx, httpx.ConnectError)
    body = _stream_type(httpx, _RecordedBody)(playback.chunks(httpx, httpx.ReadError))
    return httpx.Response(playback.status, headers=playback.headers, stream=body)


def _passed_on(httpx: Any, call: LiveCall | None, response: Any) -> Any:
    """A live reply is passed on decoded, so its headers must not say otherwise."""
    if call is None:
        return response
    call.status = response.status_code
    call.media_type = response.headers.get("content-type", "")
    headers = [pair for pair in response.headers.multi_items() if pair[0] not in _OF_THE_ENCODING]
    body = _stream_type(httpx, _LiveBody)(response, call)
    return httpx.Response(call.status, headers=headers, stream=body, extensions=response.extensions)


@functools.cache
def _stream_type(httpx: Any, body: type) -> Any:
    """Each library takes only streams of its own classes."""
    return type(body.__name__, (body, httpx.SyncByteStream, httpx.AsyncByteStream), {})


def _staying_above(
    kind: type, method: str, ours: Any, wrap: Callable[[Any], Any], choose: Any
) -> Callable[[Any, Any], Any]:
    """vcrpy puts its own method in the place of ours and never calls it, so we go around theirs."""

    def transport_for_url(client: Any, url: Any) -> Any:
        transport = choose(client, url)
        if not isinstance(transport, kind) or kind.__dict__[method] is ours:
            return transport
        if getattr(type(transport), method) is not getattr(kind, method):
            return transport  # A subclass may change the request, and must be heard after that.
        theirs = getattr(transport, method)
        heard = wrap(lambda _, request: theirs(request))
        return types.SimpleNamespace(**{method: functools.partial(heard, transport)})

    return transport_for_url


class _RecordedBody:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._chunks:
            yield chunk


class _LiveBody:
    """A response's stream, which is copied into its call as the application reads it."""

    def __init__(self, response: Any, call: LiveCall) -> None:
        self._response = response
        self._call = call
        self.close = response.close
        self.aclose = response.aclose

    def __iter__(self) -> Iterator[bytes]:
        return _copied(self._response.iter_bytes(), self._call)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _noting_failure(self._call):
            async with contextlib.aclosing(self._response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    self._call.received.append(chunk)
                    yield chunk
        self._call.failure = None


# Here is the wrapper for requests.


def _around_requests(send: Any) -> Any:
    def send_or_reuse(adapter: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        if not (_is_to_be_heard(request) and isinstance(request.body, bytes | str)):
            return send(adapter, request, *arguments, **options)
        heard = _hear(request.url, request.headers, request.body)
        if isinstance(heard, _Playback):
            if not heard.status:
                raise heard.error(requests.exceptions, requests.ConnectionError)
            chunks = heard.chunks(urllib3.exceptions, urllib3.exceptions.ProtocolError)
            body: Any = _File(chunks)
            raw = urllib3.HTTPResponse(body, heard.headers, heard.status, preload_content=False)
            _read_from(raw, chunks)
            return adapter.build_response(request, raw)
        with _sending(request, heard):
            response = send(adapter, request, *arguments, **options)
        if heard is not None:
            heard.status = response.status_code
            heard.media_type = response.headers.get("content-type", "")
            _read_from(response.raw, _copied(pieces_of(response.raw), heard))
        return response

    return send_or_reuse


class _File(io.RawIOBase):
    """What `response.raw.read` reads, which then also fails where the recording ends too soon."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._bytes = itertools.chain.from_iterable(chunks)

    def readinto(self, buffer: Any) -> int:
        piece = bytes(itertools.islice(self._bytes, len(buffer)))
        buffer[: len(piece)] = piece
        return len(piece)


def _read_from(raw: Any, chunks: Iterator[bytes]) -> None:
    """requests reads a body through `stream`, and our own transport through `read1`."""
    raw.stream = lambda *_, **__: chunks
    raw.read1 = lambda *_, **__: next(chunks, b"")
