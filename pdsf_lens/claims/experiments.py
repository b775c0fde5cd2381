"""The experiments of a report, each one call on a lens, and the options that they run under."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from pdsf_lens.arguments import SEED, Layer
from pdsf_lens.edits.combine import Matched
from pdsf_lens.edits.freeze import Freeze
from pdsf_lens.edits.protocol import Edit
from pdsf_lens.edits.rotate import Rotate
from pdsf_lens.lens import Lens, fit
from pdsf_lens.measures.definition import Definition, definitions
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.result import Result

PAPER_RANKS = {"D": 12, "S": 16}
# Figures with a slider hold every layer's points, so they get few layers.
SLIDER_LAYERS = 6
# Most edits that change an output at all do so within these tokens, and each costs a pass.
DEPTH_TOKENS = 8
DOSES = (0.05, 0.1, 0.2, 0.4, 0.8)
TURNED, FROZEN = "F-dynamic", "F frozen at the previous token"
MATCHED = {TURNED: "random matched to F-dynamic", FROZEN: "random matched to frozen F"}


def evenly(total: int, most: int) -> list[int]:
    """Up to `most` evenly spaced positions among `total`."""
    return np.linspace(0, total - 1, min(total, most)).round().astype(int).tolist()


class Lenses:
    """One model's lenses for one task."""

    def __init__(self, model: Any, task: Task) -> None:
        self.model, self.prompts, self.settings = model, task.prompts, task.settings
        self.lens = self._fit(self.prompts)
        self.block = self.lens.block(self.settings.layer)
        self.seed = self.settings.seed

    def _fit(self, prompts: PromptSet) -> Lens:
        bos = False if self.settings.replicate else None
        return fit(self.model, prompts, method=self.settings.method, prepend_bos=bos)

    @cached_property
    def ranked(self) -> Lens:
        """The lens for angle, complexity and discrimination, whose ranks the paper fixes."""
        if not self.settings.replicate:
            return self.lens
        return fit(self.model, self.lens.residuals, method="paper", ranks=PAPER_RANKS)

    @cached_property
    def edited(self) -> PromptSet:
        """The prompts to edit: the first ones in the paper, and otherwise some from all over."""
        count = self.settings.behaviour_prompts
        if self.settings.replicate:
            return self.prompts[:count]
        return self.prompts[evenly(len(self.prompts), count)]

    @cached_property
    def editor(self) -> Lens:
        """The lens for edits, which the paper fits on the edited prompts alone."""
        return self._fit(self.edited) if self.settings.replicate else self.lens

    def layers(self, most: int) -> list[int]:
        """Evenly spaced blocks, with the edited one in place of the nearest."""
        spaced = evenly(len(self.lens.layers), most)
        nearest = min(spaced, key=lambda block: abs(block - self.block))
        return [self.block if block == nearest else block for block in spaced]

    @property
    def generating(self) -> dict[str, Any]:
        """Arguments of every call that generates."""
        return {"layer": self.block, "max_new_tokens": self.settings.tokens, "seed": self.seed}

    def replay(self, edits: Any, layers: Any, tokens: int, **options: Any) -> Result:
        """First divergences and KL of the edited prompts."""
        tokens = min(tokens, self.settings.tokens)
        return self.editor.divergence(
            self.edited, edits, layers=layers, seeds=[self.seed], max_new_tokens=tokens, **options
        )


def _measure(measure: type[Definition], lenses: Lenses) -> Result:
    lens = lenses.ranked if measure.paper_ranks else lenses.lens
    layers: Any = lenses.layers(SLIDER_LAYERS) if measure.along_axes else "all"
    return measure(lens._live, layers).run(seed=lenses.seed)


def _tracking(lenses: Lenses) -> Result:
    tracking = lenses.editor.track(lenses.edited, **lenses.generating)
    return replace(tracking, parts={})  # the vectors are large, and no figure needs them


def _temporal(lenses: Lenses) -> Result:
    lenses.editor.fit_dynamic(
        lenses.edited, layers=lenses.block, max_new_tokens=lenses.settings.tokens
    )
    tested: dict[str, Edit] = {TURNED: Rotate("F-dynamic"), FROZEN: Freeze("F", lag=1)}
    edits: dict[str, Edit] = {}
    for name, edit in tested.items():
        edits |= {name: edit, MATCHED[name]: Matched(Rotate("random"), to=edit)}
    return lenses.editor.generate(lenses.edited, edits, **lenses.generating)


def _shortest(lenses: Lenses) -> PromptSet:
    lengths = [len(text) for text in lenses.prompts]
    return lenses.prompts[[lengths.index(min(lengths))]]


Experiments = dict[str, Callable[[Lenses], Result]]
MEASURES: Experiments = {kind.key: partial(_measure, kind) for kind in definitions().values()}
GEOMETRY: Experiments = MEASURES | {
    "anchors": lambda lenses: lenses.ranked.compare_anchors(),
    "projection": lambda lenses: lenses.lens.projection(lenses.layers(SLIDER_LAYERS)),
    "extremes": lambda lenses: lenses.lens.extremes(layer=lenses.block),
    "trace": lambda lenses: lenses.lens.trace(_shortest(lenses)),
    "readout": lambda lenses: lenses.lens.readout(_shortest(lenses), layer=lenses.block),
}
BEHAVIOUR: Experiments = {
    "generation": lambda lenses: lenses.editor.generate(lenses.edited, **lenses.generating),
    "kl": lambda lenses: lenses.replay(
        None, lenses.block, lenses.settings.tokens, stop_early=False
    ),
    "depth": lambda lenses: lenses.replay(
        None, lenses.layers(lenses.settings.depth_layers), DEPTH_TOKENS
    ),
    "dose": lambda lenses: lenses.replay(None, lenses.block, 1, pushes=DOSES),
    "effects": lambda lenses: lenses.editor.effects(lenses.edited, seed=lenses.seed),
    "direction": lambda lenses: lenses.editor.direction_vs_magnitude(
        lenses.edited, seed=lenses.seed
    ),
    "tracking": _tracking,
    "temporal": _temporal,
}
EXPERIMENTS = GEOMETRY | BEHAVIOUR


@dataclass(frozen=True)
class ReportOptions:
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
    experiments: tuple[str, ...] = tuple(EXPERIMENTS)
    replicate: bool = False


@dataclass(frozen=True)
class Task:
    """One prompt set, with the settings to run it under."""

    prompts: PromptSet
    settings: ReportOptions

    @property
    def name(self) -> str:
        """What pages call the set."""
        return self.prompts.name or "prompts"
