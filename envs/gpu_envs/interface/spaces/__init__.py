"""Gymnasium's spaces as scripts see them: flat vectors, a network's actions, and plain data for a checkpoint."""

from .plain_data import unpack_parts, unpack_space

__all__ = ["unpack_parts", "unpack_space"]
