"""What each edit keeps, and what it changes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest, ortho_group
from synthetic import clusters, lens_of
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

import pdsf_lens as pdsf
from pdsf_lens.decomposition.fit_and_split import split
from pdsf_lens.decomposition.vectors import angle_between
from pdsf_lens.edits.protocol import start

CLOSE = {"atol": 2e-4, "rtol": 0}
OTHERS = {"D": "PSF", "S": "PDF", "F": "PDS", "F-topK": "PDS", "random": "P"}


class Bench:
    """Made-up states on which to apply edits with no model."""

    def __init__(self, seed=0, layer_norm=True, **options):
        lens = lens_of(clusters(seed, d=120), layer_norm=layer_norm, **options)
        bases = lens._fit.subspaces([0]).at(0)
        self.parts = split(lens.residuals.states[0], bases, lens._fit.directions)
        donors = split(lens.residuals.states[0].flip(0), bases, lens._fit.directions.flip(0))
        self.donors, texts = donors, tuple(f"prompt {i}" for i in range(80))
        self.run = pdsf.Run(
            texts, 0, seed, bases, lambda prompts: donors, None, None, 1, tuple(range(len(texts)))
        )

    def apply(self, edit, index=0):
        step = pdsf.Step(index, torch.arange(80), 0, self.run.seed, None, None)
        return self.parts.of(start(edit, self.run)(self.parts, step))

    def keeps(self, after, bins):
        for bin in bins:
            assert_close(after[bin], self.parts[bin], **CLOSE)


@given(
    st.integers(0, 10_000),
    st.sampled_from([pdsf.Rotate, pdsf.Mix]),
    st.sampled_from(sorted(OTHERS)),
    st.booleans(),
)
def test_scrambling_keeps_the_norm_and_the_other_parts(seed, kind, bin, layer_norm):
    bench = Bench(seed, layer_norm)
    before, after = bench.parts, bench.apply(kind(bin))
    bench.keeps(after, OTHERS[bin])
    assert_close(after.state.norm(dim=-1), before.state.norm(dim=-1), **CLOSE)
    assert_close(after.state - after[bin], before.state - before[bin], **CLOSE)
    assert cosine_similarity(after[bin], before[bin]).mean().abs() < 0.35
    assert not layer_norm or after.state.mean(dim=-1).abs().max() < 1e-5


@pytest.mark.parametrize("bin", ["F-dynamic", "F-static"])
def test_the_temporal_bins_rotate_apart_from_each_other(lens, prompts, bin):
    bins = ["P", "D", "S", "F-dynamic", "F-static"]
    options = {"bins": bins, "max_new_tokens": 1}
    clean, turned = (lens.track(prompts[:8], e, **options).parts for e in (None, pdsf.Rotate(bin)))
    for name in bins:
        assert_close(turned[name].norm(dim=-1), clean[name].norm(dim=-1), atol=2e-3, rtol=0)
        assert ((turned[name] - clean[name]).norm(dim=-1).max() > 0.01) == (name == bin)


@pytest.mark.parametrize("bin", ["D", "F"])
def test_rotations_are_distributed_like_scipys_haar_matrices(bin):
    cosines = []
    for seed in range(5):
        bench = Bench(seed, ranks={"D": 12, "S": 16})
        first = torch.eye(bench.run.rank(bin))[0].expand(80, -1)
        bench.parts = bench.parts.of(bench.parts.from_coordinates(first, bin))
        cosines += (
            bench.apply(pdsf.Rotate(bin)).coordinates(bin)[:, 1 if bin == "F" else 0].tolist()
        )
    reference = ortho_group.rvs(first.shape[1], size=400, random_state=0)[:, 0, 0]
    if bin == "D":
        assert kstest(cosines, reference).pvalue > 0.01
    assert abs(np.mean(cosines)) < 3 * reference.std() / 20


def test_the_papers_rotation_is_its_qr_draw_by_prompt_index():
    bench = Bench(7, method="paper")
    basis, x = bench.run.subspaces.bases["D"].numpy(), (bench.parts.state - bench.parts.P).numpy()
    rank = basis.shape[1]
    q = np.linalg.qr(np.random.RandomState(7 + 5).randn(rank, rank))[0]
    expected = bench.parts.state[5].numpy() + basis @ (q - np.eye(rank)) @ basis.T @ x[5]
    np.testing.assert_allclose(bench.apply(pdsf.Rotate("D")).state[5], expected, atol=1e-4)


def test_rotating_about_the_mean_keeps_the_distance_to_it():
    bench = Bench()
    after, mean = bench.apply(pdsf.Rotate("D", about="mean")), bench.run.mean
    bench.keeps(after, "PSF")
    assert_close((after.state - mean).norm(dim=-1), (bench.parts.state - mean).norm(dim=-1))
    assert not torch.allclose(after.D.norm(dim=-1), bench.parts.D.norm(dim=-1), atol=0.01)


def test_mix_only_reorders_and_flips_coordinates():
    bench = Bench()
    old, new = bench.parts.coordinates("S"), bench.apply(pdsf.Mix("S")).coordinates("S")
    assert_close(new.abs().sort().values, old.abs().sort().values, **CLOSE)
    assert not torch.allclose(new.abs(), old.abs())


def test_a_users_basis_need_not_be_orthonormal():
    bench = Bench(layer_norm=False)
    basis = torch.eye(120)[:, :3] @ torch.tensor([[2.0, 1, 0], [0, 1, 1], [0, 0, 3]])
    before, after = bench.parts.state, bench.apply(pdsf.Rotate(basis)).state
    assert_close(after[:, 3:], before[:, 3:], **CLOSE)
    assert_close(after[:, :3].norm(dim=-1), before[:, :3].norm(dim=-1), **CLOSE)
    assert not torch.allclose(after, before)


def test_transplanting_p_gives_the_donors_direction_at_the_recipients_length():
    bench = Bench()
    before, after = bench.parts, bench.apply(pdsf.Transplant("P", "donors"))
    new = after.state - (before.state - before.P)
    assert_close(new.norm(dim=-1), before.P.norm(dim=-1), **CLOSE)
    assert cosine_similarity(new, bench.donors.P).min() > 0.999


@pytest.mark.parametrize("bin", "DSF")
def test_scale_add_and_transplant_change_their_own_part_only(bin):
    bench, others, vector = Bench(), set("PDSF") - {bin}, torch.linspace(-1, 2, 120)
    before = bench.parts
    given = before.project(bench.donors[bin], bin)
    expected = {
        pdsf.Scale(bin, 0.5): before[bin] / 2,
        pdsf.Add(vector, bin): before[bin] + before.project(vector, bin),
        pdsf.Transplant(bin, "donors"): given
        * (before[bin].norm(dim=-1) / given.norm(dim=-1))[:, None],
    }
    for edit, part in expected.items():
        after = bench.apply(edit)
        bench.keeps(after, others)
        assert_close(after[bin], part, **CLOSE)
        assert not torch.allclose(after[bin], before[bin])


def test_matched_turns_its_own_way_through_the_other_edits_angle():
    bench = Bench()
    state, own, other = bench.parts.state, pdsf.Rotate("random"), pdsf.Rotate("D")
    matched = bench.apply(pdsf.Matched(own, to=other)).state
    assert_close(matched.norm(dim=-1), state.norm(dim=-1))
    target = cosine_similarity(state, bench.apply(other).state)
    assert_close(cosine_similarity(state, matched), target, **CLOSE)
    plane = torch.stack([state, bench.apply(own).state], dim=-1).double()
    weights = torch.linalg.lstsq(plane, matched.double()[..., None]).solution
    assert_close((plane @ weights)[..., 0].float(), matched, **CLOSE)
    assert (weights[:, 1] > 0).all()
    assert torch.equal(bench.apply(pdsf.Matched(pdsf.Scale("D", 1), to=other)).state, state)


def test_turn_stretch_and_dose_move_the_state_equally_far():
    bench = Bench()
    state, edits = (
        bench.parts.state,
        [pdsf.Turn(0.3), pdsf.Stretch(0.3), pdsf.Dose(pdsf.Mix("S"), 0.3)],
    )
    turned, stretched, dosed = (bench.apply(edit) for edit in edits)
    for after in (turned, stretched, dosed):
        assert_close((after.state - state).norm(dim=-1), 0.3 * state.norm(dim=-1))
    assert_close(turned.state.norm(dim=-1), state.norm(dim=-1))
    assert angle_between(stretched.state, state).max() < 1e-5
    bench.keeps(dosed, "PDF")


def test_a_chain_applies_edits_in_turn_and_at_steps_only_when_asked():
    bench, vector = Bench(), torch.linspace(-1, 1, 120)
    chain = pdsf.Chain(pdsf.Add(vector), pdsf.Scale("D", 0))
    assert bench.apply(chain).D.abs().max() < 1e-5
    assert_close(bench.apply(chain).S, bench.parts.S + bench.parts.project(vector, "S"), **CLOSE)
    limited = pdsf.AtSteps(chain, [1, 3])
    moved = [not torch.equal(bench.apply(limited, t).state, bench.parts.state) for t in range(4)]
    assert moved == [False, True, False, True]


@pytest.mark.parametrize(
    ("edit", "sources"),
    [
        (pdsf.Freeze("F"), [0, 0, 0, 0, 0]),
        (pdsf.Freeze("F", lag=0), [0, 1, 2, 3, 4]),
        (pdsf.Freeze("F", lag=2), [0, 0, 0, 1, 2]),
        (pdsf.AtSteps(pdsf.Freeze("F", lag=1), [3]), [0, 1, 2, 2, 4]),
    ],
    ids=repr,
)
def test_freeze_gives_the_part_that_was_computed_at_the_source_step(edit, sources):
    bench = Bench()
    function = edit.start(bench.run)
    for t, source in enumerate(sources):
        now = bench.parts.of((1 + t) * bench.parts.state)
        after = now.of(function(now, pdsf.Step(t, torch.arange(80), 0, 0, None, None)))
        assert_close(after.F, (1 + source) * bench.parts.F, **CLOSE)
        assert_close(after.D, now.D, **CLOSE)


def test_wrappers_treat_an_edit_that_works_in_place_as_they_treat_its_copy():
    def in_place(parts, step):
        return parts.state.sub_(parts.D)

    bench, turn = Bench(), pdsf.Rotate("S")
    for wrap in (
        lambda e: pdsf.Dose(e, 0.1),
        lambda e: pdsf.Matched(e, to=turn),
        lambda e: pdsf.Matched(turn, to=e),
    ):
        expected = bench.apply(wrap(pdsf.Scale("D", 0))).state
        assert_close(bench.apply(wrap(in_place)).state, expected, **CLOSE)
