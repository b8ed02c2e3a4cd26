"""How many tokens a reply took, under any vendor's names, and what they cost.

A model's price is the project's own, under `prices:`, or else the one that the genai-prices
package lists. A run stores the listed prices that it used, so that a stored run is costed from
its own record alone.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from oloproof.messages.fields import fields_of, inside
from oloproof.model.calls import Price
from oloproof.model.case import Recording
from oloproof.model.errors import Unavailable

_DATE = re.compile(r"[-@]20\d\d-?\d\d-?\d\d$")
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
    upstream = inside(fields.get("cost_details"), "upstream_inference_cost")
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


# What a recorded reply took is asked by the checks on spending, the summaries and the caps.


def replies_in(recording: Recording) -> Iterator[Any]:
    """The replies that report the usage: each turn's, or the output where no turn does."""
    turns = recording.conversation.turns if recording.conversation else ()
    if recording.output is None or any(turn.usage for turn in turns):
        yield from (turn.reply for turn in turns)
    else:
        yield recording.output


def tokens_in(usage: Any) -> dict[str, int]:
    """Those of `input`, `output` and `total` that a reply's usage gives, under any usual name."""
    counts = read_usage(usage) or {}
    names = ("input", "output", "total")
    found = {name: counts[f"{name}_tokens"] for name in names if f"{name}_tokens" in counts}
    return {"total": sum(found.values()), **found} if found else {}


def total_tokens(reply: Any) -> int:
    """All that one reply took. Raises `Unavailable`, with what to add, where that is unknown."""
    if not isinstance(usage := inside(reply, "usage"), dict):
        raise Unavailable('a reply has no "usage"; give it "input_tokens" and "output_tokens"')
    counts = read_usage(usage) or {}
    if "total_tokens" not in counts:
        raise Unavailable('a reply\'s "usage" has neither a total nor input and output tokens')
    return int(counts["total_tokens"])


def cost_of(
    reply: Any, prices: Mapping[str, Price], system: str = "", *, listed: bool = False
) -> float:
    """What one reply cost. Raises `Unavailable`, with what to add, where that is unknown.

    The model is named by `usage["model"]` or the reply's `model`, or else by the system's name.
    With `listed`, a model that is not in `prices` has its listed price.
    """
    if not (calls := _calls_in(reply)):
        raise Unavailable('a reply has no "usage"; give it tokens, or a "cost"')
    cost = 0.0
    for call in calls:
        if "cost" in call:
            cost += call["cost"]
            continue
        if "input_tokens" not in call or "output_tokens" not in call:
            raise Unavailable('a reply\'s "usage" has neither a "cost" nor input and output tokens')
        model = call.get("model")
        price = price_of(model or system, prices, listed=listed)
        if price is None and model:
            raise Unavailable(f'model "{model}" has no price; add it to prices: in oloproof.yaml')
        if price is None:
            raise Unavailable(
                'a reply names no model to price; add "model" or "cost" to its "usage"'
            )
        # Gemini counts its thinking in the total only, and charges for it as output.
        cost += price.of(call["input_tokens"], call["total_tokens"] - call["input_tokens"])
    return cost


def price_of(model: str, prices: Mapping[str, Price], *, listed: bool = False) -> Price | None:
    """A model's price. Providers answer with a dated name, for which the plain one stands in."""
    for name in (model, _DATE.sub("", model)):
        if name in prices:
            return prices[name]
        for written, price in prices.items():
            if name and written.partition(":/")[2] == name:  # As for a judge: openai:/NAME.
                return price
    return _listed_price(model) if listed and model else None


def with_listed_prices(
    prices: Mapping[str, Price], recordings: Iterable[Recording]
) -> dict[str, Price]:
    """`prices`, and the listed price of each other model that the recordings' replies name."""
    models = {
        call["model"]
        for recording in recordings
        if _may_have_usage(recording)
        for reply in replies_in(recording)
        for call in _calls_in(reply)
        if "model" in call and "cost" not in call
    }
    found = {model: _listed_price(model) for model in models if price_of(model, prices) is None}
    return {**prices, **{model: price for model, price in sorted(found.items()) if price}}


def _may_have_usage(recording: Recording) -> bool:
    turns = recording.conversation.turns if recording.conversation else ()
    return recording.output is not None or any(turn.usage for turn in turns)


def _calls_in(reply: Any) -> list[dict[str, Any]]:
    """A reply's usage, or its parts if it used several models, since each has its own price."""
    if not isinstance(usage := inside(reply, "usage"), dict):
        return []
    whole = read_usage(usage, reply.get("model")) or {}
    parts = usage.get("models")
    if "cost" in whole or not (isinstance(parts, list) and parts):
        return [whole]
    return [read_usage(part) or {} for part in parts]


@functools.cache
def _listed_price(model: str) -> Price | None:
    """The maker's price in US dollars, from the list that comes with genai-prices."""
    # A sum over two models has both their names, and the list would match the first.
    if " " in model:
        return None
    import genai_prices  # It takes a few tenths of a second, and sends nothing.

    # Gateways and frameworks put the maker first, as in openai/gpt-5 and openai:gpt-5.
    maker, name = re.fullmatch(r"(?:([\w-]+)(?:/|:/?))?(.*)", model, re.DOTALL).groups()  # type: ignore[union-attr]
    try:
        listing = genai_prices.calc_price(genai_prices.Usage(), name, provider_id=maker).model_price
    except LookupError:
        return None
    rates = [getattr(listing, key, None) for key in ("input_mtok", "output_mtok")]
    if None in rates:
        return None
    starts = sorted({tier.start for rate in rates for tier in getattr(rate, "tiers", ())})
    base, *tiers = [(n, _rate_above(rates[0], n), _rate_above(rates[1], n)) for n in (0, *starts)]
    return Price(input=base[1], output=base[2], tiers=tuple(tiers))


def _rate_above(rate: Any, tokens: int) -> float:
    """The rate for a prompt of more than so many tokens. A listed rate may have tiers."""
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= tokens]
    return float(reached[-1] if reached else getattr(rate, "base", rate))
