"""Every control and term that a report uses, in a line each."""

import re
from collections.abc import Iterable

from pdsf_lens.claims.claim import TWIN

_SAME_EDIT = "The same edit, of the same size, but of"
CONTROLS = {
    TWIN: "The same model with random weights. What it also shows was not learned.",
    "no anchor": "The same cuts by variance, without taking out the prediction first.",
    "shuffled anchors": "The same cuts, with each prompt given another prompt's predicted token.",
    "shuffled groups": "The same states, with their group labels dealt at random.",
    "no groups": "The same width, measured across all prompts.",
    "random subspaces": "Random directions. In a wide space they are nearly orthogonal to all.",
    "uncorrelated coordinates": "The states with random signs, which keeps the size of each "
    "coordinate and destroys the correlations between them.",
    "a Gaussian with the same mean and covariance": "Random states with the real ones' centre and "
    "spread, and no other structure.",
    "Gaussian clouds of the same shape": "Random points with each bin's spread, and no clusters.",
    "a surrogate with the same group means and covariance": "Made-up states that keep each group's "
    "centre and the spread around it, and nothing else.",
    "the prompts' lengths alone": "The states' lengths as predicted from the number of characters "
    "and words in each prompt.",
    "the whole state": "The same quantity for the state before it is cut into parts.",
    "D": "Rotating D, which is claimed to act differently.",
    "D about the mean": "Rotating only what differs between prompts in D. It is shown, not judged.",
    "a direction shaped like the covariance": "A turn of the same size, towards a random direction "
    "that favours those in which the states vary.",
    "plain axes of step-to-step variation, at that rank and push": f"{_SAME_EDIT} the directions "
    "in which the whole state moves from token to token.",
    "a random subspace, at that rank and push": f"{_SAME_EDIT} as many random directions.",
    "a random subspace, frozen at that rank and push": f"{_SAME_EDIT} as many random directions.",
}
for own, other in ("DS", "SD"):
    CONTROLS |= {
        f"{other} at {own}'s push": f"Rotating {other}, scaled to move the state as far as "
        f"rotating {own} does.",
        f"{own}'s shared mean alone": f"{_SAME_EDIT} only what all prompts share in {own}.",
        f"any direction at {own}'s push": "A turn towards a random direction, which moves the "
        f"state as far as rotating {own} does.",
    }

TERMS = {
    "state, h": "The vector that a layer passes on at a prompt's last token: its residual stream.",
    "anchor": "The token whose direction is P. Unless stated, it is the one the model predicts.",
    "bin, part": "A bin is a set of directions. A state's part is what it has in those directions.",
    "rank": "How many directions a bin has.",
    "X": "The prompts' states, each without its P. D, S and F are cut from it.",
    "principal axes, PCA": "The directions in which prompts differ, from most variance to least. "
    "Principal component analysis (PCA) finds them.",
    "spectrum": "The variance along each principal axis in turn.",
    "F-topK": "The first principal axes inside F, which come straight after S.",
    "F-dynamic": "The directions in which F changes from one generated token to the next.",
    "energy": "Squared length, ‖h‖².",
    "effective dimension, participation ratio": "About how many directions share the "
    "variance: (Σλ)² / Σλ², where λ are the variances along the principal axes.",
    "width": "Of a bin, its effective dimension. Of a model, how many numbers a state has.",
    "principal angle": "An angle between two sets of directions. At 90° they share nothing.",
    "shell, thickness": "States of nearly equal length lie on a shell. Its thickness is their "
    "lengths' standard deviation over their mean, the coefficient of variation.",
    "folding, folded, complexity": "The distance to a prompt's 8 nearest neighbours, over that "
    "between all pairs. Lower is more folded, or clustered.",
    "Cohen's d, discrimination": "How much more alike prompts of one group are than those of "
    "different groups, in standard deviations of their cosines.",
    "cosine": "How alike two directions are: 1 if the same, and 0 if orthogonal.",
    "baseline": "The output with no edit.",
    "rotating": "Turning a part at random inside its bin, which keeps its length.",
    "push": "The size of an edit: how far it moves the state, over the state's length.",
    "matched": "Scaled to have the push of another edit.",
    "KL": "How far an edit moves the next token's probabilities, in nats. At 0 they are the same.",
    "Equivalent, Variant, Frame-shift, Failure": "Automatic labels for an edited output: the same "
    "reply, the same kind with other content, another kind, or a loop or garbage.",
    "bar, margin": "A pattern is there if its effect passes the bar. It goes beyond a control if "
    "it leads that control by the margin.",
    "jackknife": "An interval from measuring again with some of the prompts left out in turn.",
    "null": "What the measure gives by chance. Its band holds 95% of the random draws.",
    "no anchor": CONTROLS["no anchor"],
    "shifted PCA": "The same cuts with no anchor, after skipping as many leading axes as the "
    "prompts' P parts span together.",
    "surrogate": CONTROLS["a surrogate with the same group means and covariance"],
    "held-out": "Measured on prompts that had no part in finding the bins.",
    "split-half": "The angle between the bins found in two halves of the prompts.",
    "isotropic": "Random states that vary equally in every direction.",
    "prompt length": CONTROLS["the prompts' lengths alone"],
    "random": "Drawn by chance. The bin of that name is 12 random directions.",
    "F mixed, F halved": "F with its coordinates shuffled, or F at half its length.",
}


def terms_in(labels: Iterable[str]) -> dict[str, str]:
    """The terms that a figure's labels use, with their meanings."""
    text = "\n".join(labels)
    return {
        term: meaning
        for term, meaning in TERMS.items()
        if any(re.search(rf"(?<![\w-]){word}s?(?![\w-])", text, re.I) for word in term.split(", "))
    }
