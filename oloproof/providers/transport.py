"""Send one POST, and hand back the reply as it arrives, within a deadline and a size.

Judges, simulated users, `OpenAIChat` and `HttpChat` all send through here. Nothing is retried.
"""

from __future__ import annotations

import contextvars
import json
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import attrs

from oloproof.model.errors import ProviderRefusedError, Unavailable, describe
from oloproof.privacy import mask_keys
from oloproof.providers.settings import host_of

if TYPE_CHECKING:
    import requests

RECORDER: contextvars.ContextVar[Any] = contextvars.ContextVar("oloproof_recorder")
"""In a run that records or reuses, the recorder of the conversation or evaluator that is running.

It is None around our own requests that must not be heard as the application's model calls.
"""

EVENT_STREAM = "text/event-stream"
DONE = "[DONE]"
"""The data with which OpenAI, and many after it, end a stream."""
STOPPED = "the run stopped before the model answered"

# A stream wraps each token in an event of a few hundred bytes, so it is allowed more.
_MOST_MEBIBYTES = 8
_MOST_MEBIBYTES_STREAMED = 32
_MOST_EVENTS = 250_000
_PIECE_BYTES = 8192
_CHECK_AUTHORITIES = "name the authority's file in SSL_CERT_FILE or REQUESTS_CA_BUNDLE"


@contextmanager
def heard_by(recorder: Any) -> Iterator[None]:
    """Give the model calls that are made inside this block to a recorder, or to none."""
    token = RECORDER.set(recorder)
    try:
        yield
    finally:
        RECORDER.reset(token)


class Transient(Unavailable):
    """A failure that may pass. `delay` is how long the server asked us to wait."""

    def __init__(self, message: str, delay: float | None = None) -> None:
        super().__init__(message)
        self.delay = delay


@attrs.frozen
class Event:
    """A server-sent event."""

    name: str
    data: str


@attrs.frozen(kw_only=True)
class Response:
    """A reply whose headers have come. Its body can be read once."""

    status: int
    headers: Mapping[str, str]
    pieces: Iterator[bytes]

    @property
    def media_type(self) -> str:
        return self.headers.get("Content-Type", "").partition(";")[0].strip().lower()

    def text(self) -> str:
        return b"".join(self.pieces).decode("utf-8-sig", errors="replace")

    def events(self) -> Iterator[Event]:
        """Each event as soon as it is whole. A body that ends inside one raises `Unavailable`."""
        import httpx2

        # Of the parsers of events, this one keeps a name with no data, which ends some streams.
        body = httpx2.Response(
            200,
            headers={"Content-Type": f"{EVENT_STREAM}; charset=utf-8-sig"},
            content=self._whole_events(),
            request=httpx2.Request("POST", "/"),
        )
        for number, event in enumerate(httpx2.EventSource(body, max_event_size=None)):
            if number == _MOST_EVENTS:
                raise Unavailable(f"the stream had not ended after {_MOST_EVENTS:,} events")
            if event.data or event.event != "message":
                yield Event(event.event, event.data)

    def _whole_events(self) -> Iterator[bytes]:
        """The body, checked at its end: the parser would drop half an event in silence."""
        tail = b"\n\n"
        for piece in self.pieces:
            tail = (tail + piece)[-16:]
            yield piece
        if tail.rstrip().endswith(DONE.encode()):
            yield b"\n\n"
        elif not tail.endswith((b"\n\n", b"\r\r", b"\n\r\n")):
            raise Unavailable("the stream was cut off in the middle of an event")


def pieces_of(raw: Any) -> Iterator[bytes]:
    """The decoded body of a response of requests, each piece as soon as it arrives."""
    import urllib3

    if isinstance(raw, urllib3.HTTPResponse):
        # Unlike `stream`, `read1` does not wait until it has filled a piece.
        yield from iter(lambda: raw.read1(_PIECE_BYTES, decode_content=True), b"")
    else:  # It is a stand-in, such as vcrpy's.
        yield from filter(None, raw.stream(_PIECE_BYTES, decode_content=True))


def quoted(text: str) -> str:
    """The beginning of what a server sent, for an error. Servers echo the keys that they refuse."""
    return f"{' '.join(mask_keys(text[:4000]).split())!r:.400}"


@attrs.define(kw_only=True, eq=False)
class _Exchange:
    """One request, between the thread that sends it and the thread that waits for it."""

    url: str
    data: bytes
    headers: Callable[[], Mapping[str, str]]
    timeout: float
    deadline: float
    received: queue.SimpleQueue[Any] = attrs.Factory(queue.SimpleQueue)
    """The response, then the pieces of its body, and then None or an exception."""
    abandoned: bool = False

    @property
    def place(self) -> str:
        """The URL without its query, which may hold a key."""
        return self.url.partition("?")[0]

    def take(self) -> Any:
        """Wait for the next thing that is received, but not past the deadline."""
        try:
            item = self.received.get(timeout=max(self.deadline - time.monotonic(), 0))
        except queue.Empty:
            raise self.late() from None
        if isinstance(item, BaseException):
            raise item
        return item

    def late(self) -> Transient:
        return Transient(
            f"the request timed out after {self.timeout:g} s: {self.place} is too slow, or down; "
            "raise timeout= if it is only slow"
        )


