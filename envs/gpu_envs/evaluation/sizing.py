"""How many copies an evaluation makes, and the trials that find before training whether it can."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..adapters.factory import Factory, Made
from ..adapters.isolation.placement import lone_copies, needs_processes
from ..building import make_from
from ..errors import EnvError, close_all, require_count
from ..memory import FEWEST_FOR_A_TRIAL, STATISTICS_BYTES, require_memory, require_memory_by_trial
from ..randomness import separate_randomness
from ..registry import factory_of, make

MOST_UNASKED_PROCESSES = 8


def copies_for(env_id: str, episodes: int, kwargs: Mapping[str, Any], worker_copies: int = 0) -> int:
    """Workers get one copy each, unless they are known to hold `worker_copies`: some simulators cannot share one."""
    require_count("episodes", episodes)
    if "worker_processes" not in kwargs and shares_state(env_id, kwargs):
        return min(episodes, MOST_UNASKED_PROCESSES)
    processes = kwargs.get("worker_processes")
    if not (processes and type(processes) is int and "worker_processes" in factory_of(env_id).adapter_options):
        return episodes
    require_memory(episodes, STATISTICS_BYTES)
    rounds = math.ceil(episodes / max(worker_copies or processes, 1))
    return math.ceil(episodes / rounds)  # as few as do it in that many rounds


def require_room(env_id: str, num_envs: int, kwargs: Mapping[str, Any]) -> None:
    """Refuse a count of outside simulators that `make` would find too large, without making them all."""
    if num_envs >= FEWEST_FOR_A_TRIAL and not kwargs.get("worker_processes"):
        if env_id.startswith("envpool:"):  # it has a trial of its own, and builds its pool at the first reset
            make(env_id, num_envs, **kwargs).close()
        elif factory_of(env_id).makes_one_copy:
            require_memory_by_trial(partial(make, env_id, **kwargs), num_envs)


def try_copies_early(env_id: str, episodes: int, kwargs: Mapping[str, Any]) -> Factory:
    """One copy has no neighbour to be tested beside, so two of an evaluation's are made now. Returns their factory."""
    factory = factory_of(env_id)
    if kwargs.get("worker_processes") or not lone_copies(factory) or not factory.makes_one_copy:
        return factory
    own, made = factory.split(kwargs)[0], list[Made]()

    with separate_randomness():
        trial = make_from(replace(factory, on_made=made.append), 2, "cpu", kwargs)
    if needs_processes(factory, own):
        close_all([trial])
        return factory
    for simulator, context in made[episodes:]:
        with context:
            close_all([simulator])
    return replace(factory, ready=made[:episodes])


def shares_state(env_id: str, kwargs: Mapping[str, Any]) -> bool:
    """Whether this process has found that each copy needs a process."""
    with contextlib.suppress(EnvError):
        return needs_processes(factory := factory_of(env_id), factory.split(kwargs)[0])
    return False
