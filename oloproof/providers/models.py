"""How a run's judges and simulated users ask their models, and the cache that spares calls."""

from __future__ import annotations

import abc
import inspect
import json
import re
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import attrs

from oloproof.messages.usage import price_of, read_usage
from oloproof.model.calls import Price, Usage
from oloproof.model.codec import digest, snapshot
from oloproof.model.errors import ProviderRefusedError, Unavailable, describe
from oloproof.privacy import Masker, mask_keys
from oloproof.providers import wire
from oloproof.providers.connection import OTHER_NAMES, Connection, NotAsked
from oloproof.providers.settings import OFFLINE, Endpoint, Settings, telling_headers
from oloproof.providers.text import read_object
from oloproof.providers.transport import RECORDER, STOPPED, heard_by

T = TypeVar("T")

MAX_TOKENS = 4096

# Some models refuse these fields. A reply is checked whether or not they were sent.
_OPTIONAL = ("temperature", "store", "response_format", "output_config")
# Google warns that from version 3 on, Gemini may loop or reason worse at a lower temperature.
_WANTS_OWN_TEMPERATURE = r"(?i)gemini-(?![12]\b)"

_TABLE = "CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT, checksum TEXT)"
_GET = "SELECT reply, checksum FROM replies WHERE key = ? AND typeof(reply) = 'text'"
_PUT = "INSERT OR REPLACE INTO replies VALUES (?, ?, ?)"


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
    """One run's cache, connections and counts. Safe to share between threads.

    `on_usage` hears of each call and each cache hit, on the thread that asked. `redact` holds the
    patterns of personal data that must stay out of the cache.
    """

    def __init__(
        self,
        default: str | None = None,
        cache_dir: Path | None = None,
        *,
        check_keys: bool = True,
        prices: Mapping[str, Price] | None = None,
        redact: Iterable[str] = (),
        on_usage: Callable[[Usage], None] | None = None,
    ) -> None:
        Settings.read("--oloproof-judge", {"model": default or None})
        self.usage = Usage()
        self.notes: tuple[str, ...] = ()
        self.prices = dict(prices or {})
        self.masker = Masker(redact)
        self._on_usage = on_usage
        self._default = default
        self._check_keys = check_keys
        self.cache = None if cache_dir is None else ReplyCache(Path(cache_dir), self.note)
        self._lock = threading.Lock()
        self._connections: dict[Endpoint, Connection] = {}
        self._refusal: str | None = None
        self._closed = False

    def client(self, owner: str, settings: Settings, *, judging: bool) -> Client:
        """Raises `SetupError`, and sends nothing. Only `judging` is cached and made repeatable."""
        if callable(settings.provider):
            return _CallableClient(self, settings, judging)
        endpoint = settings.endpoint(owner, self._default, self._check_keys)
        with self._lock:
            connection = self._connections.setdefault(endpoint, Connection(endpoint))
        return _HttpClient(self, settings, judging, endpoint, connection)

    def close(self) -> None:
        """Wake every waiting request, and make later ones fail at once. Does not block."""
        self._closed = True
        for connection in list(self._connections.values()):
            connection.close()

    def unpriced(self) -> list[str]:
        """The models that judges and simulated users will call, and that have no price."""
        with self._lock:
            names = {endpoint.model for endpoint in self._connections}
        return sorted(name for name in names if price_of(name, self.prices, listed=True) is None)

    # The methods below are for clients.

    def record(self, usage: Usage) -> None:
        with self._lock:
            self.usage += usage
        if self._on_usage is not None:
            self._on_usage(usage)

    def note(self, note: str) -> None:
        """Add a line to the run's summary, once."""
        with self._lock:
            if note not in self.notes:
                self.notes += (note,)

    def check_running(self) -> None:
        if self._closed:
            raise Unavailable(STOPPED)

    @contextmanager
    def running(self) -> Iterator[None]:
        """After the first refusal nothing more is sent, and everyone reports that refusal."""
        try:
            self.check_running()
            yield
        except (ProviderRefusedError, Unavailable) as error:
            if isinstance(error, ProviderRefusedError):
                with self._lock:
                    self._refusal = self._refusal or str(error)
                self.close()
            if self._refusal is None:
                raise
            raise ProviderRefusedError(self._refusal) from None


