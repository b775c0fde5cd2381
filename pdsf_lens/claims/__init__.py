"""The claims of Guda (2026), the experiments that they need, and the rule that judges each."""

from pdsf_lens.claims import of_behaviour, of_geometry
from pdsf_lens.claims.claim import Claim, Judgement
from pdsf_lens.claims.findings import Findings

CLAIMS = [
    found
    for module in (of_geometry, of_behaviour)
    for found in vars(module).values()
    if isinstance(found, Claim)
]


def judge(findings: Findings) -> list[Judgement]:
    """Every claim's evidence and verdict."""
    return [claim.judge(findings) for claim in CLAIMS]
