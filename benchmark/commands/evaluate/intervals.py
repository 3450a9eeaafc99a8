"""95% intervals of a mean."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from gpu_buffers.run.messages.numbers import digits


def t_quantile(degrees: int) -> float:
    """The 97.5% point of Student's t. With t = √degrees · tan(angle), the density is cos(angle)^(degrees − 1)."""
    edges = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95, mass / mass[-1], edges[1:]))


def interval(values: Sequence[float]) -> tuple[float, float]:
    mean, reach = statistics.fmean(values), t_quantile(len(values) - 1) * float(np.std(values, ddof=1))
    return mean - reach / math.sqrt(len(values)), mean + reach / math.sqrt(len(values))


def mean_with_interval(values: Sequence[float], is_share: bool = False) -> str:
    """That of zeros and ones stays within 0 and 1, and so does that of any share."""
    if len(values) < 2:
        return f"{digits(values[0])} (one value gives no interval)"
    low, high = interval(values)
    if {*values} <= {0, 1} and (is_share or len({*values}) == 2):
        low, high = share_interval(int(sum(values)), len(values))
    elif is_share and 0 <= min(values) <= max(values) <= 1:
        low, high = max(low, 0.0), min(high, 1.0)
    mean = statistics.fmean(values)
    return f"{digits(mean)} (95% interval {digits(low, like=mean)} to {digits(high, like=mean)})"


def share_interval(hits: int, count: int) -> tuple[float, float]:
    """Wilson's, which stays within 0 and 1, and has a width even if all or none are hits."""
    z = statistics.NormalDist().inv_cdf(0.975)
    centre, reach = hits + z**2 / 2, z * math.sqrt(hits * (count - hits) / count + z**2 / 4)
    return max(0.0, (centre - reach) / (count + z**2)), min(1.0, (centre + reach) / (count + z**2))
