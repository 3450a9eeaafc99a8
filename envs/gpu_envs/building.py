"""From a factory and arguments to an environment: its adapter, its processes and its action chunks."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from .adapters.factory import CHUNK_OPTIONS, FAILURE_OPTIONS, TEAM_OPTIONS, Factory
from .adapters.host.env import HostEnv, Simulators
from .adapters.host.wrapper_stack import refuse_normalisers
from .adapters.isolation.placement import Placement
from .adapters.on_device.isaac import IsaacConvention, follows_isaac_lab
from .adapters.opening import open_simulators
from .adapters.workers.simulators import WorkerSimulators
from .adapters.workers.supervisor import FailureLimits
from .compiled import CompiledEnv
from .errors import EnvError, close_all, require_count
from .interface import Env
from .interface.reading import READING_OPTIONS, Reading
from .memory import STATISTICS_BYTES, require_memory
from .opponents.teams import regroup
from .wrappers.chunks import in_chunks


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
    if factory.is_ours and own.get("dtype", torch.float32) not in (torch.float32, torch.float64):
        raise EnvError(f"dtype must be torch.float32 or torch.float64, set from Python, not {own['dtype']!r}.")
    require_count("worker_processes", processes := options.get("worker_processes", 0), minimum=0)
    if (time_limit := options.get("max_episode_steps")) is not None:
        require_count("max_episode_steps", time_limit)
    reading, failures = Reading.of(options), {name: options[name] for name in FAILURE_OPTIONS if name in options}
    limits = FailureLimits(**failures)

    def in_workers(count: int) -> Simulators:
        open_group = partial(open_in_worker, factory.find_again, own, reading)
        return WorkerSimulators(env_id, open_group, num_envs, count, limits)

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
        if isinstance(made := first.simulator, CompiledEnv):
            from .compiled.copies import CompiledCopies  # it defines an operator

            made = CompiledCopies(made, num_envs, device, time_limit)
        if isinstance(made, Env):
            if time_limit not in (None, made.max_episode_steps) or made.num_envs != num_envs:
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
        regroup(env, env_id, **{name: options[name] for name in TEAM_OPTIONS if name in options})
        env = in_chunks(env, env_id, **{name: options[name] for name in CHUNK_OPTIONS if name in options})
    except EnvError:
        close_all([env])
        raise
    # The limits on failures change no episode, so a run may resume with others.
    env.kwargs = factory.defaults() | {name: x for name, x in kwargs.items() if name not in ("dtype", *failures)}
    env.critics_see_state &= reading.privileged_keys is not None
    env.source_file = factory.source_file or env.source_file
    return env


def open_in_worker(find: Callable[[], Factory], kwargs: Mapping[str, Any], reading: Reading, rows: range) -> Simulators:
    factory, count = find(), len(rows)
    with (group := factory.context()):
        first = factory.make(kwargs, num_envs=count, device="cpu")
    if isinstance(first.simulator, Env | CompiledEnv):
        raise EnvError(f"{factory.env_id} is batched already, and has no use for worker_processes.")
    simulators = open_simulators(factory, kwargs, count, first, group, reading)
    simulators.context.__enter__()  # for good, as this process is theirs
    return simulators


def require_reachable(asked: int | None, own: int | None, env_id: str) -> None:
    if asked and own and own < asked:
        raise EnvError(
            f"{env_id} has a time limit of its own, of {own:,} steps, which comes before max_episode_steps={asked}. "
            f"Set the limit where the simulator is made, as in gymnasium.make(ID, max_episode_steps={asked})."
        )
