"""Scores as they are printed."""

import math


def digits(value: float, like: float = 0.0) -> str:
    """Two decimals, or as many as show two significant digits of it, or of `like`: as a rule, a difference."""
    size = abs(like or value)
    places = max(2, 1 - math.floor(math.log10(size))) if 0 < size < math.inf else 2
    return f"{value:.{places}f}" if places <= 8 else f"{value:.3g}"
