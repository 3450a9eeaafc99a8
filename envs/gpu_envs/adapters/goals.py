"""Goals for hindsight replay, from a Gymnasium simulator."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..errors import EnvError
from ..interface import Goals
from ..interface.on_host import on_host


def goals_of(env: Any) -> Goals | None:
    """By Gymnasium-Robotics' convention: `achieved_goal` and `desired_goal` in a Dict, and `compute_reward`."""
    space, original = env.observation_space, env.unwrapped
    if not isinstance(space, spaces.Dict) or not hasattr(original, "compute_reward"):
        return None
    edges = pairwise(accumulate(map(spaces.flatdim, space.values()), initial=0))
    places = {name: slice(*edge) for name, edge in zip(space, edges, strict=True)}
    if not {"achieved_goal", "desired_goal"} <= places.keys():
        return None

    @on_host
    def judge(achieved: Tensor, desired: Tensor) -> tuple[Tensor, Tensor]:
        goals = [goal.cpu().numpy().reshape(-1, *space["achieved_goal"].shape or ()) for goal in (achieved, desired)]
        infos = np.array([{}] * len(achieved))
        reward = np.asarray(original.compute_reward(*goals, infos), np.float32)
        if reward.shape != (len(achieved),):
            raise EnvError(
                f"compute_reward() must give a reward for each of a batch of goals, not shape {reward.shape}."
            )
        ends = original.compute_terminated(*goals, infos) if hasattr(original, "compute_terminated") else False
        terminated = np.broadcast_to(np.asarray(ends, bool), reward.shape)
        return torch.tensor(reward, device=achieved.device), torch.tensor(terminated, device=achieved.device)

    return Goals(places["achieved_goal"], places["desired_goal"], judge)
