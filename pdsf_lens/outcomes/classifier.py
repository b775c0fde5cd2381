"""Label pairs of texts: three measures with fitted cut-offs, with fluency and language."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from . import degeneracy, fluency, frames, language, similarity
from .labels import EQUIVALENT, FAILURE, FRAME_SHIFT, OUTCOMES, UNLABELLED, VARIANT, Judge
from .text import Text, read


@dataclass(frozen=True)
class Cutoffs:
    """The value of each measure from which its outcome applies."""

    degeneracy: float
    overlap: float
    reframing: float


@dataclass(frozen=True)
class PairFeatures:
    """All that the default classifier knows about a pair."""

    degeneracy: float
    """How far the output has broken down, from 0 to 1."""
    baseline_degeneracy: float
    switched_language: bool
    scrambled: bool
    """Whether the output is far less likely than its baseline."""
    has_cues: bool
    overlap: float
    """The share of wording in common: 1 for trivial differences, 0 for a changed short answer."""
    reframing: float
    """The distance between the frames, discounted by the wording in common."""

    def label(self, cutoffs: Cutoffs) -> str:
        """The outcome under the given cut-offs."""
        alike = self.overlap >= cutoffs.overlap
        if self.degeneracy >= cutoffs.degeneracy:
            same_fault = alike and self.baseline_degeneracy >= cutoffs.degeneracy
            return EQUIVALENT if same_fault else FAILURE
        if self.switched_language:
            return FAILURE
        if alike:
            return EQUIVALENT
        if self.scrambled:
            return FAILURE
        if not self.has_cues:
            return UNLABELLED
        return FRAME_SHIFT if self.reframing >= cutoffs.reframing else VARIANT


def _breakdown(text: Text) -> float:
    return 1.0 if fluency.garbage(text) else degeneracy.score(text)


def features_of(baseline: str, output: str) -> PairFeatures:
    """Take the measures of a pair."""
    before, after = read(baseline), read(output)
    overlap = 1.0 if similarity.same_wording(before, after) else similarity.overlap(before, after)
    return PairFeatures(
        degeneracy=_breakdown(after),
        baseline_degeneracy=_breakdown(before),
        switched_language=language.switched(before, after),
        scrambled=fluency.scrambled(before, after),
        has_cues=language.has_cues(before, after),
        overlap=0.0 if similarity.changed_answer(before, after) else overlap,
        reframing=frames.distance(frames.frame(before), frames.frame(after)) * (1 - overlap),
    )


@cache
def fitted_cutoffs() -> Cutoffs:
    """The cut-offs that ship with the package, written by `benchmarks/outcomes.py`."""
    saved = files(__package__).joinpath("cutoffs.json").read_text(encoding="utf-8")
    return Cutoffs(**json.loads(saved)["cutoffs"])


def classify(
    baselines: str | Iterable[str], outputs: str | Iterable[str], *, judge: Judge | None = None
) -> list[str]:
    """Label what kind of change leads from each baseline to its output.

    The labels are automatic. The default reads only the two texts, runs locally with
    distilgpt2, and is deterministic. A broken output is a Failure even if its baseline was broken
    in another way; use `degenerate` on the baselines to set such pairs aside.

    Args:
        baselines: The unedited texts, or one text.
        outputs: The edited texts, one per baseline.
        judge: A function `(baseline, output) -> label` to use instead of the default, such as
            `rubric_judge(ask)`. Identical texts are Equivalent without asking it.

    Returns:
        One of `OUTCOMES` per pair or, in a language that has no cues, `UNLABELLED` in place of
        Variant and Frame-shift.

    >>> story = "The ship drifted on, and the crew watched the stars in silence."
    >>> classify([story, story], [story, "What a great opening line! Shall I continue it?"])
    ['Equivalent', 'Frame-shift']
    """
    before, after = _texts(baselines, "baselines"), _texts(outputs, "outputs")
    if len(before) != len(after):
        raise ValueError(
            f"classify needs one output per baseline, got {len(before)} baselines "
            f"and {len(after)} outputs"
        )
    decide = _default_judge if judge is None else judge
    if judge is None:
        fluency.prepare(
            t for pair in zip(before, after, strict=True) if len({*pair}) > 1 for t in pair
        )
    labels = []
    for index, (baseline, output) in enumerate(zip(before, after, strict=True)):
        label = EQUIVALENT if baseline == output else decide(baseline, output)
        if judge is not None and not (isinstance(label, str) and label in OUTCOMES):
            raise ValueError(
                f"the judge returned {label!r} for pair {index}; expected one of {OUTCOMES}"
            )
        labels.append(str(label))
    return labels


def degenerate(texts: str | Iterable[str]) -> list[bool]:
    """Whether each text, on its own, is a loop, garbage or empty.

    This is the test that `classify` applies to an output, so baselines are held to the same one.

    >>> degenerate(["Paris.", "the the the the the the the the the", ""])
    [False, True, True]
    """
    fluency.prepare(listed := _texts(texts, "texts"))
    return [_breakdown(read(text)) >= fitted_cutoffs().degeneracy for text in listed]


def refuses(texts: str | Iterable[str]) -> list[bool]:
    """Whether each text opens with a refusal, in a language that has cues.

    >>> refuses(["I'm sorry, but I can't help with that.", "The ferry left at dawn."])
    [True, False]
    """
    return [frames.frame(read(text)).refusal > 0.5 for text in _texts(texts, "texts")]


def _default_judge(baseline: str, output: str) -> str:
    return features_of(baseline, output).label(fitted_cutoffs())


def _texts(texts: str | Iterable[str], name: str) -> list[str]:
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Iterable):
        raise TypeError(f"{name} must be a string or strings, got {type(texts).__name__}")
    listed = list(texts)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise TypeError(f"{name}[{index}] must be decoded text, got {type(text).__name__}")
    return listed
