"""Games as users write them."""

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

import gpu_envs


class Nim(AECEnv):
    """Take 1 or 2 stones, and the last one wins. With `toll`, each stone costs that much, which the next player gets.

    With `again`, taking 2 earns another turn. With three players, one who takes 2 from a pile of 5 is out.
    """

    metadata = {"name": "nim", "is_parallelizable": True}  # noqa: RUF012 (as copied from a tutorial, and not true)

    def __init__(self, stones=7, players=2, toll=0.0, again=False, unlike=False, accumulates=True, limit=0):
        super().__init__()
        self.possible_agents = [f"player_{i}" for i in range(players)]
        self.stones, self.toll, self.again, self.unlike = stones, toll, again, unlike
        self.accumulates, self.limit = accumulates, limit

    def observation_space(self, agent):
        return spaces.Discrete(self.stones + 1 + 3 * (self.unlike and agent == "player_1"))

    def action_space(self, agent):
        return spaces.Discrete(2 + (self.unlike and agent == "player_1"))

    def observe(self, agent):
        return self.left

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = self.possible_agents[:], self.possible_agents[0]
        self.left, self.moves = self.stones, 0
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[mover := self.agent_selection] or self.truncations[mover]:
            return self._was_dead_step(action)
        following, taken = self.agents[(self.agents.index(mover) + 1) % len(self.agents)], min(action + 1, self.left)
        self._cumulative_rewards[mover] = 0
        self._clear_rewards()
        self.terminations[mover] = len(self.agents) == 3 and (self.left, taken) == (5, 2)
        self.left, self.moves = self.left - taken, self.moves + 1
        self.rewards[mover], self.rewards[following] = -self.toll * taken, self.toll * taken
        if not self.left:
            self.rewards = {name: paid + (1 if name == mover else -1) for name, paid in self.rewards.items()}
            self.terminations = dict.fromkeys(self.agents, True)
        elif self.moves == self.limit:
            self.truncations = dict.fromkeys(self.agents, True)
        self.agent_selection = mover if self.again and taken == 2 else following
        if self.accumulates:
            self._accumulate_rewards()
        self._deads_step_first()


class Pennies(ParallelEnv):
    """For five rounds, player_0 wins if the two coins match."""

    metadata = {"name": "pennies"}  # noqa: RUF012
    possible_agents = ["player_0", "player_1"]  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Box(0, 5, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def seen(self):
        return {name: np.float32([self.round, seat]) for seat, name in enumerate(self.possible_agents)}

    def reset(self, seed=None, options=None):
        self.agents, self.round = self.possible_agents[:], 0
        return self.seen(), {name: {} for name in self.agents}

    def step(self, actions):
        self.round += 1
        gain, names = 1.0 if actions["player_0"] == actions["player_1"] else -1.0, self.possible_agents
        self.agents = names[:] * (self.round < 5)
        ends = dict.fromkeys(names, self.round == 5), dict.fromkeys(names, False)
        return self.seen(), {"player_0": gain, "player_1": -gain}, *ends, {name: {} for name in names}


class Tug(gpu_envs.BatchedEnv):
    """Both see only the move's number, which starts at 0 or 1. Action 1 pays the left, and action 0 the right."""

    def __init__(self, num_envs, device, longest_wait=None):
        super().__init__(num_envs, device, spaces.Box(0, 5, (1,)), spaces.Discrete(2), players=("left", "right"))
        self.longest_wait = longest_wait

    def initial_state(self):
        number = torch.randint(2, (self.num_envs,), device=self.device)
        return {"number": number, "player": torch.zeros_like(number)}

    def transition(self, state, action):
        gain = 2.0 * action - 1
        after = {"number": state["number"] + 1, "player": 1 - state["player"]}
        return after, torch.stack([gain, -gain], dim=1), (after["number"] >= 4)

    def observe(self, state):
        return state["number"][:, None].float()

    def info(self, state):
        return {"player": state["player"]}


def take_one(obs):
    return np.zeros(len(obs), int)


def heads(obs):
    return np.zeros(obs.shape[:2], int)
