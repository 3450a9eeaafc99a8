"""Seed the global generators, and set their state aside."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    """Many simulators ignore the seed that `reset` gives them, and draw from one of these."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw_seeds(generator: np.random.Generator, count: int, group_size: int) -> list[int]:
    """Hashed: with seed + index, runs with neighbouring seeds would share all their streams but one."""
    return generator.choice(2**31 - 1, count // group_size, replace=False).repeat(group_size).tolist()


def any_seeds(count: int) -> list[int]:
    return np.random.randint(2**31 - 1, size=count).tolist()


class RandomStream:
    """Inside `with`, a shared generator continues this stream, which starts as its copy. Afterwards it is as it was."""

    def __init__(self, get_state: Callable[[], Any], set_state: Callable[[Any], object], start: Any = None) -> None:
        self._get, self._set, self._inside = get_state, set_state, get_state() if start is None else start

    def __enter__(self) -> None:
        self._outside = self._get()
        self._set(self._inside)

    def __exit__(self, *error: object) -> None:
        self._inside = self._get()
        self._set(self._outside)


def global_state() -> list[Any]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), np.random.get_state(), random.getstate(), on_gpus]


def set_global_state(state: list[Any]) -> None:
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])
    torch.cuda.set_rng_state_all(state[3])


def separate_randomness() -> RandomStream:
    """Puts back every global generator: torch's on all devices, NumPy's and Python's."""
    return RandomStream(global_state, set_global_state)
