"""Between a network's outputs and the actions of a space."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ...errors import EnvError

# A choice with this logit has no probability, adds no entropy and passes no gradient. With −inf those would be NaN.
FORBIDDEN = -1e9


def has_bounds(space: spaces.Box) -> np.ndarray:
    """For each entry, whether both bounds are real. Simulators also write "none" as the largest float, or as 1e10."""
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    largest, nearest_zero = np.maximum(-low, high), np.abs(np.clip(0, low, high))
    narrow = high / 2 - low / 2 < np.maximum(5e8, 500 * nearest_zero.clip(max=1e30))
    # By its value, since a team's float16 bounds arrive as float32.
    return narrow & (largest < 1e30) & (largest != np.finfo(np.float16).max)


class ActionMap(nn.Module):
    """A network's actions are [batch, entries]: choices that count from 0, or numbers whose −1 to 1 spans the bounds.

    Calling it gives them as the space has them. Numbers are clipped to their bounds, and keep their own scale where
    there is one bound or none. Only NaN gives an action that is not finite. It adds nothing to a `state_dict`.
    """

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.shape, self.discrete = space.shape or (), not isinstance(space, spaces.Box)
        if isinstance(space, spaces.Box):
            low, high = torch.tensor(space.low).nan_to_num(), torch.tensor(space.high).nan_to_num()
            bounded = torch.tensor(has_bounds(space))
            self.low, self.high = constant(low), constant(high)
            self.centre = constant(torch.where(bounded, low / 2 + high / 2, torch.zeros_like(low).clamp(low, high)))
            self.reach = constant(torch.where(bounded, high / 2 - low / 2, 1.0))
            self.entries = self.size = low.numel()
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = torch.tensor(np.int64(space.n if isinstance(space, spaces.Discrete) else space.nvec)).reshape(
                -1, 1
            )
            self.start = constant(torch.tensor(np.int64(space.start)))
            self.padding = constant(torch.arange(int(counts.max())) >= counts)
            self.entries, self.size, self.padded = len(counts), self.padding.numel(), bool(self.padding.any())
        else:
            raise EnvError(f"Only Box, Discrete and MultiDiscrete actions can be mapped, not {space}.")

    def logits(self, output: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """A network's `size` outputs as [..., entries, choices], with no chance for padding or a masked choice."""
        logits = output.unflatten(-1, self.padding.shape)
        if self.padded:
            logits = logits.masked_fill(self.padding, FORBIDDEN)
        return logits if action_mask is None else logits.masked_fill(~action_mask.reshape(logits.shape), FORBIDDEN)

    def forward(self, action: Tensor) -> Tensor:
        action = action.reshape(-1, *self.shape)
        if self.discrete:
            return action + self.start
        return (self.centre + self.reach * action.to(self.low.dtype)).clamp(self.low, self.high)

    def invert(self, action: Tensor) -> Tensor:
        """From a batch as the space has them. A Discrete one stays [batch]."""
        if self.discrete:
            return action.long() - self.start
        return ((action - self.centre) / self.reach.clamp(min=1e-30)).reshape(len(action), -1).float()


def mask_inputs(env: Any) -> dict[str, Tensor]:
    """A policy's `extra_inputs`, if it takes the environment's action masks."""
    shape = env.info_shapes.get("action_mask")
    return {"action_mask": torch.ones(shape, dtype=torch.bool)} if shape else {}


def constant(value: Tensor) -> Tensor:
    return nn.Buffer(value, persistent=False)
