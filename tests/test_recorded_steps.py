"""The recorded decode step gives the plain path's tokens.

Without a GPU, a tape of operators stands in for a CUDA graph. Like one, it replays no Python,
writes to the same memory each time, and refuses whatever would make the host wait.
"""

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pdsf_lens as pdsf
from pdsf_lens.models.engine import decode
from pdsf_lens.models.fast import cuda_graphs as graphs

STEPS = {"max_new_tokens": 10}
EDITS = {"D": pdsf.Dose(pdsf.Rotate("D"), 0.1), "lag": pdsf.Freeze("S", lag=1)}
WAITS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "lift_fresh"}


class Tape(TorchDispatchMode):
    def __init__(self, segment, device=None):
        super().__init__()
        self.calls = []
        segment()
        with self:
            self.output = segment()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in WAITS:
            raise RuntimeError(f"{operator} is not permitted when stream is capturing")
        made = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, made))
        return made

    def __call__(self):
        for operator, args, kwargs, made in self.calls:
            for old, new in zip(*map(tree_leaves, (made, operator(*args, **kwargs))), strict=True):
                old.copy_(new)
        return self.output


@pytest.fixture
def rows(monkeypatch):
    """Records steps on any device, and lists how many rows each recording had."""
    sizes, record = [], graphs.RECORDERS.get(tiny.DEVICE, Tape)

    def noted(segment, device):
        sizes.append(len(segment()))
        return record(segment, device)

    monkeypatch.setitem(graphs.RECORDERS, tiny.DEVICE, noted)
    return sizes


def assert_as_plain(lens, texts, edits=EDITS, **options):
    options = STEPS | {"layer": 1} | options
    found = lens.generate(texts, edits, **options).tokens
    with pdsf.fast_paths(False):
        assert found == lens.generate(texts, edits, **options).tokens
    return found


WIDE = {"sliding_window": tiny.CONTEXT}
ROTARY = {"positional_embedding_type": "rotary", "rotary_dim": 12, "n_key_value_heads": 2}
RECORDED = {
    **{
        family: (family, {})
        for family in ("llama", "qwen2", "qwen3", "gpt2", "gpt_neox", "granite")
    },
    "phi3": ("phi3", tiny.GROUPED),
    "gemma2": ("gemma2", WIDE),
    "mistral": ("mistral", WIDE),
    "hooked": (None, {}),
    "hooked rotary": (None, ROTARY),
    "hooked llama": (None, ROTARY | {"gated_mlp": True, "normalization_type": "RMS"}),
    "hooked shortformer": (None, {"positional_embedding_type": "shortformer"}),
}
NOT_RECORDED = {
    "experts": ("mixtral", {}),
    "ALiBi": ("bloom", {}),
    "a short window": ("gemma2", {}),
    "hooked ALiBi": (None, {"positional_embedding_type": "alibi"}),
}


@pytest.mark.filterwarnings("error::pdsf_lens.LensWarning")
@pytest.mark.parametrize("name", RECORDED | NOT_RECORDED)
def test_each_family_is_recorded_or_ruled_out_beforehand(name, prompts, rows):
    family, settings = (RECORDED | NOT_RECORDED)[name]
    if family is None and not tiny.HAS_HOOKED:
        pytest.skip("TransformerLens 4 has no HookedTransformer")
    model = tiny.bridge(family, **settings) if family else tiny.hooked(**settings)
    assert_as_plain(pdsf.fit(model, prompts), prompts[1::12])
    assert rows == [12, 12] * (name in RECORDED)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (1, {"max_new_tokens": 8}),
        (30, {"layer": [0, 2]}),
        (3, {"layer": -1, "temperature": 1.0}),
        (3, {"anchor": "follow"}),
        (3, {"edits": {"all": pdsf.WholePrompt(pdsf.Rotate("S"))}}),
    ],
    ids=str,
)
def test_every_shape_of_call_is_recorded(either, prompts, rows, count, options):
    assert_as_plain(either, prompts[:count], **options)
    assert rows


def test_a_step_that_fills_its_cache_to_the_last_column(lens, rows):
    known = lens.inputs("The old door")["input"].shape[1] - 1
    assert_as_plain(lens, "The old door", max_new_tokens=16 - known)
    assert rows


def test_a_step_is_recorded_again_without_the_finished_rows(lens, prompts, rows, monkeypatch):
    made = lens.generate(prompts[:6], {}, max_new_tokens=3).tokens["baseline"]
    stops = [ids[2] for ids in made[:5]]
    monkeypatch.setattr(lens.model.original_model.generation_config, "eos_token_id", stops)
    monkeypatch.setattr(decode, "CHECK_EVERY", dict.fromkeys(decode.CHECK_EVERY, 4))
    monkeypatch.setattr(graphs, "BUSY_ROWS", 8)
    assert_as_plain(lens, prompts[:6], max_new_tokens=16)
    assert rows[0] == 18 and rows[-1] <= 9


def test_decoding_carries_on_when_recording_fails(prompts, monkeypatch):
    lens, attempts = pdsf.fit(tiny.bridge(), prompts), []

    def refuse(segment, device):
        attempts.append(segment())
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setitem(graphs.RECORDERS, tiny.DEVICE, refuse)
    with pytest.warns(pdsf.LensWarning, match="cannot be recorded.*not permitted"):
        assert_as_plain(lens, prompts[:3])
    assert_as_plain(lens, prompts[:3])
    assert len(attempts) == 1


def test_a_recording_that_runs_out_of_memory_is_tried_with_fewer_rows(lens, prompts, monkeypatch):
    sizes = []

    def cramped(segment, device):
        sizes.append(len(segment()))
        if sizes[-1] > 6:
            raise torch.OutOfMemoryError
        return segment

    monkeypatch.setitem(graphs.RECORDERS, tiny.DEVICE, cramped)
    assert_as_plain(lens, prompts[:4])
    assert sizes[:2] == [12, 6]
