"""The former name of `connection`."""

from oloproof.providers.connection import Connection as Link

__all__ = ["Link"]
