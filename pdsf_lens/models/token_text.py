"""From tokens back to text, in which every token keeps its space and nothing shows as U+FFFD.

A token is a run of bytes, and may hold only part of a character. Bytes that make no character are
written in hexadecimal, as in `⟨E9 A6⟩`.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence, Sized
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

lazy from transformers.convert_slow_tokenizer import bytes_to_unicode

from pdsf_lens.models.adapter import Model

# The bytes of one character in UTF-8, or as many of them as there are.
_CHARACTER = re.compile(
    rb"[\xc0-\xdf][\x80-\xbf]?|[\xe0-\xef][\x80-\xbf]{,2}|[\xf0-\xf7][\x80-\xbf]{,3}|.", re.DOTALL
)


@lru_cache(maxsize=4)
def _known(tokenizer: Any) -> dict[int, bytes]:
    return {}


def _bytes_of(tokenizer: Any, ids: Sequence[int]) -> list[bytes]:
    """A token is decoded after a word, as SentencePiece drops the space that opens a text."""
    known = _known(tokenizer)
    if new := [token for token in set(ids) if token not in known]:
        word = tokenizer.encode("a", add_special_tokens=False)
        pairs = [word, *([*word, token] for token in new)]
        alone, *texts = tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        for token, text in zip(new, texts, strict=True):
            named = "\ufffd" in text and _named_bytes(tokenizer.convert_ids_to_tokens(token))
            known[token] = named or text.removeprefix(alone).encode()
    return [known[token] for token in ids]


def _named_bytes(name: str) -> bytes | None:
    """The bytes that a token's name in the vocabulary stands for, if it is written in bytes."""
    if byte := re.fullmatch("<0x(..)>", name):  # SentencePiece's name for a byte
        return bytes.fromhex(byte[1])
    letters = {letter: value for value, letter in bytes_to_unicode().items()}  # byte-level BPE's
    return bytes(map(letters.__getitem__, name)) if set(name) <= letters.keys() else None


def _shown(character: bytes) -> str:
    text = character.decode(errors="replace")
    return f"⟨{character.hex(' ').upper()}⟩" if "\ufffd" in text else text


def _edges(pieces: Sequence[Sized]) -> list[int]:
    return list(accumulate(map(len, pieces), initial=0))


def spell(model: Model, ids: Sequence[int]) -> tuple[str, list[tuple[int, int]]]:
    """The text of some ids, and the start and end of the characters that each has a part in."""
    tokens = _bytes_of(model.tokenizer, list(map(int, ids)))
    joined, edges = b"".join(tokens), _edges(tokens)
    if joined.isascii():
        return joined.decode(), list(pairwise(edges))
    characters = _CHARACTER.findall(joined)
    shown = list(map(_shown, characters))
    in_bytes, in_text = _edges(characters), _edges(shown)
    spans = [
        (in_text[bisect_right(in_bytes, start) - 1], in_text[bisect_left(in_bytes, end)])
        for start, end in pairwise(edges)
    ]
    return "".join(shown), spans


def decode_text(model: Model, ids: Sequence[int]) -> str:
    """The text that some ids add to whatever came before them."""
    return spell(model, ids)[0]


def token_labels(model: Model, ids: Sequence[int]) -> list[str]:
    """A label for each token of a text. Those that share a character are numbered: `首 (1/2)`."""
    text, spans = spell(model, ids)
    runs: list[list[str]] = []
    for (_, reached), (start, end) in pairwise([(0, 0), *spans]):
        if start >= reached:
            runs.append([])
        runs[-1].append(text[start:end])
    return [
        label if len(run) == 1 else f"{label} ({number}/{len(run)})"
        for run in runs
        for number, label in enumerate(run, start=1)
    ]
