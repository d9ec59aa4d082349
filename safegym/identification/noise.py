"""Telling the sensors' noise from model error: noise that enters one residual leaves the next with the other sign."""

import numpy as np

from safegym.arrays import Flags, Floats
from safegym.identification.logs import Logs, sums

_SIGNIFICANT = 3.0
"""In standard errors."""
_SPREADS = 1.9, 4.5
"""A bound is so many standard deviations: from a little over uniform noise's, to what normal noise rarely passes."""
_TRENDS = 5, 11
_ROUNDING = 1e-6
"""Of a state's range."""


def deviations(logs: Logs, residuals: Floats, steps: Flags) -> Floats:
    """The standard deviation of each state's noise; zero where the logs show none."""
    r0, r1, r2, r3 = (np.roll(residuals, back, 0) for back in range(4))
    # The autocovariance at two steps less that at one, in a form from which slow errors cancel.
    products, whole = (r0 - r3) * (r2 - r1) / 2, logs.whole(steps, 4)
    count = whole.sum(0).clip(1)
    variance = (products * whole).sum(0) / count
    chance = np.sqrt((np.square(products - variance) * whole).sum(0)) / count
    least = np.square(_ROUNDING * (logs.system.region.high - logs.system.region.low))
    return np.sqrt(np.where(variance > np.maximum(_SIGNIFICANT * chance, least), variance, 0.0))


def bounds(logs: Logs, residuals: Floats, steps: Flags) -> Floats:
    """The summed residuals are the noise plus a slow trend, so their peaks about that trend show the noise's tails."""
    spread, path, peaks = deviations(logs, residuals, steps), np.cumsum(residuals * steps, 0), []
    for length in _TRENDS:
        whole = logs.whole(steps, length)
        off = abs(np.roll(path, length // 2, 0) - sums(path, length) / length)
        peaks.append(np.where(whole.any(0), (off * whole).max(0), np.inf))
    found, quaternion = np.min(peaks, 0).clip(*np.outer(_SPREADS, spread)), logs.system.region.quaternion
    # Normalising hides the noise of whichever component is largest.
    found[quaternion] = found[quaternion].max(initial=0)
    return found
