"""What each part adds to the predicted logit, and to its lead over the runner-up."""

from pdsf_lens.arguments import Layers
from pdsf_lens.decomposition.fit_and_split import split
from pdsf_lens.decomposition.subspaces import PARTS
from pdsf_lens.decomposition.vectors import dot
from pdsf_lens.errors import Refusal
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, points
from pdsf_lens.models.handle import running


class Contributions(Definition):
    """Each part read through the final norm and the unembedding, beside the random bin."""

    name = "contributions"
    title = "What each part adds to the logit"
    axis = "logits"
    reading = (
        "Anchored on the prediction, the exact method leaves the predicted logit to P by "
        "construction, so other bins act on its lead over the runner-up; the random bin shows what "
        "12 arbitrary directions add, and the model's constant biases belong to no bin."
    )
    estimators = ("lead over the runner-up",)
    jackknife = False

    def __init__(self, live: FittedModel, layers: Layers) -> None:
        super().__init__(live, layers)
        with running(live.model()) as model:  # which finds the scale of its logits
            self.head, held = model.head, self.fit.residuals.held_anchors()
        targets = {
            name: self.head.gradients(anchor.tokens).to(self.fit.directions)
            for name in ("predicted", "runner-up")
            if (anchor := held.get(name)) is not None and anchor.tokens is not None
        }
        if "predicted" not in targets:
            raise Refusal("Contributions need the predicted tokens: pass tokens= to Residuals.")
        self.readers = {"predicted logit": targets["predicted"]}
        if "runner-up" in targets:
            self.readers["lead over the runner-up"] = targets["predicted"] - targets["runner-up"]

    def formula(self, cloud: Cloud) -> Table:
        return self._added(cloud, {bin: bin for bin in PARTS})

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        yield from points("random bin", self._added(cloud, dict.fromkeys("DS", "random")))

    def _added(self, cloud: Cloud, sources: dict[str, str]) -> Table:
        parts = split(cloud.states, self.fit.subspaces(cloud.blocks), cloud.anchors)
        scale = self.head.scale(parts.state)
        return {
            (bin, name): (dot(parts[source], reader) * scale).mean(dim=(1, 2))
            for bin, source in sources.items()
            for name, reader in self.readers.items()
        }