class Client(abc.ABC):
    """One judge's or simulated user's way to its model."""

    def __init__(self, models: Models, settings: Settings, judging: bool) -> None:
        self.identity: dict[str, Any] = {"provider": settings.provider, "model": settings.model}
        """The parts of a fingerprint that say who answers."""
        self._models = models
        self._settings = settings
        self._judging = judging

    def ask(self, request: Request, read: Callable[[str], T]) -> T | Awaitable[T]:
        """What `read` makes of the reply. It raises `Unavailable` for one that is not valid.

        In a run that reuses, the baseline's reply to the same request is taken first.
        """
        if (recorder := RECORDER.get(None)) is None:
            with heard_by(None):
                return self._ask(request, read)
        key = digest([request.messages, request.schema, self._also_shown(request)])
        if (reused := recorder.reply_to(key)) is not None:
            with suppress(Unavailable):  # Masking may have spoilt it.
                value = read(reused)
                self._models.record(Usage(cache_hits=1))
                return value

        def read_and_keep(reply: str) -> T:
            value = read(reply)
            recorder.keep(key, self._masked(reply) if self._judging else reply)
            return value

        with heard_by(None):
            return self._ask(request, read_and_keep)

    def _masked(self, reply: str) -> str:
        """A judge's valid reply, as it may be shared. Its reason quotes the transcript."""
        return json.dumps(self._models.masker.data(read_object(reply)), ensure_ascii=False)

    @abc.abstractmethod
    def _also_shown(self, request: Request) -> Any:
        """What the reply may depend on besides the messages and the fingerprint."""

    @abc.abstractmethod
    def _ask(self, request: Request, read: Callable[[str], T]) -> T | Awaitable[T]: ...


def _timeless(data: Any) -> Any:
    """JSON data without the keys by which a reused turn differs from the one that it reused."""
    if isinstance(data, dict):
        timings = ("latency", "first_token", "replies_reused")
        return {key: _timeless(value) for key, value in data.items() if key not in timings}
    return list(map(_timeless, data)) if isinstance(data, list) else data


class _CallableClient(Client):
    """Asks a function of the user's own, sync or async."""

    def _also_shown(self, request: Request) -> Any:
        subject = request.subject
        return _timeless(snapshot([subject, getattr(subject, "_state", None)]))

    def _ask(self, request: Request, read: Callable[[str], T]) -> T | Awaitable[T]:
        def finish(reply: object) -> T:
            if not isinstance(reply, str):
                raise Unavailable(f"a provider returns the reply as text; found {reply!r:.200}")
            return read(reply)

        async def later() -> T:
            with self._calling(), heard_by(None):
                text = await reply
            return finish(text)

        with self._calling():
            self._models.record(Usage(calls=1, unpriced=("a callable provider",)))
            assert callable(self._settings.provider)
            reply = self._settings.provider(request)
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


