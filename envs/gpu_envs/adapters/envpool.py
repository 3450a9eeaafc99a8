"""envpool's simulators, written in C++ and stepped by its threads."""

import queue
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ..cores import own_cores
from ..errors import EnvError, import_extra, suggest
from ..interface.asynchronous import AsyncEnv, record_dtype
from ..interface.env import final_twins
from ..interface.reading import USUAL, Reading, look_up
from ..interface.spaces.action_layout import ActionLayout
from ..memory import require_memory_by_trial
from ..randomness import draw_seeds
from .factory import Factory, keywords
from .host.env import Arrays, HostEnv, Simulators
from .host.reader import InfoRows, Reader, Scores

REFUSED = {
    "seed": "reset(seed=) and --seed set the seeds",
    "env_seed": "reset(seed=) and --seed set the seeds",
    "batch_size": "every step waits for all environments",
    "reward_clip": "scores would be clipped too. ppo_pixels_gpu has --clip-reward",
    "episodic_life": "scores would be those of one life. ppo_pixels_gpu has --life-ends-episode",
}
UNLIMITED = 2**31 - 1


def envpool_factory(env_id: str, task: str) -> Factory:
    def build(num_envs: int, device: torch.device | str, reading: Reading = USUAL, **kwargs: Any) -> HostEnv:
        return HostEnv(EnvpoolSimulators(task, num_envs, kwargs, reading), num_envs, device)

    parameters, build_async = keywords(dict.fromkeys(pool_arguments(task), ...)), partial(AsyncEnvpool, task)
    return Factory(env_id, build, parameters, is_batched=True, refused=REFUSED, build_async=build_async, reads=True)


def pool_arguments(task: str) -> tuple[str, ...]:
    envpool = import_extra("envpool", "envpool", f"envpool:{task}")
    if task not in (tasks := envpool.list_all_envs()):
        raise EnvError(f"envpool has no environment {task!r}. {suggest(task, tasks)}")
    return envpool.make_spec(task).config._fields


class EnvpoolSimulators(Simulators):
    def __init__(self, task: str, count: int, kwargs: Mapping[str, Any], reading: Reading = USUAL) -> None:
        self.envpool = import_extra("envpool", "envpool", f"envpool:{task}")
        try:
            spec = self.envpool.make_spec(task, **kwargs)
        except TypeError:
            raise EnvError(f"envpool:{task} needs other types of values than {dict(kwargs)}.") from None
        if spec.config.max_num_players != 1:
            raise EnvError(f"envpool:{task} has several players, which this adapter does not support.")
        self.task, self.count, self.kwargs = task, count, {"num_threads": min(count, own_cores()), **kwargs}
        self.reader = Reader(spec.gymnasium_observation_space, ActionLayout(spec.gymnasium_action_space), reading)
        self.rows, self.scores = InfoRows(reading), Scores(reading, count)
        limit = spec.config.max_episode_steps if spec.config.max_episode_steps < UNLIMITED else None
        self.description = self.reader.describe(limit)
        self.pool: Any = None
        # A pool that runs out of memory aborts the process.
        trial = partial(self.envpool.make_gymnasium, task, **self.kwargs | {"num_threads": 1})
        require_memory_by_trial(lambda size: trial(num_envs=size), count)

    def reopen(self, seeds: Sequence[int], **mode: int) -> None:
        """A pool takes seeds only when it is made."""
        self.close()
        self.pool = self.envpool.make_gymnasium(self.task, num_envs=self.count, env_seed=seeds, **mode, **self.kwargs)

    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        if seeds or self.pool is None:
            self.reopen(seeds or draw_seeds(np.random.default_rng(), self.count, 1))
        obs, info = self.pool.reset()
        self.lives = info["lives"].copy() if "lives" in info else None
        lost = {} if self.lives is None else {"life_lost": np.zeros(self.count, dtype=bool)}
        return self.see(obs, info) | lost | self.scores.start()

    def step(self, actions: np.ndarray, cut: np.ndarray) -> Arrays:
        obs, reward, terminated, truncated, info = self.pool.step(self.reader.actions(actions))
        lost = {} if self.lives is None else {"life_lost": info["lives"] < self.lives}
        self.lives = info["lives"].copy() if lost else None
        final, truncated = self.see(obs, info, stepped=True), truncated | cut
        seen = {name: value.copy() for name, value in final.items()}
        # Left to itself, envpool would spend the next step on the reset.
        if len(ended := np.flatnonzero(terminated | truncated)):
            obs, info = self.pool.reset(ended.astype(np.int32))
            for name, value in self.see(obs, info).items():
                seen[name][info["env_id"]] = value
            if self.lives is not None:
                self.lives[info["env_id"]] = info["lives"]
        outcome = {"reward": reward.astype(np.float32), "terminated": terminated.copy(), "truncated": truncated}
        return seen | final_twins(final) | outcome | lost | self.scores.take(ended)

    def see(self, obs: Any, info: Mapping[str, Any], stepped: bool = False) -> Arrays:
        """Of the environments in `info["env_id"]`. After a step, it notes their scores."""
        infos = self.rows(info, len(ids := info["env_id"]))
        if stepped and not self.scores.outer.isdisjoint(info):
            for index, own in zip(ids, infos, strict=True):
                self.scores.note(index, [own])
        seen = self.reader.many(obs, infos, np.ones(len(ids), dtype=bool))
        if not self.reader.settled:  # every info has the same entries
            self.reader.settle()
            if missing := [name for name in self.reader.reading.info_scores if look_up(info, name) is None]:
                raise EnvError(f"envpool:{self.task} has no info[{missing[0]!r}]. {suggest(missing[0], info)}")
        return seen

    def close(self) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.close()


