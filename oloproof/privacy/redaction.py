"""Find the personal data that `redact:` names: e-mail addresses, phones, cards and patterns."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from oloproof.model.errors import SetupError
from oloproof.model.words import suggest
from oloproof.privacy.keys import Span

_Span = tuple[int, int]
_Finder = Callable[[str], Iterable[_Span]]

PLACEHOLDER = re.compile(r"\[(?:email|phone|card|redacted)\](?:-[0-9a-f]{10})?")
"""What stands for masked text. In an id it ends in a digest, which keeps two ids apart."""

# Sparing placeholders makes a second masking change nothing. A run's id is needed in commands.
_SPARED = re.compile(rf"{PLACEHOLDER.pattern}|\brun_[0-9a-f]{{12}}\b")

# The lookbehind lets a match start only where a word does, which keeps the search linear. The
# domain may lack its ending, since a check's reason or a failed assert cuts long text short.
_EMAIL = re.compile(
    r"(?<![\w.+%-])[\w.+%-]+(?:'[\w.+-]+)?(?:@|%40)"
    r"(?:(?:[\w-]+\.)+[^\W\d_]+|[^\W\d_][\w-]*)"
)

_GAP = "[ \u00a0\u2009\u202f\u2010-\u2013.-]"
_DIGITS = re.compile(r"\d+")
_SOME_DIGITS = re.compile(r"\d\W{0,3}\d\W{0,3}\d\W{0,3}\d\W{0,3}\d")
"""Most text has no five digits together, and is spared the slower patterns."""
_LONG_NUMBER = re.compile(rf"\d(?:(?:{_GAP}| - |\s{{1,2}})?\d){{12,}}")
_ISSUER = re.compile(r"[3-6]|2[2-7]")
_CARD_LAYOUTS = ([4, 4, 4, 4], [4, 6, 5])
_CUT_CARD = re.compile(
    r"""
    (?<![\d.-])[3-6]\d{3}
    (?:
      (?:[ -]\d{4}){2}(?:[ -]\d{1,4})?(?!\d)       # 4111 1111 1111 11
      | (?:[ -]?\d){1,14}[ -]?(?=\.\.\.)           # 4111 11...
    )
    | (?<=\.\.\.)\d(?:[ -]?\d){4,15}(?!\d)         # ...11 1111 1111
    """,
    re.VERBOSE,
)

_PHONE = re.compile(
    rf"""
    \+[1-9](?:{_GAP}?\(?\d\)?){{7,14}}(?!\d)                  # +44 (0)20 7946 0958
    | (?:(?<![\w-])(?<!\d[.,])|(?<=\\[nrt]))                  # Not inside an id or a number.
      (?:
        (?:1{_GAP}?)?(?:\(\d{{3}}\)|[2-9]\d\d){_GAP}?\d{{3}}{_GAP}?\d{{4}}    # (415) 555-0132
        | (?!\d\d[./-]\d\d[./-]\d{{4}}(?![./-]?\d))           # Not a date.
          \(?0\d(?:\)?(?:{_GAP}|/)?\d){{7,12}}                # 020 7946 0958
        | [2-9]\d\d-\d{{4}}                                   # 555-0132
      )
      (?!\d|-\d|[a-f]+\d)
    """,
    re.VERBOSE,
)

_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|[$^]", re.DOTALL)
"""An escape, a set of characters or an anchor, in a user's regular expression."""
_EDGES = {"^": r"(?<!\w)", r"\A": r"(?<!\w)", "$": r"(?!\w)", r"\Z": r"(?!\w)"}

_CUT = re.compile(r"\.\.\.|\N{HORIZONTAL ELLIPSIS}")
_SHORTEST_PIECE = 4
_LONGEST_PIECE = 80

_ESCAPE = re.compile(r"\\(?:[nrt]|x[0-9a-f]{2}|u[0-9a-f]{4})")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def _matches(pattern: re.Pattern[str], text: str) -> Iterator[_Span]:
    return (match.span() for match in pattern.finditer(text) if match[0])


def _emails(text: str) -> Iterable[_Span]:
    return _matches(_EMAIL, text) if "@" in text or "%40" in text else ()


def _phones(text: str) -> Iterable[_Span]:
    return _matches(_PHONE, text) if _SOME_DIGITS.search(text) else ()


