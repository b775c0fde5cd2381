"""The same work as a careful user would do it without pdsf_lens."""

import torch
from einops import einsum

from pdsf_lens.decomposition.methods import Method
from pdsf_lens.models.handle import wrap
from pdsf_lens.models.tokenizing import stop_tokens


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
        self.stops, anchors = stop_tokens(wrap(lens.model)), lens.residuals.tokens[rows]
        parts = lens.split(lens.residuals.states[layer, rows, None], layer, anchors)
        for index, bin in enumerate(conditions):
            if bin is not None:
                identity = torch.eye(lens.basis(bin, layer).shape[1]).to(parts.state)
                axes = parts.from_coordinates(identity.expand(n, -1, -1), bin)
                rotations = Method.named("exact").rotations(prompts.texts, (), 42, len(identity))
                turns = rotations.to(identity) - identity
                self.maps.append((slice(index * n, (index + 1) * n), axes, turns.mT @ axes))

    def rotate(self, resid):
        resid = resid.clone()
        for rows, read, write in self.maps:
            state = resid[rows, -1].float()
            coordinates = einsum(read, state, "row k d, row d -> row k")
            resid[rows, -1] = state + einsum(write, coordinates, "row k d, row k -> row d")
        return resid

    def _generate(self, model, steps, **options):
        blocks = next(m for m in model.base_model.children() if isinstance(m, torch.nn.ModuleList))
        options |= {"do_sample": False, "eos_token_id": self.stops, "pad_token_id": 0}
        with blocks[self.layer].register_forward_hook(lambda module, args, out: self.rotate(out)):
            return model.generate(
                self.tokens, attention_mask=self.mask, max_new_tokens=steps, **options
            )

    def with_transformers(self, model, steps):
        return self.outputs(self._generate(model, steps))

    def gap(self, model, one, other):
        """How far apart Transformers puts the tokens at which two outputs of its one row part.

        That is in nats, and then relative to the size of the logits, which sets their rounding.
        """
        step = next(i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
        logits = self._generate(
            model,
            step + 1,
            prefix_allowed_tokens_fn=lambda _, ids: [one[len(ids) - self.tokens.shape[1]]],
            return_dict_in_generate=True,
            output_logits=True,
        ).logits[-1][0]
        gap = float((logits[one[step]] - logits[other[step]]).abs())
        return gap, gap / float(logits.abs().max())

    def with_transformer_lens(self, model, steps):
        hook = f"blocks.{self.layer}.hook_resid_post", lambda resid, hook: self.rotate(resid)
        options = {"do_sample": False, "eos_token_id": self.stops, "verbose": False}
        options |= {"padding_side": "left", "prepend_bos": self.prepend_bos}
        if hasattr(model, "original_model"):
            options["attention_mask"] = self.mask
        with model.hooks(fwd_hooks=[hook]), torch.no_grad():
            return self.outputs(model.generate(self.tokens, max_new_tokens=steps, **options))

    def outputs(self, made):
        """Each row's new tokens, up to its first stop token."""
        rows = made[:, self.tokens.shape[1] :].tolist()
        ends = [next((i + 1 for i, t in enumerate(row) if t in self.stops), None) for row in rows]
        return [row[:end] for row, end in zip(rows, ends, strict=True)]


def patched_cells(lens, prompts, donors, cells, metric):
    """`run_with_hooks` on all prompts for each cell. The clean runs are made once."""
    model, inputs, found = lens.model, lens.inputs(prompts), {}
    kept = {"names_filter": [f"blocks.{layer}.hook_resid_post" for layer in lens.layers]}
    with torch.no_grad():
        logits, own = model.run_with_cache(**inputs, **kept)
        theirs, rows = (
            model.run_with_cache(**lens.inputs(donors), **kept)[1],
            torch.arange(len(prompts)),
        )
        for layer, at, bin in cells:
            name = f"blocks.{layer}.hook_resid_post"
            gap = theirs[name][:, at] - own[name][:, at]
            change = torch.zeros_like(own[name])
            change[:, at] = lens.split(gap, layer, logits[:, at].argmax(dim=-1))[bin]
            hooks = [(name, lambda resid, hook, change=change: resid + change)]
            patched = model.run_with_hooks(**inputs, fwd_hooks=hooks)[:, -1]
            found[layer, at, bin] = metric(patched.float(), rows.to(patched.device)).cpu().numpy()
    return found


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
