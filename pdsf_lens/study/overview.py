"""Saved runs side by side: a page, a table of verdicts, and a few lines for a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pdsf_lens.claims import CLAIMS
from pdsf_lens.claims.findings import NOT_RUN, Findings
from pdsf_lens.claims.judgement import COLUMNS, VERDICTS, Judgement
from pdsf_lens.claims.of_scale import constant_width, judge_widths, widths_frame
from pdsf_lens.claims.replication import beside_published
from pdsf_lens.report.document import document
from pdsf_lens.report.page import provenance
from pdsf_lens.report.sections import opening
from pdsf_lens.storage import export_csv, write_atomically
from pdsf_lens.study.across_models import against_width, by_model
from pdsf_lens.study.runner import PAGE, REPORT, JobStatus

TABLE = "claims.csv"


@dataclass(frozen=True)
class FinishedJob:
    """A finished run, with the link to its report and its judgements by claim."""

    findings: Findings
    link: str
    judgements: dict[str, Judgement]


def _entry(study: Path, run: JobStatus) -> FinishedJob:
    findings = Findings.load(study / run.folder)
    judgements = {j.claim.name: j for j in findings.judgements() if j.reason != NOT_RUN}
    return FinishedJob(findings, f"{run.folder}/{REPORT}", judgements)


def _claims_frame(entries: Sequence[FinishedJob]) -> pd.DataFrame:
    columns = ["model", "d_model", "prompts", *COLUMNS]
    rows = [
        {"model": info.model, "d_model": info.d_model, "prompts": info.set_name} | judgement.row()
        for entry in entries
        for info in [entry.findings.info]
        for judgement in entry.judgements.values()
    ]
    return pd.DataFrame(rows, columns=columns)


def _page(entries: Sequence[FinishedJob], claims: pd.DataFrame, errors: Sequence[str]) -> bytes:
    runs, sets = [entry.findings for entry in entries], dict[str, list[FinishedJob]]()
    for entry in entries:
        sets.setdefault(entry.findings.info.set_name, []).append(entry)
    widths, tested = widths_frame(runs), claims.dropna(subset="value")
    return document(
        "pdsf_lens.study",
        "study.html",
        sets=sets,
        errors=errors,
        opening=opening(runs[0]),
        every_claim=CLAIMS,
        claims=[claim for claim in CLAIMS if (claims["claim"] == claim.name).any()],
        claim_figures={name: by_model(rows) for name, rows in tested.groupby("claim")},
        width_figure=None if widths.empty else against_width(widths),
        scaling=constant_width,
        slopes={name: judge_widths(rows) for name, rows in widths.groupby("prompts", sort=False)},
        replication=beside_published(runs),
        provenance=[(entry, provenance(entry.findings.info)) for entry in entries],
    )


def errors_of(runs: Sequence[JobStatus]) -> list[str]:
    """Each distinct failure."""
    return list(dict.fromkeys(run.error for run in runs if run.error))


def compare(study: Path, runs: Sequence[JobStatus]) -> list[str]:
    """Write the page and the table, and count each run's verdicts.

    If every run failed, the page of an earlier study is left as it is.
    """
    if not (entries := [_entry(study, run) for run in runs if not run.error]):
        return []
    claims = _claims_frame(entries)
    write_atomically(study / PAGE, _page(entries, claims, errors_of(runs)))
    export_csv(claims, study / TABLE)
    counts = [
        {"model": entry.findings.info.model, "prompts": entry.findings.info.set_name}
        | {v: sum(j.verdict == v for j in entry.judgements.values()) for v in VERDICTS}
        for entry in entries
    ]
    return [*pd.DataFrame(counts).to_string(index=False).splitlines(), f"Wrote {study / PAGE}"]