def _passes_luhn(digits: str) -> bool:
    plain = sum(map(int, digits[-1::-2]))
    doubled = sum(sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (plain + doubled) % 10 == 0


def _is_card(groups: list[str]) -> bool:
    """A number that is laid out as a card counts without its check digit: it may be mistyped."""
    layout = [len(group) for group in groups]
    if layout in _CARD_LAYOUTS:
        return True
    digits = "".join(str(int(digit)) for group in groups for digit in group)
    return bool(_ISSUER.match(digits)) and (layout == [16] or _passes_luhn(digits))


def _cards(text: str) -> Iterator[_Span]:
    """A card may stand among other numbers, such as its expiry date, so each stretch is tried."""
    if not _SOME_DIGITS.search(text):
        return
    yield from _matches(_CUT_CARD, text)
    for number in _LONG_NUMBER.finditer(text):
        if re.fullmatch(r"\d{1,4}\.\d+", number[0]):  # A fraction, such as 0.4111111111111111.
            continue
        groups = list(_DIGITS.finditer(text, *number.span()))
        for position, first in enumerate(groups):
            if position and len(first[0]) < 4:  # This keeps a long list of small numbers quick.
                continue
            stretch: list[str] = []
            length = 0
            for last in groups[position : position + 19]:
                stretch.append(last[0])
                length += len(last[0])
                if length > 19:
                    break
                if length >= 13 and _is_card(stretch):
                    yield first.start(), last.end()


KINDS: dict[str, _Finder] = {
    "card": _cards,
    "email": _emails,
    "phone": _phones,
}


def _among_words(pattern: str) -> str:
    """The pattern, with `^` and `$` also matching at the edges of a word.

    A pattern written for a whole value must still find it where a reason quotes it.
    """
    return _PATTERN_TOKEN.sub(lambda token: _EDGES.get(token[0], token[0]), pattern)


def _finder(pattern: object) -> tuple[str, _Finder]:
    """The placeholder's word, and what finds the text to mask."""
    if not isinstance(pattern, str) or not pattern.strip():
        raise SetupError(
            f"redact takes email, phone, card and regular expressions; found {pattern!r:.80}"
        )
    if pattern in KINDS:
        return pattern, KINDS[pattern]
    # Read as a regular expression, `emails` or `ssn` would mask that word and nothing else.
    if re.fullmatch(r"[a-z_ ,-]+", pattern) or pattern.lower().removesuffix("s") in KINDS:
        raise SetupError(
            f'redact has no kind "{pattern}"; {suggest(pattern, KINDS)}. '
            f"To mask these very words, write ({pattern})"
        )
    try:
        re.compile(pattern)
        return "redacted", functools.partial(_matches, re.compile(_among_words(pattern)))
    except (re.error, OverflowError, RecursionError) as error:
        raise SetupError(f"redact: {pattern!r:.80} is not a regular expression: {error}") from None


def _readings(text: str) -> Iterator[tuple[str, Sequence[int]]]:
    """The text as it is and with its escapes undone, each with its characters' original places.

    A reason often quotes a repr or JSON, where an escape hides a gap or the start of a word.
    """
    yield text, range(len(text) + 1)
    pieces = []
    places: list[int] = []
    done = 0
    for escape in _ESCAPE.finditer(text):
        code = escape[0][1:]
        pieces += [text[done : escape.start()], _CONTROLS.get(code) or chr(int(code[1:], 16))]
        places += range(done, escape.start() + 1)
        done = escape.end()
    if pieces:
        yield "".join(pieces) + text[done:], [*places, *range(done, len(text) + 1)]


class PersonalData:
    """Finds what some kinds and regular expressions match. Raises SetupError for a bad one."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._finders = [_finder(pattern) for pattern in patterns]
        # The values found so far, sorted, as they read forwards and backwards.
        self._forwards: list[str] = []
        self._backwards: list[str] = []

    def find(self, text: str) -> list[Span]:
        """Every pattern reads the original, so that one cannot hide half a match from another."""
        if not self._finders:
            return []
        found = [
            (places[start], places[end], f"[{word}]")
            for reading, places in _readings(text)
            for word, find in self._finders
            for start, end in find(reading)
        ]
        if not found:
            return []
        spared = {place for span in _matches(_SPARED, text) for place in range(*span)}
        found = [span for span in found if not spared.issuperset(range(*span[:2]))]
        for start, end, _ in found:
            value = text[start:end]
            if not _begins_any(value, self._forwards):
                bisect.insort(self._forwards, value)
            if not _begins_any(value[::-1], self._backwards):
                bisect.insort(self._backwards, value[::-1])
        return found

    def find_cut(self, text: str) -> Iterator[Span]:
        """The pieces beside an ellipsis of values that were found whole before.

        A check's reason or a failed assert cuts an answer short, and no pattern matches the rest.
        """
        for cut in _CUT.finditer(text) if self._forwards else ():
            for length in range(_SHORTEST_PIECE, _LONGEST_PIECE):
                start = cut.start() - length
                end = cut.end() + length
                if start >= 0 and _begins_any(text[start : cut.start()], self._forwards):
                    yield start, cut.start(), "[redacted]"
                if end <= len(text) and _begins_any(text[cut.end() : end][::-1], self._backwards):
                    yield cut.end(), end, "[redacted]"


def _begins_any(piece: str, values: list[str]) -> bool:
    """Whether any of the sorted values begins with the piece."""
    place = bisect.bisect_left(values, piece)
    return place < len(values) and values[place].startswith(piece)
