"""Pieces of networks and of their updates that no paper describes."""

from .distributions import Categorical, Normal, gumbel_noise
from .layers import OutputLinear, RMSNorm, StackedLinear, StackedOutputLinear, join
from .moments import AgentMoments, RewardScale, RunningMoments, StackedMoments, TeamMoments
from .updates import clip_gradients, soft_update

__all__ = [
    "AgentMoments",
    "Categorical",
    "Normal",
    "OutputLinear",
    "RMSNorm",
    "RewardScale",
    "RunningMoments",
    "StackedLinear",
    "StackedMoments",
    "StackedOutputLinear",
    "TeamMoments",
    "clip_gradients",
    "gumbel_noise",
    "join",
    "soft_update",
]
