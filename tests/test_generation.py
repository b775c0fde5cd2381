import pytest
import textbook
import tiny
import torch

import pdsf_lens as pdsf

STEPS = {"max_new_tokens": 10}
UNEVEN = [
    "Go",
    "The tide came in over the flats.",
    "Why?",
    "A rather longer one, " * 9,
    "It rained again.",
]


def identity(parts, step):
    return parts.state


def ids_of(lens, text):
    return lens.inputs(text)["input"][0].tolist()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_generates_as_uncached_transformers_does(family, prompts):
    lens = pdsf.fit(tiny.bridge(family, chat=True), prompts[:24])
    reference = tiny.transformers_model(family)
    vector = lens.residuals.states[1, 0] - lens.residuals.states[1, 1]
    edits = {"added": pdsf.Add(vector), "D": pdsf.Rotate("D")}
    run = lens.generate(UNEVEN, edits, layer=1, **STEPS)
    replayed = lens.divergence(UNEVEN, edits, layers=1, **STEPS).frame
    for i, text in enumerate(UNEVEN):
        for name, edit in (("baseline", None), ("added", lambda h, t: h + vector.cpu())):
            expected = textbook.generate(reference, ids_of(lens, text), 10, edit, 1, stops=(0, 2))
            assert run.tokens[name][i] == expected[0]
    assert run.tokens["added"] != run.tokens["baseline"] != run.tokens["D"]
    assert replayed["first_divergence"].equals(run.frame["first_divergence"])


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_capture_gives_transformers_hidden_states_one_prompt_at_a_time(family):
    lens = pdsf.fit(tiny.bridge(family, chat=True), [*UNEVEN, UNEVEN[0]])
    reference = tiny.transformers_model(family)
    for i, text in enumerate(lens.residuals.prompts):
        output = reference(torch.tensor([ids_of(lens, text)]), output_hidden_states=True)
        expected = torch.stack(output.hidden_states[1:-1])[:, 0, -1]
        torch.testing.assert_close(lens.residuals.states[:-1, i].cpu(), expected, atol=1e-3, rtol=0)
        assert lens.residuals.tokens[i] == output.logits[0, -1].argmax()


def test_a_prompts_result_does_not_depend_on_its_batch(either):
    vectors = torch.randn(len(UNEVEN), tiny.WIDTH, generator=torch.Generator().manual_seed(1))

    def edits(own):
        return {
            "own vector": lambda parts, step: parts.state + own.to(parts.state)[step.prompts],
            "D": pdsf.Rotate("D"),
            "F": pdsf.Rotate("F"),
            "lag": pdsf.Freeze("F", lag=1),
            "all": pdsf.WholePrompt(pdsf.Mix("S")),
        }

    together = either.generate(UNEVEN, edits(vectors), **STEPS)
    for i, text in enumerate(UNEVEN):
        alone = either.generate(text, edits(vectors[i : i + 1]), **STEPS)
        assert {name: rows[i : i + 1] for name, rows in together.tokens.items()} == alone.tokens
    assert together.frame.groupby("condition")["first_divergence"].count().min() > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "hooked"])
def test_an_identity_edit_never_diverges(kind, dtype, prompts):
    if kind == "hooked" and not tiny.HAS_HOOKED:
        pytest.skip("TransformerLens 4 has no HookedTransformer")
    model = tiny.hooked(dtype=dtype) if kind == "hooked" else tiny.bridge(kind, dtype=dtype)
    lens = pdsf.fit(model.to(dtype) if kind == "hooked" else model, prompts)
    edits = {"same": identity, "lag 0": pdsf.Freeze("F", lag=0), "D": pdsf.Rotate("D")}
    run = lens.generate(prompts, edits, max_new_tokens=24)
    assert run.tokens["same"] == run.tokens["lag 0"] == run.tokens["baseline"] != run.tokens["D"]
    frame = lens.divergence(prompts, edits, layers=[0, 2], max_new_tokens=24).frame
    changed = frame.groupby("condition")["first_divergence"].count()
    assert changed["same"] == changed["lag 0"] == 0 < changed["D"]
    assert lens.decompose().D.dtype == torch.float32


def test_an_edit_that_works_in_place_still_acts(lens, prompts):
    edits = {"copy": pdsf.Scale("D", 0), "in place": lambda parts, _: parts.state.sub_(parts.D)}
    run = lens.generate(prompts[:6], edits, **STEPS)
    assert run.tokens["in place"] == run.tokens["copy"] != run.tokens["baseline"]


@pytest.fixture(scope="module")
def stopping(prompts):
    """A lens whose model has many stop tokens, so that rows finish at all times."""
    model = tiny.bridge("llama")
    model.original_model.generation_config.eos_token_id = list(range(100, 180))
    return pdsf.fit(model, prompts)


def test_rows_end_at_any_stop_token_and_then_reach_no_edit(stopping, prompts):
    seen = []

    def watch(parts, step):
        seen.extend((prompt, step.index) for prompt in step.prompts.tolist())
        return parts.state - parts.S

    run = stopping.generate(prompts, {"watched": watch, "lag": pdsf.Freeze("F", 1)}, **STEPS)
    rows, stops = run.tokens["watched"], {0, *range(100, 180)}
    assert len({len(row) for row in rows}) > 5
    assert all(stops.isdisjoint(row[:-1]) and (len(row) == 10 or row[-1] in stops) for row in rows)
    if tiny.DEVICE == "cpu":
        assert sorted(seen) == [(i, t) for i, row in enumerate(rows) for t in range(len(row))]
    for i in (3, 30):
        alone = stopping.generate(prompts[i], pdsf.Freeze("F", 1), **STEPS)
        assert [*alone.tokens.values()][1] == [run.tokens["lag"][i]]
    replayed = stopping.divergence(prompts, {"lag": pdsf.Freeze("F", 1)}, layers=0.7, **STEPS).frame
    columns = ["first_divergence", "steps_observed"]
    assert replayed[columns].equals(run.frame[columns][48:].reset_index(drop=True))


