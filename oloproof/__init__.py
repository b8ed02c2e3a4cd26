"""Evaluate a chat assistant, put an interval on every metric, and gate its release.

Names load on first use, so that importing one of them does not pay for the rest.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oloproof.engine.sources import read_dataset
    from oloproof.model.conversation import CONVERSATION
    from oloproof.model.errors import OloproofError, SystemContractError
    from oloproof.reports.mlflow import log_to_mlflow
    from oloproof.sdk import evaluate, evaluate_comparison
    from oloproof.systems.function import current_case, system
    from oloproof.systems.play import EndConversation
    from oloproof.systems.simulated import SimulatedUser
    from oloproof.validation.labelling import add_labels, sample_to_label
    from oloproof.validation.validating import validate_judge

_HOMES = {
    "CONVERSATION": "model.conversation",
    "EndConversation": "systems.play",
    "OloproofError": "model.errors",
    "SimulatedUser": "systems.simulated",
    "SystemContractError": "model.errors",
    "add_labels": "validation.labelling",
    "current_case": "systems.function",
    "evaluate": "sdk",
    "evaluate_comparison": "sdk",
    "log_to_mlflow": "reports.mlflow",
    "read_dataset": "engine.sources",
    "sample_to_label": "validation.labelling",
    "system": "systems.function",
    "validate_judge": "validation.validating",
}

__all__ = [
    "CONVERSATION",
    "EndConversation",
    "OloproofError",
    "SimulatedUser",
    "SystemContractError",
    "add_labels",
    "current_case",
    "evaluate",
    "evaluate_comparison",
    "log_to_mlflow",
    "read_dataset",
    "sample_to_label",
    "system",
    "validate_judge",
]


def __getattr__(name: str) -> Any:
    if name in ("evaluators", "systems"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
