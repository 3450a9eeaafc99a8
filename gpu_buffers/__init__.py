"""Preallocated device buffers for reinforcement learning."""

from .replay import ReplayBuffer
from .rollout import RolloutBuffer

__all__ = ["ReplayBuffer", "RolloutBuffer"]
