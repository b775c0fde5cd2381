"""One result of every kind."""

import pdsf_lens as pdsf

MEASURES = ["energy", "dimension", "angle", "shell", "complexity", "discrimination", "drift"]
MEASURES += ["concentration", "anchor_share", "spectrum", "discrimination_spectrum"]


def every_result(lens, edits=None, layers=(1, 2)):
    prompts, steps = lens.residuals.prompts[:4], {"max_new_tokens": 6}
    edits = edits or {"D": pdsf.Rotate("D"), "same": pdsf.Scale("S", 1)}
    run = lens.generate(prompts, edits, layer=layers[0], **steps)
    return {name: getattr(lens, name)(layers) for name in MEASURES} | {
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
        "tracking": lens.track(prompts, layer=layers[0], bins="F", **steps),
    }
