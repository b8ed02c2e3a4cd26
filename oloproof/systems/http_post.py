"""One POST to an application, which is never repeated: a second one could refund twice."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

import requests
import urllib3

from oloproof.model.errors import SetupError, SystemContractError, Unavailable, describe
from oloproof.providers.connection import LARGEST_REPLY
from oloproof.providers.credentials import (
    Credentials,
    certificate_authorities,
    keys_in_url,
    read_headers,
)
from oloproof.providers.settings import host_of

_OWN_HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}


class Body:
    """A response's bytes as they arrive, within a deadline and a size."""

    def __init__(self, response: requests.Response, deadline: float) -> None:
        self._raw = response.raw
        self._deadline = deadline
        self.kind = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        self.is_framed = bool(response.raw.chunked or "Content-Length" in response.headers)
        """Whether HTTP itself tells a whole body from one that was cut off."""

    def __iter__(self) -> Iterator[bytes]:
        size = 0
        while piece := self._raw.read1(8192, decode_content=True):
            size += len(piece)
            if size > LARGEST_REPLY:
                raise Unavailable("the service sent more than 8 MiB in one reply")
            if time.monotonic() > self._deadline:
                raise requests.Timeout
            yield piece


class Poster:
    """One conversation's way to a service, with cookies that no other conversation sees."""

    def __init__(
        self, url: str, headers: Mapping[str, str] | None, session: str, timeout: float
    ) -> None:
        if not isinstance(headers, Mapping | None):
            raise SetupError("HttpChat: headers must be a mapping of names to their values")
        given = read_headers("HttpChat", headers or {})
        self.place = url.partition("?")[0]
        """The URL without its query, which may hold a key."""
        self._url = url.replace("{session}", session)
        self._headers = {name: text.replace("{session}", session) for name, text in given.items()}
        # As a header, a given cookie would keep `requests` from sending those of the service.
        self._given_cookies: dict[str, str] = {}
        for name in [name for name in self._headers if name.lower() == "cookie"]:
            for cookie in filter(str.strip, self._headers.pop(name).split(";")):
                key, _, value = cookie.strip().partition("=")
                self._given_cookies[key] = value
        self._credentials = Credentials(headers=tuple(given.items()), in_url=keys_in_url(url))
        self._cookies = requests.cookies.RequestsCookieJar()
        self._timeout = timeout

    @contextlib.contextmanager
    def post(self, body: Any) -> Iterator[Body]:
        """The body of a successful response. Any failure, also in reading it, is `Unavailable`."""
        deadline = time.monotonic() + self._timeout
        try:
            with self._send(body) as response:
                content = Body(response, deadline)
                if not 200 <= response.status_code < 300:
                    raise self._refusal(response.status_code, b"".join(content))
                yield content
        except (requests.Timeout, urllib3.exceptions.ReadTimeoutError):
            raise Unavailable(
                f"{self.place} timed out after {self._timeout:g} s; raise timeout="
            ) from None
        except urllib3.exceptions.ProtocolError:
            raise Unavailable(
                f"the reply from {self.place} was cut off: the connection closed before its end"
            ) from None
        except urllib3.exceptions.HTTPError as error:
            raise Unavailable(
                f"the reply from {self.place} cannot be read: {self._cause(error)}"
            ) from None
        except OSError as error:  # This takes in the errors of `requests`.
            raise Unavailable(
                f"the connection to {self.place} failed: {self._cause(error)}"
            ) from None
        except Unavailable as error:
            raise Unavailable(self.masked(str(error))) from None
        except SystemContractError as error:
            raise SystemContractError(self.masked(str(error))) from None

    def masked(self, text: str) -> str:
        """Services echo the headers that they refuse."""
        return self._credentials.redact(text)

    @contextlib.contextmanager
    def _send(self, body: Any) -> Iterator[requests.Response]:
        # A server may close an idle connection just as we reuse it. Since we may not then send
        # the turn again, each turn has a new connection.
        with requests.Session() as session:
            session.cookies = self._cookies
            # Otherwise HTTP_PROXY would get the headers that are meant for this machine.
            session.trust_env = host_of(self._url) != "localhost"
            replaced = self._cookies.keys()
            with session.post(
                self._url,
                data=json.dumps(body).encode(),
                headers=_OWN_HEADERS | self._headers,
                cookies={k: v for k, v in self._given_cookies.items() if k not in replaced},
                auth=lambda request: request,  # Otherwise .netrc would replace the user's header.
                allow_redirects=False,  # Otherwise the turn and the headers would be sent again.
                verify=certificate_authorities(),
                timeout=self._timeout,
                stream=True,
            ) as response:
                yield response

    def _refusal(self, status: int, content: bytes) -> Unavailable:
        said = " ".join(self.masked(content.decode(errors="replace")).split())
        problem = f"{self.place} answered HTTP {status}: {said!r:.300}"
        if 300 <= status < 400:
            problem += ". A redirect is never followed, so give its target as the URL"
        return Unavailable(problem)

    def _cause(self, error: BaseException) -> str:
        while error.__context__:  # The innermost says it plainly, and without the URL's query.
            error = error.__context__
        return self.masked(describe(error))[:200]
