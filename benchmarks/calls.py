"""Every public call at a small and a large size, to show which is the slowest."""

import tempfile
from pathlib import Path

import torch
from timing import measure

import pdsf_lens as pdsf
from pdsf_lens.models.twin import blueprint

MEASURES = ("energy", "dimension", "angle", "shell", "complexity", "discrimination")
OTHERS = (
    "variance",
    "drift",
    "concentration",
    "anchor_share",
    "spectrum",
    "discrimination_spectrum",
)


def _calls(lens, path):
    prompts, steps = lens.residuals.prompts, {"max_new_tokens": 8}
    run, longest = lens.generate(prompts, pdsf.Rotate("D"), **steps), max(prompts, key=len)

    patches = {
        f"{bin} {at}": pdsf.AtPositions(pdsf.Patch(bin, prompts[::-1]), at)
        for bin in "DF"
        for at in (-3, -2, -1)
    }

    def hooks():
        with lens.hooks(pdsf.Rotate("D"), prompts[:4]) as inputs:
            lens.model.generate(**inputs, do_sample=False, verbose=False, **steps)

    return {
        "fit": lambda: pdsf.fit(lens.model, prompts),
        "decompose": lambda: lens.decompose().F,
        **{name: lambda name=name: getattr(lens, name)().plot() for name in (*MEASURES, *OTHERS)},
        "compare_anchors": lambda: lens.compare_anchors().plot(),
        "contributions": lambda: lens.contributions().plot(),
        "projection": lambda: lens.projection().plot(),
        "extremes": lambda: lens.extremes().plot(),
        "trace": lambda: lens.trace(longest).plot(),
        "readout": lambda: lens.readout(longest).plot(),
        "generate": lambda: lens.generate(prompts, pdsf.Rotate("D"), **steps),
        "generate, sampled": lambda: lens.generate(
            prompts, pdsf.Rotate("D"), temperature=1, **steps
        ),
        "generate, all of F": lambda: lens.generate(prompts, pdsf.Rotate("F"), **steps),
        "divergence, one layer": lambda: lens.divergence(prompts, layers=0.7, **steps).plot(),
        "score": lambda: lens.score(prompts, " and so on", pdsf.Rotate("D")).plot(),
        "patching map, 2 bins × 3 positions": lambda: lens.effects(
            prompts, patches, layers="all"
        ).plot(),
        "writers": lambda: lens.writers(prompts).plot(),
        "fit, all positions": lambda: pdsf.fit(lens.model, prompts, positions="all"),
        "on": lambda: lens.on(prompts),
        "compare": lambda: lens.compare(lens.with_anchor("none")).plot(),
        "locate": lambda: lens.locate(lens.residuals.states[0, :4]).plot(),
        "twin": lambda: blueprint(lens.model)(0),
        "divergence, 20 seeds": lambda: lens.divergence(
            prompts, pdsf.Rotate("D"), layers=-1, seeds=20, max_new_tokens=1
        ),
        "effects": lambda: lens.effects(prompts).plot_recovery(),
        "track": lambda: lens.track(prompts, **steps).plot(),
        "fit_dynamic": lambda: lens.fit_dynamic(layers=0.7, **steps),
        "hooks, 4 prompts": hooks,
        "outcomes and display": lambda: (run.outcomes().plot(), run._repr_html_()),
        "save and load": lambda: pdsf.Lens.load(lens.save(path), lens.model),
    }


def public_calls(subject, lens):
    """Prompts of very uneven length. Times include the figure, and generation is of 8 tokens."""
    sets = pdsf.prompts.diverse(), pdsf.prompts.narrative(), pdsf.prompts.factual()
    mixed = pdsf.PromptSet([t for s in sets for t in s], [g for s in sets for g in s.groups])
    uneven = mixed if subject.prompts.name else subject.many_prompts
    lenses = [pdsf.fit(subject.bridge, uneven[:count]) for count in (40, None)]
    with tempfile.TemporaryDirectory() as folder:
        small, large = (_calls(each, Path(folder) / "lens") for each in lenses)
        print(f"\n| Call | 40 prompts, s | {len(uneven)} prompts, s |\n|---|---|---|")
        for name in small:
            times = [measure(calls[name], repeats=0).first for calls in (small, large)]
            print(f"| {name} | {times[0]:.2f} | {times[1]:.2f} |", flush=True)


def _clusters(count, device):
    generator, groups = torch.Generator().manual_seed(0), torch.arange(count) // 16
    states, means = (torch.randn(30, n, 576, generator=generator) for n in (count, count // 16))
    states = states.add_(means[:, groups]).div_(torch.arange(1, 577).sqrt())
    directions = torch.randn(20, 576, generator=generator)[groups % 20]
    return pdsf.Residuals(states.to(device), directions=directions, groups=groups)


def _geometry_row(residuals, layers):
    fitted = measure(lambda: pdsf.fit(residuals), repeats=0)
    calls = [getattr(fitted.result, name) for name in MEASURES]
    seen = measure(lambda: [call(controls=False) for call in calls], repeats=0)
    full = measure(lambda: [call(layers) for call in calls], repeats=0)
    peak = max(fitted.peak, seen.peak, full.peak) + residuals.states.nbytes / 2**20
    scope = "" if layers == "all" else " a layer"
    return f"{fitted.first:.2f} | {seen.first:.2f} | {full.first:.1f}{scope} | {peak:.0f}"


def synthetic_geometry(subject, lens):
    """Large sizes are measured a layer at a time, so their controls are timed on one layer."""
    print(
        "\n| States | Fit, s | Observed, s | With controls, s | Peak, MB |\n|---|---|---|---|---|"
    )
    for count, layers in ((224, "all"), (2240, 0), (10_000, 0)):
        row = _geometry_row(_clusters(count, lens.residuals.states.device), layers)
        print(f"| 30 × {count} × 576 | {row} |", flush=True)
