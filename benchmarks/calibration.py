"""How often the rules say "holds" where they should not, and where they should.

python benchmarks/calibration.py [--only untrained features shuffled planted]
"""

import argparse
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import planted
import torch
import transformers
from transformer_lens.model_bridge.sources import build_bridge_from_module

import pdsf_lens as pdsf
from pdsf_lens.claims import CLAIMS
from pdsf_lens.claims.experiments import EXPERIMENTS
from pdsf_lens.claims.findings import TRIALS
from pdsf_lens.claims.judgement import HOLDS, UNTESTED, Judgement, judge
from pdsf_lens.claims.lenses import ReportOptions, Task
from pdsf_lens.claims.of_scale import judge_widths, widths_frame
from pdsf_lens.claims.running import Shelf, run_task

SETS = [pdsf.prompts.narrative(), pdsf.prompts.diverse(), pdsf.prompts.factual()]
GEOMETRY = [claim for claim in CLAIMS if claim.name in planted.STATES]
ABOUT_GROUPS = [
    claim for claim in GEOMETRY if claim.name in ("Narrow within groups", "Reversal in F")
]
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Whose configuration and tokenizer, at what width and depth.
SHAPES = [("EleutherAI/pythia-70m", 64, 4), ("gpt2", 128, 3), (CHAT, 192, 4)]
FEATURES: dict[str, Callable[[str], list[str]]] = {
    "characters": list,
    "trigrams": lambda text: [text[i : i + 3] for i in range(len(text) - 2)],
    "words": str.split,
}


def _untrained(name: str, width: int, depth: int, seed: int) -> object:
    config, heads = transformers.AutoConfig.from_pretrained(name), width // 32
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "intermediate_size": 4 * width}
    config.update(
        sizes | {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": 32}
    )
    torch.manual_seed(seed)
    inner = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    options = {"hf_config": config, "tokenizer": transformers.AutoTokenizer.from_pretrained(name)}
    return build_bridge_from_module(inner, type(inner).__name__, **options)


def untrained(seeds: int) -> Iterator[Judgement]:
    """The whole report on models with fresh weights. Each seed takes the next prompt set."""
    skip = tuple(set(EXPERIMENTS) - {experiment for experiment, _ in TRIALS.values()})
    for seed in range(seeds):
        task, runs = (
            Task(SETS[seed % len(SETS)], ReportOptions(seed=seed, tokens=16, skip=skip)),
            [],
        )
        for shape in SHAPES:
            model = _untrained(*shape, seed)
            runs.append(run_task(shape[0], Shelf(lambda m=model: m), task, lambda line: None))
            yield from runs[-1].judgements()
        yield judge_widths(widths_frame(runs))


def feature_lens(prompts: pdsf.PromptSet, kind: str, width: int, seed: int) -> pdsf.Lens:
    """Each state sums a random vector per feature, and the last word picks its anchor."""

    def vector(feature: str) -> np.ndarray:
        return np.random.default_rng([seed, zlib.crc32(feature.encode())]).normal(size=width)

    states = np.array([sum(map(vector, FEATURES[kind](text))) for text in prompts])
    count = (3, 12, 1000)[seed % 3]
    picked = (zlib.crc32(text.split()[-1].encode()) % count for text in prompts)
    anchors = np.array([vector(f"anchor {number}") for number in picked])
    return planted.lens_on(states, anchors, prompts)


def judged_alone(claims: list, lens: pdsf.Lens, factual: pdsf.Lens, seed: int) -> list[Judgement]:
    """Verdicts with no twin, so that the other controls have to do the work."""
    trials = {key: planted.trial_on(lens, key, factual, seed) for key in {c.trial for c in claims}}
    return [judge(claim, trials[claim.trial], "There is none.") for claim in claims]


def features(seeds: int) -> Iterator[Judgement]:
    """The claims of geometry on counts of characters, trigrams and words."""
    for seed in range(seeds):
        for kind, width in zip(FEATURES, np.roll([128, 256, 512], seed), strict=True):
            lenses = [feature_lens(prompts, kind, width, seed) for prompts in SETS]
            for lens in lenses:
                yield from judged_alone(GEOMETRY, lens, lenses[-1], seed)


def shuffled(seeds: int) -> Iterator[Judgement]:
    """The claims about groups on trained models, with the prompts dealt to groups at random."""
    for name in ("EleutherAI/pythia-70m", "distilgpt2"):
        model = pdsf.load(name)
        lenses = [pdsf.fit(model, prompts, layers=[0.4, 0.7]) for prompts in SETS]
        for seed in range(seeds):
            for held in (lens.residuals for lens in lenses):
                dealt = np.random.default_rng(seed).permutation(held.groups).tolist()
                prompts = pdsf.PromptSet(held.prompts.texts, dealt)
                lens = pdsf.fit(replace(held, groups=dealt, prompts=prompts))
                yield from judged_alone(ABOUT_GROUPS, lens, lenses[-1], seed)


def _counts(judgements: Iterator[Judgement]) -> pd.Series:
    rows = pd.DataFrame(j.row() for j in judgements if j.verdict != UNTESTED)
    holds = (rows["verdict"] == HOLDS).groupby(rows["claim"], sort=False)
    counts = holds.agg(lambda each: f"{each.sum()} of {len(each)}")
    return pd.concat([counts, pd.Series({"All": f"{holds.sum().sum()} of {len(rows)}"})])


def power(draws: int) -> pd.DataFrame:
    """On planted effects: their mean size, and how often each holds."""
    rows = [planted.verdict(name, seed) for seed in range(draws) for name in planted.NAMES]
    sizes = pd.DataFrame(j.row() for j in rows).groupby("claim")[["value", "control_value"]].mean()
    explained = (
        planted.verdict(n, seed, explained=True) for seed in range(draws) for n in planted.NAMES
    )
    return sizes.round(3).assign(planted=_counts(iter(rows)), explained=_counts(explained))


def main() -> None:
    """Print the share of "holds" by claim."""
    nulls = {"untrained": untrained, "features": features, "shuffled": shuffled}
    parser = argparse.ArgumentParser(description="Calibrate the rules of the verdicts.")
    parser.add_argument(
        "--only", nargs="+", choices=[*nulls, "planted"], default=[*nulls, "planted"]
    )
    parser.add_argument("--seeds", type=int, default=3, help="for each source of false claims")
    parser.add_argument("--draws", type=int, default=40, help="of each planted effect")
    args = parser.parse_args()
    for name in args.only:
        table = power(args.draws) if name == "planted" else _counts(nulls[name](args.seeds))
        print(f"\n{name}\n{table.to_string()}", flush=True)


if __name__ == "__main__":
    main()
