"""oloproof.yaml: a project's default evaluators, its prices, and what it keeps private."""

from __future__ import annotations

import math
import re
from pathlib import Path

import attrs

from oloproof.files.settings import Located, read_yaml
from oloproof.model.errors import SetupError
from oloproof.model.usage import Price
from oloproof.privacy import Masker

CONFIG_FILE = "oloproof.yaml"


@attrs.frozen(kw_only=True)
class Config:
    evaluators: Located | None = None
    prices: dict[str, Price] = attrs.Factory(dict)
    redact: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    """What `reuse:` leaves out where requests are matched."""


def read_config(root: Path) -> Config:
    if not (root / CONFIG_FILE).exists():
        return Config()
    file = read_yaml(root / CONFIG_FILE, CONFIG_FILE)
    if file.value is None:
        return Config()
    keys = file.keys("the file", ["evaluators", "prices", "redact", "reuse", "version"])
    return Config(
        evaluators=keys.get("evaluators"),
        prices=read_prices(keys["prices"]) if "prices" in keys else {},
        redact=read_redact(keys["redact"]) if "redact" in keys else (),
        ignore=_read_ignore(keys["reuse"]) if "reuse" in keys else (),
    )


def _read_ignore(reuse: Located) -> tuple[str, ...]:
    if (entry := reuse.keys("reuse", ["ignore"]).get("ignore")) is None:
        return ()
    patterns = []
    for item in [entry] if isinstance(entry.value, str) else entry.items("ignore"):
        try:
            matches_nothing = re.fullmatch(item.value, "")
        except (re.error, TypeError, OverflowError, RecursionError) as error:
            problem = f"ignore takes regular expressions in quotes; found {item.value!r:.80}"
            raise item.error(f"{problem} ({error})") from None
        if matches_nothing:
            raise item.error(
                f"ignore: {item.value!r:.80} matches an empty text, so it could hide any change; "
                r"write out what varies, as in '\d{4}-\d\d-\d\d'"
            )
        patterns.append(str(item.value))
    return tuple(patterns)


def read_prices(entry: Located) -> dict[str, Price]:
    # The models' names are taken as they are written, where other keys ignore their case.
    entries = entry.keys("prices").values()
    prices = {}
    for model, price in zip(entry.value, entries, strict=True):
        keys = price.keys(f'the price of "{model}"', ["input", "output"])
        if len(keys) < 2:
            raise price.error(f'the price of "{model}" needs input and output, each per million')
        prices[str(model)] = Price(input=_amount(keys["input"]), output=_amount(keys["output"]))
    return prices


def _amount(entry: Located) -> float:
    try:
        amount = float(str(entry.value))
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise entry.error(f"a price is a number, 0 or more, such as 2.5; found {entry.value!r:.80}")
    return amount


def read_redact(entry: Located) -> tuple[str, ...]:
    patterns = []
    for item in [entry] if isinstance(entry.value, str) else entry.items("redact"):
        if not isinstance(item.value, str):
            raise item.error(
                "redact takes email, phone, card and regular expressions in quotes; "
                f"found {item.value!r:.80}"
            )
        try:
            Masker([item.value])
        except SetupError as error:
            raise item.error(str(error)) from None
        patterns.append(str(item.value))
    return tuple(patterns)
