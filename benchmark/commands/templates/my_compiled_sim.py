"""One copy of a simulator in plain Python, which is compiled: push a damped mass on a line to the origin.

    pip install numba
    gatherrl check-env my_compiled_sim.py:MySim
    python ppo_gpu.py --env-id my_compiled_sim.py:MySim --env-kwargs damping=0.2

The methods may use `if`, loops, `math`, helper functions, NumPy arrays and random draws. Whatever they assign to self
is the state of one copy. The constructor is not compiled, so it may read files and use any library.
"""

import math

import numpy as np
from gymnasium import spaces

from gpu_envs import CompiledEnv

TIME_STEP = 0.1


class MySim(CompiledEnv):
    max_episode_steps = 100
    scores = ("success",)

    def __init__(self, damping: float = 0.5, gusts: float = 0.1) -> None:
        self.observation_space = spaces.Box(-math.inf, math.inf, (2,))
        self.action_space = spaces.Box(-1.0, 1.0, (1,))
        self.damping, self.gusts = damping, gusts

    def reset(self) -> None:
        self.position = self.np_random.uniform(-2, 2)
        self.velocity = 0.0
        self.success = False

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        force = action[0] - self.damping * self.velocity + self.np_random.normal(0, self.gusts)
        self.velocity += TIME_STEP * force
        self.position += TIME_STEP * self.velocity
        if abs(self.position) < 0.05 and abs(self.velocity) < 0.1:
            self.success = True
        return -abs(self.position), self.success

    def observe(self, obs: np.ndarray) -> None:
        obs[:] = self.position, self.velocity