class AsyncEnvpool(AsyncEnv):
    """envpool's `recv` waits for a fixed number of results, without a time limit. So a thread takes them one by one."""

    def __init__(self, task: str, num_envs: int, kwargs: Mapping[str, Any], reading: Reading = USUAL) -> None:
        self.simulators = EnvpoolSimulators(task, num_envs, kwargs, reading)
        about = self.simulators.description
        super().__init__(num_envs, about.observation_space, about.action_space, about.max_episode_steps)
        self.kwargs = dict(kwargs)
        self.observation_parts, self.action_parts = about.observation_parts, about.action_parts
        self.own_spaces = about.own_spaces
        self._resetting, self._sent = np.zeros(num_envs, dtype=bool), np.zeros(num_envs)
        self._expected: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Any, float]] = queue.SimpleQueue()

    def close(self) -> None:
        if self.simulators.pool is not None:
            self._expected.put(False)
            self._listener.join()
            self.simulators.close()

    def _each(self, verb: str, name: str, *given: Any) -> list[Any]:
        return self.simulators.each(verb, name, *given)

    def _listen(self) -> None:
        while self._expected.get():
            self._results.put((self.simulators.pool.recv(), time.perf_counter()))

    def _submit_reset(self, seeds: list[int], stagger: bool) -> None:
        if stagger:
            self._owed[:] = False
            raise EnvError("envpool's asynchronous mode cannot end an episode early, so it cannot stagger them.")
        self.close()
        self.simulators.reopen(seeds, batch_size=1)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._resetting[:], self._sent[:] = False, time.perf_counter()
        self.simulators.pool.async_reset()
        for _ in seeds:
            self._expected.put(True)
        first = self._results.get()  # it shows what the records must hold
        obs, *_, info = first[0]
        seen = self.simulators.see(obs, info)
        entries = seen | final_twins(seen) | self.simulators.scores.start()
        tensors = {name: torch.from_numpy(value) for name, value in entries.items()}
        self._records = np.zeros(self.num_envs, record_dtype(tensors.pop("obs"), tensors, self))
        self._results.put(first)

    def _submit(self, ids: np.ndarray) -> None:
        self._sent[ids] = np.where(self._resetting[ids], self._sent[ids], time.perf_counter())
        self.simulators.pool.send(self.simulators.reader.actions(self._records["action"][ids]), ids.astype(np.int32))
        for _ in ids:
            self._expected.put(True)

    def _poll(self, seconds: float) -> list[int]:
        finished: list[int] = []
        while True:
            try:
                (obs, reward, terminated, truncated, info), when = self._results.get(timeout=0 if finished else seconds)
            except queue.Empty:
                return finished
            record = self._records[row := int(info["env_id"][0])]
            stepped, record["seconds"] = not self._resetting[row], when - self._sent[row]
            seen = {
                name: x[0] for name, x in self.simulators.see(obs, info, stepped and info["elapsed_step"][0]).items()
            }
            if stepped:
                scores = self.simulators.scores.take(info["env_id"][terminated | truncated])
                seen |= final_twins(seen) | {name: x[row] for name, x in scores.items()}
                seen |= {"reward": reward[0], "terminated": terminated[0], "truncated": truncated[0]}
            for name, value in seen.items():
                record[name] = value
            # After an episode's end, envpool spends a step on the reset.
            self._resetting[row] = not self._resetting[row] and (terminated[0] or truncated[0])
            if self._resetting[row]:
                self._submit(np.array([row]))
            else:
                finished.append(row)
