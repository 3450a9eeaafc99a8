"""Where copies of an outside simulator run: in this process, or in a process each if they share state."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakKeyDictionary

from ...errors import close_all, warn_once
from ...interface import Env
from ...memory import require_workers
from ..factory import Factory, Made
from ..host.copies import Copies, copies_in
from ..host.env import HostEnv, Simulators
from .independence import SharedState, another, require_independent_processes

Key = tuple[str, str | None, str]
MADE_HERE: set[Key] = set()
SHARING: set[Key] = set()
LONE_COPIES: "WeakKeyDictionary[HostEnv, Placement]" = WeakKeyDictionary()
"""Environments that are a single copy in this process. They have had no neighbour to be tested beside."""


def key_of(factory: Factory, kwargs: Mapping[str, Any]) -> Key:
    """The same for training and evaluation."""
    given = {name: x for name, x in kwargs.items() if name not in factory.evaluation_kwargs}
    return factory.env_id, factory.source_file, repr(sorted((factory.defaults() | given).items()))


def needs_processes(factory: Factory, kwargs: Mapping[str, Any]) -> bool:
    return key_of(factory, kwargs) in SHARING


def lone_copies(factory: Factory) -> list[HostEnv]:
    place = factory.env_id, factory.source_file
    return [env for env, placed in LONE_COPIES.items() if placed.key[:2] == place and not env.is_closed]


def can_move(lone: HostEnv) -> bool:
    return LONE_COPIES[lone].is_free and not cast(Copies, lone.simulators).has_stepped


@dataclass
class Placement:
    factory: Factory
    kwargs: Mapping[str, Any]
    count: int
    in_workers: Callable[[int], Simulators]
    """From the number of processes."""
    is_free: bool
    """Whether the user has left the number of processes to us."""

    @property
    def key(self) -> Key:
        return key_of(self.factory, self.kwargs)

    def first(self, make: Callable[[], Made]) -> Made:
        """An engine that starts once in a process may not start again, even after it was closed."""
        is_outside = not (self.factory.is_batched or self.factory.is_ours)
        return another(self.factory.env_id, make) if is_outside and self.key in MADE_HERE else make()

    def open(self, in_this_process: Callable[[], Env], hosting: Callable[[Simulators], HostEnv]) -> Env:
        if self.factory.is_batched or self.factory.is_ours:
            return in_this_process()
        if self.is_free and self.key in SHARING and (self.count > 1 or lone_copies(self.factory)):
            return hosting(self._in_processes())
        env = None
        try:
            env = in_this_process()
            if isinstance(env, HostEnv):
                MADE_HERE.add(self.key)
                self._try_out(env)
            return env
        except SharedState as sharing:
            close_all([env] if env else [])
            # The trial has disturbed any single copy that is in use, which can only start again before its first step.
            disturbed = lone_copies(self.factory)
            if not (self.is_free and all(map(can_move, disturbed))):
                raise
            MADE_HERE.add(self.key)
            apart = hosting(self._in_processes(sharing))
        for lone in disturbed:
            lone.move_to(LONE_COPIES.pop(lone).in_workers(1))
        apart.goals = env.goals if env else None  # judging goals takes no state
        return apart

    def _try_out(self, env: HostEnv) -> None:
        if self.count == 1:
            if copies_in(env):
                LONE_COPIES[env] = self
            return
        with env.simulators.context:
            try:
                env.simulators.try_out()
            except SharedState:
                raise
            except Exception:  # the first reset tries again, and the caller may prepare the simulator before it
                return

    def _in_processes(self, sharing: SharedState | None = None) -> Simulators:
        env_id = self.factory.env_id
        require_workers(self.count, f"Each copy of {env_id} needs one, as they share state: ask for fewer copies.")
        workers = self.in_workers(self.count)
        if sharing:
            with contextlib.ExitStack() as failed:
                failed.callback(workers.close)
                require_independent_processes(env_id, workers, self.count)
                failed.pop_all()
            SHARING.add(self.key)
            warn_once(f"{sharing.finding} So each copy runs in a process of its own.")
        return workers
