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
import json
import os
import re
import threading
import types
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping
from typing import Any

import requests
import urllib3

from oloproof.model.calls import ModelCall
from oloproof.model.errors import OloproofError, Unavailable
from oloproof.providers.settings import NO_KEY, OFFLINE
from oloproof.providers.transport import RECORDER, pieces_of
from oloproof.reuse.recorder import LEFT_UNREAD, LiveCall, Recorder, may_reach_a_model, read_request

# The vendors' SDKs refuse to make a client without one of these.
_KEY_VARIABLES = (
    *("OPENAI_API_KEY", "AZURE_OPENAI_API_KEY", "OPENROUTER_API_KEY"),
    *("ANTHROPIC_API_KEY", "GEMINI_API_KEY"),
)
_OF_THE_ENCODING = ("content-encoding", "content-length")
OUTSIDE = "a model was called outside any conversation, and the run is offline"
_NOBODY = object()
_CHUNK = 65536

_listeners: list[Listener] = []
"""The last one is in force. With none, whatever is left of our wrappers only passes calls on."""
_installed = contextlib.ExitStack()
"""Puts the transports back, once the last listener has left."""
_installing = threading.Lock()
_being_sent: set[int] = set()
"""The ids of the requests that have been heard, so that a second wrapper passes them on."""


class Listener:
    """While it is entered, the process's model calls go to the recorder of whoever makes them."""

    def __init__(self, *, offline: bool) -> None:
        self.offline = offline
        self.conversations: set[Recorder] = set()
        """Those that are being played now."""
        self.on_stray: Callable[[], None] = lambda: None
        """Hears of each call that belongs to no conversation."""
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Listener:
        with _installing:
            if not _listeners:
                for name in ("httpx", "httpx2"):
                    if importlib.util.find_spec(name):
                        _Httpx(importlib.import_module(name)).install()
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

    def stray(self) -> None:
        # Our own threads make such calls only in set-ups and test bodies. Any other thread may
        # be working for any of the open conversations.
        thread = threading.current_thread()
        if thread is not threading.main_thread() and thread.name != "oloproof-conversation":
            for recorder in self.conversations.copy():
                recorder.doubt()
        self.on_stray()
        if self.offline:
            raise OloproofError(OUTSIDE)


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
    return may_reach_a_model(request.method, str(request.url))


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

    def __init__(self, call: ModelCall, recorder: Recorder | None) -> None:
        self._call = call
        self._recorder = recorder
        self.status = call.status
        self.headers = {"content-type": call.media_type} if call.media_type else {}
        if call.status >= 400:
            self.headers["retry-after-ms"] = "1"  # Nothing is gained by a back-off.

    def chunks(self, errors: types.ModuleType, usual_error: type[Exception]) -> Iterator[bytes]:
        """The body. One that broke off does so again, with the same class of `errors`."""
        body = self._call.reply.encode(errors="surrogateescape")
        yield from filter(None, re.split(rb"(?<=\n\n)|(?<=\r\n\r\n)", body))
        if self._call.failure is not None:
            raise self.error(errors, usual_error)

    def error(self, errors: types.ModuleType, usual_error: type[Exception]) -> Exception:
        if self._call.failure == LEFT_UNREAD and self._recorder is not None:
            return usual_error(self._recorder.overrun())
        kind = getattr(errors, self._call.failure or "", None)
        message = "the call failed in the same way when it was recorded"
        if isinstance(kind, type) and issubclass(kind, Exception):
            with contextlib.suppress(TypeError):  # Some take other arguments.
                return kind(message)
        return usual_error(message)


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
        listener.stray()
        return None
    try:
        heard = recorder.hear(request)
    except Unavailable as refusal:
        # An SDK would retry an exception, and wait in between. It takes this status as final.
        reply = json.dumps({"type": "error", "error": {"type": "offline", "message": str(refusal)}})
        heard = ModelCall(request="", reply=reply, status=400, media_type="application/json")
    return _Playback(heard, recorder) if isinstance(heard, ModelCall) else heard


def _decoded_headers(call: LiveCall, status: int, headers: Any) -> list[tuple[str, str]]:
    """Note how a live reply begins. It is passed on decoded, so its headers must not say else."""
    call.status = status
    call.media_type = headers.get("content-type", "")
    pairs = headers.multi_items() if hasattr(headers, "multi_items") else headers.items()
    return [(name, value) for name, value in pairs if name.lower() not in _OF_THE_ENCODING]


