"""A pool of worker processes, which are restarted when they crash or hang."""

import atexit
import contextlib
import logging
import multiprocessing
import os
import selectors
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing import reduction
from typing import Any

import numpy as np

from ..adapters.guard import Guard
from ..adapters.host import draw_seeds
from ..errors import EnvError
from .base import AsyncEnv
from .worker import Failure, Hello, Reset, serve, shared_records

GOOD_STEPS = 1000
START_SECONDS, CLOSE_SECONDS = 120, 3


@dataclass
class Worker:
    rows: range
    process: Any = None
    pipe: Any = None
    guard: Guard | None = None
    orders: int = 0
    """How many replies it owes."""
    due: float = 0.0
    failures: int = 0
    good_steps: int = 0


class ProcessPool(AsyncEnv):
    def __init__(
        self, env_id: str, num_envs: int, kwargs: Mapping[str, Any], processes: int, timeout: float, max_failures: int
    ) -> None:
        if os.name != "posix":
            raise EnvError("Asynchronous workers need Linux or macOS. Use WSL, or --env-kwargs worker_processes=0.")
        self._opening = env_id, {name: value for name, value in kwargs.items() if name != "worker_processes"}
        self.num_envs, self._timeout, self._max_failures = num_envs, timeout, max_failures
        self._workers = [Worker(range(first, num_envs, processes)) for first in range(processes)]
        self.processes, self._selector = processes, selectors.DefaultSelector()
        self._hello: Hello | None = None
        self._lost: set[int] = set()
        # It has no name, so nothing is left behind however the run ends.
        self._file = tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)  # noqa: SIM115
        atexit.register(self.close)
        try:
            for worker in self._workers:
                self._start(worker)
            self._starting = True
            while any(worker.orders for worker in self._workers):
                self._poll(1.0)
            self._starting = False
        except BaseException:
            self.close()
            raise
        assert self._hello
        super().__init__(num_envs, *self._hello.description)
        self.kwargs, self.source_file = {**self._hello.kwargs, **kwargs}, self._hello.source_file
        self._records = shared_records(self._file.fileno(), self._hello.dtype, num_envs)

    def close(self) -> None:
        atexit.unregister(self.close)
        running, due = [worker for worker in self._workers if worker.guard], time.monotonic() + CLOSE_SECONDS
        for worker in running:
            worker.pipe.close()
        for worker in running:
            self._stop(worker, due)
        self._selector.close()
        self._file.close()

    def _start(self, worker: Worker) -> None:
        # Forks of a fresh process that has imported torch start at once, and share its memory.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["gpu_envs", "gpu_buffers.run"])
        worker.pipe, theirs = context.Pipe()
        arguments = (theirs, *self._opening, worker.rows, self.num_envs, dict(os.environ))
        worker.process = context.Process(target=serve, args=arguments)
        worker.process.start()
        theirs.close()
        worker.guard, worker.orders = Guard(worker.process.pid), 1
        worker.due = time.monotonic() + max(START_SECONDS, self._timeout)
        self._selector.register(worker.pipe, selectors.EVENT_READ, worker)
        with contextlib.suppress(OSError):  # its missing reply reports it
            reduction.send_handle(worker.pipe, self._file.fileno(), worker.process.pid)

    def _stop(self, worker: Worker, due: float) -> None:
        worker.process.join(max(due - time.monotonic(), 0))
        assert worker.guard
        worker.guard.fire()
        worker.guard = None
        worker.process.join()

    def _order(self, row: int, order: int | Reset) -> None:
        worker = self._workers[row % len(self._workers)]
        if not worker.orders:
            worker.due = time.monotonic() + self._timeout
        worker.orders += 1
        with contextlib.suppress(OSError):
            worker.pipe.send(order)

    def _submit_reset(self, seeds: list[int], stagger: bool) -> None:
        self._lost.clear()
        for row, seed in enumerate(seeds):
            self._order(row, Reset(row, seed, stagger, restarted=False))

    def _submit(self, ids: np.ndarray) -> None:
        for row in ids.tolist():
            if row in self._lost:
                self._lost.remove(row)
                self._order(row, Reset(row, draw_seeds(self._random, 1, 1)[0], stagger=False, restarted=True))
            else:
                self._order(row, row)

    def _poll(self, seconds: float) -> list[int]:
        finished: list[int] = []
        ready = [key.data for key, _ in self._selector.select(seconds)]
        for worker in ready:
            try:
                reply = worker.pipe.recv()
            except (EOFError, OSError):
                worker.process.join(CLOSE_SECONDS)
                reply = Failure(f"It died with exit code {worker.process.exitcode}.")
            if isinstance(reply, Failure):
                self._restart(worker, reply.message)
                continue
            worker.orders, worker.due = worker.orders - 1, time.monotonic() + self._timeout
            if isinstance(reply, Hello):
                self._hello = self._hello or reply
                if reply.dtype != self._hello.dtype:
                    raise EnvError(f"Copies of {self._opening[0]} differ: {self._hello.dtype} and {reply.dtype}.")
            else:
                worker.good_steps += 1
                finished.append(reply)
        now = time.monotonic()
        for worker in self._workers:
            # A reply that came while nobody was looking is no hang.
            if worker.orders and now > worker.due and not worker.pipe.poll():
                self._restart(worker, f"It gave no answer in time. A step may take {self._timeout:g} s.")
        return finished

    def _restart(self, worker: Worker, cause: str) -> None:
        """Its environments begin new episodes: at once if they owe a result, and otherwise at their next action."""
        self._selector.unregister(worker.pipe)
        worker.pipe.close()
        self._stop(worker, due=0)
        worker.failures, worker.good_steps = 1 + worker.failures * (worker.good_steps < GOOD_STEPS), 0
        if self._starting:
            raise EnvError(f"{self._opening[0]} did not start in a worker. {cause}")
        name = f"The worker of environment {', '.join(map(str, worker.rows))}"
        if worker.failures >= self._max_failures:
            raise EnvError(f"{name} failed {worker.failures} times, the last like this:\n{cause}")
        logging.getLogger("gpu_envs").warning("%s is restarted. %s", name, cause.splitlines()[-1])
        self._start(worker)
        self._lost.update(worker.rows)
        self._submit(np.array([row for row in worker.rows if self._owed[row] and row not in self._arrived]))
