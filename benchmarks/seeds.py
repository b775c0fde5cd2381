"""Whether verdicts depend on the seed: the default model's, under ten disjoint sets of seeds.

python benchmarks/seeds.py FOLDER
"""

import sys
from pathlib import Path

import pandas as pd

from pdsf_lens import cli
from pdsf_lens.claims.experiments import EXPERIMENTS
from pdsf_lens.claims.findings import TRIALS
from pdsf_lens.claims.judgement import HOLDS, NOT_SEEN, SEEN


def main(folder: Path) -> None:
    """Run what is missing from the folder, and count the verdicts."""
    skipped, frames = set(EXPERIMENTS) - {experiment for experiment, _ in TRIALS.values()}, []
    for seed in (42, *range(100, 1000, 100)):
        options = ["--prompts", "narrative", "--seed", str(seed), "--skip", ",".join(skipped)]
        if cli.main(["study", cli.DEFAULT_MODEL, *options, "-o", str(folder / str(seed))]):
            raise SystemExit(1)
        frames.append(pd.read_csv(folder / str(seed) / "claims.csv"))
    rows = pd.concat(frames, ignore_index=True)
    decided = rows[rows["verdict"].isin([HOLDS, SEEN, NOT_SEEN])]
    print(pd.crosstab(rows["claim"], rows["verdict"]).to_string())
    print(f"Decided: {len(decided)} of {len(rows)}")
    print(f"Decided in two ways: {(decided.groupby('claim')['verdict'].nunique() > 1).sum()}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
