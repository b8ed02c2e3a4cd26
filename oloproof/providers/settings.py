"""Which model to call and how: a user's arguments, checked and resolved to an endpoint."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

import attrs

from oloproof.model.codec import snapshot
from oloproof.model.errors import SetupError
from oloproof.model.words import suggest

COMPATIBLE = "openai_compatible"

# Each provider's default URL, the variable that replaces it, and the variable with its key.
_PROVIDERS = {
    "openai": ("https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "anthropic": ("https://api.anthropic.com", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    COMPATIBLE: ("", "OLOPROOF_JUDGE_BASE_URL", "OLOPROOF_JUDGE_API_KEY"),
}


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


_REQUIRED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "provider": ("a provider's name or a callable", lambda v: _is_text(v) or callable(v)),
    "model": ('a name such as "openai:/NAME"', _is_text),
    "base_url": ("a URL", _is_text),
    "api_key_env": (
        "the name of an environment variable (never the key itself), or False",
        lambda v: v is False or (isinstance(v, str) and v.isidentifier()),
    ),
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
    key: str = attrs.field(default="", repr=False)
    key_source: str = attrs.field(default="", repr=False, eq=False)
    """Where the key comes from, in words that are safe to print."""

    @property
    def host(self) -> str:
        """`localhost` for every spelling of this machine."""
        host = urlsplit(self.url).hostname or ""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host
        return "localhost" if address.is_loopback or address.is_unspecified else host

    def __str__(self) -> str:
        return f"{self.model} at {self.url.partition('?')[0]}"

    def redact(self, text: str) -> str:
        """`text` without the key, which servers echo, sometimes with JSON's optional escapes."""
        if not self.key:
            return text
        pattern = re.escape(self.key).replace("/", r"\\?/")
        # A placeholder such as "x" is also a part of ordinary words.
        return re.sub(pattern if len(self.key) >= 8 else rf"\b{pattern}\b", "[key]", text)


@attrs.frozen(kw_only=True)
class Settings:
    """The arguments that judges, simulated users and `OpenAIChat` share."""

    provider: str | Callable[[Any], Any] | None = None
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | Literal[False] | None = None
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
                found = "" if name == "api_key_env" else f"; found {value!r:.80}"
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
        if self.api_key_env is not None:
            key_variable = self.api_key_env or ""
        elif provider == COMPATIBLE and self.base_url:
            key_variable = ""  # That variable's key is for the URL in its twin, and no other.
        # Some keys look like identifiers, so a name is printed only if it looks like no key.
        source = key_variable if key_variable.isupper() else "the variable that api_key_env names"
        key = os.environ.get(key_variable, "").strip()
        needed = self.api_key_env is not False and endpoint.host != "localhost"
        if check_key and needed and not key:
            fix = f"set {source}" if key_variable else "name its variable with api_key_env="
            raise SetupError(
                f"{owner} has no API key for {endpoint}; {fix} "
                "(or give api_key_env=False if the server takes none)"
            )
        if check_key and not re.fullmatch(r"[!-~]*", key):
            raise SetupError(
                f"{owner}: the key in {source} has a space, a line break or a character that is "
                "not ASCII; copy it again"
            )
        return attrs.evolve(endpoint, key=key, key_source=source)


def _split(owner: str, provider: str | None, model: str | None) -> tuple[str | None, str | None]:
    """The provider and the model's own name, given either or both."""
    if model is not None and ":/" in model:
        prefix, _, name = model.strip().partition(":/")
        if provider not in (None, prefix):
            raise SetupError(f'{owner}: provider "{provider}" contradicts model "{model}"')
        provider, model = prefix, name.lstrip("/")
        if not model:
            raise SetupError(f'{owner}: the model\'s name is missing; write "{prefix}:/NAME"')
    if provider is not None and provider not in _PROVIDERS:
        raise SetupError(f'{owner}: unknown provider "{provider}"; {suggest(provider, _PROVIDERS)}')
    return provider, model


def _url(owner: str, provider: str, base_url: str) -> str:
    try:
        parts = urlsplit(base_url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or "@" in parts.netloc:
        raise SetupError(  # Not quoted, since it may hold a password.
            f"{owner}: the base URL must look like https://host/v1, with no user name or password"
        )
    path = parts.path.rstrip("/")
    if provider == "anthropic":
        path = path.removesuffix("/messages").removesuffix("/v1") + "/v1/messages"
    else:
        path = path.removesuffix("/chat/completions") + "/chat/completions"
    return parts._replace(path=path, fragment="").geturl()
