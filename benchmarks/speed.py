"""Time pdsf_lens beside its peers in one run, and print Markdown tables.

python benchmarks/speed.py                  SmolLM2-135M-Instruct; on a GPU, 1B and 8B shapes
python benchmarks/speed.py gpt2 --only experiment single
"""

import argparse
import os
import subprocess
import sys
from functools import partial

os.environ.setdefault("TQDM_DISABLE", "1")

import psutil
import subjects
import torch
from calls import MEASURES, public_calls, synthetic_geometry
from counts import per_step
from peers import Batch, batched_svd, patched_cells, run_with_cache
from timing import measure, shares

import pdsf_lens as pdsf
from pdsf_lens.models.capture import TIE
from pdsf_lens.models.fast import kernels

BINS = ("D", "S", "F-topK", "random")
EDITS = {bin: pdsf.Rotate(bin) for bin in BINS}
GPU = torch.cuda.is_available()
PROMPTS, STEPS = (80, 64) if GPU else (40, 32)
OPTIONS = argparse.Namespace()


def table(title, ours, peers):
    """A peer's ratio is its time over ours. Equal rows are those with our very tokens."""
    columns = "First, s | Ratio | Again, s | Ratio | Peak, MB | Equal rows"
    print(f"\n{title}\n\n| | {columns} |\n{'|---' * 7}|")
    for name, timing in {"pdsf_lens": ours, **peers}.items():
        equal = ""
        if isinstance(timing.result, list) and hasattr(ours.result, "tokens"):
            pairs = list(zip(_rows(ours.result), timing.result, strict=True))
            equal = f"{sum(a == b for a, b in pairs)} of {len(pairs)}"
        first = f"{timing.first:.3g} | {timing.first / ours.first:.2f}"
        again = f"{timing.warm:.3g} | {timing.warm / ours.warm:.2f}"
        print(f"| {name} | {first} | {again} | {timing.peak:.0f} | {equal} |", flush=True)
    if OPTIONS.profile:
        print("\nOur time:", ", ".join(f"{k} {share:.0%}" for k, share in shares(ours).items()))


def _rows(generation):
    return [row for rows in generation.tokens.values() for row in rows]


