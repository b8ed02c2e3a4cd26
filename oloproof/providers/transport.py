"""Send one POST, and hand back the reply as it arrives, within a deadline and a size.

Judges, simulated users, `OpenAIChat` and `HttpChat` all send through here. Nothing is retried.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
import json
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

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
_AUTHORITY_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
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


class Response:
    """A reply, as it arrives from the thread that sent the request.

    Read it inside `with`, which hangs up on whatever is left unread.
    """

    def __init__(self, url: str, timeout: float) -> None:
        self.place = url.partition("?")[0]  # The query may hold a key.
        self.timeout = timeout
        self.status = 0
        self.headers: Mapping[str, str] = {}
        self.media_type = ""
        self.is_closed = False
        self.received: queue.SimpleQueue[bytes | Exception | None] = queue.SimpleQueue()
        """An empty piece once the headers have come, those of the body, then None or an error."""
        self._deadline = time.monotonic() + timeout
        self._taken = b""
        self._raw: Any = None

    def __enter__(self) -> Response:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.is_closed = True
        # It may have been read to its end, or be a stand-in that has no socket.
        with suppress(AttributeError, OSError, RuntimeError, ValueError):
            self._raw.shutdown()

    def fill(self, response: requests.Response) -> None:
        """Pass a reply on to the thread that waits for it. Only the sending thread calls this."""
        self._raw = response.raw
        self.status = response.status_code
        self.headers = response.headers
        self.media_type = self.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        most = _MOST_MEBIBYTES_STREAMED if self.media_type == EVENT_STREAM else _MOST_MEBIBYTES
        self.received.put(b"")
        size = 0
        for piece in pieces_of(response.raw):
            size += len(piece)
            if size > most * 2**20:
                raise Unavailable(f"{self.place} sent more than {most} MiB in one reply")
            if self.is_closed or time.monotonic() > self._deadline:
                raise self._late()
            self.received.put(piece)

    def take(self) -> bytes | None:
        """Wait for the next piece, but not past the deadline. After the last one it is None."""
        try:
            item = self.received.get(timeout=max(self._deadline - time.monotonic(), 0))
        except queue.Empty:
            item = self._late()
        except BaseException:  # It is Ctrl-C, or the conversation's own timeout.
            self.close()
            raise
        if isinstance(item, Exception):
            self.close()
            raise item
        if item is None:
            self.received.put(None)
        return item

    def _late(self) -> Transient:
        return Transient(
            f"the request timed out after {self.timeout:g} s: {self.place} is too slow, or down; "
            "raise timeout= if it is only slow"
        )

    def peek(self) -> bytes:
        """The beginning of the body, which can still be read whole afterwards."""
        self._taken = self._taken or self.take() or b""
        return self._taken

    def text(self) -> str:
        self._taken += b"".join(iter(self.take, None))
        return self._taken.decode("utf-8-sig", errors="replace")

    def events(self) -> Iterator[tuple[str, str]]:
        """Each event's name and data. A body that ends inside an event raises `Unavailable`."""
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
                yield event.event, event.data

    def _whole_events(self) -> Iterator[bytes]:
        """The body, checked at its end: the parser would drop half an event in silence."""
        tail = b"\n\n"
        for piece in itertools.chain([self._taken], iter(self.take, None)):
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
        return iter(functools.partial(raw.read1, _PIECE_BYTES, decode_content=True), b"")
    return filter(None, raw.stream(_PIECE_BYTES, decode_content=True))  # As vcrpy's stand-in needs.


def quoted(text: str) -> str:
    """The beginning of what a server sent, for an error. Servers echo the keys that they refuse."""
    return f"{' '.join(mask_keys(text[:4000]).split())!r:.400}"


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
        self._arriving: set[Response] = set()

    def close(self) -> None:
        """Fail every waiting and later request, without waiting for any."""
        with self._lock:
            self._closed = True
            for response in self._arriving:
                response.received.put(Unavailable(STOPPED))
            while self._idle:
                self._idle.pop().close()

    def post(
        self, url: str, body: Any, headers: Callable[[], Mapping[str, str]], timeout: float
    ) -> Response:
        """Send `body` as JSON. `timeout` covers everything, from `headers()` to the last byte.

        A socket's own timeout restarts with each byte, so a second thread does the sending.
        """
        data = json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")
        response = Response(url, timeout)
        with self._lock:
            if self._closed:
                raise Unavailable(STOPPED)
            self._arriving.add(response)
        send = functools.partial(self._send, url, data, headers, response)
        context = contextvars.copy_context()
        threading.Thread(
            target=context.run, args=(send,), name="oloproof-request", daemon=True
        ).start()
        response.take()
        return response

    # The methods below run on the request's own thread.

    def _send(
        self, url: str, data: bytes, headers: Callable[[], Mapping[str, str]], response: Response
    ) -> None:
        if self._given_cookies is not None:
            RECORDER.set(None)  # A conversation's own service is no model, whatever its path.
        given = self._given_cookies or {}
        try:
            all_headers = {"Content-Type": "application/json", **headers()}
            if response.is_closed:  # A key was slow to come, and nobody would read the reply.
                return
            with self._session(url) as session:
                replaced = session.cookies.keys()
                with session.post(
                    url,
                    data=data,
                    headers=all_headers,
                    cookies={name: value for name, value in given.items() if name not in replaced},
                    auth=lambda request: request,  # Otherwise .netrc would replace the key.
                    allow_redirects=False,  # Otherwise the headers would follow to another host.
                    # By itself, requests ignores SSL_CERT_FILE.
                    verify=next(filter(None, map(os.environ.get, _AUTHORITY_VARIABLES)), True),
                    timeout=response.timeout + 1,  # This only ends a thread that was given up on.
                    stream=True,
                ) as reply:
                    response.fill(reply)
            response.received.put(None)
        except Exception as error:
            response.received.put(_in_our_words(error, response.place))
        finally:
            with self._lock:
                self._arriving.discard(response)

    @contextmanager
    def _session(self, url: str) -> Iterator[requests.Session]:
        import requests

        with self._lock:
            session = self._idle.pop() if self._idle else requests.Session()
        session.trust_env = host_of(url) != "localhost"  # Otherwise HTTP_PROXY would get the key.
        if self._given_cookies is None:
            session.cookies.clear()  # They could carry one conversation into the next.
        elif self._jar is None:
            self._jar = session.cookies
        else:
            session.cookies = self._jar
        try:
            yield session
        finally:
            with self._lock:
                if self._closed or self._given_cookies is not None:
                    session.close()
                else:
                    self._idle.append(session)


def _in_our_words(error: Exception, place: str) -> Exception:
    """What a failure of requests means. Any other error stays as it is."""
    import ssl

    import requests
    import urllib3

    if isinstance(error, urllib3.exceptions.ProtocolError):
        return Transient(
            f"the reply from {place} was cut off: the connection closed before its end"
        )
    if isinstance(error, requests.RequestException | urllib3.exceptions.HTTPError):
        cause: BaseException = error
        while cause.__context__:  # The innermost says it plainly, and without the URL's query.
            cause = cause.__context__
        said = f"the connection to {place} failed: {mask_keys(describe(cause)):.200}"
        if isinstance(cause, ssl.SSLCertVerificationError):
            return Unavailable(f"{said}; for a private authority, {_CHECK_AUTHORITIES}")
        return Transient(said)
    if isinstance(error, OSError):  # The file of certificate authorities is not there.
        return ProviderRefusedError(f"{error}; {_CHECK_AUTHORITIES}")
    return error
