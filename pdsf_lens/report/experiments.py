"""The experiments of a report, each one call on a lens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pdsf_lens.edits import Edit, Freeze, Matched, Rotate
from pdsf_lens.lens import Lens, fit
from pdsf_lens.prompts import PromptSet
from pdsf_lens.report.settings import Task
from pdsf_lens.results.base import Result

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


class Bench:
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

    def grouped(self) -> Lens:
        """The lens for discrimination, which needs groups."""
        if self.prompts.groups is None:
            raise ValueError(
                "Discrimination compares prompts within and between groups, and these prompts "
                "have none. Give the file a column named group."
            )
        return self.ranked


def _factors(bench: Bench) -> Result:
    if not bench.prompts.factors:
        raise ValueError("Factor effects need prompts with 0/1 factors, such as the factual set.")
    return bench.lens.factor_effects(seed=bench.seed)


def _tracking(bench: Bench) -> Result:
    tracking = bench.editor.track(bench.edited, **bench.generating)
    return replace(tracking, parts={})  # the vectors are large, and no figure needs them


def _temporal(bench: Bench) -> Result:
    bench.editor.fit_dynamic(bench.edited, layers=bench.block, max_new_tokens=bench.settings.tokens)
    tested: dict[str, Edit] = {TURNED: Rotate("F-dynamic"), FROZEN: Freeze("F", lag=1)}
    edits: dict[str, Edit] = {}
    for name, edit in tested.items():
        edits |= {name: edit, MATCHED[name]: Matched(Rotate("random"), to=edit)}
    return bench.editor.generate(bench.edited, edits, **bench.generating)


def _shortest(bench: Bench) -> PromptSet:
    lengths = [len(text) for text in bench.prompts]
    return bench.prompts[[lengths.index(min(lengths))]]


RUN: dict[str, Callable[[Bench], Result]] = {
    "energy": lambda b: b.lens.energy(seed=b.seed),
    "shell": lambda b: b.lens.shell(seed=b.seed),
    "angle": lambda b: b.ranked.angle(seed=b.seed),
    "dimension": lambda b: b.lens.dimension(seed=b.seed),
    "spectrum": lambda b: b.lens.spectrum(b.layers(SLIDER_LAYERS), seed=b.seed),
    "complexity": lambda b: b.ranked.complexity(seed=b.seed),
    "discrimination": lambda b: b.grouped().discrimination(seed=b.seed),
    "discrimination-spectrum": lambda b: b.grouped().discrimination_spectrum(
        b.layers(SLIDER_LAYERS), seed=b.seed
    ),
    "factors": _factors,
    "anchors": lambda b: b.ranked.compare_anchors(),
    "anchor-share": lambda b: b.lens.anchor_share(seed=b.seed),
    "concentration": lambda b: b.lens.concentration(seed=b.seed),
    "contributions": lambda b: b.lens.contributions(),
    "projection": lambda b: b.lens.projection(b.layers(SLIDER_LAYERS)),
    "extremes": lambda b: b.lens.extremes(layer=b.block),
    "trace": lambda b: b.lens.trace(_shortest(b)),
    "readout": lambda b: b.lens.readout(_shortest(b), layer=b.block),
    "generation": lambda b: b.editor.generate(b.edited, **b.generating),
    "kl": lambda b: b.replay(None, b.block, b.settings.tokens, stop_early=False),
    "depth": lambda b: b.replay(None, b.layers(b.settings.depth_layers), DEPTH_TOKENS),
    "dose": lambda b: b.replay(None, b.block, 1, pushes=DOSES),
    "effects": lambda b: b.editor.effects(b.edited, seed=b.seed),
    "direction": lambda b: b.editor.direction_vs_magnitude(b.edited, seed=b.seed),
    "tracking": _tracking,
    "temporal": _temporal,
}
