"""From an id and arguments to an environment."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import torch

from . import sources
from .adapters.envpool import envpool_factory
from .adapters.factory import CHUNK_OPTIONS, FAILURE_OPTIONS, WORKER_OPTIONS, Factory, Made, factory_from
from .adapters.gymnasium import gymnasium_factory
from .adapters.host.env import HostEnv, Simulators
from .adapters.host.wrapper_stack import refuse_normalisers
from .adapters.isolation.context import Context
from .adapters.isolation.generators import comparable_states, used_since
from .adapters.isolation.placement import Placement, has_lone_copy, needs_processes
from .adapters.jax.gymnax import gymnax_factory
from .adapters.jax.jaxmarl import jaxmarl_factory
from .adapters.jax.playground import playground_factory
from .adapters.on_device.isaac import IsaacConvention, follows_isaac_lab
from .adapters.on_device.mjlab import mjlab_factory
from .adapters.on_device.vmas import vmas_factory
from .adapters.opening import open_simulators
from .adapters.pettingzoo import pettingzoo_factory
from .adapters.web.factories import miniwob_factory, web_factory
from .adapters.workers.pool import ProcessPool
from .adapters.workers.simulators import WorkerSimulators
from .adapters.workers.supervisor import FailureLimits
from .builtin import classic, games, particle, robots, science
from .builtin.games.tool_choice import ToolChoice
from .errors import EnvError, close_all, require_count, suggest
from .interface import AsyncEnv, Env
from .interface.reading import READING_OPTIONS, USUAL, Reading
from .memory import FEWEST_FOR_A_TRIAL, STATISTICS_BYTES, require_memory, require_memory_by_trial
from .randomness import separate_randomness
from .wrappers.chunks import in_chunks
from .wrappers.lockstep import LockstepEnv
from .wrappers.mixture import mixture_factory

PREFIXES: dict[str, Callable[[str, str], Factory]] = {
    "envpool": envpool_factory,
    "gym": gymnasium_factory,
    "gymnax": gymnax_factory,
    "jaxmarl": jaxmarl_factory,
    "miniwob": miniwob_factory,
    "mjlab": mjlab_factory,
    "pettingzoo": pettingzoo_factory,
    "playground": playground_factory,
    "vmas": vmas_factory,
    "web": web_factory,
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
    "foraging": games.Foraging,
    "key_maze": games.KeyMaze,
    "quadrotor": robots.Quadrotor,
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
BUILT_IN_TEXT = {"tool_choice": ToolChoice}
LEFT_BY_IMPORT: dict[str, dict[str, Any]] = {}
"""By file or id: the folder, settings and generator states that importing a simulator left, for all its copies."""


def make(env_id: str, num_envs: int = 1, device: torch.device | str = "cpu", **kwargs: Any) -> Env:
    """`num_envs` copies of an environment on `device`. Further keywords are the environment's own arguments.

    Any takes `privileged_keys`, `info_scores` and `action_masks`, and `action_chunk` with its `chunk_gamma`. Gymnasium
    and PettingZoo simulators also take `max_episode_steps` and `worker_processes`, with `step_timeout` (600 seconds
    here) and `max_failures` as in `make_async`. Without `worker_processes`, copies that share state get a process each.
    """
    return make_from(factory_of(env_id), num_envs, device, kwargs)


def make_in_worker(env_id: str, kwargs: Mapping[str, Any]) -> Env:
    return make_from(factory_of(env_id), 1, "cpu", kwargs, may_start_workers=False)


def make_from(
    factory: Factory,
    num_envs: int,
    device: torch.device | str,
    kwargs: Mapping[str, Any],
    may_start_workers: bool = True,
) -> Env:
    require_count("num_envs", num_envs)
    require_memory(num_envs, STATISTICS_BYTES, device)
    env_id, (own, options) = factory.env_id, factory.split(kwargs)
    if env_id in BUILT_IN and own.get("dtype", torch.float32) not in (torch.float32, torch.float64):
        raise EnvError(f"dtype must be torch.float32 or torch.float64, set from Python, not {own['dtype']!r}.")
    require_count("worker_processes", processes := options.get("worker_processes", 0), minimum=0)
    if (time_limit := options.get("max_episode_steps")) is not None:
        require_count("max_episode_steps", time_limit)
    reading, failures = Reading.of(options), {name: options[name] for name in FAILURE_OPTIONS if name in options}
    limits = FailureLimits(**failures)

    def in_workers(count: int) -> Simulators:
        return WorkerSimulators(env_id, partial(open_in_worker, env_id, own, reading=reading), num_envs, count, limits)

    def hosting(simulators: Simulators) -> HostEnv:
        try:
            if factory.takes_time_limit:
                require_reachable(kwargs.get("max_episode_steps"), simulators.description.max_episode_steps, env_id)
            env = HostEnv(simulators, num_envs, device, time_limit, reading.action_masks)
        except EnvError:
            with simulators.context:
                close_all([simulators])
            raise
        env.max_failures = limits.max_failures
        return env

    def in_this_process() -> Env:
        with (group := factory.context()):
            first = placement.first(partial(factory.make, own, num_envs=num_envs, device=device))
        if isinstance(made := first.simulator, Env):
            if time_limit or made.num_envs != num_envs:
                raise EnvError(
                    f"{env_id} makes a batched environment, so it must take and pass on every size and limit."
                )
            if options.keys() & READING_OPTIONS:
                made._read(reading, env_id)
            return made
        if "num_envs" in factory.parameters and follows_isaac_lab(made):
            refuse_normalisers(made)
            with first.context:
                on_device = IsaacConvention(made, env_id, device, reading)
            if time_limit or on_device.num_envs != num_envs:
                raise EnvError(
                    f"{env_id} makes a vector environment, so it must take and pass on every size and limit."
                )
            return on_device
        return hosting(open_simulators(factory, own, num_envs, first, group, reading))

    placement = Placement(
        factory, own, num_envs, in_workers, is_free=may_start_workers and "worker_processes" not in options
    )
    if processes:
        env: Env = hosting(in_workers(processes))
    elif factory.reads:
        env = factory(own, num_envs=num_envs, device=device, reading=reading)
    else:
        env = placement.open(in_this_process, hosting)
    try:
        env = in_chunks(env, env_id, **{name: options[name] for name in CHUNK_OPTIONS if name in options})
    except EnvError:
        close_all([env])
        raise
    # The limits on failures change no episode, so a run may resume with others.
    env.kwargs = factory.defaults() | {name: x for name, x in kwargs.items() if name not in ("dtype", *failures)}
    env.critics_see_state &= reading.privileged_keys is not None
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
    own, options = factory.split(kwargs)
    privileged = (reading := Reading.of(options)).privileged_keys is not None
    if factory.build_async and options.get("action_chunk", 1) == 1:
        env = factory.build_async(num_envs, own, reading)
        env.kwargs, env.critics_see_state = env.kwargs | kwargs, privileged
        return env
    require_count("worker_processes", processes := kwargs.get("worker_processes", num_envs), minimum=0)
    if factory.is_batched or not processes:
        return LockstepEnv(make(env_id, num_envs, **kwargs))
    if "worker_processes" not in factory.adapter_options:
        raise EnvError(f"{env_id} has its own argument worker_processes, which a pool needs for itself.")
    make_one = partial(make_in_worker, env_id, {name: x for name, x in kwargs.items() if name != "worker_processes"})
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


def try_copies_early(env_id: str, episodes: int, kwargs: Mapping[str, Any]) -> Factory:
    """One copy has no neighbour to be tested beside, so two of an evaluation's are made now. Returns their factory."""
    factory = factory_of(env_id)
    if factory.is_batched or "num_envs" in factory.parameters or kwargs.get("worker_processes"):
        return factory
    if not has_lone_copy(factory):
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


