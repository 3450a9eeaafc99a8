"""Keeps out of every buffer the step that an environment makes up when its worker has crashed."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class StepStore(ABC):
    """A buffer of environment steps. It registers itself, since a script need not name its rollout to anyone."""

    live: ClassVar["weakref.WeakSet[StepStore]"] = weakref.WeakSet()

    def __init__(self) -> None:
        self.live.add(self)

    @abstractmethod
    def _position(self) -> Tensor:
        """A counter that `add` moves."""

    @abstractmethod
    def _forget(self, since: int, lost: Tensor) -> bool:
        """Remove what the `lost` environments added after that position. True if the steps must be taken again."""


def pop_lost(env: Any) -> Tensor | None:
    """The environments that have lost a step since the last call. None if no workers are behind this one."""
    if hasattr(env, "pop_lost"):
        return torch.from_numpy(env.pop_lost())
    if hasattr(env, "counts") and hasattr(env, "envs"):  # a mixture
        found = [pop_lost(each) for each in env.envs]
        rows = [torch.zeros(n, dtype=torch.bool) if x is None else x for n, x in zip(env.counts, found, strict=True)]
        return torch.cat(rows) if any(x is not None for x in found) else None
    inner = getattr(env, "simulators", None) or getattr(env, "env", None)
    return None if inner is None else pop_lost(inner)


def without_lost_steps(env: Any, repeat: Callable[[int], Callable[[], T]], calls: int) -> Callable[[], T]:
    """As `repeat(calls)`, for a closure that may step `env`. After each call, buffers forget what it made up."""
    if pop_lost(env) is None:
        return repeat(calls)
    once = repeat(1)

    def call() -> T:
        left = calls
        while left:
            before = [(store, at.clone()) for store in StepStore.live if not (at := store._position()).is_meta]
            result, lost = once(), pop_lost(env)
            if lost is not None and lost.any():
                moved = [(store, int(since)) for store, since in before if not torch.equal(store._position(), since)]
                again = [store._forget(since, lost) for store, since in moved]
                # Where nothing has moved, a rollout has gone once round, and another call overwrites it.
                left += any(again) or not moved
            left -= 1
        return result

    return call
