"""Curves that are worked out only when a row is due, so that they cost an iteration nothing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..networks.adam import Adam


def learning_rate_of(parts: Mapping[str, Any]) -> dict[str, Tensor | float]:
    """That of the first optimiser among them. A population's has one for each member."""
    for part in parts.values():
        if isinstance(part, Adam):
            return {"charts/learning_rate": part.learning_rate.flatten()}
        if isinstance(part, torch.optim.Optimizer):
            return {"charts/learning_rate": part.param_groups[0]["lr"]}
    return {}


def explained_variance(value: Tensor, error: Tensor, members: int) -> dict[str, Tensor]:
    """For each member, as a mean over any agents whose targets vary. Both are [steps, environments, ...]."""
    error, target = (x.double().reshape(len(x), members, x.shape[1] // members, -1) for x in (error, value + error))
    unexplained, whole = (x.var((0, 2), correction=0) for x in (error, target))
    shares = torch.where(whole > 0, 1 - unexplained / whole, torch.nan).nanmean(1)
    return {"losses/explained_variance": shares} if shares.isfinite().all() else {}
