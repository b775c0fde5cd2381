"""The paper's prompts and settings, and its published figures beside new ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from pdsf_lens.prompts import PromptSet
from pdsf_lens.report.claims.behaviour import labelled
from pdsf_lens.report.claims.geometry import curves, discrimination, recovered, widths
from pdsf_lens.report.findings import Findings, Untested
from pdsf_lens.report.settings import Settings, Task

FILES = {
    "SpecA": "SpecA_prompts_v4_full_factorial.json",
    "SpecB": "SpecB_experimental_prompts.json",
    "Diverse": "Diverse_prompts.json",
}
EDITED_SET = "SpecB"


def paper_tasks(folder: str | Path, settings: Settings) -> list[Task]:
    """The three sets in `folder`, each under `settings` with the paper's in place."""
    paths = {name: Path(folder, file).expanduser() for name, file in FILES.items()}
    if missing := [path.name for path in paths.values() if not path.is_file()]:
        raise ValueError(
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


@dataclass(frozen=True)
class Published:
    """A published figure, and how to compute and format the same one here."""

    quantity: str
    figure: str
    style: str
    compute: Callable[[Findings], float]

    def here(self, findings: Findings) -> str:
        """The new figure, or a dash if it was not run or cannot apply."""
        try:
            value = self.compute(findings)
        except Untested:
            return "–"
        return "–" if pd.isna(value) else format(value, self.style)


def _cell(summary: pd.DataFrame, condition: str, column: str) -> float:
    return summary.set_index("condition")[column].get(condition, float("nan"))


def _timing(condition: str, column: str, findings: Findings) -> float:
    return _cell(findings["generation"].summary(), condition, column)


def _outcome(condition: str, outcome: str, findings: Findings) -> float:
    experiment = "temporal" if condition == "F-dynamic" else "generation"
    return labelled(findings, experiment, outcome, condition)[condition].mean()


def _kl(condition: str, findings: Findings) -> float:
    return _cell(findings["effects"].summary(), condition, "kl")


def _width(bin: str, figure: str) -> Published:
    return Published(f"Width of {bin}", figure, ".2f", lambda f: widths(f)[bin].mean())


def _geometry(recovers: str) -> list[Published]:
    def angle(findings: Findings) -> float:
        return curves(findings, "angle", estimator="pooled")["P"].mean()

    shifted = partial(recovered, variant="shifted PCA")
    return [
        Published("Angle to the main axes, degrees", "84 to 87", ".1f", angle),
        Published("Complexity gradient that shifted PCA recovers", recovers, ".0%", shifted),
        Published("Cohen's d in F", "below 0", "+.2f", lambda f: discrimination(f)["F"].mean()),
    ]


def _by_condition(
    quantity: str, style: str, read: Callable[..., float], column: str, figures: str
) -> list[Published]:
    conditions = ("D", "S", "F-topK", "random", "F-dynamic")
    return [
        Published(f"{quantity}, {condition}", figure, style, partial(read, condition, column))
        for condition, figure in zip(conditions, figures.split(), strict=False)
    ]


PUBLISHED = {
    "SpecA": [_width("D", "3.97 ± 0.75"), _width("S", "10.5 ± 1.5"), *_geometry("80%")],
    "SpecB": [
        _width("D", "13.6 (5.9 to 23.4)"),
        *_geometry("71%"),
        *_by_condition(
            "Immediate divergence", ".1%", _timing, "paper_immediate", "64.0% 28.2% 23.1% 4.5%"
        ),
        *_by_condition(
            "Mean first divergence", ".2f", _timing, "paper_mean", "1.17 5.63 6.52 22.86"
        ),
        *_by_condition("Frame-shift", ".1%", _outcome, "Frame-shift", "42.3% 8.8% 6.5% 1.5% 2.2%"),
        *_by_condition("Failure", ".1%", _outcome, "Failure", "6.1% 4.0% 9.0% 2.1% 92.3%"),
        Published("Next-token KL, F mixed", "2.85", ".3f", partial(_kl, "F mixed")),
        Published("Next-token KL, F halved", "0.047", ".3f", partial(_kl, "F halved")),
    ],
    "Diverse": _geometry("46%"),
}


def side_by_side(runs: list[Findings]) -> pd.DataFrame:
    """A row per published figure, and a column per model that was run as a replication."""
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for findings in runs:
        about = findings.about
        for figure in PUBLISHED[about.set_name] if about.settings["replicate"] else ():
            labels = {"Prompts": about.set_name, "Quantity": figure.quantity}
            row = rows.setdefault((about.set_name, figure.quantity), labels)
            row |= {"Published": figure.figure, about.model: figure.here(findings)}
    return pd.DataFrame(list(rows.values())).fillna("–")
