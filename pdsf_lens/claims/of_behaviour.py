"""The claims about what edits do. Conditions are compared on the same prompts."""

from collections.abc import Callable

import pandas as pd

from pdsf_lens.claims.claim import Evidence, Published, claim, listed
from pdsf_lens.claims.experiments import FROZEN, MATCHED, TURNED
from pdsf_lens.claims.findings import Findings
from pdsf_lens.errors import Refusal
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
        raise Refusal(f"{missing[0]} is too narrow to rotate. About 40 prompts fill every bin.")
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
        raise Refusal(
            f"A share needs {MIN_PAIRS} unedited outputs that are free of loops and garbage; there "
            f"are {count} among {frame['prompt'].nunique()}."
        )
    return _having(_by_prompt(sound, sound["outcome"] == outcome), *needed)


def _summary(source: str, column: str) -> Callable[[Findings, str], float]:
    return lambda f, name: f[source].summary().set_index("condition")[column].get(name, pd.NA)


def _shares(outcome: str, figures: dict[str, str]) -> Published:
    def here(findings: Findings, condition: str) -> float:
        experiment = "temporal" if condition == TURNED else "generation"
        return labelled(findings, experiment, outcome, condition)[condition].mean()

    return Published(outcome, figures, ".1%", here)


def _matched(values: pd.Series, style: str) -> str:
    s, random = values[list(CONTROLS)]
    return f"At D's push: S {s:{style}}, random {random:{style}}"


