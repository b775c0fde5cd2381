"""What a decode step asks of the host, counted on a CPU so that it needs no GPU.

The model is a Llama of 32 narrow layers in bfloat16, and decoding takes an accelerator's route. An
operator is one call into torch that computes something; views do not count. The host issues those
that are outside a recording. A wait is a read of a tensor's values by Python, and the bytes sent
are those of tensors made from the host's numbers.
"""

from collections import Counter
from unittest import mock

import subjects
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pdsf_lens as pdsf
from pdsf_lens.models.engine import decode
from pdsf_lens.models.fast import choice, recorded_steps

READS = {"cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__"}
FOUR = {bin: pdsf.Rotate(bin) for bin in ("D", "S", "F-topK", "random")}
CALLS = {
    "One prompt, one edit": (1, pdsf.Rotate("D"), 0),
    "80 prompts, four edits": (80, FOUR, 0),
    "The same, sampled": (80, FOUR, 1),
    "80 prompts, the default six": (80, None, 0),
}


def _memory(values):
    return {v.untyped_storage().data_ptr() for v in tree_leaves(values) if torch.is_tensor(v)}


class Operators(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts, self.replaying = counts, False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        made = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.lift_fresh.default:
            self.counts["Bytes sent"] += made.nbytes
        elif operator._schema.is_mutable or _memory(made) - _memory(args):
            self.counts["Operators"] += 1
            self.counts["Issued by the host"] += not self.replaying
        return made

    def record(self, segment, *device):
        def replay():
            self.counts["Issued by the host"] += 1
            with mock.patch.object(self, "replaying", True):
                return segment()

        return replay


class Waits(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts["Waits"] += getattr(function, "__name__", "") in READS
        return function(*args, **(kwargs or {}))


def _counted(call):
    """The counts inside the decode loop of a call."""
    counts = Counter()
    operators = Operators(counts)

    def counted(*args, **options):
        with operators, Waits(counts):
            return decode.decode(*args, **options)

    with (
        mock.patch.dict(decode.CHECK_EVERY, cpu=decode.CHECK_EVERY["accelerator"]),
        mock.patch.dict(choice.STEPPERS, cpu=choice.STEPPERS["cuda"]),
        mock.patch.dict(recorded_steps.RECORDERS, cpu=operators.record),
        mock.patch.object(decode, "stop_tokens", return_value=[]),
        mock.patch("pdsf_lens.models.engine.batching.CPU_BYTES", 2**36),
        mock.patch("pdsf_lens.interventions.decoding.decode", counted),
        torch.inference_mode(),  # in which a fused operator is seen whole
    ):
        call()
    return counts


def per_step(*unused):
    """The difference between 32 steps and 16, over 16."""
    subject = subjects.random("deep", "cpu", torch.bfloat16, length=4)
    lens = pdsf.fit(subject.bridge, subject.prompts)
    columns = "Operators", "Issued by the host", "Waits", "Bytes sent"
    print(f"\n| Per step | {' | '.join(columns)} |\n{'|---' * 5}|")
    for name, (count, edits, temperature) in CALLS.items():

        def generate(steps, prompts=subject.prompts[:count], edits=edits, heat=temperature):
            return lambda: lens.generate(prompts, edits, max_new_tokens=steps, temperature=heat)

        _, short, long = (_counted(generate(steps)) for steps in (1, 16, 32))
        cells = [f"{(long[column] - short[column]) / 16:,.5g}" for column in columns]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
