"""Ready-made sessions, and a ready-made user.

Names load on first use, since every run imports this package and most need none of them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oloproof.systems.agents_chat import OpenAIAgentsChat
    from oloproof.systems.http_chat import HttpChat
    from oloproof.systems.langgraph_chat import LangGraphChat
    from oloproof.systems.openai_chat import OpenAIChat
    from oloproof.systems.pydantic_ai_chat import PydanticAIChat
    from oloproof.systems.simulated import SimulatedUser

_HOMES = {
    "HttpChat": "http_chat",
    "LangGraphChat": "langgraph_chat",
    "OpenAIAgentsChat": "agents_chat",
    "OpenAIChat": "openai_chat",
    "PydanticAIChat": "pydantic_ai_chat",
    "SimulatedUser": "simulated",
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
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