def check_tokens(subject, lens, conditions, ours, peers):
    """In float32, stop the run if a row parts from a peer's anywhere but at a near-tie."""
    own = _rows(ours.result)
    for name, peer in peers.items() if subject.plain.dtype == torch.float32 else ():
        for row, (one, other) in enumerate(zip(own, peer.result, strict=True)):
            if one != other:
                condition, prompt = divmod(row, len(own) // len(conditions))
                alone = Batch(lens, lens.block(0.7), [conditions[condition]], [prompt])
                nats, relative = alone.gap(subject.plain, one, other)
                print(f"\n{name}: row {row} parts at a gap of {nats:.1g} nats, or {relative:.0e}")
                if relative > TIE:
                    sys.exit("That is more than rounding.")


def generation(subject, lens, count, bins, title):
    layer, rows, conditions = lens.block(0.7), list(range(count)), (None, *bins)
    prompts, edits = subject.prompts[rows], {bin: EDITS[bin] for bin in bins}
    title = f"{title}: {count} × {len(conditions)} rows, {STEPS} tokens"

    def compare(title, own, peers):
        call = partial(own.generate, prompts, edits, max_new_tokens=STEPS)
        ours, timed = measure(call), {name: peer() for name, peer in peers.items()}
        with pdsf.fast_paths(False):
            timed["Our plain path"] = measure(lambda: _rows(call()), repeats=0)
        table(title, ours, timed)
        check_tokens(subject, lens, conditions, ours, timed)

    together = Batch(lens, layer, conditions, rows)
    plain = partial(together.with_transformers, subject.plain, STEPS)
    bridge = partial(together.with_transformer_lens, lens.model, STEPS)
    peers = {
        "Transformers, SDPA, one batch": partial(measure, plain),
        "TransformerBridge, one batch": partial(measure, bridge, repeats=0),
    }
    compare(title, lens, peers)
    if OPTIONS.hooked and subject.hooked is not None:
        hooked = pdsf.fit(subject.hooked, subject.prompts, prepend_bos=together.prepend_bos)
        batches = [Batch(hooked, layer, [bin], rows) for bin in conditions]

        def in_turn():
            return [row for b in batches for row in b.with_transformer_lens(hooked.model, STEPS)]

        peers = {"Its generate, a batch per condition": partial(measure, in_turn, repeats=0)}
        compare(f"{title}, on a HookedTransformer", hooked, peers)


def sampled(subject, lens):
    call = partial(lens.generate, subject.prompts[:PROMPTS], EDITS["D"], max_new_tokens=STEPS)
    table(
        "Greedy beside sampled", measure(call), {"Sampled": measure(partial(call, temperature=1))}
    )


def with_a_users_hook(subject, lens, count):
    """Any hook of the user's sends us down the plain path."""
    rows, edits = list(range(count)), {"D": EDITS["D"]}
    batch = Batch(lens, lens.block(0.7), [None, "D"], rows)
    with lens.model.hooks([("blocks.0.hook_resid_post", lambda resid, hook: resid)]):
        ours = measure(lambda: lens.generate(subject.prompts[rows], edits, max_new_tokens=STEPS))
        own = measure(lambda: batch.with_transformer_lens(lens.model, STEPS))
        table(f"With a hook: {len(rows)} × 2 rows", ours, {"TransformerBridge, one batch": own})


def depth_map(subject, lens, count, every):
    rows, layers = list(range(count)), lens.layers[every // 2 :: every]
    prompts, cells = subject.prompts[rows], len(layers) * len(BINS)
    ours = measure(lambda: lens.divergence(prompts, EDITS, layers=layers, max_new_tokens=STEPS))
    batch = Batch(lens, lens.block(0.5), ["D"], rows)  # every cell costs the peer the same
    peer = measure(lambda: batch.with_transformers(subject.plain, STEPS), scale=cells + 1)
    title = f"Divergence map: {len(layers)} layers × {len(BINS)} edits × {count} prompts"
    table(title, ours, {"Transformers, a batch per cell (1 timed)": peer})


def patching_map(subject, lens):
    """Every position after the first, in 8 prompts that differ in their names."""
    names = ["Mary", "John", "Tom", "James", "Anna", "Kate", "Paul", "Sam"]
    story = "When {} and {} went to the shops, {} gave the bag to"
    pairs = list(zip(names, names[::-1], strict=True))
    prompts, donors = ([story.format(*pair, pair[i]) for pair in pairs] for i in (0, 1))
    lens = pdsf.fit(subject.bridge, prompts + donors, chat=False)
    positions = range(1 - int(lens.inputs(prompts)["attention_mask"].sum(dim=1).min()), 0)
    cells = [(layer, at, bin) for layer in lens.layers for at in positions for bin in "PDSF"]
    edits = {f"{b} {at}": pdsf.AtPositions(pdsf.Patch(b, donors), at) for _, at, b in cells}

    def metric(logits, rows):
        return logits[:, 100] - logits[:, 200]

    ours, some = (
        measure(lambda: lens.effects(prompts, edits, layers="all", metric=metric), repeats=0),
        cells[::11],
    )
    peer = measure(
        lambda: patched_cells(lens, prompts, donors, some, metric),
        repeats=0,
        scale=len(cells) / len(some),
    )
    found = ours.result.frame.groupby(["layer", "position", "edit"])["metric"]
    gap = max(abs(found.get_group(cell) - values).max() for cell, values in peer.result.items())
    title = f"Patching map: {len(cells)} cells × 8 prompts; metrics differ by at most {gap:.1g}"
    table(title, ours, {f"run_with_hooks, a batch per cell ({len(some)} timed)": peer})


def many_tokens(subject, lens):
    """Run this alone to see the memory of a process that does nothing else."""
    texts = list(subject.many_prompts)
    long = [
        " ".join(texts[(i + j * j) % len(texts)] for j in range(4)) + f" {i}" for i in range(2000)
    ]
    counts = lens.inputs(long)["attention_mask"].sum(dim=1).cumsum(dim=0)
    prompts, before = long[: int((counts < 101_000).sum()) + 1], psutil.Process().memory_info().rss
    fitted = measure(lambda: pdsf.fit(subject.bridge, prompts, positions="all"), repeats=0)
    rows, peak = fitted.result.provenance["fitted_rows"], fitted.peak + before / 2**20
    print(f"\nA fit on {rows:,} tokens takes {fitted.first:.0f} s, and peaks at {peak:.0f} MB")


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


def measures(subject, lens):
    wide = pdsf.fit(subject.bridge, subject.many_prompts)
    shape = " × ".join(map(str, wide.residuals.states.shape))
    six = measure(lambda: [getattr(wide, name)() for name in MEASURES])
    table(f"The six main measures with their controls: {shape}", six, {})


def imports(subject, lens):
    def load(module):
        return measure(lambda: subprocess.check_call([sys.executable, "-c", f"import {module}"]))

    ours, floor = load("pdsf_lens").warm, load("torch").warm
    print(f"\nimport pdsf_lens: {ours:.2f} s; import torch: {floor:.2f} s")


WORK = {
    "experiment": partial(generation, count=PROMPTS, bins=BINS, title="The experiment"),
    "single": partial(generation, count=1, bins=BINS[:1], title="One prompt, one edit"),
    "sampled": sampled,
    "hook": partial(with_a_users_hook, count=PROMPTS // 2),
    "single-hook": partial(with_a_users_hook, count=1),
    "map": partial(depth_map, count=PROMPTS, every=1),
    "small-map": partial(depth_map, count=20, every=5),
    "patching": patching_map,
    "tokens": many_tokens,
    "counts": per_step,
    "fit": capture_and_fit,
    "measures": measures,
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
    parser.add_argument("--dtype", default="bfloat16" if GPU else "float32")
    parser.add_argument("--onednn", choices=["on", "off"], help="(default: on with AVX-512)")
    parser.add_argument("--profile", action="store_true", help="say where our time goes")
    parser.add_argument("--bridge-only", dest="hooked", action="store_false")
    arguments = parser.parse_args(namespace=OPTIONS)
    device, dtype = "cuda" if GPU else "cpu", getattr(torch, arguments.dtype)
    if arguments.onednn:
        kernels.ONEDNN = arguments.onednn == "on"
    hardware = torch.cuda.get_device_name() if GPU else f"{torch.get_num_threads()} CPU threads"
    for name in arguments.models:
        subject = (subjects.random if name in subjects.SHAPES else subjects.real)(
            name, device, dtype
        )
        lens = pdsf.fit(subject.bridge, subject.prompts)
        print(f"\n## {name}, {dtype}, {hardware}, {lens.provenance['versions']}")
        for work in arguments.only:
            WORK[work](subject, lens)


if __name__ == "__main__":
    main()
