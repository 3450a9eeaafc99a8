"""Small simulators with known behaviour. Tests name them by this file's path, as a user would."""

import contextlib
import os
import subprocess
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from pettingzoo import ParallelEnv


class Counter(gymnasium.Env):
    """Counts from 0 in one array that it reuses. The episode ends at `end`, or at 1 if the action is 1."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, end=3, truncates=False):
        self.count, self.end, self.truncates = np.zeros(1, np.float32), end, truncates

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        over = bool(self.count[0] >= self.end or action == 1)
        return self.count, 1.0, over and not self.truncates, over and self.truncates, {}


class Copying(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return obs.copy()


def vector(num_envs, mode, kind="sync", **kwargs):
    # Gymnasium itself loses the final observation of a simulator that reuses its array.
    makers = [lambda: Copying(Counter(**kwargs))] * num_envs
    vector_class = AsyncVectorEnv if kind == "async" else SyncVectorEnv
    env = vector_class(makers, copy=False, autoreset_mode=AutoresetMode[mode])
    return VectorWrapper(env) if kind == "wrapped" else env


class NativeVector(VectorEnv):
    """The counter, batched in NumPy. It resets on the next step and knows no reset mask."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, num_envs, truncates=False):
        self.num_envs, self.truncates = num_envs, truncates

    def reset(self, *, seed=None, options=None):
        self.count, self.over = np.zeros((self.num_envs, 1), np.float32), np.zeros(self.num_envs, bool)
        return self.count, {}

    def step(self, actions):
        playing = ~self.over
        self.count[:, 0] = np.where(playing, self.count[:, 0] + 1, 0)
        self.over = playing & ((self.count[:, 0] == 3) | (actions == 1))
        return self.count, playing * 1.0, self.over & (not self.truncates), self.over & self.truncates, {}


def fixed_vector():
    return SyncVectorEnv([Counter] * 2)


class Pair(ParallelEnv):
    """The counter for two agents."""

    possible_agents: ClassVar = ["a_0", "a_1"]

    def __init__(self, truncates=False):
        self.counter = Counter(truncates=truncates)

    def observation_space(self, agent):
        return Counter.observation_space

    def action_space(self, agent):
        return Counter.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return tuple(dict.fromkeys(self.agents, value) for value in self.counter.reset())

    def step(self, actions):
        result = self.counter.step(actions["a_0"])
        self.agents = [] if result[2] or result[3] else self.agents
        return tuple(dict.fromkeys(self.possible_agents, value) for value in result)


class Hunt(ParallelEnv):
    """Unlike agents with masks. The hare is out after one step, and the fox runs out of time after three."""

    possible_agents: ClassVar = ["fox_0", "hare_0"]

    def observation_space(self, agent):
        if agent == "hare_0":
            return spaces.Discrete(3)
        return spaces.Dict({"observation": spaces.Box(1, 9, (2,)), "action_mask": spaces.MultiBinary(2)})

    def action_space(self, agent):
        return spaces.Discrete(2, start=5) if agent == "fox_0" else spaces.Discrete(4)

    def look(self):
        fox = {"observation": np.array([self.time + 1, 9]), "action_mask": np.array([self.time % 2, 1])}
        both = {"fox_0": (fox, {}), "hare_0": (self.time, {"action_mask": np.array([1, 1, 0, 1])})}
        return ({name: both[name][part] for name in self.agents} for part in (0, 1))

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return tuple(self.look())

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        obs, infos = self.look()
        self.agents = ["fox_0"] if self.time < 3 else []
        out, late = {name: name == "hare_0" for name in obs}, dict.fromkeys(obs, self.time == 3)
        return obs, {name: float(action) for name, action in actions.items()}, out, late, infos


