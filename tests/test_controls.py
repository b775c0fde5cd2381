"""Controls both ways: they hold data with no structure, and planted structure escapes them."""

from dataclasses import replace

import numpy as np
import pytest
import textbook
from synthetic import clusters, lens_of, row

from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.discrimination import surrogates
from pdsf_lens.measures.estimates import Draws

RANKS = {"D": 12, "S": 16}


def inside(result, variant, **labels):
    band = row(result, variant=variant, **labels)
    return band.low <= row(result, **labels).value <= band.high


def covered(result, variant, bin):
    """The share of layers, here independent data sets, at which the band holds the value."""
    frame = result.frame.query("bin == @bin").set_index("layer")
    band, seen = frame.query("variant == @variant"), frame.query("variant == 'observed'")
    return seen["value"].between(band["low"], band["high"]).mean()


def test_gaussian_clusters_reverse_in_f_and_so_does_their_surrogate():
    results = [lens_of(clusters(s), ranks=RANKS).discrimination(seed=s) for s in range(30)]
    assert all(row(result, bin="F").value < 0 for result in results)
    assert sum(inside(result, "surrogate", bin="F") for result in results) >= 26


def test_groups_that_differ_in_more_than_their_means_escape_the_surrogate():
    data = clusters(0, groups=40, size=6, apart=0.2, d=120)
    rng = np.random.default_rng(1)
    own_axis = rng.standard_normal((40, 120))[data["groups"]]
    # Five prompts of each group lie one way along its own axis, and the sixth balances them.
    data["states"] += 0.5 * np.tile([1, 1, 1, 1, 1, -5], 40)[:, None] * own_axis
    result = lens_of(data, ranks=RANKS).discrimination()
    assert row(result, bin="D").value > row(result, bin="D", variant="surrogate").high


def test_a_surrogate_keeps_group_means_and_refits_to_the_same_axes():
    data = clusters(0)
    cloud = Cloud.of(lens_of(data)._fit, [0])
    rest, mixed = cloud.rest[0].numpy(), next(surrogates(cloud, Draws()))[0].numpy()
    assert np.abs(mixed - rest).mean() > 0.1
    np.testing.assert_allclose(mixed[:10].mean(0), rest[:10].mean(0), atol=1e-6)
    refit = textbook.axes(mixed)[0][:, :12]
    np.testing.assert_allclose(np.abs(refit.T @ cloud.bases["D"][0].numpy()), np.eye(12), atol=1e-5)


def test_permutation_bands_cover_at_their_stated_rate():
    lenses = [lens_of(clusters(s, layers=20, size=4, d=24, apart=0)) for s in range(15)]
    rates = [covered(lens.discrimination(seed=s), "null", "D") for s, lens in enumerate(lenses)]
    assert 0.91 < np.mean(rates) < 0.985  # 95% of 300, within three standard errors


def test_real_groups_escape_the_permutation_band_and_survive_being_held_out():
    result = lens_of(clusters(0)).discrimination()
    assert row(result, bin="D").value > row(result, bin="D", variant="null").high
    assert row(result, bin="D", variant="held-out").low > 1
    nothing = lens_of(clusters(0, apart=0)).discrimination()
    assert abs(row(nothing, bin="D", variant="held-out").value) < 0.2


def test_jackknife_intervals_cover_the_true_value():
    d, states = 50, np.random.default_rng(0).standard_normal((200, 120, 50))
    frame = lens_of({"states": states}, anchor="none").shell().frame
    seen = frame.query("variant == 'observed' and estimator == 'coefficient of variation'")
    truth = 1 / np.sqrt(2 * d)
    assert 0.89 < ((seen["low"] < truth) & (truth < seen["high"])).mean() < 0.99


@pytest.mark.parametrize(("apart", "folded"), [(0, False), (3, True)])
def test_only_clustered_states_fold_more_than_the_gaussian_null(apart, folded):
    result = lens_of(clusters(0, apart=apart), ranks=RANKS).complexity()
    gap = row(result, bin="D", variant="null").value - row(result, bin="D").value
    assert gap > 0.15 if folded else abs(gap) < 0.05


@pytest.mark.parametrize("d", [40, 200])
def test_gaussian_nulls_hold_gaussian_data(d):
    states = np.random.default_rng(0).standard_normal((30, 96, d)) * np.logspace(0, -1, d) + 0.2
    lens = lens_of({"states": states}, anchor="none")
    assert all(covered(lens.complexity(), "null", bin) >= 0.8 for bin in "DSF")
    shell = lens.shell()
    thickness = replace(shell, frame=shell.frame.query("estimator == 'coefficient of variation'"))
    assert covered(thickness, "null", "state") >= 0.8


def test_only_an_anchor_among_the_main_axes_escapes_the_angles_null():
    data = clusters(0, tokens=3)
    assert inside(lens_of(data).angle(), "null", estimator="pooled")
    data["states"] += 12 * data["directions"]
    result = lens_of(data).angle()
    null = row(result, estimator="pooled", variant="null")
    assert row(result, estimator="pooled").value < null.low - 30


def test_only_states_on_a_sphere_are_thinner_than_the_shells_null():
    data, cv = clusters(0, apart=0), {"estimator": "coefficient of variation"}
    result = lens_of(data).shell()
    assert row(result, **cv).value > 0.6 * row(result, variant="null", **cv).low
    data["states"] /= np.linalg.norm(data["states"], axis=-1, keepdims=True) ** 0.9
    result = lens_of(data).shell()
    assert row(result, **cv).value < 0.2 * row(result, variant="null", **cv).low


def test_only_correlated_coordinates_are_narrower_than_the_dimensions_null():
    data, labels = clusters(0, apart=0), {"bin": "D", "estimator": "participation ratio"}
    assert inside(lens_of(data, anchor="none").dimension(), "null", **labels)
    result = lens_of(clusters(0, apart=3), anchor="none").dimension()
    assert row(result, **labels).value < row(result, variant="null", **labels).low / 2


def test_removing_the_anchor_writes_it_into_d_and_the_control_shows_that():
    data = clusters(0, apart=0)
    data["states"] += 30 * np.random.default_rng(5).standard_normal(96)
    result = lens_of(data).anchor_share()
    assert row(result, bin="D").value > 0.9
    assert row(result, bin="D", variant="no anchor").value < 0.2
