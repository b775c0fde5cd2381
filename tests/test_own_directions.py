"""Locating, naming and learning directions of the user's own."""

import numpy as np
import pytest
import tiny
import torch

import pdsf_lens as pdsf

TEXTS = ["So the cat and the door", "She walked"]
VECTORS = np.random.default_rng(0).normal(size=(400, tiny.WIDTH))


def test_a_vectors_shares_are_those_of_its_parts_under_the_fitted_anchors(either):
    frame = either.locate(VECTORS[:2], layers=1).frame.query("variant == 'observed'")
    vector = torch.tensor(VECTORS[1], dtype=torch.float32).expand(48, -1).to(tiny.DEVICE)
    parts = either.split(vector, 1, either.residuals.tokens)
    expected = [float(parts[bin].square().sum() / parts.state.square().sum()) for bin in "PDSF"]
    np.testing.assert_allclose(frame.query("vector == 1")["value"], expected, rtol=1e-4)
    np.testing.assert_allclose(frame.groupby("vector")["value"].sum(), 1, rtol=1e-5)
    assert either.locate(either.basis("S", 1)[:, 0], 1).summary().loc[("S", "observed"), 1] > 0.95


def test_random_vectors_fall_in_the_null_band(lens):
    frame = lens.locate(VECTORS, layers=2).frame.query("bin == 'D'")
    (null,), shares = (
        frame.query("variant == 'null'").itertuples(),
        frame.query("variant == 'observed'")["value"],
    )
    assert shares.mean() == pytest.approx(null.value, rel=0.1)
    assert 0.92 < shares.between(null.low, null.high).mean() < 0.99


def test_a_name_works_wherever_a_bins_name_does(lens, tmp_path):
    plane, steps = torch.tensor(VECTORS[:2].T, dtype=torch.float32), {"max_new_tokens": 3}
    named = lens.with_bins(plane=VECTORS[:2].T, line={1: VECTORS[2]})
    mine = pdsf.Lens.load(named.save(tmp_path / "lens"), lens.model)
    for edit in (pdsf.Rotate, pdsf.Freeze, lambda bin: pdsf.Patch(bin, "Hello there")):
        a = mine.generate(TEXTS, {"x": edit("plane")}, **steps)
        assert a.pushes == lens.generate(TEXTS, {"x": edit(plane)}, **steps).pushes
    torch.testing.assert_close(mine.decompose()["plane"], lens.decompose()[plane])
    assert [mine.basis("line", layer).shape[1] for layer in (0, 1)] == [0, 1]
    assert mine.control_basis("random", "plane", 1).shape == plane.shape
    for result in (
        mine.energy(),
        mine.with_anchor("none").variance(),
        mine.on(TEXTS * 2).locate(VECTORS[0]),
        mine.trace(TEXTS[0]),
        mine.writers(TEXTS),
        mine.readout(TEXTS[0], bins="plane"),
        mine.track(TEXTS, bins="plane", **steps),
    ):
        assert "plane" in set(result.frame["bin"]) and result.plot().data
    with pytest.raises(pdsf.Refusal, match="Unknown bin 'plane'"):
        lens.generate(TEXTS, pdsf.Rotate("plane"), **steps)
    with pytest.raises(pdsf.Refusal, match="directions for this layer"):
        mine.generate(TEXTS, pdsf.Scale("line", 0), layer=2, **steps)


@pytest.mark.parametrize("named", [False, True])
def test_a_subspace_can_be_learned_by_patching(either, named):
    basis = torch.tensor(VECTORS[:3].T, dtype=torch.float32, device=tiny.DEVICE, requires_grad=True)
    lens, donors = either.with_bins(learned=basis), TEXTS[::-1]
    hooks = lens.fwd_hooks(pdsf.Patch("learned" if named else basis, donors), TEXTS, layer=2)
    targets = torch.tensor(
        [ids[0] for ids in lens.generate(donors, {}, max_new_tokens=1).tokens["baseline"]]
    )
    optimiser, losses = torch.optim.Adam([basis], lr=0.2), []
    for _ in range(15):
        logits = lens.model.run_with_hooks(**lens.inputs(TEXTS), fwd_hooks=hooks)[:, -1]
        loss = torch.nn.functional.cross_entropy(logits, targets.to(logits.device))
        (basis.grad,) = torch.autograd.grad(loss, basis)
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
