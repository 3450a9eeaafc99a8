"""The process that steps a pool's simulators. Results go into shared memory, and only their ids through the pipe."""

import contextlib
import mmap
import os
import time
import traceback
from collections.abc import Mapping
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..adapters.host import HostEnv, seed_globals
from ..adapters.workers import become_worker
from ..base import Env
from ..errors import EnvError
from ..registry import make
from .base import record_dtype, write_reset, write_step


class Hello(NamedTuple):
    dtype: np.dtype
    description: tuple[Any, ...]
    kwargs: dict[str, Any]
    source_file: str | None


class Reset(NamedTuple):
    row: int
    seed: int
    stagger: bool
    restarted: bool


class Failure(NamedTuple):
    message: str


def shared_records(file: int, dtype: np.dtype, count: int) -> np.ndarray:
    if os.fstat(file).st_size < count * dtype.itemsize:
        os.ftruncate(file, count * dtype.itemsize)
    return np.frombuffer(mmap.mmap(file, count * dtype.itemsize), dtype)


def serve(
    pipe: Connection, env_id: str, kwargs: Mapping[str, Any], rows: range, count: int, variables: Mapping[str, str]
) -> None:
    become_worker()
    os.environ.clear()  # these are the fork server's, from whenever it began
    os.environ.update(variables)
    with contextlib.ExitStack() as stack:
        try:
            file = reduction.recv_handle(pipe)
            envs = {row: stack.enter_context(contextlib.closing(make(env_id, **kwargs))) for row in rows}
            env = envs[rows[0]]
            dtype = record_dtype(*env.reset(seed=0), env)
            records = shared_records(file, dtype, count)
            about = env.single_observation_space, env.single_action_space, env.max_episode_steps, env.agents
            pipe.send(Hello(dtype, about, env.kwargs, env.source_file))
            while (order := next_order(pipe)) is not None:
                if isinstance(order, Reset):
                    row = order.row
                    write_reset(records, slice(row, row + 1), *begin(envs[row], order), order.restarted)
                else:
                    row, clock = order, time.perf_counter()
                    step = envs[row].step(torch.from_numpy(records["action"][row : row + 1].copy()))
                    write_step(records, slice(row, row + 1), step, time.perf_counter() - clock)
                pipe.send(row)
        except Exception as error:
            with contextlib.suppress(OSError):
                pipe.send(Failure(str(error) if isinstance(error, EnvError) else traceback.format_exc().strip()))


def begin(env: Env, order: Reset) -> tuple[Tensor, dict[str, Tensor]]:
    """The simulator gets the seed that `make` would have given it, so both play the same episodes."""
    if not isinstance(env, HostEnv) or order.stagger:
        return env.reset(seed=order.seed, options={"stagger": order.stagger})
    seed_globals(order.seed ^ 2**31)  # a stream that no simulator was given
    return env.begin([order.seed], stagger=False)


def next_order(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):  # the learner has closed, or died
        return None
