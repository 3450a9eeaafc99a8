"""Preallocated device buffers for reinforcement learning."""

from .frames import FrameReplayBuffer
from .hindsight import HindsightReplayBuffer
from .memory import BufferSizeError
from .prioritized import PrioritizedReplayBuffer
from .replay import ReplayBuffer
from .rollout import RolloutBuffer

__all__ = [
    "BufferSizeError",
    "FrameReplayBuffer",
    "HindsightReplayBuffer",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RolloutBuffer",
]
