"""Hold a script in a fast mode to the same script run eagerly.

Rounding differences grow as a run goes on. So each short stretch starts from the eager run's state and random numbers,
and what it then changes must be what the eager stretch changed.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from gpu_buffers.run.dry_run import Closure, DryRun, Enough
from gpu_buffers.run.startup.randomness import random_state, set_random_state

from ..scripts import import_script
from .watched import Watcher, watch
from .worker import Failed, Job, Skipped

ITERATIONS = 12
# A stretch is an iteration, or this many calls of closures if that is less.
STRETCH_CALLS = 32
TOLERANCE, ROUNDING, LOGGED_FLOOR = 0.02, 1e-6, 1e-3
# A near tie can fall the other way, and give another action or shade of grey. A fault shows in every replay.
MOST_DIFFERING = ITERATIONS // 3
Place = tuple[int, int]
"""An iteration's first step, and the calls of closures since then."""


@dataclass(frozen=True)
class Snapshot:
    state: dict[str, Any]
    random: dict[str, Any]
    logged: dict[str, float]


class Unrecorded(Watcher, DryRun):
    def begin(self) -> None:
        self.run.folder.mkdir()  # the script itself may write there


class Scout(Unrecorded):
    """Finds a budget that ends just after the compared iterations, so that schedules move visibly in each."""

    iterations = 0

    def end_iteration(self) -> None:
        self.job.show_life()
        self.iterations += self.all_called(1)
        if self.iterations > ITERATIONS:
            raise Enough


class Stretches(Unrecorded):
    """Calls `end_stretch` in the compared iterations, with a place that is the same in every run of the script."""

    def __init__(self, job: Job, snapshots: dict[Place, Snapshot]) -> None:
        """`snapshots` are those of the eager run."""
        super().__init__(job)
        self.snapshots, self.comparing = snapshots, False
        self.first_step = self.calls_in_iteration = 0

    def end_stretch(self, place: Place) -> None:
        raise NotImplementedError

    def call_closure(self, name: str, wrapped: Closure, capturable: bool) -> Any:
        if self.comparing and self.calls_in_iteration and not self.calls_in_iteration % STRETCH_CALLS:
            self.end_stretch((self.first_step, self.calls_in_iteration))
        self.calls_in_iteration += 1
        return super().call_closure(name, wrapped, capturable)

    def end_iteration(self) -> None:
        self.job.show_life()
        self.comparing = self.all_called(1)
        if self.comparing:
            self.end_stretch((self.run.step, 0))
        self.first_step, self.calls_in_iteration = self.run.step, 0

    def finish(self) -> None:
        raise Enough


class Eager(Stretches):
    def end_stretch(self, place: Place) -> None:
        state = tree_map_only(Tensor, lambda x: x.detach().clone(), self.state())
        self.snapshots[place] = Snapshot(state, random_state(self.run.device), self.pop_logged())


class Fast(Stretches):
    def __init__(self, job: Job, snapshots: dict[Place, Snapshot]) -> None:
        super().__init__(job, snapshots)
        self.before: Snapshot | None = None
        self.errors: dict[int, dict[str, float]] = {}
        """For each iteration: by name, the largest difference from eager, as a share of what is allowed."""

    def end_stretch(self, place: Place) -> None:
        if not (after := self.snapshots.get(place)):
            return
        logged = self.pop_logged()
        if self.before:
            states = (self.before.state, after.state, self.state())
            found = state_errors(*(by_group(state, self.modules) for state in states))
            worst = self.errors.setdefault(self.first_step, {})
            worst |= {n: max(x, worst.get(n, 0)) for n, x in (found | logged_errors(after.logged, logged)).items()}
        self.load_state(after.state)
        set_random_state(after.random, self.run.device)
        self.before = after


def by_group(state: Mapping[str, Any], modules: Mapping[str, torch.nn.Module]) -> dict[str, list[Tensor]]:
    """A network's weights count as one: Adam makes full steps out of a single gradient that is only rounding."""
    weights = {f"{part}.{name}": part for part, module in modules.items() for name, _ in module.named_parameters()}
    groups = defaultdict(list)
    for path, leaf in tree_flatten_with_path(state)[0]:
        if isinstance(leaf, Tensor | int | float):
            name = ".".join(keystr((key,)).strip("[]'") for key in path if hasattr(key, "key"))
            groups[f"{weights[name]}'s weights" if name in weights else name].append(torch.as_tensor(leaf).detach())
    return groups


