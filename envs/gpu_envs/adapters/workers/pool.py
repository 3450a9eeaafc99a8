"""Simulators that workers step one by one. Results go into shared memory, and only their ids through the pipe."""

import mmap
import os
import selectors
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch

from ...errors import EnvError, close_all
from ...interface import Env
from ...interface.asynchronous import AsyncEnv, record_dtype, write_reset, write_step
from ...memory import build_copies, require_workers
from ...randomness import draw_seeds
from ..host.copies import require_apart
from ..host.env import HostEnv
from ..isolation.independence import another
from .supervisor import Answers, Failure, FailureLimits, Supervisor, Worker, values_of

POOL_ATTRIBUTES = ("kwargs", "source_file", "observation_parts", "action_parts", "own_spaces", "action_chunk")
"""What a pool takes over from the first environment of its first worker, besides the arguments of `Env`."""


class Hello(NamedTuple):
    dtype: np.dtype
    description: tuple[Any, ...]
    attributes: dict[str, Any]


def shared_records(file: int, dtype: np.dtype, count: int) -> np.ndarray:
    if os.fstat(file).st_size < count * dtype.itemsize:
        os.ftruncate(file, count * dtype.itemsize)
    return np.frombuffer(mmap.mmap(file, count * dtype.itemsize), dtype)


class PoolShare:
    """A worker's environments, each a batch of one. A reset or a step returns the row that it has filled."""

    def __init__(self, env_id: str, make_one: Callable[[], Env], file: Connection, count: int, rows: range) -> None:
        self.envs = dict(
            zip(
                rows,
                build_copies(lambda index: another(env_id, make_one) if index else make_one(), len(rows)),
                strict=True,
            )
        )
        env = self.envs[rows[0]]
        obs, info = env.reset(seed=0)
        self.records = shared_records(file.fileno(), record_dtype(obs, info | env._unlisted, env), count)
        if len(rows) > 1:
            require_apart(env, self.envs[rows[1]])
        about = (
            env.single_observation_space,
            env.single_action_space,
            env.max_episode_steps,
            env.agents,
            env.turn_players,
        )
        self.description = Hello(self.records.dtype, about, {name: getattr(env, name) for name in POOL_ATTRIBUTES})

    def reset(self, seeds: list[int], row: int, stagger: bool, restarted: bool) -> int:
        # The simulator gets the seed that `make` would have given it, so both play the same episodes.
        if isinstance(env := self.envs[row], HostEnv) and not stagger:
            obs, info = env.begin(seeds, stagger=False)
        else:
            env._next_seeds = None if stagger else seeds
            obs, info = env.reset(seed=seeds[0], options={"stagger": stagger})
        write_reset(self.records, slice(row, row + 1), obs, info | env._unlisted, restarted)
        return row

    def step(self, row: int) -> int:
        began, rows = time.perf_counter(), slice(row, row + 1)
        step = self.envs[row].step(torch.from_numpy(self.records["action"][rows].copy()))
        step[4].update(self.envs[row]._unlisted)
        write_step(self.records, rows, step, time.perf_counter() - began)
        return row

    def each(self, verb: str, name: str, *given: Any) -> list[Any]:
        return [env._each(verb, name, *given)[0] for env in self.envs.values()]

    def close(self) -> None:
        close_all(self.envs.values())


class ProcessPool(AsyncEnv):
    def __init__(
        self, env_id: str, make_one: Callable[[], Env], num_envs: int, processes: int, limits: FailureLimits
    ) -> None:
        if os.name != "posix":
            raise EnvError("Asynchronous workers need Linux or macOS. Use WSL, or --env-kwargs worker_processes=0.")
        require_workers(processes)
        # It has no name, so nothing is left behind however the run ends. As a Connection, it can go to a new process.
        with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
            self._file = Connection(os.dup(file.fileno()))
        shares = [range(first, num_envs, processes) for first in range(processes)]
        self._supervisor = Supervisor(
            env_id, partial(PoolShare, env_id, make_one, self._file, num_envs), shares, limits
        )
        self._workers, hello = self._supervisor.workers, self._supervisor.descriptions[0]
        super().__init__(num_envs, *hello.description)
        vars(self).update(hello.attributes)
        self.processes, self.max_failures = processes, limits.max_failures
        self._records = shared_records(self._file.fileno(), hello.dtype, num_envs)
        self._answers: dict[Worker, Answers | Failure] = {}
        self._env_id, self._selector, self._lost = env_id, selectors.DefaultSelector(), set[int]()
        for worker, each in zip(self._workers, self._supervisor.descriptions, strict=True):
            self._selector.register(worker.pipe, selectors.EVENT_READ, worker)
            self._require_alike(each)

    def close(self) -> None:
        self._supervisor.close()
        self._selector.close()
        self._file.close()

    def _each(self, verb: str, name: str, *given: Any) -> list[Any]:
        """Steps that are under way finish first, and wait to be received."""
        self._answers = {}
        for worker in self._workers:
            worker.order("each", verb, name, *given)
        while len(self._answers) < self.processes:
            self._arrived |= dict.fromkeys(self._poll(1), time.monotonic())
        values = values_of([self._answers[worker] for worker in self._workers])
        self._supervisor.note(verb, name, *given)
        return [values[row % self.processes][row // self.processes] for row in range(self.num_envs)]

    def _require_alike(self, hello: Hello) -> None:
        if hello.dtype != self._records.dtype:
            self.close()
            raise EnvError(f"Copies of {self._env_id} differ: {self._records.dtype} and {hello.dtype}.")

    def _submit_reset(self, seeds: list[int], stagger: bool) -> None:
        self._lost.clear()
        for row, seed in enumerate(seeds):
            self._workers[row % self.processes].order("reset", [seed], row, stagger, False)

    def _submit(self, ids: np.ndarray) -> None:
        for row in ids.tolist():
            if row in self._lost:
                self._lost.remove(row)
                self._workers[row % self.processes].order("reset", draw_seeds(self._random, 1, 1), row, False, True)
            else:
                self._workers[row % self.processes].order("step", row)

    def _poll(self, seconds: float) -> list[int]:
        finished: list[int] = []
        ready, now = [key.data for key, _ in self._selector.select(seconds)], time.monotonic()
        silent = [worker for worker in self._workers if worker.owed and now > worker.check_at and worker not in ready]
        late = [worker for worker in silent if now > worker.due]
        for worker in silent:
            worker.report_silence()
        for worker in ready + late:
            if isinstance(reply := worker.reply(has_come=worker not in late), Failure):
                self._answers.setdefault(worker, reply)
                self._restart(worker, reply)
            elif isinstance(reply, Answers):
                self._answers[worker] = reply
            elif isinstance(reply, Hello):
                self._require_alike(reply)
            else:
                finished.append(reply)
        return finished

    def _restart(self, worker: Worker, failure: Failure) -> None:
        """Its environments begin new episodes: at once if they owe a result, and otherwise at their next action."""
        if failure.is_refusal:
            self.close()
            raise EnvError(failure.message)
        self._selector.unregister(worker.pipe)
        worker.restart(failure, "its episodes are lost")
        self._selector.register(worker.pipe, selectors.EVENT_READ, worker)
        self._lost.update(worker.rows)
        self._submit(np.array([row for row in worker.rows if self._owed[row] and row not in self._arrived]))
