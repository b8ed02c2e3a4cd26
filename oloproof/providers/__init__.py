"""One request to a model, with retries and a cache. Heavy libraries wait for the first request."""

from oloproof.providers.clients import Client, Request
from oloproof.providers.models import Models
from oloproof.providers.settings import Settings

__all__ = ["Client", "Models", "Request", "Settings"]