def distance(first: list[Tensor], second: list[Tensor]) -> float:
    total = 0.0
    for a, b in zip(first, second, strict=True):
        if a.shape != b.shape:
            return math.inf
        same = (a == b) | (a.isnan() & b.isnan())
        total += float(torch.where(same, 0, a.double() - b.double()).nan_to_num(math.inf).square().sum())
    return math.sqrt(total)


def state_errors(
    before: Mapping[str, list[Tensor]], eager: Mapping[str, list[Tensor]], fast: Mapping[str, list[Tensor]]
) -> dict[str, float]:
    errors = {}
    for name, wanted in eager.items():
        zeros = [each.new_zeros(each.shape) for each in wanted]
        size = distance([each.double().nan_to_num(0, 0, 0) for each in wanted], zeros)
        for padded, old in zip(zeros, before.get(name, []), strict=False):  # a buffer has more rows than it had
            padded.view(-1)[: old.numel()] = old.flatten()[: padded.numel()]
        allowed = TOLERANCE * min(distance(wanted, zeros), size) + ROUNDING * size
        errors[name] = distance(wanted, fast[name]) / max(allowed, 1e-12) if name in fast else math.inf
    return errors


def logged_errors(eager: Mapping[str, float], fast: Mapping[str, float]) -> dict[str, float]:
    return {
        name: abs(fast.get(name, math.inf) - value) / (TOLERANCE * abs(value) + LOGGED_FLOOR)
        for name, value in eager.items()
        if not name.startswith("idle/")  # times never repeat
    }


def match_continuous(job: Job, script: str) -> dict[str, Any]:
    module = import_script(Path(script))
    supports = getattr(module, "SUPPORTS", None)
    if not (supports and spaces.Box in supports.actions and len(supports.actions) > 1):
        raise Skipped("It takes only one kind of action, which `capture` covers.")
    if supports.agents == "one agent":
        return match(job, script, "capture", "--env-id Pendulum-v1" + " --env-kwargs pixels=True" * supports.images)
    return match(job, script, "capture", "--env-id simple_spread --env-kwargs continuous_actions=True")


def match_outside(job: Job, script: str) -> dict[str, Any]:
    module = import_script(Path(script))
    supports = getattr(module, "SUPPORTS", None)
    if not supports or supports.agents != "one agent" or supports.images or hasattr(module, "AsyncCollector"):
        raise Skipped("Gymnasium's own tasks do not suit it, or its runs on them do not repeat.")
    task = "CartPole-v1" if spaces.Discrete in supports.actions else "Pendulum-v1"
    return match(job, script, "capture", f"--env-id gym:{task}")


def match(job: Job, script: str, execution: str, task: str = "") -> dict[str, Any]:
    steps = watch(Scout(job), script, f"{task} --execution eager", repeatable=True).run.step
    flags = f"{task} --total-timesteps {steps} --execution"
    snapshots = watch(Eager(job, {}), script, f"{flags} eager", repeatable=True).snapshots
    fast = watch(Fast(job, snapshots), script, f"{flags} {execution}", repeatable=True)
    if fast.run.execution != execution:
        raise Skipped(f"Nothing can be compiled here, so it ran in {fast.run.execution} mode.")
    if fast.setbacks:
        raise Failed(fast.setbacks[0])
    if len(fast.errors) < ITERATIONS:
        raise Failed(f"Only {len(fast.errors)} iterations ended at the eager run's steps.")
    differing = [[name for name, error in errors.items() if error > 1] for errors in fast.errors.values()]
    if (count := sum(map(bool, differing))) > MOST_DIFFERING:
        names = [name for name, _ in Counter(name for each in differing for name in each).most_common()]
        listed = ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)
        raise Failed(f"{count} of {len(differing)} iterations differ from eager, in {listed}.")
    typical = sorted(max(errors.values()) for errors in fast.errors.values())[len(differing) // 2]
    return {"iterations": len(differing), "differing": count, "median_share_of_tolerance": typical}
