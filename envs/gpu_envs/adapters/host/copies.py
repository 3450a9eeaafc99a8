"""Separate copies of a simulator, stepped one after another."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol, cast

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...errors import EnvError, close_all
from ...interface import Env
from ...interface.attributes import apply
from ...interface.reading import USUAL, Reading
from ...interface.spaces.action_layout import random_action
from ...randomness import any_seeds, seed_globals, separate_randomness
from ..isolation.context import Context, change, settings
from ..isolation.independence import require_independent
from .env import Arrays, Description, HostEnv, Simulators
from .goals import Judge
from .reader import Reader, Scores
from .wrapper_stack import refuse_normalisers

STEP = "observation, reward, terminated, truncated, info"
OLD_INTERFACE = "That is Gym's old interface. Name a function that returns gpu_envs.FromGym(simulator) instead."

Outcome = tuple[Arrays, Arrays, Any, bool, bool]
"""What is seen if the episode goes on, what is seen as the step's result, reward, terminated, truncated."""


class Copy(Protocol):
    env: Any
    description: Description
    readers: list[Reader]
    """One for each agent. All copies share them."""
    infos: Sequence[Any]
    """The last step's."""

    def reset(self, seed: int | None) -> Arrays: ...

    def step(self, action: np.ndarray) -> Outcome: ...


class InContext:
    """A copy with a folder or generators that the others in its group do not share."""

    def __init__(self, copy: Copy, context: Context) -> None:
        self.copy, self.context, self.infos = copy, context, copy.infos
        self.env, self.description, self.readers = copy.env, copy.description, copy.readers

    def reset(self, seed: int | None) -> Arrays:
        if seed is not None and self.context.states:
            self.context.seed(seed)
        with self.context:
            return self.copy.reset(seed)

    def step(self, action: np.ndarray) -> Outcome:
        with self.context:
            outcome = self.copy.step(action)
        self.infos = self.copy.infos
        return outcome


