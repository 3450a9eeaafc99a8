"""A policy in an environment that lists the same entries or agents in another order."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gpu_buffers.run.store.entry_order import entry_orders
from gpu_envs.player import extra_inputs


def matched_by_name(policy: Any, trained: Mapping[str, Any], here: Mapping[str, Any], env_id: str) -> Any:
    """Given the interfaces of the two environments."""
    orders = entry_orders(trained, here, env_id)
    return Reordered(policy, **orders) if orders else policy


class Reordered:
    """Each order has, for each of the policy's columns or agents, its place in the environment."""

    def __init__(self, policy: Callable[..., Any], **orders: list[int]) -> None:
        self.policy, self.extra_inputs = policy, extra_inputs(policy)
        self.orders = {name: torch.tensor(order) for name, order in orders.items()}

    def __call__(self, obs: Tensor, *further: Tensor) -> Any:
        rows, columns = self.orders.get("agents"), self.orders.get("actions")
        of_actions = rows if rows is not None else columns
        of_obs = rows if rows is not None else self.orders.get("observations")
        given = [
            x if name == "hidden" or (order := of_actions if name == "action_mask" else rows) is None else x[:, order]
            for name, x in zip(self.extra_inputs, further, strict=True)
        ]
        output = self.policy(obs if of_obs is None else obs[:, of_obs], *given)
        action, *memory = output if "hidden" in self.extra_inputs else (output,)
        action = action if of_actions is None else action[:, of_actions.argsort()]
        return (action, *memory) if memory else action
