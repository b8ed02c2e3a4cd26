"""Which model to call and how: a user's arguments, checked and resolved to an endpoint.

Keys, tokens and headers are checked here before they are sent, and made known to the masker.
"""

from __future__ import annotations

import inspect
import ipaddress
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal
from urllib.parse import SplitResult, unquote, urlsplit

import attrs

from oloproof.model.codec import snapshot
from oloproof.model.errors import ProviderRefusedError, SetupError, describe
from oloproof.model.words import suggest
from oloproof.privacy import keep_secret

COMPATIBLE = "openai_compatible"

OFFLINE = threading.Event()
"""Set while an offline run lets no model request leave the process, so that no key is needed."""
NO_KEY = "offline"
"""What stands in for a key meanwhile. It is too short to be masked as one."""

# Each provider's default URL, the variable that replaces it, and the variable with its key.
_PROVIDERS = {
    "openai": ("https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "anthropic": ("https://api.anthropic.com", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    COMPATIBLE: ("", "OLOPROOF_JUDGE_BASE_URL", "OLOPROOF_JUDGE_API_KEY"),
}
_ANTHROPIC_TOKEN = "ANTHROPIC_AUTH_TOKEN"
_UNNAMED_VARIABLE = "the variable that api_key_env names"
_UNSENDABLE = "has a space, a line break or a character that is not ASCII"

# The patterns are compiled on first use, since most runs call no model.
_KEY_PARAMETER = r"(?i)(key|token|secret|password|auth|sig|signature|^code)$"
_CREDENTIAL = r"(^|[-_])(auth|authorization|(api)?key|token|secret|password|cookie|sig|signature)$"
# A fork has no account, and the rest differ from one request, machine or release to the next.
_INCIDENTAL_HEADER = (
    r"openai-(organization|project)|x-goog-(user-project|api-client)"
    r"|host|connection|content-length|accept-encoding|user-agent|(x-amz-)?date"
    r"|x-stainless-(?!.*timeout).*|traceparent|tracestate|baggage|b3|x-b3-.*|x-datadog-.*"
    r"|.*-trace(-context)?|.*(request|trace|span|correlation|session|invocation)-?id"
)


def is_credential(name: str) -> bool:
    """Whether a header, or a parameter of a URL, is named like one that holds a key."""
    return re.search(_CREDENTIAL, name.lower()) is not None


def telling_headers(headers: Iterable[tuple[str, Any]]) -> list[str]:
    """The headers on which a reply may depend, as sorted lines. A gateway's may choose a model."""
    return sorted(
        f"{name.lower()}: {value}"
        for name, value in headers
        if not (is_credential(name) or str(value).startswith("Bearer "))
        and not re.fullmatch(_INCIDENTAL_HEADER, name.lower())
    )


def _is_sendable(key: str) -> bool:
    """Whether a key can go in a header. If not, `requests` would quote it in its error."""
    return re.fullmatch(r"[!-~]*", key) is not None


def read_headers(owner: str, given: Mapping[Any, Any]) -> dict[str, str]:
    """Check a user's headers, and mask their values from now on. No error shows a value."""
    headers = {}
    for name, value in given.items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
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
    if name.lower() in ("accept", "content-type"):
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
        if re.search(_KEY_PARAMETER, name):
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


def _provider_headers(provider: str) -> dict[str, str]:
    """The headers that a provider's own SDK takes from the environment."""
    headers: dict[str, str] = {}
    if provider == "openai":
        named = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
        for name, variable in named.items():
            if value := _read(variable):
                headers |= read_headers(variable, {name: value})
    if provider in ("openai", "anthropic"):
        variable = f"{provider.upper()}_CUSTOM_HEADERS"
        for line in os.environ.get(variable, "").split("\n"):
            name, colon, value = line.partition(":")
            if colon:  # The SDKs pass over any other line.
                headers |= read_headers(variable, {name.strip(): value})
    return headers


@attrs.frozen(kw_only=True, repr=False)
class Endpoint:
    """One model at one URL, and the key for it."""

    provider: str
    model: str
    url: str
    headers: tuple[tuple[str, str], ...]
    """The user's headers. A later one replaces an earlier one, or ours, of the same name."""
    key: str | Callable[[], Any] = attrs.field(hash=False)
    """A fixed key, or the user's `api_key=`, which gives a token that may expire."""
    key_source: str
    """Where the key comes from, in words that are safe to print."""

    @property
    def host(self) -> str:
        return host_of(self.url)

    @property
    def deployment(self) -> str | None:
        """The name in one of Azure's dated URLs."""
        _, found, rest = urlsplit(self.url).path.partition("/openai/deployments/")
        return rest.partition("/")[0] if found else None

    @property
    def api(self) -> Literal["anthropic", "responses", "chat"]:
        """The wire format: Anthropic's Messages, or OpenAI's Responses or Chat Completions."""
        if self.provider == "anthropic":
            return "anthropic"
        return "responses" if urlsplit(self.url).path.endswith("/responses") else "chat"

    def ask_for_key(self) -> str:
        if isinstance(self.key, str):
            return self.key
        try:
            token = self.key()
        except Exception as error:
            raise ProviderRefusedError(f"{self.key_source} raised {describe(error):.400}") from None
        if not isinstance(token, str):
            raise ProviderRefusedError(
                f"{self.key_source} must return the key as text; it returned {type(token).__name__}"
            )
        token = token.strip()
        keep_secret(token, "key")
        if not token or not _is_sendable(token):
            raise ProviderRefusedError(
                f"the key from {self.key_source} is empty, or {_UNSENDABLE}; return the key alone, "
                'without "Bearer"'
            )
        return token

    def headers_with(self, key: str) -> dict[str, str]:
        """A request's headers. Of two names that differ only by case, requests sends the later."""
        own = {"anthropic-version": "2023-06-01"} if self.provider == "anthropic" else {}
        # Azure's dated URLs take only an Entra token, which is a JWT, as a bearer.
        if key and self.deployment and not (callable(self.key) or key.startswith("eyJ")):
            own["api-key"] = key
        elif key and self.provider == "anthropic" and self.key_source != _ANTHROPIC_TOKEN:
            own["x-api-key"] = key
        elif key:
            own["Authorization"] = f"Bearer {key}"
        return own | dict(self.headers)

    def __str__(self) -> str:
        return f"{self.model} at {self.url.partition('?')[0]}"


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


_REQUIRED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "provider": ("a provider's name or a callable", lambda v: _is_text(v) or callable(v)),
    "model": ('a name such as "openai:/NAME"', _is_text),
    "base_url": ("a URL, as text", _is_text),
    "api_key_env": (
        "the name of an environment variable (never the key itself), or False",
        lambda v: v is False or (isinstance(v, str) and v.isidentifier()),
    ),
    "api_key": (
        "a function, not async, that returns the key; for a fixed key, use api_key_env",
        lambda v: callable(v) and not inspect.iscoroutinefunction(v),
    ),
    "headers": ("a mapping of header names to their values", lambda v: isinstance(v, Mapping)),
    "temperature": ("a number from 0 to 2", lambda v: type(v) in (int, float) and 0 <= v <= 2),
    "max_tokens": ("a positive integer", lambda v: type(v) is int and v > 0),
    "parameters": ("a mapping of request fields", lambda v: isinstance(v, Mapping)),
    "timeout": ("seconds, up to a day", lambda v: type(v) in (int, float) and 0 < v <= 86_400),
    "max_retries": ("an integer, 0 or more", lambda v: type(v) is int and v >= 0),
}
_NEVER_SHOWN = ("api_key_env", "api_key", "headers", "base_url")


