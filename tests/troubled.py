"""Simulators that never end, hang, exit, crash or leave a score undefined."""

import ctypes
import signal
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from gpu_envs import BatchedEnv


class Clock(gymnasium.Env):
    """Pays 1 a step for `length` steps. `trouble` comes in the method named `where`; in `step`, at step `at`."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, trouble="", where="step", at=2, pause=0.0):
        self.length, self.trouble, self.where, self.at, self.pause = length, trouble, where, at, pause
        self.pass_through("init")

    def pass_through(self, method):
        if method != self.where or not self.trouble:
            return
        Path("IN_TROUBLE").touch()
        if self.trouble == "exit":
            sys.exit(0)
        if self.trouble == "sleep":
            time.sleep(600)
        if self.trouble == "native":  # a mutex that is taken twice, which no signal interrupts
            library, mutex = ctypes.CDLL(None), (ctypes.c_char * 64)()
            library.pthread_mutex_init(mutex, None)
            for _ in range(2):
                library.pthread_mutex_lock(mutex)
        raise RuntimeError("the engine is gone")

    def reset(self, *, seed=None, options=None):
        self.pass_through("reset")
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        if self.time == self.at:
            self.pass_through("step")
        if self.pause:
            time.sleep(self.pause)
        return np.zeros(1, np.float32), 1.0, self.time == self.length, False, {}

    def close(self):
        self.pass_through("close")


class Batch(BatchedEnv):
    """Episodes of 3 steps. `arrival` is 4 in every fourth environment, and `missing` in the rest."""

    def __init__(self, num_envs, device="cpu", missing="nan", trouble=""):
        super().__init__(num_envs, device, spaces.Box(0, 1, (1,)), spaces.Discrete(2), max_episode_steps=3)
        self.missing, self.trouble = float(missing), trouble

    def initial_state(self):
        return {"row": torch.arange(self.num_envs)}

    def transition(self, state, action):
        if self.trouble == "exit":
            sys.exit()
        return state, torch.ones(self.num_envs), torch.zeros(self.num_envs, dtype=torch.bool)

    def observe(self, state):
        return torch.zeros(self.num_envs, 1)

    def scores(self, state):
        never = torch.full((self.num_envs,), self.missing)
        return {"arrival": torch.where(state["row"] % 4 == 0, 4.0, never), "rescue": never}

    def close(self):
        if self.trouble == "close":
            raise RuntimeError("the engine is gone")


class EndlessEvaluation(Batch):
    """While a file `ENDLESS` exists, an evaluation sends its process SIGTERM, and never ends."""

    def transition(self, state, action):
        if self.evaluating and Path("ENDLESS").exists():
            signal.raise_signal(signal.SIGTERM)
            time.sleep(600)
        return super().transition(state, action)
