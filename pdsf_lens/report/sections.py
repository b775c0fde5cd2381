"""The sections of a report: which results each shows, and in what words."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from pdsf_lens.claims import CLAIMS
from pdsf_lens.claims.findings import NOT_RUN, Findings
from pdsf_lens.claims.glossary import terms_in
from pdsf_lens.claims.lenses import evenly
from pdsf_lens.claims.trial import interval
from pdsf_lens.errors import Refusal
from pdsf_lens.measures.definition import definitions
from pdsf_lens.measures.picture import Picture
from pdsf_lens.plots import behaviour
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
class Exhibit:
    """A figure with its reading, escaped HTML (folded under a title, if given), or a reason."""

    figure: go.Figure | None = None
    reading: str = ""
    html: str = ""
    fold: str = ""
    reason: str = ""

    @property
    def terms(self) -> dict[str, str]:
        """The meanings of the words in the figure's legend."""
        traces = () if self.figure is None else self.figure.data
        return terms_in(trace.name or "" for trace in traces if trace.showlegend)


View = Callable[[Findings], Exhibit]


@dataclass(frozen=True)
class Section:
    """A titled run of views."""

    key: str
    title: str
    lead: str
    views: tuple[View, ...]

    def exhibits(self, findings: Findings) -> list[Exhibit]:
        """What each view shows. A reason that several share is given once."""
        exhibits = []
        for view in self.views:
            try:
                exhibits.append(view(findings))
            except Refusal as reason:
                if (exhibit := Exhibit(reason=str(reason))) not in exhibits:
                    exhibits.append(exhibit)
        return exhibits


def _figure(experiment: str, method: str = "plot", reading: str = "", **options: Any) -> View:
    def view(findings: Findings) -> Exhibit:
        result = findings[experiment]
        return Exhibit(getattr(result, method)(**options), reading or result.reading)

    return view


def _table(experiment: str, fold: str = "The numbers") -> View:
    return lambda findings: Exhibit(html=findings[experiment]._repr_html_(), fold=fold)


def _measure(experiment: str) -> tuple[View, View]:
    return _figure(experiment), _table(experiment)


def _timing(findings: Findings) -> Exhibit:
    return Exhibit(html=Comparison._repr_html_(findings["generation"]), fold="The numbers")


def _outcomes(experiment: str) -> View:
    def view(findings: Findings) -> Exhibit:
        outcomes = findings.outcomes(experiment)
        if outcomes.frame["flagged"].all():
            raise Refusal("Every unedited output is a loop, garbage or empty, so none is labelled.")
        return Exhibit(outcomes.plot(), outcomes.reading)

    return view


def _outcome_table(experiment: str) -> View:
    return lambda f: Exhibit(html=f.outcomes(experiment)._repr_html_(), fold="The numbers")


def _browser(experiment: str, fold: str = "") -> View:
    def view(findings: Findings) -> Exhibit:
        run = findings[experiment]
        prompts = [_shortened(text) for text in run.prompts]
        card = 500 + run.frame["output"].str.len().mean()
        limit = max(1, int(BROWSED_CHARACTERS / (len(run.texts) * card + max(map(len, prompts)))))
        shown = replace(run, prompts=prompts)
        html = shown.browse(outcomes=findings.outcomes(experiment), limit=limit)
        return Exhibit(html=html, fold=fold)

    return view


def _shortened(text: str) -> str:
    return text if len(text) <= PROMPT_CHARACTERS else f"{text[:PROMPT_CHARACTERS]} …"


def _projection(findings: Findings) -> Exhibit:
    result, info = findings["projection"], findings.info
    frame = result.frame[result.frame["prompt"].isin(evenly(info.prompts, DRAWN_PROMPTS))]
    reading = "Only two axes of each bin are drawn, so a grouping here is a guess to test."
    if info.prompts > DRAWN_PROMPTS:
        reading += f" It shows {DRAWN_PROMPTS} of the {info.prompts:,} prompts."
    return Exhibit(replace(result, frame=frame).plot(), reading)


