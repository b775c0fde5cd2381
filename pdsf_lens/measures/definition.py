"""What a measure declares, and how it is run over layers and laid out as a frame."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from pdsf_lens.arguments import SEED, Layers
from pdsf_lens.decomposition.draws import generator
from pdsf_lens.decomposition.pca import rank_of
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.chunks import over_chunks
from pdsf_lens.fitted.fit import MIN_PROMPTS
from pdsf_lens.fitted.residuals import Residuals
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.measures import estimates
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.estimates import MIN_DRAWS, Curves, Draws, Estimate, Table
from pdsf_lens.progress import progress
from pdsf_lens.results.measure import CAPTIONS, Caption, Measure, Spectrum

# Pairwise measures hold an n × n matrix per layer and draw. Past this they take a random sample.
MAX_PAIRWISE = 2500


class Definition(Caption):
    """A measure. A subclass gives its `Caption`, `formula` and `controls`.

    The report shows every subclass, under the first line of its file. An instance serves one call.

    Attributes:
        jackknife, bounds: whether observed values get an interval, and what it is cut at.
        pairwise: it compares all pairs of prompts.
        by_prompt: its controls take rows to be independent, so it reads one row of each prompt, as
            pairwise measures do too.
        needs_anchor: it means nothing under `anchor="none"`.
        along_axes: its curves are keyed by principal axis, and make a `Spectrum`.
        paper_ranks: the paper measures it at fixed ranks, and so does a replication.
    """

    jackknife: ClassVar[bool] = True
    bounds: tuple[float, float] = (-torch.inf, torch.inf)
    pairwise: ClassVar[bool] = False
    by_prompt: ClassVar[bool] = False
    needs_anchor: ClassVar[bool] = False
    along_axes: ClassVar[bool] = False
    paper_ranks: ClassVar[bool] = False

    def __init__(self, live: FittedModel, layers: Layers) -> None:
        self.fit, self.blocks = live.fit, live.fit.blocks(layers)

    def formula(self, cloud: Cloud) -> Table:
        """The observed values at the cloud's layers."""
        raise NotImplementedError

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        """The curves to read the observed values against."""
        raise NotImplementedError

    def run(self, controls: bool = True, seed: int = SEED, draws: int = MIN_DRAWS) -> Any:
        """The measure at every block, a few at a time."""
        fit, drawn = self.fit, Draws(seed, draws) if controls else None
        rows, note = measured_rows(fit.held, seed, pairwise=self.pairwise, by_prompt=self.by_prompt)
        prompts, frames = len(set(fit.held.owners[rows])), []
        if len(rows) < MIN_PROMPTS or (controls and prompts < MIN_PROMPTS):
            remedy = " Give more, or pass controls=False." * (len(rows) >= MIN_PROMPTS)
            raise Refusal(f"A measure needs at least {MIN_PROMPTS} prompts; got {prompts}.{remedy}")

        def measured(chunk: Sequence[int]) -> pd.DataFrame:
            cloud = Cloud.of(fit, chunk)
            cloud = cloud if len(rows) == len(cloud) else cloud.subset(torch.from_numpy(rows))
            if drawn and self.jackknife:
                observed = estimates.jackknife(self.formula, cloud, seed, self.bounds)
            else:
                observed = estimates.points("observed", self.formula(cloud))
            return frame_of([*observed, *(self.controls(cloud, drawn) if drawn else ())], chunk)

        with progress(len(self.blocks), self.name.capitalize(), "layer") as bar:
            for frame in over_chunks(measured, self.blocks, fit.residuals.states):
                frames.append(frame)
                bar.update(frame["layer"].nunique())
        frame = pd.concat(frames).sort_values("layer", kind="stable", ignore_index=True)
        known = frame.groupby("variant", sort=False)["value"].count()
        if lacking := ", ".join(known.index[known == 0]):
            note = f"{note} The prompts or groups are too few for: {lacking}.".strip()
        provenance = fit.provenance(seed=seed, draws=draws * controls, measured_prompts=prompts)
        if self.along_axes:
            return Spectrum(self._with_bins(frame), provenance, self.name, note)
        return Measure(frame, provenance, self.name, note)

    def _with_bins(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Name the estimator for what it is, the axis, and put each axis in its bin."""
        frame = frame.rename(columns={"estimator": "axis"})
        rows = self.fit.rows(frame["layer"].tolist())
        d, s = (rank_of(self.fit.bases[bin]).cpu().numpy()[rows] for bin in ("D", "S"))
        bins = np.select([frame["axis"] < d, frame["axis"] < d + s], ["D", "S"], "F")
        return frame.assign(bin=bins, rank_D=d, rank_S=s)


def measured_rows(
    held: Residuals, seed: int, *, pairwise: bool, by_prompt: bool
) -> tuple[NDArray[np.int64], str]:
    """The rows that a measure reads, and a note if those are not all."""
    rows, n, notes = held.distinct, held.states.shape[1], []
    if (total := held.source.get("rows", n)) > n:
        notes.append(f"The lens keeps a random {n:,} of its {total:,} rows.")
    if len(rows) < n:
        notes.append(f"Repeats are counted once, which leaves {len(rows):,} of {n:,}.")
    rows = rows[generator(seed, "sample").permutation(len(rows))]
    if held.rows is not None and (pairwise or by_prompt):
        rows = rows[np.unique(held.owners[rows], return_index=True)[1]]
        rows = rows[generator(seed, "prompts").permutation(len(rows))]
        notes.append("Measured on one random position of each prompt.")
    if pairwise and len(rows) > MAX_PAIRWISE:
        notes.append(f"Measured on a random {MAX_PAIRWISE:,} of the {len(rows):,} prompts.")
    return np.sort(rows[: MAX_PAIRWISE if pairwise else None]), " ".join(notes)


def definitions() -> dict[str, type[Definition]]:
    """Every measure, by name."""
    return {name: kind for name, kind in sorted(CAPTIONS.items()) if issubclass(kind, Definition)}


def frame_of(estimates: Iterable[Estimate], blocks: Sequence[int]) -> pd.DataFrame:
    """One row per layer and estimate."""
    found = list(estimates)
    keys = [e.key if isinstance(e.key, tuple) else (e.key, None) for e in found]
    columns: dict[str, Any] = {"layer": np.tile(blocks, len(found))}
    labels: dict[str, list[Any]] = {
        "bin": [key[0] for key in keys],
        "variant": [e.variant for e in found],
        "estimator": [key[1] for key in keys],
    }
    columns |= {name: [v for v in values for _ in blocks] for name, values in labels.items()}
    missing = torch.full((len(blocks),), torch.nan)
    for name in ("value", "low", "high"):
        curves = [missing if getattr(e, name) is None else getattr(e, name) for e in found]
        columns[name] = torch.cat([curve.cpu().double() for curve in curves]).numpy()
    columns["interval"] = [e.interval for e in found for _ in blocks]
    frame = pd.DataFrame(columns)
    return frame if any(key[1] is not None for key in keys) else frame.drop(columns="estimator")
