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
from oloproof.providers.transport import Transient, quoted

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


class EmptyReply(Unavailable):
    """The model finished, and had written nothing."""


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
