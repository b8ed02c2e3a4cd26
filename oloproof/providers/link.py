"""HTTP to one endpoint: a deadline on each attempt, and a back-off that every thread shares."""

from __future__ import annotations

import json
import threading
import time
from typing import TYPE_CHECKING, Any

from oloproof.model.errors import Unavailable, describe
from oloproof.model.words import count
from oloproof.providers import wire
from oloproof.providers.failures import Transient, failure
from oloproof.providers.settings import Endpoint

if TYPE_CHECKING:
    import requests
    import tenacity

FIRST_DELAY = 0.5
LONGEST_DELAY = 120
LARGEST_REPLY = 8 * 2**20
STOPPED = "the run stopped before the model answered"


class Link:
    """Safe to share between threads."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._changed = threading.Condition()
        self._closed = False
        self._resume_at = 0.0
        self._idle: list[requests.Session] = []  # A session serves one thread at a time.
        self._ever_answered = False
        self._ever_gave_up = False

    def close(self) -> None:
        """Fail every waiting and later request, without waiting for any."""
        with self._changed:
            self._closed = True
            idle, self._idle = self._idle, []
            self._changed.notify_all()
        for session in idle:
            session.close()

    def complete(self, body: dict[str, Any], timeout: float, max_retries: int) -> wire.Completion:
        """Raises `Unavailable`, or `ProviderRefusedError` where no later request can succeed."""
        import tenacity

        # Nothing has ever listened there: do not make every case sit through the back-off.
        attempts = 1 if self._ever_gave_up and not self._ever_answered else max_retries + 1
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Transient),
            stop=tenacity.stop_after_attempt(attempts),
            wait=_back_off,
            sleep=self._hold,
            reraise=True,
        )
        data = json.dumps(body, ensure_ascii=False).encode(errors="replace")
        try:
            return wire.read_completion(self.endpoint, retrying(self._attempt, data, timeout))
        except Transient as error:
            self._ever_gave_up = True
            self._hold(error.delay or 0)
            raise Unavailable(f"{error} (gave up after {count(attempts, 'attempt')})") from None

    def _hold(self, seconds: float) -> None:
        """Keep every thread from sending, this one included."""
        with self._changed:
            self._resume_at = max(self._resume_at, time.monotonic() + seconds)

    def _attempt(self, data: bytes, timeout: float) -> str:
        # A socket's timeout restarts with every byte, so only another thread can keep a deadline.
        outcome: list[str | Exception] = []

        def work() -> None:
            result: str | Exception
            try:
                result = self._post(data, timeout)
            except Exception as error:
                result = error
            with self._changed:
                outcome.append(result)
                self._changed.notify_all()

        with self._changed:
            while not self._closed and (left := self._resume_at - time.monotonic()) > 0:
                self._changed.wait(left)
            if not self._closed:
                threading.Thread(target=work, name="oloproof-request", daemon=True).start()
                self._changed.wait_for(lambda: outcome or self._closed, timeout)
            if not outcome:
                raise Unavailable(STOPPED) if self._closed else self._late(timeout)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def _late(self, timeout: float) -> Transient:
        return Transient(f"{self.endpoint} timed out after {timeout:g} s; raise timeout=")

    def _post(self, data: bytes, timeout: float) -> str:
        import requests

        deadline = time.monotonic() + timeout
        with self._changed:
            session = self._idle.pop() if self._idle else requests.Session()
        session.trust_env = self.endpoint.host != "localhost"  # Or HTTP_PROXY would get the key.
        session.cookies.clear()  # They could carry one conversation into the next.
        content = bytearray()
        try:
            with session.post(
                self.endpoint.url,
                data=data,
                headers={"Content-Type": "application/json", **wire.headers(self.endpoint)},
                auth=lambda request: request,  # Or .netrc would replace the key.
                allow_redirects=False,  # Or x-api-key would follow to another host.
                timeout=timeout + 1,  # Only ends a thread that `_attempt` has stopped waiting for.
                stream=True,
            ) as response:
                self._ever_answered = True
                for chunk in response.iter_content(8192):
                    content += chunk
                    if len(content) > LARGEST_REPLY:
                        raise Unavailable(f"{self.endpoint} sent more than 8 MiB")
                    if time.monotonic() > deadline:
                        raise self._late(timeout)
        except requests.RequestException as error:
            cause: BaseException = error
            while cause.__context__:  # The innermost says it plainly, and without the URL's query.
                cause = cause.__context__
            reason = self.endpoint.redact(describe(cause))
            raise Transient(f"the connection to {self.endpoint} failed: {reason:.200}") from None
        finally:
            with self._changed:
                if self._closed:
                    session.close()
                else:
                    self._idle.append(session)
        text = content.decode("utf-8-sig", errors="replace")
        if response.status_code == 200:
            return text
        problem = failure(self.endpoint, response.status_code, response.headers, text)
        if isinstance(problem, Transient) and (problem.delay or 0) > LONGEST_DELAY:
            raise Unavailable(f"{problem}. It asks for a wait of {problem.delay:.0f} s; run later")
        raise problem


def _back_off(state: tenacity.RetryCallState) -> float:
    import random

    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, Transient) and error.delay is not None:
        return error.delay
    # A generator of our own leaves the application's seeded one alone.
    jitter = random.SystemRandom().uniform(0.75, 1)
    return FIRST_DELAY * min(1 << state.attempt_number - 1, 16) * jitter
