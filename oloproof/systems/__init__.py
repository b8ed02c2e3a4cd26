"""Ready-made sessions, and a ready-made user.

Names load on first use, since every run imports this package and most need none of them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oloproof.integrations.langgraph import LangGraphChat
    from oloproof.integrations.openai_agents import OpenAIAgentsChat
    from oloproof.integrations.pydantic_ai import PydanticAIChat
    from oloproof.systems.http_chat import HttpChat
    from oloproof.systems.openai_chat import OpenAIChat
    from oloproof.systems.user import SimulatedUser

_HOMES = {
    "HttpChat": "systems.http_chat",
    "LangGraphChat": "integrations.langgraph",
    "OpenAIAgentsChat": "integrations.openai_agents",
    "OpenAIChat": "systems.openai_chat",
    "PydanticAIChat": "integrations.pydantic_ai",
    "SimulatedUser": "systems.user",
}

__all__ = [
    "HttpChat",
    "LangGraphChat",
    "OpenAIAgentsChat",
    "OpenAIChat",
    "PydanticAIChat",
    "SimulatedUser",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"oloproof.{_HOMES[name]}"), name)
