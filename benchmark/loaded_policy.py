"""A run's exported policy, for observations as its simulator gives them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from gpu_buffers.run import RunError
from gpu_envs.adapters.host.observations import Observations
from gpu_envs.adapters.pettingzoo import team_actions
from gpu_envs.interface.reading import Reading, mask_in
from gpu_envs.interface.spaces.action_layout import ActionLayout
from gpu_envs.interface.spaces.plain_data import unpack_nested
from gpu_envs.player import extra_inputs


class LoadedPolicy(nn.Module):
    """Call it with one observation or a batch, as NumPy or torch, and it returns what the simulator's `step` takes.

    A team's may be a dict by agent. A batch that is one torch tensor gives flat actions, as policy.pt2 does.
    """

    def __init__(self, program: Any, interface: Callable[[], Mapping[str, Any]], reading: Reading) -> None:
        super().__init__()
        self.program, self.reading, self.interface = program, reading, interface
        self.extra_inputs = extra_inputs(program)
        self.hidden: Tensor | None = None
        first = next(node.meta["val"] for node in program.graph.nodes if node.op == "placeholder")
        self.shape, self.dtype = tuple(first.shape[1:]), first.dtype

    def train(self, mode: bool = True) -> "LoadedPolicy":
        """It is always as it was exported."""
        return self

    def reset(self, rows: Any = None) -> None:
        """Clear the memory of a recurrent policy, when an episode ends. `rows` picks some of a batch."""
        if rows is None or self.hidden is None:
            self.hidden = None
        else:
            self.hidden[torch.as_tensor(rows)] = 0

    def forward(self, obs: Any, *inputs: Any, **named: Any) -> Any:
        """A mask is in the observation, or given as `action_mask`. Given a `hidden` state, it returns the next too."""
        named |= dict(zip(self.extra_inputs, inputs, strict=False))
        if len(inputs) > len(self.extra_inputs) or named.keys() - self.extra_inputs.keys():
            raise RunError(f"This policy takes {', '.join(['obs', *self.extra_inputs])}.")
        if isinstance(obs, Tensor) and obs.dim() and obs.shape[1:] == self.shape:
            return self.act(obs, named)
        is_torch = any(isinstance(leaf, Tensor) for leaf in tree_leaves(obs))
        obs, masks = tree_map_only(Tensor, lambda x: x.detach().cpu().numpy(), (obs, named.get("action_mask")))
        is_team = bool(self.agents) and self.agents[0][0] is not None and isinstance(obs, Mapping | tuple)
        flat, masks, restore = (self.of_team if is_team else self.of_one)(obs, masks)
        device = next(self.program.parameters()).device
        named |= {} if masks is None else {"action_mask": torch.tensor(masks, device=device)}
        result = self.act(torch.tensor(flat, dtype=self.dtype, device=device), named)
        action = restore((result[0] if "hidden" in named else result).detach().cpu().numpy())
        action = tree_map_only((np.ndarray, int), torch.as_tensor, action) if is_torch else action
        return (action, result[1]) if "hidden" in named else action

    def act(self, obs: Tensor, named: Mapping[str, Any]) -> Any:
        if "action_mask" in self.extra_inputs.keys() - named.keys():
            raise RunError("This policy was trained with masks: call it with action_mask= too.")
        if "player" in self.extra_inputs.keys() - named.keys():
            raise RunError("This policy must know whose turn it is: call it with player= too.")
        if "player" in named:
            named = {**named, "player": self.seat_of(named["player"]).to(obs.device).expand(len(obs))}
        remembers = "hidden" in self.extra_inputs.keys() - named.keys()
        if remembers and self.hidden is None:
            self.hidden = torch.zeros(len(obs), *self.extra_inputs["hidden"].shape, device=obs.device)
        if remembers and len(self.hidden) != len(obs):  # type: ignore[arg-type]
            raise RunError("Its memory is of a batch of another size: call reset() first.")
        result = self.program(obs, *(named.get(name, self.hidden) for name in self.extra_inputs))
        if remembers:
            result, self.hidden = result
        return result

    def seat_of(self, player: Any) -> Tensor:
        indices = {name: index for index, name in enumerate(self.players)}
        seat = torch.as_tensor(indices.get(player, -1) if isinstance(player, str) else player)
        if seat.is_floating_point() or (seat < 0).any() or (seat >= (len(self.players) or torch.inf)).any():
            raise RunError(f"player must be one of {', '.join(self.players)}, or its index from 0, not {player!r}.")
        return seat

    @functools.cached_property
    def players(self) -> tuple[str, ...]:
        return tuple(self.interface().get("turn_players", ()))

    @functools.cached_property
    def agents(self) -> list[tuple[Any, Observations, Any]]:
        """Each one's name, observations and own action space. A run of an earlier version has only the flat ones."""
        own = self.interface().get("own_spaces", ())
        return [
            (name, Observations(unpack_nested(seen), self.reading), unpack_nested(done)) for name, seen, done in own
        ]

    def of_one(self, obs: Any, mask: Any) -> tuple[np.ndarray, Any, Callable[[np.ndarray], Any]]:
        """Flat observations and masks with a batch axis, and what gives the flat actions their own form."""
        mask, is_alone = mask_in(obs, None) if mask is None else mask, bool(self.agents) and self.agents[0][0] is None
        reader, layout = (self.agents[0][1], ActionLayout(self.agents[0][2])) if is_alone else (None, None)
        if reader and is_own_form(obs, reader.original):
            first = reader.parts[0].pick(obs) if reader.parts else obs
            is_batch = np.ndim(first) > len((reader.parts[0].space if reader.parts else reader.original).shape or ())
            flat = reader.many(obs, len(first)) if is_batch else reader.one(obs)[None]
        elif not isinstance(obs, Mapping) and self.shape in (np.shape(obs), np.shape(obs)[1:]):
            is_batch, flat = np.ndim(obs) > len(self.shape), np.reshape(obs, (-1, *self.shape))
        else:
            given = "a dict" if isinstance(obs, Mapping) else f"the shape {np.shape(obs)}"
            raise RunError(f"This policy takes an observation of shape {self.shape}, or a batch of them, not {given}.")
        if "action_mask" not in self.extra_inputs or mask is None:
            mask = None
        else:
            rows = mask if is_batch else [mask]
            mask = np.array([layout.mask(row) for row in rows] if layout else rows, bool)
        if layout:
            return flat, mask, layout if is_batch else lambda action: layout.one(action[0])
        return flat, mask, lambda action: action if is_batch else action[0]

    def of_team(self, obs: Any, masks: Any) -> tuple[np.ndarray, Any, Callable[[np.ndarray], Any]]:
        """An agent that has no observation sees zeros, and gets no action. A tuple has all agents in their order."""
        names, layouts = [name for name, *_ in self.agents], team_actions([done for *_, done in self.agents])
        seen = obs if isinstance(obs, Mapping) else dict(zip(names, obs, strict=True))
        if unknown := seen.keys() - set(names):
            raise RunError(f"There is no agent {unknown.pop()!r}. The policy has {', '.join(map(str, names))}.")
        flat, has_masks = np.zeros((1, *self.shape)), "action_mask" in self.extra_inputs
        allowed, found = np.zeros((1, *self.extra_inputs["action_mask"].shape), bool) if has_masks else None, False
        for index, ((name, reader, _), actions) in enumerate(zip(self.agents, layouts, strict=True)):
            if name in seen:
                row = reader.one(seen[name]).ravel()
                flat[0, index, : row.size] = row
            if allowed is not None:
                own = masks.get(name) if isinstance(masks, Mapping) else None if masks is None else masks[index]
                own = mask_in(seen.get(name), None) if own is None else own
                row, found = actions.combinations(actions.layout.mask(own)), found or own is not None
                allowed[0, index, : row.size] = row

        def restore(action: np.ndarray) -> Any:
            each = {name: own.original(row) for name, own, row in zip(names, layouts, action[0], strict=True)}
            return {name: each[name] for name in seen} if isinstance(obs, Mapping) else tuple(each.values())

        return flat, allowed if found else None, restore


def is_own_form(obs: Any, space: Any) -> bool:
    """And not the vector that it is flattened to."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return isinstance(obs, Mapping | tuple)
    return not isinstance(space, spaces.Box) and np.asarray(obs).dtype.kind != "f"
