"""From an id and arguments to an environment."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium
import torch

from . import classic, games, particle, science
from .adapters.copies import Copies, GymnasiumCopy
from .adapters.host import HostEnv, Simulators
from .adapters.parallel import ParallelCopy
from .adapters.pool import Pool, pool_arguments
from .adapters.vector import open_vector
from .adapters.vmas import Vmas
from .adapters.workers import Workers
from .base import Env
from .errors import EnvError, require_bool, require_count, suggest
from .factories import Factory, outside_factory, parameters_of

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

    Gymnasium and PettingZoo simulators also take `worker_processes`, `max_episode_steps` and `action_masks`.
    """
    require_count("num_envs", num_envs)
    if env_id.startswith("envpool:"):
        pool = HostEnv(Pool(env_id.removeprefix("envpool:"), num_envs, kwargs), num_envs, device)
        pool.kwargs = kwargs
        return pool
    if env_id.startswith("vmas:"):
        return Vmas(env_id.removeprefix("vmas:"), num_envs, device, kwargs)

    factory, own = factory_of(env_id), dict(kwargs)
    options = {name: own.pop(name) for name in factory.adapter_options if name in own}
    factory.check(own)
    if env_id in BUILT_IN and own.get("dtype", torch.float32) not in (torch.float32, torch.float64):
        raise EnvError(f"dtype must be torch.float32 or torch.float64, set from Python, not {own['dtype']!r}.")
    require_count("worker_processes", processes := options.get("worker_processes", 0), minimum=0)
    if (time_limit := options.get("max_episode_steps")) is not None:
        require_count("max_episode_steps", time_limit)
    require_bool("action_masks", masks := options.get("action_masks", True))

    if processes:
        env: Env = HostEnv(
            Workers(partial(open_in_worker, env_id, own), num_envs, processes), num_envs, device, time_limit, masks
        )
    elif isinstance(first := factory(own, num_envs=num_envs, device=device), Env):
        if time_limit or first.num_envs != num_envs:
            raise EnvError(f"{env_id} makes a batched environment, so it must take and pass on every size and limit.")
        env = first
    else:
        env = HostEnv(open_simulators(factory, own, num_envs, first), num_envs, device, time_limit, masks)
    env.kwargs = {**factory.defaults(), **{name: value for name, value in kwargs.items() if name != "dtype"}}
    env.source_file = factory.source_file or env.source_file
    return env


def default_kwargs(env_id: str) -> dict[str, Any]:
    """The arguments of a built-in environment, with their defaults. Empty for any other id."""
    return factory_of(env_id).defaults() if env_id in BUILT_IN else {}


def argument_names(env_id: str) -> set[str]:
    if env_id.startswith("envpool:"):
        return set(pool_arguments(env_id.removeprefix("envpool:")))
    if env_id.startswith("vmas:"):
        return {"continuous_actions", "max_steps"}  # a scenario does not list its own
    factory = factory_of(env_id)
    return {*factory.parameters, *(() if factory.is_batched else ["max_episode_steps", "action_masks"])}


def factory_of(env_id: str) -> Factory:
    if env_id in BUILT_IN:
        return Factory(env_id, BUILT_IN[env_id], parameters_of(BUILT_IN[env_id]))
    if ":" in env_id:
        return outside_factory(env_id)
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
    adapt = GymnasiumCopy if isinstance(first, gymnasium.Env) else ParallelCopy
    return Copies([adapt(factory(kwargs, device="cpu") if index else first) for index in range(count)])


def open_in_worker(env_id: str, kwargs: Mapping[str, Any], count: int) -> Simulators:
    factory = factory_of(env_id)
    if isinstance(first := factory(kwargs, num_envs=count, device="cpu"), Env):
        raise EnvError(f"{env_id} is batched already, and has no use for worker_processes.")
    return open_simulators(factory, kwargs, count, first)
