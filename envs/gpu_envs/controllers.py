"""A user's function, or random actions, as a policy."""

import inspect
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.utils._pytree import tree_map

from . import sources
from .errors import EnvError
from .interface import Env, Part
from .interface.spaces.action_layout import ActionLayout, choices_of, random_action
from .interface.spaces.action_map import mask_inputs
from .own_form import flat_actions, nested_observations, outside

RANDOM = "random"


class BadEntry(EnvError):
    """The function took its observations, and an entry of its action is at fault."""


def is_controller(name: str) -> bool:
    return not Path(name).exists() and (name == RANDOM or name.rpartition(":")[0].endswith(".py"))


class Controller:
    """A policy for an environment that has been reset. A function gets `action_mask` or `player` if it names them.

    A class is made anew for each round of episodes, so it may keep a state.
    """

    def __init__(self, name: str, env: Env, seed: int) -> None:
        self.name, self.space, self.random = name, env.single_action_space, np.random.default_rng(seed)
        self.found = None if name == RANDOM else sources.find(name)[0]
        self.has_state = isinstance(self.found, type)
        called = self.found.__call__ if self.found and self.has_state else self.found
        offered = mask_inputs(env) | ({"player": torch.tensor(0)} if env.turn_players else {})
        wanted = inspect.signature(called).parameters if called else ["action_mask"]
        self.extra_inputs = {name: row for name, row in offered.items() if name in wanted}
        self.parts, own = env.observation_parts, env.own_spaces[0] if env.own_spaces and not env.agents else None
        self.layout: ActionLayout | None = ActionLayout(own.actions) if own else None
        self.seen: spaces.Space[Any] | None = own.observations if own else None
        batches = ["entries"] * bool(self.parts) + ["arrays", "tensors"]
        self.forms = [(form, False) for form in batches] + [(batches[0], True)]
        """How it may want its observations, and whether one at a time. Its first call shows which."""
        self.forget()

    def forget(self) -> None:
        """New episodes start."""
        self.instances: dict[int, Any] = {}

    def __call__(self, obs: Tensor, *masks: Tensor) -> Tensor:
        device, given = obs.device, [each.cpu() for each in (obs, *masks)]
        if not self.found:
            rows: Any = given[1].numpy() if masks else [None] * len(obs)
            return torch.tensor(
                np.array([random_action(self.space, mask, self.random) for mask in rows]), device=device
            )
        with torch.enable_grad():  # as in a program of its own, since a planner may follow gradients
            action = self.ask(given)
        if isinstance(self.space, spaces.Box):  # as a trained policy's are
            if action.isnan().any() and not given[0].isnan().any():
                raise EnvError(f"{self.name} returned an action that is NaN.")
            low, high = torch.from_numpy(self.space.low), torch.from_numpy(self.space.high)
            return action.to(low.dtype).clamp(low, high).to(device)
        if outside(self.space, action.numpy()).any():
            raise EnvError(f"{self.name} returned an action that is not in {self.space}.")
        return action.long().to(device)

    def ask(self, given: list[Tensor]) -> Tensor:
        """In the first form that gives actions of the right shape."""
        errors, count = list[Exception](), len(given[0])
        # A function that picks an entry by its position would get a row, which must not pass for a batch of actions.
        sizes = {1, *given[0].shape[1:], len(self.parts)}
        padded = torch.arange(next(size for size in itertools.count(count) if size not in sizes)) % count
        for form, singly in self.forms:
            try:
                if singly:
                    action = torch.cat([self.once(form, [x[row, None] for x in given], row) for row in range(count)])
                else:
                    action = self.once(form, [x[padded] for x in given], None)[:count]
            except (TypeError, AttributeError, LookupError, ValueError, RuntimeError) as error:
                errors.append(error)
                self.forget()
            else:
                self.forms = [(form, singly)]
                return action
        usual = errors[min(bool(self.parts), len(errors) - 1)]
        raise next((error for error in errors if isinstance(error, BadEntry)), usual)

    def once(self, form: str, given: list[Tensor], row: int | None) -> Tensor:
        """For a batch, or for the one observation of that row."""
        assert self.found
        obs, *masks = given if form == "tensors" else [each.numpy() for each in given]
        obs = nested_observations(self.seen, self.parts, obs) if form == "entries" else obs
        obs, masks = (obs, masks) if row is None else tree_map(lambda x: x[0], (obs, masks))
        if self.has_state and (row or 0) not in self.instances:
            self.instances[row or 0] = self.found()
        action = self.instances.get(row or 0, self.found)(obs, **dict(zip(self.extra_inputs, masks, strict=True)))
        shape = (len(given[0]), *(self.space.shape or ()))
        action = None if action is None else torch.as_tensor(self.flattened(action, shape[0])).detach()
        if action is None or action.squeeze().shape != tuple(size for size in shape if size != 1):
            raise EnvError(
                f"{self.name} gets a batch of observations, of shape {tuple(given[0].shape)}, and must return actions "
                f"of shape {shape}, not {None if action is None else tuple(action.shape)}."
            )
        return action.reshape(shape)

    def flattened(self, action: Any, count: int) -> Any:
        """From a Dict or Tuple with a batch in each entry."""
        if not (self.layout and isinstance(action, Mapping | tuple) and self.layout.parts[0].path):
            return action

        def values_of(part: Part) -> np.ndarray:
            try:
                values = torch.as_tensor(part.pick(action)).detach().numpy().reshape(count, *part.space.shape or ())
            except ValueError:
                shape = (count, *(part.space.shape or ()))
                raise BadEntry(f"{self.name} must give the action's entry {part.name!r}, of shape {shape}.") from None
            if choices_of(part.space) and outside(part.space, values).any():
                raise BadEntry(f"{self.name} returned an action whose {part.name!r} is not in {part.space}.")
            return values

        return flat_actions(self.layout, values_of, count)
