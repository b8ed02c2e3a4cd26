"""Get a reply from one model, and decide what each failure means.

It may mean trying again, changing a parameter, losing one value, or stopping the run. An outage
that lasts is not waited for.
"""

from __future__ import annotations

import json
import math
import re
import threading
import time
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from oloproof.model.errors import ProviderRefusedError, Unavailable
from oloproof.model.words import count
from oloproof.providers import wire
from oloproof.providers.settings import COMPATIBLE, Endpoint, Settings
from oloproof.providers.transport import EVENT_STREAM, Response, Transient, Transport, quoted

if TYPE_CHECKING:
    import tenacity

FIRST_DELAY = 0.5
LONGEST_DELAY = 120
# In units of FIRST_DELAY. Together they outlast a quota that is counted by the minute.
_QUOTA_DELAYS = (2, 8, 32, 96)
_QUOTA_ROUNDS = 20

# After this many requests in a row have failed, retries stop. After twice as many, if trying once
# has also wasted some seconds, requests are no longer sent.
_FAILURES_IN_OUTAGE = 3
_MOST_WASTED_SECONDS = 10
_SHORTEST_REST = 30

OTHER_NAMES = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
"""The two names of the token limit. A server that refuses one may take the other."""

_OVERFLOW = (
    "context_length_exceeded|exceed_context_size_error|prompt is too long|Request too large"
    "|maximum context length is|exceeds the maximum number of tokens"
    "|greater than max_model_len|longer than the context length"
)
_SPENT = (
    "insufficient_quota|credit_balance_exhausted|credit balance is too low"
    "|(organization_usage|organization_spend|project_spend)_limit_exceeded"
    r'|(enforced|contract)_spend_limit_reached|"quotaId":\s*"[^"]{0,200}(PerDay|Daily)'
    "|reached your specified (workspace )?API usage limits|budget_exceeded|crossed budget"
)
# LiteLLM and OpenRouter answer 400 where others answer 404.
_UNKNOWN_MODEL = "Invalid model name passed in|is not a valid model ID"
_NEEDS_RESPONSES_API = "only supported in v1/responses|not supported in the v1/chat/completions"
# vLLM refuses a request whose prompt fits, if the prompt and the token limit together do not.
_LIMIT_TOO_HIGH = "max_(completion_)?tokens|output tokens|in the completion"
_MODERATED = "flagged_input|requires moderation|was flagged|content_policy_violation"
_BAD_KEY = "API_KEY_INVALID|API key not valid|valid API key"  # Gemini's come as 400.


class RateLimited(Transient):
    """HTTP 429 with no word on how long to wait."""


class NotAsked(Unavailable):
    """The request was not sent, since the model is in an outage."""


class KeyRefused(ProviderRefusedError):
    """A refusal that a fresh token may cure."""


class NeedsResponsesApi(Exception):
    """The model exists, but OpenAI's Chat Completions API does not serve it."""


class LimitTooHigh(Unavailable):
    """The context cannot hold the prompt together with a reply as long as the token limit."""


class Rejected(Unavailable):
    """A request that the server would not take. `complaint` may name the field at fault."""

    def __init__(self, message: str, complaint: str) -> None:
        super().__init__(message)
        self.complaint = complaint


def _check(endpoint: Endpoint, response: Response) -> None:
    """Raise what a reply's error means. Envelopes vary, so codes are sought in the whole body."""
    status = response.status
    body = response.text()
    error = _error_in(body)
    if status == 200:
        if not error:
            return
        # A gateway sends its headers before the model works, and the real status comes later.
        code = str(error.get("code"))
        status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else 200
        body = json.dumps(error, ensure_ascii=False)
    message = str(error.get("message") or body)
    said = f"{endpoint} answered HTTP {status}: {quoted(message)}"
    override = response.headers.get("x-should-retry")
    delay = _delay(response.headers, body)
    # This comes first because its body quotes the prompt, in which any other code could stand.
    if status == 403 and re.search(_MODERATED, body):
        raise Unavailable(f"the provider's moderation refused this prompt: {said}")
    if status == 402 and delay is not None:  # OpenRouter holds credit for requests in flight.
        raise Transient(said, delay)
    if status == 402 or (status in (400, 403, 422, 429) and re.search(_SPENT, body)):
        raise ProviderRefusedError(f"{said}. The quota or credit is spent; raise it and run again")
    if status == 413 or re.search(_OVERFLOW, body):
        overflow = LimitTooHigh if re.search(_LIMIT_TOO_HIGH, body) else Unavailable
        raise overflow(f"the prompt overflowed the model's context or size limit: {said}")
    if override == "true" or (override != "false" and (status in (408, 409, 429) or status >= 500)):
        raise RateLimited(said) if status == 429 and delay is None else Transient(said, delay)
    if status in (401, 403) or (status == 400 and re.search(_BAD_KEY, body)):
        refusal = KeyRefused if status == 401 or "expired" in body.lower() else ProviderRefusedError
        advice = "Check the key" if endpoint.key else "No key was sent, unless as a header; put one"
        raise refusal(f"{said}. {advice} in {endpoint.key_source}")
    if status in (400, 404) and endpoint.api == "chat" and re.search(_NEEDS_RESPONSES_API, body):
        raise NeedsResponsesApi(said)
    if status == 404 or (status == 400 and re.search(_UNKNOWN_MODEL, body)):
        raise ProviderRefusedError(
            f"{said}. Check the model's name, and the base URL, which usually ends in /v1"
        )
    if 300 <= status < 400:
        raise Unavailable(f"{said}. A redirect is never followed; set base_url to its target")
    if error.get("code") == "content_filter":
        raise Unavailable(f"the provider's content filter refused the prompt: {said}")
    if status in (400, 422):
        raise Rejected(said, str(error.get("param") or message))
    raise Unavailable(said)


