"""Requests to models, with retries and a cache. Heavy libraries wait for the first request."""

from oloproof.providers.models import Client, Models, Request
from oloproof.providers.settings import Settings

__all__ = ["Client", "Models", "Request", "Settings"]
