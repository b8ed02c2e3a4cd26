"""Recognise API keys in text, whole or in pieces.

Text is cut short in places that we do not control, such as pytest's report of a failed assert or a
slice in the user's own check. So we do not rely on masking before every cut. Any piece of a known
key is masked wherever it turns up, unless it is short or plain enough to be ordinary text.
"""

from __future__ import annotations

import json
import os
import re
import threading
from collections.abc import Iterator
from urllib.parse import quote, unquote

import attrs

Span = tuple[int, int, str]
"""Where some text starts and ends, and what is to stand in its place."""

ELLIPSES = ("...", "\N{HORIZONTAL ELLIPSIS}")

_SHORTEST = 8
"""A shorter key is a placeholder, such as `x`, and a shorter piece gives little away."""
_SHORTEST_PLAIN = 16
"""From this length, a piece counts even if it reads like words."""
_PROBE = 5
_STRIDE = _SHORTEST - _PROBE + 1
"""Text is probed at this interval, which cannot step over a piece of the shortest length."""

_WORDS = "KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?"
_ENDS_IN_SECRET = re.compile(f"({_WORDS})$", re.IGNORECASE)
_HOLDS_SECRET = re.compile(f"(^|_)({_WORDS})S?(_|[0-9]|$)", re.IGNORECASE)
# These name a setting beside a key, as in TOKEN_FILE and KEY_VAULT_NAME.
_SETTING = re.compile("_(FILE|PATH|DIR|URL|NAME|TYPE|LIMIT|ENV|HEADER|MODEL)$", re.IGNORECASE)

_URL_PASSWORD = re.compile(r"""://[^\s/:"'<>]{0,200}:([^\s/"'<>]{1,500})@""")
_NO_PASSWORD = re.compile(r"(?i)pass(word)?|\*+|\[\w+\]|\$\w+|\$?\{\w+\}|\d{2,5}[?#\\,;].*")
"""What documentation, and our own masking, put in a password's place; or a port and a query."""
_UNLIKE_WORDS = re.compile(r"[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z]")


@attrs.frozen
class _Key:
    text: str
    stand_in: str
    is_address: bool
    """A path or a URL shares its beginning with harmless ones, so only the whole of it counts."""

    def is_given_away(self, text: str, start: int, end: int) -> bool:
        """Whether `text[start:end]`, which is part of this key, must be masked."""
        length = end - start
        if length == len(self.text):
            return True
        if length < _SHORTEST or self.is_address:
            return False
        is_long = length >= min(_SHORTEST_PLAIN, 0.75 * len(self.text))
        is_cut = text.startswith(ELLIPSES, end) or text.endswith(ELLIPSES, 0, start)
        return is_long or is_cut or _UNLIKE_WORDS.search(text, start, end) is not None


# A key stays secret for the whole process, also after a fixture has removed its variable.
_known: set[str] = set()
_places: dict[str, list[tuple[_Key, int]]] = {}
"""Each stretch of `_PROBE` characters in a key, with the keys that have it, and where."""
_environment: dict[object, object] = {}
"""The environment as it was when its keys were last read."""
_learning = threading.RLock()


def keep_secret(value: str, name: str) -> None:
    """Mask a token or a header's value from now on, as `[name]`."""
    value = value.strip()
    if len(value) < _SHORTEST or value in _known:
        return
    is_address = value.startswith(("http://", "https://")) or os.path.exists(value)
    in_json = json.dumps(value)[1:-1]
    spellings = {value, in_json, in_json.replace("/", "\\/"), quote(os.fsencode(value), safe="")}
    with _learning:
        for spelling in spellings - _known:
            key = _Key(spelling, f"[{name}]", is_address)
            for offset in range(len(spelling) - _PROBE + 1):
                _places.setdefault(spelling[offset : offset + _PROBE], []).append((key, offset))
        _known.update(spellings)


def _read_environment() -> None:
    """Learn the keys in the variables that have changed since the last look.

    This is asked for with every text, and pytest sets a variable for every test. Decoding the
    whole of `os.environ` each time would be slow, so the mapping behind it is compared instead.
    """
    undecoded = getattr(os.environ, "_data", os.environ)
    with _learning:
        if undecoded == _environment:
            return
        now = dict(undecoded)
        for name, value in now.items() - _environment.items():
            _read_variable(os.fsdecode(name), os.fsdecode(value))
        _environment.clear()
        _environment.update(now)


def _read_variable(name: str, value: str) -> None:
    if _ENDS_IN_SECRET.search(name) or (_HOLDS_SECRET.search(name) and not _SETTING.search(name)):
        keep_secret(value, name)
    for start, end, _ in _url_passwords(value):
        password = value[start:end]
        # A word such as `postgres` is masked within its URL, and not in every sentence.
        if not re.fullmatch(r"[a-z]{1,12}", password):
            keep_secret(password, "password")
            keep_secret(unquote(password), "password")


def _url_passwords(text: str) -> Iterator[Span]:
    if "://" in text:
        for found in _URL_PASSWORD.finditer(text):
            if not _NO_PASSWORD.fullmatch(found[1]):
                yield found.start(1), found.end(1), "[password]"


def _pieces(text: str) -> Iterator[Span]:
    """Each stretch of the text that gives away a part of a key.

    Where a probe is part of a key, the match is extended both ways for as long as the two agree.
    `shift` is where that key would begin in the text.
    """
    if not _places:
        return
    hits = [at for at in range(0, len(text), _STRIDE) if text[at : at + _PROBE] in _places]
    reached: dict[tuple[str, int], int] = {}
    for at in hits:
        for key, offset in _places[text[at : at + _PROBE]]:
            shift = at - offset
            if reached.get((key.text, shift), 0) > at:
                continue
            start = end = at
            while start > max(shift, 0) and text[start - 1] == key.text[start - 1 - shift]:
                start -= 1
            last = min(len(text), shift + len(key.text))
            while end < last and text[end] == key.text[end - shift]:
                end += 1
            reached[key.text, shift] = end
            if key.is_given_away(text, start, end):
                yield start, end, key.stand_in


def find_keys(text: str) -> list[Span]:
    """Where the text has a key, a piece of one, or the password of a URL."""
    if len(text) < _SHORTEST:
        return []
    _read_environment()
    return [*_pieces(text), *_url_passwords(text)]


def holds_key(text: str) -> bool:
    """Whether there is anything to mask. One look at a record's JSON is cheaper than masking it."""
    return bool(find_keys(text))


def mask_keys(text: str) -> str:
    """The text with each key replaced by its name, such as `[OPENAI_API_KEY]`."""
    return replaced(text, find_keys(text))


def replaced(text: str, spans: list[Span]) -> str:
    """The text with the spans' stand-ins. Spans that overlap share the stand-in of the first."""
    if not spans:
        return text
    pieces = []
    done = 0
    for start, end, stand_in in sorted(spans, key=lambda span: (span[0], -span[1], span[2])):
        if start >= done:
            pieces += [text[done:start], stand_in]
        done = max(done, end)
    return "".join(pieces) + text[done:]
