"""Telling the sensors' noise from model error: noise that enters one residual leaves the next with the other sign."""

import numpy as np

from safegym.arrays import Flags, Floats
from safegym.identification.logs import Logs, sums

_SIGNIFICANT = 3.0
"""In standard errors."""
_KURTOSES, _SPREADS = (-0.85, -0.35), (2.0, 3.6)
"""Noise with the tails of uniform noise, or of normal noise, is bounded at so many standard deviations."""
_WIDEST = 5.0
"""In standard deviations. A peak beyond is left to the disturbance."""
_TREND = 5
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
    """The summed residuals are the noise plus a slow trend, so what that trend leaves shows the noise's tails."""
    spread, path, whole = deviations(logs, residuals, steps), np.cumsum(residuals * steps, 0), logs.whole(steps, _TREND)
    weights = np.eye(_TREND)[0] - 1 / _TREND
    left = (np.roll(path, _TREND // 2, 0) - sums(path, _TREND) / _TREND) * whole
    kurtosis = (left**4).sum(0) * whole.sum(0) / (np.square(left).sum(0) ** 2 + 1e-300) - 3
    # Taking away the trend mixes samples, which brings any noise nearer to normal.
    kurtosis *= np.square(weights).sum() ** 2 / (weights**4).sum()
    peak = weights[0] * abs(left).max(0)
    found = peak.clip(spread * np.interp(kurtosis, _KURTOSES, _SPREADS), spread * _WIDEST)
    quaternion = logs.system.region.quaternion
    # Normalising hides the noise of whichever component is largest.
    found[quaternion] = found[quaternion].max(initial=0)
    return found
