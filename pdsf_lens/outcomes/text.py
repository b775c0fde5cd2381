"""Read a generated text once: its tokens, and which of its lines are code."""

import re
import unicodedata
from dataclasses import dataclass

HAN = "\u3400-\u9fff"
KANA = "\u3040-\u30fa\u30fc-\u30ff"
HANGUL = "\uac00-\ud7af"
THAI_LAO_BURMESE_KHMER = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
# Scripts read one character at a time. Korean has spaces, but its endings join the word.
SYLLABIC = HAN + KANA + HANGUL + THAI_LAO_BURMESE_KHMER
# `\w` leaves out vowel signs, which would cut Arabic and Indic words into single letters.
_VOWEL_SIGNS = "\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0970-\u0dff"
_LETTER = rf"(?:[^\W_{SYLLABIC}]|[{_VOWEL_SIGNS}])"
_TOKEN = re.compile(rf"([{SYLLABIC}]|{_LETTER}+(?:['_]+{_LETTER}+)*)|(\S)")
_SYLLABLE = re.compile(f"[{SYLLABIC}]")
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>|<(?:eos|bos|pad|end_of_turn|/s)>")
_FRAGMENT = re.compile(r"⟨[89A-F][0-9A-F](?: [0-9A-F]{2})*⟩")  # bytes that make no character
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_CODE_LINE = re.compile(
    r"""
      [{}]\s*[;,)]*\s*$ | \S\(.*\)\s*;\s*$ | ^\s*(?:\#include|\#\[|//|/\*|</?[a-z]\w*[ >])
    | ^\s*(?:def|fn|func|function|class|struct|impl)\ \w+\s*[(:<{]
    | ^\s*(?:import\ [\w.]+(?:\ as\ \w+)?;?\s*$|from\ [\w.]+\ import\ |use\ \w+::)
    | ^\s*(?:(?:let|const|var)\ (?:mut\ )?)?[a-zA-Z_][\w.\[\]]*(?:,\ \w+)*\s*[-+*/:]?=\s*\S
    | ^\s*[a-zA-Z_][\w.]*\(.*\),?\s*$ | ^\s*assert\ .*[(=]
    | ^(?:\s{2,}|\t)(?:return|raise|yield|assert|pass|break|continue)\b
    | ^\s*(?:if|elif|else|for|while|try|except|with)\b.*:\s*$
    | ^\s*(?:SELECT|FROM|WHERE|INSERT\ INTO)\b | ^\s*"[^"]+":\ | ^\s*>>>\ | ^\s*\"\"\"
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Text:
    """A text in the forms that the measures need."""

    raw: str
    """Unicode-normalised, without control tokens such as `<|endoftext|>`."""
    tokens: tuple[str, ...]
    """Words and single symbols, in lower case."""
    words: tuple[str, ...]
    """The tokens that are not symbols. A character of a syllabic script is one word."""
    prose: str
    """The lines that are not code."""
    code: float
    """The share of the text that is code, from 0 to 1."""
    syllabic: bool
    """Whether most words are single characters of a syllabic script."""

    @property
    def is_code(self) -> bool:
        """Whether most of the text is code."""
        return self.code > 0.5


def read(text: str) -> Text:
    """Split a text into tokens and set its code apart.

    >>> read("It's 東京!").tokens
    ("it's", '東', '京', '!')
    """
    text = _FRAGMENT.sub("\ufffd", text)
    raw = _CONTROL_TOKEN.sub("", unicodedata.normalize("NFKC", text)).translate(_QUOTES)
    found = _TOKEN.findall(raw.casefold())
    words = tuple(word for word, _ in found if word)
    prose = _without_code(raw)
    visible = len("".join(raw.split()))
    return Text(
        raw=raw,
        tokens=tuple(word or symbol for word, symbol in found),
        words=words,
        prose=prose,
        code=1 - len("".join(prose.split())) / visible if visible else 0.0,
        syllabic=2 * len(_SYLLABLE.findall(raw)) > len(words),
    )


def _without_code(text: str) -> str:
    """Drop fenced blocks, lines that look like code, and the indented lines among those."""
    lines = text.splitlines()
    matches = [bool(_CODE_LINE.search(line)) for line in lines]
    has_code = any(matches)
    prose, fenced = [], False
    for line, match in zip(lines, matches, strict=True):
        if line.lstrip().startswith("```"):
            fenced = not fenced
        elif not (fenced or match or (has_code and line.startswith(("  ", "\t", "#")))):
            prose.append(line)
    return "\n".join(prose)
