"""The same work as a careful user would do it without pdsf_lens."""

import torch
from einops import einsum

from pdsf_lens.decomposition.methods import Method


class Batch:
    """Some fitted prompts under some conditions, with the hook that rotates them.

    A condition is a bin, or None for the baseline. Tokens and each row's matrices are prepared
    here, outside the timing, so the hook is two small products per condition.
    """

    def __init__(self, lens, layer, conditions, rows):
        prompts = lens.residuals.prompts[rows]
        inputs, n = lens.inputs(prompts), len(prompts)
        self.tokens, self.mask = (tensor.repeat(len(conditions), 1) for tensor in inputs.values())
        self.layer, self.prepend_bos, self.maps = layer, lens.provenance["prepend_bos"], []
        anchors = lens.residuals.tokens[rows]
        parts = lens.split(lens.residuals.states[layer, rows, None], layer, anchors)
        for index, bin in enumerate(conditions):
            if bin is not None:
                identity = torch.eye(lens.basis(bin, layer).shape[1]).to(parts.state)
                axes = parts.from_coordinates(identity.expand(n, -1, -1), bin)
                rotations = Method.named("exact").rotations(prompts.texts, 42, len(identity))
                turns = rotations.to(identity) - identity
                self.maps.append((slice(index * n, (index + 1) * n), axes, turns.mT @ axes))

    def rotate(self, resid):
        resid = resid.clone()
        for rows, read, write in self.maps:
            state = resid[rows, -1].float()
            coordinates = einsum(read, state, "row k d, row d -> row k")
            resid[rows, -1] = state + einsum(write, coordinates, "row k d, row k -> row d")
        return resid

    def with_transformers(self, model, steps):
        blocks = next(m for m in model.base_model.children() if isinstance(m, torch.nn.ModuleList))
        greedy = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        with blocks[self.layer].register_forward_hook(lambda module, args, out: self.rotate(out)):
            made = model.generate(
                self.tokens, attention_mask=self.mask, max_new_tokens=steps, **greedy
            )
        return made[:, -steps:].tolist()

    def with_transformer_lens(self, model, steps):
        hook = f"blocks.{self.layer}.hook_resid_post", lambda resid, hook: self.rotate(resid)
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
        options |= {"padding_side": "left", "prepend_bos": self.prepend_bos}
        if hasattr(model, "original_model"):
            options["attention_mask"] = self.mask
        with model.hooks(fwd_hooks=[hook]), torch.no_grad():
            return model.generate(self.tokens, max_new_tokens=steps, **options)[:, -steps:].tolist()


def run_with_cache(lens, batch_size=32):
    """Batched `run_with_cache` on `resid_post`, keeping the last position and its prediction."""
    model, prompts, kept = lens.model, lens.residuals.prompts, []
    names = [f"blocks.{layer}.hook_resid_post" for layer in lens.layers]
    for start in range(0, len(prompts), batch_size):
        inputs = lens.inputs(prompts[start : start + batch_size])
        with torch.no_grad():
            logits, cache = model.run_with_cache(**inputs, names_filter=names, pos_slice=-1)
        kept.append((torch.stack([cache[name] for name in names]), logits[:, -1].argmax(-1)))
    return kept


def batched_svd(states, anchors):
    """D and S from a single batched SVD of every layer."""
    rest = states - (states * anchors).sum(-1, keepdim=True) * anchors
    _, values, axes = torch.linalg.svd(rest - rest.mean(1, keepdim=True), full_matrices=False)
    return values, axes[:, :12], axes[:, 12:28]