def test_finished_rows_enter_no_statistic_and_no_basis(stopping, prompts):
    lengths = [len(row) for row in stopping.generate(prompts, {}, **STEPS).tokens["baseline"]]
    tracking = stopping.track(prompts, layer=2, **STEPS)
    assert tracking.frame.query("bin == 'F'").groupby("prompt").size().tolist() == lengths
    assert tracking.decay["static_share"].isna().tolist() == [n < 4 for n in lengths]
    f = tracking.parts["F"].double()
    covariance = sum(f[i, :n].T.cov() for i, n in enumerate(lengths) if n > 1)
    variances, axes = torch.linalg.eigh(covariance)
    stopping.fit_dynamic(layers=2, **STEPS)
    basis = stopping.basis("F-dynamic", 2).double().cpu()
    assert basis.shape[1] == round(float(variances.sum() ** 2 / variances.square().sum()))
    assert (basis * axes.flip(-1)[:, : basis.shape[1]]).sum(0).abs().min() > 0.999


def test_a_frozen_part_is_constant_when_read_back_from_the_model(either, prompts):
    above = []
    with (
        either.hooks(pdsf.Freeze("F"), prompts[:3], layer=1) as inputs,
        either.model.hooks([("blocks.2.hook_resid_pre", lambda x, hook: above.append(x[:, -1]))]),
    ):
        either.model.generate(**inputs, do_sample=False, verbose=False, **STEPS)
    parts = either.split(torch.stack(above, dim=1), 1, either.residuals.tokens[:3])
    assert (parts.F - parts.F[:, :1]).abs().max() < 1e-3 < (parts.D - parts.D[:, :1]).abs().max()


def test_the_push_is_the_relative_size_of_the_change(lens, prompts):
    run = lens.generate(prompts, {"no S": pdsf.AtSteps(pdsf.Scale("S", 0), 0)}, layer=2, **STEPS)
    parts = lens.decompose()
    expected = (parts.S.norm(dim=-1) / parts.state.norm(dim=-1))[2].tolist()
    assert run.frame["push"].tolist() == pytest.approx(expected, rel=1e-3)
    assert run.pushes["no S"][0][:2] == pytest.approx([expected[0], 0], rel=1e-3)


def test_whole_prompt_and_several_layers_equal_plain_hooks(either):
    vector = 2 * torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(1)).to(tiny.DEVICE)
    run = either.generate(
        UNEVEN, {"x": pdsf.WholePrompt(pdsf.Add(vector), bos=True)}, layer=[0, 2], **STEPS
    )
    hooks = [(f"blocks.{i}.hook_resid_post", lambda resid, hook: resid + vector) for i in (0, 2)]
    for text, expected in zip(UNEVEN, run.tokens["x"], strict=True):
        tokens = either.inputs(text)["input"]
        for token in expected:
            assert either.model.run_with_hooks(tokens, fwd_hooks=hooks)[0, -1].argmax() == token
            tokens = torch.cat([tokens, tokens.new_tensor([[token]])], dim=1)
    assert set(run.frame["layer"]) == {"0+2"}


def test_a_following_anchor_is_the_clean_prediction_after_the_same_tokens(lens):
    directions = []

    def watch(parts, step):
        directions.append(parts.from_coordinates(parts.state.new_ones(1, 1), "P")[0])
        return parts.state - parts.D

    made = lens.generate(UNEVEN[1], {"x": watch}, anchor="follow", **STEPS).tokens["x"][0]
    ids = ids_of(lens, UNEVEN[1])
    clean = lens.model(torch.tensor([ids + made[:-1]], device=tiny.DEVICE))[
        0, len(ids) - 1 :
    ].argmax(-1)
    directions = torch.stack(directions)
    torch.testing.assert_close(lens.split(directions, 0, clean).P, directions)
    assert clean.tolist() != made


def test_sampling_is_seeded_and_shares_its_draws_between_conditions(lens, prompts):
    def sample(texts, seed):
        nudge = pdsf.Dose(pdsf.Rotate("D"), 1e-5)
        return lens.generate(texts, {"nudged": nudge}, temperature=1.0, seed=seed, **STEPS).tokens

    first = sample(prompts[:6], 1)
    assert first["nudged"] == first["baseline"] != sample(prompts[:6], 2)["baseline"]
    assert sample(prompts[4], 1)["baseline"] == first["baseline"][4:5]


@pytest.mark.ties
def test_defaults_are_the_papers_rotations_with_matched_controls(lens, prompts):
    pushes = lens.generate(prompts, max_new_tokens=1).summary().set_index("condition")["push"]
    assert [*pushes.index] == [
        "D",
        "S",
        "F-topK",
        "random",
        "S matched to D",
        "random matched to D",
    ]
    assert pushes["random matched to D"] == pytest.approx(pushes["D"], rel=1e-4)
    with pytest.warns(UserWarning, match="Left out S, F-topK"):
        run = pdsf.fit(lens.model, prompts[:3]).generate("Hello", **STEPS)
    assert [*run.tokens] == ["baseline", "D", "random", "random matched to D"]
