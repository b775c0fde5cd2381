"""Findings as a page, and as a few lines for a terminal. Nothing here runs a model."""

from collections.abc import Iterator
from typing import Any

from pdsf_lens.claims import CLAIMS, judge
from pdsf_lens.claims.experiments import BEHAVIOUR
from pdsf_lens.claims.findings import Findings, RunInfo
from pdsf_lens.claims.replication import beside_published
from pdsf_lens.report.document import document
from pdsf_lens.report.sections import GEOMETRY_SECTIONS, SECTIONS


def provenance(info: RunInfo) -> dict[str, Any]:
    """Where findings come from, as rows of a table."""
    source, settings = info.provenance, info.settings
    groups = f"{info.groups} groups" if info.groups else "no groups"
    rows = {
        "Model": f"{info.model}: {info.n_layers} layers of width {info.d_model}",
        "Revision": source["revision"] or "not known",
        "Adapter": source.get("adapter") or "none",
        "Precision": ", ".join(filter(None, [source["dtype"], source.get("quantization")])),
        "Prompts": f"{info.set_name}: {info.prompts:,} prompts, {groups}",
        "Chat template": "yes" if source["chat"] else "no",
        "BOS added": "yes" if source["prepend_bos"] else "no",
        "Method": source["method"],
        "Ranks": "adaptive",
        "Seed": settings["seed"],
    }
    if settings["replicate"]:
        rows["Ranks"] = "D 12 and S 16 for angle, complexity and discrimination; else adaptive"
    if _edits(info):
        count = min(info.prompts, settings["behaviour_prompts"])
        rows["Edits"] = f"{count} prompts, {settings['tokens']} tokens, at layer {info.block}"
    return rows | {"Versions": ", ".join(f"{k} {v}" for k, v in source["versions"].items())}


def _edits(info: RunInfo) -> bool:
    return not set(BEHAVIOUR).isdisjoint(info.settings["experiments"])


def render(runs: list[Findings]) -> bytes:
    """One model's page, with a part for each prompt set."""
    parts = []
    for findings in runs:
        sections = SECTIONS if _edits(findings.info) else GEOMETRY_SECTIONS
        keys = [section.key for section in sections]
        parts.append(
            {
                "info": findings.info,
                "warnings": findings.warnings,
                "judgements": [j for j in judge(findings) if j.claim.section in keys],
                "sections": [(section, section.exhibits(findings)) for section in sections],
                "edits": _edits(findings.info),
                "provenance": provenance(findings.info),
            }
        )
    content = {"parts": parts, "replication": beside_published(runs)}
    return document("pdsf_lens.report", "report.html", model=runs[0].info.model, **content)


def summary(findings: Findings) -> Iterator[str]:
    """A heading, then each claim's verdict with its number and its control's."""
    info, width = findings.info, max(len(claim.name) for claim in CLAIMS)
    yield f"{info.model} on {info.set_name}: {info.prompts:,} prompts, {info.n_layers} layers"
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
