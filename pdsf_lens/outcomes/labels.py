"""The four outcomes of Guda (2026), and the type of a function that picks one.

>>> OUTCOMES
('Equivalent', 'Variant', 'Frame-shift', 'Failure')
"""

from collections.abc import Callable

EQUIVALENT = "Equivalent"
VARIANT = "Variant"
FRAME_SHIFT = "Frame-shift"
FAILURE = "Failure"
OUTCOMES = (EQUIVALENT, VARIANT, FRAME_SHIFT, FAILURE)
UNLABELLED = "Unlabelled"
"""A Variant or a Frame-shift, in a language whose frames the default cannot read."""

Judge = Callable[[str, str], str]
