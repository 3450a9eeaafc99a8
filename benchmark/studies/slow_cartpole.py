"""A stand-in for a simulator whose steps take uneven time."""

import time
from typing import Any

import gymnasium
import numpy as np


class SlowCartPole(gymnasium.Wrapper[Any, Any, Any, Any]):
    """CartPole-v1, asleep for a log-normal time in each step. The sleeps have no effect on its episodes."""

    def __init__(self, median_ms: float = 5.0, sigma: float = 1.0) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.median, self.sigma, self.delays = median_ms / 1000, sigma, np.random.default_rng()

    def step(self, action: Any) -> Any:
        time.sleep(self.median * self.delays.lognormal(sigma=self.sigma))
        return super().step(action)
