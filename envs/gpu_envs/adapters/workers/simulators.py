"""Simulators shared out among workers, each of which steps a whole group per message."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ...cores import cores_for, keep_to
from ...errors import EnvError
from ...memory import require_workers
from ...randomness import draw_seeds
from ..host.env import WITH_FINAL_TWIN, Arrays, Simulators
from .supervisor import Failure, FailureLimits, Supervisor, Worker, values_of

LOST_STEP = 'its episodes are lost, as info["restarted"] marks'


def open_on_core(open_group: Callable[[range], Simulators], cores: Mapping[range, int], rows: range) -> Simulators:
    simulators = open_group(rows)  # first, so that any threads and servers that they start keep every core
    if rows in cores:
        keep_to(cores[rows])
    return simulators


class WorkerSimulators(Simulators):
    def __init__(
        self, env_id: str, open_group: Callable[[range], Simulators], count: int, processes: int, limits: FailureLimits
    ) -> None:
        require_workers(processes := min(processes, count))
        edges = list(pairwise(count * index // processes for index in range(processes + 1)))
        limits = replace(limits, step_timeout=limits.step_timeout * math.ceil(count / processes))  # copies take turns
        shares = [range(*edge) for edge in edges]
        cores = dict(zip(shares, cores_for(processes), strict=False))
        self.supervisor = Supervisor(env_id, partial(open_on_core, open_group, cores), shares, limits)
        self.groups = {worker: slice(*edge) for worker, edge in zip(self.supervisor.workers, edges, strict=True)}
        self.description, self.count = self.supervisor.descriptions[0], count
        self._random = np.random.default_rng()
        self._latest: dict[Worker, Arrays] = {}
        self._lost, self._moved_unseen = np.zeros((2, count), dtype=bool)

    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        self._random = np.random.default_rng(seeds) if seeds else self._random
        for worker, group in self.groups.items():
            worker.order("reset", seeds and seeds[group])
        for worker, group, reply in self._replies():
            self._latest[worker] = self._recover(worker, reply, seeds and seeds[group], "resets again")
        self._lost[:] = self._moved_unseen[:] = False
        return self._joined(restarted=np.zeros(self.count, dtype=bool))

    def step(self, actions: np.ndarray, cut: np.ndarray, waiting: np.ndarray | None = None) -> Arrays:
        for worker, group in self.groups.items():
            worker.order("step", actions[group], cut[group], *([] if waiting is None else [waiting[group]]))
        restarted = np.zeros(self.count, dtype=bool)
        for worker, group, reply in self._replies():
            if isinstance(reply, Failure):
                reply, restarted[group] = self._lose_step(worker, reply), True
            self._latest[worker] = reply
        # One that was restarted while it waited is no longer where it was last seen, so its next step is the lost one.
        lost, waits = restarted | self._moved_unseen, np.False_ if waiting is None else waiting
        self._lost, self._moved_unseen = self._lost | (lost & ~waits), lost & waits
        return self._joined(restarted)

    def pop_lost(self) -> np.ndarray:
        """The simulators with a made-up step since the last call, which a run then takes out of its buffers."""
        lost, self._lost = self._lost, np.zeros(self.count, dtype=bool)
        return lost

    def each(self, verb: str, name: str, *given: Any) -> list[Any]:
        for worker in self.groups:
            worker.order("each", verb, name, *given)
        values = values_of([reply for _, _, reply in self._replies()])
        self.supervisor.note(verb, name, *given)
        return [value for group in values for value in group]

    def close(self) -> None:
        self.supervisor.close()

    def _replies(self) -> list[tuple[Worker, slice, Any]]:
        """All are read before any failure is raised, or a later call would take what was left for its own."""
        return [(worker, group, worker.reply()) for worker, group in self.groups.items()]

    def _joined(self, restarted: np.ndarray) -> Arrays:
        """In one order, whichever worker has lost its step: a replay tells the arrays apart by their position."""
        replies = list(self._latest.values())
        if any(each.keys() != replies[0].keys() for each in replies):
            names = sorted({name for each in replies for name in each.keys() ^ replies[0].keys()})
            raise EnvError(f"Only some copies of the simulator give {' and '.join(names)}: all must, or none.")
        joined = {name: np.concatenate([each[name] for each in replies]) for name in sorted(replies[0])}
        return {**joined, "restarted": restarted}

    def _recover(self, worker: Worker, reply: Any, seeds: Sequence[int] | None, consequence: str) -> Arrays:
        """The reply, or after a failure the reset of a new worker."""
        while isinstance(reply, Failure):
            if reply.is_refusal:  # the simulator breaks the interface, which no restart mends
                raise EnvError(reply.message)
            worker.restart(reply, consequence)
            if not isinstance(reply := worker.reply(), Failure):
                worker.order("reset", seeds)
                reply = worker.reply()
        return reply

    def _lose_step(self, worker: Worker, failure: Failure) -> Arrays:
        """The episodes end where they were last seen, so that nothing joins them to the new ones or calls them over."""
        count, before = len(worker.rows), self._latest[worker]
        fresh = self._recover(worker, failure, draw_seeds(self._random, count, 1), LOST_STEP)
        final = {f"final_{name}": before[name] for name in WITH_FINAL_TWIN if name in before}
        ends = {"terminated": np.zeros(count, dtype=bool), "truncated": np.ones(count, dtype=bool)}
        scores = {name: np.full_like(value, np.nan) for name, value in before.items() if name.startswith("score_")}
        reward = np.zeros((count, *self.description.reward_shape), np.float32)
        return {**fresh, **final, **ends, **scores, "reward": reward}
