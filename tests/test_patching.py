"""Patches, prompt positions, metrics and scores, against plain hooks and Transformers."""

import numpy as np
import pytest
import textbook
import tiny
import torch

import pdsf_lens as pdsf

FOUR = "PDSF"


def ids_of(lens, text):
    return lens.inputs(text)["input"]


def alike(lens, texts):
    """For each text, another with as many tokens."""
    donors = [text.replace("the", "a", 1) for text in texts]
    assert [ids_of(lens, d).shape for d in donors] == [ids_of(lens, t).shape for t in texts]
    return donors


TEXTS = ["So the cat and the door", "She walked to the old", "It was the last of the day and the"]


def gap(logits, prompts):
    rows = torch.arange(len(logits))
    return logits[rows, 100 + prompts] - logits[:, 7]


@torch.no_grad()
def hooked_logits(lens, text, layer, write):
    def hook(resid, hook):
        resid = resid.clone()
        write(resid[0])
        return resid

    hooks = [(f"blocks.{layer}.hook_resid_post", hook)]
    return lens.model.run_with_hooks(ids_of(lens, text), fwd_hooks=hooks)[0]


@torch.no_grad()
def states_of(lens, text, layer):
    logits, cache = lens.model.run_with_cache(ids_of(lens, text))
    return cache[f"blocks.{layer}.hook_resid_post"][0], logits[0].argmax(dim=-1)


@pytest.mark.parametrize("fast", [True, False])
def test_a_map_of_patches_equals_plain_hooks_cell_by_cell(either, fast):
    donors, edits = alike(either, TEXTS), {}
    patches = {bin: pdsf.Patch(bin, donors) for bin in FOUR}
    patches |= {"all four": pdsf.Chain(*patches.values()), "state": pdsf.Patch(None, donors)}
    for name, patch in patches.items():
        edits |= {f"{name} {at}": pdsf.AtPositions(patch, at) for at in (-4, -1)}
    with pdsf.fast_paths(fast):
        frame = either.effects(TEXTS, edits, metric=gap, layers=[0, 2]).frame
    assert (
        len(frame) == 3 * 12 * 2 and (frame["metric"] - frame["baseline_metric"]).abs().max() > 0.1
    )
    for (prompt, layer), rows in frame.groupby(["prompt", "layer"]):
        own, predicted = states_of(either, TEXTS[prompt], layer)
        change = states_of(either, donors[prompt], layer)[0] - own
        parts = either.split(change, layer, predicted)
        for row in rows.itertuples():
            name, at = row.condition.rpartition(" ")[0], row.position
            added = parts[name] if name in FOUR else change
            logits = hooked_logits(either, TEXTS[prompt], layer, lambda r: r[at].add_(added[at]))  # noqa: B023
            assert row.metric == pytest.approx(
                float(logits[-1, 100 + prompt] - logits[-1, 7]), abs=2e-3
            )


