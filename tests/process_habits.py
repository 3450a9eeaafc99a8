"""Simulators that do something to their process, their arguments or their rewards."""

import os
import random
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces, wrappers
from pettingzoo.utils import BaseParallelWrapper

from gpu_envs.sources import find

Doors, Halls, Slider, Team = (
    find(f"{Path(__file__).with_name('habits.py')}:{name}")[0] for name in ("Doors", "Halls", "Slider", "Team")
)


class Pops(Doors):
    def __init__(self, config):
        self.prize = config["prizes"].pop()

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.prize * reward, *rest


class PopsInBatch(Halls):
    def __init__(self, num_envs, device, config):
        super().__init__(num_envs, device)
        self.prize = config["prizes"].pop()


class Seeds(Doors):
    """Every episode has the same rewards, from all three global generators."""

    def reset(self, *, seed=None, options=None):
        torch.manual_seed(42), np.random.seed(42), random.seed(42)
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(torch.randn(())) + np.random.randn() + random.gauss(0, 1), *rest


class Meddles(Doors):
    def __init__(self):
        torch.set_default_dtype(torch.float64)

    def step(self, action):
        obs, paid, *rest = super().step(action)
        x = torch.tensor(paid, requires_grad=True)
        (x**2 / 2).backward()
        assert x.dtype == torch.float64
        torch.use_deterministic_algorithms(True)
        return obs, float(x.grad), *rest


class InFolder(Doors):
    """It keeps its door in a file. `when` it enters a folder: a new one, or else `engine`."""

    door = property(lambda self: int(Path("door").read_text()), lambda self, door: self.write(door))

    def __init__(self, when="made", is_new=True):
        self.when, self.folder = when, os.path.abspath(tempfile.mkdtemp(dir=".") if is_new else "engine")
        if when == "made":
            os.chdir(os.path.relpath(self.folder))

    def reset(self, *, seed=None, options=None):
        if self.when == "reset":
            os.chdir(self.folder)
        return super().reset(seed=seed)

    def write(self, door):
        Path(draft := f"draft{os.getpid()}").write_text(str(door))
        os.replace(draft, "door")


class TextInFolder(InFolder):
    observation_space = action_space = spaces.Text(1, charset="012")

    def look(self):
        torch.manual_seed(42)
        return str(self.door)

    def chosen(self, action):
        return int(action)


class Engine:
    door = 0


class UnseededWithEngine(Doors):
    parts = (Engine(),)
    door = property(lambda self: self.parts[0].door, lambda self, door: setattr(self.parts[0], "door", door))

    def reset(self, *, seed=None, options=None):
        self.np_random = np.random.default_rng()
        return super().reset()


class OnlyUnseeded(Doors):
    reset = lambda self, *, seed=None, options=None: Doors.reset(self, seed=int.from_bytes(os.urandom(4)))  # noqa: E731


class Moments:
    def __init__(self):
        self.mean, self.var, self.count = 0.0, 1.0, 0


class Standardise(BaseParallelWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.moments = {name: Moments() for name in env.possible_agents}


class VecNormalize(gymnasium.Wrapper):
    """With the attributes of Stable-Baselines3's."""

    def __init__(self, env, training=True, norm_reward=True):
        super().__init__(env)
        self.obs_rms, self.ret_rms, self.training, self.norm_reward = Moments(), Moments(), training, norm_reward


def normalised(kind, **kwargs):
    if kind == "team":
        return Standardise(Team())
    if kind == "frozen":
        (env := wrappers.NormalizeObservation(Doors())).update_running_mean = False
        return env
    wrapper = {"observation": wrappers.NormalizeObservation, "reward": wrappers.NormalizeReward, "sb3": VecNormalize}
    return wrappers.RecordEpisodeStatistics(wrapper[kind](Doors(), **kwargs))


def normalised_vector(num_envs, kind):
    if kind == "outside":
        return wrappers.vector.NormalizeReward(gymnasium.vector.SyncVectorEnv([Doors] * num_envs))
    vector = gymnasium.vector.SyncVectorEnv if kind == "sync" else gymnasium.vector.AsyncVectorEnv
    return vector([lambda: wrappers.NormalizeObservation(Doors())] * num_envs)


def pendulum(limit=None):
    return gymnasium.make("Pendulum-v1", max_episode_steps=limit)


def limited_inside():
    return gymnasium.Wrapper(wrappers.TimeLimit(Doors(), 3))


class MoverAlone(Team):
    """Only the one whose turn it is gets an observation."""

    def reset(self, seed=None, options=None):
        obs, infos = super().reset(seed)
        return self.for_mover(obs), infos

    def step(self, actions):
        obs, *rest = super().step(actions)
        return self.for_mover(obs), *rest

    def for_mover(self, obs):
        mover = self.possible_agents[self.each["walker_0"].time % 2]
        return {mover: obs[mover]}


class Costly(Slider):
    """Pushing left costs 1, and arriving pays `bonus` more. `compute_reward` knows of neither, unless it is `told`."""

    def __init__(self, bonus=0.0, told=False):
        super().__init__()
        self.bonus, self.told = bonus, told

    def step(self, action):
        obs, reward, arrived, *rest = super().step(action)
        return obs, reward - float(action[0] < 0) + self.bonus * (arrived and not self.told), arrived, *rest

    def compute_reward(self, achieved, desired, infos):
        return super().compute_reward(achieved, desired, infos) * (1 + self.told * self.bonus / 2)
