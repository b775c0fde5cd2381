"""The paper's prompts and settings, and its published figures beside new ones."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from pdsf_lens.claims import CLAIMS
from pdsf_lens.claims.claim import Published
from pdsf_lens.claims.findings import Findings
from pdsf_lens.claims.lenses import ReportOptions, Task
from pdsf_lens.errors import Refusal
from pdsf_lens.prompts import PromptSet

FILES = {
    "SpecA": "SpecA_prompts_v4_full_factorial.json",
    "SpecB": "SpecB_experimental_prompts.json",
    "Diverse": "Diverse_prompts.json",
}
KINDS = {"SpecA": "factual", "SpecB": "narrative", "Diverse": "diverse"}
EDITED_SET = "SpecB"


def paper_tasks(folder: str | Path, settings: ReportOptions) -> list[Task]:
    """The three sets in `folder`, each under `settings` with the paper's in place."""
    paths = {name: Path(folder, file).expanduser() for name, file in FILES.items()}
    if missing := [path.name for path in paths.values() if not path.is_file()]:
        raise Refusal(
            f"{folder} lacks {', '.join(missing)}. The paper's three prompt files are at "
            "github.com/nelsonguda/pdsf-residual-geometry."
        )
    paper = replace(
        settings, method="paper", layer=0.7, tokens=64, behaviour_prompts=80, replicate=True
    )
    return [
        Task(PromptSet.from_dict(PromptSet.read(path).to_dict() | {"name": name}), paper)
        for name, path in paths.items()
    ]


def _ours(published: Published, findings: Findings, key: str) -> str:
    value = math.nan
    with suppress(Refusal):
        value = published.compute(findings, key)
    return "–" if pd.isna(value) else format(value, published.style)


def measured_alike(published: Published, findings: Findings) -> str:
    """A published quantity as the paper defines it, on any prompts and settings."""
    if isinstance(published.figures, str) or set(published.figures) <= set(KINDS.values()):
        return _ours(published, findings, "")
    return ", ".join(f"{key} {_ours(published, findings, key)}" for key in published.figures)


def _rows(published: Published, findings: Findings) -> Iterator[tuple[str, str, str]]:
    """The quantity, the paper's figure and ours, for each figure that belongs to these prompts."""
    name, figures = findings.info.set_name, published.figures
    for key, figure in ({KINDS[name]: figures} if isinstance(figures, str) else figures).items():
        by_set = key in KINDS.values()
        if key == KINDS[name] if by_set else name == EDITED_SET:
            ours = _ours(published, findings, key)
            yield published.quantity + ("" if by_set else f", {key}"), figure, ours


def beside_published(runs: list[Findings]) -> pd.DataFrame:
    """A row per published figure, and a column per model that was run as a replication."""
    quantities = [p for claim in CLAIMS for p in claim.published if isinstance(p, Published)]
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for findings in (run for run in runs if run.info.settings["replicate"]):
        name, model = findings.info.set_name, findings.info.model
        for quantity, figure, ours in (row for p in quantities for row in _rows(p, findings)):
            labels = {"Prompts": name, "Quantity": quantity, "Published": figure}
            rows.setdefault((name, quantity), labels)[model] = ours
    return pd.DataFrame(list(rows.values())).fillna("–")
