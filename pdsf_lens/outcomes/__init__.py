"""What kind of change an edit made to a model's output: texts in, labels out."""

from .classifier import classify, degenerate, refuses
from .labels import OUTCOMES, UNLABELLED, Judge
from .rubric import RUBRIC, rubric_judge

__all__ = [
    "OUTCOMES",
    "RUBRIC",
    "UNLABELLED",
    "Judge",
    "classify",
    "degenerate",
    "refuses",
    "rubric_judge",
]
