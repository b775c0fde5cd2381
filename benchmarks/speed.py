"""Time pdsf_lens beside its peers in one run, and print Markdown tables.

python benchmarks/speed.py                  SmolLM2-135M-Instruct; on a GPU, 1B and 8B shapes
python benchmarks/speed.py gpt2 --only experiment single
"""

import argparse
import os
import subprocess
import sys
from functools import partial
from unittest import mock

os.environ.setdefault("TQDM_DISABLE", "1")

import subjects
import torch
from calls import public_calls, synthetic_geometry
from peers import Batch, batched_svd, run_with_cache
from timing import measure

import pdsf_lens as pdsf

BINS = ("D", "S", "F-topK", "random")
EDITS = {bin: pdsf.Rotate(bin) for bin in BINS}
GPU = torch.cuda.is_available()
PROMPTS, STEPS = (80, 64) if GPU else (40, 32)


def table(title, ours, peers):
    """A peer's ratio is its warm time over ours. Equal rows are those with our very tokens."""
    print(f"\n{title}\n\n| | First, s | Warm, s | Peak, MB | Ratio | Equal rows |")
    print("|---" * 6 + "|")
    tokens = getattr(ours.result, "tokens", None)
    for name, timing in {"pdsf_lens": ours, **peers}.items():
        equal = ""
        if tokens and timing is not ours and timing.result:
            own = [row for rows in tokens.values() for row in rows]
            equal = f"{sum(a == b for a, b in zip(own, timing.result, strict=True))} of {len(own)}"
        cells = f"{timing.first:.3g} | {timing.warm:.3g} | {timing.peak:.0f}"
        print(f"| {name} | {cells} | {timing.warm / ours.warm:.1f} | {equal} |", flush=True)


def generation(subject, lens, count, bins, title):
    layer, rows, conditions = lens.block(0.7), list(range(count)), (None, *bins)
    edits, together = {bin: EDITS[bin] for bin in bins}, Batch(lens, layer, conditions, rows)
    prompts, plain = subject.prompts[rows], subject.plain
    ours = measure(lambda: lens.generate(prompts, edits, max_new_tokens=STEPS))
    alone = [Batch(lens, layer, [bin], [0]) for bin in conditions]
    peers = {
        "Transformers, SDPA, one batch": measure(lambda: together.with_transformers(plain, STEPS)),
        "TransformerBridge, one batch": measure(
            lambda: together.with_transformer_lens(lens.model, STEPS)
        ),
        f"Transformers, a row at a time ({len(alone)} timed)": measure(
            lambda: [batch.with_transformers(plain, STEPS) for batch in alone] and None, scale=count
        ),
    }
    title = f"{title}: {count} × {len(conditions)} rows, {STEPS} tokens"
    table(title, ours, peers)
    if subject.hooked is not None:
        hooked = pdsf.fit(subject.hooked, subject.prompts)
        batches = [Batch(hooked, layer, [bin], rows) for bin in conditions]
        ours = measure(lambda: hooked.generate(prompts, edits, max_new_tokens=STEPS))
        own = measure(
            lambda: [r for b in batches for r in b.with_transformer_lens(hooked.model, STEPS)]
        )
        table(
            f"{title}, on a HookedTransformer", ours, {"Its generate, a batch per condition": own}
        )


def depth_map(subject, lens):
    rows, cells = list(range(PROMPTS)), len(lens.layers) * len(BINS)
    ours = measure(lambda: lens.divergence(subject.prompts[rows], EDITS, max_new_tokens=STEPS))
    batch = Batch(lens, lens.block(0.5), ["D"], rows)  # every cell costs the peer the same
    peer = measure(
        lambda: batch.with_transformers(subject.plain, STEPS), scale=cells + 1, repeats=2
    )
    title = f"Divergence map: {cells} cells × {PROMPTS} prompts, {STEPS} tokens"
    table(title, ours, {"Transformers, a batch per cell (1 timed)": peer})


def capture_and_fit(subject, lens):
    ours = measure(lambda: pdsf.fit(subject.bridge, subject.many_prompts))
    wide = ours.result
    peer = measure(lambda: run_with_cache(wide))
    table(
        "Capture, and for us the fit too: 224 prompts", ours, {"run_with_cache, 32 at a time": peer}
    )
    states, anchors = wide.residuals.states, wide.residuals.directions
    ours, peer = (
        measure(lambda: pdsf.fit(wide.residuals)),
        measure(lambda: batched_svd(states, anchors)),
    )
    table(f"Fit: {' × '.join(map(str, states.shape))}", ours, {"One batched SVD": peer})


def imports(subject, lens):
    def load(module):
        return measure(lambda: subprocess.check_call([sys.executable, "-c", f"import {module}"]))

    ours, floor = load("pdsf_lens").warm, load("torch").warm
    print(f"\nimport pdsf_lens: {ours:.2f} s; import torch: {floor:.2f} s")


WORK = {
    "experiment": partial(generation, count=PROMPTS, bins=BINS, title="The experiment"),
    "single": partial(generation, count=1, bins=BINS[:1], title="One prompt, one edit"),
    "map": depth_map,
    "fit": capture_and_fit,
    "calls": public_calls,
    "geometry": synthetic_geometry,
    "import": imports,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    default = ["1B", "8B"] if GPU else ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    parser.add_argument(
        "models", nargs="*", default=default, help=f"names, or {[*subjects.SHAPES]}"
    )
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    arguments = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
    hardware = torch.cuda.get_device_name() if GPU else f"{torch.get_num_threads()} CPU threads"
    for name in arguments.models:
        subject = (subjects.random if name in subjects.SHAPES else subjects.real)(
            name, device, dtype
        )
        lens = pdsf.fit(subject.bridge, subject.prompts)
        print(f"\n## {name}, {dtype}, {hardware}, {lens.provenance['versions']}")
        # No side stops early, so that all make the same number of tokens.
        with mock.patch("pdsf_lens.models.engine.decode.stop_tokens", return_value=[]):
            for work in arguments.only:
                WORK[work](subject, lens)


if __name__ == "__main__":
    main()
