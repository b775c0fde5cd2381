"""The package's own error and warning, by which callers tell them from faults and from noise."""

import warnings


class Refusal(ValueError):
    """A call cannot apply to these arguments, prompts or weights. The message says what to do.

    Any other error is a fault, so a report never takes one for a reason not to test a claim.

    >>> try:
    ...     lens.factor_effects()
    ... except pdsf.Refusal as reason:
    ...     print(str(reason).split(".")[0])
    These prompts have no 0/1 factors
    """


class LensWarning(UserWarning):
    """A call went ahead, but did less than was asked or took a slower way.

    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=pdsf.LensWarning):
    ...     narrow = pdsf.fit(model, prompts[:5], ranks={"D": 12})
    """


def warn(message: str) -> None:
    """Give a `LensWarning`."""
    warnings.warn(message, LensWarning, stacklevel=2)
