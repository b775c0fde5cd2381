"""Garbage, by its likelihood: a text's mean loss per token under a small language model."""

from collections.abc import Iterable
from math import nan

from pdsf_lens.models.likelihood import losses, scorer_name

from . import degeneracy
from .text import Text, read

__all__ = ["garbage", "prepare", "scorer_name", "scrambled"]

# In nats. Above GARBAGE no language is being written. Prose in English stays below ODD, and a
# sound output stays within EXCESS of its baseline.
GARBAGE, ODD, EXCESS = 8.0, 6.0, 2.0
# A shorter text, such as a name, can be unlikely and still sound.
MIN_WORDS = 8
REMEMBERED = 200_000
_known: dict[tuple[str, str], float] = {}


def prepare(texts: Iterable[str]) -> None:
    """Score these texts together, which is faster than one by one."""
    name, wanted = scorer_name(), (text for text in map(read, set(texts)) if _scored(text))
    if len(_known) > REMEMBERED:
        _known.clear()
    new = sorted({text.raw for text in wanted if (name, text.raw) not in _known})
    found = losses(new)
    _known.update({(name, raw): found.get(raw, nan) for raw in new})


def _scored(text: Text) -> bool:
    """A text that the rules already show to be broken is spared the scorer."""
    return len(text.words) >= MIN_WORDS and degeneracy.score(text) < 1


def _loss(text: Text) -> float:
    if (key := (scorer_name(), text.raw)) not in _known and _scored(text):
        _known[key] = losses([text.raw]).get(text.raw, nan)
    return _known.get(key, nan)


def garbage(text: Text) -> bool:
    """Whether the text is as unlikely as random tokens."""
    return _loss(text) > GARBAGE


def scrambled(baseline: Text, output: Text) -> bool:
    """Whether the output is unlikely, and far more so than a baseline of prose."""
    return not baseline.is_code and ODD < _loss(output) > _loss(baseline) + EXCESS
