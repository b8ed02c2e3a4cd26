"""A ready-made session, and a ready-made user."""

from oloproof.systems.openai_chat import OpenAIChat
from oloproof.systems.simulated import SimulatedUser

__all__ = ["OpenAIChat", "SimulatedUser"]
