"""The same work as a careful user would do it without pdsf_lens."""

import einops
import torch
from transformers import AutoModelForCausalLM

import pdsf_lens as pdsf

# Both sides rotate as the paper does, which a peer can do in two matrix products per step.
CONDITIONS = ("D", "S", "F-topK", "random")


def transformers_twin(spec):
    """The plain Transformers model, with SDPA. A bridge takes over the one that it wraps."""
    model = AutoModelForCausalLM.from_pretrained(
        spec.folder, dtype=spec.dtype, attn_implementation="sdpa"
    )
    return model.to(spec.device).eval()


class Rotations:
    """h + B(Q − I)Bᵀx at the last position, for a batch of conditions × prompts."""

    def __init__(self, lens, layer, conditions, prompts, seed=42):
        from pdsf_lens.geometry.draws import paper_draw

        anchors, self.rows = lens.residuals.directions[prompts], []
        for index, bin in enumerate(conditions):
            if bin is None:
                continue
            basis = lens.basis(bin, layer)
            if bin == "random":
                basis = paper_draw(seed, *basis.shape).to(basis)
            rank = basis.shape[1]
            turns = torch.stack([paper_draw(seed + i, rank, rank) for i in prompts]) - torch.eye(
                rank
            )
            rows = slice(index * len(prompts), (index + 1) * len(prompts))
            self.rows.append((rows, basis, turns.to(basis), anchors * (bin != "random")))

    def __call__(self, resid):
        resid = resid.clone()
        for rows, basis, turns, anchors in self.rows:
            state = resid[rows, -1].float()
            rest = state - (state * anchors).sum(-1, keepdim=True) * anchors
            change = einops.einsum(turns, rest @ basis, "b i j, b j -> b i") @ basis.T
            resid[rows, -1] = (state + change).to(resid.dtype)
        return resid


def _blocks(model):
    return next(m for m in model.base_model.children() if isinstance(m, torch.nn.ModuleList))


def _batch(lens, prompts, copies):
    inputs = lens.inputs(lens.residuals.prompts[prompts])
    return inputs["input"].repeat(copies, 1), inputs["attention_mask"].repeat(copies, 1)


def with_transformers(model, lens, layer, conditions, prompts, steps):
    """Transformers' `generate`, with every condition in one batch."""
    tokens, mask = _batch(lens, prompts, len(conditions))
    edit = Rotations(lens, layer, conditions, prompts)
    with _blocks(model)[layer].register_forward_hook(lambda module, args, out: edit(out)):
        output = model.generate(
            tokens,
            attention_mask=mask,
            max_new_tokens=steps,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            repetition_penalty=1.0,
        )
    return output[:, tokens.shape[1] :].tolist()


def with_lens_model(lens, layer, conditions, prompts, steps):
    """The TransformerLens model's own `generate`, with these conditions in one batch."""
    model, (tokens, mask) = lens.model, _batch(lens, prompts, len(conditions))
    edit = Rotations(lens, layer, conditions, prompts)
    with lens.hooks(pdsf.Scale("D", 1), lens.residuals.prompts[:1], layer=layer) as inputs:
        extra = {"attention_mask": mask} if "attention_mask" in inputs else {}
    hook = f"blocks.{layer}.hook_resid_post", lambda resid, hook: edit(resid)
    with model.hooks(fwd_hooks=[hook]), torch.no_grad():
        output = model.generate(
            tokens,
            max_new_tokens=steps,
            do_sample=False,
            stop_at_eos=False,
            verbose=False,
            padding_side="left",
            prepend_bos=inputs["prepend_bos"],
            **extra,
        )
    return output[:, tokens.shape[1] :].tolist()


def run_with_cache(lens, batch_size):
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
    """D and S from one batched SVD of every layer."""
    rest = states - (states * anchors).sum(-1, keepdim=True) * anchors
    _, values, axes = torch.linalg.svd(rest - rest.mean(1, keepdim=True), full_matrices=False)
    return values, axes[:, :12], axes[:, 12:28]
