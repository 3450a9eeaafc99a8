"""What an id builds: its arguments, and how to call it."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import gymnasium

from ..compiled import CompiledEnv
from ..errors import EnvError, suggest
from ..interface import AsyncEnv, Env
from ..interface.reading import READING_OPTIONS, Reading
from .isolation.context import Context, GymnasiumInContext, own_copy
from .isolation.generators import GENERATORS

SET_BY_MAKE = ("num_envs", "device", "dtype")
FAILURE_OPTIONS = ("step_timeout", "max_failures")
WORKER_OPTIONS = ("worker_processes", *FAILURE_OPTIONS)  # they change no episode
CHUNK_OPTIONS = ("action_chunk", "chunk_gamma")
TEAM_OPTIONS = ("agent_teams", "weight_groups")
SECRET_NAME = re.compile(r"(key|token|secret|passw(or)?d|passphrase|pwd|credentials?|auth|\bpin)(?![a-z])")


class Made(NamedTuple):
    simulator: Any
    context: Context
    """Its folder and settings. The generators are its group's."""


@dataclass(frozen=True)
class Factory:
    env_id: str
    build: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]
    source_file: str | None = None
    is_batched: bool = False
    """Whether `build` takes `num_envs` and `device` and gives an `Env`, which needs no adapter around it."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Arguments that it does not support, with the reasons."""
    build_async: Callable[[int, Mapping[str, Any], Reading], AsyncEnv] | None = None
    """From `num_envs` and the arguments, for a simulator with an asynchronous mode of its own."""
    reads: bool = False
    """Whether `build` is an adapter's, and takes `reading`."""
    evaluation_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that an evaluation gives it unless the user has, such as a held-out split."""
    is_ours: bool = False
    """Whether this package wrote its signature."""
    left_by_import: Mapping[str, Any] = field(default_factory=dict)
    """What importing its module did to the process, as the start of a `Context`."""
    ready: list[Made] = field(default_factory=list)
    """Simulators that it gives before it builds any."""
    on_made: Callable[[Made], object] | None = None
    find_again: Any = None
    """A function that gives this factory in a worker. It can be pickled, as `build` often cannot."""

    @property
    def adapter_options(self) -> set[str]:
        """The arguments that go to the adapter around it."""
        options = {*READING_OPTIONS, *(() if self.is_batched else (*WORKER_OPTIONS, "max_episode_steps"))}
        return {*options, *CHUNK_OPTIONS, *TEAM_OPTIONS} - self.parameters.keys()

    @property
    def takes_time_limit(self) -> bool:
        """Whether `max_episode_steps` counts our steps. A constructor's own argument may count anything."""
        return "max_episode_steps" in self.adapter_options or self.env_id.startswith("gym:")

    @property
    def is_compiled(self) -> bool:
        return isinstance(self.build, type) and issubclass(self.build, CompiledEnv)

    @property
    def makes_one_copy(self) -> bool:
        return not (self.is_batched or self.is_compiled) and "num_envs" not in self.parameters

    @property
    def takes_any(self) -> bool:
        return any(p.kind == p.VAR_KEYWORD for p in self.parameters.values())

    def defaults(self) -> dict[str, Any]:
        """Those that a run folder may hold. Another author's text may be a secret, such as `os.environ["KEY"]`."""
        plain = (bool, int, float, type(None), str) if self.is_ours else (bool, int, float, type(None))
        return {
            name: p.default
            for name, p in self.parameters.items()
            if name not in SET_BY_MAKE and isinstance(p.default, plain) and not may_name_a_secret(name)
        }

    def split(self, kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The simulator's own arguments, which are checked, and the adapter's."""
        names = self.adapter_options
        if self.takes_any:  # these may then be the simulator's own, behind its **kwargs
            names -= set() if "worker_processes" in kwargs else {*WORKER_OPTIONS}
            if self.is_batched and not self.reads and kwargs.get("action_masks") is not None:
                names -= {"action_masks"}
        self.check(own := {name: value for name, value in kwargs.items() if name not in names})
        return own, {name: value for name, value in kwargs.items() if name in names}

    def for_evaluation(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**kwargs, **{name: x for name, x in self.evaluation_kwargs.items() if kwargs.get(name) is None}}

    def check(self, kwargs: Mapping[str, Any]) -> None:
        named = {n: p for n, p in self.parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        for name in kwargs:
            if reason := self.refused.get(name):
                raise EnvError(f"{self.env_id} does not support {name}: {reason}.")
            if name not in named and not self.takes_any:
                raise self._unknown(name)
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in (*kwargs, *SET_BY_MAKE):
                raise EnvError(f"{self.env_id} needs the argument {name}: add --env-kwargs {name}=VALUE.")

    def context(self) -> Context:
        """For a group of its simulators. Our own environments draw from the run's generators."""
        return Context(self.left_by_import, () if self.is_ours else GENERATORS)

    def __call__(self, kwargs: Mapping[str, Any], **where_taken: Any) -> Any:
        """One simulator, outside any group. A Gymnasium one takes its context along."""
        with (context := self.context()):
            simulator, made_in = self.make(kwargs, **where_taken)
        context.settings |= made_in.settings
        return GymnasiumInContext(simulator, context) if isinstance(simulator, gymnasium.Env) else simulator

    def make(self, kwargs: Mapping[str, Any], **where_taken: Any) -> Made:
        """`where_taken` goes only to a factory that names those arguments, or is batched."""
        if self.ready:
            return self.ready.pop(0)
        extra = {name: value for name, value in where_taken.items() if self.is_batched or name in self.parameters}
        try:
            with (context := Context(self.left_by_import, generators=())):
                made = Made(self.build(**extra, **own_copy(dict(kwargs))), context)
        except gymnasium.error.Error as error:
            raise EnvError(f"Gymnasium cannot make {self.env_id}: {error}") from None
        except TypeError as error:
            found = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if found and found[1] in kwargs:
                raise self._unknown(found[1]) from None
            if found and found[1] in extra:
                raise EnvError(f"The constructor of {self.env_id} must take num_envs and device.") from None
            raise
        if self.on_made:
            self.on_made(made)
        return made

    def _unknown(self, name: str) -> EnvError:
        known = [
            n for n, p in self.parameters.items() if n not in (*SET_BY_MAKE, *self.refused) and p.kind != p.VAR_KEYWORD
        ]
        return EnvError(f"{self.env_id} has no argument {name!r}. {suggest(name, known)}")


def may_name_a_secret(name: str) -> bool:
    return bool(SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower()))


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    # A generic class, as Gymnasium's are, may report the signature of Generic.__new__.
    if inspect.isclass(function):
        own = function.__init__
        return {} if own is object.__init__ else dict(list(inspect.signature(own).parameters.items())[1:])
    return dict(inspect.signature(function).parameters)


def keywords(defaults: Mapping[str, Any]) -> dict[str, inspect.Parameter]:
    """Parameters that no signature lists. A default of `...` is the simulator's own, and a run does not record it."""
    return {name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=x) for name, x in defaults.items()}


def factory_from(env_id: str, build: Callable[..., Any], source_file: str | None = None) -> Factory:
    """For a class or function whose signature says what it takes."""
    is_batched = isinstance(build, type) and issubclass(build, Env)
    refused, held_out = getattr(build, "refused_arguments", {}), getattr(build, "evaluation_kwargs", {})
    factory = Factory(env_id, build, parameters_of(build), source_file, is_batched, refused, evaluation_kwargs=held_out)
    return replace(factory, is_ours=str(getattr(build, "__module__", "")).startswith("gpu_envs."))
