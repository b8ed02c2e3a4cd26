"""The way from one judge or simulated user to its model: a callable, or an HTTP endpoint."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from oloproof.model.codec import digest
from oloproof.model.errors import ProviderRefusedError, Unavailable, describe
from oloproof.model.usage import Usage, price_of
from oloproof.providers import wire
from oloproof.providers.cache import ReplyCache
from oloproof.providers.connection import Connection
from oloproof.providers.failures import Rejected
from oloproof.providers.settings import Settings

if TYPE_CHECKING:
    from oloproof.providers.models import Models

T = TypeVar("T")

MAX_TOKENS = 4096

# Fields that some models refuse, each with its stand-in. Replies are checked with or without them.
_OPTIONAL = {
    "temperature": None,
    "store": None,
    "response_format": None,
    "output_config": None,
    "max_tokens": "max_completion_tokens",
    "max_completion_tokens": "max_tokens",
}


@attrs.frozen(kw_only=True)
class Request:
    """What a callable provider receives."""

    messages: list[dict[str, str]]
    """A system message and a user message, each with `role` and `content`."""
    schema: dict[str, Any]
    """The JSON Schema of the reply."""
    subject: Any
    """What is judged, or what a simulated user sees."""


class Client:
    """One judge's or simulated user's way to its model."""

    identity: dict[str, Any]
    """The parts of a fingerprint that say who answers."""

    def ask(self, request: Request, read: Callable[[str], T]) -> T | Awaitable[T]:
        """What `read` makes of the reply. It raises `Unavailable` for one that is not valid."""
        raise NotImplementedError


class CallableClient(Client):
    def __init__(self, models: Models, provider: Callable[[Any], Any], model: str | None) -> None:
        self._models = models
        self._provider = provider
        self.identity = {"provider": provider, "model": model}

    def ask(self, request: Request, read: Callable[[str], T]) -> T | Awaitable[T]:
        def finish(reply: object) -> T:
            if not isinstance(reply, str):
                raise Unavailable(f"a provider returns the reply as text; found {reply!r:.200}")
            return read(reply)

        async def later() -> T:
            with self._calling():
                text = await reply
            return finish(text)

        with self._calling():
            self._models.record(Usage(calls=1, unpriced=("a callable provider",)))
            reply = self._provider(request)
        return later() if inspect.isawaitable(reply) else finish(reply)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        with self._models.running():
            try:
                yield
            except (ProviderRefusedError, Unavailable):
                raise
            except Exception as error:  # Or a provider's own assert would count as a verdict.
                raise Unavailable(f"the provider raised {describe(error)}") from error


class HttpClient(Client):
    def __init__(
        self,
        models: Models,
        settings: Settings,
        connection: Connection,
        cache: ReplyCache | None,
        judging: bool,
    ) -> None:
        self._models = models
        self._settings = settings
        self._connection = connection
        self._cache = cache
        endpoint = connection.endpoint
        temperature = settings.temperature
        if temperature is None and judging and endpoint.provider != "anthropic":
            temperature = 0
        self._sampling: dict[str, Any] = {
            "temperature": None if temperature is None else float(temperature),
            "max_tokens": settings.max_tokens or MAX_TOKENS,
        }
        self.identity = {
            "provider": f"{endpoint.provider} at {endpoint.host}",
            "model": endpoint.model,
            "parameters": self._sampling | settings.parameters,
        }
        # At Azure's dated URLs the path says who answers, whatever `model` is.
        if endpoint.deployment not in (None, endpoint.model):
            self.identity["deployment"] = endpoint.deployment

    def ask(self, request: Request, read: Callable[[str], T]) -> T:
        endpoint = self._connection.endpoint
        body = wire.request_body(
            endpoint, request.messages, schema=request.schema, **self._sampling
        )
        body = wire.with_parameters(body, self._settings.parameters)
        key = digest([endpoint.url, json.dumps(body)])
        with self._models.running():
            if self._cache and (kept := self._cache.get(key)) is not None:
                with suppress(Unavailable):
                    value = read(kept)
                    self._models.record(Usage(cache_hits=1))
                    return value
            try:
                reply = self._complete(body)
            except Exception:
                self._models.record(Usage(calls=1))
                raise
        self._models.record(self._usage_of(reply))
        prompt = "\n".join(message["content"] for message in request.messages)
        wire.check_prompt_was_read(endpoint, prompt, reply)
        text = endpoint.credentials.redact(reply.whole_text(), short=False)
        value = read(text)
        if self._cache:
            self._cache.put(key, text)
        return value

    def _usage_of(self, reply: wire.Completion) -> Usage:
        model = self._connection.endpoint.model
        cost = reply.cost
        price = price_of(model, self._models.prices)
        # A server that reports no tokens has not thereby worked for nothing.
        if cost is None and price is not None and (reply.input_tokens or not price.of(1, 1)):
            cost = price.of(reply.input_tokens, reply.output_tokens)
        return Usage(
            calls=1,
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
            cost=cost or 0.0,
            unpriced=(model,) if cost is None else (),
        )

    def _complete(self, body: dict[str, Any]) -> wire.Completion:
        """Send `body`, less any optional field that the server turns out to refuse."""
        endpoint = self._connection.endpoint
        settings = self._settings
        optional = [name for name in body if name in _OPTIONAL and name not in settings.parameters]
        if endpoint.provider == "anthropic":
            optional.remove("max_tokens")  # It has no stand-in there.
        refused = self._models.refused_fields(endpoint).intersection(optional)
        while True:
            sent = {name: value for name, value in body.items() if name not in refused}
            sent |= {other: body[name] for name in refused if (other := _OPTIONAL[name])}
            try:
                reply = self._connection.complete(sent, settings.timeout, settings.max_retries)
                break
            except Rejected as error:
                named = set(re.findall(r"\w+", error.complaint)).intersection(optional)
                if named <= refused:
                    raise
                refused |= named
        # The change is remembered only now that it has helped.
        self._models.add_refused_fields(endpoint, refused)
        for name in sorted(refused):
            done = f"sent as {_OPTIONAL[name]}" if _OPTIONAL[name] else "left out"
            self._models.note(f"{endpoint} refused the parameter {name}, so it was {done}.")
        return reply
