"""Defaults for a script's flags that follow from the task. `run.open` settles them, prints them and stores them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ..startup.flag import RULE, USUAL
from .random_play import Task

__all__ = "by_kind discount evaluation_episodes evaluation_interval exploration_fraction plateau rule warm_up".split()
ASSUMED_LENGTH = 1000


def rule(function: Callable[[Task, Any], Any], usual: float | None = None) -> Any:
    """`function(task, args)` gives the value. It may read fixed flags, earlier ones, and `eval_episodes`.

    If memory runs out, a size above its `usual` value is named.
    """
    return dataclasses.field(default=None, metadata={RULE: function, USUAL: usual})


def by_kind(outside: float, batched: float, gpu: float) -> Any:
    """For copies that step one by one, as tensors on a CPU, or as tensors on a GPU."""
    return rule(lambda task, args: {"outside": outside, "batched": batched, "gpu": gpu}[task.kind], batched)


def plateau(outside: int, batched: int = 0, gpu: int = 0) -> Any:
    """For `total_timesteps`: the cap of a run that stops at a plateau. Opposing teams have none, and get a quarter."""
    caps = {"outside": outside, "batched": batched or outside, "gpu": gpu or outside}
    return rule(lambda task, args: caps[task.kind] // (4 if task.opposing_teams else 1))


def discount(shortest: int = 20) -> Any:
    """Look a fifth of the time limit ahead, or all of it if rewards come late, but from `shortest` to 100 steps."""

    def value(task: Task, args: Any) -> float:
        horizon = (task.time_limit or ASSUMED_LENGTH) / (1 if task.pays_late else 5)
        return round(1 - 1 / min(max(horizon, shortest), 100), 4)

    return rule(value)


def warm_up(explores: bool = False, brief: Callable[[Any], Any] = lambda args: False) -> Any:
    """Five episodes' worth of steps, and at least 50 in each environment, but no more than a fifth of the budget.

    Where random play found no positive reward, one that `explores` has a whole episode in each environment, within
    a twentieth of the budget. If `brief(args)`, it has only the 50.
    """

    def value(task: Task, args: Any) -> int:
        whole = min(length_of(task) * args.num_envs, args.total_timesteps // 20) * (explores and not task.pays)
        wanted = max(50 * args.num_envs, 0 if brief(args) else max(5 * length_of(task), whole))
        return min(wanted, max(args.total_timesteps // 5, 10 * args.num_envs))

    return rule(value)


def exploration_fraction(of_a_budget: float) -> Any:
    """A quarter of that share of a cap, since most runs stop long before theirs."""
    return rule(lambda task, args: of_a_budget / (4 if args.stop_at_plateau else 1))


def evaluation_episodes(batched: int = 100) -> Any:
    """An outside simulator plays as many as make 20,000 steps, but from 20 to 100."""

    def value(task: Task, args: Any) -> int:
        return min(max(20_000 // length_of(task), 20), 100) if task.kind == "outside" else batched

    return rule(value, batched)


def evaluation_interval() -> Any:
    """A sixteenth of the budget, but ten times an evaluation's steps, or twice where those are batched."""

    def value(task: Task, args: Any) -> int:
        steps = args.eval_episodes * length_of(task) * (10 if task.kind == "outside" else 2)
        return max(args.total_timesteps // 16, steps)

    return rule(value)


def length_of(task: Task) -> int:
    return min(task.time_limit or ASSUMED_LENGTH, ASSUMED_LENGTH)