def test_the_papers_four_patches_add_up_to_the_donor(model, prompts):
    lens, donors = pdsf.fit(model, prompts, method="paper"), TEXTS[::-1]
    edits = {bin: pdsf.Patch(bin, donors) for bin in FOUR}
    run = lens.generate(TEXTS, edits, layer=1, max_new_tokens=1, record=True)
    own = run.before["baseline"]["state"]
    total = own + sum(run.after[bin]["state"] - own for bin in FOUR)
    torch.testing.assert_close(
        total[:, :, 0], lens.decompose(donors, layers=1).state.cpu(), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_patching_a_prompt_with_itself_changes_nothing(either, temperature):
    same = pdsf.Patch("F", TEXTS)
    edits = {
        "steps": same,
        "prompt": pdsf.WholePrompt(same),
        "some": pdsf.AtPositions(same, [1, -2]),
    }
    options = {"max_new_tokens": 6, "temperature": temperature}
    for result in (
        either.generate(TEXTS, edits, layer=[0, 2], **options),
        either.divergence(TEXTS, edits, layers=[1], seeds=2, **options),
    ):
        assert (result.frame["push"] == 0).all() and result.frame["first_divergence"].isna().all()
    scores = either.score(TEXTS, " and then it", edits, layer=1).frame
    assert (scores["log_prob"] == scores["baseline_log_prob"]).all()


def test_in_generation_a_patch_follows_the_donors_own_run(either):
    donors, steps = TEXTS[::-1], {"max_new_tokens": 12}
    patch, theirs = (
        pdsf.Patch(None, donors),
        either.generate(donors, {}, **steps).tokens["baseline"],
    )
    assert either.generate(TEXTS, {"x": patch}, layer=-1, **steps).tokens["x"] == theirs
    with either.hooks(patch, TEXTS, layer=-1) as inputs:
        made = either.model.generate(**inputs, **steps, do_sample=False, verbose=False)
    for row, expected in zip(made[:, inputs["input"].shape[1] :].tolist(), theirs, strict=True):
        assert row[: len(expected)] == expected
    scores = either.score(TEXTS, " and then it", patch, layer=-1).frame
    expected = either.score(donors, " and then it", {}).frame["log_prob"]
    np.testing.assert_allclose(scores["log_prob"], expected, atol=1e-3)


def test_a_patch_ends_with_its_donors_run(lens, monkeypatch):
    steps = {"max_new_tokens": 5}
    made = lens.generate(TEXTS[2], {}, **steps).tokens["baseline"][0]
    monkeypatch.setattr(lens.model.original_model.generation_config, "eos_token_id", made[1])
    run = lens.generate(TEXTS[1], {"x": pdsf.Patch("D", TEXTS[2])}, layer=0, **steps)
    assert [push > 0 for push in run.pushes["x"][0]] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("options", "first"), [({}, 1), ({"bos": True}, 0), ({"anchor": "last"}, 1)], ids=str
)
def test_each_position_has_its_own_anchor_and_bos_is_left_alone(model, prompts, options, first):
    lens = pdsf.fit(model, prompts, prepend_bos=True)
    edit = pdsf.WholePrompt(pdsf.Scale("P", 0), **options)
    with torch.no_grad():
        found = model.run_with_hooks(
            **lens.inputs(TEXTS), fwd_hooks=lens.fwd_hooks(edit, TEXTS, layer=2)
        )
    metric = lens.effects(TEXTS, edit, layer=2, metric=lambda logits, _: logits[:, 9]).frame[
        "metric"
    ]
    for prompt, text in enumerate(TEXTS):
        states, predicted = states_of(lens, text, 2)
        along = lens.split(states, 2, predicted[-1] if "anchor" in options else predicted).P
        expected = hooked_logits(lens, text, 2, lambda r: r[first:].sub_(along[first:]))  # noqa: B023
        torch.testing.assert_close(found[prompt, -len(states) :], expected, atol=2e-3, rtol=0)
        assert metric[prompt] == pytest.approx(float(expected[-1, 9]), abs=2e-3)


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        (2, lambda n, p: [2]),
        ([0, -1], lambda n, p: [0, n - 1]),
        (slice(None, -1), lambda n, p: range(1, n - 1)),
        (slice(0, 3), lambda n, p: range(3)),
        ([[1], [], [-2, 3]], lambda n, p: [[1], [], [3, n - 2]][p]),
        (np.array([[1], [2], [3]]), lambda n, p: [p + 1]),
    ],
)
def test_an_edit_acts_at_the_given_positions_only(model, prompts, positions, expected):
    lens, seen = pdsf.fit(model, prompts, prepend_bos=True), []

    def watch(parts, step):
        seen.extend(
            zip(*(t.tolist() for t in (step.prompts, step.position, step.token)), strict=True)
        )
        return parts.state

    lens.generate(TEXTS, pdsf.AtPositions(watch, positions), layer=1, max_new_tokens=3)
    ids = [ids_of(lens, text)[0].tolist() for text in TEXTS]
    assert sorted(seen) == [
        (p, i, row[i]) for p, row in enumerate(ids) for i in expected(len(row), p)
    ]


def test_a_step_knows_its_position_and_token_in_every_call(either):
    seen, steps = set(), {"max_new_tokens": 4}

    def watch(parts, step):
        seen.update(
            zip(*(t.tolist() for t in (step.prompts, step.position, step.token)), strict=True)
        )
        return parts.state

    def own_generate():
        with either.hooks(watch, TEXTS) as inputs:
            either.model.generate(**inputs, **steps, do_sample=False, verbose=False)

    made = either.generate(TEXTS, {}, **steps).tokens["baseline"]
    rows = [
        ids_of(either, text)[0].tolist() + new[:3] for text, new in zip(TEXTS, made, strict=True)
    ]
    expected = {(p, i, row[i]) for p, row in enumerate(rows) for i in range(len(row) - 4, len(row))}
    for call in (
        lambda: either.generate(TEXTS, watch, **steps),
        lambda: either.divergence(TEXTS, watch, layers=1, **steps),
        lambda: either.score(TEXTS, made, watch),
        own_generate,
    ):
        seen.clear()
        call()
        assert seen == expected


