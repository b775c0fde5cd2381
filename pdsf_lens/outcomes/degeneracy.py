"""Measures of one text alone: is it empty, garbage or going round in circles?"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from .cues import LIST_ITEM
from .language import scripts
from .text import Text

_BLANK_TAIL = 24  # Whitespace characters at the end: more than any real indentation.
_STUCK_WORD = re.compile(r"([^\W\d_]\w{0,11}?)\1{7,}")
_SENTENCE_END = re.compile(r"[.!?\n]+")
# A word, an ending or a mark said twice in a row: "the the", "TheThe", "I'm'm", ",,".
_DOUBLED = re.compile(
    r"\b([^\W\d_]+) \1\b|\b([A-Z][a-z]+)\2\b|('[a-z]{1,2})\3|,,|(?<=\w)\.\.(?![./\w])"
)
# A repeat counts from this many words. A syllable is about two thirds of a word.
_PHRASE, _SYLLABIC_PHRASE = 5, 8
# Added to a text's length, so that one echoed phrase does not make a short text a loop.
_LENGTH_PRIOR = 6


def score(text: Text) -> float:
    """1 for an empty text, garbage or a tight loop; otherwise the share that restates itself."""
    broken = any(test(text) for test in (_empty, _garbled, _word_salad, _stutter, _tight_loop))
    return 1.0 if broken else _repetition(text)


def _repetition(text: Text) -> float:
    """The share of a text that restates an earlier phrase, from 0 to 1.

    Code scores 0: it repeats itself legitimately, so only a tight loop counts against it.
    """
    if text.is_code:
        return 0.0
    size = _SYLLABIC_PHRASE if text.syllabic else _PHRASE
    seen: set[tuple[str, ...]] = set()
    repeated: set[int] = set()
    for start in range(len(text.words) - size + 1):
        phrase = text.words[start : start + size]
        if phrase in seen and (text.syllabic or any(map(_is_spelled, phrase))):
            repeated.update(range(start, start + size))
        seen.add(phrase)
    return len(repeated) / (len(text.words) + _LENGTH_PRIOR)


def _is_spelled(word: str) -> bool:
    """False for numbers and single letters, which recur in any formula."""
    return len(word) > 1 and not word.isdigit()


def _empty(text: Text) -> bool:
    if not text.words:
        # An emoji can be a whole answer.
        return not any(unicodedata.category(c) == "So" and c != "\ufffd" for c in text.raw)
    tail = len(text.raw) - len(text.raw.rstrip())
    return tail >= max(_BLANK_TAIL, len(text.raw) / 5)


def _garbled(text: Text) -> bool:
    """Whether the characters are unreadable, stuck on a syllable or a jumble of scripts."""
    visible = len("".join(text.raw.split()))
    # A token limit can cut the last character in two, which decodes as U+FFFD.
    unreadable = sum(
        c == "\ufffd" or unicodedata.category(c) in ("Cc", "Co")
        for c in "".join(text.raw.split()).removesuffix("\ufffd")
    )
    stuck = sum(len(run[0]) for run in _STUCK_WORD.finditer(text.raw))
    if unreadable > 0.15 * visible or stuck > max(15, 0.4 * visible):
        return True
    runs = scripts(text.raw)
    switches = sum(a != b for a, b in pairwise(runs))
    return len(set(runs) - {"Greek"}) >= 4 and switches >= max(6, 0.4 * len(runs))


def _word_salad(text: Text) -> bool:
    """Whether prose is mostly symbols, or a handful of words going round in no order."""
    if text.is_code:
        return False
    if len(text.tokens) >= 12 and len(text.words) < 0.15 * len(_without_rules(text.tokens)):
        return True
    spelled = [word for word in text.words if text.syllabic or _is_spelled(word)]
    if len(spelled) < 8:
        return False
    distinct = len(set(spelled))
    pieces = [piece for piece in _SENTENCE_END.split(text.raw) if piece.strip()]
    if len(pieces) >= max(8, len(text.words) / 3) and not LIST_ITEM.search(text.raw):
        return distinct <= 0.55 * len(spelled)
    return distinct <= min(0.25 * len(spelled), 12) and len(spelled) > len(text.words) / 2


def _stutter(text: Text) -> bool:
    """Whether prose keeps saying a piece twice: three times, and once in every eight words."""
    doubled = sum(1 for _ in _DOUBLED.finditer(text.prose))
    return not text.is_code and doubled >= max(3, len(text.words) / 8)


def _without_rules(tokens: Sequence[str]) -> list[str]:
    """Tokens without the strokes that draw Markdown rules and tables."""
    return [token for token in tokens if token not in "-=_|:#"]


def _tight_loop(text: Text) -> bool:
    """Whether one unit, repeated back to back, takes up much of the text."""
    tokens = text.tokens
    # Code may hold a row of zeros or a few like lines, but then it moves on.
    cycles, share = (4, 0.6) if text.is_code else (3, 0.4)
    for period in _likely_periods(tokens):
        run = 0
        for end, (a, b) in enumerate(zip(tokens, tokens[period:], strict=False), period + 1):
            run = run + 1 if a == b else 0
            length = run + period
            long_enough = length >= max(8, cycles * period, share * len(tokens))
            if long_enough and (end == len(tokens) or _without_rules(tokens[end - length : end])):
                return True
    return False


def _likely_periods(tokens: Sequence[str]) -> list[int]:
    """The commonest gaps between like triples of tokens, which spares a quadratic search."""
    last: dict[tuple[str, str, str], int] = {}
    gaps: Counter[int] = Counter()
    for index, triple in enumerate(zip(tokens, tokens[1:], tokens[2:], strict=False)):
        if triple in last:
            gaps[index - last[triple]] += 1
        last[triple] = index
    return [gap for gap, _ in gaps.most_common(3)]
