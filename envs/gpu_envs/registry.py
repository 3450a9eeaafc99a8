"""From an id and arguments to an environment."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import torch

from . import sources
from .adapters.copies import Copies
from .adapters.envpool import envpool_factory
from .adapters.factory import WORKER_OPTIONS, Factory, factory_from
from .adapters.gymnasium import GymnasiumCopy, gymnasium_factory
from .adapters.host import HostEnv, Simulators
from .adapters.lockstep import LockstepEnv
from .adapters.miniwob import miniwob_factory
from .adapters.pettingzoo import PettingZooCopy, pettingzoo_factory
from .adapters.vector import open_vector
from .adapters.vmas import vmas_factory
from .adapters.workers.pool import ProcessPool
from .adapters.workers.simulators import WorkerSimulators
from .adapters.workers.supervisor import FailureLimits
from .builtin import classic, games, particle, science
from .errors import EnvError, require_bool, require_count, suggest
from .interface import AsyncEnv, Env
from .memory import FEWEST_FOR_A_TRIAL, STATISTICS_BYTES, build_copies, require_memory, require_memory_by_trial

PREFIXES: dict[str, Callable[[str, str], Factory]] = {
    "envpool": envpool_factory,
    "gym": gymnasium_factory,
    "miniwob": miniwob_factory,
    "pettingzoo": pettingzoo_factory,
    "vmas": vmas_factory,
}
"""Each gets the id, and its part after the colon. Any other prefix is a user's file or module."""

BUILT_IN: dict[str, type[Env]] = {
    "Acrobot-v1": classic.Acrobot,
    "CartPole-v1": classic.CartPole,
    "MountainCar-v0": classic.MountainCar,
    "MountainCarContinuous-v0": classic.MountainCarContinuous,
    "Pendulum-v1": classic.Pendulum,
    "cartpole_no_velocity": classic.CartPoleNoVelocity,
    "epidemic_economy": science.EpidemicEconomy,
    "key_maze": games.KeyMaze,
    "reach": games.Reach,
    "reaction_path": science.ReactionPath,
    "simple": particle.Simple,
    "simple_adversary": particle.SimpleAdversary,
    "simple_crypto": particle.SimpleCrypto,
    "simple_push": particle.SimplePush,
    "simple_reference": particle.SimpleReference,
    "simple_speaker_listener": particle.SimpleSpeakerListener,
    "simple_spread": particle.SimpleSpread,
    "simple_tag": particle.SimpleTag,
    "simple_world_comm": particle.SimpleWorldComm,
    "tag_continuous": games.TagContinuous,
    "tag_grid": games.TagGrid,
    "two_step": games.TwoStep,
}


def make(env_id: str, num_envs: int = 1, device: torch.device | str = "cpu", **kwargs: Any) -> Env:
    """`num_envs` copies of an environment on `device`. Further keywords are the environment's own arguments.

    Gymnasium and PettingZoo simulators also take `max_episode_steps`, `action_masks` and `worker_processes`, with
    `step_timeout` (600 seconds here) and `max_failures` as in `make_async`.
    """
    require_count("num_envs", num_envs)
    require_memory(num_envs, STATISTICS_BYTES, device)
    factory, own = factory_of(env_id), dict(kwargs)
    privileged = own.pop("privileged_keys", True) is not None
    # Without workers, these names may be the simulator's own, behind its **kwargs.
    passed_on = WORKER_OPTIONS if factory.takes_any and "worker_processes" not in own else ()
    options = {name: own.pop(name) for name in factory.adapter_options if name in own and name not in passed_on}
    factory.check(own)
    if env_id in BUILT_IN and own.get("dtype", torch.float32) not in (torch.float32, torch.float64):
        raise EnvError(f"dtype must be torch.float32 or torch.float64, set from Python, not {own['dtype']!r}.")
    require_count("worker_processes", processes := options.pop("worker_processes", 0), minimum=0)
    if (time_limit := options.pop("max_episode_steps", None)) is not None:
        require_count("max_episode_steps", time_limit)
    require_bool("action_masks", masks := options.pop("action_masks", True))
    limits = FailureLimits(**options)

    if processes:
        workers = WorkerSimulators(env_id, partial(open_in_worker, env_id, own), num_envs, processes, limits)
        env: Env = HostEnv(workers, num_envs, device, time_limit, masks)
        env.max_failures = limits.max_failures
    elif isinstance(first := factory(own, num_envs=num_envs, device=device), Env):
        if time_limit or first.num_envs != num_envs:
            raise EnvError(f"{env_id} makes a batched environment, so it must take and pass on every size and limit.")
        env = first
    else:
        env = HostEnv(open_simulators(factory, own, num_envs, first), num_envs, device, time_limit, masks)
    # The limits on failures change no episode, so a run may resume with others.
    env.kwargs = factory.defaults() | {name: value for name, value in kwargs.items() if name not in ("dtype", *options)}
    env.critics_see_state = privileged
    env.source_file = factory.source_file or env.source_file
    return env


