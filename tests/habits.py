"""Simulators with the habits of real ones. In most, going through the open door pays 1 in each of 5 steps."""

import gymnasium
import numpy as np
import pettingzoo
import torch
from gymnasium import spaces

import gpu_envs

DOORS = spaces.Box(0, 1, (3,), np.float32)


class Doors(gymnasium.Env):
    observation_space, action_space = DOORS, spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.door = 0, int(self.np_random.integers(3))
        return self.look(), self.report()

    def step(self, action):
        self.paid = float(self.chosen(action) == self.door)
        self.time, self.door = self.time + 1, int(self.np_random.integers(3))
        return self.look(), self.paid, self.time == 5, False, self.report()

    def look(self):
        return np.float32(np.arange(3) == self.door)

    def chosen(self, action):
        assert self.action_space.contains(action), action
        return action

    def report(self):
        return {}


WORLD = {"made": 0}


class InModule(Doors):
    door = property(lambda self: WORLD["door"], lambda self, door: WORLD.update(door=door))


class InClass(Doors):
    """Only its clock is shared."""

    time = property(lambda self: InClass.clock, lambda self, time: setattr(InClass, "clock", time))


class Unseeded(InModule):
    def reset(self, *, seed=None, options=None):
        self.np_random = np.random.default_rng()
        WORLD["resets"] = WORLD.get("resets", 0) + 1
        return super().reset()


class Counted(Doors):
    """With `licences`, no more than that many can be made in one process."""

    def __init__(self, licences=None):
        WORLD["made"] += 1
        if licences and WORLD["made"] > licences:
            raise OSError("the engine is in use")


class Globally(Doors):
    """It draws from NumPy's global generator, which does no harm."""

    def look(self):
        return super().look() * np.float32(np.random.rand())


class Locked(Doors):
    """The door before the open one is locked, and `place` says where that is told."""

    def __init__(self, place, start=0, levers=False):
        self.place, self.start, self.levers = place, start, levers
        self.action_space = (
            spaces.MultiDiscrete([3, 2], start=[start, 0]) if levers else spaces.Discrete(3, start=start)
        )
        if place == "observation":
            self.observation_space = spaces.Dict(doors=DOORS, action_mask=spaces.MultiBinary(3 + 2 * levers))
        if place == "method":
            self.action_masks = self.unlocked

    def unlocked(self):
        return np.int8([*(np.arange(3) != (self.door - 1) % 3), *[0, 1] * self.levers])

    def look(self):
        return (
            {"doors": super().look(), "action_mask": self.unlocked()} if self.place == "observation" else super().look()
        )

    def report(self):
        told = self.time >= {"info": 0, "steps": 1, "late": 3}.get(self.place, 9)
        return {"action_mask": self.unlocked()} if told else {}

    def chosen(self, action):
        return np.ravel(super().chosen(action))[0] - self.start


def locked(**kwargs):
    return gymnasium.wrappers.TimeLimit(gymnasium.Wrapper(Locked(**kwargs)), 9)


def vector(num_envs, of, mode="NEXT_STEP", kind="sync", **kwargs):
    makers, mode = [lambda: globals()[of](**kwargs)] * num_envs, gymnasium.vector.AutoresetMode[mode]
    if kind == "unshared":
        return gymnasium.vector.AsyncVectorEnv(makers, shared_memory=False, autoreset_mode=mode)
    env = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    return gymnasium.vector.VectorWrapper(env) if kind == "wrapped" else env


class MaskedLever(Doors):
    action_space = spaces.Box(0, 1, (1,))

    def report(self):
        return {"action_mask": [True, False]}


class Rounded(Doors):
    observation_space = spaces.Dict(inner=spaces.Dict(doors=spaces.Box(0, 1, (3,), np.int8)))

    def look(self):
        return {"inner": {"doors": super().look() / 4}}


class Numbered(Doors):
    action_space = spaces.Box(10, 12, (1,), np.int32)

    def chosen(self, action):
        return super().chosen(action)[0] - 10


class Pushed(Doors):
    """A door opens only if it is pushed."""

    action_space = spaces.Dict(door=spaces.Discrete(3, start=1), push=spaces.Tuple([spaces.Box(-2, 2, (1,))]))

    def chosen(self, action):
        return super().chosen(action)["door"] - 1 if action["push"][0][0] > 0 else None


class Reporting(Doors):
    """It succeeds if its last step pays. Only then does it give `costs/fuel`."""

    def __init__(self, name="is_success"):
        self.name = name

    def report(self):
        info = {"time": self.time, "label": "text"} if self.time else {}
        if self.time == 5:
            info |= {self.name: bool(self.paid)} | ({"costs": {"fuel": 7.0}} if self.paid else {})
        return info


class Robot(Doors):
    """`friction` is 2 in its observation, and `wind` is 3 in the info of its steps."""

    def __init__(self, name="friction"):
        self.name, self.observation_space = name, spaces.Dict({"state": DOORS, name: spaces.Box(0, 9, (1,))})

    def look(self):
        return {"state": super().look(), self.name: np.float32([2])}

    def report(self):
        return {"wind": 3.0} if self.time else {}


