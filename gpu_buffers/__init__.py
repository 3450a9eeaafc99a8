"""Preallocated device buffers for reinforcement learning."""

from .replay import ReplayBuffer

__all__ = ["ReplayBuffer"]
