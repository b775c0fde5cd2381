"""Tell scripts and a few languages apart, well enough to notice a switch."""

import re
from collections import Counter

from .text import HAN, HANGUL, KANA, THAI_LAO_BURMESE_KHMER, Text

_SCRIPTS = {
    "Latin": "a-zA-Z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u1e00-\u1eff",
    "Han": HAN + KANA,
    "Hangul": HANGUL,
    "Cyrillic": "\u0400-\u052f",
    "Hebrew": "\u0590-\u05ff",
    "Arabic": "\u0600-\u06ff",
    "Indic": "\u0900-\u0dff",
    "Greek": "\u0370-\u03ff",
    "Thai": THAI_LAO_BURMESE_KHMER,
}
_RUN = re.compile("|".join(f"(?P<{name}>[{span}]+)" for name, span in _SCRIPTS.items()))
_KANA = re.compile(f"[{KANA}]")
_WORD = re.compile(r"\w+")
# Common words of each language that are rare in the other five.
_MARKERS = {
    "English": "the and of to is that it with you this for had she his they not are have but my",
    "Spanish": "el los las y pero había muy ella hay cuando sus fue más ese aquí qué tenía",
    "French": "les et est elle une dans pas qui vous avait était pour je sur avec au ce cette",
    "Portuguese": "os não uma com ele ela em ao tinha você muito seu foi é isso mas na",
    "German": "der und ist nicht ein eine ich sie mit den zu auf sich für dem auch hatte",
    "Italian": "che di è gli della per sono aveva nel più anche questo alla lei sempre",
}
_LANGUAGE_OF = {word: name for name, words in _MARKERS.items() for word in words.split()}
_LETTERS_PER_WORD = {"Han": 1.5, "Hangul": 2.5}
_MIN_WORDS = 4  # Fewer could be a name or a quoted term.
_TELLING_WORDS, _MARKER_SHARE = 20, 0.08  # That much prose has this share of its own markers.
_MAIN, _ABSENT = 0.7, 0.15  # Shares of a text above and below which a language is so called.


def scripts(text: str) -> list[str]:
    """The script of each run of letters, in order."""
    return [str(run.lastgroup) for run in _RUN.finditer(text)]


def switched(baseline: Text, output: Text) -> bool:
    """Whether the output's prose is in another language than the baseline's.

    Code is left out, so a reply that keeps its language around other code has not switched.
    """
    if baseline.is_code or output.is_code:
        return False
    before, after = _script_words(baseline.prose), _script_words(output.prose)
    if _replaced(before, after, minimum=_MIN_WORDS):
        return True
    if min(before.get("Han", 0), after.get("Han", 0)) >= 3 * _MIN_WORDS:
        # Japanese never runs this long without kana, and Chinese has none.
        fewer, more = sorted(len(_KANA.findall(text.prose)) for text in (baseline, output))
        return fewer == 0 and more >= 2 * _MIN_WORDS
    return _replaced(_markers(baseline.prose), _markers(output.prose), minimum=3)


def has_cues(baseline: Text, output: Text) -> bool:
    """Whether the pair is in a language with cues, or has too little prose to tell."""
    prose = f"{baseline.prose} {output.prose}"
    words = _script_words(prose)
    if baseline.is_code or output.is_code or sum(words.values()) < 2 * _MIN_WORDS:
        return True
    if (script := max(words, key=words.__getitem__)) != "Latin":
        return script in ("Han", "Hangul")
    markers, count = Counter(_markers(prose)), len(_WORD.findall(prose))
    language, found = markers.most_common(1)[0] if markers else ("", 0)
    return language != "Italian" and (count < _TELLING_WORDS or found >= _MARKER_SHARE * count)


def _script_words(prose: str) -> dict[str, float]:
    """About how many words each script has."""
    words: dict[str, float] = {}
    for run in _RUN.finditer(prose):
        script = str(run.lastgroup)
        words[script] = words.get(script, 0) + len(run[0]) / _LETTERS_PER_WORD.get(script, 4.5)
    return words


def _markers(prose: str) -> dict[str, float]:
    words = _WORD.findall(prose.casefold())
    return dict(Counter(_LANGUAGE_OF[word] for word in words if word in _LANGUAGE_OF))


def _replaced(before: dict[str, float], after: dict[str, float], *, minimum: float) -> bool:
    """Whether one kind dominates `before` and is all but gone from `after`."""
    total_before, total_after = sum(before.values()), sum(after.values())
    if min(total_before, total_after) < minimum:
        return False
    main = max(before, key=before.__getitem__)
    return before[main] >= _MAIN * total_before and after.get(main, 0) <= _ABSENT * total_after
