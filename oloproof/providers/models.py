"""What one run's judges and simulated users share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from oloproof.model.errors import ProviderRefusedError, Unavailable
from oloproof.model.usage import Price, Usage, price_of
from oloproof.providers.cache import ReplyCache
from oloproof.providers.clients import CallableClient, Client, HttpClient
from oloproof.providers.connection import STOPPED, Connection
from oloproof.providers.settings import Endpoint, Settings


class Models:
    """One run's cache, connections and counts. Safe to share between threads.

    `on_usage` hears of each call and each cache hit, on the thread that asked.
    """

    def __init__(
        self,
        default: str | None = None,
        cache_dir: Path | None = None,
        *,
        check_keys: bool = True,
        prices: Mapping[str, Price] | None = None,
        on_usage: Callable[[Usage], None] | None = None,
    ) -> None:
        Settings.read("--oloproof-judge", {"model": default or None})
        self.usage = Usage()
        self.notes: tuple[str, ...] = ()
        self.prices = dict(prices or {})
        self._on_usage = on_usage
        self._default = default
        self._check_keys = check_keys
        self._cache = None if cache_dir is None else ReplyCache(Path(cache_dir), self.note)
        self._lock = threading.Lock()
        self._connections: dict[Endpoint, Connection] = {}
        self._refused_fields: dict[Endpoint, frozenset[str]] = {}
        self._refusal: str | None = None
        self._closed = False

    def client(self, owner: str, settings: Settings, *, judging: bool) -> Client:
        """Raises `SetupError`, and sends nothing. Only `judging` is cached and made repeatable."""
        if callable(settings.provider):
            return CallableClient(self, settings.provider, settings.model)
        endpoint = settings.endpoint(owner, self._default, self._check_keys)
        with self._lock:
            connection = self._connections.setdefault(endpoint, Connection(endpoint))
        return HttpClient(self, settings, connection, self._cache if judging else None, judging)

    def close(self) -> None:
        """Wake every waiting request, and make later ones fail at once. Does not block."""
        self._closed = True
        for connection in list(self._connections.values()):
            connection.close()

    def unpriced(self) -> list[str]:
        """The models that judges and simulated users will call, and that have no price."""
        with self._lock:
            names = {endpoint.model for endpoint in self._connections}
        return sorted(name for name in names if price_of(name, self.prices) is None)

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

    def refused_fields(self, endpoint: Endpoint) -> frozenset[str]:
        """The optional fields of a request that this endpoint has turned out to refuse."""
        return self._refused_fields.get(endpoint, frozenset())

    def add_refused_fields(self, endpoint: Endpoint, names: frozenset[str]) -> None:
        with self._lock:
            self._refused_fields[endpoint] = self.refused_fields(endpoint) | names

    @contextmanager
    def running(self) -> Iterator[None]:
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
