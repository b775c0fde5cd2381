"""Findings as a page, and as a few lines for a terminal. Nothing here runs a model."""

from collections.abc import Iterator
from functools import partial
from math import isnan
from typing import Any

from pdsf_lens.claims import CLAIMS
from pdsf_lens.claims.experiments import BEHAVIOUR
from pdsf_lens.claims.findings import Findings, RunInfo
from pdsf_lens.claims.replication import beside_published, measured_alike
from pdsf_lens.report.document import document
from pdsf_lens.report.sections import GEOMETRY_SECTIONS, SECTIONS, opening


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
        "Chat template": str(source.get("chat_options") or "yes") if source["chat"] else "no",
        "System prompt": source.get("system") or "none",
        "BOS added": "yes" if source["prepend_bos"] else "no",
        "Method": source["method"],
        "Ranks": "adaptive",
        "Seeds": f"{settings['seeds']}, from {settings['seed']}",
    }
    if source["request"]:
        rows["Prompts"] += f", each after {source['request'].strip()!r}"
    if settings["replicate"]:
        rows["Ranks"] = "D 12 and S 16 for angle, complexity and discrimination; else adaptive"
    if _edits(info):
        count = min(info.prompts, settings["behaviour_prompts"])
        rows["Edits"] = f"At layer {info.block}; {count} outputs of {settings['tokens']} tokens"
        rows["Scorer of outputs"] = source["scorer"]
    return rows | {"Versions": ", ".join(f"{k} {v}" for k, v in source["versions"].items())}


def _edits(info: RunInfo) -> bool:
    return not set(BEHAVIOUR) <= set(info.settings["skip"])


def render(runs: list[Findings], study: str = "") -> bytes:
    """One model's page, with a part for each prompt set. `study` links to the page of its study."""
    content = {"parts": [*map(_part, runs)], "replication": beside_published(runs), "study": study}
    return document("pdsf_lens.report", "report.html", model=runs[0].info.model, **content)


def _part(findings: Findings) -> dict[str, Any]:
    sections = SECTIONS if _edits(findings.info) else GEOMETRY_SECTIONS
    return {
        "info": findings.info,
        "warnings": findings.warnings,
        "opening": opening(findings),
        "judgements": findings.judgements(),
        "alike": partial(measured_alike, findings=findings),
        "sections": [(section, section.exhibits(findings)) for section in sections],
        "provenance": provenance(findings.info),
    }


def summary(findings: Findings, trial: str) -> Iterator[str]:
    """The verdicts that rest on one trial, under a heading if it is the first."""
    info, width = findings.info, max(len(claim.name) for claim in CLAIMS)
    if trial == next(iter(findings.trials)):
        yield f"{info.model} on {info.set_name}: {info.prompts:,} prompts, {info.n_layers} layers"
        yield f"  {'claim':{width}}  {'verdict':12}  {'here':>7}  {'control':>7}"
    for found in findings.judgements(trial):
        values = (found.value, found.control_value)
        numbers = (
            f"{'–' if isnan(v) else format(v, found.claim.quantity.style):>7}" for v in values
        )
        cells = [f"{found.claim.name:{width}}", f"{found.verdict:12}", *numbers, found.reason]
        yield "  " + "  ".join(cells).rstrip()
