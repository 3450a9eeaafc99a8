"""Calls a policy with whatever it takes besides observations."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .errors import EnvError


def extra_inputs(policy: Callable[..., Any]) -> dict[str, Tensor]:
    """One row of each further argument, by name: from an exported program's inputs, or from `policy.extra_inputs`."""
    if not isinstance(policy, torch.fx.GraphModule):
        return dict(getattr(policy, "extra_inputs", {}))
    inputs = {node.name: node.meta["val"] for node in policy.graph.nodes if node.op == "placeholder"}
    return {name: torch.zeros(value.shape[1:], dtype=value.dtype) for name, value in list(inputs.items())[1:]}


class Player:
    """An input named `hidden` is the policy's second output, and zeros at an episode's start. Others come from info."""

    def __init__(self, policy: Callable[..., Any]) -> None:
        self.policy, self.inputs = policy, extra_inputs(policy)
        self.hidden: Tensor | None = None

    def __call__(self, obs: Tensor, info: Mapping[str, Tensor]) -> Tensor:
        if missing := self.inputs.keys() - {"hidden", *info}:
            raise EnvError(f"The policy takes {min(missing)}, which this environment does not give.")
        if "hidden" not in self.inputs:
            return self.policy(obs, *(info[name] for name in self.inputs))
        self.start(obs)
        assert self.hidden is not None
        action, hidden = self.policy(obs, *(self.hidden if name == "hidden" else info[name] for name in self.inputs))
        self.hidden.copy_(hidden.detach())
        return action

    def start(self, obs: Tensor) -> None:
        """Make the hidden state, if there is one to make."""
        if "hidden" in self.inputs and self.hidden is None:
            self.hidden = torch.zeros(len(obs), *self.inputs["hidden"].shape, device=obs.device)

    def forget(self, rows: Tensor | slice = slice(None)) -> None:
        """Call it when those episodes start anew."""
        if self.hidden is not None:
            self.hidden[rows] = 0