@claim(
    "Direction over length",
    section="effects",
    statement="Turning a state matters more than changing its length.",
    published=[
        Published("KL", {"F mixed": "2.85", "F halved": "0.047"}, ".3f", _summary("effects", "kl"))
    ],
    seen_if="a turn has a higher mean KL than lengthening and than shortening by the same distance",
    holds_if=f"it exceeds each {SIGN_TEST}",
    quantity="next-token KL in nats",
)
def direction_over_length(findings: Findings) -> Evidence:
    frame = findings["direction"].frame
    kind, push = frame["condition"].str.split(expand=True).T.to_numpy()
    frame = frame.assign(condition=kind)[push == push[-1]]
    kl, radial = _by_prompt(frame, frame["kl"]), ("lengthen", "shorten")
    mean, larger = kl.mean(), kl.mean()[list(radial)].max()
    return Evidence(
        f"Next-token KL {mean['turn']:.3f} for a turn by {float(push[-1]):.0%} of the length",
        f"By the same distance: {listed(mean, radial, '.3f')}",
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


@claim(
    "D acts at once",
    section="timing",
    statement="Rotating D changes the first token more often than rotating S.",
    published=[
        Published(
            "Immediate divergence",
            {"D": "64.0%", "S": "28.2%", "F-topK": "23.1%", "random": "4.5%"},
            ".1%",
            _summary("generation", "paper_immediate"),
        ),
        "Among outputs that changed",
    ],
    seen_if="D changes more first tokens than S and than random",
    holds_if=f"it changes more than each of them does at D's push, {SIGN_TEST}",
    quantity="share changed at the first token",
)
def d_acts_at_once(findings: Findings) -> Evidence:
    bins = ("D", "S", "random")
    lasted, summary = _lasted(findings, *bins)
    return _d_leads(
        f"First token changed: {listed(summary['immediate'], bins, '.0%')}. "
        f"Push: {listed(summary['push'], bins, '.2f')}",
        lasted == 0,
    )


FIRST_DIVERGENCE = Published(
    "Mean first divergence",
    {"D": "1.17", "S": "5.63", "F-topK": "6.52", "random": "22.86"},
    ".2f",
    _summary("generation", "paper_mean"),
)


@claim(
    "S acts later",
    section="timing",
    statement="Rotating S changes the output some tokens later.",
    published=[FIRST_DIVERGENCE],
    seen_if="the tokens before the first change rise from D to S to random",
    holds_if=f"S is still later than D at D's push, {SIGN_TEST}",
    quantity="tokens before the first change under S",
)
def s_acts_later(findings: Findings) -> Evidence:
    bins = ("D", "S", "random")
    lasted, summary = _lasted(findings, *bins)
    steps = summary["steps_unchanged"]
    return Evidence(
        f"Tokens before the first change: {listed(steps, bins, '.1f')}",
        _matched(steps, ".1f"),
        steps["S"],
        steps[CONTROLS[0]],
        steps["D"] < steps["S"] < steps["random"],
        _exceeds(lasted[CONTROLS[0]], lasted["D"]),
    )


@claim(
    "No boundary after S",
    section="timing",
    statement="Rotating F-topK acts like rotating S.",
    published=[FIRST_DIVERGENCE],
    seen_if=f"neither changes outputs sooner than the other {SIGN_TEST}",
    holds_if="the same test finds both sooner than random directions",
    quantity="tokens later than S",
)
def no_boundary_after_s(findings: Findings) -> Evidence:
    lasted, summary = _lasted(findings, "S", "F-topK", "random")
    steps, s, top = summary["steps_unchanged"], lasted["S"], lasted["F-topK"]
    return Evidence(
        f"Tokens before the first change: {listed(steps, ('S', 'F-topK'), '.1f')}",
        f"Random directions: {steps['random']:.1f}",
        steps["F-topK"] - steps["S"],
        steps["random"] - steps["S"],
        not (_exceeds(s, top) or _exceeds(top, s)),
        _exceeds(lasted["random"], s) and _exceeds(lasted["random"], top),
    )


@claim(
    "D reframes",
    section="outcomes",
    statement="Rotating D changes the kind of reply more often than rotating S.",
    published=[
        _shares(
            "Frame-shift",
            {"D": "42.3%", "S": "8.8%", "F-topK": "6.5%", "random": "1.5%", TURNED: "2.2%"},
        )
    ],
    seen_if="D gives more Frame-shift labels than S and than random",
    holds_if=f"it gives more than each of them does at D's push, {SIGN_TEST}",
    quantity="share labelled Frame-shift",
)
def d_reframes(findings: Findings) -> Evidence:
    bins = ("D", "S", "random")
    shifted = labelled(findings, "generation", "Frame-shift", *bins)
    shares = listed(shifted.mean(), bins, ".0%")
    return _d_leads(f"Frame-shift in {len(shifted)} outputs: {shares}", shifted)


@claim(
    "Static scaffold",
    section="decay",
    statement="Part of F stays the same throughout a generation.",
    published=["On every model"],
    seen_if=f"the median static share is at least {STATIC_SHARE}",
    holds_if=f"F's cosine with its own first step exceeds that with other prompts' by {COSINE_GAP} "
    f"on average, and {SIGN_TEST}",
    quantity="cosine of F with a first step",
)
def static_scaffold(findings: Findings) -> Evidence:
    tracking = findings["tracking"]
    later = tracking.frame.query("bin == 'F' and step > 0")
    cosines = later.groupby("prompt")[["cosine", "other_cosine"]].mean()
    if (fitted := tracking.decay["static_share"].dropna()).empty:
        raise Refusal("F is empty, or the outputs are too short to fit its decay.")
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


_COLLAPSE = {
    "section": "temporal",
    "seen_if": "more than half of the outputs fail",
    "holds_if": f"more fail than under random directions at the same push, {SIGN_TEST}",
    "quantity": "share of outputs that fail",
}


@claim(
    "F-dynamic is essential",
    statement="Rotating the changing part of F makes generation fail.",
    published=[
        _shares(
            "Failure",
            {TURNED: "92.3%", "D": "6.1%", "S": "4.0%", "F-topK": "9.0%", "random": "2.1%"},
        )
    ],
    **_COLLAPSE,
)
def f_dynamic_is_essential(findings: Findings) -> Evidence:
    return _collapse(findings, TURNED)


@claim(
    "Frozen F collapses",
    statement="Holding F at its previous token's value makes generation fail.",
    published=["Collapse on every model"],
    **_COLLAPSE,
)
def frozen_f_collapses(findings: Findings) -> Evidence:
    return _collapse(findings, FROZEN)
