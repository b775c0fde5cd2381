"""Prompt sets: the `PromptSet` class, its file readers, and three bundled sets."""

from ._bundled import diverse, factual, narrative
from ._checks import MAX_CELLS, MAX_FILE_BYTES, MAX_PROMPT_CHARS, MAX_PROMPTS
from ._set import Prompts, PromptSet

__all__ = [
    "MAX_CELLS",
    "MAX_FILE_BYTES",
    "MAX_PROMPTS",
    "MAX_PROMPT_CHARS",
    "PromptSet",
    "Prompts",
    "diverse",
    "factual",
    "narrative",
]
