"""A tape computes what its segment would, and a CPU decodes few rows from one."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from test_families import FAMILIES, REFUSED, pair
from test_recorded_steps import assert_as_plain

import pdsf_lens as pdsf
from pdsf_lens.models.fast import recorded_steps
from pdsf_lens.models.fast.tape import Tape

ORDER = torch.tensor([2, 0, 1, 1])
STEADY = {
    "a product": lambda x: (x @ x.T).softmax(dim=-1) * 0.5,
    "a reshape that copies": lambda x: x.T.reshape(-1)[1:] + 1,
    "several results": lambda x: F.layer_norm(x, [6]) + x.max(dim=0).values,
    "pieces": lambda x: torch.cat(x.chunk(3, dim=1)[::-1]).double(),
    "writing over zeros": lambda x: torch.zeros(4, 6).add_(x),
    "writing over Python's numbers": lambda x: torch.tensor([1.0, 2.0]).mul_(x[0, :2]),
    "writing over a result": lambda x: (y := x + 1) * 2 + y.exp_(),
    "rows by number": lambda x: x[ORDER, None],
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
}
UNSTEADY = {
    "a branch": lambda x: x if x[0, 0] > 0 else -x,
    "an item": lambda x: x * x[0, 0].item(),
    "a list": lambda x: x * x.tolist()[0][0],
    "NumPy": lambda x: torch.from_numpy(x.numpy() + 1),
    "a comparison": lambda x: x + torch.equal(x[0, :1], x[0, :1].abs()),
    "a mask": lambda x: x[x > 0],
    "places": lambda x: torch.where(x > 0)[0],
    "a change of shape in place": lambda x: (x + 1).t_() * 2,
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", STEADY | UNSTEADY)
def test_a_tape_follows_its_input_and_runs_python_only_where_it_must(name, inference):
    function, x, runs = (STEADY | UNSTEADY)[name], torch.empty(4, 6), []
    seeded = torch.Generator().manual_seed(0)
    with torch.inference_mode(inference):
        tape = Tape(lambda: runs.append(1) or function(x), x.device)
        for _ in range(8):
            x.normal_(generator=seeded)
            assert torch.equal(tape(), function(x))
    assert len(runs) == (1 if name in STEADY and not inference else 8)


@pytest.fixture
def tapes(monkeypatch):
    if tiny.DEVICE != "cpu":
        pytest.skip("an accelerator has its own recorder")
    made = []
    recorders = {"cpu": lambda *segment: made.append(Tape(*segment)) or made[-1]}
    monkeypatch.setattr(recorded_steps, "RECORDERS", recorders)
    return made


@pytest.mark.filterwarnings("error::pdsf_lens.LensWarning")
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in REFUSED])
def test_few_rows_of_every_family_get_the_plain_paths_tokens(name, prompts, tapes, tmp_path):
    assert_as_plain(pdsf.fit(pair(name, tmp_path)[0], prompts[:32]), prompts[:2], pdsf.Rotate("D"))
    assert all(tape.calls for tape in tapes)
    assert tapes or name not in ("GPT-2", "Pythia", "Llama", "Qwen 3", "Phi-3")


@pytest.mark.parametrize(
    ("count", "steps", "taped"), [(1, 10, True), (1, 7, False), (5, 10, False), (4, 140, False)]
)
def test_only_few_rows_of_middling_length_are_taped(either, tapes, count, steps, taped):
    texts = ["The old door", "A ship", "She waited", "No", "It rained on"][:count]
    either.generate(texts, pdsf.Rotate("D"), max_new_tokens=steps)
    assert bool(tapes) == taped


def test_finished_rows_leave_the_tape(lens, prompts, tapes, monkeypatch):
    made = lens.generate(prompts[::12], {}, max_new_tokens=3).tokens["baseline"]
    stops = [ids[2] for ids in made[:3]]
    monkeypatch.setattr(lens.model.original_model.generation_config, "eos_token_id", stops)
    assert_as_plain(lens, prompts[::12], {})
    assert len(tapes[0]()) == 4 and len(tapes[-1]()) <= 2


def test_an_edit_keeps_the_states_that_it_was_given(lens, tapes):
    def keep(parts, step):
        kept.append((parts.state, parts.state.clone()))
        return parts.state

    kept = []
    lens.generate("The old door", keep, max_new_tokens=10)
    assert tapes and all(torch.equal(*pair) for pair in kept)


def test_inference_mode_changes_no_token(either, prompts, tapes):
    outside = assert_as_plain(either, prompts[:2], pdsf.Rotate("D"))
    with torch.inference_mode():
        assert assert_as_plain(either, prompts[:2], pdsf.Rotate("D")) == outside