class _Httpx:
    """Our wrappers for httpx or for httpx2, which are alike."""

    def __init__(self, httpx: Any) -> None:
        self._httpx = httpx
        bases = (_Body, httpx.SyncByteStream, httpx.AsyncByteStream)
        self._body_type = type("Body", bases, {})

    def install(self) -> None:
        httpx = self._httpx
        for client, transport, method, wrap in (
            (httpx.Client, httpx.HTTPTransport, "handle_request", self._sync),
            (httpx.AsyncClient, httpx.AsyncHTTPTransport, "handle_async_request", self._async),
        ):
            ours = _replace(transport, method, wrap)
            above = functools.partial(_staying_above, transport, method, ours, wrap)
            _replace(client, "_transport_for_url", above)

    def _sync(self, send: Any) -> Any:
        def handle_request(transport: Any, request: Any) -> Any:
            if not _is_to_be_heard(request):
                return send(transport, request)
            heard = _hear(str(request.url), request.headers, request.read())
            if isinstance(heard, _Playback):
                return self._played_back(heard)
            with _sending(request, heard):
                return self._passed_on(heard, send(transport, request))

        return handle_request

    def _async(self, send: Any) -> Any:
        async def handle_async_request(transport: Any, request: Any) -> Any:
            if not _is_to_be_heard(request):
                return await send(transport, request)
            heard = _hear(str(request.url), request.headers, await request.aread())
            if isinstance(heard, _Playback):
                return self._played_back(heard)
            with _sending(request, heard):
                return self._passed_on(heard, await send(transport, request))

        return handle_async_request

    def _played_back(self, playback: _Playback) -> Any:
        httpx = self._httpx
        if not playback.status:
            raise playback.error(httpx, httpx.ConnectError)
        body = self._body_type(chunks=playback.chunks(httpx, httpx.ReadError))
        return httpx.Response(playback.status, headers=playback.headers, stream=body)

    def _passed_on(self, call: LiveCall | None, response: Any) -> Any:
        if call is None:
            return response
        return self._httpx.Response(
            response.status_code,
            headers=_decoded_headers(call, response.status_code, response.headers),
            stream=self._body_type(response=response, call=call),
            extensions=response.extensions,
        )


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


class _Body:
    """A response's stream, sync or async: recorded `chunks`, or a live `response` to copy."""

    def __init__(
        self, chunks: Iterator[bytes] | None = None, response: Any = None, call: Any = None
    ) -> None:
        self._chunks = chunks
        self._response = response
        self._call: LiveCall = call

    def __iter__(self) -> Iterator[bytes]:
        if self._chunks is not None:
            return self._chunks
        return _copied(self._response.iter_bytes(), self._call)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._chunks is not None:
            for chunk in self._chunks:
                yield chunk
            return
        with _noting_failure(self._call):
            async with contextlib.aclosing(self._response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    self._call.received.append(chunk)
                    yield chunk
        self._call.failure = None

    def close(self) -> None:
        if self._response is not None:
            self._response.close()

    async def aclose(self) -> None:
        if self._response is not None:
            await self._response.aclose()


def _copied(chunks: Iterator[bytes], call: LiveCall) -> Iterator[bytes]:
    with _noting_failure(call):
        for chunk in chunks:
            call.received.append(chunk)
            yield chunk
    call.failure = None


def _around_requests(send: Any) -> Any:
    def send_or_reuse(adapter: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        if not (_is_to_be_heard(request) and isinstance(request.body, bytes | str)):
            return send(adapter, request, *arguments, **options)
        heard = _hear(request.url, request.headers, request.body)
        if isinstance(heard, _Playback):
            if not heard.status:
                raise heard.error(requests.exceptions, requests.ConnectionError)
            chunks = heard.chunks(urllib3.exceptions, urllib3.exceptions.ProtocolError)
            return adapter.build_response(request, _Raw(chunks, heard.headers, heard.status))
        with _sending(request, heard):
            response = send(adapter, request, *arguments, **options)
        if heard is not None:
            live = response.raw
            chunks = _copied(pieces_of(live), heard)
            headers = _decoded_headers(heard, response.status_code, response.headers)
            response.raw = _Raw(chunks, dict(headers), response.status_code, live)
        return response

    return send_or_reuse


class _Raw(urllib3.HTTPResponse):
    """What requests reads a body from: recorded chunks, or those of a `live` response."""

    def __init__(
        self, chunks: Iterator[bytes], headers: Mapping[str, str], status: int, live: Any = None
    ) -> None:
        file: Any = _File(chunks)
        with_cookies = getattr(live, "_original_response", None)
        super().__init__(
            file, headers, status, preload_content=False, original_response=with_cookies
        )
        self._live = live

    def stream(self, amt: int | None = _CHUNK, decode_content: Any = None) -> Generator[bytes]:
        while chunk := self.read1(amt or _CHUNK):
            yield chunk

    def shutdown(self) -> None:
        if self._live is not None:
            self._live.shutdown()

    def close(self) -> None:
        super().close()
        if getattr(self, "_live", None) is not None:
            self._live.close()
            self._live.release_conn()


class _File(io.RawIOBase):
    """Chunks as the file that urllib3 reads a body from. A read gives at most one chunk."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = b""

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or next(self._chunks, b"")
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size

    def read1(self, size: int = _CHUNK) -> bytes:
        return self.read(size) or b""
