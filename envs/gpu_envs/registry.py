"""From an id and arguments to an environment."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from .base import Env
from .errors import EnvError, suggest
from .particle import SimpleAdversary, SimpleSpeakerListener, SimpleSpread, SimpleTag

BUILT_IN: dict[str, type[Env]] = {
    "simple_adversary": SimpleAdversary,
    "simple_speaker_listener": SimpleSpeakerListener,
    "simple_spread": SimpleSpread,
    "simple_tag": SimpleTag,
}


def make(env_id: str, num_envs: int = 1, device: torch.device | str = "cpu", **kwargs: Any) -> Env:
    """`num_envs` copies of an environment on `device`. Further keywords are the environment's own arguments."""
    if env_id not in BUILT_IN:
        raise EnvError(f"There is no environment {env_id!r}. {suggest(env_id, BUILT_IN)}")
    factory: Callable[..., Env] = BUILT_IN[env_id]
    defaults = default_kwargs(env_id)
    for name in kwargs:
        if reason := getattr(factory, "refused_arguments", {}).get(name):
            raise EnvError(f"{env_id} does not support {name}: {reason}.")
        if name not in defaults and name != "dtype":
            raise EnvError(f"{env_id} has no argument {name!r}. {suggest(name, defaults)}")
    if kwargs.get("dtype", torch.float32) not in (torch.float32, torch.float64):
        raise EnvError(f"dtype must be torch.float32 or torch.float64, set from Python, not {kwargs['dtype']!r}.")
    env = factory(num_envs=num_envs, device=device, **kwargs)
    env.kwargs = {name: kwargs.get(name, default) for name, default in defaults.items()}
    return env


def default_kwargs(env_id: str) -> dict[str, Any]:
    """The arguments of a built-in environment, with their defaults. Empty for any other id."""
    parameters = inspect.signature(BUILT_IN[env_id]).parameters if env_id in BUILT_IN else {}
    return {name: p.default for name, p in parameters.items() if name not in ("num_envs", "device", "dtype")}