class Transport:
    """Sends requests from any number of threads, with no cookies and on reused connections.

    With `cookies` it serves one conversation instead. It starts with those, keeps the server's,
    and opens a new connection each time: a server may close an idle one just as we reuse it, and
    a turn must not be sent twice.
    """

    def __init__(self, cookies: Mapping[str, str] | None = None) -> None:
        self._given_cookies = cookies
        self._jar: requests.cookies.RequestsCookieJar | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._idle: list[requests.Session] = []  # A session serves one thread at a time.
        self._exchanges: set[_Exchange] = set()

    def close(self) -> None:
        """Fail every waiting and later request, without waiting for any."""
        with self._lock:
            self._closed = True
            for exchange in self._exchanges:
                exchange.received.put(Unavailable(STOPPED))
            while self._idle:
                self._idle.pop().close()

    @contextmanager
    def post(
        self, url: str, body: Any, headers: Callable[[], Mapping[str, str]], timeout: float
    ) -> Iterator[Response]:
        """Send `body` as JSON. `timeout` covers everything, from `headers()` to the last byte.

        A socket's own timeout restarts with each byte, so a second thread does the sending.
        """
        exchange = _Exchange(
            url=url,
            data=json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace"),
            headers=headers,
            timeout=timeout,
            deadline=time.monotonic() + timeout,
        )
        with self._lock:
            if self._closed:
                raise Unavailable(STOPPED)
            self._exchanges.add(exchange)
        response = None
        try:
            context = contextvars.copy_context()
            threading.Thread(
                target=context.run, args=(self._run, exchange), name="oloproof-request", daemon=True
            ).start()
            response = exchange.take()
            yield Response(
                status=response.status_code,
                headers=response.headers,
                pieces=iter(exchange.take, None),
            )
        finally:
            exchange.abandoned = True
            with self._lock:
                self._exchanges.discard(exchange)
            if response is not None:
                # It may have been read to its end, or be a stand-in that has no socket.
                with suppress(AttributeError, OSError, RuntimeError, ValueError):
                    response.raw.shutdown()

    # The methods below run on the exchange's own thread.

    def _run(self, exchange: _Exchange) -> None:
        if self._given_cookies is not None:
            RECORDER.set(None)  # A conversation's own service is no model, whatever its path.
        try:
            headers = exchange.headers()
            if not exchange.abandoned:  # If a key was slow to come, nobody would read the reply.
                with self._session(exchange) as session:
                    self._send(exchange, session, headers)
            exchange.received.put(None)
        except Exception as error:
            exchange.received.put(error)

    def _send(
        self, exchange: _Exchange, session: requests.Session, headers: Mapping[str, str]
    ) -> None:
        replaced = session.cookies.keys()
        given = self._given_cookies or {}
        with session.post(
            exchange.url,
            data=exchange.data,
            headers={"Content-Type": "application/json", **headers},
            cookies={name: value for name, value in given.items() if name not in replaced},
            auth=lambda request: request,  # Otherwise .netrc would replace the key.
            allow_redirects=False,  # Otherwise the headers would follow to another host.
            verify=_certificate_authorities(),
            timeout=exchange.timeout + 1,  # This only ends a thread that was given up on.
            stream=True,
        ) as response:
            exchange.received.put(response)
            is_stream = EVENT_STREAM in response.headers.get("Content-Type", "").lower()
            most = _MOST_MEBIBYTES_STREAMED if is_stream else _MOST_MEBIBYTES
            size = 0
            for piece in pieces_of(response.raw):
                size += len(piece)
                if size > most * 2**20:
                    raise Unavailable(f"{exchange.place} sent more than {most} MiB in one reply")
                if exchange.abandoned or time.monotonic() > exchange.deadline:
                    raise exchange.late()
                exchange.received.put(piece)

    @contextmanager
    def _session(self, exchange: _Exchange) -> Iterator[requests.Session]:
        """Lend a session, and put its errors into our own words."""
        import requests
        import urllib3

        with self._lock:
            session = self._idle.pop() if self._idle else requests.Session()
        session.trust_env = host_of(exchange.url) != "localhost"  # Or HTTP_PROXY would get the key.
        if self._given_cookies is None:
            session.cookies.clear()  # They could carry one conversation into the next.
        elif self._jar is None:
            self._jar = session.cookies
        else:
            session.cookies = self._jar
        try:
            yield session
        except urllib3.exceptions.ProtocolError:
            raise Transient(
                f"the reply from {exchange.place} was cut off: the connection closed before its end"
            ) from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise _broken(exchange.place, error) from None
        except OSError as error:  # The file of certificate authorities is not there.
            raise ProviderRefusedError(f"{error}; {_CHECK_AUTHORITIES}") from None
        finally:
            with self._lock:
                if self._closed or self._given_cookies is not None:
                    session.close()
                else:
                    self._idle.append(session)


def _broken(place: str, error: BaseException) -> Unavailable:
    import ssl

    while error.__context__:  # The innermost says it plainly, and without the URL's query.
        error = error.__context__
    said = f"the connection to {place} failed: {mask_keys(describe(error)):.200}"
    if isinstance(error, ssl.SSLCertVerificationError):
        return Unavailable(f"{said}; for a private authority, {_CHECK_AUTHORITIES}")
    return Transient(said)


def _certificate_authorities() -> str | bool:
    """The `verify` argument for `requests`, which by itself ignores SSL_CERT_FILE."""
    for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        if path := os.environ.get(variable):
            return path
    return True
