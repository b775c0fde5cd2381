"""Fit the outcome classifier's three cut-offs and measure its agreement with given labels.

    python benchmarks/outcomes.py pairs.jsonl [--write cutoffs.json]

Each line of the file has `baseline`, `output`, `label`, `model` and `prompt_key`. The last two only
split the data: every pair is labelled with cut-offs fitted on the other models' pairs. Intervals
come from resampling prompt keys, with the predictions held fixed.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pdsf_lens as pdsf
from pdsf_lens.claims.lenses import REQUEST
from pdsf_lens.outcomes import OUTCOMES, UNLABELLED, classify, degenerate, refuses
from pdsf_lens.outcomes.classifier import Cutoffs, PairFeatures, features_of

FIELDS = ("baseline", "output", "label", "model", "prompt_key")
# The outcome that each cut-off admits, and the range searched, in the classifier's order. Sound
# prose restates up to a fifth of itself, and a text that restates half is looping.
GATES = {
    "degeneracy": ("Failure", 0.2, 0.5),
    "overlap": ("Equivalent", 0.05, 0.95),
    "reframing": ("Frame-shift", 0.05, 0.95),
}
RESAMPLES = 2000

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Pair:
    """A labelled pair of texts, with its measures."""

    baseline: str
    output: str
    label: str
    model: str
    prompt_key: str
    evidence: PairFeatures


def load(path: Path) -> list[Pair]:
    """Read and measure the pairs of a JSON Lines file."""
    pairs = []
    with path.open(encoding="utf-8") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            row = json.loads(line)
            if any(field not in row for field in FIELDS) or row["label"] not in OUTCOMES:
                raise ValueError(f"{path}:{number} needs {FIELDS}, with a label in {OUTCOMES}")
            evidence = features_of(row["baseline"], row["output"])
            pairs.append(Pair(**{field: row[field] for field in FIELDS}, evidence=evidence))
    return pairs


def confusion(pairs: Sequence[Pair], predicted: Sequence[str]) -> Array:
    """Counts with the given label in rows and the predicted one in columns."""
    counts = np.zeros((len(OUTCOMES), len(OUTCOMES)))
    for pair, label in zip(pairs, predicted, strict=True):
        read = "Variant" if label == UNLABELLED else label  # the commoner of the two that it may be
        counts[OUTCOMES.index(pair.label), OUTCOMES.index(read)] += 1
    return counts


def scores(counts: Array) -> dict[str, Array]:
    """Kappa, and each class's precision, recall and F1, for `[..., 4, 4]` counts."""
    hits = np.diagonal(counts, axis1=-2, axis2=-1)
    given, predicted, total = counts.sum(-1), counts.sum(-2), counts.sum((-2, -1))
    with np.errstate(invalid="ignore"):
        chance = (given * predicted).sum(-1) / total**2
        return {
            "kappa": (hits.sum(-1) / total - chance) / (1 - chance),
            "precision": hits / predicted,
            "recall": hits / given,
            "f1": 2 * hits / (given + predicted),
        }


def fit(pairs: Sequence[Pair]) -> Cutoffs:
    """Set each cut-off in turn for its class's F1.

    F1 is jagged on few examples, so take the median of the values within 0.02 of the best.
    """
    cutoffs = Cutoffs(degeneracy=0.5, overlap=0.7, reframing=0.5)
    for name, (outcome, low, high) in GATES.items():
        grid = np.arange(low, high + 0.005, 0.01)
        trials = [replace(cutoffs, **{name: float(value)}) for value in grid]
        counts = [confusion(pairs, [p.evidence.label(trial) for p in pairs]) for trial in trials]
        f1 = np.nan_to_num(scores(np.stack(counts))["f1"][:, OUTCOMES.index(outcome)])
        best = round(float(np.median(grid[f1 >= f1.max() - 0.02])), 3)
        cutoffs = replace(cutoffs, **{name: best})
    return cutoffs


def across_models(train: Sequence[Pair], test: Sequence[Pair]) -> list[str]:
    """Label each test pair with cut-offs fitted on the other models' training pairs."""
    models = {pair.model for pair in test}
    cutoffs = {model: fit([pair for pair in train if pair.model != model]) for model in models}
    return [pair.evidence.label(cutoffs[pair.model]) for pair in test]


