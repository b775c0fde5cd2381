"""What kind of change an edit made to a model's output: texts in, labels out."""

from .classifier import classify, degenerate
from .labels import OUTCOMES, Judge
from .rubric import RUBRIC, rubric_judge

__all__ = ["OUTCOMES", "RUBRIC", "Judge", "classify", "degenerate", "rubric_judge"]
