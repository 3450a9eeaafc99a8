"""Simulators whose every real step pays 1 and changes what is seen, and whose worker crashes on request."""

import contextlib
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

LENGTH = 4


def crash_if_asked():
    """Each file `CRASH.*` in the current folder makes one step fail."""
    for file in Path().glob("CRASH.*"):
        with contextlib.suppress(FileNotFoundError):
            file.unlink()
            raise ZeroDivisionError("the solver failed")


class Ticker(gymnasium.Env):
    """It shows the time, or the last two times as frames."""

    def __init__(self, box=False, frames=False):
        self.action_space, self.frames = spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(2), frames
        self.observation_space = spaces.Box(0, 255, (2, 16, 16), np.uint8) if frames else spaces.Box(0, LENGTH, (1,))

    def see(self):
        if self.frames:
            return np.uint8([max(self.time - 1, 0), self.time])[:, None, None].repeat(16, 1).repeat(16, 2)
        return np.float32([self.time])

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.see(), {}

    def step(self, action):
        crash_if_asked()
        self.time += 1
        return self.see(), 1.0, self.time == LENGTH, False, {}


class Tickers(ParallelEnv):
    metadata, possible_agents = {}, ["player_0", "player_1"]

    def __init__(self):
        self.ticker = Ticker()

    def observation_space(self, agent):
        return self.ticker.observation_space

    def action_space(self, agent):
        return self.ticker.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return tuple(dict.fromkeys(self.agents, each) for each in self.ticker.reset())

    def step(self, actions):
        step = self.ticker.step(0)
        self.agents = [] if step[2] else self.agents
        return tuple(dict.fromkeys(self.possible_agents, each) for each in step)
