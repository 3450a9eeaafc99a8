"""What the classic control tasks share."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..base import BatchedEnv, State


class ClassicTask(BatchedEnv):
    """The state is one tensor, `physics`, whose rows are laid out as Gymnasium's `env.state`."""

    refused_arguments: ClassVar[dict[str, str]] = {"render_mode": "render() always returns an image"}

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str,
        dtype: torch.dtype,
        bounds: Sequence[tuple[float, float]],
        starts: Sequence[tuple[float, float]],
        action_space: spaces.Space[Any],
        max_episode_steps: int | None,
    ) -> None:
        """`bounds` has the range of each entry of an observation, and `starts` of each entry of a first state."""
        low, high = np.array(bounds, dtype=np.float64 if dtype == torch.float64 else np.float32).T
        observation_space = spaces.Box(low, high, dtype=low.dtype.type)
        super().__init__(num_envs, device, observation_space, action_space, max_episode_steps)
        self.dtype = dtype
        self._start = torch.tensor([low for low, _ in starts], dtype=dtype, device=self.device)
        self._spread = torch.tensor([high - low for low, high in starts], dtype=dtype, device=self.device)

    def initial_state(self) -> State:
        uniform = torch.rand(self.num_envs, self._start.shape[0], dtype=self.dtype, device=self.device)
        return {"physics": self._start + self._spread * uniform}

    def observe(self, state: State) -> Tensor:
        return state["physics"]

    def state_from(self, original: Any) -> dict[str, Any]:
        return {"physics": original.state}


def wrap(angle: Tensor) -> Tensor:
    """The same direction, between −π and π."""
    return (angle + math.pi) % (2 * math.pi) - math.pi
