"""`verdicts`: what the command gives, for a model in memory."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from pdsf_lens.arguments import as_list
from pdsf_lens.claims.experiments import BEHAVIOUR, EXPERIMENTS
from pdsf_lens.claims.findings import Findings, RunInfo
from pdsf_lens.claims.judgement import VERDICTS
from pdsf_lens.claims.lenses import ReportOptions, Task
from pdsf_lens.claims.running import Shelf, run_task
from pdsf_lens.claims.trial import Trial
from pdsf_lens.errors import Refusal, warn
from pdsf_lens.models.handle import wrap
from pdsf_lens.plots.style import panels
from pdsf_lens.prompts import Prompts, PromptSet, narrative
from pdsf_lens.report import page
from pdsf_lens.results.result import Result
from pdsf_lens.storage import PathLike, write_atomically

HELD = ("found", "trials", "twin")


@dataclass(frozen=True, eq=False, repr=False)
class Verdicts(Result):
    """A row per claim: its `verdict` and `reason`, and its `value` beside `control_value`.

    `findings` holds everything that the report's page is made from.

    >>> table = pdsf.verdicts(model, prompts[:24], behaviour=False, depth_layers=1).summary()
    """

    findings: dict[str, Any]

    title = "Verdicts"
    reading = " ".join(f"{name.capitalize()}: {meaning}" for name, meaning in VERDICTS.items())

    def summary(self) -> pd.DataFrame:
        """Each verdict, with the effect and its 90% interval beside the nearest control's."""
        return self.frame[["claim", "verdict", "value", "low", "high", "control_value", "reason"]]

    def plot(self) -> go.Figure:
        """Each claim under its verdict."""
        rows = self.frame[::-1]
        figure = panels(self.title, [""], x="", y="", height=160 + 24 * len(rows))
        figure.add_scatter(x=rows["verdict"], y=rows["claim"], mode="markers", marker_size=12)
        return figure.update_xaxes(categoryarray=[*VERDICTS], range=[-0.5, len(VERDICTS) - 0.5])

    def to_html(self, path: PathLike) -> Path:
        """Write the page that `pdsf-lens report` writes."""
        kinds: dict[str, Any] = {kind.__name__: kind for kind in Result._kinds()}
        kinds["Trial"] = Trial
        held = (
            {
                k: v if isinstance(v, str) else kinds[v[0]](**v[1])
                for k, v in self.findings[n].items()
            }
            for n in HELD
        )
        return write_atomically(
            path, page.render([Findings(RunInfo(**self.findings["info"]), *held)])
        )


def _plain(found: Any) -> Any:
    if isinstance(found, str):
        return found
    return [type(found).__name__, {f.name: getattr(found, f.name) for f in fields(found)}]


def verdicts(
    model: Any,
    prompts: Prompts | None = None,
    *,
    skip: Any = (),
    behaviour: bool = True,
    **options: Any,
) -> Verdicts:
    """Test each claim of the paper on a model, beside its controls and an untrained twin.

    Args:
        model: a TransformerLens model, as it is now, with any hooks on it.
        prompts: by default, the bundled narrative set.
        skip: the names of experiments to leave out.
        behaviour: whether to run edits, or geometry alone.
        options: the command's `method`, `layer`, `seed`, `seeds`, `tokens`, `behaviour_prompts`
            and `depth_layers`.

    >>> found = pdsf.verdicts(model, prompts[:24], behaviour=False, depth_layers=2)
    >>> path = found.to_html("report.html")
    """
    skipped = as_list(skip)
    if unknown := [name for name in skipped if name not in EXPERIMENTS]:
        raise Refusal(f"Unknown experiment {unknown[0]!r}. Choose from {', '.join(EXPERIMENTS)}.")
    if not isinstance(behaviour, bool):
        raise Refusal(f"behaviour is True or False; got {behaviour!r}.")
    settings = ReportOptions(skip=(*skipped, *(() if behaviour else BEHAVIOUR)), **options)
    task = Task(narrative() if prompts is None else PromptSet.of(prompts), settings)
    found = run_task(wrap(model).name, Shelf(lambda: model), task, lambda line: None)
    for warning in found.warnings:
        warn(warning)
    held = {name: {k: _plain(v) for k, v in getattr(found, name).items()} for name in HELD}
    frame = pd.DataFrame(judgement.row() for judgement in found.judgements())
    provenance = found.info.provenance | {"settings": found.info.settings}
    return Verdicts(frame, provenance, held | {"info": asdict(found.info)})
