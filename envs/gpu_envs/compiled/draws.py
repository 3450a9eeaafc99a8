"""Random numbers from a copy's own stream, under NumPy's names. They give the same in Python and compiled.

Each takes `float` of its arguments, so that an array is refused: one draw would serve all its entries.
"""

import math
from typing import Any

import numpy as np

WORDS, WORD = 4, 0xFFFFFFFF
BELOW_ONE = 1 - 2**-24  # in float32 too
# Above this mean or number of trials, a count is split in two by a draw of its middle event's time.
FEW = 24


def bits(self: Any) -> int:
    """32 of them, by Doty-Humphrey's sfc32. Any four random words are a seed."""
    stream = self._gpu_stream
    a, b, c, count = int(stream[0]), int(stream[1]), int(stream[2]), int(stream[3])
    result = (a + b + count) & WORD
    stream[0], stream[1] = b ^ (b >> 9), (c + (c << 3)) & WORD
    stream[2], stream[3] = (((c << 21) | (c >> 11)) + result) & WORD, (count + 1) & WORD
    return result


def random(self: Any) -> float:
    return min((bits(self) + 0.5) * 2.0**-32, BELOW_ONE)


def uniform(self: Any, low: float = 0.0, high: float = 1.0) -> float:
    return float(low) + (float(high) - float(low)) * random(self)


def standard_normal(self: Any) -> float:
    return math.sqrt(-2.0 * math.log(random(self))) * math.cos(math.tau * random(self))


def normal(self: Any, loc: float = 0.0, scale: float = 1.0) -> float:
    return float(loc) + float(scale) * standard_normal(self)


def lognormal(self: Any, mean: float = 0.0, sigma: float = 1.0) -> float:
    return math.exp(normal(self, mean, sigma))


def exponential(self: Any, scale: float = 1.0) -> float:
    return -float(scale) * math.log(random(self))


def gamma(self: Any, shape: float, scale: float = 1.0) -> float:
    """Marsaglia and Tsang (2000)."""
    if not shape > 0:
        assert shape == 0
        return 0.0
    d = float(shape) + (shape < 1) - 1 / 3
    factor = float(scale) * (random(self) ** (1 / shape) if shape < 1 else 1.0)
    while True:
        x = standard_normal(self)
        root = 1.0 + x / math.sqrt(9.0 * d)
        cube = root * root * root
        if root > 0 and not math.log(random(self)) > x * x / 2 + d * (1.0 - cube + math.log(cube)):
            return factor * d * cube


def beta(self: Any, a: float, b: float) -> float:
    x = gamma(self, a)
    return x / (x + gamma(self, b))


def binomial(self: Any, n: int, p: float) -> int:
    assert n >= 0 and 0 <= p <= 1
    count, left, chance = 0, int(n), float(p)
    while left > FEW:
        rank = (left + 1) // 2
        middle = beta(self, float(rank), float(left + 1 - rank))
        if middle < chance:
            count, left, chance = count + rank, left - rank, (chance - middle) / (1.0 - middle)
        else:
            left, chance = rank - 1, chance / middle
    for _ in range(left):
        count += random(self) < chance
    return count


def poisson(self: Any, lam: float = 1.0) -> int:
    assert 0 <= lam < 1e18
    count, left = 0, float(lam)
    while left > FEW:
        rank = int(0.875 * left)
        time = gamma(self, float(rank))
        if time > left:
            return count + binomial(self, rank - 1, left / time)
        count, left = count + rank, left - time
    least, product = math.exp(-left), random(self)
    while product > least:
        count, product = count + 1, product * random(self)
    return count


def below(self: Any, stop: int) -> int:
    assert stop > 0
    return ((bits(self) >> 1 << 32) | bits(self)) % int(stop)


def integers(self: Any, low: int, high: int | None = None) -> int:
    if high is None:
        return below(self, low)
    return int(low) + below(self, high - low)


def choice(self: Any, a: Any, p: Any = None) -> Any:
    """Of a sequence. The rewriting makes a count into one."""
    if p is None:
        return a[below(self, len(a))]
    left, last = random(self), 0
    for index in range(len(a)):
        if p[index] > 0 and left > 0:
            last = index
        left -= p[index]
    assert len(p) == len(a) and -1.0001 < left < 0.0001
    return a[last]


def shuffle(self: Any, x: np.ndarray) -> None:
    assert x.ndim == 1
    for index in range(1, len(x)):
        other = below(self, index + 1)
        x[index], x[other] = x[other], x[index]


def inclusive(self: Any, a: int, b: int) -> int:
    return integers(self, a, b + 1)


def gauss(self: Any, mu: float = 0.0, sigma: float = 1.0) -> float:
    return normal(self, mu, sigma)


def expovariate(self: Any, lambd: float = 1.0) -> float:
    return exponential(self, 1 / lambd)


OF_BOTH = (random, uniform, choice, shuffle)
OF_NUMPY: dict[str, Any] = {
    **{each.__name__: each for each in (*OF_BOTH, standard_normal, normal, lognormal, exponential, gamma, beta)},
    **{"binomial": binomial, "poisson": poisson, "integers": integers, "randint": integers},
    **{"rand": random, "randn": standard_normal},
}
OF_PYTHON: dict[str, Any] = {
    **{each.__name__: each for each in (*OF_BOTH, gauss, expovariate)},
    **{"normalvariate": gauss, "randint": inclusive, "randrange": integers},
}
