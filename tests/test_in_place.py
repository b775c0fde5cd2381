"""Edits and tensors that are changed in place, have the wrong shape, or need a gradient."""

import pytest
import tiny
import torch
from torch.testing import assert_close

import pdsf_lens as pdsf

STEPS = {"max_new_tokens": 5}
WRAPPERS = {
    "alone": lambda edit: edit,
    "Dose": lambda edit: pdsf.Dose(edit, 0.2),
    "Matched": lambda edit: pdsf.Matched(edit, to=pdsf.Rotate("D")),
    "Matched to": lambda edit: pdsf.Matched(pdsf.Rotate("S"), to=edit),
    "Chain": lambda edit: pdsf.Chain(edit, pdsf.Scale("S", 0.5)),
    "AtSteps": lambda edit: pdsf.AtSteps(edit, 0),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def through_a_name(parts, step):
    d = parts.D
    d *= 0
    return parts.P + d + parts.S + parts.F


def through_the_attribute(parts, step):
    parts.D.zero_()
    return parts.P + parts.D + parts.S + parts.F


def through_the_state(parts, step):
    parts.state.zero_()
    return parts.state.add_(parts.P).add_(parts.S).add_(parts.F)


@each_wrapper
@pytest.mark.parametrize("edit", [through_a_name, through_the_attribute, through_the_state])
def test_changing_one_part_in_place_changes_no_other(lens, prompts, wrap, edit):
    found = lens.effects(prompts[:4], {"own": wrap(edit), "expected": wrap(pdsf.Scale("D", 0))})
    own, expected = (rows["kl"].tolist() for _, rows in found.frame.groupby("condition"))
    assert own == pytest.approx(expected, rel=1e-2)
    assert min(own) > 1e-3


@each_wrapper
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda state: state[0], "mistaken must return the new state.*got .96.\\."),
        (lambda state: state[:, :1], "mistaken must return the new state.*got .3, 1.\\."),
        (lambda state: None, "mistaken must return the new state.*got NoneType"),
        (lambda state: state * torch.nan, "gave a non-finite state"),
    ],
)
def test_a_result_that_is_no_state_is_refused_by_name(lens, prompts, wrap, result, message):
    def mistaken(parts, step):
        return result(parts.state)

    with pytest.raises(ValueError, match=f"'mine'.*{message}"):
        lens.generate(prompts[:3], {"mine": wrap(mistaken)}, **STEPS)


def test_tokens_that_could_mean_two_axes_are_refused(lens):
    heads, tokens = torch.randn(12, 12, tiny.WIDTH, device=tiny.DEVICE), lens.residuals.tokens[:12]
    with pytest.raises(pdsf.Refusal, match=r"more than one place.*tokens\[None\]"):
        lens.split(heads, 1, tokens)
    assert_close(lens.split(heads, 1, tokens[None]).P[3], lens.split(heads[3], 1, tokens).P)
    assert_close(
        lens.split(heads, 1, tokens[:, None]).P[:, 3], lens.split(heads[:, 3], 1, tokens).P
    )


def test_a_users_basis_gets_the_gradient_that_finite_differences_give(lens, prompts):
    def loss(basis):
        hooks = lens.fwd_hooks(pdsf.Scale(basis, 0), prompts[:3], layer=1)
        return lens.model.run_with_hooks(**lens.inputs(prompts[:3]), fwd_hooks=hooks)[
            :, -1, 5
        ].sum()

    torch.manual_seed(0)
    basis, nudge = torch.randn(tiny.WIDTH, 2, requires_grad=True), 0.01 * torch.randn(tiny.WIDTH, 2)
    (gradient,) = torch.autograd.grad(loss(basis), basis)
    expected = (loss(basis + nudge) - loss(basis - nudge)).item() / 2
    assert (gradient * nudge).sum().item() == pytest.approx(expected, rel=0.02)


def test_residuals_keep_their_own_copy():
    given = torch.randn(2, 9, 8), torch.arange(9), torch.randn(9, 8)
    residuals, expected = pdsf.Residuals(*given), [tensor.clone() for tensor in given]
    for tensor in given:
        tensor.zero_()
    assert_close([residuals.states, residuals.tokens, residuals.directions], expected)


def test_different_vectors_and_donors_are_described_differently(lens):
    a, b = lens.residuals.states[1, :2]
    edits = {"a": pdsf.Add(a), "b": pdsf.Add(b), "a again": pdsf.Add(a.clone())}
    edits |= {donor: pdsf.Transplant("D", donor) for donor in ("Yes", "No")}
    described = lens.effects("Hello", edits).provenance["edits"]
    assert described["a"] == described["a again"]
    assert len(set(described.values())) == 4


def test_contributions_show_without_a_runner_up(lens):
    result = pdsf.fit(lens.model, pdsf.Residuals(lens.residuals.states, lens.residuals.tokens))
    shown = result.contributions()
    assert shown.summary().index.unique("estimator").tolist() == ["predicted logit"]
    assert shown.plot().data