def make_async(
    env_id: str, num_envs: int = 1, *, step_timeout: float = 60.0, max_failures: int = 5, **kwargs: Any
) -> AsyncEnv:
    """`make`, with `send` and `receive` besides. Its tensors are on the CPU.

    By default each outside simulator gets a process. One that crashes, or takes over `step_timeout` seconds, is
    restarted, until it has failed `max_failures` times without 1,000 good steps in between.
    """
    require_count("num_envs", num_envs)
    require_memory(num_envs, STATISTICS_BYTES)
    limits, factory = FailureLimits(step_timeout, max_failures), factory_of(env_id)
    privileged = kwargs.get("privileged_keys", True) is not None
    if factory.build_async:
        factory.check(own := {name: value for name, value in kwargs.items() if name != "privileged_keys"})
        env = factory.build_async(num_envs, own)
        env.kwargs, env.critics_see_state = env.kwargs | kwargs, privileged
        return env
    require_count("worker_processes", processes := kwargs.get("worker_processes", num_envs), minimum=0)
    if factory.is_batched or not processes:
        return LockstepEnv(make(env_id, num_envs, **kwargs))
    if "worker_processes" not in factory.adapter_options:
        raise EnvError(f"{env_id} has its own argument worker_processes, which a pool needs for itself.")
    make_one = partial(make, env_id, **{name: value for name, value in kwargs.items() if name != "worker_processes"})
    pool = ProcessPool(env_id, make_one, num_envs, min(processes, num_envs), limits)
    pool.kwargs, pool.critics_see_state = pool.kwargs | kwargs, privileged
    return pool


def require_room(env_id: str, num_envs: int, kwargs: Mapping[str, Any]) -> None:
    """Refuse a count of outside simulators that `make` would find too large, without making them all."""
    if env_id not in BUILT_IN and num_envs >= FEWEST_FOR_A_TRIAL and not kwargs.get("worker_processes"):
        if env_id.startswith("envpool:"):  # it has a trial of its own, and builds its pool at the first reset
            make(env_id, num_envs, **kwargs).close()
        elif not factory_of(env_id).is_batched and "num_envs" not in factory_of(env_id).parameters:
            require_memory_by_trial(partial(make, env_id, **kwargs), num_envs)


def default_kwargs(env_id: str) -> dict[str, Any]:
    """The arguments of a built-in environment, with their defaults. Empty for any other id."""
    return factory_of(env_id).defaults() if env_id in BUILT_IN else {}


def argument_names(env_id: str) -> set[str]:
    factory = factory_of(env_id)
    return {*factory.parameters, *(() if factory.is_batched else ["max_episode_steps", "action_masks"])}


def factory_of(env_id: str) -> Factory:
    if env_id in BUILT_IN:
        return factory_from(env_id, BUILT_IN[env_id])
    prefix, colon, name = env_id.partition(":")
    if colon:
        return PREFIXES[prefix](env_id, name) if prefix in PREFIXES else factory_from(env_id, *sources.find(env_id))
    if env_id.endswith(".py"):
        raise EnvError(f"Name the class or function in the file too, as in {env_id}:MySim.")
    if env_id in gymnasium.registry:
        raise EnvError(f"{env_id} is not built in. For Gymnasium's own, use gym:{env_id}.")
    raise EnvError(f"There is no environment {env_id!r}. {suggest(env_id, BUILT_IN)}")


def open_simulators(factory: Factory, kwargs: Mapping[str, Any], count: int, first: Any) -> Simulators:
    """`first` is what the factory gave when it was asked for `count`."""
    if isinstance(first, Simulators):
        return first
    if isinstance(first, gymnasium.vector.VectorEnv):
        if "num_envs" not in factory.parameters:
            first.close()
            raise EnvError(f"{factory.env_id} makes a vector environment, so it must take the argument num_envs.")
        return open_vector(first, count, lambda size: factory(kwargs, num_envs=size, device="cpu"))
    bases = {base.__name__ for base in type(first).__mro__}  # by name, as PettingZoo may not be installed
    if not isinstance(first, gymnasium.Env) and "ParallelEnv" not in bases:
        turns = " Its agents take turns: return pettingzoo.utils.aec_to_parallel(env)." if "AECEnv" in bases else ""
        raise EnvError(
            f"{factory.env_id} made a {type(first).__name__}, which derives from none of gpu_envs.BatchedEnv, "
            f"gymnasium.Env, gymnasium.vector.VectorEnv and pettingzoo.ParallelEnv.{turns}"
        )
    adapt = GymnasiumCopy if isinstance(first, gymnasium.Env) else PettingZooCopy
    return Copies(build_copies(lambda index: adapt(factory(kwargs, device="cpu") if index else first), count))


def open_in_worker(env_id: str, kwargs: Mapping[str, Any], rows: range) -> Simulators:
    factory, count = factory_of(env_id), len(rows)
    if isinstance(first := factory(kwargs, num_envs=count, device="cpu"), Env):
        raise EnvError(f"{env_id} is batched already, and has no use for worker_processes.")
    return open_simulators(factory, kwargs, count, first)
