"""The claims about what edits do. Conditions are compared on the same prompts."""

from __future__ import annotations

import pandas as pd

from pdsf_lens.report.claims.verdicts import Claim, Evidence
from pdsf_lens.report.experiments import FROZEN, MATCHED, TURNED
from pdsf_lens.report.findings import Findings, Untested
from pdsf_lens.results.statistics import sign_test, steps_unchanged

LEVEL = 0.05
# Fewer outputs than this say too little about a share.
MIN_PAIRS = 10
STATIC_SHARE = 0.1
# A sign test also passes a gap in cosine that is steady but far too small to matter.
COSINE_GAP = 0.05
CONTROLS = ("S matched to D", "random matched to D")
SIGN_TEST = f"by a sign test over prompts (p < {LEVEL})"


def _exceeds(a: pd.Series, b: pd.Series) -> bool:
    """Whether `a` is above `b` on significantly more prompts than below."""
    gaps = (a.astype(float) - b.astype(float)).dropna()
    return bool((gaps > 0).sum() > (gaps < 0).sum() and sign_test(gaps.to_numpy()) < LEVEL)


def _by_prompt(frame: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """The values with a row per prompt and a column per condition."""
    return frame.assign(value=values).pivot(index="prompt", columns="condition", values="value")


def _having(grid: pd.DataFrame, *needed: str) -> pd.DataFrame:
    if missing := [name for name in needed if name not in grid]:
        raise Untested(f"{missing[0]} is too narrow to rotate. About 40 prompts fill every bin.")
    return grid


def _lasted(findings: Findings, *needed: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """How many tokens each output kept before it changed or ended, and each condition's summary."""
    run = findings["generation"]
    kept = {name: steps_unchanged(rows) for name, rows in run.frame.groupby("condition")}
    return _having(pd.DataFrame(kept), *needed), run.summary().set_index("condition")


def labelled(findings: Findings, experiment: str, outcome: str, *needed: str) -> pd.DataFrame:
    """Whether each output has this outcome, for the prompts with a sound baseline."""
    frame = findings.outcomes(experiment).frame
    sound = frame[~frame["flagged"]]
    if (count := sound["prompt"].nunique()) < MIN_PAIRS:
        raise Untested(
            f"A share needs {MIN_PAIRS} unedited outputs that are free of loops and garbage; there "
            f"are {count} among {frame['prompt'].nunique()}."
        )
    return _having(_by_prompt(sound, sound["outcome"] == outcome), *needed)


def _listed(values: pd.Series, names: tuple[str, ...], style: str) -> str:
    return ", ".join(f"{name}\N{NO-BREAK SPACE}{values[name]:{style}}" for name in names)


def _matched(values: pd.Series, style: str) -> str:
    s, random = values[list(CONTROLS)]
    return f"At D's push: S {s:{style}}, random {random:{style}}"


def _direction(findings: Findings) -> Evidence:
    frame = findings["direction"].frame
    kind, push = frame["condition"].str.split(expand=True).T.to_numpy()
    frame = frame.assign(condition=kind)[push == push[-1]]
    kl, radial = _by_prompt(frame, frame["kl"]), ("lengthen", "shorten")
    mean, larger = kl.mean(), kl.mean()[list(radial)].max()
    return Evidence(
        f"Next-token KL {mean['turn']:.3f} for a turn by {float(push[-1]):.0%} of the length",
        f"By the same distance: {_listed(mean, radial, '.3f')}",
        mean["turn"],
        larger,
        mean["turn"] > larger,
        all(_exceeds(kl["turn"], kl[name]) for name in radial),
    )


def _d_leads(observed: str, happened: pd.DataFrame) -> Evidence:
    """Whether something happens to more outputs under D than under the others, at its push too."""
    share = happened.mean()
    return Evidence(
        observed,
        _matched(share, ".0%"),
        share["D"],
        share[list(CONTROLS)].max(),
        share["D"] > max(share["S"], share["random"]),
        all(_exceeds(happened["D"], happened[name]) for name in CONTROLS),
    )


def _at_once(findings: Findings) -> Evidence:
    bins = ("D", "S", "random")
    lasted, summary = _lasted(findings, *bins)
    return _d_leads(
        f"First token changed: {_listed(summary['immediate'], bins, '.0%')}. "
        f"Push: {_listed(summary['push'], bins, '.2f')}",
        lasted == 0,
    )


def _later(findings: Findings) -> Evidence:
    bins = ("D", "S", "random")
    lasted, summary = _lasted(findings, *bins)
    steps = summary["steps_unchanged"]
    return Evidence(
        f"Tokens before the first change: {_listed(steps, bins, '.1f')}",
        _matched(steps, ".1f"),
        steps["S"],
        steps[CONTROLS[0]],
        steps["D"] < steps["S"] < steps["random"],
        _exceeds(lasted[CONTROLS[0]], lasted["D"]),
    )


def _continuum(findings: Findings) -> Evidence:
    lasted, summary = _lasted(findings, "S", "F-topK", "random")
    steps, s, top = summary["steps_unchanged"], lasted["S"], lasted["F-topK"]
    return Evidence(
        f"Tokens before the first change: {_listed(steps, ('S', 'F-topK'), '.1f')}",
        f"Random directions: {steps['random']:.1f}",
        steps["F-topK"] - steps["S"],
        steps["random"] - steps["S"],
        not (_exceeds(s, top) or _exceeds(top, s)),
        _exceeds(lasted["random"], s) and _exceeds(lasted["random"], top),
    )


def _reframing(findings: Findings) -> Evidence:
    bins = ("D", "S", "random")
    shifted = labelled(findings, "generation", "Frame-shift", *bins)
    shares = _listed(shifted.mean(), bins, ".0%")
    return _d_leads(f"Frame-shift in {len(shifted)} outputs: {shares}", shifted)


def _scaffold(findings: Findings) -> Evidence:
    tracking = findings["tracking"]
    later = tracking.frame.query("bin == 'F' and step > 0")
    cosines = later.groupby("prompt")[["cosine", "other_cosine"]].mean()
    if (fitted := tracking.decay["static_share"].dropna()).empty:
        raise Untested("F is empty, or the outputs are too short to fit its decay.")
    static, (own, other) = fitted.median(), cosines.mean()
    return Evidence(
        f"Median static share {static:.2f}; mean cosine with the first step {own:.2f}",
        f"With other prompts' first step: {other:.2f}",
        own,
        other,
        static >= STATIC_SHARE,
        own - other >= COSINE_GAP and _exceeds(cosines["cosine"], cosines["other_cosine"]),
    )


def _collapse(findings: Findings, edit: str) -> Evidence:
    failed = labelled(findings, "temporal", "Failure")
    share, push = failed.mean(), findings["temporal"].frame.groupby("condition")["push"].mean()
    return Evidence(
        f"Failure in {share[edit]:.0%} of {len(failed)} outputs, at push {push[edit]:.2f}",
        f"Random directions at that push: {share[MATCHED[edit]]:.0%}",
        share[edit],
        share[MATCHED[edit]],
        share[edit] > 0.5,
        _exceeds(failed[edit], failed[MATCHED[edit]]),
    )


_COLLAPSE = (
    "more than half of the outputs fail",
    f"more fail than under random directions at the same push, {SIGN_TEST}",
    "share of outputs that fail",
)
CLAIMS = (
    Claim(
        "Direction over length",
        "effects",
        "Turning a state matters more than changing its length.",
        "The difference shows in KL and in behaviour",
        "a turn has a higher mean KL than lengthening and than shortening by the same distance",
        f"it exceeds each {SIGN_TEST}",
        "next-token KL in nats",
        _direction,
    ),
    Claim(
        "D acts at once",
        "timing",
        "Rotating D changes the first token more often than rotating S.",
        "D 64.0%, S 28.2%, random 4.5%, among outputs that changed",
        "D changes more first tokens than S and than random",
        f"it changes more than each of them does at D's push, {SIGN_TEST}",
        "share changed at the first token",
        _at_once,
    ),
    Claim(
        "S acts later",
        "timing",
        "Rotating S changes the output some tokens later.",
        "Mean first divergence: D 1.17, S 5.63, random 22.86",
        "the tokens before the first change rise from D to S to random",
        f"S is still later than D at D's push, {SIGN_TEST}",
        "tokens before the first change under S",
        _later,
    ),
    Claim(
        "No boundary after S",
        "timing",
        "Rotating F-topK acts like rotating S.",
        "Mean first divergence: S 5.63, F-topK 6.52",
        f"neither changes outputs sooner than the other {SIGN_TEST}",
        "the same test finds both sooner than random directions",
        "tokens later than S",
        _continuum,
    ),
    Claim(
        "D reframes",
        "outcomes",
        "Rotating D changes the kind of reply more often than rotating S.",
        "Frame-shift: D 42.3%, S 8.8%, random 1.5%",
        "D gives more Frame-shift labels than S and than random",
        f"it gives more than each of them does at D's push, {SIGN_TEST}",
        "share labelled Frame-shift",
        _reframing,
    ),
    Claim(
        "Static scaffold",
        "decay",
        "Part of F stays the same throughout a generation.",
        "On every model",
        f"the median static share is at least {STATIC_SHARE}",
        f"F's cosine with its own first step exceeds that with other prompts' by {COSINE_GAP} on "
        f"average, and {SIGN_TEST}",
        "cosine of F with a first step",
        _scaffold,
    ),
    Claim(
        "F-dynamic is essential",
        "temporal",
        "Rotating the changing part of F makes generation fail.",
        "Failure 92.3%",
        *_COLLAPSE,
        lambda findings: _collapse(findings, TURNED),
    ),
    Claim(
        "Frozen F collapses",
        "temporal",
        "Holding F at its previous token's value makes generation fail.",
        "Collapse on every model",
        *_COLLAPSE,
        lambda findings: _collapse(findings, FROZEN),
    ),
)
