"""`Scale`: make a part longer or shorter."""

from dataclasses import dataclass

from pdsf_lens.edits.protocol import EditFunction, PivotedEdit, Run


@dataclass(frozen=True, eq=False, repr=False)
class Scale(PivotedEdit):
    """Multiply a part by `factor`: 0 removes it, and −1 flips it.

    Much of a part is common to all prompts. `about="mean"` scales only its distance from the mean
    of the fitted prompts, so that 0 is mean ablation.

    >>> run = lens.generate(prompts, {"no S": pdsf.Scale("S", 0)}, max_new_tokens=4)
    """

    factor: float

    def start(self, run: Run) -> EditFunction:
        """Check that the bin is not empty."""
        run.rank(self.bin)
        return lambda parts, step: parts.state + (self.factor - 1) * self._arm(parts, run)[self.bin]
