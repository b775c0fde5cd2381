from itertools import combinations

import numpy as np
import pytest
import textbook
import torch
from hypothesis import given
from hypothesis import strategies as st
from synthetic import clusters, lens_of
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

import pdsf_lens as pdsf

seeds = st.integers(0, 10_000)


def worst_cosine(parts, bins="PDSF"):
    pairs = combinations(bins, 2)
    return max(cosine_similarity(parts[a], parts[b], dim=-1).abs().max() for a, b in pairs)


@given(seeds, st.integers(2, 12), st.sampled_from([33, 64, 200]), st.booleans(), st.floats(-3, 3))
def test_parts_sum_to_the_state_and_are_orthogonal(seed, size, d, layer_norm, exponent):
    data = clusters(seed, layers=2, size=size, d=d)
    data["states"] *= 10**exponent
    data["states"][..., 3] += 30 * 10**exponent  # a huge coordinate, as real models have
    parts = lens_of(data, layer_norm=layer_norm).decompose()
    error = parts.P + parts.D + parts.S + parts.F - parts.state
    assert error.norm(dim=-1).max() < 1e-6 * parts.state.norm(dim=-1).min()
    assert worst_cosine(parts) < 1e-4
    assert worst_cosine(parts, ["P", "D", "S", "F-topK"]) < 1e-4


def test_the_papers_parts_sum_to_the_state_but_overlap():
    parts = lens_of(clusters(0), method="paper").decompose()
    assert_close(parts.P + parts.D + parts.S + parts.F, parts.state)
    assert worst_cosine(parts) > 0.05


@given(seeds, st.sampled_from([40, 200]), st.sampled_from([None, {"D": 3, "S": 5}]))
def test_bases_are_those_of_three_separate_decompositions(seed, d, ranks):
    data = clusters(seed, d=d)
    lens = lens_of(data, ranks=ranks)
    expected = textbook.cut(data["states"][0], data["directions"], ranks)[1]
    for bin, basis in expected.items():
        found = lens.basis(bin, 0).double().numpy()
        assert found.shape[1] == basis.shape[1] or lens.ranks.sum(axis=1)[0] == d - 2
        cosines = np.abs((found * basis[:, : found.shape[1]]).sum(0))
        assert cosines.min() > 1 - 1e-4
        assert (found.max(0) > -found.min(0)).all()


@given(seeds)
def test_exact_parts_lie_in_the_nearest_bases_orthogonal_to_the_anchor(seed):
    data = clusters(seed)
    lens, bins = lens_of(data), ("D", "S", "F-topK")
    parts, bases = lens.decompose(), [lens.basis(bin, 0).double().numpy() for bin in bins]
    for i in (0, 41):
        for bin, basis in zip(bins, textbook.tilted(data["directions"][i], bases), strict=True):
            expected = basis @ basis.T @ data["states"][0, i]
            np.testing.assert_allclose(parts[bin][0, i], expected, atol=2e-5)


def test_paper_parts_are_sequential_projections():
    data = clusters(1)
    lens = lens_of(data, method="paper")
    h, u = data["states"][0, 5], data["directions"][5]
    d, s = (lens.basis(bin, 0).numpy() for bin in "DS")
    x = h - u * (u @ h)
    np.testing.assert_allclose(lens.decompose().D[0, 5], d @ d.T @ x, atol=1e-5)
    np.testing.assert_allclose(lens.decompose().S[0, 5], s @ s.T @ (x - d @ d.T @ x), atol=1e-5)


@pytest.mark.parametrize("outside", [0, 1e-7, 1e-5, 1e-3])
@pytest.mark.parametrize("bin", ["D", "S"])
def test_an_anchor_inside_a_bin_still_gives_orthogonal_parts(bin, outside):
    from pdsf_lens.decomposition.fit_and_split import split

    lens = lens_of(clusters(2), layer_norm=True)
    anchor = lens.basis(bin, 0)[:, 1] + outside * lens.basis("F-topK", 0)[:, 0]
    parts = split(lens.residuals.states[0], lens._fit.subspaces([0]).at(0), anchor.expand(80, -1))
    assert worst_cosine(parts) < 1e-4
    assert_close(parts.from_coordinates(parts.coordinates("F"), "F"), parts.F, atol=2e-5, rtol=0)


@pytest.mark.parametrize("method", ["exact", "paper"])
@pytest.mark.parametrize("anchor", ["predicted", "runner-up"])
@pytest.mark.parametrize("bin", ["P", "D", "S", "F", "F-topK", "F-dynamic", "F-static", "random"])
def test_coordinates_have_the_length_of_the_part_and_give_it_back(lens, method, anchor, bin):
    lens = pdsf.fit(lens.model, lens.residuals, method=method, anchor=anchor, layers=2)
    if bin in ("F-dynamic", "F-static"):
        lens.fit_dynamic(lens.residuals.prompts[:8], max_new_tokens=8)
    parts = lens.split(lens.residuals.states[0], 2, lens.residuals.tokens)
    coordinates = parts.coordinates(bin)
    assert_close(coordinates.norm(dim=-1), parts[bin].norm(dim=-1), rtol=1e-4, atol=1e-4)
    assert_close(parts.from_coordinates(coordinates, bin), parts[bin], rtol=0, atol=1e-4)


def test_ranks_stop_at_the_numerical_rank_and_an_empty_bin_is_missing():
    with pytest.warns(UserWarning, match="D has rank 5, not 12"):
        lens = lens_of(clusters(0, groups=2, size=3), ranks={"D": 12})
    assert lens.ranks.loc[0].tolist() == [5, 0, 0]
    energy = lens.energy().frame.query("variant == 'observed'").set_index("bin")["value"]
    assert energy.isna().to_dict() == {"P": False, "D": False, "S": True, "F": False}


def test_layer_norm_states_lose_their_mean_only_in_the_exact_method():
    data = clusters(0)
    moved = data | {"states": data["states"] + np.linspace(-4, 4, 80)[:, None]}
    a, b = (lens_of(d, layer_norm=True).decompose() for d in (data, moved))
    assert_close(a.D, b.D, atol=1e-4, rtol=0)
    paper = lens_of(moved, layer_norm=True, method="paper")
    assert_close(paper.decompose().state, paper.residuals.states)


def test_split_and_decompose_agree_and_tokens_follow_the_leading_axes(lens, prompts):
    logits, cache = lens.model.run_with_cache(**lens.inputs(prompts[:3]))
    resid, tokens = cache["resid_post", 2], logits[:, -1].argmax(-1)
    expected = lens.decompose(prompts[:3]).S[2]
    assert_close(lens.split(resid, 2, tokens).S[:, -1], expected, atol=1e-3, rtol=0)
    assert_close(lens.split(resid[1, -1], 2, int(tokens[1])).S, expected[1], atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="one per row"):
        lens.split(resid, 2, tokens[:2])


def test_fitting_leaves_the_thread_count_alone():
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        data = clusters(0, layers=12, size=30, d=400)
        together, alone = lens_of(data), lens_of(data, layers=7)
        assert torch.get_num_threads() == 2
        assert_close(together.basis("S", 7), alone.basis("S", 7))
    finally:
        torch.set_num_threads(before)
