"""What each kind of id builds: its arguments, and how to call it."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from . import sources
from .adapters.miniwob import WebTasks, task_page
from .base import Env
from .errors import EnvError, suggest

SET_BY_MAKE = ("num_envs", "device", "dtype")


@dataclass(frozen=True)
class Factory:
    env_id: str
    build: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]
    source_file: str | None = None

    @property
    def is_batched(self) -> bool:
        return isinstance(self.build, type) and issubclass(self.build, Env)

    @property
    def adapter_options(self) -> set[str]:
        """The arguments that go to the adapter around it."""
        options = {"worker_processes", "max_episode_steps", "action_masks"}
        return set() if self.is_batched else options - self.parameters.keys()

    def defaults(self) -> dict[str, Any]:
        """The defaults that read the same in every process."""
        plain = bool | int | float | str | None
        return {
            n: p.default for n, p in self.parameters.items() if n not in SET_BY_MAKE and isinstance(p.default, plain)
        }

    def check(self, kwargs: Mapping[str, Any]) -> None:
        named = {n: p for n, p in self.parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        takes_any = any(p.kind == p.VAR_KEYWORD for p in self.parameters.values())
        for name in kwargs:
            if reason := getattr(self.build, "refused_arguments", {}).get(name):
                raise EnvError(f"{self.env_id} does not support {name}: {reason}.")
            if name not in named and not takes_any:
                raise self._unknown(name)
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in (*kwargs, *SET_BY_MAKE):
                raise EnvError(f"{self.env_id} needs the argument {name}: add --env-kwargs {name}=VALUE.")

    def __call__(self, kwargs: Mapping[str, Any], **where_taken: Any) -> Any:
        """`where_taken` goes only to a factory that names those arguments, or to a class of ours."""
        extra = {name: value for name, value in where_taken.items() if self.is_batched or name in self.parameters}
        try:
            return self.build(**extra, **kwargs)
        except gymnasium.error.Error as error:
            raise EnvError(f"Gymnasium cannot make {self.env_id}: {error}") from None
        except TypeError as error:
            found = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if found and found[1] in kwargs:
                raise self._unknown(found[1]) from None
            if found and found[1] in extra:
                raise EnvError(f"The constructor of {self.env_id} must take num_envs and device.") from None
            raise

    def _unknown(self, name: str) -> EnvError:
        known = [n for n, p in self.parameters.items() if n not in SET_BY_MAKE and p.kind != p.VAR_KEYWORD]
        return EnvError(f"{self.env_id} has no argument {name!r}. {suggest(name, known)}")


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    # A generic class, as Gymnasium's are, may report the signature of Generic.__new__.
    if inspect.isclass(function):
        own = function.__init__
        return {} if own is object.__init__ else dict(list(inspect.signature(own).parameters.items())[1:])
    return dict(inspect.signature(function).parameters)


def outside_factory(env_id: str) -> Factory:
    """For `gym:`, `miniwob:`, `pettingzoo:` and a user's own ids."""
    source, _, name = env_id.partition(":")
    if source == "gym":
        return gymnasium_factory(env_id, name)
    if source == "miniwob":
        tasks = partial(WebTasks, task_page(name))
        return Factory(env_id, tasks, parameters_of(tasks))
    if source == "pettingzoo":
        module = sources.import_module(name)
        if not hasattr(module, "parallel_env"):
            raise EnvError(f"{name} has no parallel_env. Only environments whose agents act at once are supported.")
        parameters = parameters_of(module.parallel_env)
        if list(parameters) == ["kwargs"] and hasattr(module, "raw_env"):
            parameters = parameters_of(module.raw_env)
        return Factory(env_id, module.parallel_env, parameters)
    build, file = sources.find(env_id)
    return Factory(env_id, build, parameters_of(build), file)


def gymnasium_factory(env_id: str, name: str) -> Factory:
    module, _, name = name.rpartition(":")
    if module:
        sources.import_module(module)
    try:
        spec = gymnasium.spec(name)
        creator = spec.entry_point if callable(spec.entry_point) else load_env_creator(str(spec.entry_point))
    except (gymnasium.error.Error, ImportError) as error:
        raise EnvError(f"Gymnasium cannot make {name}: {error}") from None
    parameters = {key: p for key, p in parameters_of(creator).items() if key not in SET_BY_MAKE}
    for key, default in {**spec.kwargs, "max_episode_steps": spec.max_episode_steps}.items():
        parameters[key] = inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default)
    file = getattr(sys.modules.get(getattr(creator, "__module__", "")), "__file__", None) if module else None
    return Factory(env_id, partial(gymnasium.make, spec, disable_env_checker=True), parameters, file)
