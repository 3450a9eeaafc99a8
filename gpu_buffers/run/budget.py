"""Whether a run learns at all: a budget that ends before the first update, and the count of updates."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from .networks.adam import Adam
from .startup.flag import Role, Roles, spell


def budget_warning(roles: Roles) -> str | None:
    """For a script with a `WarmUp`, which from then on updates at each multiple of its `UpdatePeriod`."""
    args, starts = roles.args, roles.value(Role.WARM_UP)
    if starts is None:
        return None

    def iteration_reaching(step: float) -> int:
        """The step at which it ends."""
        return max(math.ceil(step / args.num_envs), 1) * args.num_envs

    first, last = iteration_reaching(starts), iteration_reaching(args.total_timesteps)
    flags = f"{spell(roles.names(Role.WARM_UP)[0])} {starts}"
    if period := roles.value(Role.UPDATE_PERIOD):
        flags += f" or {spell(roles.names(Role.UPDATE_PERIOD)[0])} {period:g}" * (first <= last)
        period *= roles.value(Role.UPDATE_DELAY, 1)
        first = iteration_reaching((math.floor((first - args.num_envs) / period) + 1) * period)
    if first <= last:
        return None
    return (
        f"This run makes no update, so it scores an untrained policy: the first would come at step {first:,}. "
        f"Raise --total-timesteps {args.total_timesteps}, or lower {flags}."
    )


def count_updates(parts: Mapping[str, Any]) -> int | None:
    """The steps of the optimiser that has taken most. None if no part is one that counts them."""
    counts = [int(part.state_dict()["steps"]) for part in parts.values() if isinstance(part, Adam)]
    for part in parts.values():
        if isinstance(part, torch.optim.Optimizer):
            counts += [int(state["step"]) for state in part.state.values() if "step" in state]
    return max(counts, default=None)
