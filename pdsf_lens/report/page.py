"""Findings as a page, and as a few lines for a terminal. Nothing here runs a model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pdsf_lens.report.claims import CLAIMS, judge
from pdsf_lens.report.document import document
from pdsf_lens.report.findings import About, Findings
from pdsf_lens.report.replication import side_by_side
from pdsf_lens.report.sections import GEOMETRY, SECTIONS
from pdsf_lens.report.settings import BEHAVIOUR


def provenance(about: About) -> dict[str, Any]:
    """Where findings come from, as rows of a table."""
    source, settings = about.provenance, about.settings
    groups = f"{about.groups} groups" if about.groups else "no groups"
    rows = {
        "Model": f"{about.model}: {about.n_layers} layers of width {about.d_model}",
        "Revision": source["revision"] or "not known",
        "Precision": source["dtype"],
        "Prompts": f"{about.set_name}: {about.prompts:,} prompts, {groups}",
        "Chat template": "yes" if source["chat"] else "no",
        "BOS added": "yes" if source["prepend_bos"] else "no",
        "Method": source["method"],
        "Ranks": "adaptive",
        "Seed": settings["seed"],
    }
    if settings["replicate"]:
        rows["Ranks"] = "D 12 and S 16 for angle, complexity and discrimination; else adaptive"
    if _edits(about):
        count = min(about.prompts, settings["behaviour_prompts"])
        rows["Edits"] = f"{count} prompts, {settings['tokens']} tokens, at layer {about.block}"
    return rows | {"Versions": ", ".join(f"{k} {v}" for k, v in source["versions"].items())}


def _edits(about: About) -> bool:
    return not set(BEHAVIOUR).isdisjoint(about.settings["experiments"])


def render(runs: list[Findings]) -> bytes:
    """One model's page, with a part for each prompt set."""
    parts = []
    for findings in runs:
        sections = SECTIONS if _edits(findings.about) else GEOMETRY
        keys = [section.key for section in sections]
        parts.append(
            {
                "about": findings.about,
                "judgements": [j for j in judge(findings) if j.claim.section in keys],
                "sections": [(section, section.blocks(findings)) for section in sections],
                "edits": _edits(findings.about),
                "provenance": provenance(findings.about),
            }
        )
    content = {"parts": parts, "claims": CLAIMS, "replication": side_by_side(runs)}
    return document("pdsf_lens.report", "report.html", model=runs[0].about.model, **content)


def summary(findings: Findings) -> Iterator[str]:
    """A heading, then each claim's verdict with its number and its control's."""
    about, width = findings.about, max(len(claim.name) for claim in CLAIMS)
    yield f"{about.model} on {about.set_name}: {about.prompts:,} prompts, {about.n_layers} layers"
    yield f"  {'claim':{width}}  {'verdict':10}  {'here':>7}  {'control':>7}"
    untested: dict[str, list[str]] = {}
    for judgement in judge(findings):
        claim, evidence = judgement.claim, judgement.evidence
        if evidence is None:
            untested.setdefault(judgement.reason, []).append(claim.name)
            continue
        numbers = f"{evidence.value:7.3f}  {evidence.control_value:7.3f}"
        yield f"  {claim.name:{width}}  {judgement.verdict:10}  {numbers}  {claim.quantity}"
    for reason, names in untested.items():
        yield f"  Not tested: {'; '.join(names)}. {reason}"
