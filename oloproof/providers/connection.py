"""Get a reply from one model, and decide what each failure means.

It may mean trying again, changing a parameter, losing one value, or stopping the run. An outage
that lasts is not waited for.
"""

from __future__ import annotations

import itertools
import json
import math
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import attrs

from oloproof.model.errors import ProviderRefusedError, Unavailable
from oloproof.model.words import count
from oloproof.providers import wire
from oloproof.providers.settings import Endpoint, Settings
from oloproof.providers.transport import (
    EVENT_STREAM,
    STOPPED,
    Response,
    Transient,
    Transport,
    quoted,
)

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

# A server that refuses one of these fields may take the other.
_OTHER_NAMES = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}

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


class NeedsResponsesApi(ProviderRefusedError):
    """The model exists, but OpenAI's Chat Completions API does not serve it."""


class LimitTooHigh(Unavailable):
    """The context cannot hold the prompt together with a reply as long as the token limit."""


class Rejected(Unavailable):
    """A request that the server would not take. `complaint` may name the field at fault."""

    def __init__(self, message: str, complaint: str) -> None:
        super().__init__(message)
        self.complaint = complaint


def failure(endpoint: Endpoint, status: int, headers: Mapping[str, str], body: str) -> Exception:
    """The exception for any status but 200. Envelopes vary, so codes are sought in the body."""
    error = _envelope(body)
    message = str(error.get("message") or body)
    said = f"{endpoint} answered HTTP {status}: {quoted(message)}"
    override = headers.get("x-should-retry")
    delay = _delay(headers, body)
    # This comes first because its body quotes the prompt, in which any other code could stand.
    if status == 403 and re.search(_MODERATED, body):
        return Unavailable(f"the provider's moderation refused this prompt: {said}")
    if status == 402 and delay is not None:  # OpenRouter holds credit for requests in flight.
        return Transient(said, delay)
    if status == 402 or (status in (400, 403, 422, 429) and re.search(_SPENT, body)):
        return ProviderRefusedError(f"{said}. The quota or credit is spent; raise it and run again")
    if status == 413 or re.search(_OVERFLOW, body):
        overflow = LimitTooHigh if re.search(_LIMIT_TOO_HIGH, body) else Unavailable
        return overflow(f"the prompt overflowed the model's context or size limit: {said}")
    if override == "true" or (override != "false" and (status in (408, 409, 429) or status >= 500)):
        return RateLimited(said) if status == 429 and delay is None else Transient(said, delay)
    if status in (401, 403) or (status == 400 and re.search(_BAD_KEY, body)):
        expired = status == 401 or "expired" in body.lower()
        return (KeyRefused if expired else ProviderRefusedError)(f"{said}. {_key_advice(endpoint)}")
    if status in (400, 404) and re.search(_NEEDS_RESPONSES_API, body):
        return NeedsResponsesApi(said)
    if status == 404 or (status == 400 and re.search(_UNKNOWN_MODEL, body)):
        return ProviderRefusedError(
            f"{said}. Check the model's name, and the base URL, which usually ends in /v1"
        )
    if 300 <= status < 400:
        return Unavailable(f"{said}. A redirect is never followed; set base_url to its target")
    if error.get("code") == "content_filter":
        return Unavailable(f"the provider's content filter refused the prompt: {said}")
    if status in (400, 422):
        return Rejected(said, str(error.get("param") or message))
    return Unavailable(said)


def failure_within(endpoint: Endpoint, headers: Mapping[str, str], body: str) -> Exception | None:
    """The exception for an error inside HTTP 200, which a gateway sends before the model works."""
    if '"error"' not in body:
        return None
    try:
        data = json.loads(body)
        error = data.get("error") or data["choices"][0]["error"]
        code = str(error.get("code")) if isinstance(error, dict) else ""
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None
    if not error:
        return None
    status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else 200
    return failure(endpoint, status, headers, json.dumps({"error": error}, ensure_ascii=False))


