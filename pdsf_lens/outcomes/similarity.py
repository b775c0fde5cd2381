"""How much of its wording an output shares with its baseline."""

import re
from collections.abc import Sequence

from .text import Text

# Added to the texts' joint length: in a short answer, one changed word is the content.
_LENGTH_PRIOR = 6
_SHORT = 24  # Words up to which one changed detail decides the meaning.
_NEGATION = re.compile(r"not|no|never|cannot|\w+n't|[不没沒無无안못]")
_NAME = re.compile(r"(?<=[\w,] )[A-Z][a-z]+")
_OPERATORS = frozenset("+-*/%<>=!&|")
_PUNCTUATION = frozenset(".,;:!?\"'*#`\u3001\u3002\u2013\u2014")


def same_wording(baseline: Text, output: Text) -> bool:
    """Whether two texts differ only in spacing, or, outside code, in case and punctuation."""
    if baseline.raw.split() == output.raw.split():
        return True
    if baseline.is_code or output.is_code:
        return False
    before, after = ([t for t in x.tokens if t not in _PUNCTUATION] for x in (baseline, output))
    return bool(before) and before == after


def overlap(baseline: Text, output: Text) -> float:
    """The share of both texts in their longest common subsequence of words, from 0 to 1."""
    a, b = baseline.words, output.words
    return 2 * _common_subsequence(a, b) / (len(a) + len(b) + _LENGTH_PRIOR)


def changed_answer(baseline: Text, output: Text) -> bool:
    """Whether two short texts disagree in a number, a name, a negation or an operator."""
    if max(len(baseline.words), len(output.words)) > _SHORT:
        return False
    return _details(baseline) != _details(output) or (
        _has_own_name(baseline, output) and _has_own_name(output, baseline)
    )


def _details(text: Text) -> tuple[list[str], int]:
    operators = _OPERATORS if text.is_code else frozenset()
    exact = [token for token in text.tokens if token.isdigit() or token in operators]
    return exact, sum(bool(_NEGATION.fullmatch(word)) for word in text.words)


def _has_own_name(text: Text, other: Text) -> bool:
    return any(name.lower() not in other.words for name in _NAME.findall(text.raw))


def _common_subsequence(a: Sequence[str], b: Sequence[str]) -> int:
    """Length of the longest common subsequence, with one row of its table held in an integer."""
    places: dict[str, int] = {}
    for index, word in enumerate(a):
        places[word] = places.get(word, 0) | 1 << index
    full = row = (1 << len(a)) - 1
    for word in b:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & full
    return len(a) - row.bit_count()
