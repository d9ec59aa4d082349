"""What the filter reports."""

import enum
from typing import Any, NamedTuple


class FilterStatus(enum.IntEnum):
    PASSED = 0
    """The control is the one asked for."""
    CORRECTED = 1
    """The QP changed it, or it was clipped to the limits."""
    BACKUP = 2
    """The check refused the QP's control, so a backup policy acts."""
    UNSAFE = 3
    """No control passed the check, so this one is only a best effort. An admitted state never gets it."""


class FilterResult(NamedTuple):
    """For one state: (nu,), a FilterStatus and a float. For a batch: arrays of (N, nu), (N,) and (N,)."""

    control: Any
    status: Any
    value: Any
    """V at the state; with several CBFs, the least."""
