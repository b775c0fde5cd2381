"""`Freeze`: keep a part from changing, or delay it, while the model generates."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from pdsf_lens.arguments import whole_number
from pdsf_lens.decomposition.fit_and_split import Parts
from pdsf_lens.edits.protocol import BinEdit, EditFunction, Run, Step


@dataclass(frozen=True, eq=False, repr=False)
class Freeze(BinEdit):
    """Hold a part at its value in step 0 or, with `lag`, at what the model computed that long ago.

    >>> edits = {"frozen": pdsf.Freeze("F"), "one behind": pdsf.Freeze("F", lag=1)}
    >>> run = lens.generate(prompts, edits, max_new_tokens=4)
    """

    lag: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lag is not None:
            whole_number("lag", self.lag, least=0)

    def start(self, run: Run) -> EditFunction:
        """Begin with an empty memory."""
        run.rank(self.bin)
        memory: dict[int, Float[Tensor, "prompt d_model"]] = {}  # the unedited part, by step

        def freeze(parts: Parts, step: Step) -> Tensor:
            part = parts[self.bin]
            source = 0 if self.lag is None else max(0, step.index - self.lag)
            if self.lag is not None or step.index == 0:
                memory[step.index] = part.new_zeros(len(run.texts), part.shape[-1])
                memory[step.index][step.prompts] = part
            memory.pop(source - 1, None)
            return parts.state + (memory[source][step.prompts] - part)

        return freeze