@attrs.frozen(kw_only=True)
class Settings:
    """The arguments that judges, simulated users and `OpenAIChat` share."""

    provider: str | Callable[[Any], Any] | None = None
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | Literal[False] | None = None
    api_key: Callable[[], str] | None = attrs.field(default=None, repr=False)
    headers: dict[str, str] = attrs.field(factory=dict, repr=False)
    temperature: float | None = None
    max_tokens: int | None = None
    parameters: dict[str, Any] = attrs.Factory(dict)
    timeout: float = 120
    max_retries: int = 4

    @classmethod
    def read(cls, owner: str, given: Mapping[str, Any], own: tuple[str, ...] = ()) -> Settings:
        """Check `owner`'s keyword arguments. `own` names its others, for suggestions."""
        for name, value in given.items():
            if name not in _REQUIRED:
                hint = suggest(name, [*_REQUIRED, *own])
                raise SetupError(f'{owner} has no argument "{name}"; {hint}')
            required, holds = _REQUIRED[name]
            if value is not None and not holds(value):
                found = "" if name in _NEVER_SHOWN else f"; found {value!r:.80}"
                raise SetupError(f"{owner}: {name} must be {required}{found}")
        values = {name: value for name, value in given.items() if value is not None}
        try:
            values["parameters"] = snapshot(values.get("parameters", {}), strict=True)
        except (TypeError, ValueError) as error:
            raise SetupError(f"{owner}: parameters must be JSON data: {error}") from None
        if taken := values["parameters"].keys() & {"model", "messages", "system", "stream"}:
            raise SetupError(f'{owner}: parameters cannot set "{min(taken)}"; remove it')
        if values["parameters"].keys() & {"max_tokens", "max_completion_tokens"}:
            raise SetupError(f"{owner}: give the token limit as max_tokens=, not in parameters")
        if "api_key" in values and values.get("api_key_env"):
            raise SetupError(f"{owner}: give api_key or api_key_env, and not both")
        read_url(values.get("base_url"))  # Its keys are masked even if it is never called.
        values["headers"] = read_headers(owner, values.get("headers", {}))
        settings = cls(**values)
        if not callable(settings.provider):
            _split(owner, settings.provider, settings.model)
        return settings

    def endpoint(self, owner: str, default: str | None = None, check_key: bool = True) -> Endpoint:
        """Fill the gaps from the run's default model and the environment. Sends nothing."""
        assert not callable(self.provider)
        provider, model = _split(owner, self.provider, self.model)
        if model is None and default:
            provider, model = _split(f"{owner} (--oloproof-judge)", provider, default)
        if model is None:
            raise SetupError(
                f'{owner} has no model; give it model="openai:/NAME" (or anthropic:/NAME, or '
                f"{COMPATIBLE}:/NAME), or run with --oloproof-judge=openai:/NAME"
            )
        if provider is None and self.base_url is None:
            raise SetupError(
                f'{owner}: model "{model}" names no provider; write "openai:/{model}", '
                f'"anthropic:/{model}" or "{COMPATIBLE}:/{model}"'
            )
        provider = provider or COMPATIBLE
        variable = self._key_variable(provider)
        key = _read(variable)
        keep_secret(key, "key")
        # Some keys look like identifiers, so a name is printed only if it looks like no key.
        source = variable if variable.isupper() else _UNNAMED_VARIABLE
        endpoint = Endpoint(
            provider=provider,
            model=model,
            url=self._url(owner, provider),
            headers=(*_provider_headers(provider).items(), *self.headers.items()),
            key=self.api_key or key,
            key_source="the api_key function" if self.api_key else source,
        )
        if not check_key:
            return endpoint
        if not _is_sendable(key):
            raise SetupError(f"{owner}: the key in {source} {_UNSENDABLE}; copy it again")
        names = " ".join(name for name, _ in endpoint.headers)
        has_key = endpoint.key or re.search("(?i)auth|key|token|secret", names)
        needs_none = self.api_key_env is False or endpoint.host == "localhost" or OFFLINE.is_set()
        if not (has_key or needs_none):
            fix = f"set {source}" if variable else "name its variable with api_key_env="
            raise SetupError(
                f"{owner} has no API key for {endpoint}; {fix} "
                "(or give api_key_env=False if the server takes none)"
            )
        return endpoint

    def _key_variable(self, provider: str) -> str:
        """The name of the variable that holds the key, which is empty where none does."""
        if self.api_key or self.api_key_env is not None:
            return self.api_key_env or ""
        if provider == COMPATIBLE and self.base_url:
            return ""  # That variable's key is for the URL in its twin, and no other.
        _, _, variable = _PROVIDERS[provider]
        if provider == "anthropic" and not _read(variable) and _read(_ANTHROPIC_TOKEN):
            return _ANTHROPIC_TOKEN
        return variable

    def _url(self, owner: str, provider: str) -> str:
        default, variable, _ = _PROVIDERS[provider]
        base_url = self.base_url or os.environ.get(variable) or default
        if not base_url:
            raise SetupError(f"{owner}: {COMPATIBLE} needs base_url=, or {variable} set")
        parts = read_url(base_url)
        if parts is None:
            raise SetupError(  # Not quoted, since it may hold a password.
                f"{owner}: the base URL must look like https://host/v1, with no user name or "
                "password"
            )
        path = parts.path.rstrip("/")
        if provider == "anthropic":
            path = path.removesuffix("/messages").removesuffix("/v1") + "/v1/messages"
        elif not path.endswith("/responses"):
            path = path.removesuffix("/chat/completions") + "/chat/completions"
        return parts._replace(path=path, fragment="").geturl()


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _split(owner: str, provider: str | None, model: str | None) -> tuple[str | None, str | None]:
    """The provider and the model's own name, given either or both."""
    if model is not None and ":/" in model:
        prefix, _, name = model.strip().partition(":/")
        if provider not in (None, prefix):
            raise SetupError(f'{owner}: provider "{provider}" contradicts model "{model}"')
        provider = prefix
        model = name.lstrip("/")
        if not model:
            raise SetupError(f'{owner}: the model\'s name is missing; write "{prefix}:/NAME"')
    if provider is not None and provider not in _PROVIDERS:
        raise SetupError(f'{owner}: unknown provider "{provider}"; {suggest(provider, _PROVIDERS)}')
    return provider, model
