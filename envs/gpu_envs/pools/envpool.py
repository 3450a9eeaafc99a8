"""envpool's asynchronous mode, with resets in the same step."""

import queue
import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..adapters.pool import Pool
from ..errors import EnvError
from .base import AsyncEnv, record_dtype


class EnvpoolPool(AsyncEnv):
    """envpool's `recv` waits for a fixed number of results, without a time limit. So a thread takes them one by one."""

    def __init__(self, task: str, num_envs: int, kwargs: Mapping[str, Any]) -> None:
        self.about = Pool(task, num_envs, kwargs)
        space, actions = self.about.description.observation_space, self.about.description.action_space
        super().__init__(num_envs, space, actions, self.about.description.max_episode_steps)
        self.kwargs, obs = dict(kwargs), torch.from_numpy(np.zeros((1, *(space.shape or ())), space.dtype))
        self._records = np.zeros(num_envs, record_dtype(obs, {"final_obs": obs}, self))
        self._resetting, self._sent = np.zeros(num_envs, dtype=bool), np.zeros(num_envs)
        self._expected: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Any, float]] = queue.SimpleQueue()
        self._pool: Any = None

    def close(self) -> None:
        if self._pool is not None:
            self._expected.put(False)
            self._listener.join()
            self._pool.close()
            self._pool = None

    def _listen(self) -> None:
        while self._expected.get():
            self._results.put((self._pool.recv(), time.perf_counter()))

    def _submit_reset(self, seeds: list[int], stagger: bool) -> None:
        if stagger:
            self._owed[:] = False
            raise EnvError("envpool's asynchronous mode cannot end an episode early, so it cannot stagger them.")
        self.close()  # a pool takes seeds only when it is made
        sizes = {"num_envs": self.num_envs, "batch_size": 1, "env_seed": seeds}
        self._pool = self.about.envpool.make_gymnasium(self.about.task, **sizes, **self.about.kwargs)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._records[:], self._resetting[:], self._sent[:] = 0, False, time.perf_counter()
        self._pool.async_reset()
        for _ in seeds:
            self._expected.put(True)

    def _submit(self, ids: np.ndarray) -> None:
        self._sent[ids] = np.where(self._resetting[ids], self._sent[ids], time.perf_counter())
        self._pool.send(self._records["action"][ids], ids.astype(np.int32))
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
            record["obs"], record["seconds"] = self.about.observations.many(obs, 1)[0], when - self._sent[row]
            if not self._resetting[row]:
                record["final_obs"], record["reward"] = record["obs"], reward[0]
                record["terminated"], record["truncated"] = terminated[0], truncated[0]
            # After an episode's end, envpool spends a step on the reset.
            self._resetting[row] = not self._resetting[row] and (terminated[0] or truncated[0])
            if self._resetting[row]:
                self._submit(np.array([row]))
            else:
                finished.append(row)
