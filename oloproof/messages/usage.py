"""Token counts, from each vendor's names to ours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oloproof.messages.fields import fields_of

_INPUT = ("input_tokens", "prompt_tokens", "prompt_token_count", "request_tokens", "input")
_OUTPUT = (
    "output_tokens",
    "completion_tokens",
    "candidates_token_count",
    "response_tokens",
    "output",
)
_TOTAL = ("total_tokens", "total_token_count", "total")
# Anthropic, Bedrock and Gemini count these apart from the input and the output.
_MORE_INPUT = (
    "cache_creation_input_tokens",
    "cache_read_input_tokens",
    "cache_write_input_tokens",
    "tool_use_prompt_token_count",
)
_MORE_OUTPUT = ("thoughts_token_count",)
_RENAMED = ("request_tokens", "response_tokens")
"""Logs may have Pydantic AI's earlier names, but its objects warn when they are asked for them."""


def read_usage(usage: Any, model: Any = None) -> dict[str, Any] | None:
    """`input_tokens`, `output_tokens`, `total_tokens`, `cost` and `model`, as far as known."""
    if not isinstance(usage, dict):
        return None
    fields = fields_of(usage)
    counts = {key: int(value) for key, value in fields.items() if _is_amount(value)}
    found: dict[str, Any] = {}
    for name, keys, more in (
        ("input_tokens", _INPUT, _MORE_INPUT),
        ("output_tokens", _OUTPUT, _MORE_OUTPUT),
    ):
        if key := next((key for key in keys if key in counts), None):
            # Gateways that answer in OpenAI's shape have counted the cached tokens in already.
            extra = 0 if key == "prompt_tokens" else sum(counts.get(other, 0) for other in more)
            found[name] = counts[key] + extra
    totals = [counts[key] for key in _TOTAL if key in counts]
    if len(found) == 2:
        totals.append(sum(found.values()))
    if totals:
        found["total_tokens"] = max(totals)
    if "cost" in counts and (cost := _whole_cost(fields)) is not None:
        found["cost"] = cost
    model = fields.get("model") or model
    if found and isinstance(model, str) and model:
        found["model"] = model
    return found or None


def _whole_cost(fields: dict[str, Any]) -> Any:
    """With the user's own key, OpenRouter's `cost` is only its fee. The provider's stands apart."""
    if fields.get("is_byok") is not True:
        return fields["cost"]
    details = fields.get("cost_details")
    upstream = details.get("upstream_inference_cost") if isinstance(details, dict) else None
    return fields["cost"] + upstream if _is_amount(upstream) else None


def usage_of(usage: Any, model: Any = None) -> dict[str, Any] | None:
    """A framework's usage, from a mapping or any object that has the counts as attributes."""
    if not isinstance(usage, dict):
        names = (*_INPUT, *_OUTPUT, *_TOTAL, *_MORE_INPUT, *_MORE_OUTPUT)
        usage = {name: getattr(usage, name, None) for name in names if name not in _RENAMED}
    found = read_usage(usage, model)
    # Frameworks write zeros where the server said nothing, and no call is free of tokens.
    return found if found and (found.get("total_tokens") or "cost" in found) else None


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**53


def total_usage(usages: Sequence[dict[str, Any] | None]) -> dict[str, Any] | None:
    """The usage of several model calls. A sum that would lack one of them is left out."""
    known = [usage for usage in usages if usage]
    if not known or len(known) < len(usages):
        return None
    total = {
        key: sum(usage[key] for usage in known)
        for key in ("input_tokens", "output_tokens", "total_tokens", "cost")
        if all(key in usage for usage in known)
    }
    models = sorted({usage.get("model", "unknown") for usage in known})
    if total and models != ["unknown"]:
        total["model"] = " + ".join(models)
    if total and len(models) > 1:
        # No one price holds for two models, so each call is kept to be priced by itself.
        total["models"] = known
    return total or None
