"""What a report runs, and on which prompts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pdsf_lens.arguments import SEED, Layer
from pdsf_lens.prompts import PromptSet

GEOMETRY = (
    "energy",
    "shell",
    "angle",
    "dimension",
    "spectrum",
    "complexity",
    "discrimination",
    "discrimination-spectrum",
    "factors",
    "anchors",
    "anchor-share",
    "concentration",
    "contributions",
    "projection",
    "extremes",
    "trace",
    "readout",
)
BEHAVIOUR = ("generation", "kl", "depth", "dose", "effects", "direction", "tracking", "temporal")
EXPERIMENTS = GEOMETRY + BEHAVIOUR


@dataclass(frozen=True)
class Settings:
    """Everything but the model and the prompts that can change a result.

    Args:
        layer: where generation is edited: a block, or a depth as a float.
        tokens: how many tokens to generate.
        behaviour_prompts: at most this many prompts are edited; geometry uses them all.
        depth_layers: at most this many layers enter the depth map.
        experiments: which of `EXPERIMENTS` to run.
        replicate: whether to tokenize, fix ranks and choose prompts as the paper does.
    """

    method: Literal["exact", "paper"] = "exact"
    layer: Layer = 0.7
    seed: int = SEED
    tokens: int = 32
    behaviour_prompts: int = 48
    depth_layers: int = 8
    experiments: tuple[str, ...] = EXPERIMENTS
    replicate: bool = False


@dataclass(frozen=True)
class Task:
    """One prompt set, with the settings to run it under."""

    prompts: PromptSet
    settings: Settings

    @property
    def name(self) -> str:
        """What pages call the set."""
        return self.prompts.name or "prompts"
