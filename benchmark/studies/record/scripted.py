"""The scripted controller that learned simple_spread policies must beat: each agent steers to its nearest landmark."""

from typing import Any

import torch
from torch import Tensor

import gpu_envs

SIGHT = {"num_landmark_neighbors": 1, "num_agent_neighbors": 1}


def steer(obs: Tensor, continuous: bool) -> Tensor:
    """With compact sight, entries 4 and 5 are the nearest landmark's offset."""
    push = (6 * obs[..., 4:6] - 1.8 * obs[..., :2]).clamp(-1, 1)
    moves = torch.stack([0 * push[..., 0], -push[..., 0], push[..., 0], -push[..., 1], push[..., 1]], dim=2)
    if continuous:
        return moves.relu()
    return torch.where(moves.amax(2) > 0.5, moves.argmax(2), 0)  # the nearest of the five moves


def nearest_landmark_return(kwargs: dict[str, Any], episodes: int) -> float:
    """On the episodes of a run's own evaluation."""
    continuous = kwargs["continuous_actions"]
    scores = gpu_envs.evaluate(lambda obs: steer(obs, continuous), "simple_spread", episodes, "cpu", kwargs | SIGHT)
    return scores.summary()["episodic_return"]
