"""Baselines for `gatherrl eval`: a user's function, and random actions."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

import gpu_envs
from gpu_buffers.run import RunError
from gpu_envs import sources
from gpu_envs.interface.spaces.action_layout import random_action

from ..files import digest

RANDOM = "random"


def is_controller(name: str) -> bool:
    return not Path(name).exists() and (name == RANDOM or name.rpartition(":")[0].endswith(".py"))


def describe(name: str) -> dict[str, Any]:
    """What tells it from other controllers, and from an edit of itself."""
    file = None if name == RANDOM else sources.find(name)[1]
    return {"controller": name, "controller_sha256": digest(file)}


class Controller:
    """A policy for an environment that has been reset. A function gets `action_mask` too, if it has that parameter."""

    def __init__(self, name: str, env: gpu_envs.Env, seed: int) -> None:
        self.name, self.space, self.random = name, env.single_action_space, np.random.default_rng(seed)
        self.act = None if name == RANDOM else sources.find(name)[0]
        takes_masks = not self.act or "action_mask" in inspect.signature(self.act).parameters
        self.extra_inputs = gpu_envs.mask_inputs(env) if takes_masks else {}
        self.takes_tensors: bool | None = None

    def __call__(self, obs: Tensor, *masks: Tensor) -> Tensor:
        if self.act:
            with torch.enable_grad():  # as in a program of its own, since a planner may follow gradients
                action = torch.as_tensor(self.ask(obs.clone(), *masks)).detach()
        else:
            rows: Any = masks[0].numpy() if masks else [None] * len(obs)
            action = torch.from_numpy(np.array([random_action(self.space, mask, self.random) for mask in rows]))
        shape = (len(obs), *(self.space.shape or ()))
        if action.squeeze().shape != tuple(size for size in shape if size != 1):
            raise RunError(
                f"{self.name} gets a batch of observations, of shape {tuple(obs.shape)}, and must return actions of "
                f"shape {shape}, not {tuple(action.shape)}."
            )
        if isinstance(self.space, spaces.Box):  # as a trained policy's are
            low, high = torch.from_numpy(self.space.low), torch.from_numpy(self.space.high)
            return action.reshape(shape).to(low.dtype).clamp(low, high)
        if not all(map(self.space.contains, action.reshape(shape).long().numpy())) or (action != action.long()).any():
            raise RunError(f"{self.name} returned an action that is not in {self.space}.")
        return action.reshape(shape).long()

    def ask(self, *given: Tensor) -> Any:
        """With NumPy's arrays, unless its first call fails on those as torch's functions do."""
        assert self.act
        if self.takes_tensors is None:
            try:
                self.takes_tensors = False
                return self.ask(*given)
            except (TypeError, AttributeError):
                self.takes_tensors = True
        obs, *masks = given if self.takes_tensors else [each.numpy() for each in given]
        return self.act(obs, **dict(zip(self.extra_inputs, masks, strict=True)))
