"""Simulators shared out among worker processes, each of which steps a whole group per message."""

import atexit
import contextlib
import itertools
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from ..errors import EnvError
from .guard import Guard
from .host import Arrays, Simulators, seed_globals

CLOSE_SECONDS = 10


def become_worker() -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # so that a guard can end it together with whatever it starts
    # A scheduler signals the whole job, and the learner needs its workers until it has saved a checkpoint.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    torch.set_num_threads(1)


def serve(pipe: Connection, open_group: Callable[[int], Simulators], count: int) -> None:
    become_worker()
    try:
        with contextlib.closing(open_group(count)) as group:
            pipe.send(group.description)
            while True:
                try:
                    method, *arguments = pipe.recv()
                except (EOFError, ConnectionError):  # the learner has closed, or died
                    return
                if method == "reset" and arguments[0]:
                    seed_globals(arguments[0][0] ^ 2**31)  # a stream that no simulator was given
                pipe.send(getattr(group, method)(*arguments))
    except Exception as error:
        failure = error if isinstance(error, EnvError) else RuntimeError(f"In a worker:\n{traceback.format_exc()}")
        with contextlib.suppress(OSError):
            pipe.send(failure)


class Workers(Simulators):
    def __init__(self, open_group: Callable[[int], Simulators], count: int, processes: int) -> None:
        processes = min(processes, count)
        edges = [count * index // processes for index in range(processes + 1)]
        self.groups = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        self.pipes: list[Any] = []
        self.processes: list[Any] = []
        self.guards: list[Guard] = []
        context = multiprocessing.get_context("spawn")  # a fork would inherit torch's threads and CUDA half alive
        try:
            for group in self.groups:
                ours, theirs = context.Pipe()
                process = context.Process(target=serve, args=(theirs, open_group, group.stop - group.start))
                process.start()
                theirs.close()
                self.pipes.append(ours)
                self.processes.append(process)
                assert process.pid
                self.guards.append(Guard(process.pid))
            atexit.register(self.close)
            self.description = self._replies()[0]
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        return self._ask([("reset", seeds and seeds[group]) for group in self.groups])

    def step(self, actions: np.ndarray, cut: np.ndarray) -> Arrays:
        return self._ask([("step", actions[group], cut[group]) for group in self.groups])

    def close(self) -> None:
        atexit.unregister(self.close)
        for pipe in self.pipes:
            pipe.close()
        for process, guard in zip(self.processes, self.guards, strict=False):
            process.join(CLOSE_SECONDS)
            guard.fire()
            process.kill()
            process.join()

    def _ask(self, requests: list[tuple[Any, ...]]) -> Arrays:
        for pipe, request in zip(self.pipes, requests, strict=True):
            with contextlib.suppress(ConnectionError):  # its missing reply reports it
                pipe.send(request)
        replies = self._replies()
        return {name: np.concatenate([reply[name] for reply in replies]) for name in replies[0]}

    def _replies(self) -> list[Any]:
        replies = []
        for pipe, process in zip(self.pipes, self.processes, strict=True):
            try:
                replies.append(pipe.recv())
            except (EOFError, ConnectionError):
                process.join(CLOSE_SECONDS)
                raise EnvError(
                    f"A worker process died with exit code {process.exitcode}. "
                    "To debug the simulator, run it in this process with worker_processes=0."
                ) from None
            if isinstance(replies[-1], Exception):
                raise replies[-1]
        return replies
