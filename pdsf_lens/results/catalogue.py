"""Each measure's title, axis and reading, and what its figure shows unless asked for more."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """How one measure is presented. Empty `estimators` or `variants` mean all of them."""

    title: str
    axis: str
    reading: str
    estimators: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()
    share_y: bool = True
    span: int = 1  # how many principal axes each value covers


CATALOGUE = {
    "energy": Entry(
        "Energy by bin",
        "share of the state's energy",
        "Observed is each part's share of ‖h‖², and variance its share of the four parts' "
        "variances across prompts; a bin holds more than its width explains where they exceed the "
        "null, a random subspace of the same rank.",
    ),
    "concentration": Entry(
        "Energy in the five largest coordinates",
        "share of the part's energy",
        "Where a bin lies far above the null, five random coordinates, it mostly reflects a few "
        "huge activations.",
    ),
    "anchor share": Entry(
        "Variance explained by the anchor's identity",
        "share of the bin's variance",
        "Removing each prompt's own anchor can write that token into a bin, so only what the cut "
        "with no anchor shows above the null, shuffled tokens, belongs to the model.",
    ),
    "factor effects": Entry(
        "Effect of each factor on D",
        "Cohen's d, level 1 minus level 0",
        "A factor changes how far out in D a prompt lies where its effect leaves the null band of "
        "permuted levels.",
    ),
    "dimension": Entry(
        "Effective dimension where each bin begins",
        "effective dimension",
        "This counts the directions that share the variance left at each cut; it is narrow for a "
        "reason where it lies below the null, which keeps each coordinate's size but not their "
        "correlations, and owes that to the anchor only where it differs from no anchor.",
        estimators=("participation ratio",),
        variants=("observed", "null", "no anchor"),
    ),
    "spectrum": Entry(
        "Variance spectrum",
        "share of variance",
        "D and S are cuts through this curve: a step at a cut would mark a real boundary, and axes "
        "above the null carry more than uncorrelated coordinates would.",
    ),
    "angle": Entry(
        "Angle between the prediction and the main axes",
        "degrees",
        "Any two narrow subspaces of a wide space are nearly orthogonal, so the angle is news only "
        "where it leaves the null band of random subspaces.",
    ),
    "shell": Entry(
        "Thickness of the shell",
        "value",
        "A small coefficient of variation of ‖h‖ means a thin shell; it is thinner than the mean "
        "and covariance imply only below the null, while isotropic is the textbook Gaussian.",
        estimators=("coefficient of variation", "radial share"),
        share_y=False,
    ),
    "complexity": Entry(
        "Folding of each bin (lower is more folded)",
        "near / all-pair distance",
        "A bin is more folded than its rank and spectrum explain where it lies below the Gaussian "
        "null, and owes that to the anchor only where it differs from no anchor.",
        variants=("observed", "null", "no anchor", "shifted PCA"),
    ),
    "discrimination": Entry(
        "Discrimination between groups",
        "Cohen's d, same minus other group",
        "Above zero, prompts of a group point the same way; but the procedure alone can push F "
        "below zero, so a value is evidence of more than group means and covariance only outside "
        "the surrogate's band.",
        variants=("observed", "surrogate", "held-out"),
    ),
    "discrimination spectrum": Entry(
        "Discrimination along the spectrum",
        "Cohen's d in windows of 8 axes",
        "Where the curve follows the surrogate, its fall and its change of sign come from group "
        "means and covariance alone.",
        span=8,
    ),
    "drift": Entry(
        "Turn of each bin from the layer below",
        "mean principal angle, degrees",
        "The split-half angle shows how much a bin depends on which prompts were drawn, and the "
        "null how far apart unrelated subspaces are.",
    ),
    "contributions": Entry(
        "What each part adds to the logit",
        "logits",
        "Anchored on the prediction, the exact method leaves the predicted logit to P by "
        "construction, so other bins act on its lead over the runner-up; the random bin shows "
        "what 12 arbitrary directions add, and the model's constant biases belong to no bin.",
        estimators=("lead over the runner-up",),
    ),
    "basis angle": Entry(
        "Angle to the lens's own bases",
        "mean principal angle, degrees",
        "Near zero, a bin is the same whatever the anchor.",
    ),
}
