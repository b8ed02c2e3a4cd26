"""Which model to call and how: a user's arguments, checked and resolved to an endpoint."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

import attrs

from oloproof.model.codec import snapshot
from oloproof.model.errors import SetupError
from oloproof.model.words import suggest
from oloproof.privacy import keep_secret
from oloproof.providers.credentials import (
    Credentials,
    host_of,
    is_sendable,
    provider_headers,
    read_headers,
    read_url,
)

COMPATIBLE = "openai_compatible"

# Each provider's default URL, the variable that replaces it, and the variable with its key.
_PROVIDERS = {
    "openai": ("https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "anthropic": ("https://api.anthropic.com", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    COMPATIBLE: ("", "OLOPROOF_JUDGE_BASE_URL", "OLOPROOF_JUDGE_API_KEY"),
}
_ANTHROPIC_TOKEN = "ANTHROPIC_AUTH_TOKEN"
_NAME_A_VARIABLE = "name its variable with api_key_env="
_NEVER_SHOWN = ("api_key_env", "api_key", "headers", "base_url")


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


@attrs.frozen(kw_only=True)
class Endpoint:
    """One model at one URL, and the key for it."""

    provider: str
    model: str
    url: str = attrs.field(repr=False)
    credentials: Credentials = attrs.field(factory=Credentials, repr=False)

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

    def at_responses_api(self) -> Endpoint:
        """The same model at the same server's Responses API."""
        return attrs.evolve(self, url=self.url.replace("/chat/completions", "/responses", 1))

    def __str__(self) -> str:
        return f"{self.model} at {self.url.partition('?')[0]}"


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
        default_url, url_variable, key_variable = _PROVIDERS[provider]
        base_url = self.base_url or os.environ.get(url_variable) or default_url
        if not base_url:
            raise SetupError(f"{owner}: {COMPATIBLE} needs base_url=, or {url_variable} set")
        endpoint = Endpoint(provider=provider, model=model, url=_url(owner, provider, base_url))
        credentials = self._credentials(endpoint, key_variable)
        needed = self.api_key_env is not False and endpoint.host != "localhost"
        if check_key and needed and not credentials.has_key:
            fix = f"set {credentials.source}" if credentials.source else _NAME_A_VARIABLE
            raise SetupError(
                f"{owner} has no API key for {endpoint}; {fix} "
                "(or give api_key_env=False if the server takes none)"
            )
        if check_key and not is_sendable(credentials.key):
            raise SetupError(
                f"{owner}: the key in {credentials.source} has a space, a line break or a "
                "character that is not ASCII; copy it again"
            )
        return attrs.evolve(endpoint, credentials=credentials)

    def _credentials(self, endpoint: Endpoint, variable: str) -> Credentials:
        """`variable` is the one that holds this provider's key by default."""
        headers = (*provider_headers(endpoint.provider).items(), *self.headers.items())
        key_header = "x-api-key" if endpoint.provider == "anthropic" else "Authorization"
        if self.api_key is not None:
            return Credentials(
                ask_for_key=self.api_key,
                key_header=key_header,
                headers=headers,
                source="the api_key function",
            )
        if self.api_key_env is not None:
            variable = self.api_key_env or ""
        elif endpoint.provider == COMPATIBLE and self.base_url:
            variable = ""  # That variable's key is for the URL in its twin, and no other.
        elif endpoint.provider == "anthropic" and not _read(variable) and _read(_ANTHROPIC_TOKEN):
            variable = _ANTHROPIC_TOKEN
        key = _read(variable)
        if variable == _ANTHROPIC_TOKEN:
            key_header = "Authorization"
        # Azure's dated URLs take only an Entra token, which is a JWT, as a bearer.
        if endpoint.deployment is not None and not key.startswith("eyJ"):
            key_header = "api-key"
        keep_secret(key, "key")
        # Some keys look like identifiers, so a name is printed only if it looks like no key.
        printable = variable.isupper() or not variable
        source = variable if printable else "the variable that api_key_env names"
        return Credentials(key=key, key_header=key_header, headers=headers, source=source)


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


def _url(owner: str, provider: str, base_url: str) -> str:
    parts = read_url(base_url)
    if parts is None:
        raise SetupError(  # Not quoted, since it may hold a password.
            f"{owner}: the base URL must look like https://host/v1, with no user name or password"
        )
    path = parts.path.rstrip("/")
    if provider == "anthropic":
        path = path.removesuffix("/messages").removesuffix("/v1") + "/v1/messages"
    elif not path.endswith("/responses"):
        path = path.removesuffix("/chat/completions") + "/chat/completions"
    return parts._replace(path=path, fragment="").geturl()