class Old(Doors):
    def reset(self):
        return super().reset()[0]

    def step(self, action):
        obs, reward, done, _, info = super().step(action)
        return obs, reward, done, info | {"TimeLimit.truncated": bool(reward)}


def wrapped_old():
    return gpu_envs.FromGym(Old())


class Team(pettingzoo.ParallelEnv):
    """Each agent has a simulator of its own."""

    possible_agents = ("walker_0", "walker_1")

    def __init__(self, of="Doors", habit=None, **kwargs):
        self.each, self.habit = {name: globals()[of](**kwargs) for name in self.possible_agents}, habit

    def observation_space(self, agent):
        return self.each[agent].observation_space

    def action_space(self, agent):
        return self.each[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.each)
        return self.by_agent(env.reset(seed=seed and seed + index) for index, env in enumerate(self.each.values()))

    def step(self, actions):
        obs, rewards, ends, cuts, infos = self.by_agent(env.step(actions[name]) for name, env in self.each.items())
        if self.habit == "all_key":
            ends = dict.fromkeys(ends, False) | {"__all__": all(ends.values())}
        elif all(ends.values()):
            self.agents = []
        return obs, rewards, ends, cuts, infos

    def state(self):
        if self.habit != "state":
            raise NotImplementedError
        return np.float32([self.each[self.agents[0]].door])

    def by_agent(self, results):
        return tuple(dict(zip(self.each, values, strict=True)) for values in zip(*results, strict=True))


class Tuples(gymnasium.Env):
    observation_space, action_space = spaces.Tuple([DOORS] * 2), spaces.Tuple([Doors.action_space] * 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.team = Team()
        return tuple(self.team.reset(int(self.np_random.integers(1, 2**30)))[0].values()), {}

    def step(self, actions):
        obs, rewards, *_ = self.team.step(dict(zip(self.team.agents, actions, strict=True)))
        return tuple(obs.values()), list(rewards.values()), not self.team.agents, False, {}


class Halls(gpu_envs.BatchedEnv):
    """`Doors`, batched."""

    seen, acted = DOORS, spaces.Discrete(3)

    def __init__(self, num_envs, device="cpu"):
        super().__init__(num_envs, device, self.seen, self.acted, max_episode_steps=5)

    def initial_state(self):
        return {"door": torch.randint(3, (self.num_envs,), device=self.device)}

    def transition(self, state, action):
        paid = self.chosen(action) == state["door"]
        return self.initial_state(), paid.float(), torch.zeros_like(paid)

    def observe(self, state):
        return (state["door"][:, None] == torch.arange(3, device=self.device)).float()

    def chosen(self, action):
        return action


class Sideways(Halls):
    def observe(self, state):
        return super().observe(state).T


class RoundedHalls(Halls):
    seen = spaces.Dict(doors=spaces.Box(0, 1, (3,), np.uint8))

    def observe(self, state):
        return {"doors": super().observe(state) / 4}


class NestedHalls(Halls):
    seen = spaces.Dict(door=spaces.Discrete(3), privileged=spaces.Box(0, 9, (1,)), friction=spaces.Box(0, 9, (1,)))
    acted = spaces.Dict(door=spaces.Discrete(3), lever=spaces.Discrete(2))

    def observe(self, state):
        ones = torch.ones(self.num_envs, 1, device=self.device)
        return {"door": state["door"], "privileged": 5 * ones, "friction": 2 * ones}

    def chosen(self, action):
        return action["door"]

    def info(self, state):
        mask = torch.arange(5, device=self.device) != (state["door"][:, None] + 1) % 3
        return {"action_mask": mask, "success": state["door"] >= 0, "height": torch.full_like(state["door"], 8)}


class ScoredHalls(Halls):
    def scores(self, state):
        return {"return": state["door"] * 0 + 50.0, "wait": torch.where(state["door"] == 2, 6.0, torch.nan)}


class Slider(gymnasium.Env):
    """Slide to a mark. Arriving pays 2 and, if `ends`, ends the episode. Pushing costs `toll`, which `info` tells."""

    action_space = line = spaces.Box(-1, 1, (1,), np.float32)
    observation_space = spaces.Dict(achieved_goal=line, desired_goal=line)

    def __init__(self, ends=True, toll=0.0):
        self.ends, self.toll = ends, toll

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.spots = 0, self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        return dict(zip(self.observation_space, self.spots, strict=True)), {}

    def step(self, action):
        self.steps, self.spots[0] = self.steps + 1, (self.spots[0] + action / 8).clip(-1, 1)
        info = {"push": abs(float(action[0]))} if self.toll else {}
        reward = self.compute_reward(*self.spots[:, None], [info])[0]
        obs = dict(zip(self.observation_space, self.spots, strict=True))
        return obs, reward, bool(self.ends and reward > 1), self.steps == 30, info

    def compute_reward(self, achieved, desired, infos):
        tolls = self.toll and self.toll * np.array([info["push"] for info in infos])
        return 2 * (np.abs(achieved - desired)[:, 0] < 0.07) - tolls


class Tripled(gymnasium.RewardWrapper):
    def __init__(self, mended=False):
        super().__init__(Slider())
        if mended:
            self.compute_reward = lambda *given: 3 * self.env.compute_reward(*given)

    def reward(self, reward):
        return 3 * reward
