"""A task with known values, in every form that a script may support."""

import numpy as np
import torch
from gymnasium import spaces
from support import module_of

import gpu_envs

ACTIONS = {
    "discrete": spaces.Discrete(3),
    "multi_discrete": spaces.MultiDiscrete([3, 3]),
    "box": spaces.Box(np.float32([2, -7]), np.float32([5, -6])),
    "unbounded": spaces.Box(-np.inf, np.inf, (2,)),
}
TEAMS = {"one agent": (), "one team": ("a", "a"), "teams": ("a", "b"), "players": "turns"}


def action_space(actions, teams):
    space = ACTIONS[actions]
    if not teams:
        return space
    if isinstance(space, spaces.Box):
        return spaces.Box(np.stack([space.low] * len(teams)), np.stack([space.high] * len(teams)))
    return spaces.MultiDiscrete([3] * len(teams))


class Probe(gpu_envs.BatchedEnv):
    """Reward 1 for each allowed action, and 0 for any other. The observation is 0 at first, and 1 after that.

    The mask forbids choice 0 and then choice 1, so that a stale one is wrong.
    """

    def __init__(self, num_envs, device, actions="discrete", teams=(), masks=False, images=False, terminates=False):
        players, teams = ("x", "y") * (teams == "turns"), () if teams == "turns" else teams
        space, count = action_space(actions, teams), len(teams)
        self.shape, self.masks, self.images, self.terminates = (count,) if teams else (), masks, images, terminates
        sizes = (2 if isinstance(space, spaces.Box) else 3,) * count
        agents = gpu_envs.Agents(("x", "y"), tuple(teams), (1, 1), sizes) if teams else None
        seen = spaces.Box(0, 255, (1, 16, 16), "uint8") if images else spaces.Box(0, 1, (*self.shape, 1))
        super().__init__(num_envs, device, seen, space, 2, agents, players)
        bounds = (space.low, space.high) if isinstance(space, spaces.Box) else (0, 2)
        self.low, self.high = (torch.tensor(bound, device=self.device) for bound in bounds)

    def initial_state(self):
        return {"started": torch.zeros(self.num_envs, device=self.device)}

    def transition(self, state, action):
        allowed = (action >= self.low) & (action <= self.high)
        if self.masks:
            allowed &= action != state["started"].view(-1, *[1] * (action.dim() - 1))
        reward = allowed.reshape(self.num_envs, *self.shape, -1).all(-1).float()
        reward = reward[:, None].repeat(1, 2) if self.turn_players else reward
        return {"started": torch.ones_like(state["started"])}, reward, (state["started"] > 0) & self.terminates

    def observe(self, state):
        shape = self.single_observation_space.shape
        seen = state["started"].view(-1, *[1] * len(shape)).repeat(1, *shape)
        return (255 * seen).byte() if self.images else seen

    def info(self, state):
        turn = {"player": state["started"].long()} if self.turn_players else {}
        if not self.masks:
            return turn
        shape, mask = self.single_action_space.shape, state["started"][:, None] != torch.arange(3, device=self.device)
        return turn | {"action_mask": mask.view(-1, *[1] * len(shape), 3).repeat(1, *shape, 1)}


def probe_flags(script, **changes):
    """For a form that the script supports, with those changes."""
    supports = module_of(script).SUPPORTS
    actions = "box" if supports.actions == (spaces.Box,) else "discrete"
    kwargs = {"actions": actions, "teams": TEAMS[supports.agents], "images": supports.images} | changes
    return "--env-id probe --env-kwargs " + " ".join(f'"{name}={value}"' for name, value in kwargs.items())
