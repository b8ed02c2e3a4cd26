"""What an HTTP error means: try again, change a parameter, lose one value, or stop the run."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Mapping
from typing import Any

from oloproof.model.errors import ProviderRefusedError, Unavailable
from oloproof.providers.settings import Endpoint

_OVERFLOW = (
    "context_length_exceeded|exceed_context_size_error|prompt is too long|Request too large"
    "|maximum context length is|exceeds the maximum number of tokens"
)
_SPENT = (
    "insufficient_quota|credit_balance_exhausted|credit balance is too low"
    "|(organization_usage|organization_spend|project_spend)_limit_exceeded"
    r'|(enforced|contract)_spend_limit_reached|"quotaId":\s*"[^"]{0,200}(PerDay|Daily)'
)
_BAD_KEY = "API_KEY_INVALID|API key not valid|valid API key"  # Gemini's come as 400.


class Transient(Unavailable):
    """A failure that may pass. `delay` is how long the server asked us to wait."""

    def __init__(self, message: str, delay: float | None = None) -> None:
        super().__init__(message)
        self.delay = delay


class Rejected(Unavailable):
    """A request that the server would not take. `complaint` may name the field at fault."""

    def __init__(self, message: str, complaint: str) -> None:
        super().__init__(message)
        self.complaint = complaint


def failure(endpoint: Endpoint, status: int, headers: Mapping[str, str], body: str) -> Exception:
    """The exception for any status but 200. Envelopes vary, so codes are sought in the body."""
    error = _envelope(body)
    message = " ".join(endpoint.redact(str(error.get("message") or body)).split())
    said = f"{endpoint} answered HTTP {status}: {message!r:.400}"
    override = headers.get("x-should-retry")
    if status == 402 or (status in (400, 403, 429) and re.search(_SPENT, body)):
        return ProviderRefusedError(f"{said}. The quota or credit is spent; raise it and run again")
    if status == 413 or re.search(_OVERFLOW, body):
        return Unavailable(f"the prompt overflowed the model's context or size limit: {said}")
    if override == "true" or (override != "false" and (status in (408, 409, 429) or status >= 500)):
        return Transient(said, _delay(headers, body))
    if status in (401, 403) or (status == 400 and re.search(_BAD_KEY, body)):
        fix = "Check the key in" if endpoint.key else "No key was sent; put one in"
        return ProviderRefusedError(f"{said}. {fix} {endpoint.key_source}")
    if status == 404:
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