def _trace(findings: Findings) -> Exhibit:
    result = findings["trace"]
    position = result.frame["position"]
    last = replace(result, frame=result.frame[position > position.max() - TRACED_TOKENS])
    reading = (
        "In the shortest prompt, each position is anchored on its own prediction, and cut by the "
        "bases that were fitted on last tokens."
    )
    return Exhibit(last.plot(), reading)


def _direction_by_layer(findings: Findings) -> Exhibit:
    if isinstance(trial := findings.trials.get("direction", NOT_RUN), str):
        raise Refusal(trial)
    curves = []
    for name in ("turn", "lengthen", "shorten"):
        value, reach = interval(trial[name, "log KL"])
        logs = pd.DataFrame({"value": value, "low": value - reach, "high": value + reach})
        curves.append(logs.transform("exp").reset_index().assign(condition=name))
    figure = behaviour.curves(
        pd.concat(curves),
        x="layer",
        title="A turn and two changes of length, by depth (90% intervals)",
        x_axis="edited layer",
        y_axis="geometric mean KL in nats",
        mode="lines+markers",
    )
    reading = "The verdict rests on how far the turn's curve lies above the higher of the others."
    return Exhibit(figure.update_yaxes(type="log", dtick="D2", tickformat="~g"), reading)


def opening(findings: Findings) -> dict[str, Any] | None:
    """The picture that opens a page, and the commonest anchors. Older runs have neither."""
    if not isinstance(picture := findings.found.get("picture"), Picture):
        return None
    figure = picture.plot().update_layout(title=None, height=290, margin={"t": 24, "b": 40})
    anchors = [(token.replace("\n", "↵"), rows) for token, rows in picture.anchors.to_numpy()]
    return {"figure": figure, "anchors": anchors, "info": findings.info}


def _measure_sections() -> Iterator[Section]:
    """A section for each measure, led by its file's first line. Those with a claim come first."""
    measures = {kind.key: kind for kind in definitions().values()}
    for key in dict.fromkeys([*(c.section for c in CLAIMS if c.section in measures), *measures]):
        kind, lead = measures[key], sys.modules[measures[key].__module__].__doc__ or ""
        yield Section(key, kind.name.capitalize(), lead.partition("\n")[0], _measure(key))


GEOMETRY_SECTIONS = (
    *_measure_sections(),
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
        ),
    ),
    Section(
        "inside",
        "Inside the bins",
        "What the bins hold: prompts and tokens.",
        (
            _projection,
            _table("extremes", "The prompts at both ends of each axis"),
            _trace,
            _table("readout", "The tokens that each part of that prompt promotes and suppresses"),
        ),
    ),
)
BEHAVIOUR_SECTIONS = (
    Section(
        "timing",
        "When outputs change",
        "Each bin is rotated at every step of greedy generation. The push is the size of the "
        "edit, ‖Δh‖/‖h‖; the matched conditions turn the state as far as D's rotation does.",
        (
            _figure("generation", "plot_survival", SURVIVAL),
            _timing,
            _figure(
                "tracking",
                "plot_variance",
                "The bins are cut at step 0, the prompt's last token. Where D's share falls after "
                "that, its rotation has less to act on at later steps, which alone would make it "
                "act at once. Held-out prompts had no part in the fit.",
            ),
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
                "A bin matters for more than its size where the left map is darker than the "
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
        ),
    ),
    Section(
        "direction",
        "Direction and length",
        "A turn, a lengthening and a shortening, each of which moves the state equally far.",
        (
            _direction_by_layer,
            _figure("direction", reading="The same at 15% depth alone, and at two sizes of push."),
            _table("direction"),
        ),
    ),
    Section("decay", "The decay of F", "Each part during clean generation.", _measure("tracking")),
    Section(
        "temporal",
        "F in time",
        "The directions of F that change from step to step are rotated, and F is held at its "
        "value from the previous token. After each come its controls: the same edit "
        "of other directions, at its rank and push.",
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
        "Each row shows where its outputs first change. Open it to read them beside the baseline.",
        (_browser("generation"),),
    ),
)
SECTIONS = GEOMETRY_SECTIONS + BEHAVIOUR_SECTIONS
