"""What one run's judges and simulated users share, and the client that each of them calls."""

from __future__ import annotations

import inspect
import json
import re
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import attrs

from oloproof.model.codec import digest
from oloproof.model.errors import ProviderRefusedError, Unavailable, describe
from oloproof.model.usage import Price, Usage
from oloproof.providers import wire
from oloproof.providers.cache import ReplyCache
from oloproof.providers.failures import Rejected
from oloproof.providers.link import STOPPED, Link
from oloproof.providers.settings import Endpoint, Settings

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


class Models:
    """One run's cache, back-off and counts. Safe to share between threads."""

    def __init__(
        self,
        default: str | None = None,
        cache_dir: Path | None = None,
        *,
        check_keys: bool = True,
        prices: Mapping[str, Price] | None = None,
        on_usage: Callable[[Usage], None] | None = None,
    ) -> None:
        """`on_usage` hears of each call and each cache hit, on the thread that asked."""
        Settings.read("--oloproof-judge", {"model": default or None})
        self.usage = Usage()
        self.notes: tuple[str, ...] = ()
        self.prices = dict(prices or {})
        self._on_usage = on_usage
        self._default = default
        self._check_keys = check_keys
        self._cache = None if cache_dir is None else ReplyCache(Path(cache_dir), self._note)
        self._lock = threading.Lock()
        self._links: dict[Endpoint, Link] = {}
        self._refused_fields: dict[Endpoint, frozenset[str]] = {}
        self._refusal: str | None = None
        self._closed = False

    def client(self, owner: str, settings: Settings, *, judging: bool) -> Client:
        """Raises `SetupError`, and sends nothing. Only `judging` is cached and made repeatable."""
        if callable(settings.provider):
            return _CallableClient(self, settings.provider, settings.model)
        endpoint = settings.endpoint(owner, self._default, self._check_keys)
        with self._lock:
            link = self._links.setdefault(endpoint, Link(endpoint))
        return _HttpClient(self, settings, link, judging)

    def close(self) -> None:
        """Wake every waiting request, and make later ones fail at once. Does not block."""
        self._closed = True
        for link in list(self._links.values()):
            link.close()

    def unpriced(self) -> list[str]:
        """The models that judges and simulated users will call, and that have no price."""
        with self._lock:
            endpoints = list(self._links)
        return sorted({one.model for one in endpoints if self.price(one) is None})

    def price(self, endpoint: Endpoint) -> Price | None:
        named = self.prices.get(f"{endpoint.provider}:/{endpoint.model}")
        return named or self.prices.get(endpoint.model)

    def _add(self, **counts: Any) -> None:
        usage = Usage(**counts)
        with self._lock:
            self.usage += usage
        if self._on_usage is not None:
            self._on_usage(usage)

    def _note(self, note: str) -> None:
        with self._lock:
            if note not in self.notes:
                self.notes += (note,)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """After the first refusal nothing more is sent, and everyone reports that refusal."""
        try:
            if self._closed:
                raise Unavailable(STOPPED)
            yield
        except (ProviderRefusedError, Unavailable) as error:
            if isinstance(error, ProviderRefusedError):
                with self._lock:
                    self._refusal = self._refusal or str(error)
                self.close()
            if self._refusal is None:
                raise
            raise ProviderRefusedError(self._refusal) from None


class Client:
    """One judge's or simulated user's way to its model."""

    identity: dict[str, Any]
    """The parts of a fingerprint that say who answers."""

    def ask(self, request: Request, read: Callable[[str], T]) -> T | Awaitable[T]:
        """What `read` makes of the reply. It raises `Unavailable` for one that is not valid."""
        raise NotImplementedError


class _CallableClient(Client):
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
            self._models._add(calls=1, unpriced=("a callable provider",))
            reply = self._provider(request)
        return later() if inspect.isawaitable(reply) else finish(reply)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        with self._models._running():
            try:
                yield
            except (ProviderRefusedError, Unavailable):
                raise
            except Exception as error:  # Or a provider's own assert would count as a verdict.
                raise Unavailable(f"the provider raised {describe(error)}") from error


class _HttpClient(Client):
    def __init__(self, models: Models, settings: Settings, link: Link, judging: bool) -> None:
        self._models, self._settings, self._link = models, settings, link
        self._cache = models._cache if judging else None
        endpoint, temperature = link.endpoint, settings.temperature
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

    def ask(self, request: Request, read: Callable[[str], T]) -> T:
        endpoint = self._link.endpoint
        body = wire.request_body(
            endpoint, request.messages, schema=request.schema, **self._sampling
        )
        body = wire.with_parameters(body, self._settings.parameters)
        key = digest([endpoint.url, json.dumps(body)])
        with self._models._running():
            if self._cache and (kept := self._cache.get(key)) is not None:
                with suppress(Unavailable):
                    value = read(kept)
                    self._models._add(cache_hits=1)
                    return value
            try:
                reply = self._complete(body)
            except Exception:
                self._models._add(calls=1)
                raise
        price = self._models.price(endpoint) if reply.input_tokens else None
        self._models._add(
            calls=1,
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
            cost=price.of(reply.input_tokens, reply.output_tokens) if price else 0.0,
            unpriced=() if price else (endpoint.model,),
        )
        prompt = "\n".join(message["content"] for message in request.messages)
        wire.check_prompt_was_read(endpoint, prompt, reply)
        value = read(text := reply.whole_text())
        if self._cache:
            self._cache.put(key, text)
        return value

    def _complete(self, body: dict[str, Any]) -> wire.Completion:
        """Send `body`, less any optional field that the server turns out to refuse."""
        endpoint, settings = self._link.endpoint, self._settings
        optional = [name for name in body if name in _OPTIONAL and name not in settings.parameters]
        if endpoint.provider == "anthropic":
            optional.remove("max_tokens")  # It has no stand-in there.
        refused = self._models._refused_fields.get(endpoint, frozenset()).intersection(optional)
        while True:
            sent = {name: value for name, value in body.items() if name not in refused}
            sent |= {other: body[name] for name in refused if (other := _OPTIONAL[name])}
            try:
                reply = self._link.complete(sent, settings.timeout, settings.max_retries)
                break
            except Rejected as error:
                named = set(re.findall(r"\w+", error.complaint)).intersection(optional)
                if named <= refused:
                    raise
                refused |= named
        # Remembered only now that it has helped.
        with self._models._lock:
            known = self._models._refused_fields
            known[endpoint] = refused.union(known.get(endpoint, ()))
        for name in sorted(refused):
            done = f"sent as {_OPTIONAL[name]}" if _OPTIONAL[name] else "left out"
            self._models._note(f"{endpoint} refused the parameter {name}, so it was {done}.")
        return reply
