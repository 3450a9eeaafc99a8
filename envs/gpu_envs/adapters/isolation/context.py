"""A simulator's own share of what a process has only one of: generators, the working folder and torch's settings."""

import copy
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import gymnasium
import torch

from ...randomness import seed_globals
from .generators import GENERATORS

SETTERS: dict[str, Callable[[Any], object]] = {
    "folder": lambda folder: os.chdir(folder or "."),
    "dtype": torch.set_default_dtype,
    "threads": torch.set_num_threads,
    "deterministic": torch.set_deterministic_debug_mode,
}


def settings() -> tuple[Any, ...]:
    """In the order of `SETTERS`."""
    try:
        folder = os.getcwd()
    except FileNotFoundError:  # a simulator has removed its temporary one
        folder = None
    strictness = torch.get_deterministic_debug_mode() if torch._C._get_deterministic_algorithms() else 0
    return folder, torch.get_default_dtype(), torch.get_num_threads(), strictness


class Context:
    """Inside `with`, autograd is on, and all else is as the simulator left it. Afterwards the process is as it was.

    The named `generators` start as copies of the caller's. A setting is the caller's until the simulator changes it.
    `start` has other first values for either.
    """

    def __init__(self, start: Mapping[str, Any] | None = None, generators: Collection[str] = GENERATORS) -> None:
        start = start or {}
        self.settings = {name: start[name] for name in SETTERS if name in start}
        self.states = {name: copy.deepcopy(start.get(name) or GENERATORS[name][0]()) for name in generators}
        self._access, self._depth = [(name, *GENERATORS[name]) for name in generators], 0

    def seed(self, seed: int) -> None:
        """With a stream that is neither the learner's nor one that a simulator makes from this seed."""
        with self, Context(generators=GENERATORS.keys() - self.states.keys()):
            seed_globals(seed ^ 2**31)

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._outside = self._inside = settings()
        if self.settings:
            self._inside = tuple(map(self.settings.get, SETTERS, self._outside))
            change(self._outside, self._inside)
        self._had_grad, self._inference = torch.is_grad_enabled(), None
        if torch.is_inference_mode_enabled():
            self._inference = torch.inference_mode(False)
            self._inference.__enter__()
        torch._C._set_grad_enabled(True)
        self._exchange()

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._exchange()
        if self._inference:
            self._inference.__exit__(None, None, None)
        torch._C._set_grad_enabled(self._had_grad)
        if (left := settings()) != self._inside:
            self.settings |= {name: x for name, x, was in zip(SETTERS, left, self._inside, strict=True) if x != was}
        if left != self._outside:
            change(left, self._outside)

    def _exchange(self) -> None:
        states = self.states
        for name, get, put in self._access:
            other, states[name] = states[name], get()
            put(other)


class GymnasiumInContext(gymnasium.Wrapper[Any, Any, Any, Any]):
    """For a caller that steps the simulator itself."""

    def __init__(self, env: gymnasium.Env[Any, Any], context: Context) -> None:
        super().__init__(env)
        self.context, self._max_episode_steps = context, getattr(env, "_max_episode_steps", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self.context.seed(seed % 2**32)
        with self.context:
            return self.env.reset(seed=seed, **{"options": options} if options else {})

    def step(self, action: Any) -> Any:
        with self.context:
            return self.env.step(action)

    def close(self) -> None:
        with self.context:
            self.env.close()


def change(present: tuple[Any, ...], wanted: tuple[Any, ...]) -> None:
    for put, old, new in zip(SETTERS.values(), present, wanted, strict=True):
        if old != new:
            put(new)


def own_copy(argument: Any) -> Any:
    """A deep copy, in which whatever cannot be copied, such as a connection, is the original."""
    try:
        return copy.deepcopy(argument)
    except Exception:
        if type(argument) is dict:
            return {key: own_copy(value) for key, value in argument.items()}
        return type(argument)(map(own_copy, argument)) if type(argument) in (list, tuple) else argument
