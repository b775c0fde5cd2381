"""Loading what users have: quantised and adapted models, gated and multimodal ones."""

import os
import subprocess
from pathlib import Path

import huggingface_hub
import pandas as pd
import peft
import pytest
import textbook
import tiny
import torch
import transformers
from test_families import HEADS, LINEAR, assert_right
from torch.testing import assert_close

import pdsf_lens as pdsf
from pdsf_lens import cli
from pdsf_lens.claims.experiments import EXPERIMENTS
from pdsf_lens.models.twin import blueprint

STEPS = {"max_new_tokens": 6}
SHELL = ["--prompts", "narrative", "--skip", ",".join(set(EXPERIMENTS) - {"shell"})]
EIGHT_BITS = transformers.BitsAndBytesConfig(load_in_8bit=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_folder(tmp_path_factory.mktemp("model"))


def adapted(model, targets=("v_proj", "down_proj", "lm_head"), seed=1):
    torch.manual_seed(seed)
    lora = peft.LoraConfig(target_modules=list(targets), init_lora_weights=False, lora_alpha=32)
    return peft.get_peft_model(model, lora).eval()


@pytest.fixture(scope="module")
def adapter(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("adapter")
    adapted(transformers.AutoModelForCausalLM.from_pretrained(folder)).save_pretrained(path)
    return path


def in_four_bits(folder):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


@pytest.mark.parametrize("named_alone", [False, True])
def test_an_adapter_counts_in_states_and_in_p(folder, adapter, prompts, named_alone):
    model = pdsf.load(adapter) if named_alone else pdsf.load(folder, adapter=adapter)
    assert_right(model, adapted(tiny.transformers_model()).get_base_model(), prompts)
    assert pdsf.fit(model, prompts).provenance["adapter"] == str(adapter)


def test_lora_that_is_not_merged_counts_too(folder, prompts):
    model = pdsf.load(folder, hf_model=adapted(tiny.transformers_model()).get_base_model())
    assert_right(model, reference := adapted(tiny.transformers_model()).get_base_model(), prompts)
    merged = pdsf.load(folder, hf_model=adapted(tiny.transformers_model()).merge_and_unload())
    ours, expected = (pdsf.fit(each, prompts).readout("Hello").frame for each in (model, merged))
    pd.testing.assert_frame_equal(ours, expected, rtol=1e-3)
    assert isinstance(reference.lm_head, peft.tuners.lora.Linear)


def test_a_bridge_that_drops_an_adapter_on_joint_weights_is_refused(tmp_path, prompts):
    inner = adapted(tiny.transformers_model("gpt_neox"), ["query_key_value"]).get_base_model()
    with pytest.raises(pdsf.Refusal, match="from those of Transformers"):
        pdsf.fit(pdsf.load(tiny.save_folder(tmp_path, "gpt_neox"), hf_model=inner), prompts)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose width the 4-bit kernels take, and an adapter for it."""
    folder = tiny.save_folder(tmp_path_factory.mktemp("wide"), hidden_size=128)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    adapted(model).save_pretrained(adapter := tmp_path_factory.mktemp("wide-adapter"))
    return folder, adapter


@pytest.mark.filterwarnings("error::pdsf_lens.LensWarning")
@pytest.mark.parametrize("with_adapter", [False, True])
@torch.no_grad()  # with gradients, bitsandbytes takes another kernel
def test_four_bits_give_what_transformers_gives(wide, prompts, with_adapter):
    (folder, adapter), reference = wide, in_four_bits(wide[0])
    model = pdsf.load(folder, quantization_config="4bit", adapter=adapter if with_adapter else None)
    if with_adapter:
        reference = peft.PeftModel.from_pretrained(reference, adapter).get_base_model()
    unquantised = transformers.AutoModelForCausalLM.from_pretrained(folder)
    lens = pdsf.fit(model, prompts)
    assert lens.provenance["quantization"] == "bitsandbytes, 4 bits, nf4"
    run = lens.generate(prompts[:8], pdsf.Stretch(2), layer=1, max_new_tokens=2)
    for row, text in enumerate(prompts[:8]):
        ids = lens.inputs(text)["input"][0].tolist()
        states, whole = (textbook.forward(each, ids)[1] for each in (reference, unquantised))
        error = (lens.residuals.states[:, row] - states).norm()  # the kernel rounds to bfloat16
        assert error < 0.03 * states.norm() < 0.1 * (whole - states).norm()
        made = run.tokens["Stretch(2)"][row]
        logits, _ = textbook.forward(
            reference, ids + made[:-1], lambda h, _: 3 * h, 1, len(ids) - 1
        )
        assert logits.max() - logits[made[-1]] < 0.1 * logits.std()


def test_four_bits_of_joint_attention_weights_are_refused_by_name(tmp_path):
    with pytest.raises(pdsf.Refusal, match=r"quantised.*bfloat16"):
        pdsf.load(tiny.save_folder(tmp_path, "gpt_neox"), quantization_config="4bit")


def test_eight_bits_are_refused_for_depending_on_the_batch(folder):
    with pytest.raises(pdsf.Refusal, match="over the whole batch"):
        pdsf.load(folder, quantization_config=EIGHT_BITS)
    own = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=EIGHT_BITS)
    with pytest.raises(pdsf.Refusal, match="over the whole batch"):
        pdsf.load(folder, hf_model=own)


def test_a_study_keeps_adapters_and_quantisation_apart_and_never_saves_the_token(wide, tmp_path):
    folder, adapter = wide
    variants = [[], ["--quantization-config", "4bit"], ["--adapter", str(adapter)]]
    access = ["--token", "hf_secret", "--local-files-only", "--trust-remote-code"]
    for options in variants:
        assert cli.main(["study", str(folder), *SHELL, *options, *access, "-o", str(tmp_path)]) == 0
    assert cli.main(["study", str(adapter), *SHELL, "--plain", "-o", str(tmp_path)]) == 0
    results = [pdsf.Result.load(path) for path in tmp_path.glob("runs/*/*/shell.pdsf")]
    assert len({round(result.frame["value"].sum(), 1) for result in results}) == 3
    assert sorted(result.provenance["path"] for result in results) == ["fast"] * 3 + ["plain"]
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"hf_secret" in p.read_bytes()]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A model that is in the Hub's cache as someone/model, at the commit abc."""
    repository = tmp_path / "models--someone--model"
    tiny.save_folder(repository / "snapshots" / "abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    requests = []

    def no_network(client, request, **options):
        requests.append(request)
        raise huggingface_hub.errors.OfflineModeIsEnabled

    monkeypatch.setattr(type(huggingface_hub.get_session()), "_send_single_request", no_network)
    return requests


def test_local_files_only_sends_nothing_and_a_token_goes_with_every_request(cached):
    before = os.environ.get("HF_TOKEN")
    pdsf.load("someone/model", local_files_only=True)
    assert cached == []
    pdsf.load("someone/model", token="hf_secret")
    assert {request.headers["authorization"] for request in cached} == {"Bearer hf_secret"}
    assert os.environ.get("HF_TOKEN") == before


def test_a_revision_is_given_only_for_the_weights_that_it_holds(cached, prompts):
    def revision(model):
        return pdsf.fit(model, prompts[:3]).provenance["revision"]

    model = pdsf.load("someone/model", local_files_only=True)
    assert revision(model) == revision(model.to(torch.bfloat16)) == "abc"
    model.blocks[0].mlp.W_out.data *= 2
    tuned = pdsf.load("someone/model", hf_model=tiny.transformers_model(), local_files_only=True)
    assert revision(model) is revision(tuned) is None


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_model_loads_with_nothing_installed(family, tmp_path, prompts, monkeypatch):
    commands = []
    monkeypatch.setattr(subprocess, "check_call", lambda command, **_: commands.append(command))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
    vision = sizes | {"num_attention_heads": 2, "num_heads": 2, "image_size": 16, "patch_size": 8}
    text = tiny.SIZES | HEADS | (LINEAR if family == "qwen3_5" else {})
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    reference = transformers.AutoModelForImageTextToText.from_config(config).eval()
    reference.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    lens = pdsf.fit(pdsf.load(tmp_path), prompts)
    assert pdsf.fit(blueprint(lens.model)(0), prompts).layers == lens.layers
    assert commands == []
    ids = lens.inputs(prompts[0])["input"].cpu()
    expected = reference(ids, output_hidden_states=True).hidden_states[2][0, -1]
    assert_close(lens.residuals.states[1, 0].cpu(), expected, atol=1e-3, rtol=1e-3)
    made = lens.generate(prompts[0], {}, **STEPS).tokens["baseline"][0]
    logits = reference(torch.cat([ids, torch.tensor([made[:-1]], dtype=torch.long)], 1)).logits
    assert logits[0, -len(made) :].argmax(-1).tolist() == made


def test_code_that_comes_with_a_model_runs_only_if_trusted(tmp_path, prompts, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    reference = tiny.transformers_model()
    reference.config.auto_map = {"AutoModelForCausalLM": "mine.Mine"}
    reference.save_pretrained(folder := tmp_path / "model")
    tiny.tokenizer().save_pretrained(folder)
    code = "from transformers import LlamaForCausalLM\nclass Mine(LlamaForCausalLM):\n    pass\n"
    Path(folder, "mine.py").write_text(code)
    assert type(pdsf.load(folder).original_model).__name__ == "LlamaForCausalLM"
    trusted = pdsf.load(folder, trust_remote_code=True)
    assert type(trusted.original_model).__name__ == "Mine"
    assert_right(trusted, reference, prompts)


@pytest.mark.parametrize("how", ["saved", "removed"])
def test_a_tokenizer_may_have_no_bos(how, tmp_path, prompts):
    tiny.transformers_model().save_pretrained(tmp_path)
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = tokenizer.init_kwargs["bos_token"] = None
    del tokenizer.init_kwargs["add_bos_token"]
    tokenizer.save_pretrained(tmp_path)
    model = pdsf.load(tmp_path)
    if how == "removed":
        model.tokenizer.bos_token = None
        with pytest.raises(pdsf.Refusal, match="has no BOS token"):
            pdsf.fit(model, prompts, prepend_bos=True)
    assert_right(model, tiny.transformers_model(), prompts)
