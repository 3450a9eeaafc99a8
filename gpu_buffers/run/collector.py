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

from ..rollout import RolloutBuffer

NO_SLOT = -1
# Seconds for which the thread may wait before it looks for a request to stop, and for a slot that has come free.
STOP_POLL, SLOT_POLL = 0.1, 0.005
# Seconds for which stopping waits for a call of `act` that is under way.
LONGEST_STOP = 10.0


class AsyncCollector:
    """Answers a pool's environments with `act`, and queues their steps as trajectories that `fill` the `batch`.

    `inputs` has the pool's current `obs` and any entries of its `info`, and is kept current in place. `act(**inputs)`
    gets the rows of the waiting environments, on the batch's device. It returns their actions, and what to store.

    The batch's shape gives the steps in a trajectory and the trajectories in a batch, which must divide the pool's
    environments. Each of its fields comes from `inputs`, from `act`, or else from the step's result, to which
    `next_obs` (before any reset) and `done` are added.

    There are `queue_size` slots for trajectories beyond one for each environment. An environment with no slot waits,
    which holds simulation to learning's pace. A trajectory whose worker was restarted is begun again.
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
        if env.num_envs % batch.num_envs:
            raise ValueError(f"A batch of {batch.num_envs} trajectories must divide the {env.num_envs} environments.")
        if queue_size < 0 or max_staleness < 0:
            raise ValueError(f"queue_size and max_staleness must be 0 or more, not {queue_size} and {max_staleness}.")
        self.version = torch.zeros((), dtype=torch.int64)
        """Of the policy that `act` uses. Add 1 whenever it gets new weights, and name it in `run.restore`."""
        self._env, self._act, self._batch, self._max_staleness = env, act, batch, max_staleness
        # NumPy indexes a few rows several times faster than torch.
        self._inputs = {name: value.numpy() for name, value in inputs.items()}
        size = (batch.num_steps, env.num_envs + queue_size)
        self._slots = {
            name: torch.zeros(size + batch[name].shape[2:], dtype=batch[name].dtype).numpy() for name in batch
        }
        self._from_results: list[str] = []
        self._first_version = np.zeros(size[1], dtype=np.int64)
        # A slot goes round: from `free` to an environment, to `full`, to the batch, and back.
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._full: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(size[1]):
            self._free.put(slot)
        self._slot, self._position = np.full(env.num_envs, NO_SLOT), np.zeros(env.num_envs, dtype=np.int64)
        self._thread: threading.Thread | None = None
        self._lock, self._stopping = threading.RLock(), threading.Event()
        self._error: BaseException | None = None
        self._totals: dict[str, float] = defaultdict(float)
        self._counted_from = time.perf_counter()

    def __enter__(self) -> Self:
        self._counted_from = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self, max_batch: int, max_wait: float) -> None:
        """From now on act in a thread, when `max_batch` environments wait or one has waited `max_wait` seconds.

        Until then `fill` steps them all in lockstep, which repeats exactly. It stays so if they can only step together.
        A second call does nothing.
        """
        if not (self._thread or self._env.in_step):
            self._thread = threading.Thread(target=self._serve, args=(max_batch, max_wait), daemon=True)
            self._thread.start()

    def fill(self) -> int:
        """Overwrite the batch with the trajectories that were finished first, and return the steps that this used up.

        One begun more than `max_staleness` versions ago is dropped, and its steps count too. An error in the thread is
        raised here.
        """
        began, used = time.perf_counter(), 0
        lags: dict[int, int] = {}
        while len(lags) < self._batch.num_envs:
            slot, used = self._next_full_slot(), used + 1
            if (lag := int(self.version) - int(self._first_version[slot])) > self._max_staleness:
                self._free.put(slot)
            else:
                lags[slot] = lag
        for name, slots in self._slots.items():
            self._batch[name].copy_(torch.from_numpy(slots.take(list(lags), axis=1)), non_blocking=True)
        for slot in lags:
            self._free.put(slot)
        self._totals["waiting"] += time.perf_counter() - began
        self._totals["lag"] += sum(lags.values())
        self._totals["kept"] += len(lags)
        self._totals["used"] += used
        return used * self._batch.num_steps

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """`act` is not running inside it. Steps that are under way go on."""
        with self._lock:
            yield
            if not self._totals:  # an evaluation that follows `pop_metrics` is no stage's idle time
                self._counted_from = time.perf_counter()

    def pop_metrics(self) -> dict[str, float]:
        """The lag, the share dropped, the size of `act`'s batches and each stage's idle share, since the last call."""
        with self._lock:
            totals, seconds = self._totals, time.perf_counter() - self._counted_from
            self._totals, self._counted_from = defaultdict(float), time.perf_counter()
        metrics = {}
        if totals["kept"]:
            metrics["charts/policy_lag"] = totals["lag"] / totals["kept"]
            metrics["charts/dropped_share"] = 1 - totals["kept"] / totals["used"]
        if totals["batches"]:
            metrics["charts/inference_batch"] = totals["requests"] / totals["batches"]
        return metrics | {
            "idle/simulation": 1 - totals["simulation"] / self._env.num_envs / seconds,
            "idle/inference": 1 - totals["inference"] / seconds,
            "idle/learning": totals["waiting"] / seconds,
        }

    def stop(self) -> None:
        """End the thread for good, as leaving a `with` block does. The pool stays open."""
        self._stopping.set()
        self._full.put(NO_SLOT)
        if self._thread:
            self._thread.join(LONGEST_STOP)

    def _next_full_slot(self) -> int:
        if not self._stopping.is_set():
            if not self._thread and self._full.empty():
                self._collect_in_lockstep()
            if (slot := self._full.get()) != NO_SLOT:
                return slot
        raise self._error or RuntimeError("The collector has been stopped.")

    def _collect_in_lockstep(self) -> None:
        """One trajectory from every environment."""
        try:
            self._slot[:] = [self._free.get_nowait() for _ in self._slot]
            while len(ids := np.flatnonzero(self._slot != NO_SLOT)):
                self._answer(ids)
                self._store(self._env.receive())
        except BaseException as error:
            self._fail(error)
            raise

    def _serve(self, max_batch: int, max_wait: float) -> None:
        ready: list[int] = []
        slotless = list(range(self._env.num_envs))
        results = None
        try:
            while not self._stopping.is_set():
                if not self._lock.acquire(timeout=STOP_POLL):
                    continue
                try:
                    for each in self._store(results).tolist() if results else ():
                        (slotless if self._slot[each] == NO_SLOT else ready).append(each)
                    while slotless and not self._free.empty():
                        self._slot[slotless[0]] = self._free.get()
                        ready.append(slotless.pop(0))
                    while ready and not self._stopping.is_set():
                        self._answer(np.array(ready[:max_batch]))
                        del ready[:max_batch]
                finally:
                    self._lock.release()
                if len(slotless) == self._env.num_envs:
                    time.sleep(0.001)
                if not self._stopping.is_set():
                    results = self._env.receive(max_batch, max_wait, SLOT_POLL if slotless else STOP_POLL)
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._error = error
        self._stopping.set()
        self._full.put(NO_SLOT)

    def _answer(self, ids: np.ndarray) -> None:
        began, position, slot = time.perf_counter(), self._position[ids], self._slot[ids]
        rows = {name: value[ids] for name, value in self._inputs.items()}
        inputs = {name: torch.from_numpy(x).to(self._batch.device, non_blocking=True) for name, x in rows.items()}
        with torch.no_grad():
            action, outputs = self._act(**inputs)
        # A device makes its copies in order, so waiting for the last is enough.
        outputs = {name: value.to("cpu", non_blocking=True) for name, value in outputs.items()}
        action = action.to(self._batch.device).cpu()
        if self._stopping.is_set():  # the pool may be closed by now
            return
        self._env.send(torch.from_numpy(ids), action)
        rows |= {name: value.numpy() for name, value in outputs.items()}
        for name in rows.keys() & self._slots.keys():
            self._slots[name][position, slot] = rows[name]
        self._from_results = [name for name in self._slots if name not in rows]
        self._first_version[slot[position == 0]] = int(self.version)
        self._totals["requests"] += len(ids)
        self._totals["batches"] += 1
        self._totals["inference"] += time.perf_counter() - began

    def _store(self, received: Mapping[str, Tensor]) -> np.ndarray:
        """Returns the environments that these results are from."""
        began, results = time.perf_counter(), {name: value.numpy() for name, value in received.items()}
        results |= {"next_obs": results["final_obs"], "done": results["terminated"] | results["truncated"]}
        ids = results["id"]
        position, slot = self._position[ids], self._slot[ids]
        for name in self._from_results:
            if name not in results:
                raise ValueError(f"The batch has {name!r}, which neither `act` nor the pool's results give.")
            self._slots[name][position, slot] = results[name]
        for name, value in self._inputs.items():
            value[ids] = results[name]
        self._position[ids] = position = np.where(results["restarted"], 0, position + 1)
        for finished in ids[position == self._batch.num_steps].tolist():
            self._full.put(int(self._slot[finished]))
            self._slot[finished], self._position[finished] = NO_SLOT, 0
        self._totals["simulation"] += float(results["seconds"].sum())
        self._totals["inference"] += time.perf_counter() - began
        return ids