def test_scaling_about_the_mean_is_mean_ablation(lens):
    run = lens.generate(
        TEXTS, {"x": pdsf.Scale("F", 0, about="mean")}, layer=1, max_new_tokens=1, record=True
    )
    predicted = torch.tensor([ids[0] for ids in run.tokens["baseline"]])
    mean = lens.split(lens.residuals.states[1].mean(dim=0).expand(3, -1), 1, predicted).F
    torch.testing.assert_close(run.after["x"]["F"][0, :, 0], mean.cpu(), atol=1e-3, rtol=0)
    torch.testing.assert_close(run.after["x"]["D"], run.before["x"]["D"], atol=1e-3, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_scores_equal_transformers_and_under_freeze_a_loop(family, prompts):
    lens, plain = pdsf.fit(tiny.bridge(family), prompts), tiny.transformers_model(family)
    continuations = [" and", " house by the sea" * 2, " of a kind"]
    scores = lens.score(TEXTS, continuations, pdsf.Freeze("F"), layer=1)
    for row, new in zip(scores.frame.itertuples(), scores.continuations, strict=True):
        ids = ids_of(lens, TEXTS[row.prompt])[0].tolist()
        assert lens.model.tokenizer.decode(new) == continuations[row.prompt]
        tokens = torch.tensor([ids + new])
        labels = torch.tensor([[-100] * len(ids) + new])
        loss = float(plain(tokens, labels=labels).loss)
        assert (row.tokens, row.baseline_log_prob) == (
            len(new),
            pytest.approx(-loss * len(new), rel=1e-4),
        )
        assert row.baseline_perplexity == pytest.approx(np.exp(loss), rel=1e-3)
        logits, states = textbook.forward(plain, ids)
        anchor, total = int(logits.argmax()), 0
        first = lens.split(states[1], 1, anchor).F

        def freeze(state, step, anchor=anchor, first=first):
            return state - lens.split(state, 1, anchor).F + first

        for step, token in enumerate(new):
            logits = textbook.forward(plain, ids + new[:step], freeze, 1, len(ids) - 1)[0]
            total += float(logits.log_softmax(dim=-1)[token])
        assert row.log_prob == pytest.approx(total, rel=1e-4)
        assert (abs(row.log_prob - row.baseline_log_prob) > 0.01) == (len(new) > 1)


def test_scores_fill_the_context_however_it_is_shared_out(prompts):
    lens = pdsf.fit(tiny.bridge("gpt2"), prompts)
    texts, given = [" the" * 250, " the" * 130], [[5] * 3, [5] * 120]
    together = lens.score(texts, given, {}).frame["log_prob"]
    apart = [
        lens.score(t, [g], {}).frame["log_prob"].item() for t, g in zip(texts, given, strict=True)
    ]
    np.testing.assert_allclose(together, apart, rtol=1e-4)


def test_layers_in_turn_equal_separate_calls(either):
    edits, steps = {"D": pdsf.Rotate("D"), "F": pdsf.Freeze("F")}, {"max_new_tokens": 5}
    run = either.generate(TEXTS, edits, layers=[0, [1, 2]], **steps)
    scores = either.score(TEXTS, " and then", edits, layers=[0, [1, 2]]).frame
    for layer, label in ((0, "0"), ([1, 2], "1+2")):
        alone = either.generate(TEXTS, edits, layer=layer, **steps)
        assert all(run.tokens[f"{name}, layer {label}"] == alone.tokens[name] for name in edits)
        expected = either.score(TEXTS, " and then", edits, layer=layer).frame[["log_prob", "push"]]
        np.testing.assert_allclose(
            scores[scores["layer"] == label][list(expected)], expected, rtol=1e-4
        )


def test_a_record_has_the_parts_that_the_edit_saw_and_left(either):
    seen = {}

    def halve(parts, step):
        seen.update(
            {(p, step.index): d for p, d in zip(step.prompts.tolist(), parts.D, strict=True)}
        )
        return parts.state - parts.D / 2

    options = {"layer": 1, "max_new_tokens": 4, "anchor": "follow", "temperature": 1}
    run = either.generate(TEXTS, {"x": halve}, record=True, **options)
    for (prompt, step), part in seen.items():
        torch.testing.assert_close(
            run.before["x"]["D"][0, prompt, step], part.cpu(), atol=1e-4, rtol=0
        )
    torch.testing.assert_close(
        run.after["x"]["D"], run.before["x"]["D"] / 2, atol=1e-3, rtol=0, equal_nan=True
    )
    means = run.recorded().query("condition == 'x'").groupby("bin")[["change", "before"]].mean()
    assert means.loc["D", "change"] == pytest.approx(means.loc["D", "before"] / 2, rel=1e-3)
    assert means.loc["S", "change"] < 1e-5
    tracked = either.track(TEXTS, halve, **options).parts["D"]
    torch.testing.assert_close(tracked, run.after["x"]["D"][0], atol=1e-4, rtol=0, equal_nan=True)


def test_add_takes_arrays_and_a_vector_for_each_layer(lens):
    vectors = np.random.default_rng(0).normal(size=(2, tiny.WIDTH))
    edit = pdsf.Add({0: vectors[0], -1: vectors[1].tolist()})
    run = lens.generate(TEXTS, {"x": edit}, layer=[0, -1], max_new_tokens=1, record=True)
    added = (run.after["x"]["state"] - run.before["x"]["state"])[:, 0, 0]
    np.testing.assert_allclose(added, vectors, atol=1e-4)
