"""The recorded decode step gives the plain path's tokens.

Without a GPU, the CPU's tape stands in for a CUDA graph at every size. Like one, it replays no
Python and writes to the same memory each time, and it must meet nothing that makes the host wait.
"""

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pdsf_lens as pdsf
from pdsf_lens.models.bridged import Bridged
from pdsf_lens.models.engine import decode
from pdsf_lens.models.fast import choice
from pdsf_lens.models.fast import recorded_steps as steps
from pdsf_lens.models.fast.tape import Tape

STEPS = {"max_new_tokens": 10}
EDITS = {"D": pdsf.Dose(pdsf.Rotate("D"), 0.1), "lag": pdsf.Freeze("S", lag=1)}


class NothingSent(TorchDispatchMode):
    """A CUDA graph cannot make a tensor from the host's numbers."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten.lift_fresh.default
        return operator(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(choice.STEPPERS, "cpu", choice.STEPPERS["cuda"])


@pytest.fixture
def rows(monkeypatch):
    """How many rows each recording had."""
    sizes, made, record = [], [], steps.RECORDERS[tiny.DEVICE]

    def noted(segment, device):
        sizes.append(len(segment()))
        with NothingSent():
            segment()
        made.append(record(segment, device))
        return made[-1]

    monkeypatch.setitem(steps.RECORDERS, tiny.DEVICE, noted)
    yield sizes
    assert all(tape.calls for tape in made if isinstance(tape, Tape))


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
    monkeypatch.setitem(steps.BUSY_ROWS, tiny.DEVICE, 8)
    assert_as_plain(lens, prompts[:6], max_new_tokens=16)
    assert rows[0] == 18 and rows[-1] <= 9


def test_decoding_carries_on_when_recording_fails(prompts, monkeypatch):
    lens, attempts = pdsf.fit(tiny.bridge(), prompts), []

    def refuse(segment, device):
        attempts.append(segment())
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setitem(steps.RECORDERS, tiny.DEVICE, refuse)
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

    monkeypatch.setitem(steps.RECORDERS, tiny.DEVICE, cramped)
    assert_as_plain(lens, prompts[:4])
    assert sizes[:2] == [12, 6]


def test_a_model_that_counts_masked_positions_is_not_recorded(prompts, rows, monkeypatch):
    monkeypatch.setattr(Bridged, "_mask_values", (torch.zeros((), device=tiny.DEVICE),) * 2)
    with pytest.warns(pdsf.LensWarning, match="fast path does not reproduce"):
        assert_as_plain(pdsf.fit(tiny.bridge(), prompts), prompts[:3])
    assert not rows
