"""The claims of Guda (2026), each judged on one model's findings by a stated rule."""

from __future__ import annotations

from pdsf_lens.report.claims import behaviour, geometry
from pdsf_lens.report.claims.verdicts import Judgement
from pdsf_lens.report.findings import Findings

CLAIMS = (*geometry.CLAIMS, *behaviour.CLAIMS)


def judge(findings: Findings) -> list[Judgement]:
    """Every claim's evidence and verdict."""
    return [claim.judge(findings) for claim in CLAIMS]