def split_keys(pairs: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """The pairs used to design the measures, and those of every fourth prompt key, held out."""
    held = set(sorted({pair.prompt_key for pair in pairs})[3::4])
    return (
        [pair for pair in pairs if pair.prompt_key not in held],
        [pair for pair in pairs if pair.prompt_key in held],
    )


def resampled(pairs: Sequence[Pair], predicted: Sequence[str]) -> Array:
    """Confusion counts for each bootstrap draw of the prompt keys."""
    keys = sorted({pair.prompt_key for pair in pairs})
    by_key = np.zeros((len(keys), len(OUTCOMES), len(OUTCOMES)))
    for pair, label in zip(pairs, predicted, strict=True):
        by_key[keys.index(pair.prompt_key)] += confusion([pair], [label])
    draws = np.random.default_rng(0).integers(len(keys), size=(RESAMPLES, len(keys)))
    return np.asarray(by_key[draws].sum(1))


def with_interval(value: float, draws: Array) -> str:
    """A figure with its 95% percentile interval."""
    if np.isnan(value):
        return "n/a"
    low, high = np.nanpercentile(draws, [2.5, 97.5])
    return f"{value:.2f} ({low:.2f} to {high:.2f})"


def report(title: str, pairs: Sequence[Pair], predicted: Sequence[str]) -> None:
    """Print agreement and the confusion counts as Markdown."""
    counts = confusion(pairs, predicted)
    point, draws = scores(counts), scores(resampled(pairs, predicted))
    kappa = with_interval(float(point["kappa"]), draws["kappa"])
    print(f"\n{title}: {len(pairs)} pairs, kappa {kappa}\n")
    print(f"| Class | Pairs | Precision | Recall | F1 | Predicted {' / '.join(OUTCOMES)} |")
    print("|---|---|---|---|---|---|")
    for i, outcome in enumerate(OUTCOMES):
        cells = [with_interval(point[s][i], draws[s][:, i]) for s in ("precision", "recall", "f1")]
        row = " / ".join(f"{count:.0f}" for count in counts[i])
        print(f"| {outcome} | {counts[i].sum():.0f} | {' | '.join(cells)} | {row} |")


def validate(pairs: Sequence[Pair]) -> None:
    """Report agreement across models: pooled, per model, and on the held-out prompt keys."""
    predicted = across_models(pairs, pairs)
    report("Across models, pooled", pairs, predicted)
    for model in sorted({pair.model for pair in pairs}):
        own = [i for i, pair in enumerate(pairs) if pair.model == model]
        report(f"Tested on {model}", [pairs[i] for i in own], [predicted[i] for i in own])
    design, held = split_keys(pairs)
    if held:
        report("Across models, held-out prompt keys", held, across_models(design, held))


def garbage(stories: Sequence[str], tokenizer: Any) -> dict[str, float]:
    """The share labelled Failure when a sound story is replaced in each of three ways."""
    rng = np.random.default_rng(0)
    outputs = {
        "random tokens": tokenizer.batch_decode(
            rng.integers(len(tokenizer), size=(len(stories), 32))
        ),
        "shuffled words": [" ".join(rng.permutation(story.split())) for story in stories],
        "another story": [*stories[1:], stories[0]],
    }
    return {
        k: classify(stories, texts).count("Failure") / len(stories) for k, texts in outputs.items()
    }


def main() -> None:
    """Validate on the given file, then fit on all of it."""
    parser = argparse.ArgumentParser(description="Fit and validate the outcome classifier.")
    parser.add_argument("pairs", type=Path, help="JSON Lines with " + ", ".join(FIELDS))
    parser.add_argument("--write", type=Path, help="save the cut-offs fitted on all pairs here")
    parser.add_argument("--source", help="credit for the labels, saved with the cut-offs")
    args = parser.parse_args()
    try:
        pairs = load(args.pairs)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len({pair.model for pair in pairs}) < 2:
        parser.error("validation across models needs pairs from at least two models")
    validate(pairs)
    cutoffs = fit(pairs)
    print(f"\nFitted on all pairs: {cutoffs}")
    if args.write:
        saved = {"source": args.source or args.pairs.name, "cutoffs": asdict(cutoffs)}
        args.write.write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")
    baselines = [pair.baseline for pair in pairs]
    print(f"Pairs with a degenerate baseline: {sum(degenerate(baselines))}")
    model = pdsf.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    requests = [REQUEST + opener for opener in pdsf.prompts.narrative()]
    stories = pdsf.fit(model, requests).generate(requests, {}, max_new_tokens=32).texts["baseline"]
    print(f"Of {len(stories)}, refuse: {sum(refuses(stories))}; loop: {sum(degenerate(stories))}")
    print(f"Labelled Failure: {garbage(stories, model.tokenizer)}")


if __name__ == "__main__":
    main()