class Relay(ParallelEnv):
    """A team that needs memory and masks. The cue shows only at the start, and the last agent must repeat it later.

    The first agent is out after one step. Action 2 is masked, and a simulator that gets it fails.
    """

    possible_agents: ClassVar = ["agent_0", "agent_1"]

    def observation_space(self, agent):
        return spaces.Box(-1, 3, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def look(self):
        obs = np.float32([self.time, (2 * self.cue - 1) * (self.time == 0)])
        return dict.fromkeys(self.agents, obs), {name: {"action_mask": [1, 1, 0]} for name in self.agents}

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.cue = list(self.possible_agents), 0, np.random.randint(2)
        return self.look()

    def step(self, actions):
        assert 2 not in actions.values()
        self.time += 1
        obs, infos = self.look()
        out = {name: name == "agent_0" or self.time == 3 for name in obs}
        self.agents = [name for name in obs if not out[name]]
        return obs, {"agent_1": 2.0 * (self.time == 3 and actions["agent_1"] == self.cue)}, out, {}, infos


class Echo(gymnasium.Env):
    """Has the spaces that it is given, shows `obs` or a sample, and insists on valid actions."""

    def __init__(self, observation_space=Counter.observation_space, action_space=Counter.action_space, obs=None):
        self.observation_space, self.action_space, self.fixed, self.steps = observation_space, action_space, obs, 0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.shown = self.observation_space.sample() if self.fixed is None else self.fixed
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.received, self.steps = action, self.steps + 1
        return self.reset()[0], np.ones(1), False, self.steps % 4 == 0, {}


class Noise(gymnasium.Env):
    """Shows a draw from its own generator, and one from NumPy's global one."""

    observation_space = spaces.Box(0, 1, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([self.np_random.random(), np.random.rand()]), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


class Fragile(Counter):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, action):
        if self.how == "exit":
            os._exit(7)
        if self.how == "old":
            return self.count, 0.0, False, {}
        raise ZeroDivisionError("the solver failed")


class Cue(gymnasium.Env):
    """The cue shows only at the start, and must be repeated in the third step. Action 2 is masked, and fails."""

    observation_space = spaces.Box(-1, 3, (2,))
    action_space = spaces.Discrete(3)

    def look(self):
        return np.float32([self.time, (2 * self.cue - 1) * (self.time == 0)]), {"action_mask": np.int8([1, 1, 0])}

    def reset(self, *, seed=None, options=None):
        self.time, self.cue = 0, np.random.randint(2)
        return self.look()

    def step(self, action):
        assert action != 2
        self.time += 1
        obs, info = self.look()
        return obs, float(self.time == 3 and action == self.cue), self.time == 3, False, info


class Slider(gymnasium.Env):
    """A goal task in Gymnasium-Robotics' convention: slide to a point on a line, in at most five steps."""

    observation_space = spaces.Dict(
        [(name, spaces.Box(-20, 20, (1,))) for name in ("observation", "desired_goal", "achieved_goal")]
    )
    action_space = spaces.Box(-1, 3, (1,))

    def look(self):
        return {"observation": np.float32([self.time]), "achieved_goal": self.position, "desired_goal": self.goal}

    def compute_terminated(self, achieved, desired, info):
        return np.abs(achieved - desired)[..., 0] < 0.1

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def reset(self, *, seed=None, options=None):
        self.time, (self.position, self.goal) = 0, np.float32(4 * np.random.rand(2, 1))
        return self.look(), {}

    def step(self, action):
        self.time, self.position = self.time + 1, self.position + action
        goals = self.position, self.goal, {}
        return self.look(), self.compute_reward(*goals), self.compute_terminated(*goals), self.time == 5, {}


class Unreliable(Counter):
    """Each file `TROUBLE.*` in the current folder makes one second step go wrong, in the way that it names."""

    def __init__(self, end=3, truncates=False, helper=False):
        super().__init__(end, truncates)
        self.helper = helper and subprocess.Popen(["sleep", "600"])

    def step(self, action):
        for file in sorted(Path().glob("TROUBLE.*")) if self.count[0] == 1 else ():
            with contextlib.suppress(FileNotFoundError):
                file.unlink()
                if "exit" in file.name:
                    os._exit(7)
                while "hang" in file.name:
                    time.sleep(1)
                raise ZeroDivisionError("the solver failed")
        return super().step(0)


class UnreliablePair(Pair):
    def __init__(self):
        self.counter = Unreliable()


class BadStarter(Noise):
    """A file `TROUBLE.reset` makes one reset end its process."""

    def reset(self, *, seed=None, options=None):
        with contextlib.suppress(FileNotFoundError):
            Path("TROUBLE.reset").unlink()
            os._exit(7)
        return super().reset(seed=seed)


class Sleeper(Counter):
    """Action 1 takes until a file `WAKE` exists."""

    def step(self, action):
        while action and not Path("WAKE").exists():
            time.sleep(0.005)
        return super().step(0)