class _HttpClient(Client):
    """Asks a model over HTTP, unless the cache has its reply.

    The fingerprint and the cache's key are stored data. Both come from the request as it was set
    up, before any change that is made to suit the server.
    """

    def __init__(
        self,
        models: Models,
        settings: Settings,
        judging: bool,
        endpoint: Endpoint,
        connection: Connection,
    ) -> None:
        super().__init__(models, settings, judging)
        self._endpoint = endpoint
        self._connection = connection
        self._headers = telling_headers(endpoint.headers)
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

    def _also_shown(self, request: Request) -> Any:
        return self._headers

    def _ask(self, request: Request, read: Callable[[str], T]) -> T:
        body = wire.request_body(
            self._endpoint, request.messages, schema=request.schema, **self._sampling
        )
        body = wire.with_parameters(body, self._settings.parameters)
        cache = self._models.cache
        with self._models.running():
            if cache is None or not self._judging:
                return read(self._reply_to(request, body))
            key = digest([self._endpoint.url, json.dumps(body), *self._headers])
            with cache.asking(key, self._models.check_running):
                if (kept := cache.get(key)) is not None:
                    with suppress(Unavailable):
                        value = read(mask_keys(kept))
                        self._models.record(Usage(cache_hits=1))
                        if self._models.masker.text(kept) != kept:  # It was kept with less masking.
                            cache.put(key, self._masked(kept))
                        return value
                text = self._reply_to(request, body)
                value = read(text)
                cache.put(key, self._masked(text))
                return value

    def _reply_to(self, request: Request, body: dict[str, Any]) -> str:
        """The whole text of the model's reply to the whole prompt, with keys masked."""
        if OFFLINE.is_set():
            raise Unavailable("it needs a live call, and the run is offline")
        settings = self._settings
        is_ours = settings.temperature is None and "temperature" not in settings.parameters
        if is_ours and re.search(_WANTS_OWN_TEMPERATURE, self._endpoint.model):
            body = wire.with_parameters(body, {"temperature": None})
        reply, read = self._call(body)

        def count_padded() -> int:
            *earlier, last = request.messages
            padded = [*earlier, last | {"content": last["content"] + " ." * 16}]
            one_token = dict.fromkeys(body.keys() & OTHER_NAMES, 1)
            return self._call(body | {"messages": padded} | one_token)[1]

        prompt = "\n".join(message["content"] for message in request.messages)
        is_ollama = reply.get("system_fingerprint") == "fp_ollama"
        wire.check_prompt_was_read(self._endpoint, prompt, read, is_ollama, count_padded)
        return mask_keys(wire.whole_text(self._connection.endpoint, reply))

    def _call(self, body: dict[str, Any]) -> tuple[dict[str, Any], int]:
        """Make one call and count it. Returns the reply, and how many tokens the model read."""
        endpoint = self._endpoint
        optional = _OPTIONAL if endpoint.api == "anthropic" else (*_OPTIONAL, *OTHER_NAMES)
        try:
            text = self._connection.post(body, self._settings, optional).text()
            reply = wire.read_reply(endpoint, text)
        except NotAsked:
            raise
        except Exception:
            self._models.record(Usage(calls=1))
            raise
        for name in sorted(self._connection.refused):
            done = f"sent as {OTHER_NAMES[name]}" if name in OTHER_NAMES else "left out"
            self._models.note(f"{endpoint} refused the parameter {name}, so it was {done}.")
        usage = self._priced(read_usage(reply.get("usage")) or {})
        self._models.record(usage)
        return reply, usage.input_tokens

    def _priced(self, usage: dict[str, Any]) -> Usage:
        model = self._endpoint.model
        read = usage.get("input_tokens", 0)
        # Gemini counts its thinking in the total only, and charges for it as output.
        written = max(usage.get("total_tokens", 0) - read, 0)
        cost = usage.get("cost")
        price = price_of(model, self._models.prices, listed=True) if cost is None else None
        # A server that reports no tokens has not thereby worked for nothing.
        if price is not None and (read or not price.of(1, 1)):
            cost = price.of(read, written)
        unpriced = (model,) if cost is None else ()
        return Usage(
            calls=1, input_tokens=read, output_tokens=written, cost=cost or 0.0, unpriced=unpriced
        )


class ReplyCache:
    """Judges' replies, kept between runs. Losing them only costs calls, so no fault here is fatal.

    Each statement has its own connection, so threads and processes share only SQLite's lock.
    """

    def __init__(self, folder: Path, note: Callable[[str], None]) -> None:
        self.path = folder / "replies-v1.sqlite"
        self._note = note
        self._failed: set[str] = set()

    def get(self, key: str) -> str | None:
        row = self._execute(_GET, key)
        return json.loads(row[0]) if row and row[1] == digest([key, row[0]]) else None

    def put(self, key: str, reply: str) -> None:
        stored = json.dumps(reply)  # Unlike SQLite, JSON can hold half a surrogate pair.
        self._execute(_PUT, key, stored, digest([key, stored]))

    @contextmanager
    def asking(self, key: str, check_running: Callable[[], None]) -> Iterator[None]:
        """Wait until no other thread or process is asking for this reply, and keep them waiting.

        Those who waited then find the reply here. The system frees a killed process's lock.
        """
        import filelock

        path = self.path.with_name("asking") / key
        lock = filelock.FileLock(path)
        with suppress(OSError, NotImplementedError):  # Without a lock, a reply may cost twice.
            while not lock.is_locked:
                check_running()
                with suppress(filelock.Timeout):
                    lock.acquire(timeout=0.2, poll_interval=0.02)
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
            lock.release()

    def _execute(self, statement: str, *values: str) -> Any:
        import sqlite3

        if statement in self._failed:  # A read-only cache still serves; a locked one stalls once.
            return None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=5, isolation_level=None)) as database:
                # The journal still covers a killed process, and the checksum a power cut.
                database.execute("PRAGMA synchronous = OFF")
                database.execute("PRAGMA secure_delete = ON")  # A replaced reply may hold a key.
                database.execute(_TABLE)
                return database.execute(statement, values).fetchone()
        except (OSError, sqlite3.Error) as error:
            self._failed.add(statement)
            self._note(
                f"The reply cache {self.path} could not be used ({error}), which costs calls; "
                "it is safe to delete."
            )
            return None
