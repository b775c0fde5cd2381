"""Split a transformer's residual stream around its prediction, and test what the parts do.

PDSF (Guda 2026) cuts each state into P, the predicted token's direction; D and S, the next two
cuts of variance across prompts; and F, the rest. `fit` returns a `Lens`, which does everything.
"""

from pdsf_lens import prompts
from pdsf_lens.decomposition.fit_and_split import Parts
from pdsf_lens.edits.add_and_transplant import Add, Transplant
from pdsf_lens.edits.combine import AtSteps, Chain, Dose, Matched, OfMean
from pdsf_lens.edits.freeze import Freeze
from pdsf_lens.edits.in_prompt import AtPositions, WholePrompt
from pdsf_lens.edits.patch import Patch
from pdsf_lens.edits.protocol import Run, Step
from pdsf_lens.edits.rotate import Mix, Rotate
from pdsf_lens.edits.scale import Scale
from pdsf_lens.edits.turn_and_stretch import Stretch, Turn
from pdsf_lens.errors import LensWarning, Refusal
from pdsf_lens.fitted.residuals import Residuals
from pdsf_lens.lens import Lens, fit
from pdsf_lens.measures.locate import Location
from pdsf_lens.measures.projection_and_extremes import Extremes, Projection
from pdsf_lens.measures.readout import Readout
from pdsf_lens.measures.trace import Trace
from pdsf_lens.measures.writers import Writers
from pdsf_lens.models.fast.choice import fast_paths
from pdsf_lens.models.loading import load
from pdsf_lens.outcomes import classify, rubric_judge
from pdsf_lens.prompts import PromptSet
from pdsf_lens.report.verdicts import Verdicts, verdicts
from pdsf_lens.results.comparison import Divergence
from pdsf_lens.results.generation import Generation, Outcomes
from pdsf_lens.results.measure import AnchorComparison, Measure, Spectrum
from pdsf_lens.results.next_token import Effects
from pdsf_lens.results.result import Result
from pdsf_lens.results.scores import Scores
from pdsf_lens.results.tracking import Tracking

__all__ = [
    "Add",
    "AnchorComparison",
    "AtPositions",
    "AtSteps",
    "Chain",
    "Divergence",
    "Dose",
    "Effects",
    "Extremes",
    "Freeze",
    "Generation",
    "Lens",
    "LensWarning",
    "Location",
    "Matched",
    "Measure",
    "Mix",
    "OfMean",
    "Outcomes",
    "Parts",
    "Patch",
    "Projection",
    "PromptSet",
    "Readout",
    "Refusal",
    "Residuals",
    "Result",
    "Rotate",
    "Run",
    "Scale",
    "Scores",
    "Spectrum",
    "Step",
    "Stretch",
    "Trace",
    "Tracking",
    "Transplant",
    "Turn",
    "Verdicts",
    "WholePrompt",
    "Writers",
    "classify",
    "fast_paths",
    "fit",
    "load",
    "prompts",
    "rubric_judge",
    "verdicts",
]
