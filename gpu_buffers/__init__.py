"""Preallocated device buffers for reinforcement learning."""

from .memory import BufferSizeError
from .replay import ReplayBuffer
from .rollout import RolloutBuffer

__all__ = ["BufferSizeError", "ReplayBuffer", "RolloutBuffer"]
