"""Keys, tokens and headers. Each is checked before it is sent, and made known to the masker."""

from __future__ import annotations

import ipaddress
import os
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import attrs

from oloproof.model.errors import ProviderRefusedError, SetupError, describe
from oloproof.privacy import keep_secret

_KEY_PARAMETER = re.compile(r"(key|token|secret|password|auth|sig|signature|^code)$", re.IGNORECASE)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_NO_SECRET = ("accept", "content-type")


def is_sendable(key: str) -> bool:
    """Whether a key can go in a header. If not, `requests` would quote it in its error."""
    return re.fullmatch(r"[!-~]*", key) is not None


def read_headers(owner: str, given: Mapping[Any, Any]) -> dict[str, str]:
    """Check a user's headers, and mask their values from now on. No error shows a value."""
    headers = {}
    for name, value in given.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise SetupError(f"{owner}: a header's name has a space, a colon or another odd sign")
        if name.lower() in ("content-length", "transfer-encoding"):
            raise SetupError(f'{owner}: the header "{name}" is set for each request; remove it')
        text = str(value).strip() if type(value) in (str, int) else None
        if text is None or not re.fullmatch(r"[ -~]*", text):
            raise SetupError(
                f'{owner}: the header "{name}" must be one line of ASCII text; '
                f"found {'other text' if text else type(value).__name__}"
            )
        headers[name] = text
        for secret in _secrets_in(name, text):
            keep_secret(secret, name)
    return headers


def _secrets_in(name: str, value: str) -> list[str]:
    """The secret part of a header's value: its token, or each of its cookies."""
    if name.lower() in _NO_SECRET:
        return []
    if name.lower() == "cookie":
        return [cookie.partition("=")[2] for cookie in value.split(";")]
    return [re.sub(r"(?i)^(bearer|basic|token) +", "", value)]


def read_url(url: object) -> SplitResult | None:
    """The parts of an HTTP URL that has no user name or password, or None for anything else.

    Its password, and any key in its query, are masked from now on.
    """
    if not isinstance(url, str):
        return None
    try:
        parts = urlsplit(url.strip())
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return None
    keys = [parts.password or ""]
    for parameter in parts.query.split("&"):
        name, _, value = parameter.partition("=")
        if _KEY_PARAMETER.search(name):
            keys.append(value)
    for key in keys:
        keep_secret(key, "key")
        keep_secret(unquote(key), "key")
    return parts if is_http and "@" not in parts.netloc else None


def host_of(url: str) -> str:
    """The URL's host, which is `localhost` for every spelling of this machine."""
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host
    return "localhost" if address.is_loopback or address.is_unspecified else host


def provider_headers(provider: str) -> dict[str, str]:
    """The headers that a provider's own SDK takes from the environment."""
    headers: dict[str, str] = {}
    if provider == "openai":
        named = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
        for name, variable in named.items():
            if value := os.environ.get(variable, "").strip():
                headers |= read_headers(variable, {name: value})
    if provider in ("openai", "anthropic"):
        variable = f"{provider.upper()}_CUSTOM_HEADERS"
        for line in os.environ.get(variable, "").split("\n"):
            name, colon, value = line.partition(":")
            if colon:  # The SDKs pass over any other line.
                headers |= read_headers(variable, {name.strip(): value})
    return headers


@attrs.frozen(kw_only=True, repr=False)
class Credentials:
    """What proves who we are to one endpoint. Safe to share between threads."""

    key: str = ""
    key_header: str = "Authorization"
    ask_for_key: Callable[[], Any] | None = attrs.field(default=None, hash=False)
    """The user's `api_key=`, which gives a token that may expire."""
    headers: tuple[tuple[str, str], ...] = ()
    """The user's headers. A later one replaces an earlier one, or ours, of the same name."""
    source: str = attrs.field(default="", eq=False)
    """Where the key comes from, in words that are safe to print."""
    _tokens: list[str] = attrs.field(factory=list, init=False, eq=False)
    _asking: threading.Lock = attrs.field(factory=threading.Lock, init=False, eq=False)

    @property
    def has_key(self) -> bool:
        """Whether anything is sent that could pass for a key."""
        names = " ".join(name for name, _ in self.headers)
        return bool(self.key or self.ask_for_key or re.search("(?i)auth|key|token|secret", names))

    def current_key(self) -> str:
        if self.ask_for_key is None:
            return self.key
        with self._asking:
            if not self._tokens:
                self._tokens.append(_ask(self.ask_for_key))
            return self._tokens[-1]

    def renew(self, refused: str) -> str:
        """A token in place of one that was refused. Of many threads, only the first asks for it."""
        assert self.ask_for_key is not None
        with self._asking:
            if self._tokens[-1] == refused:
                self._tokens.append(_ask(self.ask_for_key))
            return self._tokens[-1]

    def headers_with(self, key: str) -> list[tuple[str, str]]:
        value = f"Bearer {key}" if self.key_header == "Authorization" else key
        return [(self.key_header, value), *self.headers] if key else list(self.headers)


def _ask(ask_for_key: Callable[[], Any]) -> str:
    try:
        token = ask_for_key()
    except Exception as error:
        raise ProviderRefusedError(f"the api_key function raised {describe(error):.400}") from None
    if not isinstance(token, str):
        raise ProviderRefusedError(
            f"the api_key function must return the key as text; it returned {type(token).__name__}"
        )
    token = token.strip()
    keep_secret(token, "key")
    if not token or not is_sendable(token):
        raise ProviderRefusedError(
            "the key from the api_key function is empty, or has a space, a line break or a "
            'character that is not ASCII; return the key alone, without "Bearer"'
        )
    return token
