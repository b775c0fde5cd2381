"""Split a transformer's residual stream around its prediction, and test what the parts do.

PDSF (Guda 2026) cuts each state into P, the predicted token's direction; D and S, the next two
cuts of variance across prompts; and F, the rest. `fit` returns a `Lens`, which does everything.
"""

from pdsf_lens import prompts
from pdsf_lens.edits import (
    Add,
    AtSteps,
    Chain,
    Dose,
    Freeze,
    Matched,
    Mix,
    Rotate,
    Run,
    Scale,
    Step,
    Stretch,
    Transplant,
    Turn,
    WholePrompt,
)
from pdsf_lens.experiments.residuals import Residuals
from pdsf_lens.geometry.parts import Parts
from pdsf_lens.lens import Lens, fit
from pdsf_lens.models.loading import load
from pdsf_lens.outcomes import classify, rubric_judge
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.base import Result
from pdsf_lens.results.comparison import Divergence
from pdsf_lens.results.effects import Effects, Tracking
from pdsf_lens.results.generation import Generation, Outcomes
from pdsf_lens.results.inside import Extremes, Projection, Readout, Trace
from pdsf_lens.results.measures import AnchorComparison, Measure, Spectrum

__all__ = [
    "Add",
    "AnchorComparison",
    "AtSteps",
    "Chain",
    "Divergence",
    "Dose",
    "Effects",
    "Extremes",
    "Freeze",
    "Generation",
    "Lens",
    "Matched",
    "Measure",
    "Mix",
    "Outcomes",
    "Parts",
    "Projection",
    "PromptSet",
    "Readout",
    "Residuals",
    "Result",
    "Rotate",
    "Run",
    "Scale",
    "Spectrum",
    "Step",
    "Stretch",
    "Trace",
    "Tracking",
    "Transplant",
    "Turn",
    "WholePrompt",
    "classify",
    "fit",
    "load",
    "prompts",
    "rubric_judge",
]
