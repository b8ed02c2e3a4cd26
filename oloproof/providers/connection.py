"""HTTP to one endpoint: a deadline on each attempt, and a back-off that every thread shares."""

from __future__ import annotations

import itertools
import json
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from oloproof.model.errors import ProviderRefusedError, Unavailable, describe
from oloproof.model.words import count
from oloproof.providers import wire
from oloproof.providers.credentials import certificate_authorities
from oloproof.providers.failures import KeyRefused, RateLimited, Transient, failure, failure_within
from oloproof.providers.settings import Endpoint

if TYPE_CHECKING:
    import requests
    import tenacity

T = TypeVar("T")

FIRST_DELAY = 0.5
LONGEST_DELAY = 120
LARGEST_REPLY = 8 * 2**20
STOPPED = "the run stopped before the model answered"
_CHECK_AUTHORITIES = "name the authority's file in SSL_CERT_FILE or REQUESTS_CA_BUNDLE"
# In units of FIRST_DELAY. Together they outlast a quota that is counted by the minute.
_QUOTA_DELAYS = (2, 8, 32, 96)
_QUOTA_ROUNDS = 20


@attrs.define(kw_only=True, eq=False)
class _Attempt:
    """One request, between the thread that sends it and the thread that waits for it."""

    data: bytes
    timeout: float
    deadline: float
    streamed: bool
    received: queue.SimpleQueue[bytes | BaseException | None] = attrs.Factory(queue.SimpleQueue)
    """Pieces of the reply, and then None or what went wrong."""
    abandoned: bool = False