def _key_advice(endpoint: Endpoint) -> str:
    credentials = endpoint.credentials
    if credentials.key or credentials.ask_for_key:
        return f"Check the key in {credentials.source}"
    if credentials.has_key:
        return "Check the key in the headers"
    source = credentials.source or "the variable that api_key_env names"
    return f"No key was sent; put one in {source}"


def _envelope(body: str) -> dict[str, Any]:
    try:
        data = json.loads(body)
        data = data[0] if isinstance(data, list) else data
        error = data.get("error", data)
    except (AttributeError, LookupError, RecursionError, ValueError):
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


@attrs.define(kw_only=True)
class _Outage:
    """The requests that have been given up since one last succeeded."""

    began: float = attrs.Factory(lambda: time.monotonic())
    failures: int = 0
    cause: str = ""
    wasted: float = 0.0
    """The seconds spent on requests that were only tried once."""
    next_try: float | None = None
    """Set once requests are no longer sent. One may go at this time, to see if it is over."""

    def rest(self) -> None:
        """Send nothing for as long again as the outage has lasted. A day has at most 12 rests."""
        now = time.monotonic()
        self.next_try = now + max(now - self.began, _SHORTEST_REST)


class Connection:
    """The way to one model. Threads share it, and so they back off together."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        """Where requests go. It moves to the Responses API if only that serves the model."""
        self.changes: dict[str, str | None] = {}
        """The optional fields that the server refused, each with the name that it took, if any."""
        self._transport = Transport()
        self._changed = threading.Condition()
        self._closed = False
        self._resume_at = 0.0
        self._in_flight: set[object] = set()
        self._successes = 0
        self._ever_answered = False
        self._outage: _Outage | None = None

    def close(self) -> None:
        """Fail every waiting and later request, without waiting for any."""
        self._transport.close()
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    @contextmanager
    def post(
        self, body: dict[str, Any], settings: Settings, optional: Collection[str] = ()
    ) -> Iterator[Response]:
        """A successful response. Only a stream of events can still fail while it is read.

        The `optional` fields are left out or renamed if the server refuses them. This raises
        `Unavailable`, or `ProviderRefusedError` where no later request can succeed.
        """
        optional = set(optional).intersection(body).difference(settings.parameters)
        refused = optional.intersection(self.changes)
        with ExitStack() as opened:
            while True:
                endpoint = self.endpoint
                try:
                    response = self._retry(endpoint, _without(body, refused), settings, opened)
                    break
                except NeedsResponsesApi:
                    if endpoint.api != "chat":
                        raise
                    self.endpoint = endpoint.at_responses_api()
                except Rejected as error:
                    named = optional.intersection(re.findall(r"\w+", error.complaint))
                    if named <= refused:
                        raise
                    refused |= named
            # A change is remembered only now that it has helped.
            with self._changed:
                self.changes = self.changes | {name: _OTHER_NAMES.get(name) for name in refused}
            yield response

    def _retry(
        self, endpoint: Endpoint, body: dict[str, Any], settings: Settings, opened: ExitStack
    ) -> Response:
        import tenacity

        started = time.monotonic()
        in_outage = self._check_outage()
        attempts = 1 if in_outage else settings.max_retries + 1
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
                return retrying(self._attempt, endpoint, body, settings.timeout, opened)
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
                wasted = time.monotonic() - started if in_outage else 0
                is_hopeless = outlasted_quota or not self._ever_answered
                self._note_failure(str(error), wasted, settings.timeout, is_hopeless)
                made = count(rounds * attempts, "attempt")
                raise Unavailable(f"{error} (gave up after {made})") from None

    def _check_outage(self) -> bool:
        """Whether a request gets only one attempt. Raises `NotAsked` if it gets none."""
        with self._changed:
            outage = self._outage
            if outage is None:
                return False
            if outage.next_try is not None:
                if time.monotonic() < outage.next_try:
                    raise NotAsked(f"{outage.cause} (not asked again during this outage)")
                outage.rest()
            return outage.failures >= _FAILURES_IN_OUTAGE

    def _note_failure(self, cause: str, wasted: float, timeout: float, is_hopeless: bool) -> None:
        with self._changed:
            outage = self._outage = self._outage or _Outage()
            outage.failures = max(outage.failures + 1, _FAILURES_IN_OUTAGE if is_hopeless else 0)
            outage.cause = cause
            outage.wasted += wasted
            is_costly = outage.wasted >= min(timeout, _MOST_WASTED_SECONDS)
            if outage.failures >= 2 * _FAILURES_IN_OUTAGE and is_costly:
                outage.rest()

    def _others_succeed(self, successes_before: int, timeout: float) -> bool:
        """A refusal comes sooner than a reply, so this waits for the requests now in flight."""
        with self._changed:
            others = set(self._in_flight)
            self._changed.wait_for(
                lambda: self._successes > successes_before or not others & self._in_flight, timeout
            )
            return self._successes > successes_before

    def _hold(self, seconds: float) -> None:
        """Keep every thread from sending, this one included."""
        with self._changed:
            self._resume_at = max(self._resume_at, time.monotonic() + seconds)

    def _attempt(
        self, endpoint: Endpoint, body: dict[str, Any], timeout: float, opened: ExitStack
    ) -> Response:
        """Send the request once, and once more if a fresh token may help."""
        credentials = endpoint.credentials
        keys: list[str] = []

        def headers() -> dict[str, str]:
            keys.append(credentials.renew(keys[0]) if keys else credentials.current_key())
            return wire.headers(endpoint, keys[-1])

        if endpoint.api == "responses":
            body = wire.for_responses_api(body)
        with self._taking_turn():
            try:
                return self._open(endpoint, body, headers, timeout, opened)
            except KeyRefused:
                if credentials.ask_for_key is None:
                    raise
                return self._open(endpoint, body, headers, timeout, opened)

    @contextmanager
    def _taking_turn(self) -> Iterator[None]:
        """Wait out the shared back-off, and then tell the other threads how the attempt went."""
        attempt = object()
        with self._changed:
            while not self._closed and (left := self._resume_at - time.monotonic()) > 0:
                self._changed.wait(left)
            if self._closed:
                raise Unavailable(STOPPED)
            self._in_flight.add(attempt)
        try:
            yield
            with self._changed:
                self._successes += 1
                self._outage = None
        finally:
            with self._changed:
                self._in_flight.discard(attempt)
                self._changed.notify_all()

    def _open(
        self,
        endpoint: Endpoint,
        body: dict[str, Any],
        headers: Callable[[], dict[str, str]],
        timeout: float,
        opened: ExitStack,
    ) -> Response:
        """Read as much of the reply as shows whether it is an error."""
        opened.close()  # It holds the attempt before this one.
        response = opened.enter_context(self._transport.post(endpoint.url, body, headers, timeout))
        self._ever_answered = True
        first = next(response.pieces, b"")
        response = attrs.evolve(response, pieces=itertools.chain([first], response.pieces))
        # Some servers answer with one JSON object although a stream was asked for.
        if body.get("stream") and response.status == 200 and not first.startswith(b"{"):
            return attrs.evolve(response, headers={"Content-Type": EVENT_STREAM})
        text = response.text()
        if response.status != 200:
            raise failure(endpoint, response.status, response.headers, text)
        if problem := failure_within(endpoint, response.headers, text):
            raise problem
        return Response(status=200, headers={}, pieces=iter([text.encode()]))


def _without(body: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    """The body with each refused field under its other name, or else left out."""
    kept = {name: value for name, value in body.items() if name not in refused}
    return kept | {_OTHER_NAMES[name]: body[name] for name in refused & _OTHER_NAMES.keys()}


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
