"""`Scale`: make a part longer or shorter."""

from dataclasses import dataclass
from typing import ClassVar

from pdsf_lens.edits.protocol import BinEdit, EditFunction, Run


@dataclass(frozen=True, eq=False, repr=False)
class Scale(BinEdit):
    """Multiply a part by `factor`: 0 removes it, and −1 flips it.

    >>> run = lens.generate(prompts, {"no S": pdsf.Scale("S", 0)}, max_new_tokens=4)
    """

    factor: float
    stateless: ClassVar[bool] = True

    def start(self, run: Run) -> EditFunction:
        """Check that the bin is not empty."""
        run.rank(self.bin)
        return lambda parts, step: parts.state + (self.factor - 1) * parts[self.bin]