def _error_in(body: str) -> dict[str, Any]:
    """The error in any vendor's envelope. It is empty where the body has none."""
    try:
        data = json.loads(body)
        data = data[0] if isinstance(data, list) else data
        error = data.get("error") or data["choices"][0]["error"] or {}
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return {}
    return error if isinstance(error, dict) else {"message": error}


def _delay(headers: Mapping[str, str], body: str) -> float | None:
    from email.utils import parsedate_to_datetime

    for read in (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
        lambda: float(re.findall(r'"retryDelay":\s*"([\d.]+)s"', body)[0]),
    ):
        try:
            seconds: float = read()  # type: ignore[no-untyped-call]
        except (LookupError, OverflowError, ValueError):
            continue
        if 0 <= seconds < math.inf:
            return seconds
    return None


class _Outage:
    """The requests that have been given up since one last succeeded."""

    def __init__(self) -> None:
        self._began = 0.0
        self._failures = 0
        self._cause = ""
        self._wasted = 0.0
        """The seconds spent on requests that were only tried once."""
        self._next_try: float | None = None
        """Set once requests are no longer sent. One may go at this time, to see if it is over."""

    def allows_retries(self) -> bool:
        """Raises `NotAsked` if a request does not get even one attempt."""
        if self._next_try is not None:
            if time.monotonic() < self._next_try:
                raise NotAsked(f"{self._cause} (not asked again during this outage)")
            self._rest()
        return self._failures < _FAILURES_IN_OUTAGE

    def add(self, cause: str, wasted: float, timeout: float, is_hopeless: bool) -> None:
        self._began = self._began or time.monotonic()
        self._failures = max(self._failures + 1, _FAILURES_IN_OUTAGE if is_hopeless else 0)
        self._cause = cause
        self._wasted += wasted
        is_costly = self._wasted >= min(timeout, _MOST_WASTED_SECONDS)
        if self._failures >= 2 * _FAILURES_IN_OUTAGE and is_costly:
            self._rest()

    def _rest(self) -> None:
        """Send nothing for as long again as the outage has lasted. A day has at most 12 rests."""
        now = time.monotonic()
        self._next_try = now + max(now - self._began, _SHORTEST_REST)