def default_kwargs(env_id: str) -> dict[str, Any]:
    """The arguments of a built-in environment, with their defaults. Empty for any other id."""
    return factory_of(env_id).defaults() if env_id in BUILT_IN else {}


def for_evaluation(env_id: str, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """With the held-out split of an environment that has one. An id may also be that of a caller's own `make`."""
    with contextlib.suppress(EnvError):
        return factory_of(env_id).for_evaluation(kwargs)
    return dict(kwargs)


def argument_names(env_id: str) -> set[str]:
    factory = factory_of(env_id)
    return {*factory.parameters, *factory.adapter_options.difference(WORKER_OPTIONS)}


def factory_of(env_id: str) -> Factory:
    """Whatever importing a simulator does to the process is kept for that simulator, and undone for the caller."""
    if ":" not in env_id:
        return find_factory(env_id)
    with (context := Context()):
        before = comparable_states()
        factory = find_factory(env_id)
        used = used_since(before)
    left = LEFT_BY_IMPORT.setdefault(factory.source_file or env_id, {})
    left |= context.settings | {name: context.states[name] for name in used}
    return replace(factory, left_by_import=left)


def find_factory(env_id: str) -> Factory:
    if env_id in BUILT_IN:
        return factory_from(env_id, BUILT_IN[env_id])
    if env_id in BUILT_IN_TEXT:
        return factory_from(env_id, BUILT_IN_TEXT[env_id])
    if env_id == "mixture":
        return mixture_factory(make)
    prefix, colon, name = env_id.partition(":")
    if colon:
        is_module = prefix == "web" and Path("web.py").is_file() and name.isidentifier() and not Path(name).is_dir()
        known = prefix in PREFIXES and not is_module
        return PREFIXES[prefix](env_id, name) if known else factory_from(env_id, *sources.find(env_id))
    if env_id.endswith(".py"):
        raise EnvError(f"Name the class or function in the file too, as in {env_id}:MySim.")
    if env_id in gymnasium.registry:
        raise EnvError(f"{env_id} is not built in. For Gymnasium's own, use gym:{env_id}.")
    raise EnvError(f"There is no environment {env_id!r}. {suggest(env_id, BUILT_IN | BUILT_IN_TEXT)}")


def open_in_worker(env_id: str, kwargs: Mapping[str, Any], rows: range, reading: Reading = USUAL) -> Simulators:
    factory, count = factory_of(env_id), len(rows)
    with (group := factory.context()):
        first = factory.make(kwargs, num_envs=count, device="cpu")
    if isinstance(first.simulator, Env):
        raise EnvError(f"{env_id} is batched already, and has no use for worker_processes.")
    simulators = open_simulators(factory, kwargs, count, first, group, reading)
    simulators.context.__enter__()  # for good, as this process is theirs
    return simulators


def require_reachable(asked: int | None, own: int | None, env_id: str) -> None:
    if asked and own and own < asked:
        raise EnvError(
            f"{env_id} has a time limit of its own, of {own:,} steps, which comes before max_episode_steps={asked}. "
            f"Set the limit where the simulator is made, as in gymnasium.make(ID, max_episode_steps={asked})."
        )
