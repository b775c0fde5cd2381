"""The experiments that a report draws, each one call on a lens under the first seed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from pdsf_lens.claims.lenses import Lenses
from pdsf_lens.edits.combine import Matched
from pdsf_lens.edits.freeze import Freeze
from pdsf_lens.edits.protocol import Edit
from pdsf_lens.edits.rotate import Rotate
from pdsf_lens.errors import warn
from pdsf_lens.measures.definition import Definition, definitions
from pdsf_lens.measures.picture import picture
from pdsf_lens.outcomes import degenerate, refuses
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.generation import Generation
from pdsf_lens.results.result import Result
from pdsf_lens.results.tracking import Tracking

# Figures with a slider hold every layer's points, so they get few layers.
SLIDER_LAYERS = 6
# Most edits that change an output at all do so within these tokens, and each costs a pass.
DEPTH_TOKENS = 8
DOSES = (0.05, 0.1, 0.2, 0.4, 0.8)
FROZEN = "F frozen at the previous token"


def once[T](work: Callable[[Lenses], T]) -> Callable[[Lenses], T]:
    """Do the work once for a model and a task."""

    @wraps(work)
    def kept(lenses: Lenses) -> T:
        if work not in lenses.shared:
            lenses.shared[work] = work(lenses)
        return lenses.shared[work]

    return kept


def _measure(measure: type[Definition], lenses: Lenses) -> Result:
    lens = lenses.ranked if measure.paper_ranks else lenses.lens
    layers: Any = lenses.layers(SLIDER_LAYERS) if measure.along_axes else "all"
    return measure(lens._live, layers).run(seed=lenses.seed)


def _replay(lenses: Lenses, layers: Any, tokens: int, **options: Any) -> Result:
    options |= {"seeds": [lenses.seed], "max_new_tokens": min(tokens, lenses.settings.tokens)}
    return lenses.editor.divergence(lenses.edited, layers=layers, **options)


@once
def generation(lenses: Lenses) -> Generation:
    """The paper's rotations, and the two matched to D."""
    return lenses.editor.generate(lenses.edited, **lenses.generating)


def _checked_generation(lenses: Lenses) -> Generation:
    baselines = generation(lenses).texts["baseline"]
    refusing, broken = refuses(baselines), degenerate(baselines)
    if sum(map(max, refusing, broken, strict=True)) > len(baselines) / 2:
        warn(
            f"Of {len(baselines)} unedited outputs, {sum(refusing)} refuse and {sum(broken)} are "
            "loops, garbage or empty, so the claims about behaviour say little. Put an instruction "
            "in the prompts, or use a model that can follow them."
        )
    return generation(lenses)


@once
def tracking(lenses: Lenses) -> Tracking:
    """The parts during clean generation."""
    return lenses.editor.track(lenses.edited, **lenses.generating)


@once
def _step_axes(lenses: Lenses) -> Any:
    lens, steps = lenses.editor, {"max_new_tokens": lenses.settings.tokens}
    lens.fit_dynamic(lenses.edited, layers=lenses.block, **steps)
    return lens.control_basis("steps", "F-dynamic", lenses.block, prompts=lenses.edited, **steps)


def temporal_edits(lenses: Lenses, seed: int) -> dict[str, Edit]:
    """Each edit in time, then the same edit of other directions, at its rank and push."""
    plain, turned, frozen = _step_axes(lenses), Rotate("F-dynamic"), Freeze("F", lag=1)
    random = partial(lenses.editor.control_basis, "random", layer=lenses.block, seed=seed)
    return {
        "F-dynamic": turned,
        "plain step axes": Matched(Rotate(plain), to=turned),
        "random of its rank": Matched(Rotate(random("F-dynamic")), to=turned),
        FROZEN: frozen,
        "random, frozen alike": Matched(Freeze(random("F"), lag=1), to=frozen),
    }


@once
def temporal(lenses: Lenses) -> Generation:
    """The outputs of the edits in time."""
    edits = temporal_edits(lenses, lenses.seed)
    return lenses.editor.generate(lenses.edited, edits, **lenses.generating)


def _shortest(lenses: Lenses) -> PromptSet:
    lengths = [len(text) for text in lenses.prompts]
    return lenses.prompts[[lengths.index(min(lengths))]]


Experiments = dict[str, Callable[[Lenses], Result]]
MEASURES: Experiments = {kind.key: partial(_measure, kind) for kind in definitions().values()}
GEOMETRY: Experiments = MEASURES | {
    "picture": lambda lenses: picture(lenses.lens._live, _shortest(lenses), lenses.block),
    "anchors": lambda lenses: lenses.ranked.compare_anchors(),
    "projection": lambda lenses: lenses.lens.projection(lenses.layers(SLIDER_LAYERS)),
    "extremes": lambda lenses: lenses.lens.extremes(layer=lenses.block),
    "trace": lambda lenses: lenses.lens.trace(_shortest(lenses)),
    "readout": lambda lenses: lenses.lens.readout(_shortest(lenses), layer=lenses.block),
}
BEHAVIOUR: Experiments = {
    "generation": _checked_generation,
    "kl": lambda lenses: _replay(lenses, lenses.block, lenses.settings.tokens, stop_early=False),
    "depth": lambda x: _replay(x, x.layers(x.settings.depth_layers), DEPTH_TOKENS),
    "dose": lambda lenses: _replay(lenses, lenses.block, 1, pushes=DOSES),
    "effects": lambda lenses: lenses.editor.effects(lenses.edited, seed=lenses.seed),
    "direction": lambda x: x.editor.direction_vs_magnitude(x.edited, seed=x.seed),
    # The vectors are large, and no figure needs them.
    "tracking": lambda lenses: replace(tracking(lenses), parts={}),
    "temporal": temporal,
}
EXPERIMENTS = GEOMETRY | BEHAVIOUR
