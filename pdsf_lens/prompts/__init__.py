"""Prompt sets: the `PromptSet` class, its file readers, and three bundled sets."""

from ._set import Prompts, PromptSet

__all__ = ["PromptSet", "Prompts"]
