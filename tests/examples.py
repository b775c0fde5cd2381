"""One result of every kind."""

import pdsf_lens as pdsf
from pdsf_lens.measures.picture import picture

MEASURES = ["energy", "dimension", "angle", "shell", "complexity", "discrimination", "drift"]
MEASURES += ["concentration", "anchor_share", "spectrum", "discrimination_spectrum", "variance"]


def every_result(lens, edits=None, layers=(1, 2)):
    prompts, steps = lens.residuals.prompts[:4], {"max_new_tokens": 6}
    edits = edits or {"D": pdsf.Rotate("D"), "same": pdsf.Scale("S", 1)}
    run = lens.generate(prompts, edits, layer=layers[0], record=True, **steps)
    placed = {
        f"{name} {at}": pdsf.AtPositions(edits[name], at) for name in edits for at in (-2, -1)
    }
    return {name: getattr(lens, name)(layers) for name in MEASURES} | {
        "picture": picture(lens._live, None, layers[0]),
        "contributions": lens.contributions(layers),
        "anchors": lens.compare_anchors(["predicted", "none"], layers=layers),
        "trace": lens.trace(prompts[0], layers=layers),
        "readout": lens.readout(prompts[0], layer=layers[0], top=2),
        "projection": lens.projection(layers),
        "extremes": lens.extremes(layer=layers[0], count=1),
        "generation": run,
        "outcomes": run.outcomes(),
        "divergence": lens.divergence(prompts, edits, layers=[*layers, layers], **steps),
        "doses": lens.divergence(prompts, edits, layers=layers[0], pushes=[0.1, 0.5], **steps),
        "effects": lens.effects(prompts, edits, layer=layers[0]),
        "map": lens.effects(prompts, placed, layers=layers, metric=lambda logits, _: logits[:, 0]),
        "scores": lens.score(prompts, " and so", edits, layers=layers),
        "depths": lens.generate(prompts, edits, layers=layers, record=True, **steps).outcomes(),
        "location": lens.locate(lens.residuals.states[-1, :2], layers),
        "comparison": lens.compare(lens.with_anchor("none"), layers),
        "writers": lens.writers(prompts, layer=layers[0]),
        "tracking": lens.track(prompts, layer=layers[0], bins="F", **steps),
    }