class Connection:
    """Safe to share between threads."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._changed = threading.Condition()
        self._closed = False
        self._resume_at = 0.0
        self._idle: list[requests.Session] = []  # A session serves one thread at a time.
        self._attempts: set[_Attempt] = set()
        self._ever_answered = False
        self._ever_gave_up = False
        self._successes = 0
        self._quota_is_spent = False

    def close(self) -> None:
        """Fail every waiting and later request, without waiting for any."""
        with self._changed:
            self._closed = True
            for attempt in self._attempts:
                attempt.received.put(Unavailable(STOPPED))
            idle = self._idle
            self._idle = []
            self._changed.notify_all()
        for session in idle:
            session.close()

    def complete(self, body: dict[str, Any], timeout: float, max_retries: int) -> wire.Completion:
        """Raises `Unavailable`, or `ProviderRefusedError` where no later request can succeed."""
        reply = self._retry(lambda: b"".join(self._exchange(body, timeout, False)), max_retries)
        return wire.read_completion(self.endpoint, _text(reply))

    def stream(self, body: dict[str, Any], timeout: float, max_retries: int) -> Iterator[bytes]:
        """The reply's bytes as they arrive. Once any has, a failure is no longer retried."""

        def begin() -> tuple[bytes, Iterator[bytes]]:
            pieces = self._exchange(body, timeout, True)
            return next(pieces, b""), pieces

        first, rest = self._retry(begin, max_retries)
        yield first
        yield from rest

    def _retry(self, attempt: Callable[[], T], max_retries: int) -> T:
        import tenacity

        # Where waiting has been tried and was no use, do not make every case sit through it.
        hopeless = self._quota_is_spent or (self._ever_gave_up and not self._ever_answered)
        attempts = 1 if hopeless else max_retries + 1
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Transient),
            stop=tenacity.stop_after_attempt(attempts),
            wait=_back_off,
            sleep=self._hold,
            reraise=True,
        )
        rounds = 0
        while True:
            rounds += 1
            successes_before = self._successes
            try:
                return retrying(attempt)
            except Transient as error:
                if isinstance(error, RateLimited) and attempts > len(_QUOTA_DELAYS):
                    self._quota_is_spent = not self._others_succeed(successes_before)
                    # The quota was renewed and other threads used it up, so our turn will come.
                    if not self._quota_is_spent and rounds < _QUOTA_ROUNDS:
                        continue
                self._ever_gave_up = True
                self._hold(error.delay or 0)
                made = count(rounds * attempts, "attempt")
                raise Unavailable(f"{error} (gave up after {made})") from None

    def _others_succeed(self, successes_before: int) -> bool:
        """A refusal comes sooner than a reply, so this waits for the requests now in flight."""
        with self._changed:
            in_flight = set(self._attempts)
            longest = max((attempt.timeout for attempt in in_flight), default=0)
            self._changed.wait_for(
                lambda: self._successes > successes_before or not in_flight & self._attempts,
                longest,
            )
            return self._successes > successes_before

    def _hold(self, seconds: float) -> None:
        """Keep every thread from sending, this one included."""
        with self._changed:
            self._resume_at = max(self._resume_at, time.monotonic() + seconds)

    def _exchange(self, body: dict[str, Any], timeout: float, streamed: bool) -> Iterator[bytes]:
        """One attempt. A socket's timeout restarts with each byte, so a second thread sends it."""
        data = json.dumps(body, ensure_ascii=False).encode(errors="replace")
        with self._changed:
            while not self._closed and (left := self._resume_at - time.monotonic()) > 0:
                self._changed.wait(left)
            if self._closed:
                raise Unavailable(STOPPED)
            deadline = time.monotonic() + timeout
            attempt = _Attempt(data=data, timeout=timeout, deadline=deadline, streamed=streamed)
            self._attempts.add(attempt)
        succeeded = False
        try:
            threading.Thread(
                target=self._send, args=(attempt,), name="oloproof-request", daemon=True
            ).start()
            while (piece := self._next_piece(attempt)) is not None:
                yield piece
            succeeded = True
        finally:
            attempt.abandoned = True
            with self._changed:
                self._attempts.discard(attempt)
                if succeeded:
                    self._successes += 1
                    self._quota_is_spent = False
                self._changed.notify_all()

    def _next_piece(self, attempt: _Attempt) -> bytes | None:
        try:
            piece = attempt.received.get(timeout=max(attempt.deadline - time.monotonic(), 0))
        except queue.Empty:
            raise self._late(attempt) from None
        if isinstance(piece, BaseException):
            raise piece
        return piece

    def _late(self, attempt: _Attempt) -> Transient:
        return Transient(f"{self.endpoint} timed out after {attempt.timeout:g} s; raise timeout=")

    # The methods below run on the attempt's own thread.

    def _send(self, attempt: _Attempt) -> None:
        credentials = self.endpoint.credentials
        try:
            key = credentials.current_key()
            try:
                self._post(attempt, key)
            except KeyRefused:
                if credentials.ask_for_key is None:
                    raise
                self._post(attempt, credentials.renew(key))
            attempt.received.put(None)
        except Exception as error:
            attempt.received.put(error)

    def _post(self, attempt: _Attempt, key: str) -> None:
        if attempt.abandoned:  # The key was slow to come, and nobody would read a paid reply.
            return
        with (
            self._session() as session,
            session.post(
                self.endpoint.url,
                data=attempt.data,
                headers=wire.headers(self.endpoint, key),
                auth=lambda request: request,  # Otherwise .netrc would replace the key.
                allow_redirects=False,  # Otherwise our headers would follow to another host.
                verify=certificate_authorities(),
                timeout=attempt.timeout + 1,  # This only ends a thread that was given up on.
                stream=True,
            ) as response,
        ):
            self._ever_answered = True
            pieces = self._read(response, attempt)
            first = next(pieces, b"")
            # A JSON object is no stream of events, and may be an error in spite of the status.
            if attempt.streamed and response.status_code == 200 and not first.startswith(b"{"):
                for piece in itertools.chain([first], pieces):
                    attempt.received.put(piece)
                return
            content = first + b"".join(pieces)
        problem: Exception | None
        if response.status_code == 200:
            problem = failure_within(self.endpoint, response.headers, _text(content))
        else:
            problem = failure(self.endpoint, response.status_code, response.headers, _text(content))
        if isinstance(problem, Transient) and (problem.delay or 0) > LONGEST_DELAY:
            raise Unavailable(f"{problem}. It asks for a wait of {problem.delay:.0f} s; run later")
        if problem is not None:
            raise problem
        attempt.received.put(content)

    def _read(self, response: requests.Response, attempt: _Attempt) -> Iterator[bytes]:
        pieces = response.iter_content(8192)
        if attempt.streamed:  # `iter_content` may wait until it has filled a piece.
            pieces = iter(lambda: response.raw.read1(8192, decode_content=True), b"")
        size = 0
        for piece in pieces:
            size += len(piece)
            if size > LARGEST_REPLY:
                raise Unavailable(f"{self.endpoint} sent more than 8 MiB")
            if attempt.abandoned or time.monotonic() > attempt.deadline:
                raise self._late(attempt)
            yield piece

    @contextmanager
    def _session(self) -> Iterator[requests.Session]:
        """Lend a session, and put its errors into words that hold no secret."""
        import requests
        import urllib3

        with self._changed:
            session = self._idle.pop() if self._idle else requests.Session()
        session.trust_env = self.endpoint.host != "localhost"  # Or HTTP_PROXY would get the key.
        session.cookies.clear()  # They could carry one conversation into the next.
        try:
            yield session
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise self._broken(error) from None
        except OSError as error:  # The file of certificate authorities is not there.
            raise ProviderRefusedError(f"{error}; {_CHECK_AUTHORITIES}") from None
        finally:
            with self._changed:
                if self._closed:
                    session.close()
                else:
                    self._idle.append(session)

    def _broken(self, error: BaseException) -> Unavailable:
        import ssl

        while error.__context__:  # The innermost says it plainly, and without the URL's query.
            error = error.__context__
        reason = self.endpoint.credentials.redact(describe(error))
        said = f"the connection to {self.endpoint} failed: {reason:.200}"
        if isinstance(error, ssl.SSLCertVerificationError):
            return Unavailable(f"{said}; for a private authority, {_CHECK_AUTHORITIES}")
        return Transient(said)


def _text(content: bytes) -> str:
    return content.decode("utf-8-sig", errors="replace")


def _back_off(state: tenacity.RetryCallState) -> float:
    import random

    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, Transient) and error.delay is not None:
        return error.delay
    retries = state.attempt_number - 1
    if isinstance(error, RateLimited):
        return FIRST_DELAY * _QUOTA_DELAYS[min(retries, len(_QUOTA_DELAYS) - 1)]
    # A generator of our own leaves the application's seeded one alone.
    jitter = random.SystemRandom().uniform(0.75, 1)
    return FIRST_DELAY * min(1 << retries, 16) * jitter
