"""The claims of Guda (2026), the trials that they need, and the rule that judges them."""

from pdsf_lens.claims import of_behaviour, of_geometry
from pdsf_lens.claims.claim import Claim

CLAIMS = [
    found
    for module in (of_geometry, of_behaviour)
    for found in vars(module).values()
    if isinstance(found, Claim)
]
