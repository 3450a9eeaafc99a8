"""Gymnasium's vector environments, in each of their autoreset modes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from ..errors import EnvError
from ..interface.attributes import apply
from ..interface.env import final_twins
from ..interface.reading import USUAL, Reading
from ..interface.spaces.action_layout import ActionLayout, random_action
from ..memory import build_copies
from ..randomness import seed_globals, separate_randomness
from .gymnasium import MASK_METHOD, GymnasiumCopy
from .host.copies import Copies, Outcome
from .host.env import Arrays, Simulators
from .host.reader import InfoRows, Reader, Scores
from .host.wrapper_stack import time_limit_of


def open_vector(env: Any, count: int, make: Callable[[int], Any], reading: Reading = USUAL) -> Simulators:
    """`env` is `make(count)`."""
    if env.num_envs != count:
        raise EnvError(f"The factory was asked for num_envs={count}, and made {env.num_envs} environments.")
    if autoreset_mode(env) != AutoresetMode.NEXT_STEP or isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        return Vector(env, reading)
    # It resets a finished episode only by spending a step, which the other episodes would have to take too.
    env.close()
    first = VectorOfOne(make(1), reading)
    return Copies(build_copies(lambda index: VectorOfOne(make(1), like=first) if index else first, count), reading)


def autoreset_mode(env: Any) -> AutoresetMode:
    # Gymnasium's own classes write the mode into metadata that all environments of one class may share.
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return env.unwrapped.autoreset_mode
    if "autoreset_mode" not in env.metadata:
        raise EnvError('The vector environment does not say when it resets: set its metadata["autoreset_mode"].')
    return AutoresetMode(env.metadata["autoreset_mode"])


def vector_time_limit(env: Any) -> int | None:
    inner = env.unwrapped
    specs = inner.get_attr("spec") if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else [env.spec]
    return time_limit_of(env) or getattr(specs[0], "max_episode_steps", None)


def mask_method(env: Any) -> Callable[[], Any] | None:
    """What gives every environment's mask: a method of the vector environment, of a wrapper, or of each inside."""
    while not hasattr(type(env), MASK_METHOD) and env is not env.unwrapped:
        env = env.env
    if hasattr(type(env), MASK_METHOD):
        return getattr(env, MASK_METHOD)
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv) and all(env.call("has_wrapper_attr", MASK_METHOD)):
        return lambda: env.call(MASK_METHOD)
    return None


def each_in(env: Any, verb: str, name: str, *given: Any) -> list[Any]:
    if isinstance(inner := env.unwrapped, SyncVectorEnv):
        return [apply(own, verb, name, *given) for own in inner.envs]
    if not isinstance(inner, AsyncVectorEnv):
        return [apply(env, verb, name, *given)]
    if not all(inner.call("has_wrapper_attr", name)):
        raise EnvError(f"The vector environment's simulators have no attribute {name!r}.")
    return list(
        inner.call("set_wrapper_attr", name, *given) if verb == "set" else inner.call(name, *given[0], **given[1])
    )


class VectorReader:
    """Steps a vector environment, and reads what it gives."""

    def __init__(self, env: Any, reading: Reading, reader: Reader | None = None) -> None:
        self.env, self.count, inner = env, env.num_envs, env.unwrapped
        self.reader = reader or Reader(env.single_observation_space, ActionLayout(env.single_action_space), reading)
        self.rows = InfoRows(self.reader.reading)
        self.method = mask_method(env) if self.reader.reading.action_masks else None
        spends_a_step = isinstance(inner, AsyncVectorEnv) and inner.autoreset_mode == AutoresetMode.NEXT_STEP
        self.pipes = inner.parent_pipes if spends_a_step and not inner.shared_memory else None

    def see(self, obs: Any, infos: Sequence[Any], ended: np.ndarray | None = None) -> Arrays:
        ended = np.zeros(self.count, dtype=bool) if ended is None else ended
        return self.reader.many(obs, infos, ended, self.method)

    def reset(self, **arguments: Any) -> Arrays:
        obs, info = self.env.reset(**arguments)
        return self.see(obs, self.rows(info, self.count))

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
        obs, reward, terminated, truncated, info = self.env.step(self.reader.actions(actions))
        terminated, truncated = np.array(terminated, dtype=bool), np.array(truncated, dtype=bool)
        # Without shared memory, Gymnasium's workers keep their pending reset through a reset(). This spends it.
        for index in np.flatnonzero(terminated | truncated) if self.pipes else ():
            self.pipes[index].send(("step", None))  # type: ignore[index]
            if not self.pipes[index].recv()[1]:  # type: ignore[index]
                raise self.env.unwrapped.error_queue.get()[2]
        return obs, np.array(reward, dtype=np.float32).reshape(self.count), terminated, truncated, info


