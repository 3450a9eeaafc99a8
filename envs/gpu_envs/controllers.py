"""A user's function, or random actions, as a policy."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from . import sources
from .errors import EnvError
from .interface import Env, Part
from .interface.spaces.action_layout import ActionLayout, choices_of, random_action
from .interface.spaces.action_map import mask_inputs
from .own_form import flat_actions, nested_observations, outside

RANDOM = "random"


def is_controller(name: str) -> bool:
    return not Path(name).exists() and (name == RANDOM or name.rpartition(":")[0].endswith(".py"))


class Controller:
    """A policy for an environment that has been reset. A function gets `action_mask` too, if it has that parameter."""

    def __init__(self, name: str, env: Env, seed: int) -> None:
        self.name, self.space, self.random = name, env.single_action_space, np.random.default_rng(seed)
        self.act = None if name == RANDOM else sources.find(name)[0]
        takes_masks = not self.act or "action_mask" in inspect.signature(self.act).parameters
        self.extra_inputs = mask_inputs(env) if takes_masks else {}
        self.parts = env.observation_parts
        self.layout = ActionLayout(env.own_spaces[0].actions) if env.own_spaces and not env.agents else None
        self.forms = ["arrays", "tensors", *["entries"] * bool(self.parts)]
        """Those in which the function may want its observations. Its first call shows which."""

    def __call__(self, obs: Tensor, *masks: Tensor) -> Tensor:
        device, obs, masks = obs.device, obs.cpu(), tuple(mask.cpu() for mask in masks)
        if self.act:
            with torch.enable_grad():  # as in a program of its own, since a planner may follow gradients
                action = torch.as_tensor(self.flattened(self.ask(obs.clone(), *masks), len(obs))).detach()
        else:
            rows: Any = masks[0].numpy() if masks else [None] * len(obs)
            action = torch.from_numpy(np.array([random_action(self.space, mask, self.random) for mask in rows]))
        shape = (len(obs), *(self.space.shape or ()))
        if action.squeeze().shape != tuple(size for size in shape if size != 1):
            raise EnvError(
                f"{self.name} gets a batch of observations, of shape {tuple(obs.shape)}, and must return actions of "
                f"shape {shape}, not {tuple(action.shape)}."
            )
        if isinstance(self.space, spaces.Box):  # as a trained policy's are
            low, high = torch.from_numpy(self.space.low), torch.from_numpy(self.space.high)
            return action.reshape(shape).to(low.dtype).clamp(low, high).to(device)
        if outside(self.space, action.reshape(shape).numpy()).any():
            raise EnvError(f"{self.name} returned an action that is not in {self.space}.")
        return action.reshape(shape).long().to(device)

    def ask(self, obs: Tensor, *masks: Tensor) -> Any:
        """With NumPy's arrays, unless its first call fails on those, as torch's functions or a Dict's keys do."""
        assert self.act
        errors = []
        for form in self.forms:
            given = [each if form == "tensors" else each.numpy() for each in (obs, *masks)]
            seen = nested_observations(self.parts, given[0]) if form == "entries" else given[0]
            try:
                action = self.act(seen, **dict(zip(self.extra_inputs, given[1:], strict=True)))
            except (TypeError, AttributeError, IndexError) as error:
                errors.append(error)
            else:
                self.forms = [form]
                return action
        raise errors[0]

    def flattened(self, action: Any, count: int) -> Any:
        """From a Dict or Tuple with a batch in each entry."""
        if not (self.layout and isinstance(action, Mapping | tuple) and self.layout.parts[0].path):
            return action

        def values_of(part: Part) -> np.ndarray:
            try:
                values = torch.as_tensor(part.pick(action)).detach().numpy().reshape(count, *part.space.shape or ())
            except ValueError:
                shape = (count, *(part.space.shape or ()))
                raise EnvError(f"{self.name} must give the action's entry {part.name!r}, of shape {shape}.") from None
            if choices_of(part.space) and outside(part.space, values).any():
                raise EnvError(f"{self.name} returned an action whose {part.name!r} is not in {part.space}.")
            return values

        return flat_actions(self.layout, values_of, count)