class Copies(Simulators):
    has_stepped = False

    def __init__(self, copies: Sequence[Copy], reading: Reading = USUAL, contexts: Sequence[Context] = ()) -> None:
        """`contexts` has the settings that each was made in."""
        if len({id(copy.env.unwrapped) for copy in copies}) < len(copies):
            raise EnvError("The factory gave the same simulator twice: make a new one in each call.")
        self.copies, self.description = copies, replace(copies[0].description, can_wait=True)
        self.contexts = contexts or [Context(generators=())] * len(copies)
        self._players = copies
        if any(context.settings != self.contexts[0].settings for context in self.contexts):
            self._set_apart(())
        self.latest: Sequence[Arrays] = ()
        self.judge: Judge | None = getattr(copies[0], "judge", None)
        self.goals = self.judge and self.judge.goals
        self.scores = Scores(reading, len(copies))

    def try_out(self) -> None:
        """One step shows the masks and privileged readings that reset() leaves out. Then two copies are compared."""
        first, before = self._players[0], settings()
        with separate_randomness():
            seed_globals(0)
            mask = first.reset(0).get("action_mask")
            with contextlib.suppress(Exception):  # a fault will show in training, where a worker can be restarted
                first.step(random_action(self.description.action_space, mask, np.random.default_rng(0)))
        refuse_normalisers(first.env)  # some make their moments at the first observation
        if self.judge and first.infos:
            self.judge.info.learn(first.infos[0])
        for reader in first.readers:
            reader.settle(first.readers)
        if len(self.copies) > 1:
            if settings() != before:
                change(settings(), before)
                self._set_apart(())
            if generators := require_independent(*self._players[:2]):
                self._set_apart(generators)

    def _set_apart(self, generators: Collection[str]) -> None:
        """It costs each copy microseconds a step, so only those that change a setting or use a generator pay."""
        self.contexts = [Context(context.settings, generators) for context in self.contexts]
        self._players = list(map(InContext, self.copies, self.contexts))

    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        if not self.copies[0].readers[0].settled:
            self.try_out()
        if not (seeds or self.latest):  # or they would go on from the fixed seeds of the trial
            seeds = any_seeds(len(self.copies))
        self.latest = [copy.reset(seeds[index] if seeds else None) for index, copy in enumerate(self._players)]
        seen = {name: np.array([row[name] for row in self.latest]) for name in self.latest[0]}
        return seen | self.scores.start() | self._goal_info(stepped=False)

    def step(self, actions: np.ndarray, cut: np.ndarray, waiting: np.ndarray | None = None) -> Arrays:
        seen: list[Arrays] = []
        final, rewards, cuts, any_differs = [], [], cut.tolist(), False
        terminations, truncations = np.zeros(len(cuts), bool), np.zeros(len(cuts), bool)
        for index, copy in enumerate(self._players):
            if waiting is not None and waiting[index]:
                seen.append(self.latest[index])
                final.append(self.latest[index])
                rewards.append(np.zeros(self.description.reward_shape))
                continue
            following, result, reward, terminated, truncated = copy.step(actions[index, ...])
            if copy.infos:
                self.scores.note(index, copy.infos)
            if terminated or truncated or cuts[index]:
                terminations[index], truncations[index] = terminated, truncated or cuts[index]
                following = copy.reset(None)
            any_differs |= following is not result
            seen.append(following)
            final.append(result)
            rewards.append(reward)
        self.latest, self.has_stepped = seen, True
        outcome = {"reward": np.array(rewards, np.float32), "terminated": terminations, "truncated": truncations}
        if self.judge:
            outcome |= self._goal_info(stepped=True)
        for name in seen[0]:
            outcome[name] = np.array([row[name] for row in seen])
        for name in final[0]:
            outcome["final_" + name] = np.array([row[name] for row in final]) if any_differs else outcome[name].copy()
        outcome |= self.scores.nothing or self.scores.take(terminations | truncations)
        return outcome

    def close(self) -> None:
        closers = (partial(self._within, index, copy.env.close) for index, copy in enumerate(self.copies))
        close_all(SimpleNamespace(close=close) for close in closers)

    def each(self, verb: str, name: str, *given: Any) -> list[Any]:
        methods = (getattr(copy, "apply", partial(apply, copy.env)) for copy in self.copies)
        return [self._within(index, method, verb, name, *given) for index, method in enumerate(methods)]

    def originals(self) -> list[Any]:
        return [copy.env.unwrapped for copy in self.copies]

    def _within(self, index: int, method: Callable[..., Any], *args: Any) -> Any:
        with self.contexts[index] if self._players is not self.copies else contextlib.nullcontext():
            return method(*args)

    def _goal_info(self, stepped: bool) -> Arrays:
        if not (self.judge and self.judge.info.size):
            return {}
        return {"goal_info": np.array([self.judge.info.pack(copy.infos if stepped else ()) for copy in self.copies])}


def copies_in(env: Env) -> Sequence[Copy]:
    """Those that it steps itself, in this process."""
    return env.simulators.copies if isinstance(env, HostEnv) and isinstance(env.simulators, Copies) else ()


def require_apart(env: Env, other: Env) -> None:
    """The same test for two environments of one copy each. Both need a seeded reset afterwards."""
    if copies_in(env) and copies_in(other):
        with separate_randomness():
            env.reset(seed=0), other.reset(seed=0)
        contexts = [Context(cast(Any, each).simulators.context.settings, ()) for each in (env, other)]
        require_independent(*map(InContext, (copies_in(env)[0], copies_in(other)[0]), contexts))


def unpack(result: Any, method: str, names: str) -> Any:
    if not isinstance(result, (tuple, list)) or len(result) != names.count(",") + 1:
        is_old = "infos" not in names and (method == "reset" or (isinstance(result, tuple) and len(result) == 4))
        # FromGym is for one simulator, and not for a batch of them in tensors.
        is_old = is_old and not any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
        raise EnvError(
            f"The simulator's {method}() must return ({names}), as in Gymnasium 1.0 and PettingZoo 1.24."
            + f" {OLD_INTERFACE}" * is_old
        )
    return result


def one_number(reward: Any) -> float:
    if isinstance(reward, (float, int)):
        return reward
    if reward is None or np.size(reward) != 1:
        raise EnvError(f"A reward must be one number, not {reward!r}.")
    return float(np.asarray(reward).item())