class Vector(Simulators):
    """One that resets in the same step, or lets us reset chosen environments before it does."""

    def __init__(self, env: Any, reading: Reading = USUAL) -> None:
        self.env, self.source, self.scores = env, VectorReader(env, reading), Scores(reading, env.num_envs)
        self.reader = self.source.reader
        self.same_step = autoreset_mode(env) == AutoresetMode.SAME_STEP
        can_cut = not self.same_step or isinstance(env, SyncVectorEnv | AsyncVectorEnv)
        self.description = self.reader.describe(vector_time_limit(env), can_cut)

    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        if not self.reader.settled:
            self.try_out()
        takes_a_list = isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        seen = self.source.reset(seed=seeds and (list(seeds) if takes_a_list else seeds[0]))
        return seen | self.scores.start()

    def step(self, actions: np.ndarray, cut: np.ndarray) -> Arrays:
        obs, reward, terminated, truncated, info = self.source.step(actions)
        ended, infos = terminated | truncated, self.source.rows(info, len(cut))
        seen = self.source.see(obs, infos, None if self.same_step else ended)
        final = {name: value.copy() for name, value in seen.items()}
        if self.same_step and ended.any():
            if "final_obs" not in info:
                raise EnvError('A vector environment that resets in the same step must give info["final_obs"].')
            last = self.source.rows(info.get("final_info", info), len(cut))
            for index in np.flatnonzero(ended):
                infos[index] = last[index]
                for name, value in self.reader.one(info["final_obs"][index], last[index], ended=True).items():
                    final.setdefault(name, np.array([value] * len(cut)))[index] = value
        self.scores.note_rows(infos)
        if (waiting := cut & ~ended if self.same_step else cut | ended).any():
            fresh = self.source.reset(options={"reset_mask": waiting.copy()})
            for name, value in seen.items():
                value[waiting] = fresh[name][waiting]
        outcome = {"reward": reward, "terminated": terminated, "truncated": truncated | cut}
        return seen | final_twins(final) | outcome | self.scores.take(ended | cut)

    def close(self) -> None:
        self.env.close()

    def each(self, verb: str, name: str, *given: Any) -> list[Any]:
        return each_in(self.env, verb, name, *given)

    def try_out(self) -> None:
        """One step shows the masks and privileged readings that reset() leaves out."""
        count, random = self.env.num_envs, np.random.default_rng(0)
        with separate_randomness():
            seed_globals(0)
            masks = self.source.reset(seed=0).get("action_mask", [None] * count)
            actions = np.array([random_action(self.description.action_space, mask, random) for mask in masks])
            obs, _, terminated, truncated, info = self.source.step(actions)
            self.source.see(obs, self.source.rows(info, count), terminated | truncated)
        self.reader.settle()
        if isinstance(inner := self.env.unwrapped, SyncVectorEnv) and count > 1:
            first = GymnasiumCopy(inner.envs[0], replace(USUAL, action_masks=self.reader.reading.action_masks))
            Copies([first, GymnasiumCopy(inner.envs[1], like=first)]).try_out()


class VectorOfOne:
    def __init__(self, env: Any, reading: Reading = USUAL, like: "VectorOfOne | None" = None) -> None:
        self.env, self.source = env, VectorReader(env, reading, like.readers[0] if like else None)
        self.readers: list[Reader] = [self.source.reader]
        self.description = self.source.reader.describe(vector_time_limit(env))
        self.infos: Sequence[Any] = ()

    def apply(self, verb: str, name: str, *given: Any) -> Any:
        return each_in(self.env, verb, name, *given)[0]

    def reset(self, seed: int | None) -> Arrays:
        return {name: value[0] for name, value in self.source.reset(seed=seed).items()}

    def step(self, action: np.ndarray) -> Outcome:
        obs, reward, terminated, truncated, info = self.source.step(action[None])
        self.infos = self.source.rows(info, 1)
        seen = {name: value[0] for name, value in self.source.see(obs, self.infos, terminated | truncated).items()}
        return seen, seen, float(reward[0]), bool(terminated[0]), bool(truncated[0])
