"""lbforaging beside the port: its speed, and its version 1, which needs a Gym that no longer installs."""

import itertools
from typing import Any

import gymnasium
import numpy as np
import torch
from lbforaging.foraging import ForagingEnv

import gpu_envs
from gpu_buffers.run import accelerate

from ..speed.workers.timing import seconds_of

COPIES = 1024


class FirstVersion(ForagingEnv):
    """lbforaging 2.0 with the food levels of version 1."""

    def spawn_food(self, max_num_food: int, min_levels: Any, max_levels: Any) -> None:
        """Version 1 never draws the highest level, unless it is the only one."""
        highest = max_levels if self.force_coop else np.maximum(min_levels, max_levels - 1)
        super().spawn_food(max_num_food, min_levels, highest)


def main() -> None:
    """Print the steps a second of lbforaging and of the port on 8x8-2p-2f-coop, resets included."""
    original, random = gymnasium.make("Foraging-8x8-2p-2f-coop-v3").unwrapped, np.random.default_rng(0)
    actions = itertools.cycle(random.integers(6, size=(1000, 2)).tolist())
    original.reset(seed=0)
    port = gpu_envs.make("foraging", COPIES)
    port.reset(seed=0)
    step = accelerate(lambda: port.step(torch.randint(6, (COPIES, 2))), "graph", torch.device("cpu"))
    seconds_of(step, 300)  # recording and compiling
    for _ in range(3):
        theirs = 1 / seconds_of(lambda: original.step(next(actions))[2] and original.reset(), 5000)
        ours = COPIES / seconds_of(step, 500)
        print(f"lbforaging {theirs:,.0f}, foraging {ours:,.0f}: {ours / theirs:.0f} times")


if __name__ == "__main__":
    main()
