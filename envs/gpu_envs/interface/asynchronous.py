"""Environments that step one by one: who is stepping, who waits, and when a batch is due."""

import math
import threading
import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import EnvError
from ..randomness import draw_seeds
from .env import NOT_RESET, OUTCOME, Env, Start, Step
from .reading import UNLISTED_SUCCESS


def record_dtype(obs: Tensor, info: Mapping[str, Tensor], env: Env) -> np.dtype:
    """One environment's action and its result, from a reset of `env`."""
    space = env.single_action_space
    fields: list[Any] = [(name, value.numpy().dtype, value.shape[1:]) for name, value in {"obs": obs, **info}.items()]
    fields += [
        ("action", space.dtype, space.shape),
        ("reward", np.float32, (len(env.reward_teams),) if env.reward_teams else ()),
    ]
    fields += [(name, bool, ()) for name in ("terminated", "truncated", "restarted")] + [("seconds", np.float32, ())]
    return np.dtype([(name, dtype, tuple(shape)) for name, dtype, shape in fields], align=True)


def write_reset(records: np.ndarray, rows: Any, obs: Tensor, info: Mapping[str, Tensor], restarted: bool) -> None:
    write_step(records, rows, (obs, torch.zeros(1), torch.tensor([False]), torch.tensor([False]), dict(info)), 0.0)
    records["restarted"][rows] = restarted


def write_step(records: np.ndarray, rows: Any, step: Step, seconds: float) -> None:
    for name, value in {**dict(zip(OUTCOME, step[:4], strict=True)), **step[4]}.items():
        records[name][rows] = value.numpy()
    records["restarted"][rows], records["seconds"][rows] = False, seconds


class AsyncEnv(Env):
    """After `reset`, `send` actions to any environments, and `receive` whichever have finished their step.

    `step` does both for all of them. One thread may send and receive while another reads episode statistics.
    """

    takes_groups = True
    in_step = False
    """Whether all environments must have their action before any moves, so that asynchrony gains nothing."""
    processes = 0
    """Its worker processes."""
    _records: np.ndarray

    def __init__(self, num_envs: int, *description: Any) -> None:
        super().__init__(num_envs, "cpu", *description)
        self._owed = np.zeros(num_envs, dtype=bool)  # sent, and not yet received
        self._arrived: dict[int, float] = {}  # when each result came, oldest first
        self._lost_in_step = np.zeros(num_envs, dtype=bool)
        self._random, self._statistics_lock = np.random.default_rng(), threading.Lock()

    @abstractmethod
    def _submit_reset(self, seeds: list[int], stagger: bool) -> None: ...

    @abstractmethod
    def _submit(self, ids: np.ndarray) -> None:
        """Start a step with the actions in these records."""

    @abstractmethod
    def _poll(self, seconds: float) -> list[int]:
        """The records that have been filled since the last call. It may wait that long for one."""

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        stagger = self._wants_stagger(options)
        if self._owed.any():
            self._take(self.num_envs, math.inf, math.inf)
        self._random = self._random if seed is None else np.random.default_rng(seed)
        self._owed[:] = True
        self._submit_reset(
            self._next_seeds or draw_seeds(self._random, self.num_envs, self._group_size(options)), stagger
        )
        self._statistics.reset(count_first_episodes=not stagger)
        return self._started(self._take(self.num_envs, math.inf, math.inf))

    def send(self, ids: Tensor, action: Tensor) -> None:
        """`action` has a row for each of `ids`, all of which must have been received."""
        rows = ids.cpu().numpy()
        if not self.info_shapes:
            raise EnvError(NOT_RESET)
        if len(set(rows.tolist()).intersection(range(self.num_envs))) < len(rows) or self._owed[rows].any():
            raise EnvError(f"Send to environments from 0 to {self.num_envs - 1}, once for each receive: {rows}.")
        self._check_action(action, len(rows))
        self._records["action"][rows], self._owed[rows] = action.detach().cpu().numpy(), True
        self._submit(rows)

    def receive(
        self, count: int | None = None, max_wait: float = math.inf, timeout: float = math.inf
    ) -> dict[str, Tensor]:
        """Results, once there are `count`, or the oldest has waited `max_wait` seconds, or no more are to come.

        They hold `id`, in rising order, `obs`, `reward`, `terminated`, `truncated`, the entries of `info`, the step's
        `seconds`, and `restarted`. Where that is true the step was lost, and `obs` starts a new episode.
        After `timeout` seconds it returns what there is, which may be nothing.
        """
        results = self._take(self.num_envs if count is None else count, max_wait, timeout)
        with self._statistics_lock:
            done = results["terminated"] | results["truncated"]
            self._statistics.record_some(results["id"], results["reward"], done, results["restarted"], results)
        self._unlist(results)
        return results

    def step(self, action: Tensor) -> Step:
        self.send(torch.arange(self.num_envs), action)
        results = self.receive()
        obs, reward, terminated, truncated = (results[name] for name in OUTCOME)
        self._lost_in_step |= results["restarted"].numpy()
        truncated = truncated | results["restarted"]  # or the lost episode would be joined to the new one
        return obs, reward, terminated, truncated, {name: results[name] for name in self.info_shapes}

    def pop_lost(self) -> np.ndarray:
        """The environments for which `step` has made up a result since the last call."""
        lost, self._lost_in_step = self._lost_in_step, np.zeros(self.num_envs, dtype=bool)
        return lost

    def pop_episode_statistics_by_group(self, groups: int) -> list[dict[str, float]]:
        with self._statistics_lock:
            return super().pop_episode_statistics_by_group(groups)

    def _started(self, results: dict[str, Tensor]) -> Start:
        self._unlist(results)
        info = {name: value for name, value in results.items() if name not in (*OUTCOME, "id", "seconds")}
        self._note_info(info)
        return results["obs"], info

    def _unlist(self, results: dict[str, Tensor]) -> None:
        if UNLISTED_SUCCESS in results:
            self._unlisted = {UNLISTED_SUCCESS: results.pop(UNLISTED_SUCCESS)}

    def _take(self, count: int, max_wait: float, timeout: float) -> dict[str, Tensor]:
        due, seconds = time.monotonic() + timeout, 0.0
        while self._owed.any():
            self._arrived |= dict.fromkeys(self._poll(seconds), time.monotonic())
            oldest = next(iter(self._arrived.values()), math.inf)
            seconds = min(due, oldest + max_wait, time.monotonic() + 1) - time.monotonic()
            if seconds <= 0 or len(self._arrived) >= min(count, self._owed.sum()):
                break
        ids = np.array(sorted(list(self._arrived)[:count]), dtype=np.int64)
        for each in ids.tolist():
            del self._arrived[each]
        self._owed[ids] = False
        names = [name for name in self._records.dtype.names or () if name != "action"]
        return {"id": torch.from_numpy(ids), **{name: torch.from_numpy(self._records[name][ids]) for name in names}}
