"""Trajectories from environments that step at their own pace, while the script's loop learns."""

import contextlib
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ...rollout import RolloutBuffer

OUTCOME = ("reward", "next_obs", "final_state", "terminated", "done")
# Seconds after which the thread looks again for a request to stop, and for room in the queue.
STOP_POLL, ROOM_POLL = 0.1, 0.005


class AsyncCollector:
    """Answers a pool's environments with `act`, and queues their steps as trajectories that `fill` the `batch`.

    `inputs` has the pool's `obs` and any entries of its `info`, and is kept current in place. `act(**inputs)` gets the
    rows of the waiting environments, on the batch's device. It returns their actions, and what else to store. The
    batch's fields come from those two, and from the step: `reward`, `next_obs`, `final_state`, `terminated` and `done`.

    At most `queue_size` trajectories exist beyond one for each environment, which holds simulation to learning's pace.
    """

    def __init__(
        self,
        env: Any,
        inputs: Mapping[str, Tensor],
        act: Callable[..., tuple[Tensor, Mapping[str, Tensor]]],
        batch: RolloutBuffer,
        *,
        queue_size: int,
        max_staleness: int,
    ) -> None:
        if queue_size < 0 or max_staleness < 0:
            raise ValueError(f"queue_size and max_staleness must be 0 or more, not {queue_size} and {max_staleness}.")
        self.version = torch.zeros((), dtype=torch.int64)  # of the weights that `act` uses
        self._env, self._act, self._batch = env, act, batch
        self._queue_size, self._max_staleness = queue_size, max_staleness
        # NumPy indexes a few rows several times faster than torch.
        self._inputs = {name: value.numpy() for name, value in inputs.items()}
        self._steps = {  # of the trajectories under way
            name: torch.zeros(batch.num_steps, env.num_envs, *batch[name].shape[2:], dtype=batch[name].dtype).numpy()
            for name in batch
        }
        self._position, self._first_version = np.zeros((2, env.num_envs), dtype=np.int64)
        self._finished: queue.SimpleQueue[tuple[int, dict[str, np.ndarray]] | BaseException] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock, self._stopping = threading.Lock(), False
        self._totals: dict[str, float] = defaultdict(float)  # since `_counted_from`
        self._counted_from = time.perf_counter()

    def __enter__(self) -> Self:
        self._counted_from = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping = True
        if self._thread:
            self._thread.join()
        self._finished.put(RuntimeError("The collector has been stopped."))

    def start(self, max_batch: int, max_wait: float) -> None:
        """From now on act in a thread, when `max_batch` environments wait or one has waited `max_wait` seconds.

        Until then `fill` steps them in lockstep, which repeats exactly. It stays so if they can only step together.
        """
        if not (self._thread or self._env.in_step):
            self._thread = threading.Thread(target=self._serve, args=(max_batch, max_wait), daemon=True)
            self._thread.start()

    def fill(self) -> int:
        """Overwrite the batch with the oldest trajectories, and return the steps that this used up.

        One begun more than `max_staleness` versions ago is dropped, and its steps count too.
        """
        began, used = time.perf_counter(), 0
        kept: list[dict[str, np.ndarray]] = []
        while len(kept) < self._batch.num_envs:
            first_version, trajectory = self._next_trajectory()
            used += 1
            if (lag := int(self.version) - first_version) <= self._max_staleness:
                kept.append(trajectory)
                self._totals["lag"] += lag
        for name in self._batch:
            self._batch[name].copy_(torch.from_numpy(np.stack([trajectory[name] for trajectory in kept], axis=1)))
        self._totals["kept"] += len(kept)
        self._totals["used"] += used
        self._totals["waiting"] += time.perf_counter() - began
        return used * self._batch.num_steps

    @contextlib.contextmanager
    def new_version(self) -> Iterator[None]:
        """Change the weights that `act` uses inside it, while `act` is not running."""
        with self._lock:
            yield
            self.version += 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[dict[str, float]]:
        """`act` is not running inside it. It gives the metrics since the last pause, whose own time counts in none."""
        with self._lock:
            totals, seconds = self._totals, time.perf_counter() - self._counted_from
            metrics = {}
            if totals["kept"]:
                metrics["charts/policy_lag"] = totals["lag"] / totals["kept"]
                metrics["charts/dropped_share"] = 1 - totals["kept"] / totals["used"]
            if totals["batches"]:
                metrics["charts/inference_batch"] = totals["requests"] / totals["batches"]
            metrics["idle/simulation"] = 1 - totals["simulation"] / self._env.num_envs / seconds
            metrics["idle/inference"] = 1 - totals["inference"] / seconds
            metrics["idle/learning"] = totals["waiting"] / seconds
            yield metrics
            self._totals, self._counted_from = defaultdict(float), time.perf_counter()

    def _next_trajectory(self) -> tuple[int, dict[str, np.ndarray]]:
        if not self._thread and self._finished.empty():  # in lockstep: one from every environment
            ready = list(range(self._env.num_envs))
            while ready:
                self._answer(ready)
                ready, _ = self._store(self._env.receive())
        if isinstance(item := self._finished.get(), BaseException):
            self._finished.put(item)  # or another call would wait for ever
            raise item
        return item

    def _serve(self, max_batch: int, max_wait: float) -> None:
        """The thread. Between two trajectories an environment rests until the queue has room."""
        ready: list[int] = []
        resting = list(range(self._env.num_envs))
        try:
            while not self._stopping:
                while resting and self._finished.qsize() < self._queue_size + len(resting):
                    ready.append(resting.pop(0))
                with self._lock:
                    for first in range(0, len(ready), max_batch):
                        self._answer(ready[first : first + max_batch])
                if len(resting) == self._env.num_envs:  # nothing is under way, so `receive` would not wait
                    time.sleep(0.001)
                results = self._env.receive(max_batch, max_wait, ROOM_POLL if resting else STOP_POLL)
                with self._lock:
                    ready, finished = self._store(results)
                resting += finished
        except BaseException as error:
            self._finished.put(error)

    def _answer(self, ready: list[int]) -> None:
        began, ids = time.perf_counter(), np.array(ready)
        position, rows = self._position[ids], {name: value[ids] for name, value in self._inputs.items()}
        inputs = {name: torch.tensor(value, device=self._batch.device) for name, value in rows.items()}
        with torch.no_grad():
            action, outputs = self._act(**inputs)
        self._env.send(torch.from_numpy(ids), action)
        rows |= {name: value.cpu().numpy() for name, value in outputs.items()}
        for name in self._steps.keys() - OUTCOME:
            self._steps[name][position, ids] = rows[name]
        self._first_version[ids[position == 0]] = int(self.version)
        self._totals["requests"] += len(ids)
        self._totals["batches"] += 1
        self._totals["inference"] += time.perf_counter() - began

    def _store(self, received: Mapping[str, Tensor]) -> tuple[list[int], list[int]]:
        """Returns the environments whose trajectory goes on, and those whose trajectory is now in the queue."""
        began, results = time.perf_counter(), {name: value.numpy() for name, value in received.items()}
        results |= {"next_obs": results["final_obs"], "done": results["terminated"] | results["truncated"]}
        ids = results["id"]
        for name in self._steps.keys() & OUTCOME:
            self._steps[name][self._position[ids], ids] = results[name]
        for name, value in self._inputs.items():
            value[ids] = results[name]
        # A worker's restart loses the step, so its trajectories begin again.
        position = np.where(results["restarted"], 0, self._position[ids] + 1)
        self._position[ids], full = position % self._batch.num_steps, position == self._batch.num_steps
        for each in ids[full]:
            trajectory = {name: steps[:, each].copy() for name, steps in self._steps.items()}
            self._finished.put((int(self._first_version[each]), trajectory))
        self._totals["simulation"] += float(results["seconds"].sum())
        self._totals["inference"] += time.perf_counter() - began
        return ids[~full].tolist(), ids[full].tolist()
