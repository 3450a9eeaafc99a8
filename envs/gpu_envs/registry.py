"""The tables of ids, and `make`."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import torch

from . import objects, sources
from .adapters.envpool import envpool_factory
from .adapters.factory import WORKER_OPTIONS, Factory, factory_from
from .adapters.gymnasium import gymnasium_factory
from .adapters.isolation.context import Context
from .adapters.isolation.generators import comparable_states, used_since
from .adapters.jax.gymnax import gymnax_factory
from .adapters.jax.jaxmarl import jaxmarl_factory
from .adapters.jax.playground import playground_factory
from .adapters.on_device.mjlab import mjlab_factory
from .adapters.on_device.vmas import scenario_of_vmas, vmas_factory
from .adapters.pettingzoo import pettingzoo_factory
from .adapters.scenario import is_scenario, scenario_factory
from .adapters.web.factories import miniwob_factory, web_factory
from .adapters.workers.pool import ProcessPool
from .adapters.workers.supervisor import FailureLimits
from .building import make_from
from .builtin import classic, games, particle, robots, science, turns
from .builtin.games.tool_choice import ToolChoice
from .data.logged import logged_factory
from .data.prompts import prompts_factory
from .errors import EnvError, require_count, suggest
from .interface import AsyncEnv, Env
from .interface.reading import Reading
from .memory import STATISTICS_BYTES, require_memory
from .wrappers.lockstep import LockstepEnv
from .wrappers.mixture import mixture_factory

PREFIXES: dict[str, Callable[[str, str], Factory]] = {
    "data": logged_factory,
    "envpool": envpool_factory,
    "gym": gymnasium_factory,
    "gymnax": gymnax_factory,
    "jaxmarl": jaxmarl_factory,
    "miniwob": miniwob_factory,
    "mjlab": mjlab_factory,
    "pettingzoo": pettingzoo_factory,
    "playground": playground_factory,
    objects.PREFIX: lambda env_id, name: users_factory(env_id, objects.find(env_id), None),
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
    "connect_four": turns.ConnectFour,
    "epidemic_economy": science.EpidemicEconomy,
    "foraging": games.Foraging,
    "key_maze": games.KeyMaze,
    "kuhn_poker": turns.KuhnPoker,
    "leduc_poker": turns.LeducPoker,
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
    "tic_tac_toe": turns.TicTacToe,
    "two_step": games.TwoStep,
}
BUILT_IN_TEXT = {"tool_choice": ToolChoice}
LEFT_BY_IMPORT: dict[str, dict[str, Any]] = {}
"""By file or id: the folder, settings and generator states that importing a simulator left, for all its copies."""


def make(env_id: Any, num_envs: int = 1, device: torch.device | str = "cpu", **kwargs: Any) -> Env:
    """`num_envs` copies of an environment on `device`. Further keywords are the environment's own arguments.

    In place of an id it takes a class, a function that makes a simulator, or an instance, which is copied.
    Any takes `privileged_keys`, `info_scores` and `action_masks`, and `action_chunk` with its `chunk_gamma`. One
    with several agents takes `agent_teams` and `weight_groups`, each a word for every agent. Gymnasium
    and PettingZoo simulators also take `max_episode_steps` and `worker_processes`, with `step_timeout` (600 seconds
    here) and `max_failures` as in `make_async`. Without `worker_processes`, copies that share state get a process each.
    """
    return make_from(factory_of(objects.id_of(env_id)), num_envs, device, kwargs)


def make_in_worker(env_id: str, kwargs: Mapping[str, Any]) -> Env:
    return make_from(factory_of(env_id), 1, "cpu", kwargs, may_start_workers=False)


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
    if factory.is_batched or factory.is_compiled or not processes:
        return LockstepEnv(make(env_id, num_envs, **kwargs))
    if "worker_processes" not in factory.adapter_options:
        raise EnvError(f"{env_id} has its own argument worker_processes, which a pool needs for itself.")
    make_one = objects.Carried(
        make_in_worker, env_id, {name: x for name, x in kwargs.items() if name != "worker_processes"}
    )
    pool = ProcessPool(env_id, make_one, num_envs, min(processes, num_envs), limits)
    pool.kwargs, pool.critics_see_state = pool.kwargs | kwargs, privileged
    return pool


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
        return replace(find_factory(env_id), find_again=objects.Carried(factory_of, env_id))
    with (context := Context()):
        before = comparable_states()
        factory = find_factory(env_id)
        used = used_since(before)
    left = LEFT_BY_IMPORT.setdefault(factory.source_file or env_id, {})
    left |= context.settings | {name: context.states[name] for name in used}
    return replace(factory, left_by_import=left, find_again=objects.Carried(factory_of, env_id))


def users_factory(env_id: str, found: Any, source_file: str | None) -> Factory:
    if hasattr(found, "reset_world_at"):
        return scenario_of_vmas(env_id, found, source_file)
    return (scenario_factory if is_scenario(found) else factory_from)(env_id, found, source_file)


def is_prompt_file(env_id: str) -> bool:
    return env_id.lower().endswith(".jsonl") and env_id.partition(":")[0] not in PREFIXES


def find_factory(env_id: str) -> Factory:
    if env_id in BUILT_IN:
        return factory_from(env_id, BUILT_IN[env_id])
    if env_id in BUILT_IN_TEXT:
        return factory_from(env_id, BUILT_IN_TEXT[env_id])
    if env_id == "mixture":
        return mixture_factory(make)
    if is_prompt_file(env_id):
        return prompts_factory(env_id)
    prefix, colon, name = env_id.partition(":")
    if colon:
        is_module = prefix in ("web", "data") and Path(f"{prefix}.py").is_file() and name.isidentifier()
        known = prefix in PREFIXES and not (is_module and not Path(name).is_dir())
        return PREFIXES[prefix](env_id, name) if known else users_factory(env_id, *sources.find(env_id))
    if env_id.endswith(".py"):
        raise EnvError(f"Name the class or function in the file too, as in {env_id}:MySim.")
    if Path(env_id).suffix.lower() in (".json", ".csv", ".parquet"):
        raise EnvError(f"Prompts go in a .jsonl file, with one JSON object in each line. A log is named data:{env_id}.")
    if env_id in gymnasium.registry:
        raise EnvError(f"{env_id} is not built in. For Gymnasium's own, use gym:{env_id}.")
    raise EnvError(f"There is no environment {env_id!r}. {suggest(env_id, BUILT_IN | BUILT_IN_TEXT)}")
