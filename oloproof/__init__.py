"""Evaluate a chat assistant, put an interval on every metric, and gate its release.

Names load on first use, so that importing one of them does not pay for the rest.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oloproof.engine.sources import read_dataset
    from oloproof.labelling.samples import add_labels, sample_to_label
    from oloproof.labelling.validating import validate_judge
    from oloproof.model.conversation import CONVERSATION
    from oloproof.model.errors import OloproofError, SystemContractError
    from oloproof.reports.exports import log_to_mlflow
    from oloproof.sdk import evaluate, evaluate_comparison
    from oloproof.systems.current import EndConversation, current_case, mockable, system
    from oloproof.systems.user import SimulatedUser

_HOMES = {
    "CONVERSATION": "model.conversation",
    "EndConversation": "systems.current",
    "OloproofError": "model.errors",
    "SimulatedUser": "systems.user",
    "SystemContractError": "model.errors",
    "add_labels": "labelling.samples",
    "current_case": "systems.current",
    "evaluate": "sdk",
    "evaluate_comparison": "sdk",
    "log_to_mlflow": "reports.exports",
    "mockable": "systems.current",
    "read_dataset": "engine.sources",
    "sample_to_label": "labelling.samples",
    "system": "systems.current",
    "validate_judge": "labelling.validating",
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
    "mockable",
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
