"""Weights that agents share can serve a team of another size."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

SHARED_WEIGHTS_ONLY = (
    "Only a policy whose agents share everything, as maddpg_swarm_gpu's do with --no-agent-ids, takes another "
    "team size."
)


def kinds(interface: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """For each agent of an `Env.interface()`, all that a shared policy knows of it: its team, sizes and actions."""
    agents, space = interface["agents"], interface["action_space"]
    if not (agents and space):
        return []
    bounds = [x.reshape(len(agents["teams"]), -1) for x in space.values() if isinstance(x, torch.Tensor)]
    actions = [str([x[agent, :size].tolist() for x in bounds]) for agent, size in enumerate(agents["action_sizes"])]
    return list(
        zip(agents.get("groups") or agents["teams"], agents["obs_sizes"], agents["action_sizes"], actions, strict=True)
    )


def is_resized(there: Mapping[str, Any], here: Mapping[str, Any]) -> bool:
    """Whether two interfaces have the same kinds of agents, in other numbers."""
    old, new = kinds(there), kinds(here)
    return old != new and list(dict.fromkeys(old)) == list(dict.fromkeys(new))


def resized(saved: Any, part: Any, there: Mapping[str, Any], here: Mapping[str, Any]) -> Any:
    """A part's saved state, with the part's own version of each buffer that only tells the agents' kinds apart.

    Such a buffer has a row for each agent, and the same row for all of a kind. What an agent has learned alone has not.
    """
    if not (isinstance(part, nn.Module) and is_resized(there, here)):
        return saved
    old, count, tables = kinds(there), len(kinds(here)), {}
    for name, own in part.named_buffers(remove_duplicate=False):
        has_rows = name in saved and (saved[name].shape[:1], own.shape[:1]) == ((len(old),), (count,))
        if has_rows and own.dim() > 1 and torch.equal(saved[name], saved[name][list(map(old.index, old))]):
            tables[name] = own
    return saved | tables
