"""What to do to a state. An edit is a function `(parts, step) -> new state`."""

from pdsf_lens.edits.basic import Add, Freeze, Scale, Transplant
from pdsf_lens.edits.combine import AtSteps, Chain, Dose, Matched, WholePrompt
from pdsf_lens.edits.protocol import Edit, Run, Step
from pdsf_lens.edits.scramble import Mix, Rotate
from pdsf_lens.edits.whole import Stretch, Turn

__all__ = [
    "Add",
    "AtSteps",
    "Chain",
    "Dose",
    "Edit",
    "Freeze",
    "Matched",
    "Mix",
    "Rotate",
    "Run",
    "Scale",
    "Step",
    "Stretch",
    "Transplant",
    "Turn",
    "WholePrompt",
]
