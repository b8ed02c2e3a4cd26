"""Data into a prompt, and a JSON object out of a reply. Judges and simulated users share both."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from oloproof.model.errors import Unavailable

# What could open or close a block, pass for a chat template's control token, or end a line.
_STRUCTURE = r"<(?! )|<(?= +/)|\[(?=/?INST\])|[\x85\u2028\u2029]"

BLOCK_FORMAT = (
    "Each line inside a block is one JSON value, in which \\u003c stands for a less-than sign."
)


def block(name: str, values: Iterable[Any]) -> str:
    """JSON values, one a line, between tags. No text in them can add a line or close the block."""
    lines = (json.dumps(value, ensure_ascii=False, default=str) for value in values)
    escaped = (re.sub(_STRUCTURE, lambda found: f"\\u{ord(found[0]):04x}", line) for line in lines)
    return "\n".join([f"<{name}>", *escaped, f"</{name}>"])


def object_schema(**properties: Any) -> dict[str, Any]:
    """A schema in the subset that every provider enforces. Models write keys in this order."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def unfenced(text: str) -> str:
    """What is inside a code fence, if the text is one, and otherwise the text."""
    text = text.strip().removeprefix("\ufeff")
    fenced = re.fullmatch(r"(?is)```(?:json)?(.*)```", text)
    return fenced[1] if fenced else text


def read_object(reply: str) -> dict[str, Any]:
    """The JSON object that is the whole reply, but for a leading think block and a fence.

    An object in the middle of prose or of reasoning may be a draft, or quoted from the
    transcript, so it is never looked for.
    """
    # The whole reply comes first, because the object may itself quote the closing tag.
    starts = [0, *(found.end() for found in re.finditer("</think(?:ing)?>", reply))]
    for start in starts[:20]:
        try:
            value = json.loads(unfenced(reply[start:]), object_pairs_hook=_once, strict=False)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict):
            return value
    raise Unavailable(f"the reply is not one JSON object: {reply!r:.200}")


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise Unavailable("the reply gives one key twice, so it is ambiguous")
    return found