class Connection:
    """The way to one model. Threads share it, and so they back off together."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        """Where requests go. It moves to the Responses API if only that serves the model."""
        self.refused: frozenset[str] = frozenset()
        """The optional fields without which the server has taken a request that it refused."""
        self._transport = Transport()
        self._key: str | None = None
        self._asking_for_key = threading.Lock()
        self._changed = threading.Condition()
        self._closed = False
        self._resume_at = 0.0
        self._in_flight = 0
        self._successes = 0
        self._ever_answered = False
        self._outage = _Outage()

    def close(self) -> None:
        """Fail every waiting and later request, without waiting for any."""
        self._transport.close()
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def post(
        self, body: dict[str, Any], settings: Settings, optional: Collection[str] = ()
    ) -> Response:
        """A successful response. Only a stream of events can still fail while it is read.

        Where a change to the request may cure a refusal, it is made once: the `optional` fields,
        for one, are left out or renamed. This raises `Unavailable`, or `ProviderRefusedError`
        where no later request can succeed.
        """
        optional = set(optional).intersection(body).difference(settings.parameters)
        refused = optional & self.refused
        may_renew_key = callable(self.endpoint.key)
        while True:
            endpoint = self.endpoint
            try:
                response = self._retry(endpoint, _without(body, refused), settings)
            except KeyRefused:
                if not may_renew_key:
                    raise
                may_renew_key = False
            except NeedsResponsesApi:
                url = endpoint.url.replace("/chat/completions", "/responses", 1)
                self.endpoint = attrs.evolve(endpoint, url=url)
            except LimitTooHigh:
                limits = body.keys() & OTHER_NAMES
                if not limits or settings.max_tokens or endpoint.provider != COMPATIBLE:
                    raise
                # The limit was only our default. Without one, the rest of the context is the limit.
                body = wire.with_parameters(body, dict.fromkeys(limits))
            except Rejected as error:
                named = optional.intersection(re.findall(r"\w+", error.complaint))
                if named <= refused:
                    raise
                refused |= named
            else:
                self.refused |= refused  # A change is remembered only now that it has helped.
                return response

    def _retry(self, endpoint: Endpoint, body: dict[str, Any], settings: Settings) -> Response:
        import tenacity

        started = time.monotonic()
        with self._changed:
            may_retry = self._outage.allows_retries()
        attempts = settings.max_retries + 1 if may_retry else 1
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_worth_waiting_for),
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
                return retrying(self._attempt, endpoint, body, settings.timeout)
            except Transient as error:
                if not _is_worth_waiting_for(error):
                    wait = f"{error.delay:.0f} s"
                    raise Unavailable(f"{error}. It asks for a wait of {wait}; run later") from None
                outlasted_quota = isinstance(error, RateLimited) and attempts > len(_QUOTA_DELAYS)
                # If other threads used up the renewed quota, our turn will come.
                may_wait_again = outlasted_quota and rounds < _QUOTA_ROUNDS
                if may_wait_again and self._others_succeed(successes_before, settings.timeout):
                    continue
                self._hold(error.delay or 0)
                wasted = 0 if may_retry else time.monotonic() - started
                is_hopeless = outlasted_quota or not self._ever_answered
                with self._changed:
                    self._outage.add(str(error), wasted, settings.timeout, is_hopeless)
                made = count(rounds * attempts, "attempt")
                raise Unavailable(f"{error} (gave up after {made})") from None

    def _others_succeed(self, before: int, timeout: float) -> bool:
        """A refusal comes sooner than a reply, so this waits for the requests in flight."""
        with self._changed:
            self._changed.wait_for(lambda: self._successes > before or not self._in_flight, timeout)
            return self._successes > before

    def _hold(self, seconds: float) -> None:
        """Keep every thread from sending, this one included."""
        with self._changed:
            self._resume_at = max(self._resume_at, time.monotonic() + seconds)

    def _attempt(self, endpoint: Endpoint, body: dict[str, Any], timeout: float) -> Response:
        """Wait out the shared back-off, send, and tell the other threads how it went."""
        with self._changed:
            while not self._closed and (left := self._resume_at - time.monotonic()) > 0:
                self._changed.wait(left)
            self._in_flight += 1
        try:
            response = self._send(endpoint, body, timeout)
            with self._changed:
                self._successes += 1
                self._outage = _Outage()
            return response
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()

    def _send(self, endpoint: Endpoint, body: dict[str, Any], timeout: float) -> Response:
        """Send the request, and read as much of the reply as shows whether it is an error."""
        key = ""

        def headers() -> dict[str, str]:
            nonlocal key
            with self._asking_for_key:
                key = self._key = self._key or endpoint.ask_for_key()
            return endpoint.headers_with(key)

        if endpoint.api == "responses":
            body = wire.for_responses_api(body)
        response = self._transport.post(endpoint.url, body, headers, timeout)
        self._ever_answered = True
        # Some servers answer with one JSON object although a stream was asked for.
        if body.get("stream") and response.status == 200 and not response.peek().startswith(b"{"):
            response.media_type = EVENT_STREAM
            return response
        response.media_type = "application/json"
        try:
            _check(endpoint, response)
        except KeyRefused:
            with self._changed:
                if self._key == key:  # Otherwise another thread has asked for a new one already.
                    self._key = None
            raise
        return response


def _without(body: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    """The body with each refused field under its other name, or else left out."""
    kept = {name: value for name, value in body.items() if name not in refused}
    renamed = refused.intersection(body, OTHER_NAMES)
    return kept | {OTHER_NAMES[name]: body[name] for name in renamed}


def _is_worth_waiting_for(error: BaseException) -> bool:
    return isinstance(error, Transient) and (error.delay or 0) <= LONGEST_DELAY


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
