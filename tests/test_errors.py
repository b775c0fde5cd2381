"""Bad calls get an error that names the cause and the remedy."""

from itertools import count, repeat

import pytest
import tiny
import torch

import pdsf_lens as pdsf
from pdsf_lens.arguments import block_of

LONG = "word " * 400
D = pdsf.Rotate("D")
BAD_CALLS = {
    "layer= to edit its layers at once, or layers=": lambda lens: lens.generate(
        "Hi", layer=0.7, layers=[0, 1]
    ),
    "Unknown bin 'X'. Choose from P, D": lambda lens: lens.effects("Hi", pdsf.Rotate("X")),
    "its donor has 2, .* donors of the same length": lambda lens: lens.effects(
        "a b c", pdsf.WholePrompt(pdsf.Patch("D", "a"))
    ),
    "counted from the end, from -3 to -1": lambda lens: lens.effects(
        "a b c", pdsf.AtPositions(pdsf.Patch("D", "a b"), -4)
    ),
    "one donor for all prompts, or one for each of 3": lambda lens: lens.effects(
        ["a", "b", "c"], pdsf.Patch("D", ["a", "b"])
    ),
    "Donor 0 has": lambda lens: lens.effects("a", pdsf.Patch("D", LONG)),
    "Position 4 is out of range for prompt 1.*Use 0 to 3": lambda lens: lens.effects(
        ["a b c d", "a b c"], pdsf.AtPositions(D, 4)
    ),
    "holds no position": lambda lens: lens.on("a b", positions=slice(5, 9)),
    "2 lists of positions for 1 prompts": lambda lens: lens.effects(
        "a", pdsf.AtPositions(D, [[0], [0]])
    ),
    "Unknown positions 0.5": lambda lens: pdsf.AtPositions(D, 0.5),
    "Transpose a matrix whose vectors are columns": lambda lens: lens.locate(torch.ones(96, 2)),
    "Vector 1 is zero": lambda lens: lens.locate(torch.eye(96)[:2] * torch.tensor([[1], [0]])),
    "Transpose directions that are rows": lambda lens: lens.with_bins(x=torch.ones(2, 96)),
    "D is the name of a built-in bin": lambda lens: lens.with_bins(D=torch.ones(96)),
    "give a dict from layers to vectors": lambda lens: lens.effects(
        "a", pdsf.Add(torch.ones(4, 96))
    ),
    "no vector for layer 1": lambda lens: lens.effects("a", pdsf.Add({0: torch.ones(96)}), layer=1),
    "one number for each row of logits": lambda lens: lens.effects(
        "a", D, metric=lambda x, p: x.mean()
    ),
    "Continuation 1 is empty": lambda lens: lens.score(["a", "b"], ["c", ""]),
    "one continuation for all prompts": lambda lens: lens.score(["a", "b"], [5, 6]),
    "Unknown site 'mlp'": lambda lens: lens.fwd_hooks(D, "a", site="mlp"),
    "differ in their prompts": lambda lens: lens.divergence(
        "a", D, layers=0, max_new_tokens=1
    ).compare(lens.divergence("b", D, layers=0, max_new_tokens=1)),
    "Unknown bin 'd'": lambda lens: lens.decompose()["d"],
    "F differs from prompt to prompt": lambda lens: lens.basis("F", 0),
    "Unknown layer 4. Give a block from 0 to 3": lambda lens: lens.basis("D", 4),
    "Unknown layer 2.0": lambda lens: lens.generate("Hi", D, layer=2.0),
    "Unknown layer 'last'": lambda lens: lens.energy(layers="last"),
    "Layer 1 is not among": lambda lens: pdsf.fit(lens.residuals, layers=0).energy(1),
    "rank 1 at layer 1.*Use Scale": lambda lens: lens.generate("Hi", pdsf.Rotate("P")),
    "S is empty at layer 1.*more": lambda lens: pdsf.fit(lens.model, [*"abc"]).generate(
        "Hi", pdsf.Scale("S", 0)
    ),
    "at least 3 different prompts; got 2": lambda lens: pdsf.fit(lens.model, ["a", "b"]),
    "got 1 .the rest are identical": lambda lens: pdsf.fit(lens.model, ["same"] * 20),
    "are identical": lambda lens: pdsf.fit(pdsf.Residuals(torch.ones(2, 9, 8)), anchor="none"),
    "1 is empty": lambda lens: lens.generate(["Hi", ""]),
    "Prompt 1 has .* tokens, but the context": lambda lens: lens.decompose(["Hi", LONG]),
    "lower max_new_tokens": lambda lens: lens.generate("Hi", D, max_new_tokens=tiny.CONTEXT),
    "max_new_tokens must be": lambda lens: lens.generate("Hi", D, max_new_tokens=0),
    "Unsupported model.*pdsf_lens.load": lambda lens: pdsf.fit(tiny.transformers_model(), [*"abc"]),
    "Unknown method": lambda lens: pdsf.fit(lens.residuals, method="fast"),
    "Unknown anchor 'Paris'": lambda lens: lens.with_anchor("Paris"),
    "Give exactly one": lambda lens: lens.with_anchor(["several tokens here"]),
    "ranks maps D, S": lambda lens: pdsf.fit(lens.residuals, ranks={"F": 3}),
    "has no chat template": lambda lens: pdsf.fit(lens.model, [*"abc"], chat=True),
    "This lens has no model": lambda lens: pdsf.fit(lens.residuals).generate("Hi"),
    "is not an edit": lambda lens: lens.generate("Hi", "D"),
    "other than 'baseline'": lambda lens: lens.generate("Hi", {"baseline": D}),
    "must return the new state": lambda lens: lens.generate("Hi", lambda parts, step: None),
    "non-finite state for prompt 0": lambda lens: lens.generate("Hi", lambda p, s: p.state / 0),
    "one vector for all prompts": lambda lens: lens.generate("Hi", pdsf.Add(torch.ones(3))),
    "linearly dependent": lambda lens: lens.generate("Hi", pdsf.Mix(torch.ones(tiny.WIDTH, 2))),
    "keeps memory": lambda lens: pdsf.WholePrompt(pdsf.Freeze("F")),
    "WholePrompt outermost": lambda lens: pdsf.Chain(pdsf.WholePrompt(D)),
    "temperature is 0": lambda lens: lens.generate("Hi", D, temperature=-1),
    "at least 10 prompts": lambda lens: pdsf.fit(lens.model, [*"abcde"]).complexity(),
    "no 0/1 factors": lambda lens: lens.factor_effects(),
    "draws >= 39": lambda lens: lens.energy(draws=10),
    "hold no predicted anchor": lambda lens: pdsf.fit(pdsf.Residuals(torch.randn(2, 9, 8))),
    "non-finite activations at layer 0": lambda lens: pdsf.Residuals(torch.zeros(2, 9, 8) / 0),
    "9 states per layer but 2 groups": lambda lens: pdsf.Residuals(torch.ones(9, 8), groups=[1, 2]),
    "1000000000 are to be generated": lambda lens: lens.generate("Hi", D, max_new_tokens=10**9),
    "more prompts than the limit": lambda lens: lens.generate(repeat("Hi")),
    "seeds is a count from 1 to 10,000": lambda lens: lens.divergence("Hi", seeds=10**9),
    "more than 1,000,000 items": lambda lens: lens.divergence("Hi", pushes=count(1)),
    "draws must be .* to 100,000": lambda lens: lens.energy(draws=10**9),
    "Unknown dtype": lambda lens: pdsf.load("gpt2", dtype="int8"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_are_refused_by_name(lens, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](lens)


def test_non_finite_activations_name_the_layer(prompts):
    model = tiny.bridge()
    with torch.no_grad():
        model.blocks[2].mlp.out.weight[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"non-finite activations by layer 2\. Load"):
        pdsf.fit(model, prompts)


def test_a_model_whose_decoding_differs_from_its_forward_pass_is_refused(prompts):
    class LooksAhead(torch.nn.Module):
        def forward(self, normed):
            return normed.flip(1)

    model = tiny.bridge()
    model.blocks[1].mlp = LooksAhead()
    with pytest.raises(ValueError, match="Unsupported model tiny-llama: cached decoding"):
        pdsf.fit(model, prompts)


@pytest.mark.parametrize(
    ("layer", "n_layers", "block"),
    [
        (0.7, 30, 20),
        (0.7, 12, 7),
        (1.0, 12, 11),
        (1, 12, 1),
        (0.01, 12, 0),
        (-2, 12, 10),
        (0.58, 50, 28),
    ],
)
def test_integers_are_blocks_and_floats_are_depths(layer, n_layers, block):
    assert block_of(layer, n_layers) == block
