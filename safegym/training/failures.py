"""The ways in which a fit can fail."""


class FitError(RuntimeError):
    """A fit gave no CBF."""


class EmptySetError(FitError):
    """It found no safe state."""
