"""The sections of a report: which results each shows, and in what words."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import plotly.graph_objects as go

from pdsf_lens.report.experiments import evenly
from pdsf_lens.report.findings import Findings, Untested
from pdsf_lens.results.comparison import Comparison

# These bound the size of the page, however many prompts there are and however long.
DRAWN_PROMPTS = 240
BROWSED_CHARACTERS = 400_000
PROMPT_CHARACTERS = 1000
TRACED_TOKENS = 64
SURVIVAL = (
    "The sooner a curve falls, the sooner that edit changes the output; compare conditions only "
    "at a similar push."
)


@dataclass(frozen=True)
class Block:
    """A figure with its reading, escaped HTML (folded under a title, if given), or a reason."""

    figure: go.Figure | None = None
    reading: str = ""
    html: str = ""
    fold: str = ""
    reason: str = ""


View = Callable[[Findings], Block]


@dataclass(frozen=True)
class Section:
    """A titled run of views."""

    key: str
    title: str
    lead: str
    views: tuple[View, ...]

    def blocks(self, findings: Findings) -> list[Block]:
        """What each view shows. A reason that several share is given once."""
        blocks = []
        for view in self.views:
            try:
                blocks.append(view(findings))
            except Untested as reason:
                if (block := Block(reason=str(reason))) not in blocks:
                    blocks.append(block)
        return blocks


def _figure(experiment: str, method: str = "plot", reading: str = "", **options: Any) -> View:
    def view(findings: Findings) -> Block:
        result = findings[experiment]
        return Block(getattr(result, method)(**options), reading or result.reading)

    return view


def _table(experiment: str, fold: str = "The numbers") -> View:
    return lambda findings: Block(html=findings[experiment]._repr_html_(), fold=fold)


def _measure(experiment: str) -> tuple[View, View]:
    return _figure(experiment), _table(experiment)


def _timing(findings: Findings) -> Block:
    return Block(html=Comparison._repr_html_(findings["generation"]), fold="The numbers")


def _outcomes(experiment: str) -> View:
    def view(findings: Findings) -> Block:
        outcomes = findings.outcomes(experiment)
        if outcomes.frame["flagged"].all():
            raise Untested(
                "Every unedited output is a loop, garbage or empty, so none is labelled."
            )
        return Block(outcomes.plot(), outcomes.reading)

    return view


def _outcome_table(experiment: str) -> View:
    return lambda f: Block(html=f.outcomes(experiment)._repr_html_(), fold="The numbers")


def _browser(experiment: str, fold: str = "") -> View:
    def view(findings: Findings) -> Block:
        run = findings[experiment]
        prompts = [_shortened(text) for text in run.prompts]
        card = 250 + run.frame["output"].str.len().mean()
        limit = max(1, int(BROWSED_CHARACTERS / (len(run.texts) * card + max(map(len, prompts)))))
        html = replace(run, prompts=prompts).browse(
            outcomes=findings.outcomes(experiment), limit=limit
        )
        return Block(html=html, fold=fold)

    return view


def _shortened(text: str) -> str:
    return text if len(text) <= PROMPT_CHARACTERS else f"{text[:PROMPT_CHARACTERS]} …"


def _projection(findings: Findings) -> Block:
    result, about = findings["projection"], findings.about
    frame = result.frame[result.frame["prompt"].isin(evenly(about.prompts, DRAWN_PROMPTS))]
    reading = "Only two axes of each bin are drawn, so a grouping here is a guess to test."
    if about.prompts > DRAWN_PROMPTS:
        reading += f" It shows {DRAWN_PROMPTS} of the {about.prompts:,} prompts."
    return Block(replace(result, frame=frame).plot(), reading)


def _trace(findings: Findings) -> Block:
    result = findings["trace"]
    position = result.frame["position"]
    last = replace(result, frame=result.frame[position > position.max() - TRACED_TOKENS])
    reading = (
        "In the shortest prompt, each position is anchored on its own prediction, and cut by the "
        "bases that were fitted on last tokens."
    )
    return Block(last.plot(), reading)


GEOMETRY = (
    Section(
        "energy",
        "Energy",
        "Each prompt's last state is cut into P, the predicted token's direction; D and S, the "
        "next two cuts of variance across prompts; and F, the rest.",
        _measure("energy"),
    ),
    Section("shell", "The shell", "How much the states' length varies.", _measure("shell")),
    Section(
        "angle",
        "The angle",
        "How far the prediction lies from the axes along which prompts differ most.",
        _measure("angle"),
    ),
    Section(
        "dimension",
        "Dimension and spectrum",
        "How many directions carry the variance, and where the cuts fall.",
        (*_measure("dimension"), _figure("spectrum")),
    ),
    Section(
        "complexity",
        "Complexity",
        "How close each prompt's nearest neighbours are, against all pairs.",
        _measure("complexity"),
    ),
    Section(
        "discrimination",
        "Discrimination",
        "Whether prompts of one group point the same way in each bin.",
        (*_measure("discrimination"), _figure("discrimination-spectrum")),
    ),
    Section(
        "anchors",
        "Other anchors",
        "The same cuts around the runner-up, the least likely token, a random token and none.",
        (
            _figure(
                "anchors",
                reading="A pattern belongs to the prediction only where the predicted token's "
                "curve leaves the others.",
            ),
            _table("anchors", "Every measure under each anchor"),
            _figure("anchor-share"),
        ),
    ),
    Section(
        "inside",
        "Inside the bins",
        "What the bins hold: prompts, tokens, logits and a few huge coordinates.",
        (
            _projection,
            _table("extremes", "The prompts at both ends of each axis"),
            _trace,
            _table("readout", "The tokens that each part of that prompt promotes and suppresses"),
            _figure("contributions"),
            _figure("concentration"),
            _figure("factors"),
        ),
    ),
)
BEHAVIOUR = (
    Section(
        "timing",
        "When outputs change",
        "Each bin is rotated at every step of greedy generation. The push is the size of the "
        "edit, ‖Δh‖/‖h‖; the matched conditions turn the state as far as D's rotation does.",
        (
            _figure("generation", "plot_survival", SURVIVAL),
            _timing,
            _figure(
                "kl",
                "plot_kl",
                "The edited model reads the baseline's tokens, so every step of every output "
                "counts, whether or not it has changed.",
            ),
        ),
    ),
    Section(
        "outcomes",
        "How outputs change",
        "Equivalent is the same reply, Variant the same kind with other content, Frame-shift "
        "another kind, and Failure a loop, garbage or the like.",
        (_outcomes("generation"), _outcome_table("generation")),
    ),
    Section(
        "depth",
        "Depth and dose",
        "The same edits at other layers, and at fixed sizes of push.",
        (
            _figure(
                "depth",
                "plot_depth",
                "A bin matters for more than its size where the left map is brighter than the "
                "push on the right explains; the matched rows all have D's push.",
            ),
            _figure(
                "dose",
                "plot_dose",
                "Where the curves coincide, the size of the push decides, and not the bin.",
            ),
        ),
    ),
    Section(
        "effects",
        "One edited pass",
        "An edit at 15% depth, its effect on the next token, and the recovery above it.",
        (
            *_measure("effects"),
            _figure("effects", "plot_recovery", "A falling curve is a part being rebuilt."),
            _figure(
                "direction",
                reading="At one push, a turn, a lengthening and a shortening move the "
                "state equally far.",
            ),
        ),
    ),
    Section("decay", "The decay of F", "Each part during clean generation.", _measure("tracking")),
    Section(
        "temporal",
        "F in time",
        "The directions of F that change from step to step are rotated, and F is held at its "
        "value from the previous token. Beside each, random directions get the same push.",
        (
            _outcomes("temporal"),
            _outcome_table("temporal"),
            _figure("temporal", "plot_survival", SURVIVAL),
            _browser("temporal", "These outputs"),
        ),
    ),
    Section(
        "outputs",
        "The outputs",
        "Open a prompt to set each output beside its baseline. The first changed token is marked.",
        (_browser("generation"),),
    ),
)
SECTIONS = GEOMETRY + BEHAVIOUR
