import errno
import os
from dataclasses import fields

import pandas as pd
import pytest
import tiny
import torch
from examples import every_result

import pdsf_lens as pdsf
from pdsf_lens import storage

STEPS = {"max_new_tokens": 6}


def test_every_result_comes_back_whole(lens, tmp_path):
    for name, result in every_result(lens).items():
        loaded = pdsf.Result.load(result.save(tmp_path / name))
        assert type(loaded) is type(result)
        assert loaded.provenance["model"] == "tiny-llama"
        for field in fields(result):
            a, b = getattr(loaded, field.name), getattr(result, field.name)
            if isinstance(a, pd.DataFrame):
                pd.testing.assert_frame_equal(a, b, check_exact=True)
            elif field.name in ("kl", "parts"):
                torch.testing.assert_close(a, b, atol=0, rtol=0, equal_nan=True)
            else:
                assert a == b, (name, field.name)
        assert loaded._repr_html_() == result._repr_html_()


@pytest.mark.parametrize("options", [{}, {"method": "paper", "anchor": "random", "layers": [1, 2]}])
def test_a_saved_lens_measures_with_no_model_and_generates_with_its_own(
    model, prompts, options, tmp_path
):
    lens = pdsf.fit(model, prompts, ranks={"D": 5}, prepend_bos=False, **options)
    lens.fit_dynamic(prompts[:6], layers=1, **STEPS)
    path = lens.save(tmp_path / "new folder" / "lens.pdsf")
    alone, joined = pdsf.Lens.load(path), pdsf.Lens.load(path, tiny.bridge("llama"))
    pd.testing.assert_frame_equal(alone.discrimination().frame, lens.discrimination().frame)
    assert alone.provenance == lens.provenance
    assert alone.provenance["F-dynamic"] == {1: {"prompts": 6, "max_new_tokens": 6}}
    assert torch.equal(alone.basis("F-dynamic", 1), lens.basis("F-dynamic", 1).cpu())
    assert (
        joined.generate(prompts[:3], **STEPS).tokens == lens.generate(prompts[:3], **STEPS).tokens
    )
    assert pdsf.Residuals.load(lens.residuals.save(path)).prompts == prompts


def test_a_lens_refuses_another_model_and_even_a_fine_tuned_one(lens, tmp_path):
    path, tuned = lens.save(tmp_path / "lens"), tiny.bridge("llama")
    with torch.no_grad():
        tuned.blocks[2].mlp.out.weight *= 1.05
    others = {
        "layers and width": tiny.bridge(num_hidden_layers=3),
        "unembedding differs": tiny.bridge(seed=1),
        "activations differ": tuned,
    }
    for reason, other in others.items():
        with pytest.raises(ValueError, match=f"is another model: .*{reason}"):
            pdsf.Lens.load(path, other)


def test_a_lens_on_low_layers_refuses_a_model_that_differs_above_them(model, prompts, tmp_path):
    path, other = pdsf.fit(model, prompts, layers=0).save(tmp_path / "lens"), tiny.bridge("llama")
    with torch.no_grad():
        other.blocks[2].mlp.out.weight *= -5
    with pytest.raises(ValueError, match="its predictions differ"):
        pdsf.Lens.load(path, other)


def test_damaged_foreign_and_newer_files_are_refused(lens, tmp_path, monkeypatch):
    whole = lens.save(tmp_path / "lens").read_bytes()
    for content in (b"", b"plain text", whole[:100], whole[:-1]):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged or not a pdsf_lens file"):
            pdsf.Lens.load(tmp_path / "bad")
    with pytest.raises(ValueError, match=r"holds a Lens. Open it with pdsf_lens\.Lens\.load"):
        pdsf.Result.load(tmp_path / "lens")
    with pytest.raises(ValueError, match="did not save it"):
        pdsf.Lens.load(tiny.save_folder(tmp_path / "model") / "model.safetensors")
    with monkeypatch.context() as later:
        later.setattr(storage, "FORMAT", storage.FORMAT + 1)
        lens.save(tmp_path / "newer")
    with pytest.raises(ValueError, match="Upgrade pdsf_lens"):
        pdsf.Lens.load(tmp_path / "newer")


def test_a_full_disk_leaves_the_earlier_file_whole(lens, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = lens.save(tmp_path / "lens").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*lens"):
        lens.with_anchor("none").save(tmp_path / "lens")
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("lens", before)]
