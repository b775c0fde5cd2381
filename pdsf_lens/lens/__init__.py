"""The front object, and the call that makes one. Formulas and loops live further down."""

from pdsf_lens.lens.front import Lens, fit

__all__ = ["Lens", "fit"]
