"""From tokens back to text, in which every token keeps its space and nothing shows as U+FFFD.

A token is a run of bytes, and may hold only part of a character. Bytes that make no character are
written in hexadecimal, as in `⟨E9 A6⟩`.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from pdsf_lens.models.adapter import Model

# The bytes of one character in UTF-8, or as many of them as there are.
_CHARACTER = re.compile(
    rb"[\xc0-\xdf][\x80-\xbf]?|[\xe0-\xef][\x80-\xbf]{,2}|[\xf0-\xf7][\x80-\xbf]{,3}|.", re.DOTALL
)


@lru_cache(maxsize=2**16)
def _bytes_of(tokenizer: Any, token: int) -> bytes:
    """The token is decoded after a word, as SentencePiece drops the space that opens a text."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    word = tokenizer.encode("a", add_special_tokens=False)
    alone, both = tokenizer.batch_decode([word, [*word, token]], clean_up_tokenization_spaces=False)
    if "\ufffd" in both:
        name = tokenizer.convert_ids_to_tokens(token)
        if byte := re.fullmatch("<0x(..)>", name):  # SentencePiece's name for a byte
            return bytes.fromhex(byte[1])
        letters = {letter: value for value, letter in bytes_to_unicode().items()}
        if set(name) <= letters.keys():  # byte-level BPE has a letter for each
            return bytes(map(letters.__getitem__, name))
    return both.removeprefix(alone).encode()


def _shown(character: bytes) -> str:
    text = character.decode(errors="replace")
    return f"⟨{character.hex(' ').upper()}⟩" if "\ufffd" in text else text


def spell(model: Model, ids: Sequence[int]) -> tuple[str, list[tuple[int, int]]]:
    """The text of some ids, and the start and end of the characters that each has a part in."""
    tokens = [_bytes_of(model.tokenizer, int(token)) for token in ids]
    characters = _CHARACTER.findall(b"".join(tokens))
    shown = list(map(_shown, characters))
    edges, in_bytes, in_text = (
        list(accumulate(map(len, pieces), initial=0)) for pieces in (tokens, characters, shown)
    )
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
