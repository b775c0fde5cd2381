"""Checks on a few tokens that a model is computed rightly, by TransformerLens and by us."""

from importlib.metadata import version
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.errors import Refusal
from pdsf_lens.models.adapter import Model, Shortcuts
from pdsf_lens.models.taps import Resid, tapped

# Enough for positions to matter, and few enough to cost what one token does.
TOKENS = 8
# Masked positions before the last token, which must change nothing where that is relied on.
GAP = 4
UPGRADE = 'Install "transformer-lens>=4"'


def refuse_known_faults(config: Any, *, processed: bool = False) -> None:
    """Refuse what the bridge of TransformerLens 3 is known to get wrong."""
    if not version("transformer-lens").startswith("3."):
        return
    family, fault = config.model_type, None
    if family in ("cohere", "cohere2"):
        fault = "applies Cohere's rotary embedding to the wrong pairs of coordinates"
    elif family == "falcon" and config.new_decoder_architecture:
        fault = "splits the attention weights of Falcon-40B's layout wrongly"
    elif family == "falcon" and config.alibi:
        fault = "keeps no keys and values for a Falcon with ALiBi, such as Falcon-RW"
    elif family == "mpt":
        fault = "reads no cached keys and values for MPT"
    elif family == "gpt_oss" and processed:
        fault = "changes what GPT-OSS computes when it processes the weights in compatibility mode"
    if fault:
        raise Refusal(f"TransformerLens 3 {fault}. {UPGRADE}.")


def probe_tokens(model: Model) -> Int[Tensor, "1 pos"]:
    """A few tokens. A run of the special ones at the vocabulary's ends would magnify rounding."""
    return (torch.linspace(0.05, 0.5, TOKENS, device=model.device) * model.cfg.d_vocab).long()[None]


class OwnPass:
    """The model's own forward pass over the tokens: its logits, and its last block's output."""

    def __init__(self, model: Model) -> None:
        self.model, self.tokens = model, probe_tokens(model)
        self.final: Any = None
        with tapped(model.module.blocks, {model.n_layers - 1: self._keep}):
            self.logits = model.module(self.tokens)[0].float().to(model.device)
        if self.final is None:
            raise model.unsupported("its forward pass does not run its last block")

    def _keep(self, resid: Resid) -> Resid:
        self.final = resid.clone()
        return resid

    def check_against_transformers(self) -> None:
        """Refuse a bridge whose wrappers compute something else than the modules inside them."""
        if (expected := self.model.in_transformers(self.tokens)) is None:
            return
        own, expected = self.final[0].float(), expected[0].float()
        error = float(((own - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
        if error > 2.5 * self.model.tolerance:
            raise Refusal(
                f"TransformerLens gives {self.model.name} states that differ by {error:.0%} from "
                "those of Transformers. Load it again if you changed its configuration, or else "
                "upgrade TransformerLens."
            )

    def logit_scale(self) -> float:
        """What the model multiplies the unembedding's output by, as Granite and Cohere do."""
        raw, logits, cap = self.model.unembedded(self.final[0]), self.logits, self.model.soft_cap
        scale = float(((cap * (logits / cap).atanh() if cap else logits) / raw).nanmedian())
        return scale if abs(scale - 1) > 4 * torch.finfo(self.model.dtype).eps + 1e-4 else 1.0

    def reproduced(self, shortcuts: Shortcuts) -> bool:
        """Whether cached decoding with these shortcuts gives the last token's logits."""
        model, tokens = self.model, self.tokens.repeat(1 + shortcuts.share_passes, 1)
        model.shortcuts, expected = shortcuts, self.logits[-1]
        mask, cache = torch.ones_like(tokens, dtype=torch.bool), model.new_cache(TOKENS + GAP)
        if shortcuts.share_passes and model.ignores_gaps(TOKENS + GAP):  # as recorded steps need
            tokens = torch.cat([tokens[:, :-1], tokens[:, -GAP - 1 :]], dim=1)
            mask = torch.cat([mask[:, :-1], ~mask[:, :GAP], mask[:, -1:]], dim=1)
        model.run(tokens[:, :-1], mask[:, :-1], cache, {})
        found: Float[Tensor, "row d_vocab"] = model.logits(
            model.run(tokens[:, -1:], mask, cache, {})[:, 0]
        )
        finite = expected.isfinite()  # the others are reported later, with their layer
        error, expected = (found[0] - expected)[finite].norm(), expected[finite]
        rounding = 16 * torch.finfo(model.coarsest_dtype).eps * expected.norm()
        return not error > 0.003 * (expected - expected.mean()).norm() + rounding
